"""A scan that has been read once, and answers any number of prompts, wherever the network runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..anatomy.clicking import structure_prompt
from ..anatomy.prompts import Clicks, Prompt, class_prompt
from ..common.errors import InputError
from ..outputs.given import given_result
from ..outputs.record import Origin
from ..outputs.result import Result
from ..outputs.same_scan import check_result_is_of
from ..volumes.label_map import LabelMap
from ..volumes.layers import Layers
from ..volumes.volume import Volume
from .worker import Progress


@dataclass(frozen=True, eq=False)
class Labelling:
    """What one run of the network gives, before it is named and combined into a `Result`."""

    label_maps: tuple[LabelMap, ...]
    backend: str
    warnings: tuple[str, ...]
    seconds: Mapping[str, float]


class OpenScan(ABC):
    """A scan that is ready for prompts and clicks. It holds its memory until it is dropped.

    No call changes what a later one gives, so threads may share it. `progress(done, total)` is called after each
    window, and must not call the model. Setting `cancel`, a `threading.Event`, ends the call with `Cancelled`.

    Users call `segment`, `probability` and `click`. Only the three `run_` methods depend on where the network is.
    """

    def __init__(self, volume: Volume, origin: Origin, seconds: dict[str, float]) -> None:
        self.volume = volume
        self.origin = origin
        self.seconds = seconds
        """The time that opening the scan took, by stage."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the input's own array, (X, Y, Z)."""
        return self.volume.voxels.shape

    @property
    def affine(self) -> NDArray[np.float64]:
        """The 4x4 matrix from voxel indices to RAS millimetres."""
        return self.volume.affine.copy()

    @property
    def nbytes(self) -> int:
        """The memory that it holds in this process."""
        return self.volume.voxels.nbytes

    def segment(self, classes: Any = None, *, progress: Progress | None = None, cancel: Event | None = None) -> Result:
        """Label `classes`, a list of names, ids and groups. None means everything."""
        result = self.answer(self._class_prompt(classes), progress, cancel)
        return result.cleaned() if self.origin.settings.output.clean else result

    def probability(
        self, name: int | str, *, progress: Progress | None = None, cancel: Event | None = None
    ) -> NDArray[np.float32]:
        """One class's (X, Y, Z) probability. It is above one half where that class alone would be labelled."""
        class_id, *others = self._class_prompt([name]).class_ids
        if others:
            raise InputError(f"A probability is of one class, but {name!r} is a group. Name one of its members.")
        return self.run_probability(class_id, progress, cancel)

    def click(
        self,
        inside: Any = (),
        outside: Any = (),
        structure: int | str | None = None,
        base: Any = None,
        *,
        progress: Progress | None = None,
        cancel: Event | None = None,
    ) -> Result:
        """Segment one structure from all its points so far, which are (i, j, k) indices of the input's own array.

        `structure` is a class or a new name. `base` is a result, a label map file or an array of labels: the points
        correct that structure in it. Another structure loses voxels only if an inside point lies on it.
        """
        self._check_takes_clicks()
        if isinstance(base, Result):
            check_result_is_of(base, self.volume, self.origin)
        elif base is not None:
            base = given_result(self.volume, self.origin, base)
        names, levels = (None, None) if base is None else (base.names, base.prompt.levels)
        prompt = structure_prompt(inside, outside, structure, names, levels, self.origin.settings.classes)
        result = self.answer(prompt, progress, cancel, base=base)
        return result if base is None else replace(result, warnings=(*result.warnings, *self._warnings_about(base)))

    def answer(
        self,
        prompt: Prompt,
        progress: Progress | None = None,
        cancel: Event | None = None,
        *,
        base: Result | None = None,
        transient: bool = False,
    ) -> Result:
        """Run a checked prompt. Clicks correct `base`, if there is one, and only in their structure's own layer.

        A `transient` result is soon dropped, so its labels may stay in pinned memory, which spares a copy.
        """
        if prompt.clicks is None:
            return self.result_of(prompt, self.run_classes(list(prompt.layers.values()), progress, cancel, transient))
        start = None
        if base is not None:
            start = base.layers.maps.get(_clicked_level(prompt, prompt.clicks), self._no_labels)
        return self.result_of(prompt, self.run_clicks(prompt.clicks, start, progress, cancel, transient), base)

    def result_of(self, prompt: Prompt, labelling: Labelling, base: Result | None = None) -> Result:
        """Turn the network's label maps for a prompt into a `Result`. Clicks replace one layer of `base`."""
        if prompt.clicks is None:
            layers = Layers(dict(zip(prompt.layers, labelling.label_maps, strict=True)))
        else:
            others = {} if base is None else base.layers.maps
            layers = Layers({**others, _clicked_level(prompt, prompt.clicks): labelling.label_maps[0]})
        warnings = (*prompt.warnings, *self.volume.warnings, *labelling.warnings)
        if base is None and layers.is_empty():
            cause = "the clicks lie on the object" if prompt.clicks else "the scan shows the classes asked for"
            warnings += (f"The result is empty: no voxel got a label. Check that {cause}.",)
        result = Result(self.volume, layers, prompt, self.origin, labelling.backend, warnings, labelling.seconds)
        if base is None:
            return result
        return replace(result, colours=base.colours, base=base.layers, edited_before=base.edited)

    def keep_ready(self) -> None:  # noqa: B027 - only a scan on a server has anything to do
        """Ask a server to keep this scan prepared, because several prompts will follow."""

    @abstractmethod
    def run_classes(
        self,
        layers: Sequence[Sequence[int]],
        progress: Progress | None = None,
        cancel: Event | None = None,
        transient: bool = False,
    ) -> Labelling:
        """Run the network once over the scan, for a label map of each list of class ids."""

    @abstractmethod
    def run_clicks(
        self,
        clicks: Clicks,
        start: LabelMap | None = None,
        progress: Progress | None = None,
        cancel: Event | None = None,
        transient: bool = False,
    ) -> Labelling:
        """Run the network around some clicks, for one label map: a box over `start`, or else the structure alone.

        Pass the same `start` object for all of a structure's points, so that it goes to the GPU only once.
        """

    @abstractmethod
    def run_probability(self, class_id: int, progress: Progress | None, cancel: Event | None) -> NDArray[np.float32]:
        """Run the network once over the scan, for one class's probability."""

    @cached_property
    def _no_labels(self) -> LabelMap:
        """An empty label map, from which clicks start if their base has no layer of their level."""
        return LabelMap.of(np.zeros(self.shape, np.uint8, order="F"))

    def _warnings_about(self, base: Result) -> list[str]:
        """What was said about a base's labels when they were read from a file or an array."""
        was_read = base.backend == Result.backend  # The default, which says that no network made it.
        return [warning for warning in base.warnings if was_read and warning not in self.volume.warnings]

    def _check_clicks(self, clicks: Clicks) -> None:
        self._check_takes_clicks()
        clicks.check_inside(self.shape)

    def _check_takes_clicks(self) -> None:
        if self.origin.settings.model.ctmr:
            raise InputError("The CT+MR model takes no clicks. Use the CT model.")

    def _class_prompt(self, classes: Any) -> Prompt:
        return class_prompt(classes, self.origin.settings.classes)


def _clicked_level(prompt: Prompt, clicks: Clicks) -> int:
    """The level of the layer that holds the clicked structure."""
    return prompt.level(clicks.class_id or clicks.foreground)

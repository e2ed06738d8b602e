"""A scan that has been read once, and answers any number of prompts, wherever the network runs."""

from abc import ABC, abstractmethod
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..anatomy.clicking import structure_prompt
from ..anatomy.prompts import Prompt, class_prompt
from ..common.errors import InputError
from ..outputs.given import given_result
from ..outputs.record import Origin
from ..outputs.result import Result
from ..volumes.label_map import check_same_grid
from ..volumes.volume import Volume
from .worker import Progress


class OpenScan(ABC):
    """A scan that is ready for prompts and clicks. It holds its memory until it is dropped.

    No call changes what a later one gives, so threads may share it. `progress(done, total)` is called after each
    window, and must not call the model. Setting `cancel`, a `threading.Event`, ends the call with `Cancelled`.
    """

    def __init__(self, volume: Volume, origin: Origin, seconds: dict[str, float]) -> None:
        self.volume = volume
        self.origin = origin
        self.seconds = seconds
        """What opening took, by stage."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(X, Y, Z), as the input's own array has it."""
        return self.volume.voxels.shape

    @property
    def affine(self) -> NDArray[np.float64]:
        """4x4, from voxel indices to RAS millimetres."""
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
        return self._probability(class_id, progress, cancel)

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
            check_same_grid(base.layers.shape, base.affine, self.volume, f"The result for {base.volume}")
        elif base is not None:
            base = given_result(self.volume, self.origin, base)
        names, levels = (None, None) if base is None else (base.names, base.prompt.levels)
        prompt = structure_prompt(inside, outside, structure, names, levels, self.origin.settings.classes)
        return self.answer(prompt, progress, cancel, base=base)

    @abstractmethod
    def answer(
        self,
        prompt: Prompt,
        progress: Progress | None = None,
        cancel: Event | None = None,
        *,
        base: Result | None = None,
        transient: bool = False,
    ) -> Result:
        """Run a checked prompt, for the package's own use. Clicks correct `base`, if there is one.

        A `transient` result is soon dropped, so its labels may stay in pinned memory, which spares a copy.
        """

    @abstractmethod
    def _probability(self, class_id: int, progress: Progress | None, cancel: Event | None) -> NDArray[np.float32]:
        """Run the network for one class's probability."""

    def _check_takes_clicks(self) -> None:
        if self.origin.settings.model.ctmr:
            raise InputError("The CT+MR model takes no clicks. Use the CT model.")

    def _class_prompt(self, classes: Any) -> Prompt:
        return class_prompt(classes, self.origin.settings.classes)

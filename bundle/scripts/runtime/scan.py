"""A scan that has been read and prepared once, and answers any number of prompts."""

from dataclasses import dataclass, replace
from threading import Event
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..anatomy.clicking import structure_prompt
from ..anatomy.prompts import Clicks, Prompt, class_prompt
from ..common.errors import InputError
from ..outputs.given import given_result
from ..outputs.result import Origin, Result
from ..volumes.label_map import check_same_grid
from ..volumes.slabs import copied
from ..volumes.volume import Volume
from .worker import Progress, Worker

if TYPE_CHECKING:
    from torch import Tensor

    from ..segment.corrections import Base
    from ..segment.segmenter import Clicked, Scan, Segmentation, Segmenter


@dataclass
class History:
    """What `InferClass.infer` refines: the last clicks on a scan, and their logits."""

    clicked: "Clicked | None" = None


class OpenScan:
    """No call changes what a later one gives, so threads may share it. It holds its memory until it is dropped.

    `progress(done, total)` is called after each window, from the model's own thread. Setting `cancel`, a
    `threading.Event`, ends the call with `Cancelled`.
    """

    def __init__(
        self, prepared: "Scan", origin: Origin, segmenter: "Segmenter", worker: Worker, seconds: dict[str, float]
    ) -> None:
        self._prepared, self.origin, self._segmenter, self._worker = prepared, origin, segmenter, worker
        self.volume: Volume = prepared.volume
        self.seconds = seconds
        """What opening took, by stage."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.volume.voxels.shape

    @property
    def affine(self) -> NDArray[np.float64]:
        """4x4, from voxel indices to RAS millimetres."""
        return self.volume.affine.copy()

    @property
    def nbytes(self) -> int:
        """What it holds on the host and on the GPU together."""
        return self.volume.voxels.nbytes + self._prepared.grid.image.nbytes

    def segment(self, classes: Any = None, *, progress: Progress | None = None, cancel: Event | None = None) -> Result:
        """Label `classes`, a list of names, ids and groups. None means everything."""
        return self.answer(self._class_prompt(classes), progress, cancel)

    def probability(
        self, name: int | str, *, progress: Progress | None = None, cancel: Event | None = None
    ) -> NDArray[np.float32]:
        """(X, Y, Z) from 0 to 1, for one class. It is above one half where that class alone would be labelled."""
        class_id, *others = self._class_prompt([name]).class_ids
        if others:
            raise InputError(f"A probability is of one class, but {name!r} is a group. Name one of its members.")
        return self._worker.run(
            lambda step: self._segmenter.probability(self._prepared, class_id, step), progress, cancel
        )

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
            check_same_grid(base.label_map.shape, base.affine, self.volume, f"The result for {base.volume}")
        elif base is not None:
            base = given_result(self.volume, self.origin, base)
        prompt = structure_prompt(inside, outside, structure, None if base is None else base.names)
        return self.answer(prompt, progress, cancel, base=base)

    def answer(
        self,
        prompt: Prompt,
        progress: Progress | None = None,
        cancel: Event | None = None,
        *,
        base: Result | None = None,
        history: History | None = None,
        transient: bool = False,
    ) -> Result:
        """For the package's own use. A `transient` result is soon dropped, so it may stay in pinned memory."""
        segmenter, scan, clicks = self._segmenter, self._prepared, prompt.clicks
        under = None if base is None else (base.labels, base.label_map.key)  # Here, to spare the model's thread.

        def work(step: Progress) -> "Segmentation":
            if clicks is None:
                return segmenter.label(scan, prompt.class_ids, step)
            if under is not None:
                return segmenter.correct(scan, clicks, *under, step)
            return segmenter.click(scan, clicks, step, history.clicked if history else None)

        if clicks is not None:
            clicks.check_inside(self.shape)
        made = self._worker.run(work, progress, cancel, urgent=clicks is not None)
        labels = made.label_map
        if made.pinned and not transient:
            labels = replace(labels, values=copied(labels.values))
        if history is not None and clicks is not None:
            history.clicked = made.clicked

        warnings = (*prompt.warnings, *self.volume.warnings, *made.warnings)
        if labels.is_empty():
            cause = "the clicks lie on the object" if clicks else "the scan shows the classes that were asked for"
            warnings += (f"The result is empty: no voxel got a label. Check that {cause}.",)
        return Result(self.volume, labels, prompt, self.origin, segmenter.backend, warnings, made.seconds)

    def correct_on_device(self, clicks: Clicks, base: "Base") -> tuple["Tensor", tuple[str, ...]]:
        """For the server, whose labels stay on the device: what `click` makes of `base`, and the run's warnings."""
        self._check_takes_clicks()
        clicks.check_inside(self.shape)
        return self._worker.run(lambda _: self._segmenter.correct_on_device(self._prepared, clicks, base), urgent=True)

    def _check_takes_clicks(self) -> None:
        if self.origin.settings.model.ctmr:
            raise InputError("The CT+MR model takes no clicks. Use the CT model.")

    def _class_prompt(self, classes: Any) -> Prompt:
        settings = self.origin.settings
        return class_prompt(classes, settings.model.ctmr, settings.scan.modality)

"""An open scan whose network runs in this process."""

from collections.abc import Callable
from dataclasses import replace
from threading import Event
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..anatomy.prompts import Clicks, Prompt
from ..outputs.record import Origin
from ..outputs.result import Result
from ..volumes.slabs import copied
from .scan import OpenScan
from .worker import Progress, Worker

if TYPE_CHECKING:
    from torch import Tensor

    from ..segment.corrections import Base
    from ..segment.segmenter import Scan, Segmentation, Segmenter


class LocalScan(OpenScan):
    """A scan on its working grid, with the segmenter and the thread that answer its prompts."""

    def __init__(
        self, prepared: "Scan", origin: Origin, seconds: dict[str, float], segmenter: "Segmenter", worker: Worker
    ) -> None:
        super().__init__(prepared.volume, origin, seconds)
        self._prepared = prepared
        self._segmenter = segmenter
        self._worker = worker

    @property
    def nbytes(self) -> int:
        """The memory that it holds, on the host and on the GPU together."""
        return super().nbytes + self._prepared.grid.image.nbytes

    def answer(
        self,
        prompt: Prompt,
        progress: Progress | None = None,
        cancel: Event | None = None,
        *,
        base: Result | None = None,
        transient: bool = False,
    ) -> Result:
        clicks = prompt.clicks
        under = None if base is None else (base.labels, base.label_map.key)  # Here, to spare the model's thread.

        def work(segmenter: "Segmenter", scan: "Scan", step: Progress) -> "Segmentation":
            if clicks is None:
                return segmenter.label(scan, prompt.class_ids, step)
            if under is not None:
                return segmenter.correct(scan, clicks, *under, step)
            return segmenter.click(scan, clicks, step)

        return self.run(work, prompt, progress, cancel, transient)

    def run(
        self,
        work: Callable[["Segmenter", "Scan", Progress], "Segmentation"],
        prompt: Prompt,
        progress: Progress | None,
        cancel: Event | None,
        transient: bool,
    ) -> Result:
        """Run `work` on the model's thread, and return its labels as the result of `prompt`. Clicks jump the queue."""
        clicks = prompt.clicks
        if clicks is not None:
            clicks.check_inside(self.shape)
        made = self._worker.run(
            lambda step: work(self._segmenter, self._prepared, step), progress, cancel, urgent=clicks is not None
        )
        labels = made.label_map
        if made.pinned and not transient:
            labels = replace(labels, values=copied(labels.values))

        warnings = (*prompt.warnings, *self.volume.warnings, *made.warnings)
        if labels.is_empty():
            cause = "the clicks lie on the object" if clicks else "the scan shows the classes that were asked for"
            warnings += (f"The result is empty: no voxel got a label. Check that {cause}.",)
        return Result(self.volume, labels, prompt, self.origin, self._segmenter.backend, warnings, made.seconds)

    def correct_on_device(self, clicks: Clicks, base: "Base") -> tuple["Tensor", tuple[str, ...]]:
        """For the server, whose labels stay on the device: what `click` makes of `base`, and the run's warnings."""
        self._check_takes_clicks()
        clicks.check_inside(self.shape)
        return self._worker.run(lambda _: self._segmenter.correct_on_device(self._prepared, clicks, base), urgent=True)

    def _probability(self, class_id: int, progress: Progress | None, cancel: Event | None) -> NDArray[np.float32]:
        return self._worker.run(
            lambda step: self._segmenter.probability(self._prepared, class_id, step), progress, cancel
        )

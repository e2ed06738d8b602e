"""An open scan whose network runs in this process."""

from collections.abc import Sequence
from threading import Event
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..anatomy.prompts import Clicks
from ..common.background import in_background
from ..outputs.record import Origin
from ..volumes.label_map import LabelMap
from .scan import Labelling, OpenScan
from .worker import Progress, Worker

if TYPE_CHECKING:
    from torch import Tensor

    from ..segment.segmenter import PreparedScan, Prior, Segmentation, Segmenter


class LocalScan(OpenScan):
    """A scan on its working grid, with the segmenter and the thread that answer its prompts."""

    def __init__(
        self,
        prepared: "PreparedScan",
        origin: Origin,
        seconds: dict[str, float],
        segmenter: "Segmenter",
        worker: Worker,
    ) -> None:
        super().__init__(prepared.volume, origin, seconds)
        self._prepared = prepared
        self._segmenter = segmenter
        self._worker = worker

    @property
    def nbytes(self) -> int:
        """The memory that it holds, on the host and on the GPU together."""
        return super().nbytes + self._prepared.grid.image.nbytes

    def run_classes(
        self,
        layers: Sequence[Sequence[int]],
        progress: Progress | None = None,
        cancel: Event | None = None,
        transient: bool = False,
    ) -> Labelling:
        made = self._worker.run(
            lambda step: self._segmenter.label(self._prepared, *layers, progress=step), progress, cancel
        )
        return self._labelling(made, transient)

    def run_clicks(
        self,
        clicks: Clicks,
        start: LabelMap | None = None,
        progress: Progress | None = None,
        cancel: Event | None = None,
        transient: bool = False,
    ) -> Labelling:
        return self._labelling(self._click(clicks, start, progress, cancel), transient)

    def refine_logits(
        self, clicks: Clicks, prior: "Prior | None", progress: Progress | None, cancel: Event | None
    ) -> tuple[Labelling, "Tensor | None"]:
        """Apply clicks to an earlier call's logits. Returns the transient labels, and the logits to go on from."""
        made = self._click(clicks, prior, progress, cancel)
        return self._labelling(made, transient=True), made.logits

    def run_probability(self, class_id: int, progress: Progress | None, cancel: Event | None) -> NDArray[np.float32]:
        return self._worker.run(
            lambda step: self._segmenter.probability(self._prepared, class_id, step), progress, cancel
        )

    def _click(
        self, clicks: Clicks, start: "LabelMap | Prior | None", progress: Progress | None, cancel: Event | None
    ) -> "Segmentation":
        self._check_clicks(clicks)
        return self._worker.run(
            lambda step: self._segmenter.click(self._prepared, clicks, start, step), progress, cancel, urgent=True
        )

    def _labelling(self, made: "Segmentation", transient: bool) -> Labelling:
        """The segmenter's labels, which leave its scarce pinned memory unless they are `transient`."""
        for label_map in made.label_maps if made.pinned and not transient else ():
            if label_map.values.shape == label_map.shape:  # The caller gets this very array.
                label_map.move_to_new_memory()
            else:
                in_background(label_map.move_to_new_memory)
        return Labelling(made.label_maps, self._segmenter.backend, made.warnings, made.seconds)

"""Starts a scan's first windows on the GPU while the rest of it is still being inflated or received."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..common.errors import Vista3dError
from ..config.settings import ModelSettings
from ..volumes.geometry import RawVolume
from .worker import Worker

if TYPE_CHECKING:
    from ..segment.first_planes import FirstPlanes
    from ..segment.segmenter import Segmenter


class EarlyStart:
    """A reader's `on_planes` callback, which starts the windows once enough planes have arrived.

    No result can come of this alone. The segmenter keeps those windows only if the scan, once it has been read and
    checked in full, has the very values that they ran on.
    """

    def __init__(self, segmenter: "Segmenter", worker: Worker, settings: ModelSettings, hu_offset: float) -> None:
        self._segmenter = segmenter
        self._worker = worker
        self._settings = settings
        self._hu_offset = hu_offset
        self._planes: FirstPlanes | None = None
        self.is_over = False
        """Whether the windows have started, or never will."""

    def __call__(self, raw: RawVolume, planes_read: int) -> None:
        if self.is_over:
            return
        try:
            self.is_over = self._try(raw, planes_read)
        except Vista3dError:  # The scan meets the same fault on its ordinary way, which reports it.
            self.is_over = True

    def _try(self, raw: RawVolume, planes_read: int) -> bool:
        """Start the windows if that is of use. Returns False if more planes are needed first."""
        from ..segment.first_planes import FirstPlanes

        if self._planes is None:
            in_hu = replace(raw, intercept=raw.intercept + self._hu_offset)
            self._planes = FirstPlanes(in_hu, self._settings)
        planes = self._planes
        if planes.needed is None:
            return True
        if planes_read < planes.needed:
            return False
        if self._worker.is_idle:  # Otherwise, another scan's windows already fill the wait.
            self._worker.run(lambda _: self._segmenter.start_early(planes))
        return True

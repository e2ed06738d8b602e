"""Prepares the first planes of a scan that is still being read, so that its first windows can start early."""

import numpy as np
import torch
from torch import Tensor

from ..config.settings import ModelSettings
from ..volumes.geometry import RawVolume
from ..volumes.volume import Volume
from .device import upload
from .grid import research_steps, scale_hu
from .resample import Shape, source_planes, trilinear


class FirstPlanes:
    """The first `patch_size[2]` planes of the working grid, from stored values that have not been checked yet.

    They are a guess: the file's checksum may yet fail, or the reader may mend its values.
    """

    def __init__(self, raw: RawVolume, settings: ModelSettings) -> None:
        self._raw = raw
        self._depth = settings.patch_size[2]
        self.needed: int | None = None
        """How many of the file's planes it takes. None if no window can start early, and then nothing else is set."""
        # The other pipelines crop to the body, which takes the whole scan.
        if settings.crops or settings.transforms is not None or not raw.values.dtype.isnative:
            return
        self._reorient, self._respace = research_steps(Volume(raw.values, raw.affine, "The scan"), settings)
        is_stored_feet_first = self._reorient.order[2] == 2 and 2 not in self._reorient.flips
        needed = source_planes(self._respace.source_shape, self._respace.backward, self._respace.shape, self._depth)
        if is_stored_feet_first and needed < raw.values.shape[2]:
            self.needed = needed

    @property
    def grid_shape(self) -> Shape:
        """The shape of the whole working grid."""
        return self._respace.shape

    def prepare(self, device: torch.device) -> Tensor:
        """Return the planes, on the device."""
        values = self._raw.values
        if values.dtype == np.uint16:  # PyTorch does little with it, and a CT's values fit in 15 bits.
            values = values.view(np.int16)
        stored = torch.from_numpy(values)

        def read(planes: slice) -> Tensor:
            return self._scaled(self._reorient.apply(upload(stored[..., planes], device)).float())

        respace = self._respace
        return trilinear(read, respace.source_shape, respace.backward, respace.shape, device, self._depth)

    def _scaled(self, stored: Tensor) -> Tensor:
        raw = self._raw
        if (raw.slope, raw.intercept) != (1, 0):
            stored = (stored.double() * raw.slope + raw.intercept).float()
        return scale_hu(stored)

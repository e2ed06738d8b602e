"""A scan on its own grid, and where it came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from numpy.typing import NDArray

from .stored import header_for


@dataclass(frozen=True, eq=False)
class Source:
    """Where a volume came from. A format that has more to tell the writers, as DICOM has, subclasses this."""

    path: Path | None = None
    """The file or folder. None for an image in memory."""
    header: Nifti1Header | None = None
    """The qform, sform and units that the scan came with, if it came with any."""


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: NDArray[Any]
    """(X, Y, Z) finite values, HU for a CT: int16 or float32, writable, native byte order, Fortran order."""
    affine: NDArray[np.float64]
    """4x4, from voxel indices to RAS millimetres."""
    name: str
    """What its results are called after."""
    source: Source = Source()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        """What messages call it."""
        return str(self.source.path or self.name)

    @property
    def header(self) -> Nifti1Header:
        """The geometry that a NIfTI label map on this grid is written with."""
        return header_for(self.voxels.shape, self.affine) if self.source.header is None else self.source.header

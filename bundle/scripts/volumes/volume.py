"""A scan on its own grid, and where it came from."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from nibabel import orientations
from nibabel.nifti1 import Nifti1Header
from numpy.typing import NDArray

from .dicom.series import Series
from .geometry import header_for, is_sheared, without_shear
from .nifti import in_millimetres

if TYPE_CHECKING:
    from pydicom import Dataset

_SAMPLES_PER_AXIS = 16
"""Enough voxels to tell two scans apart. Hashing them all would take longer than a click."""


@dataclass(frozen=True, eq=False)
class Source:
    """Where a volume came from."""

    path: Path | None = None
    """The file or folder. None for an image in memory."""
    header: Nifti1Header | None = None
    """The qform, sform and units that the scan came with, if it came with any."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DicomSource(Source):
    """The DICOM series that a volume came from, with all that the DICOM writers need to refer to it."""

    series: Series
    planes: tuple[int, ...]
    """For each slice, the nearest index on the grid's last axis. The two differ where the spacing changes."""
    tags: "Dataset" = field(repr=False)
    """The first slice's header, with the patient's identity."""


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan's voxels on the grid of its file."""

    voxels: NDArray[Any]
    """(X, Y, Z) finite values, HU for a CT: int16 or float32, writable, native byte order, Fortran order."""
    affine: NDArray[np.float64]
    """4x4, from voxel indices to RAS millimetres."""
    name: str
    """The stem of its results' file names."""
    source: Source = Source()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        """The scan's path, or its name if it has none, for messages."""
        return str(self.source.path or self.name)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of a sample of the voxels. A copy of the scan in another format or axis order has the same one."""
        in_ras_order = orientations.apply_orientation(self.voxels, orientations.io_orientation(self.affine))
        sample = in_ras_order[
            tuple(slice(None, None, max(size // _SAMPLES_PER_AXIS, 1)) for size in in_ras_order.shape)
        ]
        values = sample.astype("<f4") + 0  # The sum turns -0.0 into 0.0.
        return xxhash.xxh64_hexdigest(values.tobytes())

    @property
    def header(self) -> Nifti1Header:
        """The geometry that a NIfTI label map on this grid is written with."""
        return header_for(self.voxels.shape, self.affine) if self.source.header is None else self.source.header

    @property
    def itk_affine(self) -> NDArray[np.float64]:
        """The affine to RAS millimetres with which ITK reads the scan. It drops a shear from DICOM and NIfTI."""
        header = self.source.header
        if not is_sheared(self.affine):
            return self.affine
        if header is not None:
            return in_millimetres(header.get_qform(), header)
        return self.affine if self.series is None else without_shear(self.affine)

    @property
    def series(self) -> Series | None:
        """The DICOM series that it was read from, if any."""
        return self.source.series if isinstance(self.source, DicomSource) else None

"""A scan as its file stores it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Volume:
    """One 3D scan on its file's own grid."""

    voxels: NDArray[Any]
    """(X, Y, Z) finite values, HU for a CT: int16 or float32, writable, native byte order, Fortran order."""
    affine: NDArray[np.float64]
    """4x4, from voxel indices to RAS millimetres."""
    header: Nifti1Header
    """The qform, sform and units that a label map on this grid is written with."""
    path: Path
    stem: str
    """The name that results are called after."""
    warnings: tuple[str, ...] = ()

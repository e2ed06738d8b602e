"""What every file format's reader delivers, and the checks on shape and geometry that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from numpy.typing import NDArray

from ..common.errors import InputError

MAX_VOXELS = 4_000_000_000
"""A whole body in 0.5 mm slices, 512 x 512 x 4000, has about a quarter of this."""

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Stored:
    """A scan before its values are rescaled and checked."""

    values: NDArray[Any]
    """(X, Y, Z) of any real type and byte order. The reader gives it away: it is converted in place."""
    affine: NDArray[np.float64]
    """4x4, from voxel indices to RAS millimetres."""
    header: Nifti1Header
    warnings: tuple[str, ...] = ()
    slope: float = 1.0
    intercept: float = 0.0


def size_text(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def checked_shape(path: Path, shape: Sequence[int]) -> tuple[int, int, int]:
    """The three spatial sizes of `shape`, whose further axes must have length 1."""
    sizes = [int(size) for size in shape]
    text = size_text(sizes)
    if min(sizes, default=0) < 1:
        raise InputError(f"{path} is empty: its header gives a size of {text or 0} voxels. Export the scan again.")
    if len(sizes) < 3 or 1 in sizes[:3]:
        raise InputError(f"{path} is a 2D image ({text}). Give the whole 3D scan.")
    if (count := math.prod(sizes[3:])) > 1:
        raise InputError(
            f"{path} holds {count} time points or channels ({text}). Save the one to segment as a 3D file."
        )
    if math.prod(sizes) > MAX_VOXELS:
        raise InputError(
            f"{path} declares {text} voxels, above the limit of {MAX_VOXELS // 10**6:,} million. "
            "If the header is right, crop or downsample the scan."
        )
    return sizes[0], sizes[1], sizes[2]


def check_affine(path: Path, affine: NDArray[np.float64]) -> None:
    """Refuse an affine whose voxels have no volume, or next to none."""
    axes = affine[:3, :3]
    if not np.isfinite(affine).all() or abs(np.linalg.det(axes)) <= 1e-3 * np.linalg.norm(axes, axis=0).prod():
        raise InputError(
            f"{path} has a singular or non-finite affine, {affine[:3].round(4).tolist()}, so its voxels have no place "
            "in the patient. Export the scan again, or correct its spacing and directions."
        )


def is_sheared(affine: NDArray[np.float64]) -> bool:
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(directions.T @ directions, np.eye(3), atol=1e-3)


def blank_header(shape: Sequence[int]) -> Nifti1Header:
    """NIfTI-1, which more programs open, unless an axis is too long for it."""
    header = Nifti1Header() if max(shape) <= np.iinfo(np.int16).max else Nifti2Header()
    header.set_data_shape(shape)
    return header


def header_for(shape: Sequence[int], affine: NDArray[np.float64]) -> Nifti1Header:
    """The header of a label map for a scan that came without a NIfTI header."""
    header = blank_header(shape)
    # A qform cannot hold a shear. Marking it unset keeps viewers from showing the mask in the wrong place.
    header.set_qform(affine, code="unknown" if is_sheared(affine) else "scanner")
    header.set_sform(affine, code="scanner")
    header.set_xyzt_units("mm")
    return header

"""What the reader of every format returns, and the checks on shape and geometry that they share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from numpy.typing import NDArray

from ..common.errors import InputError
from ..common.memory_limit import check_memory

MAX_VOXELS = 4_000_000_000
"""A whole body in 0.5 mm slices, 512 x 512 x 4000, has about a quarter of this."""
MAX_WORKING_VOXELS = 1_500_000_000
"""The limit after a scan has been resampled for the network."""
_BYTES_PER_VOXEL = 3
"""The least that an open scan takes: a 16-bit value and a label."""

MILLIMETRES = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}
"""The length of each unit that a NRRD or MetaImage header may name."""
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
NO_SPACING = "The header gives no voxel size. 1 mm is assumed; the labels are wrong if that is far off."
NO_DIRECTIONS = (
    "The header does not say how the patient lies. Following ITK, its coordinates are taken to run to the "
    "patient's left, back and head (LPS). If they do not, left and right may be swapped in the labels."
)
# Wide enough for any mistake of units, which gets a message of its own later.
_SMALLEST_VOXEL = 1e-7
_LARGEST_VOXEL = 1e5
_FARTHEST_ORIGIN = 1e9


@dataclass(frozen=True, eq=False)
class RawVolume:
    """A scan before its values are rescaled and checked."""

    values: NDArray[Any]
    """(X, Y, Z) of any real type and byte order. The reader gives it away: it is converted in place."""
    affine: NDArray[np.float64]
    """4x4, from voxel indices to RAS millimetres."""
    warnings: tuple[str, ...] = ()
    slope: float = 1.0
    intercept: float = 0.0
    header: Nifti1Header | None = None
    """The geometry of a NIfTI file, as its label map will repeat it."""


def size_text(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def spacing_text(steps: Iterable[float]) -> str:
    return " x ".join(f"{step:.4g}" for step in steps)


def checked_shape(path: Path, shape: Sequence[int]) -> tuple[int, int, int]:
    """Return the three spatial sizes of `shape`. Refuse an image that is empty, 2D, 4D or too large."""
    sizes = [int(size) for size in shape]
    text = size_text(sizes)
    if min(sizes, default=0) < 1:
        raise InputError(f"{path} is empty: its header gives a size of {text or 0} voxels. Export the scan again.")
    if len(sizes) < 3 or 1 in sizes[:3]:
        raise InputError(f"{path} is a 2D image ({text}). Give the whole 3D scan.")
    count = math.prod(sizes[3:])
    if count > 1:
        raise InputError(
            f"{path} holds {count} time points or channels ({text}). Save the one to segment as a 3D file."
        )
    if math.prod(sizes) > MAX_VOXELS:
        raise InputError(
            f"{path} declares {text} voxels, above the limit of {MAX_VOXELS // 10**6:,} million. "
            "If the header is right, crop or downsample the scan."
        )
    check_memory(path, _BYTES_PER_VOXEL * math.prod(sizes), f"its {text} voxels")
    return sizes[0], sizes[1], sizes[2]


def check_affine(path: Path, affine: NDArray[np.float64]) -> None:
    """Refuse an affine whose voxels have no volume, or a size or place that no scan has."""
    axes = affine[:3, :3]
    origin = affine[:3, 3]
    steps = np.abs(axes).max(axis=0)
    has_real_size = steps.min() >= _SMALLEST_VOXEL and steps.max() <= _LARGEST_VOXEL
    has_real_origin = np.abs(origin).max() <= _FARTHEST_ORIGIN
    if np.isfinite(affine).all() and steps.all() and not (has_real_size and has_real_origin):
        raise InputError(
            f"{path} has a voxel spacing of {spacing_text(steps)} and an origin at "
            f"({', '.join(f'{place:.3g}' for place in origin)}), which no scan has. Correct its header."
        )
    if not np.isfinite(affine).all() or abs(np.linalg.det(axes)) <= 1e-3 * np.linalg.norm(axes, axis=0).prod():
        raise InputError(
            f"{path} has a singular or non-finite affine, {affine[:3].round(4).tolist()}, so its voxels have no place "
            "in the patient. Export the scan again, or correct its spacing and directions."
        )


def size_in_mm(shape: Sequence[int], affine: NDArray[np.float64]) -> NDArray[np.float64]:
    """A scan's extent along each of its axes."""
    return np.asarray(np.linalg.norm(affine[:3, :3], axis=0) * shape, np.float64)


def is_sheared(affine: NDArray[np.float64], tolerance: float = 1e-3) -> bool:
    """Whether the cosine between any two axes exceeds `tolerance`, as after a gantry tilt."""
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(directions.T @ directions, np.eye(3), rtol=0, atol=tolerance)


def without_shear(affine: NDArray[np.float64]) -> NDArray[np.float64]:
    """The affine that ITK gives a tilted series: the same origin and spacing, with the slices along their normal."""
    directions, triangle = np.linalg.qr(affine[:3, :3])
    upright = affine.copy()
    upright[:3, :3] = directions * np.sign(np.diag(triangle)) * np.linalg.norm(affine[:3, :3], axis=0)
    return upright


def blank_header(shape: Sequence[int]) -> Nifti1Header:
    """An empty NIfTI header: of version 1, which more programs open, unless an axis is too long for that."""
    header = Nifti1Header() if max(shape) <= np.iinfo(np.int16).max else Nifti2Header()
    header.set_data_shape(shape)
    return header


def header_for(shape: Sequence[int], affine: NDArray[np.float64]) -> Nifti1Header:
    """The header of a label map for a scan that came without a NIfTI header."""
    header = blank_header(shape)
    # A qform cannot hold a shear. ITK refuses a sheared sform unless there is a qform that it can take instead.
    header.set_qform(without_shear(affine), code="scanner")
    header.set_sform(affine, code="scanner")
    header.set_xyzt_units("mm")
    return header

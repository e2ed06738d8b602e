"""Put stored labels on a scan's grid, whichever way their axes run."""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray

from ...common.errors import InputError
from ...volumes.geometry import MAX_VOXELS, size_text
from ...volumes.slabs import Box
from ...volumes.volume import Volume
from ..segments import NO_BOX, bounding_box, box_corner

TOLERANCE = 0.25
"""How far, in voxels, a stored voxel may lie from one of the grid."""


class Grid(NamedTuple):
    """The voxels of a scan or of a label map, without their values."""

    shape: tuple[int, ...]
    affine: NDArray[np.float64]
    """The 4x4 matrix from voxel indices to RAS millimetres."""
    name: str
    """What messages call it."""
    itk_affine: NDArray[np.float64] | None = None
    """The affine without shear, with which an editor built on ITK saves the labels of a tilted scan."""

    @classmethod
    def of(cls, volume: Volume) -> Self:
        return cls(volume.voxels.shape, volume.affine, str(volume), volume.itk_affine)

    def covering(self, other: "Grid") -> "Grid":
        """This grid, extended so that it also holds the corners of another."""
        corners = list(itertools.product(*((0, size - 1) for size in other.shape)))
        indices = np.rint(apply_affine(np.linalg.solve(self.affine, other.affine), corners)).astype(np.int64)
        low = np.minimum(indices.min(axis=0), 0)
        shape = tuple((np.maximum(indices.max(axis=0) + 1, self.shape) - low).tolist())
        if math.prod(shape) > MAX_VOXELS:
            raise InputError(f"{other.name} lies far from {self.name}. Give labels of the same scan.")
        return Grid(shape, self.affine @ from_matvec(np.eye(3), low), self.name)


def align(values: NDArray[Any], affine: NDArray[np.float64], grid: Grid, path: Path) -> tuple[NDArray[Any], Box]:
    """Turn an (X, Y, Z) array to the grid's axes, and say where it then lies. That box may pass the grid's edges."""
    turn = orientations.io_orientation(np.linalg.solve(grid.affine, affine))
    turned = orientations.apply_orientation(values, turn)
    turned_affine = affine @ orientations.inv_ornt_aff(turn, values.shape)
    for accepted in (grid.affine, grid.itk_affine):
        if accepted is None:
            continue
        to_grid = np.linalg.solve(accepted, turned_affine)
        corner = np.rint(to_grid[:3, 3]).astype(np.int64)
        farthest_offset = np.abs(to_grid - from_matvec(np.eye(3), corner)) @ [*turned.shape, 1]
        if farthest_offset.max() <= TOLERANCE:
            return turned, tuple(map(slice, corner.tolist(), (corner + turned.shape).tolist()))
    raise InputError(
        f"{path} lies at another place in the patient than {grid.name}, or has voxels of another size. "
        "Give the labels of this scan, without resampling."
    )


def fill_grid(values: NDArray[Any], affine: NDArray[np.float64], grid: Grid, path: Path) -> NDArray[Any]:
    """Turn an (X, Y, Z) array to the grid's axes. It must cover exactly the grid."""
    if sorted(values.shape) != sorted(grid.shape):
        raise other_grid(path, values.shape, grid)
    turned, box = align(values, affine, grid, path)
    if turned.shape != grid.shape or box_corner(box).any():
        raise other_grid(path, turned.shape, grid)
    return turned


def trim(values: NDArray[Any], box: Box, grid: Grid, path: Path) -> tuple[NDArray[Any], Box]:
    """Cut an array that lies at `box` down to its labelled voxels, which must all be on the grid."""
    inner = bounding_box(values)
    if inner == NO_BOX:
        return values[inner], NO_BOX
    placed = tuple(slice(at.start + span.start, at.start + span.stop) for at, span in zip(box, inner, strict=True))
    if any(span.start < 0 or span.stop > size for span, size in zip(placed, grid.shape, strict=True)):
        raise InputError(f"{path} has labels outside {grid.name}. Give the labels of this scan.")
    return values[inner], placed


def other_grid(path: Path, shape: tuple[int, ...], grid: Grid) -> InputError:
    """The error for a label map of this shape that does not cover exactly the grid."""
    remedy = "Give the labels of this scan, neither cropped nor resampled."
    if shape != grid.shape:
        return InputError(
            f"{path} has {size_text(shape)} voxels, but {grid.name} has {size_text(grid.shape)}. {remedy}"
        )
    return InputError(f"{path} lies at another place in the patient than {grid.name}. {remedy}")


def as_ids(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Copy stored values as uint8 or uint16 ids, in Fortran order. `name` is what an error calls the array."""
    with np.errstate(invalid="ignore"):
        ids = values.astype(np.uint8 if values.max() <= 255 else np.uint16, order="F")
    if not np.array_equal(ids, values):
        raise InputError(f"{name} is no label map: its values are not all whole numbers from 0 to 65535.")
    return ids

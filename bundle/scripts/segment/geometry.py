"""The geometric steps from a file's grid to the working grid. Each maps points forward, and labels back."""

import itertools
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray
from torch import Tensor

from .resample import Matrix, Patch, Shape, footprint, nearest

AFFINE_TOL = 1e-3
"""MONAI's tolerance for two grids being the same."""
MAX_SKEW = 0.01
"""The cosine of the angle between two axes, about 0.6 degrees off square, up to which they count as orthogonal."""
_SAME_PLACE_VOXELS = 1e-3


class GridChange(Protocol):
    """One change of grid."""

    @property
    def forward(self) -> Matrix:
        """4x4, from voxel indices before the step to those after it."""

    def restore(self, labels: Patch) -> Patch:
        """Labels on the grid after the step, put on the grid before it."""


@dataclass(frozen=True, eq=False)
class Reorient:
    """Flips and swaps axes to the nearest of right, anterior, superior."""

    order: tuple[int, ...]
    """For each new axis, the old one that it was."""
    flips: tuple[int, ...]
    """The old axes that are reversed."""
    backward: Matrix
    """4x4, from new voxel indices to old ones."""

    @classmethod
    def to_ras(cls, affine: Matrix, shape: Shape) -> Self:
        axes = orientations.io_orientation(affine)
        order = np.argsort(axes[:, 0])
        flips = np.flatnonzero(axes[:, 1] < 0)
        return cls(tuple(order.tolist()), tuple(flips.tolist()), orientations.inv_ornt_aff(axes, shape))

    @property
    def forward(self) -> Matrix:
        return np.linalg.inv(self.backward).astype(np.float64)

    def apply(self, image: Tensor) -> Tensor:
        return self._flip(image).permute(self.order)

    def source_of(self, image: Tensor, planes: slice) -> Tensor:
        """The part of an image that `apply` turns into these planes of the new last axis."""
        axis = self.order[2]
        start = image.shape[axis] - planes.stop if axis in self.flips else planes.start
        return image.narrow(axis, start, planes.stop - planes.start)

    def restore(self, labels: Patch) -> Patch:
        axes = np.argsort(self.order).tolist()
        shape = tuple(labels.shape[axis] for axis in axes)
        box = [labels.box[axis] for axis in axes]
        start = (shape[axis] - span.stop if axis in self.flips else span.start for axis, span in enumerate(box))
        return Patch(self._flip(labels.values.permute(axes)), tuple(start), shape)

    def _flip(self, tensor: Tensor) -> Tensor:
        return tensor.flip(self.flips) if self.flips else tensor


def without_rotation(affine: Matrix) -> Matrix:
    """A diagonal affine of the voxel sizes, if the axes are all but orthogonal. Otherwise `affine` itself.

    MONAI aligns an exactly orthogonal grid by its corner and any other by its centre, and rounds sizes that may fall on
    a half. Without this, the last digit of a header would move the grid, and so the labels.
    """
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    directions = affine[:3, :3] / sizes
    skew = np.abs(directions.T @ directions - np.eye(3)).max()
    if skew > MAX_SKEW:
        return affine
    # Sizes that came through a rotation, a skew or another unit go back to what a plain NIfTI header would hold.
    noisy = (sizes != sizes.astype(np.float32)) & np.isclose(sizes, sizes.round(4), rtol=3e-7 + skew**2, atol=0)
    sizes = np.where(noisy, sizes.round(4), sizes).astype(np.float32)
    return np.diag([*sizes, 1.0]).astype(np.float64)


def covering_grid(shape: Shape, affine: Matrix, spacing: Matrix) -> tuple[NDArray[np.int_], Matrix]:
    """The sizes and affine of an orthogonal grid over a scan. To the last bit, they are MONAI's."""
    axes = affine[:3, :3]
    target = np.eye(4)
    target[:3, :3] = axes @ np.linalg.inv(np.linalg.cholesky(axes.T @ axes).T) @ np.diag(spacing)
    ends = [(0.0, size - 1.0) for size in shape]
    corners = np.ascontiguousarray(np.array(list(itertools.product(*ends, [1.0]))).T)  # (4, 8)
    inside = (np.linalg.solve(target, affine) @ corners)[:3]
    sizes = np.round(np.ptp(inside, axis=1) + 1)
    # It starts at the corner that is first along every axis. A sheared scan has none, and the centres coincide.
    firsts = np.flatnonzero((inside - inside.min(axis=1, keepdims=True) <= 1e-8).all(axis=0))
    if len(firsts):
        target[:3, 3] = (affine @ corners)[:3, firsts[0]]
    else:
        target[:3, 3] = axes @ np.divide(shape, 2) + affine[:3, 3] - target[:3, :3] @ (sizes / 2)
    return sizes.astype(int), target


def _spaced_grid(spacing: tuple[float, ...], affine: Matrix, shape: Shape) -> tuple[NDArray[np.int_], Matrix]:
    """The `covering_grid` of MONAI's `Spacing`, which leaves alone an axis that is within a tolerance of `spacing`."""
    present = np.sqrt(np.square(affine[:3, :3]).sum(0))
    return covering_grid(shape, affine, np.where(np.abs(present - spacing) <= AFFINE_TOL, present, spacing))


def monai_shares_our_grid(spacing: tuple[float, ...], affine: Matrix, shape: Shape) -> bool:
    """Whether MONAI's `Spacing` samples a scan where `Respace` does. Its grid depends on rotation and origin."""
    ours = Respace.to(spacing, affine, shape)
    sizes, target = _spaced_grid(spacing, affine, shape)
    offsets = np.abs(np.linalg.solve(affine, target) - ours.backward) @ [*sizes, 1]
    return tuple(sizes) == ours.shape and bool(offsets.max() <= _SAME_PLACE_VOXELS)


@dataclass(frozen=True, eq=False)
class Respace:
    """Resamples to the grid that MONAI's `Spacing` makes. An oblique scan gets the grid that it would get upright."""

    source_shape: Shape
    shape: Shape
    affine: Matrix
    """4x4, from the new grid's indices to RAS millimetres."""
    forward: Matrix
    """4x4, from old voxel indices to new ones. `backward` is its inverse."""
    backward: Matrix

    @classmethod
    def to(cls, spacing: tuple[float, ...], affine: Matrix, shape: Shape) -> Self:
        """The step to `spacing`, in millimetres, from a grid of `shape` with `affine`."""
        real = affine
        affine = without_rotation(affine)
        sizes, target = _spaced_grid(spacing, affine, shape)
        backward = np.linalg.solve(affine, target).astype(np.float64)
        # MONAI also leaves alone a whole grid that is within its tolerance.
        same = np.allclose(backward, np.eye(4), atol=AFFINE_TOL) or np.allclose(affine, target, atol=AFFINE_TOL)
        if same and tuple(sizes) == shape:
            return cls(shape, shape, real, np.eye(4), np.eye(4))
        forward = np.linalg.solve(affine @ backward, affine).astype(np.float64)
        return cls(shape, tuple(sizes.tolist()), real @ backward, forward, backward)

    def restore(self, labels: Patch) -> Patch:
        return nearest(labels, self.forward, self.source_shape, footprint(labels.box, self.backward, self.source_shape))


@dataclass(frozen=True, eq=False)
class Crop:
    """Cuts a box, whose first voxel is `start`, from a grid of `source_shape`."""

    source_shape: Shape
    start: Shape

    @property
    def forward(self) -> Matrix:
        matrix = np.eye(4)
        matrix[:3, 3] = np.negative(self.start)
        return matrix

    def restore(self, labels: Patch) -> Patch:
        return Patch(labels.values, tuple(np.add(labels.start, self.start).tolist()), self.source_shape)

"""The steps from a file's grid to the working grid. Each takes points forward and labels back."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from monai.data.utils import AFFINE_TOL, compute_shape_offset, zoom_affine
from nibabel import orientations
from torch import Tensor

from .resample import Matrix, Shape, nearest

MAX_SKEW = 0.01
"""The cosine of the angle between two axes, about 0.6 degrees off square, up to which they count as orthogonal."""


class Step(Protocol):
    @property
    def forward(self) -> Matrix:
        """4x4, from voxel indices before the step to those after it."""

    def restore(self, labels: Tensor) -> Tensor:
        """Labels on the grid after the step, put on the grid before it."""


@dataclass(frozen=True, eq=False)
class Reorient:
    """Flips and swaps axes to the nearest of right, anterior, superior."""

    order: tuple[int, ...]
    flips: tuple[int, ...]
    backward: Matrix

    @classmethod
    def to_ras(cls, affine: Matrix, shape: Shape) -> Self:
        axes = orientations.io_orientation(affine)
        order, flips = np.argsort(axes[:, 0]), np.flatnonzero(axes[:, 1] < 0)
        return cls(tuple(order.tolist()), tuple(flips.tolist()), orientations.inv_ornt_aff(axes, shape))

    @property
    def forward(self) -> Matrix:
        return np.linalg.inv(self.backward).astype(np.float64)

    def apply(self, image: Tensor) -> Tensor:
        return self._flip(image).permute(self.order)

    def restore(self, labels: Tensor) -> Tensor:
        return self._flip(labels.permute(np.argsort(self.order).tolist()))

    def _flip(self, tensor: Tensor) -> Tensor:
        return tensor.flip(self.flips) if self.flips else tensor


def _squared(affine: Matrix) -> Matrix:
    """The voxel sizes alone, if the axes are all but orthogonal.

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
    return np.diag([*np.where(noisy, sizes.round(4), sizes).astype(np.float32), 1.0]).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Respace:
    """The grid that MONAI's `Spacing` makes; for an oblique scan, the one that it would make without the rotation."""

    source_shape: Shape
    shape: Shape
    affine: Matrix
    forward: Matrix
    backward: Matrix

    @classmethod
    def to(cls, spacing: tuple[float, ...], affine: Matrix, shape: Shape) -> Self:
        real, affine = affine, _squared(affine)
        # MONAI leaves alone an axis, and then a grid, that is within a tolerance of what is asked.
        present = np.sqrt(np.square(affine[:3, :3]).sum(0))
        target = zoom_affine(affine, np.where(np.abs(present - spacing) <= AFFINE_TOL, present, spacing), False)
        sizes, target[:3, 3] = compute_shape_offset(shape, affine, target)
        backward = np.linalg.solve(affine, target)
        same = np.allclose(backward, np.eye(4), atol=AFFINE_TOL) or np.allclose(affine, target, atol=AFFINE_TOL)
        if same and tuple(sizes) == shape:
            return cls(shape, shape, real, np.eye(4), np.eye(4))
        forward = np.linalg.solve(affine @ backward, affine).astype(np.float64)
        return cls(shape, tuple(sizes.tolist()), real @ backward, forward, backward)

    def restore(self, labels: Tensor) -> Tensor:
        return nearest(labels, self.forward, self.source_shape)


@dataclass(frozen=True, eq=False)
class Crop:
    source_shape: Shape
    box: tuple[slice, ...]

    @classmethod
    def around(cls, mask: Tensor, margin: int) -> Self:
        """The box of a mask that is not empty, with as much of `margin` as fits."""
        box = []
        for axis, size in enumerate(mask.shape):
            filled = mask.any(dim=[other for other in range(3) if other != axis]).nonzero()
            box.append(slice(max(int(filled[0]) - margin, 0), min(int(filled[-1]) + 1 + margin, size)))
        return cls(tuple(mask.shape), tuple(box))

    @property
    def forward(self) -> Matrix:
        matrix = np.eye(4)
        matrix[:3, 3] = [-span.start for span in self.box]
        return matrix

    def restore(self, labels: Tensor) -> Tensor:
        whole = labels.new_zeros(self.source_shape)
        whole[self.box] = labels
        return whole

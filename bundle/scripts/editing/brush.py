"""The voxels that a stroke of a round brush covers. The page's `stroke.js` draws the same ones ahead of the reply."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common import values
from ..common.errors import InputError
from ..volumes.volume import Volume
from .mask import Mask

LARGEST_RADIUS_MM = 50
MOST_WORK = 2 * 10**9
"""The most voxels that one stroke may test, summed over its straight parts."""
_LEAST_REACH = {2: math.sqrt(0.51), 3: math.sqrt(0.76)}
"""The smallest radius of a disc and of a ball, in voxels: just over half a diagonal, so it covers its own voxel."""


@dataclass(frozen=True)
class Stroke:
    """A brush that is drawn along straight lines from point to point."""

    points: Sequence[Sequence[float]]
    """(i, j, k) indices of the scan's own array, which may be fractional or lie outside it."""
    radius_mm: float
    axis: int | None = None
    """The array axis across which the brush is a disc, in the first point's slice. None makes it a ball."""
    hu: tuple[float, float] | None = None
    """The lowest and the highest value of the voxels that it may change."""

    def __post_init__(self) -> None:
        try:
            points = np.asarray(self.points, np.float64)
            hu = np.asarray((0, 0) if self.hu is None else self.hu, np.float64)
            radius = float(self.radius_mm)
        except (TypeError, ValueError):
            raise InputError("A stroke's points, radius_mm and hu must be numbers.") from None
        if points.ndim != 2 or points.shape[1] != 3 or not len(points) or not (np.abs(points) < 1e6).all():
            raise InputError("A stroke needs one or more voxel indices, such as [(128, 128, 16), (140, 128, 16)].")
        if not 0 < radius <= LARGEST_RADIUS_MM:
            raise values.refusal("radius_mm", f"above 0 and at most {LARGEST_RADIUS_MM}", self.radius_mm)
        if self.axis not in (None, 0, 1, 2):
            raise values.refusal("axis", "0, 1 or 2, or None for a ball", self.axis)
        if hu.shape != (2,) or not hu[0] <= hu[1]:
            raise values.refusal("hu", "two numbers, the lower first", self.hu)

    def cover(self, volume: Volume) -> Mask:
        """The voxels of a scan whose centres the brush passes over, and whose values are in range."""
        points = np.array(self.points, np.float64)
        spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)
        reach = np.maximum(float(self.radius_mm) / spacing, _LEAST_REACH[3 if self.axis is None else 2])
        margin = reach.copy()
        if self.axis is not None:
            points[:, self.axis] = np.rint(points[0, self.axis])
            margin[self.axis] = 0

        def bounds(part: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
            """The first indices, and those past the last, of the box that the brush reaches from these points."""
            first = np.ceil(part.min(axis=0) - margin).clip(0, volume.voxels.shape)
            stop = (np.floor(part.max(axis=0) + margin) + 1).clip(first, volume.voxels.shape)
            return first.astype(np.int64), stop.astype(np.int64)

        lines = [np.array(pair) for pair in itertools.pairwise([points[0], *points])]
        boxes = [bounds(line) for line in lines]
        if sum(math.prod((stop - first).tolist()) for first, stop in boxes) > MOST_WORK:
            raise InputError("That stroke is too long for so large a brush. Paint it in several strokes.")

        corner, end = bounds(points)
        covered = np.zeros(end - corner, np.bool_, order="F")
        for line, (first, stop) in zip(lines, boxes, strict=True):
            part = covered[tuple(map(slice, first - corner, stop - corner))]
            _mark_near_line(part, first, line, reach)
        if self.hu is not None:
            lowest, highest = map(float, self.hu)
            voxels = volume.voxels[tuple(map(slice, corner, end))]
            covered &= (voxels >= lowest) & (voxels <= highest)
        return Mask.of(covered, corner.tolist())


def _mark_near_line(covered: NDArray[np.bool_], corner: NDArray[Any], line: NDArray[Any], reach: NDArray[Any]) -> None:
    """Set the voxels of a box that lie within `reach`, in voxels along each axis, of the line between two points."""
    # In units of the reach, the brush is a ball of radius 1.
    start, end = line
    dx, dy, dz = (end - start) / reach
    length = dx * dx + dy * dy + dz * dz or 1
    xs, ys, zs = ((corner[a] + np.arange(covered.shape[a]) - start[a]) / reach[a] for a in range(3))
    x, y = xs[:, None], ys[None, :]
    for plane, z in zip(covered.transpose(2, 0, 1), zs, strict=True):
        along = ((x * dx + y * dy + z * dz) / length).clip(0, 1)
        plane |= (x - along * dx) ** 2 + (y - along * dy) ** 2 + (z - along * dz) ** 2 <= 1

"""Resampling between two voxel grids, a slab at a time, on whichever device holds the tensor."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..volumes.slabs import Box

Shape = tuple[int, ...]
Matrix = NDArray[np.float64]

SLAB_VOXELS = 1 << 23


@dataclass(frozen=True, eq=False)
class Patch:
    """The values in one box of a grid that is zero elsewhere."""

    values: Tensor
    start: Shape
    """The box's first voxel."""
    shape: Shape
    """The shape of the whole grid."""

    @classmethod
    def of(cls, whole: Tensor) -> Self:
        """A patch that fills its grid."""
        return cls(whole, (0, 0, 0), tuple(whole.shape))

    @classmethod
    def around(cls, whole: Tensor, margin: int = 0) -> Self:
        """The box of all that is not zero, with as much of `margin` as fits. If all is zero, one voxel."""
        along_z = whole.any(dim=2)
        projections = [along_z.any(dim=1), along_z.any(dim=0), whole.any(dim=0).any(dim=0)]
        filled = torch.cat(projections).cpu().numpy()  # Joined, so that the device is waited for once.
        spans = [np.flatnonzero(axis).tolist() or [0] for axis in np.split(filled, np.cumsum(whole.shape[:2]))]
        box = tuple(slice(max(span[0] - margin, 0), span[-1] + 1 + margin) for span in spans)
        return cls(whole[box], tuple(span.start for span in box), tuple(whole.shape))

    @property
    def box(self) -> Box:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.values.shape, strict=True))

    def whole(self) -> Tensor:
        """The whole grid: `values` itself if they fill it, and else a new tensor in Fortran order."""
        if self.values.shape == self.shape:
            return self.values
        whole = self.values.new_zeros(self.shape[::-1]).permute(2, 1, 0)
        whole[self.box] = self.values
        return whole


def footprint(box: Box, matrix: Matrix, shape: Shape) -> Box:
    """The box, in a grid of `shape`, onto which `matrix` maps `box`. It has room for rounding on both grids."""
    corners = itertools.product(*((span.start - 1.5, span.stop + 0.5) for span in box), [1])
    reached = np.array(list(corners)) @ matrix[:3].T
    low = np.clip(np.floor(reached.min(0)) - 1, 0, np.subtract(shape, 1)).astype(int)
    high = np.clip(np.ceil(reached.max(0)) + 2, 1, shape).astype(int)
    return tuple(map(slice, low.tolist(), high.tolist()))


def trilinear(
    read: Callable[[slice], Tensor],
    source_shape: Shape,
    matrix: Matrix,
    shape: Shape,
    device: torch.device,
    planes: int | None = None,
) -> Tensor:
    """Sample a source at `matrix @ index` for each index of `shape`, repeating the border. Float32.

    Args:
        read: Returns some planes of the source's last axis, as float32 on `device`. So the source is never there whole.
        planes: Make only this many planes of the last axis, with the very same values.
    """
    slabs = _target_slabs(source_shape, shape, planes or shape[2])
    result = torch.empty([span.stop for span in slabs[-1]], device=device)
    for box in slabs:
        low, high = _source_bounds(box, matrix, source_shape)
        *across, along = map(slice, low.tolist(), high.tolist())
        values = read(along)[tuple(across)]

        # grid_sample wants -1..1 across the values, last axis first.
        rows = 2 * matrix[:3] / (high - low)[:, None]
        rows[:, 3] += (1 - 2 * low) / (high - low) - 1
        x, y, z = (torch.arange(span.start, span.stop, dtype=torch.float64, device=device) for span in box)
        axes = [x[:, None, None], y[:, None], z]
        grid = torch.stack([_dot(row, axes).float().expand(len(x), len(y), len(z)) for row in rows[::-1]], dim=-1)
        sampled = functional.grid_sample(values[None, None], grid[None], padding_mode="border", align_corners=False)
        result[box] = sampled[0, 0]
    return result[..., :planes]


def source_planes(source_shape: Shape, matrix: Matrix, shape: Shape, planes: int) -> int:
    """How many of the source's first planes `trilinear` reads to make its own first `planes`."""
    slabs = _target_slabs(source_shape, shape, planes)
    return max(int(_source_bounds(box, matrix, source_shape)[1][2]) for box in slabs)


def _target_slabs(source_shape: Shape, shape: Shape, planes: int) -> list[Box]:
    """The boxes in which `trilinear` fills its result, as far as they reach into the first `planes`."""
    slabs = _slabs(shape, max(math.prod(shape), math.prod(source_shape)))
    return [(slice(0, shape[0]), slice(0, shape[1]), slab) for slab in slabs if slab.start < planes]


def _source_bounds(box: Box, matrix: Matrix, source_shape: Shape) -> tuple[NDArray[np.int_], NDArray[np.int_]]:
    """The start and the stop, on each axis, of the source voxels that the samples in `box` lie between."""
    corners = np.array(list(itertools.product(*((span.start, span.stop - 1) for span in box), [1]))) @ matrix[:3].T
    last = np.array(source_shape) - 1
    low = np.clip(np.floor(corners.min(0)), 0, last).astype(int)
    high = np.clip(np.ceil(corners.max(0)), 0, last).astype(int) + 1
    return low, high


def nearest(source: Patch, matrix: Matrix, shape: Shape, box: Box) -> Patch:
    """Take the voxel of `source` nearest to `matrix @ index` for each index in `box` of `shape`. Fortran order.

    At spacings such as 0.75 mm, every other voxel lies midway between two of the working grid, and rounding error picks
    the side. The arithmetic is therefore that of MONAI's resampler, step for step, in normalised float64 coordinates.
    """
    # A border of zeros stands for the rest of the source's grid. The grid's own edge repeats.
    borders = [
        (int(span.start > 0), int(span.stop < size)) for span, size in zip(source.box, source.shape, strict=True)
    ]
    sides = [side for pair in reversed(borders) for side in pair]
    values = (functional.pad(source.values, sides) if any(sides) else source.values).contiguous()
    origin = [start - before for start, (before, _) in zip(source.start, borders, strict=True)]
    sampling = _sampling(np.asarray(matrix, np.float64).tobytes(), tuple(source.shape), tuple(shape))

    def in_values(index: Tensor, axis: int) -> Tensor:
        """Turn indices of the source's whole grid into those of `values`."""
        return (index - origin[axis]).clamp_(0, values.shape[axis] - 1)

    if sampling.is_aligned:  # The axes can be gathered one after another.
        result = values.permute(sampling.source_axes[::-1]).contiguous()  # (z, y, x)
        for axis, source_axis in enumerate(sampling.source_axes):
            index = in_values(sampling.indices[axis][box[axis]], source_axis)
            result = result[(slice(None),) * (2 - axis) + (index.to(values.device),)]
    else:
        x, y, z = (whole[span].to(values.device) for whole, span in zip(sampling.coordinates, box, strict=True))
        result = values.new_empty(len(z), len(y), len(x))
        for planes in _slabs((len(x), len(y), len(z)), result.numel()):
            first, second, third = (
                in_values(sampling.source_index(axis, x, y, z[planes]), axis) * values.stride(axis) for axis in range(3)
            )
            result[planes] = values.take(first + second + third)
    return Patch(result.permute(2, 1, 0), tuple(span.start for span in box), shape)


class _Sampling:
    """Which voxel of a grid of `source_shape` is nearest to `matrix @ index`, for each index of `shape`."""

    def __init__(self, matrix: Matrix, source_shape: Shape, shape: Shape) -> None:
        self._source_shape = source_shape
        to_indices = torch.from_numpy(np.linalg.inv(_normalising(shape).numpy()))
        self._rows = (_normalising(source_shape) @ torch.from_numpy(matrix.copy())[None] @ to_indices)[0, :3].numpy()
        """From the normalised coordinates x, y and z of the result to those of the source."""
        self.coordinates = [torch.linspace(-1, 1, n, dtype=torch.float64) * (n - 1) / n for n in shape]
        """The normalised coordinates along each axis of the result."""
        self.is_aligned = np.count_nonzero(self._rows[:, :3]) == 3
        """Whether each axis of the source follows one axis of the result."""
        self.source_axes: list[int] = np.abs(self._rows[:, :3]).argmax(axis=0).tolist()
        """If aligned, the axis of the source that follows each axis of the result."""

    @cached_property
    def indices(self) -> list[Tensor]:
        """If aligned, for each axis of the result, the index on its source axis at each of its voxels."""
        return [self.source_index(axis, *self.coordinates).flatten() for axis in self.source_axes]

    def source_index(self, axis: int, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """The index along one axis of the source, at some of `coordinates`. It broadcasts to (z, y, x)."""
        unit = _dot(self._rows[axis, [2, 1, 0, 3]], [z[:, None, None], y[:, None], x]) + 1
        return ((unit * self._source_shape[axis] - 1) / 2).round_().long()


@lru_cache(maxsize=16)
def _sampling(matrix: bytes, source_shape: Shape, shape: Shape) -> _Sampling:
    """The `_Sampling` for a 4x4 matrix's bytes. It is cached, since every click samples between the same grids."""
    return _Sampling(np.frombuffer(matrix).reshape(4, 4), source_shape, shape)


def _normalising(shape: Shape) -> Tensor:
    """(1, 4, 4), from voxel indices to -1..1 between the grid's outer faces."""
    matrix = np.diag([*(2 / size for size in shape), 1])
    matrix[:3, 3] = [1 / size - 1 for size in shape]
    return torch.from_numpy(matrix)[None]


def _slabs(shape: Shape, voxels: int) -> Iterator[slice]:
    """Cut the last axis into slabs, so that each takes about `SLAB_VOXELS` of a job that touches `voxels` in all."""
    planes = max(1, shape[2] * SLAB_VOXELS // voxels)
    for start in range(0, shape[2], planes):
        yield slice(start, min(start + planes, shape[2]))


def _dot(row: Matrix, axes: list[Tensor]) -> Tensor:
    """`row @ (*axes, 1)` by broadcasting. Zero terms are left out, so an axis-aligned grid costs one vector an axis."""
    terms = [axis * float(factor) for axis, factor in zip(axes, row[:3], strict=True) if factor]
    return sum(terms[1:], terms[0]) + float(row[3])

"""Resampling between two voxel grids, a slab at a time, on whichever device holds the tensor."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from monai.networks.utils import to_norm_affine
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]
Matrix = NDArray[np.float64]

SLAB_VOXELS = 1 << 23


def trilinear(source: Tensor, matrix: Matrix, shape: Shape, intensity: Callable[[Tensor], Tensor]) -> Tensor:
    """Sample `intensity(source)` at `matrix @ index` for each index of `shape`, repeating the border. Float32."""
    result = torch.empty(shape, device=source.device)
    last = np.array(source.shape) - 1
    for planes in _slabs(shape, max(math.prod(shape), source.numel())):
        spans = [(0, shape[0] - 1), (0, shape[1] - 1), (planes.start, planes.stop - 1)]
        corners = np.array([(*corner, 1) for corner in itertools.product(*spans)]) @ matrix[:3].T
        low = np.clip(np.floor(corners.min(0)), 0, last).astype(int)
        high = np.clip(np.ceil(corners.max(0)), 0, last).astype(int) + 1
        box = intensity(source[tuple(map(slice, low, high))].float())

        # grid_sample wants -1..1 across the box, last axis first.
        rows = 2 * matrix[:3] / (high - low)[:, None]
        rows[:, 3] += (1 - 2 * low) / (high - low) - 1
        axes = [torch.arange(a, b + 1, dtype=torch.float64, device=source.device) for a, b in spans]
        x, y, z = axes[0][:, None, None], axes[1][:, None], axes[2]
        grid = torch.stack([_dot(row, [x, y, z]).float().expand(len(x), len(y), len(z)) for row in rows[::-1]], dim=-1)
        sampled = functional.grid_sample(box[None, None], grid[None], padding_mode="border", align_corners=False)
        result[:, :, planes] = sampled[0, 0]
    return result


def nearest(source: Tensor, matrix: Matrix, shape: Shape) -> Tensor:
    """Take the voxel of `source` nearest to `matrix @ index` for each index of `shape`. Fortran order.

    At spacings such as 0.75 mm, every other voxel lies midway between two of the working grid, and rounding error picks
    the side. The arithmetic is therefore that of MONAI's resampler, step for step, in normalised float64 coordinates.
    """
    source = source.contiguous()
    rows = to_norm_affine(torch.from_numpy(matrix)[None], source.shape, shape)[0, :3].numpy()
    x, y, z = ((torch.linspace(-1, 1, n, dtype=torch.float64) * (n - 1) / n).to(source.device) for n in shape)
    result = source.new_empty(shape[::-1])
    for planes in _slabs(shape, math.prod(shape)):
        offsets = []
        for row, size, stride in zip(rows, source.shape, source.stride(), strict=True):
            unit = _dot(row[[2, 1, 0, 3]], [z[planes, None, None], y[:, None], x]) + 1
            index = (unit * size - 1) / 2
            offsets.append(index.clamp_(0, size - 1).round_().long() * stride)
        result[planes] = source.take(offsets[0] + offsets[1] + offsets[2])
    return result.permute(2, 1, 0)


def _slabs(shape: Shape, voxels: int) -> Iterator[slice]:
    planes = max(1, shape[2] * SLAB_VOXELS // voxels)
    for start in range(0, shape[2], planes):
        yield slice(start, min(start + planes, shape[2]))


def _dot(row: Matrix, axes: list[Tensor]) -> Tensor:
    """`row @ (*axes, 1)` by broadcasting. Zero terms are left out, so an axis-aligned grid costs one vector an axis."""
    terms = [axis * float(factor) for axis, factor in zip(axes, row[:3], strict=True) if factor]
    return sum(terms[1:], terms[0]) + float(row[3])

"""The first and the last convolution of the U. Both are too thin for cuDNN, and fuse with their neighbours."""

import triton
import triton.language as tl
from torch import Tensor

from .norm import PROGRAMS, add_moments, channel_block

ROWS = 64


@triton.jit
def _stem(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    X: tl.constexpr,
    Y: tl.constexpr,
    Z: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    c, tap = tl.arange(0, COLUMNS), tl.arange(0, 32)
    taps = tl.load(weight + c[None, :] * 27 + tap[:, None], (tap < 27)[:, None] & (c < C)[None, :], 0.0)
    reach = (tap // 9 * (Y + 2) + tap // 3 % 3) * (Z + 2) + tap % 3
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    square = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        voxel = (step * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
        inside = (voxel < X * Y * Z)[:, None]
        corner = (voxel // (Y * Z) * (Y + 2) + voxel // Z % Y) * (Z + 2) + voxel % Z
        around = tl.load(x + corner[:, None] + reach[None, :], inside & (tap < 27)[None, :], 0.0)
        value = tl.dot(around, taps)
        tl.store(out + voxel[:, None] * C + c[None, :], value, inside & (c < C)[None, :])
        total += value
        square += value * value
    add_moments(moments, total, square, c, C)


def stem(bordered: Tensor, weight: Tensor, moments: Tensor) -> Tensor:
    """A 3x3x3 convolution of one channel, (X + 2, Y + 2, Z + 2) with its zero border, to (X, Y, Z, C)."""
    channels = len(weight)
    out = bordered.new_empty(*(size - 2 for size in bordered.shape), channels)
    tiles = triton.cdiv(out.shape[:3].numel(), ROWS)
    steps = triton.cdiv(tiles, PROGRAMS)
    _stem[(triton.cdiv(tiles, steps),)](
        bordered, weight, out, moments, *out.shape, ROWS, channel_block(channels), steps
    )
    return out


@triton.jit
def _head(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    Z: tl.constexpr,
    PAD: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    c = tl.arange(0, COLUMNS)
    voxel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    line, k = voxel // (Z + 2 * PAD), voxel % (Z + 2 * PAD) - PAD
    inside = (voxel < N)[:, None] & (c < C)[None, :]
    real = inside & ((k >= 0) & (k < Z))[:, None]
    source = (line * Z + k)[:, None] * C + c[None, :]
    value = tl.load(x + source, real, 0.0)
    mixing = tl.load(weight + c[None, :] * C + c[:, None], (c < C)[:, None] & (c < C)[None, :], 0.0)
    mixed = tl.dot(value, mixing) + tl.load(bias + c, c < C, 0.0)[None, :]
    tl.store(out + voxel[:, None] * C + c[None, :], tl.where(real, mixed, 0.0), inside)


def head(x: Tensor, weight: Tensor, bias: Tensor, padded: bool) -> Tensor:
    """A 1x1x1 convolution, C to C."""
    a, b, length, channels = x.shape
    out = x.new_empty(a, b, length + 2 * padded, channels)
    voxels, rows = out.shape[:3].numel(), 2 * ROWS
    grid = (triton.cdiv(voxels, rows),)
    _head[grid](x, weight, bias, out, voxels, length, int(padded), channels, rows, channel_block(channels))
    return out

"""Everything between two convolutions, in one pass each: sums with their statistics, and normalisation.

Tensors are contiguous (X, Y, Z, C). A "padded" one has a zero voxel at each end of Z, as a paired convolution takes it.
`moments` are (2, C) float64: each channel's sum and sum of squares, added to what the tensor already holds.
"""

import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 528
TILE = 4096


def channel_block(channels: int) -> int:
    return 64 if channels % 64 == 0 else max(16, int(triton.next_power_of_2(channels)))


def _plan(voxels: int, channels: int) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid whose programs each take STEPS tiles of ROWS voxels by COLUMNS channels."""
    columns = channel_block(channels)
    rows, across = TILE // columns, triton.cdiv(channels, columns)
    steps = triton.cdiv(triton.cdiv(voxels, rows) * across, PROGRAMS)
    sizes = {"N": voxels, "C": channels, "ROWS": rows, "COLUMNS": columns, "STEPS": steps}
    return (triton.cdiv(voxels, rows * steps), across), sizes


@triton.jit
def add_moments(moments: tl.tensor, total: tl.tensor, square: tl.tensor, c: tl.tensor, C: tl.constexpr) -> None:
    tl.atomic_add(moments + c, tl.sum(total, 0).to(tl.float64), c < C, sem="relaxed")
    tl.atomic_add(moments + C + c, tl.sum(square, 0).to(tl.float64), c < C, sem="relaxed")


@triton.jit
def _combine(
    x: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    Y: tl.constexpr,
    Z: tl.constexpr,
    SHUFFLE: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    square = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        voxel = (step * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
        inside = (voxel < N)[:, None] & (c < C)[None, :]
        source = voxel
        if SHUFFLE:
            i, j, k = voxel // (Y * Z), voxel // Z % Y, voxel % Z
            coarse = ((i // 2 + 1) * (Y // 2 + 1) + j // 2 + 1) * (Z // 2 + 1) + k // 2 + 1
            source = coarse * 8 + i % 2 * 4 + j % 2 * 2 + k % 2
        value = tl.load(x + source[:, None] * C + c[None, :], inside, 0.0)
        if skip is not None:
            here = voxel[:, None] * C + c[None, :]
            value += tl.load(skip + here, inside, 0.0)
            tl.store(out + here, value, inside)
        wide = value.to(tl.float32)
        total += wide
        square += wide * wide
    if moments is not None:
        add_moments(moments, total, square, c, C)


def measure(x: Tensor, moments: Tensor) -> None:
    grid, sizes = _plan(x.shape[:3].numel(), x.shape[3])
    _combine[grid](x, None, None, moments, 1, 1, False, **sizes)


def add(x: Tensor, skip: Tensor, moments: Tensor | None) -> Tensor:
    """`x + skip`, written over `skip`.

    `x` has the shape of `skip`, or is the output of a subpixel convolution with padding 1, (X/2 + 1, ..., 8 * C).
    """
    grid, sizes = _plan(skip.shape[:3].numel(), skip.shape[3])
    _combine[grid](x, skip, skip, moments, *skip.shape[1:3], x.shape != skip.shape, **sizes)
    return skip


@triton.jit
def _normalize(
    x: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    SLOPE: tl.constexpr,
    Z: tl.constexpr,
    PAD: tl.constexpr,
    SKIP_PAD: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    count = N // (Z + 2 * PAD) * Z
    mean = tl.load(moments + c, c < C, 0.0) / count
    variance = tl.load(moments + C + c, c < C, 0.0) / count - mean * mean
    scale = tl.rsqrt(tl.abs(variance).to(tl.float32) + EPS)
    shift = tl.zeros((COLUMNS,), tl.float32)
    if weight is not None:
        scale *= tl.load(weight + c, c < C, 0.0)
        shift = tl.load(bias + c, c < C, 0.0)
    shift -= mean.to(tl.float32) * scale
    for step in range(STEPS):
        # Backwards: the end of the tensor is what its producer left in the cache.
        voxel = ((STEPS - step) * tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
        line, k = voxel // (Z + 2 * PAD), voxel % (Z + 2 * PAD) - PAD
        inside = (voxel < N)[:, None] & (c < C)[None, :]
        real = inside & ((k >= 0) & (k < Z))[:, None]
        value = tl.load(x + (line * Z + k)[:, None] * C + c[None, :], real, 0.0).to(tl.float32)
        value = value * scale[None, :] + shift[None, :]
        if skip is not None:
            beside = line * (Z + 2 * SKIP_PAD) + k + SKIP_PAD
            value += tl.load(skip + beside[:, None] * C + c[None, :], real, 0.0).to(tl.float32)
        value = tl.where(value < 0, value * SLOPE, value)  # Unlike a maximum, this passes NaN on.
        tl.store(out + voxel[:, None] * C + c[None, :], tl.where(real, value, 0.0), inside)


def normalize(
    x: Tensor,
    moments: Tensor,
    affine: tuple[Tensor, Tensor] | None,
    eps: float,
    slope: float,
    padded: bool,
    skip: Tensor | None = None,
) -> Tensor:
    """Instance norm, plus `skip` (padded or not), then a leaky ReLU."""
    a, b, length, channels = x.shape
    out = x.new_empty(a, b, length + 2 * padded, channels)
    skip_pad = 0 if skip is None else (skip.shape[2] - length) // 2
    grid, sizes = _plan(out.shape[:3].numel(), channels)
    weight, bias = affine or (None, None)
    _normalize[grid](x, moments, weight, bias, skip, out, eps, slope, length, int(padded), skip_pad, **sizes)
    return out

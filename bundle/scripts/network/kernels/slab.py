"""Blending a window into a slab, and turning a slab into labels. Arguments may be strided views; channels are dense."""

import triton
import triton.language as tl
from torch import Tensor

from .norm import channel_block

ROWS = 64
CLASSES = 128


@triton.jit(do_not_specialize=["n", "y", "z", "wx", "wy"])
def _blend(
    slab: tl.tensor,
    features: tl.tensor,
    weights: tl.tensor,
    check: tl.tensor,
    n: int,
    y: int,
    z: int,
    sx: int,
    sy: int,
    wx: int,
    wy: int,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    c = tl.arange(0, COLUMNS)
    voxel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    i, j, k = voxel // (y * z), voxel // z % y, voxel % z
    usable = voxel < tl.where(tl.abs(tl.load(check)) < float("inf"), n, 0)
    inside = usable[:, None] & (c < C)[None, :]
    source = i * wx + j * wy + k
    target = slab + (i.to(tl.int64) * sx + j * sy + k * C)[:, None] + c[None, :]
    value = tl.load(features + source[:, None] * C + c[None, :], inside).to(tl.float32)
    tl.store(target, tl.load(target, inside) + value * tl.load(weights + source, usable)[:, None], inside)


def blend(slab: Tensor, features: Tensor, weights: Tensor, check: Tensor) -> None:
    """`slab += features * weights` if the scalar `check` is finite. The last two are like cuts of dense windows."""
    _, y, z, channels = slab.shape
    n, strides = weights.numel(), (*slab.stride()[:2], *weights.stride()[:2])
    rows = ROWS // 2
    grid = (triton.cdiv(n, rows),)
    _blend[grid](slab, features, weights, check, n, y, z, *strides, channels, rows, channel_block(channels))


@triton.jit(do_not_specialize=["n", "y", "z", "lx", "ly", "classes"], do_not_specialize_on_alignment=["labels"])
def _choose(
    slab: tl.tensor,
    vectors: tl.tensor,
    ids: tl.tensor,
    labels: tl.tensor,
    n: int,
    y: int,
    z: int,
    sx: int,
    sy: int,
    lx: int,
    ly: int,
    classes: int,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CLASSES: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    c = tl.arange(0, COLUMNS)
    voxel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    i, j, k = (voxel // (y * z)).to(tl.int64), voxel // z % y, voxel % z
    inside = (voxel < n)[:, None] & (c < C)[None, :]
    features = tl.load(slab + (i * sx + j * sy + k * C)[:, None] + c[None, :], inside, 0.0)
    best = tl.zeros((ROWS,), tl.float32)
    winner = tl.full((ROWS,), -1, tl.int32)
    for group in tl.static_range(ROUNDS):
        q = group * CLASSES + tl.arange(0, CLASSES)
        chosen = tl.load(vectors + q[None, :] * C + c[:, None], (c < C)[:, None] & (q < classes)[None, :], 0.0)
        logits = tl.dot(features, chosen, input_precision="tf32x3")
        top, index = tl.max(logits, 1, return_indices=True, return_indices_tie_break_left=True)
        winner = tl.where(top > best, group * CLASSES + index, winner)
        best = tl.maximum(top, best)
    tl.store(labels + i * lx + j * ly + k, tl.load(ids + winner, winner >= 0, 0), voxel < n)


def choose(slab: Tensor, vectors: Tensor, ids: Tensor, labels: Tensor) -> None:
    """Write to `labels` the id of each voxel's largest logit, the first on a tie, or 0 where none is above 0."""
    _, y, z, channels = slab.shape
    n, strides = labels.numel(), (*slab.stride()[:2], *labels.stride()[:2])
    sizes = (channels, ROWS, channel_block(channels), CLASSES, triton.cdiv(len(ids), CLASSES))
    _choose[(triton.cdiv(n, ROWS),)](slab, vectors, ids, labels, n, y, z, *strides, len(ids), *sizes)

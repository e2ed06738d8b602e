"""Modules that compute what VISTA3D's own do, in forms that TensorRT runs faster."""

import copy
import math
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from .features import Block, Conv, InstanceNorm, shared

M = TypeVar("M", bound=nn.Module)


def subpixel_weight(weight: Tensor) -> Tensor:
    """Turn the weight of a stride-2 transposed convolution into that of `SubpixelUp`'s 2x2x2 convolution.

    Along one axis, y[2i] = w[1] x[i] and y[2i + 1] = w[2] x[i] + w[0] x[i + 1].
    """
    # With a zero in front, an axis is (0, w0, w1, w2): the far tap of the even and the odd phase, then the near one.
    far_first = rearrange(
        functional.pad(weight, (1, 0) * 3),
        "input output (x x_phase) (y y_phase) (z z_phase) -> (x_phase y_phase z_phase output) input x y z",
        x=2,
        y=2,
        z=2,
    )
    return far_first.flip(2, 3, 4)


def paired_weight(weight: Tensor) -> Tensor:
    """Turn a 3x3x3 convolution's weight into that of a 3x3x2 one on pairs of voxels along the last axis.

    Outputs 2j and 2j + 1 need inputs 2j - 1 to 2j + 2: two whole pairs, once the axis has a zero at each end.
    """
    taps = torch.stack([functional.pad(weight, (0, 1)), functional.pad(weight, (1, 0))])
    pattern = "out_voxel output input x y (z in_voxel) -> (out_voxel output) (in_voxel input) x y z"
    return rearrange(taps, pattern, in_voxel=2)


class SubpixelUp(nn.Module):
    """A transposed convolution as a 2x2x2 convolution to 8 times the channels, then depth to space."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.weight = shared(subpixel_weight(conv.weight.detach()))

    def forward(self, x: Tensor) -> Tensor:
        _, _, a, b, c = x.shape
        phases = functional.conv3d(functional.pad(x, (0, 1) * 3), self.weight).reshape(2, 2, 2, -1, a, b, c)
        return phases.permute(3, 4, 0, 5, 1, 6, 2).reshape(1, -1, 2 * a, 2 * b, 2 * c)


class Paired(nn.Module):
    """Residual blocks on pairs of voxels along the last axis, seen as twice the channels. That axis must be even.

    Between a block's two convolutions the pairs are shifted by one voxel, so each needs two taps there and not three.
    """

    def __init__(self, blocks: Any, pooled: bool) -> None:
        super().__init__()
        for block in blocks:
            block.conv1 = PairedConv(block.conv1, shifts=True)
            block.conv2 = PairedConv(block.conv2, shifts=False)
            norms_come_first = isinstance(block, Block)
            block.norm1 = WideNorm(block.norm1, pooled, voxels=2, shifted=not norms_come_first)
            block.norm2 = WideNorm(block.norm2, pooled, voxels=2, shifted=norms_come_first)
        self.blocks = blocks

    def forward(self, x: Tensor) -> Tensor:
        n, channels, a, b, c = x.shape
        y: Tensor = self.blocks(x.permute(0, 2, 3, 4, 1).reshape(n, a, b, c // 2, 2 * channels).permute(0, 4, 1, 2, 3))
        return y.permute(0, 2, 3, 4, 1).reshape(n, a, b, c, channels).permute(0, 4, 1, 2, 3)


def _inside_window(shifted: Tensor) -> Tensor:
    """A mask for shifted pairs: 1 for each voxel, but 0 for the two that lie outside the window."""
    voxels = (
        torch.arange(shifted.shape[-1], device=shifted.device) * 2 + torch.arange(2, device=shifted.device)[:, None]
    )
    real = ((voxels > 0) & (voxels < 2 * shifted.shape[-1] - 1)).to(shifted.dtype)
    return real.repeat_interleave(shifted.shape[1] // 2, 0)[:, None, None]


class PairedConv(nn.Module):
    """A convolution on pairs of voxels. If it `shifts`, it goes from aligned pairs to shifted ones, and else back."""

    def __init__(self, conv: Conv, shifts: bool) -> None:
        super().__init__()
        self.weight = shared(paired_weight(conv.weight.detach()))
        self.shifts = shifts

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv3d(
            x if self.shifts else x * _inside_window(x), self.weight, padding=(1, 1, int(self.shifts))
        )


class WideStem(nn.Module):
    """The one-channel first convolution, with its neighbours along the last axis as 8 channels for the tensor cores."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.weight = shared(functional.pad(conv.weight.detach(), (0, 5)).transpose(1, 4).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[-1]
        padded = functional.pad(x, (1, 1))
        shifts = torch.cat([padded[..., tap : tap + length] for tap in range(3)], dim=1)
        return functional.conv3d(functional.pad(shifts, (0, 0, 0, 0, 0, 0, 0, 5)), self.weight, padding=(1, 1, 0))


class WideNorm(nn.Module):
    """Instance norm with FP32 statistics, over `voxels` side by side in the channels.

    If `pooled`, they come from average pooling, which TensorRT runs faster than a reduction.
    """

    def __init__(self, norm: InstanceNorm, pooled: bool = True, voxels: int = 1, shifted: bool = False) -> None:
        super().__init__()
        self.weight = None if norm.weight is None else shared(norm.weight.detach().repeat(voxels))
        self.bias = None if norm.bias is None else shared(norm.bias.detach().repeat(voxels))
        self.pooled = pooled
        self.voxels = voxels
        self.shifted = shifted

    def forward(self, x: Tensor) -> Tensor:
        wide = (x * _inside_window(x) if self.shifted else x).float()
        mean, square = self._mean(wide), self._mean(wide * wide)
        scale = torch.rsqrt((square - mean * mean).abs() + 1e-5)
        if self.weight is None or self.bias is None:
            return (wide * scale - mean * scale).to(x.dtype)
        scale = scale * self.weight.float()[:, None, None, None]
        return (wide * scale + (self.bias.float()[:, None, None, None] - mean * scale)).to(x.dtype)

    def _mean(self, x: Tensor) -> Tensor:
        length = int(x.shape[-1])
        if self.pooled:
            x = functional.avg_pool3d(x, [math.gcd(int(size), 8 if self.shifted else 4) for size in x.shape[2:]])
        mean = x.float().mean((2, 3, 4), keepdim=True)
        if self.voxels == 1:
            return mean
        first, second = mean.chunk(2, 1)
        real_pairs = length - 1 if self.shifted else length
        both = (first + second) * (length / real_pairs / 2)
        return torch.cat([both, both], 1)


class StrictRelu(nn.Module):
    """A ReLU that passes NaN on. One built on `max` turns an overflow into zeros, and the result would look finite."""

    def forward(self, x: Tensor) -> Tensor:
        half = x * 0.5
        return half + half.abs()


def for_export(module: M, rewrites: Collection[str]) -> M:
    """A copy of `module` with the named rewrites. The weights that stay as they are, are shared."""
    clone = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    _rewrite(clone, rewrites)
    return clone.eval()


def _rewrite(parent: nn.Module, rewrites: Collection[str]) -> None:
    for name, child in parent.named_children():
        rewritten = _rewritten(child, rewrites)
        setattr(parent, name, rewritten)
        _rewrite(rewritten.blocks if isinstance(rewritten, Paired) else rewritten, rewrites)


def _fills_tiles_badly(blocks: nn.Sequential) -> bool:
    """Whether these residual blocks' channels leave a part of each tensor-core tile empty."""
    return len(blocks) > 0 and len(blocks.get_parameter("0.conv1.weight")) % 32 != 0


def _rewritten(module: Any, rewrites: Collection[str]) -> nn.Module:
    match module:
        case nn.ReLU():
            return StrictRelu()
        case Conv(kind="up") if "subpixel" in rewrites:
            return SubpixelUp(module)
        case InstanceNorm() if "pooled_norm" in rewrites:
            return WideNorm(module)
        case Conv() if "stem" in rewrites and module.weight.shape[1] == 1:
            return WideStem(module)
        case nn.Sequential() if "paired" in rewrites and _fills_tiles_badly(module):
            return Paired(module, "pooled_norm" in rewrites)
    unchanged: nn.Module = module
    return unchanged

"""Modules that compute what VISTA3D's own do, in forms that TensorRT runs faster."""

import copy
import math
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from .features import Block, Conv, InstanceNorm, shared

M = TypeVar("M", bound=nn.Module)


def subpixel_weight(weight: Tensor) -> Tensor:
    """(in, out, 3, 3, 3) of a stride-2 transposed convolution as (8 * out, in, 2, 2, 2), by phase, then channel.

    Along one axis, y[2i] = w[1] x[i] and y[2i + 1] = w[2] x[i] + w[0] x[i + 1].
    """
    inputs, outputs = weight.shape[:2]
    # With a zero in front, the taps are (0, w0, w1, w2); reversed, they are indexed by (tap, 1 - phase).
    taps = functional.pad(weight, (1, 0) * 3).view(inputs, outputs, 2, 2, 2, 2, 2, 2).flip(2, 4, 6)
    return taps.permute(3, 5, 7, 1, 0, 2, 4, 6).reshape(8 * outputs, inputs, 2, 2, 2)


def paired_weight(weight: Tensor) -> Tensor:
    """(out, in, 3, 3, 3) as (2 * out, 2 * in, 3, 3, 2), for pairs of voxels along the last axis.

    Outputs 2j and 2j + 1 need inputs 2j - 1 to 2j + 2: two whole pairs, once the axis has a zero at each end.
    """
    outputs, inputs = weight.shape[:2]
    taps = torch.stack([functional.pad(weight, (0, 1)), functional.pad(weight, (1, 0))])
    return taps.view(2, outputs, inputs, 3, 3, 2, 2).permute(0, 1, 6, 2, 3, 4, 5).reshape(2 * outputs, -1, 3, 3, 2)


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
            block.conv1, block.conv2 = PairedConv(block.conv1, True), PairedConv(block.conv2, False)
            shifted = block.norm2 if isinstance(block, Block) else block.norm1
            block.norm1, block.norm2 = (WideNorm(n, pooled, 2, n is shifted) for n in (block.norm1, block.norm2))
        self.blocks = blocks

    def forward(self, x: Tensor) -> Tensor:
        n, channels, a, b, c = x.shape
        y: Tensor = self.blocks(x.permute(0, 2, 3, 4, 1).reshape(n, a, b, c // 2, 2 * channels).permute(0, 4, 1, 2, 3))
        return y.permute(0, 2, 3, 4, 1).reshape(n, a, b, c, channels).permute(0, 4, 1, 2, 3)


def _real(shifted: Tensor) -> Tensor:
    """1 for each voxel of shifted pairs, and 0 for the two that lie outside the window."""
    voxels = (
        torch.arange(shifted.shape[-1], device=shifted.device) * 2 + torch.arange(2, device=shifted.device)[:, None]
    )
    real = ((voxels > 0) & (voxels < 2 * shifted.shape[-1] - 1)).to(shifted.dtype)
    return real.repeat_interleave(shifted.shape[1] // 2, 0)[:, None, None]


class PairedConv(nn.Module):
    """From aligned pairs to shifted ones, or back."""

    def __init__(self, conv: Conv, shifts: bool) -> None:
        super().__init__()
        self.weight, self.shifts = shared(paired_weight(conv.weight.detach())), shifts

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv3d(x if self.shifts else x * _real(x), self.weight, padding=(1, 1, int(self.shifts)))


class WideStem(nn.Module):
    """The one-channel first convolution, with its neighbours along the last axis as 8 channels for the tensor cores."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.weight = shared(functional.pad(conv.weight.detach(), (0, 5)).transpose(1, 4).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        padded, length = functional.pad(x, (1, 1)), x.shape[-1]
        shifts = torch.cat([padded[..., tap : tap + length] for tap in range(3)], dim=1)
        return functional.conv3d(functional.pad(shifts, (0, 0, 0, 0, 0, 0, 0, 5)), self.weight, padding=(1, 1, 0))


class WideNorm(nn.Module):
    """Instance norm with FP32 statistics, over `voxels` side by side in the channels.

    If `pooled`, they come from average pooling, which TensorRT runs faster than a reduction.
    """

    def __init__(self, norm: InstanceNorm, pooled: bool = True, voxels: int = 1, shifted: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = (
            p if p is None else shared(p.detach().repeat(voxels)) for p in (norm.weight, norm.bias)
        )
        self.pooled, self.voxels, self.shifted = pooled, voxels, shifted

    def forward(self, x: Tensor) -> Tensor:
        wide = (x * _real(x) if self.shifted else x).float()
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
        return torch.cat([(first + second) * (length / (length - self.shifted) / 2)] * 2, 1)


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
        setattr(parent, name, child := _rewritten(child, rewrites))
        _rewrite(child.blocks if isinstance(child, Paired) else child, rewrites)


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
        # These channels fill tensor-core tiles badly.
        case nn.Sequential() if (
            "paired" in rewrites and len(module) and len(module.get_parameter("0.conv1.weight")) % 32
        ):
            return Paired(module, "pooled_norm" in rewrites)
    unchanged: nn.Module = module
    return unchanged

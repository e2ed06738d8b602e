"""Modules that compute what VISTA3D's own do, in forms that TensorRT and cuDNN run faster."""

import copy
import math
from collections.abc import Collection
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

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


def gains_from_pairing(conv: nn.Conv3d) -> bool:
    """Whether this is a 3x3x3 convolution whose channels fill tensor-core tiles badly."""
    plain = conv.kernel_size == (3, 3, 3) and conv.stride == (1, 1, 1)
    return plain and conv.in_channels == conv.out_channels and (conv.in_channels % 32 != 0 or conv.in_channels == 96)


def _frozen(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.detach(), requires_grad=False)


class SubpixelUp(nn.Module):
    """A transposed convolution as a 2x2x2 convolution to 8 times the channels, then depth to space."""

    def __init__(self, conv: nn.ConvTranspose3d) -> None:
        super().__init__()
        self.weight = _frozen(subpixel_weight(conv.weight))

    def forward(self, x: Tensor) -> Tensor:
        _, _, a, b, c = x.shape
        phases = functional.conv3d(functional.pad(x, (0, 1) * 3), self.weight).reshape(2, 2, 2, -1, a, b, c)
        return phases.permute(3, 4, 0, 5, 1, 6, 2).reshape(1, -1, 2 * a, 2 * b, 2 * c)


class PairedConv(nn.Module):
    """A 3x3x3 convolution over pairs of voxels, seen as twice the channels. The last axis must be even."""

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        self.weight = _frozen(paired_weight(conv.weight))

    def forward(self, x: Tensor) -> Tensor:
        n, channels, a, b, c = x.shape
        pairs = functional.pad(x, (1, 1)).permute(0, 2, 3, 4, 1).reshape(n, a, b, c // 2 + 1, 2 * channels)
        y = functional.conv3d(pairs.permute(0, 4, 1, 2, 3), self.weight, padding=(1, 1, 0))
        return y.permute(0, 2, 3, 4, 1).reshape(n, a, b, c, channels).permute(0, 4, 1, 2, 3)


class WideStem(nn.Module):
    """The one-channel first convolution, with its neighbours along the last axis as 8 channels for the tensor cores."""

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        self.weight = _frozen(functional.pad(conv.weight, (0, 5)).transpose(1, 4).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        padded, length = functional.pad(x, (1, 1)), x.shape[-1]
        shifts = torch.cat([padded[..., tap : tap + length] for tap in range(3)], dim=1)
        return functional.conv3d(functional.pad(shifts, (0, 0, 0, 0, 0, 0, 0, 5)), self.weight, padding=(1, 1, 0))


class PooledNorm(nn.Module):
    """Instance norm whose FP32 statistics come from average pooling, which TensorRT runs faster than a reduction."""

    def __init__(self, norm: nn.InstanceNorm3d) -> None:
        super().__init__()
        self.eps = norm.eps
        shape = (1, norm.num_features, 1, 1, 1)
        self.weight = _frozen(norm.weight.view(shape) if norm.affine else torch.ones(shape))
        self.bias = _frozen(norm.bias.view(shape) if norm.affine else torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        block = [math.gcd(int(size), 4) for size in x.shape[2:]]
        mean, square = (functional.avg_pool3d(v, block).mean((2, 3, 4), keepdim=True) for v in (wide, wide * wide))
        scale = self.weight.float() * torch.rsqrt((square - mean * mean).abs() + self.eps)
        return (wide * scale + (self.bias.float() - mean * scale)).to(x.dtype)


class StrictRelu(nn.Module):
    """A ReLU that passes NaN on. One built on `max` turns an overflow into zeros, and the result would look finite."""

    def forward(self, x: Tensor) -> Tensor:
        half = x * 0.5
        return half + half.abs()


def for_export(module: M, rewrites: Collection[str]) -> M:
    """A copy of `module` with the named rewrites. The weights that stay as they are, are shared."""
    clone = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    for parent in list(clone.modules()):
        for name, child in parent.named_children():
            setattr(parent, name, _rewritten(child, rewrites))
    return clone.eval()


def _rewritten(module: nn.Module, rewrites: Collection[str]) -> nn.Module:
    match module:
        case nn.ReLU():
            return StrictRelu()
        case nn.ConvTranspose3d() if "subpixel" in rewrites:
            return SubpixelUp(module)
        case nn.InstanceNorm3d() if "pooled_norm" in rewrites:
            return PooledNorm(module)
        case nn.Conv3d(in_channels=1) if "stem" in rewrites:
            return WideStem(module)
        case nn.Conv3d() if "paired" in rewrites and gains_from_pairing(module):
            return PairedConv(module)
    return module

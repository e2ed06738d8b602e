"""The feature network as it runs on a CPU: channels last throughout, with Winograd's F(4,3) in large convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_wrapper.kernels.reference import as_channels_last, as_planar

from .features import Conv, FeatureNet, InstanceNorm, placed

NORM_EPS = 1e-5
VOXELS_AT_ONCE = 1 << 14
"""Temporaries cover about this many voxels, so that they stay in the cache and are not mapped afresh each time."""
WINOGRAD_MIN_VOXELS = 16**3
"""The smallest input for Winograd's convolution. Below it, transforming the weights costs more than it saves."""

# Winograd's F(4,3) gives 4 outputs of a 3-tap filter from 6 inputs, in 6 products where the direct form needs 12.
TILE = 4
WEIGHT_TRANSFORM = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def for_cpu(net: FeatureNet, dtype: torch.dtype) -> nn.Module:
    """A copy of `net` with the layers of this module, for inference. In FP32 it shares the weights."""
    copy = placed(net, torch.device("cpu"), dtype)
    for parent in list(copy.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Conv):
                setattr(parent, name, _Convolution(child))
            elif isinstance(child, InstanceNorm):
                setattr(parent, name, _InstanceNorm(child))
    return copy


class _Convolution(nn.Module):
    """A 3x3x3 convolution of (1, C, X, Y, Z) whose result is channels last."""

    def __init__(self, direct: Conv) -> None:
        super().__init__()
        self.direct = direct

    def forward(self, x: Tensor) -> Tensor:
        large = x.shape[1] > 1 and x.shape[2:].numel() >= WINOGRAD_MIN_VOXELS and x.shape[2] % TILE == 0
        if large and self.direct.kind == "same" and x.dtype == torch.float32:
            return as_planar(_winograd(as_channels_last(x), self.direct.weight))
        y: Tensor = self.direct(x)
        return y.contiguous(memory_format=torch.channels_last_3d)


def _winograd(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve (X, Y, Z, C) with F(4,3) along X, which leaves six 2D convolutions for every four planes."""
    planes = len(x)
    filters = torch.einsum("tx,oixyz->toyzi", WEIGHT_TRANSFORM, weight).contiguous().permute(0, 1, 4, 2, 3)
    result = x.new_empty(*x.shape[:3], len(weight))
    step = TILE * max(VOXELS_AT_ONCE // x.shape[1:3].numel(), 1)
    for start in range(0, planes, step):
        stop = min(start + step, planes)
        slab = x[max(start - 1, 0) : stop + 1]
        if start == 0 or stop == planes:
            slab = functional.pad(slab, (0, 0, 0, 0, 0, 0, int(start == 0), int(stop == planes)))
        products = [
            functional.conv2d(images.permute(0, 3, 1, 2), kernel, padding=1).permute(0, 2, 3, 1)
            for images, kernel in zip(_transform_inputs(slab), filters, strict=True)
        ]
        _transform_outputs(products, out=result[start:stop])
    return result


def _transform_inputs(slab: Tensor) -> list[Tensor]:
    """F(4,3)'s six combinations of each tile's six planes. `slab` has one more plane at each end."""
    d0, d1, d2, d3, d4, d5 = slab.unfold(0, TILE + 2, TILE).unbind(-1)
    even, odd = d4.add(d2, alpha=-4), d3.add(d1, alpha=-4)
    even_step, odd_step = d4 - d2, d3 - d1
    return [
        d4.add(d2, alpha=-5).add_(d0, alpha=4),
        even + odd,
        even - odd,
        even_step.add(odd_step, alpha=2),
        even_step.add(odd_step, alpha=-2),
        d5.add(d3, alpha=-5).add_(d1, alpha=4),
    ]


def _transform_outputs(products: list[Tensor], out: Tensor) -> None:
    """Combine each tile's six products into its four planes of `out`."""
    m0, m1, m2, m3, m4, m5 = products
    inner_sum, inner_difference = m1 + m2, m1 - m2
    outer_sum, outer_difference = m3 + m4, m3 - m4
    torch.add(m0.add_(inner_sum), outer_sum, out=out[0::TILE])
    torch.add(inner_difference, outer_difference, alpha=2, out=out[1::TILE])
    torch.add(inner_sum, outer_sum, alpha=4, out=out[2::TILE])
    torch.add(m5.add_(inner_difference), outer_difference, alpha=8, out=out[3::TILE])


class _InstanceNorm(nn.Module):
    """An instance norm that keeps channels last. PyTorch's own moves them first, which slows the next convolution."""

    def __init__(self, norm: InstanceNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        values = as_channels_last(x)
        parts = torch.split(values.flatten(0, 2), VOXELS_AT_ONCE)
        count = values.shape[:3].numel()
        mean = torch.stack([part.sum(0, dtype=torch.float32) for part in parts]).sum(0) / count
        variance = torch.stack([(part - mean).square_().sum(0) for part in parts]).sum(0) / count
        scale = (variance + NORM_EPS).rsqrt()
        if self.norm.weight is not None:
            scale *= self.norm.weight
        shift = -mean * scale
        if self.norm.bias is not None:
            shift += self.norm.bias
        return as_planar(torch.addcmul(shift, values, scale, out=torch.empty_like(values)))

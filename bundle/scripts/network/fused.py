"""The feature network as cuDNN convolutions with our kernels between them, channels last in FP16 throughout."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .features import FeatureNet, Level
from .kernels import ends, norm
from .rewrites import gains_from_pairing, paired_weight, subpixel_weight

Stage = Callable[[Tensor], Tensor]
Moments = Iterator[Tensor]
"""Zeroed buffers, one for each norm of a window."""


class _Conv:
    """A convolution without bias on (X, Y, Z, C). If `paired`, its input must be padded."""

    def __init__(self, conv: nn.Conv3d | nn.ConvTranspose3d, device: torch.device, rewrites: Collection[str]) -> None:
        weight = conv.weight.detach().to(device).half()
        self.stride, self.paired, self.transposed = conv.stride, False, conv.transposed
        if conv.transposed and "subpixel" in rewrites:
            weight, self.stride, self.transposed = subpixel_weight(weight), (1, 1, 1), False
        elif isinstance(conv, nn.Conv3d) and "paired" in rewrites and gains_from_pairing(conv):
            weight, self.paired = paired_weight(weight), True
        self.weight = weight.contiguous(memory_format=torch.channels_last_3d)

    def __call__(self, x: Tensor) -> Tensor:
        a, b, _, channels = x.shape
        x = x.view(1, a, b, -1, channels * (1 + self.paired)).permute(0, 4, 1, 2, 3)
        if self.transposed:
            y = functional.conv_transpose3d(x, self.weight, stride=2, padding=1, output_padding=1)
        else:
            y = functional.conv3d(x, self.weight, stride=self.stride, padding=(1, 1, 1 - self.paired))
        y = y[0].permute(1, 2, 3, 0).contiguous()
        return y.view(a, b, -1, channels) if self.paired else y


class _Norm:
    """An instance norm with its activation."""

    def __init__(self, module: nn.InstanceNorm3d, slope: float, device: torch.device) -> None:
        self.eps, self.slope = module.eps, slope
        self.affine = (module.weight.detach().to(device), module.bias.detach().to(device)) if module.affine else None

    def __call__(self, x: Tensor, moments: Tensor, padded: bool, skip: Tensor | None = None) -> Tensor:
        return norm.normalize(x, moments, self.affine, self.eps, self.slope, padded, skip)


def _measured(x: Tensor, buffers: Moments) -> tuple[Tensor, Tensor]:
    norm.measure(x, moments := next(buffers))
    return x, moments


class _Block:
    """The two norms and two convolutions of a residual block, in either of MONAI's orders."""

    def __init__(self, block: Any, device: torch.device, rewrites: Collection[str]) -> None:
        slope = block.lrelu.negative_slope if hasattr(block, "lrelu") else 0.0
        self.norm1, self.norm2 = (_Norm(module, slope, device) for module in (block.norm1, block.norm2))
        convs = (getattr(module, "conv", module) for module in (block.conv1, block.conv2))
        self.conv1, self.conv2 = (_Conv(conv, device, rewrites) for conv in convs)
        self.paired = self.conv1.paired

    def residual(self, x: Tensor, moments: Tensor, buffers: Moments) -> Tensor:
        """What a `SegResBlock` adds to `x`."""
        y = self.conv1(self.norm1(x, moments, self.paired))
        y = self.norm2(*_measured(y, buffers), self.paired)
        return self.conv2(y)

    def refine(self, x: Tensor, buffers: Moments, padded: bool) -> Tensor:
        """A `UnetResBlock`."""
        y = self.norm1(*_measured(self.conv1(x), buffers), self.paired)
        y = self.conv2(y)
        return self.norm2(*_measured(y, buffers), padded, skip=x)


def _through(blocks: list[_Block], x: Tensor, moments: Tensor, buffers: Moments) -> tuple[Tensor, Tensor]:
    """Two tensors whose sum is the blocks' output: whatever comes next does the adding."""
    for block in blocks[:-1]:
        x = norm.add(block.residual(x, moments, buffers), x, moments := next(buffers))
    return blocks[-1].residual(x, moments, buffers), x


class _Level:
    def __init__(self, level: Level, device: torch.device, rewrites: Collection[str], engines: dict[Level, Stage]):
        self.encode = [_Block(block, device, rewrites) for block in level.encode]
        self.bottom = level.bottom
        if not self.bottom:
            self.down, self.up = _Conv(level.down, device, rewrites), _Conv(level.up, device, rewrites)
            self.inner: Stage | _Level = engines.get(level.inner) or _Level(level.inner, device, rewrites, engines)
            self.decode = [_Block(block, device, rewrites) for block in level.decode]

    def terms(self, x: Tensor, moments: Tensor, buffers: Moments) -> tuple[Tensor, Tensor]:
        if self.bottom:
            return _through(self.encode, x, moments, buffers)
        x = norm.add(*_through(self.encode, x, moments, buffers), None)
        y = self.down(x)
        if isinstance(self.inner, _Level):
            y = norm.add(*self.inner.terms(*_measured(y, buffers), buffers), None)
        else:
            y = self.inner(y).contiguous()
        x = norm.add(self.up(y), x, moments := next(buffers))
        return _through(self.decode, x, moments, buffers)


class FusedNet:
    """(X, Y, Z, 1) to (X, Y, Z, C). `engines` stand in for inner levels, whose weights then stay off the device."""

    def __init__(
        self, net: FeatureNet, device: torch.device, rewrites: Collection[str], engines: dict[Level, Stage]
    ) -> None:
        self.stem = net.stem.weight.detach().to(device).half().contiguous()
        self.plain_stem = None if "stem" in rewrites else _Conv(net.stem, device, rewrites)
        self.top = _Level(net.top, device, rewrites, engines)
        self.head_weight, self.head_bias = (p.detach().to(device).half().contiguous() for p in net.head.parameters())
        self.refine = [_Block(block, device, rewrites) for block in net.refine]
        norms = [module for module in net.modules() if isinstance(module, nn.InstanceNorm3d)]
        self.moments_shape = (len(norms), 2 * max(module.num_features for module in norms))

    def __call__(self, window: Tensor) -> Tensor:
        buffers = iter(window.new_zeros(self.moments_shape, dtype=torch.float64))
        if self.plain_stem:
            x, moments = _measured(self.plain_stem(window), buffers)
        else:
            x = ends.stem(functional.pad(window[..., 0], (1, 1) * 3), self.stem, moments := next(buffers))
        padded = [block.paired for block in self.refine] + [False]
        x = ends.head(*self.top.terms(x, moments, buffers), self.head_weight, self.head_bias, padded[0])
        for block, pad in zip(self.refine, padded[1:], strict=True):
            x = block.refine(x, buffers, pad)
        return x

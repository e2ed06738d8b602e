"""The feature network as convolutions with our kernels between them, channels last in FP16 throughout."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .features import FeatureNet, Level
from .kernels import ends, hopper, norm
from .rewrites import gains_from_pairing, paired_weight, subpixel_weight

Stage = Callable[[Tensor], Tensor]
Buffers = Iterator[Tensor]
"""Zeroed moments, one for each norm of a window."""


@dataclass(frozen=True)
class _Plan:
    device: torch.device
    rewrites: Collection[str]
    engines: dict[Level, Stage]

    def half(self, weight: Tensor) -> Tensor:
        return weight.detach().to(self.device).half().contiguous()


class _Conv:
    """A cuDNN convolution without bias on (X, Y, Z, C). If `paired`, its input must be padded."""

    def __init__(self, conv: nn.Conv3d | nn.ConvTranspose3d, plan: _Plan) -> None:
        weight = plan.half(conv.weight)
        self.stride, self.paired, self.transposed = conv.stride, False, conv.transposed
        # With more channels, cuDNN's own transposed convolution is the faster.
        if conv.transposed and conv.out_channels < 64 and "subpixel" in plan.rewrites:
            weight, self.stride, self.transposed = subpixel_weight(weight), (1, 1, 1), False
        elif isinstance(conv, nn.Conv3d) and gains_from_pairing(conv) and "paired" in plan.rewrites:
            weight, self.paired = paired_weight(weight), True
        self.weight = weight.contiguous(memory_format=torch.channels_last_3d)

    def __call__(self, x: Tensor) -> Tensor:
        a, b, _, channels = x.shape
        x = x.view(1, a, b, -1, channels * (1 + self.paired)).permute(0, 4, 1, 2, 3)
        pad, extra = (1, 1, 1 - self.paired), (int(self.transposed),) * 3
        # cuDNN's first guess is up to 2.5 times slower. Only this form asks it to measure without a global switch.
        flags = {"benchmark": True, "deterministic": False, "cudnn_enabled": True, "allow_tf32": False}
        y = torch._convolution(x, self.weight, None, self.stride, pad, (1, 1, 1), self.transposed, extra, 1, **flags)
        y = y[0].permute(1, 2, 3, 0).contiguous()
        return y.view(a, b, -1, channels) if self.paired else y


@dataclass(frozen=True)
class _Norm:
    """An instance norm with its leaky ReLU."""

    affine: tuple[Tensor, Tensor] | None = None
    eps: float = 0.0
    slope: float = 1.0

    @classmethod
    def of(cls, module: nn.InstanceNorm3d, slope: float, plan: _Plan) -> "_Norm":
        weights = [weight.detach().to(plan.device) for weight in module.parameters()]
        return cls((weights[0], weights[1]) if weights else None, module.eps, slope)

    def __call__(self, x: Tensor, moments: Tensor, padded: bool, skip: Tensor | None = None) -> Tensor:
        return norm.normalize(x, moments, self.affine, self.eps, self.slope, padded, skip)


class _Unit:
    """A norm, a 3x3x3 convolution, a residual sum and the result's statistics. All but the convolution are optional."""

    def __init__(self, before: _Norm, conv: nn.Conv3d, plan: _Plan) -> None:
        own = "hopper" in plan.rewrites and conv.in_channels in hopper.GROUPS and hopper.runs_on(plan.device)
        self.norm, self.conv = before, hopper.pack(plan.half(conv.weight)) if own else _Conv(conv, plan)
        self.padded = isinstance(self.conv, _Conv) and self.conv.paired
        """Whether an input that gets no norm here must come padded."""

    def __call__(
        self, x: Tensor, moments: Tensor | None, measured: Tensor | None, skip: Tensor | None = None
    ) -> Tensor:
        if isinstance(self.conv, Tensor):
            before = self.norm
            return hopper.convolve(x, self.conv, moments, before.affine, before.eps, before.slope, skip, measured)
        y = self.conv(x if moments is None else self.norm(x, moments, self.padded))
        if skip is not None:
            return norm.add(y, skip, measured)
        if measured is not None:
            norm.measure(y, measured)
        return y


class _Blocks:
    """A run of MONAI's `SegResBlock`s, which works in place."""

    def __init__(self, blocks: Any, plan: _Plan) -> None:
        self.blocks = [
            [_Unit(_Norm.of(n, 0.0, plan), conv, plan) for n, conv in ((b.norm1, b.conv1), (b.norm2, b.conv2))]
            for b in blocks
        ]

    def __call__(self, x: Tensor, moments: Tensor | None, buffers: Buffers) -> Tensor:
        for index, (first, second) in enumerate(self.blocks, 1):
            y = first(x, moments, between := next(buffers))
            moments = next(buffers) if index < len(self.blocks) else None
            x = second(y, between, moments, skip=x)
        return x


class _Refinement:
    """MONAI's `UnetResBlock`, whose norms follow their convolutions."""

    def __init__(self, block: Any, plan: _Plan) -> None:
        middle, self.last = (_Norm.of(n, block.lrelu.negative_slope, plan) for n in (block.norm1, block.norm2))
        self.first, self.second = _Unit(_Norm(), block.conv1.conv, plan), _Unit(middle, block.conv2.conv, plan)

    def __call__(self, x: Tensor, buffers: Buffers, padded: bool) -> Tensor:
        between, after = next(buffers), next(buffers)
        return self.last(self.second(self.first(x, None, between), between, after), after, padded, skip=x)


class _Level:
    def __init__(self, level: Level, plan: _Plan) -> None:
        self.encode, self.bottom = _Blocks(level.encode, plan), level.bottom
        if not self.bottom:
            self.down, self.up = _Conv(level.down, plan), _Conv(level.up, plan)
            self.inner = plan.engines[level.inner] if level.inner in plan.engines else _Level(level.inner, plan)
            self.decode = _Blocks(level.decode, plan)

    def __call__(self, x: Tensor, moments: Tensor, buffers: Buffers) -> Tensor:
        x = self.encode(x, moments, buffers)
        if self.bottom:
            return x
        y = self.down(x)
        if isinstance(self.inner, _Level):
            norm.measure(y, moments := next(buffers))
            y = self.inner(y, moments, buffers)
        else:
            y = self.inner(y).contiguous()
        x = norm.add(self.up(y), x, moments := next(buffers))
        return self.decode(x, moments, buffers)


class FusedNet:
    """(X, Y, Z, 1) to (X, Y, Z, C). `engines` stand in for inner levels, whose weights then stay off the device."""

    def __init__(
        self, net: FeatureNet, device: torch.device, rewrites: Collection[str], engines: dict[Level, Stage]
    ) -> None:
        plan = _Plan(device, rewrites, engines)
        self.stem = plan.half(net.stem.weight) if "stem" in rewrites else _Conv(net.stem, plan)
        self.top = _Level(net.top, plan)
        self.head_weight, self.head_bias = map(plan.half, net.head.parameters())
        self.refine = [_Refinement(block, plan) for block in net.refine]
        norms = [module for module in net.modules() if isinstance(module, nn.InstanceNorm3d)]
        self.moments_shape = (len(norms), 2 * max(module.num_features for module in norms))

    def __call__(self, window: Tensor) -> Tensor:
        buffers = iter(window.new_zeros(self.moments_shape, dtype=torch.float64))
        moments = next(buffers)
        if isinstance(self.stem, Tensor):
            x = ends.stem(functional.pad(window[..., 0], (1, 1) * 3), self.stem, moments)
        else:
            norm.measure(x := self.stem(window), moments)
        padded = [block.first.padded for block in self.refine] + [False]
        x = ends.head(self.top(x, moments, buffers), self.head_weight, self.head_bias, padded[0])
        for block, pad in zip(self.refine, padded[1:], strict=True):
            x = block(x, buffers, pad)
        return x

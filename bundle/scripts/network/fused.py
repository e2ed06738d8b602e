"""The feature network as a run of fused operations, channels last in FP16 throughout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.values import IDENTITY, Features, Norm, size_after
from .features import LEAK, FeatureNet, InstanceNorm, Level
from .operations import Operations, Size

Engines = Mapping[Level, Callable[[Tensor], Tensor]]
Buffers = Iterator[Tensor]
"""Zeros, enough for the moments of any one norm."""


def _moments(buffers: Buffers, channels: int) -> Tensor:
    return next(buffers)[: 2 * channels].view(2, channels)


class _Blocks:
    """A run of `Block`s, which works in place, and then the `head` if there is one."""

    def __init__(self, blocks: Any, size: Size, operations: Operations, head: Sequence[Tensor] = ()) -> None:
        def norm(module: Any) -> Norm:
            gamma, beta = (p.detach().to(operations.device) for p in module.parameters())
            return Norm(None, gamma, beta, slope=0.0)

        pairs = [pair for block in blocks for pair in ((block.norm1, block.conv1), (block.norm2, block.conv2))]
        convolutions = [operations.convolution("same", conv.weight, size) for _, conv in pairs[: -1 if head else None]]
        convolutions += [operations.headed(pairs[-1][1].weight, head, size)] if head else []
        self._units = [(norm(before), convolve) for (before, _), convolve in zip(pairs, convolutions, strict=True)]

    def __call__(self, x: Tensor, moments: Tensor | None, buffers: Buffers) -> Tensor:
        for index in range(0, len(self._units), 2):
            (norm1, conv1), (norm2, conv2) = self._units[index : index + 2]
            y = conv1(x, norm1.by(moments), None, between := _moments(buffers, x.shape[3]))
            moments = _moments(buffers, x.shape[3]) if index + 2 < len(self._units) else None
            x = conv2(y, norm2.by(between), x, moments)
            del y
        return x


class _Level:
    def __init__(self, level: Level, size: Size, operations: Operations, engines: Engines, *head: Tensor) -> None:
        self._encode, self._bottom = _Blocks(level.encode, size, operations), level.bottom
        if not self._bottom:
            coarse = size_after("down", size)
            self._down = operations.convolution("down", level.down.weight, size)
            self._inner = (
                engines[level.inner] if level.inner in engines else _Level(level.inner, coarse, operations, engines)
            )
            self._up = operations.convolution("up", level.up.weight, coarse)
            self._decode = _Blocks(level.decode, size, operations, head)

    def __call__(self, x: Tensor, moments: Tensor, buffers: Buffers) -> Tensor:
        x = self._encode(x, moments, buffers)
        if self._bottom:
            return x
        if isinstance(self._inner, _Level):
            moments = _moments(buffers, 2 * x.shape[3])
            y = self._inner(self._down(x, IDENTITY, None, moments), moments, buffers)
        else:
            y = self._inner(self._down(x, IDENTITY, None, None)).contiguous()
        x = self._up(y, IDENTITY, x, moments := _moments(buffers, x.shape[3]))
        del y
        return self._decode(x, moments, buffers)


class FusedNet:
    """A window of `size` to its features. `engines` stand in for inner levels, whose weights stay off the device."""

    def __init__(self, net: FeatureNet, size: Size, operations: Operations, engines: Engines) -> None:
        self._channels, self._ends, self._sums = net.channels, operations.ends, operations.sums
        self._stem = operations.placed(net.stem.weight)
        self._top = _Level(net.top, size, operations, engines, net.head_weight, net.head_bias)
        blocks: Any = net.refine
        self._refine = [[operations.convolution("same", c.weight, size) for c in (b.conv1, b.conv2)] for b in blocks]
        norms = [module for module in net.modules() if isinstance(module, InstanceNorm)]
        self._buffers_shape = (len(norms), 2 * max(len(n.weight) for n in norms if n.weight is not None))

    def __call__(self, window: Tensor) -> Features:
        buffers = iter(window.new_zeros(self._buffers_shape, dtype=torch.float64))
        x = self._ends.stem(window, self._stem, moments := _moments(buffers, self._channels))
        x = self._top(x, moments, buffers)
        for block in self._refine:
            between, after = (Norm(_moments(buffers, self._channels), slope=LEAK) for _ in block)
            y = block[1](block[0](x, IDENTITY, None, between.moments), between, None, after.moments)
            if block is self._refine[-1]:
                # Whatever is not finite, anywhere in the network, has reached these moments.
                assert after.moments is not None
                return Features(y, after.moments.sum().float(), after, x)
            x = self._sums.normalise(y, after, x, y)
        return Features.of(x)

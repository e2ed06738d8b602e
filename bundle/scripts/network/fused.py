"""The feature network in `trt_wrapper`'s fused steps. Its graph is written out here, so no export delays the start."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trt_wrapper.fusion import graph
from trt_wrapper.fusion.executor import Executor
from trt_wrapper.fusion.fuse import fuse
from trt_wrapper.fusion.operators import Operators
from trt_wrapper.fusion.steps import Sample
from trt_wrapper.kernels.convolution import DOWN, POINTWISE, SAME, UP, Size
from trt_wrapper.kernels.operands import Norm
from trt_wrapper.kernels.transfer import copy_to_device

from .features import LEAK, Conv, FeatureNet, Level
from .window import Features

Engines = Mapping[Level, Callable[[Tensor], Tensor]]
"""Functions of (X, Y, Z, C) that stand in for inner levels of the U, whose weights then stay off the device."""

_GEOMETRIES = {"same": SAME, "down": DOWN, "up": UP}


class FusedNet:
    """Maps an (X, Y, Z) window of `size` to its features."""

    def __init__(self, net: FeatureNet, size: Size, operators: Operators, engines: Engines) -> None:
        layers = _Layers(dict(net.named_parameters()), engines)
        self._window = graph.Volume((), graph.Shape(1, tuple(size), 1))
        x = layers.level(net.top, layers.conv(net.stem, self._window))
        x = graph.conv(x, POINTWISE, net.channels, "head_weight", "head_bias")
        if len(net.refine) == 0:
            outputs = [x]
            with_moments = []
        else:
            # The last block's norm, sum and activation are left to the blend, which saves a pass over the features.
            *earlier, last = net.refine
            for block in earlier:
                x = layers.refinement(block, x)
            y = layers.refinement_convolutions(last, x)
            outputs = [y, x]
            with_moments = [y]
        weights = _upload(net, engines, operators.device)
        self._executor = Executor(fuse(outputs, with_moments), outputs, operators, weights)

    def __call__(self, window: Tensor) -> Features:
        (result,), *residual = self._executor({self._window: [Sample(window[..., None])]})
        if not residual:
            return Features.of(result.values)
        check = result.moments.sum().float()  # Whatever is not finite, anywhere in the network, has reached these.
        return Features(result.values, check, Norm(result.moments, slope=LEAK), residual[0][0].values)


def _upload(net: FeatureNet, engines: Engines, device: torch.device) -> dict[str, Tensor]:
    """Copy the weights that no engine holds to the device.

    The executor would upload and pack them one by one. In a new process, the first packing waits for CUDA to load
    PyTorch's kernels, and would hold up all later uploads. The executor's own copies, within the GPU, cost little.
    """
    in_engines = {weight for level in engines for weight in level.parameters()}
    own = {name: weight for name, weight in net.named_parameters() if weight not in in_engines}
    return {name: copy_to_device(weight.detach(), device) for name, weight in own.items()}


class _Layers:
    """Each module of features.py as nodes of a graph."""

    def __init__(self, weights: Mapping[str, Tensor], engines: Engines) -> None:
        self._names = {weight: name for name, weight in weights.items()}
        self._engines = engines

    def conv(self, conv: Conv, x: graph.Volume) -> graph.Volume:
        channels = conv.weight.shape[1 if conv.kind == "up" else 0]
        return graph.conv(x, _GEOMETRIES[conv.kind], channels, self._names[conv.weight])

    def level(self, level: Level, x: graph.Volume) -> graph.Volume:
        if level in self._engines:
            return graph.OpaqueLayer((x,), x.shape, self._engines[level])
        for block in level.encode:
            x = self._block(block, x)
        if level.bottom:
            return x
        coarse = self.level(level.inner, self.conv(level.down, x))
        x = graph.Add((self.conv(level.up, coarse), x), x.shape)
        for block in level.decode:
            x = self._block(block, x)
        return x

    def refinement(self, block: Any, x: graph.Volume) -> graph.Volume:
        normalised = graph.Normalisation((self.refinement_convolutions(block, x),), x.shape)
        return graph.Activation((graph.Add((normalised, x), x.shape),), x.shape, LEAK)

    def refinement_convolutions(self, block: Any, x: graph.Volume) -> graph.Volume:
        """A `Refinement` up to its second norm."""
        normalised = graph.Normalisation((self.conv(block.conv1, x),), x.shape)
        return self.conv(block.conv2, graph.Activation((normalised,), x.shape, LEAK))

    def _block(self, block: Any, x: graph.Volume) -> graph.Volume:
        y = x
        for norm, conv in ((block.norm1, block.conv1), (block.norm2, block.conv2)):
            normalised = graph.Normalisation((y,), y.shape, self._names[norm.weight], self._names[norm.bias])
            y = self.conv(conv, graph.Activation((normalised,), y.shape))
        return graph.Add((y, x), x.shape)

"""Runs a feature network. How is settled at set-up, and stays so: nothing steps down between two windows."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from ..config.settings import ModelSettings
from ..kernels.values import Features
from .backend import Backend
from .cpu import for_cpu
from .features import Branch, ChannelsLast, FeatureNet, placed
from .fused import FusedNet
from .graph import Graph
from .tensors import Network

Stage = Callable[[Tensor], Features]


class FeatureRunner:
    """(X, Y, Z) windows to their features on the device, which are valid until the next ones are asked for.

    The network stays on the CPU. Nothing reaches the device before the first call.
    """

    def __init__(self, network: Network, branch: Branch, settings: ModelSettings, backend: Backend) -> None:
        self._net = FeatureNet(network, branch)
        self._settings, self._backend = settings, backend
        self._stage: Stage | None = None
        self.wrapped = nn.ModuleDict()
        """The module that `trt_wrap` has replaced, for `trt_wrapper.status`."""

    def __call__(self, window: Tensor) -> Tensor:
        """Dense (X, Y, Z, C) features."""
        return self._backend.operations.sums.dense(self.features(window))

    def features(self, window: Tensor) -> Features:
        return self.prime()(window)

    def prime(self) -> Stage:
        """Set up, unless that is done."""
        if self._stage is None:
            stage, backend = self._build(), self._backend
            staged = torch.zeros(self._settings.patch_size, dtype=backend.dtype, device=backend.device)
            run: Callable[[], Features] = partial(stage, staged)
            if staged.is_cuda and self._settings.amp and "graph" in self._settings.rewrites:
                run()
                run = Graph(run)

            def start(window: Tensor) -> Features:
                staged.copy_(window)
                return run()

            self._stage = start
        return self._stage

    def exact(self, window: Tensor) -> Tensor:
        """Dense features in FP32, for a window that overflows."""
        features: Tensor = self._exact(window.to(self._backend.device)[..., None])
        return features.contiguous()

    def release(self) -> None:
        """Give back the device's memory. The next call sets up again."""
        self._stage = None
        self.wrapped.clear()
        self.__dict__.pop("_exact", None)

    @cached_property
    def _exact(self) -> nn.Module:
        return ChannelsLast(placed(self._net, self._backend.device, torch.float32))

    def _build(self) -> Stage:
        backend = self._backend
        if backend.engines:
            from .engines import with_engine

            if stage := with_engine(self._net, self.wrapped, self._settings, backend):
                return stage
        if backend.device.type == "cuda" and backend.dtype == torch.float16:
            return FusedNet(self._net, self._settings.patch_size, backend.operations, {})
        if backend.device.type == "cpu":
            module = ChannelsLast(for_cpu(self._net, backend.dtype))
        else:
            module = ChannelsLast(placed(self._net, backend.device, backend.dtype))
        return lambda window: Features.of(module(window[..., None]).contiguous())

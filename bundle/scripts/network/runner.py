"""Runs a feature network. How it runs is decided at set-up, and never changes between two windows."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from trt_wrapper.fusion.cuda_graph import CudaGraph

from ..config.settings import ModelSettings
from .backend import Backend
from .cpu import for_cpu
from .engines import EngineChoice
from .features import Branch, ChannelsLast, FeatureNet, placed
from .fused import FusedNet
from .tensors import Network
from .window import Features, WindowFunction


class FeatureRunner:
    """Maps (X, Y, Z) windows to their features on the device, which are valid until the next ones are asked for.

    The network stays on the CPU. Nothing reaches the device before the first call.
    """

    def __init__(self, network: Network, branch: Branch, settings: ModelSettings, backend: Backend) -> None:
        self._net = FeatureNet(network, branch)
        self._settings = settings
        self._backend = backend
        self._run: WindowFunction | None = None
        self.channels = self._net.channels
        self.wrapped = nn.ModuleDict()
        """The wrapper that holds the engine, if there is one, for `trt_wrapper.status`."""

    def __call__(self, window: Tensor) -> Tensor:
        """Return dense (X, Y, Z, C) features."""
        return self.features(window).dense(self._backend.operators.elementwise)

    def features(self, window: Tensor) -> Features:
        return self.prime()(window)

    def prime(self) -> WindowFunction:
        """Set up, unless that is done."""
        if self._run is None:
            function = self._build()
            staged = torch.zeros(self._settings.patch_size, dtype=torch.float32, device=self._backend.device)
            run_staged: Callable[[], Features] = partial(function, staged)
            if staged.is_cuda and self._settings.amp and "graph" in self._settings.rewrites:
                run_staged()
                run_staged = CudaGraph(run_staged)

            def run(window: Tensor) -> Features:
                staged.copy_(window)
                return run_staged()

            self._run = run
        return self._run

    def exact(self, window: Tensor) -> Tensor:
        """Return dense features in FP32, for a window that overflows."""
        features: Tensor = self._exact(window.to(self._backend.device)[..., None])
        return features.contiguous()

    def release(self) -> None:
        """Give back the device's memory. The next call sets up again."""
        self._run = None
        self.wrapped.clear()
        self.__dict__.pop("_exact", None)

    @cached_property
    def _exact(self) -> nn.Module:
        return ChannelsLast(placed(self._net, self._backend.device, torch.float32))

    def _build(self) -> WindowFunction:
        if not self._backend.engines or self._backend.device.type != "cuda":
            return self._without_engine()
        return EngineChoice(self._net, self.wrapped, self._settings, self._backend, self._without_engine).set_up()

    def _without_engine(self) -> WindowFunction:
        backend = self._backend
        if backend.device.type == "cpu":
            module = ChannelsLast(for_cpu(self._net, backend.dtype))
        elif backend.dtype == torch.float16:
            return FusedNet(self._net, self._settings.patch_size, backend.operators, {})
        else:
            module = ChannelsLast(placed(self._net, backend.device, backend.dtype))
        return lambda window: Features.of(module(window[..., None].to(backend.dtype)).contiguous())

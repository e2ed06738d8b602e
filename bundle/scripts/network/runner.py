"""Runs a feature network by the fastest means that works here, and steps down, with one warning, when one fails."""

import copy
import importlib.util
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trt_wrapper import EngineError, trt_wrap

from ..config.settings import ModelSettings
from .features import Branch, ChannelsLast, FeatureNet, Level
from .graph import Replayed
from .rewrites import for_export

log = logging.getLogger("vista3d")

Stage = Callable[[Tensor], Tensor]

ENGINE_DEPTH = 3
"""Under `split`, the engine takes over after this many halvings."""
PRECISIONS = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


def _cpu_dtype(settings: ModelSettings) -> torch.dtype:
    if settings.cpu_precision == "fp32":
        return torch.float32
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():  # type: ignore[no-untyped-call]
        return torch.bfloat16
    log.warning("Running FP32: this CPU has no fast BF16 convolutions, and BF16 would be far slower.")
    return torch.float32


@dataclass
class Means:
    """What runs the network. The branches share it, so that each failure is met and reported once."""

    device: torch.device
    dtype: torch.dtype
    engines: bool
    kernels: bool
    engine_failure: str | None = None

    @classmethod
    def available(cls, settings: ModelSettings, device: torch.device, channels: int) -> "Means":
        if device.type != "cuda":
            means = cls(device, _cpu_dtype(settings), False, False)
            if settings.trt:
                means.drop_engines("TensorRT needs an NVIDIA GPU, and this run is on the CPU. Use a CUDA device.")
            return means
        kernels = settings.amp and "kernels" in settings.rewrites
        means = cls(device, torch.float16 if settings.amp else torch.float32, settings.trt, kernels)
        if kernels and not importlib.util.find_spec("triton"):
            means.drop_kernels("Triton is not installed. Run `pip install triton`.")
        elif kernels and torch.cuda.get_device_capability(device) < (8, 0):
            means.drop_kernels("They need a GPU of compute capability 8.0 or later.")
        elif kernels and math.prod(size + 2 for size in settings.patch_size) * channels >= 2**31:
            means.drop_kernels("The window is too large for their 32-bit indices. Use a smaller patch_size.")
        return means

    def drop_engines(self, reason: str) -> None:
        self.engines, self.engine_failure = False, reason
        log.warning("Running PyTorch in place of TensorRT (`--trt false` chooses that outright). %s", reason)

    def drop_kernels(self, reason: str) -> None:
        self.kernels = False
        log.warning("Running the plain path in place of the fused kernels. %s", reason)

    def __str__(self) -> str:
        name = "TensorRT" if self.engines else "PyTorch"
        kernels = " with fused kernels" if self.kernels else ""
        return f"{name}{kernels} on {self.device}, {PRECISIONS[self.dtype]}"


class FeatureRunner:
    """(X, Y, Z) windows to dense (X, Y, Z, C) features on the device. A result is valid until the next call.

    The network stays on the CPU. Nothing reaches the device before the first call.
    """

    def __init__(self, network: Any, branch: Branch, settings: ModelSettings, means: Means) -> None:
        self._net = FeatureNet(network, branch)
        self._settings, self._means = settings, means
        self._stage: Stage | None = None
        self._built_with = (means.engines, means.kernels)
        self.wrapped = nn.ModuleDict()
        """The modules that `trt_wrap` has replaced, for `trt_wrapper.status`."""

    def __call__(self, window: Tensor) -> Tensor:
        means = self._means
        x = window.to(means.device).to(means.dtype)[..., None].contiguous()
        while True:
            try:
                if self._stage is None or self._built_with != (means.engines, means.kernels):
                    self.release()
                    self._stage, self._built_with = self._build(), (means.engines, means.kernels)
                return self._stage(x).contiguous()
            except EngineError as error:
                means.drop_engines(str(error))
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:  # Triton fails in many ways: no C compiler, no headers, an unknown GPU.
                if not means.kernels:
                    raise
                means.drop_kernels(f"They failed with {type(error).__name__}: {error}")

    def prime(self, window: Tensor) -> None:
        """Set up with this window, if a GPU needs that: a new engine is checked on it, and cuDNN tries its kernels."""
        if self._stage is None and (self._means.engines or self._means.kernels):
            self(window)

    def exact(self, window: Tensor) -> Tensor:
        """The same in FP32, for a window that overflows."""
        return self._exact(window.to(self._means.device)[..., None]).contiguous()

    def release(self) -> None:
        """Give back the device's memory. The next call sets up again."""
        self._stage = None
        self.wrapped.clear()
        self.__dict__.pop("_exact", None)

    @cached_property
    def _exact(self) -> Stage:
        return self._plain(torch.float32)

    def _build(self) -> Stage:
        means, rewrites = self._means, self._settings.rewrites
        if means.engines and not (means.kernels and "split" in rewrites):
            return self._engine(self._net, rewrites)
        if not means.kernels:
            return self._plain(means.dtype)
        from .fused import FusedNet

        if means.engines:
            core = self._core()  # At its few voxels, TensorRT's own norm is the faster.
            return FusedNet(self._net, means.device, rewrites, {core: self._engine(core, rewrites - {"pooled_norm"})})
        fused = FusedNet(self._net, means.device, rewrites, {})
        return Replayed(fused) if "graph" in rewrites else fused

    def _core(self) -> Level:
        level = self._net.top
        for _ in range(ENGINE_DEPTH):
            level = level if level.bottom else level.inner
        return level

    def _engine(self, module: nn.Module, rewrites: frozenset[str]) -> Stage:
        self.wrapped["engine"] = ChannelsLast(for_export(module, rewrites))
        precision = "fp16" if self._settings.amp else "tf32"
        trt_wrap(self.wrapped, ["engine"], cache_dir=self._settings.engine_cache, precision=precision, fallback=False)
        return self.wrapped["engine"]

    def _plain(self, dtype: torch.dtype) -> Stage:
        return ChannelsLast(placed(self._net, self._means.device, dtype))


def placed(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy of `module` on `device`. Weights that need no conversion are shared, and `module` stays as it is."""
    weights = {id(p): nn.Parameter(p.detach().to(device).to(dtype), requires_grad=False) for p in module.parameters()}
    return copy.deepcopy(module, weights).to(device)

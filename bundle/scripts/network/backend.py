"""What runs the network on a device."""

import logging
from dataclasses import dataclass

import torch

from ..config.settings import ModelSettings
from .operations import Operations
from .plan import Plan
from .planned import Planned
from .tensors import Network, Weights

log = logging.getLogger("vista3d")

PRECISIONS = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


@dataclass
class Backend:
    """The device, precision, kernels and engines in use. Both decoders share one, so a failure is reported once."""

    operations: Operations
    engines: bool = False
    plan: Plan | None = None
    engine_failure: str | None = None

    @classmethod
    def available(cls, settings: ModelSettings, device: torch.device, network: Network) -> "Backend":
        if device.type != "cuda":
            backend = cls(Operations(device, _cpu_dtype(settings)))
            if settings.trt:
                backend.drop_engines("TensorRT needs an NVIDIA GPU, and this run is on the CPU. Use a CUDA device.")
            return backend
        plan, channels = Plan.of(device), len(Weights.of(network)["image_encoder.encoder.conv_init.weight"])
        if not settings.amp:
            return cls(Operations(device, torch.float32), settings.trt, plan)
        return cls(Planned(device, plan, settings.rewrites, channels, settings.patch_size), settings.trt, plan)

    @property
    def device(self) -> torch.device:
        return self.operations.device

    @property
    def dtype(self) -> torch.dtype:
        return self.operations.dtype

    def forget_plan(self) -> None:
        """Whatever is set up from now on is measured again."""
        if self.plan:
            self.plan.decisions.clear()

    def drop_engines(self, reason: str) -> None:
        self.engines, self.engine_failure = False, reason
        log.warning("Running PyTorch in place of TensorRT (the setting `trt: false` chooses that outright). %s", reason)

    def __str__(self) -> str:
        name = "TensorRT" if self.engines else "PyTorch"
        kernels = isinstance(self.operations, Planned) and self.operations.has_kernels
        return f"{name}{' with fused kernels' * kernels} on {self.device}, {PRECISIONS[self.dtype]}"


def _cpu_dtype(settings: ModelSettings) -> torch.dtype:
    if settings.cpu_precision == "fp32":
        return torch.float32
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():  # type: ignore[no-untyped-call]
        return torch.bfloat16
    log.warning("Running FP32: this CPU has no fast BF16 convolutions, and BF16 would be far slower.")
    return torch.float32

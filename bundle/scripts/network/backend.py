"""What runs the network on a device."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from trt_wrapper.fusion.autotune import Autotuner, plan_path
from trt_wrapper.fusion.operators import OURS, Operators, TunedOperators
from trt_wrapper.kernels.convolution import SAME, Problem
from trt_wrapper.kernels.nvrtc import Program

from ..config.settings import ModelSettings

log = logging.getLogger("vista3d")

PRECISIONS = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


@dataclass
class Backend:
    """The device, precision, operators and engines in use. Both decoders share one, so a failure is reported once."""

    operators: Operators
    engines: bool | Literal["auto"] = False
    """Whether an engine must run a part of the network, or with "auto", may where that is faster."""
    autotuner: Autotuner | None = None
    tries_every_engine: bool = False
    """Whether set-up may take minutes, to build and time engines for each share of the network."""
    uses_engine: bool = False
    engine_failure: str | None = None

    @classmethod
    def available(cls, settings: ModelSettings, device: torch.device) -> "Backend":
        if device.type != "cuda":
            backend = cls(Operators(device, _cpu_dtype(settings)), settings.trt)
            if settings.trt is True:
                backend.require_engines()
            return backend
        autotuner = Autotuner(plan_path(device), log, "`vista3d build` tries again.")
        if not settings.amp:
            return cls(Operators(device, torch.float32), settings.trt, autotuner)
        return cls(TunedOperators(device, autotuner, partial(_allows, settings.rewrites)), settings.trt, autotuner)

    @property
    def device(self) -> torch.device:
        return self.operators.device

    @property
    def dtype(self) -> torch.dtype:
        return self.operators.dtype

    @property
    def convolves_with_kernels(self) -> bool:
        """Whether our kernels run any of the residual blocks that have been set up."""
        return any(
            isinstance(part, Problem) and part.geometry == SAME and part.normalises and name.startswith(OURS)
            for part, name in self.operators.chosen.items()
        )

    def forget_plan(self) -> None:
        """Time every candidate again in whatever is set up from now on, engines included."""
        self.tries_every_engine = True
        self.uses_engine = False
        if self.autotuner:
            self.autotuner.decisions.clear()
        self.operators.forget()

    def require_engines(self) -> None:
        """Let an engine run a part of whatever is set up from now on, as `trt: true` does."""
        self.engines = True
        if self.device.type != "cuda":
            self.drop_engines("TensorRT needs an NVIDIA GPU, and this run is on the CPU. Use a CUDA device.")

    def drop_engines(self, reason: str) -> None:
        self.engines = False
        self.uses_engine = False
        self.engine_failure = reason
        log.warning("Running PyTorch in place of TensorRT (the setting `trt: false` chooses that outright). %s", reason)

    def __str__(self) -> str:
        name = "TensorRT" if self.uses_engine or self.engines is True else "PyTorch"
        if any(chosen.startswith(OURS) for chosen in self.operators.chosen.values()):
            name += " with fused kernels"
        return f"{name} on {self.device}, {PRECISIONS[self.dtype]}"


def _allows(rewrites: Collection[str], program: Program) -> bool:
    """Whether the setting `rewrites` leaves a kernel switched on."""
    needs = ["kernels"]
    if program.hopper:
        needs.append("hopper")
    if program.file.stem == "stem":
        needs.append("stem")
    return all(name in rewrites for name in needs)


def _cpu_dtype(settings: ModelSettings) -> torch.dtype:
    if settings.cpu_precision == "fp32":
        return torch.float32
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():  # type: ignore[no-untyped-call]
        return torch.bfloat16
    log.warning("Running FP32: this CPU has no fast BF16 convolutions, and BF16 would be far slower.")
    return torch.float32

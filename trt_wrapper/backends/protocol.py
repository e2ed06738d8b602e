"""What the wrapper asks of a library that runs engines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch


@dataclass(frozen=True)
class Job:
    """One engine to make. Its tensors are named input_0, input_1, ... and output_0, output_1, ..."""

    folder: Path  #: Holds the model, and may hold anything else.
    device: torch.device
    ranges: Mapping[str, Sequence[Sequence[int]]]  #: (min, opt, max) for the inputs that have free axes.
    tf32: bool
    refittable: bool
    specialised: bool = True  #: Whether the library may use what only this very kind of device has.
    workspace: int | None = None  #: The most scratch memory for one layer, in bytes.
    optimization_level: int | None = None  #: From 0 to 5; how long TensorRT searches for fast kernels.

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def tuning(self) -> Path:
        """What earlier builds on this platform have learnt, if it exists. The library may extend it."""
        return self.folder / "tuning"


class Runner(Protocol):
    """A loaded engine."""

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """New output tensors, ordered on the caller's stream. Safe from any thread."""

    def kernels(self) -> bytes:
        """What was compiled at load, to speed up the next load. May be empty."""


class Backend(Protocol):
    """A library that builds and runs engines. `build` and `refit` run only in a child process."""

    PRELOAD: Sequence[str]
    """Modules that the child imports once for all its builds. They must leave CUDA alone, if the backend uses it."""

    def library(self) -> str:
        """The installed library's name and version, or an EngineError that says how to install it."""

    def require(self, device: torch.device) -> None:
        """Raise EngineError unless engines can run on this device."""

    def hardware(self, device: torch.device) -> str:
        """The kind of device. Devices of one kind share their engines."""

    def adapt(self, graph: Any, ranged: bool) -> None:
        """Rewrite an `onnx_ir.Graph` to suit the library, in a way that does not depend on the weights' values."""

    def build(self, job: Job) -> bytes | memoryview:
        """A serialised engine."""

    def refits_quickly(self) -> bool:
        """Whether a refit is quicker than a build, and so the default for new weights."""

    def refit(self, job: Job, plan: bytes) -> bytes | memoryview | None:
        """The engine `plan`, of a model that differs only in its weights, with the job's. None if it cannot be had."""

    def load(self, plan: memoryview, kernels: memoryview | None, device: torch.device) -> Runner: ...

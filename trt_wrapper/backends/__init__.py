"""The protocol between the wrapper and the libraries that run engines."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch

from . import onnxruntime, tensorrt


class Runner(Protocol):
    """A loaded engine, whose tensors are named input_0, input_1, ... and output_0, output_1, ..."""

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """New output tensors, ordered on the caller's stream. Safe from any thread."""

    def kernels(self) -> bytes:
        """What was compiled at load, to speed up the next load. May be empty."""


class Backend(Protocol):
    def library(self) -> str:
        """The installed library's name and version, or an EngineError that says how to install it."""

    def require(self, device: torch.device) -> None:
        """Raise EngineError unless engines can run on this device."""

    def environment(self) -> dict[str, str]:
        """Variables that a process needs before it calls `build`."""

    def build(
        self, onnx_path: Path, ranges: Mapping[str, Sequence[Sequence[int]]], tf32: bool, timings: Path
    ) -> memoryview:
        """A serialised engine. `timings` is a tuning cache that the library may read and extend."""

    def load(self, plan: memoryview, kernels: memoryview | None, device: torch.device) -> Runner: ...


BACKENDS: dict[str, Backend] = {"tensorrt": tensorrt, "onnxruntime": onnxruntime}

"""TensorRT 10.12+, 11 and RTX, through one code path. `builder` and `runner` import the library, so they load late."""

from collections.abc import Sequence
from typing import Any

import torch

from ..protocol import Job, Runner
from .installation import is_rtx, library, require

__all__ = ["PRELOAD", "adapt", "build", "hardware", "library", "load", "refit", "refits_quickly", "require"]
PRELOAD: Sequence[str] = ()


def hardware(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)} {torch.cuda.get_device_capability(device)}"


def adapt(graph: Any, ranged: bool) -> None:
    from . import passes

    passes.pooled_convolutions_as_products(graph)
    if ranged:
        passes.linear_layers_as_convolutions(graph)


def build(job: Job) -> memoryview:
    from . import builder

    return builder.build(job)


def refits_quickly() -> bool:
    """TensorRT-RTX builds in seconds, which is sooner than it refits."""
    return not is_rtx()


def refit(job: Job, plan: bytes) -> memoryview | None:
    from . import builder

    return builder.refit(job, plan)


def load(plan: memoryview, kernels: memoryview | None, device: torch.device) -> Runner:
    from . import runner

    with torch.cuda.device(device):
        return runner.Runner(plan, kernels, device)

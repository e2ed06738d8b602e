"""Which TensorRT is installed, and which one suits this PyTorch and GPU."""

import importlib
import importlib.util
import platform
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ...errors import EngineError, summarise

_OLDEST_GPU = (7, 5)
_HOPPER = (9, 0)
_RTX_GPUS = {(7, 5), (8, 6), (8, 9), (12, 0)}  # the compute capabilities that NVIDIA lists for TensorRT-RTX


@dataclass(frozen=True)
class Installation:
    """What `tensorrt_installation` finds."""

    library: str | None  #: Such as "TensorRT-RTX 1.4.0.76"; None if no usable version can be imported.
    problem: str | None  #: Why engines cannot run, with the remedy; None if nothing is known to be wrong.
    requirement: str  #: The package for this PyTorch and GPU, as `pip install` takes it.


def tensorrt_installation(device: torch.device | str = "cuda") -> Installation:
    """Look at TensorRT, PyTorch and the GPU, without building anything. Never raises for what is missing."""
    name = problem = None
    try:
        name = library()
        require(torch.device(device))
    except EngineError as error:
        problem = str(error)
    return Installation(name, problem, requirement(torch.device(device)))


def requirement(device: torch.device | None = None) -> str:
    """The package to install, named with its CUDA version. Without that, pip gives CUDA 13 builds."""
    cuda = (torch.version.cuda or "13").partition(".")[0]
    found = capability(device)
    on_arm = platform.machine() == "aarch64"
    has_rtx_1_4 = sys.version_info < (3, 14) and not on_arm  # those wheels start at 1.6
    if has_rtx_1_4 and found in (*_RTX_GPUS, _HOPPER, None):  # 1.4 runs on Hopper, though NVIDIA does not list it
        return f"tensorrt-rtx-cu{cuda}==1.4.0.76"
    if found in (*_RTX_GPUS, None) and not (on_arm and cuda == "12"):
        return f"tensorrt-rtx-cu{cuda}>=1.6,<2"
    return f"tensorrt-cu{cuda}>=10.12,<12"


def remedy(device: torch.device | None = None) -> str:
    return f'For this PyTorch and GPU, run `pip install "{requirement(device)}"`.'


def capability(device: torch.device | None) -> tuple[int, int] | None:
    on_gpu = torch.cuda.is_available() and (device is None or device.type == "cuda")
    return torch.cuda.get_device_capability(device) if on_gpu else None


def bindings() -> Any:
    name = next(filter(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")), None)
    if name is None:
        raise EngineError(f"TensorRT is not installed. {remedy()}")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise EngineError(f"{name} cannot be imported ({summarise(error)}). Uninstall it. {remedy()}") from error
    if name == "tensorrt" and _version(trt) < (10, 12):
        raise EngineError(f"TensorRT {trt.__version__} is older than 10.12. Uninstall it. {remedy()}")
    return trt


def _version(trt: Any) -> tuple[int, ...]:
    return tuple(map(int, trt.__version__.split(".")[:2]))


def is_rtx() -> bool:
    return bool(bindings().__name__ == "tensorrt_rtx")


@cache
def logger() -> Any:
    """The one logger, since TensorRT keeps the first that it sees for the life of the process."""
    return bindings().Logger(bindings().Logger.ERROR)


def library() -> str:
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {bindings().__version__}"


def require(device: torch.device) -> None:
    name = library()
    if not torch.cuda.is_available():
        raise EngineError(
            "TensorRT needs an NVIDIA GPU, and PyTorch sees none. Check the driver, and install PyTorch with CUDA."
        )
    found = capability(device)
    if found is None:
        raise EngineError(f"TensorRT runs on a GPU, but the inputs are on {device}. Move them with .cuda().")
    if found < _OLDEST_GPU:
        raise EngineError(f"{name} needs compute capability 7.5, and this GPU has {found[0]}.{found[1]}. Use PyTorch.")
    if found == _HOPPER and is_rtx() and _version(bindings()) == (1, 7):
        raise EngineError(f"{name} cannot load engines on an H100 or H200. {remedy(device)}")

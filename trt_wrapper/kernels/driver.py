"""NVIDIA's driver. This module imports no torch, so that a program can wake the GPU while torch loads."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any


def call(function: str, *arguments: Any) -> Any:
    """Call a function of the driver's API, and return its result if it has one."""
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        cause = driver.cuGetErrorString(status)[1] or b"unknown"
        raise RuntimeError(f"CUDA error in {function}: {cause.decode()}")
    return results[0] if results else None


@cache
def primary_context(index: int) -> Any:
    """The context that PyTorch uses on that GPU. Making it takes some tenths of a second."""
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))


def wake(index: int) -> None:
    """Make a GPU's context ahead of time, if the installed PyTorch can use it."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin and any(Path(torch.origin).parent.glob("lib/*torch_cuda*")):
        primary_context(index)

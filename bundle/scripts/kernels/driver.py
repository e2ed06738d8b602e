"""NVIDIA's driver, by ctypes. Imports no torch, so that the GPU can wake while torch loads."""

import ctypes
import importlib.util
import sys
from functools import cache
from pathlib import Path
from typing import Any


def call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        _library().cuGetErrorString(status, ctypes.byref(cause := ctypes.c_char_p()))
        raise RuntimeError(f"CUDA error in {function}: {(cause.value or b'unknown').decode()}")


@cache
def primary_context(index: int) -> ctypes.c_void_p:
    """The context that PyTorch uses on that GPU. Making it takes some tenths of a second."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def wake(index: int) -> None:
    """Make that context, if the PyTorch that is installed can use it."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin and any(Path(torch.origin).parent.glob("lib/*torch_cuda*")):
        primary_context(index)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

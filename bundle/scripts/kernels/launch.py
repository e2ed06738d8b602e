"""Loading a kernel, and starting it on PyTorch's current stream."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from .driver import call, primary_context
from .nvrtc import Program, binary

Argument = Tensor | int | float | None
_MAX_DYNAMIC_SHARED_BYTES = 8


class Kernel:
    """A function whose one parameter is a struct of pointers, ints and floats."""

    def __init__(self, program: Program, name: str, device: torch.device) -> None:
        self._device = device
        code, module = binary(program, capability(device)), ctypes.c_void_p()
        self._function = ctypes.c_void_p()
        with _context_of(device):
            call("cuModuleLoadData", ctypes.byref(module), code)
            call("cuModuleGetFunction", ctypes.byref(self._function), module, name.encode())
            call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, program.shared_bytes)

    def __call__(self, grid: Sequence[int], threads: int, shared_bytes: int, *arguments: Argument) -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        table, blocks = (ctypes.c_char_p * 1)(packed(arguments)), (*grid, 1, 1)[:3]
        with _context_of(self._device):
            call("cuLaunchKernel", self._function, *blocks, threads, 1, 1, shared_bytes, stream, table, None)


@cache
def load(program: Program, name: str, device: torch.device) -> Kernel:
    return Kernel(program, name, device)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def packed(arguments: Sequence[Argument]) -> bytes:
    """As C lays them out. None is a null pointer."""
    codes = "".join("i" if isinstance(value, int) else "f" if isinstance(value, float) else "P" for value in arguments)
    values = (value.data_ptr() if isinstance(value, Tensor) else 0 if value is None else value for value in arguments)
    return struct.pack(f"@{codes}0P", *values)


@contextmanager
def _context_of(device: torch.device) -> Iterator[None]:
    """A thread that has only used PyTorch's cached memory may have no context yet."""
    call("cuCtxPushCurrent_v2", primary_context(device.index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

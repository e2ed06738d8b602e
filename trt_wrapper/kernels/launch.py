"""Loading a kernel, and starting it on PyTorch's current stream."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from .driver import call, primary_context
from .nvrtc import Capability, Program, binary
from .structs import to_c

MAX_VALUES = 2**31
"""Kernels index in 32 bits, so a tensor must have fewer values than this."""


class Kernel:
    """A kernel on one GPU. Its only parameter is a structure."""

    def __init__(self, program: Program, name: str, device: torch.device) -> None:
        from cuda.bindings.driver import CUfunction_attribute

        self._device = device
        cubin = binary(program, capability(device))
        with _context_of(device):
            self._function = call("cuModuleGetFunction", call("cuModuleLoadData", cubin), name.encode())
            limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self._function, limit, program.shared_bytes)

    def __call__(self, grid: Sequence[int], threads: int, shared_bytes: int, arguments: object) -> None:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        structure = to_c(arguments)
        parameters = ctypes.pointer(structure)
        blocks = (*grid, 1, 1)[:3]
        with _context_of(self._device):
            call(
                "cuLaunchKernel", self._function, *blocks, threads, 1, 1, shared_bytes, stream,
                ctypes.addressof(parameters), 0,
            )  # fmt: skip


@cache
def load(program: Program, name: str, device: torch.device) -> Kernel:
    return Kernel(program, name, device)


def capability(device: torch.device) -> Capability:
    return torch.cuda.get_device_capability(device)


def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@contextmanager
def _context_of(device: torch.device) -> Iterator[None]:
    """Make the device's context current. A thread that has only used PyTorch's cached memory may have none."""
    call("cuCtxPushCurrent", primary_context(device.index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")

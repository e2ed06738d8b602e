"""Compiles and launches `hopper.cu`, with the NVRTC and driver bindings that PyTorch's CUDA wheels bring."""

import ctypes
import importlib.util
import math
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

GROUPS = {48: 48, 96: 24}
"""For each channel count that the kernel serves, how many outputs' weights fit in one block's shared memory."""
TILE, THREADS, SHARED_BYTES = (8, 16), 384, 224 * 1024


class _Arguments(ctypes.Structure):
    _fields_ = (("pointers", ctypes.c_void_p * 8), ("sizes", ctypes.c_int * 4), ("constants", ctypes.c_float * 2))


def runs_on(device: torch.device) -> bool:
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return hopper and all(map(importlib.util.find_spec, ("cuda", "cuda.bindings")))


def pack(weight: Tensor) -> Tensor:
    """(C, C, 3, 3, 3) in the kernel's order: group, Y tap, Z tap, chunk of inputs, X tap, column, input.

    The tensor cores give a thread two adjacent columns of every eight. Columns are shuffled so that it can store four.
    """
    channels = len(weight)
    group = GROUPS[channels]
    run = 1 if group % 16 else 2
    columns = weight.view(channels // group, -1, 4, run, 2, channels // 8, 8, 3, 3, 3)
    return columns.permute(0, 8, 9, 5, 7, 1, 3, 2, 4, 6).contiguous()


def convolve(
    x: Tensor,
    weights: Tensor,
    moments: Tensor | None,
    affine: tuple[Tensor, Tensor] | None,
    eps: float,
    slope: float,
    skip: Tensor | None,
    out_moments: Tensor | None,
) -> Tensor:
    """Normalise (X, Y, Z, C) by `moments`, apply a leaky ReLU, convolve, add `skip` (in place) and measure."""
    from cuda.bindings import driver

    planes, rows, columns, channels = x.shape
    groups, tiles = channels // GROUPS[channels], math.ceil(rows / TILE[0]) * math.ceil(columns / TILE[1])
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count
    # Cutting X fills more of the chip, but each stretch costs its weights and two planes of halo.
    cuts = min(range(1, 9), key=lambda n: math.ceil(groups * tiles * n / processors) * (planes / n + 4))
    stretch = math.ceil(planes / cuts)

    out = torch.empty_like(x) if skip is None else skip
    tensors = (x, weights, moments, *(affine or (None, None)), skip, out, out_moments)
    pointers = tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors)
    arguments = _Arguments(pointers, (planes, rows, columns, stretch), (eps, slope))
    table = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
    grid, stream = (groups, tiles, math.ceil(planes / stretch)), torch.cuda.current_stream(x.device).cuda_stream
    kernel = _kernel(channels, x.device.index)
    _checked(driver.cuLaunchKernel(kernel, *grid, THREADS, 1, 1, SHARED_BYTES, stream, ctypes.addressof(table), 0))
    return out


def compile_for(channels: int) -> bytes:
    from cuda.bindings import nvrtc

    source = Path(__file__).with_suffix(".cu").read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source, b"hopper.cu", 0, [], []))
    options = [b"-arch=sm_90a", b"-DC=%d" % channels, b"-DG=%d" % GROUPS[channels]]
    _checked(nvrtc.nvrtcCompileProgram(program, len(options), options))
    binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, binary))
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(binary)


@cache
def _kernel(channels: int, device: int) -> Any:
    from cuda.bindings import driver

    torch.cuda.synchronize(device)  # Makes the device's context this thread's.
    module = _checked(driver.cuModuleLoadData(compile_for(channels)))
    kernel = _checked(driver.cuModuleGetFunction(module, b"convolution"))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(kernel, limit, SHARED_BYTES))
    return kernel


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the Hopper convolution met {result[0].name}. `--rewrites#hopper false` leaves it out.")
    return result[-1]

"""Digests of values, which are equal from one process to the next."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from .contents import ATOMS, named_weights
from .libraries import is_core_library

_WORTH_A_THREAD = 2**16  # elements


def weights_digest(module: nn.Module) -> str:
    """A digest of the values of the module's parameters and buffers. It copies those on a GPU to the host."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # xxHash runs without the GIL
        weights = named_weights(module)
        # Weights on a GPU are read by this thread, since its stream may still be writing them.
        in_pool = {
            name: pool.submit(_hash, weight)
            for name, weight in weights.items()
            if weight.is_cpu and weight.numel() > _WORTH_A_THREAD
        }
        hashes = [in_pool[name].result() if name in in_pool else _hash(weight) for name, weight in weights.items()]
    return fingerprint(hashes)


def fingerprint(*values: Any) -> str:
    """A digest of numbers, strings, tensors, arrays and functions, in any containers. Other objects count by name."""
    digest = xxhash.xxh3_128()
    functions: set[FunctionType] = set()  # a closure can hold its own function
    pending = list(reversed(values))
    while pending:
        value = pending.pop()
        if type(value) in ATOMS:
            digest.update(f"{value!r};".encode(errors="backslashreplace"))
            continue
        if isinstance(value, FunctionType):
            if value in functions:
                continue
            functions.add(value)
        parts = list(_parts(value))
        digest.update(f"{type(value).__name__}/{len(parts)};".encode())
        pending.extend(reversed(parts))
    return digest.hexdigest()


def _hash(tensor: torch.Tensor) -> bytes:
    """A digest of the tensor's values, whatever its device and strides."""
    dense = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
    dense = torch.as_strided(dense, dense.shape, (1,))  # a lone element may have any stride, which `view` refuses
    return xxhash.xxh3_128_digest(dense.view(torch.uint8).numpy().data)


def _parts(value: Any) -> Iterable[Any]:
    """The simpler values that identify this one."""
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), _hash(value)
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, Enum | torch.memory_format | torch.layout | torch._ops.OperatorBase):
        return [str(value)]
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType) and not is_core_library(value.__module__):
        return value.__code__, value.__defaults__, value.__kwdefaults__, _closure_values(value)
    return getattr(value, "__module__", None), getattr(value, "__qualname__", None), getattr(value, "__name__", None)


def _closure_values(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values

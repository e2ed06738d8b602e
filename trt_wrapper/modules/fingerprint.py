"""Digests of weights, attributes and code that are equal from one process to the next."""

import dis
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum
from functools import cache, cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn

from .contents import BOOKKEEPING, Contents, named_weights

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device)
#: Packages whose code is named and not read. Their versions stand for it.
_FOUNDATIONS = frozenset({*sys.stdlib_module_names, "torch", "numpy", "onnx", "onnxscript", "triton", "trt_wrapper"})


class Digests(NamedTuple):
    structure: str  #: Code and attributes, with only the names, shapes and dtypes of parameters and buffers.
    weights: str  #: The values of all its tensors.


def digests(module: nn.Module) -> Digests:
    outlines = {id(t): (name, t.dtype, tuple(t.shape)) for name, t in named_weights(module).items()}
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # xxHash runs without the GIL
        # Weights on a GPU are read by this thread, since its stream may still be writing them.
        jobs = [pool.submit(_hash, t) if t.is_cpu and t.numel() > 2**16 else t for t in Contents(module).tensors]
        structure = _digest((module,), outlines)
        values = [job.result() if isinstance(job, Future) else _hash(job) for job in jobs]
    return Digests(structure, fingerprint(values))


def fingerprint(*values: Any) -> str:
    """A digest of the values and of all the code that they reach.

    Code is read from its bytecode, not from files. That covers notebooks and patched classes, and gives one digest
    for a package that is imported under two names.
    """
    return _digest(values, {})


def _digest(values: tuple[Any, ...], outlines: Mapping[int, Any]) -> str:
    """`outlines` stand for tensors, by id, where a module has registered them. Anywhere else, they count whole."""
    digest = xxhash.xxh3_128()
    seen: dict[int, tuple[int, Any]] = {}  # holds each value, so that its id is not reused
    pending = [values]
    while pending:
        value: Any = pending.pop()
        if type(value) in _ATOMS:
            digest.update(f"{value!r};".encode(errors="backslashreplace"))
        elif id(value) in seen:
            digest.update(f"@{seen[id(value)][0]};".encode())
        else:
            if not isinstance(value, tuple | frozenset | CodeType):  # Python shares these as it pleases
                seen[id(value)] = len(seen), value
            parts = list(_module_parts(value, outlines) if isinstance(value, nn.Module) else _parts(value))
            digest.update(f"{type(value).__name__}/{len(parts)};".encode())
            pending.extend(reversed(parts))
    return digest.hexdigest()


def _hash(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
    digest = xxhash.xxh3_128()
    digest.update(torch.as_strided(dense, dense.shape, (1,)).view(torch.uint8).numpy().data)
    return digest.digest()


def _module_parts(module: nn.Module, outlines: Mapping[int, Any]) -> Iterator[Any]:
    yield type(module)
    for name, value in sorted(vars(module).items()):
        if name in ("_parameters", "_buffers"):
            yield tuple((key, outlines.get(id(tensor), tensor)) for key, tensor in value.items())
        elif name not in BOOKKEEPING:
            yield name, value


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), _hash(value)
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, dict):
        return type(value), *value.items()
    if isinstance(value, tuple | list):
        return value if type(value) in (tuple, list) else (type(value), *value)
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, Enum):
        return type(value).__qualname__, value.name, value.value
    if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return [str(value)]
    return _code_parts(value)


def _code_parts(value: Any) -> Iterable[Any]:
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
    if isinstance(value, ModuleType):
        return [value.__name__.rpartition(".")[2]]
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, type) and not _is_foundation(value.__module__):
        members = [item for item in sorted(vars(value).items()) if _is_behaviour(*item)]
        return value.__qualname__, value.__bases__, *members
    if isinstance(value, type | BuiltinFunctionType):
        return value.__module__, value.__qualname__
    if "__wrapped__" in getattr(value, "__dict__", ()):  # such as lru_cache
        return [value.__wrapped__]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock or a handle: it has no value that a graph could hold
        return [type(value)]
    return [reduced] if isinstance(reduced, str) else [list(x) if isinstance(x, Iterator) else x for x in reduced]


def _function_parts(function: FunctionType) -> Iterator[Any]:
    if _is_foundation(function.__globals__.get("__name__", "")):
        yield from (function.__module__, function.__qualname__, getattr(function, "__wrapped__", None))
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    installed = "-packages" in function.__code__.co_filename
    global_names, all_names = _names(function.__code__)
    scopes, visited = [function.__globals__], set()
    for scope in scopes:  # grows, to follow `package.module.helper`
        for name in sorted(global_names if scope is function.__globals__ else all_names):
            if name not in scope or name.startswith("__"):
                continue
            value = scope[name]
            if isinstance(value, ModuleType):
                if value not in visited and not _is_foundation(value.__name__):
                    visited.add(value)
                    scopes.append(vars(value))
                yield value
            elif _is_setting(value, installed):
                yield name, value


@cache
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that the code reads; and those with the attributes too."""
    read = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return read.union(*(names for names, _ in inner)), set(code.co_names).union(*(names for _, names in inner))


def _is_foundation(module_name: str) -> bool:
    return module_name.partition(".")[0] in _FOUNDATIONS


def _is_behaviour(name: str, member: Any) -> bool:
    """Python and pickle add entries such as `__module__` and `__slotnames__` to classes."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))


def _is_setting(value: Any, installed: bool) -> bool:
    """Libraries keep caches and registries in mutable globals, which differ from run to run."""
    if type(value).__module__.partition(".")[0] == "triton":
        return False
    fixed = (*_ATOMS, tuple, frozenset, type, Enum, FunctionType, BuiltinFunctionType, torch.Tensor)
    return not installed or isinstance(value, fixed)

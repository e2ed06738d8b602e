"""Tracing a call into an ONNX graph, and naming what does not convert."""

import logging
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import nn

from ..calls.arguments import Call
from ..errors import EngineError, UnsupportedError, summarise
from ..modules.reference import probing
from ..options import Options, ShapeRange
from .flat import Flat

_NODE_NAME = re.compile(r"(\w+)@([\w.]*)#\d+")
_REMEDY = "Pass partition=True to run it in PyTorch between engines, or give its ONNX form in `translations`."
_NOISY = (
    "torch",
    "torch.onnx",
    "torch.export",
    "torch.fx",
    "torch._dynamo",
    "torch._subclasses",
    "onnxscript",
    "onnx_ir",
)
_lock = threading.Lock()  # PyTorch's tracer keeps global state


@contextmanager
def tracing(flat: Flat, call: Call) -> Iterator[None]:
    """Trace alone and quietly. A failure comes out as an error that names its place in the module."""
    with _lock, probing(), quiet(), torch.autocast(call.device.type, enabled=False):
        try:
            yield
        except (EngineError, MemoryError, ImportError, OSError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _explain(error, flat) from error


def to_onnx(flat: nn.Module, call: Call, ranges: Mapping[int, ShapeRange], options: Options) -> Any:
    """Export a `Flat` to an `onnx_ir.Model`, unoptimised. Call it under `tracing`."""
    # The tracer takes a size of 1 for a constant, so free axes are traced at their largest.
    examples = tuple(
        torch.empty(ranges[index].max if index in ranges else tensor.shape, dtype=tensor.dtype, device="cpu")
        for index, tensor in enumerate(call.tensors)
    )
    axes = tuple(
        dict.fromkeys(ranges[index].free_axes() if index in ranges else (), torch.export.Dim.DYNAMIC)
        for index in range(len(examples))
    )
    program = torch.export.export(flat, examples, dynamic_shapes=(axes,) if ranges else None, strict=False)
    table = dict(options.translations)
    converted = torch.onnx.export(
        program, opset_version=20, custom_translation_table=table, optimize=False, verbose=False
    )
    assert converted is not None
    return converted.model


def blame(message: str, module: nn.Module) -> tuple[str, str] | None:
    """Find the operator that a library's error is about, if any. Returns a sentence on it, and its module's path."""
    match = _NODE_NAME.search(message)
    return match and (f"Operator {match[1]} in {_locate(module, match[2])} is not supported. {_REMEDY}", match[2])


def module_path(node: torch.fx.Node) -> str:
    """The path of the innermost submodule that ran a node of a `Flat`'s graph."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]).partition(".")[2] if stack else ""


def _locate(module: nn.Module, path: str) -> str:
    owner = type(dict(module.named_modules(remove_duplicate=False)).get(path, module)).__name__
    return f"'{path}' ({owner})" if path else owner


def _explain(error: Exception, flat: Flat) -> UnsupportedError:
    if node := _failed_node(error):
        path = module_path(node)
        place = _locate(flat.module, path)
        return UnsupportedError(
            f"Operator {node.target} in {place} has no ONNX form ({summarise(error)}). {_REMEDY}", path
        )
    paths = {id(part): path for path, part in flat.module.named_modules()}
    frames = [paths.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)]
    path = next(filter(None, reversed(frames)), "")
    return UnsupportedError(
        f"{_locate(flat.module, path)} cannot be exported ({summarise(error)}). "
        "Make its forward work with torch.export, or pass descend=True to convert the rest.",
        path,
    )


def _failed_node(error: BaseException | None) -> torch.fx.Node | None:
    """The operator that the ONNX exporter was translating, if it got that far."""
    while error is not None:
        if "translating node" in str(error):
            nodes = [frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__)]
            if found := [node for node in nodes if isinstance(node, torch.fx.Node)]:
                return found[-1]
        error = error.__cause__
    return None


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter, which logs about packages that we do not use, and about errors that it also raises."""
    loggers = [logging.getLogger(name) for name in _NOISY]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"), _thread_silenced():
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _thread_silenced() -> Any:
    """Drop this thread's standard error, on which a failed export prints its graph."""
    return redirect_stderr(_OtherThreadsOnly(sys.stderr))


class _OtherThreadsOnly:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._silenced = threading.get_ident()

    def write(self, text: str) -> int:
        tracing_here = _lock.locked() and threading.get_ident() == self._silenced  # a log handler may keep this object
        return len(text) if tracing_here else int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

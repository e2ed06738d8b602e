"""Telling whether a call can be what moved a random generator. Another thread, such as a loader's, may have."""

import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .contents import Code
from .libraries import is_core_library

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_DROPOUT_POSITION = 4  # of `dropout_p` among its arguments


class Draws:
    """Follows the native calls that a profiler reports. A layer whose dropout is off draws nothing."""

    def __init__(self) -> None:
        self._names: set[str] = set()  # of the native functions that were called, idle dropouts apart
        self._attention: tuple[FrameType, _DropoutReader] | None = None  # while a frame's attention runs

    def on_call(self, function: Any, frame: FrameType) -> None:
        if function is not _ATTENTION:
            if not _is_evaluating(frame):
                self._names.add(function.__name__)
        elif self._attention is None:
            reader = _DropoutReader(self._names)
            reader.__enter__()  # type: ignore[no-untyped-call]
            self._attention = (frame, reader)

    def on_return(self, frame: FrameType) -> None:
        if self._attention and frame is self._attention[0]:
            self.close()

    def close(self) -> None:
        if self._attention:
            self._attention[1].__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self._attention = None

    def are_possible(self, code: Iterable[Code]) -> bool:
        """Whether the call, which ran this Python code, may have drawn random numbers."""
        if threading.active_count() == 1 or any(map(_is_random_operator, self._names)):
            return True
        for body, scope in code:
            name = scope.get("__name__")
            if name in ("random", "torch._ops") or (not is_core_library(name) and "random" in body.co_names):
                return True
        return False


class _DropoutReader(TorchFunctionMode):
    """Adds attention to `names` if it has dropout. A profiler sees no arguments, but a mode does.

    It is entered around that one function, since under a mode PyTorch's layers leave their fast paths.
    """

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _ATTENTION:
            dropout = args[_DROPOUT_POSITION] if len(args) > _DROPOUT_POSITION else kwargs.get("dropout_p")
            if dropout:
                self._names.add(func.__name__)
        return func(*args, **kwargs)


def _is_evaluating(frame: FrameType) -> bool:
    """Whether this is one of PyTorch's functions or recurrent layers, out of training mode."""
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # a tensor's class repeats the call
        frame = frame.f_back
    match frame.f_globals.get("__name__"):
        case "torch.nn.functional":
            return frame.f_locals.get("training") is False
        case "torch.nn.modules.rnn":
            return getattr(frame.f_locals.get("self"), "training", None) is False
    return False


def _is_random_operator(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in overloads)

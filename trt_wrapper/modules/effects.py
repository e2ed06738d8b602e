"""Running a call for real while watching what it does besides return a result, which an engine would not do."""

import io
import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from ..calls.arguments import Call
from . import stores
from .contents import Code, Contents, is_core_library, is_installed_package
from .reference import standing_aside
from .watch import Finding, Snapshot, Watch

_OUTSIDE_WORLD = (print, open, time.time, time.time_ns)
_FILE_READERS = ("pathlib", "numpy", "torch.serialization")  # they open files for the module, and not for themselves
_FILE_QUERIES = (os.stat, os.lstat, os.listdir, os.scandir)
_PATH_HELPERS = ("genericpath", "posixpath", "ntpath", "pathlib", "glob", "os")  # they make those for their caller


class Cause(Enum):
    """Where a call had a side effect."""

    NONE = auto()
    STORES = auto()  #: It only replaced tensors that the module keeps, which an engine can do as well.
    OWN_STATE = auto()  #: In the module, or in a library's globals. A copy of the module can safely repeat the call.
    GLOBAL_STATE = auto()  #: In a global, a class, a closure or the world outside.
    ELSEWHERE = auto()  #: In its arguments or a random generator.


@dataclass(frozen=True)
class Observation:
    """What one real call did."""

    result: Any
    code: dict[int, Code]  #: Each function that ran, by the id of its code.
    cause: Cause = Cause.NONE
    effect: str | None = None  #: What an engine could not imitate, with the remedy.
    tentative: bool = False  #: Whether the effect may be that of a first call alone, which fills a cache.


def observe(module: nn.Module, call: Call) -> Observation:
    """Run the module's `forward` on the caller's own arguments, so that all its effects happen, and happen once."""
    seen: dict[int, Any] = {id(tensor): tensor for tensor in call.given}
    arguments = Snapshot(Contents([call.args, call.kwargs], owned=True))
    owned = Contents([module], seen=seen, owned=True)
    own_state = Watch(owned)
    writes = _count_writes(owned)
    shared_state = Watch(Contents(owned.shared.values(), seen=seen))
    generators = _generator_states(call.device)
    profiler = _Profiler(seen)
    with stores.intercepted(module) as stored, standing_aside(), profiler.running():
        result = module.forward(*call.args, **call.kwargs)
    # A write that changed nothing this time, as to a running maximum, may do so for the next input.
    changed_itself = _has_changed(own_state) or _count_writes(owned) != writes
    for place, tensor in stored.items():
        place.set(module, tensor)
    changed_files = [code.body.co_filename for code, watch in profiler.globals if _has_changed(watch)]

    def found(cause: Cause, effect: str) -> Observation:
        return Observation(result, profiler.code, cause, f"The module {effect}. Wrap the submodules that do not.")

    if _generator_states(call.device) != generators and profiler.may_have_drawn():
        return found(Cause.ELSEWHERE, "draws random numbers")
    if arguments.changed():
        return found(Cause.ELSEWHERE, "changes a list or dict among its arguments")
    if profiler.outside:
        return found(Cause.GLOBAL_STATE, f"calls {profiler.outside}()")
    if _has_changed(shared_state) or any("-packages" not in file for file in changed_files):
        return found(Cause.GLOBAL_STATE, "changes a global, a class or a closure")
    if changed_itself or changed_files:
        return found(Cause.OWN_STATE, "changes its own buffers or attributes on every call")
    return Observation(result, profiler.code, Cause.STORES if stored else Cause.NONE)


def _has_changed(watch: Watch) -> bool:
    return watch.check() is not Finding.NOTHING


def _count_writes(contents: Contents) -> list[int]:
    """How often each tensor has been written to. Instance norm is left out: it rewrites its statistics unchanged."""
    norms = [module for module in contents.modules if isinstance(module, nn.modules.instancenorm._InstanceNorm)]
    statistics = {id(buffer) for norm in norms for buffer in norm.buffers()}
    tensors = [
        tensor for tensor in contents.tensors if id(tensor) not in statistics and not nn.parameter.is_lazy(tensor)
    ]
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _is_file_access_by_user(function: Any, frame: FrameType) -> bool:
    """Whether the user's own code calls a method of an open file, or asks about a path, as with `os.path.exists`."""
    if function in _FILE_QUERIES:
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _PATH_HELPERS:
            frame = frame.f_back
    elif not issubclass(type(getattr(function, "__self__", None)), io.IOBase):
        return False
    return not is_installed_package(frame.f_globals)


def _generator_states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    return [random.getstate(), numpy_state, *(state.numpy().tobytes() for state in states)]


def _is_random_operator(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in overloads)


class _Profiler:
    """Notes each Python function that runs, and takes a snapshot of its globals just before it first does."""

    def __init__(self, seen: dict[int, Any]) -> None:
        self.code: dict[int, Code] = {}
        self.globals: list[tuple[Code, Watch]] = []
        self.outside: str | None = None  # a function that was called, and reads or writes outside the program
        self._builtins: set[str] = set()  # the names of the C functions that were called
        self._seen = seen  # the objects that are watched already
        self._import: FrameType | None = None  # an import inside the call is no part of what the module does

    @contextmanager
    def running(self) -> Iterator[None]:
        previous = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # cProfile
                previous.enable()  # type: ignore[union-attr]

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call" and id(frame.f_code) not in self.code:
            self._on_first_call(frame)
        elif event == "c_call":
            self._on_builtin(argument, frame)

    def _on_builtin(self, function: Any, frame: FrameType) -> None:
        caller = str(frame.f_globals.get("__name__"))
        is_for_the_module = not is_core_library(caller) or caller.startswith(_FILE_READERS)
        if (function in _OUTSIDE_WORLD and is_for_the_module) or _is_file_access_by_user(function, frame):
            self.outside = function.__name__
        if caller != "torch.nn.functional" or frame.f_locals.get("training") is not False:  # an idle dropout
            self._builtins.add(function.__name__)

    def may_have_drawn(self) -> bool:
        """Whether this call can be what moved a random generator. Another thread, such as a loader's, may have."""
        if threading.active_count() == 1 or any(map(_is_random_operator, self._builtins)):
            return True
        for body, scope in self.code.values():
            name = scope.get("__name__")
            if name in ("random", "torch._ops") or (not is_core_library(name) and "random" in body.co_names):
                return True
        return False

    def _on_first_call(self, frame: FrameType) -> None:
        if frame.f_code.co_name == "_find_and_load":
            self._import = frame
            return
        code = Code(frame.f_code, frame.f_globals)
        self.code[id(code.body)] = code
        if not is_core_library(code.scope.get("__name__")):
            self.globals.append((code, Watch(Contents([], [code], self._seen))))

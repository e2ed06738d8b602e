"""Listing the Python and the native functions that one call runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from .contents import Code, Contents
from .draws import Draws
from .libraries import is_core_library
from .outside import reaches_outside, setting_lookup
from .watch import Watch

#: What these modules ask of the world is their own affair, and changes no result beyond rounding.
_TRUSTED = ("torch.", "trt_wrapper.", "warnings.", "inspect.", "linecache.", "tokenize.", "importlib.")
#: The parts of PyTorch that only ask on behalf of their caller.
_ASKING_FOR_CALLER = ("torch.backends.", "torch.random.", "torch.serialization.")
#: What `nn.TransformerEncoder` calls on its path that leaves out padding.
_SKIPPING_PADDING = ("_nested_tensor_from_mask_left_aligned", "_nested_tensor_from_mask")


class Profiler:
    """Notes each Python function that runs, and takes a snapshot of its globals just before it first does."""

    def __init__(self, seen: dict[int, Any]) -> None:
        self.code: dict[int, Code] = {}
        self.globals: list[tuple[Code, Watch]] = []
        self.outside: str | None = None  #: A native function that was called, and may reach outside Python.
        self.settings: dict[Any, Callable[[], bool]] = {}  #: A lookup for each setting of PyTorch's that was read.
        self.own_code: list[Code] = []  #: The code that is neither a core library's nor part of an operator.
        self.skips_padding = False  #: Whether an encoder has considered leaving out padding, which no trace does.
        self._operator: FrameType | None = None  # an operator is one step, whatever its kernel does
        self._draws = Draws()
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
            self._draws.close()
            if hasattr(previous, "enable"):  # cProfile
                previous.enable()  # type: ignore[union-attr]

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call":
            if self._operator is None and frame.f_globals.get("__name__") == "torch._ops":
                self._operator = frame
            if id(frame.f_code) not in self.code:
                self._on_first_call(frame)
        elif event == "return" and frame is self._operator:
            self._operator = None
        elif event == "c_call":
            self._on_builtin(argument, frame)
        elif event in ("c_return", "c_exception"):
            self._draws.on_return(frame)

    def _on_builtin(self, function: Any, frame: FrameType) -> None:
        if self._operator is None and _is_for_the_module(frame):
            if reaches_outside(function):
                self.outside = self.outside or function.__name__
            elif lookup := setting_lookup(function):
                self.settings[function] = lookup
        self.skips_padding |= function.__name__ in _SKIPPING_PADDING
        self._draws.on_call(function, frame)

    def may_have_drawn(self) -> bool:
        """Whether this call, and not only another thread, can be what moved a random generator."""
        return self._draws.are_possible(self.code.values())

    def _on_first_call(self, frame: FrameType) -> None:
        if frame.f_code.co_name == "_find_and_load":
            self._import = frame
            return
        code = Code(frame.f_code, frame.f_globals)
        self.code[id(code.body)] = code
        if not is_core_library(code.scope.get("__name__")):
            self.globals.append((code, Watch(Contents([], [code], self._seen))))
            if self._operator is None:
                self.own_code.append(code)
            if "datetime64" in code.body.co_names:  # it can read the clock, and no profiler sees a class's call
                self.outside = "datetime64"


def _is_for_the_module(frame: FrameType | None) -> bool:
    """Whether this frame is the module's own code, or a library's that only passes on its request."""
    while frame is not None and is_core_library(frame.f_globals.get("__name__")):
        name = f"{frame.f_globals['__name__']}."
        if name.startswith(_TRUSTED) and not name.startswith(_ASKING_FOR_CALLER) and name != "torch.":
            return False
        frame = frame.f_back
    return True

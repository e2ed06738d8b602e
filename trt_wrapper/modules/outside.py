"""Finding where a call reaches outside Python, to state that no watch can read: a clock, a file or a C extension.

Native code is taken to depend on such state, or to change it, unless it is known not to.
"""

import builtins
import gc
import re
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from .contents import Code, Contents
from .libraries import is_installed_package

#: Packages whose native code computes on its arguments alone, and whose objects are constant or can be watched.
_SELF_CONTAINED = {
    *("abc", "array", "bisect", "builtins", "cmath", "codecs", "collections", "contextvars", "functools", "gc"),
    *("heapq", "itertools", "json", "math", "numpy", "operator", "re", "sre", "string", "struct", "sys", "torch"),
    *("types", "typing", "unicodedata", "warnings", "weakref"),
}
#: The exceptions in those packages. With `globals`, code can read what it never names.
_REACHING_OUT = {"breakpoint", "fromfile", "from_file", "globals", "input", "open", "print", "tofile"}
#: The exceptions in all others.
_HARMLESS = {"fspath", "_path_normpath", "_path_splitroot_ex", "allocate_lock"}
_CONSTANT_VALUES = {"date", "datetime", "time", "timedelta", "timezone", "Decimal"}
_LOCKS = {"lock", "RLock"}  # taking one changes no result
_LOCKING = {"acquire", "release", "__enter__", "__exit__"}
_SETTING = re.compile(r"_?(is|get)_.*")  # such as `is_grad_enabled`
_INTERPRETER_CLASSES = {
    *(value for scope in (builtins, types) for value in vars(scope).values() if isinstance(value, type)),
    *map(type, ({}.keys(), {}.values(), {}.items())),
}
_PYBIND_BASE = "pybind11_object"  # the base of the classes that any library makes with pybind11
_NATIVE_FLAGS = 1 << 7 | 1 << 8  # Py_TPFLAGS_DISALLOW_INSTANTIATION and Py_TPFLAGS_IMMUTABLETYPE


def reaches_outside(function: Any) -> bool:
    """Whether a built-in function or method may read or change anything but its arguments and PyTorch's settings."""
    name = function.__name__
    owner = function.__self__
    if name in _REACHING_OUT or isinstance(owner, torch.Generator):
        return True
    if function.__module__:
        return _package(function.__module__) not in _SELF_CONTAINED and name not in _HARMLESS
    if type(owner).__name__ in _LOCKS:
        return name not in _LOCKING
    if isinstance(owner, ModuleType):
        return _package(owner.__name__) not in _SELF_CONTAINED
    natives = _native_classes(owner if isinstance(owner, type) else type(owner))
    return not all(_is_self_contained(kind) for kind in natives if name in vars(kind))


def setting_lookup(function: Any) -> Callable[[], bool] | None:
    """If the function reads one of PyTorch's global settings, a test of whether that is still as it is now."""
    if _package(function.__module__) != "torch" or not _SETTING.fullmatch(function.__name__):
        return None
    try:
        value = function()
    except (TypeError, RuntimeError):  # it asks about its argument, as `is_floating_point` does
        return None
    return (lambda: bool(function() == value)) if isinstance(value, int | str | torch.dtype) else None


def unreadable_object(module: nn.Module, code: Iterable[Code]) -> Any:
    """An object that keeps its state in native code, and that this code can reach by the names that it mentions."""
    return next(iter(_Used(list(module.modules()), code).unreadable), None)


class _Used(Contents):
    """Follows only the attributes that the code names, since a module may hold much that its call does not use."""

    def __init__(self, roots: Iterable[Any], code: Iterable[Code]) -> None:
        self.unreadable: list[Any] = []
        super().__init__(roots, code)

    def _visit_code(self, code: Code) -> list[Any]:
        """Leave out the Python modules that a library names. MONAI names CuPy only to ask what type an array has."""
        values = super()._visit_code(code)
        if is_installed_package(code.scope):
            return [value for value in values if not issubclass(type(value), ModuleType)]
        return values

    def _visit_object(self, value: Any) -> list[Any]:
        if not _is_readable(value):
            self.unreadable.append(value)
            return []
        referents = gc.get_referents(value)
        if isinstance(value, partial) and isinstance(value.func, BuiltinFunctionType) and reaches_outside(value.func):
            self.unreadable.append(value)  # no profiler sees the call that a `partial` makes
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return referents
        unnamed = {id(attributes), *map(id, dict.values(attributes))}
        named = [attributes[name] for name in self._names & attributes.keys()]
        return [*named, *(item for item in referents if id(item) not in unnamed)]


def _is_readable(value: Any) -> bool:
    """Whether the object is constant, or the garbage collector shows all of its state."""
    natives = [kind for kind in _native_classes(type(value)) if kind.__name__ not in _CONSTANT_VALUES | _LOCKS]
    is_iterator = any("__next__" in vars(kind) for kind in natives)  # its position is hidden
    return not is_iterator and all(map(_is_self_contained, natives))


def _is_self_contained(kind: type) -> bool:
    if kind.__module__ == "builtins":  # so says any native class that does not name its module
        return kind in _INTERPRETER_CLASSES or kind.__name__ in ("instancemethod", "PyCapsule")
    return _package(kind.__module__) in _SELF_CONTAINED


def _native_classes(kind: type) -> Iterator[type]:
    """Those of the class and its bases that no class statement has made."""
    for base in kind.__mro__:
        is_marked = base.__flags__ & _NATIVE_FLAGS or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        is_bound = any(parent.__name__ == _PYBIND_BASE for parent in base.__bases__)
        if (is_marked or is_bound) and base.__name__ != _PYBIND_BASE:
            yield base


def _package(module_name: object) -> str:
    """Such as "torch" for "torch._C", and "operator" for "_operator"."""
    return str(module_name).partition(".")[0].lstrip("_")

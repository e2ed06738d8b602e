"""Everything that a module can reach, found as the garbage collector finds it, and copies of a module."""

import array
import builtins
import copy
import dis
import gc
import io
import itertools
import logging
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ..errors import CopyError, summarise
from .libraries import is_core_library, is_installed_package

#: The entries of a module's `__dict__` that cannot affect an inference call that has no forward hooks.
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device})
#: Objects that keep their state in C, where the garbage collector does not see it.
_NATIVE = (
    *(np.ndarray, np.void, bytearray, array.array, itertools.count),
    *(random.Random, np.random.BitGenerator, torch.Generator),
)
#: Objects that lead to the rest of the program, and hold nothing that a result depends on.
_OPAQUE = (logging.Logger, io.IOBase, threading.Thread, Executor, FrameType, CodeType)
_OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.jit.ScriptModule)
_CACHED_FUNCTION = type(cache(int))
_NEVER_COPIED = (
    type,
    ModuleType,
    FunctionType,
    BuiltinFunctionType,
    _CACHED_FUNCTION,
    weakref.ref,
    ContextVar,
    threading.local,
)
_REFLECTION = frozenset({"getattr", "hasattr", "attrgetter", "vars", "__dict__"})  # these read by a computed name
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Code(NamedTuple):
    """The code of a function that has run, and its globals."""

    body: CodeType
    scope: dict[str, Any]


class Contents:
    """All that can be reached from some objects, and from the globals of the code that ran for them.

    Objects and containers are followed whole. Of a namespace (globals, a Python module or a class), only the names
    that the code mentions are followed, or else every module would reach all of the program.
    """

    def __init__(
        self, roots: Iterable[Any], code: Iterable[Code] = (), seen: dict[int, Any] | None = None, owned: bool = False
    ) -> None:
        """Objects in `seen`, by id, are left out, and the new ones are added to it.

        If `owned`, stop at functions, classes and all else that a deep copy would share with its original.
        """
        self.modules: list[nn.Module] = []
        self.tensors: list[torch.Tensor] = []
        self.holders: list[Any] = []  # objects that can come to refer to other objects
        self.natives: list[Any] = []
        self.lookups: list[Callable[[], Any]] = []  # each reads one name of a namespace
        self.hooks: list[dict[int, Any]] = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self.shared: dict[int, Any] = {}  # what a copy must share, by id
        code = list(code)
        self._names = {"forward"}.union(*(_mentioned_names(body) for body, _ in code))
        self._seen = {} if seen is None else seen
        self._looked_up: set[tuple[int, str]] = set()
        self._user_names = {name for body, scope in code if not is_installed_package(scope) for name in body.co_names}
        # Settings of PyTorch's that change what the same code computes.
        self.lookups += [torch.get_default_dtype, torch.are_deterministic_algorithms_enabled]
        pending = [value for each in code for value in self._visit_code(each)]
        pending += reversed(list(roots))  # they are visited first, and in order
        self._follow(pending, owned)

    def _visit_code(self, code: Code) -> list[Any]:
        """Note the globals that the code names, and return their values and the Python modules that it may fetch."""
        body, scope = code
        names = _global_names(body, is_core_library(scope.get("__name__")))
        values = self._look_up(scope, names)
        imported = set(body.co_names)  # inside the function
        if not is_installed_package(scope):
            added = [name for name in names if not callable(getattr(builtins, name, len))]  # by the program
            self.lookups += [partial(getattr, builtins, name, None) for name in added]
            values += [getattr(builtins, name) for name in added]
            if "modules" in body.co_names:  # as in `sys.modules[__name__]`
                imported |= {*_mentioned_names(body), scope.get("__name__", "")}
        return values + [sys.modules.get(name) for name in imported]

    def _follow(self, pending: list[Any], owned: bool) -> None:
        """File these objects, the last one first, and all that they lead to."""
        while pending:
            value = pending.pop()
            if owned and issubclass(type(value), _NEVER_COPIED):
                self.shared[id(value)] = value
            elif type(value) not in ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._visit(value)

    def _visit(self, value: Any) -> Iterable[Any]:
        """File one object, and return those that it refers to."""
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            return self._visit_tensor(value)
        if issubclass(kind, _NATIVE):
            self.natives.append(value)
            return value.flat if kind is np.ndarray and value.dtype == object else ()
        if issubclass(kind, type):
            return self._visit_class(value)
        if issubclass(kind, ModuleType):
            return self._visit_python_module(vars(value))
        if kind is FunctionType:
            return self._visit_function(value)
        if kind is _CACHED_FUNCTION:
            if is_installed_package(getattr(value.__wrapped__, "__globals__", {})):
                return [value.__wrapped__]
            return self._visit_object(value)  # with the results that it keeps
        if issubclass(kind, weakref.ref):
            return [value()]
        if kind is ContextVar:  # its value, like a `threading.local`'s, depends on who asks
            self.lookups.append(partial(value.get, None))
            return [value.get(None)]
        if issubclass(kind, threading.local):
            self.lookups.append(partial(vars, value))
            return [vars(value)]
        if "reachable_parts" in vars(kind):  # a nested wrapper, whose engines are no part of the module
            return list(value.reachable_parts())
        if issubclass(kind, logging.Logger):
            self.lookups.append(value.getEffectiveLevel)
        if issubclass(kind, _OPAQUE + _OPERATORS):
            self.shared[id(value)] = value
            return ()
        return self._visit_object(value)

    def _visit_tensor(self, tensor: torch.Tensor) -> list[Any]:
        """Note those of a tensor's attributes that the user's code names, and return their values."""
        if not self._user_names:
            return []
        names = self._user_names & {"requires_grad", "grad", *vars(tensor)}
        if not tensor.is_leaf:
            names.discard("grad")  # it has none, and PyTorch would warn of that
        self.lookups += [partial(getattr, tensor, name, None) for name in names]
        return [getattr(tensor, name) for name in names]

    def _visit_object(self, value: Any) -> list[Any]:
        kind = type(value)
        with suppress(AttributeError):
            object.__getattribute__(value, "__dict__")  # Python makes it on first use, which would look like a change
        if issubclass(kind, nn.Module):
            self.modules.append(value)
            self.hooks += [value._forward_hooks, value._forward_pre_hooks]
            self._seen |= {id(table): table for name, table in vars(value).items() if name in BOOKKEEPING}
        referents = gc.get_referents(value)
        if kind not in (tuple, frozenset, BuiltinFunctionType):
            self.holders.append(value)
        if not issubclass(kind, dict | list | set) and all(isinstance(item, type) for item in referents):
            self.shared[id(value)] = value  # such as a lock
        return referents

    def _visit_python_module(self, scope: dict[str, Any]) -> list[Any]:
        if is_installed_package(scope):  # a library gains names whenever a part of it is imported
            return self._look_up(scope, self._names & scope.keys())
        self._note_absent(scope)
        if self._user_names.isdisjoint(_REFLECTION):
            return self._look_up(scope, self._names & scope.keys())
        self.lookups.append(partial(_has_size, scope, len(scope)))
        return self._look_up(scope, scope.keys())

    def _visit_class(self, kind: type) -> list[Any]:
        """Note the members of a class that the code names or that hold data, and return their values."""
        if kind.__flags__ & _IMMUTABLE_TYPE:
            return []
        members = vars(kind)
        is_core = is_core_library(kind.__module__)
        names = [name for name in members if name in self._names or (not is_core and _is_data(name, members[name]))]
        self.lookups += [partial(members.get, name) for name in names]
        self._note_absent(members)
        followed = [members[name] for name in names if not is_core or isinstance(members[name], FunctionType)]
        return [*followed, *kind.__bases__]

    def _note_absent(self, namespace: Mapping[str, Any]) -> None:
        """Have a lookup tell when a namespace gains one of the names that the code mentions, such as an override."""
        self.lookups.append(partial((self._names - namespace.keys()).isdisjoint, namespace))

    def _visit_function(self, function: FunctionType) -> list[Any]:
        if is_core_library(function.__globals__.get("__name__")):
            return [getattr(function, "__wrapped__", None)]
        self.lookups += [partial(getattr, function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
        return [function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)]

    def _look_up(self, scope: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        """Note these names of a Python module, and return those of their values that are worth following."""
        names = [name for name in names if (id(scope), name) not in self._looked_up and not name.startswith("__")]
        self._looked_up.update((id(scope), name) for name in names)
        self.lookups += [partial(scope.get, name) for name in names]
        values = [scope.get(name) for name in names]
        if is_core_library(scope.get("__name__")):
            followed = (ModuleType, FunctionType, type(os.environ))
            return [value for value in values if type(value) in followed or value is sys.argv]
        return values


def _has_size(namespace: Mapping[str, Any], size: int) -> bool:
    return len(namespace) == size


def _is_data(name: str, member: Any) -> bool:
    return not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__")


def _mentioned_names(body: CodeType) -> set[str]:
    """The globals and attributes that the code names, and the strings that it may hand to `getattr`."""
    return {*body.co_names, *(text for text in body.co_consts if isinstance(text, str) and text.isidentifier())}


@cache
def _global_names(body: CodeType, roughly: bool) -> tuple[str, ...]:
    """The globals that the code reads or writes. `roughly` is far quicker, and lists its attributes as well."""
    if roughly:
        return body.co_names
    steps = dis.get_instructions(body)
    return tuple({step.argval for step in steps if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME"})


def named_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers, under each of their names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, module.named_buffers(remove_duplicate=False)))


def any_weight_among(tensors: Iterable[Any], *modules: nn.Module) -> bool:
    """Whether a trace's constants include a weight, as when the module reaches one through a closure."""
    memory = {weight.untyped_storage().data_ptr() for module in modules for weight in named_weights(module).values()}
    return any(isinstance(t, torch.Tensor) and t.untyped_storage().data_ptr() in memory for t in tensors)


def replicate(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """Copy the module, with each tensor converted. Parameters share memory where `convert` leaves them alone."""
    contents = Contents([module], owned=True)
    memo = contents.shared | {id(hooks): hooks.copy() for hooks in contents.hooks}
    with torch.inference_mode(False), torch.no_grad():
        for tensor in contents.tensors:
            new = convert(tensor).detach()
            is_parameter = isinstance(tensor, nn.Parameter)
            if new.is_inference() or not is_parameter:
                new = new.clone()
            memo[id(tensor)] = nn.Parameter(new, requires_grad=False) if is_parameter else new
        try:
            return copy.deepcopy(module, memo)
        except Exception as error:
            raise CopyError(
                f"The module cannot be copied ({summarise(error)}). Make it work with copy.deepcopy."
            ) from error

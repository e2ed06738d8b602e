"""Copies of a wrapped module.

A copy that got the original's attribute `forward` would answer for the original. So the original's `__dict__` leaves
that out when it is copied, and a copy that is made by hand is the plain module. The module's class must not change, so
the two methods that should give their copies a `forward` of ours are overridden on the instance.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

_OVERRIDDEN = ("__reduce_ex__", "_replicate_for_data_parallel")


class ReplacedForward:
    """An object that we have put into a module's attribute `forward`, and that runs that very module."""

    __slots__ = ()
    own_forward: Any  #: What the attribute held before; None if `forward` was the class's.

    def for_copy(self, copy: nn.Module, with_engines: bool) -> Any:
        """Return the `forward` for a copy of the module, or None if its class's will do."""
        raise NotImplementedError


class Attributes(dict[str, Any]):
    """A module's `__dict__`. Attribute access and `get` find all of its entries; a copy gets those of `for_copy`."""

    __slots__ = ()

    def for_copy(self) -> dict[str, Any]:
        """The attributes as they were before the module was wrapped in place."""
        entries = {name: value for name, value in super().items() if name not in _OVERRIDDEN}
        while isinstance(entries.get("forward"), ReplacedForward):
            entries["forward"] = entries["forward"].own_forward
        if entries.get("forward", True) is None:
            del entries["forward"]
        return entries

    def copy(self) -> dict[str, Any]:
        return self.for_copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self.for_copy())

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            return self.for_copy()[name]
        stored = super().__getitem__(name)
        return self.for_copy().get(name, stored) if name == "forward" else stored

    def keys(self) -> Any:
        return self.for_copy().keys()

    def values(self) -> Any:
        return self.for_copy().values()

    def items(self) -> Any:
        return self.for_copy().items()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def forward_for_copy(forward: Any, copy: nn.Module, with_engines: bool) -> Any:
    """Return what the attribute `forward` should be in a copy. A user's own function stays, as it does in PyTorch."""
    return forward.for_copy(copy, with_engines) if isinstance(forward, ReplacedForward) else forward


def override_copy_methods(module: nn.Module) -> None:
    """See to it that no copy of this module gets its `forward`, and that `copy` and `pickle` make one for each."""
    if not isinstance(vars(module), Attributes):
        object.__setattr__(module, "__dict__", Attributes(vars(module)))
    vars(module)["__reduce_ex__"] = partial(_reduce, module)
    vars(module)["_replicate_for_data_parallel"] = partial(_replicate, module)


def _replicate(module: nn.Module) -> nn.Module:
    """Make a replica for `nn.DataParallel`. It lives for one call, so it runs in PyTorch."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)  # type: ignore[no-untyped-call]
    vars(replica)["forward"] = vars(module).get("forward")
    _rebind(replica, with_engines=False)
    return replica


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Describe the module for `copy` and `pickle` as its class does, with a last step that rebinds the copy."""
    description: Any = type(module).__reduce_ex__(module, protocol)
    create, arguments, *state = description
    if not state or state[0] is None:  # the class copies no attributes
        return create, arguments, *state
    if isinstance(state[0], dict):
        state[0] = {**state[0], "forward": vars(module).get("forward")}
    return _create_blank, (create, arguments), *state


def _create_blank(create: Any, arguments: Any) -> nn.Module:
    blank: nn.Module = create(*arguments)
    vars(blank)["__setstate__"] = partial(_fill_blank, blank)
    return blank


def _fill_blank(copy: nn.Module, state: Any) -> None:
    del vars(copy)["__setstate__"]
    copy.__setstate__(state)  # type: ignore[no-untyped-call]
    _rebind(copy, with_engines=True)


def _rebind(copy: nn.Module, with_engines: bool) -> None:
    override_copy_methods(copy)
    forward = forward_for_copy(vars(copy).pop("forward", None), copy, with_engines)
    if forward is not None:
        vars(copy)["forward"] = forward

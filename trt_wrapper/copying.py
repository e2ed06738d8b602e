"""Shallow copies of a module that is wrapped in place.

Such a copy has the original's attributes, `forward` among them, and that `forward` would answer for the original. The
module's class must not change, so the two methods that make shallow copies are overridden on the instance.
"""

from functools import partial
from typing import Any

from torch import nn


class ReplacedForward:
    """An object that we have put into a module's attribute `forward`, and that runs that very module."""

    __slots__ = ()
    own_forward: Any  #: What the attribute held before; None if `forward` was the class's.

    def for_copy(self, copy: nn.Module, with_engines: bool) -> Any:
        """Return the `forward` for a copy of the module, or None if its class's will do."""
        raise NotImplementedError


def forward_for_copy(forward: Any, copy: nn.Module, with_engines: bool) -> Any:
    """Return what the attribute `forward` should be in a copy. A user's own function stays, as it does in PyTorch."""
    return forward.for_copy(copy, with_engines) if isinstance(forward, ReplacedForward) else forward


def override_copy_methods(module: nn.Module) -> None:
    """Make `copy.copy` and `nn.DataParallel` give each copy of this module a `forward` of its own."""
    vars(module)["__reduce_ex__"] = partial(_reduce, module)
    vars(module)["_replicate_for_data_parallel"] = partial(_replicate, module)


def _replicate(module: nn.Module) -> nn.Module:
    """Make a replica for `nn.DataParallel`. It lives for one call, so it runs in PyTorch."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)  # type: ignore[no-untyped-call]
    _rebind(replica, with_engines=False)
    return replica


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Describe the module for `copy` and `pickle` as its class does, with a last step that rebinds the copy."""
    description: Any = type(module).__reduce_ex__(module, protocol)
    create, arguments, *state = description
    if not state or state[0] is None:  # the class copies no attributes
        return create, arguments, *state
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

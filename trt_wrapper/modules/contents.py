"""Everything that a module holds: to notice when it changes, and to copy it."""

import copy
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import chain
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..errors import LastingError, summarise

#: The entries of a module's `__dict__` that cannot affect an inference call that has no forward hooks.
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


class Contents:
    """The modules, tensors and containers that can be reached from a module's attributes."""

    def __init__(self, module: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[torch.Tensor] = []
        self.dicts: list[dict[Any, Any]] = []
        self.collections: list[list[Any] | set[Any] | deque[Any]] = []
        self.others: list[Any] = []
        seen: set[int] = set()
        pending: list[Any] = [module]
        while pending:
            if id(value := pending.pop()) not in seen:
                seen.add(id(value))
                pending.extend(self._add(value))

    def _add(self, value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            self.dicts.append(vars(value))
            return [item for name, item in vars(value).items() if name not in BOOKKEEPING]
        elif isinstance(value, dict):
            self.dicts.append(value)
            return list(value.values())
        elif isinstance(value, list | set | deque):
            self.collections.append(value)
            return list(value)
        elif isinstance(value, tuple):
            return list(value)
        elif _has_plain_attributes(value):
            return [vars(value)]
        else:
            self.others.append(value)
        return []


def _has_plain_attributes(value: Any) -> bool:
    if isinstance(value, type | Enum) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, SimpleNamespace | Namespace) or package not in {*sys.stdlib_module_names, "torch"}


def named_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under each of their names."""
    return dict(chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)))


def any_weight_among(tensors: Iterable[Any], *modules: nn.Module) -> bool:
    """Whether a trace's constants include a weight, as when the module reaches one through a closure."""
    memory = {weight.untyped_storage().data_ptr() for module in modules for weight in named_weights(module).values()}
    return any(isinstance(t, torch.Tensor) and t.untyped_storage().data_ptr() in memory for t in tensors)


def replicate(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy of the module with each tensor converted. Parameters share memory where `convert` leaves them alone."""
    contents = Contents(module)
    memo = {id(value): value for value in contents.others if not isinstance(value, MethodType)}
    with torch.inference_mode(False), torch.no_grad():
        for tensor in contents.tensors:
            new = convert(tensor.detach())
            is_parameter = isinstance(tensor, nn.Parameter)
            if new.is_inference() or not is_parameter:
                new = new.clone()
            memo[id(tensor)] = nn.Parameter(new, requires_grad=False) if is_parameter else new
        try:
            return copy.deepcopy(module, memo)
        except Exception as error:
            raise LastingError(
                f"The module cannot be copied ({summarise(error)}). Make it work with copy.deepcopy."
            ) from error

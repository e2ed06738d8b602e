"""Tensors that a module keeps in its attributes on each call, such as an attention map. An engine returns them too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from .contents import BOOKKEEPING

_SKIPPED = BOOKKEEPING | {"_parameters", "_modules", "_flat_weights"}  # the last lists a recurrent layer's parameters


class Place(NamedTuple):
    """Where a tensor is kept: in a submodule's attribute, or under `key` in the list or dict that it holds."""

    submodule: str
    attribute: str
    key: int | str | None = None

    def get(self, module: nn.Module) -> Any:
        container, key = self._locate(module)
        return container[key]

    def set(self, module: nn.Module, tensor: torch.Tensor) -> None:
        container, key = self._locate(module)
        container[key] = tensor

    def _locate(self, module: nn.Module) -> tuple[Any, int | str]:
        attributes = vars(module.get_submodule(self.submodule))
        return (attributes, self.attribute) if self.key is None else (attributes[self.attribute], self.key)


def kept_tensors(module: nn.Module) -> dict[Place, torch.Tensor]:
    """The tensors in the attributes of the module and its submodules, parameters apart."""
    found = {}
    for path, part in module.named_modules():
        for attribute in sorted(vars(part).keys() - _SKIPPED):
            for key, item in _items(vars(part)[attribute]):
                if isinstance(item, torch.Tensor):
                    found[Place(path, attribute, key)] = item
    return found


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [(key, item) for key, item in value.items() if isinstance(key, int | str)]
    return list(enumerate(value)) if isinstance(value, list) else [(None, value)]


@contextmanager
def intercepted(module: nn.Module) -> Iterator[dict[Place, torch.Tensor]]:
    """On leaving, fill the dict with each tensor that has replaced another in the module, and put the old one back."""
    before = kept_tensors(module)
    stored: dict[Place, torch.Tensor] = {}
    yield stored
    for place, tensor in kept_tensors(module).items():
        if before.get(place, tensor) is not tensor:
            stored[place] = tensor
    for place in stored:
        place.set(module, before[place])

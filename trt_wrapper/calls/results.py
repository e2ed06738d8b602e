"""A module's result, taken apart into its tensors and a template that puts it together again."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import LastingError, summarise


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.slots: list[int] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise TypeError("it holds a Python number that depends on the input")
        if not isinstance(value, torch.Tensor):
            return None
        self.slots.append(slot(self.tensors, value))
        return self.slots[-1]


class _Joiner(pickle.Unpickler):
    tensors: Sequence[torch.Tensor]

    def persistent_load(self, index: int) -> torch.Tensor:
        return self.tensors[index]


def slot(tensors: list[torch.Tensor], tensor: torch.Tensor) -> int:
    """The index of this very tensor, which is appended if it is new."""
    for index, known in enumerate(tensors):
        if known is tensor:
            return index
    tensors.append(tensor)
    return len(tensors) - 1


def split(result: Any) -> tuple[bytes, list[torch.Tensor], list[int]]:
    """Return a result's template, its distinct tensors, and for each place that holds a tensor, which of them it is.

    The template keeps what ONNX drops: nesting, classes and constants.
    """
    template = io.BytesIO()
    splitter = _Splitter(template)
    try:
        splitter.dump(result)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise LastingError(
            f"The module's result cannot be rebuilt from tensors ({summarise(error)}). "
            "Return tensors, in containers that can be pickled."
        ) from None
    return template.getvalue(), splitter.tensors, splitter.slots


def join(template: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    """Put a result together from its template and tensors."""
    joiner = _Joiner(io.BytesIO(template))
    joiner.tensors = tensors
    return joiner.load()

"""Recording what a module computes, as the PyTorch functions that one call of it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .fingerprint import fingerprint


class Recorder(TorchFunctionMode):
    """While entered, lists each PyTorch function that is called, with its arguments and where its tensors came from.

    Two modules with equal records compute the same function of their inputs and weights, whatever their code and
    attributes are. So the record names an engine in the cache. Inputs and weights enter it by name, and any other
    tensor that the module holds enters by value.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._device_type = inputs[0].device.type
        self._steps: list[Any] = []
        self._labels = WeakIdKeyDictionary()
        self._weights = {id(tensor): name for name, tensor in weights.items()}
        self.held: list[torch.Tensor] = []  #: The tensors that were read, and are neither inputs nor results.
        for index, tensor in enumerate(inputs):
            self._labels[tensor] = ("input", index)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        arguments = self._describe((args, tuple(kwargs.items())))
        result = func(*args, **kwargs)
        made = [item for item in (result if isinstance(result, tuple | list) else [result]) if torch.is_tensor(item)]
        if made or result is None:  # anything else, such as a size, matters only where a later step uses it
            is_property = getattr(func, "__name__", None) in ("__get__", "__set__")
            function = getattr(func, "__self__", None) if is_property else func
            self._steps.append((function, arguments, torch.is_autocast_enabled(self._device_type)))
            for index, tensor in enumerate(made):
                self._labels[tensor] = ("step", len(self._steps), index)
        return result

    def _describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
        if isinstance(value, torch.device):
            return value.type
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._labels:
            self.held.append(value)
            name = self._weights.get(id(value))
            self._labels[value] = (name, value.dtype, tuple(value.shape)) if name else fingerprint(value)
        return self._labels[value]

    def digest(self, outputs: Sequence[torch.Tensor], *more: Any) -> str:
        """A digest of the record, of which tensors are its outputs, and of any further values."""
        return fingerprint(self._steps, self._describe(outputs), more)

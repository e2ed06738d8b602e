"""The operations that no fused step stands for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..export.operations import DEVICE, Operation
from ..kernels.reference import as_channels_last, as_planar


class Stretch:
    """Consecutive operations, as a function from `inputs` to a tuple of `outputs`. PyTorch runs it, or its `engine`."""

    def __init__(
        self, operations: list[Operation], inputs: list[str], outputs: list[str], device: torch.device
    ) -> None:
        self.operations = operations
        self.inputs = inputs
        self.outputs = outputs
        self.engine: Callable[[Mapping[str, Any]], Sequence[Any]] | None = None
        self._device = device
        self._last_reads: dict[str, set[str]] = {}
        needed_later = set(outputs)
        for operation in reversed(operations):
            self._last_reads[operation.name] = set(operation.reads()) - needed_later
            needed_later.update(operation.reads())

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = dict(zip(self.inputs, inputs, strict=True))
        if self.engine:
            return tuple(self.engine(values))
        values[DEVICE.name] = self._device
        for operation in self.operations:
            values[operation.name] = self._run(operation, values)
            for name in self._last_reads[operation.name]:
                del values[name]
        return tuple(values[name] for name in self.outputs)

    def _run(self, operation: Operation, values: Mapping[str, Any]) -> Any:
        if operation.autocast is None:
            return operation.run(values)
        # Autocast's cache of converted weights would outlive a CUDA graph's capture, and a change of the weights.
        with torch.autocast(self._device.type, operation.autocast, cache_enabled=False):
            return operation.run(values)

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(operation.short_name for operation in self.operations))


class ChannelsLastOperation:
    """An operation that treats each sample alike and takes any strides, as a function of (X, Y, Z, C) tensors."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._inputs = operation.reads()

    def __call__(self, *samples: torch.Tensor) -> torch.Tensor:
        values = {name: as_planar(x) for name, x in zip(self._inputs, samples, strict=True)}
        return as_channels_last(self._operation.run(values))

    def __str__(self) -> str:
        return self._operation.short_name

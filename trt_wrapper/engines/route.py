"""How one exact call is answered by an engine: with its batch filled up, its writes made and its metadata put back."""

import pickletools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..calls import metadata, results
from ..calls.arguments import Call
from ..modules.measure import engine_error
from ..modules.reference import Reference
from ..modules.schedule import Schedule
from .engine import Engine
from .padding import Padding


@dataclass(eq=False)
class Route:
    """An engine, as it serves the calls of one key."""

    engine: Engine
    padding: Padding | None = None
    sources: list[int | None] | None = None  #: For each output, the input whose metadata it gets.
    proven: bool = False  #: Whether it has agreed with the module on an input that could have told them apart.
    rechecks: Schedule = field(default_factory=Schedule)

    def run(self, call: Call) -> list[torch.Tensor]:
        """Start the engine, and return its outputs. Nothing of the caller's is changed yet."""
        return self.padding.run(self.engine, call.tensors) if self.padding else self.engine(call.tensors)

    def deliver(self, call: Call, outputs: list[torch.Tensor], module: nn.Module | None = None) -> Any:
        """Write to the inputs and to the module as the module would, and return its result."""
        interface = self.engine.interface
        for output, source in enumerate(self.sources or ()):
            if source is not None:
                outputs[output] = metadata.attach(outputs[output], call.given[source])
        for source, output in interface.writes:
            call.tensors[source].copy_(outputs[output].as_subclass(torch.Tensor))
            outputs[output] = call.given[source]
        if module is not None:
            for place, output in interface.stores:
                place.set(module, outputs[output])
        return results.join(interface.template, outputs)

    def error(self, outputs: list[torch.Tensor], expected: Reference) -> float:
        """How far the outputs are from the module's. Infinite if the rest of its result or its writes differ."""
        interface = self.engine.interface
        same_template = pickletools.optimize(expected.template) == pickletools.optimize(interface.template)
        if not same_template or (expected.writes, expected.stores) != (interface.writes, interface.stores):
            return torch.inf
        return engine_error(outputs, expected.outputs)

"""How one exact call is answered by an engine: with its batch filled up, its writes made and its metadata put back."""

import pickletools
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from ..calls import metadata, results
from ..calls.arguments import Call
from ..errors import LastingError
from ..modules.measure import mismatch, relative_error
from ..modules.reference import Reference
from .engine import Engine
from .padding import Padding


@dataclass(frozen=True, eq=False)
class Route:
    engine: Engine
    padding: Padding | None = None
    sources: list[int | None] | None = None  # for each output, the input whose metadata it gets

    def __call__(self, call: Call) -> Any:
        outputs, interface = self._outputs(call), self.engine.interface
        for output, source in enumerate(self.sources or ()):
            if source is not None:
                outputs[output] = metadata.attach(outputs[output], call.given[source])
        for source, output in interface.writes:
            call.tensors[source].copy_(outputs[output].as_subclass(torch.Tensor))
            outputs[output] = call.given[source]
        return results.join(interface.template, outputs)

    def _outputs(self, call: Call) -> list[torch.Tensor]:
        return self.padding.run(self.engine, call.tensors) if self.padding else self.engine(call.tensors)

    def checked(self, call: Call, expected: Reference) -> Self:
        """For a call unlike the one that the build checked.

        The module may branch on a size, and a library may pick for it a kernel that is wrong.
        """
        error = relative_error(self._outputs(call), expected.outputs)
        templates = {pickletools.optimize(template) for template in (expected.template, self.engine.interface.template)}
        if not error <= expected.tolerance or len(templates) > 1:
            raise LastingError(
                f"The engine is wrong for {call.describe({})}: the module's code takes another path there, or the "
                f"library errs. Narrow `shapes`, if it has a range. {mismatch(error, expected.tolerance)}"
            )
        return replace(self, sources=expected.sources) if call.carriers else self

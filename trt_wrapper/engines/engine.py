"""A checked engine, and what is kept beside it."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import nn

from ..calls.arguments import Call
from ..modules.reference import Reference
from ..modules.stores import Place
from ..status import EngineStatus


@dataclass(frozen=True)
class Interface:
    """How an engine's tensors make the module's result."""

    template: bytes
    dtypes: list[torch.dtype]
    writes: list[tuple[int, int]]  # (input, output) for each input that the module changes in place
    stores: list[tuple[Place, int]]  # (place, output) for each tensor that the module keeps
    shapes: list[tuple[int, ...]]  # of the inputs that it was checked on

    @classmethod
    def of(cls, call: Call, reference: Reference) -> Self:
        dtypes = [tensor.dtype for tensor in reference.outputs]
        return cls(reference.template, dtypes, reference.writes, reference.stores, call.shapes)

    def to_json(self) -> dict[str, Any]:
        dtypes = [str(dtype).removeprefix("torch.") for dtype in self.dtypes]
        return vars(self) | {"template": base64.b64encode(self.template).decode(), "dtypes": dtypes}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            template=base64.b64decode(fields["template"]),
            dtypes=[getattr(torch, name) for name in fields["dtypes"]],
            writes=[(source, output) for source, output in fields["writes"]],
            stores=[(Place(*place), output) for place, output in fields["stores"]],
            shapes=[tuple(shape) for shape in fields["shapes"]],
        )


@dataclass(frozen=True)
class Header:
    """What the cache holds about an engine."""

    module: str
    signature: str
    precision: str
    library: str
    interface: Interface
    layout: str  # an engine can be refitted from a model with an equal one
    error: float
    speedup: float
    refitted: bool
    build_seconds: float
    fp32_layers: list[str]  # the submodules that a repair has kept in FP32
    report: str | None  # of that repair

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"interface": self.interface.to_json()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), interface=Interface.from_json(fields["interface"]))


@dataclass(frozen=True, eq=False)
class Engine:
    """A function from a call's flat tensors to the module's flat outputs, and after those to any overflow flags.

    A flag is a small tensor that is not finite if an FP16 overflow has made the other outputs wrong.
    """

    run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
    interface: Interface
    status: EngineStatus
    update_weights: Callable[[nn.Module], None] | None = None  #: Takes new values of the weights, with no build.

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = zip_longest(self.run(inputs), self.interface.dtypes)
        return [tensor if dtype in (None, tensor.dtype) else tensor.to(dtype) for tensor, dtype in outputs]

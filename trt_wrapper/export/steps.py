"""A call as a list of PyTorch operators, any stretch of which is a module that an engine can stand for."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..calls.arguments import Call
from ..errors import LastingError
from ..modules.contents import any_weight_among
from ..modules.reference import Reference, place, run_matching
from .flat import Flat
from .trace import tracing


@dataclass(frozen=True)
class Slot:
    """Stands for a value among a step's arguments."""

    name: str


DEVICE = Slot("<device>")
_REGIONS = {"wrap_with_autocast": 4, "wrap_with_set_grad_enabled": 1}  # which of their arguments is the graph


@dataclass(frozen=True)
class Step:
    name: str  # of its result
    operator: str  # such as "aten.relu.default"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def function(self) -> Any:
        return _function(self.operator)

    def reads(self) -> list[str]:
        leaves = tree_leaves((self.args, self.kwargs))
        return [leaf.name for leaf in leaves if isinstance(leaf, Slot) and leaf != DEVICE]

    def settings(self) -> str:
        """The operator and its arguments, the tensors apart."""
        return repr((self.operator, _substitute((self.args, self.kwargs), lambda _: None)))

    def run(self, values: Mapping[str, Any]) -> Any:
        args, kwargs = _substitute((self.args, self.kwargs), values.__getitem__)
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Program:
    inputs: list[str]
    weights: dict[str, tuple[str, torch.dtype]]  # each one's name in the module, and the dtype that it is used in
    constants: dict[str, torch.Tensor]
    steps: list[Step]
    outputs: list[str]
    reusable: bool  # whether it holds for other values of the weights


@cache
def _function(name: str) -> Any:
    return operator.getitem if name == "getitem" else operator.attrgetter(name)(torch.ops)


def _substitute(value: Any, lookup: Callable[[str], Any]) -> Any:
    if isinstance(value, Slot):
        return lookup(value.name)
    if isinstance(value, dict):
        return {key: _substitute(item, lookup) for key, item in value.items()}
    return type(value)(_substitute(item, lookup) for item in value) if isinstance(value, list | tuple) else value


def trace(module: nn.Module, call: Call, reference: Reference) -> Program:
    """In the module's own precision, which is what a user's kernel was written for."""

    def export(dtype: torch.dtype | None) -> torch.export.ExportedProgram:
        flat = Flat(place(module, call.device, dtype), call, reference)
        with tracing(flat, call):
            return torch.export.export(flat, tuple(tensor.detach().clone() for tensor in call.tensors), strict=False)

    exported = run_matching(module, call.tensors, export)
    signature, traced = exported.graph_signature, {node.name: node.meta.get("val") for node in exported.graph.nodes}
    named = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    constants = {slot: exported.constants[name] for slot, name in signature.inputs_to_lifted_tensor_constants.items()}
    steps: list[Step] = []
    outputs = _unroll(exported.graph_module, [Slot(spec.arg.name) for spec in signature.input_specs], "", steps)
    return Program(
        inputs=[str(name) for name in signature.user_inputs],
        weights={slot: (name.removeprefix("module."), traced[slot].dtype) for slot, name in named.items()},
        constants={slot: tensor.cpu() for slot, tensor in constants.items()},
        steps=steps,
        outputs=[slot.name for slot in outputs],
        reusable=not any_weight_among(constants.values(), module),
    )


def _unroll(owner: Any, inputs: Sequence[Any], prefix: str, steps: list[Step]) -> Any:
    """Append the graph's steps, with those of its autocast and no_grad regions. Returns its result."""
    values = dict(zip(owner.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in owner.graph.nodes:
        if node.op in ("placeholder", "get_attr", "output") or str(node.target).startswith("aten._assert"):
            continue
        args, kwargs = _plain(node.args, values), _plain(node.kwargs, values)
        name = getattr(node.target, "__name__", node.target)
        if name in _REGIONS:
            region = getattr(owner, node.args[_REGIONS[name]].target)
            values[node] = _unroll(region, args[_REGIONS[name] + 1 :], f"{prefix}{node.name}_", steps)
        elif name == "getitem" and not isinstance(args[0], Slot):  # a region's result
            values[node] = args[0][args[1]]
        elif isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool) or not (
            name == "getitem" or isinstance(node.target, torch._ops.OpOverload)
        ):
            raise LastingError(
                f"The module cannot be partitioned at {name}, where its control flow or a size depends on values. "
                "Pass descend=True to convert its children."
            )
        else:
            values[node] = Slot(prefix + node.name)
            steps.append(Step(prefix + node.name, name if name == "getitem" else str(node.target), args, kwargs))
    return _plain(owner.graph.output_node().args[0], values)


def _plain(value: Any, values: Mapping[torch.fx.Node, Any]) -> Any:
    if isinstance(value, torch.fx.Node):
        return values.get(value)
    if isinstance(value, dict):
        return {key: _plain(item, values) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_plain(item, values) for item in value)
    return DEVICE if isinstance(value, torch.device) else value


class Piece(nn.Module):
    """Consecutive steps. Each is a submodule, so that an error's path says which step is at fault."""

    def __init__(
        self, steps: Sequence[Step], inputs: list[str], weights: Mapping[str, torch.Tensor], outputs: list[str]
    ) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.steps = nn.ModuleList(map(_Operator, steps))
        for name, tensor in weights.items():
            self.register_buffer(name, tensor)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        values: dict[str, Any] = {DEVICE.name: inputs[0].device, **self._buffers}
        values.update(zip(self.inputs, inputs, strict=True))
        for part in self.steps:
            part(values)
        return [values[name] for name in self.outputs]


class _Operator(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def forward(self, values: dict[str, Any]) -> None:
        values[self.step.name] = self.step.run(values)

"""A call as a list of PyTorch operators, any stretch of which is a module that an engine can stand for."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..calls.arguments import Call
from ..errors import LastingError
from ..modules.contents import any_weight_among
from ..modules.reference import Reference, copy_to, run_matching
from .flat import Flat
from .trace import module_path, tracing


@dataclass(frozen=True)
class Slot:
    """Stands for a value among an operation's arguments."""

    name: str


DEVICE = Slot("<device>")
_REGIONS = {"wrap_with_autocast": 4, "wrap_with_set_grad_enabled": 1}  # which of their arguments is the graph


class TensorType(NamedTuple):
    """A traced tensor, its values apart."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str  # such as "cuda"


@dataclass(frozen=True)
class Operation:
    """One call of a PyTorch operator."""

    name: str  # of its result
    operator: str  # such as "aten.relu.default"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None  # as it was when the operation was traced; `run` does not apply it
    result: TensorType | None  # None if that is no tensor
    module: str = ""  # the path of the innermost submodule that ran it

    @property
    def short_name(self) -> str:
        """The operator's name without its library and overload, such as "relu"."""
        return self.operator.split(".")[:2][-1]

    @property
    def function(self) -> Any:
        return _function(self.operator)

    def named_arguments(self) -> dict[str, Any]:
        """All the operator's arguments, defaults included, by their names in its schema."""
        schema = self.function._schema.arguments
        positional = {argument.name: value for argument, value in zip(schema, self.args, strict=False)}
        return {argument.name: argument.default_value for argument in schema} | positional | self.kwargs

    def out_of_place(self) -> "Operation":
        """The same operation, with a result of its own if it wrote to its input."""
        return replace(self, operator=self.operator.replace("_.", "."))

    def reads(self) -> list[str]:
        """The names of the values among its arguments."""
        leaves = tree_leaves((self.args, self.kwargs))
        return [leaf.name for leaf in leaves if isinstance(leaf, Slot) and leaf != DEVICE]

    def settings(self) -> str:
        """The operator and its arguments, the tensors apart."""
        return repr((self.operator, _substitute((self.args, self.kwargs), lambda _: None)))

    def run(self, values: Mapping[str, Any]) -> Any:
        args, kwargs = _substitute((self.args, self.kwargs), values.__getitem__)
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Trace:
    """A call of a module, as a list of operations on named values."""

    inputs: list[str]
    weights: dict[str, tuple[str, torch.dtype]]  # each one's name in the module, and the dtype that it is used in
    constants: dict[str, torch.Tensor]
    operations: list[Operation]
    outputs: list[str]
    types: dict[str, TensorType]  # of every value that is a tensor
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


def trace_call(module: nn.Module, call: Call, reference: Reference, autocast: torch.dtype | None = None) -> Trace:
    """Export the call in the module's own precision, which is what a user's kernel was written for."""

    def export(dtype: torch.dtype | None) -> torch.export.ExportedProgram:
        flat = Flat(copy_to(module, call.device, dtype), call, reference)
        with tracing(flat, call), torch.autocast(call.device.type, autocast, enabled=autocast is not None):
            return torch.export.export(flat, tuple(tensor.detach().clone() for tensor in call.tensors), strict=False)

    exported = run_matching(module, call.tensors, export)
    signature = exported.graph_signature
    types = {node.name: kind for node in exported.graph.find_nodes(op="placeholder") if (kind := _type_of(node))}
    named = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    constants = {slot: exported.constants[name] for slot, name in signature.inputs_to_lifted_tensor_constants.items()}
    operations: list[Operation] = []
    outputs = _unroll(
        exported.graph_module, [Slot(spec.arg.name) for spec in signature.input_specs], "", autocast, operations
    )
    return Trace(
        inputs=[str(name) for name in signature.user_inputs],
        weights={slot: (name.removeprefix("module."), types[slot].dtype) for slot, name in named.items()},
        constants={slot: tensor.cpu() for slot, tensor in constants.items()},
        operations=operations,
        outputs=[slot.name for slot in outputs],
        types=types | {operation.name: operation.result for operation in operations if operation.result},
        reusable=not any_weight_among(constants.values(), module),
    )


def _type_of(node: torch.fx.Node) -> TensorType | None:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or not all(isinstance(size, int) for size in value.shape):
        return None
    return TensorType(tuple(value.shape), tuple(value.stride()), value.dtype, value.device.type)


def _unroll(
    owner: Any, inputs: Sequence[Any], prefix: str, autocast: torch.dtype | None, operations: list[Operation]
) -> Any:
    """Append the graph's operations, with those of its autocast and no_grad regions. Returns its result."""
    values = dict(zip(owner.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in owner.graph.nodes:
        if node.op in ("placeholder", "get_attr", "output") or str(node.target).startswith("aten._assert"):
            continue
        args = _plain(node.args, values)
        kwargs = _plain(node.kwargs, values)
        name = getattr(node.target, "__name__", node.target)
        if name in _REGIONS:
            region = getattr(owner, node.args[_REGIONS[name]].target)
            inside = autocast
            if name == "wrap_with_autocast":
                device_type, dtype, enabled = args[:3]
                inside = (dtype or torch.get_autocast_dtype(device_type)) if enabled else None
            values[node] = _unroll(region, args[_REGIONS[name] + 1 :], f"{prefix}{node.name}_", inside, operations)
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
            full_name = name if name == "getitem" else str(node.target)
            operations.append(
                Operation(prefix + node.name, full_name, args, kwargs, autocast, _type_of(node), module_path(node))
            )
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
    """Consecutive operations. Each is a submodule, so that an error's path says which operation is at fault."""

    def __init__(
        self,
        operations: Sequence[Operation],
        inputs: list[str],
        weights: Mapping[str, torch.Tensor],
        outputs: list[str],
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.operations = nn.ModuleList(map(_Operator, operations))
        for name, tensor in weights.items():
            self.register_buffer(name, tensor)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        values: dict[str, Any] = {DEVICE.name: inputs[0].device, **self._buffers}
        values.update(zip(self.inputs, inputs, strict=True))
        for part in self.operations:
            part(values)
        return [values[name] for name in self.outputs]


class _Operator(nn.Module):
    def __init__(self, operation: Operation) -> None:
        super().__init__()
        self.operation = operation

    def forward(self, values: dict[str, Any]) -> None:
        values[self.operation.name] = self.operation.run(values)

"""From an exported module's trace to a graph: the layers that can be fused, and stretches of all other operations.

A value is either a volume, which is channels last and belongs to the executor, or planar, as PyTorch has it.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from ..export.operations import Operation, Slot, Trace
from . import aliases, graph, overflow
from .layers import NoMatchError, recognise
from .remainder import Stretch


@dataclass(frozen=True)
class Network:
    """A trace as a graph. Its weights have the module's names, and its constants the trace's."""

    inputs: list[graph.Node]
    outputs: list[graph.Node]


def convert(trace: Trace, device: torch.device, exposes_overflows: bool = False) -> Network:
    """Turn a trace into a graph for `fuse`. If `exposes_overflows`, its last output may be an overflow flag."""
    return _Converter(trace, device, exposes_overflows).run()


class _Converter:
    """Walks the trace once. A value changes its layout only where its reader needs the other one.

    Its public methods, but for `run`, are the protocol `layers.Arguments`.
    """

    def __init__(self, trace: Trace, device: torch.device, exposes_overflows: bool) -> None:
        self._trace = trace
        self._exposes_overflows = exposes_overflows
        self._totals: dict[graph.Node, graph.Node] = {}  # The sum of each value whose overflow could be hidden.
        self._device = device
        self._unfusable = aliases.written_through_aliases(trace)
        self._last_read = aliases.last_reads(trace)
        self._planar: dict[str, graph.Node] = {name: graph.Node(()) for name in trace.inputs}
        self._volumes: dict[str, graph.Volume] = {}
        self._converted: dict[str, graph.Volume] = {}  # The volumes that were made from planar values.
        self._pending: list[Operation] = []  # The stretch so far.
        self._position = 0
        self._writers: list[graph.Node] = []  # Stretches that must run even if nobody reads their results.

    def run(self) -> Network:
        trace = self._trace
        inputs = list(self._planar.values())
        for position, operation in enumerate(trace.operations):
            self._position = position
            try:
                self._volumes[operation.name] = self._layer(operation)
            except NoMatchError:
                self._pending.append(operation)
        self._position = len(trace.operations)
        self._end_stretch()

        shared = aliases.shared_with_caller(trace)
        outputs: list[graph.Node] = []
        for name in trace.outputs:
            needs_copy = name in shared and name not in self._volumes
            function = _copy_of_first if needs_copy else _first
            outputs.append(graph.Opaque((self._as_planar(name), *self._writers), function))
        if self._totals:
            outputs.append(graph.Opaque(tuple(self._totals.values()), overflow.flag))
        return Network(inputs, outputs)

    def _layer(self, operation: Operation) -> graph.Volume:
        """The layer that computes the operation. Raises `NoMatchError` if there is none."""
        if operation.operator == "getitem" or not operation.operator.startswith("aten."):
            raise NoMatchError
        if self._unfusable & {operation.name, *operation.reads()}:
            raise NoMatchError
        layer = recognise(operation, self._volume_shape(operation.name), self)
        is_new = layer not in self._volumes.values()  # A copy of a volume is that volume.
        if is_new and isinstance(layer, graph.OpaqueLayer) and not overflow.keeps_overflow(operation):
            self._flag(layer.inputs[0])
        return layer

    def _flag(self, node: graph.Node) -> None:
        """Have the value summed into the overflow flag, before any node that is made later can change it."""
        if self._exposes_overflows and node not in self._totals:
            self._totals[node] = graph.Opaque((node,), overflow.total)

    def _volume_shape(self, name: str) -> graph.Shape:
        kind = self._trace.types.get(name)
        if kind is None or len(kind.shape) != 5 or 0 in kind.shape or kind.device != self._device.type:
            raise NoMatchError
        if kind.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise NoMatchError
        return graph.Shape(kind.shape[0], kind.shape[2:], kind.shape[1])

    def is_volume(self, slot: Any) -> bool:
        return isinstance(slot, Slot) and slot.name in self._volumes

    def volume(self, slot: Any) -> graph.Volume:
        if not isinstance(slot, Slot):
            raise NoMatchError
        if slot.name in self._volumes:
            return self._volumes[slot.name]
        if slot.name not in self._converted:
            shape = self._volume_shape(slot.name)
            if any(operation.name == slot.name for operation in self._pending):
                self._end_stretch()
            self._converted[slot.name] = graph.FromPlanar((self._as_planar(slot.name),), shape)
        return self._converted[slot.name]

    def weight(self, slot: Any) -> str:
        if not isinstance(slot, Slot) or slot.name not in self._trace.weights:
            raise NoMatchError
        return self._trace.weights[slot.name][0]

    def shape_of(self, slot: Any) -> tuple[int, ...]:
        return self._trace.types[slot.name].shape

    def _as_planar(self, name: str) -> graph.Node:
        """The node that has the named value as PyTorch would, converted if need be."""
        trace = self._trace
        if name in self._planar:
            return self._planar[name]
        node: graph.Node
        if name in self._volumes:
            node = graph.ToPlanar((self._volumes[name],), trace.types[name].dtype, trace.types[name].strides)
        elif name in trace.weights:
            node = graph.Weight((), *trace.weights[name])
        else:
            node = graph.Weight((), name, trace.constants[name].dtype)
        self._planar[name] = node
        return node

    def _may_overflow(self, name: str) -> bool:
        """Whether the value is a float that our kernels or an engine may have computed."""
        trace = self._trace
        is_given = name in trace.inputs or name in trace.weights or name in trace.constants
        return not is_given and name in trace.types and trace.types[name].dtype.is_floating_point

    def _end_stretch(self) -> None:
        """Make one node of the pending operations. They keep their order, but layers may have passed them."""
        operations = self._pending
        if not operations:
            return
        self._pending = []
        made = [operation.name for operation in operations]
        read = dict.fromkeys(name for operation in operations for name in operation.reads())
        inputs = [name for name in read if name not in made]
        outputs = [name for name in made if self._last_read.get(name, -1) >= self._position]
        for name in overflow.hidden_by(operations, filter(self._may_overflow, inputs), self._unfusable):
            self._flag(self._as_planar(name))
        node = graph.Opaque(tuple(map(self._as_planar, inputs)), Stretch(operations, inputs, outputs, self._device))
        for index, name in enumerate(outputs):
            self._planar[name] = graph.Opaque((node,), operator.itemgetter(index))
        writes = filter(aliases.writes_in_place, operations)
        if any(self._unfusable.intersection(write.reads()) for write in writes):
            self._writers.append(node)


def _first(value: torch.Tensor, *_: Any) -> torch.Tensor:
    return value


def _copy_of_first(value: torch.Tensor, *_: Any) -> torch.Tensor:
    return value.clone()

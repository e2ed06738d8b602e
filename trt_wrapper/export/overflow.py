"""Rewriting an ONNX graph so that no FP16 overflow can end in a finite, wrong result. This module imports ONNX.

Most operators keep an overflow: each element that they compute from an infinity or a NaN is not finite either. All
others are made to keep it, by elementwise arithmetic that a library can fuse with the layer before it. So the one check
of a call's outputs stands for a check of every layer. Only where that cannot be done, as for an argmax, is the operand
summed into a further output, the overflow flag.

A ReLU or a maximum needs a guard too: a library may return 0 for a NaN, and a negative infinity may stand for a
positive sum that had one infinite term.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ..errors import UnsupportedError
from ..modules.measure import FLAG_SIZE


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_REARRANGING = _names(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice SpaceToDepth Split "
    "Squeeze Tile Transpose Trilu Unsqueeze Where SplitToSequence SequenceAt"
)
_KEEPING = _REARRANGING | _names(
    "Abs Add BatchNormalization Ceil Conv ConvTranspose Cos CumSum Einsum Floor Gelu Gemm If Loop "
    "GlobalAveragePool GroupNormalization InstanceNormalization LayerNormalization LeakyRelu Log MatMul Mean Mul Neg "
    "PRelu ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare Resize Round Sin Sqrt Sub Sum"
)
#: These keep a positive infinity, so any other overflow in their operands is turned into one.
_RISING = _names("Celu Elu Exp HardSwish Max ReduceMax Relu Selu Softplus")
#: These work element by element, so their result is replaced where an operand is not finite.
_SATURATING = _names("Atan Clip Div Erf HardSigmoid Min Mish Pow Reciprocal Sigmoid Sign Softsign Tanh")
#: These add up many elements or activate them anew, so that it makes no difference if one is -1e-30 and not 0.
_MIXING = _names("BatchNormalization Conv ConvTranspose Gemm InstanceNormalization LayerNormalization MatMul Relu")
_BETWEEN_RELU_AND_MIXING = _names("Add AveragePool Cast Concat MaxPool Pad ReduceMean Reshape Resize Transpose")
_LEAK = 1e-30  # times any finite FP16 value, it rounds to zero
_SOFTMAXES = _names("LogSoftmax Softmax")
_BETWEEN_SCORES_AND_SOFTMAX = _names("Add Cast Expand Reshape Unsqueeze Where")
_READING_NO_VALUES = _names("Shape Size")
_MASKING = -60000  # a constant this low is meant as minus infinity

_Edge = tuple[Any, int]  # a node, and the position of one of its operands


def guard(model: Any) -> None:
    """Make each overflow that could change a result show in the outputs, with one more output if that needs a flag."""
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    _Guard(model.graph).run()


class _Guard:
    """Rewrites a graph in one pass, in the order in which its nodes run."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._varying = set(graph.inputs)  # the values that depend on those of the inputs
        self._suspect: set[Any] = set()  # the values that may hold an overflow
        self._lifted: set[Any] = set()  # those in which any overflow is a positive infinity
        self._masked: set[Any] = set()  # those that hold infinities on purpose
        self._flagged: dict[Any, Any] = {}  # each value that enters the flag, with a node that would hide its overflow
        self._mixed: set[Any] = set()  # those that reach the outputs only through `_MIXING` operators

    def run(self) -> None:
        for node in reversed(self._graph):
            self._mixed.update(filter(self._is_mixed, node.outputs))
        for node in list(self._graph.all_nodes()):
            self._classify(node)
            if edges := self._suspect_edges(node):
                self._protect(node, edges)
        if self._flagged:
            self._add_flag()

    def _is_mixed(self, value: Any) -> bool:
        return not value.is_graph_output() and all(
            use.op_type in _MIXING or (use.op_type in _BETWEEN_RELU_AND_MIXING and use.outputs[0] in self._mixed)
            for use in value.consumers()
        )

    def _classify(self, node: Any) -> None:
        """Note what the node's results may hold."""
        # A branch's or a loop's body may read any value, so its results and its own inputs count as computed.
        bodies = [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]
        if node.op_type in _READING_NO_VALUES or (not bodies and self._varying.isdisjoint(node.inputs)):
            return
        inherits = bool(bodies) or not self._suspect.isdisjoint(node.inputs)
        for value in [*node.outputs, *(value for body in bodies for value in body.inputs)]:
            self._varying.add(value)
            if value.dtype == ir.DataType.FLOAT16 or (inherits and _may_be_float(value)):
                self._suspect.add(value)
        if node.op_type in ("Cast", "Reshape") and node.inputs[0] in self._lifted:
            self._lifted.update(node.outputs)
        passes_masks = node.op_type in _REARRANGING | {"Add", "Cast"} and any(map(self._is_mask, node.inputs))
        if passes_masks or (_is_scaling(node) and not self._masked.isdisjoint(node.inputs)):
            self._masked.update(node.outputs)

    def _suspect_edges(self, node: Any) -> list[_Edge]:
        return [(node, position) for position, value in enumerate(node.inputs) if value in self._suspect]

    def _is_mask(self, value: Any) -> bool:
        constant = _constant_of(value)
        if constant is None or not constant.dtype.is_floating_point():
            return value in self._masked
        numbers = constant.numpy()
        return bool(((numbers <= _MASKING) | np.isinf(numbers)).any())

    def _protect(self, node: Any, edges: list[_Edge]) -> None:
        """See to it that the node hides no overflow in these operands."""
        kind = node.op_type if node.domain == "" else None
        edges = [edge for edge in edges if not _keeps_overflow(*edge)]
        are_plain = self._masked.isdisjoint(map(_operand, edges)) and not any(v.uses() for v in node.outputs[1:])
        if kind in _SOFTMAXES:
            for edge in list(self._sources_of_scores(edges[0])):
                value = _operand(edge)
                self._replace_operand(edge, _where_finite(edge[0], value, value, math.nan))
        elif kind == "Relu" and are_plain and node.outputs[0] in self._mixed:  # a convolution can still fuse this
            node.op_type = "LeakyRelu"
            node.attributes["alpha"] = ir.AttrFloat32("alpha", _LEAK)
        elif kind == "MaxPool" and are_plain:  # a library's may drop any overflow, but the windows' means show it
            settings = {name: value for name, value in node.attributes.items() if name != "storage_order"}
            means = ir.node("AveragePool", node.inputs, settings, metadata_props=dict(node.metadata_props))
            means.outputs[0].type = node.inputs[0].type
            node.append(means)
            self._replace_result(node, means.outputs[0], after=means)
        elif kind == "AveragePool":  # a library's may saturate
            self._replace_result(node, node.outputs[0], after=node)
        elif kind in _RISING and are_plain:
            for edge in edges:
                self._lift(edge)
            self._lifted.add(node.outputs[0])
        elif kind in _SATURATING and are_plain:
            for edge in edges:
                self._replace_result(node, _operand(edge), after=node)
        else:
            for edge in edges:
                self._flagged |= dict.fromkeys(self._before_masks(edge), node)

    def _sources_of_scores(self, edge: _Edge) -> Iterator[_Edge]:
        """The operands from which a softmax's scores come, before any mask. In attention, the queries and the keys.

        A mask's infinity is no overflow, and a library fuses attention only if nothing is added within it.
        """
        value = _operand(edge)
        producer = value.producer()
        operands = self._suspect_edges(producer) if producer else []
        if producer is None:  # an input of a loop's body
            yield edge
        elif producer.op_type in _BETWEEN_SCORES_AND_SOFTMAX or _is_scaling(producer) or value in self._masked:
            for earlier in operands:
                yield from self._sources_of_scores(earlier)
        elif producer.op_type == "MatMul" and len(operands) == 2:
            yield from operands
        else:
            yield edge

    def _before_masks(self, edge: _Edge) -> Iterator[Any]:
        """The operand; or if it holds infinities on purpose, the values from which its other elements come."""
        value = _operand(edge)
        if value not in self._masked:
            yield value
            return
        for earlier in self._suspect_edges(value.producer()):
            yield from self._before_masks(earlier)

    def _lift(self, edge: _Edge) -> None:
        """Turn a NaN or a negative infinity in the operand into a positive infinity."""
        node, value = edge[0], _operand(edge)
        if value not in self._lifted:
            is_number = _insert(node, "Greater", value, _scalar(node, -_largest(value), value))
            self._replace_operand(edge, _insert(node, "Where", is_number, value, _scalar(node, math.inf, value)))

    def _replace_operand(self, edge: _Edge, value: Any) -> None:
        value.type = _operand(edge).type
        self._suspect.add(value)
        edge[0].replace_input_with(edge[1], value)

    def _replace_result(self, node: Any, tested: Any, after: Any) -> None:
        """Make the node's result infinite where `tested` is not finite, by new nodes that follow `after`."""
        result = node.outputs[0]
        follower = ir.node("Identity", [None], metadata_props=dict(node.metadata_props))
        after.append(follower)
        (guarded,) = follower.outputs
        guarded.type = result.type
        guarded.shape = result.shape
        ir.convenience.replace_all_uses_with(result, guarded, replace_graph_outputs=True)
        follower.replace_input_with(0, _where_finite(follower, tested, result, math.inf))
        self._varying.add(guarded)
        self._suspect.add(guarded)

    def _add_flag(self) -> None:
        """Add an output that holds the sum of all flagged values. In FP32 it is finite if they are."""
        nodes = []
        total = None
        for value, reader in self._flagged.items():
            if value.graph is not self._graph:
                raise UnsupportedError(
                    f"Its {reader.op_type} inside a branch or a loop could hide an FP16 overflow. "
                    "Choose precision 'bf16' or 'tf32'."
                )
            nodes.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT}))
            nodes.append(ir.node("ReduceSum", nodes[-1].outputs, {"keepdims": 0}))
            if total is not None:
                nodes.append(ir.node("Add", [total, *nodes[-1].outputs]))
            (total,) = nodes[-1].outputs
        nodes.append(ir.node("Constant", [], {"value": ir.tensor(np.array([FLAG_SIZE], np.int64))}))
        nodes.append(ir.node("Expand", [total, *nodes[-1].outputs]))
        self._graph.extend(nodes)
        (flag,) = nodes[-1].outputs
        flag.type = ir.TensorType(ir.DataType.FLOAT)
        flag.shape = ir.Shape([FLAG_SIZE])
        self._graph.outputs.append(flag)


def _operand(edge: _Edge) -> Any:
    return edge[0].inputs[edge[1]]


def _keeps_overflow(node: Any, position: int) -> bool:
    """Whether the node, as it is, keeps an overflow in this operand."""
    if node.domain != "":
        return False
    match node.op_type:
        case "Cast" | "CastLike":
            return _may_be_float(node.outputs[0])
        case "Div":
            return position == 0
        case "Pow":
            exponent = _constant_of(node.inputs[1])
            return exponent is not None and bool((exponent.numpy() > 0).all())
        case "ScatterElements" | "ScatterND":
            return node.attributes.get_string("reduction", "none") in ("none", "add", "mul")
        case "GridSample":
            return position == 0
        case "Sigmoid":  # in `x * sigmoid(x)`, the product does
            (gate,) = node.outputs
            products = [use.op_type == "Mul" and node.inputs[0] in use.inputs for use in gate.consumers()]
            return all(products) and not gate.is_graph_output()
    return node.op_type in _KEEPING | _READING_NO_VALUES


def _is_scaling(node: Any) -> bool:
    """Whether the node multiplies or divides by a constant."""
    factors = {"Mul": node.inputs, "Div": node.inputs[1:]}.get(node.op_type, ())
    return any(_constant_of(factor) is not None for factor in factors)


def _constant_of(value: Any) -> Any:
    return None if value is None else ir.convenience.get_const_tensor(value)


def _may_be_float(value: Any) -> bool:
    return value.dtype is None or bool(value.dtype.is_floating_point())


def _largest(value: Any) -> float:
    """The magnitude from which an element counts as an overflow, since a kernel may saturate there."""
    return 65504 if value.dtype == ir.DataType.FLOAT16 else 3e38


def _where_finite(before: Any, tested: Any, chosen: Any, otherwise: float) -> Any:
    """`chosen` where `tested` is finite and a number elsewhere, computed before a node."""
    is_finite = _insert(before, "Less", _insert(before, "Abs", tested), _scalar(before, _largest(tested), tested))
    return _insert(before, "Where", is_finite, chosen, _scalar(before, otherwise, chosen))


def _insert(before: Any, kind: str, *operands: Any, **attributes: Any) -> Any:
    """Put a new node before another, as a part of the same submodule, and return its result."""
    node = ir.node(kind, operands, attributes, metadata_props=dict(before.metadata_props))
    before.prepend(node)
    return node.outputs[0]


def _scalar(before: Any, number: float, like: Any) -> Any:
    return _insert(before, "Constant", value=ir.tensor(np.array(number, like.dtype.numpy())))

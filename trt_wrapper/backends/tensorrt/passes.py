"""Rewrites of an ONNX graph that take it round slow or wrong kernels of TensorRT-RTX 1.4."""

from typing import Any

import numpy as np
import onnx_ir as ir


def pooled_convolutions_as_products(graph: Any) -> None:
    """Turn each 1x1 convolution whose result goes into a maximum, as in PointPillars, into a matrix product.

    A convolution writes its result with the channels last, and the maximum then reads it ten times slower than it
    could. A matrix product keeps the layout.
    """
    for node in [node for node in graph if _is_pointwise(node) and _ends_in_maximum(node)]:
        x, weight, *bias = node.inputs
        (result,) = node.outputs
        channels = weight.shape[0]
        sides = list(result.shape[2:])

        def constant(role: str, array: Any, name: str = result.name) -> Any:
            return _constant(graph, f"{name}_{role}", array)

        matrix = constant("matrix", weight.const_value.numpy().reshape(channels, -1))
        nodes = [ir.node("Reshape", [x, constant("flat", np.array([0, 0, -1], np.int64))])]
        nodes.append(ir.node("MatMul", [matrix, *nodes[-1].outputs], metadata_props=node.metadata_props))
        nodes.append(ir.node("Reshape", [*nodes[-1].outputs, constant("shape", np.array([0, 0, *sides], np.int64))]))
        for shift in bias:
            column = constant("shift", shift.const_value.numpy().reshape(channels, *[1] * len(sides)))
            nodes.append(ir.node("Add", [*nodes[-1].outputs, column]))
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, [result], nodes[-1].outputs)


def _is_pointwise(node: Any) -> bool:
    if node.op_type != "Conv" or any(value is None or value.const_value is None for value in node.inputs[1:]):
        return False
    attributes = node.attributes
    shape = node.outputs[0].shape
    ones = {*node.inputs[1].shape[2:], *attributes.get_ints("strides", [1]), attributes.get_int("group", 1)} == {1}
    fixed = shape is not None and all(isinstance(side, int) for side in shape[2:])
    return ones and fixed and not any(attributes.get_ints("pads", []))


def _ends_in_maximum(node: Any) -> bool:
    while len(node.outputs[0].consumers()) == 1:
        (node,) = node.outputs[0].consumers()
        if node.op_type not in ("Relu", "LeakyRelu", "Cast"):
            return bool(node.op_type == "ReduceMax")
    return False


def linear_layers_as_convolutions(graph: Any) -> None:
    """Turn each linear layer into a 1x1 convolution.

    Given a range of batch sizes, small linear layers that run side by side, such as a network's heads, come out wrong
    in every row but the first. As convolutions they come out right.
    """
    for node in [node for node in graph if _is_linear_layer(node)]:
        x, weight, *bias = node.inputs
        (result,) = node.outputs
        axes = _constant(graph, f"{result.name}_axes", np.array([2, 3], np.int64))
        kernel = _constant(graph, f"{result.name}_kernel", weight.const_value.numpy()[:, :, None, None])
        image = ir.node("Unsqueeze", [x, axes])
        product = ir.node("Conv", [*image.outputs, kernel, *bias], metadata_props=node.metadata_props)
        rows = ir.node("Squeeze", [*product.outputs, axes])
        ir.convenience.replace_nodes_and_values(graph, node, [node], [image, product, rows], [result], rows.outputs)


def _is_linear_layer(node: Any) -> bool:
    usual = {"transA": 0, "alpha": 1.0, "beta": 1.0}
    if node.op_type != "Gemm" or node.inputs[1].const_value is None or node.attributes.get_int("transB") != 1:
        return False
    plain = all(node.attributes[name].value == value for name, value in usual.items() if name in node.attributes)
    return plain and all(bias is not None and bias.shape == node.inputs[1].shape[:1] for bias in node.inputs[2:])


def _constant(graph: Any, name: str, array: Any) -> Any:
    tensor = ir.tensor(array, name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(value)
    return value

"""A way round a fault of TensorRT-RTX 1.4.

Given a range of batch sizes, it gets small linear layers that run side by side, such as a network's heads, wrong in
every row but the first. As 1x1 convolutions they come out right.
"""

from typing import Any

import numpy as np
import onnx_ir as ir


def linear_layers_as_convolutions(graph: Any) -> None:
    for node in [node for node in graph if _is_linear_layer(node)]:
        (x, weight, *bias), (result,) = node.inputs, node.outputs
        axes = _constant(graph, f"{result.name}_axes", np.array([2, 3], np.int64))
        kernel = _constant(graph, f"{result.name}_kernel", weight.const_value.numpy()[:, :, None, None])
        image = ir.node("Unsqueeze", [x, axes])
        product = ir.node("Conv", [*image.outputs, kernel, *bias], metadata_props=node.metadata_props)
        rows = ir.node("Squeeze", [*product.outputs, axes])
        ir.convenience.replace_nodes_and_values(graph, node, [node], [image, product, rows], [result], rows.outputs)
        if not weight.uses():
            graph.initializers.pop(weight.name, None)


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

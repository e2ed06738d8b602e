"""Asking for FP32 sums in FP16 products."""

from typing import Any

PRODUCTS = ("MatMul", "Gemm")


def accumulate_in_fp32(graph: Any) -> None:
    """Put casts around each FP16 product of an ONNX graph.

    A strongly typed TensorRT network sums an FP16 product in FP16, where PyTorch sums in FP32, and long sums then lose
    several bits. It takes these casts to mean FP16 operands with FP32 sums.
    """
    import onnx_ir as ir

    def cast(value: Any, dtype: Any, name: str) -> Any:
        result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
        return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result])

    for node in [node for node in graph if node.op_type in PRODUCTS and node.outputs[0].dtype == ir.DataType.FLOAT16]:
        result = node.outputs[0]
        name, result.name, result.dtype = result.name, f"{result.name}_sum", ir.DataType.FLOAT
        uses, narrow = list(result.uses()), cast(result, ir.DataType.FLOAT16, name)
        for user, index in uses:
            user.replace_input_with(index, narrow.outputs[0])
        for index in [index for index, output in enumerate(graph.outputs) if output is result]:
            graph.outputs[index] = narrow.outputs[0]
        graph.insert_after(node, narrow)
        for index, operand in enumerate(node.inputs):
            if operand is not None:
                graph.insert_before(node, wide := cast(operand, ir.DataType.FLOAT, f"{name}_operand{index}"))
                node.replace_input_with(index, wide.outputs[0])

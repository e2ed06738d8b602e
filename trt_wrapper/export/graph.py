"""An ONNX graph with its weights left out, and filling them in.

The graph is optimised while it cannot see the weights, so it holds for any values of them. New weights then need no
new trace, and come out under the same names, which is what a refit needs. This module imports ONNX.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from ..modules.fingerprint import fingerprint

_PREFIX = "module."  # of the weights' names in `Flat`
_SCOPES = "pkg.torch.onnx.name_scopes"
_BATCH_NORM_FUSIONS = (
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
)
#: Operators that take a floating-point constant as data. Others, such as Clip, may compile it in as a setting.
_TAKE_WEIGHTS = re.compile(
    r"Conv.*|.*Normalization|Gemm|MatMul|Add|Sub|Mul|Div|PRelu|Gather|Concat|Expand|Cast|Slice"
    r"|Transpose|Reshape|Unsqueeze"
)


def constants(model: Any, names: Iterable[str]) -> list[Any]:
    """The tensors in the model besides these weights. They stay in its outline."""
    named = {_PREFIX + name for name in names}
    return [value.const_value.raw for name, value in model.graph.initializers.items() if name not in named]


def outline(model: Any, names: Iterable[str]) -> bytes:
    """The optimised model, with these weights as further inputs."""
    graph = model.graph
    for name in names:
        if value := graph.initializers.pop(_PREFIX + name, None):
            value.const_value = None
            graph.inputs.append(value)
    optimizer.fold_constants(model)
    # The optimiser takes `x + 1e-12` for `x + 0`, so additions of an epsilon hide in another domain meanwhile.
    hidden = [node for node in graph if node.op_type in ("Add", "Sub") and any(map(_is_epsilon, node.inputs))]
    for node in hidden:
        node.domain = "hidden"
    optimizer.optimize(model)
    for node in hidden:
        node.domain = ""
    for node in graph:
        _narrow_abs(node)
        scopes = node.metadata_props.get(_SCOPES, "")
        node.metadata_props.clear()  # stack traces, for the most part
        node.metadata_props[_SCOPES] = scopes
    return bytes(ir.serde.serialize_model(model).SerializeToString())


def fill(outline: bytes, weights: Mapping[str, torch.Tensor], adapt: Callable[[Any], None], path: Path) -> str:
    """Write the model with these weights to `path`, after `adapt(model)`.

    Returns a digest of all in it that a refit cannot change.
    """
    model = ir.serde.deserialize_model(onnx.load_model_from_string(outline))
    graph = model.graph
    for value in [value for value in graph.inputs if str(value.name).startswith(_PREFIX)]:
        graph.inputs.remove(value)
        value.const_value = _constant(weights[str(value.name).removeprefix(_PREFIX)], value)
        graph.register_initializer(value)
    optimizer.fold_constants(model)
    if any(node.op_type == "BatchNormalization" for node in graph):
        rewriter.rewrite(model, _BATCH_NORM_FUSIONS)
    adapt(model)
    optimizer.remove_unused_nodes(model)
    _name(model)
    nodes = [(node.name, [value and value.name for value in node.inputs], str(node.attributes)) for node in graph]
    layout = fingerprint(nodes, [_fixed_part(value) for value in graph.initializers.values()])
    ir.save(model, path, external_data=f"{path.name}.data")
    return layout


def _constant(weight: torch.Tensor, value: Any) -> Any:
    data = weight.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return ir.Tensor(data.view(value.dtype.numpy()).reshape(weight.shape), value.dtype, name=value.name)


def _fixed_part(value: Any) -> tuple[Any, ...]:
    """What a refit cannot change of a constant: its type and shape, and its value where that is a setting."""
    data = value.const_value
    free = data.dtype.is_floating_point() and all(_TAKE_WEIGHTS.fullmatch(use.op_type) for use in value.consumers())
    return value.name, str(data.dtype), str(data.shape), None if free else data.tobytes()


def _name(model: Any) -> None:
    """Name inputs and outputs for their positions, and each node for its module."""
    for kind, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for index, value in enumerate(values):
            value.name = f"{kind}_{index}"
    NameFixPass()(model)
    for index, node in enumerate(model.graph):
        paths = re.findall(r"'module\.([\w.]+)'", node.metadata_props.get(_SCOPES, ""))
        node.name = f"{node.op_type}@{paths[-1] if paths else ''}#{index}"


def _narrow_abs(node: Any) -> None:
    """Replace Cast, Abs, Cast by a 16-bit Abs. The exporter adds those casts, which change nothing."""
    absolute = node.inputs[0].producer() if node.op_type == "Cast" else None
    widening = absolute.inputs[0].producer() if absolute is not None and absolute.op_type == "Abs" else None
    if widening is None or widening.op_type != "Cast":
        return
    source = widening.inputs[0]
    types = [str(value.dtype) for value in (source, widening.outputs[0], node.outputs[0])]
    if types in (["FLOAT16", "FLOAT", "FLOAT16"], ["BFLOAT16", "FLOAT", "BFLOAT16"]):
        node.op_type = "Abs"
        node.attributes.clear()
        node.replace_input_with(0, source)


def _is_epsilon(value: Any) -> bool:
    constant = value.const_value
    return constant is not None and constant.size == 1 and 0 < abs(float(constant.numpy().item())) < 1e-6

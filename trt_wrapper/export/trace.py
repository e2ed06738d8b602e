"""From a module and a call to an ONNX file."""

import logging
import re
import threading
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..calls import results
from ..calls.arguments import Call
from ..errors import EngineError, LastingError, summarise
from ..modules.contents import replicate
from ..modules.reference import Reference, overflow_error, probing
from ..options import PRECISIONS, Options, ShapeRange
from .precision import MixedPrecision, convert_weight

_NODE_NAME = re.compile(r"(\w+)@([\w.]*)#\d+")
_REMEDY = "Give an ONNX translation for it in `translations`, or pass descend=True to convert the rest."
_tracing = threading.Lock()  # PyTorch's tracer keeps global state


class Flat(nn.Module):
    """A copy of the module in the engine's precision, from tensors to tensors, with the original's dtypes outside."""

    def __init__(
        self,
        module: nn.Module,
        call: Call,
        reference: Reference,
        precision: str,
        device: torch.device,
        emulate: bool = False,
    ) -> None:
        super().__init__()
        dtype = PRECISIONS[precision].dtype
        self.module = replicate(module, lambda tensor: convert_weight(tensor, dtype).to(device))
        written = [index for index, _ in reference.writes]
        dtypes = [tensor.dtype for tensor in reference.outputs]

        def run(copy: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            mode = MixedPrecision(dtype, emulate)
            narrow = [mode.narrow(x.clone() if index in written else x) for index, x in enumerate(inputs)]
            with mode:
                result = call.apply(copy, narrow)
            _, outputs = results.split(result)
            for index in written:
                results.slot(outputs, narrow[index])
            return tuple(mode.best(tensor).to(kind) for tensor, kind in zip(outputs, dtypes, strict=True))

        self._run = run  # a closure, so that the exporter does not take the call's tensors for constants

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._run(self.module, inputs)


def require_fp16_range(module: nn.Module, call: Call, reference: Reference) -> None:
    """Refuse an input that overflows FP16 in PyTorch too: an engine that fails on it is not at fault."""
    if all(t.dtype == torch.float16 for t in (*module.parameters(), *call.tensors) if t.is_floating_point()):
        return  # the reference was that very run
    with probing(), torch.autocast(call.device.type, enabled=False):
        try:
            flat = Flat(module, call, reference, "fp16", call.device, emulate=call.device.type == "cpu")
            outputs = flat(*(x.detach().clone() for x in call.tensors))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # PyTorch may lack an FP16 kernel that the engine has; the export will tell
            return
    if any(
        want.isfinite().all() and not got.isfinite().all() for got, want in zip(outputs, reference.outputs, strict=True)
    ):
        raise overflow_error()


def export(
    module: nn.Module, call: Call, reference: Reference, ranges: Mapping[int, ShapeRange], options: Options, path: Path
) -> None:
    """Write the graph to `path`, and its weights beside it."""
    with _tracing, probing(), _quiet(), torch.autocast(call.device.type, enabled=False):
        flat = Flat(module, call, reference, options.precision, torch.device("cpu"))
        # The tracer takes a size of 1 for a constant, so free axes are traced at their largest.
        examples = tuple(
            torch.empty(ranges[index].max if index in ranges else tensor.shape, dtype=tensor.dtype, device="cpu")
            for index, tensor in enumerate(call.tensors)
        )
        program = None
        try:
            program = _trace(flat, examples, ranges)
            converted = torch.onnx.export(
                program,
                opset_version=20,
                custom_translation_table=dict(options.translations),
                optimize=False,
                verbose=False,
            )
            assert converted is not None
            _simplify(converted, bool(ranges))
        except (EngineError, MemoryError, ImportError):
            raise
        except Exception as error:
            raise LastingError(_explain(error, flat, program)) from error
        converted.save(path, external_data=True)


def _trace(flat: Flat, examples: tuple[torch.Tensor, ...], ranges: Mapping[int, ShapeRange]) -> Any:
    axes = tuple(
        dict.fromkeys(ranges[index].free_axes() if index in ranges else (), torch.export.Dim.DYNAMIC)
        for index in range(len(examples))
    )
    return torch.export.export(flat, examples, dynamic_shapes=(axes,) if ranges else None, strict=False)


def _simplify(program: Any, ranged: bool) -> None:
    """Optimise the graph, name its inputs and outputs for their positions, and each node for its module."""
    from onnx_ir.passes.common import NameFixPass
    from onnxscript import optimizer

    from .products import linear_layers_as_convolutions

    optimizer.fold_constants(model := program.model)
    # The optimiser takes `x + 1e-12` for `x + 0`, so additions of an epsilon hide in another domain meanwhile.
    hidden = [node for node in model.graph if node.op_type in ("Add", "Sub") and any(map(_is_epsilon, node.inputs))]
    for node in hidden:
        node.domain = "hidden"
    program.optimize()
    for node in hidden:
        node.domain = ""
    if ranged:
        linear_layers_as_convolutions(model.graph)
    for node in model.graph:
        _narrow_abs(node)
    optimizer.remove_unused_nodes(model)
    for kind, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for index, value in enumerate(values):
            value.name = f"{kind}_{index}"
    NameFixPass()(model)
    for index, node in enumerate(model.graph):
        paths = re.findall(r"'module\.([\w.]+)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
        node.name = f"{node.op_type}@{paths[-1] if paths else ''}#{index}"


def _narrow_abs(node: Any) -> None:
    """The exporter computes a 16-bit `abs` in FP32, between two casts that change nothing."""
    chain = [node]
    for op_type in ("Cast", "Abs", "Cast"):
        if chain[-1] is None or chain[-1].op_type != op_type:
            return
        chain.append((source := chain[-1].inputs[0]).producer())
    types = [str(value.dtype) for value in (source, chain[1].outputs[0], node.outputs[0])]
    if types in (["FLOAT16", "FLOAT", "FLOAT16"], ["BFLOAT16", "FLOAT", "BFLOAT16"]):
        node.op_type = "Abs"
        node.attributes.clear()
        node.replace_input_with(0, source)


def _is_epsilon(value: Any) -> bool:
    constant = value.const_value
    return constant is not None and constant.size == 1 and 0 < abs(float(constant.numpy().item())) < 1e-6


def blame(message: str, module: nn.Module) -> str | None:
    """Name the operator and the module that a library's error message is about, if it is about one."""
    match = _NODE_NAME.search(message)
    return match and f"Operator {match[1]} in {_locate(module, match[2])} is not supported. {_REMEDY}"


def _locate(module: nn.Module, path: str) -> str:
    owner = type(dict(module.named_modules(remove_duplicate=False)).get(path, module)).__name__
    return f"'{path}' ({owner})" if path else owner


def _explain(error: Exception, flat: Flat, program: Any) -> str:
    text = "".join(traceback.format_exception(error))
    if program is not None and (match := re.search(r"translating node %\w+ .*?target=torch\.ops\.([\w.]+)", text)):
        nodes = [node for node in program.graph.nodes if str(node.target) == match[1]]
        stack = list(nodes[0].meta.get("nn_module_stack", {}).values()) if nodes else []
        path = stack[-1][0].partition(".")[2] if stack else ""
        return f"Operator {match[1]} in {_locate(flat.module, path)} has no ONNX form ({summarise(error)}). {_REMEDY}"
    paths = {id(part): path for path, part in flat.module.named_modules()}
    frames = [paths.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)]
    path = next(filter(None, reversed(frames)), "")
    return (
        f"{_locate(flat.module, path)} cannot be exported to ONNX ({summarise(error)}). "
        "Make its forward work with torch.export, or pass descend=True to convert the rest."
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs about packages that we do not use, and about errors that it also raises."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)

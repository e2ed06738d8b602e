"""Apache TVM, on the CPU. Its engine is a shared library, with the weights compiled in."""

import importlib
import platform
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ..errors import EngineError
from .protocol import Job

PRELOAD: Sequence[str] = ("tvm.relax.frontend.onnx",)
_INSTALL = 'Run `pip install "apache-tvm>=0.27"`.'


def _tvm() -> Any:
    try:
        return importlib.import_module("tvm")
    except ImportError as error:
        raise EngineError(f"TVM is not installed. {_INSTALL}") from error


def library() -> str:
    return f"TVM {_tvm().__version__}"


def require(device: torch.device) -> None:
    name = library()
    if device.type != "cpu":
        raise EngineError(
            f"{name} runs here only on the CPU, and the inputs are on {device}. Use the backend 'tensorrt'."
        )


def hardware(device: torch.device) -> str:
    """The kind of processor, all of whose instructions the code may use."""
    return f"{platform.system()} {_target()}"


def _target() -> Any:
    return _tvm().target.Target({"kind": "llvm", "mcpu": _tvm().target.codegen.llvm_get_system_cpu()})


def adapt(graph: Any, ranged: bool) -> None:
    """TVM's importer gives some operators FP32 constants whatever their input is, so those run in FP32."""
    import onnx_ir as ir

    for node in [node for node in graph if node.op_type in ("Elu", "Selu", "ThresholdedRelu", "LRN")]:
        (result,) = node.outputs
        nodes = [ir.node("Cast", node.inputs, {"to": ir.DataType.FLOAT})]
        nodes.append(ir.node(node.op_type, nodes[-1].outputs, node.attributes, metadata_props=node.metadata_props))
        nodes.append(ir.node("Cast", nodes[-1].outputs, {"to": result.dtype}))
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, [result], nodes[-1].outputs)


def build(job: Job) -> bytes:
    import onnx

    module = importlib.import_module(PRELOAD[0]).from_onnx(onnx.load(job.model))
    file = job.folder / "engine.so"
    _tvm().compile(module, _target()).export_library(str(file))
    return file.read_bytes()


def refits_quickly() -> bool:
    return False


def refit(job: Job, plan: bytes) -> None:
    return None


def load(plan: memoryview, kernels: memoryview | None, device: torch.device) -> "Runner":
    return Runner(plan)


class Runner:
    """An engine that is loaded in TVM."""

    def __init__(self, plan: memoryview) -> None:
        tvm = _tvm()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            file = Path(folder, "engine.so")
            file.write_bytes(plan)
            self._main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(file)), tvm.cpu())["main"]
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        runtime = _tvm().runtime
        dense = [runtime.from_dlpack(x.detach().clone(memory_format=torch.contiguous_format)) for x in inputs]
        with self._lock:
            result = self._main(*dense)
            return [from_dlpack(value).clone() for value in (result if isinstance(result, Sequence) else [result])]

    def kernels(self) -> bytes:
        return b""

"""TensorRT 10.12+, 11 and RTX, through one code path."""

import importlib
import importlib.util
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..errors import EngineError, summarise

_INSTALL = "Install it with `pip install 'vista3d-trt[trt]'`, or `pip install 'vista3d-trt[rtx]'` for TensorRT-RTX."
_ALIGNMENT = 256  # bytes, for every address that TensorRT is given
_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


def _trt() -> Any:
    name = next(filter(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")), None)
    if name is None:
        raise EngineError(f"TensorRT is not installed. {_INSTALL}")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise EngineError(f"{name} cannot be imported ({summarise(error)}). {_INSTALL}") from error
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 12):
        raise EngineError(f"TensorRT {trt.__version__} is older than 10.12. {_INSTALL}")
    return trt


def _is_rtx() -> bool:
    return bool(_trt().__name__ == "tensorrt_rtx")


@cache
def _logger() -> Any:
    """TensorRT keeps the first logger that it sees for the life of the process."""
    return _trt().Logger(_trt().Logger.ERROR)


def library() -> str:
    return f"{'TensorRT-RTX' if _is_rtx() else 'TensorRT'} {_trt().__version__}"


def require(device: torch.device) -> None:
    library()
    if not torch.cuda.is_available():
        raise EngineError(
            "TensorRT needs an NVIDIA GPU, and PyTorch sees none. Check the driver, and install PyTorch with CUDA."
        )
    if device.type != "cuda":
        raise EngineError(f"TensorRT runs on a GPU, but the inputs are on {device}. Move them with .cuda().")


def environment() -> dict[str, str]:
    return {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(_is_rtx()))}


def build(onnx_path: Path, ranges: Mapping[str, Sequence[Sequence[int]]], tf32: bool, timings: Path) -> memoryview:
    from polygraphy.backend import trt as polygraphy

    network = polygraphy.network_from_onnx_path(str(onnx_path), strongly_typed=True)
    profile = polygraphy.Profile()
    for name, shapes in ranges.items():
        profile.add(name, *shapes)
    tuned = None if _is_rtx() else str(timings)  # RTX does not time kernels
    config = polygraphy.CreateConfig(tf32=tf32, profiles=[profile], load_timing_cache=tuned)
    return memoryview(polygraphy.engine_bytes_from_network(network, config, save_timing_cache=tuned))


def load(plan: memoryview, kernels: memoryview | None, device: torch.device) -> "Runner":
    with torch.cuda.device(device):
        return Runner(plan, kernels, device)


class Runner:
    """One execution context on a stream of its own.

    A context must not run on two streams at once, and on the default stream TensorRT blocks the host. Each call
    therefore forks from the caller's stream and joins it again, by events. The join is also what makes it safe to
    hand the inputs and the scratch memory back to PyTorch's allocator while the engine is still queued.
    """

    _context: Any = None

    def __init__(self, plan: memoryview, kernels: memoryview | None, device: torch.device) -> None:
        trt = _trt()
        self._device, self._lock = device, threading.Lock()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._fork, self._join = torch.cuda.Event(), torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._join.record(self._stream)  # makes the device's CUDA context current in this thread
        self._runtime = trt.Runtime(_logger())
        self._engine = engine = self._loaded(self._runtime.deserialize_cuda_engine(plan), len(plan))
        self._config = self._loaded(engine.create_runtime_config(), 0)
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._kernels = self._config.create_runtime_cache() if _is_rtx() else None
        if self._kernels is not None:
            if kernels and not self._kernels.deserialize(kernels):
                self._kernels.reset()
            self._config.set_runtime_cache(self._kernels)
            # By default a new shape starts on one kernel and moves to another later, which no check would have seen.
            self._config.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
        self._context = self._loaded(engine.create_execution_context(self._config), len(plan))
        self._scratch_bytes = max(engine.device_memory_size_v2, _ALIGNMENT)

        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        ports = sorted(
            (int(name.rpartition("_")[2]), name, _DTYPES[engine.get_tensor_dtype(name).name]) for name in names
        )
        self._inputs = [port for port in ports if port[1].startswith("input")]
        self._outputs = [port for port in ports if port[1].startswith("output")]
        self._input_shapes: list[torch.Size] | None = None
        self._output_shapes: list[tuple[int, ...]] = []

    def _loaded(self, result: Any, size: int) -> Any:
        """TensorRT reports any failure as None, so the free memory has to tell whether that was the cause."""
        if result is not None:
            return result
        if torch.cuda.mem_get_info(self._device)[0] < size + 2**28:
            raise torch.OutOfMemoryError("The GPU ran out of memory while loading an engine. Free some and retry.")
        raise EngineError(
            f"{library()} cannot load the engine on {torch.cuda.get_device_name(self._device)}. "
            "Install a TensorRT build that supports this GPU and driver."
        )

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        context, device = self._context, self._device
        with self._lock, torch.cuda.device(device):
            dense = [_dense(inputs[index], dtype) for index, _, dtype in self._inputs]
            if (shapes := [tensor.shape for tensor in dense]) != self._input_shapes:
                self._reshape(shapes)
            outputs = [
                torch.empty(shape, dtype=dtype, device=device)
                for shape, (_, _, dtype) in zip(self._output_shapes, self._outputs, strict=True)
            ]
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
            caller = torch.cuda.current_stream(device)
            self._fork.record(caller)
            self._fork.wait(self._stream)
            context.set_device_memory(scratch.data_ptr(), self._scratch_bytes)
            queued = all(
                context.set_tensor_address(name, tensor.data_ptr())
                for (_, name, _), tensor in zip(self._inputs + self._outputs, dense + outputs, strict=True)
            ) and context.execute_async_v3(self._stream.cuda_stream)
            self._join.record(self._stream)
            self._join.wait(caller)
        if not queued:
            raise EngineError("TensorRT refused to run the engine. Its own message on stderr gives the cause.")
        return outputs

    def _reshape(self, shapes: list[torch.Size]) -> None:
        self._input_shapes = None
        for (_, name, _), shape in zip(self._inputs, shapes, strict=True):
            if not self._context.set_input_shape(name, tuple(shape)):
                raise EngineError(f"TensorRT refused the input shape {tuple(shape)}. Check the ranges in `shapes`.")
        try:
            self._output_shapes = [tuple(self._context.get_tensor_shape(name)) for _, name, _ in self._outputs]
        except ValueError as error:  # a shape of rank -1
            raise EngineError("TensorRT refused this mix of input shapes. Check the ranges in `shapes`.") from error
        if any(size < 0 for shape in self._output_shapes for size in shape):
            raise EngineError("An output's shape depends on the input's values. Wrap the part before that operator.")
        self._input_shapes = shapes

    def kernels(self) -> bytes:
        return b"" if self._kernels is None else bytes(self._kernels.serialize() or b"")

    def __del__(self) -> None:
        if self._context is not None:
            self._stream.synchronize()  # queued work still reads the weights
            del self._context, self._config, self._kernels, self._engine, self._runtime  # each before its owner


def _dense(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

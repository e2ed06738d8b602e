"""Running a TensorRT engine on PyTorch's tensors and streams."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from ...errors import EngineError
from .installation import bindings, is_rtx, library, logger, remedy

if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = bindings()

T = TypeVar("T")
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


class _Port(NamedTuple):
    """An input or output of an engine."""

    position: int
    name: str
    dtype: torch.dtype


class _Context:
    """An execution context, and the shapes that it is set to."""

    def __init__(self, handle: trt.IExecutionContext) -> None:
        self.handle = handle
        self.input_shapes: list[torch.Size] | None = None
        self.output_shapes: list[tuple[int, ...]] = []

    def reshape(self, inputs: list[_Port], outputs: list[_Port], shapes: list[torch.Size]) -> None:
        self.input_shapes = None
        for port, shape in zip(inputs, shapes, strict=True):
            if not self.handle.set_input_shape(port.name, tuple(shape)):
                raise EngineError(f"TensorRT refused the input shape {tuple(shape)}. Check the ranges in `shapes`.")
        try:
            found: list[Any] = [self.handle.get_tensor_shape(port.name) for port in outputs]
            self.output_shapes = list(map(tuple, found))
        except ValueError as error:  # a shape of rank -1
            raise EngineError("TensorRT refused this mix of input shapes. Check the ranges in `shapes`.") from error
        if any(size < 0 for shape in self.output_shapes for size in shape):
            raise EngineError("An output's shape depends on the input's values. Wrap the part before that operator.")
        self.input_shapes = shapes


class Runner:
    """A loaded engine, with one execution context on a stream of its own, and one more for each CUDA graph.

    A context must not run on two streams at once, and on the default stream TensorRT blocks the host. Each call
    therefore forks from the caller's stream and joins it again, by events. The join is also what makes it safe to
    hand the inputs and the scratch memory back to PyTorch's allocator while the engine is still queued.

    A capture takes over the context that the call before it has warmed up, and records on the caller's stream. The
    next ordinary call makes a new one, so nothing that happens later can disturb the graph.
    """

    _ready = False

    def __init__(self, plan: memoryview, kernels: memoryview | None, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._size = len(plan)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._fork = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._join = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._join.record(self._stream)  # makes the device's CUDA context current in this thread
        self._runtime = trt.Runtime(logger())
        self._engine = engine = self._loaded(self._runtime.deserialize_cuda_engine(plan), remedy(device))
        self._config = self._loaded(engine.create_runtime_config())
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._kernels = _compile_eagerly(self._config, kernels) if is_rtx() else None
        self._context: _Context | None = self._new_context()
        self._captured: list[_Context] = []
        self._scratch_bytes = max(engine.device_memory_size_v2, _ALIGNMENT)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        ports = sorted(
            _Port(int(name.rpartition("_")[2]), name, _DTYPES[engine.get_tensor_dtype(name).name]) for name in names
        )
        self._inputs = [port for port in ports if port.name.startswith("input")]
        self._outputs = [port for port in ports if port.name.startswith("output")]
        self._ready = True

    def _new_context(self) -> _Context:
        return _Context(self._loaded(self._engine.create_execution_context(self._config)))

    def _loaded(self, result: T | None, advice: str = "Its own message gives the cause.") -> T:
        """Return the result of a loading step, or raise. TensorRT gives only None, so free memory tells the cause."""
        if result is not None:
            return result
        if torch.cuda.mem_get_info(self._device)[0] < self._size + 2**28:
            raise torch.OutOfMemoryError("The GPU ran out of memory while loading an engine. Free some and retry.")
        name = torch.cuda.get_device_name(self._device)
        raise EngineError(f"{library()} cannot load the engine on {name}. {advice}")

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = self._device
        with self._lock, torch.cuda.device(device):
            dense = [_dense(inputs[port.position], port.dtype) for port in self._inputs]
            shapes = [tensor.shape for tensor in dense]
            capturing = torch.cuda.is_current_stream_capturing()
            context = self._for_graph(shapes) if capturing else self._for_call(shapes)
            outputs = [
                torch.empty(shape, dtype=port.dtype, device=device)
                for shape, port in zip(context.output_shapes, self._outputs, strict=True)
            ]
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
            context.handle.set_device_memory(scratch.data_ptr(), self._scratch_bytes)
            queued = all(
                context.handle.set_tensor_address(port.name, tensor.data_ptr())
                for port, tensor in zip(self._inputs + self._outputs, dense + outputs, strict=True)
            ) and self._enqueue(context.handle, capturing)
        if not queued:
            raise EngineError("TensorRT refused to run the engine. Its own message on stderr gives the cause.")
        return outputs

    def _enqueue(self, context: trt.IExecutionContext, capturing: bool) -> bool:
        caller = torch.cuda.current_stream(self._device)
        if capturing:
            return bool(context.execute_async_v3(caller.cuda_stream))
        self._fork.record(caller)
        self._fork.wait(self._stream)
        queued = context.execute_async_v3(self._stream.cuda_stream)
        self._join.record(self._stream)
        self._join.wait(caller)
        return bool(queued)

    def _for_call(self, shapes: list[torch.Size]) -> _Context:
        context = self._context = self._context or self._new_context()
        if context.input_shapes != shapes:
            context.reshape(self._inputs, self._outputs, shapes)
        return context

    def _for_graph(self, shapes: list[torch.Size]) -> _Context:
        """A context that has these shapes already, since a capture can neither make one nor change its shapes."""
        if self._context and self._context.input_shapes == shapes:
            self._captured.append(self._context)
            self._context = None
        for context in reversed(self._captured):
            if context.input_shapes == shapes:
                return context
        raise EngineError("The engine's latest call had other shapes. Make the same call once just before the capture.")

    def kernels(self) -> bytes:
        return b"" if self._kernels is None else bytes(self._kernels.serialize() or b"")

    def __del__(self) -> None:
        if self._ready:
            self._stream.synchronize()  # queued work still reads the weights
            # Each before its owner.
            del self._context, self._captured, self._config, self._kernels, self._engine, self._runtime


def _compile_eagerly(config: Any, kernels: memoryview | None) -> Any:
    """Have TensorRT-RTX compile all its kernels at load. Returns its cache of them, which starts with these."""
    cache = config.create_runtime_cache()
    if kernels and not cache.deserialize(kernels):
        cache.reset()
    config.set_runtime_cache(cache)
    # By default a new shape starts on one kernel and moves to another later, which no check would have seen.
    config.dynamic_shapes_kernel_specialization_strategy = bindings().DynamicShapesKernelSpecializationStrategy.EAGER
    return cache


def _dense(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

"""ONNX Runtime, on the CPU or on CUDA. Its engine is the ONNX model itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ..errors import EngineError, summarise
from .protocol import Job

PRELOAD: Sequence[str] = ("onnx",)
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_ELEMENT_TYPES = {  # onnx.TensorProto's numbers, which a cache hit must not import
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}
_OLDEST = (1, 26)  # earlier ones cannot hand their outputs to PyTorch
_INSTALL = 'Run `pip install "onnxruntime>=1.26"`, or onnxruntime-gpu for CUDA.'


def _ort() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise EngineError(f"ONNX Runtime is not installed. {_INSTALL}") from error
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST:
        raise EngineError(f"ONNX Runtime {onnxruntime.__version__} is too old. {_INSTALL}")
    return onnxruntime


def library() -> str:
    return f"ONNX Runtime {_ort().__version__}"


def require(device: torch.device) -> None:
    if _PROVIDERS.get(device.type) not in _ort().get_available_providers():
        raise EngineError(f"{library()} cannot run on {device}. Install onnxruntime-gpu for CUDA, or use the CPU.")


def hardware(device: torch.device) -> str:
    """The kind of device. A model runs on any, but its check and its speed hold for one kind."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def adapt(graph: Any, ranged: bool) -> None:
    """Do nothing: ONNX Runtime rewrites the graph itself, as it loads it."""


def build(job: Job) -> bytes:
    """One byte that says whether TF32 is allowed, and the model."""
    import onnx

    return bytes([job.tf32]) + bytes(onnx.load(job.model).SerializeToString())


def refits_quickly() -> bool:
    return True


def refit(job: Job, plan: bytes) -> bytes:
    """The job's model is the earlier one with other weights in it."""
    return build(job)


def load(plan: memoryview, kernels: memoryview | None, device: torch.device) -> "Runner":
    return Runner(plan, device)


class Runner:
    """An engine that is loaded in ONNX Runtime."""

    def __init__(self, plan: memoryview, device: torch.device) -> None:
        options = _ort().SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        self._device = device
        provider = _PROVIDERS[device.type]
        settings = {"device_id": device.index, "use_tf32": plan[0]} if device.type == "cuda" else {}
        self._session = _ort().InferenceSession(bytes(plan[1:]), options, [provider], [settings])
        if provider not in self._session.get_providers():
            raise EngineError(f"{library()} cannot start CUDA. Install the CUDA and cuDNN that it was built for.")
        self._inputs = [(int(port.name.rpartition("_")[2]), port.name) for port in self._session.get_inputs()]
        self._outputs = [port.name for port in self._session.get_outputs()]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        place = self._device.type, self._device.index or 0
        dense = {name: inputs[index].contiguous() for index, name in self._inputs}
        binding = self._session.io_binding()
        self._synchronize()
        for name, tensor in dense.items():
            binding.bind_input(name, *place, _ELEMENT_TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, *place)
        try:
            self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            raise EngineError(f"ONNX Runtime refused this call ({summarise(error)}). Check its inputs.") from error
        # A constant output is the session's own memory, so the caller gets copies.
        outputs = [from_dlpack(value).clone() for value in binding.get_outputs()]
        self._synchronize()
        return outputs

    def _synchronize(self) -> None:
        """Wait for PyTorch's stream, of which ONNX Runtime knows nothing."""
        if self._device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                raise EngineError("ONNX Runtime cannot run inside a CUDA graph. Use the backend 'tensorrt'.")
            torch.cuda.current_stream(self._device).synchronize()

    def kernels(self) -> bytes:
        return b""

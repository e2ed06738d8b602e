"""ONNX Runtime, on the CPU or on CUDA. Its engine is the ONNX model itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ..errors import EngineError, summarise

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


def _ort() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise EngineError(
            "ONNX Runtime is not installed. Install it with `pip install 'vista3d-trt[onnxruntime]'`."
        ) from error
    return onnxruntime


def library() -> str:
    return f"ONNX Runtime {_ort().__version__}"


def require(device: torch.device) -> None:
    if _PROVIDERS.get(device.type) not in _ort().get_available_providers():
        raise EngineError(f"{library()} cannot run on {device}. Install onnxruntime-gpu for CUDA, or use the CPU.")


def environment() -> dict[str, str]:
    return {}


def build(onnx_path: Path, ranges: Mapping[str, Sequence[Sequence[int]]], tf32: bool, timings: Path) -> memoryview:
    import onnx

    model = onnx.load(onnx_path)
    model.metadata_props.add(key="use_tf32", value=str(int(tf32)))
    return memoryview(model.SerializeToString())


def load(plan: memoryview, kernels: memoryview | None, device: torch.device) -> "Runner":
    return Runner(plan, device)


class Runner:
    def __init__(self, plan: memoryview, device: torch.device) -> None:
        options = _ort().SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        self._device = device
        self._session = _ort().InferenceSession(bytes(plan), options, providers=[_PROVIDERS["cpu"]])
        if device.type == "cuda":
            tf32 = self._session.get_modelmeta().custom_metadata_map["use_tf32"]
            self._session.set_providers([_PROVIDERS["cuda"]], [{"device_id": device.index, "use_tf32": tf32}])
            if _PROVIDERS["cuda"] not in self._session.get_providers():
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
        """ONNX Runtime works on a stream of its own, and knows nothing of PyTorch's."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def kernels(self) -> bytes:
        return b""

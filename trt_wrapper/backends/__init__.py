"""The libraries that run engines. Each is imported only on use."""

from . import onnxruntime, tensorrt, tvm
from .protocol import Backend

BACKENDS: dict[str, Backend] = {"tensorrt": tensorrt, "onnxruntime": onnxruntime, "tvm": tvm}

"""Run any PyTorch module through lazily built, cached and checked TensorRT engines."""

from .backends.tensorrt.installation import Installation, tensorrt_installation
from .bundles import trt_compile
from .errors import EngineError
from .status import EngineStatus, Status
from .wrapper import TRTWrapper, refresh, status, trt_wrap

__all__ = [
    "EngineError",
    "EngineStatus",
    "Installation",
    "Status",
    "TRTWrapper",
    "refresh",
    "status",
    "tensorrt_installation",
    "trt_compile",
    "trt_wrap",
]

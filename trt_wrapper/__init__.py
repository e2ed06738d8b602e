"""Run any PyTorch module through lazily built, cached and checked TensorRT engines."""

from .errors import EngineError
from .status import EngineStatus, Status
from .wrapper import TRTWrapper, status, trt_wrap

__all__ = ["EngineError", "EngineStatus", "Status", "TRTWrapper", "status", "trt_wrap"]

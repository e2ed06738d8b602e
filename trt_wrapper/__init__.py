"""Make any PyTorch module fast, with fused CUDA kernels and lazily built, cached and checked TensorRT engines.

Each name is imported on first use, so a program can load the kernels, or wake the GPU, without all the rest.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import EngineError
from .status import EngineStatus, Part, Status

if TYPE_CHECKING:
    from .backends.tensorrt.installation import Installation, tensorrt_installation
    from .bundles import trt_compile
    from .wrapper import TRTWrapper, refresh, status, trt_wrap

del globals()["status"]  # The name is the function's, and not that of the module imported above.
_MODULES = {
    "Installation": "backends.tensorrt.installation",
    "tensorrt_installation": "backends.tensorrt.installation",
    "trt_compile": "bundles",
    "TRTWrapper": "wrapper",
    "refresh": "wrapper",
    "status": "wrapper",
    "trt_wrap": "wrapper",
}

__all__ = [
    "EngineError",
    "EngineStatus",
    "Installation",
    "Part",
    "Status",
    "TRTWrapper",
    "refresh",
    "status",
    "tensorrt_installation",
    "trt_compile",
    "trt_wrap",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

"""Make any PyTorch module fast, with fused CUDA kernels and lazily built, cached and checked TensorRT engines.

Each name is imported on first use, so a program can load the kernels, or wake the GPU, without all the rest.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import export as _export_package  # noqa: F401
from .errors import EngineError
from .status import EngineStatus, Part, Status

if TYPE_CHECKING:
    from .backends.tensorrt.installation import Installation, tensorrt_installation
    from .bundles import TrtHandler, trt_compile
    from .standalone import export, load
    from .wrapper import TRTWrapper, refresh, status, trt_wrap

del globals()["status"], globals()["export"]  # These names are the functions', and not the modules' imported above.
_MODULES = {
    "Installation": "backends.tensorrt.installation",
    "tensorrt_installation": "backends.tensorrt.installation",
    "trt_compile": "bundles",
    "TrtHandler": "bundles",
    "export": "standalone",
    "load": "standalone",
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
    "TrtHandler",
    "export",
    "load",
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

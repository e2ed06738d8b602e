"""VISTA3D CT segmentation. Importing it is quick: PyTorch loads with the first scan."""

from typing import TYPE_CHECKING, Any

from .scripts.common.errors import Cancelled, DeviceError, InputError, ResourceError, Vista3dError
from .scripts.infer import InferClass
from .scripts.version import __version__

if TYPE_CHECKING:
    from .scripts.outputs.result import Result
    from .scripts.runtime.api import Vista3d
    from .scripts.runtime.scan import OpenScan

__all__ = [
    "Cancelled",
    "DeviceError",
    "InferClass",
    "InputError",
    "OpenScan",
    "ResourceError",
    "Result",
    "Vista3d",
    "Vista3dError",
    "__version__",
]


def __getattr__(name: str) -> Any:
    """These need NumPy and nibabel, for which the command's help should not wait."""
    if name not in ("OpenScan", "Result", "Vista3d"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .scripts.runtime import api

    return getattr(api, name)

"""VISTA3D CT segmentation. Importing it is quick: PyTorch loads with the first scan."""

from typing import TYPE_CHECKING, Any

from .scripts.common.errors import Cancelled, DeviceError, InputError, ResourceError, Vista3dError
from .scripts.version import __version__

if TYPE_CHECKING:
    from .scripts.api import Vista3d
    from .scripts.editing.editor import Editor
    from .scripts.outputs.result import Result
    from .scripts.runtime.scan import OpenScan
    from .scripts.upstream.infer_class import InferClass

__all__ = [
    "Cancelled",
    "DeviceError",
    "Editor",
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
    """Import the classes on first use, so that the command starts at once."""
    if name == "InferClass":
        from .scripts.upstream.infer_class import InferClass

        return InferClass
    if name not in ("Editor", "OpenScan", "Result", "Vista3d"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .scripts import api

    return getattr(api, name)

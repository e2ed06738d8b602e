"""VISTA3D CT segmentation. Importing it is quick: PyTorch and MONAI load with the first scan."""

from .scripts.common.errors import DeviceError, InputError, ResourceError, Vista3dError
from .scripts.infer import InferClass
from .scripts.version import __version__

__all__ = ["DeviceError", "InferClass", "InputError", "ResourceError", "Vista3dError", "__version__"]

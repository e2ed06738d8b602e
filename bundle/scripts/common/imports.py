"""Imports that the commands make in a quicker way than usual."""

import sys


def import_nibabel() -> None:
    """Import nibabel without pydicom, which it would load for extensions that we never read, in twice the time."""
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        try:
            import nibabel  # noqa: F401
        finally:
            del sys.modules["pydicom"]

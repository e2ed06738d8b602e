"""A quicker start."""

import sys


def import_nibabel() -> None:
    """nibabel loads pydicom where it finds it, for extensions that we never read. That doubles its time."""
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        try:
            import nibabel  # noqa: F401
        finally:
            del sys.modules["pydicom"]

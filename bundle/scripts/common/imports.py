"""Imports that the commands make in a quicker way than usual."""

import sys


def import_nibabel() -> None:
    """Import nibabel without pydicom and SciPy. It would load them for what we never read, in twice the time."""
    hidden = [name for name in ("pydicom", "scipy") if name not in sys.modules]
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        import nibabel  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]

"""Imports that the commands make in a quicker way than usual."""

import importlib
import os
import sys
from threading import Event
from types import ModuleType

_META_KERNELS = "torch._meta_registrations"
_TORCH_RELEASES = ("2.11.", "2.12.", "2.13.")
"""The releases of PyTorch that are known to run without their meta kernels. Any other is imported whole."""

owns_process = Event()
"""Set where the process runs only the `vista3d` program, so that no user's code shares its libraries."""


def import_nibabel() -> None:
    """Import nibabel without pydicom and SciPy. It would load them for what we never read, in twice the time."""
    if owns_process.is_set():  # Or NumPy's idle threads spin on every core for 0.1 s, while the scan is inflated.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    hidden = [name for name in ("pydicom", "scipy") if name not in sys.modules]
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        import nibabel  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]


def import_lean_torch() -> None:
    """In our own process, import PyTorch without its meta kernels, in three quarters of the time.

    They work out shapes for tracing, and no real tensor meets them. Call `load_meta_kernels` before an export.
    """
    from importlib.metadata import distributions

    if not owns_process.is_set() or "torch" in sys.modules:
        return
    if not next((found.version for found in distributions(name="torch")), "").startswith(_TORCH_RELEASES):
        return
    sys.modules[_META_KERNELS] = ModuleType(_META_KERNELS)
    try:
        del importlib.import_module("torch")._meta_registrations
    finally:
        del sys.modules[_META_KERNELS]


def load_meta_kernels() -> None:
    """Import what `import_lean_torch` has left out."""
    importlib.import_module(_META_KERNELS)

"""One window on each path that other machines take, all on this GPU."""

import os
import sys
from typing import Any

import torch

from .contenders import Product, Work
from .timer import milliseconds

PATHS: dict[str, dict[str, Any]] = {
    "Without Hopper's own instructions": {"trt": False, "rewrites": {"hopper": False}},
    "No Triton and no C compiler, caches empty": {"trt": False},
    "One engine, none of our kernels": {"trt": True, "rewrites": {"kernels": False}},
    "Neither kernels nor engine": {"trt": False, "rewrites": {"kernels": False}},
}
WHOLE_ENGINE = "One engine, none of our kernels"


def build_whole_engine(work: Work) -> None:
    """Build the engine that `measure` needs, beside other untimed work."""
    with work.cache("whole engine"):
        Product(work, work.folder / "results", **PATHS[WHOLE_ENGINE]).window(work.window())


def measure(work: Work) -> dict[str, Any]:
    """Each path's time, and its features' relative L2 distance from FP32. This process can reach no compiler."""
    os.environ["PATH"] = os.environ["CC"] = ""
    sys.modules["triton"] = None  # type: ignore[assignment]
    window = work.window()
    figures = {}
    with work.cache("paths"), torch.no_grad():
        exact = Product(work, work.folder / "results", trt=False).segmenter.features.exact(window)
        for name, settings in PATHS.items():
            product = Product(work, work.folder / "results", **settings)
            error = float((product.window(window) - exact).norm() / exact.norm())
            time = milliseconds(lambda: product.window(window), calls=20, rounds=3)  # noqa: B023 - called at once
            figures[name] = {"window_ms": time, "error": error, "backend": product.backend}
    return figures

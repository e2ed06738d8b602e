"""Every setting of a run, as one frozen value."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

REWRITES = frozenset({"subpixel", "pooled_norm", "paired", "stem", "kernels", "graph", "split"})


@dataclass(frozen=True)
class Settings:
    trt: bool = True
    amp: bool = True
    """FP16 on CUDA."""
    cpu_precision: Literal["fp32", "bf16"] = "fp32"
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    patch_size: tuple[int, int, int] = (128, 128, 128)
    spacing: tuple[float, float, float] = (1.5, 1.5, 1.5)
    """Of the working grid, in millimetres."""
    overlap: float = 0.625
    pipeline: Literal["research", "zoo", "ctmr"] = "research"
    """How a scan is prepared and its windows are blended."""
    transforms: Callable[[Any], Any] | None = None
    """An edited `transforms_infer`, from a (1, X, Y, Z) MetaTensor to another. None takes the fast path."""
    rewrites: frozenset[str] = REWRITES
    """The speed-ups that are switched on."""
    engine_cache: Path | None = None
    """None is the user's own cache."""

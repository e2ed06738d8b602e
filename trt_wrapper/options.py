"""A wrapper's settings, checked once."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]
BACKEND_NAMES = ("auto", "kernels", "tensorrt", "onnxruntime", "tvm")


class Precision(NamedTuple):
    """What an engine computes in, and how far it may be off."""

    dtype: torch.dtype
    tolerance: float  # relative L2 error against PyTorch


PRECISIONS = {
    "fp32": Precision(torch.float32, 0.001),
    "tf32": Precision(torch.float32, 0.02),
    "fp16": Precision(torch.float16, 0.05),
    "bf16": Precision(torch.bfloat16, 0.15),
}


class ShapeRange(NamedTuple):
    """The smallest, the usual and the largest shape of one tensor."""

    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Shape) -> bool:
        """Whether the shape lies within the range on every axis."""
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )

    def free_axes(self) -> list[int]:
        """The axes whose size may vary."""
        return [axis for axis, size in enumerate(self.min) if size != self.max[axis]]


@dataclass(frozen=True)
class Options:
    """The validated settings of one wrapper. `help(TRTWrapper)` describes each; a wrong one raises ValueError."""

    cache_dir: str | os.PathLike[str] | None = None
    precision: str = "fp16"
    backend: str = "auto"
    fallback: bool = True
    shapes: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    max_engines: int = 8
    descend: bool = False
    translations: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    tolerance: float | None = None
    timeout: float = 3600
    batch: Sequence[int] | None = None
    partition: bool = False
    refit: bool | None = None
    keep: str = "always"
    frozen: bool = False
    cuda_graph: bool = False
    workspace: int | None = None
    optimization_level: int | None = None

    def __post_init__(self) -> None:
        for name, choices in (("precision", PRECISIONS), ("backend", BACKEND_NAMES), ("keep", ("always", "faster"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"Unknown {name} {getattr(self, name)!r}. Choose one of: {', '.join(choices)}.")
        for name in ("max_engines", "timeout", "tolerance", "workspace"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} is {value!r}. Give a number above 0.")
        if self.optimization_level not in (None, *range(6)):
            raise ValueError(f"optimization_level is {self.optimization_level!r}. Give a whole number from 0 to 5.")
        if self.descend and not self.fallback:
            raise ValueError("descend=True leaves part of the module on PyTorch, so it needs fallback=True.")
        if self.keep == "faster" and not self.fallback:
            raise ValueError("keep='faster' leaves some calls on PyTorch, so it needs fallback=True.")
        if self.batch is not None and not _is_batch_range(self.batch):
            raise ValueError(f"batch is {self.batch!r}. Give three sizes, with 1 <= min <= opt <= max.")
        self.ranges()  # raises if `shapes` is malformed

    @property
    def exposes_overflows(self) -> bool:
        """Whether engines have to show an FP16 overflow in their outputs, where each call's check will find it."""
        return self.precision == "fp16" and not self.frozen

    def ranges(self) -> dict[str, ShapeRange]:
        """The range that `shapes` declares for each argument, by its name."""
        return {name: _parse_range(name, shapes) for name, shapes in self.shapes.items()}


def _is_batch_range(sizes: Any) -> bool:
    whole = isinstance(sizes, Sequence) and all(isinstance(size, int) for size in sizes)
    return whole and len(sizes) == 3 and 1 <= sizes[0] <= sizes[1] <= sizes[2]


def _parse_range(name: str, shapes: Sequence[Sequence[int]]) -> ShapeRange:
    try:
        parsed = ShapeRange(*(tuple(map(int, shape)) for shape in shapes))
        if all(1 <= low <= best <= high for low, best, high in zip(*parsed, strict=True)):
            return parsed
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"shapes[{name!r}] is {shapes!r}. Give three shapes of one rank, (min, opt, max), with 1 <= min <= opt <= max."
    )

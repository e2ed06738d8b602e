"""The kernels of elementwise.cu, for FP16 on sm_75 and later. PyTorch takes the shapes that they do not."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from . import launch, reference
from .convolution import Size
from .nvrtc import SOURCES, Program
from .operands import AFFINE_BYTES, Operand

THREADS = 384
WIDEST_STRIP = 12
"""The most cells of 8 channels that one block takes. Each of its divisors divides THREADS."""
MOMENTS_BYTES = THREADS * 2 * 8 * 4


@dataclass
class Strips:
    """How a kernel shares out a tensor: each block takes `width` cells of 8 channels."""

    voxels: int
    channels: int
    width: int


@dataclass
class Sum:
    """The end of a kernel that adds: the residual to add, and where the result and its moments go."""

    residual: Tensor | None
    output: Tensor | None
    moments: Tensor | None
    strips: Strips


@dataclass
class AddArguments:
    """A kernel's arguments. They mirror the structure of this name in elementwise.cu."""

    input: Tensor | None
    partial: Tensor | None
    slices: int
    sum: Sum


@dataclass
class Axis:
    """One axis of a linear interpolation. Output i lies at `scale * i + offset` of the input."""

    inputs: int
    outputs: int
    scale: float
    offset: float

    @classmethod
    def of(cls, inputs: int, outputs: int, align_corners: bool) -> "Axis":
        if align_corners:
            return cls(inputs, outputs, (inputs - 1) / max(outputs - 1, 1), 0.0)
        return cls(inputs, outputs, inputs / outputs, (inputs / outputs - 1) / 2)


@dataclass
class UpsampleArguments:
    """A kernel's arguments. They mirror the structure of this name in elementwise.cu."""

    input: Tensor
    x: Axis
    y: Axis
    z: Axis
    sum: Sum


@dataclass
class NormaliseArguments:
    """A kernel's arguments. They mirror the structure of this name in elementwise.cu."""

    input: Operand
    residual: Tensor | None
    output: Tensor
    strips: Strips


@dataclass
class Planar:
    """A tensor in PyTorch's layout, (C, X, Y, Z)."""

    values: Tensor
    bits: int
    voxels: int
    channels: int

    @classmethod
    def of(cls, x: Tensor) -> "Planar":
        return cls(x, 8 * x.element_size(), x.shape[1:].numel(), len(x))


@dataclass
class ToPlanarArguments:
    """A kernel's arguments. They mirror the structure of this name in elementwise.cu."""

    input: Operand
    residual: Tensor | None
    output: Planar


@dataclass
class FromPlanarArguments:
    """A kernel's arguments. They mirror the structure of this name in elementwise.cu."""

    input: Planar
    output: Tensor


PROGRAM = Program(
    SOURCES / "elementwise.cu",
    (AddArguments, UpsampleArguments, NormaliseArguments, ToPlanarArguments, FromPlanarArguments),
    shared_bytes=MOMENTS_BYTES,
)


class ElementwiseKernels(reference.Elementwise):
    """The reference's operators, on one GPU's kernels. The dataclasses above mirror elementwise.cu's structures."""

    def __init__(self, device: torch.device) -> None:
        names = ("add", "upsample", "normalise", "to_planar", "from_planar")
        self._kernels = {name: launch.load(PROGRAM, name, device) for name in names}
        self._blocks = 4 * launch.multiprocessors(device)

    def add(self, x: Tensor, residual: Tensor | None, moments: Tensor | None, out: Tensor | None = None) -> Tensor:
        if not _fits(x.shape):
            return super().add(x, residual, moments, out)
        if out is None and residual is not None:
            out = torch.empty_like(x)
        if out is not None or moments is not None:
            grid, strips = self._strips(x)
            arguments = AddArguments(x, None, 0, Sum(residual, out, moments, strips))
            self._kernels["add"](grid, THREADS, MOMENTS_BYTES, arguments)
        return x if out is None else out

    def add_slices(self, partial: Tensor, residual: Tensor | None, moments: Tensor | None, out: Tensor) -> None:
        """Like `add`, for the sum of (slices, X, Y, Z, C) in float32."""
        grid, strips = self._strips(out)
        arguments = AddArguments(None, partial, len(partial), Sum(residual, out, moments, strips))
        self._kernels["add"](grid, THREADS, MOMENTS_BYTES, arguments)

    def normalise(self, operand: Operand, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if not _fits(operand.values.shape):
            return super().normalise(operand, residual, out)
        out = torch.empty_like(operand.values) if out is None else out
        grid, strips = self._strips(out)
        arguments = NormaliseArguments(operand, residual, out, strips)
        self._kernels["normalise"](grid, THREADS, 8 * WIDEST_STRIP * AFFINE_BYTES, arguments)
        return out

    def upsample(
        self,
        x: Tensor,
        size: Size,
        align_corners: bool,
        residual: Tensor | None,
        moments: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        if not (_fits(x.shape) and _fits((*size, x.shape[3]))):
            return super().upsample(x, size, align_corners, residual, moments, out)
        out = x.new_empty(*size, x.shape[3]) if out is None else out
        grid, strips = self._strips(out)
        along_x, along_y, along_z = (Axis.of(x.shape[axis], size[axis], align_corners) for axis in range(3))
        arguments = UpsampleArguments(x, along_x, along_y, along_z, Sum(residual, out, moments, strips))
        self._kernels["upsample"](grid, THREADS, MOMENTS_BYTES, arguments)
        return out

    def to_planar(self, operand: Operand, residual: Tensor | None, out: Tensor) -> Tensor:
        shared_bytes = AFFINE_BYTES * operand.channels
        if not _transposable(operand.values, out) or shared_bytes > PROGRAM.shared_bytes:
            return super().to_planar(operand, residual, out)
        arguments = ToPlanarArguments(operand, residual, Planar.of(out))
        self._kernels["to_planar"](_squares_grid(out), THREADS, shared_bytes, arguments)
        return out

    def from_planar(self, x: Tensor, out: Tensor) -> Tensor:
        if not _transposable(out, x):
            return super().from_planar(x, out)
        self._kernels["from_planar"](_squares_grid(x), THREADS, 0, FromPlanarArguments(Planar.of(x), out))
        return out

    def _strips(self, x: Tensor) -> tuple[tuple[int, int], Strips]:
        """The grid of a pass over `x`, and how its blocks share that out."""
        voxels = x.shape[:3].numel()
        cells = x.shape[3] // 8
        width = math.gcd(cells, WIDEST_STRIP)
        blocks_per_strip = min(math.ceil(voxels * width / THREADS), math.ceil(self._blocks * width / cells))
        return (blocks_per_strip, cells // width), Strips(voxels, x.shape[3], width)


def _fits(shape: Size) -> bool:
    """Whether the kernels take an (X, Y, Z, C) tensor of this shape."""
    return shape[3] % 8 == 0 and math.prod(shape) < launch.MAX_VALUES


def _transposable(channels_last: Tensor, planar: Tensor) -> bool:
    """Whether the kernels can change the layout between these two tensors."""
    whole_squares = _fits(channels_last.shape) and channels_last.shape[:3].numel() % 8 == 0
    aligned = planar.is_contiguous() and planar.data_ptr() % 16 == 0
    return whole_squares and aligned and planar.dtype in (torch.float16, torch.float32)


def _squares_grid(x: Tensor) -> list[int]:
    """The grid in which each thread has 8 x 8 values of `x`."""
    return [math.ceil(x.numel() / (8 * 8 * THREADS))]

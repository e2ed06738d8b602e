"""A convolution as a problem to solve, and the interface of whatever solves it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .nvrtc import Program
from .operands import Operand

Size = tuple[int, ...]
ZEROS, ONES, TWOS, THREES = ((n, n, n) for n in range(4))


@dataclass(frozen=True)
class Geometry:
    """The arguments of a PyTorch convolution that are no tensors."""

    kernel: Size
    stride: Size = ONES
    padding: Size = ZEROS
    dilation: Size = ONES
    transposed: bool = False
    output_padding: Size = ZEROS
    groups: int = 1

    def size_after(self, size: Size) -> Size:
        """The output's size, for an input of this size."""
        axes = zip(size, self.kernel, self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        sizes = []
        for length, kernel, stride, padding, dilation, extra in axes:
            reach = dilation * (kernel - 1) - 2 * padding
            if self.transposed:
                sizes.append((length - 1) * stride + reach + extra + 1)
            else:
                sizes.append((length - reach - 1) // stride + 1)
        return tuple(sizes)

    def weight_shape(self, inputs: int, outputs: int) -> Size:
        if self.transposed:
            return (inputs, outputs // self.groups, *self.kernel)
        return (outputs, inputs // self.groups, *self.kernel)

    def __str__(self) -> str:
        plain = Geometry(self.kernel, padding=tuple((n - 1) // 2 for n in self.kernel))
        parts = [f"{size_text(self.kernel)} {'transposed convolution' if self.transposed else 'convolution'}"]
        for name in ("stride", "padding", "dilation", "output_padding"):
            if getattr(self, name) != getattr(plain, name):
                parts.append(f"{name.replace('_', ' ')} {size_text(getattr(self, name))}")
        if self.groups > 1:
            parts.append(f"{self.groups} groups")
        return ", ".join(parts)


# The geometries that our kernels compute. SAME keeps the size, DOWN halves it, and both UPs double it.
SAME = Geometry(THREES, padding=ONES)
DOWN = Geometry(THREES, TWOS, ONES)
UP = Geometry(THREES, TWOS, ONES, transposed=True, output_padding=ONES)
POINTWISE = Geometry(ONES)
POINTWISE_UP = Geometry(TWOS, TWOS, transposed=True)


@dataclass(frozen=True)
class Problem:
    """All that decides which implementations can run a convolution, and which is the fastest."""

    geometry: Geometry
    size: Size
    """The input's (X, Y, Z)."""
    inputs: tuple[int, ...]
    """The channels of one operand, or of two that are concatenated."""
    outputs: int
    normalises: bool = False
    """Whether an operand has a norm or an activation."""
    prelu: bool = False
    """Whether an operand has a slope for each channel."""
    bias: bool = False
    head: bool = False
    """Whether a 1x1x1 convolution follows the residual sum, with a bias and as many channels, and no moments."""
    planar: torch.dtype | None = None
    """The type of a result in PyTorch's layout, (C, X, Y, Z), if that is wanted. It has no residual and no moments."""

    @property
    def output_size(self) -> Size:
        return self.geometry.size_after(self.size)

    @property
    def largest_tensor(self) -> int:
        """An upper bound on the values of any one tensor, with its padding."""
        voxels = max(math.prod(n + 2 for n in size) for size in (self.size, self.output_size))
        return voxels * max(*self.inputs, self.outputs, 16)

    def __str__(self) -> str:
        channels = f"{'+'.join(map(str, self.inputs))} to {self.outputs} channels on {size_text(self.size)}"
        features = {
            "after a norm": self.normalises,
            "after a PReLU": self.prelu,
            "with a bias": self.bias,
            "with the head": self.head,
            f"to planar {str(self.planar).removeprefix('torch.')}": self.planar is not None,
        }
        return ", ".join([str(self.geometry), channels, *(text for text, present in features.items() if present)])


class Filter(NamedTuple):
    """A convolution's weight and bias, and those of the head that follows it."""

    weight: Tensor
    bias: Tensor | None = None
    head: "Filter | None" = None


class Convolution(Protocol):
    """An implementation of one `Problem`, for any weights."""

    def pack(self, weights: Filter) -> Filter:
        """Rearrange PyTorch's weights, which are on the device, for `__call__`."""

    def __call__(
        self,
        operands: Sequence[Operand],
        packed: Filter,
        residual: Tensor | None = None,
        moments: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return `convolve(operands) + residual`, and add up its moments. It goes to `out`, which may be `residual`.

        An image, which is one channel with no norm, may be FP32 whatever the precision of the rest.
        """


class Variant(Protocol):
    """A kernel with its compile-time constants. `str` names it in a plan."""

    @property
    def program(self) -> Program: ...

    def load(self, problem: Problem, device: torch.device) -> Convolution: ...


def size_text(size: Size) -> str:
    return "x".join(map(str, size))


def float_bias(weights: Filter) -> Tensor | None:
    return None if weights.bias is None else weights.bias.float().contiguous()

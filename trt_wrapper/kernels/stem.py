"""The convolution of stem.cu: 3x3x3 of stride 1 from one channel, on sm_75 and later."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from . import launch
from .convolution import SAME, Filter, Problem, float_bias
from .elementwise import ElementwiseKernels
from .nvrtc import SOURCES, Program
from .operands import Operand

THREADS = 256
MAX_OUTPUTS = 64
"""The most output channels whose weights fit in a thread's registers."""


@dataclass
class StemArguments:
    """A kernel's arguments. They mirror the structure of this name in stem.cu."""

    bordered: Tensor
    weights: Tensor
    bias: Tensor | None
    output: Tensor
    moments: Tensor | None
    X: int
    Y: int
    Z: int


@dataclass(frozen=True)
class Stem:
    """A variant of the kernel."""

    outputs: int

    def __str__(self) -> str:
        return "stem kernel"

    @property
    def program(self) -> Program:
        shared_bytes = THREADS // 32 * 2 * self.outputs * 4
        return Program(SOURCES / "stem.cu", (StemArguments,), (("OUTPUTS", self.outputs),), shared_bytes)

    def load(self, problem: Problem, device: torch.device) -> "StemConvolution":
        return StemConvolution(self, device)


def variants(problem: Problem) -> list[Stem]:
    """The variant that solves the problem, if there is one."""
    plain = problem == Problem(SAME, problem.size, (1,), problem.outputs, bias=problem.bias)
    return [Stem(problem.outputs)] if plain and problem.outputs % 16 == 0 and problem.outputs <= MAX_OUTPUTS else []


class StemConvolution:
    """A variant's kernel, loaded on a GPU."""

    def __init__(self, stem: Stem, device: torch.device) -> None:
        self._outputs = stem.outputs
        self._shared_bytes = stem.program.shared_bytes
        self._kernel = launch.load(stem.program, "convolve", device)
        self._elementwise = ElementwiseKernels(device)
        self._grid = [4 * launch.multiprocessors(device)]

    def pack(self, weights: Filter) -> Filter:
        return Filter(weights.weight.half().contiguous(), float_bias(weights))

    def __call__(
        self,
        operands: Sequence[Operand],
        packed: Filter,
        residual: Tensor | None = None,
        moments: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if residual is not None:  # A first convolution seldom has one, so it costs a pass.
            return self._elementwise.add(self(operands, packed), residual, moments, out)
        image = operands[0].values[..., 0]
        if out is None:
            out = packed.weight.new_empty(*image.shape, self._outputs)
        bordered = image.new_zeros([size + 2 for size in image.shape], dtype=torch.float32)
        bordered[1:-1, 1:-1, 1:-1] = image
        arguments = StemArguments(bordered, packed.weight, packed.bias, out, moments, *image.shape)
        self._kernel(self._grid, THREADS, self._shared_bytes, arguments)
        return out

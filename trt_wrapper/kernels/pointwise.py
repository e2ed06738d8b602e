"""The convolution of pointwise.cu: 1x1x1, or transposed 2x2x2 of stride 2, on sm_75 and later."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from . import launch
from .convolution import POINTWISE, POINTWISE_UP, Filter, Problem, float_bias
from .nvrtc import SOURCES, Program
from .operands import AFFINE_BYTES, Input, Operand

THREADS = 128
BLOCK_VOXELS = 128
MAX_INPUTS = 2048
MAX_COLUMNS = 64
PLANAR_BITS = {None: 0, torch.float16: 16, torch.float32: 32}


@dataclass
class PointwiseArguments:
    """A kernel's arguments. They mirror the structure of this name in pointwise.cu."""

    input: Input
    weights: Tensor
    bias: Tensor | None
    residual: Tensor | None
    output: Tensor
    moments: Tensor | None
    X: int
    Y: int
    Z: int
    out_channels: int
    groups: int


@dataclass(frozen=True)
class Pointwise:
    """A variant of the kernel. The top of pointwise.cu explains its fields."""

    columns: int
    upsamples: bool
    planar_bits: int

    def __str__(self) -> str:
        return f"pointwise kernel of {self.columns} columns"

    def shared_bytes(self, inputs: int) -> int:
        return THREADS // 32 * 2 * self.columns * 4 + AFFINE_BYTES * inputs

    @property
    def program(self) -> Program:
        constants = {"COLUMNS": self.columns, "UPSAMPLES": int(self.upsamples), "PLANAR_BITS": self.planar_bits}
        return Program(
            SOURCES / "pointwise.cu", (PointwiseArguments,), tuple(constants.items()), self.shared_bytes(MAX_INPUTS)
        )

    def load(self, problem: Problem, device: torch.device) -> "PointwiseConvolution":
        return PointwiseConvolution(self, problem, device)


def variants(problem: Problem) -> list[Pointwise]:
    """The variants that can solve the problem, and are worth timing."""
    upsamples = problem.geometry == POINTWISE_UP
    if not (upsamples or problem.geometry == POINTWISE) or problem.head:
        return []
    if any(channels % 16 for channels in problem.inputs) or sum(problem.inputs) > MAX_INPUTS:
        return []
    if problem.planar is not None:  # Any number of classes: the last group's spare columns are not stored.
        if upsamples or problem.planar not in PLANAR_BITS:
            return []
        groups = math.ceil(problem.outputs / MAX_COLUMNS)
        return [Pointwise(16 * math.ceil(problem.outputs / groups / 16), False, PLANAR_BITS[problem.planar])]
    if problem.outputs % 16:
        return []
    all_columns = 8 * problem.outputs if upsamples else problem.outputs
    widest = next(columns for columns in range(MAX_COLUMNS, 0, -16) if all_columns % columns == 0)
    widths = (widest, widest // 2) if widest == MAX_COLUMNS else (widest,)  # Half as many leave room for more blocks.
    return [Pointwise(columns, upsamples, 0) for columns in widths]


class PointwiseConvolution:
    """A variant's kernel, loaded on a GPU, with its grid for one problem."""

    def __init__(self, variant: Pointwise, problem: Problem, device: torch.device) -> None:
        self._variant = variant
        self._problem = problem
        self._kernel = launch.load(variant.program, "convolve", device)
        self._corners = 8 if variant.upsamples else 1
        self._groups = math.ceil(self._corners * problem.outputs / variant.columns)
        enough = math.ceil(12 * launch.multiprocessors(device) / self._groups)
        self._grid = [self._groups * min(math.ceil(math.prod(problem.size) / BLOCK_VOXELS), enough)]

    def pack(self, weights: Filter) -> Filter:
        if self._variant.upsamples:
            matrix = rearrange(weights.weight.half(), "input output x y z -> (x y z output) input")
        else:
            matrix = weights.weight.half().flatten(1)
        spare = self._groups * self._variant.columns - len(matrix)
        bias = float_bias(weights)
        if bias is not None:
            bias = functional.pad(bias.repeat(self._corners), (0, spare))
        # A lane is (quarter pair run_of_inputs). The outputs are shuffled as `channel_of` in common.cuh says.
        packed = rearrange(
            functional.pad(matrix, (0, 0, 0, spare)),
            "(group run quarter block pair) (chunk run_of_inputs input)"
            " -> group chunk run quarter pair run_of_inputs block input",
            group=self._groups,
            quarter=4,
            block=2,
            pair=2,
            run_of_inputs=4,
            input=4,
        )
        return Filter(packed.contiguous(), bias)

    def __call__(
        self,
        operands: Sequence[Operand],
        packed: Filter,
        residual: Tensor | None = None,
        moments: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        problem = self._problem
        if out is None and problem.planar is not None:
            out = packed.weight.new_empty(problem.outputs, *problem.size, dtype=problem.planar)
        elif out is None:
            out = packed.weight.new_empty(*problem.output_size, problem.outputs)
        x, y, z = problem.size
        arguments = PointwiseArguments(
            Input.of(*operands),
            packed.weight,
            packed.bias,
            residual,
            out,
            moments,
            x,
            y,
            z,
            problem.outputs,
            self._groups,
        )
        self._kernel(self._grid, THREADS, self._variant.shared_bytes(sum(problem.inputs)), arguments)
        return out

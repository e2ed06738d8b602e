"""The convolution of marching.cu: 3x3x3 of stride 1, for up to 96 input channels, on Hopper."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from einops import rearrange
from torch import Tensor

from . import launch
from .convolution import SAME, Filter, Problem
from .nvrtc import SOURCES, Program
from .operands import AFFINE_BYTES, Input, Operand

TILE_Y, TILE_Z = 8, 16
THREADS = 384
STAGES = 3
MAX_INPUTS = 96
MAX_SHARED_BYTES = 227 * 1024
MAX_STRETCHES = 8
"""Into how many lengths, each with a block of its own, the march along X may be cut."""
STRETCH_COST = 4
"""What a block pays for its weights and its halo along X, in the time of as many planes."""


@dataclass
class MarchingArguments:
    """A kernel's arguments. They mirror the structure of this name in marching.cu."""

    input: Input
    weights: Tensor
    residual: Tensor | None
    output: Tensor
    moments: Tensor | None
    head_weights: Tensor | None
    head_bias: Tensor | None
    X: int
    Y: int
    Z: int
    block_planes: int


@dataclass(frozen=True)
class March:
    """A variant of the kernel."""

    inputs: int
    outputs: int
    group: int
    """The outputs of one block, which holds all their weights in shared memory."""
    head: bool
    winograd: bool = False

    def __str__(self) -> str:
        return "marching kernel with Winograd" if self.winograd else "marching kernel"

    @property
    def shared_bytes(self) -> int:
        """The shared memory for weights, stages, barriers and the norm. The kernel checks it."""
        cells = self.inputs // 8
        weight_cells = 9 * cells * (4 if self.winograd else 3) * self.group
        stage_cells = cells * ((TILE_Y + 2) * (TILE_Z + 2) + 1)
        return 16 * (weight_cells + STAGES * (stage_cells + 1)) + AFFINE_BYTES * self.inputs

    @property
    def program(self) -> Program:
        constants = {
            "INPUTS": self.inputs,
            "OUTPUTS": self.outputs,
            "GROUP": self.group,
            "HEAD": int(self.head),
            "WINOGRAD": int(self.winograd),
            "SHARED_BYTES": self.shared_bytes,
        }
        return Program(
            SOURCES / "marching.cu", (MarchingArguments,), tuple(constants.items()), self.shared_bytes, hopper=True
        )

    def load(self, problem: Problem, device: torch.device) -> "MarchingConvolution":
        return MarchingConvolution(self, problem, device)


def variants(problem: Problem) -> list[March]:
    """The variants that can solve the problem, and are worth timing."""
    inputs, outputs = sum(problem.inputs), problem.outputs
    if problem.geometry != SAME or problem.bias or problem.prelu or problem.planar:
        return []
    if inputs > MAX_INPUTS or inputs % 16 or outputs % 16 or any(channels % 8 for channels in problem.inputs):
        return []
    marches = [March(inputs, outputs, group, problem.head) for group in (48, 32, 24, 16) if outputs % group == 0]
    march = next(march for march in marches if march.shared_bytes <= MAX_SHARED_BYTES)
    if problem.head and march.group != outputs:
        return []
    # Winograd's products are only `group` columns wide, and its producer holds three planes of the input in registers.
    if march.group == 48 and inputs <= 48:
        return [march, replace(march, winograd=True)]
    return [march]


class MarchingConvolution:
    """A variant's kernel, loaded on a GPU, with its grid for one problem."""

    def __init__(self, march: March, problem: Problem, device: torch.device) -> None:
        self._march = march
        self._size = problem.size
        self._kernel = launch.load(march.program, "convolve", device)
        x, y, z = problem.size
        groups = march.outputs // march.group
        tiles = math.ceil(y / TILE_Y) * math.ceil(z / TILE_Z)

        def duration(stretches: int) -> float:
            waves = math.ceil(groups * tiles * stretches / launch.multiprocessors(device))
            return waves * (x / stretches + STRETCH_COST)

        self._block_planes = math.ceil(x / min(range(1, MAX_STRETCHES + 1), key=duration))
        self._grid = (groups, tiles, math.ceil(x / self._block_planes))

    def pack(self, weights: Filter) -> Filter:
        march = self._march
        weight = weights.weight.half()
        if march.winograd:
            g0, g1, g2 = weight.float().unbind(2)
            weight = torch.stack([(g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g0, g2], dim=2).half()
        # The outputs are shuffled as `channel_of` in common.cuh says, where the group has whole runs.
        packed = rearrange(
            weight,
            "(group strip quarter block pair) (cell input) x y z -> group y z cell x strip block quarter pair input",
            group=march.outputs // march.group,
            quarter=4,
            block=1 if march.group % 16 else 2,
            pair=2,
            input=8,
        )
        head = weights.head
        if head is not None:
            assert head.bias is not None
            head = Filter(head.weight.half().contiguous(), head.bias.half().contiguous())
        return Filter(packed.contiguous(), head=head)

    def __call__(
        self,
        operands: Sequence[Operand],
        packed: Filter,
        residual: Tensor | None = None,
        moments: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            out = packed.weight.new_empty(*self._size, self._march.outputs)
        x, y, z = self._size
        arguments = MarchingArguments(
            input=Input.of(*operands),
            weights=packed.weight,
            residual=residual,
            output=out,
            moments=moments,
            head_weights=packed.head.weight if packed.head else None,
            head_bias=packed.head.bias if packed.head else None,
            X=x,
            Y=y,
            Z=z,
            block_planes=self._block_planes,
        )
        self._kernel(self._grid, THREADS, self._march.shared_bytes, arguments)
        return out

"""The convolution of tiled.cu: 3x3x3, of stride 1 or 2 or transposed, on sm_80 and later."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from . import launch
from .convolution import DOWN, SAME, UP, Filter, Geometry, Problem, float_bias
from .elementwise import ElementwiseKernels
from .nvrtc import SOURCES, Program
from .operands import AFFINE_BYTES, Input, Operand

KINDS = (SAME, DOWN, UP)
"""The geometries that the kernel computes, in the order of its constant KIND."""
THREADS = 128
WEIGHT_SLOTS = 4
MAX_INPUTS = {SAME: 1024, DOWN: 768, UP: 1024}
"""How many channels' norms fit in shared memory beside the halos."""
LEAST_SHARED_BYTES = 98 * 1024
"""The shared memory that a block may ask for on sm_86, sm_89 and sm_120, where the compiler adds up to 1 KiB."""

_STRIDED_TAPS = ((0, 0), (0, 2), (2, 0), (2, 2), (0, 1), (2, 1), (1, 0), (1, 2), (1, 1))
TAP_ORDER = {
    SAME: tuple((y, z) for y in range(3) for z in range(3)),
    DOWN: _STRIDED_TAPS,
    UP: tuple((2 - y, 2 - z) for y, z in _STRIDED_TAPS),
}
"""The (y, z) tap of each step. With stride 2, taps that read the same voxels of the input follow one another."""


@dataclass
class TiledArguments:
    """A kernel's arguments. They mirror the structure of this name in tiled.cu."""

    input: Input
    weights: Tensor
    bias: Tensor | None
    residual: Tensor | None
    output: Tensor
    moments: Tensor | None
    partial: Tensor | None
    X: int
    Y: int
    Z: int
    out_X: int
    out_Y: int
    out_Z: int
    out_channels: int


@dataclass(frozen=True)
class Tile:
    """A variant of the kernel, by what one block makes: `planes` x 8 x 8 voxels of `columns` channels."""

    kind: Geometry
    columns: int
    planes: int
    hopper: bool
    bias: bool
    pairs: bool = False
    """For a transposed convolution, whether the columns are those of two neighbouring voxels."""

    def __str__(self) -> str:
        instruction = "wgmma" if self.hopper else "mma.sync"
        return f"{instruction} tiles of {self.planes}x8x8x{self.columns}{' in pairs' if self.pairs else ''}"

    @property
    def fixed_bytes(self) -> int:
        """The shared memory for weights and halos. The kernel checks it."""
        planes = {SAME: self.planes + 2, DOWN: 2 * self.planes + 1, UP: self.planes // 2 + 1}[self.kind]
        side = 10 if self.kind == SAME else 9
        halo_cells = 2 * ((planes * side * side + 3) // 8 * 8 + 4)  # Padded as HALO_CELLS is in tiled.cu.
        halo_slots = 2 + KINDS.index(self.kind)
        return 16 * (WEIGHT_SLOTS * 3 * 2 * self.columns + halo_slots * halo_cells)

    @property
    def program(self) -> Program:
        constants: dict[str, int | str] = {
            "KIND": KINDS.index(self.kind),
            "COLUMNS": self.columns,
            "TILE_X": self.planes,
            "HOPPER": int(self.hopper),
            "BIAS": int(self.bias),
            "PAIRS": int(self.pairs),
            "TAP_ORDER": "{" + ", ".join(f"{{{y}, {z}}}" for y, z in TAP_ORDER[self.kind]) + "}",
            "FIXED_BYTES": self.fixed_bytes,
        }
        shared_bytes = self.fixed_bytes + AFFINE_BYTES * MAX_INPUTS[self.kind]
        return Program(
            SOURCES / "tiled.cu", (TiledArguments,), tuple(constants.items()), shared_bytes, (8, 0), self.hopper
        )

    def load(self, problem: Problem, device: torch.device) -> "TiledConvolution":
        return TiledConvolution(self, problem, device)


def variants(problem: Problem, hopper: bool) -> list[Tile]:
    """The tiles that can solve the problem, and are worth timing."""
    kind = problem.geometry
    outputs = problem.outputs
    if kind not in KINDS or problem.head or problem.planar or outputs % 16 or sum(problem.inputs) > MAX_INPUTS[kind]:
        return []
    can_pad = len(problem.inputs) == 1 and not problem.normalises
    if not can_pad and any(channels % 16 for channels in problem.inputs):
        return []
    columns = next(columns for columns in (96, 64, 48, 32, 16) if outputs % columns == 0)
    widest = Tile(kind, columns, 4, hopper, problem.bias)
    tiles = [widest]
    if widest.columns > 48 and not hopper:
        tiles.append(replace(widest, columns=widest.columns // 2))
    if widest.columns == outputs <= 48 and kind == UP:
        tiles.append(replace(widest, columns=2 * outputs, pairs=True))
    return [tile for tile in tiles if hopper or tile.program.shared_bytes <= LEAST_SHARED_BYTES]


class TiledConvolution:
    """A tile's kernel, loaded on a GPU, with its grid for one problem."""

    def __init__(self, tile: Tile, problem: Problem, device: torch.device) -> None:
        self._tile = tile
        self._problem = problem
        self._kernel = launch.load(tile.program, "convolve", device)
        self._elementwise = ElementwiseKernels(device)
        self._missing_inputs = -sum(problem.inputs) % 16  # A network's few input channels are padded with zeros.
        inputs = sum(problem.inputs) + self._missing_inputs

        x, y, z = problem.output_size
        spread = 2 if tile.kind == UP else 1
        tiles = math.ceil(x / tile.planes) * math.ceil(y / (8 * spread)) * math.ceil(z / (8 * spread))
        blocks = tiles * spread**2 * problem.outputs // tile.columns
        # Coarse levels have too few tiles to fill the GPU, so their input channels are shared out among blocks too.
        most_slices = max(2 * launch.multiprocessors(device) // blocks, 1)
        slices = max(n for n in range(1, most_slices + 1) if inputs // 16 % n == 0)
        self._grid = (blocks, slices)
        self._shared_bytes = tile.fixed_bytes + (AFFINE_BYTES * inputs // slices if problem.normalises else 0)
        self._out_shape = (x, y, z // 2, 2 * problem.outputs) if tile.pairs else (x, y, z, problem.outputs)

    def pack(self, weights: Filter) -> Filter:
        tile = self._tile
        weight = weights.weight.half()
        bias = float_bias(weights)
        if tile.kind == UP:
            weight = weight.transpose(0, 1)
        if self._missing_inputs:
            weight = functional.pad(weight, (0, 0) * 3 + (0, self._missing_inputs))
        if tile.pairs:  # The even voxel has one tap along Z, which takes the input of the odd one's last.
            weight = torch.cat([functional.pad(weight[..., 1:2], (2, 0)), weight])
            bias = None if bias is None else bias.repeat(2)
        steps = torch.stack([weight[..., y, z] for y, z in TAP_ORDER[tile.kind]])
        # The outputs are shuffled as `channel_of` in common.cuh says.
        packed = rearrange(
            steps,
            "step (group run quarter block pair) (chunk cell input) x"
            " -> group chunk step x cell run block quarter pair input",
            run=tile.columns // 16,
            quarter=4,
            block=2,
            pair=2,
            cell=2,
            input=8,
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
        _, slices = self._grid
        if self._missing_inputs:
            operands = [Operand(functional.pad(operands[0].values.half(), (0, self._missing_inputs)))]
        if out is None:
            out = packed.weight.new_empty(*problem.output_size, problem.outputs)
        partial = out.new_empty(slices, *out.shape, dtype=torch.float32) if slices > 1 else None
        tensors = packed.weight, packed.bias, residual, out, moments, partial
        x, y, z = problem.size
        arguments = TiledArguments(Input.of(*operands), *tensors, x, y, z, *self._out_shape)
        self._kernel(self._grid, THREADS, self._shared_bytes, arguments)
        if partial is not None:
            self._elementwise.add_slices(partial, residual, moments, out)
        return out

"""The convolution of `tiled.cu`: all three kinds, at multiples of 48 channels, on sm_80 and later."""

import math
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from . import launch
from .nvrtc import Program
from .passes import Sums
from .values import Kind, Norm, channels_of, size_after

THREADS, MAX_CHANNELS = 128, 768
LEAST_SHARED_BYTES = 99 * 1024
"""What a block may have on sm_86, sm_89 and sm_120."""
# The taps of the YZ plane, as 3 * y + z, in the order of the kernel's steps.
_STEPS = {"same": range(9), "down": (0, 2, 6, 8, 3, 5, 4, 1, 7), "up": (8, 6, 2, 0, 5, 3, 4, 7, 1)}


@dataclass(frozen=True)
class Tile:
    """What one block makes: `planes` x 8 x 8 voxels of `columns` channels."""

    kind: Kind
    columns: int
    planes: int
    hopper: bool
    pairs: bool = False
    """Going up, whether the columns are those of two neighbouring voxels."""

    def __str__(self) -> str:
        instruction, pairs = "wgmma" if self.hopper else "mma.sync", " in pairs" if self.pairs else ""
        return f"{instruction} tiles of {self.planes}x8x8x{self.columns}{pairs}"

    @property
    def fixed_bytes(self) -> int:
        """Shared memory, but for the norm's table."""
        planes = {"same": self.planes + 2, "down": 2 * self.planes + 1, "up": self.planes // 2 + 1}[self.kind]
        chunk = (planes * (100 if self.kind == "same" else 81) + 3) // 8 * 8 + 4
        return 16 * (4 * 6 * self.columns + (2 + get_args(Kind).index(self.kind)) * 2 * chunk)

    @property
    def program(self) -> Program:
        constants = {"KIND": get_args(Kind).index(self.kind), "N": self.columns, "TX": self.planes}
        constants |= {"HOPPER": int(self.hopper), "PAIRS": int(self.pairs), "FIXED_BYTES": self.fixed_bytes}
        table_bytes = 8 * MAX_CHANNELS * (self.kind == "same")
        return Program("tiled", tuple(constants.items()), self.fixed_bytes + table_bytes, (8, 0), self.hopper)


def tiles_for(kind: Kind, inputs: int, outputs: int, hopper: bool) -> list[Tile]:
    """The tiles that are worth timing."""
    if inputs % 16 or outputs % 48 or inputs > MAX_CHANNELS:
        return []
    narrow, wide = Tile(kind, 48, 4, hopper), Tile(kind, 96, 4, hopper)
    if kind == "up" and outputs % 96:
        return [narrow, replace(wide, pairs=True)]
    if outputs % 96 or (not hopper and wide.program.shared_bytes > LEAST_SHARED_BYTES):
        return [narrow]
    return [wide] if hopper else [narrow, wide]


class Tiled:
    def __init__(self, tile: Tile, weight: Tensor) -> None:
        self._tile, self._kernel = tile, launch.load(tile.program, "convolve", weight.device)
        self._sums, self._processors = Sums(weight.device), launch.processors(weight.device)
        inputs, self._outputs = channels_of(tile.kind, weight)
        weight = weight.transpose(0, 1) if tile.kind == "up" else weight
        if tile.pairs:  # The even voxel has one tap along Z, which takes the input of the odd one's last.
            weight = torch.cat([functional.pad(weight[..., 1:2], (2, 0)), weight])
        # The kernel's order: group, 16 inputs, step, X tap, cell of inputs, column, input. The tensor cores give a
        # thread two adjacent columns of every eight, so columns are shuffled for it to store four.
        split = weight.reshape(-1, tile.columns // 16, 4, 2, 2, inputs // 16, 2, 8, 3, 9)
        steps = [split[..., step].permute(0, 5, 8, 6, 1, 3, 2, 4, 7) for step in _STEPS[tile.kind]]
        self._weights = torch.stack(steps, dim=2).contiguous()

    def __call__(self, x: Tensor, norm: Norm, skip: Tensor | None, moments: Tensor | None) -> Tensor:
        tile, size = self._tile, size_after(self._tile.kind, x.shape[:3])
        out = x.new_empty(*size, self._outputs) if skip is None else skip
        spread = 2 if tile.kind == "up" else 1
        tiles = math.ceil(size[0] / tile.planes) * math.prod(math.ceil(n / (8 * spread)) for n in size[1:])
        blocks = tiles * spread**2 * self._outputs // tile.columns
        shape = out.view(*size[:2], -1, self._outputs << tile.pairs).shape
        slices = self._slices(blocks, x.shape[3] // 16)
        partial = x.new_empty(slices, *out.shape, dtype=torch.float32) if slices > 1 else None
        shared_bytes = tile.fixed_bytes + (0 if norm.moments is None else 8 * x.shape[3] // slices)
        tensors = (x, self._weights, skip if partial is None else None, out, moments, partial)
        self._kernel((blocks, slices), THREADS, shared_bytes, *norm.fields, *tensors, *x.shape, *shape)
        if partial is not None:
            self._sums.add_slices(partial, skip, out, moments)
        return out

    def _slices(self, blocks: int, chunks: int) -> int:
        """Coarse levels have too few tiles to fill the GPU, so their input channels are shared out among blocks too."""
        return max(
            n for n in range(1, chunks + 1) if chunks % n == 0 and (n == 1 or blocks * n <= 2 * self._processors)
        )

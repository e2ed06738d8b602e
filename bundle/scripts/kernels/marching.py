"""The convolution of `marching.cu`: stride 1 at 48 or 96 channels, on Hopper."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from . import launch
from .nvrtc import Program
from .values import Norm

GROUPS = {48: 48, 96: 24}
"""For each channel count that the kernel serves, how many outputs' weights fit in one block's shared memory."""
TILE, THREADS, SHARED_BYTES = (8, 16), 384, 224 * 1024


@dataclass(frozen=True)
class March:
    channels: int
    winograd: bool
    head: bool
    """Whether a 1x1x1 convolution follows, in place of the moments."""

    def __str__(self) -> str:
        return "marching kernel" + " with Winograd" * self.winograd

    @property
    def program(self) -> Program:
        constants = {"C": self.channels, "G": GROUPS[self.channels], "SHARED_BYTES": SHARED_BYTES}
        constants |= {"WINOGRAD": int(self.winograd), "HEAD": int(self.head)}
        return Program("marching", tuple(constants.items()), SHARED_BYTES, hopper=True)


def marches_for(channels: int, head: bool = False) -> list[March]:
    """The variants that are worth timing."""
    if GROUPS.get(channels) == channels:
        return [March(channels, winograd, head) for winograd in (False, True)]
    return [March(channels, False, False)] if channels in GROUPS and not head else []


class Marching:
    def __init__(self, march: March, weight: Tensor, *head: Tensor) -> None:
        channels, self._head = march.channels, head or (None, None)
        self._kernel = launch.load(march.program, "convolve", weight.device)
        self._groups, run = channels // GROUPS[channels], 1 if GROUPS[channels] % 16 else 2
        if march.winograd:
            g0, g1, g2 = weight.float().unbind(2)
            weight = torch.stack([(g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g0, g2], dim=2).half()
        # The kernel's order: group, Y tap, Z tap, cell of inputs, X tap, column, input. The tensor cores give a thread
        # two adjacent columns of every eight, so columns are shuffled for it to store four.
        columns = weight.view(self._groups, -1, 4, run, 2, channels // 8, 8, *weight.shape[2:])
        self._weights = columns.permute(0, 8, 9, 5, 7, 1, 3, 2, 4, 6).contiguous()

    def __call__(self, x: Tensor, norm: Norm, skip: Tensor | None, moments: Tensor | None) -> Tensor:
        planes, rows, columns, _ = x.shape
        tiles, processors = math.ceil(rows / TILE[0]) * math.ceil(columns / TILE[1]), launch.processors(x.device)
        # Cutting X fills more of the chip, but each stretch costs its weights and two planes of halo.
        cuts = min(range(1, 9), key=lambda n: math.ceil(self._groups * tiles * n / processors) * (planes / n + 4))
        stretch = math.ceil(planes / cuts)
        grid, out = (self._groups, tiles, math.ceil(planes / stretch)), torch.empty_like(x) if skip is None else skip
        tensors = (x, self._weights, skip, out, moments, *self._head)
        self._kernel(grid, THREADS, SHARED_BYTES, *norm.fields, *tensors, planes, rows, columns, stretch)
        return out

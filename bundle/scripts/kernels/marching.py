"""The convolution of `marching.cu`: stride 1 at 48 or 96 channels, on Hopper."""

import math

import torch
from torch import Tensor

from . import launch
from .nvrtc import Program
from .values import Norm

GROUPS = {48: 48, 96: 24}
"""For each channel count that the kernel serves, how many outputs' weights fit in one block's shared memory."""
TILE, THREADS, SHARED_BYTES = (8, 16), 384, 224 * 1024


def program(channels: int, head: bool = False) -> Program:
    constants = (("C", channels), ("G", GROUPS[channels]), ("HEAD", int(head)), ("SHARED_BYTES", SHARED_BYTES))
    return Program("marching", constants, SHARED_BYTES, hopper=True)


class Marching:
    """At 48 channels, `head` may be the weight and bias of a 1x1x1 convolution that follows, in place of moments."""

    def __init__(self, weight: Tensor, *head: Tensor) -> None:
        channels, self._head = len(weight), head or (None, None)
        self._kernel = launch.load(program(channels, bool(head)), "convolve", weight.device)
        self._groups, run = channels // GROUPS[channels], 1 if GROUPS[channels] % 16 else 2
        # The kernel's order: group, Y tap, Z tap, cell of inputs, X tap, column, input. The tensor cores give a thread
        # two adjacent columns of every eight, so columns are shuffled for it to store four.
        columns = weight.view(self._groups, -1, 4, run, 2, channels // 8, 8, 3, 3, 3)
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

"""The 26-connected pieces of a mask, on the mask's own device."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_JUMPS_AT_ONCE = 4


class Pieces:
    """Works on runs along the last axis, of which a mask has far fewer than voxels.

    A piece is named by its first run, so names rise in raster order, as scikit-image's labels do.
    """

    def __init__(self, mask: Tensor) -> None:
        # A border keeps runs and their neighbours from wrapping round in the flat tensor.
        bordered = functional.pad(mask, (1, 1) * 3).contiguous()
        self._shape, self._strides = bordered.shape, bordered.stride()
        flat = bordered.view(-1)
        changes = (flat[1:] != flat[:-1]).nonzero()[:, 0] + 1
        self._starts, self._stops = changes[0::2].contiguous(), changes[1::2]
        self._names = self._join()

    def at(self, points: Sequence[Sequence[float]], margin: int = 0) -> Tensor:
        """The mask of one piece for each point: the last of those nearest to it, if any lies within `margin` voxels."""
        count, sizes = len(self._starts), np.array(self._shape) - 2
        steps = self._starts.new_zeros(self._shape.numel(), dtype=torch.int8)
        if count and points:
            offsets = np.array(list(itertools.product(range(-margin, margin + 1), repeat=3)))
            centres = np.minimum(np.rint(points).astype(np.int64), sizes - 1)
            places = ((centres[:, None] + offsets).clip(0, sizes - 1) + 1) @ self._strides
            nearness = np.broadcast_to(count * (margin - np.abs(offsets).max(1)), places.shape)
            table = torch.from_numpy(np.stack([places, nearness])).to(steps.device)
            runs, found = self._runs(table[0], slack=0)
            best = torch.where(found, table[1] + self._names[runs], -1).amax(1)
            chosen = (self._names[:, None] == torch.where(best < 0, -1, best % count)).any(1).to(torch.int8)
            steps[self._starts], steps[self._stops] = chosen, -chosen
        return steps.cumsum(0, dtype=torch.int8).view(self._shape)[1:-1, 1:-1, 1:-1].bool()

    def _runs(self, places: Tensor, slack: int) -> tuple[Tensor, Tensor]:
        """The last run that starts at or before each place, and whether it comes within `slack` of it."""
        runs = torch.searchsorted(self._starts, places, right=True) - 1
        return runs, (runs >= 0) & (self._stops[runs] + slack > places)

    def _join(self) -> Tensor:
        names = torch.arange(len(self._starts), device=self._starts.device)
        # Of two runs that touch, the one that starts first reaches the other's start, or the voxel before it.
        lines = [i * self._strides[0] + j * self._strides[1] for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        runs, touch = self._runs(self._starts[:, None] + self._starts.new_tensor(lines), slack=1)
        # Each pick by a mask, and each comparison, waits for the device. So there are few of them.
        first, line = touch.nonzero(as_tuple=True)
        second = runs[first, line]
        while len(first):
            names.scatter_reduce_(0, torch.maximum(first, second), torch.minimum(first, second), "amin")
            while True:
                for _ in range(_JUMPS_AT_ONCE):
                    before, names = names, names[names]
                if torch.equal(before, names):
                    break
            first, second = names[first], names[second]
            apart = (first != second).nonzero()[:, 0]
            first, second = first[apart], second[apart]
        return names

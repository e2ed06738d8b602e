"""The 26-connected pieces of a mask, on the mask's own device."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional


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

    def at(self, point: Sequence[float], margin: int = 0) -> int | None:
        """The last piece within `margin` voxels of a point, trying the smallest margin first."""
        if not len(self._starts):
            return None
        sizes = [size - 2 for size in self._shape]
        centre = [min(round(value), size - 1) for value, size in zip(point, sizes, strict=True)]
        for reach in range(margin + 1):
            spans = [range(max(c - reach, 0), min(c + reach + 1, size)) for c, size in zip(centre, sizes, strict=True)]
            voxels = torch.tensor(list(itertools.product(*spans)))
            places = ((voxels + 1) @ torch.tensor(self._strides)).to(self._starts.device)
            runs, found = self._runs(places, slack=0)
            if (name := int(torch.where(found, self._names[runs], -1).max())) >= 0:
                return name
        return None

    def mask(self, names: Iterable[int | None]) -> Tensor:
        wanted = self._names.new_tensor([name for name in names if name is not None])
        chosen = torch.isin(self._names, wanted).to(torch.int8)
        steps = chosen.new_zeros(self._shape.numel())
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
        first, second = names[:, None].expand_as(runs)[touch], runs[touch]
        while len(first):
            names.scatter_reduce_(0, torch.maximum(first, second), torch.minimum(first, second), "amin")
            while not torch.equal(roots := names[names], names):
                names = roots
            first, second = names[first], names[second]
            apart = first != second
            first, second = first[apart], second[apart]
        return names

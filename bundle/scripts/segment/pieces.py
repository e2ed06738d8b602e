"""The 26-connected components ("pieces") of masks, found on the masks' own device."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_JUMPS_PER_CHECK = 4
"""Pointer jumps between two tests for convergence, each of which waits for the device."""


class MaskPieces:
    """The connected pieces of a batch of masks, (N, X, Y, Z). A batch launches no more kernels than one mask does.

    It works on runs of voxels along the last axis, of which a mask has far fewer than voxels. A piece's label is the
    index of its first run, so labels rise in raster order, as scikit-image's do.
    """

    def __init__(self, masks: Tensor) -> None:
        # A border keeps runs and their neighbours from wrapping round in the flat tensor.
        bordered = functional.pad(masks, (1, 1) * 3).contiguous()
        self._shape = bordered.shape
        self._strides = bordered.stride()
        flat = bordered.view(-1)
        edges = (flat[1:] != flat[:-1]).nonzero()[:, 0] + 1
        self._starts = edges[0::2].contiguous()
        self._stops = edges[1::2]
        self._labels = self._label_runs()

    def at(self, points: Sequence[Sequence[Sequence[float]]], margin: int = 0) -> Tensor:
        """The masks with only the pieces under `points`, which holds a list of (x, y, z) for each mask.

        A point that lies on no piece takes the nearest within `margin` voxels, and of several the last.
        """
        steps = self._starts.new_zeros(self._shape.numel(), dtype=torch.int8)
        if len(self._starts) and any(points):
            wanted = self._labels_near(points, margin)
            chosen = (self._labels[:, None] == wanted).any(1).to(torch.int8)
            steps[self._starts] = chosen
            steps[self._stops] = -chosen
        return steps.cumsum(0, dtype=torch.int8).view(self._shape)[:, 1:-1, 1:-1, 1:-1].bool()

    def _labels_near(self, points: Sequence[Sequence[Sequence[float]]], margin: int) -> Tensor:
        """For each point, the label of the nearest piece within `margin` voxels, or -1."""
        count = len(self._starts)
        last_voxel = np.array(self._shape[1:]) - 3
        masks = np.array([index for index, own in enumerate(points) for _ in own])
        centres = np.minimum(np.rint([point for own in points for point in own]).astype(np.int64), last_voxel)
        offsets = np.array(list(itertools.product(range(-margin, margin + 1), repeat=3)))
        neighbours = (centres[:, None] + offsets).clip(0, last_voxel) + 1
        places = masks[:, None] * self._strides[0] + neighbours @ self._strides[1:]
        # A score orders the candidates by nearness first, and by label second.
        nearness = np.broadcast_to(count * (margin - np.abs(offsets).max(1)), places.shape)
        table = torch.from_numpy(np.stack([places, nearness])).to(self._starts.device)
        runs, found = self._runs_at(table[0], slack=0)
        best = torch.where(found, table[1] + self._labels[runs], -1).amax(1)
        return torch.where(best < 0, -1, best % count)

    def _runs_at(self, places: Tensor, slack: int) -> tuple[Tensor, Tensor]:
        """The last run that starts at or before each flat index, and whether it comes within `slack` of it."""
        runs = torch.searchsorted(self._starts, places, right=True) - 1
        return runs, (runs >= 0) & (self._stops[runs] + slack > places)

    def _label_runs(self) -> Tensor:
        """The label of each run's piece, by a parallel union-find."""
        labels = torch.arange(len(self._starts), device=self._starts.device)
        # Of two runs that touch, the one that starts first reaches the other's start, or the voxel before it.
        _, x_stride, y_stride, _ = self._strides
        lines = [i * x_stride + j * y_stride for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        runs, touches = self._runs_at(self._starts[:, None] + self._starts.new_tensor(lines), slack=1)
        first, line = touches.nonzero(as_tuple=True)
        second = runs[first, line]
        while len(first):
            labels.scatter_reduce_(0, torch.maximum(first, second), torch.minimum(first, second), "amin")
            labels = _roots(labels)
            first, second = labels[first], labels[second]
            apart = (first != second).nonzero()[:, 0]
            first, second = first[apart], second[apart]
        return labels


def _roots(parents: Tensor) -> Tensor:
    """The root of each node in a forest, by pointer jumping."""
    while True:
        for _ in range(_JUMPS_PER_CHECK):
            before = parents
            parents = parents[parents]
        if torch.equal(before, parents):
            return parents

"""Where each label lies, and the connected pieces that it falls into.

Both are worked out on a run-length encoding, since a label map has about a hundred times fewer runs than voxels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..volumes.slabs import Box, slabs_of

_MOST_SAMPLES = 1_500_000
"""The size of a coarse copy: every fourth voxel or so, on each axis of a standard scan."""


class _Runs(NamedTuple):
    """Stretches of one non-zero id along X. Each array has an item for each run; `x`, `y` and `z` are its start."""

    ids: NDArray[Any]
    x: NDArray[np.intp]
    y: NDArray[np.intp]
    z: NDArray[np.intp]
    lengths: NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Pieces:
    """The connected pieces of a label map. Voxels of one id that share a face, an edge or a corner are connected.

    Pieces are numbered from 1, and a piece's number is its index in `class_ids` and `sizes`.
    """

    shape: tuple[int, ...]
    class_ids: NDArray[np.int64]
    sizes: NDArray[np.int64]
    """The number of voxels in each piece."""
    _runs: _Runs
    _piece_of_run: NDArray[np.int32]

    def of(self, class_id: int) -> NDArray[np.intp]:
        """The numbers of one id's pieces, the largest first."""
        own = np.flatnonzero(self.class_ids == class_id)
        return own[np.argsort(-self.sizes[own], kind="stable")]

    @cached_property
    def centres(self) -> NDArray[np.float64]:
        """(pieces + 1, 3): the mean voxel index of each piece, by its number."""
        runs = self._runs
        middles = (runs.x + (runs.lengths - 1) / 2, runs.y, runs.z)
        sums = [np.bincount(self._piece_of_run, middle * runs.lengths, len(self.sizes)) for middle in middles]
        return np.transpose(sums / np.maximum(self.sizes, 1))

    @cached_property
    def numbers(self) -> NDArray[np.int32]:
        """(X, Y, Z): the number of each voxel's piece, or 0 in the background."""
        runs = self._runs
        starts = np.ravel_multi_index((runs.x, runs.y, runs.z), self.shape, order="F")
        # A running sum rises to a run's number where the run starts, and falls back where it ends.
        changes = np.zeros(math.prod(self.shape) + 1, np.int32)
        changes[starts] = self._piece_of_run
        changes[starts + runs.lengths] -= self._piece_of_run
        np.cumsum(changes, dtype=np.int32, out=changes)
        return changes[:-1].reshape(self.shape, order="F")

    def reaches(self, number: int, axis: int, end: int) -> bool:
        """Whether a piece has a voxel in the array's first (`end` 0) or last (`end` -1) plane along an axis."""
        runs = self._runs
        own = self._piece_of_run == number
        first = (runs.x, runs.y, runs.z)[axis][own]
        if end == 0:
            return bool(first.min() == 0)
        stops = first + (runs.lengths[own] if axis == 0 else 1)
        return bool(stops.max() == self.shape[axis])


def find_pieces(labels: NDArray[Any]) -> Pieces:
    """Split every id of an (X, Y, Z) array into its pieces, in one pass. A boolean mask has the id 1.

    `scipy.ndimage.label` would need a pass for each id, which is some fifty times slower on a speckled result.
    """
    columns = [np.concatenate(slabs) for slabs in zip(*_runs_by_slab(labels), strict=True)]
    by_id = np.argsort(columns[0], kind="stable")
    runs = _Runs(*(column[by_id] for column in columns))
    count, piece_of_run = _connected_components(len(by_id), *_touching_runs(runs, labels.shape))

    class_ids = np.zeros(count + 1, np.int64)
    class_ids[piece_of_run] = runs.ids
    sizes = np.bincount(piece_of_run, runs.lengths, count + 1).astype(np.int64)
    return Pieces(labels.shape, class_ids, sizes, runs, piece_of_run)


def coarse_steps(shape: tuple[int, ...], affine: NDArray[np.float64]) -> list[int]:
    """The step on each axis for a copy whose pieces are quick to find, as even in millimetres as it can be."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    steps = [1, 1, 1]
    while math.prod(shape) / math.prod(steps) > _MOST_SAMPLES:
        steps[int(np.argmin(spacing * steps))] += 1
    return steps


def locate_labels(labels: NDArray[Any]) -> dict[int, tuple[int, Box]]:
    """The voxel count and the bounding box of each id in an (X, Y, Z) array of unsigned ids, without the background."""
    counts = np.zeros(int(labels.max()) + 1, np.int64)
    low = np.full((3, len(counts)), max(labels.shape))
    high = np.zeros_like(low)
    for values, x, y, z, lengths in _runs_by_slab(labels):
        ids = values.astype(np.intp)
        np.add.at(counts, ids, lengths)
        for axis, (start, stop) in enumerate([(x, x + lengths), (y, y + 1), (z, z + 1)]):
            np.minimum.at(low[axis], ids, start)
            np.maximum.at(high[axis], ids, stop)
    return {
        class_id: (int(counts[class_id]), tuple(map(slice, low[:, class_id].tolist(), high[:, class_id].tolist())))
        for class_id in np.flatnonzero(counts).tolist()
    }


def _runs_by_slab(labels: NDArray[Any]) -> Iterator[_Runs]:
    """The runs of an (X, Y, Z) array in order of Z, Y and X, a few planes at a time."""
    width, height, _ = labels.shape
    for slab in slabs_of(labels):
        flat = labels[slab].ravel("F")
        begins = np.empty(flat.size, np.bool_)
        np.not_equal(flat[1:], flat[:-1], out=begins[1:])
        begins[::width] = True
        starts = np.flatnonzero(begins)
        lengths = np.diff(starts, append=flat.size)
        filled = flat[starts] != 0
        starts = starts[filled]
        rows, x = np.divmod(starts, width)
        z, y = np.divmod(rows, height)
        yield _Runs(flat[starts], x, y, z + slab[2].start, lengths[filled])


def _touching_runs(runs: _Runs, shape: tuple[int, ...]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The pairs of runs of one id that touch, as two arrays of indices. The runs must be sorted by id, Z, Y and X."""
    # Lay all rows end to end on one line, with gaps, so that a neighbouring row lies at a fixed distance.
    width, height, depth = (size + 1 for size in shape)
    starts = ((runs.ids.astype(np.int64) * depth + runs.z) * height + runs.y) * width + runs.x
    stops = starts + runs.lengths
    earlier = []
    later = []
    for rows_ahead in (1, height - 1, height, height + 1):
        distance = rows_ahead * width
        # Each run touches a range of runs in that row: those from `first` up to `last`, which is left out.
        first = np.searchsorted(stops, starts + distance)
        last = np.searchsorted(starts, stops + distance, side="right")
        counts = last - first
        own = np.repeat(np.arange(len(starts), dtype=np.int32), counts)
        earlier.append(own)
        later.append((np.arange(len(own)) + (last - np.cumsum(counts))[own]).astype(np.int32))
    return np.concatenate(earlier), np.concatenate(later)


def _connected_components(nodes: int, first: NDArray[Any], second: NDArray[Any]) -> tuple[int, NDArray[np.int32]]:
    """The number of a graph's components, and each node's, from 1. Edge i joins the nodes `first[i]` and `second[i]`.

    This is union-find on all edges at once. Importing `scipy.sparse.csgraph` would slow every command by 0.25 s.
    """
    roots = np.arange(nodes)
    while first.size:
        # Hang each tree below the lowest root that an edge joins it to, and then point every node at its new root.
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second, dtype=roots.dtype))
        while not np.array_equal(ancestors := roots[roots], roots):
            roots = ancestors
        first, second = roots[first], roots[second]
        apart = first != second
        first, second = first[apart], second[apart]
    is_root = roots == np.arange(nodes)
    return int(is_root.sum()), np.cumsum(is_root, dtype=np.int32)[roots]

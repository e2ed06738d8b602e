"""Where each label lies, and the connected pieces that it falls into."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cc3d
import numpy as np
from numpy.typing import NDArray

from ..volumes.slabs import SLAB_VOXELS, Box

_MOST_SAMPLES = 1_500_000
"""The size of a coarse copy: every fourth voxel or so, on each axis of a standard scan."""


@dataclass(frozen=True, eq=False)
class Pieces:
    """The connected pieces of a label map. Voxels of one id that share a face, an edge or a corner are connected."""

    numbers: NDArray[Any]
    """(X, Y, Z): the number of each voxel's piece, or 0 in the background."""
    class_ids: NDArray[Any]
    """By number."""
    sizes: NDArray[np.int64]
    """Voxels, by number."""
    centres: NDArray[np.float64]
    """(pieces + 1, 3) mean voxel indices, by number."""

    def of(self, class_id: int) -> NDArray[np.intp]:
        """The numbers of one id's pieces, the largest first."""
        own = np.flatnonzero(self.class_ids == class_id)
        return own[np.argsort(-self.sizes[own], kind="stable")]

    def reaches(self, number: int, axis: int, index: int) -> bool:
        """Whether a piece has a voxel in one plane of the array."""
        return bool((self.numbers[(slice(None),) * axis + (index,)] == number).any())


def find_pieces(labels: NDArray[Any]) -> Pieces:
    """Split every id of an (X, Y, Z) array into its pieces, in one pass. A boolean mask has the id 1."""
    labels = np.asfortranarray(labels)
    numbers, count = cc3d.connected_components(labels, connectivity=26, return_N=True)
    class_ids = np.zeros(count + 1, np.int64)
    sizes = np.zeros(count + 1, np.int64)
    index_sums = np.zeros((3, count + 1))
    for found, (x, y, z), lengths in _runs(numbers):
        class_ids[found] = labels[x, y, z]
        np.add.at(sizes, found, lengths)
        for sums, middles in zip(index_sums, (x + (lengths - 1) / 2, y, z), strict=True):
            np.add.at(sums, found, np.multiply(middles, lengths, dtype=np.float64))
    return Pieces(numbers, class_ids, sizes, (index_sums / np.maximum(sizes, 1)).T)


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
    for ids, (x, y, z), lengths in _runs(labels):
        np.add.at(counts, ids, lengths)
        for axis, (start, stop) in enumerate([(x, x + lengths), (y, y + 1), (z, z + 1)]):
            np.minimum.at(low[axis], ids, start)
            np.maximum.at(high[axis], ids, stop)
    return {
        class_id: (int(counts[class_id]), tuple(map(slice, low[:, class_id].tolist(), high[:, class_id].tolist())))
        for class_id in np.flatnonzero(counts).tolist()
    }


def _runs(labels: NDArray[Any]) -> Iterator[tuple[NDArray[np.intp], tuple[NDArray[np.intp], ...], NDArray[np.intp]]]:
    """Slab by slab, the runs of one non-zero value along X: their values, first voxels (x, y, z) and lengths.

    A label map has about a hundred times fewer runs than voxels.
    """
    width, height, depth = labels.shape
    step = max(SLAB_VOXELS // (width * height), 1)
    for first_plane in range(0, depth, step):
        flat = labels[:, :, first_plane : first_plane + step].ravel("F")
        begins = np.empty(flat.size, np.bool_)
        np.not_equal(flat[1:], flat[:-1], out=begins[1:])
        begins[::width] = True
        starts = np.flatnonzero(begins)
        lengths = np.diff(starts, append=flat.size)
        filled = flat[starts] != 0
        starts, lengths = starts[filled], lengths[filled]
        rows, x = np.divmod(starts, width)
        z, y = np.divmod(rows, height)
        yield flat[starts].astype(np.intp), (x, y, z + first_plane), lengths

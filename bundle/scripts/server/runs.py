"""The difference between two label maps, at a cost that follows what changed and not the box round it."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from isal import igzip
from numpy.typing import NDArray

from ..volumes.label_map import LabelMap
from ..volumes.slabs import SLAB_VOXELS, Box, in_slabs, size_of, whole

_NONE = np.zeros((3, 0), "<u4")


@dataclass(frozen=True, eq=False)
class Runs:
    """Stretches of voxels along the first axis, each with the XOR of its two labels. Doing them twice undoes them."""

    table: NDArray[np.uint32]
    """(3, runs): the voxels between each and the one before, in Fortran order; its length; and its XOR."""

    @classmethod
    def none(cls) -> Self:
        return cls(_NONE)

    @classmethod
    def of(cls, labels: NDArray[Any]) -> Self:
        """From zeros to these labels."""
        return cls._joined(in_slabs(whole(labels.shape), lambda slab: _runs(labels[slab], slab, labels.shape)))

    @classmethod
    def overwriting(cls, labels: NDArray[Any], box: Box, new: LabelMap) -> Self:
        """Give `labels` the values of `new` within the box, and return what that changed."""

        def overwrite(slab: Box) -> NDArray[np.uint32]:
            values = new.within(slab)
            if (runs := _runs(labels[slab] ^ values, slab, labels.shape)).size:
                labels[slab] = values
            return runs

        return cls._joined(in_slabs(box, overwrite))

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        return cls(np.frombuffer(igzip.decompress(packed), "<u4").reshape(3, -1))

    @cached_property
    def packed(self) -> bytes:
        return bytes(igzip.compress(self.table.tobytes(), 1, mtime=0))

    def toggle(self, labels: NDArray[Any]) -> None:
        """`labels` is in Fortran order."""
        gaps, lengths, values = self.table
        counts = np.column_stack([gaps, lengths]).ravel().astype(np.intp)
        bits = np.column_stack([np.zeros_like(values), values]).ravel().astype(labels.dtype)
        flat, ends = labels.reshape(-1, order="F"), counts.cumsum()
        # A slab or so at a time, from the end of the first gap.
        firsts = np.flatnonzero(np.diff(ends // SLAB_VOXELS, prepend=-1)) | 1
        for first, stop in itertools.pairwise([*np.unique(firsts), len(ends)]):
            flat[ends[first - 1] : ends[stop - 1]] ^= np.repeat(bits[first:stop], counts[first:stop])

    @classmethod
    def _joined(cls, parts: list[NDArray[np.uint32]]) -> Self:
        table = np.concatenate([_NONE, *parts], axis=1)
        table[0, 1:] -= table[0, :-1] + table[1, :-1]
        return cls(table)


def _runs(values: NDArray[Any], slab: Box, shape: tuple[int, ...]) -> NDArray[np.uint32]:
    """(3, runs) of the values that are not zero: where each starts in an array of `shape`, its length and its value."""
    flat, (width, height, _) = values.ravel("F"), size_of(slab)
    edges = np.empty(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=edges[1:-1])
    edges[::width] = True
    ends = np.flatnonzero(edges).astype(np.uint32)
    kept = np.flatnonzero(found := flat.take(ends[:-1]))
    starts = ends.take(kept)
    lines = starts // width
    planes = lines // height
    first = slab[0].start + shape[0] * (slab[1].start + shape[1] * slab[2].start)
    places = starts + lines * (shape[0] - width) + planes * (shape[0] * (shape[1] - height)) + first
    return np.stack([places, ends.take(kept + 1) - starts, found.take(kept)], dtype="<u4")

"""A change to a flat label map as runs of voxels, in the format that `schemas.Change` describes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..editing.mask import BlockIndex, Mask
from ..editing.structures import Structures

LONGEST = 1 << 15
"""A run starts at each multiple of this, so that its length fits in 16 bits."""


def runs_between(before: Structures, after: Structures, shape: Sequence[int], dtype: DTypeLike) -> bytes:
    """The runs that turn the label map of one set of structures into that of another. The topmost structure counts."""
    changed: set[BlockIndex] = set()
    for class_id in before.keys() | after.keys():
        old, new = before.get(class_id), after.get(class_id)
        if old and new and old.level == new.level:
            if old.mask != new.mask:
                changed.update((old.mask ^ new.mask).blocks)
        else:
            changed |= {index for structure in (old, new) if structure for index in structure.mask.blocks}
    heights = Mask(dict.fromkeys(changed, 1)).box(shape)[2] if changed else slice(0, 0)

    def flatten(structures: Structures) -> NDArray[Any]:
        """The changed blocks' labels, in the slices that hold them."""
        labels = np.zeros((shape[0], shape[1], heights.stop - heights.start), dtype, order="F")
        for class_id, structure in sorted(structures.items(), key=lambda item: item[1].level):
            blocks = structure.mask.blocks
            part = Mask({index: blocks[index] for index in blocks.keys() & changed})
            part.paint(labels, class_id, (0, 0, heights.start))
        return labels.ravel("F")

    flipped = flatten(after)
    flipped ^= flatten(before)
    return encode_runs(flipped, shape[0] * shape[1] * heights.start, math.prod(shape))


def encode_runs(values: NDArray[Any], offset: int, total: int) -> bytes:
    """The runs of `total` voxels that are all 0, but for `values` from `offset` on."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1 + offset
    starts = np.unique(np.concatenate([np.arange(0, total, LONGEST), changes, [offset, offset + len(values)]]))
    starts = starts[starts < total]
    lengths = np.diff(starts, append=total)
    run_values = np.zeros(len(starts), values.dtype)
    is_given = (starts >= offset) & (starts < offset + len(values))
    run_values[is_given] = values[starts[is_given] - offset]

    # A click's runs mostly alternate between two values, and then take a byte each.
    in_full = (lengths > 255) | (run_values != np.roll(run_values, 2))
    in_full[:2] = True
    short = np.where(in_full, 0, lengths).astype(np.uint8)
    parts = [np.array([len(starts)], "<u4"), short, lengths[in_full].astype("<u2"), run_values[in_full]]
    return b"".join(part.tobytes() for part in parts)


def decode_runs(packed: bytes | memoryview, dtype: DTypeLike) -> tuple[NDArray[np.uint16], NDArray[Any]]:
    """Each run's length and value."""
    count = int.from_bytes(packed[:4], "little")
    short = np.frombuffer(packed, np.uint8, count, offset=4)
    in_full = np.flatnonzero(short == 0)
    lengths = short.astype(np.uint16)
    lengths[in_full] = np.frombuffer(packed, "<u2", len(in_full), offset=4 + count)
    given = np.frombuffer(packed, dtype, len(in_full), offset=4 + count + 2 * len(in_full))

    # A short run repeats the value of the run before last, so even and odd runs are filled in separately.
    values = np.empty(count, dtype)
    for parity in (0, 1):
        is_own = in_full % 2 == parity
        places = values[parity::2]
        places[:] = given[is_own].repeat(np.diff(in_full[is_own] // 2, append=len(places)))
    return lengths, values

"""Work on a box of a Fortran-ordered array, a few planes at a time."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .parallel_gzip import usable_cores

T = TypeVar("T")
Box = tuple[slice, ...]

NOWHERE: Box = (slice(0, 0),) * 3
SLAB_VOXELS = 1 << 20
"""Temporaries of this size stay in the processor's cache, and touch no new memory, which is what takes the time."""


def in_slabs(box: Box, work: Callable[[Box], T]) -> list[T]:
    """What `work` returns for each slab of the box, in order. Several threads call it."""
    *plane, depth = box
    step = max(SLAB_VOXELS // max(math.prod(size_of(tuple(plane))), 1), 1)
    slabs = [(*plane, slice(k, min(k + step, depth.stop))) for k in range(depth.start, depth.stop, step)]
    if len(slabs) < 2:
        return list(map(work, slabs))
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        return list(pool.map(work, slabs))


def whole(shape: Iterable[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def size_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def shared_part(box: Box, other: Box) -> Box:
    """What `box` shares with `other`, in the indices of an array that fills `box`."""
    return tuple(
        slice(*(min(max(end, own.start), own.stop) - own.start for end in (span.start, span.stop)))
        for own, span in zip(box, other, strict=True)
    )


def hull(boxes: Iterable[Box]) -> Box:
    real = [box for box in boxes if all(size_of(box))] or [NOWHERE]
    return tuple(slice(min(s.start for s in spans), max(s.stop for s in spans)) for spans in zip(*real, strict=True))

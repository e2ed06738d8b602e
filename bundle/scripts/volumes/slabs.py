"""Copy and scan large arrays in Fortran order, in several threads: what takes the time is touching their memory."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .parallel_gzip import usable_cores

Box = tuple[slice, ...]
"""A part of an array: one slice for each axis."""

SLAB_VOXELS = 1 << 20
MAX_THREADS = 8


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> NDArray[Any]:
    """Copy an (X, Y, Z) array into one of the same shape, and return that."""
    slabs = slabs_of(source, max(SLAB_VOXELS, source.size // MAX_THREADS))  # Few jobs, since each one takes the GIL.
    list(thread_pool().map(lambda slab: np.copyto(target[slab], source[slab]), slabs))
    return target


def copied(source: NDArray[Any]) -> NDArray[Any]:
    """A copy of an (X, Y, Z) array, in Fortran order."""
    return copy_into(np.empty(source.shape, source.dtype, order="F"), source)


def extremes(values: NDArray[Any]) -> tuple[Any, Any]:
    """The least and the greatest value of an (X, Y, Z) array. Both are NaN if any value is."""
    found = np.array(list(thread_pool().map(lambda slab: (values[slab].min(), values[slab].max()), slabs_of(values))))
    return found.min(), found.max()


def slabs_of(array: NDArray[Any], voxels: int = SLAB_VOXELS) -> list[Box]:
    """Split an (X, Y, Z) array into runs of whole planes, of about `voxels` each."""
    step = max(math.ceil(voxels * array.shape[2] / max(array.size, 1)), 1)
    return [np.s_[:, :, start : start + step] for start in range(0, array.shape[2], step)]


def thread_pool() -> ThreadPoolExecutor:
    """Threads for short jobs on the slabs of an array. A job must not wait for another one."""
    return _threads(os.getpid())


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """The threads of one process. They are kept, since starting them takes 2 ms, but a fork needs its own."""
    return ThreadPoolExecutor(min(usable_cores(), MAX_THREADS), "vista3d-copy")

"""Copying large arrays in Fortran order. What takes the time is touching new memory, so several threads do it."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .parallel_gzip import usable_cores

Box = tuple[slice, ...]

SLAB_VOXELS = 1 << 20


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> NDArray[Any]:
    step = max(SLAB_VOXELS * source.shape[2] // max(source.size, 1), 1)
    slabs = [np.s_[:, :, start : start + step] for start in range(0, source.shape[2], step)]
    list(thread_pool().map(lambda slab: np.copyto(target[slab], source[slab]), slabs))
    return target


def copied(source: NDArray[Any]) -> NDArray[Any]:
    return copy_into(np.empty(source.shape, source.dtype, order="F"), source)


def thread_pool() -> ThreadPoolExecutor:
    """Threads for short jobs on the slabs of an array. A job must not wait for another one."""
    return _threads(os.getpid())


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Starting them would cost a click 2 ms. A forked process needs its own."""
    return ThreadPoolExecutor(min(usable_cores(), 8), "vista3d-copy")

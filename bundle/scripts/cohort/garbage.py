"""Keep Python's garbage collector from walking a large cohort's objects over and over."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage seldom, while code makes many objects that last. Serves as a decorator too.

    A collection costs more for each object once they outgrow the CPU's caches. Code that handles voxels must not
    run in here, since a few objects of garbage may hold gigabytes.
    """
    thresholds = gc.get_threshold()
    if thresholds[0]:  # 0 turns collections off.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if thresholds[0] != _OBJECTS_BETWEEN_COLLECTIONS:  # Otherwise another thread has raised it, and will lower it.
            gc.set_threshold(*thresholds)

"""Inflate one large gzip stream on many cores. It takes more CPU time than isal does, so it pays only with enough."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MIN_FILE_BYTES = 16 * 10**6
MIN_CORES = 8
MAX_THREADS = 16


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fill_in_parallel(path: Path, offset: int, buffer: NDArray[np.uint8]) -> bool:
    """Fill `buffer` with all that follows `offset`. If not, the plain reader must, and will name any fault."""
    if path.stat().st_size <= MIN_FILE_BYTES or usable_cores() < MIN_CORES:
        return False
    with path.open("rb", buffering=0) as file:
        # A whole stream ends in its length. On a truncated one, rapidgzip would write to the terminal.
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(4), "little") != (offset + buffer.size) % 2**32:
            return False
        file.seek(0)
        try:
            import rapidgzip  # type: ignore[import-not-found]

            with rapidgzip.RapidgzipFile(file.fileno(), parallelization=min(usable_cores(), MAX_THREADS)) as stream:
                stream.read(offset)
                # Reading past the end makes it check the CRC.
                return bool(stream.readinto(buffer.data) == buffer.size and not stream.read(1))
        except (ImportError, ValueError, RuntimeError, OSError):
            return False

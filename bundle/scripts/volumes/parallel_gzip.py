"""Inflate one large gzip stream on many cores. It takes more CPU time than isal does, so it pays only with enough."""

import atexit
import io
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MIN_FILE_BYTES = 16 * 10**6
MIN_CORES = 8
MAX_THREADS = 16
CHUNK_BYTES = 2 << 20
"""Compressed bytes for each thread at a time. Smaller chunks bring the first planes sooner, and cost more in all."""
_EXIT_WAIT_SECONDS = 10

_inflating: set[threading.Thread] = set()
_is_exiting = threading.Event()


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """The number of threads to inflate on."""
    return min(usable_cores(), MAX_THREADS)


def suits_parallel(path: Path, length: int) -> bool:
    """Whether there are cores enough, and the file is a large stream that says it inflates to `length` bytes."""
    if path.stat().st_size <= MIN_FILE_BYTES or usable_cores() < MIN_CORES:
        return False
    # A whole stream ends in its length. On a truncated one, rapidgzip would write to the terminal.
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(4), "little") == length % 2**32


def fill_in_parallel(path: Path, offset: int, size: int, fill: Callable[[io.BufferedIOBase], None]) -> bool:
    """Let `fill` read the `size` bytes that follow `offset` and end the stream. Returns whether that worked.

    If not, the plain reader must do it, and will name any fault.
    """
    if not suits_parallel(path, offset + size):
        return False
    with _holding_up_the_exit(), path.open("rb", buffering=0) as file:
        if _is_exiting.is_set():
            return False
        try:
            import rapidgzip  # type: ignore[import-not-found]

            threads = thread_count()
            with rapidgzip.RapidgzipFile(file.fileno(), parallelization=threads, chunk_size=CHUNK_BYTES) as stream:
                stream.read(offset)
                fill(stream)
                # Reading past the end makes it check the CRC.
                return not stream.read(1)
        except (ImportError, EOFError, ValueError, RuntimeError, OSError):
            return False


@contextmanager
def _holding_up_the_exit() -> Iterator[None]:
    """Let the interpreter exit only after this block. rapidgzip aborts the process if that happens while it runs."""
    _inflating.add(threading.current_thread())
    try:
        yield
    finally:
        _inflating.discard(threading.current_thread())


@atexit.register
def _wait_for_inflating() -> None:
    _is_exiting.set()
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while _inflating and time.monotonic() < deadline:
        with suppress(KeyboardInterrupt):
            time.sleep(0.01)

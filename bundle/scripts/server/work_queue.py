"""A bounded queue of requests, and the threads that serve it."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ..runtime.job import IN_FLIGHT
from .limits import busy


class WorkQueue:
    """Threads that read, wait for the GPU and write, and a limit on the requests that run or wait."""

    def __init__(self, name: str, places: int) -> None:
        self.name = name
        self.threads = ThreadPoolExecutor(IN_FLIGHT, f"vista3d-{name}")
        self.length = 0
        self._places = places
        self._lock = threading.Lock()

    def check_room(self) -> None:
        """Raise an HTTP 503 error if every place is taken."""
        if self.length >= self._places:
            raise busy()

    @contextmanager
    def place(self) -> Iterator[None]:
        """Hold a place in the queue, or raise an HTTP 503 error if it is full."""
        with self._lock:
            self.check_room()
            self.length += 1
        try:
            yield
        finally:
            with self._lock:
                self.length -= 1

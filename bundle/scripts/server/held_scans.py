"""The open scans of `--server` clients. They lie in memory only, and a client sends its scan again if it has gone."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..remote.wire import Decoder
from ..runtime.scan import OpenScan
from ..volumes.label_map import LabelMap

IDLE_SECONDS = 600
"""After this long without a prompt, a scan is dropped."""


@dataclass(eq=False)
class HeldScan:
    """A scan that is ready, and the labels that its last clicks started from, with the client's name for those."""

    scan: OpenScan
    start: tuple[str, LabelMap] | None = None
    last_used: float = field(default_factory=time.monotonic)

    @property
    def nbytes(self) -> int:
        start = self.start
        return self.scan.nbytes + (start[1].values.nbytes if start else 0)


class HeldScans:
    """An LRU cache of scans, by their clients' random names. `free_bytes` says how much memory they may take."""

    def __init__(self, free_bytes: Callable[[], int]) -> None:
        self.arriving: set[Decoder] = set()
        """The requests that are being read. Only the event loop touches this."""
        self._free_bytes = free_bytes
        self._scans: dict[str, HeldScan] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._scans)

    def get(self, name: str) -> HeldScan | None:
        with self._lock:
            return self._scans.get(name)

    def keep(self, name: str, held: HeldScan) -> None:
        """Hold a scan as the most recently used, and drop others until they fit."""
        budget = self._free_bytes()
        held.last_used = time.monotonic()
        with self._lock:
            self._scans.pop(name, None)
            self._scans[name] = held
            while len(self._scans) > 1 and sum(each.nbytes for each in self._scans.values()) > budget:
                del self._scans[next(iter(self._scans))]

    def drop(self, name: str) -> None:
        with self._lock:
            self._scans.pop(name, None)

    def expire(self) -> None:
        """Drop the scans that have been idle for too long."""
        oldest = time.monotonic() - IDLE_SECONDS
        with self._lock:
            self._scans = {name: held for name, held in self._scans.items() if held.last_used >= oldest}

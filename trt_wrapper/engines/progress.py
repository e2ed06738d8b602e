"""Signs of life from a long build."""

import logging
import threading
import time
from typing import Self

log = logging.getLogger("trt_wrapper")
FIRST_SECONDS, LATER_SECONDS = 15.0, 30.0


class Progress:
    """While entered, says from time to time what `stage` is."""

    def __init__(self, name: str) -> None:
        self.stage = "waiting for another process that builds it"
        self._name, self._done = name, threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _report(self) -> None:
        start, pause = time.monotonic(), FIRST_SECONDS
        # A program that has not set up logging shows only warnings, and would seem to hang.
        level = logging.INFO if log.isEnabledFor(logging.INFO) else logging.WARNING
        while not self._done.wait(pause):
            seconds, pause = time.monotonic() - start, LATER_SECONDS
            log.log(level, "Still making the engine for %s, after %.0f s: %s.", self._name, seconds, self.stage)

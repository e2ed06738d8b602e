"""Signs of life from a long build."""

import logging
import threading
import time
from typing import Self

log = logging.getLogger("trt_wrapper")
FIRST_SECONDS = 15.0  # until the first message
LATER_SECONDS = 30.0  # between the later ones


class Progress:
    """While entered, says from time to time what `stage` is."""

    def __init__(self, name: str) -> None:
        self.stage = "waiting for another process that builds it"
        self._name = name
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _report(self) -> None:
        start = time.monotonic()
        pause = FIRST_SECONDS
        # A program that has not set up logging shows only warnings, and would seem to hang.
        level = logging.INFO if log.isEnabledFor(logging.INFO) else logging.WARNING
        while not self._done.wait(pause):
            seconds = time.monotonic() - start
            pause = LATER_SECONDS
            log.log(level, "Still making the engine for %s, after %.0f s: %s.", self._name, seconds, self.stage)

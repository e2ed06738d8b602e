"""The one thread that runs the network. A runner serves one call at a time, and cuDNN keeps plans by thread."""

import contextvars
import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from ..common.errors import Cancelled

Progress = Callable[[int, int], None]
T = TypeVar("T")

_PATIENCE = 0.05  # Seconds between looks at `cancel` while work waits its turn.


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "vista3d-network")
        self._waiting: queue.PriorityQueue[tuple[bool, int, Callable[[], None]]] = queue.PriorityQueue()
        self._tickets = itertools.count()

    def run(
        self,
        work: Callable[[Progress], T],
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        urgent: bool = False,
    ) -> T:
        """Wait for `work` to have its turn. Urgent work goes ahead of all that waits, but interrupts nothing.

        `work` reports to the callback that it is given, which ends it on `cancel` or on the caller's Ctrl-C.
        """
        future: Future[T] = Future()
        context, abandoned = contextvars.copy_context(), threading.Event()

        def check() -> None:
            if abandoned.is_set() or (cancel is not None and cancel.is_set()):
                raise Cancelled("The work was cancelled.")

        def advance(done: int, total: int) -> None:
            if progress is not None:
                progress(done, total)
            check()

        def task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(work, advance))
                except BaseException as error:
                    future.set_exception(error)

        check()
        self._waiting.put((not urgent, next(self._tickets), task))
        self._thread.submit(lambda: self._waiting.get()[2]())
        try:
            while not wait([future], _PATIENCE).done:
                if not future.running():
                    check()
        except BaseException:
            abandoned.set()
            future.cancel()
            raise
        return future.result()

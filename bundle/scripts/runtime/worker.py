"""The one thread that runs the network."""

import contextvars
import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from ..common.errors import Cancelled, InputError

Progress = Callable[[int, int], None]
"""Takes the number of windows that are done, and their total."""
T = TypeVar("T")

_POLL_SECONDS = 0.05
"""How often `cancel` is looked at while work waits its turn."""


class Worker:
    """A thread with a queue. There is one, because a runner serves one call at a time and cuDNN plans by thread."""

    def __init__(self) -> None:
        self._inside = threading.local()
        self._thread = ThreadPoolExecutor(1, "vista3d-network")
        self._waiting: queue.PriorityQueue[tuple[bool, int, Callable[[], None]]] = queue.PriorityQueue()
        """Sorted by urgency, and then by arrival."""
        self._tickets = itertools.count()
        self._busy = False

    @property
    def is_idle(self) -> bool:
        """Whether nothing runs or waits at this moment."""
        return not self._busy and self._waiting.empty()

    def run(
        self,
        work: Callable[[Progress], T],
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        urgent: bool = False,
    ) -> T:
        """Run `work` and return its result. Urgent work goes ahead of all that waits, but interrupts nothing.

        `work` reports to the callback that it is given, which ends it on `cancel` or on the caller's Ctrl-C.
        """
        if getattr(self._inside, "working", False):
            raise InputError(
                "A progress callback called the model, which is busy with the call that it reports on. "
                "Call the model once that has returned."
            )
        future: Future[T] = Future()
        context = contextvars.copy_context()
        abandoned = threading.Event()

        def check() -> None:
            if abandoned.is_set() or (cancel is not None and cancel.is_set()):
                raise Cancelled("The work was cancelled.")

        def advance(done: int, total: int) -> None:
            if progress is not None:
                progress(done, total)
            check()

        def task() -> None:
            self._inside.working = True
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(work, advance))
                except BaseException as error:
                    future.set_exception(error)

        check()
        self._waiting.put((not urgent, next(self._tickets), task))
        self._thread.submit(self._run_next)
        try:
            while not wait([future], _POLL_SECONDS).done:
                if not future.running():
                    check()
        except BaseException:
            abandoned.set()
            future.cancel()
            raise
        return future.result()

    def _run_next(self) -> None:
        _, _, task = self._waiting.get()
        self._busy = True
        task()
        self._busy = False

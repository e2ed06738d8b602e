"""Starting, reusing and stopping the child process. An idle child has imported PyTorch, and never touched the GPU."""

import atexit
import dataclasses
import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import filelock
import torch

from ..errors import LastingError
from .key import PACKAGE
from .task import EXIT, LOCK, OUTCOME, TASK, Failure, Task, Verdict

CHILD = [sys.executable, "-P", "-m", "trt_wrapper.engines.child"]
IDLE_SECONDS = 30.0  # how long a child waits for another build
#: Exit statuses that say nothing about the task: Python failing to start or write; SIGHUP, SIGINT, SIGKILL and SIGTERM.
_PASSING_FAILURES = (1, -1, -2, -9, -15)


class Child:
    """A process that runs `engines/child.py`, and does one task at a time."""

    def __init__(self, command: list[str]) -> None:
        self.owner = os.getpid()
        self.command = command
        self._start()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, sys.path), str(PACKAGE.parent)])}
        self._process = subprocess.Popen(
            self.command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            start_new_session=True,
        )
        self._used = False

    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        if self._log.closed:
            return
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with the fork that does the work
        with self._process, self._log:
            self._process.kill()

    def run(self, task: Task, timeout: float) -> Verdict | Failure:
        """Have the task done, and return its outcome. A crash is a `Failure` too."""
        if self._used and not self.alive():
            self.stop()
            self._start()
        self._used = True
        folder = task.job.folder
        for name in (OUTCOME, EXIT):
            (folder / name).unlink(missing_ok=True)
        (folder / TASK).write_bytes(pickle.dumps(task))
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            gc.collect()
            torch.cuda.empty_cache()  # the child needs the memory that the reference used
        code = self._wait(task, timeout)
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        self._log.seek(0)
        self._log.truncate()
        if code == 0 and (folder / OUTCOME).exists():
            outcome: Verdict | Failure = pickle.loads((folder / OUTCOME).read_bytes())
            return dataclasses.replace(outcome, log=log) if isinstance(outcome, Failure) else outcome
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Failure(f"the process crashed ({cause}). {log.strip()[-300:]}", code not in _PASSING_FAILURES, log)

    def _wait(self, task: Task, timeout: float) -> int:
        """Hand the task over, and return the exit status of the process that did it."""
        folder = task.job.folder
        deadline = time.monotonic() + timeout
        assert self._process.stdin is not None
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                stack.enter_context(filelock.FileLock(folder / LOCK))  # its release tells the child that we are gone
            try:
                with suppress(OSError):  # it has crashed, and its status will say how
                    self._process.stdin.write(json.dumps([str(folder), dict(os.environ)]).encode() + b"\n")
                while not (folder / EXIT).exists():
                    if not self.alive():
                        return self._process.returncode
                    if time.monotonic() > deadline:
                        raise LastingError(
                            f"Building and checking the engine timed out after {timeout:g} s. Raise `timeout`."
                        )
                    time.sleep(0.01)
            except BaseException:
                self.stop()
                raise
        return int((folder / EXIT).read_text())


_idle: dict[Child, threading.Timer] = {}


@contextmanager
def borrow(backend: str) -> Iterator[Child]:
    """Lend an idle child, or a new one, which starts up while the caller exports."""
    command = [*CHILD, backend]
    ours = (child for child in list(_idle) if child.owner == os.getpid() and child.command == command)
    child = next(filter(_take, ours), None) or Child(command)
    try:
        yield child
    finally:
        if child.alive():
            timer = _idle[child] = threading.Timer(IDLE_SECONDS, _retire, [child])
            timer.daemon = True
            timer.start()
        else:
            child.stop()


def _take(child: Child) -> bool:
    """Take a child off the idle list. Of several threads that try, only one gets True."""
    if timer := _idle.pop(child, None):
        timer.cancel()
    return timer is not None


def _retire(child: Child) -> None:
    if child.owner == os.getpid() and _take(child):
        child.stop()


@atexit.register
def retire_all() -> None:
    for child in list(_idle):
        _retire(child)

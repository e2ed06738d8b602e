"""Measuring time and GPU memory, each pipeline in a process of its own."""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Worker:
    """A process for one job. It starts importing at once, and touches the GPU only with its job."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pool.submit(exec, "import benchmarks.jobs")

    def run(self, job: Callable[..., T], *args: Any) -> Future[T]:
        """Start `job`. Its result is ready once the process has ended, and so has left the GPU."""

        def wait() -> T:
            with self._pool:
                return self._pool.submit(job, *args).result()

        return ThreadPoolExecutor(1).submit(wait)


def seconds(work: Callable[[], object]) -> float:
    """Wall time, with the GPU idle at both ends."""
    return timed(work)[0]


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """The wall time of `work`, with the GPU idle at both ends, and its result."""
    began = _now()
    result = work()
    return _now() - began, result


def _now() -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(call: Callable[[], object], calls: int = 10, rounds: int = 5) -> float:
    """Wall time per call, Python included: the median of several rounds, after one to warm up."""

    def repeat() -> None:
        for _ in range(calls):
            call()

    return statistics.median([seconds(repeat) for _ in range(rounds + 1)][1:]) * 1000 / calls


class GpuMemory:
    """Watches the GPU memory that the driver reports, beyond its level at the start. Create it before any CUDA call.

    That counts the CUDA context, PyTorch's cache and TensorRT's own allocations. Nothing else may use the GPU.
    """

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        self._used: Callable[[], int] = lambda: sum(int(pynvml.nvmlDeviceGetMemoryInfo(card).used) for card in cards)
        self._idle = self._peak = self._used()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            self._peak = max(self._peak, self._used())
            time.sleep(0.02)

    def peak_gib(self) -> float:
        # Sampling can miss a short peak, but PyTorch remembers its own.
        missed = self._used() - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
        return (max(self._peak, missed) - self._idle) / 2**30

"""CUDA graphs: of work that is to be replayed, and of work that is to be timed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Generic, TypeVar

import torch

from ..garbage import collector_paused

T = TypeVar("T")


class CudaGraph(Generic[T]):
    """Work on the current GPU, captured once. It must have run before. Each replay overwrites the previous result."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work  # It holds the weights that the graph reads.
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.current_stream().synchronize()
        torch.cuda.empty_cache()  # The graph takes memory of its own.
        with torch.cuda.stream(stream), collector_paused():  # Freeing an old graph would end the capture.
            # Another thread may use the GPU meanwhile, which the default mode would take for an error.
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.result = work()
            finally:
                self._graph.capture_end()

    def __call__(self) -> T:
        self._graph.replay()
        return self.result


class Turns:
    """Lets threads and streams use a graph's memory one after another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._finished = torch.cuda.Event()  # type: ignore[no-untyped-call]

    @contextmanager
    def take(self, device: torch.device) -> Iterator[None]:
        """Work that this block queues on the device's current stream runs after that of all earlier turns."""
        stream = torch.cuda.current_stream(device)
        with self._lock:
            stream.wait_event(self._finished)
            try:
                yield
            finally:  # A call that ran out of memory has queued work too, which must not land on the next one's input.
                self._finished.record(stream)


def milliseconds(work: Callable[[], object], calls: int = 4, rounds: int = 4) -> float:
    """The GPU's time for one call, without Python's. It is the least of several rounds, as others may use the GPU."""

    def repeat() -> None:
        for _ in range(calls):
            work()

    graph = CudaGraph(repeat)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]  # type: ignore[no-untyped-call]
    for mark in marks:
        graph()
        mark.record()
    marks[-1].synchronize()
    return min(float(start.elapsed_time(end)) for start, end in pairwise(marks)) / calls

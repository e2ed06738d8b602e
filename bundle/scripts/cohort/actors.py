"""The Ray actors that run a cohort's jobs, and the driver's pool that keeps them supplied."""

import gc
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..anatomy.prompts import Prompt
from ..common.errors import DeviceError, ResourceError, Vista3dError
from ..common.logs import log
from ..config.settings import Settings
from ..runtime.job import IN_FLIGHT
from ..runtime.model import Model
from .jobs import segment_entry
from .scans import Entry, Outcome

_MOST_CRASHES = 3
"""A scan fails once it has been on this many workers that died. After the first, it has had each to itself."""
_MOST_FAILED_STARTS = 5
_POLL_SECONDS = 1.0
_PATIENCE_SECONDS = 60.0


class CohortActor:
    """The Ray actor. It loads the model once, and runs several jobs at a time, as a plain cohort does."""

    def __init__(self, settings: Settings, prompt: Prompt, threads: int | None) -> None:
        """`threads` replaces the number that Ray has set for PyTorch on the host."""
        logging.disable(logging.WARNING)  # A scan's warnings go to the driver with its outcome.
        if threads is not None:
            os.environ["OMP_NUM_THREADS"] = str(threads)
        self._model = Model(settings)
        self._prompt = prompt

    def load(self) -> str:
        """Load the model, and return the actor's place: its node and its GPU."""
        import ray

        self._model.load()
        gc.freeze()  # A walk over all that torch has imported would hold up the thread that feeds the GPU.
        return f"{ray.get_runtime_context().get_node_id()} {ray.get_gpu_ids()}"

    def segment(self, entry: Entry) -> tuple[Outcome, str]:
        """Return the entry's outcome, and the backend that ran it."""
        return segment_entry(self._model, entry, self._prompt), self._model.backend


@dataclass(eq=False)
class _Worker:
    """The driver's view of one actor."""

    actor: Any
    is_ready: bool = False
    place: str = ""
    entries: set[Entry] = field(default_factory=set)
    """What it is working on."""


class ActorPool:
    """Keeps every actor supplied with entries.

    Ray places the actors and reports their deaths. Its own retries would run a scan that kills its worker together
    with the same neighbours each time, and so fail those too. Here, the scans of a dead worker run again one by one,
    and on another GPU or node if there is one, since the fault may be the place's.
    """

    def __init__(self, ray: Any, settings: Settings, prompt: Prompt, finish: Callable[[Entry, Outcome], None]) -> None:
        self._ray = ray
        self._finish = finish
        self._prompt = prompt
        device = settings.model.device
        if ":" in device:
            raise ResourceError(f"Ray chooses each worker's GPU, so device cannot be {device}. Use auto, cuda or cpu.")
        self._on_gpus = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
        self._settings = replace(settings, model=replace(settings.model, device="cuda" if self._on_gpus else "cpu"))
        self._workers: list[_Worker] = []
        self._backends: dict[_Worker, str] = {}
        self._calls: dict[Any, tuple[_Worker, Entry | None]] = {}
        """For each unanswered call, its worker and its entry. A call without an entry loads the model."""
        self._waiting: deque[Entry] = deque()
        self._suspects: deque[Entry] = deque()
        """Entries that were on a worker when it died."""
        self._crashes: dict[Entry, list[str]] = {}
        """For each entry that has been a suspect, the places of the workers that died."""
        self._failed_starts = 0

    def run(self, entries: Sequence[Entry]) -> list[str]:
        """Give every entry an outcome, and return the backend of each worker that ran a scan."""
        self._waiting.extend(entries)
        next_look = 0.0
        last_ready = time.monotonic()
        while self._waiting or self._suspects or any(worker.entries for worker in self._workers):
            now = time.monotonic()
            if now >= next_look:
                self._hire()
                next_look = now + _POLL_SECONDS
            if self._is_working():
                last_ready = now
            elif now - last_ready > _PATIENCE_SECONDS:
                log.warning("No worker is ready yet. Each needs %s; `ray status` shows what is free.", self._needs())
                last_ready = now
            for worker in self._workers:
                self._supply(worker)
            answered, _ = self._ray.wait(list(self._calls), timeout=_POLL_SECONDS)
            for call in answered:
                self._collect(call)
        return list(self._backends.values())

    def _needs(self) -> dict[str, float]:
        """An actor takes a GPU, or else as many cores as the smallest node has."""
        if self._on_gpus:
            return {"num_gpus": 1, "num_cpus": 0}
        return {"num_cpus": min((node["CPU"] for node in self._nodes_with("CPU")), default=1)}

    def _threads(self) -> int | None:
        """The cores for each GPU, on the node that has the fewest. Ray gives one thread to an actor that takes none."""
        if not self._on_gpus or "OMP_NUM_THREADS" in os.environ:
            return None
        shares = [int(node.get("CPU", 0) // node["GPU"]) for node in self._nodes_with("GPU")]
        return min(shares, default=0) or None

    def _nodes_with(self, resource: str) -> list[dict[str, float]]:
        """The resources of each live node that has this one."""
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"] and node["Resources"].get(resource)]

    def _hire(self) -> None:
        """Ask for an actor for each free place, and for one more, which Ray starts when a node joins or scales up."""
        needs = self._needs()
        resource, amount = ("GPU", 1.0) if self._on_gpus else ("CPU", needs["num_cpus"])
        places = int(self._ray.cluster_resources().get(resource, 0) // amount)
        unfinished = len(self._waiting) + len(self._suspects) + sum(len(worker.entries) for worker in self._workers)
        for _ in range(min(places + 1, unfinished) - len(self._workers)):
            actors = self._ray.remote(CohortActor).options(max_concurrency=IN_FLIGHT, **needs)
            worker = _Worker(actors.remote(self._settings, self._prompt, self._threads()))
            self._workers.append(worker)
            self._calls[worker.actor.load.remote()] = (worker, None)

    def _supply(self, worker: _Worker) -> None:
        """Give a worker entries up to its limit. A suspect gets a worker to itself."""
        if not worker.is_ready or any(entry in self._crashes for entry in worker.entries):
            return
        if not worker.entries and (suspect := self._suspect_for(worker)):
            self._suspects.remove(suspect)
            self._submit(worker, suspect)
            return
        # One more than it runs at a time, so that its next job does not wait for the driver.
        while self._waiting and len(worker.entries) <= IN_FLIGHT:
            self._submit(worker, self._waiting.popleft())

    def _suspect_for(self, worker: _Worker) -> Entry | None:
        """The first suspect that has not crashed at this worker's place, or that has no better place to go."""
        places = {each.place for each in self._workers if each.is_ready}
        for entry in self._suspects:
            crashed_at = self._crashes[entry]
            if worker.place not in crashed_at or places.issubset(crashed_at):
                return entry
        return None

    def _submit(self, worker: _Worker, entry: Entry) -> None:
        worker.entries.add(entry)
        self._calls[worker.actor.segment.remote(entry)] = (worker, entry)

    def _collect(self, call: Any) -> None:
        worker, entry = self._calls.pop(call)
        try:
            answer = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            self._lose(worker, entry, getattr(error, "cause", None) or error)
            return
        if entry is None:
            worker.is_ready = True
            worker.place = answer
            self._failed_starts = 0
            return
        worker.entries.remove(entry)
        outcome, self._backends[worker] = answer
        self._finish(entry, outcome)
        self._forget_if_lost(worker)

    def _lose(self, worker: _Worker, entry: Entry | None, error: BaseException) -> None:
        """Give up a worker that has died, or whose GPU has failed. `_hire` replaces it."""
        worker.is_ready = False
        self._ray.kill(worker.actor)
        cause = _cause(error)
        if entry is None:
            self._failed_starts += 1
            is_hopeless = isinstance(error, Vista3dError) and not isinstance(error, DeviceError) and not self._backends
            if is_hopeless or (self._failed_starts >= _MOST_FAILED_STARTS and not self._is_working()):
                raise ResourceError(
                    f"A Ray worker cannot load the model: {cause}. Every node needs this package and the weights."
                )
            log.warning("A Ray worker could not load the model: %s.", cause)
        else:
            worker.entries.remove(entry)
            self._crashes.setdefault(entry, []).append(worker.place)
            if len(self._crashes[entry]) < _MOST_CRASHES:
                log.warning("The worker that had %s was lost. The scan will run again.", entry.scan.path)
                self._suspects.append(entry)
            else:
                reason = f"{entry.scan.path} ended its worker {_MOST_CRASHES} times: {cause}. It may need more memory."
                self._finish(entry, Outcome("failed", reason))
        self._forget_if_lost(worker)

    def _is_working(self) -> bool:
        return any(worker.is_ready for worker in self._workers)

    def _forget_if_lost(self, worker: _Worker) -> None:
        if not worker.is_ready and not worker.entries:
            self._workers.remove(worker)


def _cause(error: BaseException) -> str:
    """The line of an error that says what went wrong. If an actor could not be made, that is a traceback's last."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if getattr(error, "actor_init_failed", False) else 0].rstrip(".")

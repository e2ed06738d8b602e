"""Choosing the fastest candidate for each part of the work. The choices for one GPU, its plan, are kept on disk."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import torch

from ..kernels.nvrtc import sources_digest
from ..kernels.storage import cache_folder, store

T = TypeVar("T")
Times = Mapping[str, float]


@dataclass(frozen=True)
class Decision:
    """The outcome of timing the candidates for one part."""

    winner: str
    milliseconds: dict[str, float]
    failures: dict[str, str]
    """The cause, for each candidate that failed."""


def plan_path(device: torch.device) -> Path:
    """The file with the decisions for this kind of GPU, this PyTorch and these kernels."""
    gpu = torch.cuda.get_device_properties(device)
    facts = (gpu.name, gpu.multi_processor_count, str(torch.__version__), sources_digest())
    return cache_folder("plans") / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


class Autotuner:
    """Times candidates once and stores the winner. A part's name must say all that its decision rests on.

    Args:
        path: The plan's file.
        log: Gets one warning for each cause of a candidate's failure.
        remedy: The sentence that ends that warning.
    """

    def __init__(self, path: Path, log: logging.Logger | None = None, remedy: str | None = None) -> None:
        self.path = path
        self.decisions = _read(path)
        self._log = log or logging.getLogger("trt_wrapper")
        self._remedy = remedy or f"Delete {path} to try again."
        self._warned: set[str] = set()

    def decision(self, part: str, candidates: Sequence[str]) -> Decision | None:
        """The stored decision among exactly these candidates, if there is one."""
        stored = self.decisions.get(_key(part, candidates))
        return stored if stored and stored.winner in candidates else None

    def choose(
        self,
        part: str,
        candidates: Sequence[str],
        make: Callable[[str], T],
        measure: Callable[[str], float],
        worth_trying: Callable[[str, Times], bool] = lambda candidate, times: True,
        handicap: Callable[[str], float] = lambda candidate: 0,
    ) -> T:
        """Make the fastest candidate. One that fails costs a warning; if all do, the first one's error is raised.

        Args:
            make: Returns a candidate, ready for use.
            measure: Checks a candidate and returns its milliseconds. It runs only if no decision is stored, or the
                stored winner now fails.
            worth_trying: Whether to measure a candidate, given the times of those before it.
            handicap: The milliseconds by which a candidate must lead.
        """
        if len(candidates) == 1:
            return make(candidates[0])
        if stored := self.decision(part, candidates):
            made = _result_or_error(make, stored.winner)
            if isinstance(made, torch.OutOfMemoryError):  # That says nothing against the winner.
                raise made
            if not isinstance(made, Exception):
                self._warn(stored)
                return made

        times: dict[str, float] = {}
        errors: dict[str, Exception] = {}
        for candidate in candidates:
            if not worth_trying(candidate, times):
                continue
            outcome = _result_or_error(measure, candidate)
            if isinstance(outcome, Exception):
                errors[candidate] = outcome
            else:
                times[candidate] = outcome
        if not times:
            raise next(iter(errors.values()))

        winner = min(times, key=lambda candidate: times[candidate] + handicap(candidate))
        decision = Decision(winner, times, {candidate: _cause(error) for candidate, error in errors.items()})
        self._store(_key(part, candidates), decision)
        self._warn(decision)
        return make(winner)

    def _store(self, key: str, decision: Decision) -> None:
        self.decisions[key] = decision
        merged = _read(self.path) | {key: decision}  # Another process may have added its own.
        store(self.path, json.dumps({name: asdict(each) for name, each in merged.items()}, indent=2).encode())

    def _warn(self, decision: Decision) -> None:
        for candidate, cause in decision.failures.items():
            if cause not in self._warned:
                self._warned.add(cause)
                self._log.warning("Running %s in place of %s. %s %s", decision.winner, candidate, cause, self._remedy)


def _key(part: str, candidates: Sequence[str]) -> str:
    return f"{part}: {'; '.join(candidates)}"


def _result_or_error(work: Callable[[str], T], candidate: str) -> T | Exception:
    try:
        return work(candidate)
    except torch.AcceleratorError:  # The CUDA context is dead, so no other candidate would work.
        raise
    except Exception as error:
        return error.with_traceback(None)  # The traceback would hold the candidate's tensors.


def _cause(error: Exception) -> str:
    return "The GPU ran out of memory." if isinstance(error, torch.OutOfMemoryError) else f"{str(error).rstrip('.')}."


def _read(path: Path) -> dict[str, Decision]:
    try:
        return {key: Decision(**fields) for key, fields in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}

"""Which of several ways does each part of the work on one GPU: measured once, and then kept on disk."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import torch

from ..common.atomic import write_json
from ..common.errors import ResourceError
from ..kernels.nvrtc import cache_folder, sources_digest
from ..version import __version__

log = logging.getLogger("vista3d")

T = TypeVar("T")
Times = Mapping[str, float]


@dataclass(frozen=True)
class Decision:
    winner: str
    milliseconds: dict[str, float]
    failures: dict[str, str]


class Plan:
    """A part's name says all that its decision rests on, so one file serves every setting."""

    def __init__(self, path: Path) -> None:
        self.path, self.decisions = path, _read(path)
        self._warned: set[str] = set()

    @classmethod
    def of(cls, device: torch.device) -> "Plan":
        gpu = torch.cuda.get_device_properties(device)
        facts = (gpu.name, gpu.multi_processor_count, str(torch.__version__), __version__, sources_digest())
        return cls(cache_folder().with_name("plans") / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json")

    def settle(
        self,
        part: str,
        ways: list[str],
        make: Callable[[str], T],
        measure: Callable[[str], float],
        worth_trying: Callable[[str, Times], bool] = lambda way, times: True,
        handicap: Callable[[str], float] = lambda way: 0,
    ) -> T:
        """`make` the fastest of `ways`. One that fails costs a warning; if all do, the first one's error stands.

        `measure` checks a way and returns its time. It runs only if no decision is stored, or its winner now fails.
        `handicap` gives the milliseconds by which a way must lead.
        """
        if len(ways) == 1:
            return make(ways[0])
        key = f"{part}: {'; '.join(ways)}"
        if (stored := self.decisions.get(key)) and stored.winner in ways:
            made = _attempted(make, stored.winner)
            if isinstance(made, torch.OutOfMemoryError):  # That says nothing against the winner.
                raise made
            if not isinstance(made, Exception):
                self._warn(stored)
                return made
        times: dict[str, float] = {}
        errors: dict[str, Exception] = {}
        for way in ways:
            if not worth_trying(way, times):
                continue
            if isinstance(outcome := _attempted(measure, way), Exception):
                errors[way] = outcome
            else:
                times[way] = outcome
        if not times:
            raise next(iter(errors.values()))
        winner = min(times, key=lambda way: times[way] + handicap(way))
        decision = self.decisions[key] = Decision(winner, times, {way: _cause(error) for way, error in errors.items()})
        with suppress(ResourceError):
            write_json({name: asdict(each) for name, each in (_read(self.path) | {key: decision}).items()}, self.path)
        self._warn(decision)
        return make(decision.winner)

    def _warn(self, decision: Decision) -> None:
        for way, cause in decision.failures.items():
            if cause not in self._warned:
                self._warned.add(cause)
                log.warning("Running %s in place of %s. %s `vista3d build` tries again.", decision.winner, way, cause)


def _attempted(work: Callable[[str], T], way: str) -> T | Exception:
    try:
        return work(way)
    except torch.AcceleratorError:  # The CUDA context is dead, so no other way would work.
        raise
    except Exception as error:
        return error.with_traceback(None)  # The traceback would hold the way's tensors.


def _cause(error: Exception) -> str:
    return "The GPU ran out of memory." if isinstance(error, torch.OutOfMemoryError) else f"{str(error).rstrip('.')}."


def _read(path: Path) -> dict[str, Decision]:
    try:
        return {key: Decision(**fields) for key, fields in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}

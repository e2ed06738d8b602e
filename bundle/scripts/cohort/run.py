"""A cohort as a pipeline: threads read the next scans and write the last ones while the device segments."""

import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..anatomy.prompts import Prompt
from ..common.atomic import write_json
from ..common.errors import Vista3dError
from ..config.settings import Settings
from ..outputs import record
from ..outputs.statistics import write_cohort_table
from ..outputs.writers import statistics_path
from ..runtime.model import Model
from ..runtime.progress import console_bar
from ..runtime.results import Input, Result, check_destination, make_result, read_input, write_result
from .listing import Entry
from .ranks import joined_ranks

if TYPE_CHECKING:
    from ..segment.segmenter import Scan

log = logging.getLogger("vista3d")

# Scans in flight on each side of the device. They bound the memory that a cohort takes.
_READ_AHEAD = 2
_WRITE_BEHIND = 2


@dataclass(frozen=True)
class Outcome:
    outcome: Literal["done", "skipped", "failed", "not run"]
    seconds: Mapping[str, float] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    error: str | None = None


def run_cohort(entries: Sequence[Entry], prompt: Prompt, settings: Settings, model: Model) -> Path:
    """Segment this rank's share of what is not complete. Returns the summary's path, or raises if a scan failed."""
    start = time.perf_counter()
    summary = settings.output.path / "summary.json"
    check_destination(summary, entries[0].scan)
    for warning in prompt.warnings:
        log.warning("%s", warning)

    with joined_ranks() as ranks:
        described = record.describe_settings(settings, prompt)
        # One rank decides, before any rank writes, so that they all share out the same list.
        decided = (entries, _complete(entries, described, model)) if ranks.rank == 0 else (entries[:0], {})
        entries, outcomes = ranks.gather(decided)[0]
        share = [entry for entry in entries if entry not in outcomes][ranks.rank :: ranks.count]
        backend = None
        try:
            if share:
                backend = _Pipeline(share, prompt, settings, model, outcomes).run()
        except KeyboardInterrupt:
            if ranks.count == 1:
                _write_summary(summary, entries, outcomes, [], time.perf_counter() - start)
            raise

        gathered = ranks.gather((backend, outcomes))
        outcomes = {entry: outcome for _, theirs in gathered for entry, outcome in theirs.items()}
        if ranks.rank == 0:
            backends = [name for name, _ in gathered if name is not None]
            _write_summary(summary, entries, outcomes, backends, time.perf_counter() - start)
            if "statistics" in settings.output.outputs:
                _write_table(settings.output.path / "statistics.csv", entries, outcomes)
        ranks.gather(None)  # torchrun stops every rank as soon as one fails, so none leaves before the summary is out.

    if failed := sum(outcome.outcome == "failed" for outcome in outcomes.values()):
        raise Vista3dError(f"{failed} of {len(entries)} scans failed. {summary} has the causes; a rerun retries them.")
    return summary


def _complete(entries: Sequence[Entry], described: Mapping[str, object], model: Model) -> dict[Entry, Outcome]:
    weights = model.sha256()
    return {
        entry: Outcome("skipped", warnings=found["warnings"])
        for entry in entries
        if (found := record.complete_record(entry.label_map, entry.scan, described, weights.result))
    }


@dataclass
class _Pipeline:
    entries: Sequence[Entry]
    prompt: Prompt
    settings: Settings
    model: Model
    outcomes: dict[Entry, Outcome]
    counter: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def run(self) -> str:
        """Fill in `outcomes`, and return the backend that ran."""
        segmenter = self.model.segmenter()
        readers, writers = ThreadPoolExecutor(_READ_AHEAD), ThreadPoolExecutor(_WRITE_BEHIND)
        writing: deque[Future[None]] = deque()
        try:
            reading = deque(readers.submit(self._read, entry) for entry in self.entries[:_READ_AHEAD])
            for index, entry in enumerate(self.entries, start=_READ_AHEAD):
                prepared = reading.popleft().result()
                reading.extend(readers.submit(self._read, later) for later in self.entries[index : index + 1])
                if prepared is None:
                    continue
                with self._reporting(entry):
                    source, scan = prepared
                    with console_bar() as progress:
                        segmentation = segmenter.label(scan, self.prompt.class_ids, progress)
                    if len(writing) == _WRITE_BEHIND:
                        writing.popleft().result()
                    result = make_result(source, self.prompt, segmentation, segmenter.backend)
                    writing.append(writers.submit(self._write, entry, result))
        finally:
            readers.shutdown(wait=False, cancel_futures=True)
            writers.shutdown()
        return segmenter.backend

    def _read(self, entry: Entry) -> "tuple[Input, Scan] | None":
        with self._reporting(entry):
            check_destination(entry.label_map, entry.scan)
            source = read_input(entry.scan, self.settings, entry.stem)
            return source, self.model.segmenter().prepare(source.volume)
        return None

    def _write(self, entry: Entry, result: Result) -> None:
        with self._reporting(entry):
            seconds = result.seconds | {
                "write": write_result(result, entry.label_map, self.settings, self.model.sha256())
            }
            seconds["total"] = sum(seconds.values())
            self.outcomes[entry] = Outcome("done", seconds, result.warnings)
            log.info("%s %s, %.2f s", self._progress(), entry.label_map, seconds["total"])

    @contextmanager
    def _reporting(self, entry: Entry) -> Iterator[None]:
        """Whatever goes wrong with one scan, the others go on."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, Vista3dError) else f"{type(error).__name__}: {error}"
            self.outcomes[entry] = Outcome("failed", error=cause)
            log.error("%s %s", self._progress(), cause if str(entry.scan) in cause else f"{entry.scan}: {cause}")

    def _progress(self) -> str:
        return f"[{next(self.counter)}/{len(self.entries)}]"


def _write_summary(
    path: Path, entries: Sequence[Entry], outcomes: Mapping[Entry, Outcome], backends: Sequence[str], seconds: float
) -> None:
    rows = []
    for entry in entries:
        outcome = outcomes.get(entry, Outcome("not run"))
        label_map = str(entry.label_map) if outcome.outcome in ("done", "skipped") else None
        rounded = {stage: round(value, 3) for stage, value in outcome.seconds.items()}
        rows.append({"image": str(entry.scan), "label_map": label_map, **vars(outcome), "seconds": rounded})
    document = {"format_version": 1, "backends": backends, "seconds": round(seconds, 3), "scans": rows}
    write_json(document, path)
    for backend in backends:
        log.info("Backend: %s", backend)
    counts = Counter(row["outcome"] for row in rows)
    log.info("Scans: %s, in %.1f s. Summary: %s", ", ".join(f"{n} {kind}" for kind, n in counts.items()), seconds, path)


def _write_table(path: Path, entries: Sequence[Entry], outcomes: Mapping[Entry, Outcome]) -> None:
    whole = [entry for entry in entries if outcomes[entry].outcome != "failed"]
    write_cohort_table([statistics_path(entry.label_map.parent, entry.stem) for entry in whole], path)
    log.info("Statistics: %s", path)

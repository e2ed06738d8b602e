"""A cohort: what is complete is skipped, the rest is shared among the ranks, and a summary accounts for every scan."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..anatomy.prompts import Prompt
from ..common.atomic import write_json
from ..common.errors import Vista3dError
from ..outputs import record
from ..outputs.result import Result
from ..outputs.save import check_destination
from ..outputs.statistics import write_cohort_table
from ..outputs.writers import statistics_path
from ..runtime.job import Job, run_jobs
from ..runtime.model import Model
from .listing import Entry
from .ranks import joined_ranks

log = logging.getLogger("vista3d")


@dataclass(frozen=True)
class Outcome:
    outcome: Literal["done", "skipped", "failed", "not run"]
    seconds: Mapping[str, float] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    error: str | None = None


def run_cohort(entries: Sequence[Entry], prompt: Prompt, model: Model) -> Path:
    """Segment this rank's share of what is not complete. Returns the summary's path, or raises if a scan failed."""
    start, settings = time.perf_counter(), model.settings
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
                _segment(share, prompt, model, outcomes)
                backend = model.backend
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


def _segment(entries: Sequence[Entry], prompt: Prompt, model: Model, outcomes: dict[Entry, Outcome]) -> None:
    jobs = {Job(entry.scan, prompt, entry.label_map, entry.stem): entry for entry in entries}
    counter = itertools.count(1)

    def finished(job: Job, result: Result | Exception) -> None:
        place = f"[{next(counter)}/{len(jobs)}]"
        if isinstance(result, Result):
            seconds = {stage: value for stage, value in result.seconds.items() if stage != "total"}
            seconds["total"] = sum(seconds.values())  # Without the wait for other scans.
            outcomes[jobs[job]] = Outcome("done", seconds, result.warnings)
            log.info("%s %s, %.2f s", place, job.label_map, seconds["total"])
        else:
            cause = str(result) if isinstance(result, Vista3dError) else f"{type(result).__name__}: {result}"
            outcomes[jobs[job]] = Outcome("failed", error=cause)
            log.error("%s %s", place, cause if str(job.image) in cause else f"{job.image}: {cause}")

    run_jobs(model, jobs, finished)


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

"""A cohort: what is complete is skipped, the rest is shared among the ranks, and a summary accounts for everything."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..anatomy.prompts import Prompt
from ..common.errors import Vista3dError
from ..config.settings import Settings
from ..outputs import record
from ..outputs.cohort_tables import summary_place
from ..outputs.destination import check_destination
from ..outputs.result import Result
from ..outputs.save import set_aside_stale
from ..runtime.job import Job, run_jobs
from ..runtime.model import Model
from ..volumes.identity import identify_scan
from ..volumes.read import check_present
from .claim import claiming
from .listing import Entry, Listing
from .ranks import joined_ranks
from .summary import Outcome, Summary, summarise, write_summary

log = logging.getLogger("vista3d")

_MOST_ANNOUNCED = 20


def run_cohort(listing: Listing, prompt: Prompt, model: Model) -> Path:
    """Returns the summary's path, or raises if a scan failed."""
    if error := segment_cohort(listing, prompt, model).error:
        raise Vista3dError(error)
    return summary_place(model.settings.output).record


def segment_cohort(listing: Listing, prompt: Prompt, model: Model) -> Summary:
    """Segment this rank's share of what is not complete. Only the first rank's summary has paths."""
    start, settings, output = time.perf_counter(), model.settings, model.settings.output
    described, path = record.describe_settings(settings, prompt), summary_place(output).record
    check_destination(path, None)
    for warning in prompt.warnings:
        log.warning("%s", warning)

    with joined_ranks() as ranks, ExitStack() as stack:
        # One rank decides, before any rank writes, so that they all share out the same list.
        decided = {}
        if ranks.rank == 0:
            announce(listing)
            weights = model.sha256()
            stack.enter_context(
                claiming(output.path, [described, output.postfix, output.ext, str(settings.model.checkpoint)])
            )
            decided = _decide(listing.entries, prompt, settings, weights.result)
            _report_refused(decided, settings)
        outcomes = ranks.gather(decided)[0]
        share = [entry for entry, outcome in outcomes.items() if outcome.outcome == "to do"][ranks.rank :: ranks.count]
        finished: dict[Entry, Outcome] = {}

        def conclude(backends: Sequence[str], *shares: dict[Entry, Outcome]) -> Summary:
            final = {
                entry: Outcome("not run", "the run was interrupted") if planned.outcome == "to do" else planned
                for entry, planned in outcomes.items()
            }
            for theirs in shares:
                final |= {
                    entry: replace(outcome, reason=outcome.reason or outcomes[entry].reason)
                    for entry, outcome in theirs.items()
                }
            summary = write_summary(listing, final, backends, time.perf_counter() - start, output, described)
            _log_end(summary, path)
            return summary

        try:
            if share:
                _segment(share, prompt, model, finished)
        except KeyboardInterrupt:
            if ranks.count == 1:
                conclude([], finished)
            raise
        backends, shares = zip(*ranks.gather((model.backend if share else None, finished)), strict=True)
        summary = conclude([name for name in backends if name], *shares) if ranks.rank == 0 else Summary({})
        # torchrun stops every rank as soon as one fails, so none leaves before the summary is out.
        scans = ranks.gather(summary.document.get("scans", []))[0]

    if failed := sum(row["outcome"] == "failed" for row in scans):
        return replace(
            summary, error=f"{failed} of {len(scans)} scans failed. {path} has the causes; a rerun retries them."
        )
    return summary


def rehearse(listing: Listing, prompt: Prompt, model: Model, *, resume: bool) -> Summary:
    """What a run would do. Nothing is written or downloaded, and no voxel is read."""
    settings = model.settings

    def weights() -> str | None:
        return model.sha256().result() if settings.model.checkpoint.is_file() else None

    outcomes = _decide(listing.entries, prompt, settings, cache(weights))
    if not resume:
        outcomes = {
            entry: Outcome("to do", "a scan on its own always runs") if outcome.has_result else outcome
            for entry, outcome in outcomes.items()
        }
    for entry in [entry for entry, outcome in outcomes.items() if outcome.outcome == "to do"]:
        try:
            check_present(entry.found.path)
        except Vista3dError as error:
            outcomes[entry] = Outcome("failed", str(error))
    summary = Summary(summarise(outcomes, listing.passed_over))
    log.info("Scans: %s. Nothing was written.", summary.counts)
    return summary


def job_for(entry: Entry, prompt: Prompt) -> Job:
    return Job(entry.found.path, prompt, entry.label_map, entry.stem, entry.found.series or entry.found.wanted)


def announce(listing: Listing, *, everything: bool = False) -> None:
    """Warn of what is passed over and may be a scan. With `everything`, which has no summary, name the rest too."""
    shown = sorted(
        (other for other in listing.passed_over if other.notable or everything), key=lambda other: not other.notable
    )
    for other in shown[:_MOST_ANNOUNCED]:
        log.log(logging.WARNING if other.notable else logging.INFO, "Passed over %s: %s.", other.path, other.reason)
    if len(shown) > _MOST_ANNOUNCED:
        log.warning("Passed over %d more. --dry-run lists them all.", len(shown) - _MOST_ANNOUNCED)


def _decide(
    entries: Sequence[Entry], prompt: Prompt, settings: Settings, weights_sha256: Callable[[], str | None]
) -> dict[Entry, Outcome]:
    described = record.describe_settings(settings, prompt)

    def decide(entry: Entry) -> Outcome:
        found = entry.found
        if found.error:
            return Outcome("failed", found.error)
        wanted = described | {"series": found.wanted}
        try:
            scan = identify_scan(found.path, found.series)
        except Vista3dError:
            return Outcome("to do", "the scan cannot be read")
        checked = record.check_result(entry.label_map, scan, wanted, weights_sha256)
        if isinstance(checked, str):
            return Outcome("to do", checked)
        return Outcome("skipped", "its result is complete", warnings=checked.get("warnings", ()))

    return {entry: decide(entry) for entry in entries}


def _report_refused(outcomes: dict[Entry, Outcome], settings: Settings) -> None:
    for entry, outcome in outcomes.items():
        if outcome.outcome == "failed":
            log.error("%s", outcome.reason)
            with suppress(Vista3dError):
                set_aside_stale(entry.label_map, identify_scan(entry.found.path), settings.output)


def _segment(entries: Sequence[Entry], prompt: Prompt, model: Model, outcomes: dict[Entry, Outcome]) -> None:
    jobs = {job_for(entry, prompt): entry for entry in entries}
    counter = itertools.count(1)

    def finished(job: Job, result: Result | Exception) -> None:
        place = f"[{next(counter)}/{len(jobs)}]"
        if isinstance(result, Result):
            seconds = {stage: value for stage, value in result.seconds.items() if stage != "total"}
            seconds["total"] = sum(seconds.values())  # Without the wait for other scans.
            outcomes[jobs[job]] = Outcome("done", "", seconds, result.warnings)
            log.info("%s %s, %.2f s", place, job.label_map, seconds["total"])
        else:
            cause = str(result) if isinstance(result, Vista3dError) else f"{type(result).__name__}: {result}"
            outcomes[jobs[job]] = Outcome("failed", cause)
            log.error("%s %s", place, cause if str(job.image) in cause else f"{job.image}: {cause}")

    run_jobs(model, jobs, finished)


def _log_end(summary: Summary, path: Path) -> None:
    for backend in summary.document["backends"]:
        log.info("Backend: %s", backend)
    log.info("Scans: %s, in %.1f s. Summary: %s", summary.counts, summary.document["seconds"], path)
    for name, title in (("statistics.csv", "Statistics"), ("report.html", "Report")):
        if path.with_name(name) in summary.paths:
            log.info("%s: %s", title, path.with_name(name))

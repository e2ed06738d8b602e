"""Run a cohort: skip what is complete, share out the rest, and write a summary that accounts for everything."""

import itertools
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from threading import Event

import xxhash

from ..anatomy.prompts import Prompt
from ..common.errors import DeviceError, Vista3dError
from ..common.logs import log
from ..common.urls import Url
from ..outputs.cohort_tables import summary_place
from ..outputs.destination import check_destination
from ..outputs.record import describe_settings
from ..outputs.save import set_aside_stale
from ..runtime.job import ModelLike, run_pipelined
from ..volumes.identity import identify_scan
from .claim import claiming
from .garbage import rare_collections
from .jobs import local_destination, segment_entry
from .listing import Listing
from .ranks import Ranks, joined_ranks
from .resume import Wanted, decide
from .scans import Entry, Outcome
from .slurm import SlurmTask, slurm_task
from .summary import Summary
from .tables import Tables


def run_cohort(listing: Listing, prompt: Prompt, model: ModelLike) -> Path:
    """Segment a cohort, and return its summary's path. If a scan failed, raise after all the others have run."""
    summary = segment_cohort(listing, prompt, model)
    if summary.error:
        raise Vista3dError(summary.error)
    return summary_place(model.settings.output).record


def segment_cohort(listing: Listing, prompt: Prompt, model: ModelLike, ray_address: str | None = None) -> Summary:
    """Segment what is not complete: here, or on the Ray cluster at an address, or this rank's or task's share of it.

    Under torchrun, only the first rank's summary has a document and paths.
    """
    run = _Run(listing, prompt, model, ray_address)
    if not isinstance(run.summary_path, Url):
        check_destination(run.summary_path, None)
    for warning in prompt.warnings:
        log.warning("%s", warning)

    with joined_ranks() as ranks, ExitStack() as stack:
        # One rank decides, before any rank writes, so that they all share out the same list.
        if ranks.rank == 0:
            run.prepare(stack)
        run.outcomes = ranks.gather(run.outcomes)[0]
        try:
            task = slurm_task() if ranks.count == 1 and ray_address is None else None
            if task:
                run.segment_as_task(task)
            else:
                run.segment(run.unfinished(list(run.outcomes))[ranks.rank :: ranks.count])
        except KeyboardInterrupt:
            if ranks.count == 1:
                run.conclude()
            raise
        except Vista3dError:
            if ranks.count == 1 and run.finished:
                run.conclude()
            raise
        return run.conclude_among(ranks)


class _Run:
    """The state of one run of a cohort."""

    def __init__(self, listing: Listing, prompt: Prompt, model: ModelLike, ray_address: str | None) -> None:
        self._began = time.perf_counter()
        self._listing = listing
        self._prompt = prompt
        self._model = model
        self._ray_address = ray_address
        settings = model.settings
        described = describe_settings(settings, prompt)
        job = [described, settings.output.postfix, settings.output.ext, str(settings.model.checkpoint)]
        self._wanted = Wanted(described, cache(lambda: model.sha256().result()), settings.output.path)
        self._tables = Tables(listing, settings, self._wanted, xxhash.xxh64_hexdigest(json.dumps(job).encode()))
        self.summary_path = summary_place(settings.output).record
        self.outcomes: dict[Entry, Outcome] = {}
        """Every entry's outcome as it stood before this process ran anything."""
        self.finished: dict[Entry, Outcome] = {}
        self._backends: list[str] = []

    @rare_collections()
    def prepare(self, stack: ExitStack) -> None:
        """Claim the output folder until `stack` closes, and decide what is to do."""
        self._listing.announce()
        self._model.sha256()  # Downloads the weights if need be, and hashes them meanwhile.
        output = self._model.settings.output
        stack.enter_context(claiming(output.path, self._tables.job_digest, self._tables.access))
        self._listing.index.save()
        self.outcomes = decide(self._listing.entries, self._wanted)
        for entry, outcome in self.outcomes.items():
            if outcome.status == "failed":
                log.error("%s", outcome.reason)
            if entry.scan.is_damaged:
                self._set_aside_stale(entry)

    def unfinished(self, entries: Sequence[Entry]) -> list[Entry]:
        return [entry for entry in entries if self.outcomes[entry].status == "to do"]

    def segment(self, entries: Sequence[Entry]) -> None:
        """Segment these entries, and note the outcome of each in `finished`."""
        if not entries:
            return
        counter = itertools.count(1)

        def finish(entry: Entry, outcome: Outcome) -> None:
            self.finished[entry] = outcome
            log_outcome(f"[{next(counter)}/{len(entries)}]", entry, outcome)

        if self._ray_address is None:
            _segment_here(entries, self._prompt, self._model, finish)
            self._backends = [self._model.backend]
        else:
            from .cluster import segment_on_ray

            self._backends = segment_on_ray(self._ray_address, entries, self._prompt, self._model.settings, finish)

    def segment_as_task(self, task: SlurmTask) -> None:
        """Segment an `srun` task's share, and then what is left of the shares that no task is at work on."""
        entries = list(self.outcomes)
        folder = self._model.settings.output.path
        with task.announced(entries, folder):
            self.segment(self.unfinished(task.share(entries)))
            for share in task.unattended(entries, folder):
                now = decide(self.unfinished(share), self._wanted)
                self.segment([entry for entry, outcome in now.items() if outcome.status == "to do"])
        for entry in self.unfinished(entries):
            self.finished.setdefault(entry, Outcome("left"))

    @rare_collections()
    def conclude(self) -> Summary:
        """Write the summary and the tables, and log where they are."""
        final = {}
        for entry, planned in self.outcomes.items():
            outcome = self.finished.get(entry, planned)
            if outcome.status == "to do":
                outcome = Outcome("not run", "the run was interrupted")
            final[entry] = replace(outcome, reason=outcome.reason or planned.reason)
        summary = self._tables.write(final, self._backends, time.perf_counter() - self._began)
        log_end(summary, self.summary_path)
        return summary

    def conclude_among(self, ranks: Ranks) -> Summary:
        """Gather what all ranks did, and have the first one conclude. Every rank's summary has the same error."""
        shares = ranks.gather((self._backends, self.finished))
        summary = Summary({})
        if ranks.rank == 0:
            self._backends = [backend for backends, _ in shares for backend in backends]
            self.finished = {entry: outcome for _, finished in shares for entry, outcome in finished.items()}
            summary = self.conclude()
        # torchrun stops every rank as soon as one fails, so none may leave before the summary is out.
        failed = ranks.gather(summary.failed if ranks.rank == 0 else 0)[0]
        if not failed:
            return summary
        error = (
            f"{failed} of {len(self.outcomes)} scans failed. {self.summary_path} has the causes; a rerun retries them."
        )
        return replace(summary, error=error)

    def _set_aside_stale(self, entry: Entry) -> None:
        """Set aside the old result of a scan that is now damaged, so that it cannot pass for current."""
        output = self._model.settings.output
        with suppress(Vista3dError), local_destination(entry, output) as (label_map, local_output):
            set_aside_stale(label_map, identify_scan(entry.scan.path), local_output)


def _segment_here(
    entries: Sequence[Entry], prompt: Prompt, model: ModelLike, finish: Callable[[Entry, Outcome], None]
) -> None:
    def run(entry: Entry, cancel: Event) -> None:
        try:
            outcome = segment_entry(model, entry, prompt, cancel)
        except DeviceError as error:
            outcome = Outcome("failed", str(error))
        finish(entry, outcome)

    model.load()
    run_pipelined(run, entries)


def log_outcome(position: str, entry: Entry, outcome: Outcome) -> None:
    if outcome.status == "skipped":
        log.info("%s %s is kept: its scan has passed today's checks.", position, entry.label_map)
    elif outcome.has_result:
        log.info("%s %s, %.2f s", position, entry.label_map, outcome.seconds["total"])
    elif str(entry.scan.path) in outcome.reason:
        log.error("%s %s", position, outcome.reason)
    else:
        log.error("%s %s: %s", position, entry.scan.path, outcome.reason)


def log_end(summary: Summary, path: Path) -> None:
    for backend in summary.document["backends"]:
        log.info("Backend: %s", backend)
    log.info("Scans: %s, in %.1f s. Summary: %s", summary.counts, summary.document["seconds"], path)
    for name, title in (("statistics.csv", "Statistics"), ("report.html", "Report")):
        if path.with_name(name) in summary.paths:
            log.info("%s: %s", title, path.with_name(name))

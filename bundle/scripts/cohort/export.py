"""Export a cohort: pair each scan with its file of labels by name, and write the outputs and the cohort's tables."""

import itertools
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from threading import Event

from ..anatomy.prompts import Prompt
from ..common.errors import InputError, Vista3dError
from ..common.logs import log
from ..config.settings import OutputSettings, Settings
from ..outputs.label_files.pairing import Key, Pairs, find_label_files, key_of, pair_by_name, without_variants
from ..outputs.record import describe_settings
from ..runtime.export import export_labels
from ..runtime.job import run_pipelined
from .claim import claiming
from .jobs import outcome_of, staged_job
from .listing import Listing
from .resume import Wanted
from .run import log_end, log_outcome
from .scans import Entry, Outcome, PassedOver
from .summary import Summary
from .tables import Tables

_NO_PROMPT = Prompt(())
_JOB = "export"


def export_cohort(listing: Listing, folder: Path, names: Mapping[int, str] | None, settings: Settings) -> Summary:
    """Export the labels in `folder` for the listing's scans. A scan that has none fails, and the others go on."""
    began = time.perf_counter()
    listing, pairs = _pair(listing, folder, settings.output)
    listing.announce()
    outcomes = {entry: Outcome("not run", "the run was interrupted") for entry in listing.entries}
    counter = itertools.count(1)

    def export(entry: Entry, _: Event) -> None:
        try:
            if entry.scan.error or entry not in pairs.paired:
                raise InputError(entry.scan.error or f"{entry.scan.path} has no labels: {pairs.lone_items[entry]}.")
            with staged_job(entry, _NO_PROMPT, settings.output) as job:
                outcomes[entry] = outcome_of(export_labels(job, pairs.paired[entry], names, settings))
        except Vista3dError as error:
            outcomes[entry] = Outcome("failed", str(error))
        log_outcome(f"[{next(counter)}/{len(outcomes)}]", entry, outcomes[entry])

    own_settings = frozenset({"classes", "layers", "base"})
    wanted = Wanted(describe_settings(settings, _NO_PROMPT), lambda: None, settings.output.path, own_settings)
    tables = Tables(listing, settings, wanted, _JOB)
    with claiming(settings.output.path, _JOB, tables.access):
        try:
            run_pipelined(export, listing.entries)
        finally:
            summary = tables.write(outcomes, [], time.perf_counter() - began)
    path = summary.paths[-1]
    log_end(summary, path)
    if summary.failed:
        return replace(summary, error=f"{summary.failed} of {len(outcomes)} scans failed. {path} has the causes.")
    return summary


def _pair(listing: Listing, folder: Path, output: OutputSettings) -> tuple[Listing, Pairs[Entry]]:
    """Pair scans and labels. The new listing has no scan from `folder`, and passes over the labels that have none."""
    entries = list(listing.entries)
    if folder != listing.root and folder.is_relative_to(listing.root):
        entries = [entry for entry in entries if not entry.scan.path.is_relative_to(folder)]
    scans = {entry.scan.path for entry in entries}
    found = find_label_files(folder, excluded=[] if folder.is_relative_to(output.path) else [output.path])
    files, variants = without_variants({path: key for path, key in found.items() if path not in scans})
    pairs = pair_by_name({entry: _key(entry, output) for entry in entries}, files, "scan", f"file in {folder}")
    if not pairs.paired:
        raise InputError(
            f"None of the {len(entries)} scans pairs with one of the {len(files)} files of labels in {folder}. "
            "Give each the name of its scan. If both lie in one folder, pick the scans with --glob."
        )
    for path, reason in variants.items():
        log.info("Passed over %s: %s.", path, reason)
    others = [other for other in listing.passed_over if other.path not in found and other.path != folder]
    others += [PassedOver(path, reason, notable=True) for path, reason in pairs.lone_files.items()]
    return replace(listing, entries=entries, passed_over=others), pairs


def _key(entry: Entry, output: OutputSettings) -> Key:
    """What a scan is called: the place that `segment` would give its result."""
    folder = entry.label_map.parent.parent if output.separate_folder else entry.label_map.parent
    return key_of(Path(*folder.relative_to(output.path).parts, f"{entry.stem}.nii"))

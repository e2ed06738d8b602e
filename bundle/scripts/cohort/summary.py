"""The summary, which accounts for everything that a cohort's listing found."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..outputs.destination import is_overlap_file, record_path
from ..outputs.record_file import FORMAT_VERSION, Record, read_record
from ..outputs.result import Result
from .scans import CohortScan, Entry, Outcome, PassedOver

TABLE_PREFIXES = ("summary.", "statistics.", "report.")
"""What the names of a cohort's own files start with."""


@dataclass(frozen=True)
class Summary:
    """What a run has to tell its caller."""

    document: Record
    """The content of `summary.json`, for this run's own scans."""
    paths: Sequence[Path] = ()
    """The files that were written, or were complete already."""
    error: str | None = None

    @property
    def counts(self) -> str:
        """The number of scans of each status as text, such as `3 done, 1 failed`."""
        counts = Counter(row["outcome"] for row in (*self.document["scans"], *self.document["passed_over"]))
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())

    @property
    def failed(self) -> int:
        return sum(row["outcome"] == "failed" for row in self.document["scans"])


def summarise(
    outcomes: Mapping[Entry, Outcome],
    passed_over: Sequence[PassedOver],
    backends: Sequence[str] = (),
    seconds: float = 0,
) -> Record:
    """The summary's JSON document."""
    return {
        "format_version": FORMAT_VERSION,
        "backends": backends,
        "seconds": round(seconds, 3),
        "scans": [describe_outcome(entry, outcome) for entry, outcome in outcomes.items()],
        "passed_over": [
            {"image": str(other.path), "outcome": "passed over", "reason": other.reason} for other in passed_over
        ],
    }


def describe_outcome(entry: Entry, outcome: Outcome) -> Record:
    """A scan's item in the summary."""
    has_label_map = outcome.has_result or outcome.status == "to do"
    return {
        "image": str(entry.scan.path),
        "series": entry.scan.key,
        "label_map": str(entry.label_map) if has_label_map else None,
        "outcome": outcome.status,
        "reason": outcome.reason,
        "seconds": {stage: round(value, 3) for stage, value in outcome.seconds.items()},
        "warnings": outcome.warnings,
        "error": outcome.reason if outcome.status == "failed" else None,
    }


def summarise_one(result: Result, label_map: Path, passed_over: Sequence[PassedOver] = ()) -> Summary:
    """The summary of a scan on its own, which is shown but not written."""
    volume = result.volume
    scan = CohortScan(volume.source.path or Path(volume.name), key=volume.series.key if volume.series else None)
    outcomes = {Entry(scan, volume.name, label_map): Outcome("done", "", result.seconds, result.warnings)}
    document = summarise(outcomes, passed_over, [result.backend], result.seconds["total"])
    files = (read_record(record_path(label_map)) or {}).get("files", ())
    files = [name for name in files if not is_overlap_file(name)]  # Like the record, it only serves the label map.
    names = dict.fromkeys(name.partition("/")[0] for name in files)  # A subfolder stands for the files in it.
    return Summary(document, [label_map.parent / name for name in names])

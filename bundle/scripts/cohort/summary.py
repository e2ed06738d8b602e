"""The summary that accounts for everything that was found, and the tables that go with it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..common.errors import InputError, Vista3dError
from ..config.settings import OutputSettings
from ..outputs import record
from ..outputs.cohort_tables import summarised, summary_place, unlisted_tables
from ..outputs.destination import record_path
from ..outputs.record_file import FORMAT_VERSION, Record, is_listed, read_record
from ..outputs.result import Result
from ..outputs.statistics import load_statistics, series_columns, write_table
from ..outputs.writers import per_scan
from .listing import Entry, Listing
from .report import Row, write_page, write_wide_table
from .search import Found, PassedOver


@dataclass(frozen=True)
class Outcome:
    outcome: Literal["done", "skipped", "failed", "not run", "to do"]
    reason: str = ""
    """Why it failed, was skipped or is to run."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    warnings: Sequence[str] = ()

    @property
    def has_result(self) -> bool:
        return self.outcome in ("done", "skipped")


@dataclass(frozen=True)
class Summary:
    document: Record
    paths: Sequence[Path] = ()
    """Of what was written or is complete."""
    error: str | None = None

    @property
    def counts(self) -> str:
        counts = Counter(row["outcome"] for key in ("scans", "passed_over") for row in self.document[key])
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def summarise(
    outcomes: Mapping[Entry, Outcome],
    passed_over: Sequence[PassedOver],
    backends: Sequence[str] = (),
    seconds: float = 0,
) -> Record:
    scans = [
        {
            "image": str(entry.found.path),
            "series": entry.found.key,
            "label_map": str(entry.label_map) if outcome.has_result or outcome.outcome == "to do" else None,
            "outcome": outcome.outcome,
            "reason": outcome.reason,
            "seconds": {stage: round(value, 3) for stage, value in outcome.seconds.items()},
            "warnings": outcome.warnings,
            "error": outcome.reason if outcome.outcome == "failed" else None,
        }
        for entry, outcome in outcomes.items()
    ]
    others = [{"image": str(other.path), "outcome": "passed over", "reason": other.reason} for other in passed_over]
    head = {"format_version": FORMAT_VERSION, "backends": backends, "seconds": round(seconds, 3)}
    return head | {"scans": scans, "passed_over": others}


def summarise_one(result: Result, label_map: Path, passed_over: Sequence[PassedOver] = ()) -> Summary:
    """For a scan on its own, whose summary is shown but not written."""
    volume = result.volume
    entry = Entry(Found(Path(str(volume)), key=volume.series.key if volume.series else None), volume.name, label_map)
    outcome = Outcome("done", "", result.seconds, result.warnings)
    document = summarise({entry: outcome}, passed_over, [result.backend], result.seconds["total"])
    files = (read_record(record_path(label_map)) or {}).get("files", ())
    return Summary(document, [label_map.parent / name for name in dict.fromkeys(name.split("/")[0] for name in files)])


def write_summary(
    listing: Listing,
    outcomes: Mapping[Entry, Outcome],
    backends: Sequence[str],
    seconds: float,
    output: OutputSettings,
    described: Mapping[str, Any],
) -> Summary:
    """Write the summary, and the tables that `output` asks for. `described` holds the settings of the results."""
    outcomes, rows = dict(outcomes), []
    for entry, outcome in outcomes.items() if "statistics" in per_scan(output.outputs) else ():
        try:
            rows.append(_row(entry, outcome, listing.root, output, described))
        except Vista3dError as error:
            outcomes[entry] = Outcome("failed", str(error))
            rows.append(_row(entry, outcomes[entry], listing.root, output, described))
    document = summarise(outcomes, listing.passed_over, backends, seconds) | {"output_path": str(output.path)}

    place, names = summary_place(output), []
    with place.staging() as staged:
        if rows:
            write_table([row.statistics for row in rows if row.statistics], staged / "statistics.csv")
            names.append("statistics.csv")
        if "report" in output.outputs:
            for other in listing.passed_over:
                if other.notable:
                    rows.append(Row(_name(other.path, listing.root), str(other.path), "passed over", [other.reason]))
            write_page(rows, staged / "report.html")
            write_wide_table(rows, staged / "report.csv")
            names += ["report.html", "report.csv"]
        ours = {entry.label_map for entry in outcomes}
        if unlisted := unlisted_tables(read_record(place.record)):
            place.make_way(unlisted, lambda earlier: summarised(earlier, output) <= ours)
        place.publish(staged, names, document, lambda earlier: summarised(earlier, output) <= ours)
    label_maps = [entry.label_map for entry, outcome in outcomes.items() if outcome.has_result]
    return Summary(document, [*label_maps, *(output.path / name for name in names), place.record])


def _row(entry: Entry, outcome: Outcome, root: Path, output: OutputSettings, described: Mapping[str, Any]) -> Row:
    """The numbers come from the file that the result's own record lists, and the scan's path from today's listing."""
    found, folder = entry.found, entry.label_map.parent
    name = _name(found.path, root) + (f", series {found.key}" if found.key else "")
    if not outcome.has_result:
        return Row(name, str(found.path), outcome.outcome, [outcome.reason.replace(f"{root}/", "")])
    made = read_record(record_path(entry.label_map)) or {}
    statistics, preview = _listed(made, "_statistics", ".json"), _listed(made, "_preview", ".png")
    if not statistics or record.differences(made, described) or not is_listed(made, folder, statistics):
        raise InputError(f"{entry.label_map} or its statistics changed while the cohort ran. Run it again.")
    numbers = load_statistics(folder / statistics) | {"scan": str(found.path)}
    numbers |= series_columns(found.series) if found.series else {}
    picture = preview and (folder / preview).relative_to(output.path).as_posix()
    return Row(name, str(found.path), "done", outcome.warnings, numbers, picture)  # In this run or an earlier one.


def _listed(made: Record, ending: str, suffix: str) -> str | None:
    """A result with another postfix may have taken the usual name."""
    return next((name for name in made.get("files", ()) if re.search(rf"{ending}(\.kept-\d+)?\{suffix}$", name)), None)


def _name(path: Path, root: Path) -> str:
    return str(path.relative_to(root) if root in path.parents else path.name if path == root else path)

"""Turn a scan's result into a row of the cohort's tables, once its record proves that it is still that scan's."""

import re
from pathlib import Path

from ..common.errors import InputError
from ..outputs.destination import record_path
from ..outputs.record import differences
from ..outputs.record_file import Record, is_listed, read_record
from ..outputs.statistics import SERIES_COLUMNS, load_statistics
from .report import Row
from .resume import Wanted
from .scans import Entry, Outcome


def proven_record(entry: Entry, outcome: Outcome, wanted: Wanted) -> Record:
    """Read the record of a scan's result. Raises `InputError` if it is no longer the result that this run reported."""
    if outcome.scan_sha256 is None:
        raise InputError(f"{entry.scan.path} changed while it was read. Run again.")
    record = read_record(record_path(entry.label_map))
    if record is None or "input" not in record:
        raise InputError(f"The record of {entry.label_map} was changed or deleted while the cohort ran. Run again.")
    made = record["input"]
    dicom = entry.scan.dicom
    if made.get("sha256") != outcome.scan_sha256 or (dicom and made.get("series", dicom.digest) != dicom.digest):
        raise InputError(
            f"While the cohort ran, the result of another scan, {made.get('path')}, took the place of "
            f"{entry.label_map}. Give each cohort an output folder of its own, or segment both in one command."
        )
    changed = set(differences(record, wanted.settings)) - wanted.own_settings
    if changed or record["weights"].get("sha256") != wanted.weights_sha256():
        raise InputError(f"While the cohort ran, {entry.label_map} was made with other settings or weights. Run again.")
    return record


def result_row(entry: Entry, outcome: Outcome, record: Record, root: Path, output_folder: Path) -> Row:
    """The row of a result. Its numbers come from the file that `record` lists, and its path from today's listing."""
    scan = entry.scan
    folder = entry.label_map.parent
    name = _listed_name(record, "_statistics", ".json")
    statistics = load_statistics(folder / name) if name else {}
    if name is None or not is_listed(record, folder, name):  # Checked last, so that it covers what was just read.
        raise InputError(f"The statistics of {entry.label_map} changed while the cohort ran. Run again.")
    statistics["scan"] = str(scan.path)
    if scan.dicom:
        statistics |= zip(SERIES_COLUMNS, (scan.dicom.tags.number, scan.dicom.tags.description), strict=True)
    preview = _listed_name(record, "_preview", ".png")
    if preview:
        preview = "/".join((folder / preview).relative_to(output_folder).parts)
    # To a reader of the tables, a result from an earlier run is just as done.
    return Row(
        _title(entry, root),
        str(scan.path),
        "done",
        outcome.warnings,
        statistics,
        preview,
        findings=record.get("findings", ()),
    )


def empty_row(entry: Entry, outcome: Outcome, root: Path) -> Row:
    """The row of a scan that has no result."""
    return Row(_title(entry, root), str(entry.scan.path), outcome.status, [outcome.reason.replace(f"{root}/", "")])


def short_name(path: Path, root: Path) -> str:
    """A path as the report shows it: from `root`, where it lies below that."""
    if path == root:
        return path.name
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _title(entry: Entry, root: Path) -> str:
    name = short_name(entry.scan.path, root)
    return f"{name}, series {entry.scan.key}" if entry.scan.key else name


def _listed_name(record: Record, ending: str, suffix: str) -> str | None:
    """The name of one of a result's files. It holds `.kept-N` if a result with another postfix took the usual one."""
    pattern = re.compile(rf"{ending}(\.kept-\d+)?{re.escape(suffix)}$")
    return next(filter(pattern.search, record["files"]), None)

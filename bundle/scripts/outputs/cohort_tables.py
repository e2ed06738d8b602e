"""Keep a cohort's summary and tables true: they are set aside before any label map that they describe changes."""

from pathlib import Path

from ..common.access import PUBLIC, Access
from ..config.settings import OutputSettings
from .destination import record_path
from .place import Place
from .record_file import Record, read_record


def summary_place(output: OutputSettings, access: Access = PUBLIC) -> Place:
    """Where a cohort's summary and tables lie. `access` is what all its scans have in common."""
    return Place(output.path / "summary.json", "/", access)  # No scan has that stem.


def summarised(summary: Record, output: OutputSettings) -> set[Path]:
    """The label maps that a summary stands for, also if the output folder has moved since."""
    try:
        folder = summary.get("output_path", output.path)
        label_maps = [Path(row["label_map"]) for row in summary["scans"] if row["label_map"]]
        return {output.path / label_map.relative_to(folder) for label_map in label_maps}
    except (LookupError, TypeError, ValueError):
        return {output.path}


def unlisted_tables(summary: Record | None) -> list[str]:
    """The tables that belong to a summary of the first release, which did not list them."""
    return ["statistics.csv"] if summary and "files" not in summary else []


def set_aside_tables(label_map: Path, output: OutputSettings, replaced: bool) -> None:
    """Set aside the tables that describe a label map. They count as outdated if it is `replaced`, and else are kept."""
    place = summary_place(output)
    if not place.record.exists() or place.record == record_path(label_map):
        return
    with place.staging():
        summary = read_record(place.record)
        if summary and summary.get("files", True) and label_map in summarised(summary, output):
            place.make_way(unlisted_tables(summary), lambda _: replaced)

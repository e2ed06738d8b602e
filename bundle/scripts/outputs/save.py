"""Where a result goes, and the one way by which it is written."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from ..common.errors import InputError, ResourceError, Vista3dError
from ..common.logs import log
from ..config.settings import OutputSettings
from ..volumes.write import write_labels
from . import record
from .ownership import FORMAT_VERSION, Place, Record, is_listed, read_record
from .writers import check_outputs, write_outputs

if TYPE_CHECKING:
    from .result import Result


def label_map_path(output: OutputSettings, name: str, subfolder: Path = Path()) -> Path:
    folder = output.path / subfolder / (name if output.separate_folder else "")
    return folder / f"{name}{label_map_ending(output)}"


def label_map_ending(output: OutputSettings) -> str:
    return f"_{output.postfix}{output.ext}" if output.postfix else output.ext


def check_destination(label_map: Path, scan: Path | None) -> None:
    """Refuse, before the work, a place that could not take the result or that holds the scan itself."""
    existing = next(folder for folder in label_map.parents if os.path.exists(folder))  # noqa: PTH110 - Path's raises
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ResourceError(f"Cannot write {label_map}: {existing} is not a writable folder. Choose another.")
    if scan is not None and os.path.realpath(label_map) == os.path.realpath(scan):
        raise InputError(f"The label map would replace its own scan, {scan}. Set output_postfix.")


def save_result(result: "Result", label_map: Path, output: OutputSettings) -> list[Path]:
    """Write the label map, the other outputs and then the record. Returns the paths of all but the record.

    Nothing is moved until every file is ready, and only an earlier result for the same scan and prompt is replaced.
    """
    start, volume = time.perf_counter(), result.volume
    check_destination(label_map, volume.source.path)
    for warning in (warnings := check_outputs(output.outputs, volume)):
        log.warning("%s: %s", volume, warning)
    place = Place(record.record_path(label_map), volume.name)
    with place.staging() as staged:
        write_labels(result.labels, volume, staged / label_map.name, dtype=output.dtype)
        others = write_outputs(output.outputs, result.labelled, staged)
        names = [label_map.name, *(path.relative_to(staged).as_posix() for path in others)]
        described = _describe(result, output)
        described["warnings"] = [*result.warnings, *warnings]
        described["seconds"]["write"] = round(time.perf_counter() - start, 3)

        def supersedes(earlier: Record) -> bool:
            return "input" in earlier and record.answers_the_same(earlier, described)

        earlier = read_record(place.record) or {}
        if (earlier or label_map.exists()) and not is_listed(earlier, staged, label_map.name):
            _set_aside_tables(label_map, output, replaced=supersedes(earlier))
        place.publish(staged, names, described, supersedes)
    return [label_map.parent / name for name in names]


def set_aside_stale(label_map: Path, scan: Path, output: OutputSettings) -> None:
    """For a scan that cannot be read: the result for what used to lie at its path must not pass for its own."""
    place = Place(record.record_path(label_map), label_map.name.removesuffix(label_map_ending(output)))
    with suppress(Vista3dError, LookupError, TypeError):
        earlier = read_record(place.record) or {}
        was = Path(earlier["input"]["path"])
        if (was == scan or not was.exists()) and not record.is_of_scan(earlier, scan):
            with place.staging():
                _set_aside_tables(label_map, output, replaced=False)
                place.make_way((), lambda _: False)


def summary_place(output: OutputSettings) -> Place:
    return Place(output.path / "summary.json", "/")  # No scan has that stem.


def summarised(summary: Record, output: OutputSettings) -> set[Path]:
    """The label maps that a summary stands for, also if the output folder has moved since."""
    with suppress(LookupError, TypeError, ValueError):
        folder = summary.get("output_path", output.path)
        return {
            output.path / Path(row["label_map"]).relative_to(folder) for row in summary["scans"] if row["label_map"]
        }
    return {output.path}


def unlisted_tables(summary: Record | None) -> list[str]:
    """The first release's summaries do not list their table."""
    return ["statistics.csv"] if summary and "files" not in summary else []


def _set_aside_tables(label_map: Path, output: OutputSettings, replaced: bool) -> None:
    """A cohort's tables go before any label map that they describe."""
    place = summary_place(output)
    if not place.record.exists() or place.record == record.record_path(label_map):
        return
    with place.staging():
        summary = read_record(place.record)
        if summary and summary.get("files", True) and label_map in summarised(summary, output):
            place.make_way(unlisted_tables(summary), lambda _: replaced)


def _describe(result: "Result", output: OutputSettings) -> Record:
    origin = result.origin
    settings = record.describe_settings(replace(origin.settings, output=output), result.prompt)
    weights = (
        {"path": None, "sha256": None}
        if origin.weights_sha256 is None
        else {"path": str(origin.settings.model.checkpoint), "sha256": origin.weights_sha256()}
    )
    given = result.labels if origin.weights_sha256 is None else result.label_map.under
    if given is not None:  # The settings alone would not make these labels again.
        settings["base"] = xxhash.xxh128_hexdigest(given.ravel("F").data)
    return {
        "format_version": FORMAT_VERSION,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "input": {**origin.scan(), "series": record.describe_series(result.volume.series)},
        "weights": weights,
        "settings": settings,
        "names": {str(class_id): name for class_id, name in result.names.items()},
        "backend": result.backend,
        "versions": record.describe_versions(),
        "seconds": {stage: round(value, 3) for stage, value in result.seconds.items() if stage != "load"},
    }

"""Save a result: all its files at once, and last their record, the JSON file that says how they were made."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from ..common.background import in_background
from ..common.errors import Vista3dError
from ..common.logs import log
from ..config.settings import OutputSettings
from ..volumes.identity import ScanIdentity
from ..volumes.write import write_labels
from .cohort_tables import set_aside_tables
from .destination import check_destination, label_map_ending, overlap_path, record_path
from .place import Place
from .record import Origin, answers_the_same
from .record_file import FORMAT_VERSION, Record, is_listed, read_record
from .slicer import write_overlap
from .structures import Labelled
from .writers import check_outputs, write_outputs


def save_labels(labelled: Labelled, origin: Origin, describe: Callable[[], Record], label_map: Path) -> list[Path]:
    """Write the label map, the outputs of `origin.settings`, and then the record. Returns all but the record's path.

    `describe` gives the result's own part of the record, and runs beside the writing. Nothing is moved until every
    file is ready, and only an earlier result for the same scan and prompt is replaced.
    """
    start = time.perf_counter()
    volume = labelled.volume
    output = origin.settings.output
    check_destination(label_map, volume.source.path)
    warnings = check_outputs(output.outputs, volume)
    labels = labelled.labels  # Before `describe` starts, or both threads would assemble the same arrays.
    described = in_background(describe)

    place = Place(record_path(label_map), volume.name, origin.scan.access(label_map.parent))
    with place.staging() as staged:
        write_labels(labels, volume, staged / label_map.name, dtype=output.dtype)
        facts = described.result()
        for warning in (*warnings, *facts["findings"]):
            log.warning("%s: %s", volume, warning)
        others = write_overlap(labelled, staged / overlap_path(label_map).name)
        others += write_outputs(output.outputs, labelled, staged)
        names = [label_map.name, *(path.relative_to(staged).as_posix() for path in others)]
        record = {
            "format_version": FORMAT_VERSION,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            **origin.describe(),
            **facts,
        }
        record["warnings"] = [*facts["warnings"], *warnings]
        record["seconds"] = facts["seconds"] | {"write": round(time.perf_counter() - start, 3)}

        def supersedes(earlier: Record) -> bool:
            return answers_the_same(earlier, record, origin.scan)

        earlier = read_record(place.record) or {}
        if (earlier or label_map.exists()) and not is_listed(earlier, staged, label_map.name):
            set_aside_tables(label_map, output, replaced=supersedes(earlier))
        place.publish(staged, names, record, supersedes)
    return [label_map.parent / name for name in names]


def set_aside_stale(label_map: Path, scan: ScanIdentity, output: OutputSettings) -> None:
    """Rename the result at `label_map` if `scan`, which cannot be read, has replaced the scan that it was made from."""
    place = Place(record_path(label_map), label_map.name.removesuffix(label_map_ending(output)))
    with suppress(Vista3dError, LookupError, TypeError):
        recorded = (read_record(place.record) or {})["input"]
        is_elsewhere = recorded["path"] != scan.location and Path(recorded["path"]).exists()
        if not is_elsewhere and not scan.matches(recorded):
            with place.staging():
                set_aside_tables(label_map, output, replaced=False)
                place.make_way(names=(), supersedes=lambda _: False)

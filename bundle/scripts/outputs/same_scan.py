"""Refuse labels that belong to another scan. The grid cannot tell, since a whole cohort may share one."""

from pathlib import Path

from ..common.errors import InputError
from ..volumes.label_map import check_same_grid
from ..volumes.volume import Volume
from .destination import record_path
from .record import Origin, is_of_scan
from .record_file import Record, read_record, record_that_lists
from .result import Result

_REMEDY = "Give this scan's own labels. If these do fit it, as another contrast phase's may, set check_labels=false."


def check_result_is_of(result: Result, volume: Volume, origin: Origin) -> None:
    """Refuse a result for another scan than `volume`, whose settings are in `origin`."""
    check_same_grid(result.layers.shape, result.affine, volume, f"The result for {result.volume}")
    if origin.settings.scan.check_labels and result.volume.fingerprint != volume.fingerprint:
        raise InputError(f"The result is for another scan, {result.volume}, on the same grid. {_REMEDY}")


def check_file_is_of(labels: Path, volume: Volume, origin: Origin) -> None:
    """Refuse a file of labels whose record is for another scan than `volume`, whose identity is in `origin`."""
    scan_settings = origin.settings.scan
    record = _record_of(labels.absolute()) if scan_settings.check_labels else None
    if record is None or "input" not in record or record.get("fingerprint") == volume.fingerprint:
        return
    made_from = record["input"].get("path")
    # Earlier releases recorded only a hash, and that of an image in memory cannot be compared with a file's.
    if "fingerprint" not in record and not (made_from and origin.scan.location):
        return
    if not is_of_scan(record, origin.scan, scan_settings.series):
        source = made_from or "an image in memory"
        raise InputError(f"{labels} was made from other data than {volume}: its record names {source}. {_REMEDY}")


def _record_of(labels: Path) -> Record | None:
    """The record that has a file's name, or else the one that lists it. A link may also use its target's record."""
    folder = labels.parent
    record = read_record(record_path(labels)) or record_that_lists(folder, labels.name)
    if record is None and "_masks" in folder.name:  # Masks lie one folder below their record.
        return record_that_lists(folder.parent, f"{folder.name}/{labels.name}")
    if record is None and labels.is_symlink():
        return _record_of(labels.resolve())
    return record

"""Refuse labels that belong to another scan. The grid cannot tell, since a whole cohort may share one."""

from pathlib import Path

from ..common.errors import InputError
from ..volumes.label_map import check_same_grid
from ..volumes.volume import Volume
from .destination import record_path
from .record import Origin, is_of_scan
from .record_file import Record, read_record
from .recorded_file import RecordedFile
from .result import Result

_REMEDY = "Give this scan's own labels. If these do fit it, as another contrast phase's may, set check_labels=false."


def check_result_is_of(result: Result, volume: Volume, origin: Origin) -> None:
    """Refuse a result for another scan than `volume`, whose settings are in `origin`."""
    check_same_grid(result.layers.shape, result.affine, volume, f"The result for {result.volume}")
    if origin.settings.scan.check_labels and result.volume.fingerprint != volume.fingerprint:
        raise InputError(f"The result is for another scan, {result.volume}, on the same grid. {_REMEDY}")


def check_file_is_of(labels: Path, recorded: RecordedFile | None, volume: Volume, origin: Origin) -> None:
    """Refuse a file of labels whose record is for another scan than `volume`, whose identity is in `origin`."""
    record = recorded.record if recorded else _namesake_record(labels)
    if not origin.settings.scan.check_labels or record is None or "input" not in record:
        return
    if _may_be_of(record, volume, origin):
        return
    made_from = record["input"].get("path")
    if made_from and made_from == origin.scan.location:
        cause = "that scan has changed since, or another series of it was used"
    else:
        cause = f"its record names {made_from or 'an image in memory'}"
    raise InputError(f"{labels} was made from other data than {volume}: {cause}. {_REMEDY}")


def _namesake_record(labels: Path) -> Record | None:
    """The record called after a file or its link's target, such as `ct_seg.json` for a converted `ct_seg.nrrd`."""
    return read_record(record_path(labels)) or read_record(record_path(labels.resolve()))


def _may_be_of(record: Record, volume: Volume, origin: Origin) -> bool:
    """Whether a record is of the same voxels or of the same file, or cannot tell."""
    if record.get("fingerprint") == volume.fingerprint:
        return True
    # Earlier releases recorded only a hash, and that of an image in memory cannot be compared with a file's.
    if "fingerprint" not in record and not (record["input"].get("path") and origin.scan.location):
        return True
    # One file gives other voxels with another `hu_offset`.
    return is_of_scan(record, origin.scan, origin.settings.scan.series)

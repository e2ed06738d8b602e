"""Notice labels that belong to another scan. The grid cannot tell, since a whole cohort may share one."""

from pathlib import Path

import numpy as np

from ..common.errors import InputError
from ..volumes.label_map import check_same_grid
from ..volumes.volume import Volume
from .destination import record_path
from .record import Origin, is_of_scan
from .record_file import Record, read_record, record_that_lists
from .result import Result

_SAMPLES_PER_AXIS = 16
"""Enough voxels to tell two scans apart. Comparing them all would take longer than a click."""


def check_same_scan(result: Result, volume: Volume) -> None:
    """Refuse a result whose scan differs from `volume` in its grid, or in a sample of its voxels."""
    check_same_grid(result.layers.shape, result.affine, volume, f"The result for {result.volume}")
    sample = tuple(slice(None, None, max(size // _SAMPLES_PER_AXIS, 1)) for size in volume.voxels.shape)
    if not np.array_equal(result.volume.voxels[sample], volume.voxels[sample], equal_nan=True):
        raise InputError(
            f"The given result is for another scan, {result.volume}, which has the same grid but other voxels. "
            "Pass this scan's result. If the other's labels do fit this scan, save them and pass their file."
        )


def other_scan_warnings(labels: Path, origin: Origin) -> tuple[str, ...]:
    """A warning if the record of a file of labels is for another scan file than that of `origin`.

    That is no error: this scan may be a converted copy of that one, or another contrast phase.
    """
    record = _record_of(labels.absolute()) or {}
    made_from = record.get("input", {}).get("path")
    if not made_from or origin.scan.location is None:  # The hash of an image in memory is not that of a file.
        return ()
    if is_of_scan(record, origin.scan, origin.settings.scan.series):
        return ()
    return (
        f"{labels} was made from other data than this scan, according to its record, which names {made_from}. "
        "Check that these labels are this scan's.",
    )


def _record_of(labels: Path) -> Record | None:
    """The record that has a file's name, or else the one that lists it. A link may also use its target's record."""
    folder = labels.parent
    record = read_record(record_path(labels)) or record_that_lists(folder, labels.name)
    if record is None and "_masks" in folder.name:  # Masks lie one folder below their record.
        return record_that_lists(folder.parent, f"{folder.name}/{labels.name}")
    if record is None and labels.is_symlink():
        return _record_of(labels.resolve())
    return record

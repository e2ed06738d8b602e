"""Tell which of a cohort's scans already have a complete result, without reading the scans."""

import bisect
import glob
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import xxhash

from ..common.errors import Vista3dError
from ..common.identity import Snapshot, files_at
from ..common.urls import Url
from ..outputs.destination import record_path
from ..outputs.outdated import is_outdated
from ..outputs.record import check_result
from ..outputs.record_file import Record
from ..volumes.filesystem import FileSystem
from ..volumes.identity import ScanIdentity, identify_scan
from ..volumes.nifti import check_nifti_header
from .dicom_volume import DicomVolume, unpack
from .folders import map_at
from .scans import CohortScan, Entry, Outcome, UncheckedResult

_MARKS = ".checked-scans"


@dataclass(frozen=True)
class Wanted:
    """The settings and weights that an existing result must have been made with, for a run to accept it."""

    settings: Mapping[str, Any]
    """The settings in the form that a record holds, from `describe_settings`."""
    weights_sha256: Callable[[], str | None]
    output_folder: Path
    own_settings: frozenset[str] = frozenset()
    """The settings that may differ from scan to scan, as the classes of exported labels do."""

    def missing_mark(self, record: Record) -> Path | None:
        """For an earlier release's record whose scan is not checked yet, the file that will say that it passed.

        The mark lies apart from the result, since the time of an old record tells which DICOM files it covers.
        """
        if not is_outdated(record):
            return None
        name = xxhash.xxh128_hexdigest(json.dumps([record["input"], record["settings"]]).encode())
        mark = self.output_folder / _MARKS / name
        with suppress(OSError):
            if mark.is_file():
                return None
        return mark


def decide(entries: Sequence[Entry], wanted: Wanted) -> dict[Entry, Outcome]:
    """For each entry: `skipped` if its result is complete, `failed` if it cannot run, or else `to do`.

    Run the entries that this returns: they carry the results that only await a check.
    """
    places = [path for entry in entries for path in (entry.scan.path, entry.label_map)]
    outcomes = dict(map_at(places, lambda entry: _decide(entry, wanted), entries))
    _folder_history.cache_clear()
    return outcomes


def listed_identity(scan: CohortScan, record: Path) -> ScanIdentity:
    """A scan's identity, to compare with the file `record`. That of a DICOM volume comes from the listing alone."""
    if scan.dicom is None:
        return identify_scan(scan.path)
    return _ListedIdentity(
        str(scan.path), _ListedContent(scan.dicom), scan.dicom.digest, volume=scan.dicom, record=record
    )


def _decide(entry: Entry, wanted: Wanted) -> tuple[Entry, Outcome]:
    scan = entry.scan
    if scan.error:
        return entry, Outcome("failed", scan.error)
    try:
        identity = listed_identity(scan, record_path(entry.label_map))
    except Vista3dError:
        return entry, Outcome("to do", "the scan cannot be read")
    settings = {**wanted.settings, "series": scan.series_setting}
    checked = check_result(entry.label_map, identity, settings, wanted.weights_sha256)
    if isinstance(checked, str):
        return entry, Outcome("to do", checked)
    warnings = checked.get("warnings", ())
    scan_sha256 = checked["input"].get("sha256")
    skipped = Outcome("skipped", "its result is complete", warnings=warnings, scan_sha256=scan_sha256)
    mark = wanted.missing_mark(checked)
    if mark is None:
        return entry, skipped
    reason = "an earlier release made its result, so the scan is to be checked"
    return replace(entry, unchecked=UncheckedResult(skipped, identity.stamp, mark)), Outcome("to do", reason)


@dataclass(frozen=True)
class _ListedContent:
    """A DICOM volume's files, which are only touched if the stamp from the listing does not settle the question."""

    volume: DicomVolume

    @property
    def stamp(self) -> str:
        return self.volume.stamp

    def sha256(self) -> str | None:
        try:
            return Snapshot.of(self.volume.files).sha256()
        except OSError:
            return None


@dataclass(frozen=True, eq=False, kw_only=True)
class _ListedIdentity(ScanIdentity):
    """The identity of a DICOM volume whose result has the file `record`."""

    volume: DicomVolume = field(repr=False)
    record: Path

    def matches(self, recorded: Mapping[str, Any]) -> bool:
        """Earlier releases hashed a volume's whole folder, so their records are also held against that folder."""
        if "series" not in recorded and self._has_other_slices():
            return False
        if "hashed" in recorded or isinstance(self.volume.path, Url) or not self.volume.in_folder:
            return super().matches(recorded)
        try:
            history = _folder_history(Path(str(self.location)))
            snapshots = [history.as_of(self.record.stat().st_ctime_ns), history.now]
        except OSError:
            return False
        first_file = self.volume.files[0]
        contents = [self.content, *(snapshot for snapshot in snapshots if first_file in snapshot.states)]
        if any(content.stamp == recorded.get("stamp") for content in contents):
            return True
        return bool(recorded.get("sha256")) and any(content.sha256() == recorded["sha256"] for content in contents)

    def _has_other_slices(self) -> bool:
        """Whether the result's label map has another number of slices. The first release took two passes for one."""
        for label_map in self.record.parent.glob(f"{glob.escape(self.record.stem)}.nii*"):
            with suppress(Vista3dError, OSError):
                slices: int = check_nifti_header(label_map, FileSystem()).values.shape[2]
                return slices != len(unpack(self.volume.layout))
        return False


class _FolderHistory:
    """A folder's files now, and without those that came after some moment. Each snapshot is hashed at most once."""

    def __init__(self, folder: Path) -> None:
        self.now = Snapshot.of(files_at(folder))
        self._by_count = {len(self.now.states): self.now}

    @cached_property
    def _times(self) -> list[int]:
        return sorted(state.st_ctime_ns for state in self.now.states.values())

    def as_of(self, time_ns: int) -> Snapshot:
        count = bisect.bisect_right(self._times, time_ns)
        if count not in self._by_count:
            older = [file for file, state in self.now.states.items() if state.st_ctime_ns <= time_ns]
            self._by_count[count] = self.now.only(older)
        return self._by_count[count]


_folder_history = lru_cache(maxsize=1)(_FolderHistory)
"""The volumes of one folder come one after another."""

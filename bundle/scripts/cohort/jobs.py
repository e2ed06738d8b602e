"""Run the job of a cohort's entry. A scan or a result in object storage is staged through local scratch space."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..anatomy.prompts import Prompt
from ..common.errors import Cancelled, DeviceError, InputError, Vista3dError
from ..common.identity import Snapshot
from ..common.logs import log
from ..common.urls import Url, in_parallel
from ..config.settings import OutputSettings
from ..outputs.cohort_tables import set_aside_tables
from ..outputs.destination import record_path
from ..outputs.record_file import is_listed, read_record
from ..outputs.result import Result
from ..runtime.job import Job, ModelLike, run_logged
from ..volumes.dicom.series import Series
from ..volumes.identity import ScanIdentity, identify_scan
from ..volumes.read import data_files, read_volume
from .mirror import ChangedMeanwhileError, mirrored
from .scans import CohortScan, Entry, Outcome, UncheckedResult
from .scratch import scratch_for, with_urls
from .summary import TABLE_PREFIXES

_TABLES_LOCK = threading.Lock()


def segment_entry(model: ModelLike, entry: Entry, prompt: Prompt, cancel: threading.Event | None = None) -> Outcome:
    """Segment and save one entry. Whatever goes wrong with the scan is its outcome; a failed GPU is raised."""
    try:
        if entry.unchecked and _passes_check(entry.scan, entry.unchecked):
            return entry.unchecked.outcome
        with staged_job(entry, prompt, model.settings.output) as job:
            result = run_logged(model, job, cancel)
            return outcome_of(result)
    except (Cancelled, DeviceError):
        raise
    except Vista3dError as error:
        return Outcome("failed", str(error))
    except Exception as error:
        return Outcome("failed", f"{type(error).__name__}: {error}")


def outcome_of(result: Result) -> Outcome:
    """The outcome of a saved result. Its total leaves out the wait for other scans."""
    seconds = {stage: value for stage, value in result.seconds.items() if stage != "total"}
    seconds["total"] = sum(seconds.values())
    return Outcome("done", "", seconds, result.warnings, result.origin.scan.sha256())


@contextmanager
def staged_job(entry: Entry, prompt: Prompt, output: OutputSettings) -> Iterator[Job]:
    """Yield an entry's job, with local paths only. What it saves is uploaded afterwards, if the output is a URL."""
    with _local_scan(entry.scan) as (path, identity):
        series = _series(entry.scan, path, identity)
        with local_destination(entry, output) as (label_map, local_output):
            yield Job(path, prompt, label_map, entry.stem, series, identity=identity, output=local_output)


def _passes_check(scan: CohortScan, result: UncheckedResult) -> bool:
    """Read the scan of an earlier release's result, and leave its mark if it is unchanged and is not refused."""
    try:
        with _local_scan(scan) as (path, identity):
            read_volume(path, series=_series(scan, path, identity), check_hu=True)
    except InputError:
        return False  # Its job gives the cause, or goes on with a warning if `check_hu` is false.
    if identity.stamp != result.stamp:
        return False
    try:
        if not isinstance(result.mark, Url):
            result.mark.parent.mkdir(exist_ok=True)
        result.mark.write_bytes(b"")
    except OSError as error:
        log.warning("Cannot write %s, so a rerun will read %s again. %s", result.mark, scan.path, error)
    return True


def _series(scan: CohortScan, path: Path, identity: ScanIdentity) -> Series | str | None:
    """The DICOM series to read at the scan's local `path`, or else the setting that picks one."""
    if scan.dicom is None:
        return scan.series_setting
    own_path = path.joinpath(*scan.dicom.path.parts[len(scan.path.parts) :])
    return scan.dicom.read_series(own_path, str(identity.stamp))


@contextmanager
def local_destination(entry: Entry, output: OutputSettings) -> Iterator[tuple[Path, OutputSettings]]:
    """Yield a local label map and output settings that stand for an entry's own, which may be in object storage."""
    if not isinstance(entry.label_map, Url):
        yield entry.label_map, output
        return
    refusal = None
    with mirrored(entry.label_map.parent, (f"{entry.stem}_", f"{entry.stem}.")) as folder:
        label_map = folder / entry.label_map.name
        earlier = read_record(record_path(label_map)) or {}
        existed = label_map.exists()
        try:
            yield label_map, replace(output, path=folder)
        except InputError as error:
            refusal = error  # An unreadable scan's old result has been set aside, which must be uploaded too.
        if existed and not is_listed(earlier, folder, label_map.name):
            _set_aside_remote_tables(entry.label_map, output)
        if refusal:
            refusal.args = (with_urls(str(refusal)),)
    if refusal:
        raise refusal


def _set_aside_remote_tables(label_map: Url, output: OutputSettings) -> None:
    """Set aside the tables that describe a label map. If another worker is doing just that, it is left to them."""
    with _TABLES_LOCK, suppress(ChangedMeanwhileError), mirrored(output.path, TABLE_PREFIXES) as folder:
        set_aside_tables(folder / label_map.relative_to(output.path), replace(output, path=folder), replaced=False)


@dataclass(frozen=True)
class _DownloadedContent:
    """A scan in object storage: its stamp is that of the objects, and its hash that of their local copies."""

    stamp: str
    copies: Snapshot

    def sha256(self) -> str | None:
        return self.copies.sha256()


@contextmanager
def _local_scan(scan: CohortScan) -> Iterator[tuple[Path, ScanIdentity]]:
    """Yield the local path at which a scan can be read, and its identity."""
    if not isinstance(scan.path, Url):
        yield scan.path, _identify(scan)
        return
    bucket = Url(*scan.path.parts[:3])
    with scratch_for(bucket) as scratch:

        def copy_of(file: Path) -> Path:
            if ".." in file.parts or not file.is_relative_to(bucket):
                raise InputError(f"{scan.path} has a part outside its folder, {file}. Put its files side by side.")
            return scratch / file.relative_to(bucket)

        with _reading(scan.path):
            files = scan.dicom.files if scan.dicom else _remote_files(scan.path)
            urls = [Url(file) for file in files]  # Without what a listing said of them, which may be hours old.
            objects = Snapshot(dict(zip(urls, in_parallel(Url.stat, urls), strict=True)))
            in_parallel(lambda url: url.download(copy_of(url)), urls)
        content = _DownloadedContent(objects.stamp, Snapshot.of(map(copy_of, files)))
        yield copy_of(scan.path), ScanIdentity(str(scan.path), content, scan.dicom.digest if scan.dicom else None)


def _remote_files(url: Url) -> list[Path]:
    if url.is_dir():
        return list(url.files())
    return [url, *(file for file in data_files(url) if file.is_file())]


def _identify(scan: CohortScan) -> ScanIdentity:
    if scan.dicom is None:
        return identify_scan(scan.path)
    with _reading(scan.path):
        return ScanIdentity(str(scan.path), Snapshot.of(scan.dicom.files), scan.dicom.digest)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} does not exist. Check the path of the scan.") from error
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error

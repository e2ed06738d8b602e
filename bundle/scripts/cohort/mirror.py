"""Write to object storage through a local copy, so that the rules of local folders hold there too."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..common.errors import ResourceError
from ..common.identity import files_under
from ..common.urls import Url, in_parallel
from ..outputs.record_file import Record, format_record, read_unedited_record, stamp_files
from .scratch import scratch_for


class ChangedMeanwhileError(ResourceError):
    """Somebody else wrote to the mirrored files. Nothing was uploaded."""


@contextmanager
def mirrored(folder: Path, prefixes: Sequence[str]) -> Iterator[Path]:
    """Yield a local folder that stands for `folder`, with those of its files whose names start with a prefix.

    If the block succeeds, what it changed there is uploaded. A local folder stands for itself.
    """
    if not isinstance(folder, Url):
        yield folder
        return
    try:
        with scratch_for(folder) as local:
            versions = _versions(folder, prefixes)
            in_parallel(lambda name: (folder / name).download(local / name), versions)
            before = _local_versions(local)
            yield local
            if _versions(folder, prefixes) != versions:
                raise ChangedMeanwhileError(f"Somebody else is writing the same files in {folder}. Run again.")
            _upload_changes(local, before, folder)
    except OSError as error:
        raise ResourceError(
            f"Cannot write in {folder}: {error.strerror}. Check the URL, your credentials and the space in TMPDIR."
        ) from error


def _versions(folder: Url, prefixes: Sequence[str]) -> dict[str, int]:
    """For each file with one of the prefixes, a number that changes whenever it is written."""
    files = [file for prefix in prefixes for file in folder.files(prefix) if file.is_reachable]
    return {str(file.relative_to(folder)): file.stat().st_ino for file in files}


def _local_versions(local: Path) -> dict[str, str]:
    names = [str(file.relative_to(local)) for file in files_under(local)]
    return {name: stamp_files(local, [name]) for name in names}


def _upload_changes(local: Path, before: Mapping[str, str], folder: Url) -> None:
    """Upload in an order that is safe to interrupt: nothing is lost, and no record is there while it is untrue."""
    after = _local_versions(local)
    written = [name for name in after if after[name] != before.get(name)]
    removed = [name for name in before if name not in after]
    records = {
        name: record for name in written if name.endswith(".json") and (record := read_unedited_record(local / name))
    }
    files = [name for name in written if name not in records]

    def upload(name: str) -> None:
        (folder / name).upload(local / name)

    def remove(name: str) -> None:
        (folder / name).unlink(missing_ok=True)

    # New names first: among them are the copies of everything that is kept.
    in_parallel(upload, [name for name in files if name not in before])
    in_parallel(remove, [name for name in (*records, *removed) if name in before and name.endswith(".json")])
    in_parallel(upload, [name for name in files if name in before])
    in_parallel(remove, removed)
    for name in sorted(records, key=lambda name: name in before):
        (folder / name).write_bytes(_stamped(records[name], (folder / name).parent))


def _stamped(record: Record, folder: Url) -> bytes:
    """A record with the stamp of its files' uploaded copies, by which a rerun knows them without a download."""
    if "files_stamp" in record:
        record = record | {"files_stamp": stamp_files(folder, record["files"])}
    return format_record(record).encode()

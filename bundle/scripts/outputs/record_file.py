"""Records on disk: JSON files that list the files of ours beside them, with their sizes and hashes.

A file is ours while a record beside it lists it and it has not changed. Only such a file is ever deleted.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

FORMAT_VERSION = 1
Record = dict[str, Any]

_REQUIRED_KEYS = {
    "a result's record": {"input", "weights", "settings", "files"},
    "a cohort's summary": {"backends", "scans"},
    "an evaluation's record": {"evaluated", "files"},
    "the record of one of the demo's files": {"demo", "files"},
}
_CHUNK_BYTES = 1 << 22


def read_record(path: Path) -> Record | None:
    """Read a record. Returns None if there is no such file, or if it is damaged or another program's."""
    try:
        record = json.loads(path.read_bytes())
        valid = (
            record["format_version"] == FORMAT_VERSION
            and any(keys <= record.keys() for keys in _REQUIRED_KEYS.values())
            and all(isinstance(record.get(key, {}), dict) for key in ("input", "settings", "files", "xxh128"))
            and not any(name.startswith("/") or ".." in name.split("/") for name in record.get("files", ()))
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return record if valid else None


def read_unedited_record(path: Path) -> Record | None:
    """Read a record that is as we wrote it. One to which somebody has added a note is theirs, like any other file."""
    record = read_record(path)
    if record is None or record.get("checksum") not in (None, _checksum(record)):
        return None
    return record


def format_record(record: Record) -> str:
    """A record and its checksum as JSON, with a line for each field and for each row of a table."""

    def text(value: Any) -> str:
        if value and isinstance(value, list) and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        return json.dumps(value)

    sealed = record | {"checksum": _checksum(record)}
    lines = ",\n".join(f"  {json.dumps(key)}: {text(value)}" for key, value in sealed.items())
    return f"{{\n{lines}\n}}\n"


def is_whole(record: Record, folder: Path) -> bool:
    """Whether every file that a record in `folder` lists is as it was written. The stamp spares reading them."""
    names = record.get("files", ())
    try:
        if stamp_files(folder, names) == record.get("files_stamp"):
            return True
    except OSError:
        return False
    return all(is_listed(record, folder, name) for name in names)


def is_listed(record: Record, folder: Path, name: str) -> bool:
    """Whether the record describes this file as it is now. The first release's records hold sizes, but no hashes."""
    try:
        if (folder / name).stat().st_size != record.get("files", {}).get(name):
            return False
        return "xxh128" not in record or hash_file(folder / name) == record["xxh128"].get(name)
    except OSError:
        return False


def hash_file(path: Path) -> str:
    """The hash by which a record lists a file."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def stamp_files(folder: Path, names: Iterable[str]) -> str:
    """A token that changes when any of these files is written or replaced."""
    states = [(folder / name).stat() for name in names]
    facts = [(state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states]
    return xxhash.xxh64_hexdigest(repr(facts).encode())


def _checksum(record: Record) -> str:
    fields = {key: value for key, value in record.items() if key != "checksum"}
    return xxhash.xxh64_hexdigest(json.dumps(fields).encode())

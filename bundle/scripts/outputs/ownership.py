"""Which files are ours, and how new ones take their place without harm to anybody else's.

A file is ours while a record beside it lists it and it has not changed. Only such a file is ever deleted.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from ..common.atomic import replacing
from ..common.errors import ResourceError
from ..common.logs import log

FORMAT_VERSION = 1
Record = dict[str, Any]
_KINDS = ({"input", "weights", "settings", "files"}, {"backends", "scans"}, {"demo", "files"})
"""The keys of a result's record, a cohort's summary, and the record of one of the demo's own files."""
_ENDING = re.compile(r"(\.nii\.gz|\.seg\.nrrd|\.[a-z]+)?$")


def read_record(path: Path) -> Record | None:
    """None if there is no file, or it is damaged or somebody else's."""
    try:
        record = json.loads(path.read_bytes())
        valid = (
            record["format_version"] == FORMAT_VERSION
            and any(keys <= record.keys() for keys in _KINDS)
            and all(isinstance(record.get(key, {}), dict) for key in ("input", "settings", "files", "xxh128"))
            and not any(name.startswith("/") or ".." in name.split("/") for name in record.get("files", ()))
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return record if valid else None


def is_whole(record: Record, folder: Path) -> bool:
    """Whether every file that a record in `folder` lists is as it was written. The stamp spares reading them."""
    names = record.get("files", ())
    with suppress(OSError):
        return _stamp(folder, names) == record.get("files_stamp") or all(is_listed(record, folder, n) for n in names)
    return False


def is_listed(record: Record, folder: Path, name: str) -> bool:
    """Whether the record describes this file as it is now. The first release's records hold sizes, but no hashes."""
    try:
        return (folder / name).stat().st_size == record.get("files", {}).get(name) and (
            "xxh128" not in record or _hash(folder / name) == record["xxh128"].get(name)
        )
    except OSError:
        return False


@dataclass(frozen=True)
class Place:
    """Where one record and its files lie."""

    record: Path
    stem: str
    """What the names start with. Results that differ in `output_postfix` alone share it, and some of their names."""

    @property
    def folder(self) -> Path:
        return self.record.parent

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Hold the place against other writers, and yield an empty, hidden folder in which to prepare its files."""
        from filelock import FileLock

        staged = self.folder / f".{xxhash.xxh64_hexdigest(os.fsencode(self.stem))}.partial"
        lock = staged.with_suffix(".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(lock):
                try:
                    shutil.rmtree(staged, ignore_errors=True)  # What a killed run left.
                    staged.mkdir()
                    yield staged
                finally:
                    shutil.rmtree(staged, ignore_errors=True)
                    with suppress(OSError):
                        lock.unlink()
        except OSError as error:
            raise ResourceError(
                f"Cannot write in {self.folder}: {error.strerror or error}. "
                "Choose a folder that is writable and has free space."
            ) from error

    def publish(
        self, staged: Path, names: Collection[str], record: Record, supersedes: Callable[[Record], bool]
    ) -> None:
        """Move the staged files into place and write their record, last."""
        sizes = {name: (staged / name).stat().st_size for name in names}
        hashes = {name: _hash(staged / name) for name in names}
        self.make_way(names, supersedes)
        for name in names:
            _move(staged / name, self.folder / name)
        _write(record | {"files": sizes, "xxh128": hashes, "files_stamp": _stamp(self.folder, names)}, self.record)

    def make_way(self, names: Collection[str], supersedes: Callable[[Record], bool]) -> None:
        """Free these names and the record's, within `staging`. What has to be kept gets a new name and a warning.

        An earlier result of ours gives way if `supersedes` says so of its record. Otherwise it is kept whole.
        """
        earlier = _own_record(self.record)
        ours = [name for name in (earlier or {}).get("files", ()) if earlier and is_listed(earlier, self.folder, name)]
        kept = list(dict.fromkeys(filter(None, map(self._obstacle, names))))
        outdated, deleted = [], []
        # No record may outlive its truth, so each goes before its files move, and comes back under their new names.
        records = self._neighbours(set(kept) - set(ours))
        if earlier is None:
            kept += [self.record.name] * os.path.lexists(self.record)
        elif supersedes(earlier):
            outdated = [name for name in ours if name not in names]
            deleted = [name for name in ours if name in names and self._is_untouched(earlier, name)]
            kept = [name for name in kept if name not in deleted]
        else:
            kept = list(dict.fromkeys([*ours, *kept]))
            records[self.record] = earlier | {
                key: {name: earlier[key].get(name) for name in ours} for key in earlier.keys() & {"files", "xxh128"}
            }
        renamed = self._new_names([*kept, self.record.name])

        for path in {*records, *[self.record] * (earlier is not None)}:
            path.unlink()
        for name in deleted:
            (self.folder / name).unlink()
        for name in outdated:
            spare = (f"{name}{f'.{number}' * (number > 1)}.outdated" for number in itertools.count(1))
            _move(
                self.folder / name, next(self.folder / new for new in spare if not os.path.lexists(self.folder / new))
            )
        for name in kept:
            _move(self.folder / name, self.folder / renamed[name])
        for path, record in records.items():
            for key in record.keys() & {"files", "xxh128"}:
                record[key] = {renamed.get(name, name): fact for name, fact in record[key].items()}
            _write(record, self.folder / renamed.get(path.name, path.name))

        if self.record in records:
            scan = records[self.record].get("input", {}).get("path")
            cause = f"is an earlier result, of {scan}," if scan else "is an earlier result,"
            self._warn(f"{cause} which this run does not renew", [*kept, self.record.name], renamed)
        elif kept:
            self._warn("is in the way, and is not this run's to replace", kept, renamed)

    def _obstacle(self, name: str) -> str | None:
        """What lies where this file goes, or where its folder does."""
        first = name.partition("/")[0]
        if os.path.lexists(self.folder / first) and not (self.folder / first).is_dir():
            return first
        return name if os.path.lexists(self.folder / name) else None

    def _neighbours(self, names: set[str]) -> dict[Path, Record]:
        """The other records in the folder that own any of these files."""
        found = {}
        for path in self.folder.iterdir() if names else ():
            if path.name.startswith(self.stem) and path.suffix == ".json" and path != self.record:
                record = _own_record(path)
                if record and any(is_listed(record, self.folder, name) for name in names):
                    found[path] = record
        return found

    def _is_untouched(self, record: Record, name: str) -> bool:
        """Where a record has no hashes, only the time tells an edit that kept the size."""
        if "xxh128" in record:
            return True
        with suppress(LookupError, TypeError, ValueError):
            finished = datetime.fromisoformat(record["finished"]).timestamp() + 1  # It is rounded down.
            return (self.folder / name).stat().st_mtime <= min(finished, self.record.stat().st_mtime)
        return False

    def _new_names(self, names: Collection[str]) -> dict[str, str]:
        """`ct_seg.kept-1.nii.gz` and `ct_masks.kept-1/liver.nii.gz`, with the first number that is free for all."""
        for number in itertools.count(1):
            renamed = {}
            for name in names:
                first, slash, rest = name.partition("/")
                marked = f"{first}.kept-{number}" if slash else _ENDING.sub(rf".kept-{number}\g<0>", first, count=1)
                renamed[name] = marked + slash + rest
            if not any(os.path.lexists(self.folder / new.partition("/")[0]) for new in renamed.values()):
                break
        return renamed

    def _warn(self, cause: str, names: Iterable[str], renamed: Mapping[str, str]) -> None:
        first, *others = names
        along = list(dict.fromkeys(PurePosixPath(renamed[name]).parts[0] for name in others))
        also = f", along with {', '.join(along)}" if along else ""
        log.warning("%s %s. It is kept as %s%s.", self.folder / first, cause, renamed[first], also)


def _own_record(path: Path) -> Record | None:
    """A record to which somebody has added a note is theirs, like any other file."""
    record = read_record(path)
    return record if record and record.get("checksum") in (None, _checksum(record)) else None


def _checksum(record: Record) -> str:
    return xxhash.xxh64_hexdigest(
        json.dumps({key: value for key, value in record.items() if key != "checksum"}).encode()
    )


def _write(record: Record, path: Path) -> None:
    """A line for each field, and for each row of a table."""

    def text(value: Any) -> str:
        if value and isinstance(value, list) and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        return json.dumps(value)

    sealed = record | {"checksum": _checksum(record)}
    lines = ",\n".join(f"  {json.dumps(key)}: {text(value)}" for key, value in sealed.items())
    with replacing(path) as temporary:
        temporary.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    source.rename(target)


def _hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def _stamp(folder: Path, names: Iterable[str]) -> str:
    states = [(folder / name).stat() for name in names]
    return xxhash.xxh64_hexdigest(repr([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states]).encode())

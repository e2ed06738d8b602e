"""Put finished files in place: prepare them in a hidden folder, free their names, and write their record last."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ..common.access import PUBLIC, Access, access_to
from ..common.errors import ResourceError
from ..common.logs import log
from .moves import plan_moves
from .record_file import Record, format_record, hash_file, stamp_files


@dataclass(frozen=True)
class Place:
    """Where one record and its files lie."""

    record: Path
    stem: str
    """What the names start with. Results that differ in `output_postfix` alone share it, and some of their names."""
    access: Access = PUBLIC
    """Who may read the files and folders that are made here, as far as the umask lets them."""

    @property
    def folder(self) -> Path:
        return self.record.parent

    @property
    def _staged(self) -> Path:
        return self.folder / f".{xxhash.xxh64_hexdigest(os.fsencode(self.stem))}.partial"

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Hold the place against other writers, and yield an empty, private folder in which to prepare its files."""
        from filelock import FileLock

        staged = self._staged
        lock = staged.with_suffix(".lock")
        try:
            self.access.make_folders(self.folder)
            with FileLock(lock):
                try:
                    shutil.rmtree(staged, ignore_errors=True)  # What a killed run left.
                    staged.mkdir(mode=0o700)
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
        """Move the staged files into place, and then write their record. `supersedes` is as for `make_way`."""
        listing: Record = {
            "files": {name: (staged / name).stat().st_size for name in names},
            "xxh128": {name: hash_file(staged / name) for name in names},
        }
        self.make_way(names, supersedes)
        for name in names:
            self.access.restrict(staged / name)
            self._move(staged / name, name)
        listing["files_stamp"] = stamp_files(self.folder, names)
        self._write_record(record | listing, self.record.name, self.access)

    def make_way(self, names: Collection[str], supersedes: Callable[[Record], bool]) -> None:
        """Free these names and the record's, within `staging`. What has to be kept gets a new name and a warning.

        An earlier result of ours gives way if `supersedes` says so of its record. Otherwise it is kept whole.
        """
        moves = plan_moves(self.record, self.stem, names, supersedes)
        readers = {name: self._access_to(name) for name in moves.rewritten}
        for name in (*moves.withdrawn, *moves.deleted):
            (self.folder / name).unlink()
        for name, new_name in moves.renamed.items():
            self._move(self.folder / name, new_name)
        for name, (new_name, record) in moves.rewritten.items():
            self._write_record(record, new_name, readers[name])
        if moves.warning:
            log.warning("%s", moves.warning)

    def _access_to(self, name: str) -> Access:
        path = self.folder / name
        return access_to({path: path.stat()}, self.folder)

    def _move(self, source: Path, name: str) -> None:
        target = self.folder / name
        self.access.make_folders(target.parent)
        source.rename(target)

    def _write_record(self, record: Record, name: str, access: Access) -> None:
        temporary = self._staged / ".record"
        temporary.write_text(format_record(record), encoding="utf-8")
        access.restrict(temporary)
        temporary.replace(self.folder / name)

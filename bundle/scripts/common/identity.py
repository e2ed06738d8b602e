"""Telling files apart: cheaply by what the file system says of them, and surely by their content."""

import hashlib
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from .errors import InputError

# Far above `hashlib.file_digest`'s, because a thread waits for the GIL after each chunk.
_CHUNK_BYTES = 1 << 25


class Snapshot:
    """Some files, in order, as the file system described them at one moment."""

    def __init__(self, states: Mapping[Path, os.stat_result]) -> None:
        self.states = states
        facts = [(str(file), s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in states.items()]
        self.stamp = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
        """A token that changes when any of the files is written or replaced."""
        self._lock = threading.Lock()
        self._digest: str | None = None

    @classmethod
    def of(cls, files: Iterable[Path]) -> Self:
        """Take a snapshot now. Raises `OSError` if a file is missing."""
        return cls({file: file.stat() for file in files})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.states,)

    def only(self, files: Iterable[Path]) -> Self:
        """The same moment, for those of its files that are among `files`."""
        wanted = set(files)
        return type(self)({file: state for file, state in self.states.items() if file in wanted})

    def is_current(self) -> bool:
        """Whether every file is still as it was."""
        try:
            return self.of(self.states).stamp == self.stamp
        except OSError:
            return False

    def sha256(self) -> str | None:
        """The hash of the content at that moment, computed once. None if the files changed before they were hashed."""
        with self._lock:
            if self._digest is None and self.is_current():
                digest = _hash_files(self.states)
                if self.is_current():
                    self._digest = digest
            return self._digest


def sha256(path: Path) -> str:
    """The hash of a file, or of the contents of all the files in a folder, in the order of their names."""
    return _hash_files(files_at(path))


def files_at(path: Path) -> list[Path]:
    """The file itself, or all the files in a folder at any depth, in the order of their names."""
    if path.is_dir():
        return sorted(filter(Path.is_file, files_under(path)))
    return [path]


def files_under(folder: Path) -> list[Path]:
    """The files in a folder, at any depth. Links are followed, but not in circles, and a broken one is listed."""

    def fail(error: OSError) -> None:
        raise error

    found = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        found += [Path(parent, name) for name in sorted(names)]
    return found


def common_folder(folders: Iterable[Path]) -> Path:
    """The deepest folder that is or holds each of these. They may be URLs."""
    first, *others = folders
    return next(above for above in (first, *first.parents) if all(other.is_relative_to(above) for other in others))


def _hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb") as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    digest.update(chunk)
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    return digest.hexdigest()

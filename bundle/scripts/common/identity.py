"""Telling files apart: cheaply by what the file system says, and surely by content."""

import hashlib
import os
from pathlib import Path

from .errors import InputError

# Far above `hashlib.file_digest`'s, because a thread waits for the GIL after each chunk.
_CHUNK_BYTES = 1 << 25


def stamp(path: Path, *beside: Path) -> str:
    """A token that changes when a scan's file, any in its folder, or one `beside` it is written or replaced."""
    try:
        states = [(str(file), file.stat()) for file in _files(path, beside)]
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} does not exist. Check the path of the scan.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    facts = [(name, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def sha256(path: Path, *beside: Path) -> str:
    """Of a file, or of the contents of all the files that make up a scan, in the order of their names."""
    digest = hashlib.sha256()
    try:
        for file in _files(path, beside):
            with file.open("rb") as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    digest.update(chunk)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    return digest.hexdigest()


def files_under(folder: Path) -> list[Path]:
    """At any depth. Links are followed, but not in circles, and a broken one is listed."""

    def fail(error: OSError) -> None:
        raise error

    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        found += [Path(parent, name) for name in sorted(names)]
    return found


def _files(path: Path, beside: tuple[Path, ...]) -> list[Path]:
    if path.is_dir():
        return sorted(filter(Path.is_file, files_under(path)))
    return [path, *filter(Path.is_file, beside)]

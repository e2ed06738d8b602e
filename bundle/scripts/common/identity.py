"""Telling files apart: cheaply by what the file system says, and surely by content."""

import hashlib
import os
import re
from pathlib import Path

from .errors import InputError

# Far above `hashlib.file_digest`'s, because a thread waits for the GIL after each chunk.
_CHUNK_BYTES = 1 << 25


def stamp(path: Path) -> str:
    """A token that changes when a scan's file, or any file in its folder, is written or replaced."""
    try:
        states = [(str(file), file.stat()) for file in _files(path)]
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} does not exist. Check the path of the scan.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    facts = [(name, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def sha256(path: Path) -> str:
    """Of a file, or of the contents of all the files that make up a scan, in the order of their names."""
    digest = hashlib.sha256()
    try:
        for file in _files(path):
            with file.open("rb") as stream:
                while chunk := stream.read(_CHUNK_BYTES):
                    digest.update(chunk)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    return digest.hexdigest()


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
        return sorted(file for file in found if file.is_file())
    if path.suffix.lower() == ".nhdr":  # Its voxels lie in another file.
        named = re.findall(rb"^data ?file: *(.+?)\s*$", path.read_bytes(), re.MULTILINE)
        return [path, *filter(Path.is_file, (path.parent / os.fsdecode(name) for name in named))]
    return [path]

"""Where a scan's files lie: on disk, or in a zip that is read in place."""

import errno
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from ..common.errors import InputError
from ..common.identity import files_under
from .formats import ZIP

MAX_MEMBERS = 100_000
MAX_UNPACKED_BYTES = 50 * 10**9
"""The limits for a zip. A perfusion study of 10,000 slices has a tenth of either."""
_END_RECORD_BYTES = 1 << 17
"""How far from a zip's end its end record can begin, with a comment of up to 64 KiB after it."""

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class FileSystem:
    """The real file system, behind the three calls that the readers need."""

    def files(self, path: Path) -> list[Path]:
        """The file itself, or the files in a folder at any depth."""
        return files_under(path) if path.is_dir() else [path]

    def open(self, file: Path) -> io.BufferedIOBase:
        if file.exists() and not file.is_file():  # A pipe or a device may never end.
            raise OSError(errno.EINVAL, "it is not a regular file", str(file))
        return file.open("rb")

    def size(self, file: Path) -> int:
        return file.stat().st_size


class ZipFileSystem(FileSystem):
    """A zip, whose members are called `study.zip/folder/name`. These paths are only names: nothing is unpacked."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members: dict[Path, zipfile.ZipInfo] = {}
        for index, member in enumerate(archive.infolist()):
            *folders, name = member.filename.replace("\\", "/").split("/")
            if name in ("", ".", "..") or name.startswith("._"):  # folders, and the attributes that macOS adds
                continue
            if member.flag_bits & 1:
                raise InputError(f"{path} is protected by a password. Unpack it, and give the folder.")
            file = path.joinpath(*(folder for folder in folders if folder != ".."), name)
            self._members[file.with_name(f"{index} {name}") if file in self._members else file] = member

    def files(self, path: Path) -> list[Path]:
        return sorted(self._members)

    def open(self, file: Path) -> io.BufferedIOBase:
        try:
            return cast(io.BufferedIOBase, self._archive.open(self._member(file)))
        except NotImplementedError as error:  # such as Deflate64, which Windows uses for large archives
            raise InputError(f"Cannot read {file}: {str(error).lower()}. Unpack it, and give the folder.") from error

    def size(self, file: Path) -> int:
        return self._member(file).file_size

    def _member(self, file: Path) -> zipfile.ZipInfo:
        if file not in self._members:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(file))
        return self._members[file]


@contextmanager
def open_filesystem(path: Path) -> Iterator[FileSystem]:
    """Yield the members of a zip, after checking its limits, or the real file system for any other path."""
    if path.is_dir() or not path.name.lower().endswith(ZIP):
        yield FileSystem()
        return
    try:
        with FileSystem().open(path) as file:
            declared = _declared_members(file)
            _check_limits(path, declared, 0)
            with _opened(file) as archive:
                members = archive.infolist()
                if len(members) < declared:
                    raise zipfile.BadZipFile(f"it lists {len(members)} of its {declared} members")
                _check_limits(path, len(members), sum(member.file_size for member in members))
                yield ZipFileSystem(path, archive)
    except ZIP_ERRORS as error:
        raise InputError(f"{path} is truncated, damaged or not a zip ({error}). Copy or export it again.") from error


def _declared_members(file: io.BufferedIOBase) -> int:
    """The number of members in the record at a zip's end, or 0. zipfile would first parse every member's entry."""
    file.seek(max(file.seek(0, os.SEEK_END) - _END_RECORD_BYTES, 0))
    tail = file.read()
    end = tail.rfind(b"PK\5\6")
    if end < 0:
        return 0
    # A zip64 record of 56 bytes and its locator of 20 come before the classic one, whose count has only 16 bits.
    end64 = end - 76
    if end64 >= 0 and tail.startswith(b"PK\6\6", end64):
        return int.from_bytes(tail[end64 + 32 : end64 + 40], "little")
    return int.from_bytes(tail[end + 10 : end + 12], "little")


def _opened(file: io.BufferedIOBase) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except (NotImplementedError, ValueError) as error:  # a garbled version number or name
        raise zipfile.BadZipFile(error) from error


def _check_limits(path: Path, members: int, size: int) -> None:
    if members > MAX_MEMBERS or size > MAX_UNPACKED_BYTES:
        found = f"{members:,} members" if members > MAX_MEMBERS else f"{size / 10**9:,.1f} GB when unpacked"
        raise InputError(
            f"{path} has {found}. The limits for a zip are {MAX_MEMBERS:,} members and "
            f"{MAX_UNPACKED_BYTES // 10**9} GB. Unpack it and give the folder, or make one zip for each study."
        )

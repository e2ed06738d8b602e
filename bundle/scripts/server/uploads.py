"""From the files that a client sent to one scan that the readers take. A client's file name never becomes a path."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import InputError, Vista3dError
from ..volumes.formats import SCAN_SUFFIXES, starts_like_dicom
from ..volumes.read import data_files, stem_of

MAX_FILES = 20_000
_MAX_NAME_CHARACTERS = 100
_MAX_NAME_BYTES = 200
"""The longest name of a scan. File systems still take it with the longest ending of an output added."""
_FIRST_BYTES = {
    ".nii.gz": rb"\x1f\x8b",
    ".nii": rb".{344}n\+1\0|.{4}n\+2\0",
    ".nrrd": rb"NRRD000",
    ".mha": rb"(ObjectType|NDims) *=",
    ".zip": rb"PK\x03\x04",
}


@dataclass(frozen=True)
class Upload:
    """One file from a client."""

    field: str
    filename: str
    """What the client called it, perhaps with folders."""
    path: Path
    """Where it lies on the server."""

    @property
    def parts(self) -> list[str]:
        """The folders and the name in `filename`, without any that could lead upwards."""
        return [part for part in re.split(r"[/\\\0]", self.filename[-1000:]) if part.strip(".")] or ["scan"]

    def suffix(self, known: Sequence[str] = SCAN_SUFFIXES) -> str:
        """The one of `known` in which its name ends, or an empty string."""
        return next((suffix for suffix in known if self.filename.lower().endswith(suffix)), "")


def assemble(files: Sequence[Upload], folder: Path) -> tuple[Path, str]:
    """Make one file in `folder` of the files of one scan. Returns its path, and the scan's name."""
    if not files:
        raise InputError("The form holds no scan. Send one as a file, as `curl -F file=@ct.nii.gz` does.")
    if len(files) == 1:
        return _keep_one(files[0], folder)
    scans = [file for file in files if file.suffix()]
    if len(scans) == len(files):
        raise InputError(f"These files are {len(scans)} scans. Send one at a time.")
    first = (scans or files)[0]
    is_in_folder = len(first.parts) > 1
    name = stem_of(Path(first.parts[0])) if scans or is_in_folder else "DICOM"
    return _zip(files, folder / "upload.zip"), safe_name(name)


def safe_name(name: str) -> str:
    """A client's name for something, as one short line that is fit for the name of a download."""
    printable = "".join(filter(str.isprintable, name))
    plain = re.sub(r'[/\\:*?"<>|]', "_", printable).strip(". ")
    return plain[:_MAX_NAME_CHARACTERS].encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "scan"


@contextmanager
def renamed_in_errors(path: Path, name: str) -> Iterator[None]:
    """Make this block's errors call a file by the client's `name` for it, and not by its `path` on the server."""
    try:
        yield
    except Vista3dError as error:
        raise type(error)(str(error).replace(str(path), name)) from error


def _keep_one(file: Upload, folder: Path) -> tuple[Path, str]:
    path = file.path.rename(folder / f"upload{file.suffix() or _suffix_by_content(file.path)}")
    name = safe_name(stem_of(Path(file.parts[-1])))
    if data_files(path):  # They would be the server's files.
        raise InputError(f"{name} is a header whose voxels lie in another file. Send both, or a zip of them.")
    return path, name


def _suffix_by_content(path: Path) -> str:
    """The suffix that a file's first bytes suggest. DICOM needs none."""
    with path.open("rb") as file:
        start = file.read(512)
    if starts_like_dicom(start):
        return ""
    return next((suffix for suffix, pattern in _FIRST_BYTES.items() if re.match(pattern, start, re.DOTALL)), "")


def _zip(files: Sequence[Upload], path: Path) -> Path:
    """Move the files into a zip. There they keep their names, by which a header finds its data."""
    taken = set()
    with zipfile.ZipFile(path, "w") as archive:
        for index, file in enumerate(files):
            member = "/".join(file.parts)
            archive.write(file.path, f"{index:05}/{member}" if member in taken else member)
            taken.add(member)
            file.path.unlink()
    return path

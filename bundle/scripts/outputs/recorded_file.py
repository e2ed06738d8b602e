"""Find the record that lists a file of labels. It says which scan they are of, what they mean, and who edited them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..volumes.formats import LABEL_SUFFIXES
from .destination import record_path
from .record_file import Record, read_record


class RecordedFile(NamedTuple):
    """A file of ours, as its record lists it."""

    record: Record
    folder: Path
    """The record's folder."""
    name: str
    """The file's path from there."""

    @property
    def is_mask(self) -> bool:
        """Whether it is one structure's mask. No other labels lie in a folder below their record."""
        return "/" in self.name


def find_recorded(path: Path) -> RecordedFile | None:
    """Look for the record where the path is, and then where its links lead. None if no record lists the file."""
    for file in dict.fromkeys([path.absolute(), path.resolve()]):
        for candidate in _possible_records(file):
            name = file.relative_to(candidate.parent).as_posix()
            record = read_record(candidate)
            if record is not None and name in record.get("files", ()):
                return RecordedFile(record, candidate.parent, name)
    return None


def _possible_records(file: Path) -> Iterator[Path]:
    """Yield the JSON files that may list a file, the likeliest first."""
    folder = file.parent
    yield record_path(file)
    # A label map's record has its name. Only Slicer's and DICOM files need a search, which is slow in a large folder.
    if ".seg." in file.name or not file.name.lower().endswith(LABEL_SUFFIXES):
        yield from _named_after_the_same_scan(file)
    if "_masks" in folder.name:  # Such as `ct_masks` or `ct_masks.kept-1`, which lie beside their record.
        yield from _named_after_the_same_scan(folder)


def _named_after_the_same_scan(path: Path) -> Iterator[Path]:
    """Yield the JSON files beside `path` whose scan's name it starts with."""
    for candidate in path.parent.glob("*.json"):
        scan_name = candidate.stem.rpartition("_")[0] or candidate.stem  # Without a postfix such as `_seg`.
        if path.name.startswith(scan_name):
            yield candidate

"""What a cohort keeps of a DICOM volume: enough to choose it, name it and recognise its result, but no headers."""

import base64
import json
import zlib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import xxhash

from ..common.errors import InputError
from ..volumes.dicom.series import Selectable, Series, SeriesTags
from ..volumes.filesystem import open_filesystem
from ..volumes.identity import series_digest
from ..volumes.read import find_contents


@dataclass(frozen=True, eq=False)
class DicomVolume(Selectable):
    """A `Series` without its slices' headers, which takes a few kilobytes. The first six fields are as there."""

    path: Path
    key: str
    usable: bool
    pieces: tuple[SeriesTags, ...]
    summary: str
    notes: tuple[str, ...]
    digest: str
    """Its `series_digest`, by which records name it."""
    stamp: str
    """The stamp that its files had when their headers were read."""
    in_folder: bool
    """False if `path` is a zip or a multi-frame file."""
    layout: str
    """For each slice position, the file name and frame index of each slice there, as `pack` gives them."""
    series: Series | None = field(default=None, repr=False)
    """The headers, if they have just been read and there was room to keep them."""

    @classmethod
    def of(cls, series: Series, stamp: str, *, in_folder: bool, keep_headers: bool) -> Self:
        depth = len(series.path.parts)
        layout = [[("/".join(frame.path.parts[depth:]), frame.index) for frame in place] for place in series.stack]
        return cls(
            series.path,
            series.key,
            series.usable,
            series.pieces,
            series.summary,
            series.notes,
            series_digest(series),
            stamp,
            in_folder,
            pack(layout),
            series if keep_headers else None,
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any], path: Path) -> Self:
        pieces = tuple(SeriesTags(*map(_as_tuple, piece)) for piece in stored["pieces"])
        arguments: dict[str, Any] = {**stored, "path": path, "pieces": pieces, "notes": tuple(stored["notes"])}
        return cls(**arguments)

    def to_json(self) -> dict[str, Any]:
        stored = {part.name: getattr(self, part.name) for part in fields(self) if part.name != "series"}
        return stored | {"path": str(self.path)}

    @property
    def tags(self) -> SeriesTags:
        return self.pieces[0]

    @property
    def files(self) -> list[Path]:
        """The files that hold it, in order: its slices, or else its zip or multi-frame file."""
        if not self.in_folder:
            return [self.path]
        return sorted({self.path / name for place in unpack(self.layout) for name, _ in place})

    @property
    def first_file(self) -> Path:
        return self.path / str(unpack(self.layout)[0][0][0]) if self.in_folder else self.path

    def short_id(self, *more: str) -> str:
        """Eight characters that stand for the patient, the series and `more`, whatever else lies in the folder."""
        return xxhash.xxh64_hexdigest(ascii((self.tags.patient, self.tags.series_uid, *more)).encode())[:8]

    def read_series(self, path: Path, stamp: str) -> Series:
        """The series with its headers, from `path`: the volume's own or a copy's, whose files now have `stamp`."""
        if self.series is not None and (path, stamp) == (self.path, self.stamp):
            return replace(self.series, notes=self.notes)
        layout = [[(path / name, index) for name, index in place] for place in unpack(self.layout)]
        files = list(dict.fromkeys(file for place in layout for file, _ in place))
        with open_filesystem(path) as file_system:
            contents = find_contents(path, files, file_system)
        frames = {(frame.path, frame.index): frame for frame in contents.frames}
        if all(slot in frames for place in layout for slot in place):
            places = [[frames[slot] for slot in place] for place in layout]
            series = Series(path, self.key, self.usable, places, self.notes)
            if series.pieces == self.pieces and series_digest(series) == self.digest:
                return series
        raise InputError(f"The DICOM files in {self.path} have changed since they were listed. Run again.")


def pack(value: Any) -> str:
    """A JSON value as compressed text. It is for file names, of which a large cohort has tens of millions."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def unpack(packed: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value

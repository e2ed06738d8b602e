"""What the headers of a DICOM folder or zip say that it holds. Needs no pydicom."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.errors import InputError
from ..geometry import size_text


class NoVolumeError(InputError):
    """There are only scouts, dose pages, reports and the like. A cohort passes such a place over."""


class Facts(NamedTuple):
    """What the slices of a series commonly share."""

    patient: str
    """A digest of the ID and the name."""
    study_uid: str
    frame_of_reference: str
    series_uid: str
    number: int | None
    description: str
    sop_class: str
    modality: str
    units: str
    """Empty for HU, and for all but CT."""
    kernel: str
    size: tuple[int, int]
    """Columns, rows."""


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """One slice: a file, or one frame of a multi-frame file."""

    path: Path
    index: int | None
    """From 0 in a multi-frame file."""
    facts: Facts
    instance_uid: str
    instance_number: int | None
    phase: tuple[str, ...]
    """Tags that may tell apart the volumes of one series, such as the acquisition number."""
    steps: NDArray[np.float64]
    """(2, 3): from one column to the next and from one row to the next, in LPS millimetres."""
    position: NDArray[np.float64]
    """Of the first pixel's centre, in LPS millimetres."""
    slope: float
    intercept: float


class Other(NamedTuple):
    """A DICOM file or frame that is no slice of a volume."""

    path: Path
    kind: str
    """A noun, with `{}` where its plural has an s."""
    series_uid: str


@dataclass
class Contents:
    """A folder's files, before its slices are stacked."""

    frames: list[Frame] = field(default_factory=list)
    others: list[Other] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)
    nested: list[Path] = field(default_factory=list)
    """Members of a zip that are zips, or scans of other formats."""


@dataclass(frozen=True, eq=False)
class Series:
    """One stack of slices. Mostly that is one DICOM series, but it can be a part of one, or join several."""

    path: Path
    """The deepest folder that holds all its files, or the zip or the file."""
    key: str
    """The series number, with a letter where that is missing or shared within `path`."""
    usable: bool
    """Whether it has the modality that was asked for, and for CT is in HU."""
    places: list[list[Frame]] = field(repr=False)
    """The slices in ascending order along their normal. A place has several where a slice is stored twice."""
    notes: tuple[str, ...] = ()

    @property
    def facts(self) -> Facts:
        return self.places[0][0].facts

    @property
    def number(self) -> int | None:
        return self.facts.number

    @property
    def description(self) -> str:
        return self.facts.description

    @property
    def uid(self) -> str:
        return self.facts.series_uid

    @property
    def patient(self) -> str:
        return self.facts.patient

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(frame.path for place in self.places for frame in place))

    @property
    def kind(self) -> str:
        return f"{self.facts.modality} in {self.facts.units}" if self.facts.units else self.facts.modality

    @property
    def summary(self) -> str:
        """Without the description, which is free text and so stays out of records."""
        return f"{self.kind}, {size_text((*self.facts.size, len(self.places)))}"

    def is_called(self, wanted: str) -> bool:
        pieces = {place[0].facts for place in self.places}
        return wanted == self.key or any(wanted in (str(piece.number), piece.series_uid) for piece in pieces)

    def matches(self, wanted: str) -> bool:
        """By key, number or UID; a usable one also by part of its description. `5` does not find `5 mm`."""
        text = _folded(wanted)
        described = any(text in _folded(other) for other in {place[0].facts.description for place in self.places})
        return self.is_called(wanted.strip()) or (self.usable and (text == "all" or (described and not text.isdigit())))


@dataclass(frozen=True)
class Survey:
    volumes: list[Series]
    others: dict[Path, list[str]]
    """For each folder or zip, what it holds that is no volume, such as `2 scouts`."""
    damaged: list[Path]
    """Files that may be slices, but cannot be read."""

    def select(self, wanted: str | None) -> list[Series]:
        """None is `all`. A description counts only if no volume has `wanted` as its key, number or UID."""
        called = [series for series in self.volumes if wanted and series.is_called(wanted.strip())]
        return called or [series for series in self.volumes if series.matches(wanted or "all")]


def _folded(text: str) -> str:
    return " ".join(text.casefold().replace("_", " ").split())

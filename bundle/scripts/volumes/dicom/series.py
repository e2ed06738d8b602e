"""What the headers of a DICOM folder or zip say that it holds. Needs no pydicom."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...common.errors import InputError
from ..geometry import size_text


class NoVolumeError(InputError):
    """There are only scouts, dose pages, reports and the like. A cohort passes such a place over."""


class SeriesTags(NamedTuple):
    """The tags that the slices of a series usually share."""

    patient: str
    """A digest of the patient's ID and name."""
    study_uid: str
    frame_of_reference: str
    series_uid: str
    number: int | None
    description: str
    sop_class: str
    modality: str
    units: str
    """The units of a CT that is not in HU, such as Z_EFF. Otherwise empty."""
    kernel: str
    size: tuple[int, int]
    """Columns, rows."""


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """One slice: a file, or one frame of a multi-frame file."""

    path: Path
    index: int | None
    """The frame's index in a multi-frame file, from 0. None for a file of one slice."""
    tags: SeriesTags
    instance_uid: str
    instance_number: int | None
    phase: tuple[str, ...]
    """The tags that are known to mark the phases of a series, such as the acquisition number."""
    steps: NDArray[np.float64]
    """(2, 3): from one column to the next and from one row to the next, in LPS millimetres."""
    position: NDArray[np.float64]
    """The centre of the first pixel, in LPS millimetres."""
    slope: float
    intercept: float
    thickness: float
    """The slice's thickness in millimetres, or 0 if the header does not say."""
    time: float | None
    """When the slice was acquired, in seconds since midnight. It only serves to tell passes apart."""
    protocol_tags: bytes
    """Checksums of the standard tags that hold for a whole pass, as `tag_checksums.pack` gives them."""
    other_tags: bytes
    """Checksums of the private tags, and of those that may vary from slice to slice."""


class Other(NamedTuple):
    """A DICOM file or frame that is no slice of a volume."""

    path: Path
    kind: str
    """A noun, with `{}` where its plural has an s."""
    series_uid: str


@dataclass
class Contents:
    """What the files of a folder or zip are, before their slices are sorted into stacks."""

    frames: list[Frame] = field(default_factory=list)
    others: list[Other] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)
    nested: list[Path] = field(default_factory=list)
    """Members of a zip that are zips, or scans of other formats."""


class Selectable:
    """A stack as far as `--series` looks at it. `Series` documents the three attributes."""

    key: str
    usable: bool
    pieces: tuple[SeriesTags, ...]

    def is_called(self, wanted: str) -> bool:
        """Whether `wanted` is the key, or the number or UID of a series that this stack is made of."""
        return wanted == self.key or any(wanted in (str(piece.number), piece.series_uid) for piece in self.pieces)

    def matches(self, wanted: str) -> bool:
        """Whether `--series wanted` takes this stack: by name, or if it is usable by part of its description."""
        if self.is_called(wanted.strip()):
            return True
        text = _folded(wanted)
        if not self.usable or text.isdigit():  # `5` must not find `5 mm`.
            return False
        return text == "all" or any(text in _folded(piece.description) for piece in self.pieces)


_Volume = TypeVar("_Volume", bound=Selectable)


@dataclass(frozen=True, eq=False)
class Series(Selectable):
    """One stack of slices. Mostly that is one DICOM series, but it can be a part of one, or join several."""

    path: Path
    """The deepest folder that holds all its files, or the zip or the file."""
    key: str
    """The series number, with a letter where that is missing or shared within `path`."""
    usable: bool
    """Whether it has the modality that was asked for, and for CT is in HU."""
    stack: list[list[Frame]] = field(repr=False)
    """The slice positions in ascending order along the normal, each with its frames. The first of them is used."""
    notes: tuple[str, ...] = ()
    """Warnings about how the stack was put together and chosen."""
    pieces: tuple[SeriesTags, ...] = field(init=False, repr=False)
    """The tags of each DICOM series that it is made of, from the lowest slice up."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pieces", tuple(dict.fromkeys(at_position[0].tags for at_position in self.stack)))

    @property
    def tags(self) -> SeriesTags:
        return self.stack[0][0].tags

    @property
    def number(self) -> int | None:
        return self.tags.number

    @property
    def description(self) -> str:
        return self.tags.description

    @property
    def uid(self) -> str:
        return self.tags.series_uid

    @property
    def patient(self) -> str:
        return self.tags.patient

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(frame.path for at_position in self.stack for frame in at_position))

    @property
    def kind(self) -> str:
        """The modality, with its units where a CT is not in HU."""
        return f"{self.tags.modality} in {self.tags.units}" if self.tags.units else self.tags.modality

    @property
    def summary(self) -> str:
        """The kind and size, for messages. The description is left out: it is free text, which may name a patient."""
        return f"{self.kind}, {size_text((*self.tags.size, len(self.stack)))}"


@dataclass(frozen=True)
class Survey:
    """The volumes in a folder or zip, and what else it holds."""

    volumes: list[Series]
    others: dict[Path, list[str]]
    """For each folder or zip, what it holds that is no volume, such as `2 scouts`."""
    damaged: list[Path]
    """Files that may be slices, but cannot be read."""

    def select(self, wanted: str | None) -> list[Series]:
        """The volumes that `--series wanted` takes."""
        return select(self.volumes, wanted)


def select(volumes: Sequence[_Volume], wanted: str | None) -> list[_Volume]:
    """The volumes that `--series wanted` takes. A key, number or UID goes before a description; None is `all`."""
    called = [series for series in volumes if wanted and series.is_called(wanted.strip())]
    return called or [series for series in volumes if series.matches(wanted or "all")]


def _folded(text: str) -> str:
    """Text in one letter case, with single spaces for its underscores and white space."""
    return " ".join(text.casefold().replace("_", " ").split())

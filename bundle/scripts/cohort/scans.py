"""The values that a cohort is made of: its scans, where their results go, and what came of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .dicom_volume import DicomVolume


@dataclass(frozen=True, slots=True)
class CohortScan:
    """One volume to segment."""

    path: Path
    """The scan's file or zip, or the folder that holds its DICOM files."""
    series_setting: str | None = None
    """The value of the setting `series` that picks it at this path."""
    key: str | None = None
    """What tells it from the other DICOM volumes at this path, such as `2` or `2a`."""
    dicom: DicomVolume | None = field(default=None, compare=False)
    patient_count: int = 1
    """How many patients have volumes at this path."""
    error: str | None = None
    """Why it cannot be read, if the search has shown that already."""
    is_damaged: bool = False
    """Whether that error lies in its files, so that an earlier result cannot be theirs."""


@dataclass(frozen=True, slots=True)
class PassedOver:
    """Something that the search met, and did not take for a scan."""

    path: Path
    reason: str
    notable: bool
    """Whether it may be a scan that the user expects a result for."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A scan, and the place of its result."""

    scan: CohortScan
    stem: str
    """What the names of the result's files start with."""
    label_map: Path
    unchecked: "UncheckedResult | None" = field(default=None, compare=False)
    """Its result, if that is complete but for a check of the scan's values."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What came of a scan, or is to come."""

    status: Literal["done", "skipped", "failed", "not run", "to do", "left"]
    """How far the scan got. `left` means that it falls to another task, and appears in no summary."""
    reason: str = ""
    """Why it failed, was skipped or is to run."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    scan_sha256: str | None = None
    """The hash by which its result's record names the scan. It proves later that the result is still this scan's."""

    @property
    def has_result(self) -> bool:
        return self.status in ("done", "skipped")


@dataclass(frozen=True, slots=True)
class UncheckedResult:
    """An earlier release's result. It stands if its scan passes today's checks, such as that for Hounsfield units."""

    outcome: Outcome
    """The scan's outcome in that case."""
    stamp: str | None
    """The stamp that the scan had when it was found to be this result's."""
    mark: Path
    """The file to create in that case, so that no later run reads the scan again."""

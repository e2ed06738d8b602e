"""Which scan a result belongs to. That is worked out once, before the scan is read, and passed on as a value."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import xxhash

from ..common.access import PRIVATE, PUBLIC, Access, access_to
from ..common.errors import InputError
from ..common.identity import Snapshot, files_at
from .dicom.series import Series
from .read import data_files
from .volume import Volume


class Content(Protocol):
    """The bytes of a scan, wherever they lie."""

    @property
    def stamp(self) -> str | None:
        """A token that is cheap to get, and changes whenever the bytes do."""

    def sha256(self) -> str | None:
        """The hash of the bytes that had this stamp. None if they have changed since."""


@dataclass(frozen=True, eq=False)
class ScanIdentity:
    """Where a scan lies, what it held when it was looked at, and which DICOM series of it is meant."""

    location: str | None
    """A path or a URL. None for an image in memory."""
    content: Content
    series: str | None = None
    """The `series_digest` of a DICOM volume."""

    @property
    def stamp(self) -> str | None:
        return self.content.stamp

    def sha256(self) -> str | None:
        return self.content.sha256()

    def of_series(self, series: Series | None) -> Self:
        """The identity of the series that reading picked. In a folder, only that series' own files count."""
        if series is None or self.series is not None:
            return self
        content = self.content
        if isinstance(content, Snapshot) and content.states.keys() > set(series.files):
            content = content.only(series.files)
        return replace(self, content=content, series=series_digest(series))

    def access(self, destination: Path) -> Access:
        """The accounts that may read what is written about this scan in the folder `destination`."""
        if isinstance(self.content, Snapshot):
            return access_to(self.content.states, destination)
        return PUBLIC if self.location is None else PRIVATE  # Who may read a URL is not known.

    def describe(self) -> dict[str, Any]:
        """The `input` section of a result's record."""
        described = {"path": self.location, "sha256": self.sha256(), "stamp": self.stamp, "series": self.series}
        if self.series is not None:
            described["hashed"] = "series"
        return described

    def matches(self, recorded: Mapping[str, Any]) -> bool:
        """Whether the `input` section of a record describes these very bytes. The stamp spares reading them."""
        candidates = [self.content]
        if self.series is not None and "hashed" not in recorded and Path(self.location or "").is_dir():
            candidates.append(identify_scan(Path(self.location or "")).content)  # Older records cover the whole folder.
        if recorded.get("stamp") and any(content.stamp == recorded["stamp"] for content in candidates):
            return True
        return bool(recorded.get("sha256")) and any(content.sha256() == recorded["sha256"] for content in candidates)


def identify_scan(path: Path, series: Series | None = None) -> ScanIdentity:
    """Identify a scan's file, zip or folder, or one series in it. Refuses a path that leads nowhere."""
    try:
        if series is not None and path.is_dir():
            files = sorted(series.files)
        else:
            files = [*files_at(path), *filter(Path.is_file, data_files(path))]
        return ScanIdentity(str(path), Snapshot.of(files), None if series is None else series_digest(series))
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} does not exist. Check the path of the scan.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def series_digest(series: Series) -> str:
    """A digest that tells a DICOM volume from the others at its path, and gives no tag away."""
    first = series.stack[0][0]
    facts = (series.uid, first.instance_uid, first.index, len(series.stack))
    return xxhash.xxh64_hexdigest(ascii(facts).encode())


def identify_voxels(volume: Volume) -> ScanIdentity:
    """Identify an image that came from memory, by its geometry and voxels."""
    return ScanIdentity(None, _Voxels(volume))


@dataclass
class _Voxels:
    volume: Volume
    stamp: None = None
    digest: str | None = None

    def sha256(self) -> str:
        if self.digest is None:
            digest = hashlib.sha256(self.volume.affine.tobytes())
            digest.update(self.volume.voxels.ravel("F").data)
            self.digest = digest.hexdigest()
        return self.digest

"""Read an image in any form that users give. Imports no torch."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..common import values
from ..common.background import in_background
from ..common.errors import InputError
from ..common.urls import is_url, recorded_path
from ..config.settings import Settings
from ..outputs.record import Origin
from ..volumes.dicom.series import Series
from ..volumes.identity import ScanIdentity, identify_scan, identify_voxels
from ..volumes.memory import volume_from
from ..volumes.nifti import OnPlanes
from ..volumes.read import read_volume
from ..volumes.volume import Volume


@dataclass(frozen=True, eq=False)
class ScanInput:
    """A scan that is yet to be read, and how to read it."""

    image: Any
    """A path, an image in memory, or a `Volume`."""
    name: str | None = None
    """What its results are called after; by default its file."""
    series: Series | str | int | None = None
    """Which DICOM series, in place of the setting of that name."""
    affine: Any = None
    """4x4, from the indices of a bare array to RAS millimetres."""
    identity: ScanIdentity | None = None
    """The identity of the files at the path, once `identified` has looked at them."""
    for_classes: bool = False
    """Whether classes will be segmented at once, so that their first windows may start during the reading."""
    was_accepted: bool = False
    """Whether the scan was taken earlier and may have labels. Values unlike HU then bring a warning, not a refusal."""

    def __post_init__(self) -> None:
        name = self.name
        if name is not None:
            if not name.strip(". ") or set(name) & {"/", os.sep, "\0"}:
                raise values.refusal("name", "a file name without folders", name)
            values.file_name("name", name)
        if self.path is not None and self.affine is not None:
            raise InputError("A file has its own geometry. Leave out affine, or give the bare array.")

    @property
    def path(self) -> Path | None:
        """The absolute path of the scan. None for an image in memory."""
        return values.path("image", self.image) if isinstance(self.image, str | os.PathLike) else None

    def identified(self) -> Self:
        """The same with its identity, which is worked out only once. Refuses a path that leads nowhere."""
        if self.identity is not None or self.path is None:
            return self
        series = self.series if isinstance(self.series, Series) else None
        return replace(self, identity=identify_scan(self.path, series))


class Reading(NamedTuple):
    """A scan that has been read."""

    volume: Volume
    origin: Origin
    seconds: float


def read_scan(source: ScanInput, settings: Settings, on_planes: OnPlanes | None = None) -> Reading:
    """Read a scan, and start to hash its files for the record."""
    began = time.perf_counter()
    source = source.identified()
    if isinstance(source.series, str | int):
        settings = replace(settings, scan=replace(settings.scan, series=str(source.series)))
    scan = settings.scan
    if source.path is not None and source.identity is not None:
        series = source.series if isinstance(source.series, Series) else scan.series
        volume = read_volume(
            source.path,
            series=series,
            expect_hu=scan.expects_hu,
            hu_offset=scan.hu_offset,
            check_hu=scan.check_hu and not source.was_accepted,
            on_planes=on_planes,
        )
        identity = source.identity.of_series(volume.series)
        in_background(identity.sha256)
        if is_url(identity.location):  # The path is only a local copy's.
            volume = replace(volume, source=replace(volume.source, path=recorded_path(str(identity.location))))
    else:
        volume = source.image
        if not isinstance(volume, Volume):
            volume = volume_from(
                source.image, source.affine, scan.expects_hu, hu_offset=scan.hu_offset, check_hu=scan.check_hu
            )
        identity = identify_voxels(volume)
    volume = replace(volume, name=source.name or volume.name)
    return Reading(volume, Origin(settings, identity), time.perf_counter() - began)

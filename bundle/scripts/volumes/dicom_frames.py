"""The images in a DICOM folder, from their headers alone. No tag about the patient or the study is read."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread

from .formats import has_dicom_mark

_SCAN_CLASSES = ("1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.4")  # CT and MR image storage


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice: a file, or one frame of a multi-frame file."""

    path: Path
    index: int
    instance_uid: str
    series_uid: str
    series_number: str
    description: str
    modality: str
    acquisition: str
    size: tuple[int, int]
    """Columns, rows."""
    steps: NDArray[np.float64]
    """(2, 3): from one column to the next and from one row to the next, in LPS millimetres."""
    position: NDArray[np.float64]
    """Of the first pixel's centre, in LPS millimetres."""
    slope: float
    intercept: float


def find_frames(path: Path) -> tuple[list[Frame], int]:
    """The slices in a file or anywhere under a folder, and the number of DICOM files with a damaged header."""
    frames: dict[tuple[Any, ...], Frame] = {}
    damaged = 0
    for file in _files(path) if path.is_dir() else [path]:
        if not has_dicom_mark(file):
            continue
        try:
            found = _frames_of(file)
        except Exception:  # pydicom parses values on use, and has no one error for a broken file
            damaged += 1
            continue
        for frame in found:  # A second copy of a file counts once.
            key = (frame.series_uid, frame.instance_uid or file, frame.acquisition, frame.index, *frame.position)
            frames.setdefault(key, frame)
    return list(frames.values()), damaged


def _files(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders.sort()
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))


def _frames_of(file: Path) -> list[Frame]:
    """Scouts, colour images, reports and screenshots have none. A scan's image that lacks its geometry raises."""
    header = dcmread(file, stop_before_pixels=True)
    if "LOCALIZER" in (header.get("ImageType") or ()) or header.get("SamplesPerPixel", 1) != 1:
        return []
    if not header:
        raise ValueError("the file ends within its first tags")
    enhanced = header.get("PerFrameFunctionalGroupsSequence")
    is_scan = header.file_meta.get("MediaStorageSOPClassUID") in _SCAN_CLASSES
    if not (is_scan or enhanced or "ImagePositionPatient" in header):
        return []
    if not enhanced and int(header.get("NumberOfFrames") or 1) > 1:
        return []  # such as a dose grid: its frames have no positions of their own
    return [_frame(file, header, index) for index in range(len(enhanced) if enhanced else 1)]


def _frame(file: Path, header: Dataset, index: int) -> Frame:
    directions = np.array(_tag(header, index, "PlaneOrientationSequence", "ImageOrientationPatient"), np.float64)
    between_rows, between_columns = _tag(header, index, "PixelMeasuresSequence", "PixelSpacing")
    position = np.array(_tag(header, index, "PlanePositionSequence", "ImagePositionPatient"), np.float64)
    steps = directions.reshape(2, 3) * [[float(between_columns)], [float(between_rows)]]
    if not np.isfinite([position, *steps]).all():
        raise ValueError("the geometry is not finite")
    number = header.get("SeriesNumber")
    return Frame(
        path=file,
        index=index,
        instance_uid=str(header.get("SOPInstanceUID") or ""),
        series_uid=str(header.get("SeriesInstanceUID") or ""),
        series_number="" if number is None else str(int(number)),
        description=str(header.get("SeriesDescription") or ""),
        modality=str(header.get("Modality") or "unknown"),
        acquisition=str(header.get("AcquisitionNumber")),
        size=(int(header.Columns), int(header.Rows)),
        steps=steps,
        position=position,
        slope=float(_tag(header, index, "PixelValueTransformationSequence", "RescaleSlope") or 1),
        intercept=float(_tag(header, index, "PixelValueTransformationSequence", "RescaleIntercept") or 0),
    )


def _tag(header: Dataset, index: int, group: str, keyword: str) -> Any:
    """A multi-frame file keeps a tag in the frame's own group or the shared one; other files at the top level."""
    for sequence, item in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
        if (items := header.get(sequence)) and (groups := items[item].get(group)) and keyword in groups[0]:
            return groups[0].get(keyword)
    return header.get(keyword)

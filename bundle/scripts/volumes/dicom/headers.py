"""Find out what each file of a DICOM folder is, from its header alone."""

import hashlib
import io
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.tag import Tag

from ...common.errors import InputError
from ..filesystem import ZIP_ERRORS, FileSystem
from ..formats import DICOM_START_BYTES
from .header_values import HeaderValues
from .series import Contents, Frame, Other, SeriesTags
from .tags import tag_checksums

_NOT_SCANS = ("SEG", "RTDOSE")
# The tags that are known to mark the phases of a series, in the order in which they are tried. Each comes after the
# functional group that holds it in an enhanced multi-frame file.
_PHASE_TAGS = (
    ("", "AcquisitionNumber"),
    ("FrameContentSequence", "FrameAcquisitionNumber"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("", "TemporalPositionIdentifier"),
    ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
    ("", "EchoNumbers"),
    ("FrameContentSequence", "StackID"),
)
# The tags that say when a frame was acquired, the most exact first, each after its functional group.
_TIME_TAGS = (
    ("FrameContentSequence", "FrameAcquisitionDateTime"),
    ("", "AcquisitionTime"),
    ("", "AcquisitionDateTime"),
    ("", "ContentTime"),
)
_TIME_OF_DAY = re.compile(r"(?:\d{8})?(\d\d):?(\d\d):?(\d\d(?:\.\d*)?)")
_NOT_HU_IMAGE_TYPES = {"EFF_ATOMIC_NUM", "ELECTRON_DENSITY", "MAT_FRACTIONAL"}
_TIME_POINTERS = (Tag("FrameTime"), Tag("FrameTimeVector"))
_MOST_PAGES = 8
"""A CT or MR file with more frames is a scan, and not a dose report."""
_MAX_FRAMES = 100_000


def find_frames(files: Iterable[Path], fs: FileSystem) -> Contents:
    """Read the headers of DICOM files, and sort the files into slices, other kinds and damaged ones."""
    found = Contents()
    shared: dict[Any, Any] = {}
    decoded: dict[Any, Any] = {}
    for file in files:
        try:
            with fs.open(file) as stream:
                dataset = read_dataset(stream, pixels=False)
            if dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
                continue
            checksums = tag_checksums(dataset)
            header = HeaderValues(dataset, decoded)
            kind = _other_kind(header)
            if kind:
                found.others.append(Other(file, kind, str(header.get("SeriesInstanceUID") or "")))
            else:
                found.frames += [_frame(file, header, index, checksums, shared) for index in _indices(header)]
        except (MemoryError, InputError, *ZIP_ERRORS):
            raise
        except Exception:  # pydicom parses values on use, and has no one error for a broken file
            found.damaged.append(file)
    return found


def read_dataset(stream: io.BufferedIOBase, *, pixels: bool) -> Dataset:
    """Read a DICOM file, which may lack its preamble or its file meta information."""
    stream.seek(0)
    start = stream.read(DICOM_START_BYTES)
    if start.startswith(b"DICM") and not start.endswith(b"DICM"):
        stream = io.BytesIO(bytes(128) + start + stream.read())
    stream.seek(0)
    image = dcmread(cast(BinaryIO, stream), stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in image.file_meta:
        implicit, little = image.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        image.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return image


def frame_tag(header: HeaderValues, index: int | None, group: str, keyword: str) -> Any:
    """Read a tag of one frame: from its own functional `group`, the shared one, or else the top of the header."""
    if index is not None and group:
        for sequence, item in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
            items = header.get(sequence)
            groups = items[item].get(group) if items else None
            if groups and keyword in groups[0]:
                return groups[0].get(keyword)
    return header.get(keyword)


def frame_count(header: Dataset | HeaderValues) -> int:
    """The number of frames in a file."""
    return len(header.get("PerFrameFunctionalGroupsSequence") or ()) or int(header.get("NumberOfFrames") or 1)


def _indices(header: HeaderValues) -> list[int | None]:
    """The index of each frame of a multi-frame file, or just None for a file of one slice."""
    count = frame_count(header)
    if count > _MAX_FRAMES:
        raise ValueError("too many frames")
    return list(range(count)) if count > 1 or header.get("PerFrameFunctionalGroupsSequence") else [None]


def _geometry(header: HeaderValues, index: int | None) -> tuple[Any, Any, Any]:
    """A frame's position, directions and pixel spacing, as its tags give them. Each is None where it is missing."""
    position = frame_tag(header, index, "PlanePositionSequence", "ImagePositionPatient")
    if not position and _is_classic_multi_frame(header) and frame_count(header) > _MOST_PAGES:
        position = (0, 0, 0)  # As in ITK. The file is a whole scan, so nothing else has to line up with it.
    return (
        position,
        frame_tag(header, index, "PlaneOrientationSequence", "ImageOrientationPatient"),
        frame_tag(header, index, "PixelMeasuresSequence", "PixelSpacing"),
    )


def _is_classic_multi_frame(header: HeaderValues) -> bool:
    """Whether a file has several frames and no tags for each of them, as cone-beam scanners write."""
    return not header.get("PerFrameFunctionalGroupsSequence") and frame_count(header) > 1


def _frame_offset(header: HeaderValues, index: int) -> float | None:
    """How far a frame of a classic multi-frame file lies from the first along their normal, in millimetres."""
    for keyword in ("GridFrameOffsetVector", "SliceLocationVector"):
        offsets = header.get(keyword)
        if offsets:
            return float(offsets[index]) - float(offsets[0])
    for keyword in ("SpacingBetweenSlices", "SliceThickness"):
        step = frame_tag(header, index, "PixelMeasuresSequence", keyword)
        if step:
            return index * float(step)
    return None


def _other_kind(header: HeaderValues) -> str | None:
    """Say what a file is if it holds no slices, with {} for the plural's s. Raise if it is an incomplete scan."""
    if "Rows" not in header:
        sop_class = uid.UID(header.get("SOPClassUID") or "")
        if "SOPInstanceUID" not in header or "Image Storage" in sop_class.name:
            raise EOFError
        return "report{} or other file{} without an image"
    if header.get("Modality") in _NOT_SCANS:
        return "segmentation{} or dose grid{}"
    if "LOCALIZER" in (header.get("ImageType") or ()):
        return "scout{}"
    if "MOSAIC" in (header.get("ImageType") or ()):
        return "mosaic{}"
    if header.get("SamplesPerPixel", 1) != 1 or header.get("PhotometricInterpretation") == "PALETTE COLOR":
        return "colour picture{}"
    is_placed = all(_geometry(header, _indices(header)[0]))
    if _is_classic_multi_frame(header):
        # Some cone-beam scanners point at the frames' times, and still give the step between them.
        is_spaced_ct = header.get("Modality") == "CT" and header.get("SpacingBetweenSlices")
        if header.get("FrameIncrementPointer") in _TIME_POINTERS and not is_spaced_ct:
            return "film{}"
        is_placed = is_placed and _frame_offset(header, 0) is not None
    if is_placed:
        return None
    if frame_count(header) > _MOST_PAGES and header.get("Modality") in ("CT", "MR"):
        raise ValueError("a whole scan without its geometry")
    return "picture{} without a position, direction or pixel spacing"


def _frame(
    file: Path, header: HeaderValues, index: int | None, checksums: tuple[bytes, bytes], shared: dict[Any, Any]
) -> Frame:
    """Describe one frame. Equal values are taken from `shared`, since a cohort holds the frames of all its scans."""
    if index is not None and not _is_classic_multi_frame(header):
        checksums = tag_checksums(header.get("PerFrameFunctionalGroupsSequence")[index], checksums)
    position, directions, (between_rows, between_columns) = _geometry(header, index)
    directions = np.array(list(directions), np.float64).reshape(2, 3)
    steps = directions * [[float(between_columns)], [float(between_rows)]]
    position = np.array(list(position), np.float64).reshape(3)
    if index is not None and _is_classic_multi_frame(header):
        position += np.cross(*directions) * (_frame_offset(header, index) or 0)
    if not np.isfinite([position, *steps]).all():
        raise ValueError("the geometry is not finite")
    tags = _series_tags(header, index)
    phase = tuple(str(frame_tag(header, index, *names)) for names in _PHASE_TAGS)
    protocol_tags, other_tags = checksums
    return Frame(
        path=file,
        index=index,
        tags=shared.setdefault(tags, tags),
        instance_uid=str(header.get("SOPInstanceUID") or ""),
        instance_number=_whole(header, "InstanceNumber") if index is None else None,
        phase=shared.setdefault(phase, phase),
        steps=shared.setdefault(("steps", steps.tobytes()), steps),
        position=position,
        slope=float(frame_tag(header, index, "PixelValueTransformationSequence", "RescaleSlope") or 1),
        intercept=float(frame_tag(header, index, "PixelValueTransformationSequence", "RescaleIntercept") or 0),
        thickness=_optional_number(header, index, "PixelMeasuresSequence", "SliceThickness") or 0.0,
        time=_time(header, index),
        protocol_tags=shared.setdefault(protocol_tags, protocol_tags),
        other_tags=shared.setdefault(other_tags, other_tags),
    )


def _series_tags(header: HeaderValues, index: int | None) -> SeriesTags:
    """Read the tags that a frame usually shares with its series. Of the patient, only a digest is kept."""

    def text(keyword: str) -> str:
        return str(header.get(keyword) or "").strip()

    patient = text("PatientID"), text("PatientName").casefold().rstrip("^")
    return SeriesTags(
        patient=hashlib.sha256(ascii(patient).encode()).hexdigest()[:16],
        study_uid=text("StudyInstanceUID"),
        frame_of_reference=text("FrameOfReferenceUID"),
        series_uid=text("SeriesInstanceUID"),
        number=_whole(header, "SeriesNumber"),
        description=" ".join(text("SeriesDescription").split()),
        sop_class=text("SOPClassUID"),
        modality=text("Modality") or "unknown",
        units=_units(header, index) if text("Modality") == "CT" else "",
        kernel=text("ConvolutionKernel"),
        size=(int(header.get("Columns")), int(header.get("Rows"))),
    )


def _units(header: HeaderValues, index: int | None) -> str:
    """The units of a CT's values, or an empty string for HU."""
    # US means unspecified, and many programs write it for HU. HU_MOD, as in a virtual native scan, is HU too.
    units = str(frame_tag(header, index, "PixelValueTransformationSequence", "RescaleType") or "US").strip()
    if units.upper() != "US" and not units.upper().startswith(("HU", "HOUN")):
        return units
    return min(_NOT_HU_IMAGE_TYPES.intersection(header.get("ImageType") or ()), default="")


def _time(header: HeaderValues, index: int | None) -> float | None:
    """When a frame was acquired, in seconds since midnight, or None if no tag says."""
    for group, keyword in _TIME_TAGS:
        found = _TIME_OF_DAY.match(str(frame_tag(header, index, group, keyword)))
        if found:
            hours, minutes, seconds = map(float, found.groups())
            return 3600 * hours + 60 * minutes + seconds
    return None


def _optional_number(header: HeaderValues, index: int | None, group: str, keyword: str) -> float | None:
    """Read a number that the voxels do not depend on. A faulty one is None, and no reason to leave the image out."""
    try:
        number = float(frame_tag(header, index, group, keyword))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _whole(header: HeaderValues, keyword: str) -> int | None:
    """Read a number that only names the image or its series."""
    number = _optional_number(header, None, "", keyword)
    return None if number is None else int(number)

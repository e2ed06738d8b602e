"""What each file of a DICOM folder is, from its header alone."""

import hashlib
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from pydicom import Dataset, dcmread, uid

from ...common.errors import InputError
from ..filesystem import ZIP_ERRORS, FileSystem
from ..formats import DICOM_START_BYTES
from .series import Contents, Facts, Frame, Other

_NOT_SCANS = ("SEG", "RTDOSE")
# In the order in which they are tried, each with the functional group that holds it in a multi-frame file.
_PHASE_TAGS = (
    ("", "AcquisitionNumber"),
    ("FrameContentSequence", "FrameAcquisitionNumber"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("", "TemporalPositionIdentifier"),
    ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
    ("", "EchoNumbers"),
    ("FrameContentSequence", "StackID"),
)
_NOT_HU_IMAGE_TYPES = {"EFF_ATOMIC_NUM", "ELECTRON_DENSITY", "MAT_FRACTIONAL"}


def find_frames(files: Iterable[Path], fs: FileSystem) -> Contents:
    found = Contents()
    shared: dict[Any, Any] = {}
    for file in files:
        try:
            with fs.open(file) as stream:
                header = read_dataset(stream, pixels=False)
            if header.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
                continue
            if kind := _other_kind(header):
                found.others.append(Other(file, kind, str(header.get("SeriesInstanceUID") or "")))
            else:
                found.frames += [_frame(file, header, index, shared) for index in _indices(header)]
        except (MemoryError, InputError, *ZIP_ERRORS):
            raise
        except Exception:  # pydicom parses values on use, and has no one error for a broken file
            found.damaged.append(file)
    return found


def read_dataset(stream: io.BufferedIOBase, *, pixels: bool) -> Dataset:
    """With or without the preamble, and the file meta information."""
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


def frame_tag(header: Dataset, index: int | None, group: str, keyword: str) -> Any:
    """A multi-frame file keeps a tag in the frame's own group or the shared one; other files at the top level."""
    if index is not None and group:
        for sequence, item in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
            if (items := header.get(sequence)) and (groups := items[item].get(group)) and keyword in groups[0]:
                return groups[0].get(keyword)
    return header.get(keyword)


def _indices(header: Dataset) -> list[int | None]:
    return [*range(len(header.get("PerFrameFunctionalGroupsSequence") or ()))] or [None]


def _geometry(header: Dataset, index: int | None) -> tuple[Any, Any, Any]:
    return (
        frame_tag(header, index, "PlanePositionSequence", "ImagePositionPatient"),
        frame_tag(header, index, "PlaneOrientationSequence", "ImageOrientationPatient"),
        frame_tag(header, index, "PixelMeasuresSequence", "PixelSpacing"),
    )


def _other_kind(header: Dataset) -> str | None:
    """Why the file holds no slices. Raises for an image whose header ends early."""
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
    indices = _indices(header)
    if int(header.get("NumberOfFrames") or 1) > len(indices) or not all(_geometry(header, indices[0])):
        return "picture{} without a position, direction or pixel spacing"
    return None


def _frame(file: Path, header: Dataset, index: int | None, shared: dict[Any, Any]) -> Frame:
    position, directions, (between_rows, between_columns) = _geometry(header, index)
    steps = np.array(list(directions), np.float64).reshape(2, 3) * [[float(between_columns)], [float(between_rows)]]
    position = np.array(list(position), np.float64).reshape(3)
    if not np.isfinite([position, *steps]).all():
        raise ValueError("the geometry is not finite")
    facts = _facts(header, index)
    phase = tuple(str(frame_tag(header, index, *names)) for names in _PHASE_TAGS)
    return Frame(
        path=file,
        index=index,
        facts=shared.setdefault(facts, facts),  # one copy for a series, as a cohort holds the frames of all its scans
        instance_uid=str(header.get("SOPInstanceUID") or ""),
        instance_number=_whole(header, "InstanceNumber") if index is None else None,
        phase=shared.setdefault(phase, phase),
        steps=shared.setdefault(steps.tobytes(), steps),
        position=position,
        slope=float(frame_tag(header, index, "PixelValueTransformationSequence", "RescaleSlope") or 1),
        intercept=float(frame_tag(header, index, "PixelValueTransformationSequence", "RescaleIntercept") or 0),
    )


def _facts(header: Dataset, index: int | None) -> Facts:
    def text(keyword: str) -> str:
        return str(header.get(keyword) or "").strip()

    patient = text("PatientID"), text("PatientName").casefold().rstrip("^")
    return Facts(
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
        size=(int(header.Columns), int(header.Rows)),
    )


def _units(header: Dataset, index: int | None) -> str:
    """US means unspecified, and many programs write it for HU. HU_MOD, as in a virtual native scan, is HU too."""
    units = str(frame_tag(header, index, "PixelValueTransformationSequence", "RescaleType") or "US").strip()
    if units.upper() != "US" and not units.upper().startswith(("HU", "HOUN")):
        return units
    return min(_NOT_HU_IMAGE_TYPES.intersection(header.get("ImageType") or ()), default="")


def _whole(header: Dataset, keyword: str) -> int | None:
    """A number that only names the image, so that a faulty one is no reason to leave the image out."""
    try:
        return int(header.get(keyword))
    except (TypeError, ValueError, OverflowError):
        return None

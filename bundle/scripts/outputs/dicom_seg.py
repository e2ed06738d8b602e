"""Write a binary DICOM Segmentation, with one frame for each structure on each slice that shows it."""

import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.valuerep import format_number_as_ds

from ..anatomy.codes import class_codes
from ..common.atomic import replacing
from ..common.errors import InputError
from ..version import __version__
from ..volumes.dicom.series import Frame
from ..volumes.dicom.stacks import grouped, heights
from ..volumes.volume import DicomSource, Volume
from . import dicom_parts as parts
from .dicom_parts import dataset
from .dicom_source import REQUIRED_IDENTITY, dicom_source
from .structures import Structure, overlapping

_MAX_PIXEL_BYTES = 2**32 - 2
_LOSSY_TAGS = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")


def write_dicom_seg(volume: Volume, structures: Sequence[Structure], path: Path) -> None:
    """Write the structures on the scan's own slices. Segments are numbered from 1, in the order given."""
    source = dicom_source(volume)
    frames = [
        (number, structure, index)
        for number, structure in enumerate(structures, start=1)
        for index, z in enumerate(source.planes)
        if structure.box[2].start <= z < structure.box[2].stop and structure.plane(z).any()
    ]
    columns, rows, _ = volume.voxels.shape
    size = math.ceil(len(frames) * columns * rows / 8)
    if not frames:
        raise InputError(f"Cannot write {path}: no label lies on a slice of {volume}. Leave out dicom_seg.")
    if size > _MAX_PIXEL_BYTES:
        raise InputError(f"Cannot write {path}: its frames exceed DICOM's limit of 4 GiB. Ask for fewer classes.")
    header = _header(source, structures)
    header.NumberOfFrames = len(frames)
    header.SegmentsOverlap = "YES" if overlapping(structures) else "NO"
    groups = _frame_groups(source, [(number, index) for number, _, index in frames])
    with replacing(path) as temporary, temporary.open("wb") as file:
        header.save_as(file, enforce_file_format=True)
        file.write(parts.sequence("PerFrameFunctionalGroupsSequence", groups, implicit=False))
        file.write(parts.element_start("PixelData", size + size % 2, implicit=False))
        file.writelines(_bits(rows, columns, [(structure, source.planes[index]) for _, structure, index in frames]))
        file.write(bytes(size % 2))


def _header(source: DicomSource, structures: Sequence[Structure]) -> Dataset:
    """Build every tag that precedes the frames' own.

    highdicom builds them for a stand-in slice with one pixel for each segment. Given the scan itself, it would
    compare every slice with every segment, and refuse a faulty or missing tag.
    """
    first = source.series.stack[0][0]
    spacing = np.linalg.norm(first.steps, axis=1)
    gaps = np.diff(heights(source.series.stack))
    stand_in = dataset(
        **dict.fromkeys(REQUIRED_IDENTITY),
        SOPClassUID=uid.CTImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        StudyInstanceUID=uid.generate_uid(),
        FrameOfReferenceUID=uid.generate_uid(),
        Rows=1,
        Columns=len(structures),
        ImagePositionPatient=_decimals(first.position),
        ImageOrientationPatient=_decimals((first.steps / spacing[:, None]).ravel()),
        PixelSpacing=_decimals(spacing[::-1]),
        SliceThickness=_decimals(np.median(gaps, keepdims=True))[0],
        Modality=first.tags.modality,
    )
    digest = parts.content_digest(source, structures)
    header = hd.seg.Segmentation(
        [stand_in],
        np.arange(1, len(structures) + 1, dtype=np.uint16).reshape(1, 1, -1),
        hd.seg.SegmentationTypeValues.BINARY,
        [_segment(number, structure) for number, structure in enumerate(structures, start=1)],
        series_instance_uid=parts.repeatable_uid(digest, "SEG series"),
        series_number=parts.series_number(source, 9000),
        sop_instance_uid=parts.repeatable_uid(digest, "SEG instance"),
        instance_number=1,
        content_label="VISTA3D",
        content_description=parts.DESCRIPTION,
        series_description=parts.DESCRIPTION,
        **parts.EQUIPMENT,
    )
    del header.PerFrameFunctionalGroupsSequence, header.PixelData
    header.update(parts.identity(source, structures))
    for item in (*header.DimensionOrganizationSequence, *header.DimensionIndexSequence):
        item.DimensionOrganizationUID = parts.repeatable_uid(digest, "SEG dimensions")
    header.Columns, header.Rows = first.tags.size
    if source.tags.get("LossyImageCompression") == "01":
        for keyword in _LOSSY_TAGS:
            if keyword in source.tags:
                header.add(source.tags[keyword])
    shared = header.SharedFunctionalGroupsSequence[0]
    shared.pop("SegmentIdentificationSequence", None)  # where highdicom puts a lone segment
    measures = shared.PixelMeasuresSequence[0]
    measures.pop("SpacingBetweenSlices", None)
    if source.planes == tuple(range(len(source.planes))):
        measures.SpacingBetweenSlices = _decimals(gaps.mean(keepdims=True))[0]
    files = {frame.instance_uid: frame for frame, *_ in source.series.stack}.values()
    header.ReferencedSeriesSequence = [
        dataset(
            SeriesInstanceUID=series[0].tags.series_uid,
            ReferencedInstanceSequence=[parts.reference(frame, whole_file=True) for frame in series],
        )
        for series in grouped(files, lambda frame: frame.tags.series_uid)
    ]
    header.pop("SourceImageSequence", None)  # It names the stand-in.
    return header


def _segment(number: int, structure: Structure) -> hd.seg.SegmentDescription:
    """One segment's name, codes and colour. Its description keeps the class id."""
    found = class_codes(structure.name)
    segment = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=parts.label(structure),
        segmented_property_category=parts.concept(found.category),
        segmented_property_type=parts.concept(found.type),
        algorithm_type=parts.algorithm_type(structure),
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            parts.PRODUCT, codes.DCM.ArtificialIntelligence, __version__
        ),
        display_color=hd.color.CIELabColor.from_rgb(*structure.colour),
    )
    segment.SegmentDescription = f"Class {structure.class_id}"
    segment.update(parts.anatomy(found))
    return segment


def _frame_groups(source: DicomSource, frames: list[tuple[int, int]]) -> Iterator[bytes]:
    """For each (segment number, slice index), its four functional groups in the order of their tags."""

    def group(keyword: str, **tags: Any) -> bytes:
        return parts.sequence(keyword, [parts.encoded(dataset(**tags), implicit=False)], implicit=False)

    slices = {index: source.series.stack[index][0] for index in sorted({index for _, index in frames})}
    ranks = {index: rank for rank, index in enumerate(slices, start=1)}
    derived = {index: group("DerivationImageSequence", **_derivation(frame)) for index, frame in slices.items()}
    placed = {
        index: group("PlanePositionSequence", ImagePositionPatient=_decimals(frame.position))
        for index, frame in slices.items()
    }
    named = {number: group("SegmentIdentificationSequence", ReferencedSegmentNumber=number) for number in dict(frames)}
    content = group("FrameContentSequence", DimensionIndexValues=[0, 0])[:-8]  # Each frame appends its own two numbers.
    for number, index in frames:
        yield derived[index] + content + struct.pack("<II", number, ranks[index]) + placed[index] + named[number]


def _derivation(frame: Frame) -> dict[str, Any]:
    """The tags that say which slice of the scan a frame was made from."""
    image = parts.reference(frame)
    image.SpatialLocationsPreserved = "YES"
    image.PurposeOfReferenceCodeSequence = [
        hd.sr.CodedConcept.from_code(codes.DCM.SourceImageForImageProcessingOperation)
    ]
    derivation = hd.sr.CodedConcept.from_code(codes.cid7203.SegmentationImageDerivation)
    return {"SourceImageSequence": [image], "DerivationCodeSequence": [derivation]}


def _bits(rows: int, columns: int, frames: list[tuple[Structure, int]]) -> Iterator[bytes]:
    """The pixel data of each (structure, plane). Frames have no padding, so eight are packed at a time."""
    for start in range(0, len(frames), 8):
        batch = frames[start : start + 8]
        masks = np.zeros((len(batch), rows, columns), np.bool_)
        for mask, (structure, z) in zip(masks, batch, strict=True):
            x, y, _ = structure.box
            mask[y, x] = structure.plane(z).T
        yield np.packbits(masks, bitorder="little").tobytes()


def _decimals(values: NDArray[np.float64]) -> list[str]:
    """Numbers as DICOM's decimal strings, which have at most 16 characters."""
    return [format_number_as_ds(float(f"{value:.12g}")) for value in values]

"""Write an RT Structure Set, with contours along the edges of the voxels."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid

from ..anatomy.codes import class_codes
from ..common.atomic import replacing
from ..volumes.dicom.stacks import grouped
from ..volumes.volume import DicomSource, Volume
from . import dicom_parts as parts
from .contours import trace
from .dicom_parts import dataset
from .dicom_source import dicom_source
from .structures import Structure

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
"""The SOP class Detached Study Management, which planning systems expect in a reference to a study."""


def write_rtstruct(volume: Volume, structures: Sequence[Structure], path: Path) -> None:
    """Write the structures on the scan's own slices. Each structure's ROI number is its class id.

    The types of the tags are implicit, as an explicit one would limit a contour to 64 KiB.
    """
    source = dicom_source(volume)
    slice_references = [
        _encoded(ContourImageSequence=[parts.reference(frame)], ContourGeometricType="CLOSED_PLANAR")
        for frame, *_ in source.series.stack
    ]
    regions = []
    for structure in structures:
        contours = [slice_references[index] + _points(points) for index, points in _contours(source, structure)]
        regions.append(
            _encoded(ROIDisplayColor=list(structure.colour))
            + (parts.sequence("ContourSequence", contours, implicit=True) if contours else b"")
            + _encoded(ReferencedROINumber=structure.class_id)
        )
    with replacing(path) as temporary, temporary.open("wb") as file:
        _header(source, structures).save_as(file, enforce_file_format=True)
        file.write(parts.sequence("ROIContourSequence", regions, implicit=True))
        file.write(_encoded(RTROIObservationsSequence=list(map(_observation, structures)), ApprovalStatus="UNAPPROVED"))


def _header(source: DicomSource, structures: Sequence[Structure]) -> Dataset:
    """Build every tag that precedes the contours."""
    identity = parts.identity(source, structures)
    digest = parts.content_digest(source, structures)
    header = hd.SOPClass(
        study_instance_uid=uid.generate_uid(),
        series_instance_uid=parts.repeatable_uid(digest, "RTSTRUCT series"),
        series_number=parts.series_number(source, 8000),
        sop_instance_uid=parts.repeatable_uid(digest, "RTSTRUCT instance"),
        sop_class_uid=uid.RTStructureSetStorage,
        instance_number=1,
        modality="RTSTRUCT",
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,
        series_description=parts.DESCRIPTION,
        **parts.EQUIPMENT,
    )
    header.update(identity)
    series = [
        dataset(SeriesInstanceUID=frames[0].tags.series_uid, ContourImageSequence=list(map(parts.reference, frames)))
        for frames in grouped((frame for frame, *_ in source.series.stack), lambda frame: frame.tags.series_uid)
    ]
    study = dataset(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=header.StudyInstanceUID,
        RTReferencedSeriesSequence=series,
    )
    header.OperatorsName = None
    header.StructureSetLabel = "VISTA3D"
    header.StructureSetDescription = parts.DESCRIPTION
    header.StructureSetDate = header.InstanceCreationDate
    header.StructureSetTime = header.InstanceCreationTime
    header.ReferencedFrameOfReferenceSequence = [
        dataset(FrameOfReferenceUID=header.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    ]
    header.StructureSetROISequence = [
        dataset(
            ROINumber=structure.class_id,
            ReferencedFrameOfReferenceUID=header.FrameOfReferenceUID,
            ROIName=parts.label(structure),
            ROIGenerationAlgorithm=parts.algorithm_type(structure),
        )
        for structure in structures
    ]
    return header


def _observation(structure: Structure) -> Dataset:
    """The item that says what an ROI is, with the codes that a Segmentation would give it."""
    found = class_codes(structure.name)
    anatomy = parts.anatomy(found)
    anatomy.RTROIIdentificationCodeSequence = anatomy.pop("SegmentedPropertyTypeCodeSequence").value
    anatomy.ObservationNumber = anatomy.ReferencedROINumber = structure.class_id
    anatomy.RTROIInterpretedType = "ORGAN" if found.is_anatomy else None
    anatomy.ROIInterpreter = None
    return anatomy


def _contours(source: DicomSource, structure: Structure) -> Iterator[tuple[int, NDArray[np.float64]]]:
    """Each contour's slice index, and its (N, 3) points in LPS millimetres."""
    x, y, span = structure.box
    for index, z in enumerate(source.planes):
        if span.start <= z < span.stop:
            frame = source.series.stack[index][0]
            origin = frame.position + np.dot([x.start, y.start], frame.steps)
            for polygon in trace(structure.plane(z).T):
                yield index, origin + polygon @ frame.steps[::-1]


def _points(points: NDArray[np.float64]) -> bytes:
    """Encode a contour's (N, 3) points and their count."""
    numbers = (b"%.4f\\" * points.size % tuple(points.ravel().tolist()))[:-1]
    return _text("NumberOfContourPoints", b"%d" % len(points)) + _text("ContourData", numbers)


def _text(keyword: str, value: bytes) -> bytes:
    """Encode a tag whose value is text, padded to an even length."""
    value += b" " * (len(value) % 2)
    return parts.element_start(keyword, len(value), implicit=True) + value


def _encoded(**tags: Any) -> bytes:
    return parts.encoded(dataset(**tags), implicit=True)

"""What a DICOM Segmentation and an RT Structure Set share: identity, references, codes and encoding.

Both can have tens of thousands of small items. pydicom is slow to build and write that many, so each distinct part is
encoded once, and the items are joined as bytes.
"""

import copy
import struct
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import xxhash
from highdicom.sr.coding import CodedConcept
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag

from ..anatomy.codes import ClassCodes, Code
from ..version import __version__
from ..volumes.dicom.series import Frame
from ..volumes.volume import DicomSource
from .dicom_source import IDENTITY, REQUIRED_IDENTITY
from .structures import Structure

PRODUCT = "vista3d-trt"
DESCRIPTION = "VISTA3D segmentation, for research use only"
EQUIPMENT: dict[str, Any] = {
    "manufacturer": PRODUCT,
    "manufacturer_model_name": "VISTA3D",
    "software_versions": __version__,
    "device_serial_number": "0",
}
_LONG_STRING_BYTES = 64
_ITEM_TAG = (0xFFFE, 0xE000)


def dataset(**tags: Any) -> Dataset:
    """A data set with these tags, by keyword."""
    item = Dataset()
    for keyword, value in tags.items():
        setattr(item, keyword, value)
    return item


def identity(source: DicomSource, structures: Sequence[Structure]) -> Dataset:
    """The scan's patient, study and frame of reference, as it spells them: a PACS files the result by these."""
    tags = source.tags
    facts = source.series.tags
    found = Dataset()
    for keyword in IDENTITY:
        if keyword in tags:
            found.add(copy.deepcopy(tags[keyword]))
        elif keyword in REQUIRED_IDENTITY:
            setattr(found, keyword, None)
    if not all(structure.name.isascii() for structure in structures):  # Older systems cannot read UTF-8.
        found.SpecificCharacterSet = "ISO_IR 192"
    found.StudyInstanceUID = facts.study_uid or uid.generate_uid(entropy_srcs=[facts.series_uid, "study"])
    found.FrameOfReferenceUID = facts.frame_of_reference or uid.generate_uid(entropy_srcs=[facts.series_uid, "frame"])
    return found


def content_digest(source: DicomSource, structures: Sequence[Structure]) -> str:
    """A hash of all that a file of these structures says, but for the time at which it is written."""
    slices = [(frame.instance_uid, frame.index, frame.position.tolist()) for frame, *_ in source.series.stack]
    digest = xxhash.xxh128(ascii((__version__, slices)).encode())
    digest.update(ascii([(element.tag, element.value) for element in identity(source, structures).iterall()]).encode())
    for structure in structures:
        box = [(int(span.start), int(span.stop)) for span in structure.box]
        digest.update(ascii((structure.class_id, structure.name, structure.colour, structure.edited, box)).encode())
        digest.update(structure.mask.ravel("F").data)
    return digest.hexdigest()


def repeatable_uid(digest: str, role: str) -> uid.UID:
    """A UID that depends only on the content and on what it names, so that a PACS takes a retry for the same file."""
    return uid.generate_uid(entropy_srcs=[PRODUCT, digest, role])


def algorithm_type(structure: Structure) -> str:
    """DICOM's term for how a structure was made."""
    return "SEMIAUTOMATIC" if structure.edited else "AUTOMATIC"


def series_number(source: DicomSource, offset: int) -> int:
    """A series number that sorts after the scanner's, and ends in that of the scan."""
    return offset + abs(source.series.number or 0) % 1000


def label(structure: Structure) -> str:
    """A structure's name as DICOM's Long String can hold it: one short line without a backslash."""
    words = "".join(letter if letter.isprintable() else " " for letter in structure.name.replace("\\", "/")).split()
    return " ".join(words).encode()[:_LONG_STRING_BYTES].decode(errors="ignore") or f"class {structure.class_id}"


def concept(code: Code) -> CodedConcept:
    """A SNOMED CT code as an item of a DICOM code sequence."""
    return CodedConcept(code.value, "SCT", code.meaning)


def anatomy(codes: ClassCodes) -> Dataset:
    """The tags for the category, type and region of a segment, with its side."""
    kind = concept(codes.type)
    tags = dataset(SegmentedPropertyCategoryCodeSequence=[concept(codes.category)])
    if codes.region:
        region = concept(codes.region)
        if codes.side:
            region.AnatomicRegionModifierSequence = [concept(codes.side)]
        tags.AnatomicRegionSequence = [region]
    elif codes.side:
        kind.SegmentedPropertyTypeModifierCodeSequence = [concept(codes.side)]
    tags.SegmentedPropertyTypeCodeSequence = [kind]
    return tags


def reference(frame: Frame, *, whole_file: bool = False) -> Dataset:
    """The item that refers to one slice of the scan, or with `whole_file` to the file that holds it."""
    item = dataset(ReferencedSOPClassUID=frame.tags.sop_class, ReferencedSOPInstanceUID=frame.instance_uid)
    if frame.index is not None and not whole_file:
        item.ReferencedFrameNumber = frame.index + 1
    return item


def encoded(tags: Dataset, *, implicit: bool) -> bytes:
    """The little-endian bytes of a data set. `implicit` leaves out each tag's type."""
    stream = DicomBytesIO()
    stream.is_little_endian = True
    stream.is_implicit_VR = implicit
    write_dataset(stream, tags)
    return bytes(stream.getvalue())


def element_start(keyword: str, length: int, *, implicit: bool) -> bytes:
    """The bytes that precede a value of this length. With an explicit type, it must be a sequence or the pixels."""
    return _tag_and_type(keyword, implicit) + struct.pack("<I", length)


@cache
def _tag_and_type(keyword: str, implicit: bool) -> bytes:
    tag = Tag(keyword)
    kind = b"" if implicit else dictionary_VR(tag)[:2].encode() + bytes(2)
    return struct.pack("<HH", tag.group, tag.element) + kind


def sequence(keyword: str, items: Iterable[bytes], *, implicit: bool) -> bytes:
    """Encode a sequence from its items, each of which is the bytes of its tags in ascending order."""
    value = b"".join(struct.pack("<HHI", *_ITEM_TAG, len(item)) + item for item in items)
    return element_start(keyword, len(value), implicit=implicit) + value

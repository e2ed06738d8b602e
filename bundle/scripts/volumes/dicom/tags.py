"""Take checksums of all the tags of a DICOM header, so that stacks can be told apart by whatever differs."""

import zlib
from collections.abc import Iterable

from pydicom import Dataset
from pydicom.datadict import keyword_dict
from pydicom.dataelem import DataElement, RawDataElement

from .tag_checksums import pack

_PER_FRAME_GROUPS = keyword_dict["PerFrameFunctionalGroupsSequence"]
_IGNORED = {
    # These name or place one image, or say when its file was made.
    *("SOPInstanceUID", "InstanceNumber", "ImagePositionPatient", "SliceLocation", "PlanePositionSequence"),
    *("InstanceCreationDate", "InstanceCreationTime", "InstanceCreatorUID", "IconImageSequence"),
    # These change when a file is compressed or converted.
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "SpecificCharacterSet"),
    *("DerivationDescription", "DerivationCodeSequence", "LossyImageCompression", "LossyImageCompressionRatio"),
}
_VARY_BY_SLICE = {
    *("ContentDate", "ContentTime", "ImageOrientationPatient", "SourceImageSequence"),
    *("WindowCenter", "WindowWidth", "RescaleSlope", "RescaleIntercept"),
    *("SmallestImagePixelValue", "LargestImagePixelValue"),
    *("XRayTubeCurrent", "XRayTubeCurrentInmA", "XRayTubeCurrentInuA", "GeneratorPower", "CTDIvol"),
    *("Exposure", "ExposureInmAs", "ExposureInuAs", "ExposureTime", "ExposureTimeInms", "EstimatedDoseSaving"),
    *("CTExposureSequence", "FrameVOILUTSequence", "PixelValueTransformationSequence", "FrameContentSequence"),
}
_IGNORED_TAGS = {keyword_dict[keyword] for keyword in _IGNORED} | {_PER_FRAME_GROUPS}
_VARY_BY_SLICE_TAGS = {keyword_dict[keyword] for keyword in _VARY_BY_SLICE}


def tag_checksums(dataset: Dataset, inherited: tuple[bytes, bytes] = (b"", b"")) -> tuple[bytes, bytes]:
    """Return the packed checksums of a header, or of one frame's functional groups, in two parts.

    First the standard tags that hold for a whole pass, then the private tags and those that may vary by slice.
    A frame adds its own to those that it has `inherited` from its file.
    Call this before any tag is read: pydicom then still holds the values as bytes, which is many times quicker.
    """
    protocol: dict[int, int] = {}
    other: dict[int, int] = {}
    for element in dataset.values():
        tag = int(element.tag)
        is_group_length = tag & 0xFFFF == 0
        is_private = tag >> 16 & 1
        if tag in _IGNORED_TAGS or is_group_length:
            continue
        checksums = other if is_private or tag in _VARY_BY_SLICE_TAGS else protocol
        checksums[tag] = zlib.crc32(_content([element]))
    return inherited[0] + pack(protocol), inherited[1] + pack(other)


def _content(elements: Iterable[DataElement | RawDataElement]) -> bytes:
    """The values of data elements as bytes, with those of their sequences."""
    parts = []
    for element in elements:
        if isinstance(element, RawDataElement):
            parts.append(element.value or b"")
        elif element.VR == "SQ":
            parts += [_content(item.values()) for item in element.value]
        else:
            parts.append(ascii(element.value).encode())
    return b"".join(parts)

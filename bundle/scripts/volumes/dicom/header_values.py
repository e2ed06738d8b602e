"""Read the values of a DICOM header quickly. The slices of a series share most, so each is decoded only once."""

from typing import Any

from pydicom import Dataset, Sequence
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement

_LONGEST_SHARED_BYTES = 256


class HeaderValues:
    """The top-level values of one header, by keyword."""

    def __init__(self, dataset: Dataset, decoded: dict[Any, Any]) -> None:
        """`decoded` holds the values of earlier headers by their bytes and encoding, and gets this one's too."""
        self._dataset = dataset
        self._elements = {int(tag): element for tag, element in dataset.items()}
        self._character_set = str(dataset.original_character_set)
        self._decoded = decoded

    def __contains__(self, keyword: str) -> bool:
        return keyword_dict[keyword] in self._elements

    def get(self, keyword: str, default: Any = None) -> Any:
        """The value as pydicom gives it, or `default` if the tag is absent. Other headers may share the object."""
        element = self._elements.get(keyword_dict[keyword])
        if element is None:
            return default
        if not isinstance(element, RawDataElement) or element.length > _LONGEST_SHARED_BYTES:
            return self._dataset[element.tag].value
        key = (keyword, element.VR, element.value, element.is_little_endian, self._character_set)
        if key in self._decoded:
            return self._decoded[key]
        value = self._dataset[element.tag].value
        if not isinstance(value, Sequence):  # Its items change as they are read.
            self._decoded[key] = value
        return value

"""The names and layers that our record, or a file's own header, gives to a label map's ids."""

import html
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import nibabel

from ...anatomy.classes import class_name
from ...anatomy.clicking import UNNAMED
from ...volumes.formats import NIFTI
from ..destination import is_overlap_file
from ..recorded_file import RecordedFile, find_recorded
from ..writers import file_stem

_CARET_LABEL = re.compile(r'<Label\b[^>]*\bKey="(\d+)"[^>]*>\s*(?:<!\[CDATA\[(.*?)\]\]>|([^<]*))', re.DOTALL)


class OwnNames(NamedTuple):
    """What is known of a label map's ids from the file itself and from its record."""

    names: dict[int, str]
    levels: dict[int, int]
    unused_names: dict[int, str]
    """Structures that the user had names for when the labels were exported, and that no voxel had."""
    overlap: Path | None = None
    """The file with the voxels that the label map hides, if the record lists one."""
    from_network: bool = False
    """Whether a network made the labels, so that `names` has every class that was looked for."""
    is_mask: bool = False
    """Whether it is one of our masks, whose label is 1 whatever its structure's id."""


def own_names(label_map: Path) -> OwnNames:
    """The names in the label map's record, or else in its header. They are empty if it has neither."""
    file = find_recorded(label_map)
    if file is not None:
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            return _mask_name(file) if file.is_mask else _label_map_names(file)
    return OwnNames(_header_names(label_map), levels={}, unused_names={})


def _label_map_names(file: RecordedFile) -> OwnNames:
    record = file.record
    levels = {int(label): int(level) for level, ids in record.get("layers", {}).items() for label in ids}
    overlaps = (file.folder / name for name in record["files"] if is_overlap_file(name))
    unused = {int(class_id): str(name) for class_id, name in record.get("unused_names", {}).items()}
    from_network = record["weights"]["sha256"] is not None
    return OwnNames(_recorded_names(record), levels, unused, next(overlaps, None), from_network)


def _mask_name(file: RecordedFile) -> OwnNames:
    """Give a mask's label, 1, the name of the structure that its file is called after."""
    stem = Path(file.name).name.partition(".")[0]
    for class_id, name in _recorded_names(file.record).items():
        if stem in (file_stem(name), file_stem(name, class_id)):
            return OwnNames({1: name}, levels={}, unused_names={}, is_mask=True)
    raise LookupError(stem)


def _recorded_names(record: dict[str, Any]) -> dict[int, str]:
    if "names" in record:
        return {int(class_id): str(name) for class_id, name in record["names"].items()}
    # The first release's records list only the ids, which are VISTA3D's.
    clicks = record["settings"]["clicks"]
    if clicks and clicks["class_id"] is None and clicks["foreground"] == 1:
        return {1: UNNAMED}
    return {int(class_id): class_name(class_id) for class_id in record["settings"]["classes"]}


def _header_names(label_map: Path) -> dict[int, str]:
    """The label table in a NIfTI extension, in Caret's XML, as TotalSegmentator writes it."""
    if not label_map.name.lower().endswith(NIFTI):
        return {}
    try:
        image: Any = nibabel.load(label_map)
        text = b"".join(extension.content for extension in image.header.extensions).decode(errors="replace")
    except Exception:  # Our own reader has accepted the file, so only the names are lacking.
        return {}
    names = {
        int(key): (literal or html.unescape(escaped)).strip() for key, literal, escaped in _CARET_LABEL.findall(text)
    }
    return {class_id: name for class_id, name in names.items() if class_id and name}

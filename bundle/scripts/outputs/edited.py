"""Work out which structures clicks or a person have changed. The DICOM outputs call those semi-automatic."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from ..volumes.label_map import LabelMap
from .record_file import is_listed
from .recorded_file import RecordedFile


def changed_ids(label_map: LabelMap) -> set[int]:
    """The ids that gained or lost a voxel by a click, whose `label_map` is a box of new values over the old labels."""
    if label_map.under is None:
        return set()
    before = label_map.under[label_map.box]
    differs = before != label_map.values
    return {*np.unique(before[differs]).tolist(), *np.unique(label_map.values[differs]).tolist()} - {0}


def edited_in_file(file: RecordedFile, names: Mapping[int, str]) -> set[int]:
    """The ids that a label file's record marks as edited, or all its ids if the file has changed since.

    `names` are the structures as they were read, since some formats number them afresh.
    """
    record = file.record
    if not is_listed(record, file.folder, file.name):
        return set(names)
    with suppress(LookupError, TypeError, AttributeError):
        edited = record.get("edited")
        if edited is None:  # An older record tells only of its own clicks.
            clicks = record["settings"]["clicks"]
            return {clicks["class_id"] or clicks["foreground"]} & names.keys()
        edited_names = {record["names"][str(class_id)] for class_id in edited}
        return {class_id for class_id, name in names.items() if name in edited_names}
    return set()

"""Give ids to the segments of a file that does not number them as a label map does."""

import itertools
from collections.abc import Sequence

from ...anatomy.classes import find_class
from ...anatomy.clicking import FIRST_NEW_ID
from ...anatomy.names import LAST_ID


def assign_ids(names: Sequence[str], preferred: Sequence[int | None]) -> list[int]:
    """A distinct id for each segment: its `preferred` one, or that of the class with its name, or a new one."""
    ids: dict[int, int] = {}
    for candidates in (preferred, [find_class(name) for name in names]):
        for index, class_id in enumerate(candidates):
            if index not in ids and class_id and 0 < class_id <= LAST_ID and class_id not in ids.values():
                ids[index] = class_id
    taken = set(ids.values())
    unused = (class_id for class_id in itertools.count(FIRST_NEW_ID) if class_id not in taken)
    return [ids.get(index) or next(unused) for index in range(len(names))]

"""The level of each class, which lets a tumour lie over its organ.

A result has one label map, or layer, for each level. Classes compete for a voxel only with those of the same level.
"""

from collections.abc import Collection

from .classes import find_class, words_of

WHOLES = -1
"""A whole lung or spine of the CT+MR model, when its lobes or vertebrae are asked for too."""
ORGANS = 0
"""Organs, bones, muscles and large vessels: all that "everything" gives on a CT."""
PARTS = 1
"""What lies inside an organ and is healthy: hepatic vessels, airways, chambers of the heart, regions of the brain."""
LESIONS = 2
"""Tumours and other lesions."""
CLICKED = 3
"""Structures that a user has named and clicked. Higher levels hold what overlaps in a file made elsewhere."""
LEVELS_BY_WORD = {"organ": ORGANS, "part": PARTS, "lesion": LESIONS}
"""The level for each word that the column `layer` of a class table may hold."""

_LESION_WORDS = frozenset(
    {"tumor", "lesion", "cancer", "carcinoma", "nodule", "metastasis", "mass"}
    | {"tumors", "lesions", "cancers", "carcinomas", "nodules", "metastases", "masses"}
)
# VISTA3D's ids. Those in neither set are organs.
_PARTS = frozenset({25, 132, 147, 148, 149, 151, 152, 153, 154, *range(214, 346)})
_LESIONS = frozenset({23, 24, 26, 27, 128, 129, 130, 150, 176})
_MEMBERS_OF_WHOLES = {135: (28, 29), 136: (30, 31, 32), 146: (*range(33, 57), 127)}
"""The lobes of the left lung and of the right lung, and the vertebrae of the spine."""


def level_of(class_id: int, beside: Collection[int] = ()) -> int:
    """The level of one of VISTA3D's own classes, when the classes `beside` are asked for with it."""
    if class_id in _LESIONS:
        return LESIONS
    if class_id in _PARTS:
        return PARTS
    if any(member in beside for member in _MEMBERS_OF_WHOLES.get(class_id, ())):
        return WHOLES
    return ORGANS


def level_of_name(name: str) -> int:
    """The level of a class with this name: that of VISTA3D's class, or else by words such as "tumor"."""
    class_id = find_class(name)
    if class_id is not None:
        return level_of(class_id)
    return ORGANS if _LESION_WORDS.isdisjoint(words_of(name)) else LESIONS

"""VISTA3D's own classes and groups, and the spellings by which a name is matched to one."""

import csv
import re
import unicodedata
from collections.abc import Mapping
from functools import cache

from ..common.paths import CONFIGS

LAST_CT_CLASS = 132
LAST_EMBEDDING = 511
"""The highest id that the network has room for."""
RECTUM = 18
"""The id of the rectum. The CT model's table lists it, but only the CT+MR model is trained on it."""
_LIVER_TUMOURS = (26, 130)
"""The hepatic tumour, and a deprecated class for the same thing."""
LUNG_LOBES = (*range(28, 33),)
GROUPS: Mapping[int, tuple[int, ...]] = {
    2: (5, 14),
    20: LUNG_LOBES,
    21: (*range(33, 57), *range(63, 98), 114, 120, 122, 127),
}
"""The ids that stand for several classes: kidney, lung and bone."""
NAMED_GROUPS: Mapping[str, tuple[int, ...]] = {
    "kidneys": GROUPS[2],
    "adrenal glands": (8, 9),
    "lungs": LUNG_LOBES,
    "left lung": LUNG_LOBES[:2],
    "right lung": LUNG_LOBES[2:],
    "bones": GROUPS[21],
    "vertebrae": (*range(33, 57), 127),
    "cervical vertebrae": (*range(50, 57),),
    "thoracic vertebrae": (*range(38, 50),),
    "lumbar vertebrae": (*range(33, 38),),
    "ribs": (*range(63, 87),),
    "left ribs": (*range(63, 75),),
    "right ribs": (*range(75, 87),),
    "muscles": (*range(98, 108),),
    "liver tumor": (26,),  # TotalSegmentator's name, which the table gives to a deprecated id.
}
"""Groups that have no id. Where a model is trained on a class of the same name, that class is meant."""
# Other data sets' names that differ from the table's in more than the order of their words.
SYNONYMS = {
    "urinary bladder": 15,
    "liver vessels": 25,
    "oesophagus": 11,
    "postcava": 7,
    "heart atrium left": 149,
    "heart ventricle left": 151,
    "heart ventricle right": 152,
    "heart atrium right": 153,
    "heart myocardium": 154,
}
EVERYTHING: Mapping[str, tuple[int, ...]] = {
    "CT_BODY": tuple(sorted(set(range(1, 128)) - {2, 16, 18, 20, 21, *range(23, 28)})),
    "MRI_BODY": (1, *range(3, 16), 17, 19, 22, *range(58, 63), *range(87, 108), 115, 118, 121, 134, 135, 136, 146),
    "MRI_BRAIN": (*range(214, 346),),
}
"""The classes of an empty prompt, by modality."""
SPECIAL_CLICKS = frozenset({23, 24, 25, 26, 27, 57, 128})
"""Classes whose clicks the network wants labelled 3 and 2, in place of 1 and 0."""


@cache
def class_names() -> Mapping[int, str]:
    """The names of all 345 classes, by id."""
    with (CONFIGS / "classes.tsv").open(encoding="utf-8", newline="") as table:
        return {int(row["id"]): row["name"] for row in csv.DictReader(table, delimiter="\t")}


def class_name(class_id: int) -> str:
    """The name of one of VISTA3D's classes, or "class N" for any other id."""
    return class_names().get(class_id, f"class {class_id}")


def find_class(name: str) -> int | None:
    """The id of a name, whatever its letter case, spaces, underscores and hyphens, and the order of its words."""
    return _ids_by_spelling().get(squeezed(name)) or _ids_by_spelling().get(sorted_words(name))


def name_key(name: str) -> str:
    """A text that is equal for two names of one structure, such as "kidney_left" and "Left kidney"."""
    class_id = find_class(name)
    if class_id in _LIVER_TUMOURS:
        class_id = _LIVER_TUMOURS[0]
    return sorted_words(name if class_id is None else class_name(class_id)) or name


def group_members(name: str) -> tuple[int, ...]:
    """The ids of the classes that a name such as "kidney" or "left ribs" stands for. Empty if it is no group."""
    for group, members in NAMED_GROUPS.items():
        if sorted_words(group) == sorted_words(name):
            return members
    return GROUPS.get(find_class(name) or 0, ())


def is_deprecated(name: str) -> bool:
    """Whether NVIDIA's table marks this name as that of an id which is no longer trained."""
    return "deprecated" in name


@cache
def _ids_by_spelling() -> dict[str, int]:
    """The id of each name and synonym, under both of its normal forms."""
    ids = SYNONYMS | {name: class_id for class_id, name in class_names().items()}
    return {spell(name): class_id for spell in (sorted_words, squeezed) for name, class_id in ids.items()}


def words_of(name: str) -> list[str]:
    """A name's words in lower case, whatever separates them."""
    plain = unicodedata.normalize("NFC", name).casefold().replace("(deprecated)", "").replace("tumour", "tumor")
    return re.findall(r"[^\W_]+", plain)


def squeezed(name: str) -> str:
    """A name's letters and digits alone, so that "gall bladder" equals "gallbladder"."""
    return "".join(words_of(name))


def sorted_words(name: str) -> str:
    """A name's words in alphabetical order, so that "kidney_left" equals "left kidney"."""
    return " ".join(sorted(words_of(name)))

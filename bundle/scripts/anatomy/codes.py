"""The SNOMED CT codes of the classes, from the class table. docs/pacs.md names their sources."""

import csv
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from ..common.paths import CONFIGS
from .classes import find_class


class Code(NamedTuple):
    """A SNOMED CT concept."""

    value: str
    meaning: str


TISSUE = Code("85756007", "Tissue")
_ANATOMICAL_STRUCTURE = "91723000"
_SIDES = {"left": Code("7771000", "Left"), "right": Code("24028007", "Right")}


class ClassCodes(NamedTuple):
    """What DICOM says about a segment."""

    category: Code = TISSUE
    type: Code = TISSUE
    side: Code | None = None
    """The side of the region if there is one, or else of the type."""
    region: Code | None = None
    """Where a lesion or vessel lies."""

    @property
    def is_anatomy(self) -> bool:
        """Whether it is a normal anatomical structure, and not a lesion or unknown tissue."""
        return self.category.value == _ANATOMICAL_STRUCTURE


def class_codes(name: str) -> ClassCodes:
    """The codes of the class with this name, whatever its id. A name that is no class gets the generic ones."""
    return _table().get(find_class(name) or 0, ClassCodes())


@cache
def _table() -> Mapping[int, ClassCodes]:
    """The codes of each class, by id. A cell of the file has a code, a space and its meaning."""

    def code(cell: str) -> Code:
        return Code(*cell.split(" ", 1))

    with (CONFIGS / "classes.tsv").open(encoding="utf-8", newline="") as table:
        return {
            int(row["id"]): ClassCodes(
                code(row["category"]),
                code(row["type"]),
                _SIDES.get(row["side"]),
                code(row["region"]) if row["region"] else None,
            )
            for row in csv.DictReader(table, delimiter="\t")
        }

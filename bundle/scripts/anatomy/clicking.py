"""Inside and outside clicks on a named structure, as a checked prompt."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..common import values
from ..common.errors import InputError
from . import classes
from .levels import CLICKED, ORGANS, level_of_name
from .names import LONGEST_NAME
from .prompts import Clicks, Prompt
from .table import ClassTable, standard_table

FIRST_NEW_ID = 200
"""The id of a user's first own structure. It lies past the CT model's classes, and fits in a byte."""
UNNAMED = "clicked object"


class _Target(NamedTuple):
    """The structure that is clicked on."""

    label: int
    """The structure's value in the label map."""
    name: str
    warnings: tuple[str, ...] = ()


def structure_prompt(
    inside: Any,
    outside: Any,
    structure: int | str | None,
    base: Mapping[int, str] | None,
    levels: Mapping[int, int] | None = None,
    table: ClassTable | None = None,
) -> Prompt:
    """The prompt for clicks on one structure. `table` is by default the CT model's.

    `base` and `levels` hold the names and levels of the labels that the clicks correct. The prompt lists those too.
    """
    table = table or standard_table()
    positive = _points("inside", inside)
    negative = _points("outside", outside)
    if structure is None and base is None:
        target = _Target(1, UNNAMED)
    else:
        target = _identify(UNNAMED if structure is None else structure, base or {}, table)

    # The network knows a structure by the id that its name has in the table, whatever its value in the label map.
    network_id = table.find(target.name)
    trained = network_id in table.trained
    standard_id = classes.find_class(target.name)
    if network_id is None and standard_id not in table.names:
        network_id = standard_id
    inside_label, outside_label = (3, 2) if network_id in classes.SPECIAL_CLICKS else (1, 0)
    # The click head is told the class only where the CT model's own training did not cover it.
    is_known = trained and network_id is not None and network_id <= classes.LAST_CT_CLASS
    prompt_class = None if structure is None or is_known else network_id or FIRST_NEW_ID
    clicks = Clicks(
        points=(*positive, *negative),
        labels=(inside_label,) * len(positive) + (outside_label,) * len(negative),
        class_id=target.label if trained and base is None else None,
        prompt_class=prompt_class,
        foreground=target.label,
    )

    names = {**(base or {}), target.label: target.name}
    all_levels = {label: (levels or {}).get(label, ORGANS) for label in base or {}}
    all_levels.setdefault(target.label, _level(target.name, table))
    return Prompt(tuple(names), clicks, tuple(names.values()), target.warnings, all_levels)


def find_label(structure: int | str, names: Mapping[int, str]) -> int | None:
    """The id that `names` has for an id, for one of its own names, or for another spelling of one."""
    if not isinstance(structure, str) or structure.strip().isdecimal():
        label = values.integer("structure", structure)
        return label if label in names else None
    for key in (lambda name: name.strip().casefold(), classes.name_key):
        for label, name in names.items():
            if key(name) == key(structure):
                return label
    return None


def _level(name: str, table: ClassTable) -> int:
    """The level of a structure that is not among the labels yet."""
    class_id = table.find(name)
    if class_id is not None:
        return table.level(class_id)
    return level_of_name(name) if classes.find_class(name) else CLICKED


def _identify(structure: int | str, base: Mapping[int, str], table: ClassTable) -> _Target:
    """Find a structure among the labels `base`, or else in the table, or else give it a new id."""
    if (label := find_label(structure, base)) is not None:
        return _Target(label, base[label])
    name = " ".join(str(structure).split())
    by_id = not isinstance(structure, str) or name.isdecimal()
    if by_id:
        class_id: int | None = values.integer("structure", structure)
        if class_id not in range(1, classes.LAST_EMBEDDING + 1):
            raise values.refusal("structure", f"a name, or an id from 1 to {classes.LAST_EMBEDDING}", structure)
    elif not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise values.refusal("structure", f"a name of 1 to {LONGEST_NAME} printable characters", name[:80])
    else:
        class_id = table.find(name)
    members = table.members(class_id or name)
    if len(members) > 1:
        raise InputError(f"Clicks mark one structure, but {name!r} is a group. Name one of its members.")

    free = next(label for label in itertools.count(FIRST_NEW_ID) if label not in base and label not in table.names)
    if members:
        class_id = members[0]
    if class_id is not None:
        return _Target(free if class_id in base else class_id, table.name(class_id))
    if (standard_id := classes.find_class(name)) is not None:
        taken = standard_id in base or standard_id in table.names
        return _Target(free if taken else standard_id, classes.class_name(standard_id))
    hint = table.suggest(name)
    if not hint or name.casefold() in re.findall(r"\w+", hint):  # Such as lesion: a word in its own right, not a slip.
        return _Target(free, name)
    return _Target(free, name, (f"{name!r} is no class, so it is a new structure, with id {free}.{hint}",))


def _points(name: str, points: Any) -> list[tuple[float, float, float]]:
    """The argument `name` as a list of (i, j, k). It may be None, one point or several."""
    refusal = values.refusal(name, "voxel indices, such as [(128, 128, 16), (100, 100, 6)]", points)
    try:
        rows = np.atleast_2d(np.asarray(() if points is None else points, np.float64))
    except (TypeError, ValueError):
        raise refusal from None
    if rows.size and rows.shape[1:] != (3,):
        raise refusal
    return [(i, j, k) for i, j, k in rows.reshape(-1, 3).tolist()]

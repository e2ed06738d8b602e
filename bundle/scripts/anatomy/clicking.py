"""Inside and outside clicks on a named structure, as a checked prompt."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..common import values
from ..common.errors import InputError
from . import classes
from .levels import CLICKED, ORGANS, level_of
from .prompts import Clicks, Prompt

FIRST_NEW_ID = 200
"""Past the CT model's classes, so the click head takes it for one that it has not seen; and it fits in a byte."""
UNNAMED = "clicked object"
LONGEST_NAME = 64


def structure_prompt(
    inside: Any,
    outside: Any,
    structure: int | str | None,
    base: Mapping[int, str] | None,
    levels: Mapping[int, int] | None = None,
) -> Prompt:
    """The prompt for clicks on one structure.

    `base` and `levels` hold the names and levels of the labels that the clicks correct. The prompt lists those too.
    """
    positive, negative = _points("inside", inside), _points("outside", outside)
    if structure is None and base is None:
        class_id, name, warnings = 1, UNNAMED, ""
    else:
        class_id, name, warnings = _identify(UNNAMED if structure is None else structure, base or {})
    known = classes.find_class(name) or 0
    trained, offset = classes.is_trained(known, ctmr=False), 2 * (known in classes.SPECIAL_CLICKS)
    clicks = Clicks(
        points=(*positive, *negative),
        labels=(*[1 + offset] * len(positive), *[offset] * len(negative)),
        class_id=class_id if trained and base is None else None,
        prompt_class=None if trained or structure is None else known or FIRST_NEW_ID,
        foreground=class_id,
    )
    names = {**(base or {}), class_id: name}
    new_levels = {label: (levels or {}).get(label, ORGANS) for label in base or {}}
    new_levels.setdefault(class_id, level_of(known, names) if known else CLICKED)
    return Prompt(tuple(names), clicks, tuple(names.values()), (warnings,) if warnings else (), new_levels)


def find_label(structure: int | str, names: Mapping[int, str]) -> int | None:
    """The id that `names` has for an id, for one of its own names, or for another spelling of a class."""
    if not isinstance(structure, str) or structure.strip().isdecimal():
        return class_id if (class_id := values.integer("structure", structure)) in names else None
    spellings = {structure.strip().casefold(), classes.class_name(classes.find_class(structure) or 0).casefold()}
    return next((class_id for class_id, name in names.items() if name.casefold() in spellings), None)


def _identify(structure: int | str, base: Mapping[int, str]) -> tuple[int, str, str]:
    """Its id, its name, and a warning if a new name may be a misspelt class."""
    if (class_id := find_label(structure, base)) is not None:
        return class_id, base[class_id], ""
    name = " ".join(str(structure).split())
    if not isinstance(structure, str) or name.isdecimal():
        if not 1 <= (class_id := values.integer("structure", structure)) <= classes.LAST_EMBEDDING:
            raise values.refusal("structure", f"a name, or an id from 1 to {classes.LAST_EMBEDDING}", structure)
    elif not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise values.refusal("structure", f"a name of 1 to {LONGEST_NAME} printable characters", name[:80])
    else:
        class_id = classes.find_class(name)
    if class_id in classes.GROUPS or (class_id is None and classes.find_group(name, ctmr=False)):
        raise InputError(f"Clicks mark one structure, but {name!r} is a group. Name one of its members.")
    free = next(new for new in itertools.count(FIRST_NEW_ID) if new not in base)
    if class_id is not None:
        name = classes.model_classes(ctmr=not name.isdecimal()).get(class_id, f"class {class_id}")
        return free if class_id in base else class_id, name, ""
    hint = classes.suggest_classes(name, ctmr=False)
    if name.casefold() in re.findall(r"\w+", hint):  # Such as lesion: a word in its own right, not a slip.
        hint = ""
    return free, name, hint and f"{name!r} is no class, so it is a new structure, with id {free}.{hint}"


def _points(name: str, points: Any) -> list[tuple[float, float, float]]:
    try:
        rows = np.atleast_2d(np.asarray(() if points is None else points, np.float64))
    except (TypeError, ValueError):
        rows = np.zeros((1, 1))
    if rows.size and rows.shape[1:] != (3,):
        raise values.refusal(name, "voxel indices, such as [(128, 128, 16), (100, 100, 6)]", points)
    return [(i, j, k) for i, j, k in rows.reshape(-1, 3).tolist()]

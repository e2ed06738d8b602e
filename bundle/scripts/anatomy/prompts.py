"""Class names, groups and clicks, as checked prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..common import values
from ..common.errors import InputError
from . import classes
from .levels import CLICKED, ORGANS, level_of


@dataclass(frozen=True)
class Clicks:
    """The clicks on one object."""

    points: tuple[tuple[float, float, float], ...]
    """Voxel indices of the input's own array."""
    labels: tuple[int, ...]
    """One per point: 1 inside, 0 outside, -1 ignored; 3 and 2 in place of 1 and 0 for the special classes."""
    start: int = 0
    """The first point that gets a window when the call refines the previous mask."""
    class_id: int | None = None
    """A class to segment over the whole scan before the clicks apply."""
    prompt_class: int | None = None
    """Tells the click head what is being clicked on. Above 132 means a class that it has not seen."""
    foreground: int = 1
    """The value of the mask when there is no `class_id`."""

    def check_inside(self, shape: Sequence[int]) -> None:
        """Refuse a point that lies in no voxel of a scan of this (X, Y, Z) shape."""
        for point in self.points:
            if not all(-0.5 < index < size - 0.5 for index, size in zip(point, shape, strict=True)):
                raise InputError(
                    f"point [{', '.join(f'{index:g}' for index in point)}] lies outside the scan, whose last voxel is "
                    f"{[size - 1 for size in shape]}. Give voxel indices of the file's own array, counted from 0."
                )


@dataclass(frozen=True)
class Prompt:
    """What one call asks for."""

    class_ids: tuple[int, ...]
    """The values that the label map may hold, beside 0."""
    clicks: Clicks | None = None
    names: tuple[str, ...] = ()
    """One per id."""
    warnings: tuple[str, ...] = ()
    levels: Mapping[int, int] = field(default_factory=dict, hash=False)
    """The level of each id's layer. An id that is left out lies with the organs."""

    def level(self, class_id: int) -> int:
        return self.levels.get(class_id, ORGANS)

    @property
    def layers(self) -> dict[int, tuple[int, ...]]:
        """The ids of each layer in the order asked for, by level, the lowest first."""
        used = sorted({self.level(class_id) for class_id in self.class_ids})
        return {level: tuple(i for i in self.class_ids if self.level(i) == level) for level in used}


def class_prompt(label_prompt: object, ctmr: bool = False, modality: str | None = None) -> Prompt:
    """Ids, names and groups, as the ids of trained classes in the order given. None means everything."""
    if ctmr and modality is None:
        raise InputError(f"The CT+MR model needs the setting modality: one of {', '.join(classes.EVERYTHING)}.")
    if values.is_unset(label_prompt):
        everything = classes.EVERYTHING[modality or "CT_BODY"]
        return Prompt(everything, names=tuple(map(classes.class_name, everything)), levels=_levels(everything))

    groups = (classes.find_group(str(item), ctmr) or (item,) for item in values.items(label_prompt))
    asked = _class_ids("A class", [item for group in groups for item in group], ctmr)
    ids = tuple(dict.fromkeys(member for class_id in asked for member in classes.GROUPS.get(class_id, (class_id,))))
    for class_id in ids:
        if not classes.is_trained(class_id, ctmr):
            remedy = "" if ctmr else " Give it with points, or choose another."
            if not ctmr and classes.is_trained(class_id, ctmr=True):
                remedy = " Give it with points, or use the CT+MR model: configs/ctmr.yaml."
            raise InputError(
                f"The model is not trained on {_describe(class_id)}.{remedy} `vista3d classes` lists what it knows."
            )
    return Prompt(ids, names=tuple(map(classes.class_name, ids)), levels=_levels(ids))


def click_prompt(
    point: object,
    point_label: object,
    label_prompt: object,
    prompt_class: object,
    point_start: object,
    ctmr: bool = False,
    modality: str | None = None,
) -> Prompt:
    """The arguments of `infer`, checked. Without points, that is a class prompt."""
    if values.is_unset(point):
        for name, value in (("point_label", point_label), ("prompt_class", prompt_class)):
            if not values.is_unset(value):
                raise InputError(f"{name} needs point, such as [[128,128,16]]. To name classes, use label_prompt.")
        return class_prompt(label_prompt, ctmr, modality)
    if ctmr:
        raise InputError("The CT+MR model takes no clicks. Drop point, or use the CT model.")

    points = _points(point)
    labels = [] if values.is_unset(point_label) else values.items(point_label)
    labels = [values.integer("point_label", label) for label in labels]
    if len(labels) != len(points):
        raise InputError(
            f"point has {len(points)} and point_label has {len(labels)} entries. "
            "Give one label for each point: 1 inside, 0 outside."
        )
    if not all(-1 <= label <= 3 for label in labels):
        raise values.refusal("point_label", "from -1 to 3 (1 inside, 0 outside, -1 ignored)", point_label)
    if not 0 <= (start := values.integer("point_start", point_start)) < len(points):
        raise values.refusal("point_start", f"the index of the first new point, 0 to {len(points) - 1}", point_start)

    target, hint = _one_class("label_prompt", label_prompt), _one_class("prompt_class", prompt_class)
    if (hint if target is None else target) in classes.SPECIAL_CLICKS:
        labels = [label + 2 if label in (0, 1) else label for label in labels]
    if target is None:
        return Prompt((1,), Clicks(points, tuple(labels), start, None, hint), ("clicked object",), levels={1: CLICKED})
    if classes.is_trained(target, ctmr=False):
        clicks = Clicks(points, tuple(labels), start, target, hint)
    else:  # Its class embedding means nothing, so the clicks alone find it.
        clicks = Clicks(points, tuple(labels), start, None, target if hint is None else hint, target)
    return Prompt((target,), clicks, (classes.class_name(target),), levels=_levels([target]))


def _points(point: object) -> tuple[tuple[float, float, float], ...]:
    def is_list(value: Any) -> bool:
        return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0

    rows = values.nested("point", point)
    if is_list(rows) and len(rows) and not is_list(rows[0]):
        rows = [rows]
    elif is_list(rows) and len(rows) == 1 and len(rows[0]) and is_list(rows[0][0]):
        rows = rows[0]  # A batch of one object.
    if not is_list(rows) or not len(rows) or not all(is_list(row) and len(row) == 3 for row in rows):
        raise values.refusal("point", "one or more voxels on one object, such as [[128,128,16],[100,100,6]]", point)
    return tuple(values.triple("point", row) for row in rows)


def _one_class(name: str, value: object) -> int | None:
    if values.is_unset(value):
        return None
    named = classes.find_class(str(value)) is None and classes.find_group(str(value), ctmr=False)
    first, *others = named or _class_ids(name, value, ctmr=False)
    if others or first in classes.GROUPS:
        raise InputError(f"Clicks mark one object, so {name} must be one class and not a group or a list: {value}.")
    return first


def _class_ids(name: str, value: object, ctmr: bool) -> list[int]:
    ids = []
    for item in values.items(value):
        if isinstance(item, str) and any(letter.isalpha() for letter in item):
            if (class_id := classes.find_class(item)) is None:
                hint = classes.suggest_classes(item, ctmr)
                raise InputError(f"There is no class {item!r}.{hint} `vista3d classes` lists them all.")
        elif not 1 <= (class_id := values.integer(name, item)) <= classes.LAST_EMBEDDING:
            raise values.refusal(name, f"a name, or an id from 1 to {classes.LAST_EMBEDDING}", item)
        ids.append(class_id)
    if not ids:
        raise InputError("The list of classes is empty. Name a class, or leave it out.")
    return ids


def _levels(ids: Sequence[int]) -> dict[int, int]:
    return {class_id: level_of(class_id, ids) for class_id in ids}


def _describe(class_id: int) -> str:
    return f"{classes.class_names()[class_id]} ({class_id})" if class_id in classes.class_names() else f"id {class_id}"

"""Turn the classes, groups and clicks that a user asks for into a checked `Prompt`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..common import values
from ..common.errors import InputError
from . import classes
from .levels import ORGANS
from .table import ClassTable, standard_table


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
    """The name of each id, in the same order."""
    warnings: tuple[str, ...] = ()
    levels: Mapping[int, int] = field(default_factory=dict, hash=False)
    """The level of each id's layer. An id that is left out lies with the organs."""

    def level(self, class_id: int) -> int:
        """Which layer an id lies in. A higher level lies on top."""
        return self.levels.get(class_id, ORGANS)

    @property
    def layers(self) -> dict[int, tuple[int, ...]]:
        """The ids of each layer in the order asked for, by level, the lowest first."""
        used = sorted({self.level(class_id) for class_id in self.class_ids})
        return {level: tuple(i for i in self.class_ids if self.level(i) == level) for level in used}


def class_prompt(label_prompt: object, table: ClassTable | None = None) -> Prompt:
    """Ids, names and groups, as the ids of trained classes in the order given. None means everything.

    `table` is by default the CT model's.
    """
    table = table or standard_table()
    if table.everything is None:
        raise InputError(f"The CT+MR model needs the setting modality: one of {', '.join(classes.EVERYTHING)}.")
    ids = table.everything if values.is_unset(label_prompt) else _class_ids("A class", label_prompt, table)
    for class_id in ids:
        if class_id not in table.trained:
            raise InputError(_not_trained(class_id, table))
    levels = {class_id: table.level(class_id, ids) for class_id in ids}
    return Prompt(ids, names=tuple(map(table.name, ids)), levels=levels)


def one_class(name: str, value: object, table: ClassTable) -> int | None:
    """The id of the single class that the argument `name` gives, or None if it is unset."""
    if values.is_unset(value):
        return None
    first, *others = _class_ids(name, value, table)
    if others:
        raise InputError(f"Clicks mark one object, so {name} must be one class and not a group or a list: {value}.")
    return first


def _class_ids(name: str, value: object, table: ClassTable) -> tuple[int, ...]:
    """The distinct ids that the argument `name` stands for, with each group's members in its place."""
    ids: list[int] = []
    for item in values.items(value):
        if isinstance(item, str) and any(letter.isalpha() for letter in item):
            ids += table.members(item) or [_id_of_name(item, table)]
            continue
        class_id = values.integer(name, item)
        if not 1 <= class_id <= classes.LAST_EMBEDDING:
            raise values.refusal(name, f"a name, or an id from 1 to {classes.LAST_EMBEDDING}", item)
        members = table.members(class_id)
        ids += members if class_id in classes.GROUPS and members else [class_id]
    if not ids:
        raise InputError("The list of classes is empty. Name a class, or leave it out.")
    return tuple(dict.fromkeys(ids))


def _id_of_name(name: str, table: ClassTable) -> int:
    """A class's id. The CT model's table also takes the CT+MR model's names, which may be given with points."""
    class_id = table.find(name)
    if class_id is None and table.path is None:
        class_id = classes.find_class(name)
    if class_id is None:
        where = f" in {table.path}" if table.path else ""
        raise InputError(f"There is no class {name!r}{where}.{table.suggest(name)} `vista3d classes` lists them all.")
    return class_id


def _not_trained(class_id: int, table: ClassTable) -> str:
    """Why a class cannot be segmented, and what to do."""
    if table.path is not None:
        return f"The class table {table.path} has no trained class {class_id}. `vista3d classes` lists what it has."
    known = class_id in classes.class_names()
    described = f"{classes.class_name(class_id)} ({class_id})" if known else f"id {class_id}"
    if table.ctmr:
        remedy = ""
    elif class_id in standard_table(ctmr=True).trained:
        remedy = " Give it with points, or use the CT+MR model: configs/ctmr.yaml."
    else:
        remedy = " Give it with points, or choose another."
    return (
        f"The model is not trained on {described}.{remedy} `vista3d classes` lists what it knows, "
        "and the setting class_table names the classes of fine-tuned weights."
    )

"""Check the arguments of `InferClass`'s verbs, in all the forms that the research scripts take."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..anatomy import classes
from ..anatomy.levels import CLICKED
from ..anatomy.prompts import Clicks, Prompt, class_prompt, one_class
from ..anatomy.table import ClassTable, standard_table
from ..common import values
from ..common.errors import InputError


def scan_path(value: object, image_key: str) -> Path:
    """The path in `image_file`: itself, or the one entry of `{"image": path}`."""
    if isinstance(value, str) and value.startswith("{") and value.endswith("}"):
        with suppress(SyntaxError, ValueError):
            value = ast.literal_eval(value)
    if isinstance(value, Mapping):
        if set(value) not in ({"image"}, {image_key}):
            raise values.refusal("image_file", f"a path, or {{{image_key!r}: path}} with no other key", value)
        (value,) = value.values()
    return values.path("image_file", value)


def click_prompt(
    point: object,
    point_label: object,
    label_prompt: object,
    prompt_class: object,
    point_start: object,
    table: ClassTable | None = None,
) -> Prompt:
    """Turn the arguments of `InferClass.infer` into a checked prompt. Without points, that is a class prompt."""
    table = table or standard_table()
    if values.is_unset(point):
        for name, value in (("point_label", point_label), ("prompt_class", prompt_class)):
            if not values.is_unset(value):
                raise InputError(f"{name} needs point, such as [[128,128,16]]. To name classes, use label_prompt.")
        return class_prompt(label_prompt, table)
    if table.ctmr:
        raise InputError("The CT+MR model takes no clicks. Drop point, or use the CT model.")

    points = _points(point)
    labels = _point_labels(point_label, len(points))
    start = values.integer("point_start", point_start)
    if not 0 <= start < len(points):
        raise values.refusal("point_start", f"the index of the first new point, 0 to {len(points) - 1}", point_start)

    target = one_class("label_prompt", label_prompt, table)
    hint = one_class("prompt_class", prompt_class, table)
    if (target or hint) in classes.SPECIAL_CLICKS:
        labels = tuple(label + 2 if label in (0, 1) else label for label in labels)
    if target is None:
        return Prompt((1,), Clicks(points, labels, start, None, hint), ("clicked object",), levels={1: CLICKED})
    if target not in table.trained:  # Its class embedding means nothing, so the clicks alone find it.
        clicks = Clicks(points, labels, start, None, hint or target, target)
    elif target > classes.LAST_CT_CLASS:  # MONAI's fine-tuning tells the click head the id, so we do too.
        clicks = Clicks(points, labels, start, target, hint or target)
    else:
        clicks = Clicks(points, labels, start, target, hint)
    name = table.name(target) if table.path else classes.class_name(target)
    return Prompt((target,), clicks, (name,), levels={target: table.level(target)})


def _point_labels(point_label: object, count: int) -> tuple[int, ...]:
    """The argument `point_label`, which must have `count` entries."""
    given = [] if values.is_unset(point_label) else values.items(point_label)
    labels = tuple(values.integer("point_label", label) for label in given)
    if len(labels) != count:
        raise InputError(
            f"point has {count} and point_label has {len(labels)} entries. "
            "Give one label for each point: 1 inside, 0 outside."
        )
    if not all(-1 <= label <= 3 for label in labels):
        raise values.refusal("point_label", "from -1 to 3 (1 inside, 0 outside, -1 ignored)", point_label)
    return labels


def _points(point: object) -> tuple[tuple[float, float, float], ...]:
    """The argument `point`: one voxel, a list of them, or a batch of one such list."""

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

"""Each edit, as a function from a scan's structures to new ones. None needs the network."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..anatomy.clicking import FIRST_NEW_ID, find_label, structure_prompt
from ..anatomy.levels import CLICKED
from ..anatomy.names import LONGEST_NAME
from ..anatomy.table import ClassTable
from ..common import values
from ..common.errors import InputError
from ..outputs.pieces import find_pieces
from ..outputs.segments import Colour
from .mask import Mask
from .structures import EditableStructure, Structures


def find(structures: Structures, structure: int | str) -> int | None:
    """The id of a structure, given that id or its name. A string is always a name, even if it is all digits."""
    if not isinstance(structure, str):
        return structure if structure in structures else None
    name = _tidy(structure)
    by_name = {_tidy(each.name).casefold(): class_id for class_id, each in structures.items()}
    if name.casefold() in by_name or name.isdecimal():
        return by_name.get(name.casefold())
    return find_label(name, {class_id: each.name for class_id, each in structures.items()})


def require(structures: Structures, structure: int | str) -> int:
    """Return the id of a structure that is given by id or name. Raises `InputError` if there is none."""
    class_id = find(structures, structure)
    if class_id is None:
        hint = values.suggestion(str(structure), [each.name for each in structures.values()])
        raise InputError(f"These labels have no structure {structure!r}.{hint}")
    return class_id


def find_or_add(structures: Structures, structure: int | str, table: ClassTable) -> tuple[int, Structures, list[str]]:
    """A structure's id, the structures with an empty one if it is new, and a warning if it may be a misspelt class."""
    class_id = find(structures, structure)
    if class_id is not None:
        return class_id, structures, []
    if isinstance(structure, str) and _tidy(structure).isdecimal() and len(_tidy(structure)) <= LONGEST_NAME:
        class_id = _free_id([*structures, *table.names])
        return class_id, {**structures, class_id: EditableStructure(_tidy(structure), CLICKED)}, []
    names = {class_id: each.name for class_id, each in structures.items()}
    prompt = structure_prompt((), (), structure, names, table=table)
    class_id, name = prompt.class_ids[-1], prompt.names[-1]
    return class_id, {**structures, class_id: EditableStructure(name, prompt.level(class_id))}, list(prompt.warnings)


def paint(structures: Structures, class_id: int, covered: Mask) -> Structures:
    """Add voxels to a structure, except those that another one of its level has."""
    own = structures[class_id]
    for other in _others_in_layer(structures, class_id).values():
        covered -= other.mask
    return _with_mask(structures, class_id, own.mask | covered, brushed=covered)


def erase(structures: Structures, class_id: int, covered: Mask) -> Structures:
    """Take voxels from a structure. What lies under it stays."""
    own = structures[class_id]
    return _with_mask(structures, class_id, own.mask - covered, brushed=own.mask & covered)


def apply_click(structures: Structures, class_id: int, flipped: Mask) -> Structures:
    """Flip the voxels that the model has added to a structure or removed, except those that were brushed.

    Structures of the same level lose the added voxels.
    """
    own = structures[class_id]
    others = _others_in_layer(structures, class_id)
    flipped -= own.brushed
    for other in others.values():
        flipped -= other.brushed & other.mask
    updated = dict(structures)
    for other_id, other in others.items():
        if other.mask & flipped:
            updated[other_id] = replace(other, mask=other.mask - flipped)
    return _with_mask(updated, class_id, own.mask ^ flipped)


def keep_largest_piece(structures: Structures, class_id: int, shape: Sequence[int]) -> Structures:
    """Remove all but a structure's largest piece. Voxels that share a face, an edge or a corner are connected."""
    mask = structures[class_id].mask
    if not mask:
        return structures
    box = mask.box(shape)
    corner = [span.start for span in box]
    inside = np.zeros([span.stop - span.start for span in box], np.bool_, order="F")
    mask.paint(inside, True, corner)
    pieces = find_pieces(inside)
    largest = pieces.of(1)[0]
    return _with_mask(structures, class_id, Mask.of(pieces.numbers == largest, corner))


def delete(structures: Structures, class_id: int, table: ClassTable) -> Structures:
    """Remove a structure. One of the model's classes stays, empty and corrected, so that it does not come back."""
    own = structures[class_id]
    if table.find(own.name) in table.trained:
        return {**structures, class_id: replace(own, mask=Mask(), brushed=Mask(), corrected=True)}
    return _without(structures, class_id)


def rename(structures: Structures, class_id: int, name: str, table: ClassTable) -> Structures:
    """Give a structure another name. Its id changes too, if the old name or the new one has an id in `table`.

    The class that it leaves counts as deleted, so that a new segmentation does not bring back what was erased from it.
    """
    own = structures[class_id]
    if _tidy(name) == own.name:
        return structures
    others = _without(structures, class_id)
    namesake = find(others, name)
    if namesake is not None:
        if others[namesake].mask:
            raise InputError(f"There is a structure {others[namesake].name!r} already. Rename or delete that first.")
        others = _without(others, namesake)

    new_id, added, _ = find_or_add(others, name, table)
    new_name = added[new_id].name
    if table.find(new_name) != new_id and table.find(own.name) != class_id:
        new_id = class_id
    others = delete({**others, class_id: own}, class_id, table)
    return {**others, new_id: replace(own, name=new_name, corrected=True)}


def recolour(structures: Structures, class_id: int, colour: Any) -> Structures:
    """Give a structure a colour: red, green and blue from 0 to 255, or text such as "#ff8000"."""
    return {**structures, class_id: replace(structures[class_id], colour=_parse_colour(colour))}


def adopt(structures: Structures) -> Structures:
    """A user's own structures, marked as corrected. Where several share a name, the later ones get their id added."""
    adopted = {}
    names = set()
    for class_id, each in structures.items():
        name = f"{each.name} ({class_id})" if each.name.casefold() in names else each.name
        names.add(name.casefold())
        adopted[class_id] = replace(each, name=name, corrected=bool(each.mask))
    return adopted


def merge_segmentation(
    structures: Structures, segmented: Structures, replace_corrected: bool
) -> tuple[Structures, list[str]]:
    """Replace structures with their newly segmented namesakes, and add the rest. Also returns the names that were kept.

    Corrected structures are kept, unless `replace_corrected`. No structure that stays loses a voxel.
    """
    staying = dict(structures)
    arriving = []
    kept = []
    for class_id, new in segmented.items():
        old_id = find(staying, new.name)
        if old_id is None:
            arriving.append((class_id, new))
        elif staying[old_id].corrected and not replace_corrected:
            kept.append(staying[old_id].name)
        else:
            arriving.append((old_id, replace(new, colour=staying.pop(old_id).colour)))

    merged = dict(staying)
    reserved = {*structures, *segmented}
    # Replacements come first, so that they keep their ids.
    arriving.sort(key=lambda pair: find(structures, pair[1].name) is None)
    for class_id, new in arriving:
        mask = new.mask
        for other in staying.values():
            if other.level == new.level:
                mask -= other.mask
        # A label map from elsewhere may use this id for something else.
        free_id = _free_id([*merged, *reserved]) if class_id in merged else class_id
        merged[free_id] = replace(new, mask=mask)
    return merged, kept


def _with_mask(structures: Structures, class_id: int, mask: Mask, brushed: Mask | None = None) -> Structures:
    """Give a structure a new mask, and mark it as corrected. `brushed` is added to the voxels that clicks spare."""
    own = structures[class_id]
    if mask == own.mask:
        return structures
    return {**structures, class_id: replace(own, mask=mask, brushed=own.brushed | (brushed or Mask()), corrected=True)}


def _others_in_layer(structures: Structures, class_id: int) -> Structures:
    """The other structures of the same level."""
    level = structures[class_id].level
    return {other_id: other for other_id, other in _without(structures, class_id).items() if other.level == level}


def _without(structures: Structures, class_id: int) -> Structures:
    return {other_id: other for other_id, other in structures.items() if other_id != class_id}


def _free_id(taken: Iterable[int]) -> int:
    used = set(taken)
    return next(class_id for class_id in itertools.count(FIRST_NEW_ID) if class_id not in used)


def _tidy(name: str) -> str:
    return " ".join(name.split())


def _parse_colour(colour: Any) -> Colour:
    if isinstance(colour, str) and re.fullmatch(r"#?[0-9a-fA-F]{6}", colour):
        colour = tuple(bytes.fromhex(colour.lstrip("#")))
    is_triple = isinstance(colour, list | tuple | np.ndarray) and len(colour) == 3
    if not is_triple or not all(isinstance(channel, int | np.integer) and 0 <= channel <= 255 for channel in colour):
        raise values.refusal("colour", 'three numbers from 0 to 255, or text such as "#ff8000"', colour)
    red, green, blue = map(int, colour)
    return red, green, blue

"""The structures that are being edited, and their conversion from and to a `Result`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..anatomy.levels import ORGANS
from ..anatomy.prompts import Prompt
from ..outputs.record import Origin
from ..outputs.result import Result
from ..outputs.segments import Colour
from ..volumes.layers import Layers
from ..volumes.volume import Volume
from .mask import Mask


@dataclass(frozen=True)
class EditableStructure:
    """One named structure with all its voxels, including those that another structure covers."""

    name: str
    level: int
    """The level of its layer. Structures of one level share no voxel."""
    colour: Colour | None = None
    """The colour that a user chose, or None for its id's default."""
    corrected: bool = False
    """Whether it holds a user's work, which a new segmentation must not replace."""
    mask: Mask = field(default_factory=Mask)
    brushed: Mask = field(default_factory=Mask)
    """The voxels that were painted or erased. Clicks leave them as they are."""


Structures = Mapping[int, EditableStructure]
"""A scan's structures, by id. An edit makes a new mapping, which shares the structures that it leaves alone."""


def structures_of(result: Result) -> dict[int, EditableStructure]:
    """Make a structure of every class of a result, even of one that has no voxels."""
    masks: dict[int, Mask] = {}
    for labels in result.layers.arrays.values():
        masks |= Mask.by_label(labels)
    return {
        class_id: EditableStructure(
            name,
            result.prompt.level(class_id),
            result.colours.get(class_id),
            corrected=class_id in result.edited and class_id in masks,
            mask=masks.get(class_id, Mask()),
        )
        for class_id, name in result.names.items()
    }


def result_of(structures: Structures, volume: Volume, origin: Origin) -> Result:
    """A result that holds each structure whole. Those that a user has emptied or deleted are left out."""
    kept = {class_id: each for class_id, each in sorted(structures.items()) if each.mask or not each.corrected}
    levels = {ORGANS, *(each.level for each in kept.values() if each.mask)}
    layers = Layers.of({level: paint_layer(kept, level, volume.voxels.shape) for level in levels})
    if origin.settings.model.ctmr:
        layers = Layers.of({level: labels.astype(np.uint16) for level, labels in layers.arrays.items()})
    colours = {class_id: each.colour for class_id, each in kept.items() if each.colour}
    edited = frozenset(class_id for class_id, each in kept.items() if each.corrected)
    given = replace(origin, weights_sha256=None)  # No run of the network would give these labels again.
    return Result(
        volume, layers, prompt_of(kept), given, warnings=volume.warnings, colours=colours, edited_before=edited
    )


def prompt_of(structures: Structures) -> Prompt:
    """The structures' ids, names and levels, as a result lists them."""
    names = tuple(each.name for each in structures.values())
    return Prompt(tuple(structures), names=names, levels={i: each.level for i, each in structures.items()})


def paint_layer(structures: Structures, level: int, shape: Sequence[int]) -> NDArray[Any]:
    """The (X, Y, Z) label map of one level."""
    labels = np.zeros(shape, np.min_scalar_type(max(structures, default=0)), order="F")
    for class_id, structure in structures.items():
        if structure.level == level:
            structure.mask.paint(labels, class_id)
    return labels


def flipped_voxels(before: Structures, after: Structures, part: str = "mask") -> dict[int, Mask]:
    """By id, the voxels that each changed structure has gained or lost in `part`: its `mask` or its `brushed`."""
    flips = {}
    for class_id in sorted(before.keys() | after.keys()):
        old, new = (getattr(side[class_id], part) if class_id in side else Mask() for side in (before, after))
        if old != new:
            flips[class_id] = old ^ new
    return flips

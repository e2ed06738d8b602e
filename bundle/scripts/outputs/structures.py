"""A scan with its layers of labels, and the structures that are found in them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..anatomy.levels import ORGANS
from ..volumes.layers import Layers
from ..volumes.slabs import Box
from ..volumes.volume import Volume
from .pieces import locate_labels
from .segments import Colour, default_colour


@dataclass(frozen=True, eq=False)
class Structure:
    """A class that has at least one voxel."""

    class_id: int
    name: str
    colour: Colour
    voxels: int
    """How many voxels it has."""
    box: Box
    """The smallest block of the (X, Y, Z) grid that holds it."""
    level: int
    """Which layer it lies in. A higher level lies on top, and the organs have 0."""
    layer: NDArray[Any] = field(repr=False)
    """The (X, Y, Z) label map of that layer, which it shares with the other structures there."""
    edited: bool = False
    """Whether clicks or a person changed it."""

    @property
    def mask(self) -> NDArray[np.bool_]:
        """A new array of the box's shape, true in the structure."""
        return np.asarray(self.layer[self.box] == self.class_id)

    def plane(self, z: int) -> NDArray[np.bool_]:
        """The (X, Y) part of the mask that lies at index `z` of the scan's grid."""
        return np.asarray(self.layer[self.box[0], self.box[1], z] == self.class_id)


@dataclass(frozen=True, eq=False)
class Labelled:
    """A scan with its labels, as every writer gets it."""

    volume: Volume
    layers: Layers
    names: Mapping[int, str]
    """The names of the classes that were asked for, by id."""
    hu: bool = True
    """Whether the scan's values are Hounsfield units. False for MR."""
    colours: Mapping[int, Colour] = field(default_factory=dict)
    """The colours that differ from the default, by id."""
    edited: Collection[int] = ()
    """The ids of the structures that clicks or a person changed."""

    @classmethod
    def of(cls, volume: Volume, labels: NDArray[Any], names: Mapping[int, str], hu: bool = True) -> Self:
        """A scan with a single (X, Y, Z) label map."""
        return cls(volume, Layers.of({ORGANS: labels}), names, hu)

    @property
    def labels(self) -> NDArray[Any]:
        """Each voxel's topmost label, as an (X, Y, Z) array on the scan's grid."""
        return self.layers.flat

    @cached_property
    def structures(self) -> list[Structure]:
        """The classes that have voxels, in order of id."""
        found = []
        for level, layer in self.layers.arrays.items():
            for class_id, (voxels, box) in locate_labels(layer).items():
                name = self.names.get(class_id, f"class {class_id}")
                colour = self.colours.get(class_id) or default_colour(class_id)
                found.append(Structure(class_id, name, colour, voxels, box, level, layer, class_id in self.edited))
        return sorted(found, key=lambda structure: structure.class_id)


def overlapping(structures: Sequence[Structure]) -> list[Structure]:
    """The structures that lie over a voxel of one at a lower level."""
    layers = {structure.level: structure.layer for structure in structures}
    return [
        structure
        for structure in structures
        if any(layer[structure.box][structure.mask].any() for level, layer in layers.items() if level < structure.level)
    ]

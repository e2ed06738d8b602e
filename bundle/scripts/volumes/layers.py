"""Label maps that lie over one another, so that a tumour and its organ can both hold a voxel."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .label_map import LabelMap
from .slabs import copy_into


@dataclass(frozen=True, eq=False)
class Layers:
    """One label map for each level, all on one grid. A class id occurs in only one of them."""

    maps: Mapping[int, LabelMap]
    """The label maps, by level. A higher level lies on top."""

    def __post_init__(self) -> None:
        if len({label_map.shape for label_map in self.maps.values()}) != 1:
            raise ValueError("Layers need at least one label map, and all must have the same shape.")

    @classmethod
    def of(cls, arrays: Mapping[int, NDArray[Any]]) -> Self:
        """Layers from whole (X, Y, Z) arrays by level. The arrays are not copied."""
        return cls({level: LabelMap.of(labels) for level, labels in arrays.items()})

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.maps.values())).shape

    @cached_property
    def arrays(self) -> dict[int, NDArray[Any]]:
        """Each layer as a whole (X, Y, Z) array, by level, the lowest first."""
        return {level: self.maps[level].array() for level in sorted(self.maps)}

    @cached_property
    def flat(self) -> NDArray[Any]:
        """One (X, Y, Z) array with each voxel's topmost label. A lone layer is not copied."""
        lowest, *upper = self.arrays.values()
        if not upper:
            return lowest
        flat = copy_into(np.empty(self.shape, np.result_type(lowest, *upper), order="F"), lowest)
        for layer in upper:
            for target, plane in zip(flat.T, layer.T, strict=True):
                if plane.any():
                    np.copyto(target, plane, where=plane != 0)
        return flat

    def replacing(self, level: int, label_map: LabelMap) -> "Layers":
        """These layers with one of them replaced or added. The others are shared."""
        return Layers({**self.maps, level: label_map})

    def is_empty(self) -> bool:
        return all(label_map.is_empty() for label_map in self.maps.values())


def split_by_level(flat: NDArray[Any], levels: Mapping[int, int]) -> dict[int, NDArray[Any]]:
    """Deal the labels of one (X, Y, Z) array out to layers. `levels` has the level of every id that occurs."""
    used = sorted(set(levels.values())) or [0]
    if len(used) == 1:
        return {used[0]: flat}
    layers = {}
    for level in used:
        ids = [class_id for class_id in levels if levels[class_id] == level]
        kept = np.zeros(max(levels) + 1, np.promote_types(flat.dtype, np.min_scalar_type(max(ids))))
        kept[ids] = ids
        layers[level] = np.empty(flat.shape, kept.dtype, order="F")
        for target, plane in zip(layers[level].T, flat.T, strict=True):
            target[...] = kept[plane]
    return layers

"""Remove the small islands that a network leaves far from an organ."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..anatomy.classes import words_of
from ..anatomy.levels import ORGANS
from ..volumes.label_map import LabelMap
from ..volumes.layers import Layers
from .pieces import find_pieces

ISLAND_ML = 0.5
ISLAND_SHARE = 0.1
"""An island is smaller than both: that volume, and this share of its structure's largest piece."""


def remove_islands(
    layers: Layers, affine: NDArray[np.float64], names: Mapping[int, str]
) -> tuple[Layers, dict[int, int]]:
    """New layers without the organs' islands, and the number of voxels that each id lost.

    Lesions, cysts, vessels inside organs and clicked structures are left alone: their small pieces may be real.
    """
    voxel_ml = abs(float(np.linalg.det(affine[:3, :3]))) / 1000
    cysts = [class_id for class_id, name in names.items() if "cyst" in words_of(name)]
    removed: dict[int, int] = {}
    for level, labels in layers.arrays.items():
        if level > ORGANS:
            continue
        pieces = find_pieces(labels)
        largest = np.zeros(pieces.class_ids.max() + 1, np.int64)
        np.maximum.at(largest, pieces.class_ids, pieces.sizes)
        islands = (pieces.sizes * voxel_ml < ISLAND_ML) & (pieces.sizes < ISLAND_SHARE * largest[pieces.class_ids])
        islands &= ~np.isin(pieces.class_ids, cysts)
        if not islands.any():
            continue
        lost = np.bincount(pieces.class_ids[islands], pieces.sizes[islands])
        removed |= {class_id: int(lost[class_id]) for class_id in np.flatnonzero(lost).tolist()}
        id_of_piece = np.where(islands, 0, pieces.class_ids).astype(labels.dtype)
        cleaned = np.empty(labels.shape, labels.dtype, order="F")
        for plane, numbers in zip(cleaned.T, pieces.numbers.T, strict=True):  # A plane at a time, to save memory.
            plane[...] = id_of_piece[numbers]
        layers = layers.replacing(level, LabelMap.of(cleaned))
    return layers, removed

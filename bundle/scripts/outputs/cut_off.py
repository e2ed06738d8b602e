"""Which structures the scan's edge cuts off. A few stray voxels at the edge do not count: the largest piece does."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..volumes.slabs import Box
from .pieces import Pieces, coarse_steps, find_pieces
from .segments import box_shape
from .structures import Structure

_CLEAR_SHARE = 0.6
_CLEAR_SAMPLES = 100
"""A piece of a coarse copy with that share of its structure, and this many voxels, is plainly the largest."""


def find_cut_off(layer: NDArray[Any], structures: Sequence[Structure], affine: NDArray[np.float64]) -> set[int]:
    """The ids, among one layer's structures, whose largest piece reaches an outer face of the array."""
    shape = layer.shape
    whole = tuple(slice(0, size) for size in shape)
    suspects = [structure for structure in structures if _outer_faces(structure.box, shape)]
    if not suspects:
        return set()

    # Large structures cost the most to split into pieces, and most of them are decided on a coarse copy.
    coarse = find_pieces(_coarse_copy(layer, affine))
    cut_off = {
        each.class_id
        for each in suspects
        if _has_clear_main_piece(coarse, each.class_id) and _reaches(coarse, each.class_id, whole, shape)
    }
    undecided = [each for each in suspects if each.class_id not in cut_off]

    if sum(math.prod(box_shape(each.box)) for each in undecided) <= layer.size:
        return cut_off | {each.class_id for each in undecided if _reaches(find_pieces(each.mask), 1, each.box, shape)}
    # Scattered specks have made the boxes so large that one pass over the whole layer is quicker.
    pieces = find_pieces(layer)
    return cut_off | {each.class_id for each in undecided if _reaches(pieces, each.class_id, whole, shape)}


def _coarse_copy(layer: NDArray[Any], affine: NDArray[np.float64]) -> NDArray[Any]:
    """Every few planes of an (X, Y, Z) array along each axis, with the first and the last among them."""
    steps = coarse_steps(layer.shape, affine)
    x, y, z = ([*range(0, size - 1, step), size - 1] for size, step in zip(layer.shape, steps, strict=True))
    return np.asarray(layer.T[np.ix_(z, y, x)].T)  # Gathered as (Z, Y, X), the order in memory.


def _has_clear_main_piece(pieces: Pieces, class_id: int) -> bool:
    """Whether one piece of a coarse copy is so large that it must be the largest at full resolution too."""
    sizes = pieces.sizes[pieces.of(class_id)]
    return bool(sizes.size and sizes[0] >= max(_CLEAR_SHARE * sizes.sum(), _CLEAR_SAMPLES))


def _reaches(pieces: Pieces, class_id: int, box: Box, shape: tuple[int, ...]) -> bool:
    """Whether an id's largest piece reaches an outer face of an array of this shape. `pieces` cover `box` of it."""
    largest = pieces.of(class_id)[0]
    return any(pieces.reaches(largest, axis, end) for axis, end in _outer_faces(box, shape))


def _outer_faces(box: Box, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The faces of a box that lie on a face of the array, as the axis and 0 or -1."""
    faces = [(axis, 0) for axis, span in enumerate(box) if span.start == 0]
    return faces + [(axis, -1) for axis, span in enumerate(box) if span.stop == shape[axis]]

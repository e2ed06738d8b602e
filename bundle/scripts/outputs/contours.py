"""Trace a 2D mask as polygons that give it back exactly, and fill polygons again."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

_REACH = 0.49
"""How far an outline lies from a pixel's centre: just short of its edge, so that a vertex rounds to that pixel."""


def trace(mask: NDArray[np.bool_]) -> list[NDArray[np.float64]]:
    """A simple polygon of (N, 2) fractional indices for each island of the mask.

    Holes are keyholes: a slit between two rows of pixels joins each to the outside. So no polygon lies within another,
    and it does not matter whether a reader adds or subtracts such ones.
    """
    padded = np.zeros((mask.shape[0] + 2, mask.shape[1] + 2), np.bool_)
    padded[1:-1, 1:-1] = mask
    width = 2 * padded.shape[1]
    corners = _corners(padded)
    rings = _rings(corners, width)
    # A ring begins at its lowest corner. That is the near corner of a pixel on an island, and the far one by a hole.
    slits = []
    for row, column in (divmod(int(ring[0]), width) for ring in rings):
        if row % 2:
            both = padded[: row // 2 + 1, column // 2 : column // 2 + 2].all(axis=1)
            top = 2 * (int(np.flatnonzero(~both)[-1]) + 1)
            slits += [end * width + side for end in (top, row) for side in (column, column + 1)]
    if slits:
        rings = _rings(np.setxor1d(corners, slits), width)
    if not rings:
        return []
    halves = np.column_stack(np.divmod(np.concatenate(rings), width))
    points = halves // 2 - 1 + np.where(halves % 2, _REACH, -_REACH)
    return [points[start:stop] for start, stop in pairwise(accumulate(map(len, rings), initial=0))]


def fill(
    polygons: Sequence[NDArray[np.float64]], shape: tuple[int, ...]
) -> tuple[NDArray[np.bool_], tuple[slice, slice]]:
    """The pixels whose centre lies inside an odd number of (N, 2) polygons, as a mask and its box within `shape`."""
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    low = np.clip(np.ceil(starts.min(axis=0)), 0, shape).astype(np.intp)
    high = np.clip(np.ceil(starts.max(axis=0)), 0, shape).astype(np.intp)

    # Wherever an edge crosses a row of centres, the pixels from there on change between inside and outside.
    rows = np.arange(low[0], high[0])
    edge, row = np.nonzero((starts[:, :1] <= rows) != (ends[:, :1] <= rows))
    start, step = starts[edge], ends[edge] - starts[edge]
    crossings = start[:, 1] + (rows[row] - start[:, 0]) * step[:, 1] / step[:, 0]
    columns = np.clip(np.ceil(crossings), low[1], high[1]).astype(np.intp) - low[1]
    changes = np.zeros((len(rows), high[1] - low[1] + 1), np.bool_)
    np.logical_xor.at(changes, (row, columns), True)
    mask = np.logical_xor.accumulate(changes, axis=1)[:, :-1]
    return mask, (slice(int(low[0]), int(high[0])), slice(int(low[1]), int(high[1])))


def _corners(padded: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Where the outline turns, as sorted flat indices of a grid that has each pixel's four corners."""
    # Four pixels meet at a vertex. The outline turns there unless they form a straight edge or are all alike.
    flat = padded.ravel()
    width = padded.shape[1]
    sideways = flat[:-1] != flat[1:]
    downward = flat[:-width] != flat[width:]
    vertices = np.flatnonzero((sideways[:-width] | sideways[width:]) & (downward[:-1] | downward[1:]))
    own = flat[vertices + np.array([[0], [1], [width], [width + 1]])]
    # `own` is (4, vertices): the pixels around each vertex. These are the neighbours of each among those four.
    beside = own[[1, 0, 3, 2]]
    across = own[[2, 3, 0, 1]]
    opposite = own[::-1]
    turns = own & (beside == across) & ~(beside & opposite)
    first = 2 * vertices + 2 * width * (vertices // width + 1) + 1
    return np.sort((first + np.array([[0], [1], [2 * width], [2 * width + 1]]))[turns])


def _rings(corners: NDArray[np.intp], width: int) -> list[NDArray[np.intp]]:
    """Join corners into closed rings. They pair off into edges along rows and columns, which a ring takes in turn."""
    by_column = np.argsort(corners % width, kind="stable")
    partner = np.empty_like(by_column)
    partner[by_column] = by_column[np.arange(len(corners)) ^ 1]
    following = partner.tolist()
    seen = bytearray(len(corners) // 2)  # One for each edge along a row: corners 2n and 2n + 1.
    rings = []
    while (edge := seen.find(0)) >= 0:
        ring: list[int] = []
        corner = 2 * edge
        while not seen[corner // 2]:
            seen[corner // 2] = 1
            ring += (corner, corner ^ 1)
            corner = following[corner ^ 1]
        rings.append(corners[ring])
    return rings

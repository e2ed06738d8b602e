"""Trace a 2D mask as polygons that give it back exactly, and fill polygons again: the contours of an RTSTRUCT.

Tracing works on a corner grid of twice the mask's size, in which each pixel has four corners of its own. Pixel
(r, c) owns the rows 2r and 2r + 1 and the columns 2c and 2c + 1. A corner is given by its flat index in that grid.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

_REACH = 0.49
"""How far an outline lies from a pixel's centre: just short of its edge, so that a vertex rounds to that pixel."""


def trace(mask: NDArray[np.bool_]) -> list[NDArray[np.float64]]:
    """A simple polygon of (N, 2) fractional indices for each island of the mask.

    Holes are keyholes: a slit between two columns of pixels joins each to the outside. So no polygon lies within
    another, and it does not matter whether a reader adds or subtracts such ones.
    """
    padded = np.zeros((mask.shape[0] + 2, mask.shape[1] + 2), np.bool_)
    padded[1:-1, 1:-1] = mask
    width = 2 * padded.shape[1]  # Of the corner grid.
    corners = _corners(padded)
    rings = _rings(corners, width)
    slits = []
    for ring in rings:
        # A ring begins at its top left corner. Around a hole, that is a bottom corner of the pixel above: an odd row.
        row, column = divmod(int(ring[0]), width)
        if row % 2:
            slits += _slit(padded, row, column)
    if slits:  # A slit's corner that the outline has already is a turn no longer.
        rings = _rings(np.setxor1d(corners, slits), width)
    if not rings:
        return []
    rows_and_columns = np.column_stack(np.divmod(np.concatenate(rings), width))
    pixels, is_far_corner = np.divmod(rows_and_columns, 2)
    points = pixels - 1 + np.where(is_far_corner, _REACH, -_REACH)  # The 1 is the padding.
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
    start = starts[edge]
    step = ends[edge] - start
    crossings = start[:, 1] + (rows[row] - start[:, 0]) * step[:, 1] / step[:, 0]
    columns = np.clip(np.ceil(crossings), low[1], high[1]).astype(np.intp) - low[1]
    changes = np.zeros((len(rows), high[1] - low[1] + 1), np.bool_)
    np.logical_xor.at(changes, (row, columns), True)
    mask = np.logical_xor.accumulate(changes, axis=1)[:, :-1]
    return mask, (slice(int(low[0]), int(high[0])), slice(int(low[1]), int(high[1])))


def _slit(padded: NDArray[np.bool_], row: int, column: int) -> list[int]:
    """The four corners of a slit that runs from a hole's first corner straight up, to the nearest empty pixel."""
    both_sides_filled = padded[: row // 2 + 1, column // 2 : column // 2 + 2].all(axis=1)
    top = 2 * (int(np.flatnonzero(~both_sides_filled)[-1]) + 1)
    width = 2 * padded.shape[1]
    return [end * width + side for end in (top, row) for side in (column, column + 1)]


def _corners(padded: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The corners at which the outline turns, in ascending order. The mask's outermost pixels must be empty."""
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
    # A filled pixel has a convex corner if neither neighbour is filled, and a concave one if only the opposite is not.
    turns = own & (beside == across) & ~(beside & opposite)
    row, column = np.divmod(vertices, width)
    first = (2 * row + 1) * 2 * width + 2 * column + 1  # The bottom right corner of the first of the four pixels.
    return np.sort((first + np.array([[0], [1], [2 * width], [2 * width + 1]]))[turns])


def _rings(corners: NDArray[np.intp], width: int) -> list[NDArray[np.intp]]:
    """Join sorted corners into closed rings. `width` is that of the corner grid.

    Along each row, and along each column, the corners pair off into edges: the first with the second, and so on.
    So `n ^ 1` is the partner of the nth. A ring takes an edge along a row and one along a column in turn.
    """
    by_column = np.argsort(corners % width, kind="stable")
    partners = np.empty_like(by_column)
    partners[by_column] = by_column[np.arange(len(corners)) ^ 1]
    partner_in_column = partners.tolist()
    seen = bytearray(len(corners) // 2)  # One for each edge along a row: corners 2n and 2n + 1.
    rings = []
    while (edge := seen.find(0)) >= 0:
        ring: list[int] = []
        corner = 2 * edge
        while not seen[corner // 2]:
            seen[corner // 2] = 1
            ring += (corner, corner ^ 1)
            corner = partner_in_column[corner ^ 1]
        rings.append(corners[ring])
    return rings

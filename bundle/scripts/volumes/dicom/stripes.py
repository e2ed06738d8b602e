"""See from the pixels that a stack's slices come from several passes in turn, where no tag has said so."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_PASSES = 4
_MIN_SLICES_PER_PASS = 6
_RUN_PIXELS = 8
"""So many pixels of a row are averaged, to subdue the noise. Only every so-manyth row is looked at."""
_CLEARLY_NEARER = 0.8
"""A slice is clearly more like one slice than another if it differs from it by at most this share."""
_MOST_SLICES = 0.6
"""The share of the slices that must show it."""


def count_interleaved_passes(values: NDArray[Any]) -> int:
    """The number of passes that take turns in (columns, rows, slices) values. It is 1 for a sound volume.

    In one pass, a slice is most like the next. With two, it is more like the next but one.
    """
    rows = values.T[:, ::_RUN_PIXELS, : len(values) // _RUN_PIXELS * _RUN_PIXELS]
    if not rows.size:
        return 1
    coarse = rows.reshape(len(rows), -1, _RUN_PIXELS).mean(axis=2, dtype=np.float32)
    to_next = _differences(coarse, 1)
    for passes in range(2, min(_MOST_PASSES, len(coarse) // _MIN_SLICES_PER_PASS) + 1):
        within_pass = _differences(coarse, passes)
        if np.mean(within_pass < _CLEARLY_NEARER * to_next[: len(within_pass)]) > _MOST_SLICES:
            return passes
    return 1


def _differences(slices: NDArray[np.float32], distance: int) -> NDArray[np.float32]:
    """The mean absolute difference between each flat slice and the one `distance` further on."""
    return np.asarray(np.abs(slices[distance:] - slices[:-distance]).mean(axis=1))

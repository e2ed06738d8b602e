"""Find the single slices that do not belong to their stack, such as a bolus tracking image in a scan's series."""

import numpy as np

from .series import Frame
from .stacks import Stack, heights
from .tag_checksums import unpack

_NEIGHBOURS = 4
"""How many slices a slice is compared with."""


def remove_odd_slices(stack: Stack) -> tuple[Stack, list[Frame]]:
    """Return the stack without the slices that break its spacing, and those slices.

    Where frames share a position, the one that is most like its neighbours comes first.
    """
    if len(stack) <= _NEIGHBOURS:
        return stack, []
    kept = [_best_first(stack, index) for index in range(len(stack))]
    removed: list[Frame] = []
    while len(kept) > _NEIGHBOURS:
        index = _odd_end(kept)
        if index is None:
            index = _extra_slice(kept)
        if index is None:
            break
        removed += kept.pop(index)
    return kept, removed


def oddness(frame: Frame, stack: Stack, index: int) -> int:
    """Count the tags in which a frame at `stack[index]` differs from all its neighbours, where those agree."""
    start = max(0, min(index - _NEIGHBOURS // 2, len(stack) - _NEIGHBOURS - 1))
    neighbours = [other for other in range(start, min(start + _NEIGHBOURS + 1, len(stack))) if other != index]
    shared = set.intersection(*(unpack(image.protocol_tags) for other in neighbours for image in stack[other]))
    return len(shared - unpack(frame.protocol_tags))


def _best_first(stack: Stack, index: int) -> list[Frame]:
    place = stack[index]
    return place if len(place) == 1 else sorted(place, key=lambda frame: oddness(frame, stack, index))


def _odd_end(stack: Stack) -> int | None:
    """The index of a first or last slice that neither keeps its neighbours' spacing nor has their tags."""
    first_gaps, last_gaps = np.diff(heights(stack[:3])), np.diff(heights(stack[-3:]))[::-1]
    for index, (own_gap, next_gap) in ((0, first_gaps), (len(stack) - 1, last_gaps)):
        if not 0.75 <= own_gap / next_gap <= 1.25 and oddness(stack[index][0], stack, index):
            return index
    return None


def _extra_slice(stack: Stack) -> int | None:
    """The index of a slice between two others that lie one step apart, if its tags are odd or all else is even."""
    gaps = np.diff(heights(stack))
    gaps /= np.median(gaps)
    splits_a_step = np.abs(gaps[:-1] + gaps[1:] - 1) < 0.1
    candidates = []
    for index in (np.flatnonzero(splits_a_step) + 1).tolist():
        remaining = np.concatenate([gaps[: index - 1], [gaps[index - 1] + gaps[index]], gaps[index + 1 :]])
        unevenness = float(np.abs(remaining - 1).max())
        odd_tags = oddness(stack[index][0], stack, index)
        if odd_tags or unevenness < 0.1:
            candidates.append((-odd_tags, unevenness, index))
    return min(candidates)[-1] if candidates else None

"""Find the single slices that do not belong to their stack, such as a bolus tracking image in a scan's series."""

import numpy as np

from .series import Frame
from .stacks import WIDEST_STEP_MM, Stack, are_in_line, heights, used_frames
from .tag_checksums import tag_of, unpack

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
    theirs = [unpack(image.protocol_tags) for other in neighbours for image in stack[other]]
    own = unpack(frame.protocol_tags)
    changed_or_missing = set.intersection(*theirs) - own
    added = set(map(tag_of, own)) - set(map(tag_of, set.union(*theirs)))
    return len(changed_or_missing) + len(added)


def _best_first(stack: Stack, index: int) -> list[Frame]:
    at_position = stack[index]
    return at_position if len(at_position) == 1 else sorted(at_position, key=lambda frame: oddness(frame, stack, index))


def _odd_end(stack: Stack) -> int | None:
    """The index of a first or last slice that lies far off, off to the side, or off the step with odd tags."""
    count = _NEIGHBOURS + 1
    for index, inwards in ((0, stack[:count]), (len(stack) - 1, stack[-count:][::-1])):
        frames = used_frames(inwards)
        own_gap, next_gap = np.abs(np.diff(heights(inwards[:3])))
        is_off_the_step = not 0.75 <= own_gap / next_gap <= 1.25
        is_far = own_gap > max(WIDEST_STEP_MM, 3 * next_gap)
        is_aside = are_in_line(frames[1:]) and not are_in_line(frames)
        if is_far or is_aside or (is_off_the_step and oddness(frames[0], stack, index)):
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

"""Split a series into its passes: the phases, echoes or reconstructions that cover the same part of the patient.

Tags and the order of the images only propose groups. A proposal is taken if it separates slices that share a
position, or if its groups are stacks of their own that overlap. So one volume may well span several acquisitions.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .image_order import MIN_SLICES, between_pauses, by_rank, image_number, numbered_alike, sweeps
from .series import Frame
from .stacks import SAME_POSITION_MM, Stack, frame_heights, grouped, heights, stacked
from .tag_checksums import varying_tags

_Groups = list[list[Frame]]

_MAX_GAP_RATIO = 2.2
"""The widest gap of a pass over its usual one. It allows for one missing slice, which reading then reports."""


def split_passes(frames: list[Frame]) -> tuple[list[Stack], list[Frame]]:
    """Return the passes among the parallel frames of one series, and the frames that belong to none."""
    stack = stacked(frames)
    groups = _by_phase_tags(frames, stack) or _by_any_evidence(frames)
    if groups is None:
        return [stack], []
    passes, strays = _passes_and_strays(groups, min_slices=2)
    loose = _fill_gaps(passes, strays)
    stacks = []
    for group in passes:
        found, left_over = split_passes(group)
        stacks += found
        loose += left_over
    return stacks, loose


def _by_phase_tags(frames: list[Frame], stack: Stack) -> _Groups | None:
    """Group by the first tag that is known to mark phases and that separates frames at one position."""
    if len(stack) == len(frames):
        return None
    for groups in _phase_groups(frames):
        passes, _ = _passes_and_strays(groups, min_slices=2)
        if _has_few_strays(groups, passes, stack) and _count_separated(stack, passes):
            return groups
    return None


def _by_any_evidence(frames: list[Frame]) -> _Groups | None:
    """Group by any tag, or by the order of the images. Copies of one image stay together."""
    copies = {same[0]: same for same in grouped(frames, _image_identity)}
    images = list(copies)
    if len(images) < 2 * MIN_SLICES:
        return None
    stack = stacked(images)
    for groups in _proposals(images, stack):
        if not 2 <= len(groups) <= len(images) // 2:
            continue
        passes, _ = _passes_and_strays(groups, MIN_SLICES)
        if _has_few_strays(groups, passes, stack) and (_separates_repeats(stack, passes) or _overlap(stack, passes)):
            return [[frame for image in group for frame in copies[image]] for group in groups]
    return None


def _proposals(images: list[Frame], stack: Stack) -> Iterator[_Groups]:
    """Ways to group the images, the most telling first."""
    yield from _phase_groups(images)
    yield from _tag_groups(images, [image.protocol_tags for image in images])
    yield sweeps(images, image_number)
    yield sweeps(images, lambda image: image.time)
    yield between_pauses(images)
    yield numbered_alike(images)
    if len(_repeated(stack)) >= MIN_SLICES or _has_two_gap_widths(stack):
        # These tags may also cycle from slice to slice within one pass, so they count only where the positions
        # cannot be those of one pass.
        yield from _tag_groups(images, [image.other_tags for image in images])
        yield by_rank(stack, image_number)
        yield by_rank(stack, lambda image: image.time)


def _phase_groups(frames: list[Frame]) -> Iterator[_Groups]:
    """Group by each tag that is known to mark phases, in the order of its values: 9 comes before 10."""
    values = [(*frame.phase, frame.tags.kernel, frame.tags.description) for frame in frames]
    for column in zip(*values, strict=True):
        if len(set(column)) > 1:
            value = dict(zip(frames, column, strict=True))
            yield sorted(grouped(frames, value.get), key=lambda group: (len(value[group[0]]), value[group[0]]))


def _tag_groups(images: list[Frame], checksums: list[bytes]) -> Iterator[_Groups]:
    """Group by each tag that varies, in the order of the images."""
    for column in varying_tags(checksums):
        groups = grouped(images, dict(zip(images, column, strict=True)).get)
        yield sorted(groups, key=lambda group: min((image_number(image) or 0, image.instance_uid) for image in group))


def _image_identity(frame: Frame) -> Hashable:
    """What the copies of an image have in common. The position is there since anonymisers may repeat a UID."""
    return frame.instance_uid or frame.path, frame.index, frame.position.tobytes()


def _repeated(stack: Stack) -> Stack:
    return [at_position for at_position in stack if len(at_position) > 1]


def _has_two_gap_widths(stack: Stack) -> bool:
    """Whether many gaps are over twice as wide as many others, as where one pass lies just beside another."""
    if len(stack) <= MIN_SLICES:
        return False
    narrow, wide = np.percentile(np.diff(heights(stack)), [25, 75])
    return bool(wide > 2 * narrow)


def _passes_and_strays(groups: _Groups, min_slices: int) -> tuple[_Groups, list[Frame]]:
    """Return the groups that have enough positions to be a pass, and the frames of the others."""
    passes: _Groups = []
    strays: list[Frame] = []
    for group in groups:
        if len(group) >= min_slices and len(stacked(group)) >= min_slices:
            passes.append(group)
        else:
            strays += group
    return passes, strays


def _has_few_strays(groups: _Groups, passes: _Groups, stack: Stack) -> bool:
    return len(passes) >= 2 and len(groups) - len(passes) <= max(2, len(stack) // 50)


def _count_separated(stack: Stack, passes: _Groups) -> int:
    """Count the positions whose frames fall into different passes."""
    pass_of = {frame: number for number, group in enumerate(passes) for frame in group}
    return sum(len({pass_of[frame] for frame in at_position if frame in pass_of}) > 1 for at_position in stack)


def _separates_repeats(stack: Stack, passes: _Groups) -> bool:
    """Whether the passes separate the frames at nearly all repeated positions, and are no more than that takes."""
    repeated = _repeated(stack)
    if len(repeated) < MIN_SLICES or len(passes) > max(map(len, repeated)):
        return False
    separated = _count_separated(repeated, passes)
    return separated >= min(0.9 * len(repeated), len(repeated) - 1)


def _overlap(stack: Stack, passes: _Groups) -> bool:
    """Whether each pass is evenly spaced, and some reach into one another."""
    along = [heights(stacked(group)) for group in passes]
    steps = [float(np.median(np.diff(own))) for own in along]
    if not all(_is_even(np.diff(own) / step) for own, step in zip(along, steps, strict=True)):
        return False
    ranges = sorted((own[0], own[-1]) for own in along)
    if not any(upper[0] < lower[1] + SAME_POSITION_MM for lower, upper in itertools.pairwise(ranges)):
        return False
    return bool(_repeated(stack)) or not _is_one_even_stack(stack, min(steps))


def _is_even(gaps: NDArray[np.float64]) -> bool:
    """Whether nearly all gaps, given in steps, are one step wide, and none is a wide hole."""
    return bool(np.mean(np.abs(gaps - 1) < 0.25) >= 0.8 and gaps.max() <= _MAX_GAP_RATIO)


def _is_one_even_stack(stack: Stack, finest_pass_step: float) -> bool:
    """Whether the slices of groups that overlap were meant to make one evenly spaced stack."""
    gaps = np.diff(heights(stack))
    if gaps.max() > 1.25 * gaps.min():
        return False
    if finest_pass_step < 1.5 * gaps.mean():
        return True
    # MR often excites every other slice in one acquisition, and those between them in the next.
    first = stack[0][0]
    return first.tags.modality == "MR" and 0 < first.thickness < 0.75 * finest_pass_step


def _fill_gaps(passes: _Groups, strays: Sequence[Frame]) -> list[Frame]:
    """Give a stray frame to the one pass that lacks a slice at its position. Return the frames that are left."""
    loose = []
    for at_position in stacked(strays) if strays else []:
        takers = [group for group in passes if _lacks(group, at_position[0])]
        if len(at_position) == 1 and len(takers) == 1:
            takers[0] += at_position
        else:
            loose += at_position
    return loose


def _lacks(group: list[Frame], frame: Frame) -> bool:
    """Whether the frame would lie one step from the group's nearest slice."""
    *along, height = frame_heights([*group, frame])
    step = np.median(np.diff(heights(stacked(group))))
    return bool(0.9 * step <= np.abs(np.subtract(along, height)).min() <= 1.1 * step)

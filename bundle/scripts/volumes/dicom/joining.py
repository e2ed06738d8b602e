"""Join stacks that continue one another, such as the acquisitions or series of one long scan."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from .stacks import WIDEST_STEP_MM, Stack, are_in_line, frame_heights, grouped, heights, stack_tags, used_frames
from .tag_checksums import unpack

# A seam is the gap between two stacks that continue one another. These are in steps from slice to slice.
_SHORTEST_SEAM = 0.8
_SHORTEST_SEAM_AFTER_OVERLAP = 0.2
_LONGEST_SEAM = 1.2


class _Link(NamedTuple):
    """Two stacks, by index, of which the upper could continue the lower. The best links sort first."""

    overlap: int
    """How many of the upper stack's first slices the lower stack covers already."""
    differing_tags: int
    lower: int
    upper: int


def join_stacks(pieces: list[Stack]) -> list[Stack]:
    """Join parallel stacks that continue one another. Where they overlap, the lower one's slices are kept."""
    next_link: dict[int, _Link] = {}
    continuations: set[int] = set()
    for indices in grouped(range(len(pieces)), lambda index: _coordinate_system(pieces[index])):
        links = _find_links(pieces, indices)
        ways_up = Counter(link.lower for link in links)
        ways_down = Counter(link.upper for link in links)
        for link in sorted(links):
            is_free = link.lower not in next_link and link.upper not in continuations
            is_only_way = ways_up[link.lower] == ways_down[link.upper] == 1
            if is_free and (is_only_way or _are_reconstructed_alike(pieces[link.lower], pieces[link.upper])):
                next_link[link.lower] = link
                continuations.add(link.upper)

    stacks = []
    for index in sorted(set(range(len(pieces))) - continuations):
        stack = list(pieces[index])
        while index in next_link:
            link = next_link[index]
            stack += pieces[link.upper][link.overlap :]
            index = link.upper
        stacks.append(stack)
    return stacks


def _coordinate_system(stack: Stack) -> Hashable:
    """Positions can be compared only within one study and frame of reference."""
    tags = stack_tags(stack)
    return tags.study_uid, tags.frame_of_reference


def _find_links(pieces: list[Stack], indices: list[int]) -> list[_Link]:
    """All pairs of the stacks at `indices` of which one could continue the other."""
    bottoms, tops = np.array([heights([pieces[index][0], pieces[index][-1]]) for index in indices]).T
    links = []
    for lower, bottom, top in zip(indices, bottoms, tops, strict=True):
        is_near = (bottoms > bottom) & (tops > top) & (np.abs(bottoms - top) <= WIDEST_STEP_MM)
        for upper in np.compress(is_near, indices).tolist():
            overlap = _overlap_if_continued(pieces[lower], pieces[upper])
            if overlap is not None:
                differing = unpack(pieces[lower][-1][0].protocol_tags) ^ unpack(pieces[upper][0][0].protocol_tags)
                links.append(_Link(overlap, len(differing), lower, upper))
    return links


def _overlap_if_continued(lower: Stack, upper: Stack) -> int | None:
    """If `upper` continues `lower`, return how many of its slices `lower` covers already."""
    if _follows(lower, upper, _SHORTEST_SEAM):
        return 0
    if min(len(lower), len(upper)) < 2 or not _may_overlap(lower, upper):
        return None
    below_top, top, *along = heights([*lower[-2:], *upper])
    overlap = int(np.searchsorted(along, top + _SHORTEST_SEAM_AFTER_OVERLAP * (top - below_top)))
    # Stacks that share more than their ends are two scans of one region.
    is_short = 0 < overlap <= max(1, min(len(lower), len(upper)) // 4)
    return overlap if is_short and _follows(lower, upper[overlap:], _SHORTEST_SEAM_AFTER_OVERLAP) else None


def _follows(lower: Stack, upper: Stack, shortest_seam: float) -> bool:
    """Whether `upper` begins about one step after `lower` ends, on the same line. Their steps may differ."""
    ends = used_frames([*lower[-2:], *upper[:2]])
    gaps = np.diff(frame_heights(ends))
    seam = min(len(lower), 2) - 1
    steps = np.delete(gaps, seam)
    if not steps.size:
        return False
    return bool(shortest_seam * steps.min() <= gaps[seam] <= _LONGEST_SEAM * steps.max() and are_in_line(ends))


def _may_overlap(lower: Stack, upper: Stack) -> bool:
    """Whether the tags say that two stacks are parts of one scan: they share a series, or at least a description."""
    one, other = stack_tags(lower), stack_tags(upper)
    return _are_reconstructed_alike(lower, upper) and (one.series_uid == other.series_uid or bool(one.description))


def _are_reconstructed_alike(lower: Stack, upper: Stack) -> bool:
    one, other = stack_tags(lower), stack_tags(upper)
    return (one.description, one.kernel) == (other.description, other.kernel)

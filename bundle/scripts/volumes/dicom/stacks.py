"""Sort slices into stacks. Tags only propose the groups: geometry decides what is one volume."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .series import Frame

Stack = list[list[Frame]]
"""Places in ascending order along the normal, each with the slices that lie there."""
Part = Callable[[Frame], Any]
T = TypeVar("T")

MAX_SIDEWAYS = 0.5
_SAME_PLACE_MM = 0.01
_WIDEST_STEP_MM = 25
"""Pictures that all lie farther apart, such as key images, are no stack."""


def find_stacks(frames: list[Frame], *, folders_apart: bool) -> tuple[list[Stack], list[Frame]]:
    """The stacks, and the slices that are in none. With `folders_apart`, a copy in another folder is its own stack."""
    parts = [_phase(tag) for tag in range(len(frames[0].phase) if frames else 0)]
    parts += [lambda frame: frame.facts.kernel, lambda frame: frame.facts.description]
    stacks: list[Stack] = []
    loose: list[Frame] = []
    for family in grouped(frames, _family):
        for parallel in _parallel(family):
            groups = _by_series(parallel)
            groups = [group for series in groups for group in _by_folder(series)] if folders_apart else groups
            for stack in _joined([piece for group in groups for piece in _unrepeated(group, parts)]):
                if np.diff(heights(stack)).min(initial=np.inf) <= _WIDEST_STEP_MM:
                    stacks.append(stack)
                else:
                    loose += itertools.chain(*stack)
    return stacks, loose


def heights(stack: Stack) -> NDArray[np.float64]:
    """Each place's position along the slices' normal, in millimetres."""
    return _heights([place[0] for place in stack])


def sideways(ascending: list[Frame]) -> float:
    """How many pixels a slice lies, at most, off the line from the first to the last."""
    moves, along = np.array([frame.position for frame in ascending]) - ascending[0].position, _heights(ascending)
    shifts = moves - np.outer((along - along[0]) / (along[-1] - along[0] or 1), moves[-1])
    return float(np.abs(shifts @ np.linalg.pinv(ascending[0].steps)).max())


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _heights(frames: Sequence[Frame]) -> NDArray[np.float64]:
    normal = np.cross(*frames[0].steps)
    positions = np.array([frame.position for frame in frames], np.float64)
    if not normal.any():  # The reader will refuse these. Here they must stay a stack, or it would not be asked to.
        normal = np.ptp(positions, axis=0)
    return np.asarray(positions @ normal / (np.linalg.norm(normal) or 1), np.float64)


def _phase(tag: int) -> Part:
    return lambda frame: frame.phase[tag]


def _family(frame: Frame) -> Hashable:
    return frame.facts.patient, frame.facts.modality, frame.facts.units, frame.facts.size


def _parallel(frames: list[Frame]) -> list[list[Frame]]:
    """Groups of one direction and pixel spacing: the far corner of the image moves by under a quarter of a pixel."""
    groups: list[list[Frame]] = []
    known = np.empty((0, 2, 3))
    for same in grouped(frames, lambda frame: frame.steps.tobytes()):
        steps = same[0].steps
        alike = np.abs(known - steps).max(axis=(1, 2)) * max(same[0].facts.size) <= np.abs(steps).max() / 4
        if alike.any():
            groups[alike.argmax()] += same
        else:
            groups.append(same)
            known = np.concatenate([known, [steps]])
    return groups


def _by_series(frames: list[Frame]) -> list[list[Frame]]:
    """Some anonymisers give every slice a series UID of its own. The number and description then group them."""
    uses = Counter(frame.facts.series_uid for frame in frames)

    def series(frame: Frame) -> Hashable:
        facts = frame.facts
        return facts.number, facts.series_uid if uses[facts.series_uid] > 1 else (facts.study_uid, facts.description)

    return sorted(grouped(frames, series), key=lambda group: group[0].facts.number or 0)


def _by_folder(frames: list[Frame]) -> list[list[Frame]]:
    """An export may spread a series over folders. But folders may also hold copies, or other scans under one UID."""
    height = dict(zip(frames, (_heights(frames) / _SAME_PLACE_MM).round().tolist(), strict=True))
    whole, *folders = sorted(grouped(frames, lambda frame: frame.path.parent), key=len, reverse=True)
    groups, held = [whole], {height[frame]: frame.instance_uid for frame in whole}
    for folder in folders:
        own = {height[frame]: frame.instance_uid for frame in folder}
        adds = not own.keys() <= held.keys() and all(held.get(place, uid) == uid for place, uid in own.items())
        if adds and _in_line(sorted([whole[0], whole[-1], folder[0], folder[-1]], key=height.__getitem__)):
            whole += folder
            held |= own
        else:
            groups.append(folder)
    return groups


def _stacked(frames: list[Frame]) -> Stack:
    along = _heights(frames)
    order = np.argsort(along, kind="stable")
    places = np.split(order, np.flatnonzero(np.diff(along[order]) >= _SAME_PLACE_MM) + 1)
    return [[frames[index] for index in place] for place in places]


def _unrepeated(frames: list[Frame], parts: list[Part]) -> list[Stack]:
    """Part the phases of one series. One volume may span acquisitions too, so only where that parts repeated slices."""
    stack = _stacked(frames)
    for part in parts if len(stack) < len(frames) else ():
        if any(len(set(map(part, place))) > 1 for place in stack):
            groups = sorted(grouped(frames, part), key=lambda group: (len(text := str(part(group[0]))), text))
            if all(len(_stacked(group)) > 1 for group in groups):
                return [piece for group in groups for piece in _unrepeated(group, parts)]
    return [stack]


def _joined(pieces: list[Stack]) -> list[Stack]:
    """Join pieces that continue one another. Where several could, only those of one description and kernel do."""
    after: dict[int, int] = {}
    ends = np.array([heights([piece[0], piece[-1]]) for piece in pieces])
    for related in map(np.array, grouped(range(len(pieces)), lambda index: _space(pieces[index][0][0]))):
        links, starts = [], ends[related, 0]
        for lower in related.tolist():
            near = related[(starts > ends[lower, 1]) & (starts <= ends[lower, 1] + _WIDEST_STEP_MM)]
            links += [(lower, upper) for upper in near.tolist() if _continues(pieces[lower], pieces[upper])]
        lowers, uppers = Counter(lower for lower, _ in links), Counter(upper for _, upper in links)
        for lower, upper in links:
            one, other = pieces[lower][0][0].facts, pieces[upper][0][0].facts
            alike = (one.description, one.kernel) == (other.description, other.kernel)
            if lower not in after and upper not in after.values() and (alike or lowers[lower] == uppers[upper] == 1):
                after[lower] = upper
    stacks = []
    for index in sorted(set(range(len(pieces))) - set(after.values())):
        stacks.append(list(pieces[index]))
        while index in after:
            stacks[-1] += pieces[index := after[index]]
    return stacks


def _space(frame: Frame) -> Hashable:
    """Positions can be compared only within this."""
    return frame.facts.study_uid, frame.facts.frame_of_reference


def _continues(lower: Stack, upper: Stack) -> bool:
    """Whether `upper` begins one step after `lower` ends, and on the same line. The two may differ in their step."""
    ends = [place[0] for place in (*lower[-2:], *upper[:2])]
    gaps, seam = np.diff(_heights(ends)), min(len(lower), 2) - 1
    own = np.delete(gaps, seam)
    return bool(own.size and 0.8 * own.min() <= gaps[seam] <= 1.2 * own.max() and _in_line(ends))


def _in_line(ascending: list[Frame]) -> bool:
    return sideways(ascending) <= MAX_SIDEWAYS

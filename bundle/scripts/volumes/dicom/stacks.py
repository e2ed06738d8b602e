"""A stack of parallel slices, and where they lie along their normal."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .series import Frame, SeriesTags

Stack = list[list[Frame]]
"""Slice positions in ascending order along the normal, each with the frames that lie there."""
_Item = TypeVar("_Item")

SAME_POSITION_MM = 0.01
ROUNDING_MM = 0.15
"""How far apart two positions can come when each coordinate is rounded to 0.1 mm, as some scanners do."""
WIDEST_STEP_MM = 25
"""Pictures that all lie farther apart, such as key images, are no stack."""
_MAX_SIDEWAYS_PIXELS = 0.5


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Group items that have the same key, in the order in which the keys first appear."""
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def stacked(frames: Sequence[Frame]) -> Stack:
    """Sort parallel frames along their normal, and gather those at one position."""
    along = frame_heights(frames)
    order = np.argsort(along, kind="stable")
    new_positions = np.flatnonzero(np.diff(along[order]) >= SAME_POSITION_MM) + 1
    return [[frames[index] for index in indices] for indices in np.split(order, new_positions)]


def used_frames(stack: Stack) -> list[Frame]:
    """The frame whose pixels are used at each position of a stack. Any others there are copies or rivals."""
    return [frames[0] for frames in stack]


def stack_tags(stack: Stack) -> SeriesTags:
    """The series' tags, from a stack's lowest slice."""
    return stack[0][0].tags


def heights(stack: Stack) -> NDArray[np.float64]:
    """Each position of a stack along the slices' normal, in millimetres."""
    return frame_heights(used_frames(stack))


def frame_heights(frames: Sequence[Frame]) -> NDArray[np.float64]:
    """Each frame's position along the first frame's normal, in millimetres."""
    normal = np.cross(*frames[0].steps)
    positions = np.array([frame.position for frame in frames], np.float64)
    if not normal.any():
        # Frames with broken directions must stay a stack, so that reading them says what is wrong.
        normal = np.ptp(positions, axis=0)
    return np.asarray(positions @ normal / (np.linalg.norm(normal) or 1), np.float64)


def sideways_pixels(ascending: Sequence[Frame]) -> float:
    """The farthest that a frame lies off the line from the first frame to the last, in pixels."""
    return float(np.abs(sideways_shifts(ascending) @ np.linalg.pinv(ascending[0].steps)).max())


def sideways_shifts(ascending: Sequence[Frame]) -> NDArray[np.float64]:
    """(N, 3): how far each frame lies off the line from the first frame to the last, in millimetres."""
    moves = np.array([frame.position for frame in ascending]) - ascending[0].position
    along = frame_heights(ascending)
    fractions = (along - along[0]) / (along[-1] - along[0] or 1)
    return np.asarray(moves - np.outer(fractions, moves[-1]), np.float64)


def are_in_line(ascending: Sequence[Frame]) -> bool:
    """Whether the frames lie on one line, to within half a pixel or the rounding of their positions."""
    is_rounding = np.abs(sideways_shifts(ascending)).max() <= ROUNDING_MM
    return bool(is_rounding or sideways_pixels(ascending) <= _MAX_SIDEWAYS_PIXELS)

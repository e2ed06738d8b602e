"""Propose the passes of a series from the order of its images: their numbers, or their times."""

from collections.abc import Callable

import numpy as np

from .series import Frame
from .stacks import SAME_POSITION_MM, Stack, frame_heights, grouped

MIN_SLICES = 3
"""Fewer slices say too little for their order, or a tag of unknown meaning, to make them a pass."""
_SHORTEST_ADVANCE = 0.7
"""The shortest move within one pass, in slice steps. After a shorter or backward one, another pass has begun."""
_SHORTEST_PAUSE = 2.5
"""The shortest time between two passes, in the usual steps from one slice's time to the next."""


def sweeps(images: list[Frame], order: Callable[[Frame], float | None]) -> list[list[Frame]]:
    """Follow the images in `order`, and begin a new group where they stop advancing. Empty if that shows nothing."""
    keys = {image: order(image) for image in images}
    if None in keys.values() or len(set(keys.values())) < len(images):
        return []
    ordered = sorted(images, key=lambda image: keys[image] or 0)
    moves = np.diff(frame_heights(ordered)).tolist()
    groups = [[ordered[0]]]
    step = None
    for image, move in zip(ordered[1:], moves, strict=True):
        if abs(move) < SAME_POSITION_MM:
            groups.append([image])
            step = None
        elif step is None or move / step > _SHORTEST_ADVANCE:
            groups[-1].append(image)
            step = move if step is None else min(step, move, key=abs)
        elif len(groups[-1]) == 2:  # The first of the two was a single picture, and the sweep begins at the second.
            groups.append([groups[-1].pop(), image])
            step = move
        else:
            groups.append([image])
            step = None
    # Shuffled numbers, as anonymisers leave them, give many short sweeps.
    in_short_sweeps = sum(len(group) for group in groups if len(group) <= MIN_SLICES)
    return groups if in_short_sweeps <= len(images) // 10 else []


def between_pauses(images: list[Frame]) -> list[list[Frame]]:
    """Group the images that were acquired without a pause. Unlike `sweeps`, this allows several to share a time."""
    times = {image.time for image in images if image.time is not None}
    if len(times) < MIN_SLICES or any(image.time is None for image in images):
        return []
    ascending = np.array(sorted(times))
    waits = np.diff(ascending)
    starts = ascending[1:][waits > _SHORTEST_PAUSE * np.median(waits)]
    ordered = sorted(images, key=lambda image: image.time or 0)
    return grouped(ordered, lambda image: np.count_nonzero(starts <= (image.time or 0)))


def numbered_alike(images: list[Frame]) -> list[list[Frame]]:
    """Group the images of passes that each count from the same number. Empty if the first number is not repeated.

    The first two numbers show where each pass starts and how it moves. A later image joins the pass that would
    have moved nearest to it.
    """
    height = dict(zip(images, frame_heights(images).tolist(), strict=True))
    ordered = sorted(images, key=lambda image: (image_number(image) or 0, height[image]))
    by_number = grouped(ordered, image_number)
    if len(by_number) < MIN_SLICES or not 2 <= len(by_number[0]) == len(by_number[1]):
        return []
    groups = [list(start) for start in zip(by_number[0], by_number[1], strict=True)]
    for namesakes in by_number[2:]:
        expected = np.array([2 * height[group[-1]] - height[group[-2]] for group in groups])
        for image in namesakes:
            groups[np.abs(expected - height[image]).argmin()].append(image)
    return groups


def by_rank(stack: Stack, order: Callable[[Frame], float | None]) -> list[list[Frame]]:
    """Group the first image of every position, the second and so on, if `order` runs one way along each group."""
    if len({len(at_position) for at_position in stack}) > 1:
        return []
    values = np.array([[order(image) for image in at_position] for at_position in stack], np.float64)
    ranked = np.sort(values, axis=1)
    moves = np.diff(ranked, axis=0)
    is_distinct = (np.diff(ranked, axis=1) > 0).all()
    is_monotonic = ((moves >= 0).all(axis=0) | (moves <= 0).all(axis=0)).all()
    if not (is_distinct and is_monotonic):
        return []
    return [
        [at_position[index] for at_position, index in zip(stack, rank, strict=True)]
        for rank in np.argsort(values, axis=1).T
    ]


def image_number(image: Frame) -> int | None:
    """The frame's index in a multi-frame file, or else its Instance Number."""
    return image.instance_number if image.index is None else image.index

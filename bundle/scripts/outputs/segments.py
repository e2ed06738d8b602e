"""A structure as a mask in its bounding box, the painting of such masks into layers, and arithmetic on boxes."""

import colorsys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..anatomy.levels import CLICKED, ORGANS
from ..common.errors import InputError
from ..volumes.layers import Layers
from ..volumes.slabs import Box

Colour = tuple[int, int, int]
"""Red, green and blue, from 0 to 255."""

NO_BOX: Box = (slice(0, 0),) * 3
_MOST_LAYERS = 64
_CLICKED_IDS = range(200, 214)
_CLICKED_COLOURS: tuple[Colour, ...] = (
    (255, 255, 0),
    (255, 0, 255),
    (0, 255, 255),
    (255, 255, 255),
    (255, 128, 0),
    (255, 190, 220),
    (170, 255, 0),
)


def default_colour(class_id: int) -> Colour:
    """The colour of an id in every file. Neighbouring ids and the main organs differ, and clicked ones are vivid."""
    if class_id in _CLICKED_IDS:
        return _CLICKED_COLOURS[_CLICKED_IDS.index(class_id) % len(_CLICKED_COLOURS)]
    hue = class_id * 107 % 360 / 360
    saturation, value = ((0.55, 1.0), (0.9, 0.95), (0.85, 0.7))[class_id % 3]
    red, green, blue = (round(255 * share) for share in colorsys.hsv_to_rgb(hue, saturation, value))
    return red, green, blue


@dataclass(frozen=True, eq=False)
class Segment:
    """One named structure, whole, whatever lies over it."""

    class_id: int
    name: str
    level: int
    """Which layer it lies in. A higher level lies on top, and the organs have 0."""
    box: Box
    """A block of the (X, Y, Z) grid that holds it. It is empty if the structure is absent."""
    mask: NDArray[np.bool_]
    """The segment's voxels, as an array of the box's shape."""
    colour: Colour | None = None
    """The segment's own colour, or None for the id's default."""
    edited: bool = False
    """Whether clicks or a person changed it."""

    @classmethod
    def absent(cls, class_id: int, name: str, level: int = ORGANS) -> Self:
        """A structure that has a name but no voxel."""
        return cls(class_id, name, level, NO_BOX, np.zeros((0, 0, 0), np.bool_))


def stack_segments(segments: Sequence[Segment], shape: tuple[int, ...]) -> tuple[Layers, list[Segment]]:
    """Paint segments into layers of this (X, Y, Z) shape. Also returns them with the levels that they got.

    Of two that overlap at one level, the smaller moves up to a level where it has room. So each stays whole, and the
    inner one lies on top.
    """
    dtype = np.min_scalar_type(max((segment.class_id for segment in segments), default=0))
    arrays: dict[int, NDArray[Any]] = {ORGANS: np.zeros(shape, dtype, order="F")}
    levels = {}
    for segment in sorted(segments, key=lambda each: (each.level, -np.count_nonzero(each.mask))):
        level = segment.level
        while level in arrays and np.logical_and(arrays[level][segment.box], segment.mask).any():
            level = max(level + 1, CLICKED)
        levels[segment.class_id] = level
        if not segment.mask.any():
            continue
        if level not in arrays:
            if len(arrays) == _MOST_LAYERS:
                raise InputError(f"More than {_MOST_LAYERS} structures lie over one another. Leave some out.")
            arrays[level] = np.zeros(shape, dtype, order="F")
        np.copyto(arrays[level][segment.box], dtype.type(segment.class_id), where=segment.mask)
    return Layers.of(arrays), [replace(segment, level=levels[segment.class_id]) for segment in segments]


def bounding_box(mask: NDArray[Any]) -> Box:
    """The smallest block that holds every voxel of an (X, Y, Z) array that is not zero."""
    heights = np.flatnonzero(mask.any(axis=(0, 1)))
    if not heights.size:
        return NO_BOX
    shadow = np.asarray(mask[:, :, heights[0] : heights[-1] + 1].any(axis=2))
    spans = np.flatnonzero(shadow.any(axis=1)), np.flatnonzero(shadow.any(axis=0)), heights
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


def enclosing_box(boxes: Iterable[Box]) -> Box:
    """The smallest block that holds all of these. Empty boxes do not count."""
    filled = [box for box in boxes if box[0].stop > box[0].start]
    if not filled:
        return NO_BOX
    axes = zip(*filled, strict=True)
    return tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes)


def relative_box(box: Box, outer: Box) -> Box:
    """Where `box` lies within the block `outer`."""
    return tuple(
        slice(span.start - around.start, span.stop - around.start) for span, around in zip(box, outer, strict=True)
    )


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def box_corner(box: Box) -> NDArray[np.int64]:
    """The indices of a box's first voxel."""
    return np.array([span.start for span in box], np.int64)

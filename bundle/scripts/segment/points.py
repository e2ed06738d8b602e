"""Clicked points on the working grid, and the windows that are placed around them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..anatomy.prompts import Clicks
from ..common.errors import InputError
from ..volumes.slabs import Box
from .grid import WorkingGrid

INSIDE_LABELS = (1, 3)
"""The click head's labels for a point on the object. 0 and 2 lie outside it, and -1 is ignored."""
SHARING_MARGIN = 0.25
"""A point may share a window if this fraction of the window lies between it and each face: 48 mm by default."""


@dataclass(frozen=True)
class Point:
    """A click, at fractional voxel indices of the working grid or of a window."""

    place: tuple[float, ...]
    label: int

    @property
    def is_inside(self) -> bool:
        """Whether it marks the object, and not the background."""
        return self.label in INSIDE_LABELS

    def voxel(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The nearest voxel of a grid of `shape`."""
        return tuple(min(round(value), size - 1) for value, size in zip(self.place, shape, strict=True))


def locate(clicks: Clicks, grid: WorkingGrid, inner: Box) -> list[Point]:
    """The clicks as points on the padded working grid, in which the scan fills `inner`."""
    places = grid.locate(np.array(clicks.points, dtype=np.float64).reshape(-1, 3))
    sizes = np.array(grid.image.shape)
    for point, place, label in zip(clicks.points, places, clicks.labels, strict=True):
        # The working grid's edge can lie up to a voxel inside the file's.
        if label >= 0 and ((place < -1) | (place > sizes + 1)).any():
            raise InputError(f"The point {list(point)} lies in the part of the scan that is cropped. Click the body.")
    places = (places.clip(0, sizes - 0.5) + [span.start for span in inner]).astype(np.float32)
    return [Point(tuple(place.tolist()), label) for place, label in zip(places, clicks.labels, strict=True)]


def points_in(box: Box, points: Sequence[Point]) -> tuple[Point, ...]:
    """The points that lie in `box` and are not ignored, in the box's own indices."""
    found = []
    for point in points:
        pairs = list(zip(point.place, box, strict=True))
        if point.label >= 0 and all(span.start <= value < span.stop for value, span in pairs):
            found.append(Point(tuple(value - span.start for value, span in pairs), point.label))
    return tuple(found)


def place_windows(points: Sequence[Point], shape: Sequence[int], patch: Sequence[int], share: bool) -> list[Box]:
    """A window for each point that is not ignored. With `share`, none for a point well inside an earlier window."""
    boxes: list[Box] = []
    for point in points:
        if point.label < 0:
            continue
        surroundings = _surroundings(point, shape, patch)
        if not (share and any(_contains(box, surroundings) for box in boxes)):
            boxes.append(_centred_on(point, shape, patch))
    return boxes


def _centred_on(point: Point, shape: Sequence[int], patch: Sequence[int]) -> Box:
    """The window that is centred on a point, and shifted to fit in a grid of `shape`."""
    box = []
    for value, size, side in zip(point.place, shape, patch, strict=True):
        start = min(max(int(value) - side // 2, 0), size - side)
        box.append(slice(start, start + side))
    return tuple(box)


def _surroundings(point: Point, shape: Sequence[int], patch: Sequence[int]) -> Box:
    """The part of a grid of `shape` that a window must hold to serve a point."""
    box = []
    for value, size, side in zip(point.place, shape, patch, strict=True):
        margin = int(SHARING_MARGIN * side)
        box.append(slice(max(int(value) - margin, 0), min(int(value) + margin, size)))
    return tuple(box)


def _contains(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))

"""Clicks: one window for each point, merged into what was there before."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..anatomy.prompts import Clicks
from ..common.errors import InputError
from ..volumes.slabs import Box
from .grid import WorkingGrid
from .pieces import Pieces
from .resample import Patch

POSITIVE = (1, 3)
MARGIN = 2
"""A click that misses a piece by this many voxels still takes it."""


@dataclass(frozen=True)
class Point:
    place: tuple[float, ...]
    """Fractional voxel indices."""
    label: int

    def within(self, box: Box) -> "Point | None":
        """The same point in a window's own indices, if it lies there."""
        pairs = list(zip(self.place, box, strict=True))
        if all(span.start <= value < span.stop for value, span in pairs):
            return Point(tuple(value - span.start for value, span in pairs), self.label)
        return None

    def voxel(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(min(round(value), size - 1) for value, size in zip(self.place, shape, strict=True))


@dataclass(frozen=True, eq=False)
class Window:
    """What the click head makes of the points in one box."""

    place: Hashable
    """The scan and the box."""
    key: Hashable
    """All that the logits depend on."""
    box: Box
    points: list[Point]
    logits: Tensor
    redone: bool


def refines(clicks: Clicks, previous: Clicks) -> bool:
    """Whether `clicks` are the previous ones and more, for the same object."""
    count = len(previous.points)
    extends = (clicks.points[:count], clicks.labels[:count]) == (previous.points, previous.labels)
    same = all(getattr(clicks, name) == getattr(previous, name) for name in ("class_id", "prompt_class", "foreground"))
    return same and extends and len(clicks.points) > count


def locate(clicks: Clicks, grid: WorkingGrid, inner: Box) -> list[Point]:
    """The points on the padded working grid, in which the image fills `inner`."""
    places = grid.locate(np.array(clicks.points, dtype=np.float64).reshape(-1, 3))
    sizes = np.array(grid.image.shape)
    for point, place, label in zip(clicks.points, places, clicks.labels, strict=True):
        # The working grid's edge can lie up to a voxel inside the file's.
        if label >= 0 and ((place < -1) | (place > sizes + 1)).any():
            raise InputError(f"The point {list(point)} lies in the part of the scan that is cropped. Click the body.")
    places = places.clip(0, sizes - 0.5) + [span.start for span in inner]
    return [Point(tuple(p.tolist()), label) for p, label in zip(places.astype(np.float32), clicks.labels, strict=True)]


def window_at(place: Sequence[float], shape: Sequence[int], patch: Sequence[int]) -> Box:
    """Centred on a place, and shifted to fit."""
    starts = (min(max(int(p) - n // 2, 0), size - n) for p, size, n in zip(place, shape, patch, strict=True))
    return tuple(slice(start, start + n) for start, n in zip(starts, patch, strict=True))


def merge(before: Tensor, window: Window) -> Tensor:
    """Add and remove the clicked pieces of what a window changes. `before` is NaN where nothing ran."""
    added, removed = _changes(before > 0, window)
    unchanged = torch.where(before.isnan(), torch.where(window.logits > 0, -1.0, window.logits), before)
    return torch.where(added | removed, window.logits, unchanged)


def correction(mask: Tensor, window: Window) -> Tensor:
    """The window's logits in the clicked pieces of what it changes in `mask`, and 0 elsewhere."""
    # On the file's grid, a mask that was drawn there reaches a little further or less far. No sliver of it may stay.
    added, removed = map(_grown, _changes(mask, window))
    return torch.where(torch.where(window.logits > 0, added, removed), window.logits, 0)


def clicked_pieces(mask: Patch, points: list[Point]) -> Patch:
    voxels = (Point(point.voxel(mask.shape), point.label).within(mask.box) for point in points)
    places = [voxel.place for voxel in voxels if voxel and voxel.label in POSITIVE]
    return replace(mask, values=Pieces(mask.values).at(places))


def _changes(was: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The clicked pieces of what the window would add to a mask, and of what it would remove."""

    def clicked(region: Tensor, positive: bool) -> Tensor:
        if not (places := [point.place for point in window.points if (point.label in POSITIVE) == positive]):
            return torch.zeros_like(was)
        return Pieces(region).at(places, MARGIN)

    now = window.logits > 0
    clicked_inside = torch.stack([was[point.voxel(was.shape)] for point in window.points]).any()
    return clicked((~was | clicked_inside) & now, True), clicked(was & ~now, False)


def _grown(mask: Tensor) -> Tensor:
    """By one voxel, diagonals included."""
    for axis, size in enumerate(mask.shape):
        wider = mask.clone()
        wider.narrow(axis, 1, size - 1).logical_or_(mask.narrow(axis, 0, size - 1))
        wider.narrow(axis, 0, size - 1).logical_or_(mask.narrow(axis, 1, size - 1))
        mask = wider
    return mask

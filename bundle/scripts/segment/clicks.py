"""Clicks: one window for each point, merged into what was there before."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..anatomy.prompts import Clicks
from ..common.errors import InputError
from ..config.settings import ModelSettings
from ..network.runner import FeatureRunner, Means, placed
from .grid import WorkingGrid
from .pieces import Pieces
from .windows import Box, not_finite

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


def refines(clicks: Clicks, previous: Clicks) -> bool:
    """Whether `clicks` are the previous ones and more, for the same object."""
    count = len(previous.points)
    extends = (clicks.points[:count], clicks.labels[:count]) == (previous.points, previous.labels)
    same = all(getattr(clicks, name) == getattr(previous, name) for name in ("class_id", "prompt_class", "foreground"))
    return same and extends and len(clicks.points) > count


def locate(clicks: Clicks, grid: WorkingGrid, inner: Box) -> list[Point]:
    """The points on the padded working grid, in which the image fills `inner`."""
    places = grid.locate(np.array(clicks.points, dtype=np.float64))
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


def merge(before: Tensor, logits: Tensor, points: list[Point]) -> Tensor:
    """Add and remove the clicked pieces of what `logits` changes in a window. `before` is NaN where nothing ran."""
    was, now = before > 0, logits > 0
    voxels = [tuple(min(round(v), size - 1) for v, size in zip(p.place, was.shape, strict=True)) for p in points]
    clicked_inside = torch.stack([was[voxel] for voxel in voxels]).any()
    changed = torch.zeros_like(was)
    for region, positive in (((~was | clicked_inside) & now, True), (was & ~now, False)):
        if places := [point.place for point in points if (point.label in POSITIVE) == positive]:
            pieces = Pieces(region)
            changed |= pieces.mask(pieces.at(place, MARGIN) for place in places)
    return torch.where(changed, logits, torch.where(before.isnan(), torch.where(now, -1.0, logits), before))


def clicked_pieces(mask: Tensor, points: list[Point]) -> Tensor:
    pieces = Pieces(mask)
    return pieces.mask(pieces.at(point.place) for point in points if point.label in POSITIVE)


class ClickBranch:
    """The click decoder and head. They reach the device with the first click."""

    def __init__(self, network: Any, settings: ModelSettings, means: Means) -> None:
        self.runner = FeatureRunner(network, "clicks", settings, means)
        self._network, self._patch, self._means = network, settings.patch_size, means

    def logits(
        self, image: Tensor, points: list[Point], start: int, prompt_class: int | None, before: Tensor | None
    ) -> tuple[Tensor, int]:
        """The windows' sum where they lie, and `before` or NaN elsewhere. Also how many windows were redone in FP32."""
        boxes = [window_at(point.place, image.shape, self._patch) for point in points[start:] if point.label >= 0]
        result, redone = torch.full_like(image, torch.nan) if before is None else before.clone(), 0
        for box in boxes:
            result[box] = 0
        for box in boxes:
            seen = [inside for point in points if point.label >= 0 and (inside := point.within(box))]
            logits = self._head_logits(self.runner(image[box]), seen, prompt_class)
            if not logits.isfinite().all():
                logits, redone = self._head_logits(self.runner.exact(image[box]), seen, prompt_class), redone + 1
                if not logits.isfinite().all():
                    raise not_finite()
            logits = logits.to(image.device)
            result[box] += logits if before is None else merge(before[box], logits, seen)
        return result, redone

    @cached_property
    def _head(self) -> torch.nn.Module:
        return placed(self._network.point_head, self._means.device, torch.float32)

    def _head_logits(self, features: Tensor, points: list[Point], prompt_class: int | None) -> Tensor:
        places = torch.tensor([[point.place for point in points]], device=features.device)
        labels = torch.tensor([[point.label for point in points]], device=features.device)
        prompt = None if prompt_class is None else torch.tensor([[prompt_class]])
        with torch.autocast(features.device.type, self._means.dtype, enabled=features.dtype != torch.float32):
            logits: Tensor = self._head(features[None].permute(0, 4, 1, 2, 3), places, labels, class_vector=prompt)
        return logits[0, 0].float()

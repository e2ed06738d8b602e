"""From the click head's windows to one object's mask, by upstream's rules for adding and removing pieces."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..volumes.slabs import Box
from .pieces import MaskPieces
from .points import Point, points_in
from .resample import Patch

NEAR_MISS = 2
"""A click that misses a piece by this many voxels still takes it."""
WINDOWS_PER_BATCH = 4
"""How many windows' pieces are found together. More would save launches, and cost memory."""


@dataclass(frozen=True, eq=False)
class Prior:
    """Logits for clicks to refine: those of an earlier click, or of a class."""

    logits: Tensor
    """The logits on the padded working grid, with NaN where no window has run."""
    first_new_point: int = 0
    """The points before this one get no window of their own, since the logits already hold their effect."""


@dataclass(frozen=True, eq=False)
class ClickWindow:
    """The click head's prediction for one box of the padded working grid."""

    box: Box
    points: tuple[Point, ...]
    """All the points in the box, in its own indices."""
    logits: Tensor
    overflowed: bool
    """Whether it had to run again in FP32."""
    place_key: Hashable
    """Identifies the scan and the box, for caches."""
    key: Hashable
    """Identifies everything that the logits depend on, for caches."""


def combined_logits(windows: Sequence[ClickWindow], prior: Prior | None, image: Tensor) -> Tensor:
    """The sum of the windows on the grid of `image`. With a prior, each window changes only its clicked pieces."""
    if prior is None:
        logits = torch.full_like(image, torch.nan)
        parts = [window.logits for window in windows]
    else:
        logits = prior.logits.to(image.device, copy=True)
        befores = [logits[window.box] for window in windows]
        changes = clicked_changes([before > 0 for before in befores], windows)
        parts = list(map(_merged, befores, windows, changes))
    for window in windows:
        logits[window.box] = 0
    for window, part in zip(windows, parts, strict=True):
        logits[window.box] += part
    return logits


def keep_clicked_pieces(mask: Patch, points: Sequence[Point]) -> Patch:
    """`mask` without the pieces that hold no inside point."""
    voxels = [Point(point.voxel(mask.shape), point.label) for point in points if point.is_inside]
    places = [voxel.place for voxel in points_in(mask.box, voxels)]
    return replace(mask, values=MaskPieces(mask.values[None]).at([places])[0])


def clicked_changes(masks: Sequence[Tensor], windows: Sequence[ClickWindow]) -> list[Tensor]:
    """For each window, (2, X, Y, Z): the clicked pieces that it adds to its part of a mask, and those it removes."""
    changes: list[Tensor] = []
    for first in range(0, len(windows), WINDOWS_PER_BATCH):
        batch = slice(first, first + WINDOWS_PER_BATCH)
        regions, places = [], []
        for before, window in zip(masks[batch], windows[batch], strict=True):
            after = window.logits > 0
            # As upstream: once a point lies on the old mask, a piece may connect to it through that mask.
            touched = torch.stack([before[point.voxel(before.shape)] for point in window.points]).any()
            for region, inside in (((~before | touched) & after, True), (before & ~after, False)):
                places.append([point.place for point in window.points if point.is_inside == inside])
                regions.append(region if places[-1] else torch.zeros_like(region))
        changes += torch.split(MaskPieces(torch.stack(regions)).at(places, NEAR_MISS), 2)
    return changes


def _merged(before: Tensor, window: ClickWindow, changes: Tensor) -> Tensor:
    """The window's logits in the pieces that it changes, and `before` elsewhere. New ground starts as background."""
    background = torch.where(window.logits > 0, -1.0, window.logits)
    unchanged = torch.where(before.isnan(), background, before)
    return torch.where(changes.any(0), window.logits, unchanged)

"""Applies click windows to an existing label map, on the device that holds the scan."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..anatomy.prompts import Clicks
from ..volumes.label_map import LabelMap
from .clicks import ClickWindow, clicked_changes
from .grid import PaddedImage, WorkingGrid, pad_to_window
from .lru import LRUCache
from .points import INSIDE_LABELS
from .resample import Patch


@dataclass(frozen=True, eq=False)
class Base:
    """The labels to correct, on the file's grid."""

    labels: Tensor
    """The labels on the scan's device: uint8, or the bits of uint16 as int16."""
    on_host: NDArray[Any]
    key: object = field(default_factory=object)
    """Identifies the labels in caches."""

    @classmethod
    def of(cls, labels: NDArray[Any], wide: bool, device: torch.device) -> Self:
        """Copy `labels` to `device`, in 16 bits if `wide`."""
        stored = labels.astype(np.uint16, copy=False).view(np.int16) if wide else labels
        return cls(torch.tensor(stored, device=device), labels)


class Corrector:
    """Corrects label maps. It caches each step, so a further point costs only the windows that see it."""

    def __init__(self) -> None:
        self._bases: LRUCache[Base] = LRUCache(2)
        self._masks: LRUCache[Tensor] = LRUCache(16)  # 2 MB each
        self._votes: LRUCache[Tensor] = LRUCache(32)  # 8 MB each

    def clear(self) -> None:
        for cache in (self._bases, self._masks, self._votes):
            cache.clear()

    def base(self, label_map: LabelMap, class_id: int, device: torch.device) -> Base:
        """`label_map` on `device`, in a type that can hold `class_id` too."""
        wide = label_map.values.itemsize > 1 or class_id > 255
        return self._bases.get((label_map.key, wide, device), lambda: Base.of(label_map.array(), wide, device))

    def correct(
        self, base: Base, clicks: Clicks, windows: Sequence[ClickWindow], grid: WorkingGrid, padded: PaddedImage
    ) -> Patch:
        """The new labels, in the box of the file's grid that the clicks change."""
        value = _as_int16(clicks.foreground)

        votes = torch.zeros_like(padded.image)
        for window, vote in zip(windows, self._window_votes(base, value, windows, grid), strict=True):
            votes[window.box] += vote
        signs = grid.undo(Patch.around(votes[padded.inner].sign().to(torch.int8)))
        return _relabelled(base.labels, value, signs, clicks)

    def _window_votes(self, base: Base, value: int, windows: Sequence[ClickWindow], grid: WorkingGrid) -> list[Tensor]:
        """Each window's logits where it adds to the structure `value` or removes from it, and 0 elsewhere."""
        keys = [(base.key, value, window.key) for window in windows]
        by_key: dict[Hashable, ClickWindow] = dict(zip(keys, windows, strict=True))

        def mask_in(window: ClickWindow) -> Tensor:
            def resample() -> Tensor:
                return pad_to_window(grid.sample(base.labels, value, window.box), window.logits.shape).image

            return self._masks.get((base.key, value, window.place_key), resample)

        def compute(missing: Sequence[Hashable]) -> list[Tensor]:
            new = [by_key[key] for key in missing]
            return list(map(_vote, new, clicked_changes([mask_in(window) for window in new], new)))

        return self._votes.get_all(keys, compute)


def _vote(window: ClickWindow, changes: Tensor) -> Tensor:
    # On the file's grid, the old mask reaches up to a voxel further or less far. No sliver of it may stay.
    added, removed = _dilated(changes)
    return torch.where(torch.where(window.logits > 0, added, removed), window.logits, 0)


def _dilated(masks: Tensor) -> Tensor:
    """(N, X, Y, Z) masks grown by one voxel, diagonals included."""
    for axis in (1, 2, 3):
        length = masks.shape[axis] - 1
        wider = masks.clone()
        wider.narrow(axis, 1, length).logical_or_(masks.narrow(axis, 0, length))
        wider.narrow(axis, 0, length).logical_or_(masks.narrow(axis, 1, length))
        masks = wider
    return masks


def _relabelled(labels: Tensor, value: int, signs: Patch, clicks: Clicks) -> Patch:
    """A box of `labels`, with `value` removed where `signs` is -1 and added where it is 1.

    It is added over the background, and over any structure that an inside point lies on.
    """
    old = labels[signs.box]
    inside = [point for point, label in zip(clicks.points, clicks.labels, strict=True) if label in INSIDE_LABELS]
    clicked = torch.stack([labels[tuple(map(round, point))] for point in inside]).tolist() if inside else []
    free = old == 0
    for other in set(clicked) - {0, value}:
        free |= old == other
    added = free & (signs.values > 0)
    removed = (old == value) & (signs.values < 0)
    return replace(signs, values=torch.where(added, value, old).masked_fill_(removed, 0))


def _as_int16(class_id: int) -> int:
    """The int16 that has the same bits as an id of up to 65535."""
    return class_id - 2**16 if class_id >= 2**15 else class_id

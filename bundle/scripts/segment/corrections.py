"""What clicks change in labels that are already there, worked out on the device that holds the scan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..anatomy.prompts import Clicks
from .clicks import POSITIVE, Window, correction
from .grid import WorkingGrid
from .lru import LRUCache
from .resample import Patch
from .windows import pad_to_window


@dataclass(frozen=True, eq=False)
class Base:
    """Labels on the file's grid, which never change: uint8, or if they are wide, uint16's bits as int16."""

    labels: Tensor
    key: object = field(default_factory=object)
    """Stands for them in what is kept for reuse, without keeping them alive."""

    @classmethod
    def of(cls, labels: NDArray[Any], wide: bool, device: torch.device) -> Self:
        stored = labels.astype(np.uint16, copy=False).view(np.int16) if wide else labels
        return cls(torch.tensor(stored, device=device))

    def stored(self, class_id: int) -> int:
        return class_id - (class_id >> 15 << 16)

    def under(self, patch: Patch) -> Tensor:
        labels = self.labels.clone()
        labels[patch.box] = patch.values
        return labels


class Corrections:
    """What a further click leaves the same is not worked out again."""

    def __init__(self) -> None:
        self.bases: LRUCache[Base] = LRUCache(2)
        self._windows: LRUCache[Tensor] = LRUCache(32)

    def clear(self) -> None:
        self.bases.clear()
        self._windows.clear()

    def votes(self, grid: WorkingGrid, image: Tensor, base: Base, class_id: int, windows: Sequence[Window]) -> Tensor:
        """On the padded working grid: above 0 where the windows add to the structure, and below where they remove."""

        def vote(window: Window) -> Tensor:
            def sample() -> Tensor:
                mask = grid.sample(base.labels, base.stored(class_id), window.box)
                return pad_to_window(mask, window.logits.shape)[0]

            mask = self._windows.get((base.key, class_id, window.place), sample)
            return self._windows.get(
                (base.key, class_id, window.key), lambda: correction(mask.to(window.logits.device), window)
            )

        votes = torch.zeros_like(image)
        for window in windows:
            votes[window.box] += vote(window).to(image.device)
        return votes


def corrected(grid: WorkingGrid, votes: Tensor, base: Base, clicks: Clicks) -> Patch:
    """A box of the new labels. The structure grows over background, and over what was clicked."""
    changes = grid.undo(Patch.around(votes.sign().to(torch.int8)))
    value, signs, old = base.stored(clicks.foreground), changes.values.to(base.labels.device), base.labels[changes.box]
    inside = (point for point, label in zip(clicks.points, clicks.labels, strict=True) if label in POSITIVE)
    yields = old == 0
    for other in {int(base.labels[tuple(map(round, point))]) for point in inside} - {0, value}:
        yields |= old == other
    added, removed = yields & (signs > 0), (old == value) & (signs < 0)
    return replace(changes, values=torch.where(added, value, old).masked_fill_(removed, 0))

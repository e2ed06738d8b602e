"""How far two sets of labels agree, and whether that is close enough."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

SMALLEST_JUDGED_VOXELS = 1000
"""The smallest structure that is judged. Below that, rounding at the border moves the Dice too much."""


@dataclass(frozen=True)
class ClassAgreement:
    """One class's voxel counts: in our labels, in stock's, and in both."""

    class_id: int
    ours: int
    stock: int
    both: int

    @property
    def dice(self) -> float:
        return 2 * self.both / (self.ours + self.stock)

    @property
    def is_judged(self) -> bool:
        """Whether it is large enough for its Dice to count against the tolerance."""
        return max(self.ours, self.stock) >= SMALLEST_JUDGED_VOXELS


@dataclass(frozen=True)
class Agreement:
    """Our labels against stock's, in voxels of the scan's own grid."""

    labelled: int
    """The voxels that have a label on either side."""
    differing: int
    classes: list[ClassAgreement]
    """The classes that either side found, from the worst Dice to the best."""

    @property
    def differing_percent(self) -> float:
        """The differing voxels, as a percentage of the labelled ones."""
        return 100 * self.differing / max(self.labelled, 1)


def compare(layers: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> Agreement:
    """Compare (X, Y, Z) labels, given as our array and stock's for each layer. A voxel differs if any layer does."""
    id_count = 1 + max(int(labels.max()) for pair in layers for labels in pair)
    counts = np.zeros((3, id_count), np.int64)  # The voxels of each id: in our labels, in stock's, and in both.
    labelled = 0
    differing = 0
    depth = layers[0][0].shape[2]
    for z in range(depth):  # A plane at a time, to save memory.
        planes = [(ours[:, :, z], stock[:, :, z]) for ours, stock in layers]
        labelled += int(np.count_nonzero(np.any([plane for pair in planes for plane in pair], axis=0)))
        differing += int(np.count_nonzero(np.any([ours != stock for ours, stock in planes], axis=0)))
        for ours, stock in planes:
            both = ours[ours == stock]
            counts += [np.bincount(labels.ravel("K"), minlength=id_count) for labels in (ours, stock, both)]
    present = [class_id for class_id in range(1, id_count) if counts[:, class_id].any()]
    classes = [ClassAgreement(class_id, *counts[:, class_id].tolist()) for class_id in present]
    return Agreement(labelled, differing, sorted(classes, key=lambda found: found.dice))


@dataclass(frozen=True)
class Tolerance:
    """How far our labels may lie from stock's."""

    differing_percent: float
    min_dice: float

    def __str__(self) -> str:
        return (
            f"at most {self.differing_percent:g}% of the labelled voxels differ, and each class of "
            f"{SMALLEST_JUDGED_VOXELS:,} voxels or more has a Dice of at least {self.min_dice:g}"
        )

    def failures(self, agreement: Agreement) -> list[str]:
        """A phrase for each limit that is exceeded. Two empty results prove nothing, so they fail too."""
        failures = []
        if not agreement.labelled:
            failures.append("neither pipeline labelled any voxel, so there is nothing to compare")
        if agreement.differing_percent > self.differing_percent:
            failures.append(f"{agreement.differing_percent:.3g}% of the labelled voxels differ")
        poor = [found for found in agreement.classes if found.is_judged and found.dice < self.min_dice]
        if poor:
            failures.append(f"the Dice is below {self.min_dice:g} in {len(poor)} of {len(agreement.classes)} classes")
        return failures

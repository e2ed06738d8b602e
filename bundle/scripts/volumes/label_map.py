"""Hold labels on a scan's grid, and check that given labels lie on it."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..common.errors import InputError
from .geometry import size_text
from .slabs import Box, copied, copy_into
from .volume import Volume

_MAX_OFFSET_VOXELS = 0.25


@dataclass(frozen=True, eq=False)
class LabelMap:
    """The labels of a scan, held as a `box` of `values` over the array `under`, or over zeros.

    So the result of a click costs only its box, and not a copy of the whole scan.
    """

    shape: tuple[int, ...]
    box: Box
    values: NDArray[Any]
    under: NDArray[Any] | None = None
    key: object = field(default_factory=object)
    """A token that stands for these labels in a cache, without keeping them alive."""

    @classmethod
    def of(cls, labels: NDArray[Any]) -> Self:
        """Wrap a whole (X, Y, Z) array, without copying it."""
        return cls(labels.shape, tuple(slice(0, size) for size in labels.shape), labels)

    def array(self) -> NDArray[Any]:
        """All the labels, in Fortran order: `values` itself if they fill the scan, else a new array."""
        if self.values.shape == self.shape:
            return self.values
        labels = np.zeros(self.shape, self.values.dtype, order="F")
        if self.under is not None:
            copy_into(labels, self.under)
        copy_into(labels[self.box], self.values)
        return labels

    def move_to_new_memory(self) -> None:
        """Replace `values` by an equal copy. Other threads may read the labels meanwhile."""
        object.__setattr__(self, "values", copied(self.values))

    def is_empty(self) -> bool:
        return self.under is None and not any(plane.any() for plane in self.values.T)


def check_same_grid(shape: tuple[int, ...], affine: NDArray[Any], volume: Volume, name: str) -> None:
    """Refuse labels, called `name` in the message, whose shape or affine is not the scan's."""
    remedy = "Give the labels of this scan, neither cropped nor resampled."
    if shape != volume.voxels.shape:
        expected = size_text(volume.voxels.shape)
        raise InputError(f"{name} has {size_text(shape)} voxels, but {volume} has {expected}. {remedy}")
    # An editor built on ITK saves the labels of a tilted scan without its shear.
    accepted = (volume.affine, volume.itk_affine)
    offsets = [np.abs(np.linalg.solve(own, affine) - np.eye(4)) @ [*shape, 1] for own in accepted]
    if min(offset.max() for offset in offsets) > _MAX_OFFSET_VOXELS:
        raise InputError(f"{name} lies at another place in the patient than {volume}. {remedy}")

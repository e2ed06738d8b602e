"""Labels on a scan's grid."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from ..common.errors import InputError
from .geometry import size_text
from .read import read_volume
from .slabs import Box, copy_into
from .volume import Volume

_MAX_OFFSET_VOXELS = 0.25


@dataclass(frozen=True, eq=False)
class LabelMap:
    """A box of `values` over other labels, or over zeros. So a click costs its box, and not the whole scan."""

    shape: tuple[int, ...]
    box: Box
    values: NDArray[Any]
    under: NDArray[Any] | None = None
    key: object = field(default_factory=object)
    """Stands for these labels in a cache, without keeping them alive."""

    @classmethod
    def of(cls, labels: NDArray[Any]) -> Self:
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

    def is_empty(self) -> bool:
        return self.under is None and not any(plane.any() for plane in self.values.T)


def read_labels(path: Path, volume: Volume) -> NDArray[Any]:
    """A label map file on the grid of `volume`. An editor may have stored it along other axes."""
    stored = read_volume(path, expect_hu=False)
    turn = orientations.io_orientation(np.linalg.solve(volume.affine, stored.affine))
    labels = checked_labels(orientations.apply_orientation(stored.voxels, turn), volume, str(path))
    affine = stored.affine @ orientations.inv_ornt_aff(turn, stored.voxels.shape)
    check_same_grid(labels.shape, affine, volume, str(path))
    return labels


def checked_labels(labels: NDArray[Any], volume: Volume, name: str) -> NDArray[Any]:
    """A copy as uint8, or as uint16 where the ids need it, in Fortran order."""
    check_same_grid(labels.shape, volume.affine, volume, name)
    with np.errstate(invalid="ignore"):
        ids = labels.astype(np.uint8 if labels.max() <= 255 else np.uint16, order="F")
    if not np.array_equal(ids, labels):
        raise InputError(f"{name} is no label map: its values are not all whole numbers from 0 to 65535.")
    return ids


def check_same_grid(shape: tuple[int, ...], affine: NDArray[Any], volume: Volume, name: str) -> None:
    remedy = "Give the labels of this scan, neither cropped nor resampled."
    if shape != volume.voxels.shape:
        sizes = size_text(shape), size_text(volume.voxels.shape)
        raise InputError(f"{name} has {sizes[0]} voxels, but {volume} has {sizes[1]}. {remedy}")
    # An editor built on ITK saves the labels of a tilted scan without its shear.
    accepted = (volume.affine, volume.itk_affine)
    offsets = [np.abs(np.linalg.solve(own, affine) - np.eye(4)) @ [*shape, 1] for own in accepted]
    if min(offset.max() for offset in offsets) > _MAX_OFFSET_VOXELS:
        raise InputError(f"{name} lies at another place in the patient than {volume}. {remedy}")

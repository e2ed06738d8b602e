"""Dice, surface Dice and the 95th percentile of the Hausdorff distance, as MONAI defines them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree


class Metrics(NamedTuple):
    """How well a structure agrees with its truth. None stands for a value that is not defined."""

    dice: float | None
    surface_dice: float | None
    hd95_mm: float | None
    volume_ml: float
    truth_volume_ml: float


def compare_masks(
    result: NDArray[np.bool_],
    truth: NDArray[np.bool_],
    axes: NDArray[np.float64],
    tolerance_mm: float,
    ignored: NDArray[np.bool_] | None = None,
) -> Metrics:
    """Measure two masks of one box. The columns of the 3x3 `axes` are a voxel's edges in millimetres.

    If only one mask is empty, both kinds of Dice are 0 and there is no distance. If both are, nothing is defined.
    `ignored` has the voxels that the truth says nothing about, and that both masks must lack. No surface faces them.
    """
    voxel_ml = abs(float(np.linalg.det(axes))) / 1000
    voxels = int(np.count_nonzero(result))
    truth_voxels = int(np.count_nonzero(truth))
    volumes = voxels * voxel_ml, truth_voxels * voxel_ml
    if not voxels and not truth_voxels:
        return Metrics(None, None, None, *volumes)
    if not voxels or not truth_voxels:
        return Metrics(0.0, 0.0, None, *volumes)

    dice = 2 * int(np.count_nonzero(result & truth)) / (voxels + truth_voxels)
    result_surface = _surface(result, ignored) @ axes.T
    truth_surface = _surface(truth, ignored) @ axes.T
    if not result_surface.size or not truth_surface.size:  # A scribble amid ignored voxels has none.
        has_surface = result_surface.size or truth_surface.size
        return Metrics(dice, 0.0 if has_surface else None, None, *volumes)
    distances = _nearest(result_surface, truth_surface), _nearest(truth_surface, result_surface)
    surface_dice = float(np.mean(np.concatenate(distances) <= np.float32(tolerance_mm)))
    hd95 = max(float(np.percentile(one_way, 95)) for one_way in distances)
    return Metrics(dice, surface_dice, hd95, *volumes)


def _surface(mask: NDArray[np.bool_], ignored: NDArray[np.bool_] | None) -> NDArray[np.float64]:
    """The (N, 3) indices of the voxels that share a face with the outside. Ignored voxels are not outside."""
    own = np.ascontiguousarray(mask.T)  # (Z, Y, X), so that the work follows the memory.
    slabs = own if ignored is None else own | ignored.T
    inner = np.zeros_like(slabs)
    core = inner[1:-1, 1:-1, 1:-1]
    np.logical_and(slabs[:-2, 1:-1, 1:-1], slabs[2:, 1:-1, 1:-1], out=core)
    for neighbours in (slabs[1:-1, :-2, 1:-1], slabs[1:-1, 2:, 1:-1], slabs[1:-1, 1:-1, :-2], slabs[1:-1, 1:-1, 2:]):
        core &= neighbours
    z, y, x = np.unravel_index(np.flatnonzero(own & ~inner), slabs.shape)
    return np.column_stack([x, y, z]).astype(np.float64)


def _nearest(points: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.float32]:
    """Each point's distance to the nearest of `others`. Single precision makes one of exactly the tolerance count."""
    distances, _ = KDTree(others, leafsize=32, balanced_tree=False).query(points)
    return np.asarray(distances, np.float32)

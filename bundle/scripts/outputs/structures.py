"""Where each structure of a label map lies, how large and how dense it is, and its colour."""

import colorsys
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..volumes.slabs import Box
from ..volumes.volume import Volume


@dataclass(frozen=True)
class Structure:
    """A class that has at least one voxel."""

    class_id: int
    name: str
    voxels: int
    mean: float
    std: float
    """Of the scan's values in the structure, with divisor n."""
    box: Box
    """The smallest block of the (X, Y, Z) grid that holds it."""

    @property
    def colour(self) -> tuple[int, int, int]:
        """RGB from 0 to 255, by class id alone. The step in hue sets apart neighbouring ids, and the main organs."""
        hue = self.class_id * 107 % 360 / 360
        saturation, value = ((0.55, 1.0), (0.9, 0.95), (0.85, 0.7))[self.class_id % 3]
        red, green, blue = (round(255 * share) for share in colorsys.hsv_to_rgb(hue, saturation, value))
        return red, green, blue


@dataclass(frozen=True, eq=False)
class Labelled:
    """A scan with its labels, as every writer gets it."""

    volume: Volume
    labels: NDArray[Any]
    """(X, Y, Z), on the scan's grid."""
    names: Mapping[int, str]
    """The classes that were asked for, by id."""
    hu: bool = True
    """False for MR."""

    @cached_property
    def structures(self) -> list[Structure]:
        return find_structures(self.labels, self.volume.voxels, self.names)


def find_structures(labels: NDArray[Any], values: NDArray[Any], names: Mapping[int, str]) -> list[Structure]:
    """The structures of (X, Y, Z) labels over a scan's (X, Y, Z) values, by id, in one pass slice by slice."""
    classes = int(labels.max()) + 1
    counts, sums, squares = np.zeros((3, classes))
    occupied = [np.zeros((classes, size), np.bool_) for size in labels.shape]
    for z, (plane, plane_values) in enumerate(zip(labels.T, values.T, strict=True)):
        inside = plane != 0
        y, x = np.nonzero(inside)
        ids, samples = plane[inside].astype(np.intp), plane_values[inside].astype(np.float64)
        counts += np.bincount(ids, minlength=classes)
        sums += np.bincount(ids, samples, classes)
        squares += np.bincount(ids, samples**2, classes)
        occupied[0][ids, x] = occupied[1][ids, y] = occupied[2][ids, z] = True

    structures = []
    for class_id in np.flatnonzero(counts).tolist():
        count = int(counts[class_id])
        mean = float(sums[class_id]) / count
        std = math.sqrt(max(squares[class_id] / count - mean**2, 0))
        spans = [np.flatnonzero(axis[class_id]).tolist() for axis in occupied]
        box = tuple(slice(span[0], span[-1] + 1) for span in spans)
        structures.append(Structure(class_id, names.get(class_id, f"class {class_id}"), count, mean, std, box))
    return structures

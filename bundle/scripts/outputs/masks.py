"""Write a mask of 0 and 1 for each structure."""

from pathlib import Path

import numpy as np

from ..volumes.write import write_labels
from .structures import Labelled


def write_masks(scan: Labelled, *paths: Path) -> None:
    """Write each of the scan's structures whole, to the path at its position."""
    mask = np.zeros(scan.layers.shape, np.uint8, order="F")
    for structure, path in zip(scan.structures, paths, strict=True):
        mask[structure.box] = structure.mask
        write_labels(mask, scan.volume, path)
        mask[structure.box] = 0

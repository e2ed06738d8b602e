"""Segment a phantom through the product's own path, and say how well that went."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..outputs.preview import write_preview
from ..outputs.structures import find_structures
from ..volumes.read import read_volume
from ..volumes.volume import Volume
from ..volumes.write import write_labels
from .phantom import ORGANS, make_phantom

log = logging.getLogger("vista3d")

_SEED = 0
_STEM = "demo_phantom"


def run_demo(segment: Callable[[Path, Sequence[int]], Path], output_path: Path) -> None:
    """Write a phantom under `output_path`, and report on `segment(image, class_ids)`, which returns its label map."""
    log.info(
        "Demo: a small demo model segments a generated phantom. It knows only phantoms and is of no use on a patient."
    )
    image, truth, affine = make_phantom(_SEED)
    phantom, path = Volume(image, affine, _STEM), output_path / f"{_STEM}.nii.gz"
    write_labels(image, phantom, path)

    result = segment(path, list(ORGANS))
    labels = read_volume(result, expect_hu=False).voxels.astype(np.uint8)
    overlay = result.with_name(f"{_STEM}_overlay.png")
    write_preview(labels, phantom, find_structures(labels, image, ORGANS), overlay)

    scores = dice_scores(labels, truth)
    log.info("\nDice of the demo model against the phantom's truth:")
    for name, score in scores.items():
        log.info("  %-14s%.3f", name, score)
    log.info("Mean Dice: %.3f", np.mean(list(scores.values())))
    log.info("Overlay: %s", overlay)
    log.info("\nTo segment a real scan with the real VISTA3D weights, which are downloaded on first use:")
    log.info("  vista3d infer_everything --image_file scan.nii.gz")


def dice_scores(labels: NDArray[Any], truth: NDArray[Any]) -> dict[str, float]:
    """The Dice of each of the phantom's organs, by name, between two label maps on one grid."""
    scores = {}
    for class_id, name in ORGANS.items():
        found, true = labels == class_id, truth == class_id
        scores[name] = float(2 * (found & true).sum() / (found.sum() + true.sum()))
    return scores

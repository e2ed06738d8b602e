"""Segment a phantom through the product's own path, and say how well that went."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..anatomy.prompts import class_prompt
from ..common import logs
from ..config.settings import Settings
from ..outputs.destination import label_map_path
from ..outputs.place import Place
from ..outputs.preview import write_preview
from ..outputs.record_file import FORMAT_VERSION
from ..outputs.structures import Labelled
from ..runtime.job import Job, run_reported
from ..runtime.model import Model
from ..volumes.read import read_volume
from ..volumes.volume import Volume
from ..volumes.write import write_labels
from .phantom import ORGANS, make_phantom

log = logging.getLogger("vista3d")

_SEED = 0
_STEM = "demo_phantom"


def run_demo(settings: Settings) -> list[Path]:
    """Write a phantom, segment it, and report on the label map that was written. Returns that and its overlay."""
    log.info(
        "Demo: a small demo model segments a generated phantom. It knows only phantoms and is of no use on a patient."
    )
    image, truth, affine = make_phantom(_SEED)
    phantom = Volume(image, affine, _STEM)
    path = settings.output.path / f"{_STEM}.nii.gz"
    _put(path, lambda staged: write_labels(image, phantom, staged))

    label_map = label_map_path(settings.output, _STEM)
    with logs.to_file(settings.output.log_file):
        run_reported(Model(settings), Job(path, class_prompt(None, settings.classes), label_map))
    labels = read_volume(label_map, expect_hu=False).voxels.astype(np.uint8)
    overlay = label_map.with_name(f"{_STEM}_overlay.png")
    _put(overlay, lambda staged: write_preview(Labelled.of(phantom, labels, ORGANS), staged))

    scores = dice_scores(labels, truth)
    log.info("\nDice of the demo model against the phantom's truth:")
    for name, score in scores.items():
        log.info("  %-14s%.3f", name, score)
    log.info("Mean Dice: %.3f", np.mean(list(scores.values())))
    log.info("Overlay: %s", overlay)
    log.info("\nTo segment a real scan with the real VISTA3D weights, which are downloaded on first use:")
    log.info("  vista3d segment ct.nii.gz")
    return [label_map, overlay]


def _put(path: Path, write: Callable[[Path], None]) -> None:
    """Like any file of ours, it has a record, here a hidden one, by which the next demo may replace it."""
    place = Place(path.with_name(f".{path.name}.json"), path.name)
    with place.staging() as staged:
        write(staged / path.name)
        place.publish(staged, [path.name], {"format_version": FORMAT_VERSION, "demo": True}, lambda _: True)


def dice_scores(labels: NDArray[Any], truth: NDArray[Any]) -> dict[str, float]:
    """The Dice of each of the phantom's organs, by name, between two label maps on one grid."""
    scores = {}
    for class_id, name in ORGANS.items():
        found, true = labels == class_id, truth == class_id
        scores[name] = float(2 * (found & true).sum() / (found.sum() + true.sum()))
    return scores

"""Convert a scan's history from format 1 of the data folder, which had one flat label map, to separate structures.

In format 1, `history/index.json` lists the steps. `history/N.step` has a line of JSON, and then the step's
changed voxels, run-length encoded.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..anatomy.levels import CLICKED
from ..anatomy.table import ClassTable
from ..common.atomic import write_json
from ..editing.history import EditHistory, Index, read_index, reading
from ..editing.mask import Mask
from ..editing.structures import EditableStructure
from .runs import decode_runs

EDITS = "edits"
"""The folder of a scan's history."""
_OLD_HISTORY = "history"


def index_of(scan_folder: Path) -> Index:
    """The index of a scan's history in either format. It converts nothing, so it is quick."""
    path = scan_folder / _OLD_HISTORY / "index.json"
    if (scan_folder / EDITS).exists() or not path.exists():
        return read_index(scan_folder / EDITS)
    with reading(path):
        old = json.loads(path.read_bytes())
        return Index(old["steps"], old["done"], old["revision"], edited=old["clicked"], corrected=old["clicked"])


def open_history(scan_folder: Path, facts: Mapping[str, Any], table: ClassTable) -> EditHistory:
    """A scan's history. One of format 1 is converted first, with every step, and its own files stay as they are."""
    if not (scan_folder / EDITS).exists() and index_of(scan_folder).steps:
        staged = scan_folder / f".{EDITS}.partial"
        shutil.rmtree(staged, ignore_errors=True)
        _convert(scan_folder, staged, facts, table)
        staged.rename(scan_folder / EDITS)
    return EditHistory(scan_folder / EDITS)


def _convert(scan_folder: Path, target: Path, facts: Mapping[str, Any], table: ClassTable) -> None:
    """Replay the old steps on one flat label map, and write each as a step of the new history in `target`."""
    old = index_of(scan_folder)
    history = EditHistory(target)
    labels = np.zeros(facts["shape"], np.uint16 if facts["ctmr"] else np.uint8, order="F")
    for number in old.steps:
        path = scan_folder / _OLD_HISTORY / f"{number}.step"
        with reading(path):
            line, _, runs = path.read_bytes().partition(b"\n")
            step = json.loads(line)
            lengths, flips = decode_runs(runs, labels.dtype)
            labels ^= flips.repeat(lengths).reshape(labels.shape, order="F")
            masks = Mask.by_label(labels)
            clicks = step["clicks"]
            structures = {}
            for class_id, name in step["names"]:
                known = table.find(name)
                level = CLICKED if known is None else table.level(known)
                before = history.structures.get(class_id, EditableStructure(name, level))
                mask = masks.get(class_id, Mask())
                if clicks:
                    corrected = before.corrected or class_id == clicks["structure"]
                else:  # A segmentation replaced the classes that it changed.
                    corrected = before.corrected and (known is None or mask == before.mask)
                structures[class_id] = replace(before, mask=mask, corrected=corrected)
            history.add(structures, step["warnings"], clicks)
    for _ in old.steps[old.done :]:
        history.undo()
    # Clients go on from the old revision. It is at least the number of steps, so no new step's number is taken.
    write_json(asdict(replace(history.index, revision=old.revision, edited=old.edited)), target / "index.json")

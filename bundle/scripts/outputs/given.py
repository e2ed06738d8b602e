"""Labels that somebody has made or edited, as a result. Needs no network."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..anatomy.classes import find_class, model_classes
from ..anatomy.levels import level_of
from ..anatomy.prompts import Prompt
from ..common import values
from ..common.errors import InputError
from ..volumes.label_map import checked_labels, read_labels
from ..volumes.layers import Layers, split_by_level
from ..volumes.volume import Volume
from .record import recorded_names
from .result import Origin, Result
from .segments import Segment, stack_segments


def given_result(volume: Volume, origin: Origin, labels: Any) -> Result:
    """`labels` is a file or an (X, Y, Z) array. A file's own names, or its record's, go before the table's."""
    names: dict[int, str] = {}
    if isinstance(labels, str | os.PathLike):
        path = values.path("labels", labels)
        ids, names = read_labels(path, volume), _segment_names(path) or recorded_names(path)
    elif isinstance(labels, np.ndarray) and labels.dtype.kind in "buif":
        ids = checked_labels(labels, volume, "The array of labels")
    else:
        raise InputError(f"Labels must be a result, a label map file or a NumPy array of ids, not {type(labels)}.")
    table = model_classes(origin.settings.model.ctmr)
    for class_id in {found for plane in ids.T for found in np.flatnonzero(np.bincount(plane.ravel())).tolist()} - {0}:
        names.setdefault(class_id, table.get(class_id, f"class {class_id}"))
    levels = {class_id: level_of(find_class(name) or 0) for class_id, name in names.items()}
    prompt = Prompt(tuple(sorted(names)), names=tuple(name for _, name in sorted(names.items())), levels=levels)
    return Result(volume, Layers.of(split_by_level(ids, levels)), prompt, origin, warnings=volume.warnings)


def result_of_segments(volume: Volume, origin: Origin, segments: Sequence[Segment]) -> Result:
    """A result that holds each of these segments whole, with its name and colour."""
    layers, stacked = stack_segments(sorted(segments, key=lambda segment: segment.class_id), volume.voxels.shape)
    prompt = Prompt(
        class_ids=tuple(segment.class_id for segment in stacked),
        names=tuple(segment.name for segment in stacked),
        levels={segment.class_id: segment.level for segment in stacked},
    )
    colours = {segment.class_id: segment.colour for segment in stacked if segment.colour}
    return Result(volume, layers, prompt, origin, warnings=volume.warnings, colours=colours)


def _segment_names(path: Path) -> dict[int, str]:
    """3D Slicer numbers segments as it likes, and keeps their names in the header."""
    if not path.name.lower().endswith(".nrrd"):
        return {}
    with path.open("rb") as file:
        header = file.read(1 << 20).partition(b"\n\n")[0].decode(errors="replace")
    fields = dict(re.findall(r"^(Segment\d+_\w+):=(.*)$", header, re.MULTILINE))
    return {
        int(value): fields.get(key.replace("LabelValue", "Name"), f"class {value}")
        for key, value in fields.items()
        if key.endswith("_LabelValue") and value.isdecimal()
    }

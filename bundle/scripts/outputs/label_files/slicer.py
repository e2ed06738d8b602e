"""Read a 3D Slicer segmentation. It may have layers, and may cover only a part of its scan."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...anatomy.classes import find_class
from ...anatomy.levels import CLICKED, ORGANS, level_of_name
from ...common.errors import InputError
from ...volumes.geometry import MAX_VOXELS
from ...volumes.nrrd import read_layers
from ..pieces import locate_labels
from ..segments import Colour, Segment, box_corner, box_shape
from .grid import Grid, align, as_ids, trim
from .numbering import assign_ids

_LONGEST_HEADER = 16 << 20


def is_slicer_file(path: Path) -> bool:
    """Whether an NRRD file has the header fields of a segmentation, whatever it is called."""
    return path.name.lower().endswith(".nrrd") and bool(re.search(r"^Segment(ation|\d+)_", _header(path), re.MULTILINE))


def slicer_grid(path: Path) -> Grid:
    """The grid of the file's own voxels."""
    layers, affine = read_layers(path)
    return Grid(layers.shape[1:], affine, str(path))


def read_slicer(path: Path, grid: Grid) -> list[Segment]:
    """The file's segments on the grid. Their ids are their label values, unless layers share one."""
    with _explained(path):
        described = _described_segments(path)
    layers, affine = read_layers(path)
    masks = {
        (layer, value): placed
        for layer, values in enumerate(layers)
        for value, placed in _masks(as_ids(values, str(path)), affine, grid, path).items()
    }
    keys = list({**described, **masks})
    names = [described.get(key, {}).get("Name") or f"class {key[1]}" for key in keys]
    segments = []
    for key, name, class_id in zip(keys, names, assign_ids(names, [value for _, value in keys]), strict=True):
        level = level_of_name(name)
        layer, _ = key
        if level == ORGANS and layer > 0 and find_class(name) is None:  # Slicer's user drew it over something else.
            level = CLICKED
        absent = Segment.absent(class_id, name)
        box, mask = masks.get(key, (absent.box, absent.mask))
        segments.append(Segment(class_id, name, level, box, mask, _colour(described.get(key, {}).get("Color", ""))))
    return segments


def _masks(labels: NDArray[Any], affine: NDArray[np.float64], grid: Grid, path: Path) -> dict[int, tuple[Any, Any]]:
    """For each value of one layer, its box on the grid and its mask."""
    if not labels.any():  # Slicer stores an empty segmentation as one voxel, anywhere.
        return {}
    labels, place = trim(*align(labels, affine, grid, path), grid, path)
    boxes = {value: box for value, (_, box) in locate_labels(labels).items()}
    if sum(math.prod(box_shape(box)) for box in boxes.values()) > MAX_VOXELS:
        raise InputError(f"{path} has {len(boxes)} labels that are scattered all over it. Give a segmentation.")
    masks = {}
    for value, box in boxes.items():
        starts = zip(box, box_corner(place).tolist(), strict=True)
        masks[value] = tuple(slice(at + span.start, at + span.stop) for span, at in starts), labels[box] == value
    return masks


def _described_segments(path: Path) -> dict[tuple[int, int], dict[str, str]]:
    """Each segment's fields, by its layer and its label value. They are UTF-8, which pynrrd would not keep."""
    by_index: dict[int, dict[str, str]] = {}
    for index, key, value in re.findall(r"^Segment(\d+)_(\w+):=(.*)$", _header(path), re.MULTILINE):
        by_index.setdefault(int(index), {})[key] = value.strip()
    described = {}
    for index, fields in sorted(by_index.items()):
        # Before Slicer 4.11, each segment had a layer to itself, with the value 1.
        layer = int(fields.get("Layer", 0 if "LabelValue" in fields else index))
        fields["Name"] = _unescaped(fields.get("Name", ""))
        described[layer, int(fields.get("LabelValue", 1))] = fields
    return described


def _unescaped(name: str) -> str:
    """A name with its letters back, where an earlier release of ours stored them as Python's escapes."""
    return re.sub(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4})", lambda escape: chr(int(escape[1][1:], 16)), name)


def _colour(text: str) -> Colour | None:
    """The colour in a segment's field: three shares from 0 to 1. None if it has anything else."""
    try:
        red, green, blue = (round(255 * min(max(float(share), 0), 1)) for share in text.split())
    except ValueError:
        return None
    return red, green, blue


def _header(path: Path) -> str:
    """The text of an NRRD file up to its first empty line."""
    with _explained(path), path.open("rb") as file:
        lines = []
        while (line := file.readline(_LONGEST_HEADER)).strip() and file.tell() < _LONGEST_HEADER:
            lines.append(line)
    return b"".join(lines).decode(errors="replace")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn a failure to read the file into a message for the user."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a Slicer segmentation: {error}. Save it again.") from error

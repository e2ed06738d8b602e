"""Read any file of labels as named layers: a label map, a Slicer segmentation, a DICOM SEG or an RTSTRUCT."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...anatomy.classes import name_key
from ...anatomy.levels import level_of_name
from ...common.errors import InputError, ResourceError
from ...volumes.formats import DICOM_START_BYTES, SCAN_SUFFIXES, starts_like_dicom
from ...volumes.layers import Layers, split_by_level
from ...volumes.read import read_volume
from ...volumes.volume import DicomSource
from ..pieces import locate_labels
from ..segments import Colour, Segment, stack_segments
from .grid import Grid, as_ids, fill_grid
from .naming import own_names
from .slicer import is_slicer_file, read_slicer, slicer_grid

NAMES_HINT = "vista3d, totalsegmentator, a dataset.json, or a file of names and ids"


class UnnamedLabelsError(InputError):
    """Nothing says what the ids of a label map mean."""


@dataclass(frozen=True, eq=False)
class NamedLabels:
    """Layers of labels on a grid, with a name and a level for each id."""

    grid: Grid
    layers: Layers
    names: Mapping[int, str]
    """The names of the ids that occur, and of those that the file or its record lists."""
    levels: Mapping[int, int]
    colours: Mapping[int, Colour] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    unused_names: Mapping[int, str] = field(default_factory=dict)
    """The rest of the table of names that the user gave: structures that could have been labelled, and were not."""

    @classmethod
    def of_segments(cls, segments: Sequence[Segment], grid: Grid) -> Self:
        """Paint segments into as many layers as it takes to keep each of them whole."""
        layers, stacked = stack_segments(sorted(segments, key=lambda segment: segment.class_id), grid.shape)
        names = {segment.class_id: segment.name for segment in stacked}
        levels = {segment.class_id: segment.level for segment in stacked}
        colours = {segment.class_id: segment.colour for segment in stacked if segment.colour}
        return cls(grid, layers, names, levels, colours)

    def with_table(self, table: Mapping[int, str]) -> Self:
        """These labels, with the names of a table that they do not use as their `unused_names`."""
        unused = {class_id: name for class_id, name in table.items() if class_id not in self.names}
        return replace(self, unused_names=unused)


def read_label_file(
    path: Path,
    grid: Grid | None = None,
    names: Mapping[int, str] | None = None,
    source: DicomSource | None = None,
    names_option: str = "--names",
) -> NamedLabels:
    """Read labels onto `grid`, by default the file's own. `source` is the series of a DICOM scan with that grid.

    `names` go before those of the file or its record. Messages tell the user to give them by `names_option`.
    """
    if is_dicom_file(path):
        if grid is None:
            raise InputError(f"{path} has no grid of its own. Turn it into a label map with `vista3d export`.")
        labels = NamedLabels.of_segments(_read_dicom(path, grid, source), grid)
        unused = (f"{path} names its own segments, so {names_option} is not used.",) if names else ()
        return replace(labels, warnings=unused)
    if path.is_file() and is_slicer_file(path):
        grid = grid or slicer_grid(path)
        segments = read_slicer(path, grid)
        own = {segment.class_id: segment.name for segment in segments}
        renamed = [_renamed(segment, names or {}) for segment in segments]
        labels = NamedLabels.of_segments(renamed, grid).with_table(names or {})
        return replace(labels, warnings=_disagreements(path, own, names or {}))
    return _read_label_map(path, grid, names, names_option)


def name_array(
    ids: NDArray[Any],
    grid: Grid,
    names: Mapping[int, str],
    listed: Sequence[int] = (),
    levels: Mapping[int, int] | None = None,
) -> NamedLabels:
    """Name the ids of an (X, Y, Z) array, and split it into layers.

    The ids `listed` are named even if they do not occur. An id that `levels` lacks gets the level of its name.
    """
    present = locate_labels(ids)
    used = {class_id: names.get(class_id, f"class {class_id}") for class_id in sorted({*present, *listed})}
    used_levels = {class_id: (levels or {}).get(class_id, level_of_name(name)) for class_id, name in used.items()}
    warnings = []
    if unnamed := [class_id for class_id in present if class_id not in names]:
        some = ", ".join(map(str, unnamed[:10])) + (" and more" if len(unnamed) > 10 else "")
        warnings.append(f"Some labels have no name, and are called after their id, as 'class {unnamed[0]}': {some}.")
    layers = Layers.of(split_by_level(ids, used_levels))
    return NamedLabels(grid, layers, used, used_levels, warnings=tuple(warnings))


def is_dicom_file(path: Path) -> bool:
    """Whether a file starts as DICOM does, and has the suffix of no other format."""
    if not path.is_file() or path.name.lower().endswith(SCAN_SUFFIXES):
        return False
    try:
        with path.open("rb") as file:
            return starts_like_dicom(file.read(DICOM_START_BYTES))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_label_map(path: Path, grid: Grid | None, names: Mapping[int, str] | None, option: str) -> NamedLabels:
    """Read a NIfTI, NRRD or MetaImage label map, with the record and the file of overlaps that lie beside it."""
    stored = read_volume(path, expect_hu=False)
    grid = grid or Grid.of(stored)
    ids = as_ids(fill_grid(stored.voxels, stored.affine, grid, path), str(path))
    own = own_names(path)
    if own.is_mask:  # A table of names would give it the name of id 1, such as the liver's.
        unused = (f"{path} is a mask of {own.names[1]}, so {option} is not used.",) if names else ()
        mask = name_array(ids, grid, own.names, list(own.names))
        return replace(mask, warnings=(*mask.warnings, *unused))
    if not own.names and not names and ids.any():
        raise UnnamedLabelsError(
            f"{path} has no readable record, and no header that names its labels. Give {option}: {NAMES_HINT}."
        )
    labels = name_array(ids, grid, {**own.names, **(names or {})}, list(own.names), own.levels)
    warnings = [*labels.warnings, *_disagreements(path, own.names, names or {})]
    if own.overlap is not None:
        if not own.overlap.is_file():
            raise InputError(
                f"{own.overlap} is missing. It holds what inner structures hide in {path.name}. Put it back, "
                f"or give a copy of the label map alone, with {option}."
            )
        _restore_hidden(labels, read_slicer(own.overlap, grid))
    if not own.from_network:  # A network's record lists all that was looked for, whatever else the user has names for.
        labels = labels.with_table(names or own.unused_names)
    return replace(labels, warnings=tuple(warnings))


def _restore_hidden(labels: NamedLabels, overlap: Sequence[Segment]) -> None:
    """Give each segment back its voxels under higher layers, in place. A voxel that was erased since stays empty."""
    arrays = labels.layers.arrays
    for segment in overlap:
        if segment.class_id in labels.levels:
            level = labels.levels[segment.class_id]
            for upper in (arrays[higher] for higher in arrays if higher > level):
                hidden = np.logical_and(segment.mask, upper[segment.box])
                arrays[level][segment.box][hidden] = segment.class_id


def _renamed(segment: Segment, names: Mapping[int, str]) -> Segment:
    return replace(segment, name=names.get(segment.class_id, segment.name))


def _disagreements(path: Path, own: Mapping[int, str], given: Mapping[int, str]) -> tuple[str, ...]:
    """A warning if the names that were given contradict the file's own."""
    for class_id, name in own.items():
        if name_key(given.get(class_id, name)) != name_key(name):
            return (f"{path} calls label {class_id} {name!r}, but the given name {given[class_id]!r} is used.",)
    return ()


def _read_dicom(path: Path, grid: Grid, source: DicomSource | None) -> list[Segment]:
    if importlib.util.find_spec("pydicom") is None:
        raise ResourceError(f"Reading {path} needs another package. Run: pip install pydicom")
    from .dicom import read_dicom_labels

    return read_dicom_labels(path, grid, source)

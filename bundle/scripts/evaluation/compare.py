"""Compare one result with its truth, structure by structure. Structures are paired by name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..anatomy import classes
from ..outputs.label_files.grid import Grid
from ..outputs.label_files.read import NamedLabels, is_dicom_file, read_label_file
from ..outputs.label_files.slicer import is_slicer_file, slicer_grid
from ..outputs.pieces import locate_labels
from ..outputs.segments import box_shape, enclosing_box, relative_box
from ..volumes.parallel_gzip import usable_cores
from ..volumes.slabs import Box
from .metrics import Metrics, compare_masks
from .pictures import Section, worst_section

_MOST_THREADS = 8
_IGNORE = classes.name_key("ignore")
"""nnU-Net's name for the label of the voxels that nobody has annotated."""


@dataclass(frozen=True)
class Side:
    """The results or the truth: a file or a folder of labels, with the user's names for their ids."""

    path: Path
    names: Mapping[int, str] | None
    option: str
    """The command-line option that gives `names`, for messages."""


class Measured(NamedTuple):
    """One structure of one scan."""

    name: str
    metrics: Metrics
    section: Section | None
    """The slice on which the two sides differ most. None if they agree."""


@dataclass(frozen=True)
class Comparison:
    """All that was measured on one scan."""

    grid: Grid
    structures: list[Measured]
    only_in_result: list[str]
    """The result's structures that have voxels, and for which the truth has no name."""
    only_in_truth: list[str]
    """The truth's structures that have voxels, and for which the result has no name."""
    ignored_share: float
    """The share of the scan that has the truth's label `ignore`, and counts on neither side."""
    warnings: list[str]


class _Structures:
    """The structures that one side has names for. `ids` and `names` go by `name_key`, which ignores the spelling."""

    def __init__(self, labels: NamedLabels) -> None:
        self._layers = {}
        self._boxes = {}
        for layer in labels.layers.arrays.values():
            for class_id, (_, box) in locate_labels(layer).items():
                self._layers[class_id] = layer
                self._boxes[class_id] = box
        known = {**labels.names, **labels.unused_names}
        self.ids: dict[str, list[int]] = defaultdict(list)
        self.names: dict[str, str] = {}
        for class_id, name in known.items():
            self.ids[classes.name_key(name)].append(class_id)
            self.names.setdefault(classes.name_key(name), name)
        self.has_all_of_vista3d = known.items() >= classes.class_names().items()

    def find(self, key: str, group: Sequence[int]) -> list[int] | None:
        """This side's ids for the structure `key`, or None if it has no name for it.

        `group` has VISTA3D's ids of the structure's members. They stand in for it unless it has voxels of its own.
        """
        members = [classes.name_key(classes.class_name(member)) for member in group]
        ids = list(self.ids.get(key, ()))
        if members and all(member in self.ids for member in members) and not self.present(ids):
            ids += [class_id for member in members for class_id in self.ids[member]]
        return ids or None

    def present(self, ids: Sequence[int]) -> list[int]:
        """Return the ids among `ids` that have voxels."""
        return [class_id for class_id in ids if class_id in self._boxes]

    def boxes(self, ids: Sequence[int]) -> list[Box]:
        """The bounding box of each of the ids that has voxels."""
        return [self._boxes[class_id] for class_id in self.present(ids)]

    def mask(self, ids: Sequence[int], box: Box) -> NDArray[np.bool_]:
        """The voxels of these ids, in a box that holds them all."""
        mask = np.zeros(box_shape(box), np.bool_, order="F")
        for class_id in self.present(ids):
            own = self._boxes[class_id]
            mask[relative_box(own, box)] |= self._layers[class_id][own] == class_id
        return mask

    def take_ignored(self, grid: Grid) -> NDArray[np.bool_] | None:
        """Remove the label `ignore` from the structures, and return its mask on the grid if it has any voxels."""
        self.names.pop(_IGNORE, None)
        ids = self.present(self.ids.pop(_IGNORE, ()))
        return self.mask(ids, tuple(slice(0, size) for size in grid.shape)) if ids else None


class _Match(NamedTuple):
    """A structure that both sides have a name for, with its ids on each."""

    name: str
    result_ids: list[int]
    truth_ids: list[int]


def compare_files(result_side: Side, truth_side: Side, tolerance_mm: float) -> Comparison:
    """Read two files of labels on one grid, and measure each structure that both have a name for."""
    result_labels, truth_labels = _read_both(result_side, truth_side)
    grid = result_labels.grid
    result = _Structures(result_labels)
    truth = _Structures(truth_labels)
    ignored = truth.take_ignored(grid)
    matches = _match(result, truth)

    def measure(match: _Match) -> Measured:
        box = enclosing_box([*result.boxes(match.result_ids), *truth.boxes(match.truth_ids)])
        box = _with_neighbours(box, grid)
        result_mask = result.mask(match.result_ids, box)
        truth_mask = truth.mask(match.truth_ids, box)
        ignored_here = None
        if ignored is not None:
            ignored_here = ignored[box]
            result_mask &= ~ignored_here
            truth_mask &= ~ignored_here
        metrics = compare_masks(result_mask, truth_mask, grid.affine[:3, :3], tolerance_mm, ignored_here)
        return Measured(match.name, metrics, worst_section(result_mask, truth_mask, box, grid.affine))

    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        measured = list(pool.map(measure, matches))
    return Comparison(
        grid,
        measured,
        _unmatched(result, {class_id for match in matches for class_id in match.result_ids}),
        _unmatched(truth, {class_id for match in matches for class_id in match.truth_ids}),
        0 if ignored is None else np.count_nonzero(ignored) / ignored.size,
        [*result_labels.warnings, *truth_labels.warnings],
    )


def _with_neighbours(box: Box, grid: Grid) -> Box:
    """The box, one voxel wider on each side where the grid goes on."""
    spans = zip(box, grid.shape, strict=True)
    return tuple(slice(max(span.start - 1, 0), min(span.stop + 1, size)) for span, size in spans)


def _read_both(result: Side, truth: Side) -> tuple[NamedLabels, NamedLabels]:
    """Read both on one grid: that of a plain label map, since other formats may cover only a part of the scan."""

    def read(side: Side, grid: Grid | None) -> NamedLabels:
        return read_label_file(side.path, grid, side.names, names_option=side.option)

    def is_partial(side: Side) -> bool:
        return is_dicom_file(side.path) or is_slicer_file(side.path)

    if is_slicer_file(result.path) and is_slicer_file(truth.path):
        grid = slicer_grid(result.path).covering(slicer_grid(truth.path))
        return read(result, grid), read(truth, grid)
    if is_dicom_file(result.path) or (is_partial(result) and not is_partial(truth)):
        truth_labels = read(truth, None)
        return read(result, truth_labels.grid), truth_labels
    result_labels = read(result, None)
    return result_labels, read(truth, result_labels.grid)


def _match(result: _Structures, truth: _Structures) -> list[_Match]:
    """Pair the structures. A group on one side, such as "kidney", is paired with its members on the other."""
    usual = {classes.name_key(classes.class_name(class_id)) for class_id in classes.EVERYTHING["CT_BODY"]}
    matches = []
    for key, name in {**truth.names, **result.names}.items():
        if _is_unnamed(name):
            continue
        group = classes.group_members(name)
        result_ids = result.find(key, group)
        truth_ids = truth.find(key, group)
        if result_ids is None or truth_ids is None:
            continue
        # `--names vista3d` knows 345 classes and groups. Beyond the usual 117, only those that occur get a row.
        occurs = result.present(result.ids.get(key, ())) or truth.present(truth.ids.get(key, ()))
        listed = any(key in side.ids and not side.has_all_of_vista3d for side in (result, truth))
        if occurs or listed or key in usual:
            matches.append(_Match(name, result_ids, truth_ids))
    return sorted(matches, key=lambda match: match.result_ids)


def _is_unnamed(name: str) -> bool:
    """Whether a label is only called after its id, which says nothing about the same id in another file."""
    return name.removeprefix("class ").isdecimal()


def _unmatched(side: _Structures, matched: set[int]) -> list[str]:
    """The names of one side's structures that have voxels outside the `matched` ids."""
    return [side.names[key] for key, ids in side.ids.items() if not matched.issuperset(side.present(ids))]

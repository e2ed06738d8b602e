"""A scan's structures with every editing tool, and undo."""

from collections.abc import Callable, Sequence
from threading import Event
from typing import Any

import numpy as np

from ..anatomy.table import ClassTable
from ..common import values
from ..outputs.given import given_result
from ..outputs.result import Result
from ..outputs.same_scan import check_result_is_of
from ..runtime.scan import OpenScan
from ..runtime.worker import Progress
from . import edits
from .brush import Stroke
from .clicks import ClickBase
from .history import EditHistory
from .structures import EditableStructure, Structures, flipped_voxels, result_of, structures_of

MOST_POINTS = 32
"""The most points of a structure that run together, as each may cost a window. Later ones build on their result."""
_NAMES_IN_A_WARNING = 8


class Editor:
    """Edits one scan's structures, as the server's page does. Not safe among threads.

    Each edit is one step for `undo`, and returns whether it changed anything. One that does not is no step.
    A `structure` is an id or a name. Points are (i, j, k) indices of the input's own array.
    """

    def __init__(self, scan: Callable[[], OpenScan], table: ClassTable, history: EditHistory) -> None:
        """Edit the labels in `history`. `scan` is called whenever an edit needs the open scan."""
        self._scan = scan
        self._table = table
        self.history = history
        self._click_base: ClickBase | None = None

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the last step has to say, such as that it took voxels from another structure."""
        return tuple(self.history.step().warnings)

    @property
    def nbytes(self) -> int:
        """The memory of the structures, without the scan's."""
        base = self._click_base
        return self.history.nbytes + (base.nbytes if base else 0)

    def result(self) -> Result:
        """The present structures, to measure or save."""
        scan = self._scan()
        return result_of(self.history.structures, scan.volume, scan.origin)

    def segment(
        self,
        classes: Any = None,
        *,
        replace_corrected: bool = False,
        progress: Progress | None = None,
        cancel: Event | None = None,
    ) -> bool:
        """Segment classes anew. Other structures stay, and so do corrected ones, unless `replace_corrected`."""
        return self.add_segmentation(self._scan().segment(classes, progress=progress, cancel=cancel), replace_corrected)

    def add_segmentation(self, result: Result, replace_corrected: bool = False) -> bool:
        """Take over a finished segmentation's structures. Corrected ones stay, unless `replace_corrected`."""
        merged, kept = edits.merge_segmentation(self.history.structures, structures_of(result), replace_corrected)
        warnings = [warning for warning in result.warnings if warning not in result.volume.warnings]
        if kept:
            warnings.append(f"Your corrections were kept, so this did not change: {_listed(kept)}.")
        return self._add_step(merged, warnings)

    def load(self, labels: Any, names: Any = None) -> bool:
        """Replace all structures with those of a result, a label map file or an array. They count as corrected.

        `names` is as for `Vista3d.load_result`. Another scan's labels are refused.
        """
        scan = self._scan()
        if isinstance(labels, Result):
            check_result_is_of(labels, scan.volume, scan.origin)
        else:
            labels = given_result(scan.volume, scan.origin, labels, names)
        loaded = edits.adopt(structures_of(labels))
        return self._add_step(loaded, [warning for warning in labels.warnings if warning not in scan.volume.warnings])

    def click(self, structure: int | str, point: Sequence[float], inside: bool = True) -> bool:
        """Give the model one more point on a structure, which may be new. Brushed voxels stay as they are.

        A structure of the same layer loses voxels only if an inside point lies on it, and `warnings` then says so.
        """
        scan = self._scan()
        present = self.history.structures
        class_id, named, warnings = edits.find_or_add(present, structure, self._table)
        points = self._points_so_far(class_id)
        earlier_clicks = len(points["inside"]) + len(points["outside"])
        place = list(values.triple("point", point))
        side = points["inside" if inside else "outside"]
        if place in side:
            return False
        side.append(place)

        # The model gets all the points of a series at once, on the structures as they were before its first click.
        start = self.history.before(earlier_clicks)
        if class_id not in start:
            start = {**start, class_id: EditableStructure(named[class_id].name, named[class_id].level)}
        base = self._click_base
        if base is None or base.class_id != class_id or base.structures != start:
            base = ClickBase(start, class_id, scan, previous=base)
            self._click_base = base
        flipped, run_warnings = base.click(points["inside"], points["outside"])
        clicked = edits.apply_click(start, class_id, flipped)
        if not flipped_voxels(present, clicked):
            return False
        warnings += run_warnings + _side_effects(present, clicked, class_id, scan)
        return self._add_step(clicked, warnings, {"structure": class_id, **points})

    def paint(
        self,
        structure: int | str,
        points: Sequence[Sequence[float]],
        radius_mm: float,
        *,
        axis: int | None = None,
        hu: tuple[float, float] | None = None,
    ) -> bool:
        """Draw a ball along `points`, or with `axis` a disc in one slice. Other structures keep their voxels.

        The structure may be new. `hu` limits the stroke to voxels from its first value to its second.
        """
        covered = Stroke(points, radius_mm, axis, hu).cover(self._scan().volume)
        class_id, structures, warnings = edits.find_or_add(self.history.structures, structure, self._table)
        painted = edits.paint(structures, class_id, covered)
        if painted == structures:  # A stroke that adds no voxel makes no new structure either.
            return False
        return self._add_step(painted, warnings)

    def erase(
        self,
        structure: int | str,
        points: Sequence[Sequence[float]],
        radius_mm: float,
        *,
        axis: int | None = None,
        hu: tuple[float, float] | None = None,
    ) -> bool:
        """Remove from one structure a ball drawn along `points`, or with `axis` a disc. `hu` limits it to a range."""
        covered = Stroke(points, radius_mm, axis, hu).cover(self._scan().volume)
        structures = self.history.structures
        return self._add_step(edits.erase(structures, edits.require(structures, structure), covered))

    def change(self, structure: int | str, *, name: str | None = None, colour: Any = None) -> bool:
        """Rename or recolour a structure. `colour` is red, green and blue from 0 to 255, or text like "#ff8000"."""
        structures = self.history.structures
        class_id = edits.require(structures, structure)
        if colour is not None:
            structures = edits.recolour(structures, class_id, colour)
        if name is not None:
            structures = edits.rename(structures, class_id, name, self._table)
        return self._add_step(structures)

    def keep_largest_piece(self, structure: int | str) -> bool:
        """Remove all but a structure's largest connected piece."""
        structures = self.history.structures
        class_id = edits.require(structures, structure)
        return self._add_step(edits.keep_largest_piece(structures, class_id, self._scan().shape))

    def delete(self, structure: int | str) -> bool:
        """Remove a structure. What lies under it stays."""
        structures = self.history.structures
        return self._add_step(edits.delete(structures, edits.require(structures, structure), self._table))

    def undo(self) -> bool:
        """Take back the last step."""
        return self.history.undo()

    def redo(self) -> bool:
        """Do again the step that was last undone."""
        return self.history.redo()

    def _add_step(
        self, structures: Structures, warnings: Sequence[str] = (), points: dict[str, Any] | None = None
    ) -> bool:
        """Store these structures as a step, unless they are the present ones. Returns whether it did."""
        if structures == self.history.structures:
            return False
        self.history.add(structures, warnings, points)
        return True

    def _points_so_far(self, class_id: int) -> dict[str, list[list[float]]]:
        """The points of the series that a click on this structure would continue."""
        last = self.history.step().points
        if last and last["structure"] == class_id and len(last["inside"]) + len(last["outside"]) < MOST_POINTS:
            return {"inside": list(last["inside"]), "outside": list(last["outside"])}
        return {"inside": [], "outside": []}


def _side_effects(before: Structures, after: Structures, clicked_id: int, scan: OpenScan) -> list[str]:
    """A sentence for each structure, other than the clicked one, whose voxels have changed."""
    voxel_ml = abs(np.linalg.det(scan.affine[:3, :3])) / 1000
    clicked = after[clicked_id].name
    sentences = []
    for class_id, old in before.items():
        new = after[class_id]
        if class_id != clicked_id and new.mask != old.mask:
            lost_ml = (old.mask.count - new.mask.count) * voxel_ml
            decimals = 2 if abs(lost_ml) < 1 else 1
            amount = f"{abs(lost_ml):.{decimals}f} mL"
            if lost_ml > 0:
                sentences.append(f"That click took {amount} from {old.name} and gave it to {clicked}. Undo reverts it.")
            else:
                sentences.append(f"That click gave {amount} back to {old.name}.")
    return sentences


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _NAMES_IN_A_WARNING
    first = ", ".join(names[:_NAMES_IN_A_WARNING])
    return f"{first} and {rest} more" if rest > 0 else first

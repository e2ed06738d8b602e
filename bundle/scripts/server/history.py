"""A scan's labels on the server, as steps that can be undone and that outlive the process.

A step's file is a line of JSON, and then the runs that it changed.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.atomic import replacing, write_json
from ..volumes.label_map import LabelMap
from ..volumes.slabs import NOWHERE, Box, hull, in_slabs
from .runs import Runs
from .store import read_json


@dataclass(frozen=True)
class Step:
    number: int = 0
    spans: list[list[int]] = field(default_factory=lambda: [[0, 0]] * 3)
    """Of a box outside which it changed nothing."""
    names: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    clicks: dict[str, Any] | None = None
    """The structure's id, and its `inside` and `outside` points so far. Each had a step, and this is the last."""

    @property
    def box(self) -> Box:
        return tuple(slice(*span) for span in self.spans)


class History:
    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, folder / "index.json"
        index = read_json(self._index) if self._index.exists() else {}
        self._numbers: list[int] = index.get("steps", [])
        self._done: int = index.get("done", 0)
        self.revision: int = index.get("revision", 0)
        """Rises with every change, so that a client can tell whether it has missed one."""
        self.clicked: bool = index.get("clicked", False)
        self.labels: NDArray[Any] | None = None
        """There after `load`. It changes in place."""
        self._steps: dict[int, Step] = {}
        self._copy: NDArray[Any] | None = None
        self._stale = NOWHERE
        """Where the copy may differ from the labels."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.labels, self._copy) if array is not None)

    @property
    def can_undo(self) -> bool:
        return self._done > 0

    @property
    def can_redo(self) -> bool:
        return self._done < len(self._numbers)

    def step(self, back: int = 0) -> Step:
        """The last step that is done, or the one `back` before it."""
        if back >= self._done:
            return Step()
        if (number := self._numbers[self._done - 1 - back]) not in self._steps:
            with self._file(number).open("rb") as file:
                self._steps[number] = Step(**json.loads(file.readline()))
        return self._steps[number]

    def load(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        if self.labels is None:
            labels = np.zeros(shape, dtype, order="F")
            for back in range(self._done):
                self._runs(self.step(back)).toggle(labels)
            self.labels = labels
        return self.labels

    def unload(self) -> None:
        self.labels = self._copy = None
        self._steps.clear()

    def before(self, steps: Sequence[Step]) -> NDArray[Any]:
        """The labels without these last steps, until the next call. One array serves, as copying a scan takes long."""
        assert self.labels is not None
        labels, copy = self.labels, self._copy
        if copy is None:
            copy = self._copy = labels.copy("F")
        else:
            in_slabs(self._stale, lambda slab: np.copyto(copy[slab], labels[slab]))
        self._stale = hull(step.box for step in steps)
        for step in steps:
            self._runs(step).toggle(copy)
        return copy

    def add(self, box: Box, new: LabelMap, **facts: Any) -> Runs:
        """Take the labels of `new` within `box` as a new step, in place of any that were undone."""
        assert self.labels is not None
        step = Step(self.revision + 1, [[span.start, span.stop] for span in box], **facts)
        dropped = self._numbers[self._done :]
        try:
            runs = Runs.overwriting(self.labels, box, new)
            with replacing(self._file(step.number)) as temporary:
                temporary.write_bytes(json.dumps(vars(step)).encode() + b"\n" + runs.packed)
            self.clicked |= step.clicks is not None
            self._commit([*self._numbers[: self._done], step.number], self._done + 1, box)
        except BaseException:
            self.unload()  # The disk still has them as they were.
            raise
        for number in dropped:
            self._file(number).unlink(missing_ok=True)
        return runs

    def move(self, forward: bool) -> Runs:
        """Redo or undo one step, if there is one."""
        assert self.labels is not None
        if not (self.can_redo if forward else self.can_undo):
            return Runs.none()
        runs = self._runs(step := self.step(-forward))
        self._commit(self._numbers, self._done + (1 if forward else -1), step.box)
        runs.toggle(self.labels)
        return runs

    def _runs(self, step: Step) -> Runs:
        return Runs.unpacked(self._file(step.number).read_bytes().partition(b"\n")[2])

    def _commit(self, numbers: list[int], done: int, changed: Box) -> None:
        write_json(
            {"steps": numbers, "done": done, "revision": self.revision + 1, "clicked": self.clicked}, self._index
        )
        self._numbers, self._done, self.revision = numbers, done, self.revision + 1
        self._stale = hull([self._stale, changed])

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.step"

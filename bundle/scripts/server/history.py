"""A scan's labels on the server, as steps that can be undone and that outlive the process.

A step's file is a line of JSON, and then the runs that it changed.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..common.atomic import replacing, write_json
from ..segment.device import attempt
from ..segment.grid import on_host, unsigned
from .data_folder import read_json
from .runs import Runs

T = TypeVar("T")
Form = tuple[Sequence[int], torch.dtype, torch.device]


@dataclass(frozen=True)
class Step:
    number: int = 0
    names: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    clicks: dict[str, Any] | None = None
    """The structure's id, and its `inside` and `outside` points so far. Each had a step, and this is the last."""


class History:
    """The labels lie on the model's device, where a whole scan is compared in a millisecond. None change in place."""

    def __init__(self, folder: Path, form: Callable[[], Form]) -> None:
        self._folder, self._index, self._form = folder, folder / "index.json", form
        index = read_json(self._index) if self._index.exists() else {}
        self._numbers: list[int] = index.get("steps", [])
        self._done: int = index.get("done", 0)
        self.revision: int = index.get("revision", 0)
        """Rises with every change, so that a client can tell whether it has missed one."""
        self.clicked: bool = index.get("clicked", False)
        self._labels: Tensor | None = None
        self._steps: dict[int, Step] = {}

    @property
    def nbytes(self) -> int:
        return 0 if (labels := self._labels) is None else labels.nbytes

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

    def unload(self) -> None:
        self._labels = None
        self._steps.clear()

    def array(self) -> NDArray[Any]:
        """The present labels, to be read only."""
        return self._on(lambda labels: unsigned(on_host(labels, pin=False)))

    def runs(self) -> Runs:
        """From zeros to the present labels."""
        return self._on(Runs.of)

    def before(self, count: int) -> Tensor:
        """The labels without their last steps."""
        return self._on(lambda labels: self._toggled(labels.clone(), count) if count else labels)

    def add(self, new: Tensor, **facts: Any) -> Runs:
        """Take these labels, in Fortran order, as a new step, in place of any that were undone."""
        step, dropped = Step(self.revision + 1, **facts), self._numbers[self._done :]
        runs, placed = self._on(lambda labels: (Runs.of(labels ^ (placed := new.to(labels.device))), placed))
        with replacing(self._file(step.number)) as temporary, temporary.open("wb") as file:
            file.writelines([json.dumps(vars(step)).encode(), b"\n", runs.packed])
        self.clicked |= step.clicks is not None
        self._commit([*self._numbers[: self._done], step.number], self._done + 1, placed)
        for number in dropped:
            self._file(number).unlink(missing_ok=True)
        return runs

    def move(self, forward: bool) -> Runs:
        """Redo or undo one step, if there is one."""
        if not (self.can_redo if forward else self.can_undo):
            return Runs()
        runs = self._runs(self.step(-forward))
        moved = self._on(lambda labels: runs.toggle(labels.clone()))
        self._commit(self._numbers, self._done + (1 if forward else -1), moved)
        return runs

    def _on(self, work: Callable[[Tensor], T]) -> T:
        """The labels come from the disk when they are first needed, and move to the host if the GPU is full."""
        shape, dtype, device = self._form()

        def placed(place: torch.device) -> T:
            if self._labels is None:
                zeros = torch.zeros(*reversed(shape), dtype=dtype, device=place).permute(2, 1, 0)
                self._labels = self._toggled(zeros, self._done)
            self._labels = self._labels.to(place)
            return work(self._labels)

        return attempt(placed, device)

    def _toggled(self, labels: Tensor, count: int) -> Tensor:
        for back in range(count):
            self._runs(self.step(back)).toggle(labels)
        return labels

    def _runs(self, step: Step) -> Runs:
        return Runs(self._file(step.number).read_bytes().partition(b"\n")[2])

    def _commit(self, numbers: list[int], done: int, labels: Tensor) -> None:
        write_json(
            {"steps": numbers, "done": done, "revision": self.revision + 1, "clicked": self.clicked}, self._index
        )
        self._numbers, self._done, self.revision, self._labels = numbers, done, self.revision + 1, labels

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.step"

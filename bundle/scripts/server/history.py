"""A scan's labels on the server, as steps that can be undone and that outlive the process.

A step is the XOR of the labels before and after it, in the box that changed. So one operation both does and undoes it.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import NDArray

from ..common.atomic import replacing, write_json
from .store import read_json

Box = tuple[slice, ...]
NOWHERE: Box = (slice(0, 0),) * 3


@dataclass(frozen=True)
class Step:
    number: int = 0
    spans: list[list[int]] = field(default_factory=lambda: [[0, 0]] * 3)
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
        with self._file(self._numbers[self._done - 1 - back]).open("rb") as file:
            return Step(**json.loads(file.readline()))

    def load(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        if self.labels is None:
            labels = np.zeros(shape, dtype, order="F")
            for back in range(self._done):
                self._toggle(self.step(back), labels)
            self.labels = labels
        return self.labels

    def unload(self) -> None:
        self.labels = self._copy = None

    def before(self, steps: Sequence[Step]) -> NDArray[Any]:
        """The labels without these last steps, until the next call. One array serves, as copying a scan takes long."""
        assert self.labels is not None
        if self._copy is None:
            self._copy = self.labels.copy("F")
        else:
            self._copy[self._stale] = self.labels[self._stale]
        self._stale = hull(step.box for step in steps)
        for step in steps:
            self._toggle(step, self._copy)
        return self._copy

    def _toggle(self, step: Step, labels: NDArray[Any]) -> None:
        packed = self._file(step.number).read_bytes().partition(b"\n")[2]
        target = labels[step.box]
        target ^= np.ndarray(target.shape, labels.dtype, igzip.decompress(packed), order="F")

    def add(self, box: Box, values: NDArray[Any], **facts: Any) -> Box:
        """Put `values` in `box` as a new step, in place of any that were undone. Returns the box that changed."""
        assert self.labels is not None
        difference = self.labels[box] ^ values
        inner = _filled(difference)
        spans = [[outer.start + span.start, outer.start + span.stop] for outer, span in zip(box, inner, strict=True)]
        step, dropped = Step(self.revision + 1, spans, **facts), self._numbers[self._done :]
        with replacing(self._file(step.number)) as temporary:
            temporary.write_bytes(json.dumps(asdict(step)).encode() + b"\n" + pack(difference[inner]))
        self.clicked |= step.clicks is not None
        self._commit([*self._numbers[: self._done], step.number], self._done + 1, step.box)
        self.labels[step.box] = values[inner]
        for number in dropped:
            self._file(number).unlink(missing_ok=True)
        return step.box

    def move(self, forward: bool) -> Box:
        """Redo or undo one step, if there is one. Returns the box that changed."""
        assert self.labels is not None
        if not (self.can_redo if forward else self.can_undo):
            return NOWHERE
        step = self.step(-forward)
        self._commit(self._numbers, self._done + (1 if forward else -1), step.box)
        self._toggle(step, self.labels)
        return step.box

    def _commit(self, numbers: list[int], done: int, changed: Box) -> None:
        write_json(
            {"steps": numbers, "done": done, "revision": self.revision + 1, "clicked": self.clicked}, self._index
        )
        self._numbers, self._done, self.revision = numbers, done, self.revision + 1
        self._stale = hull([self._stale, changed])

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.step"


def pack(values: NDArray[Any]) -> bytes:
    """Gzip of the values in Fortran order."""
    return bytes(igzip.compress(values.ravel("F").data, 1, mtime=0))


def hull(boxes: Iterable[Box]) -> Box:
    real = [box for box in boxes if all(span.stop > span.start for span in box)] or [NOWHERE]
    return tuple(slice(min(s.start for s in spans), max(s.stop for s in spans)) for spans in zip(*real, strict=True))


def _filled(values: NDArray[Any]) -> Box:
    def span(filled: NDArray[Any]) -> slice:
        found = np.flatnonzero(filled)
        return slice(int(found[0]), int(found[-1]) + 1)

    if not (planes := values.max(axis=(0, 1), initial=0)).any():
        return NOWHERE
    columns = values[..., span(planes)].max(axis=2)
    return span(columns.any(axis=1)), span(columns.any(axis=0)), span(planes)

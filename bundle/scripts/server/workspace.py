"""One stored scan and its labels. Hold `lock` for anything that touches the labels."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..anatomy.classes import LIES_INSIDE
from ..anatomy.clicking import find_label, structure_prompt
from ..common.atomic import write_json
from ..common.errors import InputError
from ..outputs.result import Result
from ..runtime.model import Model
from ..runtime.scan import OpenScan
from ..segment.corrections import Base
from ..segment.device import HOST
from ..volumes.read import survey
from .data_folder import read_json
from .history import Form, History
from .runs import Runs
from .uploads import calling

MOST_POINTS = 32
"""Each point costs a window. After this many on one structure, what they made becomes the base for the next ones."""


@dataclass
class Task:
    """A segmentation that runs while its client polls."""

    cancel: threading.Event = field(default_factory=threading.Event)
    outcome: str | None = None
    done: int = 0
    total: int = 0
    error: str | None = None

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")

    def advance(self, done: int, total: int) -> None:
        self.done, self.total = done, total

    @property
    def state(self) -> str:
        return self.outcome or ("cancelled" if self.cancel.is_set() else "running" if self.done else "waiting")


class Workspace:
    def __init__(self, folder: Path, model: Model) -> None:
        self.folder, self.id, self.facts = folder, folder.name, read_json(folder / "scan.json")
        self.upload: Path = folder / self.facts["upload"]
        self.lock = threading.RLock()
        self.history = History(folder / "history", self._form)
        self.task: Task | None = None
        self._model = model
        self._scan: OpenScan | None = None
        self._base: tuple[int, Base] | None = None
        """The labels before the present structure's first point, with the number of that point's step."""

    @property
    def nbytes(self) -> int:
        scan, base = self._scan, self._base
        return (scan.nbytes if scan else 0) + (base[1].labels.nbytes if base else 0) + self.history.nbytes

    @property
    def is_precious(self) -> bool:
        """Whether somebody has worked on its labels."""
        return self.history.clicked or (self.folder / "labels").exists()

    def note(self, **facts: Any) -> None:
        write_json(self.facts | facts, self.folder / "scan.json")
        self.facts = self.facts | facts

    def scan(self) -> OpenScan:
        with self.lock:
            if self._scan is None:
                with calling(self.upload, self.facts["name"]):
                    self._scan = self._model.open(self.upload, name=self.facts["name"], series=self._series())
                volume = self._scan.volume
                grid = {"shape": volume.voxels.shape, "affine": volume.affine.tolist()}
                self.note(**grid, dicom=volume.series is not None, warnings=volume.warnings)
            return self._scan

    def close(self) -> None:
        """Give back its memory. All of it can be had again from the disk."""
        self._scan = self._base = None
        self.history.unload()

    def offer_series(self) -> bool:
        """Note the DICOM volumes that could be meant, and say whether there are several."""
        with calling(self.upload, self.facts["name"]):
            found = self._usable()
        if len(found) > 1:
            self.note(choices=[{"number": s.number, "description": s.description, "summary": s.summary} for s in found])
        return len(found) > 1

    @property
    def dtype(self) -> str:
        return "uint16" if self.facts["ctmr"] else "uint8"

    def add_classes(self, result: Result) -> None:
        """The result's classes replace themselves. Others stay, except where a tumour or the like lies inside them."""
        names, new = dict(self.history.step().names), result.labels
        if names.keys() - result.names.keys():
            labels, kept = self.history.array(), np.arange(max(names) + 1, dtype=self.dtype)
            kept[list(names.keys() & result.names.keys())] = 0
            yields = np.isin(kept, [0, *(outer for inner in result.names for outer in LIES_INSIDE.get(inner, ()))])
            new = np.stack(
                [np.where(yields[old] & (now > 0), now, kept[old]) for old, now in zip(labels.T, new.T, strict=True)]
            ).T
        warnings = [warning for warning in result.warnings if warning not in result.volume.warnings]
        tensor = Base.of(new, self.facts["ctmr"], HOST).labels
        self.history.add(tensor, names=sorted((names | result.names).items()), warnings=warnings)
        self._base = None

    def click(self, structure: int | str, point: Sequence[float], inside: bool) -> Runs:
        """Add a point to the present structure's, or start on another structure."""
        scan, last = self.scan(), self.history.step()
        points: dict[str, list[Any]] = {"inside": [], "outside": []}
        names, count = dict(last.names), 0
        if last.clicks and find_label(structure, names) == last.clicks["structure"]:
            structure = names[last.clicks["structure"]]
            if (so_far := len(last.clicks["inside"] + last.clicks["outside"])) < MOST_POINTS:
                points, count = {side: list(last.clicks[side]) for side in points}, so_far
        points["inside" if inside else "outside"].append(list(point))

        prompt = structure_prompt(points["inside"], points["outside"], structure, dict(self.history.step(count).names))
        assert prompt.clicks is not None
        if prompt.clicks.foreground > np.iinfo(self.dtype).max:
            raise InputError("There is no id left for that structure: the server's labels end at 255.")
        first = self.history.step(count - 1).number if count else self.history.revision + 1
        if self._base is None or self._base[0] != first:
            self._base = first, Base(self.history.before(count))
        labels, warnings = scan.correct_on_device(prompt.clicks, self._base[1])
        return self.history.add(
            labels,
            names=sorted(zip(prompt.class_ids, prompt.names, strict=True)),
            warnings=[*prompt.warnings, *warnings],
            clicks={"structure": prompt.clicks.foreground, **points},
        )

    def _form(self) -> Form:
        dtype = torch.int16 if self.facts["ctmr"] else torch.uint8
        return self.facts.get("shape") or self.scan().shape, dtype, self._model.segmenter().device

    def _series(self) -> Any:
        if "choices" not in self.facts:
            return self.facts.get("series")
        if "choice" not in self.facts:
            raise InputError(f"{self.upload} holds several series. Choose one of them first.")
        return self._usable()[self.facts["choice"]]

    def _usable(self) -> list[Any]:
        found = survey(self.upload, "CT" if self._model.settings.scan.expects_hu else "MR")
        return found.select(None) if found else []

"""One stored scan, with the editor of its labels."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..common.atomic import write_json
from ..common.errors import InputError
from ..editing.editor import Editor
from ..outputs.result import Result
from ..runtime.model import Model
from ..runtime.scan import OpenScan
from ..volumes.dicom.series import Series
from ..volumes.read import survey
from ..volumes.volume import DicomSource
from .data_folder import read_json
from .migration import index_of, open_history
from .series_facts import describe_choices, describe_series
from .uploads import calling

_READ_OTHERWISE = (
    "This release sorts that upload's slices into other volumes than the one that stored it, so its labels would not "
    "fit. Upload it again."
)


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

    @property
    def state(self) -> str:
        """waiting, running, done, cancelled or failed."""
        if self.outcome:
            return self.outcome
        if self.cancel.is_set():
            return "cancelled"
        return "running" if self.done else "waiting"

    def advance(self, done: int, total: int) -> None:
        self.done = done
        self.total = total


class Workspace:
    """A scan's folder, and what is in memory of it. Hold `lock` for anything that touches its labels."""

    def __init__(self, folder: Path, model: Model) -> None:
        self.folder = folder
        self.id = folder.name
        self.facts = read_json(folder / "scan.json")
        self.upload: Path = folder / self.facts["upload"]
        self.lock = threading.RLock()
        self.task: Task | None = None
        self._model = model
        self._scan: OpenScan | None = None
        self._editor: Editor | None = None
        index_of(folder)  # Raises if the history is damaged.

    @property
    def editor(self) -> Editor:
        with self.lock:
            if self._editor is None:
                table = self._model.settings.classes
                self._editor = Editor(self.scan, table, open_history(self.folder, self.facts, table))
            return self._editor

    @property
    def nbytes(self) -> int:
        """The memory that `close` gives back."""
        return sum(part.nbytes for part in (self._scan, self._editor) if part)

    @property
    def is_precious(self) -> bool:
        """Whether somebody has worked on its labels."""
        return index_of(self.folder).edited or (self.folder / "labels").exists()

    def note(self, **facts: Any) -> None:
        """Add to scan.json."""
        write_json(self.facts | facts, self.folder / "scan.json")
        self.facts = self.facts | facts

    def scan(self) -> OpenScan:
        """The open scan, which is read and prepared when it is first needed."""
        with self.lock:
            if self._scan is None:
                name, shape = self.facts["name"], self.facts.get("shape")
                with calling(self.upload, name):
                    scan = self._model.open(self.upload, name=name, series=self._series(), was_accepted=bool(shape))
                if shape and tuple(shape) != scan.shape:
                    raise InputError(_READ_OTHERWISE)
                source = scan.volume.source
                self.note(
                    shape=scan.shape,
                    affine=scan.affine.tolist(),
                    warnings=scan.volume.warnings,
                    dicom=isinstance(source, DicomSource),
                    about=describe_series(source.series, source.tags) if isinstance(source, DicomSource) else None,
                )
                self._scan = scan
            return self._scan

    def result(self) -> Result:
        """The present labels, with the last step's warnings."""
        return replace(self.editor.result(), warnings=self.editor.warnings)

    def close(self) -> None:
        """Give back its memory. All of it can be had again from the disk."""
        self._scan = None
        self._editor = None

    def offer_series(self) -> bool:
        """Note the DICOM volumes that could be meant, and return whether there are several."""
        with calling(self.upload, self.facts["name"]):
            found = self._usable_series()
            if len(found) > 1:
                self.note(choices=describe_choices(self.upload, found))
        return len(found) > 1

    def _series(self) -> Any:
        """What tells the reader which series is meant."""
        if "choices" not in self.facts:
            return self.facts.get("series")
        if "choice" not in self.facts:
            raise InputError(f"{self.upload} holds several series. Choose one of them first.")
        # Another release may list an upload's series otherwise, so the index counts only among those that look alike.
        choices = [(each["number"], each["description"], each["summary"]) for each in self.facts["choices"]]
        chosen = choices[self.facts["choice"]]
        alike = [each for each in self._usable_series() if (each.number, each.description, each.summary) == chosen]
        if len(alike) != choices.count(chosen):
            raise InputError(_READ_OTHERWISE)
        return alike[choices[: self.facts["choice"]].count(chosen)]

    def _usable_series(self) -> list[Series]:
        found = survey(self.upload, "CT" if self._model.settings.scan.expects_hu else "MR")
        return found.select(None) if found else []

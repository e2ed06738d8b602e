"""One stored scan, with the editor of its labels."""

import itertools
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.atomic import write_json
from ..common.errors import InputError, Vista3dError
from ..editing.editor import Editor
from ..outputs.result import Result
from ..runtime.model import Model
from ..runtime.scan import OpenScan
from ..volumes.dicom.series import Series
from ..volumes.read import survey
from ..volumes.volume import DicomSource, Volume
from .data_folder import FORMAT_VERSION, read_json
from .format1_series import find_old_volume
from .migration import index_of, open_history
from .series_facts import describe_choices, describe_series
from .stored_series import has_saved_series, load_series, save_series
from .uploads import renamed_in_errors

_STRIPED = (
    "An earlier release mixed the slices of several passes into this volume, so its labels are probably wrong. They "
    "are kept on that volume, and can be downloaded. Upload the scan again to segment one pass."
)
_OTHER_SLICES = (
    "An earlier release chose this volume's slices, and its labels are kept on them. A new upload would get other "
    "slices, such as the rest of a scan that came in two parts."
)
_OTHER_GEOMETRY = (
    "An earlier release misread this scan's directions or voxel size. Labels from that time are on their voxels, but "
    "may have left and right swapped. Check them, or segment the scan again."
)
_OTHER_GRID = (
    "An earlier release resampled this scan to another number of slices. Its labels are kept on that grid, where "
    "each plane shows the nearest slice. For DICOM outputs, upload the scan again."
)
_SAME_PLACE_MM = 0.5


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
        """The content of scan.json: the scan's name, grid and warnings, and what its protocol stores with it."""
        self.upload: Path = folder / self.facts["upload"]
        self.lock = threading.RLock()
        self.task: Task | None = None
        self._model = model
        self._scan: OpenScan | None = None
        self._editor: Editor | None = None
        index_of(folder)  # Raises if the history is damaged.

    @property
    def editor(self) -> Editor:
        """The editor of its labels, which loads their history when it is first needed."""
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
    def holds_user_work(self) -> bool:
        """Whether somebody has worked on its labels."""
        return index_of(self.folder).edited or (self.folder / "labels").exists()

    @property
    def _notices(self) -> list[str]:
        """The warning, if there is one, that an earlier release read the upload otherwise."""
        return [self.facts["notice"]] if "notice" in self.facts else []

    def update_facts(self, **facts: Any) -> None:
        """Add to `facts`, and write them to scan.json."""
        write_json(self.facts | facts, self.folder / "scan.json")
        self.facts = self.facts | facts

    def scan(self) -> OpenScan:
        """The open scan, which is read and prepared when it is first needed."""
        with self.lock:
            if self._scan is None:
                scan = self._open()
                source = scan.volume.source
                self.update_facts(
                    format_version=FORMAT_VERSION,
                    shape=scan.shape,
                    affine=scan.affine.tolist(),
                    warnings=[*self._notices, *scan.volume.warnings],
                    dicom=isinstance(source, DicomSource),
                    about=describe_series(source.series, source.tags) if isinstance(source, DicomSource) else None,
                )
                self._scan = scan
            return self._scan

    def upgrade(self) -> None:
        """Bring the facts of a scan of format 1 up to date, so that its description has this release's warnings."""
        if "format_version" in self.facts:
            return
        with suppress(Vista3dError):  # Its labels are still served. Whatever needs its voxels reports the error.
            if "shape" in self.facts:
                self.scan()
            else:  # Its series is yet to be chosen, and is then one of this release's.
                self.facts.pop("choice", None)
                self.update_facts(
                    choices=describe_choices(self.upload, self._usable_series()), format_version=FORMAT_VERSION
                )

    def result(self) -> Result:
        """The present labels, with the warnings about them."""
        return replace(self.editor.result(), warnings=(*self._notices, *self.editor.warnings))

    def close(self) -> None:
        """Give back its memory. All of it can be had again from the disk."""
        self._scan = None
        self._editor = None

    def offer_series(self) -> bool:
        """Note the DICOM volumes that could be meant, and return whether there are several."""
        with renamed_in_errors(self.upload, self.facts["name"]):
            found = self._usable_series()
            if len(found) > 1:
                self.update_facts(choices=describe_choices(self.upload, found))
        return len(found) > 1

    def _open(self) -> OpenScan:
        """Read the upload. One that was read before comes on the grid that it had then."""
        name = self.facts["name"]
        shape = self.facts.get("shape")
        with renamed_in_errors(self.upload, name):
            scan = self._model.open(self.upload, name=name, series=self._series(), was_accepted=bool(shape))
        if scan.volume.series is not None and not has_saved_series(self.upload):
            save_series(self.upload, scan.volume.series)
        if not shape:
            return scan
        if tuple(shape) != scan.shape:
            if scan.volume.series is None or tuple(shape[:2]) != scan.shape[:2]:
                raise InputError("The stored file no longer has the size that its labels have. Upload it again.")
            self.update_facts(notice=_OTHER_GRID)
            planes = np.linspace(0, scan.shape[2] - 1, shape[2]).round().astype(int)
            voxels = np.asfortranarray(scan.volume.voxels[..., planes])
            scan = self._model.open(Volume(voxels, np.array(self.facts["affine"]), name, warnings=scan.volume.warnings))
        elif not _is_same_grid(shape, np.array(self.facts["affine"]), scan.affine):
            self.update_facts(notice=_OTHER_GEOMETRY)
        return scan

    def _series(self) -> Series | str | None:
        """What tells the reader which series is meant."""
        if has_saved_series(self.upload):
            return load_series(self.upload)
        if self.facts.get("dicom"):  # It has been read, but by a release that did not save its series.
            old = find_old_volume(self.upload, self.facts, self._modality)
            if not old.is_unchanged:
                self.update_facts(is_striped=old.is_striped, notice=_STRIPED if old.is_striped else _OTHER_SLICES)
            return old.series
        if "choices" not in self.facts:
            return self.facts.get("series")
        if "choice" not in self.facts:
            raise InputError(f"{self.upload} holds several series. Choose one of them first.")
        index: int = self.facts["choice"]
        return self._usable_series()[index]

    @property
    def _modality(self) -> str:
        return "CT" if self._model.settings.scan.expects_hu else "MR"

    def _usable_series(self) -> list[Series]:
        found = survey(self.upload, self._modality)
        return found.select(None) if found else []


def _is_same_grid(shape: Sequence[int], affine: NDArray[np.float64], other: NDArray[np.float64]) -> bool:
    """Whether two affines put every corner of a scan in the same place."""
    corners = np.array(list(itertools.product(*((0, size - 1) for size in shape), [1]))).T
    return bool(np.abs((affine - other) @ corners).max() <= _SAME_PLACE_MM)

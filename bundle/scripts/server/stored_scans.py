"""The scans that the server keeps: finding, adding, deleting and expiring them, and which of them stay in memory."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from ..common.errors import InputError
from ..common.logs import log
from ..common.memory_limit import memory_limit
from ..runtime.model import Model
from .data_folder import DataFolder, last_used, list_scans, mark_used
from .monitoring import shorten_scan_ids, timestamp
from .options import ServerOptions
from .workspace import Workspace

_SECONDS_PER_DAY = 86400
_SMALL_SCAN_BYTES = 10**8
"""A scan that needs no more than this is taken however low --memory is."""


class StoredScans:
    """A workspace for each scan of the data folder. Safe among threads."""

    def __init__(self, model: Model, options: ServerOptions, data: DataFolder) -> None:
        self.model = model
        self.options = options
        self.data = data
        self._lock = threading.Lock()
        self._workspaces: dict[str, Workspace] = {}
        """The workspaces by scan id, from the least to the most recently used."""
        self._damaged: set[str] = set()
        for scan in reversed(list_scans(data.root)):
            if not scan.deleted:
                self._load(scan.id)

    def workspaces(self) -> list[Workspace]:
        with self._lock:
            return list(self._workspaces.values())

    def open_bytes(self) -> int:
        """The memory of all open scans, on the host and the GPU together."""
        return sum(workspace.nbytes for workspace in self.workspaces())

    def find(self, scan_id: str) -> Workspace:
        """Look a scan up, which counts as a use of it."""
        with self._lock:
            workspace = self._workspaces.pop(scan_id, None)
            if workspace is not None:
                self._workspaces[scan_id] = workspace
        if scan_id in self._damaged:
            raise HTTPException(409, "This scan's stored files are damaged. Ask the operator, or upload it again.")
        if workspace is None:
            raise HTTPException(404, "There is no such scan. It may have been deleted; upload it again.")
        mark_used(workspace.folder)
        return workspace

    @contextmanager
    def using(self, workspace: Workspace) -> Iterator[Workspace]:
        """Hold a scan's lock. Afterwards, the least recently used scans close until the rest fit in --memory."""
        with workspace.lock:
            self.find(workspace.id)  # It may have been deleted meanwhile.
            if workspace.facts["ctmr"] != self.model.settings.model.ctmr:
                raise HTTPException(409, "This scan was uploaded for another model. Upload it again.")
            was_read = "shape" in workspace.facts
            try:
                with nullcontext() if was_read else self.within_memory():
                    workspace.upgrade()
                    yield workspace
            finally:
                self._close_others(workspace)

    def within_memory(self) -> AbstractContextManager[None]:
        """The block in which a client's file is first read. It is refused if it alone would exceed --memory."""
        return memory_limit(max(self.options.memory_bytes, _SMALL_SCAN_BYTES))

    def add(self, upload: Path, name: str, choose: bool = False, **facts: Any) -> Workspace:
        """Keep a scan, if it can be read. With `choose`, also if it holds several series to choose from."""
        folder = self.data.add(upload, facts | {"name": name, "ctmr": self.model.settings.model.ctmr})
        try:
            workspace = Workspace(folder, self.model)
            try:
                with self.within_memory():
                    workspace.scan()
            except InputError:
                if not (choose and workspace.offer_series()):
                    raise
        except BaseException:
            self.data.erase(folder)
            raise
        with self._lock:
            self._workspaces[workspace.id] = workspace
        self._close_others(workspace)
        return workspace

    def remove(self, workspace: Workspace, reason: str = "at a client's request", *, for_good: bool = False) -> None:
        """Move a scan to the trash, or erase it, and log that with its `reason`."""
        if workspace.task is not None:
            workspace.task.cancel.set()
        with workspace.lock:
            if workspace.id not in self._workspaces:
                return
            if for_good:
                self.data.erase(workspace.folder)
            else:
                mark_used(workspace.folder.rename(self.data.trash / workspace.id))
            self._drop(workspace)
        _log_scan(workspace.id, f"was {'erased' if for_good else 'moved to the trash'} {reason}")

    def restore(self, scan_id: str) -> Workspace:
        """Take a scan back from the trash. One that is not deleted is returned as it is."""
        with self._lock:
            for folder in self.data.trash.iterdir():
                if folder.name == scan_id:
                    mark_used(folder.rename(self.data.scans / scan_id))
                    self._load(scan_id)
                    _log_scan(scan_id, "was restored")
        return self.find(scan_id)

    def set_aside(self, workspace: Workspace, error: Exception) -> None:
        """Stop serving a scan whose files are damaged. They stay where they are, and never expire."""
        self._note_damage(workspace.id, error)
        self._drop(workspace)

    def expire(self) -> None:
        """Erase the scans that were unused for --keep-days and hold nobody's work, and as old ones in the trash."""
        days = self.options.keep_days
        oldest = time.time() - days * _SECONDS_PER_DAY
        for workspace in self.workspaces():
            with workspace.lock:
                is_idle = workspace.id in self._workspaces and not (workspace.task and workspace.task.active)
                try:
                    if is_idle and last_used(workspace.folder) < oldest and not workspace.holds_user_work:
                        self.remove(workspace, f"after {days:g} days without use", for_good=True)
                except Exception as error:
                    self.set_aside(workspace, error)
        for folder in list(self.data.trash.iterdir()):
            with self._lock:
                if folder.exists() and last_used(folder) < oldest:
                    self.data.erase(folder)
                    _log_scan(folder.name, f"was erased after {days:g} days in the trash")

    def _load(self, scan_id: str) -> None:
        try:
            workspace = Workspace(self.data.scans / scan_id, self.model)
            if not ({"name", "ctmr", "created"} <= workspace.facts.keys() and workspace.upload.is_file()):
                raise ValueError("Its upload, or a part of its scan.json, is missing.")
        except KeyError as error:
            self._note_damage(scan_id, ValueError(f"Its scan.json lacks {error}."))
        except Exception as error:  # However one scan is damaged, the others are served.
            self._note_damage(scan_id, error)
        else:
            self._workspaces[scan_id] = workspace

    def _note_damage(self, scan_id: str, error: Exception) -> None:
        self._damaged.add(scan_id)
        log.warning("%s", shorten_scan_ids(f"The scan in {self.data.scans / scan_id} is set aside as damaged: {error}"))

    def _drop(self, workspace: Workspace) -> None:
        with self._lock:
            self._workspaces.pop(workspace.id, None)
        workspace.close()

    def _close_others(self, latest: Workspace) -> None:
        excess = self.open_bytes() - self.options.memory_bytes
        for workspace in self.workspaces():
            if excess > 0 and workspace is not latest and workspace.nbytes and workspace.lock.acquire(blocking=False):
                excess -= workspace.nbytes
                workspace.close()
                workspace.lock.release()


def _log_scan(scan_id: str, event: str) -> None:
    log.info("%s Scan %s %s.", timestamp(), shorten_scan_ids(scan_id), event)

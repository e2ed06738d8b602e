"""The server's data folder. Whatever appears in it is whole, so a kill loses only the request that was under way.

format.json              {"format_version": 2}
scans/ID/scan.json       the scan's name, its series, and what its protocol needs. Its mtime is the scan's last use
scans/ID/upload*         the scan as it was sent
scans/ID/slices.json     for DICOM, which of the upload's slices are the scan
scans/ID/edits/          the labels made on the page or through /api, step by step
scans/ID/labels/         what MONAI Label's clients saved
trash/ID/                scans that a user has deleted, and can still restore
names/                   for each image id that MONAI Label's clients have ever used, a digest of its voxels
tmp/                     requests under way
"""

import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from ..common.atomic import write_json
from ..common.errors import InputError, ResourceError

FORMAT_VERSION = 2
"""The version of the layout above.

Format 1 has no trash/, names/ or slices.json, and keeps the steps in history/. A scan is converted on first use.
"""
_PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600


class ScanFolder(NamedTuple):
    """A scan's folder, as `list_scans` finds it."""

    id: str
    facts: dict[str, Any]
    """The content of its scan.json, or nothing if that file is damaged."""
    last_used: float
    deleted: bool


class DataFolder:
    """A data folder, locked for one server and closed to other accounts."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.scans = root / "scans"
        self.trash = root / "trash"
        self.names = root / "names"
        self._temporary = root / "tmp"
        root.mkdir(mode=_PRIVATE_FOLDER, parents=True, exist_ok=True)
        version = _check_format(root)
        with suppress(PermissionError):  # A container's volume may be root's. The folders in it are ours.
            root.chmod(_PRIVATE_FOLDER)
        self._lock = FileLock(root / ".lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise ResourceError(f"Another server is using {root}. Stop it, or give another --data-dir.") from None
        shutil.rmtree(self._temporary, ignore_errors=True)
        for folder in (self.scans, self.trash, self.names, self._temporary):
            folder.mkdir(mode=_PRIVATE_FOLDER, exist_ok=True)
            folder.chmod(_PRIVATE_FOLDER)
        if version != FORMAT_VERSION:  # An older server would show stale labels, and so must refuse the folder.
            write_json({"format_version": FORMAT_VERSION}, root / "format.json")

    def close(self) -> None:
        self._lock.release()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder, which is deleted afterwards."""
        folder = Path(tempfile.mkdtemp(dir=self._temporary))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def add(self, upload: Path, facts: dict[str, Any]) -> Path:
        """Move an upload into a new scan's folder. Its name, which cannot be guessed, is the scan's secret id."""
        with self.scratch() as scratch:
            staged = scratch / "scan"
            staged.mkdir(mode=_PRIVATE_FOLDER)
            upload.rename(staged / upload.name).chmod(_PRIVATE_FILE)
            own_facts = {"upload": upload.name, "created": time.time(), "format_version": FORMAT_VERSION}
            write_json(facts | own_facts, staged / "scan.json")
            return staged.rename(self.scans / secrets.token_hex(16))

    def erase(self, folder: Path) -> None:
        """Delete a scan's folder for good. This works on a full disk too."""
        shutil.rmtree(folder.rename(self._temporary / folder.name), ignore_errors=True)


def list_scans(root: Path) -> list[ScanFolder]:
    """Every scan of a data folder, the trash included, last used first. A server may be running on the folder."""
    scans = []
    for folder in (*root.glob("scans/*/"), *root.glob("trash/*/")):
        with suppress(FileNotFoundError):  # The server has just moved it.
            try:
                facts = read_json(folder / "scan.json")
            except (ResourceError, OSError):
                facts = {}
            scans.append(ScanFolder(folder.name, facts, last_used(folder), folder.parent.name == "trash"))
    return sorted(scans, key=lambda scan: -scan.last_used)


def last_used(folder: Path) -> float:
    """When the scan in this folder was last used, in seconds since the epoch."""
    facts = folder / "scan.json"
    return (facts if facts.exists() else folder).stat().st_mtime


def mark_used(folder: Path) -> None:
    with suppress(FileNotFoundError):  # Another request has just deleted it.
        os.utime(folder / "scan.json")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ResourceError(f"{path} is damaged. Restore it from a backup, or move its folder away.") from error


def _check_format(root: Path) -> int:
    """Return a folder's format, after marking it if it is empty. Refuse other files, or a later format."""
    marker = root / "format.json"
    if not marker.exists():
        if any(not file.name.startswith(".") and file.name != "lost+found" for file in root.iterdir()):
            raise InputError(f"{root} holds other files. Give --data-dir a new or an empty folder.")
        write_json({"format_version": FORMAT_VERSION}, marker)
    version = read_json(marker).get("format_version")
    if version not in (1, FORMAT_VERSION):
        raise InputError(
            f"{root} has format {version}, and this version reads up to {FORMAT_VERSION}. Give another --data-dir."
        )
    return int(version)

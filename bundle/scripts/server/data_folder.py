"""The data folder. Whatever appears in it is whole, so a kill loses only the request that was under way.

format.json              {"format_version": 1}
scans/ID/scan.json       the scan's name, its series, and what the protocol that brought it needs
scans/ID/upload*         the scan as it was sent
scans/ID/history/        the labels made on the page or through /api, step by step
scans/ID/labels/         what MONAI Label's clients saved
tmp/                     requests under way
"""

import json
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..common.atomic import write_json
from ..common.errors import InputError, ResourceError

FORMAT_VERSION = 1


class DataFolder:
    def __init__(self, root: Path) -> None:
        self.root, self._scans, self._temporary = root, root / "scans", root / "tmp"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker = root / "format.json"
        if not marker.exists():
            if any(not file.name.startswith(".") and file.name != "lost+found" for file in root.iterdir()):
                raise InputError(f"{root} holds other files. Give --data-dir a new or an empty folder.")
            write_json({"format_version": FORMAT_VERSION}, marker)
        if (version := read_json(marker).get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{root} has format {version}, and this version reads {FORMAT_VERSION}. Give another --data-dir."
            )
        self._lock = FileLock(root / ".lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise ResourceError(f"Another server is using {root}. Stop it, or give another --data-dir.") from None
        shutil.rmtree(self._temporary, ignore_errors=True)
        for folder in (self._scans, self._temporary):
            folder.mkdir(exist_ok=True)

    def close(self) -> None:
        self._lock.release()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self._temporary))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def folders(self) -> list[Path]:
        return [file.parent for file in self._scans.glob("*/scan.json")]

    def add(self, upload: Path, facts: dict[str, Any]) -> Path:
        """Take over an upload. The new folder's name cannot be guessed, and is all that its owner needs."""
        with self.scratch() as scratch:
            (staged := scratch / "scan").mkdir()
            upload.rename(staged / upload.name)
            write_json(facts | {"upload": upload.name, "created": time.time()}, staged / "scan.json")
            return staged.rename(self._scans / secrets.token_hex(16))

    def remove(self, folder: Path) -> None:
        with self.scratch() as scratch:
            folder.rename(scratch / "removed")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ResourceError(f"{path} is damaged. Restore it from a backup, or move its folder away.") from error

"""A checkpoint's bytes, copied out of reach of whoever may overwrite the file. Imports no torch."""

import hashlib
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from ..common.background import in_background
from ..common.errors import ResourceError
from ..common.identity import Snapshot
from .huge_pages import reserve_huge_pages

# Large, because the copying thread waits for the GIL after each chunk while torch is imported.
_CHUNK_BYTES = 1 << 27


class Checkpoint:
    """A private copy of a checkpoint file. The tensors and the hash both come from the copy, so they always agree.

    Copying and hashing start at once, in the background. On Linux the copy lies in memory, where the tensors share it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._snapshot = Snapshot.of([path])
        except OSError as error:
            raise _unreadable(path, error) from error
        self._copied = in_background(self._copy)
        self.sha256 = in_background(self._hash)

    def is_current(self) -> bool:
        """Whether the file is still as it was when it was copied."""
        return self._snapshot.is_current()

    def copy_path(self) -> Path:
        """Wait for the copy, and return a path by which this process can open it while this object lives."""
        return self._copied.result()

    def _copy(self) -> Path:
        try:
            if sys.platform == "linux":
                copy = self._copy_to_memory()
            else:
                copy = self._copy_to_disk()
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if not self.is_current():
            raise ResourceError(f"The checkpoint {self.path} changed while it was loading. Try again.")
        return copy

    def _copy_to_memory(self) -> Path:
        descriptor = os.memfd_create("checkpoint")
        weakref.finalize(self, os.close, descriptor).atexit = False
        with self.path.open("rb") as source:
            reserve_huge_pages(descriptor, os.fstat(source.fileno()).st_size)
            while os.sendfile(descriptor, source.fileno(), None, _CHUNK_BYTES):
                pass
        return Path(f"/proc/self/fd/{descriptor}")

    def _copy_to_disk(self) -> Path:
        folder = tempfile.mkdtemp(prefix="vista3d-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(shutil.copyfile(self.path, Path(folder, "checkpoint")))

    def _hash(self) -> str:
        digest = hashlib.sha256()
        # An empty file cannot be mapped.
        with (
            self.copy_path().open("rb") as file,
            suppress(ValueError),
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            digest.update(content)
        return digest.hexdigest()


def _unreadable(path: Path, error: OSError) -> ResourceError:
    return ResourceError(f"Cannot read the checkpoint {path}: {error.strerror or error}.")

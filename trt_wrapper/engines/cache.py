"""The cache folder. An entry is one file: checksum, header length, JSON header, payload."""

import json
import logging
import mmap
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import platformdirs
import xxhash

log = logging.getLogger("trt_wrapper")
_CHECKSUM_END = 16  # bytes from the start of a file
_LENGTH_END = 24
_PAYLOAD_ALIGNMENT = 256
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(engine|failed|kernels|timings|graph|latest|steps|lock)(\.\w+\.partial)?")


class Entry(NamedTuple):
    """One file of the cache."""

    header: dict[str, Any]
    payload: memoryview


class Cache:
    """A folder of checksummed entries, which processes may share."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder = platformdirs.user_cache_path("trt_wrapper") if folder is None else Path(folder).expanduser()

    def files(self, *suffixes: str) -> list[Path]:
        """The cache's own files, of these kinds or of all."""
        ours = [path for path in sorted(self.folder.glob("*")) if _FILE_NAME.fullmatch(path.name)]
        return [path for path in ours if not suffixes or path.suffix in suffixes]

    def mark_used(self, name: str) -> None:
        """Give the entry today's date, by which pruning goes."""
        with suppress(OSError):
            os.utime(self.folder / name)

    def read(self, name: str) -> Entry | None:
        """The entry, mapped and not copied; None if it is missing or damaged."""
        try:
            with (self.folder / name).open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # an empty file cannot be mapped
            return None
        if data[:_CHECKSUM_END] != _checksum(name, data[_CHECKSUM_END:]):
            log.info("Ignoring the damaged cache entry %s.", self.folder / name)
            return None
        start = _LENGTH_END + int.from_bytes(data[_CHECKSUM_END:_LENGTH_END], "little")
        return Entry(json.loads(bytes(data[_LENGTH_END:start])), data[start:])

    def write(self, name: str, header: dict[str, Any], payload: bytes | memoryview = b"") -> None:
        """Store an entry atomically. A folder that refuses it costs a warning."""
        text = json.dumps(header).encode()
        text += b" " * (-(_LENGTH_END + len(text)) % _PAYLOAD_ALIGNMENT)
        parts = len(text).to_bytes(8, "little"), text, payload
        partial = self.folder / f"{name}.{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as file:
                file.writelines((_checksum(name, *parts), *parts))
            partial.replace(self.folder / name)
        except OSError as error:
            log.warning(
                "Cannot write to the engine cache %s (%s), so the next start will build again. "
                "Free some space there, or choose another cache_dir.",
                self.folder,
                error.strerror,
            )
        finally:
            with suppress(OSError):
                partial.unlink()

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Be the only builder of this key. The system releases the lock when its holder dies."""
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # where nothing can be shared, there is nobody to wait for
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.folder / f"{key}.lock"))
                for leftover in self.folder.glob(f"{key}.*.partial"):
                    leftover.unlink()
            yield


def _checksum(name: str, *parts: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(name.encode())  # so an entry under another's name counts as damaged
    for part in parts:
        digest.update(part)
    return digest.digest()

"""Keeps runs that would mix their results out of one output folder. Runs of the same job may share it."""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from ..common.errors import ResourceError


@contextmanager
def claiming(folder: Path, job: object) -> Iterator[None]:
    """Each run locks a file named after its job. The system lifts the lock when a run ends, however it does."""
    name = f".running-{xxhash.xxh64_hexdigest(json.dumps(job).encode())}"
    own = folder / f"{name}-{secrets.token_hex(8)}.lock"
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(own.unlink, missing_ok=True)
            stack.enter_context(FileLock(own))
        except OSError as error:
            raise ResourceError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from error
        for other in set(folder.glob(".running-*.lock")) - {own}:
            if _is_held(other) and not other.name.startswith(name):
                raise ResourceError(
                    f"Another run, with other classes, settings or weights, is writing to {folder}. "
                    "Wait for it to end, or choose another folder."
                )
        yield


def _is_held(lock: Path) -> bool:
    """Clears away the file of a run that was killed."""
    try:
        with FileLock(lock, timeout=0), suppress(OSError):
            lock.unlink()
    except (Timeout, PermissionError):
        return True
    return False

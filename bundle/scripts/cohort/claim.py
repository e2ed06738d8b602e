"""Keep runs that would mix their results out of one output folder. Runs of the same job may share it."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..common.access import Access
from ..common.errors import ResourceError
from ..common.urls import Url


@contextmanager
def claiming(folder: Path, job_digest: str, access: Access) -> Iterator[None]:
    """Create the output folder and lock a file in it that is named after the job. Refuses if another job has one.

    The system lifts the lock when a run ends, however it does. Object storage has no locks, so there this only shows
    that the folder can be written.
    """
    name = f".running-{job_digest}"
    own = folder / f"{name}-{secrets.token_hex(8)}.lock"
    if isinstance(own, Url):
        _check_writable(own)
        yield
        return
    with ExitStack() as stack:
        try:
            access.make_folders(folder)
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


def _check_writable(probe: Url) -> None:
    try:
        probe.write_bytes(b"")
        probe.unlink()
    except OSError as error:
        raise ResourceError(
            f"Cannot write in {probe.parent}: {error.strerror}. Check the bucket's name and your credentials."
        ) from error


def _is_held(lock: Path) -> bool:
    """Whether a running process holds a lock file. One that a killed run left is deleted."""
    try:
        with FileLock(lock, timeout=0), suppress(OSError):
            lock.unlink()
    except (Timeout, PermissionError):
        return True
    return False

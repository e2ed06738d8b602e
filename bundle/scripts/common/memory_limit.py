"""A limit on the memory that one scan may need. The server sets it, because a tiny file can describe a huge scan."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .errors import InputError

_limit: ContextVar[int | None] = ContextVar("memory limit", default=None)


class TooLargeError(InputError):
    """A scan would need more memory than the limit allows."""


@contextmanager
def memory_limit(nbytes: int) -> Iterator[None]:
    """Within this block, refuse a scan that needs more than `nbytes`, before that memory is taken."""
    token = _limit.set(nbytes)
    try:
        yield
    finally:
        _limit.reset(token)


def check_memory(scan: object, needed_bytes: int, purpose: str) -> None:
    """Raise if a limit is in force and `needed_bytes` is above it. `purpose` says what they are for."""
    limit = _limit.get()
    if limit is not None and needed_bytes > limit:
        raise TooLargeError(
            f"{scan} would need {needed_bytes / 1e9:.3g} GB for {purpose}, and the server allows {limit / 1e9:.3g} GB. "
            "Check the file's size and voxel size. If they are right, crop it, or ask the operator to raise --memory."
        )

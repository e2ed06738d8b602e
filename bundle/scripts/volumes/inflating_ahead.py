"""Inflate a `.nii.gz` while the reader's libraries are still being imported. Imports neither NumPy nor nibabel."""

import gzip
import io
import math
import mmap
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from ..common.background import in_background
from ..common.identity import Snapshot
from .parallel_gzip import fill_in_parallel

MAX_BYTES = 1 << 30
"""A larger scan is left to the reader, which checks the header before it takes any memory."""
_SIZE_FIELDS = struct.Struct("<42x 3h 24x h 34x f")
"""The three lengths, `bitpix` and `vox_offset` of a little-endian NIfTI-1 header.

Any other header gives nonsense, which does not match the length in the gzip trailer, or what the reader asks for.
"""


class _Inflated(NamedTuple):
    snapshot: Snapshot
    offset: int
    content: mmap.mmap


_waiting: ContextVar[dict[Path, Future[_Inflated | None]]] = ContextVar("inflating ahead")


@contextmanager
def inflating_ahead(path: Path) -> Iterator[None]:
    """Inflate the voxels at `path` in the background, for a reader within this block. Any fault is left to that one."""
    token = _waiting.set({path: in_background(lambda: _inflate(path))})
    try:
        yield
    finally:
        _waiting.reset(token)


def take_inflated(path: Path, offset: int, size: int) -> mmap.mmap | None:
    """The `size` bytes from `offset` on, if they were inflated ahead and the file has not changed. They go out once."""
    inflating = _waiting.get({}).pop(path, None)
    inflated = inflating.result() if inflating else None
    if inflated is None or (inflated.offset, len(inflated.content)) != (offset, size):
        return None
    return inflated.content if inflated.snapshot.is_current() else None


def _inflate(path: Path) -> _Inflated | None:
    """The voxels' bytes, once the stream's checksum has passed. None for a file that is not the plain, large kind."""
    with suppress(OSError, EOFError, ValueError, OverflowError, struct.error, zlib.error):
        if not path.name.lower().endswith(".nii.gz") or not path.is_file():
            return None
        snapshot = Snapshot.of([path])
        with gzip.open(path) as stream:
            *shape, bits, offset = _SIZE_FIELDS.unpack(stream.read(_SIZE_FIELDS.size))
        size = math.prod(shape) * bits // 8
        if not 0 < size <= size + offset <= MAX_BYTES:
            return None
        content = _blank_memory(size)

        def fill(stream: io.BufferedIOBase) -> None:
            if stream.readinto(content) != size:
                raise EOFError

        if fill_in_parallel(path, int(offset), size, fill):
            return _Inflated(snapshot, int(offset), content)
    return None


def _blank_memory(size: int) -> mmap.mmap:
    """Memory as NumPy would take it for a large array: private, and in huge pages where there are any."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory

"""Inflate a `.nii.gz` while the reader's libraries are still being imported. Imports neither NumPy nor nibabel.

A child process does it. In a thread, rapidgzip and the imports would hold each other up over the GIL.
"""

import gzip
import importlib.util
import math
import mmap
import os
import socket
import struct
import subprocess
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from ..common.background import in_background
from ..common.identity import Snapshot
from .parallel_gzip import suits_parallel, thread_count

MAX_BYTES = 1 << 30
"""A larger scan is left to the reader, which checks the header before it takes any memory."""
_SIZE_FIELDS = struct.Struct("<42x 3h 24x h 34x f")
"""The three lengths, `bitpix` and `vox_offset` of a little-endian NIfTI-1 header.

Any other header gives nonsense, which does not match the length in the gzip trailer, or what the reader asks for.
"""
_SOCKET_BYTES = 4 << 20
"""How far the child may get ahead of the thread that receives."""
_INFLATER = Path(__file__).with_name("inflater.py")


class _Inflating(NamedTuple):
    snapshot: Snapshot
    offset: int
    size: int
    content: Future[memoryview | None]
    """The voxels' bytes, once the stream's checksum has passed. None if the child fails."""


_waiting: ContextVar[dict[Path, _Inflating]] = ContextVar("inflating ahead")


@contextmanager
def inflating_ahead(path: Path) -> Iterator[None]:
    """Inflate the voxels at `path` in the background, for a reader within this block. Any fault is left to that one."""
    with ExitStack() as stack:
        with suppress(OSError, EOFError, ValueError, OverflowError, struct.error, zlib.error):
            token = _waiting.set(_start(path, stack))
            stack.callback(_waiting.reset, token)
        yield


def take_inflated(path: Path, offset: int, size: int) -> memoryview | None:
    """The `size` bytes from `offset` on, if they were inflated ahead and the file has not changed. They go out once."""
    inflating = _waiting.get({}).pop(path, None)
    if inflating is None or (inflating.offset, inflating.size) != (offset, size):
        return None
    content = inflating.content.result()
    return content if inflating.snapshot.is_current() else None


def _start(path: Path, stack: ExitStack) -> dict[Path, _Inflating]:
    """Start the child, which `stack` ends, if the file is of the plain, large kind."""
    rapidgzip = importlib.util.find_spec("rapidgzip")
    is_nifti = path.name.lower().endswith(".nii.gz") and path.is_file()
    if not (is_nifti and rapidgzip and rapidgzip.origin and os.name == "posix"):
        return {}
    snapshot = Snapshot.of([path])
    offset, size = _voxel_span(path)
    if not 0 < size <= size + offset <= MAX_BYTES or not suits_parallel(path, offset + size):
        return {}

    # Without the user's settings (-I) and site-packages (-S), Python starts sooner, but must be told where to import.
    arguments = (_INFLATER, Path(rapidgzip.origin).parent, thread_count(), offset, size)
    command = [sys.executable, "-I", "-S", *map(str, arguments)]
    ours, theirs = socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    with theirs, path.open("rb") as file:
        child = subprocess.Popen(command, stdin=file, stdout=theirs.fileno(), stderr=subprocess.DEVNULL)
    stack.callback(child.wait)
    stack.callback(child.kill)
    return {path: _Inflating(snapshot, offset, size, in_background(lambda: _receive(ours, size)))}


def _voxel_span(path: Path) -> tuple[int, int]:
    """The offset and the size in bytes of the voxels, as the header has them."""
    with gzip.open(path) as stream:
        *shape, bits, offset = _SIZE_FIELDS.unpack(stream.read(_SIZE_FIELDS.size))
    return int(offset), math.prod(shape) * bits // 8


def _receive(channel: socket.socket, size: int) -> memoryview | None:
    """The child's `size` bytes, if its closing byte follows. Unlike a pipe, a socket gives them all in one call."""
    with channel, suppress(OSError):
        content = _blank_memory(size + 1)
        if channel.recv_into(content, 0, socket.MSG_WAITALL) == size + 1:
            return memoryview(content)[:size]
    return None


def _blank_memory(size: int) -> mmap.mmap:
    """Memory as NumPy would take it for a large array: private, and in huge pages where there are any."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory

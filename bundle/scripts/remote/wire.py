"""The bytes that `--server` sends, in both directions. All numbers are little-endian.

    message = size (uint32), that many bytes of JSON, then the slabs of each array in turn
    JSON    = an object. Its field `arrays` lists each array's `shape` (X, Y, Z) and `dtype`
    slab    = size (uint32), then that many bytes of raw deflate; or 0, then the slab as it is

An array's bytes, with X running fastest, are cut into slabs of `SLAB_BYTES`; the last may be shorter. Slabs are
compressed apart from each other, so that several threads can work on one array while it is being sent. What is
deflated is the first byte of every value, then the second of every value, and so on: for a CT, that is a fifth smaller
than the plain order, and quicker.
"""

import json
import math
import os
import struct
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from ..common.errors import InputError

PROTOCOL = 1
"""The protocol's version. Raise it whenever a client and a server of different releases could misread each other."""
MEDIA_TYPE = "application/x-vista3d"
SLAB_BYTES = 1 << 21
"""A slab's size: large enough to be worth handing to a thread, and small enough that a scan keeps eight busy."""

_FAST_BYTES_PER_SECOND = 500e6
"""The rate from which compressing costs more than it saves."""
_PAUSE_SECONDS = 0.05
"""How far a fast link may fall behind that rate, as it does while the server starts the first windows."""
_SIZE = struct.Struct("<I")
_MAX_JSON_BYTES = 1 << 20
_DTYPES = {"uint8": "u1", "uint16": "<u2", "int16": "<i2", "float32": "<f4"}
_RAW_DEFLATE = -15  # zlib's `wbits` for a stream with no header.
_threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "vista3d-wire")


class WireError(InputError):
    """The bytes are not a message."""


@dataclass(frozen=True, eq=False)
class Message:
    """Fields that JSON can hold, and the (X, Y, Z) arrays that they refer to by index."""

    fields: Mapping[str, Any]
    arrays: Sequence[NDArray[Any]] = ()


def encode(message: Message, *, wait: bool = True) -> Iterator[bytes | memoryview]:
    """Yield the pieces of a message.

    Without `wait`, compressing begins only once the link proves slow, and from the last slab. A slab that no thread
    has begun when its turn comes goes as it is. So a slow link gets nearly all of them compressed, and a fast one none.
    """
    listed = [{"shape": array.shape, "dtype": array.dtype.name} for array in message.arrays]
    text = json.dumps({**message.fields, "arrays": listed}).encode()
    yield _SIZE.pack(len(text)) + text

    stored = (np.asarray(array, _DTYPES[array.dtype.name], order="F") for array in message.arrays)
    slabs = [slab for array in stored for slab in _slabs(array)]
    compressed = _start_deflating(slabs, range(len(slabs))) if wait else {}
    due = time.monotonic() + _PAUSE_SECONDS  # When a fast link would reach the next slab, at the latest.
    try:
        for index, slab in enumerate(slabs):
            if not compressed and time.monotonic() > due:
                compressed = _start_deflating(slabs, reversed(range(index, len(slabs))))
            due += slab.nbytes / _FAST_BYTES_PER_SECOND
            future = compressed.pop(index, None)
            if future is None or (not wait and future.cancel()) or len(future.result()) >= slab.nbytes:
                yield _SIZE.pack(0)
                yield _bytes_of(slab)
            else:
                yield _SIZE.pack(len(future.result())) + future.result()
    finally:
        for future in compressed.values():
            future.cancel()


class Decoder:
    """Reads one message. Uncompressed slabs go straight into their arrays.

    Write the next bytes into `space`, and say with `advance` how many they were, until `space` is empty. Then call
    `finish`. A message whose arrays would take more than `max_bytes` is refused before any is allocated, and the
    refusal names the server's `option` that sets this limit.
    """

    def __init__(self, max_bytes: float = math.inf, option: str = "--memory") -> None:
        self._max_bytes = max_bytes
        self._option = option
        self._fields: dict[str, Any] = {}
        self._arrays: list[NDArray[Any]] = []
        self._inflating: dict[int, Future[None]] = {}  # By the number of bytes before the slab.
        self.nbytes = 0
        """How many bytes of the arrays have arrived."""
        self._spaces = self._read()
        self.space = next(self._spaces)

    def advance(self, count: int) -> None:
        self.space = self.space[count:]
        if not self.space:
            self.space = next(self._spaces, memoryview(b""))

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes, where they cannot be read straight into `space`."""
        rest = memoryview(chunk)
        while rest:
            if not self.space:
                raise WireError("There are bytes after the end of the message.")
            count = min(len(rest), len(self.space))
            self.space[:count] = rest[:count]
            rest = rest[count:]
            self.advance(count)

    def finish(self) -> Message:
        """Wait for the last slabs to be inflated, and return the message."""
        if self.space:
            raise WireError("The message is cut short.")
        for future in self._inflating.values():
            future.result()
        return Message(self._fields, self._arrays)

    def peek(self) -> tuple[Message, int]:
        """The message so far, and how many bytes at the start of its arrays are set."""
        inflating = (start for start, future in self._inflating.items() if not future.done())
        return Message(self._fields, self._arrays), next(inflating, self.nbytes)

    def _read(self) -> Iterator[memoryview]:
        """Yield each buffer that is to be filled next."""
        size = yield from _read_size(_MAX_JSON_BYTES)
        text = bytearray(size)
        if size:
            yield memoryview(text)
        self._allocate(text)
        for slab in (slab for array in self._arrays for slab in _slabs(array)):
            size = yield from _read_size(slab.nbytes)
            if size:
                deflated = bytearray(size)
                yield memoryview(deflated)
                self._inflating[self.nbytes] = _threads.submit(_inflate, deflated, slab)
            else:
                yield _bytes_of(slab)
            self.nbytes += slab.nbytes

    def _allocate(self, text: bytearray) -> None:
        try:
            self._fields = dict(json.loads(text))
            forms = [(array["shape"], np.dtype(_DTYPES[array["dtype"]])) for array in self._fields.pop("arrays")]
            if not all(len(shape) == 3 and all(type(n) is int and n >= 0 for n in shape) for shape, _ in forms):
                raise ValueError("an array's shape is not three sizes")
            total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
            if total > self._max_bytes:
                raise WireError(
                    f"The scan takes {total / 1e9:.3g} GB, above the server's limit of {self._max_bytes / 1e9:.3g} GB. "
                    f"Crop it, or start the server with a higher {self._option}."
                )
            self._arrays = [np.empty(shape, dtype, order="F") for shape, dtype in forms]
        except (ValueError, LookupError, TypeError, RecursionError, OverflowError) as error:
            raise WireError(f"The message has no valid header ({str(error)[:80]}).") from error


def _read_size(limit: int) -> Generator[memoryview, None, int]:
    buffer = bytearray(_SIZE.size)
    yield memoryview(buffer)
    (size,) = _SIZE.unpack(buffer)
    if size > limit:
        raise WireError(f"A part of the message claims {size} bytes, where at most {limit} can stand.")
    return int(size)


def _slabs(array: NDArray[Any]) -> list[NDArray[np.uint8]]:
    """Cut an array in Fortran order into slabs. Each is a view, with one row of bytes for each value."""
    content = array.reshape(-1, order="F").view(np.uint8).reshape(-1, array.itemsize)
    step = SLAB_BYTES // array.itemsize
    return [content[start : start + step] for start in range(0, len(content), step)]


def _bytes_of(slab: NDArray[np.uint8]) -> memoryview:
    return slab.reshape(-1).data


def _start_deflating(slabs: Sequence[NDArray[np.uint8]], order: Iterable[int]) -> dict[int, Future[bytes]]:
    return {index: _threads.submit(_deflate, slabs[index]) for index in order}


def _deflate(slab: NDArray[np.uint8]) -> bytes:
    return isal_zlib.compress(slab.T.ravel().data, 1, _RAW_DEFLATE)


def _inflate(deflated: bytearray, slab: NDArray[np.uint8]) -> None:
    inflater = isal_zlib.decompressobj(_RAW_DEFLATE)
    try:
        content = inflater.decompress(deflated, slab.nbytes + 1)
    except isal_zlib.error as error:  # type: ignore[misc]  # Its stub calls the class an instance.
        raise WireError("A slab of the message is damaged.") from error
    if len(content) != slab.nbytes or not inflater.eof:
        raise WireError("A slab of the message has the wrong size.")
    planes = np.frombuffer(content, np.uint8).reshape(slab.T.shape)
    for column, plane in zip(slab.T, planes, strict=True):  # One at a time, NumPy copies them in long loops.
        column[:] = plane

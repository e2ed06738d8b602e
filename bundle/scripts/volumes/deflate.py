"""Compress data in pieces, on any threads, into one gzip or zlib stream. The same pieces give the same bytes."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from isal import isal_zlib

_GZIP_HEADER = bytes.fromhex("1f8b 08 00 00000000 04 ff")  # deflate, no flags, no time, fastest level, unknown system
_ZLIB_HEADER = bytes.fromhex("78 01")  # deflate, fastest level
_LAST_BLOCK = bytes.fromhex("0300")  # empty
_HISTORY_BYTES = 8


class Piece(NamedTuple):
    """Compressed data, with the CRC-32 and the length that it had before."""

    blocks: bytes
    checksum: int
    size: int


def deflate(data: bytes | memoryview) -> Piece:
    """Compress one piece of a gzip member."""
    return Piece(_blocks(data), isal_zlib.crc32(data), memoryview(data).nbytes)


def gzip_member(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Yield the pieces as one gzip member."""
    checksum = size = 0
    yield _GZIP_HEADER
    for piece in pieces:
        yield piece.blocks
        checksum = isal_zlib.crc32_combine(checksum, piece.checksum, piece.size)
        size += piece.size
    yield _LAST_BLOCK + struct.pack("<II", checksum, size % 2**32)


def zlib_stream(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Yield the chunks as one zlib stream."""
    checksum = isal_zlib.adler32(b"")
    yield _ZLIB_HEADER
    for chunk in chunks:
        yield _blocks(chunk)
        checksum = isal_zlib.adler32(chunk, checksum)
    yield _LAST_BLOCK + struct.pack(">I", checksum)


def _blocks(data: bytes | memoryview) -> bytes:
    """Compress `data` into deflate blocks that refer to nothing before them.

    A compressor's history is the earlier bytes that it may refer to. If isal starts with none, its output varies with
    where it lies in memory, about once in 8,000 times. So the first bytes are stored as they are, and are its history.
    """
    content = memoryview(data).cast("B")
    history = bytes(content[:_HISTORY_BYTES])
    stored_block = struct.pack("<BHH", 0, len(history), len(history) ^ 0xFFFF) + history  # type, length, its complement
    deflater = isal_zlib.compressobj(1, wbits=-isal_zlib.MAX_WBITS, zdict=history)
    return stored_block + deflater.compress(content[_HISTORY_BYTES:]) + deflater.flush(isal_zlib.Z_FULL_FLUSH)

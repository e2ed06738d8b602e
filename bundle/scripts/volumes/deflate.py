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
    """Deflate blocks that refer to nothing before them, with the CRC-32 and the length of their content."""

    blocks: bytes
    checksum: int
    size: int


def deflate(data: bytes | memoryview) -> Piece:
    """Compress one piece of a stream.

    Without any history, what ISA-L writes depends on the address of its state, about once in 8,000 times.
    So the first bytes go into a stored block, and are the history of the rest.
    """
    content = memoryview(data).cast("B")
    history = bytes(content[:_HISTORY_BYTES])
    stored_block = struct.pack("<BHH", 0, len(history), len(history) ^ 0xFFFF) + history
    deflater = isal_zlib.compressobj(1, wbits=-isal_zlib.MAX_WBITS, zdict=history)
    rest = deflater.compress(content[_HISTORY_BYTES:]) + deflater.flush(isal_zlib.Z_FULL_FLUSH)
    return Piece(stored_block + rest, isal_zlib.crc32(content), len(content))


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
        yield deflate(chunk).blocks
        checksum = isal_zlib.adler32(chunk, checksum)
    yield _LAST_BLOCK + struct.pack(">I", checksum)

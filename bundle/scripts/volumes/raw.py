"""Read the voxels that follow a header or lie beside it into their final array, and never inflate much more."""

import binascii
import bz2
import codecs
import gzip
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from ..common.errors import InputError
from .filesystem import FileSystem
from .geometry import size_text

Encoding = Literal["raw", "gzip", "zlib", "bzip2", "hex", "text"]

MAX_DEFLATE_RATIO = 1032
"""The most that gzip or zlib data can grow when it is inflated."""
_STEP_BYTES = 4 << 20  # few steps, because each one waits for the GIL while another thread imports torch
_MAX_HEADER_BYTES = 16 << 20
_MAX_DATA_FILES = 100_000
_MAX_SKIP_BYTES = 64 << 20


@dataclass(frozen=True)
class Layout:
    """How a NRRD or MetaImage header says that its voxels are stored."""

    sizes: Sequence[int]
    """The length of each axis, the fastest first."""
    dtype: np.dtype[Any]
    encoding: Encoding
    files: Sequence[Path]
    """The data files, each with an equal share of the voxels. With none, the voxels follow the header."""
    skip_lines: int = 0
    skip_bytes: int = 0
    """How many bytes come before the voxels. -1 means that the voxels end the file."""


@contextmanager
def explained(path: Path, kind: str) -> Iterator[None]:
    """Turn the errors of parsing and inflating a file in the format `kind` into messages."""
    try:
        yield
    except EOFError as error:
        raise InputError(f"{path} is truncated: it ends before its last voxel. Copy or export it again.") from error
    except (gzip.BadGzipFile, isal_zlib.IsalError) as error:  # type: ignore[misc]  # its stub calls it a value
        remedy = "name it .nii if it is uncompressed" if kind == "NIfTI" else "correct the encoding in its header"
        raise InputError(f"{path} is damaged or not gzip-compressed ({error}). Copy it again, or {remedy}.") from error
    except KeyError as error:
        raise InputError(
            f"{path} is truncated, or its {kind} header lacks the field {error}. Copy or export it again."
        ) from error
    except (ValueError, IndexError, OverflowError) as error:
        raise InputError(f"{path} has an invalid {kind} header ({error}). Export the scan again.") from error


def header_lines(stream: io.BufferedIOBase) -> Iterator[str]:
    """Yield the lines of a text header, stripped, up to the limit on its size."""
    left = _MAX_HEADER_BYTES
    while line := stream.readline(left):
        left -= len(line)
        if not left:
            raise ValueError(f"it is longer than the limit of {_MAX_HEADER_BYTES >> 20} MiB")
        yield os.fsdecode(line.removeprefix(codecs.BOM_UTF8)).strip()  # A header may hold a file's name.


def named_files(header: Path, value: str, lines: Iterator[str]) -> list[Path]:
    """The data files of a field that holds one name, `LIST` with the names in `lines`, or `slice%03d.raw 1 40 1`."""
    names: Iterator[str] = iter([value])
    if re.fullmatch(r"LIST(\s+\d+D?)?", value):
        names = filter(None, lines)
    elif counted := re.fullmatch(r"(.*%\d{0,2}d.*?)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(\s+\d+)?", value):
        first, last, step = map(int, counted.group(2, 3, 4))
        before, width, after = re.split(r"%(\d*)d", counted[1], maxsplit=1)
        names = (f"{before}{number:{width}}{after}" for number in range(first, last + (1 if step > 0 else -1), step))
    files = [header.parent / name for name in itertools.islice(names, _MAX_DATA_FILES + 1)]
    if not 0 < len(files) <= _MAX_DATA_FILES:
        raise ValueError(f"it must name from 1 to {_MAX_DATA_FILES:,} data files")
    return files


def inflating(file: io.BufferedIOBase) -> io.BufferedIOBase:
    """The content of a gzip file, as a stream."""
    return cast(io.BufferedIOBase, igzip.IGzipFile(fileobj=file, mode="rb"))


def fill(stream: io.BufferedIOBase, buffer: NDArray[np.uint8]) -> None:
    """Fill the whole buffer from a stream, or raise EOFError."""
    # A file writes in place. Other streams first make a copy of all that they are asked for.
    step = buffer.size if isinstance(stream, io.BufferedReader) else _STEP_BYTES
    for start in range(0, buffer.size, step):
        part = buffer[start : start + step]
        if stream.readinto(part.data) < part.size:
            raise EOFError


def check_end(path: Path, stream: io.BufferedIOBase, sizes: Sequence[int], size: int, padding: int = 2) -> None:
    """Refuse a stream in which more than `padding` bytes, such as a line's end, follow the `size` bytes of voxels.

    Reading to the end also makes a compressed stream verify its checksum.
    """
    surplus = 0
    most = max(size, 1 << 20)
    while surplus <= most and (chunk := stream.read(1 << 20)):
        surplus += len(chunk)
    if surplus > padding:
        share = "less than half" if surplus > most else f"only {100 * size // (size + surplus)}%"
        raise InputError(
            f"{path} holds more data than its header declares: {size_text(sizes)} voxels cover {share} of it. "
            "With a wrong size, type or offset, the voxels would be scrambled. Correct the header, or export again."
        )


def read_values(path: Path, stream: io.BufferedIOBase, fs: FileSystem, layout: Layout) -> NDArray[Any]:
    """Read an array of `layout.sizes`, in Fortran order. `stream` is that of the header, and stands just after it."""
    count = math.prod(layout.sizes)
    files = layout.files or [path]
    if count % len(files):
        raise ValueError(f"{size_text(layout.sizes)} voxels cannot be shared among {len(files)} data files")
    most = math.inf if layout.encoding == "raw" else _MAX_SKIP_BYTES
    if layout.skip_lines < 0 or not -1 <= layout.skip_bytes <= most:
        raise ValueError("the lines or bytes to skip are out of range")
    ratio = {"raw": 1, "bzip2": math.inf}.get(layout.encoding, MAX_DEFLATE_RATIO)
    if count * layout.dtype.itemsize > sum(map(fs.size, files)) * ratio:
        raise EOFError
    shares = np.empty((len(files), count // len(files)), layout.dtype)
    if not layout.files:
        _read_share(path, stream, fs.size(path), layout, shares[0])
    for file, share in zip(layout.files, shares, strict=False):
        with fs.open(file) as data:
            _read_share(file, data, fs.size(file), layout, share)
    return shares.reshape(-1).reshape(layout.sizes, order="F")


def _read_share(file: Path, stream: io.BufferedIOBase, length: int, layout: Layout, share: NDArray[Any]) -> None:
    """Fill `share` with the voxels of one file, which is `length` bytes long."""
    if not all(stream.readline() for _ in range(layout.skip_lines)):
        raise InputError(f"{file} ends within the {layout.skip_lines:,} lines to skip. Correct the header.")
    skip = layout.skip_bytes
    voxels = share.view(np.uint8)
    if layout.encoding in ("hex", "text"):  # Bytes are skipped before these are decoded, but after inflating.
        stream.read(max(skip, 0))
        stream = _parsed(file, stream.read(4096 + 64 * share.size), layout)
    elif layout.encoding == "raw":
        stream.seek(stream.tell() + skip if skip >= 0 else max(stream.tell(), length - voxels.size))
    else:
        stream = _INFLATERS[layout.encoding](stream)
        if skip < 0:
            last = stream.read(voxels.size + _MAX_SKIP_BYTES)[-voxels.size :]
            check_end(file, stream, layout.sizes, voxels.size)
            stream = io.BytesIO(last)
        else:
            stream.read(skip)
    fill(stream, voxels)
    check_end(file, stream, layout.sizes, voxels.size)


def _parsed(file: Path, text: bytes, layout: Layout) -> io.BytesIO:
    """Decode voxels that are stored as hex digits or decimal numbers."""
    try:
        if layout.encoding == "hex":
            return io.BytesIO(binascii.unhexlify(b"".join(text.split())))
        return io.BytesIO(np.fromstring(text.replace(b",", b" "), sep=" ").astype(layout.dtype).tobytes())
    except ValueError as error:
        raise InputError(f"{file} is damaged: its voxels are not {layout.encoding}. Export it again.") from error


class _Zlib(io.BufferedIOBase):
    """A zlib or gzip stream, either of which MetaImage calls compressed."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._inflater = isal_zlib.decompressobj(32 + isal_zlib.MAX_WBITS)

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None and size >= 0
        parts = []
        while size and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._file.read(1 << 20)
            parts.append(self._inflater.decompress(packed, size))
            if not (packed or parts[-1] or self._inflater.eof):
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)


_INFLATERS: dict[str, Callable[[io.BufferedIOBase], io.BufferedIOBase]] = {
    "gzip": inflating,
    "zlib": _Zlib,
    "bzip2": bz2.BZ2File,
}

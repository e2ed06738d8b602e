"""Write a label map on the grid of its scan, as NIfTI, NRRD or MetaImage."""

import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..common.atomic import replacing
from ..common.errors import InputError
from . import metaimage, nrrd
from .deflate import deflate, gzip_member, zlib_stream
from .formats import LABEL_SUFFIXES, NIFTI
from .slabs import thread_pool
from .volume import Volume

_CHUNK_VOXELS = 1 << 20


def write_labels(
    labels: NDArray[Any],
    volume: Volume,
    path: Path,
    dtype: DTypeLike | None = None,
) -> None:
    """Write (X, Y, Z) labels atomically, as `dtype` or their own type, in the format that the suffix names.

    A NIfTI file gets the scan's qform, sform and units. Labels in Fortran order are not copied.
    """
    name = path.name.lower()
    if not name.endswith(LABEL_SUFFIXES):
        raise InputError(f"Cannot write {path}: a label map's name ends in one of {', '.join(LABEL_SUFFIXES)}.")
    if labels.shape != volume.voxels.shape:
        raise ValueError(f"Labels of shape {labels.shape} do not lie on the scan's grid, {volume.voxels.shape}.")
    stored = np.dtype(labels.dtype if dtype is None else dtype).newbyteorder("<")
    if not np.can_cast(labels.dtype, stored):
        highest = labels.max()
        if np.array(highest).astype(stored) != highest:
            raise InputError(f"Cannot write {path}: label {highest} does not fit in {stored}. Choose a wider type.")

    with replacing(path) as temporary, temporary.open("wb") as file:
        if name.endswith(NIFTI):
            header = _nifti_header(volume, stored)
            encode = _gzipped if name.endswith(".gz") else _uncompressed
            file.writelines(encode(labels, stored, header))
        elif name.endswith(".nrrd"):
            file.write(nrrd.header_text(labels.shape, stored, volume.itk_affine).encode())
            file.writelines(_gzipped(labels, stored))
        else:
            packed = b"".join(zlib_stream(_uncompressed(labels, stored)))
            file.write(metaimage.header_text(labels.shape, stored, volume.itk_affine, len(packed)).encode())
            file.write(packed)


def _nifti_header(volume: Volume, stored: np.dtype[Any]) -> bytes:
    header = volume.header.as_byteswapped("<")
    header.set_data_shape(volume.voxels.shape)
    header.set_data_dtype(stored)
    header.set_slope_inter(1, 0)
    header.set_data_offset(header.single_vox_offset)
    stream = io.BytesIO()
    header.write_to(stream)
    return stream.getvalue()


def _chunks(labels: NDArray[Any]) -> list[NDArray[Any]]:
    """The labels in Fortran order, as flat pieces."""
    flat = labels.ravel(order="F")
    return [flat[start : start + _CHUNK_VOXELS] for start in range(0, flat.size, _CHUNK_VOXELS)]


def _uncompressed(labels: NDArray[Any], stored: np.dtype[Any], header: bytes = b"") -> Iterator[bytes | memoryview]:
    """Yield the header, and then the labels as the type `stored`."""
    yield header
    for chunk in _chunks(labels):
        yield chunk.astype(stored, copy=False).data


def _gzipped(labels: NDArray[Any], stored: np.dtype[Any], header: bytes = b"") -> Iterator[bytes]:
    """One gzip member, whose chunks are deflated on several threads, as pigz does.

    isal's own threaded writer polls its queues, and so can take longer to close than this takes in all.
    """
    pieces = thread_pool().map(lambda chunk: deflate(chunk.astype(stored, copy=False).data), _chunks(labels))
    return gzip_member(chain([deflate(header)], pieces))

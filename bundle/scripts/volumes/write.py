"""Write a label map on the grid of its scan, as NIfTI, NRRD or MetaImage."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import DTypeLike, NDArray

from ..common.atomic import replacing
from ..common.errors import InputError
from . import metaimage, nrrd
from .formats import LABEL_SUFFIXES, NIFTI
from .volume import Volume

_CHUNK_VOXELS = 1 << 20
_ZLIB, _GZIP = 15, 31  # as zlib's wbits


def write_labels(
    labels: NDArray[Any],
    volume: Volume,
    path: Path,
    dtype: DTypeLike | None = None,
    nrrd_pairs: Mapping[str, object] | None = None,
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
    if not np.can_cast(labels.dtype, stored) and np.array(top := labels.max()).astype(stored) != top:
        raise InputError(f"Cannot write {path}: label {top} does not fit in {stored}. Choose a wider type.")

    with replacing(path) as temporary, temporary.open("wb") as file:
        if name.endswith(NIFTI):
            chunks = _chunks(labels, stored, _nifti_header(volume, stored))
            file.writelines(_deflated(chunks, _GZIP) if name.endswith(".gz") else chunks)
        elif name.endswith(".nrrd"):
            # The pairs are for 3D Slicer, which shows a scan with its shear.
            affine = volume.affine if nrrd_pairs else volume.itk_affine
            file.write(nrrd.header_text(labels.shape, stored, affine, nrrd_pairs or {}).encode())
            file.writelines(_deflated(_chunks(labels, stored), _GZIP))
        else:
            packed = b"".join(_deflated(_chunks(labels, stored), _ZLIB))
            file.write(metaimage.header_text(labels.shape, stored, volume.itk_affine, len(packed)).encode())
            file.write(packed)


def _nifti_header(volume: Volume, stored: np.dtype[Any]) -> bytes:
    header = volume.header.as_byteswapped("<")
    header.set_data_shape(volume.voxels.shape)
    header.set_data_dtype(stored)
    header.set_slope_inter(1, 0)
    header.set_data_offset(header.single_vox_offset)
    header.write_to(stream := io.BytesIO())
    return stream.getvalue()


def _chunks(labels: NDArray[Any], stored: np.dtype[Any], header: bytes = b"") -> Iterator[memoryview]:
    yield memoryview(header)
    flat = labels.ravel(order="F")
    for start in range(0, flat.size, _CHUNK_VOXELS):
        yield flat[start : start + _CHUNK_VOXELS].astype(stored, copy=False).data


def _deflated(chunks: Iterator[memoryview], container: int) -> Iterator[bytes]:
    deflater = isal_zlib.compressobj(1, wbits=container)
    yield from map(deflater.compress, chunks)
    yield deflater.flush()

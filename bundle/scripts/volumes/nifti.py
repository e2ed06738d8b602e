"""NIfTI-1 and NIfTI-2. nibabel interprets the header; the voxels go straight into their final array."""

import gzip
import io
import itertools
import logging
import math
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal import isal_zlib
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from ..common.errors import InputError
from .stored import Stored, blank_header, check_affine, checked_shape

_MAX_DEFLATE_RATIO = 1032
_INFLATE_BYTES = 4 << 20  # few steps, because each one waits for the GIL while another thread imports torch
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by NIfTI unit code: metres, microns
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)
# nibabel reports each header field that it repairs. Those that matter become our own warnings and errors.
_UNHEARD = logging.Logger(__name__, level=logging.CRITICAL + 1)


def read_nifti(path: Path) -> Stored:
    compressed = path.name.lower().endswith(".gz")
    capacity = path.stat().st_size * (_MAX_DEFLATE_RATIO if compressed else 1)
    try:
        with path.open("rb") as file:
            stream = _inflating(file) if compressed else file
            header = _read_header(path, stream)
            shape = checked_shape(path, header.get_data_shape())
            affine, warnings = _affine(path, header, shape)
            slope, intercept = header.get_slope_inter()
            values = _read_values(path, stream, header, shape, capacity)
    except EOFError as error:
        raise InputError(f"{path} is truncated: it ends before its last voxel. Copy or export it again.") from error
    except (gzip.BadGzipFile, isal_zlib.IsalError) as error:  # type: ignore[misc]  # its stub calls it a value
        raise InputError(
            f"{path} is damaged or not gzip-compressed ({error}). Copy it again, or name it .nii if it is uncompressed."
        ) from error
    except (HeaderDataError, ValueError, OverflowError) as error:
        raise InputError(f"{path} has an invalid NIfTI header ({error}). Export the scan again.") from error
    return Stored(values, affine, _geometry_only(header, shape), warnings, slope or 1.0, intercept or 0.0)


def _inflating(file: BinaryIO) -> io.BufferedIOBase:
    """IGzipFile's own `readinto` makes a second copy of the scan; the reader inside it does not."""
    raw: Any = isal_zlib._GzipReader(file, _INFLATE_BYTES)
    return io.BufferedReader(raw)


def _read_header(path: Path, stream: io.BufferedIOBase) -> Nifti1Header:
    block = stream.read(Nifti1Header.sizeof_hdr)
    kind: Any = Nifti1Header if Nifti1Header.may_contain_header(block) else Nifti2Header
    block += stream.read(kind.sizeof_hdr - len(block))
    if not kind.may_contain_header(block):
        raise InputError(
            f"{path} is truncated or not a NIfTI file: it has no whole NIfTI header. "
            "Copy it again, or name it .nii.gz if it is compressed."
        )
    header: Nifti1Header = kind(block, check=False)
    if header["sform_code"] == 0 and not header["pixdim"][1:4].all() and header["dim"][0] >= 3:
        # nibabel would make up a spacing of 1.
        raise InputError(f"{path} has a singular affine: a voxel size is 0. Correct pixdim, or export it again.")
    header.check_fix(logger=_UNHEARD)
    if header.get_data_dtype().kind not in "iuf":
        raise InputError(
            f"{path} holds {header.get_value_label('datatype')} values, not one real number per voxel. "
            "Export the scan itself, in Hounsfield units."
        )
    return header


def _read_values(
    path: Path, stream: io.BufferedIOBase, header: Nifti1Header, shape: tuple[int, int, int], capacity: int
) -> NDArray[Any]:
    dtype = header.get_data_dtype()
    offset = max(header.get_data_offset(), header.single_vox_offset)
    size = math.prod(shape) * dtype.itemsize
    if offset + size > capacity:
        raise EOFError
    stream.seek(offset)
    buffer = np.empty(size, np.uint8)
    if stream.readinto(buffer.data) < size:
        raise EOFError
    while stream.read(1 << 20):  # gzip checks its CRC only at the end of the stream
        pass
    return np.ndarray(shape, dtype, buffer, order="F")


def _affine(
    path: Path, header: Nifti1Header, shape: tuple[int, int, int]
) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    affine = np.array(header.get_best_affine(), np.float64)
    check_affine(path, affine)
    warnings: tuple[str, ...] = ()
    if not header["sform_code"] and not header["qform_code"]:
        warnings = (
            "The header has neither a qform nor an sform. Following nibabel, the axes are taken to run to the "
            "patient's left, front and head (LAS). If they do not, left and right may be swapped in the labels.",
        )
    elif header["sform_code"] and header["qform_code"] and not _qform_agrees(header, affine, shape):
        warnings = (
            "The header's qform and sform disagree. Following nibabel, the sform is used. "
            "Check left and right in the result: some viewers follow the qform.",
        )
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    return affine, warnings


def _qform_agrees(header: Nifti1Header, sform: NDArray[np.float64], shape: tuple[int, int, int]) -> bool:
    """Whether both forms put each corner of the scan in the same voxel."""
    try:
        qform = header.get_qform()
    except (ValueError, HeaderDataError):
        return False
    corners = np.array(list(itertools.product(*((0, size - 1) for size in shape), [1]))).T
    return bool(np.abs(np.linalg.solve(sform, qform @ corners) - corners).max() < 0.5)


def _geometry_only(source: Nifti1Header, shape: tuple[int, int, int]) -> Nifti1Header:
    """Scaling and display ranges would be wrong for labels, and free text can name the patient."""
    header = blank_header(shape)
    for field in _GEOMETRY_FIELDS:
        header[field] = source[field]
    header["pixdim"][:4] = source["pixdim"][:4]
    return header

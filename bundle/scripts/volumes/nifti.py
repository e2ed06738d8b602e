"""NIfTI-1 and NIfTI-2. nibabel interprets the header; the voxels go straight into their final array."""

import io
import itertools
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from ..common.errors import InputError
from .filesystem import FileSystem, ZipFileSystem
from .geometry import RawVolume, blank_header, check_affine, checked_shape, spacing_text
from .parallel_gzip import fill_in_parallel
from .raw import MAX_DEFLATE_RATIO, check_end, explained, fill, inflating

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by NIfTI unit code: metres, microns
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)
# nibabel reports each header field that it repairs. Those that matter become our own warnings and errors.
_UNHEARD = logging.Logger(__name__, level=logging.CRITICAL + 1)


def read_nifti(path: Path, fs: FileSystem) -> RawVolume:
    with fs.open(path) as file, explained(path, "NIfTI"):
        stream = inflating(file) if _is_gzip(path) else file
        try:
            header = _read_header(path, stream)
            shape = checked_shape(path, header.get_data_shape())
            affine, warnings = _affine(path, header, shape)
            slope, intercept = header.get_slope_inter()
        except HeaderDataError as error:
            raise ValueError(error) from error
        values = _read_values(path, stream, header, shape, fs)
    return RawVolume(values, affine, warnings, slope or 1.0, intercept or 0.0, _geometry_only(header, shape))


def _is_gzip(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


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
    if header["dim"][0] >= 3 and not np.nan_to_num(header["pixdim"][1:4], posinf=0, neginf=0).all():
        # nibabel would make up a spacing of 1.
        if header["sform_code"] == 0:
            raise InputError(f"{path} has a singular affine: a voxel size is 0. Correct pixdim, or export it again.")
        header["pixdim"][1:4] = np.linalg.norm(header.get_sform()[:3, :3].astype(np.float64), axis=0)
    header.check_fix(logger=_UNHEARD)
    if header.get_data_dtype().kind not in "iuf":
        raise InputError(
            f"{path} holds {header.get_value_label('datatype')} values, not one real number per voxel. "
            "Export the scan itself, in Hounsfield units."
        )
    return header


def _read_values(
    path: Path, stream: io.BufferedIOBase, header: Nifti1Header, shape: tuple[int, int, int], fs: FileSystem
) -> NDArray[Any]:
    dtype = header.get_data_dtype()
    offset = max(header.get_data_offset(), header.single_vox_offset)
    size = math.prod(shape) * dtype.itemsize
    if offset + size > fs.size(path) * (MAX_DEFLATE_RATIO if _is_gzip(path) else 1):
        raise EOFError
    buffer = np.empty(size, np.uint8)
    if isinstance(fs, ZipFileSystem) or not (_is_gzip(path) and fill_in_parallel(path, offset, buffer)):
        stream.seek(offset)
        fill(stream, buffer)
        # Some programs pad the file. An axis that is declared too short leaves a plane over at least.
        check_end(path, stream, shape, size, padding=size // max(shape) - 1)
    return np.ndarray(shape, dtype, buffer, order="F")


def _affine(
    path: Path, header: Nifti1Header, shape: tuple[int, int, int]
) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    affine = np.array(header.get_best_affine(), np.float64)
    check_affine(path, affine)
    steps, pixdim = np.linalg.norm(affine[:3, :3], axis=0), header["pixdim"][1:4]
    warnings: tuple[str, ...] = ()
    if header["sform_code"] and not np.allclose(steps, pixdim, rtol=1e-3, atol=0):
        affine = np.array(header.get_qform(), np.float64)
        check_affine(path, affine)
        warnings = (
            f"The header's sform has steps of {spacing_text(steps)}, but its pixdim says {spacing_text(pixdim)}. "
            "Following MONAI, pixdim is used, with the directions in the qform's fields, and the sform is not. "
            "Check the voxel size, and left and right in the result.",
        )
    elif not header["sform_code"] and not header["qform_code"]:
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

"""NIfTI-1 and NIfTI-2. nibabel interprets the header; the voxels go straight into their final array."""

import io
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from ..common.errors import InputError
from .filesystem import FileSystem, ZipFileSystem
from .geometry import RawVolume, blank_header, check_affine, checked_shape, is_sheared, spacing_text, without_shear
from .inflating_ahead import take_inflated
from .parallel_gzip import fill_in_parallel
from .raw import MAX_DEFLATE_RATIO, check_end, explained, fill, inflating

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by NIfTI unit code: metres, microns
_REPORT_BYTES = 4 << 20
_SPACE_UNIT_BITS = 0b111
_SHEAR_THAT_ITK_REFUSES = 2e-5
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)
# nibabel reports each header field that it repairs. Those that matter become our own warnings and errors.
_UNHEARD = logging.Logger(__name__, level=logging.CRITICAL + 1)

OnPlanes = Callable[[RawVolume, int], None]
"""Hears how many planes of the last axis have been read so far. Their values are unchecked, and the rest unset."""


def read_nifti(path: Path, fs: FileSystem, on_planes: OnPlanes | None = None) -> RawVolume:
    """Read a `.nii` or `.nii.gz` file."""
    with fs.open(path) as file, explained(path, "NIfTI"):
        stream = inflating(file) if _is_gzip(path) else file
        raw, offset = _unfilled_volume(path, stream, fs)
        inflated = take_inflated(path, offset, raw.values.nbytes)
        if inflated is not None:
            return replace(raw, values=np.ndarray(raw.values.shape, raw.values.dtype, inflated, order="F"))
        _read_values(path, stream, offset, raw, fs, on_planes)
    return raw


def check_nifti_header(path: Path, fs: FileSystem) -> RawVolume:
    """Return a file's volume with its values unset, unless `read_nifti` would refuse it for its header or its size."""
    with fs.open(path) as file, explained(path, "NIfTI"):
        raw, _ = _unfilled_volume(path, inflating(file) if _is_gzip(path) else file, fs)
    return raw


def _unfilled_volume(path: Path, stream: io.BufferedIOBase, fs: FileSystem) -> tuple[RawVolume, int]:
    """Read the header. Returns the volume with its values still unset, and the offset at which those lie."""
    try:
        header = _read_header(path, stream)
        shape = checked_shape(path, header.get_data_shape())
        affine, warnings = choose_affine(path, header, shape)
        slope, intercept = header.get_slope_inter()
    except HeaderDataError as error:
        raise ValueError(error) from error
    values = _allocate_values(path, header, shape, fs)
    raw = RawVolume(values, affine, warnings, slope or 1.0, intercept or 0.0, geometry_only(header, shape))
    return raw, _data_offset(header)


def _is_gzip(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def _read_header(path: Path, stream: io.BufferedIOBase) -> Nifti1Header:
    """Read a NIfTI-1 or NIfTI-2 header, with nibabel's repairs."""
    block = stream.read(Nifti1Header.sizeof_hdr)
    kind: Any = Nifti1Header if Nifti1Header.may_contain_header(block) else Nifti2Header
    block += stream.read(kind.sizeof_hdr - len(block))
    if not kind.may_contain_header(block):
        raise InputError(
            f"{path} is truncated or not a NIfTI file: it has no whole NIfTI header. "
            "Copy it again, or name it .nii.gz if it is compressed."
        )
    header: Nifti1Header = kind(block, check=False)
    has_spacing = np.nan_to_num(header["pixdim"][1:4], posinf=0, neginf=0).all()
    if header["dim"][0] >= 3 and not has_spacing:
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


def _data_offset(header: Nifti1Header) -> int:
    return int(max(header.get_data_offset(), header.single_vox_offset))


def _allocate_values(path: Path, header: Nifti1Header, shape: tuple[int, int, int], fs: FileSystem) -> NDArray[Any]:
    """An unset array in Fortran order for the stored values, unless the file is too short to hold them."""
    dtype = header.get_data_dtype()
    end = _data_offset(header) + math.prod(shape) * dtype.itemsize
    if end > fs.size(path) * (MAX_DEFLATE_RATIO if _is_gzip(path) else 1):
        raise EOFError
    return np.empty(shape, dtype, order="F")


def _read_values(
    path: Path, stream: io.BufferedIOBase, offset: int, raw: RawVolume, fs: FileSystem, on_planes: OnPlanes | None
) -> None:
    """Fill `raw.values` with what follows `offset` in the file."""
    shape = raw.values.shape
    buffer = raw.values.reshape(-1, order="F").view(np.uint8)
    plane_bytes = buffer.size // shape[2]
    # Each step waits for the GIL while another thread imports torch, so there are steps only for a listener.
    step = buffer.size if on_planes is None else plane_bytes * max(_REPORT_BYTES // plane_bytes, 1)

    def fill_from(source: io.BufferedIOBase) -> None:
        for start in range(0, buffer.size, step):
            if on_planes is not None:
                on_planes(raw, start // plane_bytes)
            fill(source, buffer[start : start + step])

    if _is_gzip(path) and not isinstance(fs, ZipFileSystem) and fill_in_parallel(path, offset, buffer.size, fill_from):
        return
    stream.seek(offset)
    fill_from(stream)
    # Some programs pad the file. An axis that is declared too short leaves a plane over at least.
    check_end(path, stream, shape, buffer.size, padding=buffer.size // max(shape) - 1)


def choose_affine(
    path: Path, header: Nifti1Header, shape: tuple[int, int, int]
) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """Return the affine to RAS millimetres from the sform or the qform, and warnings if the header is ambiguous."""
    affine = np.array(header.get_best_affine(), np.float64)
    check_affine(path, affine)
    has_sform = bool(header["sform_code"])
    has_qform = bool(header["qform_code"])
    steps = np.linalg.norm(affine[:3, :3], axis=0)
    pixdim = header["pixdim"][1:4]

    warnings = []
    if has_sform and not np.allclose(steps, pixdim, rtol=1e-3, atol=0):
        conflict = f"The header's sform has steps of {spacing_text(steps)}, but its pixdim says {spacing_text(pixdim)}."
        if has_qform:
            affine = np.array(header.get_qform(), np.float64)
            check_affine(path, affine)
            warnings.append(
                f"{conflict} Following MONAI, pixdim is used, with the qform, and the sform is not. "
                "Check the voxel size, and left and right in the result."
            )
        else:
            warnings.append(f"{conflict} With no qform, the sform is used. Check the voxel size.")
    elif not has_sform and not has_qform:
        warnings.append(
            "The header has neither a qform nor an sform. Following nibabel, the axes are taken to run to the "
            "patient's left, front and head (LAS). If they do not, left and right may be swapped in the labels."
        )
    elif has_sform and has_qform and not _qform_agrees(header, affine, shape):
        warnings.append(
            "The header's qform and sform disagree. Following nibabel, the sform is used. "
            "Check left and right in the result: some viewers follow the qform."
        )
    return in_millimetres(affine, header), tuple(warnings)


def in_millimetres(affine: NDArray[np.float64], header: Nifti1Header) -> NDArray[np.float64]:
    """Convert an affine from the header's units."""
    millimetres = _MILLIMETRES.get(int(header["xyzt_units"]) & _SPACE_UNIT_BITS, 1.0)
    return np.diag([millimetres, millimetres, millimetres, 1]) @ affine


def _qform_agrees(header: Nifti1Header, sform: NDArray[np.float64], shape: tuple[int, int, int]) -> bool:
    """Whether both forms put each corner of the scan in the same voxel, but for a shear, which no qform can hold."""
    try:
        qform = header.get_qform()
    except (ValueError, HeaderDataError):
        return False
    corners = np.array(list(itertools.product(*((0, size - 1) for size in shape), [1]))).T
    offsets = [np.linalg.solve(form, qform @ corners) - corners for form in (sform, without_shear(sform))]
    return any(np.abs(offset).max() < 0.5 for offset in offsets)


def geometry_only(source: Nifti1Header, shape: tuple[int, int, int]) -> Nifti1Header:
    """The header of a label map for a NIfTI scan: its forms, spacing and units, and nothing else.

    Scaling and display ranges would be wrong for labels, and free text can name the patient.
    """
    header = blank_header(shape)
    for field in _GEOMETRY_FIELDS:
        header[field] = source[field]
    header["pixdim"][:4] = source["pixdim"][:4]
    if header["sform_code"] and not header["qform_code"] and is_sheared(header.get_sform(), _SHEAR_THAT_ITK_REFUSES):
        header.set_qform(without_shear(header.get_sform()), code=int(header["sform_code"]))
    return header

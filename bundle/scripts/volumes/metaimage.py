"""MetaImage, with its header attached (.mha) or beside the data (.mhd)."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.errors import InputError
from .filesystem import FileSystem
from .geometry import LPS_TO_RAS, MILLIMETRES, NO_DIRECTIONS, NO_SPACING, RawVolume, check_affine, checked_shape
from .raw import Encoding, Layout, explained, header_lines, named_files, read_values

_TYPE_NAMES = {
    **{"i1": "CHAR", "u1": "UCHAR", "i2": "SHORT", "u2": "USHORT", "i4": "INT", "u4": "UINT"},
    **{"i8": "LONG_LONG", "u8": "ULONG_LONG", "f4": "FLOAT", "f8": "DOUBLE"},
}
_TYPES = {f"MET_{name}": code for code, name in _TYPE_NAMES.items()} | {"MET_LONG": "i4", "MET_ULONG": "u4"}


def read_metaimage(path: Path, fs: FileSystem) -> RawVolume:
    """Read a MetaImage file of one 3D scan."""
    with fs.open(path) as stream, explained(path, "MetaImage"):
        fields, files = read_header(path, stream)
        sizes = [int(size) for size in fields["DimSize"].split()]
        if len(sizes) != int(fields["NDims"]):
            raise ValueError(f"it has {len(sizes)} sizes for {fields['NDims']} dimensions")
        shape = checked_shape(path, sizes)
        checked_shape(path, (*shape, int(fields.get("ElementNumberOfChannels", 1))))
        affine, warnings = _affine(fields, len(sizes))
        check_affine(path, affine)
        return RawVolume(read_values(path, stream, fs, _layout(path, fields, shape, files)), affine, warnings)


def read_header(path: Path, stream: io.BufferedIOBase) -> tuple[dict[str, str], list[Path]]:
    """Return the header's fields and its data files. `stream` is left just after the header."""
    fields = {}
    lines = header_lines(stream)
    for line in lines:
        name, _, value = map(str.strip, line.partition("="))
        fields[name] = value
        if name == "ElementDataFile":  # always the last
            files = [] if value.upper() == "LOCAL" else named_files(path, value, lines)
            return fields, files
    raise InputError(
        f"{path} is truncated or not a MetaImage file: it has no ElementDataFile line. "
        "Copy it again, or give it the suffix of its format, such as .nii or .nrrd."
    )


def header_text(shape: Sequence[int], dtype: np.dtype[Any], affine: NDArray[np.float64], packed_bytes: int) -> str:
    """The header for `packed_bytes` of little-endian zlib data."""
    lps = LPS_TO_RAS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    fields: dict[str, Iterable[object]] = {
        "ObjectType": ["Image"],
        "NDims": [3],
        "BinaryData": [True],
        "BinaryDataByteOrderMSB": [False],
        "CompressedData": [True],
        "CompressedDataSize": [packed_bytes],
        "TransformMatrix": (lps[:3, :3] / spacing).T.ravel(),
        "Offset": lps[:3, 3],
        "ElementSpacing": spacing,
        "DimSize": shape,
        "ElementType": [f"MET_{_TYPE_NAMES[dtype.str[1:]]}"],
        "ElementDataFile": ["LOCAL"],
    }
    return "".join(f"{name} = {' '.join(map(str, values))}\n" for name, values in fields.items())


def _first(fields: dict[str, str], *names: str) -> str:
    """The value of a field that has several names, or an empty string if the header has none of them."""
    return next((fields[name] for name in names if name in fields), "")


def _layout(path: Path, fields: dict[str, str], shape: Sequence[int], files: list[Path]) -> Layout:
    """How the voxels are stored."""

    def is_true(*names: str) -> bool:
        return _first(fields, *names).startswith(("T", "t", "1"))

    code = _TYPES.get(fields["ElementType"])
    if code is None:
        raise InputError(f"{path} holds {fields['ElementType']}, not one number per voxel. Export the scan itself.")
    dtype = np.dtype(code).newbyteorder(">" if is_true("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<")
    encoding: Encoding = "zlib" if is_true("CompressedData") else "raw"
    if "BinaryData" in fields and not is_true("BinaryData"):
        encoding = "text"
    return Layout(shape, dtype, encoding, files, skip_bytes=int(fields.get("HeaderSize", 0)))


def _affine(fields: dict[str, str], count: int) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """Return the affine to RAS millimetres for an image of `count` axes, and warnings about what it assumes.

    As in ITK, the coordinates are LPS whatever AnatomicalOrientation says.
    """
    lps = np.eye(4)
    warnings = []
    if directions := _first(fields, "TransformMatrix", "Rotation", "Orientation"):
        lps[:3, :3] = np.array(directions.split(), np.float64).reshape(count, count)[:3, :3].T
    else:
        warnings.append(NO_DIRECTIONS)
    if spacing := _first(fields, "ElementSpacing", "ElementSize"):
        lps[:3, :3] *= np.array(spacing.split(), np.float64).reshape(count)[:3]
    else:
        warnings.append(NO_SPACING)
    if origin := _first(fields, "Origin", "Offset", "Position"):
        lps[:3, 3] = np.array(origin.split(), np.float64).reshape(count)[:3]
    lps[:3] *= MILLIMETRES.get(fields.get("DistanceUnits", "mm"), 1.0)
    return LPS_TO_RAS @ lps, tuple(warnings)

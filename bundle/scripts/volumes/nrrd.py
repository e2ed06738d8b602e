"""NRRD, with its header attached (.nrrd) or beside the data (.nhdr). pynrrd parses the header's values."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nrrd as pynrrd
import numpy as np
from numpy.typing import NDArray

from ..common.errors import InputError
from .filesystem import FileSystem
from .geometry import (
    LPS_TO_RAS,
    MAX_VOXELS,
    MILLIMETRES,
    NO_DIRECTIONS,
    NO_SPACING,
    RawVolume,
    check_affine,
    checked_shape,
    size_text,
)
from .raw import Encoding, Layout, explained, header_lines, named_files, read_values

_Fields = dict[str, Any]

# The fields that are used, by their names without spaces, each with the spelling that pynrrd knows.
_FIELDS = {
    name.replace(" ", ""): name
    for name in (
        *("dimension", "sizes", "kinds", "type", "endian", "encoding", "line skip", "byte skip"),
        *("space", "space directions", "space origin", "space units", "spacings", "units", "axis mins", "centerings"),
    )
} | {"centers": "centerings"}
_SIGNS_TO_RAS = {
    **dict.fromkeys(("rightanteriorsuperior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("leftanteriorsuperior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys(("leftposteriorsuperior", "lps", "lpst"), (-1, -1, 1)),
}
_SPATIAL_KINDS = ("domain", "space", "none", "???")
_TYPE_NAMES = {
    "i1": ("int8", "int8_t", "signed char"),
    "u1": ("uint8", "uint8_t", "uchar", "unsigned char"),
    "i2": ("int16", "int16_t", "short", "short int", "signed short", "signed short int"),
    "u2": ("uint16", "uint16_t", "ushort", "unsigned short", "unsigned short int"),
    "i4": ("int32", "int32_t", "int", "signed int"),
    "u4": ("uint32", "uint32_t", "uint", "unsigned int"),
    "i8": ("int64", "int64_t", "longlong", "long long", "long long int", "signed long long", "signed long long int"),
    "u8": ("uint64", "uint64_t", "ulonglong", "unsigned long long", "unsigned long long int"),
    "f4": ("float",),
    "f8": ("double",),
}
_TYPES = {name: code for code, names in _TYPE_NAMES.items() for name in names}
_ENCODINGS: Mapping[str, Encoding] = {
    **{"raw": "raw", "hex": "hex", "gz": "gzip", "gzip": "gzip", "bz2": "bzip2", "bzip2": "bzip2"},
    **{"txt": "text", "text": "text", "ascii": "text"},
}


def read_nrrd(path: Path, fs: FileSystem) -> RawVolume:
    """Read a NRRD file of one 3D scan."""
    with fs.open(path) as stream, explained(path, "NRRD"):
        fields, files = read_header(path, stream)
        layout = _layout(path, fields, files)
        # Colours or time points may lie on any axis, so the spatial axes are moved to the front.
        is_spatial = _spatial_axes(fields, len(layout.sizes))
        axes = sorted(range(len(is_spatial)), key=lambda axis: not is_spatial[axis])
        shape = checked_shape(path, [layout.sizes[axis] for axis in axes])
        if sum(is_spatial) < 3:
            raise InputError(f"{path} is a 2D image with colours or time points. Give the whole 3D scan.")
        affine, warnings = _affine(fields, axes[:3])
        check_affine(path, affine)
        values = read_values(path, stream, fs, layout)
    return RawVolume(values.transpose(axes).reshape(shape, order="F"), affine, warnings)


def read_layers(path: Path) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Read a segmentation as (layers, X, Y, Z), with its affine to RAS millimetres. Any axis may have length 1."""
    fs = FileSystem()
    with fs.open(path) as stream, explained(path, "NRRD"):
        fields, files = read_header(path, stream)
        if files:
            raise ValueError("a segmentation must hold its own voxels")
        layout = _layout(path, fields, files)
        count = len(layout.sizes)
        if count not in (3, 4) or _spatial_axes(fields, count) != [False] * (count - 3) + [True] * 3:
            raise ValueError("it needs three axes in space, after at most one of layers")
        if min(layout.sizes) < 1 or math.prod(layout.sizes) > MAX_VOXELS:
            raise ValueError(f"it declares {size_text(layout.sizes)} voxels")
        affine, _ = _affine(fields, list(range(count - 3, count)))
        check_affine(path, affine)
        values = read_values(path, stream, fs, layout)
    return values if count == 4 else values[None], affine


def read_header(path: Path, stream: io.BufferedIOBase) -> tuple[_Fields, list[Path]]:
    """Return the header's fields as pynrrd parses them, and its data files. `stream` is left just after the header."""
    if stream.read(4) != b"NRRD":
        raise InputError(f"{path} is truncated or not a NRRD file: it does not begin with NRRD. Export it again.")
    lines = header_lines(stream)
    next(lines, None)  # the version
    tidied = ["NRRD0005"]
    files: list[Path] = []
    for line in lines:
        if not line:
            break
        name, _, value = line.partition(":")
        name = name.lower().replace(" ", "")
        if value.startswith("="):  # `key:=value` is free text.
            continue
        if name == "datafile":
            files = named_files(path, value.strip(), lines)
        elif name in _FIELDS:
            tidied.append(f"{_FIELDS[name]}: {_tidy(value)}")
    else:
        if not files:  # Only a detached header may end without a blank line.
            raise EOFError
    try:
        with np.errstate(invalid="ignore"):
            return pynrrd.read_header(tidied), files
    except pynrrd.NRRDError as error:
        raise ValueError(error) from error


def header_text(shape: Sequence[int], dtype: np.dtype[Any], affine: NDArray[np.float64]) -> str:
    """The header for little-endian gzip data."""
    lps = LPS_TO_RAS @ affine
    fields = {
        "type": _TYPE_NAMES[dtype.str[1:]][0],
        "dimension": 3,
        "space": "left-posterior-superior",
        "sizes": pynrrd.format_number_list(shape),
        "space directions": pynrrd.format_matrix(lps[:3, :3].T),
        "kinds": "domain domain domain",
        "endian": "little",
        "encoding": "gzip",
        "space origin": pynrrd.format_vector(lps[:3, 3]),
    }
    lines = [f"{name}: {value}" for name, value in fields.items()]
    return "\n".join(["NRRD0004", *lines, "", ""])


def _tidy(value: str) -> str:
    """A value as pynrrd needs it, from the looser spellings that ITK reads: capitals, and extra spaces or commas."""
    if "(" not in value:
        return value.lower().replace(",", " ")
    return " ".join(re.findall(r"\([^()]*\)|none", "".join(value.lower().split())))


def _layout(path: Path, fields: _Fields, files: list[Path]) -> Layout:
    """How the voxels are stored."""
    sizes = fields["sizes"].tolist()
    if len(sizes) != fields["dimension"]:
        raise ValueError(f"it has {len(sizes)} sizes for {fields['dimension']} dimensions")
    code = _TYPES.get(fields["type"])
    if code is None:
        raise InputError(f"{path} holds {fields['type']} values, not one number per voxel. Export the scan itself.")
    encoding = _ENCODINGS.get(fields["encoding"])
    if encoding is None:
        raise InputError(f"{path} has the encoding {fields['encoding']!r}, which is not read. Save it as raw or gzip.")
    dtype = np.dtype(code)
    endian = fields["endian"] if encoding != "text" and dtype.itemsize > 1 else "little"
    if endian not in ("little", "big"):
        raise ValueError(f"its endian is {endian!r}")
    dtype = dtype.newbyteorder(">" if endian == "big" else "<")
    return Layout(sizes, dtype, encoding, files, fields.get("line skip", 0), fields.get("byte skip", 0))


def _spatial_axes(fields: _Fields, count: int) -> list[bool]:
    """For each axis, whether it runs through space, and not through colours or time."""
    kinds = fields.get("kinds", ["domain"] * count)
    directions = fields.get("space directions", np.ones((count, 3)))  # pynrrd gives NaN for `none`.
    if not len(kinds) == len(directions) == count:
        raise ValueError(f"its kinds or space directions are not one for each of {count} axes")
    return [kind in _SPATIAL_KINDS and not np.isnan(step).all() for kind, step in zip(kinds, directions, strict=True)]


def _affine(fields: _Fields, axes: list[int]) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """Return the affine from the three spatial `axes` to RAS millimetres, and warnings about what it assumes."""

    def per_axis(name: str) -> NDArray[np.float64]:
        return np.asarray(fields[name][axes], np.float64) if name in fields else np.full(3, np.nan)

    affine = np.eye(4)
    warnings = []
    units = fields.get("space units", [])[:3]
    if "space directions" in fields:
        affine[:3, :3] = per_axis("space directions")[:, :3].T  # A fourth coordinate is time.
    else:
        spacings = per_axis("spacings")
        affine[:3, :3] = np.diag(np.where(np.isnan(spacings), 1, spacings))
        if np.isnan(spacings).any():
            warnings.append(NO_SPACING)
        if fields.get("units"):
            units = [fields["units"][axis] for axis in axes]

    if "space origin" in fields:
        origin = fields["space origin"][:3].reshape(3)
    elif "node" in fields.get("centerings", ()):
        origin = per_axis("axis mins")
    else:  # The minimum is the edge of the first voxel.
        origin = per_axis("axis mins") + np.diag(affine)[:3] / 2
    affine[:3, 3] = np.where(np.isnan(origin), 0, origin)

    signs = _SIGNS_TO_RAS.get(re.sub(r"[- ]|time$", "", fields.get("space", "")))
    if signs is None or "space directions" not in fields:
        warnings.append(NO_DIRECTIONS)
    scales = [MILLIMETRES.get(unit, 1.0) for unit in units or ["mm"]]
    affine[:3] *= np.multiply(signs or _SIGNS_TO_RAS["lps"], scales)[:, None]
    return affine, tuple(warnings)

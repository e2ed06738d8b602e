"""NRRD, with its header attached (.nrrd) or beside the data (.nhdr)."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.errors import InputError
from .filesystem import FileSystem
from .geometry import LPS_TO_RAS, MILLIMETRES, NO_DIRECTIONS, NO_SPACING, RawVolume, check_affine, checked_shape
from .raw import Encoding, Layout, explained, header_lines, named_files, read_values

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
    with fs.open(path) as stream, explained(path, "NRRD"):
        fields, files = read_header(path, stream)
        layout = _layout(path, fields, files)
        # Colours or time points may lie on any axis.
        spatial = _spatial(fields, len(layout.sizes))
        axes = sorted(range(len(spatial)), key=lambda axis: not spatial[axis])
        shape = checked_shape(path, [layout.sizes[axis] for axis in axes])
        if sum(spatial) < 3:
            raise InputError(f"{path} is a 2D image with colours or time points. Give the whole 3D scan.")
        affine, warnings = _affine(fields, axes[:3])
        check_affine(path, affine)
        values = read_values(path, stream, fs, layout)
    return RawVolume(values.transpose(axes).reshape(shape, order="F"), affine, warnings)


def read_header(path: Path, stream: io.BufferedIOBase) -> tuple[dict[str, str], list[Path]]:
    """The fields, by their names in lower case without spaces, and the data files."""
    if stream.read(4) != b"NRRD":
        raise InputError(f"{path} is truncated or not a NRRD file: it does not begin with NRRD. Export it again.")
    lines = header_lines(stream)
    next(lines, None)
    fields: dict[str, str] = {}
    files: list[Path] = []
    for line in lines:
        name, colon, value = line.partition(":")
        name = name.lower().replace(" ", "")
        if not line:
            break
        if line.startswith("#") or not colon or ":=" in line.partition(": ")[0]:  # `key:=value` is free text
            continue
        if name in fields:
            raise ValueError(f"it has the field {name!r} twice")
        fields[name] = value.strip()
        if name == "datafile":
            files = named_files(path, fields[name], lines)
    else:
        if not files:
            raise EOFError
    return fields, files


def header_text(
    shape: Sequence[int], dtype: np.dtype[Any], affine: NDArray[np.float64], pairs: Mapping[str, object]
) -> str:
    """For little-endian gzip data. `pairs` are free keys and values, each on one line."""
    *directions, origin = ("({!r},{!r},{!r})".format(*column) for column in (LPS_TO_RAS @ affine)[:3].T.tolist())
    fields = {
        "type": _TYPE_NAMES[dtype.str[1:]][0],
        "dimension": 3,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, shape)),
        "space directions": " ".join(directions),
        "kinds": "domain domain domain",
        "endian": "little",
        "encoding": "gzip",
        "space origin": origin,
    }
    lines = [f"{name}: {value}" for name, value in fields.items()] + [f"{key}:={value}" for key, value in pairs.items()]
    return "\n".join(["NRRD0004", *lines, "", ""])


def _layout(path: Path, fields: dict[str, str], files: list[Path]) -> Layout:
    sizes = [int(size) for size in _words(fields["sizes"])]
    if len(sizes) != int(fields["dimension"]):
        raise ValueError(f"it has {len(sizes)} sizes for {fields['dimension']} dimensions")
    if not (code := _TYPES.get(fields["type"].lower())):
        raise InputError(f"{path} holds {fields['type']} values, not one number per voxel. Export the scan itself.")
    if not (encoding := _ENCODINGS.get(fields["encoding"].lower())):
        raise InputError(f"{path} has the encoding {fields['encoding']!r}, which is not read. Save it as raw or gzip.")
    endian = "little" if encoding == "text" or code.endswith("1") else fields["endian"].lower()
    if endian not in ("little", "big"):
        raise ValueError(f"its endian is {endian!r}")
    dtype = np.dtype(code).newbyteorder(">" if endian == "big" else "<")
    return Layout(sizes, dtype, encoding, files, int(fields.get("lineskip", 0)), int(fields.get("byteskip", 0)))


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _vectors(text: str) -> NDArray[np.float64]:
    """(N, 3) from `(1, 0, 0) none (0,1,0)`. A fourth coordinate is time."""
    vectors = [inside.split(",")[:3] if inside else ["nan"] * 3 for inside in re.findall(r"\((.+?)\)|none", text)]
    if any(len(vector) < 3 for vector in vectors):
        raise ValueError(f"{text} does not lie in a space of three dimensions")
    return np.array([[float(number) for number in vector] for vector in vectors])


def _spatial(fields: dict[str, str], count: int) -> list[bool]:
    kinds = fields["kinds"].lower().split() if "kinds" in fields else ["domain"] * count
    directions = re.findall(r"\(.+?\)|none", fields["spacedirections"]) if "spacedirections" in fields else kinds
    if not len(kinds) == len(directions) == count:
        raise ValueError(f"its kinds or space directions are not one for each of {count} axes")
    unplaced = [direction == "none" and "spacedirections" in fields for direction in directions]
    return [kind in _SPATIAL_KINDS and not none for kind, none in zip(kinds, unplaced, strict=True)]


def _affine(fields: dict[str, str], axes: list[int]) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    def per_axis(name: str) -> NDArray[np.float64]:
        return np.array(_words(fields[name]), np.float64)[axes] if name in fields else np.full(3, np.nan)

    affine, warnings = np.eye(4), []
    units = re.findall(r'"(.*?)"', fields.get("spaceunits", ""))[:3]
    if "spacedirections" in fields:
        affine[:3, :3] = _vectors(fields["spacedirections"])[axes].T
    else:
        spacings = per_axis("spacings")
        affine[:3, :3] = np.diag(np.where(np.isnan(spacings), 1, spacings))
        warnings += [NO_SPACING] if np.isnan(spacings).any() else []
        if named := re.findall(r'"(.*?)"', fields.get("units", "")):
            units = [named[axis] for axis in axes]
    # An axis's minimum is the edge of its first voxel, unless the samples are nodes.
    edges = 0 if "node" in fields.get("centers", fields.get("centerings", "")) else np.diag(affine)[:3] / 2
    origin = _vectors(fields["spaceorigin"])[0] if "spaceorigin" in fields else per_axis("axismins") + edges
    affine[:3, 3] = np.where(np.isnan(origin), 0, origin)

    signs = _SIGNS_TO_RAS.get(re.sub(r"[- ]|time$", "", fields.get("space", "").lower()))
    if signs is None or "spacedirections" not in fields:
        warnings.append(NO_DIRECTIONS)
    scales = [MILLIMETRES.get(unit.lower(), 1.0) for unit in units or ["mm"]]
    affine[:3] *= np.multiply(signs or _SIGNS_TO_RAS["lps"], scales)[:, None]
    return affine, tuple(warnings)

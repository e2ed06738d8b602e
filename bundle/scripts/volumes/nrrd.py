"""NRRD, with its header attached (.nrrd) or beside the data (.nhdr)."""

import zlib
from pathlib import Path
from typing import Any

import nrrd
import numpy as np
from numpy.typing import NDArray

from ..common.errors import InputError
from .stored import Stored, check_affine, checked_shape, header_for

_SIGNS_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps", "lpst"), (-1, -1, 1)),
}
_MILLIMETRES = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}
_SPATIAL_KINDS = ("domain", "space", "none", "???")


def read_nrrd(path: Path) -> Stored:
    try:
        with path.open("rb") as file:
            header = nrrd.read_header(file)
            axes = _spatial_axes_first(header)
            shape = checked_shape(path, [header["sizes"][axis] for axis in axes])
            if not all(_is_spatial(header, axis) for axis in axes[:3]):
                raise InputError(f"{path} is a 2D image with colours or time points. Give the whole 3D scan.")
            affine, warnings = _affine(header, axes[:3])
            check_affine(path, affine)
            values = nrrd.read_data(header, file, str(path))
    except (nrrd.NRRDError, zlib.error, ValueError, LookupError, OverflowError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not a NRRD file ({error}). Copy or export it again."
        ) from error
    if values.dtype.kind not in "iuf":
        raise InputError(f"{path} holds {header['type']} values, not one number per voxel. Export the scan itself.")
    return Stored(values.transpose(axes).reshape(shape, order="F"), affine, header_for(shape, affine), warnings)


def _is_spatial(header: dict[str, Any], axis: int) -> bool:
    if "space directions" in header and np.isnan(header["space directions"][axis]).all():
        return False
    return "kinds" not in header or header["kinds"][axis].lower() in _SPATIAL_KINDS


def _spatial_axes_first(header: dict[str, Any]) -> list[int]:
    """NRRD may store colours or time points on any axis."""
    return sorted(range(len(header["sizes"])), key=lambda axis: not _is_spatial(header, axis))


def _affine(header: dict[str, Any], axes: list[int]) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    affine, warnings = np.eye(4), []
    units = header.get("space units", ["mm"] * 3)[:3]
    if "space directions" in header:
        affine[:3, :3] = header["space directions"][axes, :3].T
    elif "spacings" in header:
        affine[:3, :3] = np.diag(header["spacings"][axes])
        units = [header["units"][axis] for axis in axes] if "units" in header else units
    else:
        warnings.append("The header gives no voxel size. 1 mm is assumed; the labels are wrong if that is far off.")
    affine[:3, 3] = header.get("space origin", np.zeros(3))[:3]

    signs = _SIGNS_TO_RAS.get(header.get("space", "").lower().removesuffix("-time"))
    if signs is None or "space directions" not in header:
        warnings.append(
            "The header does not say how the patient lies. Following ITK, its coordinates are taken to run to the "
            "patient's left, back and head (LPS). If they do not, left and right may be swapped in the labels."
        )
    scales = [_MILLIMETRES.get(unit.lower(), 1.0) for unit in units]
    affine[:3] *= np.multiply(signs or _SIGNS_TO_RAS["lps"], scales)[:, None]
    return affine, tuple(warnings)

"""Turn a file's stored numbers into finite Hounsfield units, in as few passes over the scan as its type allows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..common.errors import InputError
from .geometry import RawVolume
from .hounsfield import PADDING_BELOW, find_fault
from .slabs import extremes

AIR = -1024
_INT16 = np.iinfo(np.int16)


class _Rescaled(NamedTuple):
    voxels: NDArray[Any]
    low: float
    """The least value. It or `high` is not finite if any value is not."""
    high: float


def to_voxels(
    raw: RawVolume, name: str, *, expect_hu: bool, hu_offset: float = 0, check_hu: bool = True
) -> tuple[NDArray[Any], list[str]]:
    """Return the values as `Volume.voxels` holds them, and warnings about them. `raw.values` is used up.

    A CT gets `hu_offset` added. If it then does not look like HU, it is refused, unless `check_hu` is false.
    """
    if expect_hu:
        raw = replace(raw, intercept=raw.intercept + hu_offset)
    values = np.require(raw.values, requirements=["F", "W"])
    if not values.dtype.isnative:
        values = values.byteswap(inplace=True).view(values.dtype.newbyteorder())
    voxels, low, high = _as_int16(values, raw) or _as_float32(values, raw)

    finite = None
    if not np.isfinite([low, high]).all():
        finite = np.isfinite(voxels)
        low = float(voxels.min(where=finite, initial=np.inf))
        high = float(voxels.max(where=finite, initial=-np.inf))

    warnings = []
    size_mm = np.linalg.norm(raw.affine[:3, :3], axis=0) * voxels.shape
    fault = find_fault(voxels, low, high, size_mm) if expect_hu else None
    if fault is not None:
        found = f"run from {low:g} to {high:g}" if low <= high else "are all NaN or infinite"
        offset = f", with hu_offset={hu_offset:g} added," if hu_offset else ""
        finding = f"{offset} {found}, which does not look like Hounsfield units: {fault.cause}."
        if check_hu:
            raise InputError(
                f"The values of {name}{finding} {fault.remedy}. To segment it as it is, set check_hu=false."
            )
        warnings.append(f"The values{finding} The labels will be wrong or empty unless the scan is in HU.")
    elif low >= high:
        warnings.append("The scan is blank: every voxel has the same value.")

    if finite is not None:
        np.copyto(voxels, AIR if expect_hu else 0, where=~finite)
        count = voxels.size - np.count_nonzero(finite)
        warnings.append(f"{count:,} of {voxels.size:,} voxels are NaN or infinite. They are treated as air.")
    if expect_hu and low < PADDING_BELOW:
        np.maximum(voxels, AIR, out=voxels)
    return voxels, warnings


def _as_int16(values: NDArray[Any], raw: RawVolume) -> _Rescaled | None:
    """Rescale to int16, in place if the values have 16 bits. None if int16 cannot hold the result exactly."""
    if values.dtype.kind == "f" or raw.slope != 1 or raw.intercept % 1:
        return None
    shift = int(raw.intercept)
    low, high = (int(extreme) + shift for extreme in extremes(values))
    if low < _INT16.min or high > _INT16.max:
        return None
    # Both steps may wrap around, but the sum is right modulo 2**16 and known to fit.
    voxels = values.view(np.int16) if values.itemsize == 2 else values.astype(np.int16)
    if shift:
        voxels += np.uint16(shift % 2**16).view(np.int16)
    return _Rescaled(voxels, low, high)


def _as_float32(values: NDArray[Any], raw: RawVolume) -> _Rescaled:
    """Rescale to float32, in place if the values have that type."""
    voxels = values if values.dtype == np.float32 else np.empty(values.shape, np.float32, order="F")
    with np.errstate(over="ignore", invalid="ignore"):
        if (raw.slope, raw.intercept) != (1, 0):
            for source, target in zip(values.T, voxels.T, strict=True):  # float64 for one slice at a time
                target[...] = source.astype(np.float64) * raw.slope + raw.intercept
        elif voxels is not values:
            voxels[...] = values
    return _Rescaled(voxels, *map(float, extremes(voxels)))

"""From stored numbers to finite Hounsfield units, in as few passes over the scan as its type allows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .geometry import RawVolume

AIR = -1024
_PADDING_BELOW = -1500
"""Noise takes air somewhat below -1024. Scanners pad with -2000, -2048, -3024 and lower."""
_INT16 = np.iinfo(np.int16)


def to_voxels(stored: RawVolume, expect_hu: bool) -> tuple[NDArray[Any], list[str]]:
    """The (X, Y, Z) values as `Volume.voxels` holds them, and warnings about them. Consumes `stored.values`."""
    values = np.require(stored.values, requirements=["F", "W"])
    if not values.dtype.isnative:
        values = values.byteswap(inplace=True).view(values.dtype.newbyteorder())
    voxels, low, high = _as_int16(values, stored) or _as_float32(values, stored)

    warnings = []
    if not np.isfinite([low, high]).all():
        finite = np.isfinite(voxels)
        count = voxels.size - np.count_nonzero(finite)
        # The range is that of the real values, so that the air put in here cannot pass for a sign of HU.
        low, high = float(voxels.min(where=finite, initial=np.inf)), float(voxels.max(where=finite, initial=-np.inf))
        np.copyto(voxels, AIR if expect_hu else 0, where=~finite)
        warnings.append(f"{count:,} of {voxels.size:,} voxels are NaN or infinite. They are treated as air.")
    if low >= high:
        warnings.append("The scan is blank: every voxel has the same value.")
    elif expect_hu and (cause := _why_not_hu(low, high)):
        warnings.append(
            f"The values run from {low:g} to {high:g}, which does not look like Hounsfield units: {cause}. "
            "The labels will be wrong or empty unless the scan is in HU, with air near -1000."
        )
    if expect_hu and low < _PADDING_BELOW:
        np.maximum(voxels, AIR, out=voxels)
    return voxels, warnings


def _as_int16(values: NDArray[Any], stored: RawVolume) -> tuple[NDArray[Any], float, float] | None:
    """The rescaled values and their range, if int16 holds them exactly."""
    if values.dtype.kind == "f" or stored.slope != 1 or stored.intercept % 1:
        return None
    shift = int(stored.intercept)
    low, high = int(values.min()) + shift, int(values.max()) + shift
    if low < _INT16.min or high > _INT16.max:
        return None
    # Both steps may wrap around, but the sum is right modulo 2**16 and known to fit.
    voxels = values.view(np.int16) if values.itemsize == 2 else values.astype(np.int16)
    if shift:
        voxels += np.uint16(shift % 2**16).view(np.int16)
    return voxels, low, high


def _as_float32(values: NDArray[Any], stored: RawVolume) -> tuple[NDArray[Any], float, float]:
    """The rescaled values and their range, which is not finite if any value is not."""
    voxels = values if values.dtype == np.float32 else np.empty(values.shape, np.float32, order="F")
    with np.errstate(over="ignore", invalid="ignore"):
        if (stored.slope, stored.intercept) != (1, 0):
            for source, target in zip(values.T, voxels.T, strict=True):  # float64 for one slice at a time
                target[...] = source.astype(np.float64) * stored.slope + stored.intercept
        elif voxels is not values:
            voxels[...] = values
    return voxels, float(voxels.min()), float(voxels.max())


def _why_not_hu(low: float, high: float) -> str | None:
    if low >= 0 and high <= 1:
        return "the scan was probably normalised to 0...1, or is a mask"
    if low >= 0 and high <= 255:
        return "the scan was probably windowed to 8 bits, or is a label map"
    if low >= 0:
        return "with no negative values, the rescale intercept (often -1024) was probably lost, or this is an MR scan"
    if low > -30 and high < 30:
        return "the scan was probably normalised, for example to zero mean and unit variance"
    if high < -200:
        return "nothing is as dense as tissue, so the rescale intercept may have been applied twice"
    return None

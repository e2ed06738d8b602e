"""Judge from a scan's histogram whether it is a CT in Hounsfield units (HU).

A CT has air near -1000 and a peak of soft tissue near 0. A crop inside the body may lack either, so a scan is doubted
only where its histogram shows a known fault.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PADDING_BELOW = -1500
"""Noise takes air somewhat below -1024. Scanners pad with -2000, -2048, -3024 and lower."""
_SAMPLE_VOXELS = 1 << 16
_HARMLESS_CLIP = 900
"""The network itself clips a CT near -1000 and 1000, so a scan that is clipped beyond +-900 loses next to nothing."""
_WIDEST_CROP_MM = 120
"""The widest crop that may lack fat and air. Any region of the body that is wider along both axes has some."""

_USE_ORIGINAL = "Give the scan as it came from the scanner"


class Fault(NamedTuple):
    """Why a scan does not look like a CT in HU, as two parts of a message."""

    cause: str
    remedy: str = _USE_ORIGINAL


class _Histogram:
    """The distribution of some values, held as a sorted sample."""

    def __init__(self, ascending: NDArray[np.float32]) -> None:
        self.values = ascending

    def between(self, low: float, high: float) -> NDArray[np.float32]:
        """The values from `low` to below `high`."""
        start, stop = np.searchsorted(self.values, np.array([low, high], np.float32))
        return self.values[start:stop]

    def share(self, low: float, high: float) -> float:
        return self.between(low, high).size / self.values.size

    def density(self, low: float, high: float) -> float:
        return self.share(low, high) / (high - low)

    def quantile(self, fraction: float) -> float:
        return float(self.values[round(fraction * (self.values.size - 1))])


def find_fault(voxels: NDArray[Any], low: float, high: float, size_mm: NDArray[np.float64]) -> Fault | None:
    """Say why a scan is not in HU, or return None if it may be.

    `low` and `high` are the extremes of its finite values, and `size_mm` its extent along each axis.
    """
    if low >= high:
        return Fault("the scan is blank", "Export it again")
    histogram = _sample(voxels, low, high)
    if low >= 0 and high <= 1:
        return Fault("the scan was probably normalised to 0...1, or is a mask")
    if _is_normalised(histogram):
        return Fault("the scan was probably normalised, for example to zero mean and unit variance")
    is_far_too_low = _is_far_too_low(histogram)
    if _is_too_high(histogram) and not is_far_too_low:
        return Fault(
            "air and soft tissue lie too high, so the rescale intercept was probably lost",
            "Set hu_offset to what must be added to every value, usually -1024 or -1000",
        )
    is_wide = np.count_nonzero(size_mm > _WIDEST_CROP_MM) >= 2
    if low >= 0 and (_has_dark_background(histogram) or is_wide):
        if high <= 255:
            return Fault("the scan was probably windowed to 8 bits, or is a label map")
        return Fault(
            "with no negative values, this is probably an MR scan, or a CT whose rescale intercept was lost",
            "For MR, use configs/ctmr.yaml. For such a CT, set hu_offset to the intercept, usually -1024",
        )
    if high < -200 or is_far_too_low or _is_too_low(histogram):
        return Fault(
            "next to nothing is as dense as soft tissue, so the rescale intercept may have been applied twice",
            "If so, set hu_offset to what must be added to every value, usually 1024 or 1000",
        )
    if histogram.share(-math.inf, -3100) > 0.05 and not _has_tissue_peak(histogram):
        return Fault("they spread far too widely, so the rescale slope was probably lost")
    if is_wide and (_is_raised(histogram) or _is_lowered(histogram)):
        return Fault(
            "air and soft tissue lie some hundred HU off, so the rescale intercept is probably wrong",
            "Set hu_offset to what must be added to every value to bring air to -1000",
        )
    clips = _find_clips(histogram)
    if clips:
        return Fault(
            f"they pile up at {' and '.join(f'{clip:g}' for clip in clips)}, so the scan was probably windowed"
        )
    return None


def _sample(voxels: NDArray[Any], low: float, high: float) -> _Histogram:
    """The extremes, and finite values from all over the scan."""
    flat = voxels.ravel(order="F")
    stride = max(flat.size // _SAMPLE_VOXELS, 1)
    while math.gcd(stride, flat.size) > 1:  # A stride that divides an axis would meet only some of its columns.
        stride += 1
    values = np.append(flat[::stride], [low, high]).astype(np.float32)
    return _Histogram(np.sort(values[np.isfinite(values)]))


def _is_normalised(histogram: _Histogram) -> bool:
    """Whether the values are small fractions, and not the whole numbers of a crop that holds only water."""
    is_small = histogram.quantile(0.001) > -30 and histogram.quantile(0.999) < 30
    return is_small and bool((histogram.values % 1).any())


def _has_dark_background(histogram: _Histogram) -> bool:
    """Whether many values lie near 0 and others far above, as around the patient in an MR scan."""
    return histogram.quantile(0.05) <= 0.05 * histogram.quantile(0.99)


def _has_tissue_peak(histogram: _Histogram) -> bool:
    """Whether fat and organs, with or without contrast, stand out from the values on both sides."""
    flanks = max(histogram.density(-600, -250), histogram.density(350, 700))
    return histogram.density(-150, 300) > 2 * flanks


def _is_too_high(histogram: _Histogram) -> bool:
    """Whether the body lies near 1000 or above, and no air where it belongs."""
    if histogram.quantile(0.01) > 700:
        return True
    # What lies near -1000 may be shifted padding. Real air shows in the voxels that are part air and part tissue.
    has_low_values = histogram.share(PADDING_BELOW, -200) > 0.002
    if has_low_values and histogram.share(150, 850) <= max(0.002, 10 * histogram.share(-900, -200)):
        return False
    # Dense bone reaches 1000 too, but it makes no narrow peak there, and comes with fat.
    flanks = max(histogram.density(450, 800), histogram.density(1350, 1700))
    has_peak = histogram.share(880, 1130) > 0.01 and histogram.density(880, 1130) > 3 * flanks
    is_mostly_dense = histogram.share(850, math.inf) > 0.25 * histogram.share(-900, math.inf)
    return has_peak or (is_mostly_dense and histogram.share(-200, -70) < 0.002)


def _is_far_too_low(histogram: _Histogram) -> bool:
    """Whether nearly all of the scan lies where only padding belongs."""
    lowest = histogram.between(-math.inf, PADDING_BELOW)
    if lowest.size <= 0.9 * histogram.values.size:
        return False
    is_padding = np.unique(lowest.round()).size < 200  # Padding has one value, or a few at its border.
    return not is_padding and not _has_tissue_peak(histogram)


def _is_too_low(histogram: _Histogram) -> bool:
    """Whether the body lies near -1000, and no soft tissue where it belongs."""
    tissue = histogram.share(-150, 300)
    if _has_tissue_peak(histogram) or tissue >= min(histogram.share(-850, -400), histogram.share(-1200, -150) / 4):
        return False
    # A crop of the lung looks similar, but has next to nothing below air's value.
    if histogram.share(-1750, -1200) > 0.005:
        return True
    body = histogram.between(PADDING_BELOW, math.inf)
    is_clipped = np.mean(body == body[0]) > 0.3
    return bool(np.median(body) < -900 and (histogram.share(-math.inf, -1050) > 0.01 or is_clipped))


def _is_raised(histogram: _Histogram) -> bool:
    """Whether a wide scan lies some hundred HU too high. A crop within a vessel can look the same."""
    if any(_has_tissue_at(histogram, shift) for shift in range(250, 1101, 25)):
        return True
    # With a smaller shift, a lean chest with contrast in its heart would fit.
    return any(_has_air_and_tissue_at(histogram, shift) for shift in range(450, 1101, 25))


def _is_lowered(histogram: _Histogram) -> bool:
    """Whether a wide scan lies some hundred HU too low. A crop within a dense lung can look the same."""
    if _has_lowered_air(histogram):
        return True
    if histogram.density(-600, -250) <= histogram.density(-150, 150):  # Then a peak below 0 is only fat.
        return False
    if any(_has_tissue_at(histogram, -shift) for shift in range(250, 651, 25)):
        return True
    # With a larger shift, padding would pass for the air, and lung for the tissue.
    return any(_has_air_and_tissue_at(histogram, -shift) for shift in range(250, 376, 25))


def _has_tissue_at(histogram: _Histogram, shift: float) -> bool:
    """Whether fat and organs make their peak at this value, and little lies near 0."""
    peak = (shift - 125, shift + 125)
    flanks = max(histogram.density(shift - 450, shift - 250), histogram.density(shift + 250, shift + 450))
    return histogram.density(*peak) > 3 * flanks and histogram.share(*peak) > max(0.03, 4 * histogram.share(-150, 150))


def _has_air_and_tissue_at(histogram: _Histogram, shift: float) -> bool:
    """Whether the histogram is a CT's, moved by `shift`: from below, nothing, then air or lung, a gap, and tissue."""
    air = (shift - 1100, shift - 700)
    gap = (shift - 600, shift - 250)
    tissue = (shift - 150, shift + 150)
    has_both = histogram.share(*air) > 0.02 and histogram.share(*tissue) > 0.05
    are_apart = min(histogram.density(*air), histogram.density(*tissue)) > 3 * histogram.density(*gap)
    return has_both and are_apart and histogram.share(shift + PADDING_BELOW, shift - 1150) < 0.002


def _has_lowered_air(histogram: _Histogram) -> bool:
    """Whether air, lung and soft tissue all lie some hundred HU too low, and not where they belong.

    Noise and the blurred border of padding reach as far down, but leave soft tissue near 0.
    """
    lowered = histogram.between(PADDING_BELOW, -1200)
    if lowered.size < 0.03 * histogram.values.size or histogram.share(-150, 150) > histogram.share(-650, -350):
        return False
    _, counts = np.unique(lowered.round(), return_counts=True)
    is_padding = counts.max() > lowered.size / 2
    return not is_padding and histogram.density(PADDING_BELOW, -1200) > 2 * histogram.density(-1050, -750)


def _find_clips(histogram: _Histogram) -> list[float]:
    """The ends of the window that a scan was clipped to, where they cut into the range that the network sees."""
    values, counts = np.unique(histogram.between(PADDING_BELOW, math.inf).round(), return_counts=True)
    floor = _find_pile(values, counts)
    negated_ceiling = _find_pile(-values[::-1], counts[::-1])
    clips = []
    if floor is not None and floor > -_HARMLESS_CLIP:
        clips.append(floor)
    if negated_ceiling is not None and -negated_ceiling < _HARMLESS_CLIP:
        clips.append(-negated_ceiling)
    return [clip + 0.0 for clip in clips]  # No "-0" in a message.


def _find_pile(values: NDArray[np.float32], counts: NDArray[np.intp]) -> float | None:
    """The value at the low end of a histogram where its tail was cut off and piled up, if there is one.

    Some voxels may lie below it, since resampling overshoots. A pile with no tail beside it is a flat phantom.
    """
    below = np.cumsum(counts) - counts
    is_at_the_end = (values < values[0] + 200) & (below < 4 * counts)
    for index in np.flatnonzero(is_at_the_end & (counts >= max(10, counts.sum() // 1000))):
        tail = counts[index + 1 : np.searchsorted(values, values[index] + 200)]
        if tail.size >= 20 and 5 * tail[:20].max() < counts[index] < 200 * tail.sum():
            return float(values[index])
    return None

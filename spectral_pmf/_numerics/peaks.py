"""Peak finding, deblending and width measurements of one-dimensional line profiles.

A *saddle ratio* is the height of the minimum between two peaks, divided by the lower peak.
"""

from itertools import pairwise

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks, peak_widths, savgol_filter

from .._typing import Array

# A saddle ratio below this separates two lines.
LINE_SADDLE_RATIO = 0.25
# A saddle ratio below this separates two peaks of one line.
PEAK_SADDLE_RATIO = 0.6
# A saddle ratio below this separates two sources. The minima between a disc's horns and between a
# cloud's clumps are shallower, as is the dip of a self-absorbed line.
SOURCE_SADDLE_RATIO = 0.3
# A separate line has at least this fraction of the profile's area.
MIN_LINE_AREA_FRACTION = 0.1
# A separate line has at least this fraction of the profile's maximum.
MIN_LINE_PEAK_FRACTION = 0.05
# A shorter run of zeros than this may be due to noise or flagged channels.
MIN_GAP_CHANNELS = 8
# Sigma of the Gaussian that removes minima due to noise, as a fraction of the profile's FWHM.
SMOOTHING_FWHM_FRACTION = 0.2


def find_runs(mask: Array) -> Array:
    """Return the (runs, 2) start and stop indices of each run of True in the 1-D ``mask``."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def find_prominent_peaks(values: Array, saddle_ratio: float, min_fraction: float) -> Array:
    """Return the indices of the prominent peaks of ``values``.

    A peak must reach ``min_fraction`` of the maximum, and the saddle between it and any higher
    peak must be below ``saddle_ratio`` times its height.
    """
    peaks, properties = find_peaks(values, height=min_fraction * values.max(), prominence=0)
    return peaks[properties["prominences"] > (1 - saddle_ratio) * properties["peak_heights"]]


def split_into_lines(
    profile: Array, saddle_ratio: float = LINE_SADDLE_RATIO, fwhm: float | None = None
) -> list[slice]:
    """Split ``profile`` at its minima below ``saddle_ratio``, and return each line's channel slice.

    The slices cover the whole profile. ``fwhm``, in channels, sets the smoothing that is applied
    first; by default it is measured on the highest peak.
    """
    if fwhm is None:
        fwhm = float(np.diff(locate_peak(profile)[1:])[0])
    if not fwhm > 0:
        return [slice(0, len(profile))]
    smoothed = gaussian_filter1d(profile / profile.max(), SMOOTHING_FWHM_FRACTION * fwhm)
    smoothed = np.pad(smoothed.clip(0), 1)
    peaks = find_prominent_peaks(smoothed, saddle_ratio, MIN_LINE_PEAK_FRACTION)
    cumulative_area = np.cumsum(smoothed) / max(smoothed.sum(), 1e-300)
    while len(peaks) > 1:
        edges = [0, *(i + smoothed[i:j].argmin() for i, j in pairwise(peaks)), len(profile)]
        area_fractions = np.diff(cumulative_area[edges])
        if area_fractions.min() >= MIN_LINE_AREA_FRACTION:
            return [slice(start, stop) for start, stop in pairwise(edges)]
        peaks = np.delete(peaks, area_fractions.argmin())
    return [slice(0, len(profile))]


def find_main_line(profile: Array, fwhm: float | None = None) -> slice:
    """Return the channel slice of the line that contains the maximum of ``profile``.

    The line ends at a deep minimum (see `split_into_lines`, which takes ``fwhm`` in channels), or
    at a long run of zeros, however little area lies beyond that.
    """
    peak = profile.argmax()
    nonzero = np.flatnonzero(profile)
    line = next(line for line in split_into_lines(profile, fwhm=fwhm) if peak < line.stop)
    gap_ends = nonzero[1:][np.diff(nonzero) > MIN_GAP_CHANNELS]
    start = gap_ends[gap_ends <= peak].max(initial=line.start)
    return slice(start, gap_ends[gap_ends > peak].min(initial=line.stop))


def locate_peak(profile: Array) -> tuple[float, float, float]:
    """Locate the highest peak of ``profile`` and its half maxima, in fractional channels.

    Returns
    -------
    position, left, right : float
        The peak and the half maximum on each side of it; NaN if ``profile`` has no positive value.
    """
    if not profile.max() > 0:
        return np.nan, np.nan, np.nan
    # Noise biases the peak high and the width low. A quadratic Savitzky-Golay filter over half the
    # line's width removes the noise without broadening the line.
    peak = int(profile.argmax())
    smoothed = np.convolve(profile, [0.25, 0.5, 0.25])[1:-1]
    left, right = locate_half_maxima(smoothed, peak, smoothed[peak])
    if (half_window := int((right - left) / 4)) >= 2:
        profile = savgol_filter(profile, 2 * half_window + 1, 2, mode="nearest")
        peak = int(profile.argmax())
    position = float(peak)
    height = profile[peak]
    if 0 < peak < len(profile) - 1:  # Use the vertex of the parabola through three channels.
        before, after = profile[[peak - 1, peak + 1]]
        offset = 0.5 * (after - before) / max(2 * height - before - after, 1e-300)
        position = peak + offset
        height = height + 0.25 * (after - before) * offset
    return position, *locate_half_maxima(profile, peak, height)


def measure_outer_width(profile: Array, axis: Array, fraction: float) -> float:
    """Return the width of ``profile`` between its outermost crossings of ``fraction`` of its peak.

    The width is in the unit of ``axis``, which holds the channel centres. It is NaN if the profile
    does not fall to that level at both ends of the axis.
    """
    level = fraction * profile.max()
    above = np.flatnonzero(profile >= level)
    if not level > 0 or above[0] == 0 or above[-1] == len(profile) - 1:
        return np.nan
    brackets = [above[0] - 1, above[0]], [above[-1] + 1, above[-1]]
    left, right = (np.interp(level, profile[bracket], axis[bracket]) for bracket in brackets)
    return float(abs(right - left))


def locate_half_maxima(profile: Array, peak: int, height: float) -> tuple[float, float]:
    """Locate the crossings of ``height / 2`` that are nearest to channel ``peak`` of ``profile``.

    Returns
    -------
    left, right : float
        Fractional channels. Both are ``peak`` if the profile does not exceed that level there.
    """
    drop = profile[peak] - height / 2
    if len(profile) == 1 or not drop > 0:
        return peak, peak
    prominence = np.array([drop], float), np.array([0]), np.array([len(profile) - 1])
    *_, left, right = peak_widths(profile, [peak], 1.0, prominence)
    return left[0], right[0]

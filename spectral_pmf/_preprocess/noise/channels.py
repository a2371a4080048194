"""Classification of channels: those with lines, the line-free ones, and those with excess noise.

Throughout, ``Z`` is a (channels, pixels) sample in which each spectrum is scaled to about unit
noise, and ``beam_count`` is the number of spectra in it that have independent noise.
"""

import numpy as np
from scipy import ndimage
from scipy.special import ndtr

from ..._typing import Array

# A channel's asymmetry, sum(x |x|) / sum(x^2), is the fraction of its power that a compact source
# holds, or 1.6 times a uniform offset in sigmas. The core of a line needs at least this asymmetry.
MIN_CORE_ASYMMETRY = 0.08
# The wing of a line needs at least this asymmetry.
MIN_WING_ASYMMETRY = 0.06
# These asymmetries are sufficient for a core and for a wing, however few the spectra are.
SUFFICIENT_CORE_ASYMMETRY, SUFFICIENT_WING_ASYMMETRY = 0.5, 0.6
# The variance of the asymmetry of noise, times the number of values. It is 3 for a Gaussian, and
# real noise has heavier tails.
ASYMMETRY_VARIANCE = 5
# A statistic is significant at this many standard errors.
SIGNIFICANCE_SIGMA = 4
# A line extends from its core through the channels whose asymmetry has this many standard errors.
WING_SIGMA = 1.5
# The asymmetry is averaged over these numbers of channels, up to a twentieth of the spectral axis.
ASYMMETRY_WINDOWS = 1, 5, 25
# Channels with this multiple of the power of the faintest ones hold sidelobes, and not only noise.
MAX_LINE_FREE_POWER_RATIO = 3
# The line-free channels are used only if there are at least this many.
MIN_LINE_FREE_CHANNELS = 5
# They must also be at least this fraction of all channels.
MIN_LINE_FREE_FRACTION = 0.1
# A sample of this many pixels is too small to be split by brightness.
MIN_SPLIT_PIXELS = 64
# The quantiles of a channel need this many spectra.
MIN_QUANTILE_SPECTRA = 30
# The standard error of the one-sigma quantile, in sigmas, times the root of the number of values.
QUANTILE_ERROR = 1.5
# The noise of a single noisy channel is this multiple of what its second difference implies.
SINGLE_CHANNEL_GAIN = 1.5**0.5
# At these channel lags the true correlation of the noise is zero.
UNCORRELATED_LAGS = 7, 11
# The median of the square of a standard normal variable.
MEDIAN_CHI2 = 0.455


def compute_binned_power(Z: Array) -> Array:
    """Return the (pixels,) sums of squares of ``Z`` after summing it in bins of 1 to 8 channels."""
    width = max(1, min(8, len(Z) // 16))
    binned = Z[: len(Z) // width * width].reshape(-1, width, Z.shape[1]).sum(1)
    return np.einsum("ci,ci->i", binned, binned)


def select_faint_pixels(power: Array) -> Array:
    """Return the indices of the pixels with at most the median ``power``; of all, if few."""
    return np.flatnonzero((power <= np.median(power)) | (len(power) <= MIN_SPLIT_PIXELS))


def estimate_noise_excess(Z: Array, beam_count: float) -> Array:
    """Return each channel's noise relative to the typical one if significantly higher, or else 1.

    Noise gives second differences of both signs, whereas a line gives one sign. Lines with a
    velocity gradient give both signs too, but in many adjacent channels, and they do not widen the
    lower tail of a channel's values. The result is an initial estimate, which is too high next to a
    noisy channel. Blanks in ``Z`` are NaN.
    """
    uniform = np.ones(len(Z), np.float32)
    if Z.shape[1] < MIN_QUANTILE_SPECTRA or len(Z) < MIN_LINE_FREE_CHANNELS:
        return uniform
    threshold = 1 + SIGNIFICANCE_SIGMA * (QUANTILE_ERROR / np.sqrt(min(beam_count, Z.shape[1])))
    lower, upper = _compute_quantiles(np.diff(Z, 2, axis=0), ndtr(-1), ndtr(1))
    excess = np.pad(_normalize_by_median(np.minimum(-lower, upper)), 1, "edge")
    if not (excess > threshold).any():
        return uniform
    tail = _normalize_by_median(np.diff(_compute_quantiles(Z, ndtr(-2), ndtr(-1)), axis=0)[0])
    neighbours = ndimage.maximum_filter(excess, footprint=[1, 0, 0, 0, 1], mode="mirror")
    excess = np.where(excess > 2 * neighbours, excess, np.minimum(excess, threshold * tail))
    return np.where(excess > threshold, SINGLE_CHANNEL_GAIN * excess, uniform).astype(np.float32)


def _compute_quantiles(Z: Array, *fractions: float) -> Array:
    """Return the (fractions, channels) quantiles of ``Z``; zero for a channel with few values.

    This is many times faster than `numpy.nanquantile`.
    """
    counts = np.isfinite(Z).sum(1)
    values = np.sort(Z, axis=1)[np.arange(len(Z)), np.outer(fractions, counts).astype(int)]
    return np.where(counts >= MIN_QUANTILE_SPECTRA, values, 0)


def _normalize_by_median(values: Array) -> Array:
    """Divide ``values`` by the median of the positive ones, if there are any."""
    return values / np.median(values[values > 0]) if (values > 0).any() else values


def has_enough_channels(line_free: Array) -> bool:
    """Return whether the mask ``line_free`` has enough channels to measure the noise in."""
    min_count = max(MIN_LINE_FREE_CHANNELS, MIN_LINE_FREE_FRACTION * len(line_free))
    return bool(line_free.sum() >= min_count)


def find_line_free_channels(Z: Array, power: Array, beam_count: float) -> Array:
    """Return the mask of the channels of ``Z`` whose values are symmetric about zero.

    They must be so both in all pixels and in those with the highest (pixels,) ``power``. The mask
    is empty if there are too few such channels.
    """
    n_channels, n_pixels = Z.shape
    # Stripes and common baselines make the spectra less independent than the beam implies.
    beam_count = min(beam_count, 2 * _count_independent_spectra(Z))
    has_line, squares = _find_asymmetric_channels(Z, beam_count)
    if n_pixels >= MIN_SPLIT_PIXELS:
        count = max(16, n_pixels // 32)
        brightest = Z[:, np.argpartition(power, -count)[-count:]]
        # The brightest pixels are adjacent, so fewer of them are independent than in all the map.
        has_line |= _find_asymmetric_channels(brightest, max(1, beam_count * count / n_pixels / 4))[
            0
        ]
    # A source and its negative bowl can cancel in the asymmetry, but not in the tails: they double
    # the mean square at a given mean absolute value.
    has_line |= squares * n_pixels > np.pi / 2 * np.abs(Z).sum(1) ** 2 * (2 + 5 / beam_count**0.5)
    line_free = ~ndimage.maximum_filter1d(has_line, 3)
    max_squares = MAX_LINE_FREE_POWER_RATIO * np.sort(squares)[n_channels // 20]
    return line_free & (has_enough_channels(line_free) and squares[line_free].min() < max_squares)


def _find_asymmetric_channels(Z: Array, beam_count: float) -> tuple[Array, Array]:
    """Find the runs of asymmetric channels in ``Z``, by hysteresis thresholding.

    Returns
    -------
    has_line : ndarray
        The (channels,) mask of the runs that contain a significant channel.
    squares : ndarray
        The sum of squares of each channel.
    """
    sums = np.stack([np.einsum("ci,ci->c", Z, other) for other in (np.abs(Z), Z)]).astype(float)
    has_line = np.zeros(len(Z), bool)
    for width in {min(width, len(Z) // 20) | 1 for width in ASYMMETRY_WINDOWS}:
        # In a running sum, the rounding error of a bright line would exceed the noise beyond it.
        signed, squares = ndimage.convolve1d(sums, np.full(width, 1 / width), mode="mirror")
        error = np.sqrt(ASYMMETRY_VARIANCE / (beam_count * max(1, width / 2)))
        # Relative to the fainter channels, a bright line is significant even in one spectrum.
        noise_squares = np.minimum(squares, (1 + error) ** 2 * np.sort(squares)[len(Z) // 3])
        threshold = SIGNIFICANCE_SIGMA * error
        core_asymmetry = np.clip(threshold, MIN_CORE_ASYMMETRY, SUFFICIENT_CORE_ASYMMETRY)
        wing_asymmetry = np.clip(WING_SIGMA * error, MIN_WING_ASYMMETRY, SUFFICIENT_WING_ASYMMETRY)
        is_core = np.abs(signed) > np.maximum(threshold * noise_squares, core_asymmetry * squares)
        is_wing = is_core | (np.abs(signed) > wing_asymmetry * squares)
        run_labels = np.cumsum(~is_wing)
        has_line |= is_wing & (np.bincount(run_labels, is_core) > 0)[run_labels]
    return has_line, sums[1]


def _count_independent_spectra(Z: Array) -> float:
    """Count the independent spectra from the sample correlation of distant channels."""
    if len(Z) < 4 * max(UNCORRELATED_LAGS):
        return np.inf
    # 200 channels are enough, and clipping the second differences suppresses bright lines.
    rows = np.diff(Z[:200], 2, axis=0).clip(-8, 8)
    rows /= np.sqrt(np.einsum("ci,ci->c", rows, rows) + 1e-30)[:, None]
    correlations = [np.einsum("ci,ci->c", rows[lag:], rows[:-lag]) for lag in UNCORRELATED_LAGS]
    return max(MEDIAN_CHI2 / (float(np.median(np.concatenate(correlations) ** 2)) + 1e-9), 1.0)

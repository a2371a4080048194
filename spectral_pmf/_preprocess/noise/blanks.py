"""Identification of fill values, attenuated channels, and data clipped or masked to the signal."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import median_filter

from ..._blocks.first_pass import Sample
from ..._typing import Array
from .model import NOISE_FREE_METHOD, Noise
from .planning import MIN_CHANNEL_COUNT, MIN_SPECTRUM_COUNT

# The brightest spectrum lies at this many standard deviations of the prior on blank voxels.
BRIGHTEST_SPECTRUM_SIGMA = 3.0
# That prior lowers an amplitude by at most this fraction when half of its line is blank.
MAX_BLANK_WEIGHT = 0.01
# A signal mask blanks at least this fraction of the voxels.
MIN_MASKED_VOXEL_FRACTION = 0.1
# A signal mask affects at least this fraction of the spectra.
MIN_MASKED_SPECTRUM_FRACTION = 0.7
# Values that were cut at a threshold accumulate above it. Their lowest decile then spans less than
# this fraction of the range from the minimum to the median. In noise it spans 0.7.
MAX_DECILE_SPAN = 0.35
# A mask's threshold is near the noise: within this multiple of the median step between channels.
MAX_THRESHOLD_STEPS = 20
# Different tunings can blank this fraction of the channels at the two ends of a mosaic's spectra.
MAX_TUNING_BLANK_FRACTION = 0.45
# In a signal mask, the mean value adjacent to a blank is below this fraction of the interior mean.
MAX_EDGE_RATIO = 0.85
# Fewer equal voxels than this can occur by chance, without a fill value.
MIN_FILL_COUNT = 8
# A fill value occurs at least this many times as often as the nearest other values.
MIN_FILL_COUNT_RATIO = 3
# If this fraction of the other values are close to a value, it is the lower limit of the data.
MAX_CLOSE_FRACTION = 0.05
# This many values are enough to find the most frequent one, or a median.
SUBSAMPLE_SIZE = 4096
# No measurement has an rms below this fraction of the noise of the surrounding channels. The gaps
# between sky lines are only a few times quieter than the lines.
MIN_RMS_RATIO = 0.1


def with_blank_prior(noise: Noise, sample: Sample) -> Noise:
    """Return ``noise`` with the weight of the prior that a blank voxel is zero.

    The prior allows for the brightest spectrum of ``sample``. In data that are masked to their
    signal, a blank has the full weight of a measured zero.
    """
    is_fitted = noise.mask.footprint[sample.pixels]
    data = sample.data
    if not (is_fitted.all() and noise.valid_channels.all()):
        data = np.compress(is_fitted, data[noise.valid_channels], axis=1)
    is_measured = noise.method not in ("supplied", NOISE_FREE_METHOD)
    if is_signal_masked(data) or (is_measured and is_clipped(data)):
        return replace(noise, masked_to_signal=True, blank_weight=1.0)
    snr = data / noise.sigma[sample.pixels[noise.mask.footprint]].astype(noise.dtype)
    snr *= noise.channel_scale[noise.valid_channels, None].astype(snr.dtype)
    snr[~np.isfinite(snr)] = 0
    max_power = float(np.einsum("ci,ci->i", snr, snr).max(initial=0) - len(data))
    min_power = BRIGHTEST_SPECTRUM_SIGMA**2 / MAX_BLANK_WEIGHT
    weight = BRIGHTEST_SPECTRUM_SIGMA**2 / max(max_power, min_power)
    return replace(noise, masked_to_signal=False, blank_weight=weight)


def add_empty_channels(noise: Noise, full_noise: Noise, data: Array, channel_mask: Array) -> Noise:
    """Return ``noise`` with the channels that a signal mask or clipping has emptied made valid.

    Otherwise nothing would keep a Doppler-shifted line out of them. Only those in ``channel_mask``
    are added. ``data`` is the (channels, pixels) sample, and ``full_noise`` holds the supplied
    sigma of the empty channels, if there is one.
    """
    valid = noise.valid_channels
    if valid.all() or not (noise.masked_to_signal or is_clipped(data[valid])):
        return noise
    is_empty = (data == 0).all(1)
    if noise.masked_to_signal:  # A NaN channel between valid ones may have been flagged instead.
        is_interior = np.logical_or.accumulate(valid) & np.logical_or.accumulate(valid[::-1])[::-1]
        is_empty |= np.isnan(data).all(1) & ~is_interior
    sigma = full_noise.channel_sigma if noise.method == "supplied" else 1.0
    is_added = is_empty & channel_mask & ~valid
    return replace(noise, channel_sigma=np.where(is_added, sigma, noise.channel_sigma))


def find_attenuated_channels(noise: Noise, sample: Sample) -> Array:
    """Return the mask of the channels in which ``sample`` is far below the surrounding ``noise``.

    Such channels were flagged or filtered, so their signal is attenuated like their noise. With
    weights from that noise, they would force the model to zero. ``sample`` must include the
    baseline. The surrounding noise is a running median over a quarter of the channels, which
    preserves gradients and steps.
    """
    is_attenuated, valid = np.zeros(len(sample.data), bool), noise.valid_channels
    if noise.is_nominal or noise.method == "supplied":
        return is_attenuated
    snr = sample.data[valid] / noise.mask.embed(noise.sigma)[sample.pixels]
    counts = np.isfinite(snr).sum(1)
    window = max(len(snr) // 4, MIN_CHANNEL_COUNT) | 1
    min_rms = MIN_RMS_RATIO * median_filter(noise.channel_sigma[valid], window, mode="mirror")
    is_low = np.nansum(snr**2, axis=1) < counts * min_rms**2
    is_attenuated[valid] = is_low & (counts >= MIN_SPECTRUM_COUNT)
    return is_attenuated


def is_clipped(data: Array) -> bool:
    """Return whether the negative values of ``data`` appear to have been set to zero."""
    return bool(not (data < 0).any() and np.mean(data == 0) > MIN_MASKED_VOXEL_FRACTION)


def is_signal_masked(data: Array) -> bool:
    """Return whether the NaNs in the (channels, pixels) ``data`` were selected by voxel value.

    Either the values are truncated from below, or the spectra are blank on both sides of a line
    and decrease towards the blanks.
    """
    is_blank = np.isnan(data)
    is_widespread = is_blank.any(0).mean() >= MIN_MASKED_SPECTRUM_FRACTION
    if is_blank.mean() < MIN_MASKED_VOXEL_FRACTION or not is_widespread:
        return False
    steps = np.abs(np.diff(data, axis=0))
    steps = steps[np.isfinite(steps)]
    max_threshold = MAX_THRESHOLD_STEPS * (np.median(steps) if len(steps) else np.inf)
    minimum, decile, median = np.quantile(data[~is_blank], [0, 0.1, 0.5])
    is_truncated = minimum > 0 and decile - minimum < MAX_DECILE_SPAN * (median - minimum)
    return bool(is_truncated and decile < max_threshold) or _has_faint_edges(data, is_blank)


def _has_faint_edges(data: Array, is_blank: Array) -> bool:
    """Return whether the spectra in ``data`` are significantly fainter next to their blanks."""
    leading_count, trailing_count = is_blank.argmin(0), is_blank[::-1].argmin(0)
    # The channel range of a tuning reaches one end of the spectral axis, or covers most of it.
    is_wide = leading_count + trailing_count < MAX_TUNING_BLANK_FRACTION * len(data)
    is_tuning = (np.minimum(leading_count, trailing_count) == 0) | is_wide
    is_edge = (np.roll(is_blank, 1, 0) | np.roll(is_blank, -1, 0)) & ~is_blank
    interior, edges = data[~(is_blank | is_edge)], data[is_edge]
    if is_tuning.mean() > 0.5 or not len(interior):
        return False
    mean = interior.mean(dtype=float)
    error = edges.std(dtype=float) * np.hypot(len(edges) ** -0.5, len(interior) ** -0.5)
    return bool(mean > 0 and edges.mean(dtype=float) < MAX_EDGE_RATIO * mean - 6 * error)


def find_fill_value(data: Array) -> float | None:
    """Return a value, such as 0 or -999, that occurs too often in ``data`` to be a measurement."""
    subsample = data.ravel()[:: max(1, data.size // SUBSAMPLE_SIZE) | 1]
    values, counts = np.unique(subsample[np.isfinite(subsample)], return_counts=True)
    minimum, maximum = np.fmin.reduce(data, axis=None), np.fmax.reduce(data, axis=None)
    for value in (minimum, maximum, *values[counts.argsort()[-1:]], 0.0):
        count = np.count_nonzero(data == value)
        # In data without negative values, zeros come from clipping or from a model's line wings.
        if count < MIN_FILL_COUNT or not np.isfinite(value) or value == 0 == minimum:
            continue
        if not len(distances := np.abs(data[np.isfinite(data) & (data != value)] - value)):
            continue
        # In quantized data the next value is about as frequent, and the line wings of a model
        # converge to its lower limit.
        min_distance = distances.min()
        median_distance = np.median(distances[:: max(1, len(distances) // SUBSAMPLE_SIZE)])
        is_isolated = min_distance > median_distance / 2 > 0 and len(values) > 2 * MIN_FILL_COUNT
        radius = max(1.5 * min_distance, 1e-3 * median_distance * (value in (minimum, maximum)))
        close_count = np.count_nonzero(distances < radius)
        is_frequent = count > MIN_FILL_COUNT_RATIO * close_count + MIN_FILL_COUNT
        if is_isolated or (is_frequent and close_count < MAX_CLOSE_FRACTION * len(distances)):
            return float(value)
    return None

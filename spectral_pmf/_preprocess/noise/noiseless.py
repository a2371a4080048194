"""Recognition of model cubes, which have no noise to measure."""

import numpy as np

from ..._typing import Array

# The relative rounding error of a few operations in single precision.
ROUNDING_ERROR = 2e-7
# At least this fraction of a model's values lie in the far wings of its lines.
MIN_WING_FRACTION = 0.1
# If no value is negative, those wings are below this fraction of the peak of their spectrum.
MAX_POSITIVE_WING_LEVEL = 1e-3
# If there are negative values, they are below this fraction of the overall peak.
MAX_SIGNED_WING_LEVEL = 1e-9
# The second difference of a model changes its sign at most this often per time that it keeps it.
# In noise the ratio is 0.6 or more.
MAX_SIGN_CHANGE_RATIO = 0.25
# A scatter below this fraction of the signal may be the truncation error of a low-rank model.
MAX_RESIDUAL_FRACTION = 1e-4
# It is taken for that if it also varies over the map by this factor.
MIN_RESIDUAL_RANGE = 3
# This many spectra are enough to show whether there is noise.
TESTED_SPECTRUM_COUNT = 64
# A run of fewer non-zero channels has too few second differences for the smoothness test.
MIN_RESOLVED_CHANNELS = 5
# Clipping sets half of the noise to zero; a sparse model has at least this fraction of zeros.
MIN_SPARSE_ZERO_FRACTION = 0.6
# Values cut at a threshold accumulate above it: their lowest decile is within this ratio of it.
MAX_THRESHOLD_RATIO = 2.0


def has_no_noise(data: Array, valid_channels: Array) -> bool:
    """Return whether the ``valid_channels`` of the (channels, pixels) ``data`` are a model."""
    # All-zero channels may be padding around clipped noise, and count only around a narrow line.
    is_narrow = valid_channels.sum() < MIN_RESOLVED_CHANNELS
    valid_data = data[valid_channels]
    return _is_smooth_model(valid_data) or _is_sparse_model(data if is_narrow else valid_data)


def _is_smooth_model(data: Array) -> bool:
    """Return whether the (channels, pixels) ``data`` are resolved lines without noise."""
    data = data[:, :: max(1, data.shape[1] // TESTED_SPECTRUM_COUNT)]
    data = np.where(np.isfinite(data), data, 0).astype(float)
    peak, is_nonzero = np.abs(data).max(), data != 0
    if data.min() < -ROUNDING_ERROR * peak:
        is_wing = np.abs(data[is_nonzero]) < MAX_SIGNED_WING_LEVEL * peak
        return bool(is_wing.mean() > MIN_WING_FRACTION)
    lines = data - data.min(0).clip(0)  # Without noise, the wings converge to the continuum.
    is_wing = (lines > 0) & (lines < MAX_POSITIVE_WING_LEVEL * lines.max(0))
    if is_wing.sum() > MIN_WING_FRACTION * is_nonzero.sum() or _is_rank_deficient(data):
        return True
    # Lines whose wings were set to zero are smooth, unlike clipped or masked noise.
    signs = np.sign(np.diff(np.where(is_nonzero, data, np.nan), 2, axis=0))
    products = signs[1:] * signs[:-1]
    is_smooth = np.sum(products < 0) < MAX_SIGN_CHANGE_RATIO * np.sum(products > 0)
    return bool(np.mean(~is_nonzero) > MIN_WING_FRACTION and is_smooth)


def _is_sparse_model(data: Array) -> bool:
    """Return whether the (channels, pixels) ``data`` are unresolved lines between exact zeros.

    Particle codes write such cubes. Noise would show as negative values or as a mask's threshold.
    """
    if (data < 0).any() or np.mean(data == 0) < MIN_SPARSE_ZERO_FRACTION:
        return False
    is_positive = data > 0
    run_count = np.count_nonzero(np.diff(is_positive, axis=0, prepend=False) & is_positive)
    if not 0 < np.count_nonzero(is_positive) < MIN_RESOLVED_CHANNELS * run_count:
        return False
    minimum, decile = np.quantile(data[is_positive], [0, 0.1])
    return bool(decile > MAX_THRESHOLD_RATIO * minimum)


def is_model_residual(data: Array, sigma: Array) -> bool:
    """Return whether the measured (pixels,) ``sigma`` is the low-rank residual of a model.

    That is tiny compared with the (channels, pixels) ``data``, and, unlike noise, it is many times
    higher in some pixels than in others.
    """
    magnitudes = np.abs(data, where=np.isfinite(data), out=np.zeros_like(data)).mean(0)
    low, high = np.percentile(sigma, [5, 95])
    is_tiny = np.median(sigma) < MAX_RESIDUAL_FRACTION * np.median(magnitudes)
    return bool(is_tiny and high > MIN_RESIDUAL_RANGE * low and not (data < 0).any())


def _is_rank_deficient(data: Array) -> bool:
    """Return whether half of the singular values of ``data`` are only rounding errors."""
    values = np.linalg.svd(data / max(data.max(), 1e-300), compute_uv=False)
    return bool(np.median(values) * np.sqrt(len(values)) < ROUNDING_ERROR / 2 * values[0])

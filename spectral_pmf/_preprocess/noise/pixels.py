"""Measurement of the noise of each pixel according to a `NoisePlan`."""

import numpy as np

from ..._numerics.footprint import crop_footprint
from ..._numerics.kernels import compile_kernel
from ..._numerics.spikes import interpolate_spikes
from ..._typing import Array
from . import planning
from .planning import Method, NoisePlan
from .pooling import smooth_variance

# A spectrum holds emission if the sum of its supposed noise exceeds this many standard errors.
MAX_SUM_SIGMA = 4.5
# Its noise is then measured from its negative values alone, if there are at least this many.
MIN_NEGATIVE_COUNT = 8
# Values beyond this multiple of the mean absolute value, which is 5 sigma, are outliers.
OUTLIER_RATIO = 6.5


def extract_noise(data: Array, plan: NoisePlan) -> tuple[Array, Array]:
    """Remove the signal from the (channels, pixels) ``data``, as ``plan`` prescribes.

    Returns
    -------
    noise : ndarray
        The (rows, pixels) noise in units of ``plan.scale``; NaN where it is unknown.
    gains : ndarray
        The variance of each row relative to that of the noise in a typical channel.
    """
    scales = 1 / (plan.scale * plan.channel_sigma[plan.channels])
    data, has_blanks = _scale_channels(data, plan.channels, scales.astype(data.dtype))
    if plan.method is Method.DIFFERENCES:
        return np.diff(data, 2, axis=0), np.full(len(data) - 2, 6.0)
    if plan.method is Method.EMPTY:
        data[:, np.nansum(data, 0) >= 0] = np.nan
    if plan.method is Method.RESIDUALS:
        is_blank = ~np.isfinite(data) if has_blanks else None
        data = interpolate_spikes(data)[0]
        residual = plan.signal.project_out(data)
        if is_blank is not None:
            for _ in range(planning.MAX_ITERATIONS):  # Impute the blanks from the signal.
                data = data - residual * is_blank
                residual = plan.signal.project_out(data)
            residual[is_blank | (is_blank.mean(0) > planning.MAX_BLANK_FRACTION)] = np.nan
        data = residual.astype(np.float32, copy=False)
    return data, plan.signal.retained


def extract_unit_noise(data: Array, plan: NoisePlan) -> Array:
    """Return the noise of ``data`` for measuring its spatial correlation.

    If there are enough channels, each pixel is divided by its rms, and outliers are clipped.
    """
    noise = extract_noise(data, plan)[0]
    if plan.method is Method.EMPTY:
        return plan.signal.project_out(noise)
    if len(noise) < planning.NARROW_BAND_CHANNELS:
        return noise
    gains = np.ones(len(noise), np.float32)
    squares, counts = _sum_clipped_squares(np.ascontiguousarray(noise), gains, np.inf)
    with np.errstate(all="ignore"):
        return (noise / np.sqrt(squares.sum(0) / counts.sum(0))).clip(-4, 4)


def sum_noise_squares(data: Array, plan: NoisePlan) -> tuple[Array, Array]:
    """Return the (2, pixels) sums of squares and counts of the noise in each half of a spectrum."""
    noise, gains = extract_noise(data, plan)
    length = max(2 * plan.signal.spectral.sum() - 1, 1.0)
    return _sum_clipped_squares(noise, gains.astype(np.float32), MAX_SUM_SIGMA * length**0.5)


def compute_pixel_sigma(squares: Array, counts: Array, footprint: Array, plan: NoisePlan) -> Array:
    """Return the smoothed noise of the pixels in ``footprint``, from `sum_noise_squares`."""
    if not np.any(squares > 0):
        raise planning.make_estimation_error(
            "the channels that could show it are blank or constant"
        )
    mask = crop_footprint(footprint)
    if mask.all():
        squares, counts = squares.reshape(2, *mask.shape), counts.reshape(2, *mask.shape)
    else:
        images = np.zeros((2, 2, *mask.shape), np.float32)
        images[0][:, mask], images[1][:, mask] = squares, counts
        squares, counts = images
    value_count = float(plan.signal.retained.sum())
    variance = smooth_variance(squares, counts, 0, value_count, plan.signal.spectral)
    return plan.scale * np.sqrt(variance[mask], dtype=float)


@compile_kernel
def _scale_channels(data: Array, channels: Array, scales: Array) -> tuple[Array, bool]:
    """Return ``data[channels] * scales[:, None]`` as float32, and whether that has blanks."""
    scaled = np.empty((len(channels), data.shape[1]), np.float32)
    blank_count = 0
    for row in range(len(channels)):
        channel, scale = channels[row], scales[row]
        for i in range(data.shape[1]):
            value = np.float32(data[channel, i] * scale)
            scaled[row, i] = value
            blank_count += not abs(value) < np.float32(np.inf)
    return scaled, blank_count > 0


@compile_kernel
def _sum_clipped_squares(noise: Array, gains: Array, max_sum_sigma: float) -> tuple[Array, Array]:
    """Return the (2, pixels) sums of ``noise**2`` and of ``gains`` over each half of the channels.

    Outliers are excluded. So are the positive values of a spectrum whose sum exceeds
    ``max_sum_sigma`` standard errors.
    """
    m, n = noise.shape
    zero = np.float32(0)
    one = np.float32(1)
    positive_sum = np.zeros(n, np.float32)
    negative_sum = np.zeros(n, np.float32)
    valid_count = np.zeros(n, np.float32)
    negative_count = np.zeros(n, np.float32)
    for c in range(m):
        for i in range(n):
            is_valid = abs(noise[c, i]) < np.float32(np.inf)
            value = noise[c, i] if is_valid else zero
            positive_sum[i] += max(value, zero)
            negative_sum[i] -= min(value, zero)
            valid_count[i] += one if is_valid else zero
            negative_count[i] += one if value < zero else zero
    upper = np.empty(n, np.float32)
    lower = np.empty(n, np.float32)
    for i in range(n):
        sum_error = negative_sum[i] / negative_count[i] * (valid_count[i] * np.pi / 2) ** 0.5
        has_emission = positive_sum[i] - negative_sum[i] > max_sum_sigma * sum_error
        lower[i] = -OUTLIER_RATIO * (positive_sum[i] + negative_sum[i]) / valid_count[i]
        upper[i] = 0 if has_emission and negative_count[i] >= MIN_NEGATIVE_COUNT else -lower[i]
    squares = np.zeros((2, n), np.float32)
    counts = np.zeros((2, n), np.float32)
    for c in range(m):
        half, gain = 2 * c // m, gains[c]
        for i in range(n):
            value = noise[c, i]
            is_used = (lower[i] < value) & (value < upper[i])
            squares[half, i] += value * value if is_used else zero
            counts[half, i] += gain if is_used else zero
    return squares, counts

"""Masks of the channels in which the principal spectra contain lines."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from ..._numerics.peaks import find_runs
from ..._typing import Array

# The noise may be correlated over this many channels, as after Hanning smoothing.
CORRELATED_CHANNELS = 3
# The median absolute value of a standard normal variable.
NORMAL_MAD = 0.6745
# Hysteresis thresholds: a line is a run of channels above the wing's that reaches the core's.
LINE_CORE_SIGMA = 4.5
LINE_WING_SIGMA = 2.0
# A line's wings are below the noise for this fraction of its width, on each side.
MARGIN_FRACTION = 0.1


def detect_line_channels(residual: Array, floor: Array, fitted: Array, leverage: Array) -> Array:
    """Return the mask of the channels where any spectrum is significant on any smoothing scale.

    Parameters
    ----------
    residual : ndarray
        The (channels, count) baseline-subtracted spectra, with unit noise.
    floor : ndarray
        Their (channels, count) systematic error, which smoothing does not reduce.
    fitted : ndarray
        The mask of the channels of the baseline fit. A line must exceed the scatter in those.
    leverage : ndarray
        The (channels,) variance of the fitted baseline.
    """
    line_mask = np.zeros(len(residual), bool)
    width = CORRELATED_CHANNELS
    while width <= max(len(line_mask) // 4, CORRELATED_CHANNELS) and not line_mask.all():
        magnitudes = np.abs(uniform_filter1d(residual, width, axis=0, mode="constant"))
        sigma = (CORRELATED_CHANNELS / width) ** 0.5
        if len(reference := magnitudes[fitted & ~line_mask]):
            middle = len(reference) // 2
            sigma = np.maximum(sigma, np.partition(reference, middle, axis=0)[middle] / NORMAL_MAD)
        sigma = np.hypot(sigma * np.sqrt(1 + width * leverage)[:, None], floor)
        snr = np.zeros((residual.shape[1], len(residual) + 1))  # Column 0 separates the spectra.
        snr[:, 1:] = (magnitudes / sigma).T
        labels = np.cumsum(snr < LINE_WING_SIGMA)
        has_core = np.bincount(labels, snr.ravel() > LINE_CORE_SIGMA) > 0
        line_mask |= np.max((snr >= LINE_WING_SIGMA) & has_core[labels].reshape(snr.shape), 0)[1:]
        residual = residual * ~line_mask[:, None]  # The next scale must not smear a bright line.
        width *= 3
    return line_mask


def detect_high_curvature(spectra: Array) -> Array:
    """Return the mask of the channels where ``spectra`` are more curved than any baseline.

    The second differences of the (channels, count) ``spectra`` are compared to their quartile.
    """
    width = max(len(spectra) // 24, min(CORRELATED_CHANNELS, len(spectra) // 8), 1)
    smoothed = uniform_filter1d(spectra, width, axis=0)
    curvature = smoothed[2 * width :] - 2 * smoothed[width:-width] + smoothed[: -2 * width]
    power = np.pad(uniform_filter1d(np.sum(curvature**2, axis=1), width), width, "edge")
    return power > LINE_CORE_SIGMA**2 * np.quantile(power, 0.25)


def select_line_free(line_mask: Array, min_count: int) -> Array:
    """Return the mask of the channels outside ``line_mask``, with a margin if enough remain.

    The outermost channels are added if there are fewer than ``min_count``.
    """
    dilated = line_mask.copy()
    for start, stop in find_runs(line_mask):
        margin = int(MARGIN_FRACTION * (stop - start))
        dilated[max(start - margin, 0) : stop + margin] = True
    for line_free in (~dilated, ~line_mask):
        if line_free.sum() >= max(min_count, np.count_nonzero(~line_mask) / 2):
            return line_free
    line_free[: min_count // 2] = line_free[len(line_free) - min_count // 2 :] = True
    return line_free


def dilate_into_absorption(line_mask: Array, absorption_mask: Array) -> Array:
    """Dilate by one channel each run of ``line_mask`` that has absorption on both sides.

    The flanks of a line inside an absorption trough, such as a Balmer line, lie below the baseline.
    """
    dilated = line_mask.copy()
    for start, stop in find_runs(line_mask):
        if start > 0 and stop < len(line_mask) and absorption_mask[[start - 1, stop]].all():
            dilated[start - 1 : stop + 1] = True
    return dilated

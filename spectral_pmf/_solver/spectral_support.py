"""The spectral support of profiles: the channels in which their lines are significant.

Non-negativity biases a fit, because in empty channels and pixels it retains only the positive
noise. Each profile is therefore restricted to its support, and the amplitudes are refitted to the
restricted profiles without the constraint.
"""

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from .._numerics.peaks import find_runs
from .._typing import Array

# A line extends down to this S/N, which noise exceeds in one of 4,000 channels.
LINE_EDGE_SNR = 3.5
# The weight of a secondary line rises from 0 to 1 between these peak S/N. A step would add scatter.
SECONDARY_LINE_SNR = 5.0, 9.0
# Widths of the boxcar filters with which broad lines are detected.
BOXCAR_CHANNELS = 3, 9, 27
# The wings of a line continue below the noise for this fraction of its equivalent width.
WING_WIDTH_FRACTION = 0.2
# Longer runs of flagged channels are not interpolated.
MAX_INTERPOLATED_CHANNELS = 4
# A spectrum with at least this many runs of positive values contains clipped noise.
MIN_NOISE_RUNS = 5
# The lower quartile of the positive values of a standard normal distribution.
HALF_NORMAL_QUARTILE = 0.32


def estimate_line_support(snr: Array, valid_channels: Array, correlation_length: float) -> Array:
    """Return the (count, channels) support of spectra, as weights from 0 to 1.

    A line is a run of channels in which the spectrum, smoothed on any of several scales, is
    significant. The run is extended by a fixed fraction of its width. Following the wings down to
    zero instead would let the noise set the limits, and give the centroid a heavy-tailed error. A
    spectrum without a line has a support of 1 everywhere.

    Parameters
    ----------
    snr : ndarray
        The (count, channels) spectra, divided by their standard errors.
    valid_channels : ndarray
        The (channels,) mask of the channels that are not flagged.
    correlation_length : float
        The correlation length of the noise, in channels.
    """
    snr = interpolate_gaps(snr, valid_channels)
    best_snr = snr.copy()
    for width in BOXCAR_CHANNELS:
        if width < len(valid_channels) / 4:
            mean = uniform_filter1d(snr, width, mode="constant")
            # A wide boxcar must not spread a bright line into the neighbouring channels.
            mean = np.minimum(mean, maximum_filter1d(snr, 3) * 2)
            np.maximum(best_snr, mean * np.sqrt(max(width / correlation_length, 1)), out=best_snr)
    support = np.array([_compute_support(*rows) for rows in zip(snr, best_snr)])
    support[~support.any(1)] = 1
    return support


def _compute_support(snr: Array, best_snr: Array) -> Array:
    """Return the tapered support of one spectrum.

    ``snr`` is the S/N of each channel, and ``best_snr`` its maximum over the smoothing scales.
    """
    support = np.zeros(len(snr))
    channels = np.arange(len(snr))
    for start, stop in find_runs(best_snr > LINE_EDGE_SNR):
        peak = best_snr[start:stop].max()
        weight = 1 if peak == best_snr.max() else np.interp(peak, SECONDARY_LINE_SNR, (0, 1))
        if weight:
            line = snr[start:stop]
            wing = WING_WIDTH_FRACTION * line.sum() / max(line.max(), 1e-300) + 1
            distance = np.maximum(start - channels, channels - stop + 1)
            support = np.maximum(support, weight * (1.5 - distance / max(wing, 1)).clip(0, 1))
    return support


def estimate_template_support(spectrum: Array) -> Array:
    """Return the support of a user's template ``spectrum``; all 1 unless it has clipped noise."""
    is_positive = spectrum > 0
    if np.count_nonzero(is_positive[1:] & ~is_positive[:-1]) < MIN_NOISE_RUNS:
        return np.ones(len(spectrum))
    sigma = np.quantile(spectrum[is_positive], 0.25) / HALF_NORMAL_QUARTILE
    # The correlation length is unknown. That of Hanning smoothing is about 3 channels.
    return estimate_line_support(spectrum[None] / sigma, np.ones(len(spectrum), bool), 3)[0]


def interpolate_gaps(F: Array, valid_channels: Array) -> Array:
    """Interpolate the (count, channels) spectra ``F`` linearly over short runs of flagged channels.

    The other channels outside the mask ``valid_channels`` are set to zero.
    """
    if valid_channels.all():
        return F
    valid = np.flatnonzero(valid_channels)
    flagged = np.flatnonzero(~valid_channels)
    flagged = flagged[(flagged > valid[0]) & (flagged < valid[-1])]
    next_valid = np.searchsorted(valid, flagged)
    flagged = flagged[valid[next_valid] - valid[next_valid - 1] <= MAX_INTERPOLATED_CHANNELS + 1]
    F = F * valid_channels
    for spectrum in F:
        spectrum[flagged] = np.interp(flagged, valid, spectrum[valid])
    return F

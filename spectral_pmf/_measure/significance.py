"""The significance of each factor, as a whole and in each pixel."""

import numpy as np

from .._doppler.model import DopplerModel
from .._nmf.singular_values import compute_noise_level
from .._numerics.linear import compute_cosines
from .._preprocess.dataset import compute_amplitude_covariance
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .amplitudes import compute_factor_covariance, denoise_amplitudes
from .fields import measure_fields

# A factor is degenerate if one channel or pixel holds more than this fraction of its power.
MAX_POWER_FRACTION = 0.8
# With fewer channels or pixels than this, a real factor can be that concentrated.
MIN_TESTED_SIZE = 5
# Blending raises the error that is used to detect a line by at most this factor.
MAX_BLENDED_ERROR_RATIO = 2.0
# Above this optical depth, a line is saturated enough to give its excitation temperature.
MIN_EXCITATION_DEPTH = 1.0
# Where its line is faint, a field averages over this multiple of its squared smoothing length.
SMOOTHING_AREA_SCALE = 14
# At most this many independent pixels count, since a line below a sixth of the threshold in each
# pixel is not a detection.
MAX_POOLED_PIXELS = 36


def find_degenerate_factors(fit: SegmentFit) -> Array:
    """Return the (2, rank) masks of the factors that are one channel, and that are one pixel."""
    return np.array([_is_concentrated(fit.profiles), _is_concentrated(fit.weighted_amplitudes)])


def _is_concentrated(rows: Array) -> Array:
    """Return whether each of the 2-D ``rows`` has nearly all of its power in one element."""
    peaks = np.abs(rows).max(1, keepdims=True).clip(1e-30)
    powers = np.array([np.vdot(row, row) for row in rows / peaks])
    return (powers > 0) & (MAX_POWER_FRACTION * powers < 1) & (rows.shape[1] >= MIN_TESTED_SIZE)


def is_significant(fit: SegmentFit, individually: bool = False) -> Array:
    """Return whether the singular value of each factor exceeds the largest that noise could give.

    By default, only the part of a factor that the other factors cannot reproduce counts. With
    ``individually``, the whole factor does.
    """
    noise, repeats = fit.noise, fit.model.pixel_weights
    norms, inflation = np.ones((2, fit.rank))
    for rows in (fit.spectra * noise.channel_scale, fit.weighted_amplitudes / noise.sigma):
        norms *= np.linalg.norm(rows, axis=1)
        cosines = compute_cosines(rows, rows) + 1e-12 * np.eye(fit.rank)
        inflation *= np.linalg.inv(cosines).diagonal()
    level = compute_noise_level(noise if repeats is None else noise.select_pixels(repeats > 0))
    significant = (norms if individually else norms / np.sqrt(inflation)) > level.threshold
    if fit.dataset.detection.contains_line(noise) and (individually or fit.rank == 1):
        significant[norms.argmax()] = True
    return significant


def compute_amplitude_snr(fit: SegmentFit, k: int) -> tuple[Array, Array, Array]:
    """Estimate the amplitudes of factor ``k`` of ``fit``, and their signal-to-noise ratios.

    Returns
    -------
    amplitudes : ndarray
        The (pixels,) amplitudes, which are denoised if the factor's fields are smoothed.
    snr : ndarray
        The amplitudes over the error of a single pixel.
    pooled_snr : ndarray
        The S/N of as many independent pixels as the factor's fields average over.
    """
    unblended = compute_amplitude_covariance(fit.dataset, fit.spectra[[k]]).item()
    if (pooled_count := _count_pooled_pixels(fit)[k]) == 1:
        snr = fit.amplitudes[k] / (np.sqrt(unblended or np.inf) * fit.noise.sigma)
        return fit.amplitudes[k], snr, snr
    blended = compute_amplitude_covariance(fit.dataset, fit.spectra)[k, k]
    # The unbiased amplitudes count only the part of the profile that is in the band.
    band_fraction = fit.spectra[k].sum() / max(fit.profiles[k].sum(), 1e-300)
    variance = np.clip(blended, unblended, MAX_BLENDED_ERROR_RATIO**2 * unblended)
    amplitudes = denoise_amplitudes(fit, k).clip(0)
    snr = amplitudes / (np.sqrt(variance * band_fraction**2 or np.inf) * fit.noise.sigma)
    pooled_snr = snr * np.sqrt(pooled_count)
    if fit.model.pixel_weights is not None:
        pooled_snr *= fit.model.pixel_weights
    return amplitudes, snr, pooled_snr


def is_field_measured(fit: SegmentFit, name: str, k: int, threshold: float) -> Array:
    """Return the (pixels,) mask in which the field ``name`` of factor ``k`` is reported.

    The S/N must exceed ``threshold``. The excitation temperature also needs a saturated line.
    """
    is_defined = name != "excitation" or measure_fields(fit)["opacity"][k] > MIN_EXCITATION_DEPTH
    return is_detected(fit, k, threshold) & is_defined


def is_detected(fit: SegmentFit, k: int, threshold: float) -> Array:
    """Return the (pixels,) mask in which the S/N of factor ``k`` exceeds ``threshold``.

    A ``threshold`` of 0 selects every pixel.
    """
    if _count_pooled_pixels(fit)[k] > 1:
        snr = compute_amplitude_snr(fit, k)[2]
    else:
        errors = np.sqrt(compute_factor_covariance(fit)[k, k] or np.inf) * fit.pixel_noise
        snr = fit.unbiased_amplitudes[k] / errors
    return (snr > threshold) | (not threshold)


def _count_pooled_pixels(fit: SegmentFit) -> Array:
    """Return the (rank,) number of independent pixels that determine a field in any one pixel."""
    if not isinstance(fit.line_model, DopplerModel):
        return np.ones(fit.rank)
    lengths = fit.line_model.state.regularization.lengths[: fit.rank]  # type: ignore[index]
    counts = 1 + SMOOTHING_AREA_SCALE * lengths**2 / fit.noise.correlation.area
    return np.minimum(counts, MAX_POOLED_PIXELS)

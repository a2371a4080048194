"""Wavelet shrinkage of noisy maps.

A map is decomposed into the subbands of the starlet transform (Starck & Murtagh 2006). Each subband
is multiplied by a Wiener gain, the fraction of its power that is not noise. The power is measured
over the whole map, or locally where a source is significant.
"""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import convolve1d, uniform_filter

from .._typing import Array

# The smoothing kernel of the starlet transform, a cubic B-spline.
STARLET_KERNEL = np.array([1, 4, 6, 4, 1], np.float32) / 16
# Side of the box in which a subband's local power is averaged, in units of the subband's scale.
LOCAL_BOX_SCALES = 5
# The local power of pure noise seldom exceeds this multiple of its expected value.
MIN_LOCAL_POWER_RATIO = 2.5
# The power of the whole map counts as signal from this many standard errors above the noise.
GLOBAL_POWER_MARGIN_SIGMA = 2
# Shape of the FFT grid on which each subband's noise is integrated. It holds the widest kernel.
NOISE_GRID_SHAPE = 128, 128
# The noise in coarser subbands is negligible.
MAX_SUBBANDS = 6


def denoise_map(
    image: Array, errors: Array, get_power: Callable[[tuple[int, int]], Array]
) -> Array:
    """Return ``image`` after starlet shrinkage, with the same sum.

    Parameters
    ----------
    image : ndarray
        The (rows, columns) map. Blank pixels are NaN, and remain NaN.
    errors : ndarray
        The standard deviation of each pixel, in the unit of ``image``.
    get_power : callable
        Given the shape of an FFT grid, returns the spatial power spectrum of the noise on that
        grid, with a mean of 1.
    """
    is_valid = np.isfinite(image) & (errors > 0)
    if not is_valid.any():
        return image
    scale = np.median(errors[is_valid])
    weights = np.divide(scale, errors, out=np.zeros(image.shape), where=is_valid).astype("f4") ** 2
    approximation = np.where(is_valid, image / scale, 0).astype("f4")
    noise_spectrum = get_power(NOISE_GRID_SHAPE)
    response = np.ones(NOISE_GRID_SHAPE)
    detail_sum = np.zeros_like(approximation)
    frequencies = [np.fft.fftfreq(length) for length in NOISE_GRID_SHAPE]
    for level in range(min(MAX_SUBBANDS, max(image.shape).bit_length() - 3)):
        coarse_weights = _smooth_a_trous(weights, level)
        coarse = _smooth_a_trous(approximation * weights, level) / coarse_weights.clip(1e-20)
        lowpass = np.outer(*(np.cos(np.pi * axis * 2**level) ** 4 for axis in frequencies))
        subband_noise = noise_spectrum * (response * (1 - lowpass)) ** 2
        detail = approximation - coarse
        power_ratios = detail**2 * weights * is_valid / np.float32(subband_noise.mean())
        n_independent = is_valid.sum() * subband_noise.mean() ** 2 / np.mean(subband_noise**2)
        global_ratio = power_ratios[is_valid].clip(None, MIN_LOCAL_POWER_RATIO**2).mean()
        global_ratio /= 1 + GLOBAL_POWER_MARGIN_SIGMA * np.sqrt(2 / n_independent)
        side = max(LOCAL_BOX_SCALES << level, int(2 * np.sqrt(is_valid.sum() / n_independent))) | 1
        local_ratio = uniform_filter(power_ratios, side) / MIN_LOCAL_POWER_RATIO
        local_ratio = np.maximum(local_ratio, local_ratio**2)
        detail_sum += detail * (1 - 1 / np.maximum(local_ratio, max(global_ratio, 1)))
        approximation = coarse
        weights = coarse_weights
        response = response * lowpass
    result = np.where(is_valid, (detail_sum + approximation) * scale, image)
    return result + np.mean((image - result)[is_valid])


def _smooth_a_trous(image: Array, level: int) -> Array:
    """Convolve both axes of ``image`` with the starlet kernel, dilated by ``2**level``."""
    dilated_kernel = np.zeros(4 * 2**level + 1, np.float32)
    dilated_kernel[:: 2**level] = STARLET_KERNEL
    return convolve1d(convolve1d(image, dilated_kernel, 0), dilated_kernel, 1)

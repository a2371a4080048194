"""Initial estimates of the centres and Gaussian sigmas of lines, in channels.

The first functions work on single spectra. The others return a `LineGuess`, with a centre and a
sigma in every pixel, from which a Doppler fit starts.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from astropy.stats import gaussian_fwhm_to_sigma
from scipy import ndimage

from .._numerics.binning import bin_array
from .._numerics.peaks import PEAK_SADDLE_RATIO, locate_peak
from .._preprocess.noise.model import Noise
from .._typing import Array

# The (side in pixels, weight) of each boxcar that inpaints a map. The weights decrease with the
# side, so that the nearest line dominates.
INPAINTING_KERNELS = (3, 1), (9, 0.1), (27, 0.01), (np.inf, 0.001)
# A pixel's line is significant above this S/N, which noise seldom reaches.
MIN_LINE_SNR = 3.0
# The matched filter for lines, which is applied to successively coarser bins.
HANN_KERNEL = np.array([0.5, 1, 0.5], np.float32)
# The equivalent Gaussian sigma of HANN_KERNEL.
HANN_SIGMA_BINS = 0.76


class LineGuess(NamedTuple):
    """Maps of the initial parameters of Gaussian lines."""

    centres: Array  #: (count, rows, columns), in channels
    sigmas: Array  #: (count, rows, columns), in channels


def find_strongest_lines(spectrum: Array, count: int) -> tuple[Array, Array]:
    """Return the centres and sigmas of the ``count`` strongest lines, ordered by centre.

    Each line is subtracted from ``spectrum`` before the next is found (matching pursuit).
    """
    residual = spectrum.astype(float)
    channels = np.arange(len(spectrum))
    lines = []
    for _ in range(count):
        _, centres, sigmas = _apply_matched_filters(residual[:, None].astype(np.float32))
        centre, sigma = _refine_line(residual, centres.item(), sigmas.item())
        profile = np.exp(-0.5 * ((channels - centre) / sigma) ** 2)
        residual = residual - profile * (profile @ residual) / (profile @ profile)
        lines.append((centre, sigma))
    return tuple(np.array(sorted(lines)).T)


def _refine_line(spectrum: Array, centre: float, sigma: float) -> tuple[float, float]:
    """Return the peak channel of ``spectrum`` within about ``sigma`` of ``centre``, and its sigma.

    The sigma follows from the half width on the steeper side of the peak.
    """
    smoothed = ndimage.gaussian_filter1d(spectrum, max(sigma / 4, 0.5))
    is_near = np.abs(np.arange(len(smoothed)) - centre) <= sigma + 0.5
    peak = int(np.where(is_near, smoothed, -np.inf).argmax())
    below_half = np.flatnonzero(smoothed < smoothed[peak] / 2)
    half_width = np.abs(below_half - peak).min(initial=len(smoothed) // 2) - 0.5
    return float(peak), float(np.clip(2 * half_width * gaussian_fwhm_to_sigma, 0.7, 2 * sigma + 1))


def estimate_sigmas(spectrum: Array, centres: Array) -> Array:
    """Return the sigmas of the lines of ``spectrum`` near the channels ``centres``.

    A sigma is at most half of the distance to the nearest other centre.
    """
    distances = np.abs(centres - centres[:, None]) + len(spectrum) * np.eye(len(centres))
    sigmas = [_refine_line(spectrum, centre, max(len(spectrum) / 64, 2))[1] for centre in centres]
    return np.minimum(sigmas, distances.min(1).clip(2) / 2)


def split_at_minima(spectrum: Array, peaks: Array) -> Array:
    """Return the (peaks, channels) masks of the channels that belong to each of ``peaks``.

    A mask ends at any deep minimum of ``spectrum`` between two adjacent peak channels.
    """
    smoothed = ndimage.gaussian_filter1d(spectrum, 1)
    masks = np.ones((len(peaks), len(spectrum)), bool)
    for left, right in pairwise(np.unique(peaks)):
        saddle = left + smoothed[left:right].argmin()
        if smoothed[saddle] < PEAK_SADDLE_RATIO * min(smoothed[left], smoothed[right]):
            masks[peaks <= left, saddle + 1 :] = masks[peaks >= right, :saddle] = False
    return masks


def measure_main_peaks(spectra: Array) -> tuple[Array, Array]:
    """Return the centre and sigma of the highest peak of each (count, channels) ``spectra`` row."""
    centres, left, right = np.nan_to_num([locate_peak(spectrum) for spectrum in spectra]).T
    return centres, np.maximum((right - left) * gaussian_fwhm_to_sigma, 0.7)


def make_uniform_guess(centres: Array, sigmas: Array, noise: Noise) -> LineGuess:
    """Return a guess with the (count,) ``centres`` and ``sigmas`` in all pixels of ``noise``."""
    ones = np.ones((1, *noise.mask.footprint.shape))
    return LineGuess(*(np.reshape(values, (-1, 1, 1)) * ones for values in (centres, sigmas)))


def smooth_spatially(spectra: Array, noise: Noise) -> Array:
    """Smooth the noise-scaled (channels, pixels) ``spectra`` over the sky, and return their S/N."""
    cube = np.zeros((len(spectra), *noise.mask.footprint.shape), np.float32)
    cube[:, noise.mask.footprint] = spectra
    kernel = ndimage.gaussian_filter1d(np.eye(7)[3], 1.2).astype(np.float32)
    for axis in (1, 2):
        cube = ndimage.convolve1d(cube, kernel, axis, mode="constant")
    variance_inflation = noise.correlation.compute_area(kernel) * noise.correlation.length
    return cube[:, noise.mask.footprint] / np.float32(kernel @ kernel * np.sqrt(variance_inflation))


def make_peak_guess(spectra: Array, noise: Noise) -> LineGuess:
    """Return a guess of one line, at the strongest peak of each pixel's spectrum.

    ``spectra`` is the (channels, pixels) result of `smooth_spatially`.
    """
    snr, centres, sigmas = _apply_matched_filters(spectra)
    weights = (snr - MIN_LINE_SNR).clip(0) ** 2 + 1e-6 * snr.clip(1e-3) ** 4
    log_sigmas = ndimage.uniform_filter(_inpaint(np.log(sigmas), weights, noise), 5, mode="nearest")
    return LineGuess(_inpaint(centres, weights, noise)[None], np.exp(log_sigmas)[None])


def make_quantile_guess(spectra: Array, count: int, noise: Noise) -> LineGuess:
    """Return a guess of ``count`` lines that divide each pixel's significant emission equally.

    ``spectra`` is the (channels, pixels) result of `smooth_spatially`.
    """
    smoothed = ndimage.convolve1d(spectra, HANN_KERNEL / np.linalg.norm(HANN_KERNEL), 0)
    cumulative = np.cumsum((smoothed - MIN_LINE_SNR).clip(0), 0)
    fractions = (np.arange(2 * count + 1) / (2 * count)).clip(0.03, 0.97)
    quantiles = [(cumulative < fraction * cumulative[-1]).sum(0) for fraction in fractions]
    maps = np.array([_inpaint(quantile, cumulative[-1] + 1e-9, noise) for quantile in quantiles])
    # The odd quantiles are the centres of the lines, and the even ones are their edges.
    return LineGuess(maps[1::2], np.maximum((maps[2::2] - maps[:-2:2]) / 3 + 0.3, 0.8))


def _apply_matched_filters(spectra: Array) -> tuple[Array, Array, Array]:
    """Find the line of highest S/N in each column of the (channels, pixels) ``spectra``.

    Returns
    -------
    snr, centres, sigmas : ndarray
        The (pixels,) S/N, and the centre and sigma of the best filter in channels.
    """
    matches: list[list[Array]] = []
    bin_width = 1
    while len(spectra) >= 4 or not matches:
        kernel = HANN_KERNEL / np.sqrt(1.5 * bin_width)
        snr = ndimage.convolve1d(spectra, kernel, 0, mode="constant")
        centres = (snr.argmax(0) + 0.5) * bin_width - 0.5
        matches.append([snr.max(0), centres, np.full(len(centres), HANN_SIGMA_BINS * bin_width)])
        spectra = bin_array(spectra, (2,))
        bin_width *= 2
    stacked: Array = np.array(matches)
    return tuple(stacked[stacked[:, 0].argmax(0), :, np.arange(len(centres))].T)


def _inpaint(values: Array, weights: Array, noise: Noise) -> Array:
    """Return a map of the (pixels,) ``values``, by normalized convolution with ``weights``.

    Pixels of low weight take their values from successively larger neighbourhoods.
    """
    moments = np.zeros((2, *noise.mask.footprint.shape))
    moments[:, noise.mask.footprint] = values * weights, weights
    smoothed = np.zeros_like(moments)
    for max_side, weight in INPAINTING_KERNELS:
        side = int(min(max_side, 2 * max(moments.shape)))
        smoothed += weight * ndimage.uniform_filter(moments, (1, side, side), mode="constant")
    return smoothed[0] / np.maximum(smoothed[1], 1e-300)

"""Moment maps of the sum of several Doppler components."""

import numpy as np
from astropy.stats import gaussian_sigma_to_fwhm

from .._measure.amplitudes import denoise_amplitudes
from .._measure.fields import get_field
from .._measure.flux import measure_factors
from .._measure.significance import is_detected
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .cube_fit import CubeFit
from .statistics import label_sources

# The fields that a sum of components has: the keys of `compute_moment_maps`.
MOMENT_NAMES = "velocity", "width"


def select_segment_pixels(fit: CubeFit, factors: list[int]) -> Array:
    """Return the (pixels,) mask of the fitted pixels that lie in the segments of ``factors``."""
    mask = np.zeros(len(fit.noise.sigma), bool)
    for _, _, pixels in fit.iterate_segments(factors):
        mask[pixels] = True
    return mask


def sum_intensity_maps(fit: CubeFit, factors: list[int]) -> Array:
    """Return the (rows, columns) sum of the denoised intensities of ``factors``; 0 elsewhere."""
    total = np.zeros(len(fit.noise.sigma))
    for segment, indices, pixels in fit.iterate_segments(factors):
        for k in indices.tolist():
            total[pixels] += denoise_amplitudes(segment, k) * measure_factors(segment).area[k]
    return np.nan_to_num(fit.mask.embed(total))


def compute_moment_maps(fit: CubeFit, factors: list[int]) -> dict[str, Array]:
    """Return the (rows, columns) maps of the ``velocity`` and ``width`` of the sum of ``factors``.

    They are the intensity-weighted mean velocity and the FWHM of a Gaussian with the same second
    moment, in the unit of the spectral axis. Where sources overlap, the brightest one is used.
    """
    origin = float(np.nanmean(fit.measures.velocity[factors]))
    sources = label_sources(fit)["source"][factors]
    sums = np.zeros((3, len(fit.noise.sigma)))
    for source in np.unique(sources):
        members = np.compress(sources == source, factors).tolist()
        segment, indices, pixels = next(fit.iterate_segments(members))
        source_sums = _sum_moments(segment, indices, origin, fit.threshold)
        is_brighter = source_sums[0] > sums[0, pixels]
        sums[:, pixels[is_brighter]] = source_sums[:, is_brighter]
    mean, mean_square = sums[1:] / np.where(sums[0] > 0, sums[0], np.nan)
    width = gaussian_sigma_to_fwhm * np.sqrt((mean_square - mean**2).clip(0))
    return dict(zip(MOMENT_NAMES, fit.mask.embed(np.array([origin + mean, width]))))


def _sum_moments(fit: SegmentFit, factors: Array, origin: float, threshold: float) -> Array:
    """Return the (3, pixels) unnormalized moments 0, 1 and 2 of the sum of ``factors``.

    Velocities are relative to ``origin``. A factor counts only in the pixels where its
    signal-to-noise ratio exceeds ``threshold``.
    """
    measures = measure_factors(fit)
    velocities = get_field(fit, "velocity", measures.velocity) - origin
    sigmas = get_field(fit, "width", measures.fwhm) / gaussian_sigma_to_fwhm
    sums = np.zeros((3, velocities.shape[1]))
    for k in factors.tolist():
        intensities = denoise_amplitudes(fit, k).clip(0) * measures.area[k]
        moments = np.ones_like(intensities), velocities[k], velocities[k] ** 2 + sigmas[k] ** 2
        sums += np.nan_to_num(intensities * is_detected(fit, k, threshold) * np.array(moments))
    return sums

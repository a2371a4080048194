"""The covariance of the unbiased amplitudes, and their spatial denoising.

The amplitudes have one *row* for each transition of each factor. Without a line list, the rows
are the factors.
"""

import numpy as np

from .._numerics.denoising import denoise_map
from .._numerics.footprint import find_bounding_box
from .._preprocess.dataset import compute_amplitude_covariance
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .cache import cache_per_fit
from .profiles import compute_row_profiles


@cache_per_fit
def compute_row_covariance(fit: SegmentFit) -> Array:
    """Return the (rows, rows) covariance of ``fit.unbiased_rows`` in a pixel of unit sigma."""
    return compute_amplitude_covariance(fit.dataset, compute_row_profiles(fit))


def compute_factor_covariance(fit: SegmentFit) -> Array:
    """Return the (rank, rank) covariance of the unbiased amplitudes in a pixel of unit sigma."""
    return fit.line_model.sum_row_pairs(compute_row_covariance(fit))


@cache_per_fit
def denoise_amplitudes(fit: SegmentFit, k: int) -> Array:
    """Return the (pixels,) unbiased amplitudes of factor ``k``, spatially denoised."""
    return _denoise_row(fit, fit.unbiased_amplitudes[k], compute_factor_covariance(fit)[k, k])


def denoise_rows(fit: SegmentFit) -> Array:
    """Return the (rows, pixels) ``fit.unbiased_rows``, denoised and zero outside the apertures."""
    pairs = zip(fit.unbiased_rows, compute_row_covariance(fit).diagonal())
    rows = np.array([_denoise_row(fit, row, variance) for row, variance in pairs])
    rows *= fit.line_model.expand_rows(fit.apertures)
    return rows


def _denoise_row(fit: SegmentFit, amplitudes: Array, variance: float) -> Array:
    """Denoise the (pixels,) ``amplitudes``, which have ``variance`` in a pixel of unit sigma."""
    if (noise := fit.noise).is_nominal:
        return amplitudes
    box = find_bounding_box(noise.mask.footprint)
    errors = noise.mask.embed(np.sqrt(variance) * fit.pixel_noise)[box]
    image = denoise_map(
        noise.mask.embed(amplitudes)[box], errors, noise.correlation.compute_spatial_power
    )
    return image[noise.mask.footprint[box]].astype(np.float32)

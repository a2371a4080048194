"""The least-squares fit of each pixel's baseline, and the spatial shrinkage of its coefficients."""

from dataclasses import replace

import numpy as np

from ..._blocks.baseline import Baseline
from ..._blocks.chunks import Chunks
from ..._numerics.denoising import denoise_map
from ..._numerics.linear import get_unpack_indices, multiply_row_pairs
from ..._numerics.spikes import interpolate_spikes
from ..._typing import Array
from ..noise.model import Noise
from .design import BaselineDesign

# A ridge with the weight of this many channels regularizes a spectrum that is mostly blank.
RIDGE_CHANNELS = 1e-3
# Each coefficient keeps this fraction of a degree of freedom in the joint fit with the lines.
MIN_EFFECTIVE_DOF = 0.01


def fit_baseline(design: BaselineDesign, chunks: Chunks, footprint: Array) -> Baseline:
    """Fit ``design`` independently to each pixel of the (rows, columns) mask ``footprint``."""
    size = len(design.spectra)
    maps = np.zeros((size, *footprint.shape), np.float32)
    if size:
        coefficients = fit_coefficients(design.matrix, design.weights, chunks, footprint)[-size:]
        maps = maps.astype(coefficients.dtype, copy=False)
        maps[:, footprint] = coefficients
    mask = design.line_free & bool(size)
    errors, dof, rank = design.error_spectra, np.ones(size), design.empirical_rank
    return Baseline(design.spectra, design.order, mask, maps, errors, dof, empirical_rank=rank)


def shrink_baseline(baseline: Baseline, design: BaselineDesign, noise: Noise) -> Baseline:
    """Apply wavelet shrinkage and the inclusion probability to each coefficient map.

    ``baseline`` is the fit of ``design``. It is returned unchanged if the user fixed its order.
    """
    if design.probabilities is None:
        return baseline
    estimators = design.matrix[-baseline.size :] * design.weights**2
    sigmas = np.sqrt(noise.compute_sum_covariance(estimators).diagonal())
    maps = baseline.coefficients.copy()
    dof = np.empty(baseline.size)
    for index, image in enumerate(maps):
        errors = noise.mask.embed(noise.sigma * sigmas[index])
        denoised = denoise_map(image, errors, noise.correlation.compute_spatial_power)
        # The fine subbands of a smooth source are each below the noise, but their sum is not.
        denoised += denoise_map(image - denoised, errors, noise.correlation.compute_spatial_power)
        # The fraction of the noise that shrinkage removes is not available to a pixel's fit.
        dof[index] = 1 - np.nanmean(((image - denoised) / errors) ** 2)
        image[:] = design.probabilities[index] * denoised
    dof = (design.probabilities * dof).clip(MIN_EFFECTIVE_DOF, 1)
    return replace(baseline, coefficients=maps, effective_dof=dof)


def fit_coefficients(matrix: Array, weights: Array, chunks: Chunks, footprint: Array) -> Array:
    """Return the (rows, pixels) least-squares coefficients of the (rows, channels) ``matrix``.

    The residuals of the pixels in ``footprint`` are multiplied by the (channels,) ``weights``.
    """
    rows = (matrix * weights)[:, weights > 0]
    return chunks.build_raw_blocks(footprint).gather(_fit_block, rows, weights)[0]


def _fit_block(data: Array, rows: Array, weights: Array) -> tuple[Array]:
    """Fit the weighted ``rows`` to the despiked ``data``, where ``weights`` is nonzero."""
    data = data[weights > 0]
    despiked = interpolate_spikes(data)[0]
    despiked *= weights[weights > 0, None].astype(data.dtype)
    coefficients = np.linalg.pinv(rows.T).astype(data.dtype) @ despiked
    if (incomplete := np.flatnonzero(~np.isfinite(data.sum(0)))).size:
        is_valid = np.isfinite(data[:, incomplete])
        A = (multiply_row_pairs(rows) @ is_valid)[get_unpack_indices(len(rows))].T
        ridge = RIDGE_CHANNELS * np.mean(rows**2, 1)
        ridge[0] *= 1e-6
        B = rows @ (despiked[:, incomplete] * is_valid)
        coefficients[:, incomplete] = np.linalg.solve(A + np.diag(ridge), B.T[..., None])[..., 0].T
    return (coefficients,)

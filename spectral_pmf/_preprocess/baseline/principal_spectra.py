"""The mean and principal components of a sample, which show its lines and baseline at high S/N."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from ..._numerics.linear import (
    compute_truncated_svd,
    get_unpack_indices,
    multiply_row_pairs,
    normalize_rows,
)
from ..._numerics.spikes import interpolate_spikes
from ..._typing import Array

# Adjacent spectra are summed until this many voxels remain, which are searched in milliseconds.
TARGET_VOXELS = 2**16
# At least this many groups remain for any number of channels, to sample the spatial variation.
MIN_GROUP_COUNT = 192
# A spectrum is used if its blank fraction is below this, or in the lowest quartile.
MAX_BLANK_FRACTION = 0.02
# Alternating least squares makes this many iterations at each rank of the model that fills blanks.
IMPUTATION_ITERATIONS = 5
# This many singular vectors are computed, so that the last one is noise.
SVD_RANK = 10
# A singular vector is signal if it has this many times the power of one that is noise.
MIN_POWER_RATIO = 3.0
# The lower quartile of the absolute value of a standard normal variable.
NORMAL_ABS_QUARTILE = 0.3186
# A narrow line contaminates this many fourth differences, which matters in a short spectrum.
CONTAMINATED_DIFFERENCES = 12
# The mean of real spectra has systematic errors of at least this fraction of one spectrum's noise.
SYSTEMATIC_FLOOR_SIGMA = 0.01
# Above this S/N, single-precision rounding would exceed the noise of the principal spectra.
MAX_FLOAT32_SNR = 100.0
# The noise of a spectrum is at least this fraction of the peak of the data.
MIN_RELATIVE_NOISE = 1e-6
# Edge channels are downweighted where their roughness exceeds this many times the median.
MAX_ROUGHNESS_RATIO = 1.5
# Channels at this lag have independent noise, even after smoothing.
INDEPENDENT_LAG = 4
# A median or a sign is computed from at most this many groups.
SUBSAMPLE_GROUP_COUNT = 64
# The sign of a group is significant if its coefficients have this many times the power of noise.
MIN_GROUP_POWER_RATIO = 6.0


class PrincipalSpectra(NamedTuple):
    """Linear combinations of a sample's spectra, with unit noise and multiplied by `weights`."""

    groups: Array  #: (channels, groups) averages of adjacent spectra
    spectra: Array  #: (channels, count) the mean of the groups, then their principal components
    loadings: Array  #: (count, subsample) power-preserving coefficients of `spectra` in some groups
    floor: Array  #: (channels, count) systematic error of `spectra`, which averaging cannot reduce
    independent_fraction: Array  #: (count,) fraction of the noise that the pixels do not share
    weights: Array  #: (channels,) 1, or less in noisy edge channels
    correlation_length: float  #: channels per independent value in a smooth sum


def compute_principal_spectra(sample: Array) -> PrincipalSpectra:
    """Reduce the (channels, pixels) ``sample``, which is NaN where blank."""
    n_channels, n_pixels = sample.shape
    group_size = max(n_pixels // max(TARGET_VOXELS // n_channels, MIN_GROUP_COUNT), 1)
    grouped = sample[:, : n_pixels // group_size * group_size].reshape(n_channels, -1, group_size)
    Z = _normalize_groups(grouped @ np.ones(group_size, sample.dtype))
    stride = -(-Z.shape[1] // SUBSAMPLE_GROUP_COUNT)
    weights = _compute_edge_weights(Z[:, ::stride])
    Z *= weights[:, None].astype(Z.dtype)

    powers, vectors = compute_truncated_svd(Z, min(SVD_RANK, max(min(Z.shape) // 3, 1)))
    vectors = vectors[:, powers > MIN_POWER_RATIO * powers[-1]]
    scores = vectors.T @ Z
    residual = Z - vectors @ scores
    mixing = normalize_rows(np.vstack([np.ones(Z.shape[1], Z.dtype), scores]))
    spectra = (Z @ mixing.T).astype(float)

    sigma, length = _estimate_group_noise(residual)
    independent = max(_estimate_jackknife_noise(residual), sigma)
    noise = np.maximum(_estimate_difference_noise(spectra), independent)
    # In noisy edge channels the pixels share errors that are as large as their noise.
    shared = np.hypot(SYSTEMATIC_FLOOR_SIGMA, 1 - weights)
    floor = np.outer(shared, np.abs(mixing).sum(1) * group_size**0.5 * sigma / noise)
    loadings = np.linalg.pinv(mixing.T, 1e-3)[:, ::stride] * stride**0.5
    loadings *= (noise / noise.min())[:, None]
    # The sign of a faint group is that of its noise.
    min_power = MIN_GROUP_POWER_RATIO * length * sigma**2 * len(scores)
    loadings *= np.sum(scores[:, ::stride] ** 2, 0) >= min_power
    fraction = independent / noise
    return PrincipalSpectra(
        Z / sigma, spectra / noise, loadings, floor, fraction, weights, correlation_length=length
    )


def _compute_edge_weights(groups: Array) -> Array:
    """Return (channels,) weights that fall towards an edge where ``groups`` become noisier."""
    if len(groups) <= INDEPENDENT_LAG:
        return np.ones(len(groups))
    curvature = np.median(np.abs(np.diff(groups, 2, axis=0)), 1)
    roughness = median_filter(np.pad(curvature, 1, "edge"), len(groups) // 8 | 1)
    roughness = roughness / max(MAX_ROUGHNESS_RATIO * np.median(roughness), MIN_RELATIVE_NOISE)
    from_first = np.minimum.accumulate(roughness)
    from_last = np.minimum.accumulate(roughness[::-1])[::-1]
    return 1 / np.maximum(from_first, from_last).clip(1).astype(float)


def _estimate_group_noise(residual: Array) -> tuple[float, float]:
    """Return the sigma and correlation length of ``residual``, from its spectral variogram."""
    lags = range(1, min(INDEPENDENT_LAG, len(residual) - 1) + 1)
    mean_squares = [np.mean((residual[lag:] - residual[:-lag]) ** 2, 1) for lag in lags]
    variogram = np.array([np.median(values) / 2 for values in mean_squares])
    variance = float(variogram.max(initial=1))
    return variance**0.5, max(1 + 2 * float(np.sum(1 - variogram[:-1] / variance)), 1.0)


def _estimate_jackknife_noise(residual: Array) -> float:
    """Return the noise of a normalized sum of the groups, including the beam's correlation.

    It is the rms of sums of the (channels, groups) ``residual`` whose sign alternates over the map.
    """
    n_groups = residual.shape[1]
    signs = 1 - 2 * (np.outer(np.arange(n_groups) / n_groups, [2, 4, 8]).astype(int) % 2)
    return float(np.sqrt(np.mean((residual @ signs.astype(residual.dtype)) ** 2) / n_groups))


def _estimate_difference_noise(spectra: Array) -> Array:
    """Return each spectrum's noise from fourth differences. It includes what all pixels share."""
    differences = np.sort(np.abs(np.diff(spectra, 4, axis=0)), 0)
    if (count := len(differences)) <= CONTAMINATED_DIFFERENCES:
        return np.zeros(spectra.shape[1])
    quartile = differences[count // 4] * (1 - CONTAMINATED_DIFFERENCES / count)
    return quartile / (NORMAL_ABS_QUARTILE * 70**0.5)


def _normalize_groups(groups: Array) -> Array:
    """Return the most complete (channels, groups) ``groups``, despiked and scaled to unit noise."""
    blank = ~np.isfinite(groups)
    is_used = blank.mean(0) <= max(MAX_BLANK_FRACTION, np.quantile(blank.mean(0), 0.25))
    Z, roughness = interpolate_spikes(groups.compress(is_used, axis=1))
    Z /= np.fmax(roughness, MIN_RELATIVE_NOISE * np.abs(Z).max()).clip(np.finfo(Z.dtype).tiny)
    if (blank := blank[:, is_used]).any() and not blank.all():
        Z = np.where(blank, _fit_low_rank_model(Z.astype(float), ~blank), Z)
    return Z.astype(float if np.abs(Z).max() > MAX_FLOAT32_SNR else np.float32, copy=False)


def _fit_low_rank_model(Z: Array, is_valid: Array) -> Array:
    """Return the model ``U @ V.T`` of the valid elements of ``Z``, by alternating least squares.

    It imputes blanks: a constant fill value would imprint the spectral coverage on the principal
    spectra. The rank grows while the residual has a significant singular value. ``Z`` has unit
    noise, and a channel without valid elements takes the model of the nearest preceding one.
    """
    U, V = np.zeros((len(Z), 0)), np.zeros((Z.shape[1], 0))
    max_rank = min(SVD_RANK, max(min(Z.shape) // 3, 1))
    for rank in range(max_rank):
        powers, vectors = compute_truncated_svd((Z - U @ V.T) * is_valid, max_rank)
        if rank and powers[0] <= MIN_POWER_RATIO * powers[-1]:
            break
        U = np.column_stack([U, vectors[:, 0] * powers[0] ** 0.25])
        for _ in range(IMPUTATION_ITERATIONS):
            V = _solve_ridge(U, Z.T, is_valid.T)
            U = _solve_ridge(V, Z, is_valid)
    has_data = is_valid.any(1)
    return U[has_data][(np.cumsum(has_data) - 1).clip(0)] @ V.T


def _solve_ridge(design: Array, data: Array, is_valid: Array) -> Array:
    """Fit the columns of ``design`` to the valid elements of each row of ``data``, with ridge 1."""
    rank = design.shape[1]
    A = (multiply_row_pairs(design.T) @ is_valid.T)[get_unpack_indices(rank)].T + np.eye(rank)
    return np.linalg.solve(A, ((data * is_valid) @ design)[..., None])[..., 0]

"""Adaptive smoothing of variance estimates, by shrinkage in an image pyramid.

Two independent halves of the data give two images of the variance. Their difference measures the
sampling error at each scale, whatever the correlation of the noise, and only the structure that
exceeds this error is kept. The *dispersion* is the variance of a cell's log variance, times the
number of values in the cell.
"""

import numpy as np
from scipy.ndimage import uniform_filter
from scipy.special import digamma, polygamma

from ..._numerics.binning import bin_array
from ..._typing import Array

# The deviation of a single cell is kept above this chi2.
MIN_CELL_CHI2 = 20
# The deviations of 3 x 3 cells are kept above this mean chi2.
MIN_LOCAL_CHI2 = 8
# The deviations of all cells are kept above this mean chi2.
MIN_GLOBAL_CHI2 = 1.3
# That threshold is raised by this margin over the root of the number of cells.
GLOBAL_CHI2_MARGIN = 6
# A cell adds at most this to the global chi2, so that one bad pixel cannot decide for all.
MAX_CELL_CHI2 = 9
# Likewise, a cell enters the mean variance with at most this multiple of its smoothed variance.
MAX_VARIANCE_RATIO = 10


def smooth_variance(
    squares: Array,
    counts: Array,
    min_dispersion: float,
    value_count: float = np.inf,
    correlation: Array | None = None,
) -> Array:
    """Return the smoothed (rows, columns) variance. Cells without data are interpolated.

    Parameters
    ----------
    squares, counts : ndarray
        The (2, rows, columns) sums of squares and numbers of values in two halves of the data.
    min_dispersion : float
        A known lower limit on the dispersion.
    value_count : float, optional
        The number of values in a cell, for the small-sample corrections.
    correlation : ndarray, optional
        The correlation of those values at lags 0, 1, ...; None for no such corrections.
    """
    total, count = squares.sum(0), counts.sum(0)
    is_measured = (count > 0) & (total > 0)
    is_paired = (squares > 0).all(0) & (counts > 0).all(0)
    bias, inflation = (0.0, 1.0) if correlation is None else _compute_bias(value_count, correlation)
    with np.errstate(all="ignore"):
        variance = np.where(is_measured, total / count, 1)
        halves = squares / counts
        error = np.where(is_paired, (halves[0] - halves[1]) / (2 * variance), 0) * inflation**0.5
    weight = count * is_measured
    log_variance = np.log(variance) - bias
    levels = [np.stack([weight, weight * log_variance, weight * is_paired, weight * error])]
    while levels[-1][0].size > 1:
        levels.append(bin_array(levels[-1], (1, 2, 2)))

    # Correlated noise can only raise the dispersion from level to level. Enforcing that stabilizes
    # the coarse levels, which have few cells.
    dispersions = [max(_estimate_dispersion(*level[2:]), min_dispersion) for level in levels]
    estimate = levels[-1][1] / levels[-1][0]
    for level, dispersion in zip(levels[-2::-1], np.maximum.accumulate(dispersions)[-2::-1]):
        upsampled = estimate.repeat(2, 0).repeat(2, 1)[: level.shape[1], : level.shape[2]]
        estimate = _refine_estimate(_compute_local_mean(upsampled), level[0], level[1], dispersion)
    smoothed = np.exp(estimate)
    # A geometric mean is biased low, so normalize to the arithmetic mean.
    ratios = np.minimum(variance / smoothed, MAX_VARIANCE_RATIO)
    return smoothed * np.float32(np.sum(ratios * weight, dtype=float) / np.sum(weight, dtype=float))


def _compute_bias(value_count: float, correlation: Array) -> tuple[float, float]:
    """Return the corrections for a log variance from ``value_count`` values with ``correlation``.

    Returns
    -------
    bias : float
        Its expected error.
    inflation : float
        The ratio of its variance to that estimated from the two halves. That estimate is low
        because the halves are correlated, and because their relative difference is bounded.
    """
    lags, squares = np.arange(1, len(correlation)), correlation[1:] ** 2
    within = 1 + 2 * (1 - 2 * lags / value_count).clip(0) @ squares
    pair_counts = np.minimum(lags, value_count - lags).clip(0)
    between = min(pair_counts @ squares / (value_count / 2) / within, 0.9)
    half_dof = max(value_count / within / (1 + between), 1) / 2
    inflation = polygamma(1, half_dof) * (half_dof + 1) * (1 + between) / (1 - between)
    return float(digamma(half_dof) - np.log(half_dof)), float(inflation)


def _compute_local_mean(image: Array) -> Array:
    """Return the mean of ``image`` over 3 x 3 cells."""
    return uniform_filter(image, [3 if n > 1 else 1 for n in image.shape], mode="nearest")


def _estimate_dispersion(weights: Array, weighted_errors: Array) -> float:
    """Return the dispersion of a pyramid level; 2, as for white noise, if it has no weights."""
    count = np.count_nonzero(weights)
    return float(np.sum(weighted_errors**2 / np.maximum(weights, 1e-9))) / count if count else 2.0


def _refine_estimate(prior: Array, weights: Array, sums: Array, dispersion: float) -> Array:
    """Update the log variance ``prior`` where ``sums / weights`` deviates significantly."""
    cell_count = np.count_nonzero(weights)
    deviation = np.where(weights > 0, sums / np.maximum(weights, 1e-9) - prior, 0)
    # A log variance has a long lower tail, so negative deviations use the likelihood ratio.
    negative = np.minimum(deviation, 0)
    squares = np.maximum(deviation, 0) ** 2 + 2 * (np.expm1(negative) - negative)
    chi2 = squares * weights / np.float32(max(dispersion, 1e-9))
    # Structure may be global, local or in one cell. The fewer the cells, the higher the threshold.
    mean_chi2 = float(np.minimum(chi2, MAX_CELL_CHI2).sum()) / cell_count
    global_score = mean_chi2 / (MIN_GLOBAL_CHI2 + GLOBAL_CHI2_MARGIN / cell_count**0.5)
    local_scores = _compute_local_mean(np.minimum(chi2, MIN_CELL_CHI2)) / MIN_LOCAL_CHI2
    scores = np.maximum(np.maximum(local_scores, chi2 / MIN_CELL_CHI2), max(global_score, 1))
    return prior + deviation * (1 - 1 / scores**2)

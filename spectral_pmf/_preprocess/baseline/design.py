"""The design of a cube's baseline: its basis spectra, their probabilities and their errors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from ..._typing import Array
from .basis import BaselineBasis, OrthonormalBasis, compute_inclusion_probabilities
from .empirical_basis import compute_empirical_basis
from .line_masks import detect_line_channels, dilate_into_absorption, select_line_free
from .principal_spectra import compute_principal_spectra
from .selection import MIN_FITTED_CHANNELS, BaselineCandidate, is_all_emission, select_candidate

# Polynomials of a higher order would fit the lines.
MAX_AUTO_ORDER = 5
# With fewer channels, a baseline cannot be distinguished from the peak of a line.
MIN_AUTO_CHANNELS = 12
# An offset may be line wings if the fitted channels are fewer than both (a fraction of all
# channels, a multiple of those in the lines' outer flanks). Below the first pair of limits that
# increases the errors, and below the second it lowers the significance of a baseline.
WING_ERROR_LIMITS = 0.5, 2.5
WING_SIGNIFICANCE_LIMITS = 0.4, 1.5
# The flank of a line lies between these fractions of its peak.
FLANK_RANGE = 0.02, 0.25
# Line wings may reach this fraction of the lines' rms.
MAX_WING_FRACTION = 0.3
# Dust and instruments give a continuum broad features of up to this fraction of its level.
MAX_FEATURE_FRACTION = 0.03
# A feature that survives a median filter of this many channels is continuum, not a line.
FEATURE_FILTER_CHANNELS = 21
# A structured continuum has power in every basis function, and any that is not subtracted mimics a
# line. Each function's squared significance is therefore raised by this.
STRUCTURED_Z_SQUARED = 60.0
# The approximate probability that an offset of marginal significance is real.
OFFSET_PRIOR = 0.3
# An order is rejected if its rms error in the line channels exceeds this many times the noise.
MAX_BASELINE_ERROR_SIGMA = 2.0


class BaselineDesign(NamedTuple):
    """A baseline model, before it is fitted to the pixels."""

    spectra: Array  #: (size, channels) basis, whose coefficients are independent with unit variance
    order: int  #: order of the polynomial in the basis
    line_free: Array  #: (channels,) mask; all False if a broad line is fitted with the baseline
    #: (rows, channels) design matrix, orthonormal under `weights`: any broad line, then `spectra`
    #: orthogonalized against it
    matrix: Array
    weights: Array  #: (channels,) factors of the residuals; zero in the channels that are omitted
    probabilities: Array | None  #: (size,) inclusion probabilities; None if the order is fixed
    empirical_rank: int  #: number of final rows of `spectra` that are empirical
    is_structured: bool  #: whether the baseline is a continuum that smooth functions do not fit
    error_spectra: Array  #: as in `Baseline`; they include the functions that are not subtracted


def build_baseline_design(
    sample: Array, valid: Array, order: int | None, line_free: Array | None
) -> BaselineDesign | None:
    """Select a baseline model, or return None if ``order`` is None and none can be measured.

    Parameters
    ----------
    sample : ndarray
        The (channels, pixels) data, NaN where blank.
    valid : ndarray
        The (channels,) mask of the channels with data.
    order : int or None
        The polynomial order, or None to select it from the data.
    line_free : ndarray or None
        The (channels,) mask of the channels to fit, or None to select them from the data.
    """
    count = np.count_nonzero(valid if line_free is None else valid & line_free)
    if order is not None and count < 2 * (order + 1):
        raise ValueError(f"baseline={order} needs {2 * order + 2} channels; got {count}.")
    if order is None and (valid.sum() < MIN_AUTO_CHANNELS or not count):
        return None
    channels = np.flatnonzero(valid)
    x = (channels - channels[0]) / max(np.ptp(channels), 1) * 2 - 1
    principal = compute_principal_spectra(sample if valid.all() else sample[valid])
    functions = BaselineBasis(x, max(order or 0, MAX_AUTO_ORDER))
    fixed_mask = None if line_free is None else line_free[valid]
    if order is not None and fixed_mask is None and len(x) < MIN_AUTO_CHANNELS:
        fixed_mask = select_line_free(np.ones(len(x), bool), min(2 * (order + 2), len(x)))
    candidate = select_candidate(principal, functions, fixed_mask, try_line=order is None)
    if order is None and fixed_mask is None and is_all_emission(candidate):
        return None
    # The wings of a line that fills the spectral axis also leave a structured residual.
    has_wings = _estimate_wing_offset(candidate, *WING_SIGNIFICANCE_LIMITS) > 0
    has_broad_line = bool(candidate.functions.broad_line)
    is_structured = not (has_wings or has_broad_line) and candidate.is_structured
    if fixed_mask is None and is_structured:
        candidate = _add_continuum_features(candidate)

    if order is None:
        basis = candidate.basis
        probabilities, variances = _score_functions(candidate, is_structured, fixed_mask is None)
    else:
        basis = _build_fixed_order_basis(candidate, order)
        probabilities = variances = np.ones(basis.functions.size)
    size = np.count_nonzero(probabilities)
    matrix = basis.matrix[: basis.baseline_rows.start + size]
    empirical = compute_empirical_basis(principal, matrix, basis.fitted, is_structured)
    spectra = basis.spectra[basis.baseline_rows]
    errors = np.sqrt(variances)[:, None] * spectra
    probabilities = np.pad(probabilities[:size], (0, len(empirical)), constant_values=1)
    n_sinusoids = np.clip(size - basis.functions.n_linear, 0, 2 * len(basis.functions.frequencies))
    # A flagged channel takes the values of the next valid one.
    indices = (np.cumsum(valid) - valid).clip(0, len(x) - 1)
    return BaselineDesign(
        spectra=np.vstack([spectra[:size], empirical])[:, indices],
        order=int(size - n_sinusoids - 1),
        line_free=basis.fitted[indices] & valid & (not has_broad_line),
        matrix=np.vstack([matrix, empirical])[:, indices],
        weights=(basis.weights * basis.fitted)[indices] * valid,
        probabilities=probabilities if order is None else None,
        empirical_rank=len(empirical),
        is_structured=is_structured,
        error_spectra=np.vstack([errors[: max(size, 1)], empirical])[:, indices],
    )


def _add_continuum_features(candidate: BaselineCandidate) -> BaselineCandidate:
    """Add a structured continuum's absorption and weak, broad features to the fitted channels."""
    principal, basis, residual = candidate.principal, candidate.basis, candidate.residual
    limit = MAX_FEATURE_FRACTION * np.abs(principal.spectra - residual).max(1, keepdims=True)
    features = np.transpose([median_filter(row, FEATURE_FILTER_CHANNELS) for row in residual.T])
    residual = residual - features.clip(-limit, limit)
    line_mask = detect_line_channels(residual, principal.floor, basis.fitted, candidate.leverage)
    line_mask &= candidate.line_mask & ~candidate.absorption_mask
    line_mask = dilate_into_absorption(line_mask, candidate.absorption_mask)
    fitted = select_line_free(line_mask, MIN_FITTED_CHANNELS)
    return BaselineCandidate(principal, basis.functions, fitted)


def _estimate_wing_offset(candidate: BaselineCandidate, fraction: float, multiple: float) -> float:
    """Return the offset coefficient that line wings could cause in the brightest spectrum.

    It is zero if the fitted channels are at least ``fraction`` of all channels, or ``multiple``
    times as many as those in the outer flanks of the lines.
    """
    lines = candidate.subtract_rows(candidate.basis.spectra)
    profile = np.linalg.norm(lines, axis=1)
    first, last = np.flatnonzero(profile >= FLANK_RANGE[1] * profile.max())[[0, -1]]
    in_flanks = (profile > FLANK_RANGE[0] * profile.max()) & ~candidate.fitted
    in_flanks[first : last + 1] = False
    required = max(min(fraction * len(profile), multiple * np.count_nonzero(in_flanks)), 1)
    rms = np.sqrt(np.mean(lines**2, 0)).max()
    n_fitted = candidate.fitted.sum()
    return float(MAX_WING_FRACTION * max(1 - n_fitted / required, 0) * rms * n_fitted**0.5)


def _score_functions(
    candidate: BaselineCandidate, is_structured: bool, allow_wings: bool
) -> tuple[Array, Array]:
    """Return each function's inclusion probability, and its coefficient's variance for unit noise.

    A function has its highest significance in any principal spectrum or among the pixels.
    If ``allow_wings``, the fitted channels may contain line wings.
    """
    basis, principal = candidate.basis, candidate.principal
    length = principal.correlation_length
    systematic = allow_wings * _estimate_wing_offset(candidate, *WING_SIGNIFICANCE_LIMITS)
    z_squared = basis.compute_z_squared(principal.spectra, length, systematic).max(1)
    z_squared = z_squared.clip(basis.compute_pixel_z_squared(principal) / (1 + systematic**2))
    z_squared += is_structured * STRUCTURED_Z_SQUARED / basis.penalties
    probabilities = compute_inclusion_probabilities(z_squared)
    # The part that is not subtracted may be real, and then its measured coefficient is the error.
    real_probabilities = np.maximum(probabilities, OFFSET_PRIOR * (np.arange(len(z_squared)) == 0))
    variances = probabilities + real_probabilities * (1 - probabilities) * z_squared
    wing_offset = allow_wings * _estimate_wing_offset(candidate, *WING_ERROR_LIMITS)
    variances[0] += probabilities[0] * wing_offset**2 / length
    return probabilities, variances


def _build_fixed_order_basis(candidate: BaselineCandidate, order: int) -> OrthonormalBasis:
    """Return the basis of ``candidate`` up to ``order``, or raise if it is unconstrained."""
    functions, fitted = replace(candidate.functions, max_order=order), candidate.fitted
    if fitted.sum() < 2 * functions.size:
        fitted = select_line_free(~fitted, 2 * functions.size)
    weights = candidate.principal.weights
    basis = OrthonormalBasis.from_functions(functions, fitted, weights, functions.size)
    error = np.sqrt(np.sum(basis.spectra[:, ~fitted] ** 2) / max(np.sum(~fitted), 1))
    if order > 1 and error > MAX_BASELINE_ERROR_SIGMA:
        raise ValueError(
            f"baseline={order} is unconstrained in the line channels: its standard error there is "
            f"{error:.1f} times the noise. Lower the order, or keep more line-free channels."
        )
    return basis

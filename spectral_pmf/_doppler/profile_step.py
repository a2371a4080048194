"""The update of one profile's shape, and of the intensity ratios of its hyperfine groups.

A profile departs from its reference, a Gaussian, only as far as the data support. The second
differences of the departure are penalized, with the weight that maximizes the marginal likelihood.
Profiles are (size,) arrays of spline coefficients, one per channel.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.interpolate import BSpline
from scipy.linalg import cholesky, eigh, solve_triangular
from scipy.ndimage import gaussian_filter1d, label, maximum_filter1d
from scipy.optimize import nnls

from .._preprocess.noise.model import Noise
from .._solver.spectral_constraints import SpectralConstraints, project_unimodal
from .._solver.spectral_support import LINE_EDGE_SNR, estimate_line_support
from .._typing import Array
from .aligned_residuals import AlignedResiduals, choose_fft_size, compute_normal_matrix

# This density of knots resolves any shape that the line can show.
KNOTS_PER_SIGMA = 1.5
# The limits for a single line and for a profile of several lines, which bound the run time.
MAX_KNOT_COUNTS = 60, 240
# A departure from the reference must decrease chi2 by this much, so that noise leaves a Gaussian.
MIN_DELTA_CHI2 = 6.0
# Trial weights of the penalty, relative to the Hessian's largest eigenvalue: from free to fixed.
RELATIVE_WEIGHTS = np.geomspace(1e-7, 1e3, 41)
# The support always includes the reference down to this fraction of its peak.
MIN_REFERENCE_FRACTION = 1e-4
# Another component is a separate line beyond this many half widths of the reference.
RESOLVED_HALF_WIDTHS = 2.5
# The prior's relative scatter: real groups depart from their optically thin ratio by about this.
RATIO_PRIOR_SCATTER = 0.5
# The ratios depart from the thin ones once that decreases chi2 by this much per free ratio.
MIN_CHI2_PER_RATIO = 4.0
# A weak ridge penalty, relative to the second differences, keeps the far wings near zero.
RIDGE_WEIGHT = 1e-3


class ProfilePrior(NamedTuple):
    """The expected shape of a profile, and the constraints on it."""

    reference: Array  #: (size,) expected coefficients
    support: Array  #: (size,) mask of the coefficients that may be positive
    knot_spacing: float  #: minimum distance between knots, in channels
    weight: float = 0.0  #: weight of the reference relative to the data; infinite to fix it
    single_peak: bool = False  #: whether the profile must be unimodal


class ProfileConstraints(NamedTuple):
    """The user's spectral constraints, which apply to each profile at its mean shift."""

    spectral: SpectralConstraints

    def align_target(self, k: int, size: int, centre: int) -> Array:
        """Return factor ``k``'s target shape on ``size`` coefficients, with its peak at ``centre``.

        The result has unit sum. The velocity field determines its position in the cube.
        """
        target = self.spectral.target[k] * self.spectral.support[k]
        channels = np.arange(size) - centre + target.argmax()
        aligned = np.interp(channels, np.arange(len(target)), target, 0, 0)
        return aligned / aligned.sum()

    def apply_to_prior(self, prior: ProfilePrior, k: int, first_channel: float) -> ProfilePrior:
        """Add factor ``k``'s constraints to ``prior``; coefficient 0 is on ``first_channel``."""
        constraints = self.spectral
        reference, support, spacing, weight, _ = prior
        if constraints.has_widths[k]:  # Only a Gaussian's FWHM is set by the width field alone.
            weight = np.inf
        if constraints.target[k].any():
            reference = self.align_target(k, len(support), int(reference.argmax()))
            weight = np.inf if constraints.fixed[k] else constraints.prior_weight[k]
            support = support | (reference > 0)
        channels = first_channel + np.arange(len(support))
        zero = np.interp(channels, np.arange(constraints.zero.shape[1]), constraints.zero[k], 0, 0)
        allowed = support & (zero < 0.5)
        support = allowed if (allowed * reference).any() else support
        # Half the wavelength at which the smoothing cuts off.
        spacing = max(spacing, np.pi * constraints.smoothing[k] ** 0.25)
        return ProfilePrior(reference, support, spacing, weight, constraints.single_peak[k])


def fit_group_ratios(
    groups: Array, ratios: Array, thin_ratios: Array, residuals: AlignedResiduals, inflation: float
) -> Array:
    """Return the fraction of one transition's intensity in each of its hyperfine groups.

    The fractions are shrunk towards ``thin_ratios``, and equal them unless the data disagree.

    Parameters
    ----------
    groups : ndarray
        The (size, groups) profiles of the groups.
    ratios, thin_ratios : ndarray
        The (groups,) current fractions, and those of an optically thin line.
    residuals : AlignedResiduals
        The residuals of the transition.
    inflation : float
        The variance inflation factor: the scatter of chi2, relative to that for white noise.
    """
    A = compute_normal_matrix(groups, residuals)
    precision = inflation / (RATIO_PRIOR_SCATTER * thin_ratios) ** 2
    rhs = A @ ratios + groups.T @ residuals.rhs + precision * thin_ratios
    fitted = _solve_nonnegative(A + np.diag(precision + 1e-9 * A.trace()), rhs)
    if not fitted.any():
        return ratios
    # The amplitudes absorb any change of scale, so that is projected out of the departure.
    thin_power = max(thin_ratios @ A @ thin_ratios, 1e-300)
    departure = fitted - thin_ratios * (thin_ratios @ A @ fitted) / thin_power
    threshold = MIN_CHI2_PER_RATIO * (len(ratios) - 1)
    shrinkage = 1 - threshold / max(departure @ A @ departure / inflation, threshold)
    return thin_ratios + shrinkage * (fitted / fitted.sum() - thin_ratios)


def estimate_profile_support(
    profile: Array, residuals: AlignedResiduals, gaussian: Array, noise: Noise, others: Array | None
) -> Array:
    """Return the mask of the coefficients that may be positive: those in significant lines.

    Parameters
    ----------
    profile, gaussian : ndarray
        The current profile, and its reference Gaussian.
    residuals : AlignedResiduals
        The residuals in the frame of ``profile``.
    noise : Noise
        The noise, whose correlation reduces the significance.
    others : ndarray or None
        The positions of the other components, as coefficient indices. If given, the support is a
        single run, which does not extend past any component that is resolved from this one.
    """
    n_fft = choose_fft_size(len(profile))
    broadened = fft.irfft(residuals.broadening * fft.rfft(profile, n_fft), n_fft)[: len(profile)]
    snr = (broadened + residuals.mean) * np.sqrt(residuals.coverage / noise.correlation.area)
    support = gaussian > MIN_REFERENCE_FRACTION * gaussian.max()
    if others is None:
        lines = estimate_line_support(snr[None], np.ones(len(snr), bool), noise.correlation.length)
        return support | ((lines[0] > 0) & ~lines.all())
    peak = int(gaussian.argmax())
    half_width = np.count_nonzero(gaussian > gaussian.max() / 2) / 2
    sigma = max(half_width / 3, 0.5)
    independent_count = max(2 * np.pi**0.5 * sigma / noise.correlation.length, 1)
    smoothed_snr = gaussian_filter1d(snr, sigma) * np.sqrt(independent_count)
    support |= maximum_filter1d(smoothed_snr > LINE_EDGE_SNR, 2 * int(half_width) + 1)
    resolved = others[np.abs(others - peak) > RESOLVED_HALF_WIDTHS * half_width]
    support[np.rint(resolved).astype(int).clip(0, len(support) - 1)] = False
    labels = label(support)[0]
    return labels == labels[peak]


def fit_profile(
    profile: Array, residuals: AlignedResiduals, prior: ProfilePrior, inflation: float
) -> tuple[Array, float]:
    """Refit ``profile`` to its ``residuals`` with a non-negative penalized spline, under ``prior``.

    ``inflation`` is the variance inflation factor: the scatter of chi2, relative to that for white
    noise.

    Returns
    -------
    profile : ndarray
        The new coefficients. They are a multiple of the reference unless the data reject that.
    effective_dof : float
        The effective degrees of freedom of the departure from the reference.
    """
    support = prior.support
    if prior.weight == np.inf:
        return prior.reference, 0.0
    indices = np.flatnonzero(support)
    span = slice(indices[0], indices[-1] + 1)
    max_knots = MAX_KNOT_COUNTS[0 if support[span].all() else 1]
    basis = _build_spline_basis(support[span], max(prior.knot_spacing, len(indices) / max_knots))
    reference = prior.reference[span] * support[span]
    design = np.zeros((len(support), basis.shape[1] + 1))
    design[span] = np.column_stack([basis, reference])

    products = compute_normal_matrix(np.column_stack([design, profile]), residuals)[:-1]
    A = products[:, :-1]
    b = products[:, -1] + design.T @ residuals.rhs
    if not (A[-1, -1] > 0 and basis.size):
        return profile, 0.0

    # The reference's scale is free, so it is eliminated before the departure is tested.
    multipliers = A[:-1, -1] / A[-1, -1]
    hessian = A[:-1, :-1] - np.outer(multipliers, A[-1, :-1])
    rhs = b[:-1] - multipliers * b[-1]
    identity = np.eye(len(rhs))
    second_differences = np.diff(np.pad(identity, ((2, 2), (0, 0))), 2, axis=0)
    penalty = second_differences.T @ second_differences + RIDGE_WEIGHT * identity
    eigenvalues, eigenvectors = eigh(hessian, penalty, check_finite=False)
    weights = RELATIVE_WEIGHTS[:, None] * max(eigenvalues[-1], 1e-300)
    eigenvalues = eigenvalues.clip(0)
    delta_chi2 = (eigenvectors.T @ rhs) ** 2 / (eigenvalues + weights) / inflation
    # Twice the logarithm of the marginal likelihood of each weight, relative to the reference's.
    evidence = np.sum(delta_chi2 - np.log1p(eigenvalues / weights), axis=1)
    best_weight = weights[evidence.argmax()]
    scale = max(b[-1] / A[-1, -1], 0) or profile.sum() / reference.sum()
    fitted = np.zeros(len(support))
    if evidence.max() < MIN_DELTA_CHI2:
        fitted[span] = scale * reference
        return fitted, 0.0

    # The bounds are simple in the spline basis alone, so the reference is projected onto it.
    prior_mean = scale * np.linalg.lstsq(basis, reference)[0]
    precision = best_weight * penalty + prior.weight * A[:-1, :-1]
    matrix = A[:-1, :-1] + precision + 1e-12 * A[0, 0] * identity
    rhs = b[:-1] + precision @ prior_mean
    fitted[span] = basis @ _solve_nonnegative(matrix, rhs, max_iter=30 * len(rhs))
    if prior.single_peak:
        fitted = project_unimodal(fitted, np.ones(len(fitted)), ~support)
    if not fitted.any():
        return profile, 0.0
    return fitted, float(np.sum(eigenvalues / (eigenvalues + best_weight)))


def _solve_nonnegative(A: Array, b: Array, max_iter: int | None = None) -> Array:
    """Return the ``x >= 0`` that minimizes ``x'Ax - 2b'x``, for a positive definite ``A``."""
    root = cholesky(A, check_finite=False)
    return nnls(root, solve_triangular(root, b, trans="T", check_finite=False), maxiter=max_iter)[0]


def _build_spline_basis(support: Array, spacing: float) -> Array:
    """Return columns of cubic B-splines, ``spacing`` channels apart, in the mask ``support``."""
    if spacing < 1.5:
        return np.eye(len(support))[:, support]
    interval_count = int(np.ceil(len(support) / spacing))
    knots = np.arange(-3, interval_count + 4) * len(support) / interval_count
    basis = BSpline.design_matrix(np.arange(len(support)) + 0.5, knots, 3).toarray()
    basis *= support[:, None]
    return basis[:, basis.max(0) > 0.3]

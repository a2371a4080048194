"""Optimization over the rotations that the noise allows, and the objectives that it minimizes.

Each objective takes a `RotationCost` and a (rank, rank) rotation matrix ``M``, and returns its
value and its (rank, rank) gradient with respect to ``M``.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from astropy.stats import gaussian_fwhm_to_sigma
from scipy.optimize import brentq, leastsq, minimize

from .._typing import Array
from .rotation_cost import RotationCost

# The unit of the optimizer's variables, which is a typical off-diagonal element of a rotation.
ELEMENT_SCALE = 0.05
# The bound on the elements. Larger ones would only exchange the factors.
MAX_ELEMENT = 2.0
# Below this absolute determinant, two factors have merged.
MIN_DETERMINANT = 1e-6
# The fraction of the chi2 allowance that narrows the lines in the second start towards Gaussians.
SHARPENING_FRACTION = 0.3

# Maps a rotation matrix to a value and its gradient.
Objective = Callable[[Array], tuple[float, Array]]


def optimize_rotation(
    cost: RotationCost, objective: Objective, fraction: float = 1.0, start: Array | None = None
) -> Array:
    """Return the rotation matrix that minimizes ``objective`` within a limit on chi2, by SLSQP.

    Parameters
    ----------
    cost : RotationCost
        The increase of chi2 as a function of the rotation.
    objective : callable
        Returns the value and the gradient for a (rank, rank) matrix.
    fraction : float, optional
        The limit on the increase of chi2, as a fraction of ``cost.max_delta_chi2``.
    start : ndarray, optional
        The initial matrix. The default is the identity. The diagonal is fixed at 1.
    """
    max_cost = fraction * cost.max_delta_chi2
    identity = np.eye(cost.rank)
    is_free = cost.free_elements
    if not (is_free.any() and max_cost > 0):
        return identity
    scale = np.linalg.norm(objective(identity)[1][is_free]) * ELEMENT_SCALE + 1e-12
    cache: dict[bytes, tuple[float, Array, Array]] = {}

    def to_matrix(x: Array) -> Array:
        M = identity.copy()
        M[is_free] = ELEMENT_SCALE * x
        return M

    def evaluate_objective(x: Array) -> tuple[float, Array]:
        value, gradient = objective(to_matrix(x))
        return value / scale, gradient[is_free] * ELEMENT_SCALE / scale

    def compute_slack(x: Array) -> tuple[float, Array, Array]:
        """Return the slack of the limit on chi2 (>= 0 if feasible), its gradient and the matrix."""
        if x.tobytes() not in cache:
            M = to_matrix(x)
            if abs(np.linalg.det(M)) < MIN_DETERMINANT:
                return -1e3, -x, M
            delta_chi2, gradient = cost.compute_cost(M)
            # The cost is quadratic once non-negativity is violated, so its root is nearly linear.
            root = np.sqrt(max(delta_chi2 / max_cost, 0) + 0.25)
            slack_gradient = -gradient[is_free] * ELEMENT_SCALE / (2 * max_cost * root)
            cache[x.tobytes()] = np.sqrt(1.25) - root, slack_gradient, M
        return cache[x.tobytes()]

    constraint = {"fun": lambda x: compute_slack(x)[0], "jac": lambda x: compute_slack(x)[1]}
    solution = minimize(
        evaluate_objective,
        (identity if start is None else start)[is_free] / ELEMENT_SCALE,
        jac=True,
        method="SLSQP",
        bounds=[(-MAX_ELEMENT / ELEMENT_SCALE, MAX_ELEMENT / ELEMENT_SCALE)] * is_free.sum(),
        constraints={"type": "ineq", **constraint},
        options={"maxiter": 60, "ftol": 1e-3},
    ).x
    if compute_slack(solution)[0] < 0:  # Add the last feasible point in its direction to the cache.
        max_step = brentq(lambda step: compute_slack(step * solution)[0], 0, 1, xtol=1e-3)
        compute_slack(max(max_step - 2e-3, 0) * solution)
    feasible = [M for slack, _, M in cache.values() if slack >= 0]
    return min([identity, *feasible], key=lambda M: objective(M)[0])


def find_gaussian_rotation(cost: RotationCost) -> Array:
    """Return the rotation matrix, among those that ``cost`` allows, of the most Gaussian spectra.

    One search starts from the identity. Another starts from spectra with less overlap, because
    blended spectra all converge towards the same Gaussian.
    """
    objective = partial(compute_non_gaussianity, cost)
    sharp = optimize_rotation(cost, partial(compute_spectral_overlap, cost), SHARPENING_FRACTION)
    solutions = (optimize_rotation(cost, objective, start=start) for start in (None, sharp))
    return min(solutions, key=lambda M: objective(M)[0])


def compute_roughness(cost: RotationCost, M: Array) -> tuple[float, Array]:
    """Return the sum of ``|f''|^2 / |f|^2`` over spectra f rotated by ``M``, and its gradient."""
    valid_channels = cost.dataset.noise.valid_channels
    F = cost.project_spectra(M)[0][:, valid_channels]
    curvature = np.diff(F, 2)
    powers = (F**2).sum(1, keepdims=True) + 1e-300
    ratios = (curvature**2).sum(1, keepdims=True) / powers
    gradient = 2 * (np.diff(np.pad(curvature, ((0, 0), (2, 2))), 2) - ratios * F) / powers
    return float(ratios.sum()), (gradient * (F > 0)) @ cost.signed_spectra[:, valid_channels].T


def compute_non_gaussianity(cost: RotationCost, M: Array) -> tuple[float, Array]:
    """Return the non-Gaussianity of the spectra rotated by ``M``, and its gradient.

    It is the sum over the spectra of the fraction of their power in the residual of a Gaussian fit.
    """
    scale = cost.dataset.noise.channel_scale
    rotated = M @ cost.signed_spectra
    residuals = np.array([_subtract_gaussian(spectrum, scale) for spectrum in rotated])
    scaled = rotated * scale
    powers = (scaled**2).sum(1, keepdims=True)
    fractions = (residuals**2).sum(1, keepdims=True) / powers
    gradient = 2 * (residuals - fractions * scaled) @ (cost.signed_spectra * scale).T / powers
    return float(fractions.sum()), gradient


def compute_spectral_overlap(cost: RotationCost, M: Array) -> tuple[float, Array]:
    """Return the sum of the cosines between the spectra rotated by ``M``, and its gradient."""
    return _sum_cosines(M, cost.spectra_gram)


def compute_map_overlap(cost: RotationCost, M: Array) -> tuple[float, Array]:
    """Return the sum of the cosines between the maps of the rotation ``M``, and its gradient."""
    inverse = np.linalg.inv(M).T
    overlap, gradient = _sum_cosines(inverse, cost.amplitudes_gram)
    return overlap, -inverse @ gradient.T @ inverse


def _sum_cosines(M: Array, gram: Array) -> tuple[float, Array]:
    """Return the sum of the cosines between all rows of ``M @ V``, and its gradient in ``M``.

    ``gram`` is ``V @ V.T``.
    """
    norms = np.sqrt(((M @ gram) * M).sum(1, keepdims=True))
    unit = M / norms
    total = unit.sum(0) @ gram
    gradient = 2 * (total - (unit @ total)[:, None] * (unit @ gram)) / norms
    return float(total @ unit.sum(0)), gradient


def _subtract_gaussian(spectrum: Array, scale: Array) -> Array:
    """Fit a Gaussian from the highest peak of ``spectrum``; return the residual times ``scale``."""
    channels = np.arange(len(spectrum))
    smoothed = np.convolve(spectrum, [0.25, 0.5, 0.25])[1:-1]

    def compute_residual(parameters: Array) -> Array:
        height, centre, sigma = parameters
        return (spectrum - height * np.exp(-0.5 * ((channels - centre) / sigma) ** 2)) * scale

    sigma = max(np.count_nonzero(smoothed > smoothed.max() / 2) * gaussian_fwhm_to_sigma, 0.5)
    start = smoothed.max(), smoothed.argmax(), sigma
    parameters = leastsq(compute_residual, start, full_output=True, ftol=1e-6, maxfev=60)[0]
    return compute_residual(parameters)

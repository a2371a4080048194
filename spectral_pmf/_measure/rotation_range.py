"""The extreme flux fractions and velocities among the rotations that the noise allows.

A rotation is a (rank, rank) matrix ``M``. It maps the spectra ``F`` to ``M @ F``, and the
amplitudes by its inverse.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from .._nmf.rotation import optimize_rotation
from .._nmf.rotation_cost import RotationCost
from .._numerics.peaks import find_main_line
from .._typing import Array
from .flux import Photometry

# A rotated factor has a velocity only while its main line keeps this fraction of its area.
MIN_LINE_FRACTION = 0.1


class RotationRanges(NamedTuple):
    """The minimum and maximum of each quantity over the allowed rotations, along axis 0."""

    flux_fraction: Array  #: (2, rank)
    velocity: Array  #: (2, rank)
    spectra: Array  #: (2, rank, channels)
    max_delta_chi2: float  #: The largest increase in chi2 that a rotation was allowed.


def compute_rotation_ranges(cost: RotationCost, photometry: Photometry) -> RotationRanges:
    """Minimize and maximize each factor's flux fraction and velocity, within the chi2 ``cost``.

    ``photometry`` is the calibration of the fit that ``cost`` describes.
    """
    fit, rank, axis = cost.segment, cost.rank, photometry.axis
    integrand = fit.profiles * photometry.channel_weights / cost.norms[:, None]
    totals = photometry.sum_over_sky(fit.unbiased_amplitudes) * cost.norms
    areas = integrand.sum(1)
    totals /= totals @ areas
    line_masks = np.zeros(integrand.shape, bool)
    for k, line in enumerate(map(find_main_line, fit.profiles)):
        line_masks[k, line] = integrand[k, line] != 0

    def compute_fraction(M: Array, k: int) -> tuple[float, Array]:
        """Return the flux fraction of factor ``k`` under rotation ``M``, and its gradient."""
        inverse = np.linalg.inv(M)
        rotated_totals, area = totals @ inverse, M[k] @ areas
        gradient = -area * np.outer(rotated_totals, inverse[:, k])
        gradient[k] += rotated_totals[k] * areas
        return rotated_totals[k] * area, gradient

    def compute_velocity(M: Array, k: int) -> tuple[float, Array]:
        """Return the centroid of factor ``k`` under rotation ``M``, and its gradient."""
        # Use only the positive part of its main line, or the area could vanish.
        mask = line_masks[k] & ((M[k] @ integrand > 0) | (integrand[k] < 0))
        line_areas, moments = integrand @ mask, integrand @ (mask * axis)
        gradient = np.zeros_like(M)
        if not (area := M[k] @ line_areas) > MIN_LINE_FRACTION * line_areas[k]:
            # It has become another factor, so use its velocity without the rotation.
            return (compute_velocity(np.eye(rank), k)[0] if line_areas[k] > 0 else np.nan), gradient
        centroid = M[k] @ moments / area
        gradient[k] = (moments - centroid * line_areas) / area
        return centroid, gradient

    def compute_objective(quantity: Callable, k: int, sign: int, M: Array) -> tuple[float, Array]:
        """Return the value and gradient of ``quantity`` for factor ``k``, times ``sign``."""
        value, gradient = quantity(M, k)
        return sign * value, sign * gradient

    quantities = compute_fraction, compute_velocity
    rotations = [np.eye(rank)]
    for k, quantity, sign in product(range(rank), quantities, (1, -1)):
        rotations.append(optimize_rotation(cost, partial(compute_objective, quantity, k, sign)))
    values = [[[f(M, k)[0] for k in range(rank)] for M in rotations] for f in quantities]
    # Scale each spectrum by the total of its map, so that the envelope shows its possible flux.
    spectra = [
        cost.project_spectra(M)[0] * (cost.norms * (totals @ np.linalg.inv(M)) / totals)[:, None]
        for M in rotations
    ]
    fractions, velocities = map(_find_limits, np.array(values))
    envelope = _find_limits(np.array([fit.spectra, *spectra]))
    velocities = velocities.clip(*_find_limits(np.where(line_masks, axis, np.nan).T))
    return RotationRanges(fractions.clip(0, 1), velocities, envelope.clip(0), cost.max_delta_chi2)


def _find_limits(values: Array) -> Array:
    """Return the minimum and maximum of ``values`` along axis 0, stacked and ignoring NaN."""
    return np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])

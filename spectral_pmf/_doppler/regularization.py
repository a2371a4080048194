"""Empirical-Bayes choice of the weight of each field's thin-plate penalty (MacKay 1992)."""

from dataclasses import dataclass, replace

import numpy as np

from .._preprocess.noise.correlation import Correlation
from .._preprocess.noise.model import Noise
from .._typing import Array
from .thin_plate import compute_penalty_spectrum, estimate_effective_dof

# A weight changes by at most this factor in one step, so that the fields can follow it.
MAX_CHANGE_FACTOR = 6.0
# A weight that changes by less than this factor in one step has converged.
CONVERGED_CHANGE_FACTOR = 1.3
# The weights are fixed for this many steps, until the fields are near their optimum.
WARMUP_STEPS = 2
# The weights are fixed again after this many steps, so that the fit terminates.
MAX_ADAPTIVE_STEPS = 20
# With this ratio of its weight to the data's, a field is effectively unconstrained in each pixel.
MIN_WEIGHT_RATIO = 1e-3
# A field keeps this many degrees of freedom beyond a plane, so that its error includes structure
# that the smoothing could hide.
MIN_EXTRA_DOF = 2.0
# The weight is this multiple of an ordinary thin plate's, since the mean curvature is discounted.
WEIGHT_INFLATION = 1.4
# The degrees of freedom of a plane, which has no curvature to penalize.
PLANE_DOF = 3
# The power of the noise that passes the smoothing is summed on a frequency grid of this shape.
SPECTRUM_SHAPE = 48, 48
PENALTY_SPECTRUM = compute_penalty_spectrum(SPECTRUM_SHAPE).ravel()
# This many pixels give the effective degrees of freedom to a few per cent.
SUBSAMPLE_PIXELS = 2048


@dataclass(frozen=True, eq=False)
class Regularization:
    """The penalty weights of a set of fields, and the state of their optimization.

    Each array has one element per field, and is None before the first call of `update_weights`.
    """

    weights: Array | None = None  #: weight of the thin-plate penalty, relative to chi2
    effective_dof: Array | None = None  #: effective degrees of freedom
    noise_areas: Array | None = None  #: correlation area at the smoothing scale, in pixels
    lengths: Array | None = None  #: smoothing length at the data's typical weight, in pixels
    initial_length: float = 1.0  #: smoothing length at the start, in pixels
    final_length: float | None = None  #: smoothing length to reach; None to estimate it
    step_count: int = 0  #: number of updates so far
    has_converged: bool = False  #: whether the weights have stopped changing

    @property
    def noise_chi2(self) -> float:
        """The expected decrease of chi2 from fitting the fields to spectrally white noise."""
        return 0.0 if self.noise_areas is None else float(self.noise_areas @ self.effective_dof)

    def as_fixed(self) -> Regularization:
        """Return a copy whose weights `update_weights` no longer changes."""
        return replace(self, step_count=MAX_ADAPTIVE_STEPS, has_converged=True)

    def to_finer_grid(self, side: int, gain: float, final_length: float | None) -> Regularization:
        """Return the initial regularization for a grid that is ``side`` times finer.

        The weights are multiplied by ``gain``. ``final_length`` is in the finer pixels.
        """
        assert self.weights is not None and self.lengths is not None
        arrays = self.weights * gain, self.effective_dof, self.noise_areas, self.lengths * side
        return Regularization(*arrays, final_length=final_length, step_count=WARMUP_STEPS - 1)

    def select_fields(self, indices: Array) -> Regularization:
        """Return the regularization of the fields at ``indices``."""
        arrays = {name: value[indices] for name, value in vars(self).items() if np.ndim(value)}
        return replace(self, **arrays)

    def update_weights(
        self, penalties: Array, hessian: Array, reduced_chi2: float, noise: Noise
    ) -> Regularization:
        """Return the regularization after one step towards the maximum marginal likelihood.

        If `final_length` is set, the step is towards that smoothing length instead.

        Parameters
        ----------
        penalties : ndarray
            The (fields,) unweighted thin-plate penalties.
        hessian : ndarray
            The (fields, pixels) diagonal of the data's normal equations.
        reduced_chi2 : float
            The variance of the residuals divided by that of the noise.
        noise : Noise
            The noise, whose correlation reduces the information in the data.
        """
        stride = -(-hessian.shape[1] // SUBSAMPLE_PIXELS) | 1
        if stride * 8 > np.count_nonzero(hessian[0]) / 32:  # Too few pixels with data would remain.
            stride = 1
        hessian = hessian[:, ::stride].astype(float).clip(0)
        roots = np.sqrt(hessian)
        # Weighting by the square root keeps empty sky and the brightest pixels from dominating.
        mean_hessian = (np.einsum("ki,ki->k", roots, hessian) / roots.sum(1).clip(1e-30)).clip(1e-6)
        weights = mean_hessian * self.initial_length**4 if self.weights is None else self.weights
        dof = stride * estimate_effective_dof(hessian, weights)
        noise_areas = _compute_noise_areas(noise.correlation, weights / mean_hessian)
        is_fixed = self.step_count >= MAX_ADAPTIVE_STEPS
        updated = replace(self, weights=weights, step_count=self.step_count + 1)
        updated = replace(updated, effective_dof=dof + PLANE_DOF, noise_areas=noise_areas)
        if self.lengths is None or not is_fixed:
            updated = replace(updated, lengths=(weights / mean_hessian) ** 0.25)
        if is_fixed or self.step_count < WARMUP_STEPS:
            return replace(updated, has_converged=is_fixed)
        if self.final_length is not None:
            target = mean_hessian * self.final_length**4
        else:
            # MacKay's update. Correlated noise and a poor fit both inflate the data's variance.
            inflation = noise.correlation.length * noise_areas * reduced_chi2 * WEIGHT_INFLATION
            target = inflation * (dof + MIN_EXTRA_DOF) / (penalties.clip(0) + 1e-12)
            max_weights = (stride * roots.sum(1).clip(1e-3) / 8 / MIN_EXTRA_DOF) ** 2
            target = np.clip(target, MIN_WEIGHT_RATIO * mean_hessian, max_weights)
        change = np.clip(target / weights, 1 / MAX_CHANGE_FACTOR, MAX_CHANGE_FACTOR)
        has_converged = bool((np.abs(np.log(change)) < np.log(CONVERGED_CHANGE_FACTOR)).all())
        return replace(updated, weights=weights * change, has_converged=has_converged)


def _compute_noise_areas(correlation: Correlation, weight_ratios: Array) -> Array:
    """Return the mean power of the noise that passes each field's smoothing; 1 for white noise.

    ``weight_ratios`` holds each field's penalty weight divided by the data's weight.
    """
    if correlation.spatial.size == 1:
        return np.ones(len(weight_ratios))
    transfer = 1 / (1 + np.outer(weight_ratios, PENALTY_SPECTRUM))
    return (
        transfer @ correlation.compute_spatial_power(SPECTRUM_SHAPE).ravel() / transfer.sum(1)
    ).clip(1)

"""Constraints and penalties on the spectra, and the update of the spectra under them.

``F`` holds the (rank, channels) spectra without noise scaling, and ``channel_scale`` the
(channels,) inverse of the relative noise.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from scipy.linalg import solveh_banded
from scipy.optimize import isotonic_regression

from .._numerics.linear import get_unpack_indices
from .._typing import Array

# Sweeps over the factors per update. One is too few, since each factor shifts the others' optima.
SWEEP_COUNT = 3
# A unimodal fit tries its mode at the maximum after smoothing with boxcars of these widths.
MODE_BOXCAR_CHANNELS = 1, 5, 15


class SpectrumSums(NamedTuple):
    """The normal equations of the noise-scaled spectra. The sums of two blocks can be added."""

    A: Array  #: packed normal matrices: one column for all channels, or one per channel
    B: Array  #: (rank, channels) right-hand sides
    power: Array  #: (rank,) sum of each factor's squared amplitudes
    positive_count: Array | float = 0  #: (rank,) number of each factor's positive amplitudes


@dataclass(eq=False)
class SpectralConstraints:
    """The hard constraints and the quadratic penalties on each spectrum.

    A penalty is multiplied by its factor's sum of squared amplitudes. It thus acts on the product
    of map and spectrum, and is invariant under a transfer of scale from one to the other.
    """

    target: Array  #: (rank, channels) values of the fixed spectra, and means of the priors
    fixed: Array  #: (rank,) whether the spectrum is fixed at ``target``
    prior_weight: Array  #: (rank,) weight of the distance from ``target``, relative to the data's
    smoothing: Array  #: (rank,) weight of the squared second differences, relative to the data's
    single_peak: Array  #: (rank,) whether the spectrum must be unimodal
    zero: Array  #: (rank, channels) mask of the elements that must be zero
    support: Array  #: (rank, channels) 1 where ``target`` has a line, falling to 0 in its noise
    widths: Array  #: (rank, 2) minimum and maximum FWHM of a Doppler component, in channels

    @classmethod
    def create_empty(cls, rank: int, n_channels: int) -> SpectralConstraints:
        """Return constraints for (rank, n_channels) spectra that restrict nothing."""
        return cls(
            target=np.zeros((rank, n_channels)),
            fixed=np.zeros(rank, bool),
            prior_weight=np.zeros(rank),
            smoothing=np.zeros(rank),
            single_peak=np.zeros(rank, bool),
            zero=np.zeros((rank, n_channels), bool),
            support=np.ones((rank, n_channels)),
            widths=np.tile([0, np.inf], (rank, 1)),
        )

    @property
    def has_widths(self) -> Array:
        """The (rank,) mask of the factors whose width is bounded."""
        return (self.widths != [0, np.inf]).any(1)

    def select_factors(self, indices: Array, channel_slice: slice) -> SpectralConstraints:
        """Return the constraints on the factors ``indices``, in the channels ``channel_slice``."""
        arrays = {field.name: getattr(self, field.name)[indices] for field in fields(self)}
        for name in ("target", "zero", "support"):
            arrays[name] = arrays[name][:, channel_slice]
        return SpectralConstraints(**arrays)

    def compute_penalty(self, F: Array, channel_scale: Array) -> Array:
        """Return the (rank,) penalties of the spectra ``F``, per unit sum of squared amplitudes."""
        squares = ((F - self._scale_targets(F, channel_scale)) * channel_scale) ** 2
        return self.prior_weight * squares.sum(1) + self.smoothing * (np.diff(F, 2) ** 2).sum(1)

    def make_feasible(self, F: Array, channel_scale: Array) -> Array:
        """Return the projection of the spectra ``F`` onto the hard constraints."""
        spectra = np.where(self.fixed[:, None], self.target, F)
        spectra[self.zero] = 0
        for k in np.flatnonzero(self.single_peak & ~self.fixed):
            spectra[k] = project_unimodal(spectra[k], channel_scale**2, self.zero[k])
        return spectra.astype(F.dtype)

    def update_spectra(self, sums: SpectrumSums, F: Array, channel_scale: Array) -> Array:
        """Return spectra with a lower penalized chi2 than ``F``, by block coordinate descent.

        ``sums`` are the normal equations without the penalties. Each block is one spectrum.
        """
        F = F.astype(float)
        A = sums.A[get_unpack_indices(len(F))] * channel_scale**2
        for _ in range(SWEEP_COUNT):
            targets = self._scale_targets(F, channel_scale)
            for k in np.flatnonzero(~self.fixed & (sums.power > 0)):
                prior_precision = self.prior_weight[k] * sums.power[k] * channel_scale**2
                cross_terms = (A[k] * F).sum(0) - A[k, k] * F[k]
                diagonal = A[k, k] + prior_precision + 1e-9 * sums.power[k]
                rhs = sums.B[k] * channel_scale - cross_terms + prior_precision * targets[k]
                problem = diagonal, rhs, self.smoothing[k] * sums.power[k], self.zero[k]
                is_unimodal = self.single_peak[k]
                F[k] = _update_unimodal(F[k], *problem) if is_unimodal else _solve_smooth(*problem)
        return F

    def _scale_targets(self, F: Array, channel_scale: Array) -> Array:
        """Return each target, scaled to its spectrum in ``F`` by weighted least squares."""
        weighted = self.target * channel_scale**2
        scales = (weighted * F).sum(1) / np.maximum((weighted * self.target).sum(1), 1e-300)
        return self.target * scales[:, None]


def _solve_smooth(diagonal: Array, rhs: Array, smoothing: float, zero_mask: Array) -> Array:
    """Minimize ``sum(diagonal f^2 - 2 rhs f) + smoothing |f''|^2``, by an active-set method.

    The spectrum f is non-negative, and zero in ``zero_mask``. All arrays are (channels,).
    """
    if not smoothing:
        return np.where(zero_mask, 0, rhs / diagonal).clip(0)
    penalty_weights = np.full(len(rhs) - 2, smoothing)
    banded = np.zeros((3, len(rhs)))
    banded[2] = np.convolve(penalty_weights, [1, 4, 1]) + diagonal
    is_free = ~zero_mask
    for _ in range(30):
        # Without its off-diagonal elements and right-hand side, a channel's solution is zero.
        banded[0, 2:] = penalty_weights * (is_free[2:] & is_free[:-2])
        banded[1, 1:] = np.convolve(penalty_weights, [-2, -2]) * (is_free[1:] & is_free[:-1])
        spectrum = solveh_banded(banded, rhs * is_free, check_finite=False)
        would_increase = rhs > smoothing * np.convolve(np.diff(spectrum, 2), [1, -2, 1])
        was_free = is_free
        is_free = np.where(is_free, spectrum > 0, would_increase) & ~zero_mask
        if np.array_equal(was_free, is_free):
            break
    return spectrum.clip(0)


def _update_unimodal(
    spectrum: Array, diagonal: Array, rhs: Array, smoothing: float, zero_mask: Array
) -> Array:
    """Return a unimodal spectrum that does not increase the objective of `_solve_smooth`.

    The projection of the smoothed solution is fast, but can increase the objective; the iteration
    then cycles, and the scale of the factor diverges. A projected gradient step from ``spectrum``
    is always a descent step, so the candidate with the lower objective is returned.
    """
    if not smoothing:
        return project_unimodal(rhs / diagonal, diagonal, zero_mask)

    def compute_objective(values: Array) -> float:
        return (diagonal * values - 2 * rhs) @ values + smoothing * np.sum(np.diff(values, 2) ** 2)

    # 16 bounds the eigenvalues of the squared second-difference operator.
    majorant = diagonal + 16 * smoothing
    gradient = diagonal * spectrum - rhs + smoothing * np.convolve(np.diff(spectrum, 2), [1, -2, 1])
    stepped = project_unimodal(spectrum - gradient / majorant, majorant, zero_mask)
    smoothed = _solve_smooth(diagonal, rhs, smoothing, zero_mask)
    return min(stepped, project_unimodal(smoothed, diagonal, zero_mask), key=compute_objective)


def project_unimodal(values: Array, weights: Array, zero_mask: Array) -> Array:
    """Fit a non-negative, unimodal spectrum to ``values``, by least squares with ``weights``.

    The result is zero in ``zero_mask``, and all arrays are (channels,). The fit is an isotonic
    regression on each side of the mode, for which a few candidates are tried.
    """
    values = np.where(zero_mask, 0, values)
    weights = weights + 1e-9 * weights.max()
    boxcars = [np.ones(width) for width in MODE_BOXCAR_CHANNELS if width <= len(values)]
    profiles = (np.convolve(values, boxcar, "same") for boxcar in boxcars)
    zero_channels = np.flatnonzero(zero_mask)
    fits = []
    for mode in {int(np.where(zero_mask, -np.inf, profile).argmax()) for profile in profiles}:
        start = zero_channels[zero_channels < mode].max(initial=-1) + 1
        stop = zero_channels[zero_channels > mode].min(initial=len(values))
        fit = np.zeros(len(values))
        for side, rises in ((slice(start, mode), True), (slice(mode, stop), False)):
            if side.stop > side.start:
                result = isotonic_regression(values[side], weights=weights[side], increasing=rises)
                fit[side] = result.x
        fits.append(fit.clip(0))
    return min(fits, key=lambda fit: weights @ (fit - values) ** 2)

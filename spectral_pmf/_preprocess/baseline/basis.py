"""The smooth basis functions of a baseline, and the inclusion probability of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
from numpy.polynomial.legendre import legvander
from scipy.special import expit

from ..._typing import Array
from .principal_spectra import PrincipalSpectra

# This many polynomial orders above the highest one sample the null distribution of a coefficient.
NULL_ORDER_COUNT = 10
# The inclusion probability is 0.5 at this z-score. Noise reaches it in one clean cube in 300.
INCLUSION_THRESHOLD_SIGMA = 3.7
# A less probable function is omitted, which saves a pass over most baseline-free cubes.
MIN_INCLUSION_PROBABILITY = 0.1
# Line wings leak into any curved function. If its rms over all channels exceeds that in the fitted
# ones by more than this factor, its threshold rises in proportion.
MAX_EXTRAPOLATION_RATIO = 2.0
# Each further polynomial order is less common, and raises the squared threshold by this fraction.
ORDER_PENALTY = 0.3
# The relative scatter of a coefficient's mean power over the sample, for beam-correlated noise.
MEAN_POWER_SCATTER = 0.2


@dataclass(frozen=True, eq=False)
class BaselineBasis:
    """A nested sequence of functions: offset, slope, sinusoids, then higher polynomial orders."""

    x: Array  #: (channels,) spectral coordinate, from -1 to 1
    max_order: int  #: highest polynomial order
    frequencies: tuple[float, ...] = ()  #: of the sinusoids, in cycles per spectral axis
    broad_line: tuple[float, ...] = ()  #: centre and sigma in `x` of a jointly fitted Gaussian

    @cached_property
    def line_spectra(self) -> Array:
        """The Gaussian of `broad_line` and its derivatives by centre and width, or no rows."""
        if not self.broad_line:
            return np.zeros((0, len(self.x)))
        offsets = (self.x - self.broad_line[0]) / self.broad_line[1]
        return np.exp(-(offsets**2) / 2) * offsets ** np.arange(3)[:, None]

    @cached_property
    def spectra(self) -> Array:
        """The (size + NULL_ORDER_COUNT, channels) basis functions, followed by the null orders."""
        polynomials = legvander(self.x, self.max_order + NULL_ORDER_COUNT).T
        phases = [np.pi * frequency * self.x for frequency in self.frequencies]
        sinusoids = [function(phase) for phase in phases for function in (np.sin, np.cos)]
        return np.vstack([polynomials[: self.n_linear], *sinusoids, polynomials[self.n_linear :]])

    @property
    def n_linear(self) -> int:
        """The number of functions before the sinusoids: the offset and any slope."""
        return min(self.max_order + 1, 2)

    @property
    def quadratic_index(self) -> int:
        """The index of the first function after the sinusoids."""
        return self.n_linear + 2 * len(self.frequencies)

    @property
    def size(self) -> int:
        """The number of basis functions, without the null orders."""
        return len(self.spectra) - NULL_ORDER_COUNT


@dataclass(frozen=True, eq=False)
class OrthonormalBasis:
    """A basis orthonormalized in the fitted channels, so that its coefficients are independent."""

    functions: BaselineBasis
    fitted: Array  #: (channels,) mask of the fitted channels
    weights: Array  #: (channels,) factors of the residuals
    #: (count, fitted channels) orthonormal rows: the broad line's, the baseline's, the null orders
    rows: Array
    matrix: Array  #: (line and baseline rows, channels) the model for a unit coefficient of each
    spectra: Array  #: `matrix` without the contribution of the broad line

    @classmethod
    def from_functions(
        cls, functions: BaselineBasis, fitted: Array, weights: Array, size: int | None = None
    ) -> OrthonormalBasis:
        """Orthonormalize the first ``size`` ``functions``; by default, one per three channels."""
        n_line = len(functions.line_spectra)
        dof = int(fitted.sum()) - n_line
        size = min(functions.size, max(dof // 3, 1)) if size is None else size
        count = min(size + NULL_ORDER_COUNT, max(dof // 2, size))
        design = np.vstack([functions.line_spectra, functions.spectra[:count]])
        Q, R = scipy.linalg.qr((design * weights).T[fitted], mode="economic", check_finite=False)
        stop = n_line + size
        signs = np.where(R.diagonal() < 0, -1, 1)
        mixing = np.linalg.pinv((R * signs[:, None])[:stop, :stop]).T
        spectra = mixing[:, n_line:] @ design[n_line:stop]
        return cls(functions, fitted, weights, (Q * signs).T, mixing @ design[:stop], spectra)

    @property
    def baseline_rows(self) -> slice:
        """The rows that belong to the baseline."""
        return slice(len(self.functions.line_spectra), len(self.matrix))

    def project_spectra(self, spectra: Array) -> Array:
        """Return the coefficients of `rows` in the weighted (channels, count) ``spectra``."""
        return self.rows.astype(spectra.dtype) @ spectra[self.fitted]

    def compute_z_squared(self, spectra: Array, length: float, systematic: float = 0.0) -> Array:
        """Return the (size, count) Wald statistic of each function in each of ``spectra``.

        The variance of a coefficient is the correlation ``length``, or the mean power of the null
        orders if that is larger, plus the square of ``systematic``.
        """
        powers = self.project_spectra(spectra).astype(float) ** 2
        null = powers[self.baseline_rows.stop :]
        variance = np.maximum(null.sum(0) / max(len(null), 1), length) + systematic**2
        return powers[self.baseline_rows] / variance / self.penalties[:, None]

    def compute_pixel_z_squared(self, principal: PrincipalSpectra) -> Array:
        """Return each function's squared significance in a few pixel groups or in their scatter."""
        z_squared = self.compute_z_squared(principal.groups, principal.correlation_length)
        count = z_squared.shape[1]
        sparse_z_squared = z_squared.max(1) / 2 - np.log(count)
        scatter = max(MEAN_POWER_SCATTER, 2 * (2 / count) ** 0.5)
        return np.maximum(sparse_z_squared, ((z_squared.mean(1) - 1).clip(0) / scatter) ** 2)

    @cached_property
    def penalties(self) -> Array:
        """The squared inclusion threshold of each function, relative to that of the offset."""
        ratios = np.mean((self.matrix[self.baseline_rows] * self.weights) ** 2, 1)
        ratios *= self.fitted.sum()
        ratios[: self.functions.quadratic_index] = 0
        orders = (np.arange(len(ratios)) + 1 - self.functions.quadratic_index).clip(0)
        return np.maximum(ratios / MAX_EXTRAPOLATION_RATIO**2, 1) * (1 + ORDER_PENALTY * orders)


def compute_inclusion_probabilities(z_squared: Array) -> Array:
    """Return the spike-and-slab inclusion probability of each function, given its ``z_squared``.

    The functions are nested, so each is at least as probable as those after it.
    """
    probabilities = expit((z_squared - INCLUSION_THRESHOLD_SIGMA**2) / 2)
    excess = (probabilities - MIN_INCLUSION_PROBABILITY).clip(0) / (1 - MIN_INCLUSION_PROBABILITY)
    return np.maximum.accumulate(excess[::-1])[::-1]

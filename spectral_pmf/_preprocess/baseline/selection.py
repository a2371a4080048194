"""Selection of the line-free channels and of the standing waves, from the principal spectra.

A broad line is as smooth as a baseline, so the spectra can be decomposed in several ways. From each
of several starts, the line mask and the baseline are estimated from each other until they converge.
The candidate with the lowest cost is selected.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d
from scipy.optimize import minimize_scalar

from ..._numerics.linear import orthonormalize_columns
from ..._typing import Array
from . import line_masks
from .basis import (
    INCLUSION_THRESHOLD_SIGMA,
    BaselineBasis,
    OrthonormalBasis,
    compute_inclusion_probabilities,
)
from .line_masks import CORRELATED_CHANNELS, detect_line_channels, select_line_free
from .principal_spectra import PrincipalSpectra

# A channel is at an edge of the spectral axis if abs(x) is at least this.
MIN_EDGE_COORDINATE = 2 / 3
# The line mask and the baseline converge within this many iterations.
MAX_ITERATIONS = 5
# A linear baseline needs this many channels, and a broad line as many again.
MIN_FITTED_CHANNELS = 6
# The cost of an offset, and that of a slope.
LINEAR_COST = 0.05
# The cost of each higher order, which could absorb a line.
CURVATURE_COST = 0.1
# The cost of a broad Gaussian line that is fitted with the baseline.
BROAD_LINE_COST = 0.08
# The cost of lines in all channels.
EMISSION_COST = 0.3
# The cost of absorption in all channels. It is much higher, since emission is expected.
ABSORPTION_COST = 2.0
# Spectra that are significant in this fraction of the channels may consist only of lines.
MIN_FILLING_FRACTION = 0.75
# Lines approach zero somewhere. Their cost is this times their smoothed minimum over their mean.
MINIMUM_LEVEL_COST = 3.0
# That minimum is smoothed over this fraction of the channels.
MINIMUM_WINDOW_FRACTION = 1 / 16
# A continuum is smooth. Its cost is this times its rms residual over its level.
STRUCTURE_COST = 10.0
# A channel has absorption if this fraction of its power is below the baseline.
MIN_NEGATIVE_POWER_FRACTION = 0.2
# The cost of each e-fold by which the reduced chi2 exceeds MAX_NOISE_CHI2.
CHI2_COST = 0.15
# Noise alone gives a reduced chi2 of up to this.
MAX_NOISE_CHI2 = 2.0
# A continuum is at least this many times its residual from the smooth functions.
MIN_CONTINUUM_RATIO = 10.0
# It is structured if that residual exceeds this many times the noise.
MIN_STRUCTURE_SIGMA = 1.5
# It is also structured if it needs more than this many smooth functions.
MAX_SMOOTH_FUNCTIONS = 5
# The range of a broad line's sigma, in units of x: an FWHM of 20-75% of the spectral axis.
BROAD_SIGMA_RANGE = 0.17, 0.64
# A standing wave and its harmonic are searched for. Any others enter the empirical basis.
MAX_SINUSOID_COUNT = 2
# A polynomial fits a sinusoid with fewer cycles per spectral axis than this.
MIN_SINUSOID_CYCLES = 1.5
# With noise, the maxima of a sinusoid may be this many times as large as its minima.
MAX_SINUSOID_ASYMMETRY = 1.2
# Refining a frequency lowers the cost by at most this, so a worse trial is abandoned.
MAX_REFINEMENT_GAIN = 0.3


@dataclass(frozen=True, eq=False)
class BaselineCandidate:
    """One decomposition of the principal spectra into lines and a baseline."""

    principal: PrincipalSpectra
    functions: BaselineBasis
    fitted: Array  #: (channels,) mask of the channels to which `functions` are fitted

    @cached_property
    def basis(self) -> OrthonormalBasis:
        """`functions`, orthonormalized in the fitted channels."""
        return OrthonormalBasis.from_functions(self.functions, self.fitted, self.principal.weights)

    @cached_property
    def probabilities(self) -> Array:
        """The inclusion probability of each row of ``basis.matrix``; 1 for a broad line."""
        length = self.principal.correlation_length
        z_squared = self.basis.compute_z_squared(self.principal.spectra, length).max(1)
        line_rows = np.ones(self.basis.baseline_rows.start)
        return np.concatenate([line_rows, compute_inclusion_probabilities(z_squared)])

    @cached_property
    def coefficients(self) -> Array:
        """The (rows, count) coefficients of ``basis.rows`` in the principal spectra."""
        return self.basis.project_spectra(self.principal.spectra)

    def subtract_rows(self, rows: Array) -> Array:
        """Return the principal spectra minus the model's (count, channels) leading ``rows``."""
        coefficients = self.coefficients[: len(rows)] * self.probabilities[: len(rows), None]
        return self.principal.spectra - (rows * self.principal.weights).T @ coefficients

    @cached_property
    def residual(self) -> Array:
        """The principal spectra minus the baseline and any broad line."""
        return self.subtract_rows(self.basis.matrix)

    @property
    def leverage(self) -> Array:
        """The (channels,) variance of the model, for unit white noise."""
        return self.probabilities**2 @ (self.basis.matrix * self.principal.weights) ** 2

    @cached_property
    def line_mask(self) -> Array:
        """The channels with a significant `residual` of either sign."""
        return detect_line_channels(self.residual, self.principal.floor, self.fitted, self.leverage)

    @cached_property
    def absorption_mask(self) -> Array:
        """The line channels that are below the baseline in much of the map."""
        if self.functions.broad_line:  # The broad line's derivatives must not replace a curvature.
            return _detect_absorption(self.principal, self.subtract_rows(self.basis.spectra))
        return self.line_mask & _detect_absorption(self.principal, self.residual)

    @property
    def is_structured(self) -> bool:
        """Whether the baseline is a bright continuum that the smooth functions do not fit."""
        principal, fitted = self.principal, self.fitted
        baselines = principal.spectra - self.subtract_rows(self.basis.spectra)
        levels = np.sqrt(np.mean(baselines**2, 0))
        index = levels.argmax()
        smoothed = uniform_filter1d(self.residual[:, index] * fitted, CORRELATED_CHANNELS)[fitted]
        scatter = np.median(np.abs(smoothed)) / line_masks.NORMAL_MAD
        variance = min(principal.correlation_length / CORRELATED_CHANNELS, 1)
        limit = MIN_STRUCTURE_SIGMA * principal.independent_fraction[index] * variance**0.5
        is_complex = self.probabilities[self.basis.baseline_rows].sum() > MAX_SMOOTH_FUNCTIONS
        is_bright = levels[index] > MIN_CONTINUUM_RATIO * scatter
        return bool(is_bright and (scatter > limit or is_complex))

    @property
    def reduced_chi2(self) -> float:
        """The mean power in the functions that are not subtracted, relative to the noise."""
        powers = self.coefficients[np.count_nonzero(self.probabilities) :] ** 2
        return float(np.sum(powers / self.principal.correlation_length) / max(powers.size, 1))

    @cached_property
    def cost(self) -> float:
        """The penalty for the functions, the line and absorption channels, and the residual."""
        functions, probabilities = self.functions, self.probabilities[self.basis.baseline_rows]
        # The slowest sinusoid costs as much as a polynomial. Faster ones resemble lines less.
        sinusoids = CURVATURE_COST * MIN_SINUSOID_CYCLES / np.repeat(functions.frequencies, 2)
        costs = [LINEAR_COST, LINEAR_COST, *sinusoids] + [CURVATURE_COST] * functions.max_order
        cost = np.sum(probabilities * costs[: len(probabilities)])
        cost += BROAD_LINE_COST * bool(functions.broad_line)
        cost += np.mean(EMISSION_COST * self.line_mask + ABSORPTION_COST * self.absorption_mask)
        return float(cost + CHI2_COST * np.log(max(self.reduced_chi2 / MAX_NOISE_CHI2, 1)))


def select_candidate(
    principal: PrincipalSpectra, functions: BaselineBasis, fixed_mask: Array | None, try_line: bool
) -> BaselineCandidate:
    """Return the candidate of lowest cost, adding sinusoids to ``functions`` while they lower it.

    ``fixed_mask`` is the mask of the channels to fit, or None to search for it. If
    ``try_line``, that search includes a joint fit of a Gaussian and a linear baseline.
    """
    is_smooth = ~line_masks.detect_high_curvature(principal.spectra)
    edges = np.abs(functions.x) >= MIN_EDGE_COORDINATE
    edges = edges & is_smooth if (edges & is_smooth).sum() > edges.sum() / 3 else edges

    def search_from(functions: BaselineBasis, *starts: Array) -> BaselineCandidate:
        """Return the best candidate that is reached from the channel masks ``starts``."""
        if fixed_mask is not None:
            return BaselineCandidate(principal, functions, fixed_mask)
        cache: dict[bytes, BaselineCandidate] = {}  # The starts often reach the same mask.
        candidates = [_iterate_mask(principal, functions, start, cache) for start in starts]
        if try_line and (line := _fit_broad_line(principal, functions)):
            with_line = replace(functions, max_order=1, broad_line=line)
            candidates.append(_iterate_mask(principal, with_line, np.ones_like(edges), {}))
        return min(candidates, key=lambda candidate: candidate.cost)

    near_zero = select_line_free(_detect_nonzero_channels(principal), MIN_FITTED_CHANNELS)
    best = search_from(functions, edges, near_zero, is_smooth)
    while len(functions.frequencies) < MAX_SINUSOID_COUNT and (sinusoid := _find_sinusoid(best)):
        frequency, start = sinusoid
        functions = replace(functions, frequencies=(*functions.frequencies, frequency))
        functions = _refine_frequency(principal, functions, start)
        trial = search_from(functions, edges, start)
        size = np.count_nonzero(trial.probabilities[trial.basis.baseline_rows])
        if size < functions.quadratic_index - 1 or not trial.cost < best.cost + MAX_REFINEMENT_GAIN:
            break
        functions = _refine_frequency(principal, functions, trial.fitted)
        trial = search_from(functions, trial.fitted, start)
        # A slow sinusoid can follow broad continuum features, but only a real one lowers the chi2.
        is_real = trial.reduced_chi2 < max(MAX_NOISE_CHI2, best.reduced_chi2 / 2)
        is_fast = functions.frequencies[-1] >= MIN_SINUSOID_CYCLES
        if not (is_real and is_fast and trial.cost < best.cost):
            break
        best = trial
    return best


def is_all_emission(best: BaselineCandidate) -> bool:
    """Return whether lines in all channels, with no baseline, cost less than ``best``."""
    if not best.probabilities[best.basis.baseline_rows].any():
        return False
    if (fraction := _detect_nonzero_channels(best.principal).mean()) < MIN_FILLING_FRACTION:
        return False
    mean = np.abs(best.principal.spectra[:, 0] / best.principal.weights)
    minimum = uniform_filter1d(mean, max(round(MINIMUM_WINDOW_FRACTION * len(mean)), 1)).min()
    cost = EMISSION_COST * fraction + MINIMUM_LEVEL_COST * (minimum / mean.mean())
    excess_variance = max(np.mean(best.residual[best.fitted, 0] ** 2) - MAX_NOISE_CHI2, 0)
    return bool(cost < best.cost + STRUCTURE_COST * (np.sqrt(excess_variance) / mean.mean()))


def _detect_nonzero_channels(principal: PrincipalSpectra) -> Array:
    """Return the mask of the channels that contain lines if the baseline is zero."""
    zeros = np.zeros(len(principal.spectra))
    return detect_line_channels(principal.spectra, principal.floor, zeros > 0, zeros)


def _detect_absorption(principal: PrincipalSpectra, residual: Array) -> Array:
    """Return the mask of the channels where ``residual`` is negative in much of the map."""
    maps = uniform_filter1d(residual, CORRELATED_CHANNELS, axis=0) @ principal.loadings
    limit = MIN_NEGATIVE_POWER_FRACTION * np.sum(maps**2, 1)
    return np.sum(maps.clip(None, 0) ** 2, 1) > limit.clip(line_masks.LINE_WING_SIGMA**2)


def _iterate_mask(
    principal: PrincipalSpectra, functions: BaselineBasis, fitted: Array, cache: dict
) -> BaselineCandidate:
    """Alternate the baseline fit and the line detection, starting from the mask ``fitted``.

    ``cache`` holds the candidates of ``functions`` by their masks, and is updated.
    """
    min_count = min(MIN_FITTED_CHANNELS * (1 + bool(functions.broad_line)), len(fitted))
    for _ in range(MAX_ITERATIONS):
        candidate = cache.setdefault(
            fitted.tobytes(), BaselineCandidate(principal, functions, fitted)
        )
        fitted = select_line_free(candidate.line_mask, min_count)
        if np.array_equal(fitted, candidate.fitted):
            break
    return candidate


def _fit_broad_line(principal: PrincipalSpectra, functions: BaselineBasis) -> tuple[float, ...]:
    """Return the centre and sigma of the best Gaussian, if broad and significant; else ()."""
    x, weights = functions.x, principal.weights
    if len(x) < 2 * MIN_FITTED_CHANNELS:
        return ()
    Q = np.linalg.qr((functions.spectra[: functions.quadratic_index] * weights).T)[0]
    residual = principal.spectra - Q @ (Q.T @ principal.spectra)
    centre, sigma = 0.0, float(np.sqrt(np.prod(BROAD_SIGMA_RANGE)))
    steps = np.linspace(-1, 1, 7)
    for span in MIN_EDGE_COORDINATE / 3.0 ** np.arange(5):  # Each grid refines the best cell.
        shifts, log_ratios = np.reshape(np.meshgrid(span * steps, span * steps), (2, -1))
        centres = centre + shifts
        sigmas = np.minimum(sigma * np.exp(1.5 * log_ratios), BROAD_SIGMA_RANGE[1])
        lines = np.exp(-(((x - centres[:, None]) / sigmas[:, None]) ** 2) / 2) * weights
        lines -= lines @ Q @ Q.T
        scores = lines @ residual / np.linalg.norm(lines, axis=1, keepdims=True).clip(1e-9)
        best = np.sum(scores**2, 1).argmax()
        centre, sigma = centres[best], sigmas[best]
        if not (sigma > BROAD_SIGMA_RANGE[0] and scores[best, 0] > 0):
            return ()
    threshold = INCLUSION_THRESHOLD_SIGMA * principal.correlation_length**0.5
    is_significant = np.abs(scores[best]).max() > threshold
    return (centre, sigma) if is_significant and abs(centre) < MIN_EDGE_COORDINATE else ()


def _find_sinusoid(candidate: BaselineCandidate) -> tuple[float, Array] | None:
    """Return the frequency of a significant residual sinusoid and the mask of its channels, if any.

    Its maxima may have been masked as lines. They are as large as its minima, so the periodogram
    uses all channels within that range.
    """
    functions, basis, x = candidate.functions, candidate.basis, candidate.functions.x
    if len(x) < 4 * MIN_FITTED_CHANNELS:
        return None
    row_count = basis.baseline_rows.start + functions.quadratic_index
    residual = candidate.subtract_rows(basis.matrix[:row_count])
    mask, linear = np.ones(len(x), bool), functions.spectra[:2].T
    for _ in range(MAX_ITERATIONS):
        residual = residual - linear @ np.linalg.lstsq(linear[mask], residual[mask])[0]
        mask = residual[:, 0] <= -MAX_SINUSOID_ASYMMETRY * residual[:, 0].min()
    step = np.diff(x).min()
    gridded = np.zeros((round(2 / step) + 1, residual.shape[1]))
    gridded[np.rint((x + 1) / step).astype(int)] = residual * mask[:, None]
    size = fft.next_fast_len(8 * len(gridded), real=True)
    frequencies = fft.rfftfreq(size, step / 2)
    # A bright line has more power than a sinusoid. But some combination of the spectra cancels the
    # line, and has nearly all its power at the sinusoid's frequency, in the best phase.
    transforms = fft.rfft(orthonormalize_columns(gridded), size, axis=0)
    fractions = (np.sum(np.abs(transforms) ** 2, 1) + np.abs(np.sum(transforms**2, 1))) / mask.sum()
    fractions[frequencies < MIN_SINUSOID_CYCLES] = 0
    n_independent = mask.sum() / candidate.principal.correlation_length
    z_squared = -n_independent * np.log(max(1 - fractions.max(), 1e-9)) - 2 * np.log(len(gridded))
    is_significant = z_squared > INCLUSION_THRESHOLD_SIGMA**2
    return (float(frequencies[fractions.argmax()]), mask) if is_significant else None


def _refine_frequency(
    principal: PrincipalSpectra, functions: BaselineBasis, fitted: Array
) -> BaselineBasis:
    """Maximize the canonical correlation of the last sinusoid with the ``fitted`` data."""
    *others, last = functions.frequencies
    nuisance = BaselineBasis(functions.x, 1, tuple(others))
    Q = orthonormalize_columns((nuisance.spectra[: nuisance.size] * principal.weights).T[fitted])

    def compute_subspace(columns: Array) -> Array:
        return orthonormalize_columns(columns[fitted] - Q @ (Q.T @ columns[fitted]))

    def compute_loss(frequency: float) -> float:
        phases = np.pi * frequency * functions.x
        sinusoid = np.array([np.sin(phases), np.cos(phases)]) * principal.weights
        return -float(np.linalg.norm(compute_subspace(sinusoid.T).T @ data_subspace, 2))

    data_subspace = compute_subspace(principal.spectra)
    best = minimize_scalar(compute_loss, bounds=(last - 0.5, last + 0.5), options={"xatol": 1e-3}).x
    return replace(functions, frequencies=(*others, float(best)))

"""The iterations of a Doppler fit: Gauss-Newton steps on the fields, and updates of the profiles.

``A`` and ``B`` are the packed matrices and the right-hand sides of each pixel's normal equations
for the stack of fields (see `fields`). The *variance inflation* is the factor by which correlated
noise and a reduced chi2 above one increase the chi2 that a parameter gains by chance.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._numerics.linear import get_diagonal_indices, get_pair_indices, get_unpack_indices
from .._numerics.pixel_mask import PixelMask
from .._preprocess.noise.model import Noise
from .._typing import Array
from . import profile_step
from .aligned_residuals import ResidualSums, combine_levels, merge_residuals
from .amplitude_prior import AmplitudePrior, estimate_amplitude_prior
from .field_solver import solve_field_step
from .fields import FIELD_TYPES, LOG_WIDTH, VELOCITY, Field, get_tensions, get_units, split_fields
from .line_list import LineList
from .profile_step import estimate_profile_support
from .profiles import MIN_SIGMA_CHANNELS, ProfileParameters, build_gaussian
from .regularization import Regularization
from .thin_plate import evaluate_penalty

# No pixel's step exceeds this multiple of `Field.max_rms_step`.
MAX_STEP_RATIO = 6
# A sigma stays below this fraction of the spectral axis, since a wider feature is a baseline.
MAX_SIGMA_AXIS_FRACTION = 0.3
# This fraction of a step that raised the cost is kept, and the step scale is halved.
BACKTRACK_FRACTION = 0.3
# The step scale grows by this factor after each successful step.
STEP_GROWTH_FACTOR = 1.15
# In each cycle of this many steps, one updates the profiles and one the amplitude prior.
CYCLE_STEPS = 3
# After this many steps only the fields are updated, so that the cost can only fall.
MAX_SHAPE_FIT_STEPS = 30
# Pixels can only broaden a profile, so its base sigma is this fraction of the narrow pixels' sigma.
BASE_SIGMA_FRACTION = 0.8
# The narrow pixels' sigma is this weighted quantile of all the pixels' sigmas.
LOW_QUANTILE = 0.02
# Lower bound of the "log_depth" field. Any value up to zero is optically thin.
MIN_LOG_DEPTH = -0.1
# Upper bound of that field: an optical depth of 4,000 summed over the channels. Only the far wings
# of a line would constrain a greater one.
MAX_LOG_DEPTH = 6.0
# An optical depth that is less significant than this is shrunk to almost zero.
MIN_DEPTH_SIGMA = 2.5
# About this fraction of an insignificant optical depth is kept, so that it can still grow.
MIN_DEPTH_FRACTION = 0.02
# A transition's width differs from the brightest one's only above this significance.
MIN_OFFSET_SIGMA = 2.0
# Bound on the logarithm of the ratio of those widths.
MAX_LOG_WIDTH_OFFSET = 1.0


class DopplerOptions(NamedTuple):
    """The settings of a Doppler model, which do not change during a fit."""

    line_list: LineList  #: the lines of each component
    widths: bool = True  #: whether the widths vary over the sky
    is_single_line: bool = True  #: whether each profile is restricted to one connected line
    opacity: bool = False  #: whether the lines have an optical depth
    requires_resolved_groups: bool = False  #: whether that depth is zero for unresolved groups
    constraints: profile_step.ProfileConstraints | None = (
        None  #: the user's constraints on the profiles
    )
    has_fixed_fields: bool = False  #: whether the profiles and the fields come from another cube

    @property
    def fields(self) -> tuple[Field, ...]:
        """The types of field in the stack, in order."""
        return FIELD_TYPES if self.opacity else (VELOCITY, LOG_WIDTH)


class FieldSums(NamedTuple):
    """The result of one pass over the data for a step on the fields. The last axis is pixels."""

    A: Array
    B: Array
    costs: Array  #: chi2 of each pixel, with the amplitude prior's term
    amplitudes: Array  #: no rows unless the amplitude prior is updated
    powers: Array  #: `ProfileParameters.powers`; no rows unless the amplitude prior is updated
    #: right-hand side, then diagonal, for each transition's width; no rows for one transition
    width_sums: Array


@dataclass(frozen=True, eq=False)
class OptimizerState:
    """The parameters of a Doppler model, and the optimizer's state between steps."""

    profiles: ProfileParameters
    regularization: Regularization  #: of each row of the stack of fields
    #: the fitted pixels; empty while the fields are fixed
    mask: PixelMask = field(default_factory=lambda: PixelMask(np.zeros((0, 0), bool)))
    #: (field_count * rank, ny, nx) the unclipped stack of fields on the bounding box of ``mask``
    images: Array = field(default_factory=lambda: np.zeros(0))
    amplitude_prior: AmplitudePrior | None = None
    updates_prior: bool = False  #: whether that prior is updated; only during the initialization
    fits_shapes: bool = False  #: whether the profiles are updated
    step_count: int = 0
    last_step: Array | None = None  #: the last change of ``images``, if it can be backtracked
    max_cost: float = np.inf  #: the penalized chi2 above which ``last_step`` has failed
    step_scale: float = 1.0  #: the fraction of the Gauss-Newton step that is taken
    reduced_chi2: float = 1.0  #: chi2 over its expectation; at least one
    sigma_bounds: tuple[Any, Any] = (0, np.inf)  #: the user's, for each component, in channels
    position_bounds: tuple[float, float] = (-np.inf, np.inf)  #: of each profile's peak, in channels
    is_thin: bool = False  #: whether all optical depths are shrunk to zero, however significant
    fixes_unresolved_depths: bool = False  #: whether those of unresolved groups are fixed at zero

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.profiles.base_sigmas)

    @property
    def is_profile_step(self) -> bool:
        """Whether the next step updates the profiles, and not the fields."""
        ends_cycle = self.step_count % CYCLE_STEPS == CYCLE_STEPS - 1
        return self.fits_shapes and ends_cycle and self.step_count < MAX_SHAPE_FIT_STEPS

    def with_fields(self, images: Array, n_channels: int, **changes: Any) -> Self:
        """Return the state with the stack ``images``, and the attributes in ``changes`` replaced.

        The fields of ``profiles`` become those of ``images``, clipped to their bounds.
        ``n_channels``, the length of the spectral axis, bounds the widths.
        """
        profiles = self.profiles
        fields = split_fields(self.mask.extract_from_box(images), self.rank)
        peaks = (profiles.coefficients.argmax(1) - profiles.centre)[:, None]
        low, high = (bound - peaks for bound in self.position_bounds)
        shifts = np.clip(fields["velocity"], low, high, out=fields["velocity"])
        low, high = self.sigma_bounds
        high = np.minimum(high, np.maximum(MAX_SIGMA_AXIS_FRACTION * n_channels, low))
        low = np.log(np.maximum(low / profiles.base_sigmas, 1))[:, None]
        high = np.log(np.maximum(high / profiles.base_sigmas, 1))[:, None]
        log_widths = np.clip(fields["log_width"], low, high, out=fields["log_width"])
        log_depths = fields["log_depth"].clip(0, MAX_LOG_DEPTH).reshape(self.rank, -1)
        profiles = replace(profiles, shifts=shifts, log_widths=log_widths, log_depths=log_depths)
        return replace(self, profiles=profiles, images=images, **changes)


def update_fields(
    state: OptimizerState, sums: FieldSums, noise: Noise, options: DopplerOptions
) -> tuple[OptimizerState, float]:
    """Take a Gauss-Newton step on the fields, or backtrack if the last step raised the cost.

    ``sums`` is overwritten and released, since it is the largest allocation of a fit.

    Returns
    -------
    state : OptimizerState
        The state after the step.
    chi2 : float
        The value before the step.
    """
    n_channels = len(noise.valid_channels)
    A, B = map(state.mask.embed_in_box, (sums.A, sums.B))
    G, powers = sums.amplitudes, sums.powers
    chi2 = float(sums.costs.sum())
    width_sums = sums.width_sums.sum(1, float)
    del sums
    previous = state.regularization
    units = get_units(options.fields, state.rank)
    tensions = get_tensions(options.fields, state.rank, B.shape[1:])
    gradients, penalties = evaluate_penalty(state.images, tensions, previous.lengths)
    if state.last_step is not None and chi2 + previous.weights @ penalties > state.max_cost:
        images = state.images - (1 - BACKTRACK_FRACTION) * state.last_step
        state = replace(state, last_step=None, step_scale=state.step_scale / 2)
        return state.with_fields(images, n_channels), chi2

    # Adapt the regularization to the data.
    diagonal = get_diagonal_indices(len(B))
    curvature = np.array([A[i][state.mask.box_mask] / unit**2 for i, unit in zip(diagonal, units)])
    reduced_chi2 = max(chi2 / curvature.shape[1] / noise.shape[1], 1.0)
    regularization = previous.update_weights(penalties, curvature, reduced_chi2, noise)
    state = replace(state, regularization=regularization, reduced_chi2=reduced_chi2)
    if regularization.lengths is not previous.lengths:
        gradients, penalties = evaluate_penalty(state.images, tensions, regularization.lengths)
    assert regularization.weights is not None

    # Add the priors to the normal equations, and solve them.
    inflation = noise.correlation.volume * reduced_chi2
    _add_depth_prior(A, B, state, np.inf if state.is_thin else inflation)
    fixed_rows = np.zeros(0, int)
    if state.fixes_unresolved_depths:
        weights = split_fields(curvature, state.rank)["velocity"]
        is_resolved = options.line_list.has_resolved_groups(state.profiles, weights)
        fixed_rows = decouple_depths(A, ~is_resolved, len(B))
    width_step = None if options.widths else _solve_uniform_widths(B, curvature, state.rank)
    gradients *= (regularization.weights * units).astype(np.float32)[:, None, None]
    B -= gradients
    del gradients, curvature
    step = _solve_step(A, B, state, units, tensions, width_step)
    _limit_step(step, A, state)
    del A, B

    # Update the other parameters, and apply the step.
    max_cost = (chi2 + regularization.weights @ penalties) * (1 + 1e-6)
    step_scale = min(STEP_GROWTH_FACTOR * state.step_scale, 1)
    state = replace(state, last_step=step, max_cost=max_cost, step_scale=step_scale)
    if state.updates_prior and state.step_count and state.step_count % CYCLE_STEPS == 0:
        variances = noise.correlation.length / powers
        prior = estimate_amplitude_prior(G, variances, noise.sigma, state.mask)
        state = replace(state, amplitude_prior=prior, last_step=None)  # The cost is redefined.
    if width_sums.size:
        state = _update_width_offsets(state, width_sums, inflation)
    return state.with_fields(_apply_step(step, state, fixed_rows), n_channels), chi2


def decouple_depths(A: Array, is_fixed: Array, row_count: int) -> Array:
    """Zero the off-diagonal terms of the fixed optical depths in ``A``, and return their rows.

    The other fields are then solved as if those rows were constant. ``is_fixed`` is a (rank,) mask
    of the components, and ``row_count`` the number of rows in the stack of fields.
    """
    rows = split_fields(np.arange(row_count), len(is_fixed))["log_depth"][np.flatnonzero(is_fixed)]
    index = get_unpack_indices(row_count)
    A[np.setdiff1d(index[rows], index.diagonal())] = 0
    return rows


def _add_depth_prior(A: Array, B: Array, state: OptimizerState, inflation: float) -> None:
    """Add a prior to ``A`` and ``B`` that shrinks each insignificant optical depth to zero.

    A wider line resembles a more opaque one, so the significance is computed with the width
    eliminated. ``inflation`` is the variance inflation; infinity makes every depth insignificant.
    """
    index = get_unpack_indices(len(B))
    rows = split_fields(np.arange(len(B)), state.rank)
    for width, depth in zip(rows["log_width"], rows["log_depth"]):
        coupling = A[index[width, depth]] / A[index[width, width]].clip(1e-30)
        curvature = (A[index[depth, depth]] - coupling * A[index[width, depth]]).clip(0)
        image = state.images[depth]
        score = np.sum(curvature * image.clip(0) + B[depth] - coupling * B[width], dtype=float)
        z_squared = max(score, 0) ** 2 / max(curvature.sum(dtype=float) * inflation, 1e-30)
        variance_ratio = max((z_squared / MIN_DEPTH_SIGMA**2) ** 2 - 1, MIN_DEPTH_FRACTION)
        precision = curvature * np.float32(1 / variance_ratio)
        A[index[depth, depth]] += precision
        B[depth] -= precision * image


def _solve_uniform_widths(B: Array, curvature: Array, rank: int) -> Array:
    """Return the (rank,) Newton step of each ``"log_width"`` field that is constant over the sky.

    ``curvature`` is the (rows, pixels) diagonal of the normal matrices, in the fields' own units.
    """
    gradient = split_fields(B, rank)["log_width"].sum((1, 2), float) / np.float32(LOG_WIDTH.unit)
    return gradient / split_fields(curvature, rank)["log_width"].sum(1, float).clip(1e-30)


def _solve_step(
    A: Array, B: Array, state: OptimizerState, units: Array, tensions: Array, widths: Array | None
) -> Array:
    """Return the step on ``state.images`` that solves the penalized normal equations.

    Parameters
    ----------
    A, B : arrays
        The normal equations, as images. They may be rescaled or overwritten.
    state : OptimizerState
        Provides the weights of the penalty.
    units, tensions : (rows,) arrays
        See `get_units` and `get_tensions`.
    widths : (rank,) array or None
        The step of widths that are constant over the sky. If given, only the other fields are
        solved for, and ``state.regularization`` is set to count each width as one parameter.
    """
    weights = state.regularization.weights * units**2
    if widths is None:
        step = solve_field_step(A, B, weights, tensions)
        step *= units[:, None, None]
        return step
    width_rows = split_fields(np.arange(len(B)), state.rank)["log_width"]
    rows = np.delete(np.arange(len(B)), width_rows)
    pairs = get_unpack_indices(len(B))[np.ix_(rows, rows)][get_pair_indices(len(rows))]
    step = np.empty_like(B)
    step[rows] = solve_field_step(A[pairs], B[rows], weights[rows], tensions[rows])
    step[rows] *= units[rows, None, None]
    step[width_rows] = widths[:, None, None]
    assert state.regularization.effective_dof is not None
    state.regularization.effective_dof[width_rows] = 1
    return step


def _limit_step(step: Array, A: Array, state: OptimizerState) -> None:
    """Shorten ``step`` in place to about `Field.max_rms_step`, times ``state.step_scale``.

    The rms is weighted by the square root of the diagonal of ``A``. Outlying pixels are limited by
    a tanh, because clipping would put kinks in the field.
    """
    log_widths = split_fields(state.images, state.rank)["log_width"]
    for row, pair in enumerate(get_diagonal_indices(len(step))):
        type_index, k = divmod(row, state.rank)
        max_rms: Any = FIELD_TYPES[type_index].max_rms_step
        if FIELD_TYPES[type_index] is VELOCITY:  # Convert from sigmas to channels.
            max_rms *= float(state.profiles.base_sigmas[k])
            max_rms *= np.exp(log_widths[k].astype(np.float32).clip(0, 10))
        weights = np.sqrt(A[pair].clip(0))
        ratios = step[row] / max_rms
        rms = np.sqrt(np.vdot(ratios**2, weights) / max(weights.sum(), 1e-30))
        limited = MAX_STEP_RATIO * max_rms * np.tanh(ratios / (MAX_STEP_RATIO * max(rms, 1)))
        step[row] = state.step_scale * limited


def _apply_step(step: Array, state: OptimizerState, fixed_rows: Array) -> Array:
    """Return ``state.images + step`` with ``fixed_rows`` at zero; ``step`` is bounded in place."""
    # Where a line is thin the data do not constrain "log_depth", which would fall without bound.
    depth_step = split_fields(step, state.rank)["log_depth"]
    log_depths = split_fields(state.images, state.rank)["log_depth"]
    depth_step[:] = np.maximum(depth_step, MIN_LOG_DEPTH - log_depths)
    step[fixed_rows] = 0
    images = state.images + step
    images[fixed_rows] = 0
    return images


def _update_width_offsets(state: OptimizerState, sums: Array, inflation: float) -> OptimizerState:
    """Return ``state`` after a Newton step on each transition's ``log_width_offsets``.

    The offsets are relative to the brightest transition, and insignificant ones are shrunk to zero.
    ``sums`` is `FieldSums.width_sums` summed over the pixels; ``inflation`` is the variance
    inflation.
    """
    gradients, curvatures = sums.reshape(2, state.rank, -1)
    steps = gradients / curvatures.clip(1e-30) * LOG_WIDTH.unit
    steps -= np.take_along_axis(steps, curvatures.argmax(1)[:, None], 1)
    steps = steps.clip(-LOG_WIDTH.max_rms_step, LOG_WIDTH.max_rms_step)
    offsets = state.profiles.log_width_offsets + steps
    z_squared = (offsets / LOG_WIDTH.unit) ** 2 * curvatures / inflation
    offsets *= 1 - MIN_OFFSET_SIGMA**2 / z_squared.clip(MIN_OFFSET_SIGMA**2)
    offsets = offsets.clip(-MAX_LOG_WIDTH_OFFSET, MAX_LOG_WIDTH_OFFSET)
    return replace(state, profiles=replace(state.profiles, log_width_offsets=offsets))


def prepare_shape_fit(state: OptimizerState, weights: Array, line_list: LineList) -> OptimizerState:
    """Return a state whose next step fits the shapes of the profiles.

    Each profile that is still a single spline becomes a Gaussian with the width that nearly all
    its pixels exceed, and its ``"log_width"`` field is lowered to match. The pixels are weighted
    by the squares of the (rank, pixels) ``weights``.
    """
    profiles = state.profiles
    images = state.images.copy()
    coefficients = profiles.coefficients.copy()
    sigmas = profiles.base_sigmas.copy()
    # A transition at a shorter wavelength spans fewer channels, and must not be below the base.
    min_scale = min(line_list.doppler_scales.min(), 1)
    for k in np.flatnonzero(np.count_nonzero(coefficients, axis=1) == 1):
        power = weights[k].astype(float) ** 2 + 1e-30
        narrow = np.quantile(profiles.sigmas[k], LOW_QUANTILE, weights=power, method="inverted_cdf")
        sigmas[k] = max(BASE_SIGMA_FRACTION * narrow * min_scale, MIN_SIGMA_CHANNELS)
        coefficients[k] = build_gaussian(profiles, sigmas[k])
        split_fields(images, state.rank)["log_width"][k] -= np.log(sigmas[k] / MIN_SIGMA_CHANNELS)
    profiles = replace(profiles, coefficients=coefficients, base_sigmas=sigmas)
    state = replace(state, profiles=profiles, fits_shapes=True, step_count=CYCLE_STEPS - 1)
    return state.with_fields(images, line_list.n_channels, last_step=None)


def update_profiles(
    state: OptimizerState,
    rows: ProfileParameters,
    sums: ResidualSums,
    noise: Noise,
    options: DopplerOptions,
) -> OptimizerState:
    """Return ``state`` with the shape and the hyperfine ratios of each component refitted.

    Parameters
    ----------
    state : OptimizerState
        The current parameters.
    rows : ProfileParameters
        The profile of each transition, from `LineList.expand_transitions`.
    sums : ResidualSums
        The residuals of all pixels, aligned with each of ``rows``.
    noise : Noise
        Provides the correlation of the noise.
    options : DopplerOptions
        With ``has_fixed_fields``, only the ratios are refitted.
    """
    profiles = state.profiles
    line_list = options.line_list
    inflation = noise.correlation.volume * state.reduced_chi2
    coefficients = profiles.coefficients.copy()
    ratios = profiles.ratios.copy()
    dof = profiles.effective_dof.copy()
    # Each component's mean shift is the weighted mean over its transitions.
    weights = sums.weights.sum(1).reshape(state.rank, -1)
    shifts = sums.positions.reshape(weights.shape) - line_list.channel_offsets * weights
    totals = weights.sum(1)
    shifts = (shifts / line_list.doppler_scales).sum(1) / totals.clip(1e-300)
    for k in np.flatnonzero(totals > 0).tolist():
        sigma = profiles.base_sigmas[k]
        transitions = np.flatnonzero(weights[k] > 0).tolist()
        residuals = [combine_levels(rows, sums, k * line_list.size + i) for i in transitions]
        combined = residuals[0]
        if line_list.names:
            transforms = line_list.compute_transforms(ratios[k])[transitions]
            combined = merge_residuals(residuals, transforms, sigma)
        for transition, residual in zip(transitions, residuals):
            if (groups := line_list.group_transitions == transition).sum() > 1:
                basis = line_list.convolve_groups(coefficients[k])[:, groups]
                ratios[k, groups] = profile_step.fit_group_ratios(
                    basis, ratios[k, groups], line_list.thin_fractions[groups], residual, inflation
                )
        if options.has_fixed_fields:
            continue
        reference = build_gaussian(profiles, sigma)
        others = profiles.centre + np.delete(shifts, k)[np.delete(totals, k) > 0] - shifts[k]
        neighbours = others if options.is_single_line else None
        support = estimate_profile_support(coefficients[k], combined, reference, noise, neighbours)
        prior = profile_step.ProfilePrior(reference, support, sigma / profile_step.KNOTS_PER_SIGMA)
        if options.constraints is not None:
            prior = options.constraints.apply_to_prior(prior, k, shifts[k] - profiles.centre)
        profile, dof[k] = profile_step.fit_profile(coefficients[k], combined, prior, inflation)
        # The area is preserved, since the amplitudes absorb any change of scale.
        coefficients[k] = profile * coefficients[k].sum() / profile.sum()
    profiles = replace(profiles, coefficients=coefficients, effective_dof=dof, ratios=ratios)
    return replace(state, profiles=profiles, last_step=None)

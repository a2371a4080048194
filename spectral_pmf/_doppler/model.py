"""The Doppler model: ``X[i] = sum_k G[k, i] * convolve(F[k], Normal(d[k, i], s[k, i]**2))``.

``X[i]`` is the spectrum of pixel ``i``, ``G`` the amplitudes and ``F[k]`` the profile of component
``k``. The shift ``d`` and the broadening ``s`` vary smoothly over the sky.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from .._blocks.block import Block
from .._blocks.chunks import MemoryRequirement
from .._numerics.linear import get_diagonal_indices
from .._solver.line_model import LineModel
from .._solver.terms import Passes, PixelFit, Totals
from .._typing import Array
from . import kernels, optimizer
from .aligned_residuals import ResidualSums
from .fields import get_stack_rows, split_fields
from .line_list import LineList
from .optimizer import CYCLE_STEPS, DopplerOptions, FieldSums, OptimizerState
from .profiles import ProfileParameters, as_float32

# This prior keeps a profile that has left the spectral axis from being scaled up without limit.
MIN_BLANK_WEIGHT = 1e-6
# The model is evaluated in batches of this many voxels, which bounds the memory.
BATCH_VOXELS = 2**20


@dataclass(frozen=True, eq=False)
class DopplerModel(LineModel):
    """Line profiles with a different shift, width and optical depth in each pixel.

    The amplitudes have one *row* for each transition of each component.
    """

    state: OptimizerState
    n_channels: int
    options: DopplerOptions
    allowed: Array | None = None  #: (rank, pixels); False where an amplitude must be zero

    needs_exact_amplitudes = is_penalised = True
    uses_momentum = False

    @staticmethod
    def estimate_memory(rank: int) -> MemoryRequirement:
        """Return the memory that a fit with ``rank`` rows of amplitudes needs."""
        # This covers the fields' normal equations, the conjugate gradients, and a pixel-major copy
        # of each block. Sources are deblended on the detection bins, which are single voxels in any
        # cube that is fitted within a second.
        return MemoryRequirement(8 * rank**2 + 80 * rank + 50, block_copies=2, detection_bins=1.5e6)

    @property
    def profiles(self) -> ProfileParameters:
        """The profile and the fields of each component."""
        return self.state.profiles

    @cached_property
    def row_profiles(self) -> ProfileParameters:
        """The profile and the fields of each row of the amplitudes."""
        return self.line_list.expand_transitions(self.profiles)

    @property
    def line_list(self) -> LineList:
        """The lines of each component."""
        return self.options.line_list

    @property
    def line_names(self) -> tuple[str, ...]:
        """The names of the transitions; empty for a single unnamed line."""
        return self.line_list.names

    @property
    def size(self) -> int:
        """The number of rows of the amplitudes."""
        return self.state.rank * self.line_list.size

    @property
    def is_stationary(self) -> bool:  # type: ignore[override]
        """Whether the regularization has converged, and any shapes have been updated twice."""
        are_shapes_fitted = self.state.step_count > 2 * CYCLE_STEPS or not self.state.fits_shapes
        return self.state.regularization.has_converged and are_shapes_fitted

    @property
    def field_dof(self) -> float:  # type: ignore[override]
        """The effective number of parameters of all the fields."""
        parameters = self.state.regularization.effective_dof
        return 0.0 if parameters is None else float(parameters.sum())

    def with_state(self, state: OptimizerState) -> Self:
        """Return the model with the parameters in ``state``."""
        return replace(self, state=state)

    def select_pixels(self, pixels: slice | Array) -> Self:
        """Return the model for ``pixels`` alone, without the images of its fields."""
        allowed = None if self.allowed is None else self.allowed[:, pixels]
        prior = self.state.amplitude_prior and self.state.amplitude_prior.select_pixels(pixels)
        state = OptimizerState(self.profiles.select_pixels(pixels), self.state.regularization)
        state = replace(state, amplitude_prior=prior, updates_prior=self.state.updates_prior)
        model = replace(self, state=state, allowed=allowed)
        # Fill the cache, so that all blocks share one width table.
        model.__dict__["row_profiles"] = self.row_profiles.select_pixels(pixels)
        return model

    def select_factors(self, indices: Array) -> Self:
        """Return the model of the components at ``indices``, in that order, with fixed fields."""
        rows = get_stack_rows(self.options.fields, indices, self.rank)
        regularization = self.state.regularization.select_fields(rows)
        state = OptimizerState(self.profiles.select_factors(indices), regularization)
        return replace(self, state=state, allowed=None)

    def scale_profiles(self, scales: Array) -> Self:
        """Return the model with each profile multiplied by its entry in the (rank,) ``scales``."""
        profiles = replace(self.profiles, coefficients=self.profiles.coefficients * scales[:, None])
        return self.with_state(replace(self.state, profiles=profiles))

    def compute_areas(self) -> Array:
        """Return the (rank,) sum of each profile."""
        return self.profiles.coefficients.sum(1)

    def get_support(self) -> Array:
        """Return the mask of the channels that a profile covers in any pixel."""
        _, spans, positions, _, _ = self.row_profiles.table
        starts = positions.min(1) + spans[..., 0].min(1)
        stops = positions.max(1) + spans[..., 1].max(1)
        channels = np.arange(self.n_channels)[:, None]
        return np.any((channels >= starts) & (channels < stops), axis=1)

    def predict(self, amplitudes: Array, channel_scale: Array | float = 1.0) -> Array:
        """Return the (channels, pixels) model for ``amplitudes``, times ``channel_scale``."""
        return self.row_profiles.predict(amplitudes, channel_scale * np.ones(self.n_channels))

    def predict_sum(self, amplitudes: Array) -> Array:
        """Return the (channels,) sum of `predict` over the pixels."""
        total = np.zeros(self.n_channels)
        for pixels in split_batches(np.flatnonzero(amplitudes.any(0)), self.n_channels):
            total += self.select_pixels(pixels).predict(amplitudes[:, pixels]).sum(1, float)
        return total

    def predict_binned(self, amplitudes: Array, channel_scale: Array, binning: Any) -> Array:
        """Return the (channels, bins) product of `predict` and the sparse matrix ``binning``."""
        total = np.zeros((binning.shape[1], self.n_channels), np.float32)
        for pixels in split_batches(np.flatnonzero(amplitudes.any(0)), self.n_channels):
            values = self.select_pixels(pixels).predict(amplitudes[:, pixels], channel_scale)
            bins = np.unique(binning[pixels].indices)
            total[bins] += binning[pixels][:, bins].T @ values.T
        return total.T

    def build_equations(self, block: Block) -> tuple[Array, Array]:
        """Return the packed matrices and right-hand sides for the amplitudes of ``block``."""
        A, B = kernels.build_amplitude_equations(_get_kernel_data(block), self.row_profiles.table)
        index = get_diagonal_indices(self.size)
        diagonal = A[index]
        # The prior on missing data applies to the part of a profile that has left the spectral
        # axis. One group of a multiplet on the axis is enough to constrain its amplitude.
        powers = self.row_profiles.powers
        missing = np.maximum(powers - diagonal / np.float32(self.line_list.min_power_fraction), 0)
        blank_weight = np.float32(max(min(block.weights.blank_weight, 0.01), MIN_BLANK_WEIGHT))
        diagonal += blank_weight * (missing**2 / powers)
        if prior := self.state.amplitude_prior:
            diagonal += prior.weights
            B += prior.means * prior.weights
        A[index] = diagonal if self.allowed is None else diagonal * self.expand_rows(self.allowed)
        return A, B

    def accumulate_sums(self, fit: PixelFit) -> ResidualSums:
        """Return the residuals of one block's ``fit``, aligned with each profile and summed."""
        origins = self.row_profiles.width_table.origins
        frame = origins, self.profiles.coefficients.shape[1]
        inputs = _get_kernel_inputs(self, fit)
        residuals, coverage, weights, positions = kernels.sum_aligned_residuals(*inputs, frame)
        shifts = positions + (self.profiles.centre - origins) * weights.sum(1)
        return ResidualSums(residuals, coverage, weights, shifts)

    def update_parameters(self, passes: Passes) -> tuple[Self, Totals]:
        """Return the model after one step on its profiles or fields, and the totals before it."""
        state, noise, options = self.state, passes.noise, self.options
        if state.is_profile_step or not state.images.size:
            totals = passes.sum(self)
            if state.fits_shapes:
                rows = self.row_profiles
                state = optimizer.update_profiles(state, rows, totals.sums, noise, options)
        else:
            # No reference to the sums may remain here, so that `update_fields` can release them.
            gather = partial(passes.gather, self, _accumulate_field_sums)
            state, chi2 = optimizer.update_fields(state, FieldSums(*gather()), noise, options)
            totals = Totals(None, chi2, 0.0)
        return self.with_state(replace(state, step_count=state.step_count + 1)), totals


def freeze_model(model: DopplerModel) -> DopplerModel:
    """Return ``model`` with fixed profiles and fields, and without its amplitude prior."""
    return model.with_state(OptimizerState(model.profiles, model.state.regularization.as_fixed()))


def embed_model(model: DopplerModel, start: int, n_channels: int) -> DopplerModel:
    """Return the frozen ``model`` on an axis of ``n_channels``, shifted by ``start`` channels."""
    margin = n_channels - model.profiles.centre
    coefficients = np.pad(model.profiles.coefficients, ((0, 0), (margin, margin)))
    shifts = model.profiles.shifts + np.float32(start)
    profiles = replace(model.profiles, coefficients=coefficients, centre=n_channels, shifts=shifts)
    state = OptimizerState(profiles, model.state.regularization.as_fixed())
    return replace(model, state=state, n_channels=n_channels)


def split_batches(pixels: Array, n_channels: int) -> list[Array]:
    """Split the indices ``pixels``, of ``n_channels`` each, into batches of `BATCH_VOXELS`."""
    return np.array_split(pixels, 1 + len(pixels) * n_channels // BATCH_VOXELS)


def _accumulate_field_sums(model: DopplerModel, fit: PixelFit) -> FieldSums:
    """Return the Gauss-Newton equations for the fields of ``model``, from one block's ``fit``."""
    G = fit.amplitudes
    costs = fit.chi2
    prior_weights = np.zeros_like(G)
    if prior := model.state.amplitude_prior:
        prior_weights = prior.weights
        costs = costs + np.sum(prior.means**2 * prior.weights, 0)
    inputs = _get_kernel_inputs(model, fit)
    A, B = kernels.build_field_equations(*inputs, *as_float32(prior_weights))
    rows = split_fields(np.arange(len(B)), model.size)["log_width"]
    rows = rows if model.line_list.size > 1 else rows[:0]
    width_sums = np.vstack([B[rows], A[get_diagonal_indices(len(B))[rows]]])
    A, B = model.line_list.reduce_equations(A, B, model.rank)
    G, powers = (G, model.row_profiles.powers) if model.state.updates_prior else (G[:0], G[:0])
    return FieldSums(A, B, costs, G, powers, width_sums)


def _get_kernel_data(block: Block) -> kernels.BlockArrays:
    """Return the pixel-major weighted data and weights of ``block``, and its channel scale."""
    return (*block.pixel_major_arrays, block.channel_scale.astype(np.float32))


def _get_kernel_inputs(model: DopplerModel, fit: PixelFit) -> tuple:
    """Return the data, profile table, amplitudes and pixel weights of ``fit``, for the kernels."""
    weights = np.ones(len(fit.chi2)) if fit.pixel_weights is None else fit.pixel_weights
    data = _get_kernel_data(fit.block)
    return data, model.row_profiles.table, *as_float32(fit.amplitudes, weights)

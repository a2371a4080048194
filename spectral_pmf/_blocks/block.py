"""A block of pixels, with its data and weights.

Data are channel-major, (channels, pixels), and in units of the noise. The spectra F are
(rank, channels) and carry no noise scaling. The amplitudes G are (rank, pixels), and inside a block
they are divided by each pixel's noise.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from .._numerics.kernels import combine_rows, correlate_rows
from .._numerics.spikes import interpolate_spikes
from .._typing import Array
from .kernels import scale_in_place, weight_in_place
from .runners import WarmStart
from .weights import DenseWeights, SeparableWeights, SparseWeights

# Up to this fraction of blank voxels, downdating the normal equations is faster than dense weights.
MAX_SPARSE_BLANK_FRACTION = 0.04


@dataclass(eq=False)
class Block:
    """The noise-scaled spectra of a set of pixels, and their weights."""

    data: Array  #: (channels, pixels) data, premultiplied by the weights; zero where blank
    channel_scale: Array  #: (channels,) inverse of the relative noise; zero in flagged channels
    sigma: Array  #: (pixels,) noise level, in the unit of the cube
    weights: SeparableWeights
    warm_start: WarmStart = field(default_factory=WarmStart)

    @property
    def pixel_squares(self) -> Array:
        """The weighted sum of squares of each pixel, which is its chi2 for a model of zero."""
        if self.warm_start.pixel_squares is None:
            self.warm_start.pixel_squares = self.weights.sum_squares(self.data)
        return self.warm_start.pixel_squares

    @cached_property
    def sum_of_squares(self) -> float:
        """The weighted sum of squares of the block, which is its chi2 for a model of zero."""
        return float(self.pixel_squares.sum())

    @cached_property
    def rounding_variance(self) -> float:
        """The rounding variance of a chi2 that is computed by subtraction from `sum_of_squares`."""
        epsilon = float(np.finfo(self.data.dtype).eps)
        independent = epsilon**2 * float(self.pixel_squares @ self.pixel_squares)
        # The sums over channels and pixels are in double precision. The error of each addition is
        # relative to the whole sum of squares, so these errors do not average out over the pixels.
        accumulated = sum(self.data.shape) * (np.finfo(float).eps * self.sum_of_squares) ** 2
        return independent + float(accumulated)

    @property
    def is_separable(self) -> bool:
        """Whether all voxels of the valid channels have the same weight."""
        return type(self.weights) is SeparableWeights

    @property
    def has_uniform_weights(self) -> bool:
        """Whether all voxels that are not blank have the same weight, and few are blank."""
        return not isinstance(self.weights, DenseWeights)

    @property
    def is_in_channel_basis(self) -> bool:
        """Whether `data` holds voxels, rather than the coordinates of a `ProjectedBlock`."""
        return True

    @cached_property
    def pixel_major_arrays(self) -> tuple[Array, Array]:
        """The data and the weights, as C-ordered float32 (pixels, channels) arrays.

        The weights have no rows if the block is separable.
        """
        W = self.data[:, :0] if self.is_separable else self.get_fit_weights()
        return np.ascontiguousarray(self.data.T, np.float32), np.ascontiguousarray(W.T, np.float32)

    def get_values(self) -> Array:
        """Return `data` divided by the weights. The result may be `data` itself."""
        return self.weights.remove_from(self.data)

    def whiten_data(self) -> Array:
        """Return each voxel divided by its error; zero where blank. It may be `data` itself."""
        if self.has_uniform_weights:
            return self.data
        return self.data / np.sqrt(np.maximum(self.get_fit_weights(), 1e-30))

    def get_fit_weights(self) -> Array:
        """Return the (channels, pixels) weights of the fit, in which blanks have a small weight."""
        return self.weights.to_array(self.data.dtype)

    def get_data_weights(self) -> Array:
        """Return the (channels, pixels) weights, with zero in the blank voxels."""
        return self.weights.mask_blanks(self.data)

    def scale_spectra(self, F: Array) -> Array:
        """Return the spectra ``F`` in units of each channel's noise, in the dtype of `data`."""
        return np.ascontiguousarray(F * self.channel_scale, self.data.dtype)

    def project_data(self, F: Array) -> Array:
        """Return the (rank, pixels) product ``F @ data``, for noise-scaled spectra ``F``."""
        nonzero = np.flatnonzero(F.any(0))  # Debiased profiles are zero outside their support.
        support = slice(nonzero[0], nonzero[-1] + 1) if len(nonzero) else slice(None)
        return combine_rows(np.ascontiguousarray(F[:, support]), self.data[support])

    def stack_data(self, G: Array) -> Array:
        """Return ``G @ data.T``: the (rank, channels) sums of the spectra, weighted by ``G``."""
        return correlate_rows(G, self.data)

    def get_warm_amplitudes(self, size: int, cold: bool) -> tuple[Array, bool]:
        """Return the amplitudes from which to iterate, which the caller updates in place.

        Returns
        -------
        amplitudes : ndarray
            The (size, pixels) amplitudes of the warm start.
        was_reset : bool
            Whether they were set to zero, because ``cold`` is True or none of ``size`` were stored.
        """
        amplitudes = self.warm_start.amplitudes
        if cold or amplitudes is None or len(amplitudes) != size:
            self.warm_start.amplitudes = np.zeros((size, len(self.sigma)), self.data.dtype)
            return self.warm_start.amplitudes, True
        return amplitudes, False

    def with_values(self, values: Array) -> Self:
        """Return a block with the same weights and the unweighted, noise-scaled data ``values``."""
        data = values if self.is_separable else values * self.get_fit_weights()
        data = np.ascontiguousarray(data, self.data.dtype)
        return replace(self, data=data, warm_start=WarmStart())

    def with_cold_start(self) -> Self:
        """Return a block that shares this one's data and caches, but not its amplitudes."""
        block = replace(self, warm_start=WarmStart(pixel_squares=self.pixel_squares))
        block.pixel_major_arrays = self.pixel_major_arrays
        return block

    def with_weights(self, W: Array) -> Self:
        """Return a block with the same values and the (channels, pixels) weights ``W``."""
        old = self.weights
        weights = DenseWeights(old.valid_channels, old.n_pixels, old.blank_weight, W)
        return replace(self, data=self.get_values() * W, weights=weights, warm_start=WarmStart())

    def remove_spikes(self) -> Block:
        """Return a block in which single-channel spikes are replaced by interpolation."""
        is_valid = self.get_data_weights() > 0
        despiked = interpolate_spikes(np.where(is_valid, self.get_values(), np.nan))[0]
        return self.with_values(despiked * is_valid)


@dataclass(eq=False, kw_only=True)
class ProjectedBlock(Block):
    """A block whose `data` are (count, pixels) coordinates on a few orthonormal spectra."""

    basis: Array  #: (count, channels) orthonormal spectra

    @property
    def is_in_channel_basis(self) -> bool:
        """False, because `data` holds coordinates on `basis`."""
        return False

    def project_data(self, F: Array) -> Array:
        """Return the (rank, pixels) product ``F @ basis.T @ data``."""
        return combine_rows(correlate_rows(F, self.basis), self.data)

    def stack_data(self, G: Array) -> Array:
        """Return the (rank, channels) product ``G @ data.T @ basis``."""
        return combine_rows(correlate_rows(G, self.data), self.basis)


class BlockScaling(NamedTuple):
    """The arguments of `make_block` that all blocks of a cube share."""

    channel_scale: Array  #: (channels,) inverse of the relative noise; zero in flagged channels
    blank_weight: float  #: weight of the prior that a blank voxel is zero
    dtype: type  #: floating-point type of the blocks


def make_block(
    data: Array, sigma: Array, voxel_sigma: Array | None, scaling: BlockScaling
) -> Block:
    """Scale ``data`` by the noise, and return a block with the cheapest form of weights.

    Parameters
    ----------
    data : ndarray
        The (channels, pixels) data, with NaN where blank. The array may be overwritten.
    sigma : ndarray
        The (pixels,) noise level, in the unit of ``data``.
    voxel_sigma : ndarray or None
        The (channels, pixels) errors, if they are not separable. The array may be overwritten.
    scaling : BlockScaling
        The channel scale, the weight of blanks and the dtype.
    """
    channel_scale, blank_weight, dtype = scaling
    weight_args = (channel_scale > 0, len(sigma), blank_weight)
    inverse_sigma = 1 / sigma

    def convert_dtype(array: Array) -> tuple[Array, Array]:
        """Return ``array`` in ``dtype``, and the pixel scale that remains to be applied."""
        if array.dtype == dtype:
            return array, inverse_sigma.astype(dtype)
        # Scale before the conversion, so that the values are within the range of dtype.
        return (array * inverse_sigma).astype(dtype), np.ones(len(sigma), dtype)

    scaled, pixel_scale = convert_dtype(data)
    blank_count = scale_in_place(scaled, pixel_scale, channel_scale.astype(dtype))
    weights = SeparableWeights(*weight_args)
    if voxel_sigma is not None:
        W, pixel_scale = convert_dtype(voxel_sigma)
        weight_in_place(scaled, W, pixel_scale, channel_scale.astype(dtype), blank_weight)
        weights = DenseWeights(*weight_args, W)
    elif blank_count > MAX_SPARSE_BLANK_FRACTION * scaled.size:
        is_blank = np.isnan(scaled)
        W = weights.to_array(scaled.dtype)
        np.copyto(scaled, 0, where=is_blank)
        np.copyto(W, blank_weight, where=is_blank)
        weights = DenseWeights(*weight_args, W)
    elif blank_count:
        blank_indices = np.flatnonzero(np.isnan(scaled))
        scaled.reshape(-1)[blank_indices] = 0
        weights = SparseWeights(*weight_args, *np.divmod(blank_indices, scaled.shape[1]))
    return Block(scaled, channel_scale, sigma, weights)

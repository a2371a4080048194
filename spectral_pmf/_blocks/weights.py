"""The weights (inverse variances) of a block's voxels, in three storage forms.

The data are already divided by a pixel term and a channel term of the noise. The remaining weights
are 1 everywhere (separable), 1 except in a few blanks (sparse), or different in each voxel (dense).

A blank voxel holds zero, with a small weight. This weak prior keeps the model bounded where no data
constrain it, and is excluded from the reported chi2.

In all methods, ``data`` is the block's (channels, pixels) array, premultiplied by the weights.
"""

from dataclasses import dataclass

import numpy as np

from .._numerics.kernels import compute_gram_overlap
from .._numerics.linear import multiply_row_pairs
from .._typing import Array
from .kernels import subtract_blanks, sum_column_products, sum_weighted_squares


@dataclass(frozen=True, eq=False)
class SeparableWeights:
    """Weights of 1 in every voxel of the valid channels."""

    valid_channels: Array  #: (channels,) mask of the channels with data
    n_pixels: int
    blank_weight: float  #: weight of the prior that a blank voxel is zero

    def build_pixel_matrices(self, F: Array) -> Array:
        """Return the packed normal matrices of the amplitudes, given noise-scaled spectra ``F``.

        There is one column per pixel, or a single column if all pixels share the matrix.
        """
        return compute_gram_overlap(F, F)[0]

    def build_channel_matrices(self, G: Array, gram: Array) -> Array:
        """Return the packed normal matrices of the spectra, given the amplitudes ``G``.

        ``gram`` is ``G @ G.T``, packed. The result has one column per channel, or a single column
        if all channels share the matrix.
        """
        return gram

    def remove_from(self, data: Array) -> Array:
        """Return ``data`` divided by the weights. The result may be ``data`` itself."""
        return data

    def sum_squares(self, data: Array) -> Array:
        """Return each pixel's weighted sum of squares, which is its chi2 for a model of zero."""
        return sum_column_products(data, data)

    def to_array(self, dtype: np.dtype) -> Array:
        """Return the (channels, pixels) weights in ``dtype``, with `blank_weight` in the blanks."""
        return np.repeat(self.valid_channels.astype(dtype)[:, None], self.n_pixels, axis=1)

    def mask_blanks(self, data: Array) -> Array:
        """Return the (channels, pixels) weights of ``data``, with zero in the blanks."""
        return self.to_array(data.dtype)

    def compute_chi2(self, residual: Array, data: Array) -> Array:
        """Return each pixel's chi2, given the unweighted ``residual``, which may be overwritten."""
        return sum_column_products(residual, residual)

    def count_valid_voxels(self, data: Array) -> Array:
        """Return the number of voxels that are not blank in each pixel of ``data``."""
        return np.full(self.n_pixels, np.count_nonzero(self.valid_channels), np.int32)


@dataclass(frozen=True, eq=False)
class SparseWeights(SeparableWeights):
    """Weights of 1 except in a few blanks, which are subtracted from the normal equations."""

    channels: Array  #: channel index of each blank voxel
    pixels: Array  #: pixel index of each blank voxel

    def build_pixel_matrices(self, F: Array) -> Array:
        """Return each pixel's packed normal matrix: the Gram matrix of ``F`` minus its blanks."""
        gram = compute_gram_overlap(F, F)[0]
        blanks = self.channels, self.pixels
        return subtract_blanks(gram, F, blanks, self.n_pixels, 1 - self.blank_weight)

    def build_channel_matrices(self, G: Array, gram: Array) -> Array:
        """Return each channel's packed normal matrix: ``gram`` minus the terms of its blanks."""
        blanks = self.pixels, self.channels
        return subtract_blanks(gram, G, blanks, len(self.valid_channels), 1 - self.blank_weight)

    def to_array(self, dtype: np.dtype) -> Array:
        """Return the (channels, pixels) weights in ``dtype``, with `blank_weight` in the blanks."""
        W = super().to_array(dtype)
        W[self.channels, self.pixels] = self.blank_weight
        return W

    def mask_blanks(self, data: Array) -> Array:
        """Return the (channels, pixels) weights of ``data``, with zero in the blanks."""
        W = super().to_array(data.dtype)
        W[self.channels, self.pixels] = 0
        return W

    def compute_chi2(self, residual: Array, data: Array) -> Array:
        """Return each pixel's chi2, after setting the blanks of ``residual`` to zero in place."""
        residual[self.channels, self.pixels] = 0
        return super().compute_chi2(residual, data)

    def count_valid_voxels(self, data: Array) -> Array:
        """Return the number of voxels that are not blank in each pixel of ``data``."""
        blank_counts = np.bincount(self.pixels, minlength=self.n_pixels)
        return super().count_valid_voxels(data) - blank_counts.astype(np.int32)


@dataclass(frozen=True, eq=False)
class DenseWeights(SeparableWeights):
    """A separate weight for each voxel."""

    W: Array  #: (channels, pixels) weights

    def build_pixel_matrices(self, F: Array) -> Array:
        """Return each pixel's packed normal matrix, given noise-scaled spectra ``F``."""
        return multiply_row_pairs(F) @ self.W

    def build_channel_matrices(self, G: Array, gram: Array) -> Array:
        """Return each channel's packed normal matrix, given the amplitudes ``G``."""
        return multiply_row_pairs(G) @ self.W.T

    def remove_from(self, data: Array) -> Array:
        """Return ``data / W`` as a new array."""
        return data / np.maximum(self.W, 1e-30)

    def sum_squares(self, data: Array) -> Array:
        """Return each pixel's weighted sum of squares, which is its chi2 for a model of zero."""
        return sum_weighted_squares(data, self.W)

    def to_array(self, dtype: np.dtype) -> Array:
        """Return `W` itself, ignoring ``dtype``."""
        return self.W

    def mask_blanks(self, data: Array) -> Array:
        """Return `W` with zero in the blanks, where ``data`` is zero and `W` is `blank_weight`."""
        return self.W * ((data != 0) | (self.W.dtype.type(self.blank_weight) != self.W))

    def compute_chi2(self, residual: Array, data: Array) -> Array:
        """Return each pixel's chi2, given the unweighted ``residual``."""
        return sum_column_products(residual * self.mask_blanks(data), residual)

    def count_valid_voxels(self, data: Array) -> Array:
        """Return the number of voxels that are not blank in each pixel of ``data``."""
        return np.add.reduce(self.mask_blanks(data) > 0, 0, np.int32)

"""A small, spatially binned copy of a dataset, on which a fit's initial guesses are compared."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.signal import convolve
from scipy.sparse import csr_array

from .._blocks.block import Block
from .._blocks.weights import DenseWeights, SeparableWeights
from .._numerics.binning import bin_array
from .._numerics.pixel_mask import PixelMask
from .._numerics.spikes import bin_without_spikes
from .._preprocess.dataset import Dataset
from .._preprocess.noise.correlation import Correlation
from .._preprocess.noise.model import Noise
from .._typing import Array

# A copy with this many bins on the sky is searched in a fraction of a second.
MAX_BIN_COUNT = 2400
# A cube with many channels gets fewer bins, so that the copy has at most this many voxels.
MAX_VOXEL_COUNT = 2**19
# The limit on the bins is never below this, which still resolves a source.
MIN_BIN_COUNT = 256


@dataclass(frozen=True, eq=False)
class BinnedDataset:
    """A dataset's pixels, averaged in square bins."""

    block: Block  #: the binned data, scaled to unit noise
    noise: Noise  #: the noise of the bins
    side: int  #: side of a bin, in pixels

    def interpolate_to_pixels(self, images: Array, shape: tuple[int, ...]) -> Array:
        """Interpolate (fields, rows, columns) ``images`` of the bins with cubic splines.

        ``shape`` is that of the bounding box of the original pixels, and of each returned image.
        """
        for axis, size in enumerate(shape if self.side > 1 else (), 1):
            bins = np.arange(images.shape[axis])
            degree = min(len(bins) - 1, 3)
            boundary = "natural" if degree == 3 else None
            spline = make_interp_spline(bins, images, degree, bc_type=boundary, axis=axis)
            images = spline((np.arange(size) + 0.5) / self.side - 0.5)
        return np.array(images, order="C")


def bin_dataset(dataset: Dataset) -> BinnedDataset:
    """Average the fitted pixels of ``dataset`` in square bins, with inverse-variance weights."""
    noise = dataset.block_noise
    valid_channels = noise.valid_channels
    box_mask = noise.mask.box_mask
    max_bins = np.clip(MAX_VOXEL_COUNT // len(valid_channels), MIN_BIN_COUNT, MAX_BIN_COUNT)
    # Scattered sources leave most of their box empty, which adds little to the solver's cost.
    side = int(np.ceil(np.sqrt(max(box_mask.sum(), box_mask.size / 4) / max_bins)))
    footprint = bin_array(box_mask, (side, side), ufunc=np.logical_or)
    y, x = np.nonzero(box_mask)
    bin_indices = (np.cumsum(footprint) - 1).reshape(footprint.shape)[y // side, x // side]

    median_sigma = float(np.median(noise.sigma))
    bin_count = int(footprint.sum())
    scales = (median_sigma / noise.sigma).astype(np.float32)
    bin_weights = np.bincount(bin_indices, scales**2, bin_count)
    sums, missing_weights = np.zeros((2, bin_count, len(valid_channels)), np.float32)
    for bins, data, missing in dataset.blocks.map(_bin_block, indices=bin_indices, scales=scales):
        sums[bins] += data
        missing_weights[bins] += missing
    correlation_area = noise.correlation.compute_area(np.ones(side))
    data = np.ascontiguousarray(sums.T / np.sqrt(bin_weights * correlation_area), np.float32)
    data = bin_without_spikes(data, 1, strict=False)  # A spike would get a component of its own.
    weights = SeparableWeights(valid_channels, bin_count, noise.blank_weight)
    if missing_weights.any():
        W = (valid_channels[:, None] - missing_weights.T / bin_weights).clip(0)
        W = np.ascontiguousarray(W * valid_channels[:, None], np.float32)
        weights = DenseWeights(valid_channels, bin_count, noise.blank_weight, W)
    sigma = median_sigma * np.sqrt(correlation_area / bin_weights)
    block = Block(data, noise.channel_scale, sigma, weights)
    correlation = _bin_correlation(noise.correlation, side)
    noise = replace(noise, mask=PixelMask(footprint), sigma=sigma, correlation=correlation)
    return BinnedDataset(block, replace(noise, voxels=None), side)


def _bin_block(block: Block, indices: Array, scales: Array) -> tuple[Array, Array, Array | float]:
    """Sum the pixels of ``block``, times their ``scales``, in the bins that ``indices`` assigns.

    Returns
    -------
    bins : ndarray
        The indices of the bins to which the block contributes.
    sums : ndarray
        The (bins, channels) sums of the data.
    missing_weights : ndarray or float
        The weight that each sum lacks, compared with separable weights; 0 for a separable block.
    """
    bins, rows = np.unique(indices, return_inverse=True)
    matrix = csr_array((scales, (rows, np.arange(len(rows)))), (len(bins), len(rows)))
    data, W = block.pixel_major_arrays
    missing_weights = matrix.power(2) @ (block.weights.valid_channels - W) if len(W) else 0.0
    return bins, matrix @ data, missing_weights


def _bin_correlation(correlation: Correlation, side: int) -> Correlation:
    """Return the noise's ``correlation`` after averaging in square bins of ``side`` pixels."""
    if side == 1 or correlation.spatial.size == 1:
        return correlation
    overlap = 1 - np.abs(np.arange(1 - side, side)) / side
    spatial = convolve(correlation.spatial, np.outer(overlap, overlap))
    y, x = (size // 2 for size in spatial.shape)
    binned = spatial[y % side :: side, x % side :: side]
    return Correlation(correlation.spectral, binned / spatial[y, x])

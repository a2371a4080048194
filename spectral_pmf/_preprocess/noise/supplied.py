"""Conversion of the errors that the user supplies to a noise model."""

import numpy as np

from ..._blocks.chunk_reader import ChunkReader
from ..._blocks.chunks import Chunks, Resources
from ..._numerics.kernels import compile_kernel
from ..._numerics.pixel_mask import PixelMask
from ..._typing import Array
from .model import Noise


class SigmaReader(ChunkReader):
    """Per-voxel errors, converted to the sigmas ``factor * source**power`` as they are read."""

    def __init__(self, source: ChunkReader, factor: float = 1.0, power: float = 1.0) -> None:
        self.source, self.factor, self.power = source, factor, power
        self.shape, self.dtype, self.is_expensive = source.shape, source.dtype, source.is_expensive

    def read_matrix(self, rows: slice, pixels: Array | None = None) -> Array:
        """Return the (channels, pixels) sigmas of ``pixels`` in ``rows``."""
        return convert_to_sigma(self.source.read_matrix(rows, pixels), self.factor, self.power)


def convert_to_sigma(values: Array, factor: float = 1.0, power: float = 1.0) -> Array:
    """Return ``factor * values**power``, computed in place. Raise ValueError if any is negative."""
    if (minimum := np.fmin.reduce(values, axis=None)) < 0:
        raise ValueError(
            f"The noise has negative values, down to {minimum:.3g}. Errors are positive; mark "
            "missing data with NaN."
        )
    if power != 1:
        with np.errstate(divide="ignore"):
            values **= power
    if factor != 1:
        values *= factor
    return values


def make_supplied_noise(
    errors: Array | ChunkReader, pixels: Array, n_channels: int, resources: Resources
) -> Noise:
    """Factorize ``errors`` into a pixel term and a channel term, exactly if they are separable.

    Pixels and channels without a positive, finite error are excluded.

    Parameters
    ----------
    errors : ndarray or ChunkReader
        The sigma of each voxel, or a 3-D array that is constant along the channels or the pixels.
    pixels : ndarray
        The (rows, columns) mask of the pixels with data.
    n_channels : int
        The number of channels of the cube.
    resources : Resources
        The memory and the workers for reading per-voxel errors.
    """
    voxels = errors if isinstance(errors, ChunkReader) else None
    if isinstance(errors, ChunkReader):
        parts = list(Chunks(errors, resources).build_raw_blocks(pixels).map(_factorize_errors))
        sigma = np.concatenate([part[0] for part in parts])
        sums, counts = np.sum([part[1] for part in parts], axis=0)
        channel_sigma = np.where(sums > 0, counts, np.nan) / np.where(sums > 0, sums, 1)
    else:
        sigma = np.broadcast_to(errors[0] if len(errors) == 1 else 1.0, pixels.shape)[pixels]
        channel_sigma = errors[:, 0, 0] if len(errors) > 1 else np.ones(n_channels)
    channel_sigma = np.where((channel_sigma > 0) & (channel_sigma < np.inf), channel_sigma, np.nan)
    median = np.nanmedian(channel_sigma) if np.isfinite(channel_sigma).any() else np.nan
    sigma, channel_sigma = sigma * median, channel_sigma / median
    is_usable = (sigma > 0) & (sigma < np.inf)
    footprint = np.zeros_like(pixels)
    footprint[pixels] = is_usable
    line_free = np.zeros(n_channels, bool)
    return Noise(PixelMask(footprint), sigma[is_usable], channel_sigma, line_free, voxels=voxels)


@compile_kernel
def _factorize_errors(errors: Array) -> tuple[Array, Array]:
    """Reduce the (channels, pixels) ``errors``, which are overwritten, along both axes.

    Returns
    -------
    sigma : ndarray
        The harmonic mean error of each pixel.
    channel_sums : ndarray
        The (2, channels) sums of ``sigma / errors``, and numbers of valid errors.
    """
    m, n = errors.shape
    real = errors.dtype.type
    sigma = np.zeros(n, errors.dtype)
    counts = np.zeros(n, errors.dtype)
    channel_sums = np.zeros((2, m))
    for c in range(m):
        for i in range(n):
            inverse = real(1) / errors[c, i] if errors[c, i] > 0 else real(0)
            errors[c, i] = inverse
            sigma[i] += inverse
            counts[i] += real(inverse > 0)
    for i in range(n):
        sigma[i] = counts[i] / sigma[i] if counts[i] else 0
    for c in range(m):
        total = count = real(0)
        for i in range(n):
            total += errors[c, i] * sigma[i]
            count += real(errors[c, i] > 0)
        channel_sums[0, c], channel_sums[1, c] = total, count
    return sigma, channel_sums

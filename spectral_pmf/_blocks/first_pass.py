"""The first pass over a cube, which finds the valid pixels and channels, and a pixel sample."""

from typing import NamedTuple

import numpy as np

from .._numerics.kernels import compile_kernel
from .._numerics.sampling import draw_importance_sample
from .._typing import Array
from .chunks import Chunks

# A sample of this size determines the noise and the baseline, and fits in the CPU cache.
SAMPLE_VOXELS = 2**20
# On a large map the sample grows, so that each spectrum represents about this many pixels.
MAX_PIXELS_PER_SPECTRUM = 32
# Minimum and maximum number of spectra in the sample.
SAMPLE_SIZE_RANGE = 256, 4096


class FirstPass(NamedTuple):
    """The result of `run_first_pass`."""

    footprint: Array  #: (rows, columns) mask of the pixels with data
    valid_channels: Array  #: (channels,) mask of the channels with data
    importance: Array  #: (pixels,) power of each smoothed spectrum, relative to the maximum


def run_first_pass(chunks: Chunks, region: Array, zero_is_data: bool = False) -> FirstPass:
    """Find the pixels and channels with data within the (rows, columns) mask ``region``.

    A pixel or channel that contains only zeros is treated as blank, unless ``zero_is_data``.
    """
    pixel_masks, channel_masks, powers = zip(
        *chunks.build_raw_blocks(region).map(_scan_block, zero_is_data)
    )
    footprint = np.zeros(region.shape, bool)
    footprint[region] = np.concatenate(pixel_masks)
    importance = np.concatenate([power[mask] for power, mask in zip(powers, pixel_masks)])
    importance /= importance.max(initial=1e-300)
    return FirstPass(footprint, np.any(channel_masks, 0), importance.astype(np.float32))


class Sample(NamedTuple):
    """An importance sample of the pixels in the footprint."""

    data: Array  #: (channels, pixels) data, in the unit of the cube
    pixels: Array  #: (rows, columns) mask of the sampled pixels
    sampling_weights: (
        Array  #: (pixels,) number of footprint pixels that each sampled pixel represents
    )


def draw_sample(chunks: Chunks, summary: FirstPass) -> Sample:
    """Draw pixels according to the importance in ``summary``, and read them from ``chunks``.

    The seed is fixed, so that the noise estimate does not depend on the seed of the fit.
    """
    n_pixels = len(summary.importance)
    size = max(SAMPLE_VOXELS // len(summary.valid_channels), n_pixels // MAX_PIXELS_PER_SPECTRUM)
    size = int(np.clip(size, *SAMPLE_SIZE_RANGE))
    indices, weights = draw_importance_sample(summary.importance, size, np.random.default_rng(0))
    pixels = np.zeros(summary.footprint.shape, bool)
    pixels.flat[np.flatnonzero(summary.footprint)[indices]] = True
    return Sample(chunks.read_pixels(pixels), pixels, weights)


@compile_kernel
def _scan_block(data: Array, zero_is_data: bool) -> tuple[Array, Array, Array]:
    """Find the valid pixels and channels of the (channels, pixels) ``data``, and measure its power.

    A voxel is valid if it is finite and, unless ``zero_is_data``, not zero.

    Returns
    -------
    pixel_mask, channel_mask : ndarray
        Whether each pixel and each channel has a valid voxel.
    power : ndarray
        The sum of squares of each spectrum, after summing it in bins of up to 8 channels.
    """
    m, n = data.shape
    real = data.dtype.type
    pixel_counts = np.zeros(n, data.dtype)
    channel_counts = np.zeros(m, data.dtype)
    bin_sums = np.zeros(n, data.dtype)
    power = np.zeros(n)
    threshold = real(-1) if zero_is_data else real(0)
    channels_per_bin = max(1, min(8, m // 16))
    for c in range(m):
        count = real(0)
        for i in range(n):
            magnitude = abs(data[c, i])
            is_valid = (magnitude > threshold) & (magnitude < real(np.inf))
            bin_sums[i] += data[c, i] if is_valid else real(0)
            pixel_counts[i] += real(is_valid)
            count += real(is_valid)
        channel_counts[c] = count
        if c % channels_per_bin == channels_per_bin - 1 or c == m - 1:
            for i in range(n):
                power[i] += np.float64(bin_sums[i]) ** 2
                bin_sums[i] = 0
    return pixel_counts > 0, channel_counts > 0, power

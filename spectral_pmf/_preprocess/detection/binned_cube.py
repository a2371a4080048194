"""A binned copy of the whole cube, which fits in memory however large the cube is."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._blocks.block import Block
from ..._blocks.runners import Blocks
from ..._numerics.binning import bin_array
from ..._numerics.spikes import bin_without_spikes
from ..._typing import Array
from ..noise.model import NOISE_FREE_METHOD
from .binning import Binning
from .matched_filter import (
    NOISE_MODEL_MARGIN,
    FilterNoise,
    FilterResponse,
    compute_threshold,
    filter_spectra,
)

# A source that its bin dilutes is a narrow line in a few pixels, which this many filters find.
PIXEL_FILTER_COUNT = 3


@dataclass(frozen=True, eq=False)
class BinnedCube:
    """Sums in bins of the data, divided by the pixel's and the channel's sigma."""

    binning: Binning
    filter_noise: FilterNoise
    threshold: float  #: of the detection, as a signal-to-noise ratio
    values: Array  #: (channels, rows, columns)
    whitened: Array  #: sums of the data over each voxel's own sigma; `values`, if that is the same
    valid_fraction: Array | np.float32  #: the fraction of each bin that is not blank
    counts: Array  #: (rows, columns) the number of fitted pixels in each bin
    pixel_sigma: Array  #: (rows, columns) their harmonic mean sigma
    channel_sigma: Array  #: (channels,) the harmonic mean relative sigma of each bin's channels
    pixel_response: FilterResponse  #: the extremes over each bin's single pixels


class _BinnedBlock(NamedTuple):
    """The contribution of one block to the arrays of `BinnedCube`."""

    first_row: int  #: of the bins
    whitened: Array
    values: Array | None  #: None if equal to `whitened`
    blank_counts: Array | None  #: None if the block has no blanks
    response: FilterResponse


def bin_cube(
    blocks: Blocks, filter_noise: FilterNoise, false_alarm_rate: float, robust: bool
) -> BinnedCube:
    """Bin ``blocks`` as ``filter_noise.binning`` says, and search their pixels, in one pass.

    ``false_alarm_rate`` sets the threshold. ``robust`` omits features one channel or pixel wide.
    """
    noise, binning = filter_noise.noise, filter_noise.binning
    footprint = noise.mask.footprint
    counts = binning.bin_pixels(footprint.astype(np.float32))
    channel_counts = binning.bin_channels(noise.valid_channels.astype(np.float32))
    threshold = compute_threshold(noise, binning, false_alarm_rate)
    rms = NOISE_MODEL_MARGIN * filter_noise.predict_rms(np.ones(1))
    rms = rms[: PIXEL_FILTER_COUNT if binning.pixels_per_side > 1 else 0]
    despike = robust or noise.method != NOISE_FREE_METHOD
    binner = _BlockBinner(binning, footprint.shape[1], rms, threshold, robust, despike)

    whitened = values = np.zeros((len(channel_counts), *counts.shape), np.float32)
    blank_counts = None
    response = FilterResponse(np.zeros(whitened.shape, np.int16), np.zeros(counts.shape, np.int16))
    for part in blocks.map(binner.bin_block, pixel_indices=np.flatnonzero(footprint)):
        rows = slice(part.first_row, part.first_row + part.whitened.shape[1])
        if part.values is not None and values is whitened:
            values = whitened.copy()
        if values is not whitened:
            values[:, rows] += part.whitened if part.values is None else part.values
        whitened[:, rows] += part.whitened
        if part.blank_counts is not None and not noise.masked_to_signal:
            blank_counts = np.zeros_like(whitened) if blank_counts is None else blank_counts
            blank_counts[:, rows] += part.blank_counts
        for extremes, block_extremes in zip(response, part.response):
            np.maximum(extremes[..., rows, :], block_extremes, out=extremes[..., rows, :])

    valid_fraction: Array | np.float32 = np.float32(1)
    if blank_counts is not None:
        valid_fraction = 1 - blank_counts / (channel_counts[:, None, None] * counts).clip(1)
    inverse_sigma = np.zeros(footprint.shape)
    inverse_sigma[footprint] = 1 / noise.sigma
    return BinnedCube(
        binning,
        filter_noise,
        threshold,
        values=values,
        whitened=whitened,
        valid_fraction=valid_fraction,
        counts=counts,
        pixel_sigma=counts / binning.bin_pixels(inverse_sigma).clip(1e-300),
        channel_sigma=channel_counts / binning.bin_channels(noise.channel_scale).clip(1e-30),
        pixel_response=response,
    )


class _BlockBinner(NamedTuple):
    """The parameters with which each block is binned; it can be sent to a worker."""

    binning: Binning
    column_count: int  #: of the map
    rms: Array  #: of each spectral filter with which single pixels are searched
    threshold: float
    robust: bool
    despike: bool  #: False if an isolated voxel is signal, as in a noise-free cube

    def bin_block(self, block: Block, pixel_indices: Array) -> _BinnedBlock:
        """Search each spectrum of ``block``, and bin them; ``pixel_indices`` are flat."""
        first_row, last_row = pixel_indices[[0, -1]] // self.column_count
        bin_size, side = self.binning

        def bin_sky(spectra: Array, ufunc: np.ufunc = np.add) -> Array:
            pixel_count = (last_row + 1 - first_row) * self.column_count
            if len(pixel_indices) < pixel_count:
                padded = np.zeros((len(spectra), pixel_count), spectra.dtype)
                padded[:, pixel_indices - first_row * self.column_count] = spectra
                spectra = padded
            images = spectra.reshape(len(spectra), -1, self.column_count)
            return bin_array(images, (1, side, side), (0, first_row, 0), ufunc)

        def bin_channels(voxels: Array) -> Array:
            voxels = voxels.astype(np.float32, copy=False)
            if not self.despike:
                return bin_array(voxels, (bin_size,))
            return bin_without_spikes(voxels, bin_size, self.robust)

        whitened = bin_channels(block.whiten_data())
        scales = np.ones(len(pixel_indices), np.float32)
        snr = filter_spectra(whitened, scales, self.rms, self.threshold)[0]
        troughs = bin_sky(-snr.min(0)[None], np.maximum)[0]
        response = FilterResponse(bin_sky(snr, np.maximum), troughs)
        values = None if block.has_uniform_weights else bin_sky(bin_channels(block.get_values()))
        blank_counts = None
        if not block.is_separable:
            is_blank = (block.get_data_weights() == 0) & block.weights.valid_channels[:, None]
            blank_counts = bin_sky(bin_channels(is_blank))
        return _BinnedBlock(first_row // side, bin_sky(whitened), values, blank_counts, response)

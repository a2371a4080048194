"""A bank of matched filters, which gives each bin of a cube its highest signal-to-noise ratio.

The filters are triangles whose widths double along the spectral axis and on the sky, in every
combination (the a trous algorithm). None is decimated, so a mirrored or shifted cube gives the same
result. Whatever one filter detects, of either sign, is zeroed before the next, so that a bright
source or an absorber does not spread over the sky around it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..._blocks.baseline import Baseline
from ..._numerics.footprint import crop_footprint
from ..._numerics.kernels import compile_kernel
from ..._typing import Array
from ..noise.model import Noise
from .binning import Binning

# The expected number of false sources in a cube of Gaussian noise.
DEFAULT_FALSE_ALARM_RATE = 0.01
# In simulated noise the bank makes 2 to 7 independent trials for each bin, once the bin count is
# divided by the square root of the number of bins that share their noise.
TRIALS_PER_BIN = 8
# The noise model of a small cube predicts a filter's rms to about this factor.
NOISE_MODEL_MARGIN = 1.08
# However much of a real cube is averaged, its baseline has an error in this range, in sigma.
BASELINE_ERROR_RANGE_SIGMA = 0.005, 0.03
# The widest spectral step, as a fraction of the channels; it matches a line that fills half.
MAX_STEP_FRACTION = 1 / 6
# The rms of each filter is measured in this many spectra, or in this fraction of them if more.
MIN_RMS_SPECTRA = 256
RMS_SPECTRA_FRACTION = 1 / 4
# Fewer independent negative outputs than this do not bound the rms.
MIN_NEGATIVE_SAMPLES = 10
# The signal-to-noise ratio is stored as int16, in these steps.
STEPS_PER_SIGMA = 64
# This many spectra are filtered together, so that they stay in the processor's cache.
TILE_SPECTRA = 128


class FilterResponse(NamedTuple):
    """The extreme signal-to-noise ratios over a bank of filters, in `STEPS_PER_SIGMA`."""

    peaks: Array  #: (channels, rows, columns) the highest ratio of each bin
    troughs: Array  #: (rows, columns) the magnitude of the most negative ratio of each spectrum


def compute_threshold(noise: Noise, binning: Binning, false_alarm_rate: float) -> float:
    """Return the ratio that ``noise``, searched in ``binning``, exceeds so many times per cube."""
    bin_sizes = np.array([binning.channels_per_bin, binning.pixels_per_side**2])
    correlated_bins = ([noise.correlation.length, noise.correlation.area] / bin_sizes).clip(1)
    bin_count = noise.n_voxels / bin_sizes.prod()
    trial_count = TRIALS_PER_BIN * max(bin_count / np.sqrt(correlated_bins.prod()), 1)
    return float(-ndtri(min(false_alarm_rate / trial_count, 0.5)))


@dataclass(frozen=True, eq=False)
class FilterNoise:
    """The rms of each filter, as the noise model and the baseline's error predict it."""

    noise: Noise
    baseline: Baseline
    binning: Binning

    def predict_rms(self, kernel: Array, offset: float = 0.0) -> Array:
        """Return the rms of each spectral filter, for one pixel's worth of weight.

        ``kernel`` has the weights of the pixels along each sky axis. ``offset`` is the mean that
        all channels have in common, in sigma.
        """
        pixel_count = min(kernel.sum() ** 2, len(self.noise.sigma))
        power = (kernel @ kernel / kernel.sum()) ** 2
        overhang = max(len(kernel) - self._map_extent, 0) // 2
        area = self.noise.correlation.compute_area(kernel[overhang : len(kernel) - overhang])
        error = np.clip(abs(offset), *BASELINE_ERROR_RANGE_SIGMA) * self.binning.channels_per_bin
        return np.sqrt(self._variances * power * area + pixel_count * error**2).astype(np.float32)

    @cached_property
    def spectral_kernels(self) -> list[Array]:
        """The weights of the channels in each spectral filter."""
        bin_size = self.binning.channels_per_bin
        steps = _list_steps(MAX_STEP_FRACTION * len(self.noise.valid_channels) / bin_size)
        return [make_triangle(level).repeat(bin_size) for level in range(len(steps) + 1)]

    @cached_property
    def _map_extent(self) -> int:
        """The longer side of the fitted pixels' bounding box."""
        return max(crop_footprint(self.noise.mask.footprint).shape)

    @cached_property
    def _variances(self) -> Array:
        """The variance of each spectral filter in one pixel of unit noise."""
        correlation = self.noise.correlation
        variances = np.array([k @ k * correlation.compute_length(k) for k in self.spectral_kernels])
        # The error of a fitted baseline is the same in all the channels of a filter.
        leverage = np.quantile(self.baseline.leverage[self.noise.valid_channels], 0.9)
        return variances + leverage * correlation.length * self.binning.channels_per_bin**2


def apply_filter_bank(
    sums: Array, counts: Array, filter_noise: FilterNoise, threshold: float
) -> FilterResponse:
    """Filter the (channels, rows, columns) ``sums``, each of ``counts`` pixels of unit noise.

    Ratios beyond ``threshold`` are zeroed before the next wider filter.
    """
    bin_size, side = filter_noise.binning
    offset = float(np.median(sums.sum((1, 2))) / (bin_size * counts.sum()))
    sample = np.flatnonzero(counts)
    sample_size = max(MIN_RMS_SPECTRA, int(RMS_SPECTRA_FRACTION * len(sample)))
    sample = sample[:: -(-len(sample) // sample_size)]
    peaks = snr = np.zeros(sums.shape, np.int16)
    troughs = np.zeros(counts.shape, np.int16)
    weights = counts[None]
    is_detected = np.zeros(sums.shape, bool)
    for level, step in enumerate([0, *_list_steps(max(counts.shape) - 1)]):
        if step:
            is_detected |= np.abs(snr) >= int(STEPS_PER_SIGMA * threshold)
            sums = smooth_sky(sums, is_detected, step)
            weights = smooth_sky(weights, np.zeros(weights.shape, bool), step)
        spectra = sums.reshape(len(sums), -1)
        scales = weights.ravel().clip(1e-6) ** -0.5
        kernel = make_triangle(level).repeat(side)
        rms = filter_noise.predict_rms(kernel, offset)
        moments = filter_spectra(spectra.take(sample, 1), scales[sample], rms, threshold)[1]
        rms *= _calibrate_rms(filter_noise, kernel, len(sample), *moments)
        snr = filter_spectra(spectra, scales, rms, threshold)[0].reshape(sums.shape)
        peaks = np.maximum(peaks, snr)
        troughs = np.maximum(troughs, -snr.min(0))
    return FilterResponse(peaks, troughs)


def _calibrate_rms(
    filter_noise: FilterNoise, kernel: Array, sample_size: int, power: Array, fraction: Array
) -> Array:
    """Return the factor by which the predicted rms of each spectral filter is corrected.

    Emission is positive, so the noise is measured in the negative outputs of ``sample_size``
    spectra, filtered on the sky with ``kernel``. ``power`` is their sum of squares and ``fraction``
    their number, both over the number of all outputs. The prediction stands, with its margin,
    unless the measurement is higher, or is precise enough to be surely lower.
    """
    noise = filter_noise.noise
    measured = np.sqrt(2 * power)
    spatial_area = (kernel.sum() ** 2 / (kernel @ kernel)) ** 2 + noise.correlation.area
    lengths = np.array([k.sum() ** 2 / (k @ k) for k in filter_noise.spectral_kernels])
    sample_counts = min(sample_size, len(noise.sigma) / spatial_area) * noise.shape[1]
    sample_counts /= lengths + noise.correlation.length - 1
    # Faint emission lowers the power and the fraction alike, so their ratio bounds the noise.
    upper_bound = measured / (2 * fraction).clip(1e-9, 1) * (1 + 2 / np.sqrt(sample_counts))
    upper_bound[fraction * sample_counts < MIN_NEGATIVE_SAMPLES] = np.inf
    return np.minimum(NOISE_MODEL_MARGIN * measured.clip(1), upper_bound).astype(np.float32)


def make_triangle(level: int) -> Array:
    """Return the triangle of unit area that ``level`` smoothings with doubling steps give."""
    half_width = 2**level
    return (half_width - np.abs(np.arange(1 - half_width, half_width))) / half_width**2


def _list_steps(max_step: float) -> list[int]:
    """Return the powers of two up to ``max_step``."""
    return [2**level for level in range(int(max_step).bit_length())]


@compile_kernel
def smooth_sky(images: Array, is_excluded: Array, step: int) -> Array:
    """Convolve each image with (1/4, 1/2, 1/4) at a spacing of ``step``, along both axes.

    Elements that are True in ``is_excluded`` count as zero, and so do those beyond the edges.
    """
    m, ny, nx = images.shape
    half = np.float32(0.5)
    quarter = np.float32(0.25)
    shift = np.uint64(step)
    out = np.empty_like(images)
    row = np.zeros(nx + 2 * step, np.float32)
    plane = np.zeros((ny + 2 * step, nx), np.float32)
    for c in range(m):
        for y in range(ny):
            for x in range(np.uint64(nx)):
                row[x + shift] = np.float32(0) if is_excluded[c, y, x] else images[c, y, x]
            for x in range(np.uint64(nx)):
                neighbours = row[x] + row[x + shift + shift]
                plane[y + step, x] = half * row[x + shift] + quarter * neighbours
        for y in range(ny):
            for x in range(np.uint64(nx)):
                neighbours = plane[y, x] + plane[y + 2 * step, x]
                out[c, y, x] = half * plane[y + step, x] + quarter * neighbours
    return out


@compile_kernel
def filter_spectra(sums: Array, scales: Array, rms: Array, threshold: float) -> tuple[Array, Array]:
    """Apply the spectral filters to the (channels, spectra) ``sums`` times ``scales``.

    Returns
    -------
    snr : (channels, spectra) int16 array
        The output over ``rms`` that is largest in magnitude, in `STEPS_PER_SIGMA`.
    moments : (2, filters) array
        The sum of squares of the negative ratios, clipped at ``threshold``, and their number, both
        over the number of all ratios.
    """
    m, n = sums.shape
    real = np.float32
    limit = real(threshold)
    snr = np.zeros((m, n), np.int16)
    moments = np.zeros((2, len(rms)))
    # The last row of each stays zero, and stands for the channels beyond the band.
    current = np.zeros((m + 1, TILE_SPECTRA), real)
    wider = np.zeros((m + 1, TILE_SPECTRA), real)
    extremes = np.empty((m, TILE_SPECTRA), real)
    for start in range(0, n if len(rms) else 0, TILE_SPECTRA):
        first = np.uint64(start)
        width = np.uint64(min(TILE_SPECTRA, n - start))
        for c in range(m):
            for i in range(width):
                current[c, i] = sums[c, first + i] * scales[first + i]
                extremes[c, i] = 0
        for level in range(len(rms)):
            inverse = real(1) / rms[level]
            step = (1 << level) // 2
            power = count = real(0)
            for c in range(m):
                before = c - step if c >= step else m
                after = min(c + step, m)
                for i in range(width):
                    neighbours = current[before, i] + current[after, i]
                    value = real(0.5) * current[c, i] + real(0.25) * neighbours
                    ratio = value * inverse
                    negative = min(max(ratio, -limit), real(0))
                    power += negative * negative
                    count += real(ratio < 0)
                    extremes[c, i] = ratio if abs(ratio) > abs(extremes[c, i]) else extremes[c, i]
                    wider[c, i] = real(0) if abs(ratio) > limit else value
            moments[0, level] += power / (m * n)
            moments[1, level] += count / (m * n)
            current, wider = wider, current
        for c in range(m):
            for i in range(width):
                steps = extremes[c, i] * real(STEPS_PER_SIGMA)
                snr[c, first + i] = np.int32(min(max(steps, real(-32767)), real(32767)))
    return snr, moments

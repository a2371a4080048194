"""Selection of the method that measures the noise, from a sample of the spectra.

The resulting `NoisePlan` says which channels to use, which signal to project out of them, and how
the noise varies between channels. ``beam_count`` is the number of spectra with independent noise.
"""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ..._numerics.linear import orthonormalize_columns
from ..._numerics.spikes import interpolate_spikes
from ..._typing import Array
from ...exceptions import NoiseEstimationError
from .channels import (
    compute_binned_power,
    estimate_noise_excess,
    find_line_free_channels,
    has_enough_channels,
    select_faint_pixels,
)
from .correlation import measure_spectral_correlation
from .pooling import smooth_variance
from .subspace import Subspace, fit_line_subspace, fit_signal_subspace

# With fewer channels than this, noise cannot be distinguished from signal.
MIN_CHANNEL_COUNT = 5
# With fewer channels than this, line-free spectra are sought instead of line-free channels.
NARROW_BAND_CHANNELS = 12
# Fewer spectra than this determine neither their common signal nor their noise.
MIN_SPECTRUM_COUNT = 16
# The low-rank residual of a spectrum is unreliable if more than this fraction of it is blank.
MAX_BLANK_FRACTION = 0.2
# A line-free channel is used if it has this fraction of the valid pixels of the best channel.
MIN_COVERAGE_FRACTION = 0.2
# A residual measures the noise of a channel only if it retains this fraction of the variance.
MIN_RETAINED_FRACTION = 0.4
# If the residual rms varies between pixels by more than this ratio, they are rescaled and refitted.
MAX_RMS_RATIO = 2.25
# The channel noise and the signal subspace converge within this many iterations.
MAX_ITERATIONS = 3


class Method(StrEnum):
    """The data in which the noise is measured, in order of preference. Files store the values."""

    EMPTY = "empty spectra"
    LINE_FREE = "line-free channels"
    RESIDUALS = "low-rank residuals"
    DIFFERENCES = "channel differences"


class NoisePlan(NamedTuple):
    """The parameters with which the noise of any pixel is measured."""

    method: Method
    channels: Array  #: indices of the channels that are used
    channel_sigma: Array  #: (channels,) relative noise; NaN in a channel without data
    signal: Subspace  #: the signal to project out of `channels`
    scale: float = 1.0  #: typical magnitude of the data; keeps squares within single precision

    @property
    def line_free(self) -> Array:
        """The (channels,) mask of the line-free channels; empty for the other methods."""
        mask = np.zeros(len(self.channel_sigma), bool)
        mask[self.channels] = self.method is Method.LINE_FREE
        return mask


class _ScaledSample(NamedTuple):
    """A sample divided by initial estimates of the noise of each pixel and channel."""

    Z: Array  #: (channels, pixels) data, with spikes and blanks interpolated
    is_valid: Array  #: (channels, pixels) mask of the voxels that are not blank
    channel_sigma: Array  #: (channels,) initial estimate of the relative noise
    power: Array  #: (pixels,) see `compute_binned_power`
    beam_count: float


def make_plan(
    sample: Array, valid: Array, beam_count: float, line_free: Array | None, lines: Array | None
) -> NoisePlan:
    """Choose how to measure the noise, or raise `NoiseEstimationError` if no method applies.

    Parameters
    ----------
    sample : ndarray
        The (channels, pixels) data.
    valid : ndarray
        The (channels,) mask of the channels with data.
    beam_count : float
        The number of independent pixels in the map.
    line_free, lines : ndarray or None
        The (channels,) masks of the user's line-free channels, and of the known emission.
    """
    data, scale = _normalize_sample(sample, valid)
    scaled = _scale_to_unit_noise(data, beam_count)
    Z, is_valid, _, power, beam_count = scaled
    coverage = is_valid.mean(1)
    is_complete = is_valid.mean(0) >= 1 - MAX_BLANK_FRACTION
    mask = find_line_free_channels(Z, power, beam_count) if line_free is None else line_free[valid]
    mask = mask & (coverage > MIN_COVERAGE_FRACTION * coverage.max())
    mask = mask if lines is None else mask & ~lines[valid]
    is_empty = np.nansum(data, 0) < 0
    if line_free is not None:
        if mask.sum() < 2:
            raise make_estimation_error(
                "the line_free ranges hold fewer than two channels with data"
            )
        plan = _from_line_free_channels(scaled, mask, np.zeros_like(is_complete))
    elif len(Z) < NARROW_BAND_CHANNELS and is_empty.mean() * beam_count >= MIN_SPECTRUM_COUNT:
        plan = _from_empty_spectra(data, is_empty, is_empty.mean() * beam_count)
    elif has_enough_channels(mask):
        plan = _from_line_free_channels(scaled, mask, is_complete)
    elif is_complete.sum() >= min(MIN_SPECTRUM_COUNT, Z.shape[1]):
        plan = _from_residuals(scaled, is_complete)
    else:
        signal = Subspace.create_empty(len(Z), np.ones(1))
        plan = NoisePlan(Method.DIFFERENCES, np.arange(len(Z)), np.ones(len(Z)), signal)
    # So far the plan refers to the valid channels only.
    channel_sigma = np.full(len(valid), np.nan)
    channel_sigma[valid] = plan.channel_sigma / np.median(plan.channel_sigma)
    channels = np.flatnonzero(valid)[plan.channels]
    return NoisePlan(plan.method, channels, channel_sigma, plan.signal, scale)


def compute_sample_stride(sample: Array) -> int:
    """Return the stride that thins the (channels, pixels) ``sample`` to what the noise needs."""
    return -(-sample.shape[1] // int(np.clip(2**17 // len(sample), 128, 1024)))


def make_estimation_error(cause: str) -> NoiseEstimationError:
    """Return the exception that reports ``cause`` and asks for the noise to be supplied."""
    advice = "Supply it, as in noise=0.1 * cube.unit."
    return NoiseEstimationError(f"The noise cannot be estimated: {cause}. {advice}")


def _normalize_sample(sample: Array, valid_channels: Array) -> tuple[Array, float]:
    """Return the thinned ``valid_channels`` of ``sample`` over their median magnitude, and that."""
    if valid_channels.sum() < MIN_CHANNEL_COUNT:
        raise make_estimation_error(f"only {valid_channels.sum()} channels hold data")
    data = sample[:, :: compute_sample_stride(sample)][valid_channels]
    magnitudes = np.abs(data[:: max(1, len(data) // 16)])
    magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < np.inf)]
    scale = float(np.median(magnitudes)) if len(magnitudes) else 1.0
    with np.errstate(over="ignore"):
        data = np.ascontiguousarray(data / scale, np.float32)
    data[np.isinf(data)] = np.nan
    return data, scale


def _scale_to_unit_noise(data: Array, beam_count: float) -> _ScaledSample:
    """Divide the (channels, pixels) ``data`` by the noise that their second differences imply."""
    despiked, sigma = interpolate_spikes(data)
    if not (has_noise := sigma > 0).any():
        raise make_estimation_error("no spectrum has three neighbouring channels that scatter")
    data, Z = (np.compress(has_noise, part, axis=1) / sigma[has_noise] for part in (data, despiked))
    beam_count = max(1.0, min(beam_count, Z.shape[1]))
    faint_pixels = select_faint_pixels(compute_binned_power(Z))
    excess = estimate_noise_excess(data[:, faint_pixels], beam_count / 2)
    is_valid = np.isfinite(data)
    if (excess > 1).any():  # Restore the values of noisy channels, which were taken for spikes.
        Z = np.where(is_valid & (excess > 1)[:, None], data, Z) / excess[:, None]
    return _ScaledSample(Z, is_valid, excess, compute_binned_power(Z), beam_count)


def _measure_channel_sigma(noise: Array, valid: Array, retained: Array, beam_count: float) -> Array:
    """Return the noise of each channel relative to the median, smoothed along the spectral axis.

    ``noise`` is a (channels, pixels) residual with the mask ``valid``. It holds the (channels,)
    fraction ``retained`` of the noise variance.
    """
    is_usable = retained > MIN_RETAINED_FRACTION
    magnitudes = np.abs(noise) * valid
    halves = slice(noise.shape[1] // 2), slice(noise.shape[1] // 2, None)
    counts = np.stack([valid[:, half].sum(1, np.float32) for half in halves]) * is_usable
    sums = np.stack([magnitudes[:, half].sum(1) for half in halves])
    squares = sums**2 / np.maximum(counts, 1) / retained.clip(MIN_RETAINED_FRACTION) * is_usable
    if noise.shape[1] < 2 or not squares.any():
        return np.ones(len(noise), np.float32)
    # The halves of a small map have correlated noise, so they would agree on its fluctuations.
    min_dispersion = 3 * noise.shape[1] / beam_count
    sigma = np.sqrt(smooth_variance(squares[:, None], counts[:, None], min_dispersion)[0])
    return (sigma / np.median(sigma)).astype(np.float32)


def _from_empty_spectra(data: Array, is_empty: Array, beam_count: float) -> NoisePlan:
    """Plan to use the spectra with a negative sum, which ``is_empty`` marks in ``data``.

    Noise is symmetric and emission is positive, so they have its variance and its correlation.
    """
    is_valid = np.isfinite(data[:, is_empty])
    data = np.nan_to_num(data)
    noise = data[:, is_empty]
    sigma = _measure_channel_sigma(noise, is_valid, np.ones(len(data)), beam_count)
    spectral = measure_spectral_correlation(noise / sigma[:, None], is_valid, beam_count)
    # The selection and faint emission give them a common mean, which would correlate the pixels.
    basis = orthonormalize_columns(np.stack([noise.sum(1), data.sum(1)], axis=1) / sigma[:, None])
    signal = Subspace(basis, np.ones(len(data)), spectral)
    return NoisePlan(Method.EMPTY, np.arange(len(data)), sigma, signal)


def _from_line_free_channels(sample: _ScaledSample, line_free: Array, pixels: Array) -> NoisePlan:
    """Plan to use the channels of ``sample`` in the mask ``line_free``.

    The noise of the other channels is measured in the low-rank residuals of the fainter half of
    the mask ``pixels``. If that is empty, it is interpolated.
    """
    Z, is_valid, initial_sigma, power, beam_count = sample
    is_used = is_valid & line_free[:, None]
    noise = Z * is_used
    rms = np.sqrt(np.einsum("ci,ci->i", noise, noise) / np.maximum(is_used.sum(0), 1))
    rms = np.where(rms > 0, rms, 1).astype(np.float32)
    noise /= rms
    is_typical = initial_sigma[:, None] == 1
    spectral = measure_spectral_correlation(noise * is_typical, is_used & is_typical, beam_count)
    retained, has_line = line_free * 1.0, ~line_free
    if pixels.any() and has_line.sum() > 2:
        faint_pixels = np.flatnonzero(pixels)[select_faint_pixels(power[pixels])]
        beam_count *= max(len(faint_pixels) / len(rms), 0.5)
        noise, is_valid = noise[:, faint_pixels], is_valid[:, faint_pixels]
        line_data = Z[has_line][:, faint_pixels] / rms[faint_pixels]
        signal = fit_line_subspace(line_data, spectral, beam_count)
        noise[has_line], retained[has_line] = signal.project_out(line_data), signal.retained
    sigma = _measure_channel_sigma(noise * initial_sigma[:, None], is_valid, retained, beam_count)
    signal = Subspace.create_empty(int(line_free.sum()), spectral)
    return NoisePlan(Method.LINE_FREE, np.flatnonzero(line_free), sigma, signal)


def _from_residuals(sample: _ScaledSample, pixels: Array) -> NoisePlan:
    """Plan to use low-rank residuals, given the mask ``pixels`` of the nearly complete spectra.

    The signal subspace is refitted until the residual has a uniform noise level.
    """
    Z, sigma = sample.Z[:, pixels], sample.channel_sigma
    beam_count = max(1.0, sample.beam_count * pixels.mean())
    faint_pixels = select_faint_pixels(sample.power[pixels])
    is_valid = sample.is_valid[:, pixels][:, faint_pixels]
    signal = fit_signal_subspace(Z, beam_count)
    for _ in range(MAX_ITERATIONS):
        residual = signal.project_out(Z)
        rms = np.sqrt(np.einsum("ci,ci->i", residual, residual)).clip(1e-30)
        low, high = np.percentile(rms, [10, 90])
        is_uniform = not high > MAX_RMS_RATIO * low
        rms = np.ones_like(rms) if is_uniform else rms.clip(low) / np.median(rms)
        noise = (residual / rms)[:, faint_pixels] * sigma[:, None]
        update = _measure_channel_sigma(noise, is_valid, signal.retained, beam_count / 2)
        is_usable = signal.retained > MIN_RETAINED_FRACTION
        update = np.where(is_usable, update, np.maximum(update, sample.channel_sigma))
        if np.ptp(update / sigma) < 0.1 and is_uniform:
            break
        Z, sigma = Z / rms / (update / sigma)[:, None], update
        signal = fit_signal_subspace(Z, beam_count)
    return NoisePlan(Method.RESIDUALS, np.arange(len(Z)), sigma, signal)

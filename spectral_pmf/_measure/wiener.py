"""Wavelet-domain Wiener filtering of a cube, guided by a model of its lines.

The model and its residual are split into wavelet subbands, separately on the sky and along the
spectral axis. In each subband, the residual is added to the model with the Wiener gain: the
fraction of its local power that is not noise. A model has noise of its own, so where a line is
bright, that estimate is averaged with the data, filtered with the gains that the estimate implies.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from .._numerics.filters import compute_local_power, extract_spatial_detail, extract_spectral_detail
from .._numerics.kernels import compile_kernel
from .._preprocess.noise.correlation import Correlation
from .._typing import Array

# Number of dyadic scales on the sky. All wider scales form one subband, which has little noise.
SKY_LEVELS = 2
# Number of dyadic scales along the spectral axis.
SPECTRAL_LEVELS = 3
# A subband's local power is averaged over this many independent values along each axis.
WINDOW_SAMPLES = 3
# So few values give a power only to about this factor, by which a residual must exceed the noise.
NOISE_POWER_MARGIN = 1.4
# Weight of the filtered data at a line's peak. The optimum on real cubes is broad about this value.
DATA_WEIGHT = 0.6
# That weight tapers below this fraction of the peak, since noise in the wings spoils the moments.
WING_PEAK_FRACTION = 0.3
# The noise power in each subband is summed over this many frequencies along each axis.
FREQUENCY_COUNT = 64


class WienerFilter(NamedTuple):
    """A Wiener filter for noise of unit variance and a given correlation."""

    #: For each subband, in the order of `_split_subbands`: the variance of the noise, and the size
    #: of the window for the local power, in channels and in pixels.
    subbands: list[tuple[float, int, int]]
    fitted_noise: float  #: Fraction of the noise power that the model has absorbed.

    @classmethod
    def from_correlation(cls, correlation: Correlation, fitted_noise: float) -> WienerFilter:
        """Design the filter for noise with ``correlation``, and the fraction ``fitted_noise``."""
        spatial = _describe_subbands(
            correlation.compute_spatial_power(2 * (FREQUENCY_COUNT,)), SKY_LEVELS
        )
        spectral = _describe_subbands(
            correlation.compute_spectral_power(FREQUENCY_COUNT), SPECTRAL_LEVELS
        )
        pairs = product(spatial, spectral)
        return cls([(a * b, length, side) for (a, side), (b, length) in pairs], fitted_noise)

    @property
    def margins(self) -> tuple[int, int]:
        """The numbers of channels and of pixels, on each side, that affect a voxel's estimate."""
        _, length, side = (int(max(column)) for column in zip(*self.subbands))
        return 2**SPECTRAL_LEVELS + length // 2 + length // 4, 2**SKY_LEVELS + side // 2 + side // 4

    def estimate(self, model: Array, residual: Array, box: tuple[slice, ...], mask: Array) -> Array:
        """Return the denoised ``box`` of a cube, given a ``model`` and its ``residual``.

        All three are (channels, rows, columns), in units of the noise. Both inputs are overwritten.
        They must be in C order, since the kernels write to flat views of them. ``mask`` marks the
        emission in ``box``, within which the peak of each spectrum is measured.
        """
        estimate, filtered, power = np.zeros_like(model), np.zeros_like(model), np.empty_like(model)
        details = zip(self.subbands, _split_subbands(model), _split_subbands(residual))
        for (variance, length, side), signal, noise in details:
            noise_power = NOISE_POWER_MARGIN * variance
            if fitted_power := self.fitted_noise * noise_power:
                # Return to the residual the noise that the model has absorbed.
                compute_local_power(signal, length, side, power)
                absorbed = signal * (fitted_power / np.maximum(power, fitted_power))
                signal -= absorbed
                noise += absorbed
            compute_local_power(noise, length, side, power)
            _shrink_residual(signal.ravel(), noise.ravel(), power.ravel(), noise_power)
            estimate += signal
            compute_local_power(signal, length // 2 | 1, side // 2 | 1, power)
            _add_filtered(filtered.ravel(), signal.ravel(), noise.ravel(), power.ravel(), variance)
        estimate, filtered = estimate[box], filtered[box]
        peaks = estimate.max(0, where=mask, initial=0)
        taper = estimate / (WING_PEAK_FRACTION * peaks).clip(1e-20)
        estimate += DATA_WEIGHT * taper.clip(0, 1) * (filtered - estimate)
        # Lines are positive, and a faint spectrum of both signs would have unbounded moments.
        return np.maximum(estimate, 0, out=estimate)


@compile_kernel
def _shrink_residual(model: Array, residual: Array, power: Array, noise_power: float) -> None:
    """Move the fraction ``max(0, 1 - noise_power / power)`` of ``residual`` to ``model``, in place.

    The arrays are flat, and ``power`` is the local power of ``residual``.
    """
    floor = np.float32(noise_power)
    for i in range(len(power)):
        noise = residual[i] * floor / max(power[i], floor)
        model[i] += residual[i] - noise
        residual[i] = noise


@compile_kernel
def _add_filtered(total: Array, signal: Array, noise: Array, power: Array, variance: float) -> None:
    """Add the data ``signal + noise`` to ``total``, with the gain ``power / (power + variance)``.

    The arrays are flat, and ``power`` is the local power of ``signal``.
    """
    for i in range(len(power)):
        total[i] += (signal[i] + noise[i]) * power[i] / (power[i] + np.float32(variance))


def _split_subbands(cube: Array) -> Iterator[Array]:
    """Yield the a trous subbands of the (channels, rows, columns) ``cube``, which is overwritten.

    Spectral scales vary within spatial ones, finest first, and the approximations are included.
    Each array is valid only until the next one is requested.
    """
    sky_buffer, spectral_buffer = np.empty_like(cube), np.empty_like(cube)
    for level in range(SKY_LEVELS + 1):
        detail = extract_spatial_detail(cube, 2**level, sky_buffer) if level < SKY_LEVELS else cube
        for spectral_level in range(SPECTRAL_LEVELS):
            yield extract_spectral_detail(detail, 2**spectral_level, spectral_buffer)
        yield detail


def _describe_subbands(noise_power: Array, levels: int) -> list[tuple[float, int]]:
    """Return the noise variance and the odd window size of each of ``levels + 1`` subbands.

    ``noise_power`` is the 1-D or 2-D power spectrum of the noise, in FFT order.
    """
    frequencies = np.array(np.meshgrid(*map(np.fft.fftfreq, noise_power.shape)))
    response = np.ones(noise_power.shape)
    subbands = []
    for level in range(levels + 1):
        low_pass = np.prod(np.cos(np.pi * 2**level * frequencies) ** 2, axis=0)
        power = noise_power * (response * (1 - low_pass * (level < levels))) ** 2
        correlation_length = (np.mean(power**2) / power.mean() ** 2) ** (1 / power.ndim)
        subbands.append((float(power.mean()), int(WINDOW_SAMPLES * correlation_length) | 1))
        response *= low_pass
    return subbands

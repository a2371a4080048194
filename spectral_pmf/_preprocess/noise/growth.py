"""Signal-dependent noise, whose variance is higher by a factor 1 + a T + b T^2 at intensity T.

Photon counting gives the linear term. A line that raises the system temperature, as Galactic HI
does, gives both terms.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from ..._blocks.chunk_reader import ChunkReader
from ..._blocks.chunks import Chunks
from ..._blocks.first_pass import Sample
from ..._numerics.linear import compute_truncated_svd
from ..._numerics.spikes import interpolate_spikes
from ..._typing import Array
from .channels import MEDIAN_CHI2, SIGNIFICANCE_SIGMA, compute_binned_power, select_faint_pixels
from .model import Noise
from .planning import MIN_RETAINED_FRACTION, compute_sample_stride

# Signal-dependent noise is measurable in voxels above this signal-to-noise ratio.
MIN_BRIGHT_SNR = 8.0
# The measurement needs this many independent bright voxels.
MIN_BRIGHT_COUNT = 30
# The signal is modelled at these ranks in turn, until the residual stops decreasing.
TRIAL_RANKS = 1, 2, 4, 8, 16
# Noise is equally strong in channel differences of these orders, whereas signal decreases.
DIFFERENCE_ORDERS = 0, 2, 4
# Two variances at one order of difference count as equal within this ratio.
EQUAL_VARIANCE_RATIO = 1.25
# A residual counts as white if its variances at different orders are within this ratio.
WHITE_VARIANCE_RATIO = 1.4
# The relative variance of a variance from the median square, times the number of values.
MEDIAN_ESTIMATOR_VARIANCE = 5.4
# This many line-free voxels give a variance to 3%.
REFERENCE_VOXELS = 2**13
# The variance is measured in this many bins of T, which is ample for two coefficients.
INTENSITY_BINS = 8


class SignalDependentSigmas(ChunkReader):
    """Per-voxel sigmas from a low-rank model of T, since a voxel's value would bias its weight.

    Parameters
    ----------
    noise : Noise
        The noise at T = 0.
    coefficients : ndarray
        The coefficients a and b.
    F, G : ndarray
        The (channels, rank) spectra and (rank, pixels) amplitudes whose product is T.
    """

    def __init__(self, noise: Noise, coefficients: Array, F: Array, G: Array) -> None:
        self.noise, self.coefficients, self.F, self.G = noise, coefficients, F, G
        rows, columns = noise.mask.footprint.shape
        self.shape, self.dtype = (len(F), rows, columns), np.dtype(noise.dtype)

    def read_chunk(self, rows: slice) -> Array:
        """Return the (channels, rows, columns) sigmas in ``rows``."""
        T = (self.F @ self.G[:, self.noise.mask.get_pixel_slice(rows)]).astype(self.dtype)
        growth = _compute_growth(T, self.coefficients)
        return self.noise.read_sigma(rows) * self.noise.mask.embed(growth, rows)


def _compute_growth(T: Array, coefficients: Array) -> Array:
    """Return the factor by which sigma is higher at intensity ``T``; ``coefficients`` is (a, b)."""
    a, b = coefficients.astype(T.dtype)
    T = T.clip(0)
    return np.sqrt(1 + T * (a + b * T))


def with_signal_dependence(noise: Noise, sample: Sample, chunks: Chunks) -> Noise:
    """Return ``noise`` with per-voxel sigmas, if the bright voxels of ``sample`` are noisier.

    ``noise`` must have been measured in line-free channels. ``chunks`` reads the whole cube.
    """
    line_free, has_line = noise.line_free, noise.valid_channels & ~noise.line_free
    stride = compute_sample_stride(sample.data)
    sigma = noise.sigma[sample.pixels[noise.mask.footprint]][::stride]
    Z = (sample.data[:, ::stride] / sigma * noise.channel_scale[:, None]).astype(np.float32)
    pixels_per_beam = max(noise.correlation.area * len(sigma) / len(noise.sigma), 1)
    min_count = MIN_BRIGHT_COUNT * pixels_per_beam * noise.correlation.length
    if np.sum(Z[has_line] > MIN_BRIGHT_SNR) < min_count or has_line.sum() < 4 * TRIAL_RANKS[1]:
        return noise
    is_valid = np.isfinite(Z[has_line])
    Z = interpolate_spikes(Z)[0]
    reference = Z[line_free][:, :: max(1, line_free.sum() * Z.shape[1] // REFERENCE_VOXELS)]
    gains = np.array([_estimate_variance(np.diff(reference, n, axis=0)) for n in DIFFERENCE_ORDERS])
    basis = _fit_basis(Z[has_line].astype(float), gains, min_count) if gains.min() > 0 else None
    if basis is None:
        return noise

    # The measured channel sigmas include the growth that is common to all pixels, so start from
    # those interpolated between the line-free channels.
    measured = noise.channel_sigma[has_line]
    line_indices, line_free_indices = np.flatnonzero(has_line), np.flatnonzero(line_free)
    interpolated = np.interp(line_indices, line_free_indices, noise.channel_sigma[line_free])
    T = basis @ (basis.T @ Z[has_line]) * measured[:, None] * sigma
    residual = _compute_residual(Z[has_line], basis) * (measured / interpolated)[:, None]
    differences = np.diff(residual, 2, axis=0) / np.sqrt(gains[1])
    is_usable = is_valid[:-2] & is_valid[1:-1] & is_valid[2:]
    coefficients = _fit_coefficients(T[1:-1][is_usable], differences[is_usable])
    growth = _compute_growth(T, coefficients)
    # A channel keeps its measured sigma if the growth does not explain its variance.
    variances = np.median((differences / growth[1:-1]) ** 2, axis=1) / MEDIAN_CHI2
    is_noisy = np.pad(variances, 1, "edge") > EQUAL_VARIANCE_RATIO**2
    intrinsic = measured / growth[:, select_faint_pixels(compute_binned_power(Z))].mean(1)
    channel_sigma = noise.channel_sigma.copy()
    channel_sigma[has_line] = np.maximum(intrinsic * is_noisy, interpolated)
    noise = replace(noise, channel_sigma=channel_sigma)
    F, projector = np.zeros((2, len(Z), basis.shape[1]))
    F[has_line], projector[has_line] = basis * measured[:, None], basis / measured[:, None]
    (G,) = chunks.build_raw_blocks(noise.mask.footprint).gather(_compute_amplitudes, projector)
    return replace(noise, voxels=SignalDependentSigmas(noise, coefficients, F, G))


def _fit_basis(Z: Array, gains: Array, min_count: float) -> Array | None:
    """Return the (channels, rank) basis of the signal; None unless bright voxels are noisier.

    Residual signal decreases with the rank and with the order of the channel differences, whereas
    noise does not. ``Z`` is the (channels, pixels) data in units of the noise, ``gains`` the
    variance of unit noise at each of `DIFFERENCE_ORDERS`, and ``min_count`` the number of bright
    voxels that are required.
    """
    ranks = [rank for rank in TRIAL_RANKS if rank <= min(Z.shape) / 3]
    basis = compute_truncated_svd(Z, max(ranks, default=1))[1]
    model = basis[:, :2] @ (basis[:, :2].T @ Z)
    is_bright = model > np.sqrt(MIN_BRIGHT_SNR * max(np.quantile(model, 0.99), MIN_BRIGHT_SNR))
    if is_bright.sum() < min_count:
        return None
    error = np.sqrt(MEDIAN_ESTIMATOR_VARIANCE * min_count / MIN_BRIGHT_COUNT / is_bright.sum())
    masks = {order: is_bright[order // 2 : len(Z) - order // 2] for order in DIFFERENCE_ORDERS}
    previous = None  # The variances at the previous rank, if that left a white residual.
    for rank in ranks:
        residual = _compute_residual(Z, basis[:, :rank])
        differences = (np.diff(residual, order, axis=0)[mask] for order, mask in masks.items())
        variances = np.array([_estimate_variance(values) for values in differences]) / gains
        min_retained = max(1 - rank / 2 / is_bright.any(1).sum(), 0.5) ** 2
        if previous is not None and EQUAL_VARIANCE_RATIO * max(variances / previous) > min_retained:
            return basis[:, : rank // 2]
        if not variances[1:].min() > EQUAL_VARIANCE_RATIO + SIGNIFICANCE_SIGMA * error:
            return None
        zeroth, second, fourth = variances
        ratio = max(zeroth / second, fourth / second, second / fourth)
        previous = variances if ratio < WHITE_VARIANCE_RATIO else None
    return None


def _compute_residual(Z: Array, basis: Array) -> Array:
    """Project ``basis`` out of ``Z``, and rescale each channel to restore its noise variance."""
    retained = (1 - np.sum(basis**2, axis=1, keepdims=True)).clip(MIN_RETAINED_FRACTION)
    return (Z - basis @ (basis.T @ Z)) / np.sqrt(retained)


def _estimate_variance(values: Array) -> float:
    """Return the variance of the zero-mean ``values`` from their median square; 0 if empty."""
    return float(np.median(values**2)) / MEDIAN_CHI2 if values.size else 0.0


def _fit_coefficients(T: Array, residuals: Array) -> Array:
    """Fit the coefficients (a, b) to the variance of ``residuals`` in equal bins of ``sqrt(T)``."""
    max_T = np.quantile(T, 1 - 50 / max(len(T), 100))  # This leaves enough voxels in the last bin.
    bins = np.minimum(INTENSITY_BINS * np.sqrt(T.clip(0) / max_T), INTENSITY_BINS - 1).astype(int)
    masks = [bins == index for index in np.unique(bins)]
    levels = np.array([T[mask].mean() for mask in masks]).clip(0) / max_T
    variances = np.array([_estimate_variance(residuals[mask]) for mask in masks]).clip(1)
    design = np.stack([levels, levels**2], axis=1) / variances[:, None]
    return nnls(design, 1 - 1 / variances)[0] / [max_T, max_T**2]


def _compute_amplitudes(data: Array, projector: Array) -> tuple[Array]:
    """Apply the (channels, rank) ``projector`` to the despiked (channels, pixels) ``data``."""
    return (projector.T.astype(data.dtype) @ interpolate_spikes(data)[0],)

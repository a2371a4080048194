"""Removal of the positive bias that non-negativity gives to the noise in the spectra."""

import numpy as np
from scipy.ndimage import convolve1d

from .._numerics.linear import get_diagonal_indices
from .._preprocess.noise.model import Noise
from .._solver.spectral_constraints import SpectrumSums
from .._solver.spectral_support import estimate_line_support, interpolate_gaps
from .._typing import Array
from .model import NMFModel, remove_channel_scale, solve_unconstrained_spectra

# At most this fraction of a map's power is attributed to noise, so that the correction is finite.
MAX_BIAS_FRACTION = 0.7


def remove_spectral_bias(model: NMFModel, sums: SpectrumSums, noise: Noise) -> NMFModel:
    """Return ``model`` with unconstrained spectra, restricted to the support of their lines.

    ``sums`` are the normal equations of the spectra in the last iteration. A spectrum that the
    user's constraints shape is restricted, but not refitted.
    """
    constraints = model.constraints
    spectra = model.spectra.astype(float)
    if not noise.is_nominal:
        unbiased, support = _estimate_unbiased_spectra(model, sums, noise)
        if constraints is not None:
            has_shape = constraints.single_peak | (constraints.smoothing > 0)
            unbiased = np.where(has_shape[:, None], model.spectra, unbiased)
        spectra = unbiased * support
    spectra = interpolate_gaps(spectra, noise.valid_channels)
    if constraints is not None:
        has_target = (constraints.fixed | (constraints.prior_weight > 0))[:, None]
        templates = model.spectra * constraints.support
        spectra = np.where(has_target, templates, spectra * ~constraints.zero)
    return NMFModel(spectra, allowed=model.allowed)


def _estimate_unbiased_spectra(
    model: NMFModel, sums: SpectrumSums, noise: Noise
) -> tuple[Array, Array]:
    """Solve the normal equations ``sums`` without bounds, and subtract the self-noise bias.

    The bias arises because the amplitudes were fitted to the same data. Their noise is correlated
    with that of the data, and adds a copy of each spectrum, convolved with the noise correlation.

    Returns
    -------
    spectra, support : ndarray
        The (rank, channels) spectra, and the support of their lines as weights from 0 to 1.
    """
    scale = noise.channel_scale
    correlation = noise.correlation
    F = (model.spectra * scale).astype(float)
    power = (sums.power * np.sum(F**2, axis=1)).clip(1e-300)
    bias = convolve1d(F, correlation.two_sided / correlation.length)
    bias *= np.minimum(sums.positive_count * correlation.length / power, MAX_BIAS_FRACTION)[:, None]
    spectra = solve_unconstrained_spectra(model, sums, scale) - remove_channel_scale(bias, scale)
    errors = np.sqrt(correlation.area / sums.A[get_diagonal_indices(model.size)].clip(1e-30))
    snr = spectra * scale / errors
    return spectra, estimate_line_support(snr, noise.valid_channels, correlation.length)


def fill_flagged_channels(model: NMFModel, noise: Noise) -> NMFModel:
    """Return ``model`` with its spectra interpolated over flagged channels, and no constraints."""
    spectra = interpolate_gaps(model.spectra.astype(float), noise.valid_channels)
    return NMFModel(spectra if model.constraints is None else spectra * ~model.constraints.zero)

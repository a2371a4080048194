"""Principal components of the line-free residual, such as starlight, fringes and edge artefacts."""

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from ..._numerics.linear import compute_truncated_svd
from ..._typing import Array
from .principal_spectra import MIN_POWER_RATIO, PrincipalSpectra

# At most this many principal components are kept, since each pixel has to fit them all.
MAX_EMPIRICAL_RANK = 6
# This many further singular values measure the noise.
NOISE_RANK = 8
# Successive squared singular values of correlated noise differ by at most this factor.
MAX_NOISE_POWER_STEP = 1.2
# A positive feature in a smaller fraction of the fitted channels may be an undetected line.
MIN_SUPPORT_FRACTION = 0.08
# The power spectrum and the inpainted values are estimated from each other this many times.
INPAINT_ITERATIONS = 3
# The power spectrum is smoothed so that oscillations are coherent over about this many channels.
COHERENCE_CHANNELS = 40
# It is averaged over at least this many frequencies, since a periodogram has errors of 100%.
MIN_AVERAGED_FREQUENCIES = 9


def compute_empirical_basis(
    principal: PrincipalSpectra, smooth_basis: Array, fitted: Array, is_structured: bool
) -> Array:
    """Return (count, channels) spectra that extend ``smooth_basis``, orthonormal where ``fitted``.

    If ``is_structured``, the first is the residual that is spatially proportional to the continuum,
    which is included at any significance.
    """
    rows = (smooth_basis * principal.weights)[:, fitted].astype(principal.groups.dtype)
    residual = principal.groups[fitted]
    coefficients = rows @ residual
    residual -= rows.T @ coefficients
    structure = residual @ coefficients[:1].T if is_structured else residual[:, :0]
    structure = structure / np.linalg.norm(structure, axis=0)
    mean = residual.mean(1)
    residual -= structure @ (structure.T @ residual)
    components = _find_significant_components(residual, principal.correlation_length)
    vectors = np.vstack([structure.T, components], dtype=float)
    # With the sign that a vector has in the mean spectrum, only its positive part can be emission.
    positive_parts = (vectors * np.sign(vectors @ mean)[:, None]).clip(0)
    vectors = vectors[MIN_SUPPORT_FRACTION * len(residual) * np.sum(positive_parts**4, 1) < 1]
    spectra = np.zeros((len(vectors), len(fitted)))
    spectra[:, fitted] = vectors
    for spectrum in spectra:
        _inpaint_gaps(spectrum, np.flatnonzero(~fitted))
    return spectra / principal.weights


def _find_significant_components(residual: Array, correlation_length: float) -> Array:
    """Return the (count, channels) singular vectors of ``residual`` that exceed the noise."""
    if min(len(residual) // 2, residual.shape[1]) < MAX_EMPIRICAL_RANK + NOISE_RANK:
        return np.zeros((0, len(residual)))
    powers, vectors = compute_truncated_svd(residual, MAX_EMPIRICAL_RANK + NOISE_RANK)
    step = (powers[MAX_EMPIRICAL_RANK] / max(powers[-1], 1e-300)) ** (2 / NOISE_RANK)
    growth = min(step, MAX_NOISE_POWER_STEP) ** np.arange(MAX_EMPIRICAL_RANK, 0, -1)
    # The Marchenko-Pastur edge of a random matrix with spectrally correlated noise.
    edge = correlation_length * np.sum(np.sqrt(residual.shape)) ** 2
    thresholds = MIN_POWER_RATIO * np.maximum(powers[MAX_EMPIRICAL_RANK] * growth, edge)
    return vectors.T[:MAX_EMPIRICAL_RANK][powers[:MAX_EMPIRICAL_RANK] > thresholds]


def _inpaint_gaps(spectrum: Array, gaps: Array) -> None:
    """Set ``spectrum[gaps]`` to its conditional mean, for a stationary Gaussian process.

    The data in the gaps are not used. Lines are spatially correlated with the continuum, so a
    spectrum that was learned there would absorb some of their flux.
    """
    size = fft.next_fast_len(2 * len(spectrum), real=True)
    lags = np.abs(gaps[:, None] - gaps)
    width = max(size // COHERENCE_CHANNELS, MIN_AVERAGED_FREQUENCIES) | 1
    for _ in range(INPAINT_ITERATIONS if gaps.size else 0):
        transform = fft.rfft(spectrum, size)
        power = uniform_filter1d(np.abs(transform) ** 2, width, mode="mirror")
        precision = 1 / (power + 1e-3 * power.mean())
        gradient = fft.irfft(precision * transform, size)[gaps]
        spectrum[gaps] -= np.linalg.solve(fft.irfft(precision, size)[lags], gradient)

"""The low-dimensional subspace of the signal, which is projected out to measure the noise.

Throughout, ``Z`` is a (channels, pixels) sample with about the same noise in every voxel,
``beam_count`` is the number of independent spectra in it, and ``spectral`` is the correlation of
the noise at channel lags 0, 1, ...
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._numerics.linear import compute_truncated_svd
from ..._typing import Array
from .channels import compute_binned_power, select_faint_pixels
from .correlation import Correlation

# The residual of real cubes is only noise at this rank or below.
MAX_SIGNAL_RANK = 24
# The rank is at most this fraction of the channels and of the independent spectra, to leave noise.
MAX_RANK_FRACTION = 1 / 3
# A signal eigenvalue exceeds the largest of the noise by this factor, since the level is uncertain.
MIN_EIGENVALUE_RATIO = 1.5
# Smooth signal is removed with this many cosines per channel.
COSINES_PER_CHANNEL = 1 / 6
# This many cosines are enough for any number of channels.
MAX_COSINE_COUNT = 32
# Minimum and maximum number of lags at which the correlation of a residual is fitted.
LAG_COUNT_RANGE = 3, 8
# A smaller correlation than this is dropped, since residual signal can produce it.
MIN_RESIDUAL_CORRELATION = 0.03
# The rank and the noise converge within this many iterations.
MAX_RANK_ITERATIONS = 4


class Subspace(NamedTuple):
    """The subspace of the signal, and the effect on the noise of projecting it out."""

    basis: Array  #: (channels, rank) orthonormal basis
    retained: Array  #: (channels,) fraction of the noise variance that the residual retains
    spectral: Array  #: correlation of the noise at lags 0, 1, ...

    @classmethod
    def create_empty(cls, n_channels: int, spectral: Array) -> Subspace:
        """Return the subspace of rank zero in ``n_channels`` channels."""
        return cls(np.zeros((n_channels, 0)), np.ones(n_channels), spectral)

    def project_out(self, Z: Array) -> Array:
        """Return the residual of ``Z`` after its projection on `basis` is subtracted."""
        return Z - self.basis @ (self.basis.T @ Z)


def fit_line_subspace(Z: Array, spectral: Array, beam_count: float) -> Subspace:
    """Return the signal subspace of the line channels ``Z``, whose noise is known to be near 1."""
    max_rank = min(MAX_SIGNAL_RANK, MAX_RANK_FRACTION * len(Z), MAX_RANK_FRACTION * beam_count + 1)
    eigenvalues, basis = compute_truncated_svd(Z, int(max_rank))
    noise_edge = Z.shape[1] * _compute_noise_edge(spectral, len(Z), beam_count)
    is_signal = eigenvalues > MIN_EIGENVALUE_RATIO * noise_edge
    if is_signal.all():  # There is more signal beyond this rank, which would be taken for noise.
        return Subspace(basis[:, :0], np.zeros(len(Z)), spectral)
    return _make_subspace(basis[:, is_signal], spectral, is_signal.sum() / beam_count)


def fit_signal_subspace(Z: Array, beam_count: float) -> Subspace:
    """Return the signal subspace of ``Z``, whose noise level and correlation are unknown.

    The basis starts with the lowest-frequency cosines, since smooth signal would be taken for
    correlated noise. The singular vectors of the remainder that exceed the noise are added.
    """
    n_channels, n_pixels = Z.shape
    orders = np.arange(np.clip(int(COSINES_PER_CHANNEL * n_channels), 1, MAX_COSINE_COUNT))
    cosines = np.cos(np.outer(np.arange(n_channels) + 0.5, orders) * np.pi / n_channels)
    cosines = (cosines / np.linalg.norm(cosines, axis=0)).astype(Z.dtype)
    max_rank = max(min(MAX_SIGNAL_RANK, int(MAX_RANK_FRACTION * min(Z.shape))), 1)
    eigenvalues, vectors = compute_truncated_svd(Z - cosines @ (cosines.T @ Z), max_rank)
    faint_spectra = Z[:, select_faint_pixels(compute_binned_power(Z))]
    signal_count = int(min(max_rank, MAX_RANK_FRACTION * beam_count))
    for _ in range(MAX_RANK_ITERATIONS):
        rank = signal_count
        basis = np.hstack([cosines, vectors[:, :rank]])
        variance, spectral = _fit_noise_covariance(faint_spectra, basis, beam_count)
        noise_edge = n_pixels * variance * _compute_noise_edge(spectral[:2], n_channels, beam_count)
        if (signal_count := int(np.sum(eigenvalues > noise_edge))) == rank:
            break
    return _make_subspace(basis, spectral, rank / beam_count)


def _make_subspace(basis: Array, spectral: Array, overfit_fraction: float) -> Subspace:
    """Return the `Subspace` of ``basis``, whose fit absorbed ``overfit_fraction`` of the noise."""
    correlated = ndimage.convolve1d(basis, Correlation(spectral).two_sided, axis=0, mode="constant")
    retained = 1 - np.einsum("ck,ck->c", basis, 2 * correlated - basis @ (basis.T @ correlated))
    retained = retained.clip(0) * (1 - min(overfit_fraction, MAX_RANK_FRACTION))
    return Subspace(basis, retained, spectral)


def _compute_noise_edge(spectral: Array, n_channels: int, beam_count: float) -> float:
    """Return the Marchenko-Pastur limit on the eigenvalues of unit noise's channel covariance."""
    length = Correlation(spectral).length
    return length * (1 + np.sqrt(n_channels / length / beam_count)) ** 2


def _fit_noise_covariance(Z: Array, basis: Array, beam_count: float) -> tuple[float, Array]:
    """Return the variance and the correlation of the stationary noise in ``Z``.

    They are fitted to the lagged products of the residual after ``basis`` is projected out.
    """
    n_channels, rank = basis.shape
    lag_count = int(np.clip(n_channels // (2 * rank + 4), *LAG_COUNT_RANGE))
    residual = Z - basis @ (basis.T @ Z)
    shifted = np.zeros((lag_count, n_channels, rank))
    shifted[0] = basis
    products, pair_counts = [np.vdot(residual, residual)], [n_channels]
    for lag in range(1, lag_count):
        shifted[lag, lag:] += basis[:-lag]
        shifted[lag, :-lag] += basis[lag:]
        products.append(2 * np.vdot(residual[lag:], residual[:-lag]))
        pair_counts.append(2 * (n_channels - lag))
    projected = (basis.T @ shifted).reshape(lag_count, -1)
    flat = shifted.reshape(lag_count, -1)
    design = np.diag(pair_counts) - 2 * flat @ flat.T + projected @ projected.T
    covariance = np.linalg.lstsq(design, np.array(products) / Z.shape[1], rcond=1e-6)[0]
    if not covariance[0] > 0:
        return 0.0, np.ones(1)
    correlation = covariance / covariance[0]
    threshold = max(MIN_RESIDUAL_CORRELATION, 2 / np.sqrt(beam_count * (n_channels - rank)))
    is_significant = np.logical_and.accumulate(np.abs(correlation) >= threshold)
    return float(covariance[0]), correlation[is_significant]

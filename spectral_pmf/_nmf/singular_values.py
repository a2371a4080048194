"""The singular values of the whitened data, and the number of them that noise cannot explain."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._blocks.block import Block
from .._numerics.kernels import compute_gram_overlap
from .._numerics.linear import compute_truncated_svd, orthonormalize_columns, solve_unconstrained
from .._numerics.spikes import bin_without_spikes
from .._preprocess.dataset import Dataset
from .._preprocess.noise.model import Noise
from .._solver.amplitudes import OUTLIER_SIGMA
from .._typing import Array

# For a larger Gram matrix, a block Krylov method that computes only the leading values is faster.
MAX_GRAM_SIZE = 512
# The block size of that method, and the number of values that it returns.
KRYLOV_WIDTH = 40
# This many passes give the values near the noise level to a few per cent.
KRYLOV_PASSES = 3
# The 99.9th percentile of the Tracy-Widom distribution, which the largest eigenvalue follows.
TRACY_WIDOM_999 = 3.27
# The fractional error that is allowed for in the overall level and correlation of the noise.
NOISE_LEVEL_ERROR = 0.03
# The fractional error that is allowed for in the variance of any one channel.
CHANNEL_VARIANCE_ERROR = 0.25
# Maximum rank of the model of the bright lines, which fills the blank voxels.
MAX_BRIGHT_RANK = 24
# That model converges in this many iterations of alternating least squares per added spectrum.
BRIGHT_ITERATIONS = 3
# Below this fraction of the largest singular value, the values are float32 rounding errors.
ROUNDING_FRACTION = 1e-6
# A scree plot has at least this many values, so that it shows the noise floor.
MIN_SCREE_VALUES = 20


class NoiseLevel(NamedTuple):
    """The singular values that whitened noise reaches."""

    edge: float  #: the typical largest singular value of the noise
    threshold: float  #: the value that a significant factor exceeds
    detection_threshold: float  #: the value that the first exceeds if the cube has any signal


class SingularSpectrum(NamedTuple):
    """The singular values of a dataset, with the noise level to which they are compared."""

    values: Array  #: in decreasing order
    level: NoiseLevel
    is_detected: bool = False  #: whether the source detection has found emission

    @property
    def threshold(self) -> float:
        """The significance threshold, which is higher if there is no other evidence of signal."""
        if self.values[0] <= self.level.detection_threshold and not self.is_detected:
            return self.level.detection_threshold
        return max(self.level.threshold, ROUNDING_FRACTION * self.values[0])

    @property
    def significant_count(self) -> int:
        """The number of values above `threshold`."""
        return int(np.sum(self.values > self.threshold))

    @property
    def rank(self) -> int:
        """The number of significant values, but at least 1 if emission was detected."""
        return max(self.significant_count, int(self.is_detected))


def compute_singular_spectrum(dataset: Dataset, robust: bool, detected: bool) -> SingularSpectrum:
    """Return the singular values of the whitened and despiked ``dataset``, with their noise level.

    ``robust`` also clips outliers, and ``detected`` sets `SingularSpectrum.is_detected`.
    """
    noise = dataset.noise
    block, pixels = dataset.draw_subsample()
    basis = block.data[:0]
    if robust or not dataset.sample_block.is_separable:
        threshold = compute_noise_level(noise.select_pixels(pixels)).threshold
        basis = _fit_bright_basis(_remove_spikes(block, robust), threshold)
    # The initial baseline fit leaves more noise in its own subspace, which is therefore excluded.
    excluded = np.linalg.qr((dataset.baseline.refitted_basis * noise.channel_scale).T)[0]
    whiten = partial(_whiten_block, basis=basis, excluded=excluded, robust=robust)
    values = compute_singular_values(dataset, whiten, dataset.sample_block.whiten_data())
    return SingularSpectrum(values[: min(noise.shape)], compute_noise_level(noise), detected)


def compute_singular_values(
    dataset: Dataset, get_matrix: Callable[..., tuple[Array]], sample: Array, **per_pixel: Any
) -> Array:
    """Return the singular values of a (channels, pixels) matrix that is computed block by block.

    The values are in decreasing order. For a large matrix, only the leading ones are returned.

    Parameters
    ----------
    dataset : Dataset
        The data, whose blocks are passed to ``get_matrix``.
    get_matrix : callable
        ``get_matrix(block, **per_pixel)`` returns a 1-tuple of the block's columns of the matrix.
    sample : ndarray
        A sample of similar columns, whose singular vectors start the block Krylov method.
    **per_pixel
        Arguments that are sliced to the pixels of each block.
    """
    n_pixels, n_channels = len(dataset.noise.sigma), len(dataset.noise.channel_scale)
    multiply_gram = partial(dataset.blocks.sum, _multiply_gram, get_matrix, **per_pixel)
    if n_pixels < min(n_channels, MAX_GRAM_SIZE):
        matrix = dataset.blocks.gather(get_matrix, **per_pixel)[0].astype(float)
        eigenvalues = np.linalg.eigvalsh(matrix.T @ matrix)
    elif n_channels <= MAX_GRAM_SIZE:
        eigenvalues = np.linalg.eigvalsh(multiply_gram(None))
    else:
        vectors = compute_truncated_svd(sample, KRYLOV_WIDTH)[1].astype(float)
        products = multiply_gram(vectors)
        for _ in range(KRYLOV_PASSES - 1):
            extended = orthonormalize_columns(np.hstack([vectors, products[:, -KRYLOV_WIDTH:]]))
            vectors = np.hstack([vectors, extended[:, -KRYLOV_WIDTH:]])
            products = np.hstack([products, multiply_gram(extended[:, -KRYLOV_WIDTH:])])
        eigenvalues = np.linalg.eigvalsh(vectors.T @ products)[-KRYLOV_WIDTH:]
    return np.sqrt(eigenvalues[::-1].clip(0))


def compute_noise_level(noise: Noise) -> NoiseLevel:
    """Return the largest singular value of unit noise with the shape and correlation of ``noise``.

    Such noise exceeds the threshold in one of a thousand cubes, with a margin for errors in the
    noise model. Real baselines have faint structure, so the detection threshold is higher: the
    first factor must add more signal than noise to a model (Gavish & Donoho 2014).
    """
    n_pixels, n_channels = noise.shape
    correlation = noise.correlation
    rows, columns = (min(int(noise.mask.footprint.any(axis).sum()), 128) for axis in (1, 0))
    powers = (
        correlation.compute_spectral_power(n_channels),
        correlation.compute_map_eigenvalues((rows, columns)),
    )
    # For a separable covariance with the eigenvalues a and b, the squared edge is the minimum of
    # h / (s t) over the s and t for which h = s sum(a / (1 - a s)) = t sum(b / (1 - b t)).
    grid = 1 / (1 + np.logspace(4, -4, 120))
    curves = []  # (log h, log s) of each axis
    effective_sizes = []
    for power, size in zip(powers, (n_channels, n_pixels)):
        effective_sizes.append(max(size / np.mean(power**2), 1))
        a = np.sort(power)[::-1][:: max(1, len(power) // 512)]
        a = a / a.mean()
        s = grid / a[0]
        curves.append((np.log(size * s * (a / (1 - np.outer(s, a))).mean(1)), np.log(s)))
    log_h = np.linspace(max(h[0] for h, _ in curves), min(h[-1] for h, _ in curves), 400)
    edge = float(np.exp(0.5 * np.min(log_h - sum(np.interp(log_h, *curve) for curve in curves))))

    # The thresholds are relative to the edge, for white noise of the effective shape (m, n).
    m, n = sorted(effective_sizes)
    scatter = 0.5 * (m**-0.5 + n**-0.5) ** (1 / 3) / (m**0.5 + n**0.5)
    aspect = m / n
    root = np.sqrt(aspect**2 + 14 * aspect + 1)
    optimal = np.sqrt(2 * (aspect + 1) + 8 * aspect / (aspect + 1 + root)) / (1 + aspect**0.5)
    excess = max(CHANNEL_VARIANCE_ERROR, aspect**0.5)
    noisy_channel = np.sqrt((1 + excess) * (1 + aspect / excess)) / (1 + aspect**0.5)
    threshold = max(1 + NOISE_LEVEL_ERROR + TRACY_WIDOM_999 * scatter, noisy_channel)
    return NoiseLevel(edge, edge * threshold, edge * max(threshold, optimal))


def fit_scree_line(spectrum: SingularSpectrum) -> tuple[Array, int]:
    """Fit the line that the smaller values of ``spectrum`` follow, which is the paper's rank test.

    The line is straight in the logarithm. It is fitted to the second half of the first
    `MIN_SCREE_VALUES` values, or of as many as are needed to exclude the signal from that half.

    Returns
    -------
    line : ndarray
        The value of the line at each of those singular values.
    count : int
        The number of leading values that are significantly above the line.
    """
    values = spectrum.values[: max(MIN_SCREE_VALUES, 2 * spectrum.rank + 4)]
    if len(values) < 4:
        return values.copy(), 0
    log_values = np.log(np.maximum(values, 1e-12 * values[0]))
    indices = np.arange(len(values))
    tail = slice(len(values) // 2, None)
    line = np.polyval(np.polyfit(indices[tail], log_values[tail], 1), indices)
    excess = log_values - line
    return np.exp(line), int(np.argmin(excess > max(3 * excess[tail].std(), 0.15)))


def _fit_bright_basis(block: Block, threshold: float) -> Array:
    """Fit orthonormal (count, channels) spectra to ``block``, by weighted least squares.

    Spectra are added until the largest singular value of the residual is below ``threshold``.
    """
    basis = np.zeros((0, len(block.data)), block.data.dtype)
    G = block.data[:0]
    while len(basis) < min(MAX_BRIGHT_RANK, min(block.data.shape) // 2):
        powers, vectors = compute_truncated_svd(_whiten_residual(block, basis, G), 1)
        if powers[0] < threshold**2:
            break
        basis = np.vstack([basis, vectors.T])
        G = _solve_coordinates(block, basis)
        for _ in range(BRIGHT_ITERATIONS):
            A = block.weights.build_channel_matrices(G, compute_gram_overlap(G, G)[0])
            spectra = solve_unconstrained(A, block.stack_data(G), basis)
            basis = orthonormalize_columns(spectra.T).T.copy()
            G = _solve_coordinates(block, basis)
    return basis


def _remove_spikes(block: Block, robust: bool) -> Block:
    """Return ``block`` with its spikes interpolated if ``robust``, and otherwise set to zero."""
    if robust:
        return block.remove_spikes()
    is_retained = bin_without_spikes(block.whiten_data(), 1, strict=False) != 0
    return block.with_values(block.get_values() * is_retained)


def _solve_coordinates(block: Block, basis: Array) -> Array:
    """Return the (count, pixels) weighted least-squares coordinates of ``block`` on ``basis``."""
    B = block.project_data(basis)
    return solve_unconstrained(block.weights.build_pixel_matrices(basis), B, B)


def _whiten_residual(block: Block, basis: Array, G: Array) -> Array:
    """Return the data of ``block`` minus ``basis.T @ G``, divided by their errors and despiked."""
    residual = np.sqrt(block.get_data_weights()) * (block.get_values() - basis.T @ G)
    return bin_without_spikes(residual, 1, strict=False)


def _whiten_block(block: Block, basis: Array, excluded: Array, robust: bool) -> tuple[Array]:
    """Return a 1-tuple of the (channels, pixels) data, despiked and with unit noise in every voxel.

    Division by non-uniform errors, or zeros in blank voxels, would spread a bright line over many
    singular values. So only the residual from a model of the bright lines is whitened.

    Parameters
    ----------
    block : Block
        The data.
    basis : ndarray
        The (count, channels) spectra of that model; there may be none.
    excluded : ndarray
        Orthonormal (channels, count) vectors that are projected out of the result.
    robust : bool
        Whether to interpolate over spikes and clip the residual.
    """
    if len(basis):
        block = _remove_spikes(block, robust)
        G = _solve_coordinates(block, basis.astype(block.data.dtype))
        residual = _whiten_residual(block, basis, G)
        data = basis.T @ G + (residual.clip(-OUTLIER_SIGMA, OUTLIER_SIGMA) if robust else residual)
    else:
        block = block.remove_spikes() if robust else block
        data = bin_without_spikes(block.whiten_data(), 1, strict=False)
    excluded = excluded.astype(data.dtype)
    return (data - excluded @ (excluded.T @ data) if excluded.size else data,)


def _multiply_gram(
    block: Block, get_matrix: Callable[..., tuple[Array]], vectors: Array | None, **per_pixel: Any
) -> Array:
    """Return ``X @ X.T @ vectors``, or ``X @ X.T`` if ``vectors`` is None.

    X is the (channels, pixels) matrix from ``get_matrix(block, **per_pixel)``.
    """
    (X,) = get_matrix(block, **per_pixel)
    if block.sum_of_squares > 1e3 * X.size:  # Rounding errors of float32 would exceed the noise.
        X = X.astype(float)
    return (X @ (X if vectors is None else vectors.T.astype(X.dtype) @ X).T).astype(float)

"""The correlation of the noise between channels and between pixels, and draws of such noise."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import fft, ndimage

from ..._typing import Array

# The spatial correlation is measured up to this lag, which covers any well-sampled beam.
MAX_PIXEL_LAG = 24
# A spatial correlation below this value is truncated.
MIN_SPATIAL_CORRELATION = 0.01
# The spectral correlation is measured up to this lag, which covers any smoothing.
MAX_CHANNEL_LAG = 16
# A spectral correlation below this value is truncated.
MIN_SPECTRAL_CORRELATION = 0.015
# Spectra with fewer channels than this are not differenced.
MIN_DIFFERENCED_CHANNELS = 8
# No eigenvalue of differenced noise reaches this multiple of the median eigenvalue.
MAX_DIFFERENCED_EIGENVALUE = 1e3
# No eigenvalue of noise that was not differenced reaches this multiple of the median.
MAX_RAW_EIGENVALUE = 30


@dataclass(frozen=True, eq=False)
class Correlation:
    """A stationary correlation: a function of the channel lag times one of the pixel lag."""

    spectral: Array = field(default_factory=lambda: np.ones(1))  #: at lags 0, 1, ...
    spatial: Array = field(default_factory=lambda: np.ones((1, 1)))  #: with lag 0 at the centre

    @property
    def two_sided(self) -> Array:
        """`spectral` at negative and positive lags, with lag 0 at the centre."""
        return np.concatenate([self.spectral[:0:-1], self.spectral])

    @property
    def length(self) -> float:
        """The correlation length: the number of channels per independent value in a long sum."""
        return max(float(self.two_sided.sum()), 1.0)

    @property
    def area(self) -> float:
        """The correlation area: the number of pixels per independent value in a large sum."""
        return max(float(self.spatial.sum()), 1.0)

    @property
    def volume(self) -> float:
        """The number of voxels per independent value in a large sum."""
        return self.area * self.length

    def compute_sum_variance(self, weights: Array, bin_shape: tuple[int, int] = (1, 1)) -> float:
        """Return the variance of ``sum(weights * noise)`` for noise of unit variance.

        ``weights`` is an image or a cube of bins, whose depth in channels and side in pixels are
        ``bin_shape``. They are approximated by a box with the same autocorrelation at lag 1, which
        is exact for a box and accurate for any smooth or compact shape.
        """
        depth, side = bin_shape
        if not (power := float(np.vdot(weights, weights))):
            return 0.0

        def make_window(axes: tuple[int, ...], bin_size: int) -> Array:
            """Return the boxcar that is equivalent to ``weights`` along ``axes``."""
            # The autocorrelation of a boxcar falls by 1 / width per lag.
            views = [weights.swapaxes(0, axis) for axis in axes]
            overlap = np.mean([np.sum(view[1:] * view[:-1], dtype=float) for view in views])
            width = min(power / max(power - overlap, 1e-300), sum(weights.shape))
            return np.ones(round(bin_size * width))

        area = self.compute_area(make_window((-1, -2), side)) if self.spatial.size > 1 else 1
        variance = power * side**2 * area
        if weights.ndim == 2:
            return variance
        length = self.compute_length(make_window((0,), depth)) if self.length > 1 else 1
        return variance * depth * length

    def compute_length(self, window: Array) -> float:
        """Return the effective `length` for a sum over channels with the weights ``window``."""
        overlap = _compute_autocorrelation(window, len(self.two_sided))
        return max(float(overlap @ self.two_sided), 1.0)

    def compute_area(self, window: Array) -> float:
        """Return the effective `area` for a sum with the weights ``window`` on each sky axis."""
        y, x = (_compute_autocorrelation(window, size) for size in self.spatial.shape)
        return max(float(y @ self.spatial @ x), 1.0)

    def compute_spectral_power(self, n_channels: int) -> Array:
        """Return the power spectrum of unit noise in ``n_channels`` periodic channels."""
        return _compute_power(self.two_sided, (n_channels,))

    def compute_spatial_power(self, shape: tuple[int, ...]) -> Array:
        """Return the power spectrum of unit noise in a periodic image of ``shape``."""
        return _compute_power(self.spatial, shape)

    def compute_map_eigenvalues(self, shape: tuple[int, int]) -> Array:
        """Approximate the eigenvalues of the correlation matrix of a non-periodic map's pixels."""
        sizes = list(zip(self.spatial.shape, shape))
        # The fraction of the pixel pairs at each lag that lie within a map of this shape.
        fractions = [(1 - np.abs(np.arange(size) - size // 2) / n).clip(0) for size, n in sizes]
        tapered = self.spatial * np.sqrt(np.outer(*fractions))
        return _compute_power(tapered, tuple(map(max, sizes))).ravel()

    @cached_property
    def spectral_filter(self) -> Array:
        """The convolution kernel that gives white noise the `spectral` correlation."""
        return _compute_filter(self.two_sided)

    @cached_property
    def spatial_filter(self) -> Array:
        """The convolution kernel that gives white noise the `spatial` correlation."""
        return _compute_filter(self.spatial)

    def pad_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the shape of the images that `correlate_images` turns into images of ``shape``."""
        height, width = self.spatial_filter.shape
        return shape[0] + height - 1, shape[1] + width - 1

    def correlate_images(self, images: Array) -> Array:
        """Convolve ``images`` of white noise with `spatial_filter`, and drop their margins."""
        height, width = self.spatial_filter.shape
        if height == width == 1:
            return images
        size = [fft.next_fast_len(n, real=True) for n in images.shape[-2:]]
        transform = fft.rfft2(images, size)
        transform *= fft.rfft2(self.spatial_filter.astype(images.dtype), size)
        ny, nx = images.shape[-2:]
        return fft.irfft2(transform, size)[..., height - 1 : ny, width - 1 : nx]

    def draw(self, shape: tuple[int, ...], rows: slice, seed: int) -> Array:
        """Return ``rows`` of the cube of unit noise that ``shape`` and ``seed`` determine."""
        margin = len(self.spectral_filter) // 2
        height, width = self.pad_shape((rows.stop - rows.start, shape[2]))
        size = shape[0] + 2 * margin, width
        generators = (np.random.default_rng([seed, rows.start + row]) for row in range(height))
        white = np.stack([rng.standard_normal(size, np.float32) for rng in generators], axis=1)
        if margin:
            white = ndimage.convolve1d(white, self.spectral_filter, axis=0)[margin:-margin]
        return self.correlate_images(white)


def _compute_autocorrelation(window: Array, lag_count: int) -> Array:
    """Return the normalized autocorrelation of ``window`` at ``lag_count`` lags around zero."""
    return np.correlate(np.pad(window * 1.0, lag_count // 2), window, "valid") / (window @ window)


def _compute_power(correlation: Array, shape: tuple[int, ...]) -> Array:
    """Return the unit-mean power spectrum of the centred ``correlation``, wrapped to ``shape``."""
    wrapped = np.zeros(shape)
    lags = [np.arange(size) - size // 2 for size in correlation.shape]
    np.add.at(wrapped, np.ix_(*(lag % n for lag, n in zip(lags, shape))), correlation)
    power = fft.fftn(wrapped).real.clip(0)
    return power / power.mean()


def _compute_filter(correlation: Array) -> Array:
    """Return the symmetric kernel of unit norm whose autocorrelation is ``correlation``."""
    power = _compute_power(correlation, tuple(3 * size for size in correlation.shape))
    kernel = fft.fftshift(fft.ifftn(np.sqrt(power)).real)
    kernel = kernel[tuple(slice(size, 2 * size) for size in correlation.shape)]
    return kernel / np.sqrt(np.sum(kernel**2))


def estimate_beam_area(cube: Array) -> float:
    """Return a rough correlation area, in pixels, before signal and noise have been separated.

    It is measured in the third differences between the channels of the (channels, rows, columns)
    ``cube``, which are mostly noise.
    """
    order = 3 if len(cube) >= MIN_DIFFERENCED_CHANNELS else 0
    with np.errstate(invalid="ignore", over="ignore"):
        differences = np.nan_to_num(np.diff(cube, order, axis=0), posinf=0, neginf=0)
    matrix = differences.reshape(len(differences), cube[0].size).astype(float)
    if matrix.any():  # Project out any line that is bright enough to dominate the differences.
        matrix /= np.abs(matrix).max()
        eigenvalues, eigenvectors = np.linalg.eigh(matrix @ matrix.T)
        max_ratio = MAX_DIFFERENCED_EIGENVALUE if order else MAX_RAW_EIGENVALUE
        basis = eigenvectors[:, eigenvalues > max_ratio * np.median(eigenvalues[-cube[0].size :])]
        matrix = (matrix - basis @ (basis.T @ matrix)) * (matrix != 0)
    # Signs keep bright pixels from dominating. The arcsine law converts them to a correlation.
    signs = np.sign(matrix).reshape(differences.shape)
    area = 1.0
    for products in (signs[:, 1:] * signs[:, :-1], signs[..., 1:] * signs[..., :-1]):
        correlation = np.sin(np.pi / 2 * products.sum() / max(np.count_nonzero(products), 1))
        area *= max(1.0, np.sqrt(-np.pi / 2 / np.log(np.clip(correlation, 1e-3, 0.999))))
    return float(area)


def measure_spectral_correlation(noise: Array, is_valid: Array, beam_count: float) -> Array:
    """Return the correlation at channel lags 0, 1, ..., up to the last significant one.

    ``noise`` is (channels, pixels) and zero outside the mask ``is_valid``. ``beam_count`` of its
    spectra are independent.
    """
    correlation = [1.0]
    weights = is_valid.astype(np.float32)
    variance = np.vdot(noise, noise) / max(float(weights.sum()), 1)
    for lag in range(1, min(MAX_CHANNEL_LAG, max(len(noise) // 3, 2)) + 1):
        pair_count = np.vdot(weights[lag:], weights[:-lag])
        if not (pair_count and variance):
            break
        value = np.vdot(noise[lag:], noise[:-lag]) / pair_count / variance
        inflation = (2 * np.sum(np.square(correlation)) - 1) * noise.shape[1] / beam_count
        if abs(value) < max(MIN_SPECTRAL_CORRELATION, 2 * np.sqrt(inflation / pair_count)):
            break
        correlation.append(float(value))
    return np.array(correlation)


def measure_spatial_correlation(images: Array, max_lag: int = MAX_PIXEL_LAG) -> Array:
    """Return the correlation between pixels up to ``max_lag``, with lag 0 at the centre.

    ``images`` is (channels, rows, columns) noise, with NaN for blanks.
    """
    is_valid = np.isfinite(images)
    centre = tuple(min(max_lag, n - 1) for n in images.shape[1:])
    size = [fft.next_fast_len(n + lag, real=True) for n, lag in zip(images.shape[1:], centre)]
    lags = np.ix_(*(np.arange(-lag, lag + 1) for lag in centre))

    def sum_lagged_products(stack: Array) -> Array:
        """Return the autocorrelation of each image of ``stack``, summed over the images."""
        transform = fft.rfft2(stack, size)
        return fft.irfft2((transform.real**2 + transform.imag**2).sum(0), size)[lags]

    products = sum_lagged_products(np.where(is_valid, images, 0))
    pair_counts = sum_lagged_products(is_valid.mean(0)[None])
    if not products[centre] > 0:
        return np.ones((1, 1))
    is_sampled = pair_counts > 0.1 * pair_counts[centre]
    correlation = np.where(is_sampled, products, 0) / np.where(is_sampled, pair_counts, 1)
    correlation /= correlation[centre]
    # Truncate at the radius at which the radial profile is no longer significant.
    radii = np.rint(np.hypot(*lags)).astype(int)
    ring_sizes = np.maximum(np.bincount(radii.ravel()), 1)
    profile = np.bincount(radii.ravel(), correlation.ravel()) / ring_sizes
    thresholds = np.maximum(3 / np.sqrt(is_valid.sum() * ring_sizes / 2), MIN_SPATIAL_CORRELATION)
    # A tail near the threshold is tapered gradually, so that no single ring decides on all of it.
    taper = np.cumprod(np.append(1, (profile[:-1] / thresholds[:-1] - 0.5).clip(0, 1)))
    radius = np.count_nonzero(taper > MIN_SPATIAL_CORRELATION) - 1
    if radius < 1 or profile[1] < thresholds[1]:
        return np.ones((1, 1))
    correlation *= np.where(radii > radius, 0, taper[radii])
    return correlation[tuple(slice(max(lag - radius, 0), lag + radius + 1) for lag in centre)]

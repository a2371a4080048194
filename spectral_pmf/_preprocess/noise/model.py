"""The noise model of a cube, as plain arrays."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import convolve1d

from ..._blocks.chunk_reader import ChunkReader
from ..._numerics.pixel_mask import PixelMask
from ..._typing import Array
from .correlation import Correlation

NOISE_FREE_METHOD = "none, so even weights"


@dataclass(frozen=True, eq=False)
class Noise:
    """The sigma of each voxel: its pixel's times its channel's, unless `voxels` is given."""

    mask: PixelMask  #: the fitted pixels
    sigma: Array  #: (pixels,) noise of the fitted pixels in a typical channel
    channel_sigma: Array  #: (channels,) relative noise; NaN in a channel without data
    line_free: Array  #: (channels,) mask of the channels in which the noise was measured
    method: str = "supplied"  #: how the noise was determined; result files store this string
    correlation: Correlation = field(default_factory=Correlation)
    voxels: ChunkReader | None = None  #: per-voxel sigmas, which the product only approximates
    fill_value: float | None = None  #: the value that marks missing data
    blank_weight: float = 0.0  #: weight of the prior that a blank is zero; see `_blocks.weights`
    masked_to_signal: bool = False  #: whether the blanks were masked for being faint
    marks_blanks: bool = False  #: whether errors were supplied for the whole map, and define `mask`

    @property
    def is_nominal(self) -> bool:
        """Whether the noise is absent or truncated, so that `sigma` is only a weight."""
        return self.masked_to_signal or self.method == NOISE_FREE_METHOD

    @cached_property
    def channel_scale(self) -> Array:
        """1 / `channel_sigma`, and zero in the channels without data."""
        return np.nan_to_num(1 / self.channel_sigma)

    @property
    def valid_channels(self) -> Array:
        """The (channels,) mask of the channels with data."""
        return self.channel_scale > 0

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The numbers of fitted pixels and of valid channels."""
        return len(self.sigma), int(np.count_nonzero(self.valid_channels))

    @property
    def n_voxels(self) -> int:
        """The number of fitted voxels, including blanks."""
        return self.shape[0] * self.shape[1]

    @property
    def dtype(self) -> type:
        """Single precision if its range suffices for the cube's values, or else double."""
        return np.float32 if 1e-30 < self.sigma.min() <= self.sigma.max() < 1e30 else np.float64

    def read_sigma(self, rows: slice) -> Array:
        """Return the (channels, rows, columns) sigmas in ``rows``; NaN where nothing is fitted."""
        image = self.mask.embed(self.sigma[self.mask.get_pixel_slice(rows)], rows)
        if self.voxels is None:
            return self.channel_sigma.astype(self.dtype)[:, None, None] * image.astype(self.dtype)
        sigma = self.voxels.read_matrix(rows).reshape(-1, *image.shape)
        is_fitted = np.isfinite(image) & self.valid_channels[:, None, None]
        return np.where(is_fitted & (sigma > 0) & np.isfinite(sigma), sigma, np.nan)

    def draw(self, rows: slice, seed: int) -> Array:
        """Return ``rows`` of the realization of this noise that ``seed`` determines."""
        shape = len(self.channel_sigma), *self.mask.footprint.shape
        return self.read_sigma(rows) * self.correlation.draw(shape, rows, seed)

    def compute_amplitude_covariance(self, spectra: Array, precision: Array | float = 0.0) -> Array:
        """Return the covariance of a pixel's amplitudes of ``spectra``, for a pixel sigma of one.

        ``spectra`` is (rank, channels), and ``precision`` is that of a prior on each amplitude.
        """
        peaks = np.abs(spectra).max(1, keepdims=True).clip(1e-300)
        design = spectra / peaks * self.channel_scale
        normal_matrix = design @ design.T + np.diag(precision / peaks[:, 0] / peaks[:, 0])
        inverse = np.linalg.pinv(normal_matrix, 1e-12, hermitian=True)
        return self.compute_sum_covariance(inverse @ design / peaks * self.channel_scale)

    def compute_sum_covariance(self, weights: Array) -> Array:
        """Return the covariance of ``weights @ spectrum``, for a pixel sigma of one."""
        scaled = weights * np.nan_to_num(self.channel_sigma)
        return scaled @ convolve1d(scaled, self.correlation.two_sided, mode="constant").T

    def compute_sum_error(self, errors: Array) -> float:
        """Return the standard error of a sum whose terms have the signed (pixels,) ``errors``."""
        unit = float(np.abs(errors).max())
        if not unit > 0:
            return unit
        image = np.zeros(self.mask.box_mask.shape)
        image[self.mask.box_mask] = errors / unit
        return unit * self.correlation.compute_sum_variance(image) ** 0.5

    def select_channels(self, span: slice) -> Noise:
        """Return the noise of blocks that hold only the channels in ``span``."""
        return replace(self, channel_sigma=self.channel_sigma[span], line_free=self.line_free[span])

    def select_pixels(self, pixels: Array) -> Noise:
        """Return the noise restricted to ``pixels``, a mask among the fitted pixels."""
        return self.restrict_to(self.mask.embed(pixels) == 1, self.valid_channels)

    def restrict_to(self, footprint: Array, valid_channels: Array) -> Noise:
        """Return the noise restricted to the masks ``footprint`` and ``valid_channels``."""
        noise = replace(self, channel_sigma=np.where(valid_channels, self.channel_sigma, np.nan))
        if (is_kept := footprint[self.mask.footprint]).all():
            return noise  # Share the per-pixel arrays, of which each segment would hold a copy.
        mask = PixelMask(self.mask.footprint & footprint)
        return replace(noise, mask=mask, sigma=self.sigma[is_kept])

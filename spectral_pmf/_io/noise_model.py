"""`NoiseModel`, the public view of a cube's noise, with units and coordinates."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from spectral_cube.lower_dimensional_structures import OneDSpectrum, Projection

from .._preprocess.noise.model import Noise
from .._typing import Array
from ..exceptions import UnitMismatchError
from . import output_objects
from .grid import Grid


@dataclass(frozen=True, eq=False, repr=False)
class NoiseModel:
    """A cube's noise: its standard deviation in each pixel and channel, and its correlation.

    It is returned by `~spectral_pmf.estimate_noise`, and every result has one as ``result.noise``.
    Pass it as ``noise=`` to use the same errors in several fits.

    Examples
    --------
    >>> noise = spectral_pmf.estimate_noise(spectral_pmf.simulate.blend().cube)
    >>> print(f"{np.nanmedian(noise.map.value):.2f} {noise.map.unit}")
    0.25 K
    """

    _grid: Grid
    _noise: Noise

    @property
    def method(self) -> str:
        """A short description of how the standard deviation was obtained."""
        return self._noise.method

    @property
    def map(self) -> Projection:
        """The standard deviation of each pixel in a typical channel; NaN in blank pixels."""
        sigma = self._noise.mask.embed(self._noise.sigma)
        return output_objects.make_projection(self._grid, sigma, self._grid.unit)

    @property
    def spectrum(self) -> OneDSpectrum:
        """The standard deviation of each channel in the median pixel; NaN in flagged channels."""
        sigma = np.median(self._noise.sigma) * self._noise.channel_sigma
        return output_objects.make_spectrum(self._grid, sigma, self._grid.unit)

    @property
    def line_free(self) -> Array:
        """The mask of the channels that were treated as line-free, shape (n_channels,)."""
        return self._noise.line_free.copy()

    @property
    def channel_correlation(self) -> Array:
        """The autocorrelation at lags of 0, 1, 2, ... channels: the detected lags, then a zero."""
        return np.pad(self._noise.correlation.spectral, (0, 1))

    @property
    def pixel_correlation(self) -> Array:
        """The spatial autocorrelation, as an image with zero lag at its centre."""
        return np.pad(self._noise.correlation.spatial, 1)

    def cube(self) -> Any:
        """Return the standard deviation of every voxel.

        Returns
        -------
        `~spectral_cube.DaskSpectralCube`
        """
        return output_objects.make_lazy_cube(self._grid, self._noise.read_sigma, self._noise.dtype)

    def draw(self, seed: int | None = 0) -> Any:
        """Simulate a cube of noise with this standard deviation and correlation.

        Parameters
        ----------
        seed : int or None
            The same seed gives the same cube; None gives a new one each time.

        Returns
        -------
        `~spectral_cube.DaskSpectralCube`
        """
        entropy = int(np.random.default_rng(seed).integers(2**62))
        draw_chunk = partial(self._noise.draw, seed=entropy)
        return output_objects.make_lazy_cube(self._grid, draw_chunk, self._noise.dtype)

    def __repr__(self) -> str:
        low, median, high = np.percentile(self._noise.sigma, [2, 50, 98])
        spatial = self.pixel_correlation
        y, x = (size // 2 for size in spatial.shape)
        return (
            f"<NoiseModel ({self.method}): sigma {median * self._grid.unit:.3g} "
            f"({low:.3g} to {high:.3g} over the map); correlation "
            f"{self.channel_correlation[1]:.2f} between channels, "
            f"{(spatial[y, x + 1] + spatial[y + 1, x]) / 2:.2f} between pixels>"
        )


def unpack_noise_model(
    model: NoiseModel, grid: Grid, footprint: Array, valid_channels: Array
) -> Noise:
    """Check that a noise model applies to a cube, and return its `Noise` in that cube's unit.

    Parameters
    ----------
    model : NoiseModel
        The model that was passed as ``noise=``.
    grid : Grid
        The grid of the cube to fit.
    footprint : ndarray of bool, shape (ny, nx)
        The pixels to fit, which ``model`` must cover.
    valid_channels : ndarray of bool, shape (n_channels,)
        The channels to fit, which ``model`` must cover.
    """
    noise = model._noise
    unit = model._grid.unit
    if model._grid.shape != grid.shape:
        raise ValueError(
            f"The NoiseModel is for a cube of shape {model._grid.shape}, not {grid.shape}. "
            "Estimate the noise of this cube."
        )
    if not unit.is_equivalent(grid.unit) or (noise.voxels and unit != grid.unit):
        raise UnitMismatchError(
            f"The NoiseModel is in '{unit}', but the cube is in '{grid.unit}'. "
            "Estimate the noise of this cube."
        )
    n_missing_pixels = np.count_nonzero(footprint & ~noise.mask.footprint)
    n_missing_channels = np.count_nonzero(valid_channels & ~noise.valid_channels)
    if (n_missing_pixels or n_missing_channels) and not noise.marks_blanks:
        raise ValueError(
            f"The NoiseModel lacks {n_missing_pixels:,} of the pixels and {n_missing_channels} of "
            "the channels that are to be fitted. Give the region or mask that it was made with, "
            "or estimate the noise of the whole cube."
        )
    return replace(noise, sigma=noise.sigma * unit.to(grid.unit))

"""The `Scene` class, and the line profiles, random fields, noise and headers of all scenes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.wcs import WCS
from radio_beam import Beam
from scipy import fft, ndimage
from spectral_cube import SpectralCube
from spectral_cube.masks import LazyMask

from .._io.spectral_axis import KMS
from .._runtime import lock_warning_filters
from .._typing import Array

# The FWHM of the beam that correlates the noise.
BEAM_FWHM_PIXELS = 4.0


@dataclass(frozen=True, eq=False)
class Scene:
    """A simulated cube and its ground truth, with the components in order of velocity."""

    cube: SpectralCube  #: The noisy cube.
    spectra: Array  #: Profiles, (components, channels), with a peak of one.
    weights: Array  #: Peak temperatures in K, (components, rows, columns).
    velocities: u.Quantity  #: The centroid of each component in each pixel.
    flux: u.Quantity  #: Each component's integrated intensity, summed over the pixels.
    noise: u.Quantity  #: The true sigma, in a shape that ``noise=`` accepts.
    #: 2.355 times each line's dispersion in each pixel; None if the widths are constant.
    widths: u.Quantity | None = None
    #: Each line's integrated intensity in each pixel; None if the widths are constant.
    intensities: u.Quantity | None = None

    @property
    def flux_fraction(self) -> Array:
        """Each component's fraction of the total flux."""
        return (self.flux / self.flux.sum()).value


@dataclass(frozen=True)
class LineProfile:
    """A Gaussian line profile with an optional blue wing, normalized to a peak of one."""

    centre: float  #: in channels
    sigma: float  #: in channels
    wing: float = 0.0  #: the relative height of a Gaussian 1.5 times as wide, at -2 sigma

    def __call__(self, channels: Array) -> Array:
        """Return the profile at the fractional channel indices ``channels``, of any shape."""
        peak = self._evaluate(np.linspace(-1, 1, 201)).max()
        return self._evaluate((channels - self.centre) / self.sigma) / peak

    def _evaluate(self, z: Array) -> Array:
        """Return the unnormalized profile at the offsets ``z`` from the centre, in sigmas."""
        return np.exp(-0.5 * z**2) + self.wing * np.exp(-0.5 * ((z + 2) / 1.5) ** 2)


def draw_fields(count: int, shape: tuple[int, ...], seed: int, scale: float = 1 / 12) -> Array:
    """Draw ``count`` periodic Gaussian random fields with zero mean and unit variance.

    ``shape`` is (ny, nx), and the result has shape (count, ny, nx). ``scale`` is the sigma of the
    smoothing kernel, as a fraction of the map's side.
    """
    white = fft.rfft2(np.random.default_rng(seed).standard_normal((count, *shape)))
    smooth = ndimage.fourier_gaussian(white, (0, shape[0] * scale, shape[1] * scale), n=shape[1])
    fields = fft.irfft2(smooth, shape)
    fields -= fields.mean((1, 2), keepdims=True)
    return fields / fields.std((1, 2), keepdims=True)


def _draw_smoothed_noise(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Draw unit-variance noise of ``shape`` (n_channels, ny, nx), Hanning- and beam-smoothed."""
    sigma = BEAM_FWHM_PIXELS / np.sqrt(8 * np.log(2))
    margin = 2 * int(BEAM_FWHM_PIXELS)
    padded_shape = shape[0] + 2, shape[1] + 2 * margin, shape[2] + 2 * margin
    noise = rng.standard_normal(padded_shape, np.float32)
    noise = noise[:-2] + 2 * noise[1:-1] + noise[2:]
    noise = ndimage.gaussian_filter(noise, (0, sigma, sigma))[:, margin:-margin, margin:-margin]
    return noise / noise.std()


@lock_warning_filters()
def simulate_scene(
    lines: Sequence[LineProfile],
    weights: Array,
    n_channels: int,
    sigma: float | np.float32 | Array,
    seeds: list[int],
    correlated: bool,
    *,
    shifts: Array | None = None,
    blank_fraction: float = 0.0,
    cards: dict | None = None,
) -> Scene:
    """Simulate a cube as a weighted sum of line profiles plus Gaussian noise.

    Parameters
    ----------
    lines : sequence of LineProfile
        The profile of each component.
    weights : ndarray, shape (n_components, ny, nx)
        The peak temperature of each component, in K.
    n_channels : int
        The number of channels.
    sigma : float or ndarray
        The standard deviation of the noise in K, broadcastable to the cube.
    seeds : list of int
        The seed sequence of the noise and the blank voxels.
    correlated : bool
        Whether the noise is correlated between pixels and between channels.
    shifts : ndarray, shape (n_components, ny, nx), optional
        The Doppler shift of each component, in channels.
    blank_fraction : float
        The probability that a voxel is set to NaN.
    cards : dict, optional
        FITS cards that override those of `build_header`.
    """
    shape = (n_channels, *weights.shape[1:])
    rng = np.random.default_rng([*seeds, 2])
    data = _draw_smoothed_noise(shape, rng) if correlated else rng.standard_normal(shape, "f4")
    data *= sigma
    channels = np.arange(n_channels, dtype=float)
    spectra = np.reshape([line(channels) for line in lines], (-1, n_channels))
    if shifts is None:
        for plane, heights in zip(data, spectra.T):  # one channel at a time, to save memory
            plane += np.tensordot(heights, weights, 1)
    else:
        for line, weight, shift in zip(lines, weights, shifts):
            data += weight * line(channels[:, None, None] - shift)
    if blank_fraction:
        data[rng.random(shape, np.float32) < blank_fraction] = np.nan

    header = build_header(shape, BEAM_FWHM_PIXELS * correlated)
    header.update(cards or {})
    cube = build_cube(data, header)
    centroids = (spectra @ channels / spectra.sum(1))[:, None, None] + 0 * weights
    centroids += 0 if shifts is None else shifts
    velocities = header["CRVAL3"] + (centroids + 1 - header["CRPIX3"]) * header["CDELT3"]
    flux = np.nansum(weights, (1, 2)) * spectra.sum(1) * header["CDELT3"]
    return Scene(cube, spectra, weights, velocities * KMS, flux * u.K * KMS, sigma * u.K)


@lock_warning_filters()
def build_cube(data: Array, header: fits.Header, unit: str = "K") -> SpectralCube:
    """Return a cube of ``data``, (n_channels, ny, nx) in ``unit``, masked where not finite."""
    wcs = WCS(header)
    mask = LazyMask(np.isfinite, data=data, wcs=wcs)
    return SpectralCube(data, wcs, mask, meta={"BUNIT": unit}, header=header)


def build_header(shape: tuple[int, ...], beam_fwhm: float) -> fits.Header:
    """Return the header of a CO 1-0 cube with pixels of 10 arcsec and channels of 0.2 km/s.

    ``shape`` is (n_channels, ny, nx). ``beam_fwhm`` is in pixels; zero omits the beam.
    """
    pixel_deg = 10 / 3600
    axes = [
        ("RA---TAN", "deg", 52.0, -pixel_deg, (shape[2] + 1) / 2),
        ("DEC--TAN", "deg", 31.0, pixel_deg, (shape[1] + 1) / 2),
        ("VRAD", "km/s", 0.0, 0.2, shape[0] // 2 + 1),
    ]
    header = fits.Header({"OBJECT": "Simulation", "RESTFRQ": 115.2712018e9, "SPECSYS": "LSRK"})
    for index, axis in enumerate(axes, 1):
        for key, value in zip(("CTYPE", "CUNIT", "CRVAL", "CDELT", "CRPIX"), axis):
            header[f"{key}{index}"] = value
    if beam_fwhm:
        header.update(Beam(beam_fwhm * pixel_deg * u.deg).to_header_keywords())
    return header

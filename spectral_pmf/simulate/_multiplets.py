"""Scenes whose components have several lines."""

import numpy as np
from astropy import units as u
from astropy.stats import gaussian_sigma_to_fwhm
from spectral_cube import SpectralCube

from .._io.multiplets import KNOWN_MULTIPLETS
from .._io.spectral_axis import C_KMS, KMS
from .._typing import Array
from ._scene import Scene, build_cube, build_header, draw_fields

# The frequencies of N2H+ 1-0 in MHz, with the statistical weights of the upper levels (Caselli et
# al. 1995, ApJ 455, L77).
_N2HP_LINES = {
    93171.621: 1,
    93171.917: 5,
    93172.053: 3,
    93173.480: 5,
    93173.777: 7,
    93173.967: 3,
    93176.265: 3,
}


def hyperfine(
    peak: float = 5.0, seed: int = 0, *, size: int = 40, noise_seed: int | None = None
) -> Scene:
    """Simulate two clouds in the seven lines of N2H+ 1-0, about 1.5 km/s apart, in noise of 1 K.

    Parameters
    ----------
    peak : float
        The peak temperature of the first cloud, in K. That of the second is 0.8 times this.
    seed, noise_seed
        As in `blend`.
    size : int
        The side of the map, in pixels.

    Returns
    -------
    Scene
        256 channels of 0.1 km/s. Its ``widths`` are those of a single line.
    """
    fields = np.tanh(draw_fields(6, (size, size), seed, 1 / 7))
    axis = 0.1 * np.arange(-128, 128)
    y, x = np.meshgrid(*2 * [np.linspace(-1.5, 1.5, size)], indexing="ij")
    centres = np.array([-0.75, 0.75])[:, None, None] + 0.3 * fields[:2]
    sigmas = 0.25 * (1 + 0.25 * fields[2:4])
    rest_mhz = 93173.777
    cubes = np.zeros((2, len(axis), size, size))
    for frequency, weight in _N2HP_LINES.items():
        line_centres = centres + C_KMS * (1 - frequency / rest_mhz)
        cubes += weight * _evaluate_gaussians(axis, line_centres, sigmas)
    maps = [np.exp(-0.5 * ((x - x_centre) ** 2 + y**2)) for x_centre in (-0.4, 0.4)]
    cubes *= (maps * (1 + 0.3 * fields[4:]))[:, None]
    cubes *= (peak * np.array([1, 0.8]) / cubes.max((1, 2, 3)))[:, None, None, None]
    header = build_header(cubes.shape[1:], 0)
    header.update(CDELT3=0.1, RESTFRQ=1e6 * rest_mhz)
    noise = np.random.default_rng([seed, noise_seed or 0, 2]).standard_normal(cubes.shape[1:])
    cube = build_cube((cubes.sum(0) + noise).astype(np.float32), header)
    return _build_scene(cube, cubes, centres, sigmas, 0.1 * KMS)


def optical(
    peak: float = 20.0, seed: int = 0, *, size: int = 40, noise_seed: int | None = None
) -> Scene:
    """Simulate a rotating galaxy at a redshift of 0.02, in H-alpha, [NII] and its continuum.

    The total flux of the two [NII] lines is 0.6 times that of H-alpha, and the ratio decreases with
    radius. The wavelengths are in air, and the noise has a standard deviation of one.

    Parameters
    ----------
    peak : float
        The peak of H-alpha in its brightest pixel.
    seed, noise_seed
        As in `blend`.
    size : int
        The side of the map, in pixels.

    Returns
    -------
    Scene
        240 channels of 1.25 Angstrom. Its two components are H-alpha and [NII].
    """
    rng = np.random.default_rng([seed, noise_seed or 0, 2])
    axis = 6550 + 1.25 * np.arange(240)
    y, x = np.meshgrid(*2 * [np.linspace(-1, 1, size)], indexing="ij")
    rotated = (x + 1j * y) * np.exp(-0.5j)
    radius = np.hypot(rotated.real, 1.5 * rotated.imag)
    velocity = 180 * rotated.real / np.hypot(radius, 0.25)
    dispersion = 70 + 50 * np.exp(-((radius / 0.3) ** 2))
    clumps = np.tanh(draw_fields(1, (size, size), seed, 1 / 20)[0])
    intensity = np.exp(-radius / 0.45) * (1 + 0.4 * clumps)
    ratio = 0.5 + np.exp(-((radius / 0.35) ** 2))
    ratio *= 0.6 * intensity.sum() / (intensity * ratio).sum()

    def simulate_line(rest_wavelength: float) -> Array:
        """Return the cube of a line at ``rest_wavelength`` in Angstrom, with a uniform flux."""
        wavelength = 1.02 * rest_wavelength * (1 + velocity / C_KMS)
        sigma = wavelength * dispersion / C_KMS
        return _evaluate_gaussians(axis, wavelength[None], sigma[None])[0] / sigma

    nii_doublet = 0.75 * simulate_line(6583.45) + 0.25 * simulate_line(6548.05)
    cubes = intensity * np.array([simulate_line(6562.80), ratio * nii_doublet])
    cubes *= peak / cubes[0].max()
    continuum = np.linspace(1, 1.2, len(axis))[:, None, None] * peak * np.exp(-radius / 0.35)
    header = build_header(cubes.shape[1:], 0)
    header.update(CTYPE3="AWAV", CUNIT3="Angstrom", CRVAL3=axis[0], CDELT3=1.25, CRPIX3=1)
    header.update(CDELT1=-0.2 / 3600, CDELT2=0.2 / 3600, SPECSYS="BARYCENT")
    del header["RESTFRQ"]
    data = cubes.sum(0) + continuum + rng.standard_normal(cubes.shape[1:])
    cube = build_cube(data.astype(np.float32), header, "1e-18 erg / (Angstrom s cm2)")
    centres, sigmas = np.array([velocity] * 2), np.array([dispersion] * 2)
    return _build_scene(cube, cubes, centres, sigmas, 1.25 * u.AA)


def _evaluate_gaussians(axis: Array, centres: Array, sigmas: Array) -> Array:
    """Return Gaussians of unit peak on ``axis``, shape (n_components, n_channels, ny, nx).

    ``centres`` and ``sigmas`` have shape (n_components, ny, nx), and the unit of ``axis``.
    """
    return np.exp(-0.5 * ((axis[:, None, None] - centres[:, None]) / sigmas[:, None]) ** 2)


def _build_scene(
    cube: SpectralCube, cubes: Array, centres: Array, sigmas: Array, step: u.Quantity
) -> Scene:
    """Return the `Scene` of a cube with a noise of one, given its noise-free components.

    Parameters
    ----------
    cube : `~spectral_cube.SpectralCube`
        The noisy cube.
    cubes : ndarray, shape (n_components, n_channels, ny, nx)
        The noise-free cube of each component, in the unit of ``cube``.
    centres, sigmas : ndarray, shape (n_components, ny, nx)
        The velocity and the dispersion of each component, in km/s.
    step : `~astropy.units.Quantity`
        The channel width.
    """
    spectra = cubes.sum((2, 3))
    intensities = cubes.sum(1) * step * cube.unit
    return Scene(
        cube,
        spectra / spectra.max(1, keepdims=True),
        cubes.max(1),
        centres * KMS,
        intensities.sum((1, 2)),
        1 * cube.unit,
        widths=sigmas * gaussian_sigma_to_fwhm * KMS,
        intensities=intensities,
    )


def ammonia(temperature: float = 11.0, seed: int = 0) -> tuple[SpectralCube, SpectralCube]:
    """Simulate a dense core in the (1,1) and (2,2) lines of NH3, in noise of 0.2 K.

    The (1,1) line has an optical depth of 6 at the centre, an FWHM of 0.47 km/s, and would reach
    5 K if it were opaque.

    Parameters
    ----------
    temperature : float
        The rotation temperature, in K.
    seed : int
        The random seed of the noise.

    Returns
    -------
    tuple of `~spectral_cube.SpectralCube`
        The cubes of the (1,1) and the (2,2) line.
    """
    shape = 560, 24, 24
    axis = 0.1 * (np.arange(shape[0])[:, None, None] - shape[0] // 2)
    y, x = np.mgrid[: shape[1], : shape[2]] - 11.5
    tau_11 = 6 * np.exp(-(x**2 + y**2) / 150)
    rng = np.random.default_rng(seed)

    def simulate_cube(name: str, tau: Array) -> SpectralCube:
        """Return the cube of the multiplet ``name``, with total optical depth ``tau``, (ny, nx)."""
        megahertz, groups = KNOWN_MULTIPLETS[name]
        offsets, strengths = zip(*(line for group in groups for line in group.items()))
        gaussians = (np.exp(-0.5 * ((axis - offset - x / 60) / 0.2) ** 2) for offset in offsets)
        profile = sum(strength * gaussian for strength, gaussian in zip(strengths, gaussians))
        profile /= sum(strengths)
        data = 5 * -np.expm1(-tau * profile) + rng.normal(0, 0.2, shape)
        header = build_header(shape, 0)
        header.update(RESTFRQ=1e6 * megahertz, CDELT3=0.1)
        return build_cube(data.astype(np.float32), header)

    ratio = 20 / 9 * np.exp(-41.5 / temperature)
    return simulate_cube("NH3 (1,1)", tau_11), simulate_cube("NH3 (2,2)", ratio * tau_11)

"""Scenes whose line velocities vary over the sky."""

import numpy as np
from astropy import units as u
from astropy.stats import gaussian_fwhm_to_sigma, gaussian_sigma_to_fwhm
from scipy import fft, ndimage
from scipy.special import expit

from .._io.spectral_axis import KMS
from .._typing import Array
from ._scene import LineProfile, Scene, build_cube, build_header, draw_fields, simulate_scene


def gradient(
    seed: int = 0,
    *,
    components: int = 2,
    size: int = 64,
    correlated: bool = False,
    noise_seed: int | None = None,
) -> Scene:
    """Simulate lines 10 to 20 channels apart, shifted by random fields of 3 to 4 channels rms.

    Parameters
    ----------
    seed, correlated, noise_seed
        As in `blend`.
    components : {1, 2}
        The number of lines. The first has a blue wing.
    size : int
        The side of the map, in pixels.

    Returns
    -------
    Scene
        128 channels, with a noise of 0.15 K.
    """
    if components not in (1, 2):
        raise ValueError(f"components must be 1 or 2; got {components!r}.")
    rng = np.random.default_rng([seed, 1])
    separation = rng.uniform(10, 20)
    fields = draw_fields(4, (size, size), seed)
    lines = [LineProfile(64 - separation / 2, 4, wing=0.25), LineProfile(64 + separation / 2, 3)]
    weights = 1.5 * (1 + 0.6 * fields[:components]).clip(0)
    shifts = (rng.uniform(3, 4, (2, 1, 1)) * fields[2:])[:components]
    seeds = [seed, noise_seed or 0]
    return simulate_scene(lines[:components], weights, 128, 0.15, seeds, correlated, shifts=shifts)


def line_scene(
    kind: str = "smooth",
    peak: float = 5.0,
    seed: int = 0,
    *,
    beam: float = 0.0,
    shape: tuple[int, int, int] = (128, 48, 48),
    noise_seed: int | None = None,
) -> Scene:
    """Simulate lines whose velocities and widths vary over the sky, in noise of 1 K.

    Parameters
    ----------
    kind : {"smooth", "blended", "turbulent", "disc"}
        One cloud whose centre (within 8 channels) and sigma (4, within 35%) vary smoothly; two
        such clouds, 1.5 to 4 sigma apart; one of fixed width with a turbulent velocity field; or
        a rotating disc, inclined by 60 degrees and smeared by the beam.
    peak : float
        The peak temperature of the first line, in K.
    seed, noise_seed
        As in `blend`.
    beam : float
        The FWHM in pixels over which the noise is correlated; 0 for white noise.
    shape : tuple of int
        Channels, rows and columns.

    Returns
    -------
    Scene
        Its ``weights`` are each line's peak, and its ``spectra`` the mean profiles.
    """
    if kind not in ("smooth", "blended", "turbulent", "disc"):
        raise ValueError(f"kind must be 'smooth', 'blended', 'turbulent' or 'disc'; got {kind!r}.")
    offsets = np.arange(shape[0], dtype=np.float32)[:, None, None] - shape[0] // 2
    if kind == "disc":
        cubes = [_simulate_disc(offsets, shape[1:], seed, beam)]
    else:
        cubes = _simulate_clouds(kind, offsets, shape[1:], seed)
    cubes = peak / cubes[0].max() * np.array(cubes)
    data = np.random.default_rng([seed, noise_seed or 0, 2]).standard_normal(shape, np.float32)
    data = ndimage.gaussian_filter(data, (0, *[beam * gaussian_fwhm_to_sigma] * 2), mode="wrap")
    data = data / data.std() + cubes.sum(0)
    totals = cubes.sum(1).clip(1e-30)
    centres = np.sum(cubes * offsets, axis=1) / totals
    sigmas = np.sqrt(np.sum(cubes * (offsets - centres[:, None]) ** 2, axis=1) / totals)
    header = build_header(shape, beam)
    spectra = cubes.sum((2, 3))
    step = header["CDELT3"] * KMS
    return Scene(
        build_cube(data, header),
        spectra / spectra.max(1, keepdims=True),
        cubes.max(1),
        centres * step,
        totals.sum((1, 2), float) * step * u.K,
        1 * u.K,
        widths=sigmas * gaussian_sigma_to_fwhm * step,
        intensities=totals * step * u.K,
    )


def _simulate_clouds(kind: str, offsets: Array, shape: tuple[int, ...], seed: int) -> list[Array]:
    """Return a noise-free cube, shape (n_channels, ny, nx), for each cloud of a `line_scene`.

    ``kind`` is "smooth", "blended" or "turbulent". ``offsets``, shape (n_channels, 1, 1), is each
    channel's offset from the central channel, and ``shape`` is (ny, nx).
    """
    fields = draw_fields(6, shape, seed, 7 / 48)
    # Each field is rescaled to [-1, 1]. Fields 2-3 modulate the intensities, and 4-5 the widths.
    ranges = np.ptp(fields, (1, 2), keepdims=True)
    fields = 2 * (fields - fields.min((1, 2), keepdims=True)) / ranges - 1
    centre, separation = fields[:2]
    y, x = (np.linspace(-2, 2, size) for size in shape)
    # Each cloud has an x position, a relative peak, and a map of its shift in channels.
    clouds = [(0.0, 1.0, 8 * centre)]
    if kind == "blended":
        offset = 5.5 + 2.5 * separation
        clouds = [(-0.4, 1.0, 5 * centre - offset), (0.4, 0.8, 5 * centre + offset)]
    elif kind == "turbulent":  # the velocity field has a power spectrum of slope -3
        wavenumbers = np.hypot(fft.fftfreq(shape[0])[:, None], fft.rfftfreq(shape[1]))
        white = fft.rfft2(np.random.default_rng([seed, 1]).standard_normal(shape))
        field = fft.irfft2(white * np.where(wavenumbers > 0, wavenumbers, np.inf) ** -1.5, shape)
        clouds = [(0.0, 1.0, 4 * field / field.std())]
        fields[4] = 0
    cubes = []
    for (x_centre, height, shifts), clumps, widths in zip(clouds, fields[2:4], fields[4:]):
        image = np.exp(-0.5 * ((x - x_centre) ** 2 + y[:, None] ** 2)) * (1 + 0.3 * clumps)
        z = (offsets - shifts.astype("f4")) / (4 + 1.4 * widths).astype("f4")
        cubes.append(np.exp(-0.5 * z**2) * (height * image / image.max()).astype("f4"))
    return cubes


def _simulate_disc(offsets: Array, shape: tuple[int, ...], seed: int, beam: float) -> Array:
    """Return the noise-free cube of a rotating spiral disc, shape (n_channels, ny, nx).

    ``offsets`` and ``shape`` are as in `_simulate_clouds`. ``seed`` sets the position angle, and
    ``beam`` is the FWHM of the beam in pixels.
    """
    y, x = np.meshgrid(*(np.linspace(-24, 24, size) for size in shape), indexing="ij")
    rotated = (x + 1j * y) * np.exp(1j * np.random.default_rng(seed).uniform(0, np.pi))
    deprojected = rotated.real + 2j * rotated.imag
    radius = np.abs(deprojected)
    azimuth = np.angle(deprojected)
    image = np.exp(-radius / 14) * (1 + 0.3 * np.cos(2 * azimuth - radius / 3)) * expit(20 - radius)
    shifts = 80 / np.pi * np.arctan(radius / 3) * np.cos(azimuth)
    cube = (image * np.exp(-0.5 * ((offsets - shifts) / 3) ** 2)).astype(np.float32)
    return ndimage.gaussian_filter(cube, (0, *[beam * gaussian_fwhm_to_sigma] * 2), mode="constant")

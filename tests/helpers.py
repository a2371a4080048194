"""Builders of synthetic cubes and headers, and comparisons shared by the tests."""

import re

import numpy as np
from astropy import units as u
from astropy.io import fits
from scipy.ndimage import gaussian_filter
from spectral_cube import SpectralCube

KMS = u.km / u.s


def stack_values(items):
    """Return the values of the quantities in ``items``, stacked along a new first axis."""
    return np.array([item.value for item in items])


def get_data(cube):
    """Return a unitless copy of the data of ``cube``, with NaN in masked voxels."""
    return np.array(cube.filled_data[:].value)


def compute_cosines(first, second):
    """Return the cosine similarity of each row of ``first`` with the same row of ``second``."""
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def make_hdu_like(cube, data=None, **cards):
    """Return ``cube`` as an HDU, optionally replacing its ``data`` and header ``cards``.

    A card set to None is removed.
    """
    header = cube.header.copy()
    for key, value in cards.items():
        if value is None:
            header.remove(key, ignore_missing=True)
        else:
            header[key] = value
    return fits.PrimaryHDU(get_data(cube) if data is None else data, header)


def make_cube_like(cube, data=None, **cards):
    """Return a copy of ``cube``, optionally replacing its ``data`` and header ``cards``."""
    return SpectralCube.read(make_hdu_like(cube, data, **cards))


def make_multibeam_hdus(cube, sizes):
    """Return ``cube`` as an HDUList with a table of circular beams of FWHM ``sizes`` (arcsec)."""
    columns = [("BMAJ", "arcsec", sizes), ("BMIN", "arcsec", sizes), ("BPA", "deg", 0 * sizes)]
    beam_columns = [fits.Column(name, "D", unit, array=array) for name, unit, array in columns]
    return fits.HDUList(
        [make_hdu_like(cube), fits.BinTableHDU.from_columns(beam_columns, name="BEAMS")]
    )


def assert_results_close(result, reference, scale=1.0, tolerance=0.03):
    """Assert that ``result`` has the velocities of ``reference`` and ``scale`` times its fluxes.

    Fluxes must agree to the relative ``tolerance``, and velocities to ``10 * tolerance`` channels.
    """
    channel_width = np.abs(np.diff(reference.spectra[0].spectral_axis)).mean()
    assert u.allclose(
        result.table["velocity"], reference.table["velocity"], atol=10 * tolerance * channel_width
    )
    np.testing.assert_allclose(
        result.table["flux"].value, scale * reference.table["flux"].value, rtol=tolerance
    )


C_KMS = 299792.458  # speed of light, km/s


def make_line_data(shape=(48, 12, 14), centre=27.3, width=2.5, noise=0.002, seed=0):
    """Return the noisy and the noise-free data of a Gaussian line with a Gaussian map.

    ``centre`` and the standard deviation ``width`` are in channels; ``noise`` is the noise sigma.
    """
    channel, y, x = np.indices(shape)
    amplitudes = np.exp(-((x - 0.4 * shape[2]) ** 2 + (y - 0.55 * shape[1]) ** 2) / 30)
    signal = 5 * amplitudes * np.exp(-0.5 * ((channel - centre) / width) ** 2)
    return (signal + noise * np.random.default_rng(seed).normal(size=shape)).astype("f4"), signal


def make_header(**cards):
    """Return a header with 3.6 arcsec pixels and 0.5 km/s channels, updated with ``cards``.

    A card set to None is removed.
    """
    axes = [("RA---TAN", "deg", 50, -1e-3, 7), ("DEC--TAN", "deg", 30, 1e-3, 6)]
    defaults = {"BUNIT": "K", "SPECSYS": "LSRK"}
    for axis_number, axis in enumerate([*axes, ("VRAD", "m/s", 0, 500, 1)], 1):
        keys = ("CTYPE", "CUNIT", "CRVAL", "CDELT", "CRPIX")
        defaults |= {f"{key}{axis_number}": value for key, value in zip(keys, axis)}
    return fits.Header(
        {key: value for key, value in (defaults | cards).items() if value is not None}
    )


def write_fits(data, header, *extensions, name="cube.fits"):
    """Write ``data``, ``header`` and ``extensions`` to the FITS file ``name``; return ``name``."""
    fits.HDUList([fits.PrimaryHDU(data, header), *extensions]).writeto(name, overwrite=True)
    return name


def permute_axes(data, header, order):
    """Return ``data`` and ``header`` with zero-based FITS axis ``order[n]`` moved to axis n."""
    axis_numbers = {str(old + 1): str(new + 1) for new, old in enumerate(order)}
    cards = {}
    for key, value in header.items():
        if re.fullmatch(r"(CD|PC)\d_\d|(CTYPE|CUNIT|CRVAL|CDELT|CRPIX)\d", key):
            key = "".join(axis_numbers.get(character, character) for character in key)
        elif re.fullmatch(r"PS\d_\d", key):
            key = f"PS{axis_numbers[key[2]]}{key[3:]}"
        cards[key] = value
    return np.ascontiguousarray(data.T.transpose(order).T), fits.Header(cards)


def make_gaussian(peak, centre=64, width=4, position=(24, 24), size=8, shape=(128, 48, 48)):
    """Return a noise-free array of a Gaussian line with a Gaussian map and amplitude ``peak``.

    ``centre`` and the standard deviation ``width`` are in channels; an infinite ``width`` gives a
    continuum. ``position`` (y, x) and the standard deviation ``size`` are in pixels.
    """
    channel, y, x = np.ogrid[: shape[0], : shape[1], : shape[2]]
    squared_distance = ((channel - centre) / width) ** 2 + (
        (y - position[0]) ** 2 + (x - position[1]) ** 2
    ) / size**2
    return peak * np.exp(-0.5 * squared_distance)


def draw_noise(shape=(128, 48, 48), seed=0, beam=0, hanning=False):
    """Return Gaussian noise of unit variance.

    It is smoothed spatially to a FWHM of ``beam`` pixels, and spectrally if ``hanning`` is true.
    """
    noise = np.random.default_rng(seed).standard_normal((shape[0] + 2, *shape[1:]))
    noise = noise[:-2] + 2 * noise[1:-1] + noise[2:] if hanning else noise[2:]
    noise = gaussian_filter(noise, (0, beam / 2.355, beam / 2.355), mode="wrap")
    return noise / noise.std()


def make_kelvin_cube(data):
    """Return ``data`` as a float32 cube in K, with 1 km/s channels starting at 0 km/s."""
    header = make_header(CDELT3=1000)
    return SpectralCube.read(fits.PrimaryHDU(np.asarray(data, "f4"), header))


def sum_flux(result):
    """Return the sum of the ``flux`` column of ``result.table``, without its unit."""
    return result.table["flux"].value.sum()


def make_line_pair(separation=14):
    """Return two cospatial lines, ``separation`` channels apart, with a flux ratio of 0.8."""
    shape = 48, 14, 14
    return sum(
        make_gaussian(peak, centre, 2.5, (7, 7), 12, shape)
        for peak, centre in ((30, 17), (24, 17 + separation))
    )


def make_line_pair_cube(data, separation=14, names="ab", **cards):
    """Return ``data`` as a cube with a frequency axis, and the line list for `make_line_pair`."""
    axis = {"CTYPE3": "FREQ", "CUNIT3": "Hz", "CRVAL3": 1e11, "CRPIX3": 18, "CDELT3": 1e6}
    cube = SpectralCube.read(fits.PrimaryHDU(data.astype("f4"), make_header(**axis | cards)))
    return cube, dict(zip(names, [1e5, 1e5 + separation] * u.MHz))

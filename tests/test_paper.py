"""Test the products for publication: apertures, integrated spectra, catalogs and FITS maps."""

import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from astropy.table import QTable
from helpers import (
    draw_noise,
    get_data,
    make_cube_like,
    make_gaussian,
    make_kelvin_cube,
    stack_values,
)
from regions import CirclePixelRegion, PixCoord
from spectral_cube.lower_dimensional_structures import Projection

from spectral_pmf import simulate
from spectral_pmf._products.tables import format_measurements

APERTURE = CirclePixelRegion(PixCoord(22, 17), 11)
APERTURE_MASK = np.hypot(*(np.indices((40, 40)) - np.array([17, 22])[:, None, None])) < 11


def generate_component_cubes(scene):
    """Yield each component's noise-free cube: its profile, shifted to each pixel's velocity."""
    axis = scene.cube.spectral_axis.to_value("km/s")
    for profile, weights, velocities in zip(scene.spectra, scene.weights, scene.velocities.value):
        offsets = axis[:, None, None] - velocities + axis @ profile / profile.sum()
        yield weights * np.interp(offsets, axis, profile)


def test_aperture_recovers_true_flux_velocity_and_spectrum(doppler_scene, doppler_result):
    table, axis = (
        doppler_result.table_in(APERTURE),
        doppler_scene.cube.spectral_axis.to_value("km/s"),
    )
    for k, cube in enumerate(generate_component_cubes(doppler_scene)):
        expected, actual = (
            cube[:, APERTURE_MASK].sum(1),
            doppler_result.integrated_spectrum(k, APERTURE),
        )
        assert table["flux"][k].value == pytest.approx(0.2 * expected.sum(), rel=0.03)
        centroid = axis @ expected / expected.sum()
        assert table["velocity"][k].value == pytest.approx(centroid, abs=0.03)
        assert np.abs(actual.value - expected).max() < 0.03 * expected.max()
        assert 0.2 * actual.value.sum() == pytest.approx(table["flux"][k].value, rel=1e-3)
    full_map_table = doppler_result.table_in(CirclePixelRegion(PixCoord(20, 20), 99))
    for name in doppler_result.table.colnames:
        np.testing.assert_allclose(full_map_table[name], doppler_result.table[name], rtol=0.02)
    with pytest.raises(ValueError, match="no pixel"):
        doppler_result.table_in(CirclePixelRegion(PixCoord(200, 20), 3))


def test_aperture_and_total_flux_errors_match_scatter():
    truth = make_gaussian(4, 58, shape=(128, 40, 40), position=(17, 18)) + make_gaussian(
        4, 68, shape=(128, 40, 40)
    )
    results = [make_kelvin_cube(truth + draw_noise(truth.shape, seed)).pmf(2) for seed in range(24)]
    total_fluxes = u.Quantity([result.total_flux for result in results])
    assert float(total_fluxes.std() / results[0].total_flux_error) == pytest.approx(1, abs=0.4)
    aperture = CirclePixelRegion(PixCoord(20, 20), 3)
    fluxes = u.Quantity([result.table_in(aperture)["flux"] for result in results])
    ratios = fluxes.std(0) / results[0].table_in(aperture)["flux_error"]
    np.testing.assert_allclose(ratios.value, 1, atol=0.45)


def test_integrated_spectrum_is_in_jansky_and_has_w50_and_w20():
    data = make_gaussian(30, 64, 5) + draw_noise()
    cube = make_cube_like(make_kelvin_cube(data), BUNIT="Jy/beam", BMAJ=0.004, BMIN=0.004, BPA=0)
    spectrum = cube.pmf(1).integrated_spectrum()
    pixels_per_beam = np.pi / (4 * np.log(2)) * 4**2
    assert spectrum.unit == u.Jy and spectrum.spectral_axis.unit == u.km / u.s
    expected_spectrum = make_gaussian(30, 64, 5).sum((1, 2)) / pixels_per_beam
    np.testing.assert_allclose(spectrum.value, expected_spectrum, atol=8)
    for name, peak_fraction in [("W50", 0.5), ("W20", 0.2)]:
        expected = 10 * np.sqrt(-2 * np.log(peak_fraction))
        assert spectrum.meta[name].to_value("km/s") == pytest.approx(expected, rel=0.01)
    assert np.isnan(cube[58:].pmf(1).integrated_spectrum().meta["W20"])


def test_catalog_columns_match_maps(doppler_result, blend_result):
    doppler_result.errors(replicates=3)
    table = doppler_result.catalog()
    k, y, x = (np.asarray(table[name]) for name in ("factor", "y", "x"))
    assert len(table) == np.isfinite(stack_values(doppler_result.velocity_maps)).sum()
    for column, maps in [
        ("intensity", doppler_result.intensity_maps),
        ("velocity", doppler_result.velocity_maps),
        ("fwhm", doppler_result.width_maps),
        ("velocity_error", doppler_result.errors().velocity_maps),
    ]:
        np.testing.assert_allclose(table[column].value, stack_values(maps)[k, y, x], rtol=1e-5)
    coordinates = doppler_result.maps[0].wcs.pixel_to_world(x, y)
    assert u.allclose(table["ra"], coordinates.ra) and u.allclose(table["dec"], coordinates.dec)
    table.write("catalog.fits")
    assert QTable.read("catalog.fits")["fwhm"].unit == u.km / u.s
    nmf_catalog = blend_result.catalog()
    assert (nmf_catalog["intensity"] > 4 * nmf_catalog["intensity_error"]).all()
    assert len(nmf_catalog) < len(blend_result.with_threshold(0).catalog()) == 3 * 64 * 64


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (12.3456, 0.123, ("12.35", "0.12")),
        (1186532.4, 3440, ("1186500", "3400")),
        (0.5, 0.0996, ("0.50", "0.10")),
        (5.77e8, 1.7e7, ("5.77e8", "0.17e8")),
        (21.3, 2140, ("20", "2100")),
        (-0.077989414718, 1e-17, ("-0.077989", "0")),
        (3.0, 0.0, ("3", "0")),
    ],
)
def test_values_are_rounded_to_precision_of_errors(value, error, expected):
    assert format_measurements([value], [error]) == ([expected[0]], [expected[1]])


def test_repr_includes_total_flux_and_error(blend_result):
    (line,) = [line for line in repr(blend_result).splitlines() if "total" in line]
    flux, error = map(float, line.split()[1:])
    assert abs(flux - blend_result.table["flux"].value.sum()) < 1
    assert error == pytest.approx(blend_result.total_flux_error.value, rel=0.05)


def generate_maps(result):
    errors = result.errors(replicates=2)
    yield from (result.chi2_map, result.noise.map, result.centroid_map(), result.denoised_maps[0])
    for product in (result, errors):
        yield from (product.maps[0], product.intensity_maps[0])
        yield from (product.velocity_maps[0], product.width_maps[0])


@pytest.mark.parametrize("unit", ["K", "Jy/beam", "", "1e-20 erg / (s cm2 Angstrom)", "MJy/sr"])
@pytest.mark.parametrize("has_beam", [False, True])
def test_every_map_round_trips_through_fits(unit, has_beam):
    cube = simulate.gradient(size=16, components=1, correlated=has_beam).cube
    result = make_cube_like(cube, get_data(cube), BUNIT=unit).pmf(1, doppler=True)
    for image in generate_maps(result):
        image.write("map.fits", overwrite=True)
        with fits.open("map.fits") as hdus:
            hdus.verify("exception")
            restored = Projection.from_hdu(hdus[0])
            assert restored.unit == image.unit and hdus[0].header["WCSAXES"] == 2
            np.testing.assert_array_equal(restored.value, image.value)
            position = image.wcs.pixel_to_world(3, 5)
            assert restored.wcs.pixel_to_world(3, 5).separation(position).deg < 1e-9
            assert ("BMAJ" in hdus[0].header) == has_beam

"""Tests of multiplets, line lists, line ratios and projection onto other cubes."""

import io

import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from helpers import (
    C_KMS,
    KMS,
    draw_noise,
    get_data,
    make_cube_like,
    make_gaussian,
    make_hdu_like,
    make_header,
    make_kelvin_cube,
    stack_values,
)
from spectral_cube import SpectralCube

from spectral_pmf import PMFResult, simulate
from spectral_pmf._cli import main
from spectral_pmf._io.multiplets import KNOWN_MULTIPLETS
from spectral_pmf.exceptions import ModelWarning

LINES = {"Ha": 6562.80 * u.AA, "[NII]": {6583.45 * u.AA: 3, 6548.05 * u.AA: 1}}
HCN_STRENGTHS = {88630.416: 3, 88631.847: 5, 88633.936: 1}  # keys are frequencies in MHz


@pytest.fixture(scope="module")
def hyperfine_case():
    scene = simulate.hyperfine(8, size=28)
    return scene, scene.cube.pmf(doppler=True)


@pytest.fixture(scope="module")
def optical_case():
    scene = simulate.optical(size=28)
    return scene, scene.cube.pmf(doppler=True, lines=LINES, redshift=0.02)


def compute_rms_error(actual, expected, mask):
    return np.sqrt(np.nanmean((actual - expected).value[mask] ** 2))


def make_hcn_cube(rest_mhz, strengths=None, velocity=3.0, **cards):
    """Return an HCN 1-0 cube of one source at ``velocity`` (km/s), and the total flux.

    Channels are 0.25 km/s wide and start at -16 km/s; ``rest_mhz`` sets RESTFRQ.
    """
    signal = sum(
        make_gaussian(2 * weight, 64 + 4 * (velocity + C_KMS * (1 - frequency / rest_mhz)), 2.0)
        for frequency, weight in zip(HCN_STRENGTHS, strengths or HCN_STRENGTHS.values())
    )
    header = make_header(**{"CDELT3": 250, "CRPIX3": 65, "RESTFRQ": 1e6 * rest_mhz} | cards)
    hdu = fits.PrimaryHDU((signal + draw_noise()).astype("f4"), header)
    return SpectralCube.read(hdu), signal.sum() / 4


def test_multiplet_fit_recovers_velocities_and_widths(hyperfine_case):
    scene, result = hyperfine_case
    assert result.rank == 2 and "lines: N2H+ 1-0" in repr(result) and not result.notes
    np.testing.assert_allclose(result.table["flux"], scene.flux, rtol=0.03)
    for k in range(2):
        bright = scene.weights[k] > 3
        assert (
            compute_rms_error(result.velocity_maps[k].quantity, scene.velocities[k], bright) < 0.025
        )
        assert compute_rms_error(result.width_maps[k].quantity, scene.widths[k], bright) < 0.05
    model_flux = get_data(result.model(unbiased=True)).sum() * 0.1
    assert model_flux == pytest.approx(result.table["flux"].value.sum(), rel=1e-3)


@pytest.mark.parametrize("rest_mhz", [*HCN_STRENGTHS, 88631.6])
def test_multiplet_ratios_are_fitted_for_any_header_rest_frequency(rest_mhz):
    cube, flux = make_hcn_cube(rest_mhz, [2, 4, 3])
    result = cube.pmf(doppler=True)
    (row,) = result.table
    assert row["velocity"].value == pytest.approx(3, abs=0.02)
    assert row["fwhm"].value == pytest.approx(2.355 * 0.5, rel=0.03)
    assert row["flux"].value == pytest.approx(flux, rel=0.02)
    np.testing.assert_allclose(result.group_table["share"], np.array([3, 4, 2]) / 9, atol=0.01)


def test_multiplet_fit_supports_reversed_frequency_and_truncated_axes():
    cube, flux = make_hcn_cube(88631.847)
    no_rest_cube = make_hcn_cube(88631.847, RESTFRQ=None)[0]
    frequency_cube = cube.with_spectral_unit(u.GHz)
    for variant, lines in [(cube[::-1], None), (frequency_cube, None), (no_rest_cube, "hcn J=1-0")]:
        (row,) = variant.pmf(1, doppler=True, lines=lines).table
        assert row["velocity"].value == pytest.approx(3, abs=0.02)
        assert row["flux"].value == pytest.approx(flux, rel=0.02)
    (row,) = cube[62:].pmf(1, doppler=True).table
    assert row["flux"].value == pytest.approx(flux * 8 / 9, rel=0.02)
    assert "lines:" not in repr(cube.pmf(1, doppler=True, lines="free"))


@pytest.mark.parametrize("name", KNOWN_MULTIPLETS)
def test_multiplet_centroid_matches_unsplit_frequency(name):
    """The unsplit frequencies come from the same catalogues as the hyperfine transitions."""
    unsplit_mhz = {
        "N2H+ 1-0": 93173.40,
        "N2H+ 3-2": 279511.75,
        "HCN 1-0": 88631.60,
        "H13CN 1-0": 86339.92,
        "C17O 1-0": 112359.28,
        "NH3 (1,1)": 23694.4955,
        "NH3 (2,2)": 23722.6333,
        "NH3 (3,3)": 23870.1296,
        "NH3 (4,4)": 24139.4169,
        "HCN 3-2": 265886.43,
        "CN 1-0": 113386.17,
        "CCH 1-0": 87348.61,
        "N2H+ 2-1": 186344.68,
        "N2D+ 1-0": 77109.24,
        "N2D+ 2-1": 154217.01,
        "N2D+ 3-2": 231321.83,
        "DCO+ 1-0": 72039.31,
        "DCO+ 2-1": 144077.29,
        "DCO+ 3-2": 216112.58,
        "DCN 1-0": 72414.69,
        "DCN 2-1": 144828.00,
        "DCN 3-2": 217238.54,
        "o-NH2D 1(1,1)-1(0,1)": 85926.27,
        "p-NH2D 1(1,1)-1(0,1)": 110153.59,
    }
    frequency, groups = KNOWN_MULTIPLETS[name]
    offsets, strengths = np.array([line for group in groups for line in group.items()]).T
    centre = C_KMS * (1 - unsplit_mhz[name] / frequency)
    # Catalogue strengths are rounded, which shifts the centroid of a wide multiplet such as CN.
    tolerance = max(0.05, 1e-4 * np.ptp(offsets))
    assert np.average(offsets, weights=strengths) == pytest.approx(centre, abs=tolerance)


def test_listed_lines_have_calibrated_fluxes_maps_and_ratios(optical_case):
    scene, result = optical_case
    assert result.rank == 1 and result.line_table["line"].tolist() == list(LINES)
    table, bright = result.line_table, scene.weights[0] > 5
    assert (np.abs(table["flux"] - scene.flux) < 3.5 * table["flux_error"]).all()
    assert table["flux"].sum().value == pytest.approx(result.table["flux"][0].value)
    assert compute_rms_error(result.velocity_maps[0].quantity, scene.velocities[0], bright) < 6
    errors = result.errors(replicates=20)
    np.testing.assert_allclose(errors.line_table["flux_error"], table["flux_error"], rtol=0.5)
    for name, expected in zip(LINES, scene.intensities):
        z_scores = (result.line_maps[name][0].quantity - expected) / errors.line_maps[name][
            0
        ].quantity
        assert np.std(z_scores.value) == pytest.approx(1, abs=0.15)
    ratio = result.line_ratio("[NII]", "Ha")
    assert abs(ratio.table["ratio"][0] - 0.6) < 3 * ratio.table["ratio_error"][0] < 0.05
    expected = (scene.intensities[1] / scene.intensities[0]).value
    z_scores = (ratio.maps[0].value - expected) / ratio.error_maps[0].value
    assert np.nanstd(z_scores) == pytest.approx(1, abs=0.15)


def test_widely_separated_lines_share_velocity_not_channel_shift():
    axis = 4700 + 2.0 * np.arange(1000)[:, None, None]
    velocities = np.linspace(-400, 400, 12) + np.zeros((10, 1))
    data = np.random.default_rng(0).normal(size=(1000, 10, 12))
    for wavelength, area in [(4862.7, 100), (6564.6, 300)]:
        sigma = wavelength * 150 / C_KMS
        z = (axis - wavelength * (1 + velocities / C_KMS)) / sigma
        data += area * np.exp(-0.5 * z**2) / (sigma * np.sqrt(2 * np.pi))
    cards = {"CTYPE3": "WAVE", "CUNIT3": "Angstrom", "CRVAL3": 4700, "CDELT3": 2}
    header = make_header(BUNIT="erg / (s cm2 Angstrom)", **cards)
    lines = {"Ha": 656.46 * u.nm, "Hb": 486.27 * u.nm}
    result = SpectralCube.read(fits.PrimaryHDU(data, header)).pmf(doppler=True, lines=lines)
    assert result.rank == 1 and result.reduced_chi2 < 1.02
    np.testing.assert_allclose(result.line_table["flux"].value, [36000, 12000], atol=350)
    assert np.abs(result.velocity_maps[0].value - velocities).max() < 8


def test_unlisted_line_is_reported_and_excluded_from_fluxes():
    scene = simulate.optical(size=28)
    result = scene.cube.pmf(2, doppler=True)
    assert any("lines=" in note for note in result.notes)
    cube = make_cube_like(
        scene.cube, get_data(scene.cube) + make_gaussian(15, 220, 2, (14, 14), 6, (240, 28, 28))
    )
    result = cube.pmf(doppler=True, lines=LINES, redshift=0.02)
    assert result.rank == 1 and "6825" in result.notes[0]
    np.testing.assert_allclose(result.line_table["flux"], scene.flux, rtol=0.04)


def test_masked_transition_is_reported_and_not_misidentified(optical_case):
    scene, _ = optical_case
    mask = np.ones(scene.cube.shape, bool)
    mask[129:136] = False  # the stronger of the two [NII] lines
    result = scene.cube.with_mask(mask).pmf(doppler=True, lines=LINES, redshift=0.02)
    assert result.rank == 1 and "of [NII] lies in the fitted channels" in result.notes[0]
    np.testing.assert_allclose(result.line_table["flux"], scene.flux, rtol=0.08)


@pytest.mark.parametrize("bin_width", [1, 2, 4, 8])
def test_projection_onto_wider_channels_conserves_flux_or_raises(bin_width):
    line = make_gaussian(40, 63.3, 3)
    bright = make_kelvin_cube(line + draw_noise()).pmf(1, doppler=True)
    data = line.reshape(-1, bin_width, 48, 48).mean(1)
    cards = {"CDELT3": 1000.0 * bin_width, "CRVAL3": 500.0 * (bin_width - 1)}
    coarse = make_cube_like(make_kelvin_cube(data), data + 0.2 * draw_noise(data.shape), **cards)
    if bin_width == 8:
        with pytest.raises(ValueError, match="too narrow"):
            bright.project(coarse)
    else:
        assert bright.project(coarse).total_flux.value == pytest.approx(line.sum(), rel=0.015)


def test_projection_recovers_faint_line_of_each_component(hyperfine_case):
    scene, result = hyperfine_case
    axis = np.arange(6, -6, -0.15)[:, None, None]  # different channel width, descending axis
    sigmas, areas = scene.widths.value / 2.355, scene.intensities.value * [[[0.08]], [[0.04]]]
    z = (axis - scene.velocities.value[:, None]) / sigmas[:, None]
    signal = np.sum(np.exp(-0.5 * z**2) * (areas / sigmas / np.sqrt(2 * np.pi))[:, None], axis=0)
    cards = {"CUNIT3": "km/s", "CRVAL3": 6, "CDELT3": -0.15, "CRPIX3": 1, "RESTFRQ": 86.754e9}
    cube = make_cube_like(scene.cube, signal + draw_noise(signal.shape), **cards)
    faint = result.project(cube)
    assert "lines:" not in repr(faint)
    deviations = np.abs(faint.table["flux"].value - areas.sum((1, 2)))
    assert (deviations < 3 * faint.table["flux_error"].value).all() and deviations.max() < 50
    np.testing.assert_allclose(faint.table["fwhm"], result.table["fwhm"], rtol=0.05)
    errors = faint.errors(replicates=20).table["flux_error"]
    np.testing.assert_allclose(errors, faint.table["flux_error"], rtol=0.5)
    subcube_fit = result.project(cube[:, 5:20, 8:])
    np.testing.assert_allclose(
        stack_values(subcube_fit.intensity_maps),
        stack_values(faint.intensity_maps)[:, 5:20, 8:],
        atol=0.25,
    )
    with pytest.raises(ValueError, match="no sky"):
        result.project(make_cube_like(cube, CRVAL1=60))
    np.testing.assert_allclose(result.project(scene.cube).table["flux"], scene.flux, rtol=0.03)


def test_special_characters_in_line_names_round_trip_and_are_escaped():
    name = "H\N{GREEK SMALL LETTER ALPHA}_1 & $5%"
    cube, lines = simulate.optical(size=16).cube, {name: LINES["Ha"], "[NII]": LINES["[NII]"]}
    result = cube.pmf(1, doppler=True, lines=lines, redshift=0.02)
    errors = result.errors(replicates=3)
    result.write("fit.fits")
    loaded = PMFResult.read("fit.fits", cube)
    assert repr(loaded) == repr(result) and (loaded.line_table == result.line_table).all()
    for actual, expected in [(loaded, result), (loaded.errors(), errors)]:
        np.testing.assert_allclose(
            *(stack_values(product.line_maps[name]) for product in (actual, expected)), rtol=1e-5
        )
    result.line_table.write(text := io.StringIO(), format="ascii.latex")
    assert r"\_1 \& \$5\%" in text.getvalue() and "{[}NII{]}" in text.getvalue()


def test_cli_fits_line_lists_and_projects_multiplets(optical_case, capsys):
    scene, result = optical_case
    make_hdu_like(scene.cube).writeto("cube.fits")
    command = (
        "fit cube.fits --doppler --redshift 0.02 --baseline 1 --range 6600 6800 AA -o fit.fits"
    )
    line_arguments = ["--lines", "Ha=6562.80 AA", "NII=6583.45 AA:3,6548.05 AA:1"]
    assert main([*command.split(), *line_arguments]) == 0 and "NII" in capsys.readouterr().out
    loaded = PMFResult.read("fit.fits")
    assert loaded.spectra[0].shape == (161,)
    np.testing.assert_allclose(loaded.line_table["flux"], result.line_table["flux"], rtol=0.02)
    make_hdu_like(cube := make_hcn_cube(88631.847)[0], 5 - get_data(cube)).writeto("dark.fits")
    make_hdu_like(cube, -get_data(cube)).writeto("bright.fits")
    command = (
        "fit dark.fits --doppler --absorption --lines HCN 1-0 --project bright.fits other.fits"
    )
    assert main(command.split()) == 0
    assert abs(PMFResult.read("other.fits").table["velocity"][0] - 3 * KMS) < 0.02 * KMS
    assert PMFResult.read("other.fits").total_flux.value > 0
    assert main("fit cube.fits --doppler --lines Ha=red".split()) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lines": "CO"}, "no known multiplet"),
        ({"lines": {}}, "a dict"),
        ({"lines": {"Ha": 6562.8}}, "frequency or a wavelength"),
        ({"lines": {"Ha": {6562.8 * u.AA: -1}}}, "positive"),
        ({"lines": {"H": {6562.8 * u.AA: 3, 4861.3 * u.AA: 1}}}, "too far apart"),
        ({"lines": LINES, "redshift": 0.5}, "none of the lines"),
        ({"lines": LINES, "redshift": "high"}, "redshift must"),
        ({"redshift": 0.02}, "needs a line"),
        ({"lines": LINES, "redshift": 0.02, "doppler": False}, "doppler=True"),
    ],
)
def test_invalid_line_options_raise_value_error(optical_case, options, message):
    with pytest.raises(ValueError, match=message):
        optical_case[0].cube.pmf(1, **{"doppler": True} | options)


def test_line_outside_spectral_axis_is_dropped_with_warning(optical_case):
    with pytest.warns(ModelWarning, match="Hb"):
        result = optical_case[0].cube.pmf(
            1, doppler=True, lines={"Hb": 4861.3 * u.AA} | LINES, redshift=0.02
        )
    assert list(result.line_maps) == list(LINES)

"""Tests of optical depth, hyperfine line identification and the line spread function."""

import numpy as np
import pytest
from astropy import units as u
from helpers import KMS, draw_noise, get_data, make_cube_like, make_kelvin_cube, make_line_pair_cube

from spectral_pmf import PMFResult
from spectral_pmf._io.multiplets import KNOWN_MULTIPLETS

FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
N2HP_STRENGTHS = {-7.9930: 3, -0.6112: 3, 0.0: 7, 0.9533: 5, 5.5371: 3, 5.9704: 5, 6.9238: 1}
VELOCITY_AXIS = 0.08 * np.arange(-130, 120)[:, None, None]
Y, X = np.mgrid[:24, :24] - 11.5
CORE_MAP = np.exp(-(X**2 + Y**2) / (2 * 7**2))
INNER_MASK = CORE_MAP > 0.5
SIGMA = 0.18 - 0.05 * CORE_MAP
SATURATION_K = 15.0


def compute_profile(lines=N2HP_STRENGTHS, axis=VELOCITY_AXIS, sigma=SIGMA, centre=X / 80):
    """Return the optical depth profile of ``lines``, a dict of strengths by offset in km/s."""
    total = sum(lines.values())
    return sum(
        strength / total * np.exp(-0.5 * ((axis - centre - offset) / sigma) ** 2)
        for offset, strength in lines.items()
    )


def make_observed_cube(
    signal, rest_hz=93173.7637e6, axis=VELOCITY_AXIS, seed=0, noise=1.0, **cards
):
    """Return ``signal`` plus noise of sigma ``noise`` as a cube on the velocity ``axis`` (km/s)."""
    cube = make_kelvin_cube(signal + noise * draw_noise(signal.shape, seed))
    step = axis[1, 0, 0] - axis[0, 0, 0]
    axis_cards = {"CUNIT3": "km/s", "CRPIX3": 1, "CRVAL3": axis[0, 0, 0], "CDELT3": step}
    return make_cube_like(cube, RESTFRQ=rest_hz, **axis_cards, **cards)


def make_core(optical_depth):
    """Return a noise-free N2H+ 1-0 core whose total ``optical_depth`` peaks at the map centre."""
    return SATURATION_K * -np.expm1(-optical_depth * CORE_MAP * compute_profile())


def compute_inner_median(maps):
    return np.nanmedian(np.asarray(maps)[INNER_MASK])


@pytest.fixture(scope="module")
def thick_result():
    return make_observed_cube(make_core(12)).pmf(doppler=True)


def test_thick_core_recovers_width_optical_depth_and_flux(thick_result):
    assert thick_result.rank == 1
    assert compute_inner_median(
        thick_result.width_maps[0].value / (FWHM_PER_SIGMA * SIGMA)
    ) == pytest.approx(1, abs=0.02)
    assert compute_inner_median(
        thick_result.opacity_maps[0].value / (12 * CORE_MAP)
    ) == pytest.approx(1, abs=0.08)
    assert thick_result.total_flux.value == pytest.approx(0.08 * make_core(12).sum(), rel=0.015)
    assert compute_inner_median(
        thick_result.intensity_maps[0].value / 0.08 / make_core(12).sum(0)
    ) == pytest.approx(1, 0.02)
    assert np.std(get_data(thick_result.model()) - make_core(12)) < 0.1
    groups = thick_result.group_table
    np.testing.assert_allclose(groups["share"], groups["thin_share"], atol=0.01)


def test_thin_fit_of_thick_core_overestimates_width():
    result = make_observed_cube(make_core(12)).pmf(1, doppler=True, opacity=False)
    assert compute_inner_median(result.width_maps[0].value / (FWHM_PER_SIGMA * SIGMA)) > 1.1
    with pytest.raises(AttributeError, match="opacity=True"):
        _ = result.opacity_maps


def test_excitation_temperature_follows_from_saturation_brightness(thick_result):
    hnu_over_k = 4.4716
    expected = hnu_over_k / np.log1p(
        hnu_over_k / (SATURATION_K + hnu_over_k / np.expm1(hnu_over_k / 2.73))
    )
    assert thick_result.excitation_maps[0].unit == u.K
    assert compute_inner_median(thick_result.excitation_maps[0].value) == pytest.approx(
        expected, rel=0.04
    )
    in_millikelvin = make_observed_cube(1000 * make_core(12), noise=1000, BUNIT="mK").pmf(
        1, doppler=True
    )
    assert compute_inner_median(in_millikelvin.excitation_maps[0].value) == pytest.approx(
        expected, rel=0.04
    )
    with pytest.raises(AttributeError, match="emission in K"):
        _ = make_observed_cube(make_core(12), BUNIT="Jy/beam").pmf(1, doppler=True).excitation_maps
    with pytest.raises(AttributeError, match="emission in K"):
        _ = (
            make_observed_cube(20 - make_core(12))
            .pmf(1, doppler=True, absorption=True)
            .excitation_maps
        )


@pytest.mark.parametrize("half_range", [2.2, 3, 4])
def test_optical_depth_includes_transitions_outside_spectral_axis(half_range):
    slab = make_observed_cube(make_core(12), noise=0.3).spectral_slab(
        -half_range * KMS, half_range * KMS
    )
    result = slab.pmf(1, doppler=True, opacity=True)
    assert compute_inner_median(result.opacity_maps[0].value / (12 * CORE_MAP)) == pytest.approx(
        1, abs=0.1
    )
    assert "Only 56% of N2H+ 1-0" in result.notes[0]


def test_fixed_width_allows_spatially_varying_optical_depth():
    signal = SATURATION_K * -np.expm1(-12 * CORE_MAP * compute_profile(sigma=0.15))
    result = make_observed_cube(signal).pmf(doppler=True, widths=False)
    assert result.rank == 1 and np.ptp(result.width_maps[0].value[INNER_MASK]) < 1e-3
    assert np.std(result.opacity_maps[0].value[INNER_MASK] / (12 * CORE_MAP[INNER_MASK])) < 0.08


def test_lsf_is_deconvolved_from_multiplet_width():
    result = make_observed_cube(20 * CORE_MAP * compute_profile(sigma=0.25)).pmf(
        doppler=True, lsf=0.15 * FWHM_PER_SIGMA * KMS
    )
    assert compute_inner_median(result.width_maps[0].value) == pytest.approx(
        0.2 * FWHM_PER_SIGMA, rel=0.04
    )


def test_undersampled_thick_line_produces_note():
    signal = SATURATION_K * -np.expm1(-12 * CORE_MAP * compute_profile(sigma=0.035))
    assert "channels wide, so widths are overestimated" in " ".join(
        make_observed_cube(signal).pmf(doppler=True).notes
    )


def test_optical_depth_errors_match_deviations(thick_result):
    errors = thick_result.errors()
    z_scores = (thick_result.opacity_maps[0].value - 12 * CORE_MAP) / errors.opacity_maps[0].value
    assert 0.3 < np.sqrt(np.mean(z_scores[INNER_MASK] ** 2)) < 1.5
    assert {"opacity", "opacity_error", "excitation_error"} < set(thick_result.catalog().colnames)


def test_optical_depth_maps_round_trip(thick_result):
    errors = thick_result.errors()
    thick_result.write("fit.fits")
    loaded = PMFResult.read("fit.fits")
    for name in ("opacity_maps", "excitation_maps", "width_maps"):
        for expected, actual in ((thick_result, loaded), (errors, loaded.errors())):
            np.testing.assert_allclose(
                getattr(actual, name)[0], getattr(expected, name)[0], rtol=1e-4
            )
    np.testing.assert_allclose(get_data(loaded.model()), get_data(thick_result.model()), atol=1e-3)


def test_thin_core_has_low_optical_depth():
    result = make_observed_cube(40 * CORE_MAP * compute_profile()).pmf(doppler=True)
    assert result.rank == 1 and compute_inner_median(result.opacity_maps[0].value) < 0.4
    assert compute_inner_median(
        result.width_maps[0].value / (FWHM_PER_SIGMA * SIGMA)
    ) == pytest.approx(1, abs=0.02)


def test_single_thick_line_recovers_width_and_optical_depth():
    axis = 0.05 * np.arange(-40, 40)[:, None, None]
    line = 60 * -np.expm1(-4 * CORE_MAP * compute_profile({0: 1}, axis))
    result = make_observed_cube(line, 110e9, axis).pmf(1, doppler=True, opacity=True)
    assert compute_inner_median(
        result.width_maps[0].value / (FWHM_PER_SIGMA * SIGMA)
    ) == pytest.approx(1, abs=0.05)
    assert compute_inner_median(result.opacity_maps[0].value / (4 * CORE_MAP)) == pytest.approx(
        1, abs=0.2
    )


def test_hyperfine_anomaly_is_fitted():
    axis = 0.2 * np.arange(-60, 50)[:, None, None]
    line = 60 * CORE_MAP * compute_profile({-7.063: 3, 0.0: 4, 4.843: 1}, axis, 0.5)
    result = make_observed_cube(line, 88631.8475e6, axis).pmf(1, doppler=True)
    np.testing.assert_allclose(result.group_table["share"], [3 / 8, 4 / 8, 1 / 8], atol=0.05)


@pytest.mark.parametrize("n_channels", [25, 60])
def test_isolated_transition_alone_gives_correct_velocity(n_channels):
    axis = 8.3 + 0.2 * (np.arange(n_channels)[:, None, None] - 0.6 * n_channels)
    line = 15 * CORE_MAP * compute_profile({8.3: 1}, axis, 0.3)
    result = make_observed_cube(line, 93176.2522e6, axis).pmf(doppler=True)
    assert result.table["velocity"].value == pytest.approx([8.3], abs=0.02)
    assert np.isfinite(result.velocity_maps[0].value[CORE_MAP > 0.2]).all()


def test_main_group_is_identified_with_isolated_line_rest_frequency():
    axis = 10.2 + 0.1 * np.arange(100)[:, None, None]
    line = 40 * CORE_MAP * compute_profile(axis=axis, centre=12.1)
    result = make_observed_cube(line, 93176.2522e6, axis).pmf(1, doppler=True)
    assert result.table["velocity"].value == pytest.approx([12.1 - 7.993], abs=0.03)


@pytest.mark.parametrize("name", KNOWN_MULTIPLETS)
def test_unsplit_rest_frequency_refers_velocity_to_multiplet_centroid(name):
    """The velocity axis is then relative to the strength-weighted mean of the transitions."""
    frequency_mhz, groups = KNOWN_MULTIPLETS[name]
    lines = {offset: strength for group in groups for offset, strength in group.items()}
    centroid = np.average(list(lines), weights=list(lines.values()))
    step = max(np.ptp(list(lines)) / 150, 0.04)
    axis = step * np.arange(-120, 120)[:, None, None]
    line = compute_profile(lines, axis, 2 * step, -centroid + 0 * X)[:, :8, :8]
    rest_hz = 1e6 * frequency_mhz * (1 - centroid / 299792.458)
    result = make_observed_cube(50 * line / line.max(), rest_hz, axis).pmf(1, doppler=True)
    assert result.line_table["line"].tolist() == [name]
    assert result.table["velocity"].value == pytest.approx([0], abs=0.1 * step)


def test_per_channel_lsf_is_deconvolved_from_each_transition():
    channels = np.arange(48.0)[:, None, None]
    lsf = np.linspace(2, 5, 48)
    sigmas = np.hypot(3, lsf[[17, 31]]) / FWHM_PER_SIGMA
    lines = [
        flux
        * CORE_MAP
        * compute_profile({centre: 1}, channels, sigma)
        / (sigma * np.sqrt(2 * np.pi))
        for flux, centre, sigma in zip((150, 60), (17, 31), sigmas)
    ]
    cube, line_list = make_line_pair_cube(sum(lines) + draw_noise((48, 24, 24)))
    step = np.abs(np.diff(cube.spectral_axis)).mean()
    result = cube.pmf(doppler=True, lines=line_list, lsf=lsf * step)
    assert result.rank == 1
    assert result.line_ratio("b", "a").table["ratio"][0] == pytest.approx(0.4, rel=0.02)
    channel_width = np.abs(np.diff(result.spectra[0].spectral_axis)).mean()
    assert float(result.table["fwhm"][0] / channel_width) == pytest.approx(3, rel=0.04)
    result.write("fit.fits")
    assert u.allclose(PMFResult.read("fit.fits").table["fwhm"], result.table["fwhm"])


def test_projection_from_saturated_line_recovers_thin_line_flux():
    axis = 0.15 * np.arange(-30, 30)[:, None, None]
    optical_depth = 0.6 * CORE_MAP * compute_profile({0: 1}, axis, 0.45)
    thin = 17 * -np.expm1(-optical_depth)
    bright = make_observed_cube(17 * -np.expm1(-7.3 * optical_depth), 110.201e9, axis).pmf(
        doppler=True
    )
    faint = bright.project(make_observed_cube(thin, 109.782e9, axis, seed=1))
    assert faint.total_flux.value == pytest.approx(0.15 * thin.sum(), rel=0.03)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opacity": True}, ValueError, "doppler=True"),
        ({"opacity": 3, "doppler": True}, TypeError, "opacity must be"),
        ({"lsf": 2}, ValueError, "with a unit"),
        ({"lsf": [1, 2] * KMS}, ValueError, "each of the 96 channels"),
        ({"lsf": -1 * KMS}, ValueError, "not negative"),
    ],
)
def test_invalid_opacity_or_lsf_raises(small_scene, options, error, message):
    with pytest.raises(error, match=message):
        small_scene.cube.pmf(1, **options)

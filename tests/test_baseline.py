"""Tests of baseline and continuum selection, and of their separation from the factors."""

import numpy as np
import pytest
from helpers import (
    KMS,
    draw_noise,
    get_data,
    make_cube_like,
    make_gaussian,
    make_kelvin_cube,
    sum_flux,
)
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import lsq_linear

from spectral_pmf import PMFResult, estimate_noise, scan_ranks, simulate
from spectral_pmf.exceptions import ModelWarning, NoSignalError

SPECTRAL_X = np.linspace(-1, 1, 128)[:, None, None]
CONTINUUM_MAP = make_gaussian(1, 0, np.inf, (30, 30), 12, (1, 64, 64))
BASELINES = {
    "offset": 0.025 + 0 * SPECTRAL_X,
    "slopes": 0.125 * np.random.default_rng(0).normal(size=(64, 64)) * SPECTRAL_X,
    "continuum": 20 * (1 + 0.3 * SPECTRAL_X) * CONTINUUM_MAP,
    "curved": 20 * (1 + 0.3 * SPECTRAL_X - 0.2 * SPECTRAL_X**2) * CONTINUUM_MAP,
    "fringes": 20 * (1 + 0.02 * np.sin(27 * SPECTRAL_X)) * CONTINUUM_MAP,
}


def add_baseline(cube, baseline):
    return make_cube_like(cube, (get_data(cube) + baseline).astype("f4"))


@pytest.mark.parametrize(
    ("name", "order"),
    [("offset", 0), ("slopes", 1), ("continuum", 1), ("curved", 2), ("fringes", 1)],
)
def test_baseline_preserves_rank_and_flux(scene, name, order):
    result = add_baseline(scene.cube, BASELINES[name]).pmf()
    assert result.rank == 3 and f"baseline: order {order}" in repr(result)
    np.testing.assert_allclose(result.table["flux"], scene.flux, rtol=0.05)
    assert result.reduced_chi2 == pytest.approx(1, abs=0.02)
    assert np.std(get_data(result.baseline()) - BASELINES[name]) < 0.06


@pytest.mark.parametrize(
    "make_scene", [simulate.blend, simulate.faint, simulate.floor, simulate.gradient]
)
@pytest.mark.parametrize("channels", [slice(None), slice(45, 85), slice(0, 70), slice(60, 128)])
def test_auto_baseline_matches_no_baseline_on_baseline_free_cube(make_scene, channels):
    cube = make_scene(seed=5, correlated=channels.start != 45).cube[channels]
    result = cube.pmf(2)
    assert result.chi2 == cube.pmf(2, baseline=None).chi2 and not get_data(result.baseline()).any()


def test_pixel_fits_match_bounded_least_squares_with_blanks(small_scene):
    rng = np.random.default_rng(0)
    x = np.linspace(-1, 1, 96)
    data = get_data(small_scene.cube) + rng.normal(size=(18, 26)) + x[:, None, None]
    data[rng.random(data.shape) < 0.05] = np.nan
    result = make_cube_like(small_scene.cube, data.astype("f4")).pmf(
        3, baseline=1, noise=0.25, memory=4e5
    )
    design = np.array([*(profile.value for profile in result.spectra), 1 + 0 * x, x]).T
    model = get_data(result.model())
    for row, column in [(0, 0), (9, 13), (17, 4)]:
        is_finite = np.isfinite(spectrum := data[:, row, column])
        bounds = [0, 0, 0, -np.inf, -np.inf], np.inf
        coefficients = lsq_linear(design[is_finite], spectrum[is_finite], bounds, "bvls").x
        np.testing.assert_allclose(model[:, row, column], design @ coefficients, atol=0.03)
    np.testing.assert_allclose(model + get_data(result.residual()), data, atol=1e-4)
    line_model = get_data(result.model([0, 1, 2]))
    np.testing.assert_allclose(line_model + get_data(result.baseline()), model, atol=1e-4)


def test_noise_and_detection_account_for_baseline():
    for seed in range(4):
        cube = make_kelvin_cube(draw_noise(seed=seed, hanning=True) + 30 * (1 + 0.2 * SPECTRAL_X))
        assert scan_ranks(cube).rank == 0
        assert np.median(estimate_noise(cube).map.value) == pytest.approx(1, abs=0.02)
    with pytest.raises(NoSignalError):
        cube.pmf()
    assert cube.pmf(baseline=None).rank == 1


@pytest.mark.parametrize("options", [{}, {"baseline": 0}, {"baseline": 1, "doppler": True}])
def test_broad_line_cospatial_with_continuum_keeps_flux(options):
    line = make_gaussian(12, width=16)
    for seed in range(4):
        result = make_kelvin_cube(line + make_gaussian(7, 0, np.inf) + draw_noise(seed=seed)).pmf(
            **options
        )
        assert abs(sum_flux(result) - line.sum()) < 3.5 * result.total_flux_error.value < 15000


def test_unconstrained_baseline_order_raises_value_error():
    with pytest.raises(ValueError, match="Lower the order"):
        make_kelvin_cube(make_gaussian(12, width=8) + draw_noise()).pmf(1, baseline=12)


def test_absorption_against_continuum_recovers_flux():
    continuum, line = make_gaussian(30, 0, np.inf), make_gaussian(6)
    result = make_kelvin_cube(continuum - line + draw_noise()).pmf(absorption=True)
    assert result.rank == 1 and sum_flux(result) == pytest.approx(line.sum(), rel=0.02)


def test_continuum_preserves_doppler_fluxes_and_velocities(doppler_scene, doppler_result):
    result = add_baseline(doppler_scene.cube, 10 * (1 + 0.3 * SPECTRAL_X)).pmf(doppler=True)
    np.testing.assert_allclose(result.table["flux"], doppler_result.table["flux"], rtol=0.03)
    assert (
        np.nanmedian(np.abs(result.velocity_maps[0] - doppler_result.velocity_maps[0]).value) < 0.01
    )


def test_unmodelled_line_does_not_bias_baseline():
    line = make_gaussian(10, 40)
    cube = make_kelvin_cube(line + make_gaussian(9, 90, position=(20, 28)) + 20 + draw_noise())
    assert sum_flux(cube.pmf(doppler=True, guess=[40] * KMS)) == pytest.approx(line.sum(), rel=0.02)


def test_map_errors_include_baseline_uncertainty():
    def fit_realization(seed, order):
        return make_kelvin_cube(make_gaussian(3, width=8) + draw_noise(seed=seed)).pmf(
            1, baseline=order
        )

    results = [fit_realization(seed, 2) for seed in range(7)]
    scatter = np.std([result.intensity_maps[0].value for result in results], 0, ddof=1)
    errors = np.array([result.errors(replicates=10).intensity_maps[0].value for result in results])
    assert np.mean(errors**2) ** 0.5 == pytest.approx(np.mean(scatter**2) ** 0.5, rel=0.15)
    assert (
        errors.mean()
        > 1.15 * fit_realization(0, None).errors(replicates=20).intensity_maps[0].value.mean()
    )


def test_baseline_round_trips_and_applies_to_derived_fits(scene):
    cube = add_baseline(scene.cube, BASELINES["fringes"])
    result = cube.pmf(3)
    result.write("fit.fits")
    loaded = PMFResult.read("fit.fits", cube)
    assert repr(loaded) == repr(result)
    np.testing.assert_array_equal(get_data(loaded.model()), get_data(result.model()))
    for derived in (loaded.refit(), loaded.rotate("smooth"), loaded.project(cube)):
        np.testing.assert_allclose(derived.table["flux"], result.table["flux"], rtol=0.05)
        assert np.std(get_data(derived.residual())) == pytest.approx(0.25, rel=0.04)


@pytest.mark.parametrize("baseline", [-1, 1.5, True, "linear", 21])
def test_invalid_baseline_order_raises_value_error(small_scene, baseline):
    with pytest.raises(ValueError, match="baseline"):
        small_scene.cube.pmf(2, baseline=baseline)


def test_auto_baseline_increases_flux_error_of_broad_line():
    cube = make_kelvin_cube(make_gaussian(5, width=30) + draw_noise())
    result, without_baseline = cube.pmf(1), cube.pmf(1, baseline=None)
    assert result.total_flux == without_baseline.total_flux
    assert result.total_flux_error > without_baseline.total_flux_error
    result.write("fit.fits")
    assert PMFResult.read("fit.fits").total_flux_error == result.total_flux_error


@pytest.mark.parametrize("n_channels", [16, 128])
@pytest.mark.parametrize("fwhm_fraction", [0.15, 0.6])
def test_flux_is_unbiased_at_any_continuum_amplitude(n_channels, fwhm_fraction):
    shape = n_channels, 32, 32
    line = make_gaussian(8, n_channels / 2, fwhm_fraction * n_channels / 2.355, (16, 16), 5, shape)
    continuum = make_gaussian(1, 0, np.inf, (16, 16), 5, shape)
    z_scores = []
    for seed, amplitude in enumerate(np.geomspace(0.01, 100, 9)):
        result = make_kelvin_cube(line + amplitude * continuum + draw_noise(shape, seed)).pmf()
        z_scores.append((sum_flux(result) - line.sum()) / result.total_flux_error.value)
    assert np.sqrt(np.mean(np.square(z_scores))) < 2


@pytest.mark.parametrize("periods", [2, 7, 19.3])
def test_standing_wave_is_fitted_as_baseline(periods):
    line, sinusoid = make_gaussian(3), 0.3 * np.sin(np.pi * periods * SPECTRAL_X + 1)
    result = make_kelvin_cube(line + sinusoid + draw_noise()).pmf()
    assert result.rank == 1 and sum_flux(result) == pytest.approx(line.sum(), rel=0.05)
    assert np.std(get_data(result.baseline()) - sinusoid) < 0.05


@pytest.mark.parametrize("baseline", ["auto", 0, 2])
def test_random_standing_waves_do_not_bias_flux(baseline):
    rng, line, is_accurate = np.random.default_rng(1), make_gaussian(8), []
    for seed in range(8):
        periods, amplitude, phase = rng.uniform([2, 0.1, 0], [14, 2, 6])
        sinusoid = amplitude * np.sin(np.pi * periods * SPECTRAL_X + phase)
        result = make_kelvin_cube(line + sinusoid + 3 + draw_noise(seed=seed)).pmf(
            baseline=baseline
        )
        is_accurate.append(sum_flux(result) == pytest.approx(line.sum(), rel=0.05))
    assert all(is_accurate)


@pytest.mark.parametrize("seed", range(3))
def test_standing_wave_is_recovered_under_compact_bright_lines(seed):
    line = make_gaussian(30, 50, 9, position=(14, 14), size=1.5) + make_gaussian(
        30, 62, 5, position=(30, 34), size=1.5
    )
    sinusoid = 0.07 * np.sin(np.pi * 6.3 * SPECTRAL_X + seed)
    result = make_kelvin_cube(line + sinusoid + draw_noise(seed=seed)).pmf()
    assert np.std(get_data(result.baseline()) - sinusoid) < 0.03


@pytest.mark.parametrize("baseline", ["auto", 1])
def test_standing_wave_preserves_flux_when_lines_fill_half_the_channels(baseline):
    clouds = [(16, 32, 3.3, (12, 12)), (12, 58, 4, (34, 35)), (8, 90, 5.4, (35, 13))]
    line = sum(make_gaussian(*cloud, size=4) for cloud in [*clouds, (12, 96, 2.7, (32, 34))])
    sinusoid = 1.2 * np.sin(np.pi * 3.3 * (SPECTRAL_X + 1) + 1)
    result = make_kelvin_cube(line + sinusoid + draw_noise()).pmf(baseline=baseline)
    assert sum_flux(result) == pytest.approx(line.sum(), rel=0.05)


def test_stellar_absorption_lines_are_fitted_as_baseline():
    channel = np.arange(600)[:, None, None]
    rng = np.random.default_rng(0)
    centres = rng.uniform(0, 270, 60) + rng.choice([0, 330], 60)
    depths = rng.exponential(0.015, 60)
    metal_lines = sum(
        depth * np.exp(-0.5 * ((channel - centre) / 2) ** 2)
        for depth, centre in zip(depths, centres)
    )
    brightness = 30 * make_gaussian(1, 0, np.inf, (12, 12), 6, (1, 24, 24))
    continuum = brightness * (1 - metal_lines - 0.2 * np.exp(-0.5 * ((channel - 300) / 7) ** 2))
    line = brightness * np.exp(-0.5 * ((channel - 300) / 1.3) ** 2)
    result = make_kelvin_cube(line + continuum + rng.normal(size=continuum.shape)).pmf(1)
    assert sum_flux(result) == pytest.approx(line.sum(), rel=0.15)
    assert np.std((get_data(result.baseline()) - continuum).mean((1, 2))) < 0.1


def test_auto_baseline_has_lower_variance_away_from_compact_continuum():
    continuum = make_gaussian(30, 0, np.inf, (10, 10), 2)
    cube = make_kelvin_cube(make_gaussian(5, position=(34, 34), size=4) + continuum + draw_noise())
    regularized, unregularized = (
        get_data(cube.pmf(1, baseline=baseline).baseline()) for baseline in ("auto", 0)
    )
    assert np.std(regularized[:, 24:]) < 0.7 * np.std(unregularized[:, 24:])
    assert regularized[:, :20, :20].sum() == pytest.approx(continuum.sum(), rel=0.02)


def test_faint_line_is_recovered_beside_bright_continuum():
    line = make_gaussian(1.2, position=(34, 34), size=3)
    cube = make_kelvin_cube(
        line + make_gaussian(50, 0, np.inf, (20, 20), 8) * (1 + 0.2 * SPECTRAL_X) + draw_noise()
    )
    result = cube.pmf(doppler=True)
    assert abs(sum_flux(result) - line.sum()) < 3 * result.total_flux_error.value < line.sum()


def test_absorption_beside_emission_warns():
    data = make_gaussian(20, 0, np.inf) + make_gaussian(8, 40) - make_gaussian(8, 80) + draw_noise()
    with pytest.warns(ModelWarning, match="absorption=True"):
        make_kelvin_cube(data).pmf()


@pytest.mark.parametrize("form", ["spectrum", "array", "cube", "cut"])
def test_continuum_template_corrects_underlying_absorption(form):
    stellar_spectrum = 1 - 0.3 * np.exp(-0.5 * ((SPECTRAL_X - 0.01) / 0.15) ** 2)
    brightness, line = make_gaussian(40, 0, np.inf), make_gaussian(10, width=2)
    cube = make_kelvin_cube(line + brightness * stellar_spectrum + draw_noise())
    masked = np.where(brightness > 30, brightness * stellar_spectrum, np.nan)
    template = {
        "spectrum": stellar_spectrum.ravel(),
        "array": 3 * brightness * stellar_spectrum,
        "cut": masked,
    }.get(form)
    result = cube.pmf(
        1,
        continuum=make_kelvin_cube(brightness * stellar_spectrum) if template is None else template,
    )
    assert sum_flux(result) == pytest.approx(line.sum(), rel=0.04)
    assert "the given continuum" in repr(result)
    result.write("fit.fits")
    loaded = PMFResult.read("fit.fits", cube)
    assert np.std(get_data(loaded.baseline()) - brightness * stellar_spectrum) < 0.15


def test_invalid_continuum_template_raises_value_error(small_scene):
    with pytest.raises(ValueError, match="Resample"):
        small_scene.cube.pmf(2, continuum=np.ones(95))
    with pytest.raises(ValueError, match="spectral_interpolate"):
        small_scene.cube.pmf(2, continuum=small_scene.cube[::-1])
    with pytest.raises(ValueError, match="blank or zero"):
        small_scene.cube.pmf(2, continuum=np.zeros(96))


@pytest.mark.parametrize(("width", "continuum"), [(5, 0.5), (25, 0), (25, 0.5)])
def test_uneven_spectral_coverage_preserves_flux(width, continuum):
    channel, _, column = np.ogrid[:128, :48, :48]
    is_blank = (channel < 12 + column // 3) | (channel > 98 + column // 3)
    line = make_gaussian(5, 64, width, size=30)
    data = line + make_gaussian(continuum, 0, np.inf, size=15) + draw_noise()
    result = make_kelvin_cube(np.where(is_blank, np.nan, data)).pmf(1)
    assert sum_flux(result) == pytest.approx(line.sum(), rel=0.07)


@pytest.mark.parametrize("doppler", [False, True])
def test_flux_error_includes_continuum_structure_under_line(doppler):
    shape = 200, 16, 16
    line = make_gaussian(60, 100, 2, (8, 8), 2, shape)
    continuum = make_gaussian(300, 0, np.inf, (8, 8), 2, shape)
    errors, true_sums = [], []
    for seed in range(6):
        structure = gaussian_filter1d(np.random.default_rng(seed + 50).normal(size=200), 1.5)
        spectrum = 1 + 0.01 * structure[:, None, None] / structure.std()
        cube = make_kelvin_cube(line + continuum * spectrum + draw_noise(shape, seed))
        errors.append(cube.pmf(1, doppler=doppler).total_flux_error.value)
        # The true structure, summed over the map and over the line's 9 channels at every shift.
        true_sums += [*np.convolve((continuum * (spectrum - 1)).sum((1, 2)), np.ones(9), "valid")]
    assert np.mean(errors) == pytest.approx(np.std(true_sums), rel=0.3)
    if not doppler:
        cube.pmf(1).write("fit.fits")
        refitted = PMFResult.read("fit.fits", cube=cube).refit()
        assert refitted.total_flux_error.value == pytest.approx(errors[-1], rel=0.05)

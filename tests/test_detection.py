"""Tests of emission detection, and of the fluxes, ranks and notes that depend on it."""

from pathlib import Path

import numpy as np
import pytest
from helpers import draw_noise, get_data, make_gaussian, make_kelvin_cube, stack_values, sum_flux

from spectral_pmf import PMFResult, scan_ranks, simulate

NOISE_OPTIONS = {"white": {}, "correlated": {"beam": 3, "hanning": True}}


def make_ring(peak=3.0):
    """Return a noise-free rotating ring, whose flux is distributed over many factors."""
    channel, y, x = np.ogrid[:128, -24:24, -24:24]
    radius = np.hypot(x, y) + 1e-9
    return peak * np.exp(
        -0.5 * ((radius - 8) / 2) ** 2 - 0.5 * ((channel - 64 - 40 * x / radius) / 3) ** 2
    )


@pytest.mark.parametrize("noise_type", NOISE_OPTIONS)
def test_pure_noise_gives_rank_zero(noise_type):
    for seed in range(15):
        shape = np.random.default_rng(seed).integers([8, 12, 12], [90, 50, 50])
        assert (
            scan_ranks(make_kelvin_cube(draw_noise(shape, seed, **NOISE_OPTIONS[noise_type]))).rank
            == 0
        )


def test_signal_mask_contains_most_flux_in_few_voxels():
    signal = make_ring(5)
    cube = make_kelvin_cube(signal + draw_noise(beam=3))
    mask = cube.pmf().signal_mask()
    assert signal[mask].sum() > 0.85 * signal.sum() and mask.mean() < 0.2
    assert np.nansum(cube.with_mask(mask).moment0().value) == pytest.approx(
        1e3 * signal.sum(), 0.15
    )


@pytest.mark.parametrize("seed", range(3))
def test_faint_ring_is_detected_with_correct_flux(seed):
    signal = make_ring(4)
    cube = make_kelvin_cube(signal + draw_noise(seed=seed, beam=4))
    result = cube.pmf()
    assert sum_flux(result) == pytest.approx(signal.sum(), rel=0.25)
    assert scan_ranks(cube).rank == result.rank > 1 and result.flux_recovered > 0.8


@pytest.mark.parametrize("memory", [None, "3 MB"])
def test_compact_source_in_wide_field_is_detected_and_measured(memory):
    shape = 32, 300, 300
    signal = make_gaussian(14, 22, 1.5, (100, 150), 0.8, shape)
    result = make_kelvin_cube(signal + draw_noise(shape)).pmf(memory=memory)
    flux, error = (result.table[name][0].value for name in ("flux", "flux_error"))
    assert result.rank == 1 and abs(flux - signal.sum()) < 3 * error < 0.5 * signal.sum()
    assert result.table["velocity"][0].value == pytest.approx(22, abs=0.4)
    assert result.signal_mask()[22, 100, 150] and result.signal_mask().mean() < 1e-3
    image = result.intensity_maps[0].value
    assert image.sum() == pytest.approx(flux, rel=1e-3) and image[200:].std() > 1
    errors = result.errors(replicates=20).table
    assert errors["flux_error"][0].value == pytest.approx(error, rel=0.5) and errors["stable"][0]
    result.write("fit.fits")
    loaded = PMFResult.read("fit.fits")
    assert repr(loaded) == repr(result) and (loaded.signal_mask() == result.signal_mask()).all()


def test_extended_source_below_voxel_noise_is_detected():
    signal = make_gaussian(0.25, 32, 3, size=14, shape=(64, 48, 48))
    result = make_kelvin_cube(signal + draw_noise(signal.shape)).pmf()
    assert sum_flux(result) == pytest.approx(signal.sum(), rel=0.25)


def test_many_faint_sources_increase_rank():
    rng, shape = np.random.default_rng(0), (128, 80, 80)
    signal = sum(
        make_gaussian(3, centre, 2, rng.uniform(6, 74, 2), 2, shape)
        for centre in np.linspace(10, 118, 14)
    )
    result = make_kelvin_cube(signal + draw_noise(shape)).pmf()
    assert result.rank > 10 and sum_flux(result) == pytest.approx(signal.sum(), rel=0.15)


def test_flux_includes_diffuse_emission_around_compact_source():
    shape = 64, 96, 96
    signal = make_gaussian(20, 32, 3, (30, 30), 1.5, shape) + make_gaussian(
        0.05, 32, 3, size=1e4, shape=shape
    )
    result = make_kelvin_cube(signal + draw_noise(shape)).pmf(1)
    assert sum_flux(result) == pytest.approx(signal.sum(), rel=0.15)


@pytest.mark.parametrize(("peak", "options"), [(1.25, {}), (3, {"beam": 3})])
def test_faint_line_has_unbiased_flux_and_calibrated_errors(peak, options):
    """Each noise realization is used with both signs (antithetic variates) to reduce variance."""
    signal = make_gaussian(peak, 32, shape=(64, 48, 48))
    noises = [draw_noise(signal.shape, seed, **options) for seed in range(20)]
    results = [
        make_kelvin_cube(signal + sign * noise).pmf(1) for noise in noises for sign in (1, -1)
    ]
    flux, error, velocity = (
        np.array([fit.table[name][0].value for fit in results])
        for name in ("flux", "flux_error", "velocity")
    )
    assert flux.mean() == pytest.approx(signal.sum(), rel=0.025)
    assert 0.7 < np.median(error) / flux.std() < 1.4
    velocity_error = np.mean(
        [fit.errors(replicates=20).table["velocity_error"].value for fit in results[:6]]
    )
    assert 0.7 < velocity_error / velocity.std() < 1.4


def test_unbiased_model_sums_to_table_flux(doppler_result):
    for result in (simulate.faint().cube.pmf(3), doppler_result):
        flux = result.table["flux"].value
        total_sum, first_sum = (
            get_data(result.model(k, unbiased=True)).sum() * 0.2 for k in (None, 0)
        )
        assert (total_sum, first_sum) == pytest.approx((flux.sum(), flux[0]), rel=1e-3)


@pytest.mark.parametrize("noise_type", NOISE_OPTIONS)
def test_denoised_maps_reduce_error_and_preserve_point_source(noise_type):
    expected = make_gaussian(2, size=10) + make_gaussian(40, position=(8, 40), size=1.5)
    result = make_kelvin_cube(expected + draw_noise(**NOISE_OPTIONS[noise_type])).pmf(1)
    raw_map, denoised_map, expected = (
        result.intensity_maps[0].value,
        result.denoised_maps[0].value,
        expected.sum(0),
    )
    assert np.std(denoised_map - expected) < 0.8 * np.std(raw_map - expected)
    assert (
        denoised_map.sum() == pytest.approx(raw_map.sum())
        and denoised_map[8, 40] > 0.9 * expected[8, 40]
    )


def fit_and_get_notes(data, rank=None, **options):
    return " ".join(make_kelvin_cube(data + draw_noise(data.shape)).pmf(rank, **options).notes)


def test_good_fit_has_no_notes(blend_result, small_result, doppler_result):
    assert (
        blend_result.notes == small_result.notes == doppler_result.notes == []
        and blend_result.flux_recovered > 0.98
    )
    assert simulate.blend(correlated=True).cube.pmf().notes == []
    assert simulate.survey((96, 40, 40)).cube.pmf(5).notes == []


def test_each_fit_deficiency_produces_its_note():
    two_sources = make_gaussian(8, 40, position=(12, 12), size=4) + make_gaussian(
        7, 90, position=(36, 36), size=4
    )
    notes = fit_and_get_notes(two_sources, 1)
    assert "hold only 5" in notes and "leaves structure" in notes and "raise the rank" in notes
    assert "tile the band" in fit_and_get_notes(
        make_ring(30)
    ) and "doppler=True" in fit_and_get_notes(make_ring(30))
    assert "No emission" in fit_and_get_notes(0 * two_sources, 1)
    bad_channel_data, bad_pixel_data = make_gaussian(5), make_gaussian(5)
    bad_channel_data[20] += 3
    bad_pixel_data[90:110, 5, 5] += 30
    assert "Factor 0 is one channel" in fit_and_get_notes(bad_channel_data, 2)
    assert "Factor 1 is one pixel" in fit_and_get_notes(bad_pixel_data, 2)
    for data in (bad_channel_data, bad_pixel_data):
        table = make_kelvin_cube(data + draw_noise()).pmf(2).errors(replicates=10).table
        assert table["stable"].tolist() == (np.abs(table["velocity"].value - 64) < 1).tolist()


def test_velocity_of_multi_peaked_factor_is_centroid_of_main_line():
    result = make_kelvin_cube(make_gaussian(10, 40) + make_gaussian(7, 90) + draw_noise()).pmf()
    assert result.table["velocity"][0].value == pytest.approx(40, abs=0.1)
    assert np.nanmedian(result.centroid_map().value) == pytest.approx(40 + 50 * 7 / 17, abs=0.3)
    assert "several peaks" in repr(result) and "several peaks" in result._repr_html_()
    double_horned = make_kelvin_cube(
        make_gaussian(10, 58) + make_gaussian(9, 70) + draw_noise()
    ).pmf()
    assert double_horned.table["velocity"][0].value == pytest.approx(58 + 12 * 9 / 19, abs=0.2)


@pytest.mark.parametrize("correlated", [False, True])
def test_reduced_chi2_is_near_one_at_and_above_true_rank(correlated):
    scene = simulate.blend(correlated=correlated)
    chi2 = [scene.cube.pmf(rank, noise=scene.noise).reduced_chi2 for rank in (3, 4, 6)]
    assert chi2[0] == pytest.approx(1, abs=0.01) and 0.97 < chi2[2] < chi2[1] < chi2[0]


def test_rotation_range_velocities_stay_within_line_channels():
    signal = make_ring(8)
    table = make_kelvin_cube(signal + draw_noise(beam=4)).pmf(7).rotation_range().table
    low, high = stack_values(table["velocity_min"]), stack_values(table["velocity_max"])
    assert low.min() > 10 and high.max() < 120 and np.median(high - low) < 40


def test_latex_table_combines_flux_and_error(blend_result):
    blend_result.table.write("table.tex")
    text = Path("table.tex").read_text()
    flux, error = (round(blend_result.table[name][0].value) for name in ("flux", "flux_error"))
    assert rf"${flux} \pm {error}$" in text and "flux fraction" in text and "error" not in text

"""Test each reported error against the scatter of seeded noise draws, through the public API."""

import warnings

import numpy as np
import pytest
from astropy import units as u
from helpers import draw_noise, make_gaussian, make_kelvin_cube, make_line_pair, make_line_pair_cube

from spectral_pmf.exceptions import ConvergenceWarning

SHAPE = 48, 12, 12


def assert_calibrated(samples, errors, max_ratio=1.35):
    """Assert that the rms of ``errors`` matches the scatter of ``samples`` within ``max_ratio``.

    Draws are on axis 0. With 40 draws, the scatter has a relative standard error of 11%.
    """
    rms_error = np.sqrt(np.mean(np.square(errors), axis=0))
    ratios = rms_error / np.std(samples, axis=0, ddof=1)
    assert np.all((ratios > 1 / max_ratio) & (ratios < max_ratio)), ratios


def stack_column(results, name):
    return np.array([result.table[name].value for result in results])


def make_line(peak=12, centre=24, position=(6, 6), size=50):
    return make_gaussian(peak, centre, 3, position, size, SHAPE)


def test_flux_velocity_and_fwhm_errors_match_scatter():
    results = [
        make_kelvin_cube(make_line(size=4) + draw_noise(SHAPE, seed)).pmf(1) for seed in range(40)
    ]
    assert_calibrated(stack_column(results, "flux"), stack_column(results, "flux_error"))
    errors = results[0].errors(replicates=40).table
    for name in ("flux", "velocity", "fwhm"):
        assert_calibrated(stack_column(results, name), [errors[f"{name}_error"].value], 1.5)


def test_total_flux_error_of_blend_matches_scatter():
    """The flux errors of two overlapping lines are anticorrelated."""
    truth = make_line(40, 22.5, (2, 2), 2.5) + make_line(40, 25.5, (9, 9), 2.5)
    reference = make_kelvin_cube(truth + draw_noise(SHAPE, 99)).pmf(2, baseline=None)
    cubes = (make_kelvin_cube(truth + draw_noise(SHAPE, seed)) for seed in range(40))
    results = [reference.project(cube, baseline=None) for cube in cubes]
    assert_calibrated(stack_column(results, "flux"), stack_column(results, "flux_error"))
    assert_calibrated(
        [result.total_flux.value for result in results],
        [result.total_flux_error.value for result in results],
    )


def test_intensity_errors_match_scatter_with_missing_voxels():
    shape = 64, 24, 24
    truth = make_gaussian(20, 32, 6, size=np.inf, shape=shape)
    data = truth + draw_noise(shape)
    data[:, :12][np.random.default_rng(1).random((64, 12, 24)) < 0.5] = np.nan
    table = make_kelvin_cube(data).pmf(1, noise=1, baseline=None).catalog()
    for rows in (table[table["y"] < 12], table[table["y"] >= 12]):
        assert_calibrated(rows["intensity"].value, rows["intensity_error"].value, 1.2)


def test_flux_error_matches_scatter_with_few_line_free_channels():
    options = {"baseline": 1, "line_free": [slice(0, 3), slice(45, 48)]}
    cubes = (make_kelvin_cube(make_line() + 3 + draw_noise(SHAPE, seed)) for seed in range(60))
    results = [cube.pmf(1, **options) for cube in cubes]
    assert_calibrated(stack_column(results, "flux"), stack_column(results, "flux_error"), 1.45)


def test_ratio_error_of_blended_lines_matches_scatter():
    cube, lines = make_line_pair_cube(
        make_line_pair(separation=4) + 0.02 * draw_noise((48, 14, 14)), separation=4
    )
    reference = cube.pmf(1, doppler=True, lines=lines, baseline=None)
    ratios = []
    for seed in range(30):
        cube = make_line_pair_cube(
            make_line_pair(separation=4) + draw_noise((48, 14, 14), seed), separation=4
        )[0]
        ratios.append(reference.project(cube, lines=lines, baseline=None).line_ratio("b", "a"))
    total_ratios = [ratio.table["ratio"][0] for ratio in ratios]
    assert np.mean(total_ratios) == pytest.approx(0.8, rel=0.05)
    assert_calibrated(total_ratios, [ratio.table["ratio_error"][0] for ratio in ratios])
    maps = np.array([[ratio.maps[0].value, ratio.error_maps[0].value] for ratio in ratios])
    z_scores = (maps[:, 0] - maps[:, 0].mean(0)) / maps[:, 1]
    assert np.nanstd(z_scores) == pytest.approx(1, abs=0.15)


def test_doppler_bootstrap_matches_block_bootstrap_of_true_moments():
    channel, y, x = np.ogrid[:48, :20, :20]
    sigma = 2 + y / 12
    truth = 30 * np.exp(-0.5 * ((channel - 19 - x / 2) / sigma) ** 2)
    result = make_kelvin_cube(truth + draw_noise(truth.shape)).pmf(1, doppler=True)
    table = result.errors("bootstrap", replicates=40, block_size=4).table
    flux = truth.sum(0)
    block_indices = np.random.default_rng(0).integers(25, size=(1000, 25))

    def sum_resampled_blocks(image):
        return image.reshape(5, 4, 5, 4).sum((1, 3)).ravel()[block_indices].sum(1)

    for name, field in (("velocity", x / 2), ("fwhm", 2.355 * sigma)):
        means = sum_resampled_blocks(flux * field) / sum_resampled_blocks(flux)
        assert_calibrated(means, [table[f"{name}_error"][0].to_value(u.km / u.s)])


def test_large_map_velocities_are_accurate_after_three_iterations():
    """The initial search uses binned pixels; its smoothing must transfer to the full resolution."""
    channel, y, x = np.ogrid[:32, :100, :100]
    centres = 16 + 2 * np.sin(0.03 * x) * np.cos(0.03 * y)
    truth = 2 * np.exp(-0.5 * ((channel - centres) / 2) ** 2)
    cube = make_kelvin_cube(truth + draw_noise(truth.shape, beam=3))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        results = [cube.pmf(1, doppler=True, baseline=None, max_iter=n) for n in (3, 100)]
    early_rms, final_rms = (
        np.std(result.with_threshold(0).velocity_maps[0].value - centres[0]) for result in results
    )
    assert final_rms < 0.15 and early_rms < 1.15 * final_rms

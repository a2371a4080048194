"""Tests of noise estimation, supplied noise and simulated noise."""

import warnings

import numpy as np
import pytest
from astropy import units as u
from astropy.nddata import InverseVariance, StdDevUncertainty, VarianceUncertainty
from helpers import KMS, draw_noise, get_data, make_cube_like, make_kelvin_cube

from spectral_pmf import estimate_noise, simulate
from spectral_pmf.exceptions import NoiseEstimationError, NoiseWarning


def compute_lag1_correlation(data, axis):
    data = np.moveaxis(data, axis, 0)
    return np.mean(data[1:] * data[:-1]) / np.mean(data**2)


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("channels", [slice(None), slice(42, 84)], ids=["whole", "lines only"])
def test_noise_level_and_correlation_are_recovered(correlated, channels):
    noise = estimate_noise(simulate.blend(1, correlated=correlated).cube[channels])
    assert noise.method == ("low-rank residuals" if channels.start else "line-free channels")
    np.testing.assert_allclose(np.percentile(noise.map.value, [2, 98]), 0.25, rtol=0.1)
    np.testing.assert_allclose(noise.spectrum.value, 0.25, rtol=0.1)
    assert noise.channel_correlation[1] == pytest.approx(2 / 3 * correlated, abs=0.06)
    assert noise.pixel_correlation.sum() == pytest.approx(36.3 if correlated else 1, rel=0.3)
    assert not noise.line_free[10:30].any() or not channels.start


def test_spatially_varying_noise_is_recovered():
    scene = simulate.survey((128, 48, 60))
    np.testing.assert_allclose(
        np.percentile(estimate_noise(scene.cube).map / scene.noise, [2, 98]), 1, atol=0.13
    )


@pytest.mark.parametrize("channels", [slice(None), slice(42, 84)], ids=["whole", "lines only"])
def test_spectrally_varying_noise_is_recovered(scene, channels):
    sigma = np.linspace(0.25, 0.6, 128)
    sigma[[10, 60]] *= 5
    extra_noise = (
        np.random.default_rng(0).standard_normal(scene.cube.shape)
        * np.sqrt(sigma**2 - 0.25**2)[:, None, None]
    )
    cube = make_cube_like(scene.cube, (get_data(scene.cube) + extra_noise).astype("f4"))[channels]
    np.testing.assert_allclose(estimate_noise(cube).spectrum.value, sigma[channels], rtol=0.25)


@pytest.mark.parametrize(
    ("blank_fraction", "method"), [(0.05, "low-rank residuals"), (0.45, "channel differences")]
)
def test_blank_fraction_selects_estimator_without_line_free_channels(scene, blank_fraction, method):
    cube = scene.cube[42:84]
    noise = estimate_noise(
        cube.with_mask(np.random.default_rng(0).random(cube.shape) > blank_fraction)
    )
    assert noise.method == method and np.nanmedian(noise.map.value) == pytest.approx(0.25, rel=0.08)


def test_line_free_ranges_accept_any_spectral_unit(scene):
    frequency_cube = scene.cube.with_spectral_unit(u.GHz)
    range_ghz = tuple(frequency_cube.spectral_axis[[0, 19]])
    for cube, ranges in [
        (scene.cube, [(-9 * KMS, -12800 * u.m / u.s)]),
        (scene.cube, [-12.8, -9] * KMS),
        (scene.cube, slice(0, 20)),
        (scene.cube, [range_ghz]),
        (frequency_cube, [range_ghz]),
        (frequency_cube, [(-12.8 * KMS, -9 * KMS)]),
    ]:
        noise = estimate_noise(cube, line_free=ranges)
        assert np.flatnonzero(noise.line_free).tolist() == list(range(20))
        assert np.median(noise.map.value) == pytest.approx(
            get_data(scene.cube)[:20].std(), rel=0.01
        )


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([(0, 20)], "with units"),
        ([(50 * KMS, 60 * KMS)], "contains no channel"),
        ([(1 * u.K, 2 * u.K)], "cannot be converted"),
        (slice(0, 1), "fewer than two"),
    ],
)
def test_invalid_line_free_ranges_raise_value_error(small_scene, ranges, message):
    with pytest.raises(ValueError, match=message):
        small_scene.cube.pmf(3, line_free=ranges)


def test_equivalent_noise_inputs_give_same_chi2(small_scene, small_result):
    shape = small_scene.cube.shape
    sigma_cube = np.full(shape, 0.25)
    reference = small_scene.cube.pmf(3, noise=0.25)
    noise_inputs = [
        250 * u.mK,
        sigma_cube[:, 0, 0],
        sigma_cube[0] * u.K,
        sigma_cube[None],
        np.ma.array(sigma_cube),
        small_result.maps[0] * 0 * u.K + 0.25 * u.K,
        small_result.spectra[0] * 0 + 0.25 * u.K,
        make_cube_like(small_scene.cube, sigma_cube),
        make_cube_like(small_scene.cube, 1e6 * sigma_cube**2, BUNIT="mK2"),
        StdDevUncertainty(sigma_cube),
        VarianceUncertainty(sigma_cube**2, unit=u.K**2),
        InverseVariance(sigma_cube[0] ** -2),
        reference.noise,
    ]
    for noise in noise_inputs:
        assert small_scene.cube.pmf(3, noise=noise).chi2 == pytest.approx(reference.chi2, rel=1e-5)


def test_per_voxel_noise_weights_chi2():
    scene = simulate.survey((64, 20, 24), components=3, noise="voxel", blanks=0.01)
    sigma = scene.noise.value.copy()
    sigma[5], sigma[:, 2, 3], sigma[7, 7, 7] = 0, np.nan, np.inf
    result = scene.cube.pmf(3, noise=sigma)
    residual = get_data(result.residual()) / np.where(sigma > 0, sigma, np.nan)
    assert result.chi2 == pytest.approx(np.nansum(residual**2), rel=1e-5)
    assert result.reduced_chi2 == pytest.approx(1, abs=0.04) and np.isnan(result.maps[0][2, 3])
    assert np.nanmedian(result.noise.map.value / scene.noise.value.mean(0)) == pytest.approx(
        1, abs=0.06
    )


@pytest.mark.parametrize("noise_ratio", [0.4, 2.3])
def test_inconsistent_supplied_noise_warns(small_scene, noise_ratio):
    with pytest.warns(NoiseWarning, match=f"{1 / noise_ratio:.2g} times"):
        small_scene.cube.pmf(3, noise=0.25 * noise_ratio)


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (np.ones((26, 18)), r"expected a scalar, \(96,\)"),
        (1 * u.Jy, "Convert it to K"),
        (-1, "negative"),
        (-np.ones((96, 18, 26)), "negative"),
        (VarianceUncertainty(-np.ones((18, 26))), "negative"),
        (0, "positive noise"),
        ("loud", "give a number"),
        ({}, "give a number"),
    ],
)
def test_invalid_noise_raises(small_scene, noise, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        small_scene.cube.pmf(3, noise=noise)


def test_noise_with_mismatched_shape_or_unit_raises_value_error(small_scene, small_result):
    for cube, noise, message in [
        (small_scene.cube[:, :8, :12], np.ones(96), "per channel or per pixel"),
        (make_cube_like(small_scene.cube, BUNIT=None), 1 * u.K, "no unit"),
        (small_scene.cube, small_scene.cube[1:], "has shape"),
        (
            small_scene.cube,
            make_cube_like(small_scene.cube, np.ones(small_scene.cube.shape))[::-1],
            "is reversed",
        ),
        (small_scene.cube[1:], small_result.noise, "of shape"),
        (make_cube_like(small_scene.cube, BUNIT="Jy"), small_result.noise, "is in 'K'"),
    ]:
        with pytest.raises(ValueError, match=message):
            cube.pmf(3, noise=noise)


def test_too_few_channels_require_supplied_noise(small_scene):
    with pytest.raises(NoiseEstimationError, match="Supply it"):
        small_scene.cube[40:43].pmf(1)
    assert small_scene.cube[40:43].pmf(1, noise=0.25).rank == 1


def test_drawn_noise_matches_level_and_correlation_of_cube():
    scene = simulate.pure_noise((64, 48, 40))
    noise = estimate_noise(scene.cube)
    drawn = get_data(noise.draw(seed=1))
    assert drawn.std() == pytest.approx(0.25, rel=0.05) and "0.25 K" in repr(noise)
    for axis in range(3):
        assert compute_lag1_correlation(drawn, axis) == pytest.approx(
            compute_lag1_correlation(get_data(scene.cube), axis), abs=0.04
        )
    rows = noise._noise.correlation.draw(scene.cube.shape, slice(0, 48), 7)[:, 10:20]
    np.testing.assert_allclose(
        noise._noise.correlation.draw(scene.cube.shape, slice(10, 20), 7), rows, atol=1e-5
    )
    assert not np.allclose(drawn, get_data(noise.draw(seed=2)))


def test_variance_unit_without_parentheses_is_parsed(small_scene):
    unit = "10**(-20)*erg/s/cm**2/Angstrom"
    with warnings.catch_warnings(action="ignore"):
        cube = make_cube_like(small_scene.cube, BUNIT=unit)
        variance = make_cube_like(
            small_scene.cube, np.full(small_scene.cube.shape, 0.25**2), BUNIT=unit + "**2"
        )
    assert cube.pmf(3, noise=variance).chi2 == pytest.approx(cube.pmf(3, noise=0.25).chi2, rel=1e-5)


@pytest.mark.parametrize("beam", [0, 3])
def test_gradient_errors_of_a_disc_match_the_scatter(beam):
    channel, y, x = np.ogrid[-20:20, -9.5:10, -9.5:10]
    major, minor = 0.8 * x + 0.6 * y, 0.8 * y - 0.6 * x
    radius = np.hypot(major, minor / 0.6)
    offset = channel - 9 * np.tanh(radius / 3) * major / radius
    signal = 25 * np.exp(-((radius / 7) ** 4) - 0.5 * (offset / 2) ** 2)
    cubes = (make_kelvin_cube(signal + draw_noise(signal.shape, seed, beam)) for seed in range(16))
    gradients = [cube.pmf(1, doppler=True).velocity_gradient() for cube in cubes]
    for name, error_name in (
        ("position_angle", "position_angle_error"),
        ("velocity", "velocity_error"),
        ("magnitude", "noise_error"),
    ):
        scatter = np.std([getattr(gradient, name).value for gradient in gradients], ddof=1)
        error = np.mean([getattr(gradient, error_name).value for gradient in gradients])
        assert scatter / error == pytest.approx(1, abs=0.45), name

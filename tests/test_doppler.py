"""Tests of Doppler fits, centroid maps and velocity gradients."""

import numpy as np
import pytest
from astropy import units as u
from helpers import (
    KMS,
    draw_noise,
    get_data,
    make_cube_like,
    make_gaussian,
    make_kelvin_cube,
    stack_values,
)

from spectral_pmf import simulate
from spectral_pmf.exceptions import NoSignalError

Y, X = np.indices((32, 32)) - 15.5
CHANNELS = np.arange(128)[:, None, None]


def make_line_cube(
    centres, profile=lambda offset: np.exp(-0.5 * (offset / 2.5) ** 2), peak=3.0, seed=0
):
    """Return a noisy cube with a line at the channels ``centres``, and its velocities in km/s."""
    noise = simulate.pure_noise((128, 32, 32), seed, correlated=False).cube
    data = get_data(noise) + peak * profile(CHANNELS - centres)
    return make_cube_like(noise, data.astype("f4")), (centres - 64) * 0.2


def test_two_components_recover_fluxes_and_velocities(doppler_scene, doppler_result):
    assert (
        doppler_result.doppler
        and doppler_result.reduced_chi2 < 1.05 < 2 < doppler_scene.cube.pmf(2).reduced_chi2
    )
    assert u.allclose(doppler_result.table["flux"], doppler_scene.flux, rtol=0.02)
    deviations = (stack_values(doppler_result.velocity_maps) - doppler_scene.velocities.value) / 0.2
    for deviation, weights in zip(deviations, doppler_scene.weights):
        assert np.sqrt(np.mean(deviation[weights > 0.75] ** 2)) < 0.25
    assert np.isnan(deviations[doppler_scene.weights == 0]).mean() > 0.9
    residual = get_data(doppler_result.residual())
    np.testing.assert_allclose(
        residual + get_data(doppler_result.model(0) + doppler_result.model(1)),
        get_data(doppler_scene.cube),
        atol=1e-5,
    )
    assert np.sum((residual / get_data(doppler_result.noise.cube())) ** 2) == pytest.approx(
        doppler_result.chi2, rel=1e-4
    )


def test_smoothing_accounts_for_correlated_noise():
    """If the noise is assumed white, the field overfits it and the rms error is 0.6 channel."""
    scene = simulate.gradient(2, size=40, correlated=True)
    deviation = (scene.cube.pmf(2, doppler=True).velocity_maps[1] - scene.velocities[1]).value / 0.2
    assert np.sqrt(np.nanmean(deviation[scene.weights[1] > 0.75] ** 2)) < 0.35


def test_free_profile_recovers_velocities_of_hyperfine_disc():
    def evaluate_triplet(offset):
        return sum(
            amplitude * np.exp(-0.5 * ((offset - centre) / 1.5) ** 2)
            for centre, amplitude in ((-9, 0.4), (0, 1), (9, 0.4))
        )

    cube, expected = make_line_cube(64 + 40 * X / np.sqrt(X**2 + Y**2 + 25), evaluate_triplet)
    result = cube.pmf(1, doppler=True, lines="free")
    assert (
        result.reduced_chi2 < 1.05 and np.abs(result.velocity_maps[0].value - expected).max() < 0.07
    )


def test_line_truncated_by_spectral_edge_has_correct_velocity():
    cube, expected = make_line_cube(5 + 0.3 * X)
    deviation = cube.pmf(1, doppler=True, noise=0.25).velocity_maps[0].value - expected
    assert np.abs(deviation).max() < 0.05


def test_robust_fit_recovers_velocities_with_blanks_and_spikes():
    cube, expected = make_line_cube(64 + 0.4 * X)
    rng, data = np.random.default_rng(0), get_data(cube)
    data[rng.random(data.shape) < 0.02], data[:, 10:14, 10:14], data[60] = np.nan, np.nan, np.nan
    data[rng.random(data.shape) < 1e-3] += 25
    result = make_cube_like(cube, data).pmf(
        1, doppler=True, robust=True, noise=np.full(data.shape, 0.25)
    )
    assert np.nanmax(np.abs(result.velocity_maps[0].value - expected)) < 0.06
    assert np.isnan(result.velocity_maps[0].value[10:14, 10:14]).all()


def test_larger_smoothing_reduces_velocity_curvature(doppler_scene, doppler_result):
    smoothed = doppler_scene.cube.pmf(2, doppler=True, smoothing=1 * u.arcmin)
    curvatures = [
        np.nanstd(np.diff(stack_values(fit.velocity_maps), 2)) for fit in (smoothed, doppler_result)
    ]
    assert curvatures[0] < 0.5 * curvatures[1] and smoothed.chi2 > doppler_result.chi2


@pytest.mark.parametrize("doppler", [False, True])
def test_linear_gradient_has_correct_magnitude_and_position_angle(doppler):
    cube, expected = make_line_cube(64 + 0.06 * X + 0.08 * Y)  # towards the west and the north
    result = cube.pmf(1, doppler=True) if doppler else cube.pmf(2)
    np.testing.assert_allclose(
        result.centroid_map().value, expected, atol=0.02 if doppler else 0.15
    )
    gradient = result.velocity_gradient()
    assert u.isclose(
        gradient.magnitude, 0.1 * 0.2 * KMS / (10 * u.arcsec), rtol=0.01 if doppler else 0.1
    )
    assert (
        abs(gradient.position_angle - 323.13 * u.deg)
        < 4 * gradient.position_angle_error
        < 8 * u.deg
    )
    assert "position angle 32" in repr(gradient)


def test_position_angle_error_matches_scatter():
    gradients = [
        make_line_cube(64 + 0.05 * X, peak=1.5, seed=seed)[0].pmf(2).velocity_gradient()
        for seed in range(20)
    ]
    angles, errors = (
        [getattr(gradient, name).value for gradient in gradients]
        for name in ("position_angle", "position_angle_error")
    )
    assert np.std(angles) / np.mean(errors) == pytest.approx(1, abs=0.45)


def test_centroid_map_is_blank_without_signal(scene, blend_result):
    centroids = blend_result.centroid_map([0]).value
    assert np.isnan(centroids[scene.weights[0] == 0]).mean() > 0.99
    assert np.isfinite(centroids[scene.weights[0] > 0.7]).all()


def test_gradient_test_groups_factors_into_components(doppler_scene, small_scene, small_result):
    outcome = doppler_scene.cube.pmf(6).gradient_test()
    assert (
        outcome.components == 2
        and "2 moving components" in repr(outcome)
        and "<table" in outcome._repr_html_()
    )
    assert sorted(sum(outcome.groups, ())) == list(range(6))
    one_component = simulate.gradient(components=1, size=32).cube
    assert one_component.pmf(4).gradient_test().groups == ((0, 1, 2, 3),)
    assert one_component.pmf(doppler=True).rank == 1
    assert small_result.gradient_test().components == 3
    assert "one factor" in small_scene.cube.pmf(1).gradient_test().summary


def test_doppler_flux_errors_match_scatter(doppler_result):
    results = [
        simulate.gradient(1, size=40, noise_seed=seed).cube.pmf(2, doppler=True)
        for seed in range(1, 13)
    ]
    scatter = np.std([fit.table["flux"].value for fit in results], 0, ddof=1)
    errors = doppler_result.errors(replicates=10).table
    assert 0.4 < np.mean(errors["flux_error"].value / scatter) < 2.5 and errors["stable"].all()
    assert (
        doppler_result.errors("bootstrap", replicates=4).table["flux_error"]
        > 3 * errors["flux_error"]
    ).all()


def test_spikes_do_not_add_components():
    data = make_gaussian(17) + draw_noise()
    data[np.random.default_rng(1).random(data.shape) < 0.003] += 100
    assert make_kelvin_cube(data).pmf(doppler=True, robust=True).rank == 1


def test_operations_unsupported_by_fit_type_raise(doppler_result, small_result):
    for operation in (
        lambda: doppler_result.rotate("smooth"),
        doppler_result.rotation_range,
        doppler_result.refit,
        doppler_result.gradient_test,
    ):
        with pytest.raises(ValueError, match="no meaning for a Doppler fit"):
            operation()
    with pytest.raises(AttributeError, match="doppler=True"):
        _ = small_result.velocity_maps
    with pytest.raises(ValueError, match="two or more"):
        small_result.velocity_gradient(0)


def test_empty_sky_does_not_bias_flux():
    noise = simulate.pure_noise((64, 96, 96), seed=1).cube
    y, x = np.indices((96, 96)) - 48
    line = 6 * np.exp(
        -(x**2 + y**2) / 50 - 0.5 * ((CHANNELS[:64] - 32 - 12 * np.tanh(x / 3)) / 2) ** 2
    )
    result = make_cube_like(noise, (get_data(noise) + line).astype("f4")).pmf(1, doppler=True)
    assert result.table["flux"][0].value == pytest.approx(0.2 * line.sum(), rel=0.35)
    with pytest.raises(NoSignalError):
        noise.pmf(2).gradient_test()

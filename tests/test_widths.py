"""Test Doppler fits with variable line widths: maps, errors, component counts and options."""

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
    sum_flux,
)

from spectral_pmf import PMFResult, constraints, simulate

CHANNEL_WIDTH = 0.2  # km/s


def compute_deviations(result, scene):
    """Return the velocity and FWHM deviations (channels) in bright pixels, and the pixel mask."""
    is_bright = scene.weights > scene.weights.max((1, 2), keepdims=True) / 5
    pairs = (result.velocity_maps, scene.velocities), (result.width_maps, scene.widths)
    deviations = [
        (stack_values(maps) - truth.value)[is_bright] / CHANNEL_WIDTH for maps, truth in pairs
    ]
    return deviations, is_bright


def compute_rms(array):
    return np.sqrt(np.nanmean(array**2))


@pytest.fixture(scope="module")
def blended():
    scene = simulate.line_scene("blended", 20, seed=1)
    return scene, scene.cube.pmf(doppler=True)


@pytest.mark.parametrize(
    ("kind", "peak", "beam", "max_rms"),
    [
        ("smooth", 2, 0, (0.65, 1.0, 0.05)),
        ("smooth", 20, 0, (0.09, 0.2, 0.01)),
        ("smooth", 5, 3, (0.85, 1.5, 0.07)),
        ("blended", 5, 0, (0.7, 0.9, 0.07)),
        ("turbulent", 20, 0, (0.3, 0.1, 0.01)),
        ("disc", 10, 4, (0.65, 1.0, 0.04)),
    ],
)
def test_velocity_width_and_intensity_maps_match_truth(kind, peak, beam, max_rms):
    scene = simulate.line_scene(kind, peak, beam=beam)
    result = scene.cube.pmf(len(scene.weights), doppler=True)
    (velocity, width), is_bright = compute_deviations(result, scene)
    truth = scene.intensities.value
    intensity = (stack_values(result.denoised_maps) - truth) / truth.max((1, 2), keepdims=True)
    actual_rms = [compute_rms(velocity), compute_rms(width), compute_rms(intensity[is_bright])]
    assert (np.array(actual_rms) < max_rms).all()
    assert np.isfinite(velocity).mean() > 0.9
    assert sum_flux(result) == pytest.approx(scene.flux.value.sum(), rel=0.08)


@pytest.mark.parametrize(
    ("kind", "peak", "beam"), [("smooth", 5, 0), ("smooth", 20, 3), ("blended", 20, 0)]
)
def test_map_errors_match_scatter(kind, peak, beam):
    rms_z_scores = []
    for seed in range(3):
        scene = simulate.line_scene(kind, peak, seed, beam=beam)
        result = scene.cube.pmf(len(scene.weights), doppler=True)
        deviations, is_bright = compute_deviations(result, scene)
        errors = result.errors(replicates=12)
        error_maps = errors.velocity_maps, errors.width_maps
        sigmas = [stack_values(maps)[is_bright] / CHANNEL_WIDTH for maps in error_maps]
        rms_z_scores.append([compute_rms(z_scores) for z_scores in np.divide(deviations, sigmas)])
    np.testing.assert_allclose(np.mean(rms_z_scores, 0), 1.05, atol=0.35)


@pytest.mark.parametrize(
    ("kind", "beam", "expected"),
    [("smooth", 3, 1), ("blended", 0, 2), ("turbulent", 0, 1), ("disc", 4, 1)],
)
def test_component_count_is_correct_for_any_channel_count(kind, beam, expected):
    for n_channels in (128, 256):
        scene = simulate.line_scene(kind, 10, 2, beam=beam, shape=(n_channels, 40, 40))
        assert scene.cube.pmf(doppler=True).rank == expected


def test_fit_is_invariant_to_seed_and_spectral_axis_direction(blended):
    scene, result = blended
    assert scene.cube.pmf(2, doppler=True, seed=5).chi2 == result.chi2
    flipped = scene.cube[::-1].pmf(2, doppler=True)
    difference = stack_values(flipped.velocity_maps) - stack_values(result.velocity_maps)
    assert compute_rms(difference) < 0.3 * CHANNEL_WIDTH


def test_large_map_is_accurate_after_coarse_to_fine_refinement():
    scene = simulate.line_scene("turbulent", 20, shape=(64, 120, 150))
    (velocity, width), _ = compute_deviations(scene.cube.pmf(doppler=True), scene)
    assert compute_rms(velocity) < 0.25 and compute_rms(width) < 0.1


def test_widths_false_gives_uniform_widths_and_higher_chi2(blended):
    scene, result = blended
    fixed = scene.cube.pmf(2, doppler=True, widths=False)
    assert np.nanstd(stack_values(fixed.width_maps), (1, 2)).max() < 1e-4
    assert fixed.chi2 > 1.01 * result.chi2


def test_only_non_gaussian_profile_has_shape_degrees_of_freedom(doppler_result, doppler_scene):
    winged_dof, gaussian_dof = doppler_result._fit.term.profiles.effective_dof
    assert winged_dof > 2 and gaussian_dof == 0


def test_component_has_one_line_unless_lines_is_free():
    cube = make_kelvin_cube(make_gaussian(10, 40) + make_gaussian(6, 90) + draw_noise())
    single, free = (cube.pmf(1, doppler=True, lines=lines) for lines in (None, "free"))
    assert sum_flux(single) == pytest.approx(make_gaussian(10).sum(), rel=0.02)
    assert "hold only" in repr(single)
    assert sum_flux(free) == pytest.approx(make_gaussian(16).sum(), rel=0.02)
    assert cube.pmf(doppler=True).rank == 2 and cube.pmf(doppler=True, lines="free").rank == 1


def test_with_threshold_masks_maps_and_round_trips(blended):
    result = blended[1]
    result.errors(replicates=3)
    finite_fractions = [
        np.isfinite(result.with_threshold(sigma).width_maps[0].value).mean() for sigma in (0, 4, 60)
    ]
    assert finite_fractions[0] == 1 >= finite_fractions[1] > finite_fractions[2] + 0.2
    result.with_threshold(60).write("fit.fits")
    restored = PMFResult.read("fit.fits")
    assert np.isfinite(restored.errors().width_maps[0].value).mean() == finite_fractions[2]
    with pytest.raises(ValueError, match="0 or more"):
        result.with_threshold(-1)


@pytest.mark.parametrize("slope", [0, 0.3])
def test_gradient_of_faint_broad_line_matches_truth_within_errors(slope):
    channel, y, x = np.ogrid[:256, -16:16, -16:16]
    truth = 3 * np.exp(-(x**2 + y**2) / 200 - 0.5 * ((channel - 128 - slope * x) / 30) ** 2)
    cubes = (make_kelvin_cube(truth + draw_noise(truth.shape, seed, 3, True)) for seed in range(12))
    gradients = [cube.pmf(1, doppler=True).velocity_gradient(distance=200 * u.pc) for cube in cubes]
    pixel_size = 3.6 * u.arcsec
    magnitudes, errors = (
        np.array([(getattr(gradient, name) * pixel_size).to_value(KMS) for gradient in gradients])
        for name in ("magnitude", "noise_error")
    )
    assert (np.abs(magnitudes - slope) < 3.5 * errors).all() and 0.08 < errors.mean() < 0.16
    assert not slope or magnitudes.mean() == pytest.approx(slope, rel=0.35)
    assert u.isclose(gradients[0].physical, gradients[0].magnitude * u.arcsec / (200 * u.au))


def test_nonlinear_velocity_field_increases_gradient_error():
    gradient = simulate.line_scene("disc", 30, beam=3).cube.pmf(1, doppler=True).velocity_gradient()
    assert gradient.departure_error > 5 * gradient.noise_error
    assert u.isclose(
        np.hypot(gradient.departure_error, gradient.noise_error), gradient.magnitude_error
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rank", [2, None])
def test_separate_clouds_get_separate_components(rank, seed):
    truth = make_gaussian(10, 40, position=(12, 12), size=4) + make_gaussian(
        5, 90, position=(36, 36), size=4
    )
    result = make_kelvin_cube(truth + draw_noise(seed=seed)).pmf(rank, doppler=True)
    assert result.table["velocity"].value == pytest.approx([40, 90], abs=0.5)
    assert result.table["fwhm"].value == pytest.approx([9.42, 9.42], rel=0.12)


@pytest.mark.parametrize(
    "lines",
    [
        [(8, 25, 3, (10, 10), 3), (6, 60, 5, (38, 12), 4), (4, 100, 3, (24, 38), 4)],
        [(8, 55, 3, (12, 12), 4), (6, 72, 3, (36, 36), 4)],
        [(8, 60, 1.5, (20, 20), 8), (3, 64, 10, (26, 26), 10)],
    ],
    ids=["three clouds on a plane", "two near in velocity", "narrow on broad"],
)
def test_lines_resembling_one_component_are_separated(lines):
    line_cubes = [make_gaussian(*line) for line in lines]
    table = make_kelvin_cube(sum(line_cubes) + draw_noise(seed=2)).pmf(doppler=True).table
    assert table["velocity"].value == pytest.approx([line[1] for line in lines], abs=0.5)
    assert table["flux"].value == pytest.approx([cube.sum() for cube in line_cubes], rel=0.15)


def test_guess_selects_fitted_line():
    cube = make_kelvin_cube(
        make_gaussian(10, 40, position=(12, 12), size=4)
        + make_gaussian(5, 90, position=(36, 36), size=4)
        + draw_noise()
    )
    result = cube.pmf(doppler=True, guess=[88_000] * u.m / u.s)
    assert result.table["velocity"][0].value == pytest.approx(90, abs=0.3)


@pytest.mark.parametrize("doppler", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_constraints_passed_to_pmf_are_enforced(small_scene, doppler, step):
    zero_mask = np.zeros((18, 26), bool)
    zero_mask[8:10, 12:14] = True
    constraint_list = [
        constraints.SinglePeaked([0, 1]),
        constraints.ZeroMap(0, zero_mask),
        constraints.FixedSpectrum(2, small_scene.spectra[2, ::step]),
    ]
    result = small_scene.cube[::step].pmf(3, doppler=doppler, constraints=constraint_list)
    spectra = stack_values(result.spectra)[:, ::step]
    slopes = np.diff(spectra[0])
    assert slopes[: spectra[0].argmax()].min() > -1e-5
    assert slopes[spectra[0].argmax() :].max() < 1e-5
    assert not result.maps[0].value[zero_mask].any() and result.maps[2].value[zero_mask].any()
    np.testing.assert_allclose(spectra[2] / spectra[2].max(), small_scene.spectra[2], atol=0.06)
    assert len(result.constraints) == 3
    assert np.isfinite(result.errors(replicates=3).table["flux_error"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guess": [1, 2]}, "with a unit"),
        ({"guess": [500] * KMS}, "in the band"),
        ({"rank": 2, "guess": [0] * KMS}, "1 guesses"),
        ({"widths": False}, "doppler=True"),
        ({"doppler": True, "lines": "many"}, "no known multiplet"),
        ({"rank": 3, "constraints": [constraints.FixedSpectrum(0)]}, "no spectrum yet"),
    ],
)
def test_invalid_guess_widths_lines_or_constraints_raise_value_error(small_scene, options, message):
    with pytest.raises(ValueError, match=message):
        small_scene.cube.pmf(**options)


@pytest.mark.parametrize("scale", [1e-22, 1e22])
def test_doppler_fit_is_invariant_to_data_scale(blended, scale):
    scene, result = blended
    scaled = make_cube_like(scene.cube, get_data(scene.cube) * np.float32(scale)).pmf(
        2, doppler=True
    )
    np.testing.assert_allclose(scaled.table["flux"] / scale, result.table["flux"], rtol=0.01)
    assert scaled.residual().unmasked_data[:].value.astype(float).std() == pytest.approx(
        scale, 0.05
    )


def test_noise_free_cube_gives_true_total_flux():
    cube = make_kelvin_cube(
        make_gaussian(10, 40, position=(12, 12), size=8)
        + make_gaussian(5, 52, position=(30, 30), size=8)
    )
    result = cube.pmf(2, doppler=True)
    assert sum_flux(result) == pytest.approx(get_data(cube).sum(), rel=0.01)

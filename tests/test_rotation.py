"""Test rotations, rotation ranges, constrained refits and projections of fixed-profile fits."""

from functools import partial

import numpy as np
import pytest
from astropy import units as u
from helpers import KMS, compute_cosines, get_data, make_cube_like, make_kelvin_cube, stack_values
from regions import CirclePixelRegion, PixCoord
from scipy.optimize import approx_fprime

from spectral_pmf import simulate
from spectral_pmf._nmf import rotation
from spectral_pmf._pipeline.nmf import finalize_nmf
from spectral_pmf._results.refitting import build_rotation_cost
from spectral_pmf.constraints import (
    Constraint,
    FixedSpectrum,
    PullSpectrum,
    SinglePeaked,
    SmoothSpectrum,
    ZeroMap,
    ZeroSpectrum,
)


@pytest.fixture(scope="module")
def floor_case():
    scene = simulate.floor(seed=1)
    return scene, scene.cube.pmf(3)


def compute_roughness(result):
    spectra = stack_values(result.spectra)
    return ((np.diff(spectra, 2) ** 2).sum(1) / (spectra**2).sum(1)).sum()


def compute_overlap(factors):
    rows = stack_values(factors).reshape(3, -1)
    return compute_cosines(rows, np.roll(rows, 1, 0)).sum()


def compute_fraction_ranges(result):
    table = result.rotation_range().table
    return table["flux_fraction_max"] - table["flux_fraction_min"]


def test_rotation_range_is_wide_only_if_maps_have_positive_floor(floor_case, scene, blend_result):
    for truth, result in (floor_case, (scene, blend_result)):
        limits = result.rotation_range()
        table = limits.table
        assert (
            (table["flux_fraction_min"] < truth.flux_fraction)
            & (truth.flux_fraction < table["flux_fraction_max"])
        ).all()
        assert (
            (table["velocity_min"] < table["velocity"])
            & (table["velocity"] < table["velocity_max"])
        ).all()
        # The envelope contains the true spectra to within the noise; the fit may differ by 40%.
        scales = truth.weights.sum((1, 2)) / stack_values(result.maps).sum((1, 2))
        expected = truth.spectra * scales[:, None]
        excess = np.maximum(
            stack_values(limits.lower) - expected, expected - stack_values(limits.upper)
        )
        assert (excess.max(1) < 0.03 * expected.max(1)).all()
    assert (
        compute_fraction_ranges(blend_result).max()
        < 0.1
        < compute_fraction_ranges(floor_case[1]).min()
    )
    assert "flux_fraction_min" in repr(limits) and "<table" in limits._repr_html_()


def test_rotation_range_accounts_for_correlated_noise():
    """If the noise were treated as white, the true fractions would be at or outside the limits."""
    scene = simulate.blend(1, correlated=True)
    table = scene.cube.pmf(3).rotation_range().table
    margins = (
        scene.flux_fraction - table["flux_fraction_min"],
        table["flux_fraction_max"] - scene.flux_fraction,
    )
    assert 0.02 < np.min(margins) < np.max(margins) < 0.2


def test_matrix_rotation_mixes_spectra_and_gaussian_rotation_inverts_it(floor_case):
    scene, result = floor_case[0], floor_case[1].rotate("gaussian")
    mixing = np.array([[1, 0.2, 0], [0.1, 1, 0.2], [0, 0.15, 1]])
    mixed = result.rotate(np.linalg.inv(mixing))
    assert (
        compute_cosines(stack_values(mixed.spectra), mixing @ stack_values(result.spectra)).min()
        > 0.9999
    )
    assert mixed.chi2_cost == pytest.approx(mixed.chi2 - floor_case[1].chi2)
    assert mixed.chi2_cost < 200
    assert np.abs(mixed.table["flux_fraction"] - scene.flux_fraction).max() > 0.03
    unmixed = mixed.rotate("gaussian")
    np.testing.assert_allclose(unmixed.table["flux_fraction"], scene.flux_fraction, atol=0.01)
    assert "rotation (matrix); rotation (gaussian)" in repr(unmixed)


def test_fpeak_reduces_overlap_of_spectra_or_maps(floor_case):
    mixed = floor_case[1].rotate("gaussian").rotate(np.linalg.inv(np.eye(3) + 0.1))
    assert compute_overlap(mixed.rotate(fpeak=0.5).spectra) < compute_overlap(mixed.spectra) - 0.1
    assert compute_overlap(mixed.rotate(fpeak=-0.5).maps) < compute_overlap(mixed.maps) - 0.05
    assert mixed.rotate(fpeak=0).chi2 == pytest.approx(mixed.chi2, rel=1e-5)


def test_smooth_rotation_reduces_roughness_within_chi2_limit(small_result):
    smooth = small_result.rotate("smooth")
    assert compute_roughness(smooth) < 0.97 * compute_roughness(small_result)
    assert 0 < smooth.chi2_cost < np.sqrt(2 * 96 * 18 * 26)


def test_rotation_cost_matches_delta_chi2_and_gradients_match_finite_differences(blend_result):
    costs = build_rotation_cost(blend_result._fit, "")
    matrix = np.eye(3) + np.random.default_rng(0).normal(0, 0.06, (3, 3))
    delta_chi2 = (
        finalize_nmf(costs.dataset, costs.evaluate_rotation(matrix)).chi2.sum() - blend_result.chi2
    )
    assert costs.compute_cost(matrix)[0] == pytest.approx(delta_chi2, rel=0.15)
    criteria = (
        rotation.compute_non_gaussianity,
        rotation.compute_spectral_overlap,
        rotation.compute_map_overlap,
    )
    for loss in (costs.compute_cost, *(partial(criterion, costs) for criterion in criteria)):
        expected = approx_fprime(matrix.ravel(), lambda x, f=loss: f(x.reshape(3, 3))[0], 1e-4)
        actual = loss(matrix)[1].ravel()
        np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Give one of"),
        ({"to": "varimax"}, "Give one of"),
        ({"fpeak": "high"}, "must be a number"),
        ({"to": np.eye(2)}, "expected"),
        ({"to": np.ones((3, 3))}, "inverse"),
        (
            {"to": np.eye(3) + 0.8 * np.eye(3, k=1)},
            r"spectrum of factor \d to -\d+% .* noise allows",
        ),
    ],
)
def test_invalid_rotation_raises_value_error(small_result, arguments, message):
    with pytest.raises(ValueError, match=message):
        small_result.rotate(**arguments)


def test_fixed_spectra_remove_rotational_ambiguity(floor_case):
    scene, result = floor_case
    fixed = result.refit([FixedSpectrum(k, line) for k, line in enumerate(scene.spectra)])
    assert compute_cosines(stack_values(fixed.spectra), scene.spectra).min() > 1 - 1e-9
    np.testing.assert_allclose(fixed.table["flux_fraction"], scene.flux_fraction, atol=0.002)
    assert compute_fraction_ranges(fixed).max() < 1e-9
    assert fixed.errors(replicates=3).table["velocity_error"].max() < 1e-6 * KMS


def test_fixed_spectrum_is_regridded_or_defaults_to_fitted_spectrum(small_scene, small_result):
    target = small_scene.cube[::-1][10:80].pmf(3).spectra[1].with_spectral_unit(u.GHz)
    fixed = small_result.refit([FixedSpectrum(1, target), FixedSpectrum(0)])
    np.testing.assert_allclose(
        fixed.spectra[1].value[16:86] / fixed.spectra[1].max().value,
        target.value[::-1] / target.max().value,
        atol=1e-4,
    )
    assert (
        compute_cosines(stack_values(fixed.spectra), stack_values(small_result.spectra))[0]
        > 1 - 1e-9
    )


def test_pull_strength_increases_similarity_to_target_and_chi2(small_scene, small_result):
    target = np.roll(small_scene.spectra[1], 2)
    fits = [small_result] + [
        small_result.refit(PullSpectrum(1, target, strength)) for strength in (0.1, 1, 100)
    ]
    similarities = [
        compute_cosines(stack_values(fit.spectra)[1:2], target[None])[0] for fit in fits
    ]
    assert (np.diff(similarities) > 0).all() and similarities[-1] > 0.9999
    assert (np.diff([fit.chi2 for fit in fits]) > 0).all()


def test_zero_constraints_apply_to_fit_rotations_and_errors(small_result):
    region = CirclePixelRegion(PixCoord(8, 8), 3.5)
    region_mask = region.to_mask().to_image((18, 26)) > 0
    result = small_result.refit([ZeroSpectrum([0, 1], (2 * KMS, 10 * KMS)), ZeroMap(2, region)])
    for fit in (result, result.rotate("smooth"), result.errors(replicates=3)):
        assert (
            not stack_values(fit.spectra)[:2, 58:].any() and stack_values(fit.spectra)[2, 58:].any()
        )
        assert not fit.maps[2].value[region_mask].any()
        assert not fit.intensity_maps[2].value[region_mask].any()
    assert result.refit().chi2 == pytest.approx(small_result.chi2, rel=1e-5)


def test_constraints_make_spectra_smooth_and_unimodal(small_scene, small_result):
    smooth = small_result.refit([SmoothSpectrum(scale=0.8 * KMS)])
    assert compute_roughness(smooth) < 0.7 * compute_roughness(small_result)
    for constraint_list in (
        [SinglePeaked()],
        [SinglePeaked(), SmoothSpectrum(), ZeroSpectrum(0, slice(70, 72))],
    ):
        result = small_result.refit(constraint_list)
        for spectrum in stack_values(result.spectra):
            peak = spectrum.argmax()
            assert (np.diff(spectrum[: peak + 1]) >= 0).all()
            assert (np.diff(spectrum[peak:]) <= 0).all()
        assert compute_cosines(stack_values(result.spectra), small_scene.spectra).min() > 0.995


def test_constraint_indices_follow_reordered_factors(small_scene, small_result):
    result = small_result.refit(
        [
            FixedSpectrum(0, small_scene.spectra[2]),
            FixedSpectrum(2, small_scene.spectra[0]),
            SinglePeaked(),
        ]
    )
    assert [constraint.factor for constraint in result.constraints] == [2, 0, None]


@pytest.mark.parametrize(
    ("constraint_list", "message"),
    [
        ([FixedSpectrum(0), ZeroSpectrum(0, slice(30, 40))], "Drop one"),
        ([FixedSpectrum(0, np.arange(96) % 7), SinglePeaked(0)], "several peaks"),
        ([FixedSpectrum(0), PullSpectrum(0, np.ones(96))], "twice"),
        ([FixedSpectrum([0, 1], np.ones(96))], "mixture"),
        ([ZeroSpectrum(0, slice(0, 50)), ZeroSpectrum(0, slice(50, 96))], "zero everywhere"),
        ([ZeroMap(1, np.ones((18, 26), bool))], "zero everywhere"),
        ([SinglePeaked(3)], "numbered"),
        ([FixedSpectrum(0, np.ones(5))], "expected"),
        ([FixedSpectrum(0, -np.ones(96))], "nothing above zero"),
        ([PullSpectrum(0, np.ones(96), -1)], "strength"),
        ([SmoothSpectrum(scale=0)], "scale"),
        (["smooth"], "spectral_pmf.constraints"),
        ([Constraint(0)], "subclasses"),
    ],
)
def test_invalid_constraints_raise_error(small_result, constraint_list, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small_result.refit(constraint_list)


def test_projection_onto_other_spectral_grid_preserves_fluxes_and_maps(small_scene, small_result):
    data = get_data(small_scene.cube)
    binned = 0.5 * (data[::2] + data[1::2])[::-1]
    binned_cube = make_cube_like(
        small_scene.cube, binned, CRPIX3=1, CRVAL3=9.3, CDELT3=-0.4
    ).with_spectral_unit(u.GHz)
    result = small_result.project(binned_cube)
    assert u.allclose(result.table["flux"], small_result.table["flux"], rtol=0.02)
    np.testing.assert_allclose(
        stack_values(result.maps), stack_values(small_result.maps), atol=0.05
    )
    assert result.reduced_chi2 == pytest.approx(1, abs=0.06)
    assert result.errors(replicates=3).table["stable"].all()
    with pytest.raises(ValueError, match="outside that cube's band"):
        small_result.project(small_scene.cube[:42])
    with pytest.raises(u.UnitsError, match="rest_value"):
        small_result.project(make_cube_like(binned_cube, RESTFRQ=None, RESTWAV=None))


def test_projection_converts_velocity_convention(small_scene):
    radio = make_cube_like(small_scene.cube, CRVAL3=3000.0)
    optical = radio.with_spectral_unit(KMS, velocity_convention="optical")
    result = radio.pmf(3)
    np.testing.assert_allclose(
        stack_values(result.project(optical).maps), stack_values(result.maps), atol=2e-3
    )


def test_fixing_fitted_spectra_keeps_flux_unbiased():
    result = simulate.faint(correlated=True).cube.pmf(3)
    fixed = result.refit([FixedSpectrum(k, spectrum) for k, spectrum in enumerate(result.spectra)])
    assert u.allclose(fixed.table["flux"], result.table["flux"], rtol=0.06)


@pytest.mark.parametrize(("rank", "scale"), [(2, 4), (2, 12), (4, 4)])
def test_smooth_unimodal_refit_converges_to_the_total_flux(rank, scale):
    channel, y, x = np.ogrid[:50, -7.5:8, -7.5:8]
    spectra = np.exp(-0.5 * ((channel - 17.5 - x / 4) / 2) ** 2)
    spectra += 0.6 * np.exp(-0.5 * ((channel - 35) / 2.5) ** 2)
    truth = spectra * np.exp(-(x**2 + y**2) / 18)
    result = make_kelvin_cube(truth + np.random.default_rng(0).normal(0, 0.02, truth.shape)).pmf(
        rank
    )
    refitted = result.refit([SinglePeaked(), SmoothSpectrum(scale=scale)], max_iter=300)
    assert refitted.converged and np.isfinite(refitted.table["flux_error"]).all()
    assert refitted.table["flux"].value.sum() == pytest.approx(truth.sum(), rel=0.02)

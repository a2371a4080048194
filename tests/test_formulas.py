"""Formulas of errors, centroids and thresholds, against direct calculations and known truth."""

import numpy as np
import pytest
from astropy import units as u
from helpers import KMS, draw_noise, get_data, make_cube_like, make_gaussian, make_kelvin_cube
from regions import CirclePixelRegion, PixCoord
from scipy.ndimage import gaussian_filter
from scipy.optimize import brentq, curve_fit
from scipy.special import expit

from spectral_pmf.constraints import Width

BEAM_FWHM_PIXELS = 3
BEAM_AREA_PIXELS = np.pi / (4 * np.log(2)) * BEAM_FWHM_PIXELS**2
PIXEL_SIZE_DEG = 1e-3  # CDELT2 of plain_cube
# The parameters of a baseline's inclusion probability in docs/method.rst.
BASELINE_THRESHOLD_SIGMA = 3.7
MIN_INCLUSION_PROBABILITY = 0.1


def make_beam_cube(data, unit="Jy/beam"):
    fwhm = BEAM_FWHM_PIXELS * PIXEL_SIZE_DEG
    return make_cube_like(make_kelvin_cube(data), BUNIT=unit, BMAJ=fwhm, BMIN=fwhm, BPA=0)


def make_observed_cube(model, seed, unit):
    """Add unit noise to ``model``: white for ``unit="K"``, beam-correlated for ``"Jy/beam"``."""
    if unit == "K":
        return make_kelvin_cube(model + draw_noise(model.shape, seed))
    return make_beam_cube(model + draw_noise(model.shape, seed, BEAM_FWHM_PIXELS))


def make_zero_mean_noise(shape, beam_fwhm=0):
    """Return unit noise with a sky average of zero, so that the mean spectrum is noise-free."""
    noise = draw_noise(shape, beam=beam_fwhm)
    noise -= noise.mean((1, 2), keepdims=True)
    return noise / noise.std()


@pytest.mark.parametrize("doppler", [False, True])
def test_flux_and_flux_errors_are_divided_by_beam_area(doppler):
    shape = 48, 28, 28
    data = make_gaussian(12, 24, 3, (14, 14), 3, shape) + draw_noise(shape, beam=BEAM_FWHM_PIXELS)
    per_pixel, per_beam = (
        make_beam_cube(data, unit).pmf(1, doppler=doppler) for unit in ("K", "Jy/beam")
    )
    assert per_beam.total_flux_error.unit == u.Jy * KMS
    for name in ("total_flux", "total_flux_error"):
        expected = getattr(per_pixel, name).value / BEAM_AREA_PIXELS
        assert getattr(per_beam, name).value == pytest.approx(expected, rel=0.01), name
    for table_name in ("table", "sources") if doppler else ("table",):
        for name in ("flux", "flux_error"):
            expected = getattr(per_pixel, table_name)[name].value / BEAM_AREA_PIXELS
            actual = getattr(per_beam, table_name)[name].value
            assert actual == pytest.approx(expected, rel=0.01), (table_name, name)


def assert_error_matches_scatter(values, errors, max_ratio=1.5):
    ratio = np.sqrt(np.mean(np.square(errors))) / np.std(values, ddof=1)
    assert 1 / max_ratio < ratio < max_ratio


def test_flux_errors_in_jansky_match_scatter_in_correlated_noise():
    model = make_gaussian(12, 24, 3, (12, 12), 5, (48, 24, 24))
    cubes = (make_observed_cube(model, seed, "Jy/beam") for seed in range(40))
    results = [cube.pmf(1, baseline=None) for cube in cubes]
    fluxes = [result.total_flux.value for result in results]
    assert np.mean(fluxes) == pytest.approx(model.sum() / BEAM_AREA_PIXELS, rel=0.05)
    assert_error_matches_scatter(fluxes, [result.total_flux_error.value for result in results])

    aperture = CirclePixelRegion(PixCoord(12, 12), 4)
    rows = [result.table_in(aperture)[0] for result in results]
    assert_error_matches_scatter(
        [row["flux"].value for row in rows], [row["flux_error"].value for row in rows]
    )


def test_blended_flux_errors_in_jansky_match_scatter_in_correlated_noise():
    """The errors of blended lines are anticorrelated, so each exceeds its part of the total's."""
    shape = 48, 24, 24
    model = make_gaussian(60, 23, 3, (6, 6), 3, shape) + make_gaussian(
        60, 25, 3, (17, 17), 3, shape
    )
    result = make_observed_cube(model, 99, "Jy/beam").pmf(2, baseline=None)
    cubes = (make_observed_cube(model, seed, "Jy/beam") for seed in range(30))
    rows = [result.project(cube, baseline=None).table[0] for cube in cubes]
    assert_error_matches_scatter(
        [row["flux"].value for row in rows], [row["flux_error"].value for row in rows], 1.6
    )


@pytest.mark.parametrize("unit", ["K", "Jy/beam"])
def test_source_velocity_is_flux_weighted_mean_of_components(unit):
    """The narrow component has the higher peak, and the broad one has 69% of the flux."""
    shape = 96, 24, 24
    model = make_gaussian(60, 42, 1.5, (12, 12), 5, shape) + make_gaussian(
        25, 50, 8, (12, 12), 5, shape
    )
    result = make_observed_cube(model, 0, unit).pmf(2, doppler=True)
    assert result.sources["components"].tolist() == [2]
    velocity = result.sources["velocity"][0].to_value(KMS)
    weighted_mean = np.average(result.table["velocity"].value, weights=result.table["flux"].value)
    true_centroid = np.average(np.arange(96), weights=model.sum((1, 2)))
    assert velocity == pytest.approx(true_centroid, abs=0.4)
    assert velocity == pytest.approx(weighted_mean, abs=0.05)


@pytest.mark.parametrize("unit", ["K", "Jy/beam"])
def test_errors_of_separate_sources_add_in_quadrature(unit):
    """A linear sum of the six errors would be sqrt(6) times the scatter of the total flux."""
    shape = 64, 20, 40
    model = sum(
        make_gaussian(15, v, 1.5, (10, x), 2, shape) for v in (12, 32, 52) for x in (10, 30)
    )
    result = make_observed_cube(model, 0, unit).pmf(6, doppler=True)
    source_errors = result.sources["flux_error"].value
    assert len(source_errors) == 6
    assert result.total_flux_error.value == pytest.approx(np.linalg.norm(source_errors), rel=0.02)

    cubes = (make_observed_cube(model, seed, unit) for seed in range(1, 17))
    projections = [result.project(cube, baseline=None) for cube in cubes]
    assert_error_matches_scatter(
        [projection.total_flux.value for projection in projections],
        [projection.total_flux_error.value for projection in projections],
        max_ratio=1.6,
    )


def fit_marginal_offset(z):
    """Fit a line on an offset of ``z`` sigma; return two fractions that the baseline contains.

    The first is the fraction of the offset. The second is the regression slope of each pixel's
    baseline on its mean noise in the line-free channels. The map is too small to be smoothed.
    """
    shape = 64, 7, 7
    line_free = [slice(0, 24), slice(40, 64)]
    noise = make_zero_mean_noise(shape)
    line_free_noise = noise[np.r_[*line_free]]
    offset = z / np.sqrt(line_free_noise.size)
    cube = make_kelvin_cube(make_gaussian(20, 32, 2, size=np.inf, shape=shape) + offset + noise)
    baseline = get_data(cube.pmf(1, line_free=line_free).baseline()).mean(0).ravel()
    return baseline.mean() / offset, np.polyfit(line_free_noise.mean(0).ravel(), baseline, 1)[0]


def compute_offset_fraction(z, z_scale):
    """Return the subtracted fraction of an offset whose estimated significance is z_scale * z."""
    probability = expit(((z_scale * z) ** 2 - BASELINE_THRESHOLD_SIGMA**2) / 2)
    return (probability - MIN_INCLUSION_PROBABILITY).clip(0) / (1 - MIN_INCLUSION_PROBABILITY)


def test_baseline_is_scaled_by_inclusion_probability():
    z = np.arange(2.5, 7, 0.25)
    offset_fractions, noise_fractions = np.transpose([fit_marginal_offset(value) for value in z])
    # The estimate of the offset's standard error is conservative, so z_scale is a free parameter.
    (z_scale,), _ = curve_fit(compute_offset_fraction, z, offset_fractions, 0.8, bounds=(0.6, 1.1))
    expected = compute_offset_fraction(z, z_scale)
    assert np.abs(offset_fractions - expected).max() < 0.15
    # The joint fit with the line adds the same fraction of each pixel's remaining noise.
    assert np.abs(noise_fractions - (expected + expected * (1 - expected))).max() < 0.25


def make_turbulent_cloud(seed):
    """Sum 12 layers of lognormal density and smooth velocity; the mean peak of a spectrum is 1."""
    rng = np.random.default_rng(seed)
    log_density, velocity = (
        gaussian_filter(rng.normal(size=(12, 32, 32)), (1, sigma, sigma), mode="wrap")
        for sigma in (2, 4)
    )
    offsets = np.arange(64)[:, None, None, None] - 32 - 5 * velocity / velocity.std()
    model = np.exp(1.1 * log_density / log_density.std() - 0.5 * (offsets / 1.2) ** 2).sum(1)
    return model / model.max(0).mean()


@pytest.mark.parametrize("unit", ["K", "Jy/beam"])
@pytest.mark.parametrize("seed", [2, 3])
def test_watershed_basins_with_long_border_are_one_source(seed, unit):
    """The voids of these clouds are deep enough to split their watersheds into two basins."""
    cube = make_observed_cube(7 * make_turbulent_cloud(seed), 0, unit)
    result = cube.pmf(2, doppler=True, baseline=None)
    assert len(result.sources) == 1
    assert np.array_equal(result.signal_mask(0), result.signal_mask())


def make_saturated_profile(channels, peak, sigma, optical_depth):
    gaussian = np.exp(-0.5 * (channels / sigma) ** 2)
    return peak * np.expm1(-optical_depth * gaussian) / np.expm1(-optical_depth)


def compute_optical_depth_error(channels, parameters):
    """Return the Cramer-Rao bound of ``optical_depth`` in unit noise, with free peak and sigma."""
    step = 1e-5
    profile = make_saturated_profile(channels, *parameters)
    profiles = [make_saturated_profile(channels, *row) for row in parameters + step * np.eye(3)]
    jacobian = (profiles - profile) / step
    return np.sqrt(np.linalg.inv(jacobian @ jacobian.T)[-1, -1])


def fit_optical_depth_fraction(z, peak, beam_fwhm, constraints=()):
    """Return the fitted over the true optical depth of a line in which that is ``z`` sigma."""
    shape = (48, 24, 24) if beam_fwhm else (48, 12, 12)
    channels = np.arange(48.0) - 24
    correlation_area = 2 * BEAM_AREA_PIXELS if beam_fwhm else 1
    mean_noise = np.sqrt(correlation_area / (shape[1] * shape[2]))

    def compute_z(optical_depth):
        error = mean_noise * compute_optical_depth_error(channels, (peak, 3, optical_depth))
        return optical_depth / error

    optical_depth = brentq(lambda value: compute_z(value) - z, 1e-2, 4)
    profile = make_saturated_profile(channels, peak, 3, optical_depth)
    data = profile[:, None, None] + make_zero_mean_noise(shape, beam_fwhm)
    cube = make_beam_cube(data) if beam_fwhm else make_kelvin_cube(data)
    result = cube.pmf(1, doppler=True, opacity=True, baseline=None, constraints=constraints)
    return np.median(result.with_threshold(0).opacity_maps[0].value) / optical_depth


@pytest.mark.parametrize("beam_fwhm", [0, BEAM_FWHM_PIXELS])
def test_optical_depth_degenerate_with_width_is_shrunk_to_zero(beam_fwhm):
    """The threshold is 2.5 sigma after marginalizing over the width."""
    fractions = [fit_optical_depth_fraction(1.8, peak, beam_fwhm) for peak in (20, 30, 40)]
    assert max(fractions) < 0.3


@pytest.mark.parametrize("beam_fwhm", [0, BEAM_FWHM_PIXELS])
def test_optical_depth_not_degenerate_with_width_is_recovered(beam_fwhm):
    fractions = [fit_optical_depth_fraction(5.5, peak, beam_fwhm) for peak in (5, 10, 20)]
    assert fractions == pytest.approx([1, 1, 1], abs=0.25)


def test_active_width_bound_does_not_hide_degeneracy_with_optical_depth():
    """The FWHM is 7.06 km/s. Residuals that a wider line would remove are no evidence of depth."""
    constraints = [Width(0, high=7 * KMS)]
    fractions = [fit_optical_depth_fraction(1.2, peak, 0, constraints) for peak in (10, 20)]
    assert max(fractions) < 0.3

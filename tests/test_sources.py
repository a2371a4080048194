"""Test the ``sources`` table and per-source products on simulated skies with known objects."""

import numpy as np
import pytest
from astropy import units as u
from helpers import draw_noise, get_data, make_gaussian, make_kelvin_cube, stack_values
from regions import CirclePixelRegion, PixCoord
from scipy.ndimage import gaussian_filter

from spectral_pmf import PMFResult
from spectral_pmf.constraints import Width

KMS = u.km / u.s
FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
SHAPE = 96, 48, 48
CHANNEL, Y, X = np.ogrid[:96, :48, :48]
# Peak, centre channel, sigma in channels, (y, x) and sigma in pixels of each cloud.
# Clouds 0 and 3 overlap on the sky; clouds 1 and 2 overlap in velocity.
CLOUDS = [
    (12, 20, 2.0, (12, 14), 3),
    (8, 45, 3.0, (34, 33), 4),
    (10, 46, 1.5, (10, 36), 2.5),
    (6, 75, 2.5, (13, 13), 3),
]
CLOUD_CUBES = np.array([make_gaussian(*cloud, SHAPE) for cloud in CLOUDS])


@pytest.fixture(scope="module")
def cube():
    return make_kelvin_cube(CLOUD_CUBES.sum(0) + draw_noise(SHAPE))


@pytest.fixture(scope="module")
def cloud_fit(cube):
    return cube.pmf(doppler=True)


def compute_true_parameters(clouds):
    _, centres, sigmas, positions, sizes = (np.array(column) for column in zip(*clouds))
    return {
        "x": positions[:, 1],
        "y": positions[:, 0],
        "size": 3.6 * FWHM_PER_SIGMA * sizes,
        "velocity": centres,
        "w50": FWHM_PER_SIGMA * sigmas,
        "w20": np.sqrt(8 * np.log(5)) * sigmas,
        "flux": np.array([make_gaussian(*cloud, SHAPE).sum() for cloud in clouds]),
    }


def compute_deviations(table, expected):
    return {name: np.array(table[name] * 1.0) - expected[name] for name in expected}


def test_each_cloud_is_a_source_with_correct_parameters(cloud_fit):
    table, expected = cloud_fit.sources, compute_true_parameters(CLOUDS)
    assert cloud_fit.table["source"].tolist() == [0, 1, 2, 3] and cloud_fit.table["distinct"].all()
    for name, deviation in compute_deviations(table, expected).items():
        error = np.array(table[f"{name}_error"])
        assert (np.abs(deviation) < 4 * error + 0.01 * expected[name]).all(), name
        assert (error < 0.15 * expected[name]).all(), name
    coordinates = cloud_fit.maps[0].wcs.pixel_to_world(table["x"], table["y"])
    assert u.allclose(table["ra"], coordinates.ra) and u.allclose(table["dec"], coordinates.dec)
    assert u.isclose(table["flux"].sum(), cloud_fit.total_flux)
    assert repr(cloud_fit).index("w50") < repr(cloud_fit).index("peak_velocity")


@pytest.mark.parametrize("beam", [0, 3])
def test_source_errors_match_scatter(beam):
    cloud = 10, 40, 3, (20, 24), 4
    data, expected = make_gaussian(*cloud, SHAPE), compute_true_parameters([cloud])
    tables = [
        make_kelvin_cube(data + draw_noise(SHAPE, seed, beam)).pmf(1, doppler=True).sources
        for seed in range(16)
    ]
    for name in expected:
        z_scores = [
            compute_deviations(table, expected)[name] / np.array(table[f"{name}_error"])
            for table in tables
        ]
        assert 0.4 < np.sqrt(np.mean(np.square(z_scores))) < 1.9, name


def test_component_is_zero_outside_its_segment(cloud_fit):
    assert not cloud_fit.maps[0].value[30:].any() and cloud_fit.maps[0].value[12, 14] > 0.5
    assert np.isnan(cloud_fit.velocity_maps[0].value[30:]).all()
    assert cloud_fit.reduced_chi2 == pytest.approx(1, abs=0.02)


def test_each_source_has_disjoint_mask_and_denoised_cube(cloud_fit):
    masks = np.array([cloud_fit.signal_mask(source) for source in range(4)])
    assert masks.sum(0).max() == 1 and (masks.any(0) == cloud_fit.signal_mask()).all()
    for source, (mask, cloud) in enumerate(zip(masks, CLOUD_CUBES)):
        assert cloud[mask].sum() > 0.95 * cloud.sum()
        denoised = cloud_fit.denoised(source)
        assert np.nansum(get_data(denoised)) == pytest.approx(cloud.sum(), rel=0.1)
        y, x = CLOUDS[source][3]
        assert denoised.moment1()[y, x].to_value(KMS) == pytest.approx(CLOUDS[source][1], abs=0.3)
    with pytest.raises(ValueError, match="source"):
        cloud_fit.denoised(4)


def test_source_access_on_nmf_fit_raises_attribute_error(small_result):
    assert not hasattr(small_result, "sources") and "source" not in small_result.table.colnames
    with pytest.raises(AttributeError, match="doppler=True"):
        small_result.signal_mask(source=0)


def test_sources_round_trip_through_result_file(cloud_fit, cube):
    cloud_fit.errors(replicates=4)
    cloud_fit.write("fit.fits")
    restored = PMFResult.read("fit.fits", cube)
    for name in cloud_fit.sources.colnames:
        assert u.allclose(restored.sources[name], cloud_fit.sources[name], rtol=1e-3), name
    assert (restored.signal_mask(2) == cloud_fit.signal_mask(2)).all()
    np.testing.assert_allclose(
        get_data(restored.denoised(1)), get_data(cloud_fit.denoised(1)), atol=1e-3
    )
    np.testing.assert_allclose(
        stack_values(restored.errors().width_maps),
        stack_values(cloud_fit.errors().width_maps),
        rtol=1e-5,
    )


def test_rank_below_source_count_fits_brightest_sources(cube):
    result = cube.pmf(2, doppler=True)
    assert result.table["velocity"].value == pytest.approx([20, 45], abs=0.2)
    assert "of the detected flux" in " ".join(result.notes)


def test_source_count_equals_cloud_count():
    positions = [(y, x) for y in (8, 24, 40) for x in (8, 24, 40)]
    clouds = [(12, 12 + 4 * n, 1.5, positions[n % 9], 1.8) for n in range(18)]
    data = sum(make_gaussian(*cloud, SHAPE) for cloud in clouds)
    table = make_kelvin_cube(data + draw_noise(SHAPE)).pmf(doppler=True).sources
    assert table["velocity"].value == pytest.approx(12 + 4 * np.arange(18), abs=0.3)
    assert table["flux"].value.mean() == pytest.approx(data.sum() / 18, rel=0.04)


def make_disc(peak):
    radius = np.hypot(X - 23.5, 2 * (Y - 23.5))
    velocity = 48 + 20 * np.arctan(radius / 3) * (X - 23.5) / radius
    model = np.exp(-radius / 8 - 0.5 * ((CHANNEL - velocity) / 1.5) ** 2) * (radius < 20)
    model = gaussian_filter(model, (0, 1.5, 1.5))
    return peak * model / model.max()


@pytest.mark.parametrize("peak", [6, 80])
def test_disc_is_one_source_for_any_component_count(peak):
    table = make_kelvin_cube(make_disc(peak) + draw_noise(SHAPE, beam=3)).pmf(doppler=True).sources
    assert len(table) == 1 and (table["components"][0] > 1) == (peak > 10)
    assert abs(table["flux"][0].value - make_disc(peak).sum()) < 3 * table["flux_error"][0].value


def test_absorption_feature_does_not_split_disc():
    """Foreground absorption makes a deep minimum, but the emission there is still significant."""
    data = make_disc(80) * (1 - 0.75 * np.exp(-0.5 * ((CHANNEL - 62) / 1.2) ** 2))
    assert len(make_kelvin_cube(data + draw_noise(SHAPE)).pmf(doppler=True).sources) == 1


def test_velocity_slices_of_one_line_are_not_distinct():
    data = make_gaussian(20, 48, 5, (24, 24), 10, SHAPE)
    result = make_kelvin_cube(data + draw_noise(SHAPE)).pmf(doppler=True, guess=[45, 51] * KMS)
    assert len(result.sources) == 1 and not result.table["distinct"].all()
    assert result.table["flux_error"].max() > 10 * result.sources["flux_error"][0]


@pytest.fixture(scope="module")
def two_phase_case():
    narrow = make_gaussian(15, 46 + X / 12, 1.5, (24, 24), 12, SHAPE)
    broad = make_gaussian(8, 50 - Y / 12, 8, (24, 24), 30, SHAPE)
    return make_kelvin_cube(narrow + broad + draw_noise(SHAPE)), narrow.sum()


def test_narrow_line_on_broad_line_is_one_source_with_two_distinct_components(two_phase_case):
    cube, narrow_flux = two_phase_case
    table = cube.pmf(doppler=True).table
    assert table["source"].tolist() == [0, 0] and table["distinct"].all()
    assert table["flux"][table["fwhm"].argmin()].value == pytest.approx(narrow_flux, rel=0.05)


@pytest.mark.parametrize("narrow_index", [0, 1])
def test_width_constraints_bound_widths_and_set_component_order(two_phase_case, narrow_index):
    bounds = [Width(narrow_index, high=3 * KMS), Width(1 - narrow_index, low=20 * KMS)]
    result = two_phase_case[0].pmf(2, doppler=True, constraints=bounds)
    widths = stack_values(result.with_threshold(0).width_maps)
    assert widths[narrow_index].max() < 3.05 and widths[1 - narrow_index].min() > 19.7
    result.write("fit.fits")
    assert repr(PMFResult.read("fit.fits")) == repr(result)


@pytest.mark.parametrize("doppler", [False, True])
def test_total_flux_includes_unmodeled_line_wings(doppler):
    core = make_gaussian(30, 48, 2, (24, 24), 10, SHAPE)
    wings = make_gaussian(2, 62, 7, (24, 32), 4, SHAPE) + make_gaussian(
        2, 34, 7, (24, 16), 4, SHAPE
    )
    result = make_kelvin_cube(core + wings + draw_noise(SHAPE)).pmf(1, doppler=doppler)
    assert wings.sum() > 10 * result.total_flux_error.value
    assert abs(result.total_flux.value - (core + wings).sum()) < 0.25 * wings.sum()


def test_aperture_on_one_source_excludes_other_sources(cloud_fit):
    table = cloud_fit.table_in(CirclePixelRegion(PixCoord(33, 34), 13))
    expected = np.where(np.arange(4) == 1, CLOUD_CUBES[1].sum(), 0)
    np.testing.assert_allclose(table["flux"].value, expected, atol=0.04 * CLOUD_CUBES[1].sum())


def test_flux_fraction_errors_match_propagated_independent_flux_errors(cloud_fit):
    table = cloud_fit.errors().table
    draws = np.random.default_rng(0).normal(
        table["flux"].value, table["flux_error"].value, (2000, 4)
    )
    fractions = draws / draws.sum(1, keepdims=True)
    np.testing.assert_allclose(table["flux_fraction_error"], fractions.std(0), rtol=0.1)
    assert table["source"].tolist() == cloud_fit.table["source"].tolist()

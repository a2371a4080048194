"""Test fits of the public observations in SPECTRAL_PMF_CUBES; skipped if it is not a directory."""

import os
from pathlib import Path

import numpy as np
import pytest
from astropy import units as u
from helpers import C_KMS, KMS, get_data, stack_values

from spectral_pmf import PMFResult, estimate_noise, read_cube, scan_ranks
from spectral_pmf.constraints import SinglePeaked

CUBE_DIRECTORY = Path(os.environ.get("SPECTRAL_PMF_CUBES", "unset")).resolve()
pytestmark = [
    pytest.mark.skipif(not CUBE_DIRECTORY.is_dir(), reason="SPECTRAL_PMF_CUBES is not a directory"),
    pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning"),
]
# Cube name, rms noise in line-free channels, rank, and lowest chi2 of 16 independent starts.
REFERENCES = [
    ("l1448_13co", 0.152, 4, 833710.9),
    ("l1448_13co", 0.152, 8, 531781.8),
    ("grs_13co_10x10", 0.1, 4, 41597.7),
    ("g035_n2hp_iram30m", 0.0435, 4, 167541.2),
    ("region5_hcn_mopra", 0.206, 3, 657951.4),
    ("nh3_11_vla", 0.36, 3, 147114.4),
    ("ngc3256_co10_alma", 0.000862, 6, 20946825.6),
    ("ngc4047_co10_carma", 0.0356, 6, 443581.9),
    ("ngc6946_hi_wsrt_int16", 0.000528, 8, 23507493.5),
]


def load_cube(name):
    return read_cube(next(CUBE_DIRECTORY.glob(f"{name}.fits*")))


@pytest.mark.parametrize(("name", "rms", "rank", "chi2"), REFERENCES)
def test_chi2_and_noise_match_reference_values(name, rms, rank, chi2):
    cube = load_cube(name)
    noise = load_cube(f"{name}_ERRORCUBE") if "4047" in name else rms
    result = cube.pmf(rank, noise=noise, baseline=None)
    assert result.chi2 == pytest.approx(chi2, rel=1e-4)
    assert np.nanmedian(estimate_noise(cube).map.value) == pytest.approx(rms, rel=0.15)
    result.write("fit.fits")
    assert repr(PMFResult.read("fit.fits", cube)) == repr(result)


LINE_FREE_RANGES = {
    "grs_13co_10x10": [(0, 35), (90, 145), (255, 424)],
    "g035_n2hp_iram30m": [(0, 330), (650, 1000)],
    "region5_hcn_mopra": [(0, 70), (300, 352)],
    "nh3_11_vla": [(0, 52), (92, 125), (262, 298), (338, 380)],
    "ngc3256_co10_alma": [(1, 16), (35, 50)],
    "ngc4047_co10_carma": [(0, 11), (31, 44)],
    "ngc6946_hi_wsrt_int16": [(0, 9), (87, 101)],
    "sdc335_alma_perchannel_beams": [(0, 11)],
}


@pytest.mark.parametrize("name", LINE_FREE_RANGES)
def test_line_free_ranges_have_rank_zero(name):
    cube = load_cube(name)
    assert not any(scan_ranks(cube[start:stop]).rank for start, stop in LINE_FREE_RANGES[name])


# The reference fluxes are channel sums: one value, or the sums in an aperture and a smoothed mask.
@pytest.mark.parametrize(
    ("name", "rank_range", "fluxes", "note"),
    [
        ("l1448_13co", (9, 12), [20140], "tile the band"),
        ("grs_13co_10x10", (4, 5), [441, 445], "several peaks"),
        ("nh3_11_vla", (2, 3), [6400, 6580], "several peaks"),
        ("nh3_22_vla", (1, 2), [400, 533], ""),
        ("ngc3256_co10_alma", (6, 10), [807, 923], "tile the band"),
        ("ngc4047_co10_carma", (5, 7), [16900, 20800], ""),
        ("ngc6946_hi_wsrt_int16", (18, 28), [915, 956], "tile the band"),
        ("gass_hi_parkes", (14, 20), [100600], "several peaks"),
        ("ngc4321_co21_alma", (5, 7), [35700], "tile the band"),
    ],
)
def test_recommended_rank_recovers_reference_flux(name, rank_range, fluxes, note):
    result = load_cube(name).pmf()
    assert rank_range[0] <= result.rank <= rank_range[1] and note in repr(result)
    assert 0.95 * fluxes[0] < result.table["flux"].value.sum() < 1.05 * fluxes[-1]
    assert result.flux_recovered > 0.8


def test_faint_hyperfine_line_is_stable():
    table = load_cube("region5_hcn_mopra").pmf().errors(replicates=20).table
    assert table["stable"].tolist() == [True]


@pytest.mark.parametrize(
    ("name", "rms", "rank"), [("ngc4047_co10_carma", 0.0356, 7), ("ngc3256_co10_alma", 0.000862, 8)]
)
def test_single_start_has_higher_chi2_than_multistart(name, rms, rank):
    single_start, multistart = (
        load_cube(name).pmf(rank, noise=rms, starts=starts) for starts in (1, None)
    )
    assert single_start.chi2 > 1.005 * multistart.chi2


@pytest.mark.parametrize(
    "options",
    [
        {"doppler": True},
        {"doppler": True, "guess": [8, 29, 33, 42] * KMS},
        {"rank": 4, "constraints": [SinglePeaked()]},
    ],
)
def test_grs_fit_recovers_four_clouds(options):
    """A cloud may have a narrow and a broad component. Clouds 1 and 2 overlap in velocity."""
    table = load_cube("grs_13co_10x10").pmf(**options).table
    distances = np.abs(table["velocity"].value[:, None] - [7.7, 28.8, 33.0, 41.7])
    cloud_indices = distances.argmin(1)
    assert set(cloud_indices) == {0, 1, 2, 3} and distances.min(1).max() < 0.7
    fluxes = np.bincount(cloud_indices, table["flux"].value)
    np.testing.assert_allclose(fluxes[[0, 2, 3]], [60, 91, 236], rtol=0.2)
    assert fluxes[1:3].sum() == pytest.approx(54 + 91, rel=0.2)


@pytest.mark.xfail(reason="the flux is 72: it includes the overlap with cloud 2", strict=True)
def test_grs_faintest_cloud_has_reference_flux():
    table = load_cube("grs_13co_10x10").pmf(doppler=True, guess=[8, 29, 33, 42] * KMS).table
    assert table["flux"][1].value == pytest.approx(54, rel=0.2)


@pytest.mark.parametrize("rank", [2, None])
def test_gass_fit_recovers_fluxes_of_two_velocity_groups(rank):
    table = load_cube("gass_hi_parkes").pmf(rank, doppler=True).table
    is_low_velocity = table["velocity"] < 60 * KMS
    fluxes = [table["flux"][group].value.sum() for group in (is_low_velocity, ~is_low_velocity)]
    np.testing.assert_allclose(fluxes, [34000, 66600], rtol=0.05)


@pytest.mark.parametrize(
    ("name", "min_flux", "max_flux"),
    [
        ("ngc4047_co10_carma", 0.95 * 16900, 1.05 * 20800),
        ("ngc3256_co10_alma", 0.95 * 807, 1.05 * 923),
        ("ngc6946_hi_wsrt_int16", 0.95 * 915, 1.05 * 956),
        ("ngc4321_co21_alma", 0.95 * 35700, 1.05 * 35700),
        ("l1448_13co", 0.97 * 20140, 1.03 * 20140),
    ],
)
def test_doppler_total_flux_matches_reference(name, min_flux, max_flux):
    assert min_flux < load_cube(name).pmf(doppler=True).table["flux"].value.sum() < max_flux


def test_ngc4047_nucleus_has_reference_intensity():
    image = load_cube("ngc4047_co10_carma").pmf(1, doppler=True).intensity_maps[0].value
    np.testing.assert_allclose(image[80, [74, 80, 86]], [32, 45, 41], rtol=0.15)


def test_ngc4047_velocity_map_matches_first_moment():
    cube = load_cube("ngc4047_co10_carma")
    result = cube.pmf(1, doppler=True)
    data, sigma = np.nan_to_num(get_data(cube)), result.noise.map.value
    is_bright = data.max(0) > 7 * sigma
    masked = (data * (data > 3 * sigma))[:, is_bright]
    moment = result.spectra[0].spectral_axis.value @ masked / masked.sum(0)
    deviations = result.velocity_maps[0].value[is_bright] - moment
    assert np.median(np.abs(deviations)) < 5 < moment.std() / 10


def test_ammonia_fit_recovers_two_clouds_in_both_transitions():
    result_11 = load_cube("nh3_11_vla").pmf(doppler=True)
    np.testing.assert_allclose(result_11.sources["velocity"].value, [63.0, 65.1], atol=0.15)
    np.testing.assert_allclose(result_11.sources["flux"].value, [3530, 2870], rtol=0.12)
    assert result_11.width_maps[0].value[10, 10] == pytest.approx(0.65, abs=0.13)
    assert 7 < result_11.opacity_maps[0].value[10, 10] < 16
    result_22 = result_11.project(load_cube("nh3_22_vla"))
    # The reference fluxes come from a direct fit of the main hyperfine group only.
    main_fluxes = result_22.table["flux"].value * result_22.group_table["share"][2::5]
    source_fluxes = np.bincount(result_11.table["source"], main_fluxes)
    np.testing.assert_allclose(source_fluxes, [240, 180], rtol=0.3)


def test_svs13a_flux_is_at_systemic_velocity():
    table = load_cube("svs13a_n2hp_noema").pmf(doppler=True).table
    assert table["flux_fraction"][np.abs(table["velocity"].value - 8.3) < 1.5].sum() > 0.96


def test_g035_fit_recovers_filament_velocities():
    result = load_cube("g035_n2hp_iram30m").pmf(doppler=True)
    velocities, intensities = (
        stack_values(result.velocity_maps),
        stack_values(result.intensity_maps),
    )
    assert 2 <= result.rank <= 4
    assert velocities[intensities[:, 14, 3].argmax(), 14, 3] == pytest.approx(46.07, abs=0.15)
    assert all(
        np.nanmin(np.abs(velocities[:, 0, 1] - expected)) < 0.3 for expected in (42.7, 45.25)
    )


def test_optical_lines_on_stellar_continuum_match_reference():
    lines = {"Ha": 6562.80 * u.AA, "[NII]": {6583.45 * u.AA: 3, 6548.05 * u.AA: 1}}
    result = load_cube("abell478_muse_halpha").pmf(doppler=True, lines=lines, redshift=0.086)
    halpha_flux, nii_flux = result.line_table["flux"].value.reshape(-1, 2).sum(0)
    assert halpha_flux == pytest.approx(1.12e6, rel=0.1)
    assert 0.75 * nii_flux / halpha_flux == pytest.approx(1.11, rel=0.05)
    expected = C_KMS * (np.array([0.08574, 0.08597]) - 0.086) / 1.086
    np.testing.assert_allclose(result.centroid_map().value[[14, 24], [17, 24]], expected, atol=20)


def test_infrared_line_on_bright_continuum_has_reference_flux():
    table = load_cube("ngc7469_jwst_miri").pmf(doppler=True).table
    broad_rows = table[table["fwhm"].value > 0.03]
    assert (broad_rows["flux"] < 3 * broad_rows["flux_error"]).all()
    is_line = np.abs(table["velocity"].value - 19.02) < 0.02
    assert table["flux"][is_line].value.sum() == pytest.approx(3.84e4, rel=0.1)


@pytest.mark.parametrize("doppler", [False, True])
def test_faint_lines_are_recovered_despite_band_edge_artifacts(doppler):
    result = load_cube("miri_long_ngc7469").pmf(doppler=doppler)
    assert result.total_flux.value == pytest.approx(41400, rel=0.15)
    distances = np.abs(result.table["velocity"].value[:, None] - [24.70, 26.30, 26.41]).min(1)
    assert result.table["flux_fraction"][distances > 0.04].max(initial=0) < 0.05

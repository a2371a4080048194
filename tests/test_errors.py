"""Tests of the Monte Carlo and bootstrap errors from ``PMFResult.errors``."""

import io

import numpy as np
import pytest
from astropy import units as u
from astropy.table import QTable
from helpers import stack_values

from spectral_pmf import simulate
from spectral_pmf._measure.flux import get_photometry
from spectral_pmf._measure.replicate_scatter import measure_scatter

MEASURED_COLUMNS = ("velocity", "fwhm", "flux")


def get_error_columns(errors):
    return np.array([errors.table[f"{name}_error"].value for name in MEASURED_COLUMNS])


@pytest.mark.parametrize("correlated", [False, True])
def test_errors_match_scatter_of_noise_realizations(correlated):
    results = [
        simulate.blend(correlated=correlated, noise_seed=seed).cube.pmf(3) for seed in range(30)
    ]
    errors = results[0].errors(replicates=60)
    ratios = get_error_columns(errors) / np.std(
        [[fit.table[name].value for name in MEASURED_COLUMNS] for fit in results], 0, ddof=1
    )
    # 30 realizations estimate each scatter to 13%. Ignoring the noise correlation would change
    # the errors by a factor of 10.
    assert (
        ratios.min() > 0.6 and ratios.max() < 1.6 and np.median(ratios) == pytest.approx(1, abs=0.2)
    )
    intensity_scatter = np.std([stack_values(fit.intensity_maps) for fit in results], 0, ddof=1)
    assert np.median(stack_values(errors.intensity_maps) / intensity_scatter) == pytest.approx(
        1, abs=0.1
    )
    spectrum_scatter = np.std(
        [
            stack_values(fit.spectra) * stack_values(fit.maps).mean((1, 2))[:, None]
            for fit in results
        ],
        0,
    )
    spectrum_errors = (
        stack_values(errors.spectra) * stack_values(results[0].maps).mean((1, 2))[:, None]
    )
    assert np.sqrt((spectrum_errors**2).sum() / (spectrum_scatter**2).sum()) == pytest.approx(
        1, abs=0.3
    )
    assert errors.table["stable"].all()


def test_scalar_and_per_voxel_noise_give_consistent_errors(small_scene):
    scalar_errors, voxel_errors = (
        small_scene.cube.pmf(3, noise=noise).errors(replicates=50)
        for noise in (0.25, np.full(small_scene.cube.shape, 0.25))
    )
    assert np.median(
        get_error_columns(voxel_errors) / get_error_columns(scalar_errors)
    ) == pytest.approx(1, abs=0.2)
    assert np.median(
        stack_values(voxel_errors.maps) / stack_values(scalar_errors.maps)
    ) == pytest.approx(1, abs=0.1)


def test_bootstrap_flux_error_matches_variance_of_block_sums(small_scene):
    result = small_scene.cube.pmf(3)
    errors = result.errors("bootstrap", replicates=40, block_size=40 * u.arcsec)
    padded = np.pad(stack_values(result.intensity_maps), ((0, 0), (0, 2), (0, 2)))
    block_sums = padded.reshape(3, 5, 4, 7, 4).sum((2, 4)).reshape(3, -1)
    np.testing.assert_allclose(
        errors.table["flux_error"].value, block_sums.std(1) * np.sqrt(35), rtol=0.3
    )
    assert "blocks of 4 pixels" in repr(errors) and "<table" in errors._repr_html_()


def test_noise_factor_is_flagged_unstable(small_scene):
    assert small_scene.cube.pmf(4).errors(replicates=10).table["stable"].sum() == 3


def test_replicate_scatter_is_invariant_to_factor_order(small_result):
    factors = small_result._fit.segments[0]
    actual = measure_scatter(
        factors,
        get_photometry(small_result._fit.segments[0]),
        [(factors.select_factors(np.array(order)), None) for order in ([2, 0, 1], [1, 0, 2])],
    )
    assert (
        np.abs(actual.table).max() < 1e-9
        and actual.amplitudes.max() < 1e-6
        and (actual.recovered == 1).all()
    )


def test_errors_are_reproducible_and_cached(small_scene):
    first, second = small_scene.cube.pmf(3), small_scene.cube.pmf(3)
    errors = first.errors(replicates=5)
    assert first.errors() is errors
    np.testing.assert_array_equal(
        get_error_columns(second.errors(replicates=5)), get_error_columns(errors)
    )
    assert (
        get_error_columns(first.errors(replicates=5, seed=1)) != get_error_columns(errors)
    ).all()


def test_tables_write_to_latex_and_ecsv(small_result):
    for table in (
        small_result.table,
        small_result.errors(replicates=5).table,
        small_result.rotation_range().table,
    ):
        table.write("table.ecsv", overwrite=True)
        assert u.allclose(QTable.read("table.ecsv")["velocity"], table["velocity"], rtol=1e-6)
        text = io.StringIO()
        table.write(text, format="ascii.latex")
        assert r"\mathrm{km\,s^{-1}}" in text.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "range"}, "'noise' or"),
        ({"block_size": 3}, "bootstrap"),
        ({"replicates": 1}, "2 or more"),
        ({"method": "bootstrap", "block_size": 20}, "too few"),
    ],
)
def test_invalid_error_options_raise_value_error(small_result, options, message):
    with pytest.raises(ValueError, match=message):
        small_result.errors(**options)

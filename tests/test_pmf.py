"""Test ``pmf`` with fixed profiles: recovery, data types, spectral axes, masks and validation."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from astropy import units as u
from helpers import (
    KMS,
    assert_results_close,
    compute_cosines,
    get_data,
    make_cube_like,
    make_multibeam_hdus,
    stack_values,
)
from scipy.ndimage import binary_dilation, gaussian_filter
from spectral_cube import SpectralCube
from spectral_cube.lower_dimensional_structures import OneDSpectrum, Projection

import spectral_pmf
from spectral_pmf import simulate
from spectral_pmf.exceptions import ModelWarning


def test_blended_lines_are_recovered(scene, blend_result):
    assert compute_cosines(stack_values(blend_result.spectra), scene.spectra).min() > 0.99
    assert (
        compute_cosines(
            stack_values(blend_result.maps).reshape(3, -1), scene.weights.reshape(3, -1)
        ).min()
        > 0.97
    )
    assert u.allclose(blend_result.table["velocity"], scene.velocities[:, 0, 0], atol=0.1 * KMS)
    assert u.allclose(
        blend_result.table["fwhm"][1:], np.array([5, 4]) * 2.355 * 0.2 * KMS, rtol=0.04
    )
    assert u.allclose(blend_result.table["peak_velocity"][1:], [0, 2.4] * KMS, atol=0.05 * KMS)
    assert blend_result.converged and blend_result.reduced_chi2 == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("seed", range(2))
def test_faint_fluxes_are_unbiased_although_nonnegative_model_is_biased(seed):
    scene = simulate.faint(seed)
    result = scene.cube.pmf(3)
    assert u.allclose(result.table["flux"], scene.flux, rtol=0.1)
    assert u.allclose(result.table["flux"].sum(), scene.flux.sum(), rtol=0.04)
    assert get_data(result.model()).sum() * 0.2 > 1.1 * scene.flux.sum().value


def test_result_attributes_are_mutually_consistent(small_scene, small_result):
    spectra, maps, data = (
        stack_values(small_result.spectra),
        stack_values(small_result.maps),
        get_data(small_scene.cube),
    )
    assert isinstance(small_result.spectra[0], OneDSpectrum) and isinstance(
        small_result.maps[-1], Projection
    )
    assert (
        small_result.spectra[0].unit == u.K
        and small_result.spectra[0][2:5].spectral_axis.unit == KMS
    )
    assert u.allclose(
        small_result.spectra[0].spectral_axis, small_scene.cube.spectral_axis, atol=1e-9 * KMS
    )
    assert small_result.maps[0].wcs.wcs.compare(small_scene.cube.wcs.celestial.wcs)
    assert spectra.min() >= 0 and maps.min() >= 0 and (maps.max((1, 2)) == 1).all()
    model = np.tensordot(spectra.T, maps, 1)
    np.testing.assert_allclose(get_data(small_result.model()), model, atol=1e-5)
    np.testing.assert_allclose(
        get_data(small_result.model([0, 2]) + small_result.model(1)), model, atol=1e-5
    )
    np.testing.assert_allclose(get_data(small_result.residual()), data - model, atol=1e-5)
    chi2 = ((data - model) / get_data(small_result.noise.cube())) ** 2
    np.testing.assert_allclose(small_result.chi2_map.value, chi2.sum(0), rtol=1e-3)
    assert small_result.chi2 == pytest.approx(chi2.sum(), rel=1e-5)
    assert u.allclose(
        [image.quantity.sum() for image in small_result.intensity_maps], small_result.table["flux"]
    )
    assert small_result.table["flux_fraction"].sum() == pytest.approx(1)
    assert len(small_result.maps[1:]) == 2


def test_results_are_reproducible_and_immutable(small_scene, small_result):
    small_result.spectra[0].value[:] = 0
    small_result.maps[0].value[:] = 0
    repeated = spectral_pmf.pmf(small_scene.cube, 3)
    np.testing.assert_array_equal(
        stack_values(repeated.spectra), stack_values(small_result.spectra)
    )
    np.testing.assert_array_equal(stack_values(repeated.maps), stack_values(small_result.maps))
    assert small_scene.cube.pmf(3, seed=5).chi2 == pytest.approx(small_result.chi2, rel=1e-5)
    assert pickle.loads(pickle.dumps(small_result)).chi2 == small_result.chi2


@pytest.mark.parametrize("fill_value", [np.nan, 0.0])
def test_flagged_channels_and_borders_are_excluded(small_scene, fill_value):
    reference = small_scene.cube[:, 2:, :-3].pmf(3)
    data = get_data(small_scene.cube)
    data[[0, 48]] = data[:, :2] = data[:, :, -3:] = fill_value
    result = make_cube_like(small_scene.cube, data).pmf(3)
    assert_results_close(result, reference)
    assert np.isnan(result.maps[0].value[:2]).all()
    assert np.isfinite(result.maps[0].value[2:, :-3]).all()
    assert np.isnan(get_data(result.residual())[48]).all()


def test_partial_zero_padding_is_treated_as_missing(small_scene):
    data = get_data(small_scene.cube)
    data[:44, :4] = np.nan
    reference = make_cube_like(small_scene.cube, data).pmf(3)
    result = make_cube_like(small_scene.cube, np.nan_to_num(data)).pmf(3)
    assert result.chi2 == pytest.approx(reference.chi2, rel=1e-3)
    assert np.isnan(get_data(result.residual())[:44, :4]).all()


def test_pixel_with_missing_line_channels_does_not_set_normalization(small_scene, small_result):
    data = get_data(small_scene.cube)
    data[22:75, 3:6] = np.nan
    peaks = stack_values(make_cube_like(small_scene.cube, data).pmf(3).spectra).max(1)
    assert (peaks < 1.2 * stack_values(small_result.spectra).max(1)).all()


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [(1e-20, "f4"), (1e12, "f4"), (1e40, "f8"), (1, ">f4"), (8, "i2"), (1000, ">i4")],
)
def test_result_is_invariant_to_data_scale_and_dtype(small_scene, small_result, scale, dtype):
    data = get_data(small_scene.cube).astype(float) * scale
    data = (data.round() if "i" in dtype else data).astype(dtype)
    data.flags.writeable = False
    result = SpectralCube(data, small_scene.cube.wcs).pmf(3)
    assert_results_close(result, small_result, scale)
    assert np.nanstd(get_data(result.residual()) / scale) == pytest.approx(0.25, rel=0.05)
    error_ratio = (
        result.errors(replicates=60).table["flux_error"]
        / small_result.errors(replicates=60).table["flux_error"]
    )
    np.testing.assert_allclose(error_ratio.value / scale, 1, atol=0.4)


def test_input_arrays_are_not_modified(small_scene):
    data, noise = get_data(small_scene.cube), np.full(small_scene.cube.shape, 0.25, "f4")
    SpectralCube(data, small_scene.cube.wcs).pmf(3, noise=noise)
    np.testing.assert_array_equal(data, get_data(small_scene.cube))
    assert (noise == 0.25).all()


def test_descending_spectral_axis_gives_same_result(small_scene, small_result):
    result = small_scene.cube[::-1].pmf(3)
    assert_results_close(result, small_result, tolerance=0.01)
    assert (
        compute_cosines(
            stack_values(result.spectra)[:, ::-1], stack_values(small_result.spectra)
        ).min()
        > 0.9999
    )


def test_frequency_axis_gives_same_result(small_scene, small_result):
    cube = small_scene.cube.with_spectral_unit(u.GHz)
    assert_results_close(cube.pmf(3), small_result, tolerance=1e-4)
    no_rest_cube = make_cube_like(cube, RESTFRQ=None, RESTWAV=None)
    assert_results_close(
        no_rest_cube.pmf(3, rest_value=115.2712018 * u.GHz), small_result, tolerance=1e-4
    )
    result = no_rest_cube.pmf(3)
    assert result.spectra[0].spectral_axis.unit == result.table["fwhm"].unit == u.GHz
    np.testing.assert_allclose(
        stack_values(result.maps), stack_values(small_result.maps), atol=1e-4
    )


@pytest.mark.parametrize("ctype", ["WAVE", "AWAV"])
def test_wavelength_axis_gives_same_result(small_scene, small_result, ctype):
    channel_width = 6563 * 0.2 / 299792.458
    cube = make_cube_like(
        small_scene.cube,
        CTYPE3=ctype,
        CUNIT3="Angstrom",
        CRVAL3=6563.0,
        CDELT3=channel_width,
        RESTFRQ=None,
    )
    assert cube.pmf(3).table["velocity"].unit == u.AA
    assert_results_close(cube.pmf(3, rest_value=656.3 * u.nm), small_result, tolerance=1e-4)


def test_cube_with_fewer_pixels_than_channels_is_fitted(small_scene):
    assert small_scene.cube[:, :1, :1].pmf(1).rank == 1
    result = small_scene.cube[:, ::1, 4:6].pmf(2)
    assert result.maps[0].shape == (18, 2) and result.reduced_chi2 < 2


def test_flux_in_jansky_is_divided_by_beam_area(small_scene, small_result):
    result = make_cube_like(
        small_scene.cube, BUNIT="Jy/beam", BMAJ=30 / 3600, BMIN=20 / 3600, BPA=0.0
    ).pmf(3)
    pixels_per_beam = np.pi * 3 * 2 / (4 * np.log(2))
    assert u.allclose(
        result.table["flux"], small_result.table["flux"].value / pixels_per_beam * u.Jy * KMS
    )
    assert u.isclose(result.maps[0].beam.major, 30 * u.arcsec)
    assert result.model().beam == result.spectra[0].beam


@pytest.mark.parametrize("use_dask", [False, True])
def test_per_channel_beams_are_kept_and_large_variation_warns(small_scene, small_result, use_dask):
    result = SpectralCube.read(
        make_multibeam_hdus(small_scene.cube, np.linspace(30, 31, 96)), use_dask=use_dask
    ).pmf(3)
    assert result.chi2 == pytest.approx(small_result.chi2) and len(result.residual().beams) == 96
    assert u.isclose(result.maps[0].beam.major, 30.5 * u.arcsec, rtol=0.01)
    with pytest.warns(ModelWarning, match="convolve_to"):
        SpectralCube.read(
            make_multibeam_hdus(small_scene.cube, np.linspace(30, 45, 96)), use_dask=use_dask
        ).pmf(3)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda data: data - 0.7 * np.roll(data, 40, 0), "absorption"),
        (lambda data: data.clip(0), "clipped"),
    ],
)
def test_absorption_or_clipped_data_warn(small_scene, transform, message):
    with pytest.warns(ModelWarning, match=message):
        make_cube_like(small_scene.cube, transform(get_data(small_scene.cube))).pmf(3)


def test_robust_fit_downweights_and_lists_spikes(scene):
    data = get_data(scene.cube)
    is_spike = np.random.default_rng(0).random(data.shape) < 1e-3
    data[is_spike] += 25
    cube = make_cube_like(scene.cube, data)
    result = cube.pmf(3, robust=True)
    assert compute_cosines(stack_values(result.spectra), scene.spectra).min() > 0.999
    assert (
        stack_values(result.spectra).max()
        < 1.2 * scene.weights.max()
        < stack_values(cube.pmf(3).spectra).max()
    )
    assert np.median(result.noise.map.value) == pytest.approx(0.25, rel=0.03)
    is_outlier, table = np.zeros_like(is_spike), result.outliers()
    is_outlier[table["channel"], table["y"], table["x"]] = True
    assert is_outlier[is_spike].all() and is_outlier.sum() < 1.2 * is_spike.sum()


@pytest.mark.parametrize("rank", [0, -1, 2.5, "3", True, 97, np.nan])
def test_invalid_rank_raises_value_error(small_scene, rank):
    with pytest.raises(ValueError, match="rank must be"):
        small_scene.cube.pmf(rank)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": 1, "line_free": [slice(0, 9)]}, "not both"),
        ({"rest_value": 3}, "frequency or a wavelength"),
        ({"rest_value": 3 * u.GHz}, "with_spectral_unit"),
        ({"smoothing": 2}, "doppler=True"),
        ({"smoothing": 2 * u.K, "doppler": True}, "positive angle"),
        ({"memory": "plenty"}, "2 GB"),
        ({"client": "tcp://"}, "Client"),
    ],
)
def test_invalid_option_raises_error(small_scene, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small_scene.cube.pmf(3, **options)


def test_invalid_cube_or_factor_index_raises_error(small_scene, small_result):
    with pytest.raises(ValueError, match="every voxel is masked"):
        small_scene.cube.with_mask(np.zeros(small_scene.cube.shape, bool)).pmf(1)
    with pytest.raises(TypeError, match="factorize"):
        spectral_pmf.pmf(np.ones((3, 3, 3)), 1)
    with pytest.raises(ValueError, match="numbered from 0 to 2"):
        small_result.model([3])


def test_object_name_is_literal_in_repr_and_escaped_in_html(small_scene):
    result = make_cube_like(small_scene.cube, OBJECT="<b>M&1</b>").pmf(3)
    assert "<b>M&1</b> at rank 3" in repr(result) and "flux_fraction" in repr(result)
    assert "&lt;b&gt;M&amp;1" in result._repr_html_() and "<table" in result._repr_html_()
    assert "3 of Projection" in repr(result.maps)


def test_import_defers_slow_modules_and_public_names_resolve():
    slow_modules = {"numba", "matplotlib.pyplot", "regions"}
    code = f"import sys, spectral_pmf; print({slow_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert all(getattr(spectral_pmf, name) for name in dir(spectral_pmf))
    assert SpectralCube.pmf is spectral_pmf.pmf and not hasattr(spectral_pmf, "nmf")


@pytest.mark.parametrize("dilation", [0, 2])
def test_signal_mask_warns_and_flux_stays_bounded(dilation):
    scene = simulate.faint()
    data = get_data(scene.cube)
    mask = binary_dilation(gaussian_filter(data, 2) > 0.4, iterations=2) if dilation else data > 1.5
    with pytest.warns(ModelWarning, match="masked to its signal"):
        result = scene.cube.with_mask(mask).pmf(3, noise=0.5 if dilation else None)
    assert (
        0.5 * data[mask].sum() * 0.2
        < result.table["flux"].sum().value
        < 1.5 * scene.flux.sum().value
    )
    assert result.chi2 == pytest.approx(
        np.nansum((get_data(result.residual()) / get_data(result.noise.cube())) ** 2), rel=1e-4
    )


def test_random_mask_is_not_treated_as_signal_mask(scene):
    cube = scene.cube[40:90].with_mask(np.random.default_rng(0).random((50, 64, 64)) > 0.4)
    assert_results_close(cube.pmf(3), scene.cube[40:90].pmf(3))

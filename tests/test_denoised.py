"""Tests of the denoised cube against the noise-free signal and Gaussian smoothing."""

import numpy as np
import pytest
from helpers import draw_noise, get_data, make_gaussian, make_kelvin_cube
from scipy.ndimage import gaussian_filter

from spectral_pmf import PMFResult
from spectral_pmf._io import output_objects
from spectral_pmf._products import denoised

SHAPE = 64, 96, 40
CHANNEL, Y, X = np.ogrid[:64, :96, :40]
SIGNAL = make_gaussian(6, 20 + Y / 5, 2.5, (40, 20), 14, SHAPE) + make_gaussian(
    4, 42, 1.5, (30, 12), 2, SHAPE
)


@pytest.mark.parametrize("doppler", [False, True])
@pytest.mark.parametrize("beam", [0, 3])
def test_denoised_error_is_bounded_by_model_and_smoothing_errors(doppler, beam):
    data = SIGNAL + draw_noise(SHAPE, beam=beam)
    result = make_kelvin_cube(data).pmf(doppler=doppler)

    def compute_rms_error(cube):
        return np.sqrt(np.mean((np.nan_to_num(cube) - SIGNAL)[SIGNAL > 0.5] ** 2))

    denoised_error = compute_rms_error(get_data(result.denoised()))
    assert (
        denoised_error < 1.05 * compute_rms_error(get_data(result.model()))
        and denoised_error < 0.55
    )
    assert denoised_error < compute_rms_error(gaussian_filter(data, (1, 0.7, 0.7)))


def test_denoised_cube_includes_unmodelled_signal_and_blanks_background():
    result = make_kelvin_cube(3 * SIGNAL + draw_noise(SHAPE)).pmf(1, doppler=True)
    cube = get_data(result.denoised())
    assert get_data(result.model())[42, 30, 12] < 3
    assert cube[42, 30, 12] == pytest.approx(3 * SIGNAL[42, 30, 12], rel=0.25)
    assert np.isnan(cube[:5]).all() and np.isfinite(cube[SIGNAL > 0.3]).all()


@pytest.mark.filterwarnings("ignore::spectral_cube.utils.VarianceWarning")
def test_denoised_moments_stay_within_spectral_range():
    cube = make_kelvin_cube(SIGNAL + draw_noise(SHAPE))
    denoised_cube = cube.pmf(doppler=True).denoised()
    has_emission = denoised_cube.moment0().value > 0
    low, high = cube.spectral_extrema
    velocities = denoised_cube.moment1()[has_emission]
    assert (low <= velocities).all() and (velocities <= high).all()
    assert (denoised_cube.moment2().value[has_emission] >= 0).all()


def test_denoised_cube_is_independent_of_chunking(monkeypatch):
    result = make_kelvin_cube(SIGNAL + draw_noise(SHAPE)).pmf(doppler=True)
    expected = get_data(result.denoised())
    monkeypatch.setattr(output_objects, "LAZY_CHUNK_VOXELS", 1)
    monkeypatch.setattr(denoised, "TILE_WIDTH_PIXELS", 7)
    chunked = result.denoised()
    assert chunked.unmasked_data[:].shape == SHAPE and chunked._data.numblocks[1] > 1
    np.testing.assert_allclose(get_data(chunked), expected, atol=1e-3)


def test_denoised_cube_excludes_baseline_fills_blanks_and_keeps_sign():
    data = 50 - 3 * SIGNAL + draw_noise(SHAPE)
    data[28, 38:42, 18:22] = data[:, 0] = np.nan
    cube = get_data(make_kelvin_cube(data).pmf(doppler=True, absorption=True).denoised())
    assert cube[28, 40, 20] == pytest.approx(-18, rel=0.1) and np.isnan(cube[:, 0]).all()
    assert np.nansum(cube) == pytest.approx(-3 * SIGNAL.sum(), rel=0.03)


def test_denoising_without_cube_raises_value_error(small_result):
    small_result.write("fit.fits")
    with pytest.raises(ValueError, match="cube=cube"):
        PMFResult.read("fit.fits").denoised()

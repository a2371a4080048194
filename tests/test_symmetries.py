"""Test invariance under a reversed spectral axis, a mirrored sky and a change of unit or sign."""

import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from helpers import draw_noise, get_data, make_gaussian, make_header, make_kelvin_cube, stack_values
from spectral_cube import SpectralCube

SHAPE = 56, 14, 16
CHANNEL, Y, X = np.ogrid[:56, :14, :16]
FIXED_PROFILE_LINES = make_gaussian(15, 20, 2.5, (4, 5), 3, SHAPE) + make_gaussian(
    10, 34, 3, (9, 11), 3, SHAPE
)
DOPPLER_LINE = make_gaussian(20, 24 + 0.4 * X + 0.1 * Y, 2 + Y / 14, (6, 7), 6, SHAPE)

# Each value is a slice of the data, a scale factor, and the cards that preserve world coordinates.
TRANSFORMS = {
    "reversed": (np.s_[::-1, :, :], 1, {"CDELT3": -1000, "CRPIX3": 56}),
    "mirrored": (np.s_[:, :, ::-1], 1, {"CDELT1": 1e-3, "CRPIX1": 10}),
    "in mK": (np.s_[:, :, :], 1e3, {"BUNIT": "mK", "CUNIT3": "km/s", "CDELT3": 1}),
}


@pytest.fixture(scope="module", params=["still", "on a baseline", "moving"])
def reference_case(request):
    doppler = request.param == "moving"
    data = (DOPPLER_LINE if doppler else FIXED_PROFILE_LINES) + draw_noise(SHAPE)
    if request.param == "on a baseline":
        data += 5 + CHANNEL / 20
    return data, doppler, make_kelvin_cube(data).pmf(doppler=doppler)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_result_is_invariant_under_transform(reference_case, transform):
    data, doppler, reference = reference_case
    view, data_scale, cards = TRANSFORMS[transform]
    header = make_header(**{"CDELT3": 1000} | cards)
    cube = SpectralCube.read(fits.PrimaryHDU((data_scale * data[view]).astype("f4"), header))
    result = cube.pmf(doppler=doppler)
    assert result.rank == reference.rank == 2 - doppler
    for name in ("velocity", "peak_velocity", "fwhm"):
        assert u.allclose(result.table[name], reference.table[name], atol=0.05 * u.km / u.s)
    assert u.allclose(result.table["flux"], reference.table["flux"], rtol=0.005)
    assert u.allclose(result.table["flux_error"], reference.table["flux_error"], rtol=0.05)
    assert u.isclose(result.total_flux_error, reference.total_flux_error, rtol=0.05)
    np.testing.assert_allclose(
        get_data(result.model())[view] / data_scale, get_data(reference.model()), atol=0.3
    )
    map_checks = {"intensity_maps": (data_scale, 1)}
    if doppler:
        map_checks |= {"velocity_maps": (1, 0.1), "width_maps": (1, 0.1)}
    for name, (scale, tolerance) in map_checks.items():
        actual = stack_values(getattr(result, name))[:, view[1], view[2]] / scale
        np.testing.assert_allclose(actual, stack_values(getattr(reference, name)), atol=tolerance)
    gradient, expected = result.velocity_gradient(), reference.velocity_gradient()
    assert u.isclose(gradient.magnitude, expected.magnitude, rtol=0.02)
    assert u.isclose(gradient.position_angle, expected.position_angle, atol=1 * u.deg)


@pytest.mark.parametrize("sign", [1, -1])
def test_small_offset_of_either_sign_is_subtracted(sign):
    shape = 96, 32, 32
    line = make_gaussian(5, 48, 3, (16, 16), 6, shape)
    result = make_kelvin_cube(line + 0.07 * sign + draw_noise(shape)).pmf(1)
    assert get_data(result.baseline()).mean() == pytest.approx(0.07 * sign, abs=0.015)
    assert result.total_flux.value == pytest.approx(line.sum(), rel=0.05)

"""Default optical depths, rest wavelengths, instrumental widths and line identification."""

import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from astropy.stats import gaussian_fwhm_to_sigma
from helpers import C_KMS, KMS, make_header
from spectral_cube import SpectralCube

from spectral_pmf import PMFResult
from spectral_pmf._io.multiplets import KNOWN_MULTIPLETS
from spectral_pmf.constraints import Width

Y, X = np.mgrid[:14, :14] - 6.5
SKY = np.exp(-(X**2 + Y**2) / 50)
HCN_LINES = {-7.063: 1 / 9, 0.0: 5 / 9, 4.843: 3 / 9}  # km/s: fraction of the optical depth
HCN_FREQUENCY = 88631.8475e6


def evaluate_gaussian(offset, fwhm):
    return np.exp(-0.5 * (offset / (fwhm * gaussian_fwhm_to_sigma)) ** 2)


def make_cube(model, axis, ctype="VRAD", cunit="km/s", **cards):
    """Return ``model`` plus unit noise, on the evenly spaced spectral ``axis``."""
    data = model + np.random.default_rng(0).normal(size=model.shape)
    cards |= {"CTYPE3": ctype, "CUNIT3": cunit, "CRVAL3": axis[0], "CDELT3": axis[1] - axis[0]}
    return SpectralCube.read(fits.PrimaryHDU(data.astype("f4"), make_header(**cards)))


def make_optical_cube(wavelength, peaks, fwhm, ctype="WAVE"):
    """Return a cube of lines; ``peaks`` maps Angstrom to brightness, and ``fwhm`` is in km/s."""
    spectrum = sum(
        peak * evaluate_gaussian(C_KMS * (wavelength / centre - 1), fwhm)
        for centre, peak in peaks.items()
    )
    return make_cube(spectrum[:, None, None] * SKY, wavelength, ctype, "Angstrom")


def compute_opacity(velocity, lines, fwhm):
    profile = sum(value * evaluate_gaussian(velocity - at, fwhm) for at, value in lines.items())
    return profile[:, None, None] * SKY


def measure_outer_width(velocity, spectrum, fraction):
    fine = np.linspace(velocity[0], velocity[-1], 20001)
    return np.ptp(fine[np.interp(fine, velocity, spectrum) > fraction * spectrum.max()])


@pytest.mark.parametrize("channel_width", [4.0, 10.0])
def test_unresolved_multiplet_is_thin_and_keeps_its_width(channel_width):
    velocity = np.arange(-400, 400, channel_width)
    spectrum = evaluate_gaussian(velocity[:, None] - np.linspace(-150, 150, 61), 47).sum(1)
    model = 6 * (spectrum / spectrum.max())[:, None, None] * SKY
    result = make_cube(model, velocity, RESTFRQ=HCN_FREQUENCY).pmf(doppler=True)
    expected = measure_outer_width(velocity, spectrum, 0.5)
    assert result.sources["w50"].value == pytest.approx([expected], rel=0.04)
    assert np.nanmax(result.opacity_maps[0].value) == 0
    assert np.nanmax(result.errors(replicates=5).opacity_maps[0].value) == 0
    result.write("fit.fits")
    assert "no resolved hyperfine groups" in " ".join(PMFResult.read("fit.fits").notes)


def test_each_source_has_an_optical_depth_only_if_its_groups_are_resolved():
    velocity = np.arange(-60, 60, 0.5)
    core = 40 * -np.expm1(-6 * compute_opacity(velocity, HCN_LINES, 1.5))
    broad = 10 * np.minimum(compute_opacity(velocity, {0: 2}, 30), SKY)
    model = np.concatenate([core * (SKY > 0.4), 0 * core, broad * (SKY > 0.4)], axis=2)
    result = make_cube(model, velocity, RESTFRQ=HCN_FREQUENCY).pmf(2, doppler=True)
    narrow_index, broad_index = np.argsort(result.table["fwhm"])
    assert result.opacity_maps[narrow_index].value[7, 7] == pytest.approx(6, rel=0.15)
    assert np.nanmax(result.opacity_maps[broad_index].value) == 0


def test_two_resolved_groups_in_a_narrow_band_give_an_optical_depth():
    velocity = np.arange(-48, 8, 0.25)
    lines = {-40.126: 0.491 / 2.365, 0.0: 0.986 / 2.365}
    model = 60 * -np.expm1(-8 * compute_opacity(velocity, lines, 1.2))
    result = make_cube(model, velocity, RESTFRQ=87316.898e6).pmf(doppler=True)
    assert result.table["velocity"].value == pytest.approx([0], abs=0.05)
    assert result.table["fwhm"].value == pytest.approx([1.2], rel=0.04)
    assert result.opacity_maps[0].value[7, 7] == pytest.approx(8, rel=0.12)


def make_multiplet_cube(name, velocity, evaluate_model):
    """Return the cube of ``evaluate_model(lines)``, where ``lines`` maps km/s to a fraction."""
    megahertz, groups = KNOWN_MULTIPLETS[name]
    lines = {offset: strength for group in groups for offset, strength in group.items()}
    lines = {offset: strength / sum(lines.values()) for offset, strength in lines.items()}
    return make_cube(evaluate_model(lines), velocity, RESTFRQ=1e6 * megahertz)


@pytest.mark.parametrize(
    ("name", "fwhm", "half_band"),
    [("NH3 (1,1)", 11, 60), ("HCN 1-0", 5, 30), ("N2H+ 1-0", 0.3, 2.5), ("NH3 (1,1)", 0.2, 2)],
)
def test_barely_resolved_thick_multiplet_has_an_optical_depth(name, fwhm, half_band):
    velocity = np.linspace(-half_band, half_band, 100)
    result = make_multiplet_cube(
        name, velocity, lambda lines: 30 * -np.expm1(-8 * compute_opacity(velocity, lines, fwhm))
    ).pmf(doppler=True)
    assert result.table["velocity"].value == pytest.approx([0], abs=0.02 * fwhm)
    assert result.table["fwhm"].value == pytest.approx([fwhm], rel=0.05)
    assert result.opacity_maps[0].value[7, 7] == pytest.approx(8, rel=0.15)


def test_resolved_fine_structure_alone_gives_no_optical_depth():
    velocity = np.arange(-600, 1400, 20.0)

    def evaluate_model(lines):
        shifts = np.linspace(-200, 200, 21)
        return sum(compute_opacity(velocity - shift, lines, 40) for shift in shifts) * 8

    result = make_multiplet_cube("CN 1-0", velocity, evaluate_model).pmf(1, doppler=True)
    assert np.nanmax(result.opacity_maps[0].value) == 0


def test_line_narrower_than_lsf_is_noted():
    velocity = np.arange(-24.0, 24.0)
    cube = make_cube(50 * compute_opacity(velocity, {0: 1}, 5), velocity)
    assert cube.pmf(1, doppler=True, lsf=6 * KMS).notes == [
        "The lines are no wider than lsf, so their intrinsic widths are not measured."
    ]


@pytest.mark.parametrize("lines", [{0.0: 1}, HCN_LINES])
def test_w50_and_w20_include_the_optical_depth(lines):
    velocity = np.arange(-10, 8, 0.1)
    model = 200 * -np.expm1(-10 * compute_opacity(velocity, lines, 1.0))
    rest_frequency = HCN_FREQUENCY if len(lines) > 1 else 110.2e9
    result = make_cube(model, velocity, RESTFRQ=rest_frequency).pmf(1, doppler=True, opacity=True)
    main_line = model.sum((1, 2)) * (np.abs(velocity) < 2.4)
    for name, fraction in (("w50", 0.5), ("w20", 0.2)):
        expected = measure_outer_width(velocity, main_line, fraction)
        assert result.sources[name].value == pytest.approx([expected], rel=0.02)


def test_n2dp_and_n2hp_have_the_same_weak_lines():
    """Both have two nitrogen nuclei, so their hyperfine strengths are nearly equal."""
    deuterated, normal = (KNOWN_MULTIPLETS[name][1][0] for name in ("N2D+ 3-2", "N2H+ 3-2"))
    assert list(deuterated.values()) == pytest.approx(list(normal.values()), abs=1e-4)


@pytest.mark.parametrize(("rest", "redshift"), [(1215.67, 3.2), (1908.73, 2.0)])
def test_ultraviolet_rest_wavelength_is_in_vacuum_on_an_air_axis(rest, redshift):
    observed_in_air = rest * (1 + redshift) / 1.000278
    wavelength = observed_in_air + 1.25 * np.arange(-30, 30)
    cube = make_optical_cube(wavelength, {observed_in_air: 30}, 300, "AWAV")
    for options in ({"lines": {"line": rest * u.AA}}, {"rest_value": rest * u.AA}):
        result = cube.pmf(1, doppler=True, redshift=redshift, **options)
        assert result.table["velocity"].value == pytest.approx([0], abs=5)


@pytest.mark.parametrize("order", [1, -1])
def test_lsf_in_velocity_is_independent_of_the_order_of_lines(order):
    peaks = {4000.0: 60, 6564.6: 100}
    cube = make_optical_cube(np.arange(3950, 6620, 1.0), peaks, np.hypot(150, 200))
    lines = {f"{rest:.0f}": rest * u.AA for rest in list(peaks)[::order]}
    result = cube.pmf(1, doppler=True, lines=lines, lsf=200 * KMS)
    assert np.nanmedian(result.width_maps[0].value) == pytest.approx(150, rel=0.01)
    assert result.line_ratio("4000", "6565").table["ratio"][0] == pytest.approx(0.6, rel=0.02)


def test_projection_keeps_the_lsf_correction():
    observed_fwhm = np.hypot(100, 160)
    first = make_optical_cube(np.arange(6500, 6630, 1.0), {6564.6: 60}, observed_fwhm)
    second = make_optical_cube(np.arange(4960, 5060, 0.6), {5008.2: 9}, observed_fwhm)
    result = first.pmf(1, doppler=True, lines={"Ha": 6564.6 * u.AA}, lsf=160 * KMS)
    projected = result.project(second, lines={"[OIII]": 5008.2 * u.AA})
    assert np.nanmedian(projected.width_maps[0].value) == pytest.approx(100, rel=0.03)
    assert projected.table["fwhm"].value == pytest.approx([100], rel=0.03)


@pytest.mark.parametrize(
    ("bounds", "expected_fwhm", "active_bound"),
    [({"high": 3.5}, 3, None), ({"low": 2.5}, 3, None), ({"high": 1}, 1, "high=1 km"),
     ({"low": 4}, 4, "low=4 km")],
)  # fmt: skip
def test_width_bounds_the_corrected_fwhm_and_is_noted_if_active(
    bounds, expected_fwhm, active_bound
):
    velocity = np.arange(-24.0, 24.0)
    cube = make_cube(50 * compute_opacity(velocity, {0: 1}, 5), velocity)
    constraint = Width(0, **{name: value * KMS for name, value in bounds.items()})
    result = cube.pmf(1, doppler=True, lsf=4 * KMS, constraints=[constraint])
    assert result.table["fwhm"].value == pytest.approx([expected_fwhm], abs=0.15)
    notes = [note for note in result.notes if "Width bound" in note]
    assert [active_bound in note for note in notes] == [True] * bool(active_bound)


@pytest.mark.parametrize("unlisted", [5985.0, 6020.0])
def test_unlisted_line_stays_in_the_search_range_and_is_noted(unlisted):
    peaks = {6300.0: 300, 6000.0: 12, unlisted: 15}
    cube = make_optical_cube(np.arange(5900, 6400, 1.25), peaks, 230)
    result = cube.pmf(doppler=True, lines={"a": 6300 * u.AA, "b": 6000 * u.AA}, redshift=0)
    expected = sorted([0, C_KMS * (unlisted / 6000 - 1)])
    assert result.table["velocity"].value == pytest.approx(expected, abs=15)
    assert np.isfinite(result.table["flux_error"]).all()
    assert f"may be another line, at {unlisted:.0f}" in " ".join(result.notes)


def test_component_at_the_velocity_limit_is_noted():
    cube = make_optical_cube(np.arange(5900, 6150, 1.25), {6000 * (1 + 3150 / C_KMS): 30}, 600)
    result = cube.pmf(1, doppler=True, lines={"a": 6000 * u.AA}, redshift=0)
    assert "bound of the velocity search" in " ".join(result.notes)

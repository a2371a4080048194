"""Tests of velocities, fluxes and position angles for the WCS variants of the FITS standard."""

import pickle
import warnings

import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS
from helpers import (
    C_KMS,
    KMS,
    get_data,
    make_header,
    make_line_data,
    permute_axes,
    stack_values,
    write_fits,
)
from matplotlib.offsetbox import AnchoredOffsetbox
from spectral_cube import SpectralCube

from spectral_pmf import PMFResult, constraints, pmf, read_cube

pytestmark = pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")

DATA, SIGNAL = make_line_data()
REST_WAVELENGTH = 6564.6e-10  # m, in vacuum
REST_FREQUENCY = 1e3 * C_KMS / REST_WAVELENGTH
# Rows of (CTYPE, units, velocity convention, SI coordinate as a function of Doppler shift z).
SPECTRAL_AXES = [
    ("VRAD", ["m/s", "km/s"], "VRAD", lambda z: 1e3 * C_KMS * z),
    ("VOPT", ["m/s", "km/s"], "VOPT", lambda z: 1e3 * C_KMS * z),
    ("VOPT-F2W", ["km/s"], "VOPT", lambda z: 1e3 * C_KMS * z),
    ("ZOPT", [""], "VOPT", lambda z: z),
    ("FREQ", ["Hz", "GHz"], "VRAD", lambda z: REST_FREQUENCY * (1 - z)),
    ("WAVN", ["m-1", "cm-1"], "VRAD", lambda z: (1 - z) / REST_WAVELENGTH),
    ("ENER", ["eV"], "VRAD", lambda z: 6.62607015e-34 * REST_FREQUENCY * (1 - z)),
    *[
        (ctype, ["m", "um", "Angstrom"], "VOPT", lambda z: REST_WAVELENGTH * (1 + z))
        for ctype in ("WAVE", "AWAV", "WAVE-LOG", "WAVE-F2W", "WAVE-TAB", "AWAV-LOG")
    ],
]


def write_random_cube(seed):
    """Write ``DATA`` to cube.fits with a random WCS; return wcslib's channel velocities in km/s."""
    rng = np.random.default_rng(seed)
    ctype, units, convention, to_world = SPECTRAL_AXES[seed % len(SPECTRAL_AXES)]
    unit = u.Unit(rng.choice(units))
    si_scale = unit.si.scale
    z, dz = rng.uniform(-0.01, 0.03), rng.choice([-1, 1]) * rng.uniform(1e-5, 4e-4)
    step, crpix = (to_world(z + dz) - to_world(z)) / si_scale, float(rng.integers(-200, 200))
    cards = {
        "CTYPE3": ctype,
        "CUNIT3": f"{unit:fits}",
        "CRVAL3": to_world(z) / si_scale,
        "CRPIX3": crpix,
    }
    cards |= {"RESTWAV": REST_WAVELENGTH} if rng.random() < 0.5 else {"RESTFRQ": REST_FREQUENCY}
    tables = []
    if ctype.endswith("TAB"):
        table = to_world(z + dz * np.arange(48) ** 1.1) / si_scale
        column = fits.Column("W", "48D", f"{unit:fits}", dim="(1,48)", array=table[None, :, None])
        tables = [fits.BinTableHDU.from_columns([column], name="TABLE")]
        cards |= {"CRVAL3": 0, "CRPIX3": 0, "PS3_0": "TABLE", "PS3_1": "W"}
        step = 1.0
    angle = rng.choice([0, rng.uniform(0, 6)])
    matrix = np.diag([0, 0, step])
    matrix[:2, :2] = 1e-3 * np.array(
        [[-np.cos(angle), np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    )
    style = rng.choice(["CD", "PC", "CDELT"])
    steps = np.array([-1e-3, 1e-3, step]) if style == "CDELT" else np.ones(3)
    for i, j in np.argwhere(matrix):
        cards[f"{'CD' if style == 'CD' else 'PC'}{i + 1}_{j + 1}"] = matrix[i, j] / steps[i]
    cards |= {f"CDELT{n + 1}": None if style == "CD" else steps[n] for n in range(3)}
    with fits.open(write_fits(DATA, make_header(**cards), *tables)) as hdus:
        wcs = WCS(hdus[0].header, hdus).sub([3])
        world = wcs.wcs_pix2world(np.arange(48), 0)[0] * wcs.wcs.cunit[0].si.scale
    write_fits(*permute_axes(DATA, make_header(**cards), rng.permutation(3)), *tables)

    # wcslib cannot translate -TAB or -LOG axes, so each coordinate is converted separately.
    def convert_to_velocity(value):
        wcs = WCS({"CTYPE1": ctype[:4], "CRVAL1": value, "RESTWAV": REST_WAVELENGTH})
        wcs.wcs.sptr(f"{convention}-???")
        return wcs.wcs.crval[0] / 1e3

    return np.array([convert_to_velocity(value) for value in world])


@pytest.mark.parametrize("seed", range(3 * len(SPECTRAL_AXES)))
def test_equivalent_headers_give_same_velocity_and_flux(seed):
    expected_axis = write_random_cube(seed)
    widths, min_width = np.abs(np.gradient(expected_axis)), np.abs(np.diff(expected_axis)).min()
    spectrum = SIGNAL.sum((1, 2)) * widths
    result = pmf("cube.fits", 1)
    result.write("fit.fits")
    result.spectra[0].write("spectrum.fits")
    result.model().write("model.fits")
    for fit in (
        result,
        PMFResult.read("fit.fits", "cube.fits"),
        pickle.loads(pickle.dumps(result)),
    ):
        velocity, flux = fit.table["velocity"][0], fit.table["flux"][0]
        assert (
            abs(velocity.to_value(KMS) - np.average(expected_axis, weights=spectrum))
            < 0.01 * min_width
        )
        assert flux.to_value(u.K * KMS) == pytest.approx(spectrum.sum(), rel=1e-3)
        assert (
            np.abs(fit.spectra[0][3:].spectral_axis.value - expected_axis[3:]).max()
            < 0.01 * min_width
        )
    for filename, extension in (("fit.fits", "SPECTRA"), ("spectrum.fits", 0)):
        with fits.open(filename) as hdus:
            wcs = WCS(hdus[extension].header, hdus).sub([1])
            written_axis = (wcs.wcs_pix2world(np.arange(48), 0)[0] * wcs.wcs.cunit[0]).to_value(KMS)
        assert np.abs(written_axis - expected_axis).max() < 0.01 * min_width
    assert u.allclose(read_cube("model.fits").spectral_axis, read_cube("cube.fits").spectral_axis)


def test_cd_matrix_cube_supports_reversal_and_unit_conversion():
    cards = {"CDELT1": None, "CDELT2": None, "CDELT3": None, "CD3_3": -2e5, "RESTFRQ": 1e11}
    cards |= {"CD1_1": -8e-4, "CD1_2": 6e-4, "CD2_1": 6e-4, "CD2_2": 8e-4}
    path = write_fits(DATA, make_header(CTYPE3="FREQ", CUNIT3="Hz", CRVAL3=1e11, **cards))
    for transform in (lambda cube: cube[::-1], lambda cube: cube.with_spectral_unit(KMS, "radio")):
        velocity = transform(read_cube(path)).pmf(1).table["velocity"][0]
        assert u.isclose(velocity, 27.3 * 2e-6 * C_KMS * KMS, atol=0.005 * KMS)
        with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="read_cube"):
            transform(SpectralCube.read(path)).pmf(1)


def test_air_rest_wavelength_is_written_as_vacuum():
    header = make_header(CTYPE3="AWAV", CUNIT3="Angstrom", CRVAL3=6562.80, CRPIX3=28.3, CDELT3=1.25)
    result = pmf(write_fits(DATA, header), 1, rest_value=6562.80 * u.AA)
    assert abs(result.table["velocity"][0]) < 0.3 * KMS
    rest_frequency = result.spectra[0].wcs.wcs.restfrq * u.Hz
    assert rest_frequency.to_value(u.AA, u.spectral()) == pytest.approx(6564.61, abs=0.12)


@pytest.mark.parametrize(
    ("ctype", "unit", "crval", "blue_index"),
    [
        ("WAVN", "cm-1", 1500, 1),
        ("FREQ", "GHz", 100, 1),
        ("ZOPT", "", 0.1, 0),
        ("WAVE", "nm", 500, 0),
    ],
)
def test_factors_are_ordered_from_blue_to_red(ctype, unit, crval, blue_index):
    data = np.where(
        np.arange(14) < 7, make_line_data(centre=12)[0], make_line_data(centre=36, noise=0.1)[0]
    )
    header = make_header(CTYPE3=ctype, CUNIT3=unit, CRVAL3=crval, CDELT3=1e-5 * crval)
    assert pmf(write_fits(data, header), 2).spectra[0].value.argmax() == (12, 36)[blue_index]


def make_beam_table(sizes):
    columns = [("BMAJ", "arcsec", sizes), ("BMIN", "arcsec", sizes), ("BPA", "deg", 0 * sizes)]
    columns = [fits.Column(name, "D", unit, array=array) for name, unit, array in columns]
    return fits.BinTableHDU.from_columns(columns, name="BEAMS")


def compute_beam_area(fwhm):
    return np.pi * fwhm**2 / (4 * np.log(2))


@pytest.mark.parametrize("doppler", [False, True])
def test_flux_uses_per_channel_beam_area(doppler):
    data, signal = make_line_data(centre=40, width=1.5, noise=0.01)
    sizes = np.linspace(10, 10.9, 48)
    result = pmf(
        write_fits(data, make_header(BUNIT="Jy/beam"), make_beam_table(sizes)), 1, doppler=doppler
    )
    result.write("fit.fits")
    expected = 0.5 * np.sum(signal.sum((1, 2)) * 3.6**2 / compute_beam_area(sizes)) * u.Jy * KMS
    for fit in (result, PMFResult.read("fit.fits")):
        assert u.isclose(fit.table["flux"][0], expected, rtol=2e-3)
        pixels_per_beam = (fit.maps[0].beam.sr / (3.6 * u.arcsec) ** 2).to_value(u.one)
        assert stack_values(fit.intensity_maps).sum() / pixels_per_beam == pytest.approx(
            expected.value, 2e-3
        )


def test_flux_uses_per_pixel_solid_angle():
    cards = {"CTYPE1": "GLON-CAR", "CTYPE2": "GLAT-CAR", "CRVAL2": 0, "CRPIX2": -29}
    header = make_header(**cards, CDELT1=-2.0, CDELT2=2.0, BUNIT="Jy/beam", BMAJ=6.0, BMIN=6.0)
    areas = 4 * np.cos(np.radians(60 + 2 * np.arange(12)))[:, None]
    result = pmf(write_fits(DATA, header), 1)
    expected = 0.5 * np.sum(SIGNAL * areas) / compute_beam_area(6)
    assert result.table["flux"][0].value == pytest.approx(expected, rel=2e-3)
    assert result.errors(replicates=5).table["flux_error"][0].value < 2e-3 * expected


@pytest.mark.parametrize("reader", [read_cube, SpectralCube.read])
@pytest.mark.parametrize("size", [0.0, -1.0])
def test_nonpositive_beam_size_is_treated_as_no_beam(size, reader):
    cube = reader(write_fits(DATA, make_header(BUNIT="Jy/beam", BMAJ=size, BMIN=size, BPA=0.0)))
    assert u.isclose(
        cube.pmf(1).table["flux"][0], SIGNAL.sum() / 2 * u.Jy / u.beam * KMS, rtol=1e-3
    )


@pytest.mark.parametrize("rest_value", [None, 6563 * u.AA])
@pytest.mark.parametrize(
    ("unit", "channel_width"),
    [
        ("1E-17 erg/s/cm^2/Ang/spaxel", 1.25e-17),
        ("10**(-20)*erg/s/cm**2/Angstrom", 1.25e-20),
        ("W m-2 um-1", 1.25e-4 * 1e3),
        ("erg/s/cm2/Hz", 1.25 * C_KMS * 1e13 / (6530 + 1.25 * 27.3) ** 2),
    ],
)
def test_flux_density_is_integrated_over_matching_spectral_unit(unit, channel_width, rest_value):
    header = make_header(BUNIT=unit, CTYPE3="WAVE", CUNIT3="Angstrom", CRVAL3=6530, CDELT3=1.25)
    result = pmf(write_fits(DATA, header), 1, rest_value=rest_value)
    flux = result.table["flux"][0]
    assert flux.to_value("erg/(s cm2)") == pytest.approx(
        SIGNAL.sum() * channel_width, rel=1e-3, abs=0
    )
    assert stack_values(result.intensity_maps).sum() == pytest.approx(flux.value, rel=1e-5)
    assert result.table["fwhm"].unit == (u.AA if rest_value is None else KMS)


def test_projection_converts_between_spectral_frames():
    apex = SkyCoord("18h03m50.29s +30d00m16.8s")  # solar apex; 20 km/s relative to the LSRK
    shift = -20 * np.cos(SkyCoord(50, 30, unit="deg").separation(apex).rad)
    result = pmf(write_fits(make_line_data(centre=18)[0], make_header()), 1)
    barycentric_path = write_fits(
        make_line_data(centre=18 + shift / 0.5)[0], make_header(SPECSYS="BARYCENT"), name="b.fits"
    )
    fixed_fit = pmf(barycentric_path, 1).refit([constraints.FixedSpectrum(0, result.spectra[0])])
    for fit in (result.project(barycentric_path), fixed_fit):
        assert u.isclose(fit.table["flux"][0], result.table["flux"][0], rtol=2e-3)
        assert u.isclose(fit.table["velocity"][0], (9 + shift) * KMS, atol=0.01 * KMS)
    for cards in ({"SPECSYS": "TOPOCENT"}, {"SPECSYS": None, "VELREF": 259}):
        with pytest.raises(ValueError, match=r"TOPOCENT.*LSRK"):
            result.project(write_fits(DATA, make_header(**cards)))
    with pytest.raises(ValueError, match="one side of this map"):
        result.project(write_fits(DATA, make_header(SPECSYS="BARYCENT", CDELT1=-1.0)))


SKY_HEADER_CARDS = [
    {"CTYPE1": "GLON-CAR", "CTYPE2": "GLAT-CAR", "CRVAL2": 0, "CRPIX2": -60_000},
    {"CTYPE1": "RA---SFL", "CTYPE2": "DEC--SFL", "CRVAL2": 0, "CRPIX1": 40_000, "CRPIX2": -50_000},
    {"CRVAL2": 70, "CRPIX1": 20_000, "CROTA2": 40},
    {"CDELT1": 1e-3, "CROTA2": -25, "RADESYS": "FK4", "EQUINOX": 1950},
]


@pytest.mark.parametrize("cards", SKY_HEADER_CARDS)
def test_gradient_and_beam_ellipse_are_correct_for_any_sky_wcs(cards):
    header = make_header(**cards, BMAJ=4e-3, BMIN=1e-3, BPA=20.0)
    wcs, (channel, y, x) = WCS(header).celestial, np.indices((48, 20, 20))
    centre, sky = wcs.pixel_to_world(9.5, 9.5), wcs.pixel_to_world(x[0], y[0])
    distance = centre.separation(sky).arcmin * np.cos(centre.position_angle(sky) - 70 * u.deg).value
    data = 5 * np.exp(-0.5 * ((channel - 24 - 6 * distance) / 2.5) ** 2)
    data += 0.02 * np.random.default_rng(0).normal(size=data.shape)
    result = pmf(write_fits(data, header), 1, doppler=True)
    gradient = result.velocity_gradient()
    assert u.isclose(gradient.magnitude, 3 * KMS / u.arcmin, rtol=0.005)
    assert u.isclose(gradient.position_angle, 70 * u.deg, atol=0.3 * u.deg)

    artists = [artist for axes in result.plot().axes for artist in axes.artists]
    ellipse = (
        next(artist for artist in artists if isinstance(artist, AnchoredOffsetbox))
        .get_child()
        .get_children()[0]
    )
    to_unit_circle = ellipse.get_patch_transform().inverted()
    for angle, size in ((20, 4e-3), (110, 1e-3)):
        edge = centre.directional_offset_by(angle * u.deg, size / 2 * u.deg)
        offset = np.subtract(wcs.world_to_pixel(edge), 9.5)
        assert np.hypot(*to_unit_circle.transform(offset)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("crpix", [200_000, 180_005, -300_000])
def test_gradient_is_correct_over_180_degrees_from_reference_pixel(crpix):
    cards = {"CTYPE1": "GLON-CAR", "CTYPE2": "GLAT-CAR", "CRVAL2": 0, "CRPIX1": crpix}
    channel, _, x = np.indices((48, 12, 14))
    data = 5 * np.exp(-0.5 * ((channel - 20 - 0.3 * x) / 2.5) ** 2) + 20 * (DATA - SIGNAL)
    gradient = pmf(write_fits(data, make_header(**cards)), 1, doppler=True).velocity_gradient()
    assert u.isclose(gradient.magnitude, 0.15 * KMS / (3.6 * u.arcsec), rtol=0.005)
    assert gradient.centre.l.deg == pytest.approx((50 + 1e-3 * (crpix - 7.5)) % 360, abs=1e-3)


def test_model_and_residual_keep_bad_beam_mask():
    sizes = np.where(np.arange(48) == 3, 30.0, 10.0)
    cube = read_cube(write_fits(DATA, make_header(BUNIT="Jy/beam"), make_beam_table(sizes)))
    result = cube.mask_out_bad_beams(0.1).pmf(1)
    for output in (result.model(), result.residual()):
        assert np.flatnonzero(~output.goodbeams_mask).tolist() == [3] and output.unit == cube.unit
        assert np.isnan(get_data(output)[3]).all() and np.isfinite(get_data(output)[4]).all()

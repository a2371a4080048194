"""Test the reading of nonstandard archive files, and of each supported form of noise input."""

import gzip
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import spectral_cube
from astropy import units as u
from astropy.io import fits
from astropy.utils.masked import Masked
from helpers import KMS, get_data, make_header, make_line_data, permute_axes, write_fits
from spectral_cube import SpectralCube

from spectral_pmf import PMFResult, estimate_noise, factorize, pmf, read_cube
from spectral_pmf._cli import main
from spectral_pmf._io import open_cube
from spectral_pmf.exceptions import HeaderWarning

DATA, NOISE_FREE_DATA = make_line_data()
WAVELENGTH_CARDS = {"CUNIT3": "Angstrom", "CRVAL3": 6500, "CDELT3": 0.5}
LINE_WAVELENGTH = (6500 + 0.5 * 27.3) * u.AA


def assert_recovered(path, velocity=13.65 * KMS):
    row = pmf(path, 1).table[0]
    assert u.isclose(row["velocity"], velocity, atol=0.005 * velocity.unit, rtol=0)
    assert row["flux"].value == pytest.approx(0.5 * NOISE_FREE_DATA.sum(), rel=1e-3)


@pytest.mark.parametrize(
    ("bunit", "expected"),
    [
        ("MJY/BEAM", "mJy/beam"),
        ("MJY/SR", "MJy/sr"),
        ("JY/PIXEL", "Jy/pix"),
        ("Jy beam-1", "Jy/beam"),
        ("K Tmb", "K"),
        ("mK (Ta*)", "mK"),
        ("Tmb [K]", "K"),
        ("KELVIN", "K"),
        ("ERG/S/CM2/A", "erg/(s cm2 Angstrom)"),
        ("1E-17 erg/s/cm^2/Ang/spaxel", "1e-17 erg/(s cm2 Angstrom pix)"),
        ("FLAM16", "1e-16 erg/(s cm2 Angstrom)"),
        ("(1E-17 erg/s)^{-2}", "1e34 s2/erg2"),
        ("DN/s", "adu/s"),
    ],
)
def test_bunit_spellings_are_parsed_and_round_trip(bunit, expected):
    result = pmf(write_fits(DATA, make_header(BUNIT=bunit)), 1)
    result.write("fit.fits")
    assert PMFResult.read("fit.fits").spectra[0].unit == result.spectra[0].unit == u.Unit(expected)


@pytest.mark.parametrize(
    ("bunit", "expected"), [("electron/s", "ct/s"), ("e-/s", "ct/s"), ("lumps", "")]
)
def test_substituted_bunit_warns(bunit, expected):
    with pytest.warns(HeaderWarning, match=bunit):
        assert read_cube(write_fits(DATA, make_header(BUNIT=bunit))).unit == u.Unit(expected)


@pytest.mark.parametrize("ctype", ["LAMBDA", "Wavelength", "WAVELENG", "wave", "LINEAR"])
def test_wavelength_ctype_spellings_are_recognized(ctype):
    with nullcontext() if ctype == "wave" else pytest.warns(HeaderWarning, match="read as in air"):
        assert_recovered(
            write_fits(DATA, make_header(CTYPE3=ctype, **WAVELENGTH_CARDS)), LINE_WAVELENGTH
        )


def test_gemini_linear_axes_are_read_as_arcsec_and_angstrom():
    removed = {f"{key}{n}": None for key in ("CUNIT", "CDELT") for n in (1, 2, 3)}
    cards = {"CTYPE1": "LINEAR", "CTYPE2": "LINEAR", "CTYPE3": "LAMBDA", "CRVAL3": 6500}
    path = write_fits(DATA, make_header(**removed, **cards, CD1_1=0.1, CD2_2=0.1, CD3_3=0.5))
    with pytest.warns(HeaderWarning) as caught:
        assert_recovered(path, LINE_WAVELENGTH)
        coordinates = read_cube(path).wcs.celestial.pixel_to_world([0, 10], [0, 0])
    assert "offsets in arcsec" in str(caught[0].message) and "Angstrom" in str(caught[1].message)
    assert coordinates[0].separation(coordinates[1]).arcsec == pytest.approx(1, rel=1e-4)


def test_iraf_logarithmic_axis_is_converted_to_wavelength():
    cards = {"CTYPE3": "LINEAR", "CUNIT3": None, "WAT3_001": "label=Wavelength units=angstroms"}
    path = write_fits(DATA, make_header(**cards, CRVAL3=3.8, CDELT3=1e-4, **{"DC-FLAG": 1}))
    with pytest.warns(HeaderWarning, match="read as in air"):
        axis = read_cube(path).spectral_axis
    assert u.allclose(axis, 10 ** (3.8 + 1e-4 * np.arange(48)) * u.AA)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2), (3, 2, 1, 0)])
@pytest.mark.parametrize(
    ("crval", "cdelt", "n_planes", "i_index"),
    [(1, 0, 1, 0), (1, 1, 4, 0), (4, -1, 4, 3), (0, 1, 2, 1)],
)
def test_stokes_i_is_selected_in_any_axis_order(order, crval, cdelt, n_planes, i_index):
    data = np.zeros((n_planes, *DATA.shape), "f4")
    data[i_index] = DATA
    header = make_header(CTYPE4="STOKES", CRVAL4=crval, CDELT4=cdelt, CRPIX4=1)
    assert_recovered(write_fits(*permute_axes(data, header, order)))


def test_non_stokes_fourth_axis_warns():
    with pytest.warns(HeaderWarning, match="'POL' has 5 planes"):
        assert_recovered(write_fits(np.stack([DATA] * 5), make_header(CTYPE4="POL")))


def test_large_scaled_file_is_transposed_to_standard_axis_order(monkeypatch):
    monkeypatch.setattr(open_cube, "MAX_EAGER_SCALED_VOXELS", 100)
    hdu = fits.PrimaryHDU(*permute_axes(DATA[None], make_header(CTYPE4="STOKES"), (2, 3, 0, 1)))
    hdu.scale("int16", bscale=2e-4)
    hdu.writeto("cube.fits")
    np.testing.assert_allclose(get_data(read_cube("cube.fits")), DATA, atol=2e-4)


def test_bmin_slightly_above_bmaj_is_accepted():
    header = make_header(BUNIT="Jy/beam", BMAJ=3e-3, BMIN=3.00001e-3, BPA=0.0)
    major = np.full(48, 10.8)
    beam_columns = {"BMAJ": major, "BMIN": major + 1e-5 * (np.arange(48) == 1), "BPA": 0 * major}
    records = np.rec.fromarrays(beam_columns.values(), names=list(beam_columns))
    table = fits.BinTableHDU(records, name="BEAMS")
    expected = 0.5 * NOISE_FREE_DATA.sum() * 4 * np.log(2) / (9 * np.pi) * u.Jy * KMS
    for cube in (
        read_cube(write_fits(DATA, header, name="one.fits")),
        SpectralCube.read("one.fits"),
        read_cube(write_fits(DATA, make_header(BUNIT="Jy/beam"), table)),
    ):
        assert u.isclose(cube.pmf(1).table["flux"][0], expected, rtol=1e-3)


def test_gildas_cube_matches_its_fits_copy():
    directory = Path(spectral_cube.__path__[0], "tests/data")
    actual, expected = (read_cube(directory / f"example_cube.{ext}") for ext in ("lmv", "fits"))
    np.testing.assert_allclose(get_data(actual), get_data(expected), atol=1e-8)
    assert u.allclose(actual.spectral_axis, expected.spectral_axis) and actual.unit == expected.unit
    assert u.isclose(actual.beam.sr, expected.beam.sr)
    assert u.isclose(actual.beam.pa, expected.beam.pa)
    assert list(actual.wcs.wcs.ctype) == list(expected.wcs.wcs.ctype)
    assert actual.wcs.wcs.restfrq == pytest.approx(expected.wcs.wcs.restfrq)


@pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")
def test_ambiguous_wcs_keywords_warn_or_raise_value_error():
    path = write_fits(DATA, make_header(CDELT1=None, CDELT2=None, CD1_1=-1e-3, CD2_2=1e-3))
    with pytest.warns(HeaderWarning, match="without CD3_3"):
        assert_recovered(path)
    with pytest.raises(ValueError, match=r"CDELT3 was ignored.*read_cube"):
        SpectralCube.read(path).pmf(1)
    with pytest.raises(ValueError, match="CDELT1 was ignored"):
        SpectralCube.read(write_fits(DATA, make_header(CD3_3=500), name="sky.fits")).pmf(1)
    path = write_fits(DATA, make_header(CUNIT3=None, CDELT3=0.5), name="slow.fits")
    for cube in (path, SpectralCube.read(path)):
        with pytest.warns(HeaderWarning, match="no CUNIT3"):
            pmf(cube, 1)
    assert_recovered(write_fits(DATA, make_header(CUNIT3=None), name="plain.fits"))


SIP_CARDS = {
    "CTYPE1": "RA---TAN-SIP",
    "CTYPE2": "DEC--TAN-SIP",
    "A_ORDER": 2,
    "B_ORDER": 2,
    "A_2_0": 1e-6,
}


@pytest.mark.parametrize(
    ("header", "expected_advice"),
    [
        (fits.Header(), "factorize"),
        (make_header(**SIP_CARDS), "Reproject"),
        (make_header(CTYPE1="RA---XYZ", CTYPE2="DEC--XYZ"), "Correct its header"),
        (make_header(CTYPE2="OFFSET"), "Correct"),
        (make_header(CDELT3=0), "Correct"),
        (make_header(CUNIT3="Jy"), "Correct its header"),
        (make_header(PC3_1=0.1), "Regrid"),
        (make_header(CTYPE3="WAVE-TAB", PS3_0="LOST", PS3_1="W"), "Correct its header"),
    ],
)
def test_unsupported_header_prints_one_line_error(header, expected_advice, capsys):
    assert main(["fit", write_fits(DATA, header)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_advice in line


def test_corrupt_file_prints_one_line_error(capsys):
    compressed = gzip.compress(Path(write_fits(DATA, make_header())).read_bytes())
    for filename, content in {
        "cut.fits.gz": compressed[:9000],
        "bad.fits.gz": compressed[:400] + bytes(300) + compressed[700:],
        "bad.zip": b"PK\x03\x04" + bytes(5000),
        "bad.lmv": bytes(5000),
    }.items():
        Path(filename).write_bytes(content)
        assert main(["fit", filename]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert filename in line


SIGMA = np.broadcast_to(np.linspace(0.02, 0.1, 12)[:, None], (12, 12, 12)).astype("f4")


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize(("extname", "power"), [("ERR", 1), ("VAR", 2), ("IVAR", -2)])
def test_noise_extension_is_transposed_like_its_cube(extname, power, has_header, order):
    data = make_line_data(SIGMA.shape, centre=6, width=1, noise=SIGMA)[0]
    errors, header = permute_axes(SIGMA**power, make_header(), order)
    extension = fits.ImageHDU(errors, header if has_header else None, extname)
    path = write_fits(*permute_axes(data, make_header(), order), extension)
    assert main(["fit", path, "--rank", "1", "--noise-hdu", extname, "-o", "fit.fits"]) == 0
    with warnings.catch_warnings(action="ignore"):  # 12 channels give a poor noise estimate
        results = [pmf(path, 1, noise=noise) for noise in (path, read_cube(path, extname))]
    for result in (PMFResult.read("fit.fits"), *results):
        np.testing.assert_allclose(get_data(result.noise.cube()), SIGMA, rtol=1e-5)


def test_noise_map_file_is_transposed_like_its_cube():
    data = make_line_data((48, 12, 12), noise=SIGMA[0])[0]
    fits.writeto("errors.fits", SIGMA[0].T)
    result = pmf(
        write_fits(*permute_axes(data, make_header(), (1, 0, 2))), 1, noise=Path("errors.fits")
    )
    np.testing.assert_allclose(result.noise.map.value, SIGMA[0], rtol=1e-6)


def test_noise_file_accepts_degenerate_axis_and_rejects_reversed_axis():
    cube, sigma = read_cube(write_fits(DATA, make_header())), np.full(DATA.shape, 0.002)
    noise_path = write_fits(sigma[:1], make_header(CTYPE3="STOKES", CUNIT3=None), name="a.fits")
    assert cube.pmf(1, noise=noise_path).rank == 1
    with pytest.raises(ValueError, match="is reversed"):
        cube.pmf(1, noise=write_fits(sigma, make_header(CDELT3=-500), name="b.fits"))


def test_masks_of_astropy_masked_arrays_are_applied():
    cube, is_masked = read_cube(write_fits(DATA, make_header())), np.eye(12, 14, dtype=bool)
    result = cube.pmf(1, noise=Masked(np.full((12, 14), 2.0) * u.mK, is_masked))
    np.testing.assert_array_equal(np.isnan(result.maps[0].value), is_masked)
    X = np.outer([1, 2, 3], [1.0, 2, 1, 4])
    assert factorize(Masked(X + 99 * (X == 6), X == 6), 1, 1).chi2 < 1e-12


def test_mutating_inputs_or_table_does_not_change_result():
    cube, sigma = read_cube(write_fits(DATA, make_header())), np.full(DATA.shape, 0.002)
    results = [cube.pmf(1, noise=noise) for noise in (sigma, SpectralCube(sigma, cube.wcs))]
    sigma *= 10
    cube.wcs.wcs.crval += 1
    for result in results:
        result.table["flux"][0] = 0 * u.K * KMS
        assert result.table["flux"][0].value == pytest.approx(0.5 * NOISE_FREE_DATA.sum(), rel=1e-3)
        np.testing.assert_allclose(get_data(result.noise.cube()), 0.002, rtol=1e-6)
        assert result.maps[0].wcs.wcs.crval[0] == 50


def test_noise_model_must_cover_all_fitted_pixels():
    cube = read_cube(write_fits(DATA, make_header()))
    Path("part.reg").write_text("image\ncircle(6,6,4)")
    sigma = np.where(np.eye(12, 14), np.nan, 0.002)
    for noise in (
        estimate_noise(cube, region="part.reg"),
        cube.pmf(1, noise=0.002, region="part.reg").noise,
    ):
        with pytest.raises(ValueError, match="lacks 123 of the pixels"):
            cube.pmf(1, noise=noise)
        assert cube.pmf(1, noise=noise, region="part.reg").rank == 1
    reference = cube.pmf(1, noise=sigma)
    assert cube.pmf(1, noise=reference.noise).chi2 == reference.chi2


@pytest.mark.parametrize(
    ("ctype", "unit"),
    [
        ("M/S", "m/s"),
        ("KM/S", "km/s"),
        ("km s-1", "km/s"),
        ("HZ", "Hz"),
        ("MHZ", "MHz"),
        ("GHz", "GHz"),
    ],
)
def test_spectral_ctype_that_is_a_unit_sets_axis_unit(ctype, unit):
    header = make_header(CTYPE3=ctype, CUNIT3=None, CRVAL3=2000.0, CDELT3=-6.5)
    axis = read_cube(write_fits(make_line_data()[0], header)).spectral_axis
    np.testing.assert_allclose(axis.to_value(unit), 2000 - 6.5 * np.arange(48))

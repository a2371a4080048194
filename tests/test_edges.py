"""Tests of the metadata in output files, and of the handling of ambiguous or invalid input."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import FK4, FK5, SkyCoord
from astropy.io import fits
from astropy.nddata import VarianceUncertainty
from astropy.table import QTable
from helpers import (
    C_KMS,
    KMS,
    draw_noise,
    get_data,
    make_gaussian,
    make_header,
    make_kelvin_cube,
    make_line_data,
    make_line_pair,
    make_line_pair_cube,
    write_fits,
)
from regions import Regions
from spectral_cube import SpectralCube

from spectral_pmf import PMFResult, estimate_noise, factorize, pmf, read_cube, scan_ranks
from spectral_pmf._cli import main
from spectral_pmf.exceptions import HeaderWarning

DATA, SIGNAL = make_line_data()
H_ALPHA_NAME = "H\N{GREEK SMALL LETTER ALPHA}"
BEAM_CARDS = {"BMAJ": 3e-3, "BMIN": 3e-3, "BPA": 0.0}


def fit_with_cards(**cards):
    return pmf(write_fits(DATA, make_header(**cards)), 1)


@pytest.fixture(scope="module")
def line_list_result():
    data = make_line_pair() + 2 + draw_noise((48, 14, 14))
    cube, lines = make_line_pair_cube(data, names=[H_ALPHA_NAME, "[N_II] & 5%"])
    result = cube.pmf(1, doppler=True, lines=lines)
    result.errors(replicates=2)
    return result


@pytest.mark.parametrize(
    ("system", "equinox", "frame"), [("FK4", 1950, FK4()), ("FK5", 1975, FK5(equinox="J1975"))]
)
def test_catalog_metadata_records_coordinate_frames(system, equinox, frame):
    fit_with_cards(RADESYS=system, EQUINOX=equinox, RESTFRQ=1e11).catalog().write("catalog.fits")
    table = QTable.read("catalog.fits")
    keys = "RADESYS", "EQUINOX", "SPECSYS", "SPECTYPE", "RESTFRQ"
    assert [table.meta[key] for key in keys] == [system, equinox, "LSRK", "VRAD", 1e11]
    expected = read_cube("cube.fits").wcs.celestial.pixel_to_world(table["x"], table["y"])
    assert SkyCoord(table["ra"], table["dec"], frame=frame).separation(expected).max() < 1 * u.mas


@pytest.mark.parametrize(
    ("prefix", "system", "names"),
    [
        ("G", "GALACTIC", ["l", "b"]),
        ("E", "ECLIPTIC", ["elon", "elat"]),
        ("S", "SUPERGALACTIC", ["sgl", "sgb"]),
    ],
)
def test_catalog_columns_match_celestial_frame(prefix, system, names):
    table = fit_with_cards(CTYPE1=f"{prefix}LON-TAN", CTYPE2=f"{prefix}LAT-TAN").catalog()
    assert table.meta["SKYFRAME"] == system and table.colnames[2:4] == names
    (reference,) = table[(table["x"] == 6) & (table["y"] == 5)]
    assert u.allclose([reference[name] for name in names], [50, 30] * u.deg)


@pytest.mark.parametrize("unit", ["Jy/beam", "mJy/beam", "Jy/pixel"])
def test_written_headers_have_valid_units_and_values(unit):
    result = fit_with_cards(BUNIT=unit, **BEAM_CARDS)
    result.errors(replicates=2)
    result.write("fit.fits")
    outputs = {
        "map.fits": result.intensity_maps[0][2:],
        "profile.fits": result.spectra[0],
        "model.fits": result.model(),
    }
    for filename, output in outputs.items():
        output.write(filename)
        bunit = fits.getval(filename, "BUNIT")
        assert bunit.endswith(unit) and u.Unit(bunit, format="fits") == output.unit
    assert fits.getval("fit.fits", "BUNIT", "INTENSITY") == f"km s-1 {unit}"
    result.integrated_spectrum().write("sum.fits")
    assert fits.getval("sum.fits", "W50") == pytest.approx(2.355 * 2.5 * 0.5, rel=0.02)
    with fits.open("fit.fits") as hdus:
        assert not [key for hdu in hdus for key, value in hdu.header.items() if value is None]


def test_rest_value_and_fill_value_are_written_at_full_precision():
    data = DATA.copy()
    data[:, :2] = fill_value = np.float32(-1.2345678e30)
    rest_value = 1e2 / 3 * u.GHz
    header = make_header(CTYPE3="FREQ", CUNIT3="Hz", CRVAL3=1e11 / 3, CDELT3=1e5)
    result = pmf(write_fits(data, header), 1, rest_value=rest_value)
    result.write("fit.fits")
    header = fits.getheader("fit.fits")
    assert (header["RESTVAL"], header["PADDING"]) == (rest_value.value, float(fill_value))
    assert PMFResult.read("fit.fits", "cube.fits").table["velocity"] == result.table["velocity"]


def test_non_ascii_line_name_is_written_in_all_table_formats(line_list_result):
    tables = (
        line_list_result.line_table,
        line_list_result.group_table,
        line_list_result.errors().line_table,
        line_list_result.catalog(),
    )
    for table in tables:
        for filename in ("t.fits", "t.ecsv", "t.tex"):
            table.write(filename, overwrite=True)
        assert r"H$\alpha$" in Path("t.tex").read_text() and r"\& 5\%" in Path("t.tex").read_text()
        loaded = QTable.read("t.fits")
        labels = loaded["line"] if "line" in loaded.colnames else loaded.colnames
        assert any(H_ALPHA_NAME in label.encode().decode("unicode_escape") for label in labels)
        assert H_ALPHA_NAME in Path("t.ecsv").read_text("utf-8")


def test_image_extensions_label_their_third_axis(line_list_result):
    line_list_result.write("fit.fits")
    with fits.open("fit.fits") as hdus:
        axis_types = {
            hdu.name: hdu.header.get("CTYPE3") for hdu in hdus if hdu.header["NAXIS"] == 3
        }
        assert hdus["LINEMAPS"].header["LINE2"] == "[N_II] & 5%"
        np.testing.assert_allclose(
            hdus["LINEMAPS"].data[1], line_list_result.line_maps["[N_II] & 5%"][0].value, rtol=1e-5
        )
    assert {axis_types[name] for name in ("LINEMAPS", "LMAPS", "ULMAPS", "ERR_LINEMAPS")} == {
        "LINE"
    }
    assert (
        axis_types["APERTURE"] == axis_types["MAPS"] == "FACTOR"
        and axis_types["BASEMAPS"] == "BASESPEC"
    )


@pytest.mark.parametrize("name", ["NOISE", "APERTURE", "BASESPEC", "LMAPS", "PATTERN", "KNOTS"])
def test_missing_extension_raises_os_error_with_its_name(line_list_result, name):
    line_list_result.write("fit.fits")
    with fits.open("fit.fits") as hdus:
        del hdus[name]
        hdus[0].header["NEXTEND"] -= 1
        hdus.writeto("less.fits")
    with pytest.raises(OSError, match=f"lacks {name},"):
        PMFResult.read("less.fits")


def test_lazy_arrays_are_written_to_compressed_files():
    result = pmf(write_fits(DATA, make_header()), 1, noise=np.full(DATA.shape, 0.002))
    result.write("fit.fits.gz")
    result.model().write("model.fits.gz")
    np.testing.assert_allclose(fits.getdata("fit.fits.gz", "NOISECUBE"), 0.002)
    np.testing.assert_allclose(fits.getdata("model.fits.gz"), SIGNAL, atol=0.01)


def test_bunit_distinguishes_milli_and_mega_prefixes():
    for bunit in ("mJy/sr", "MJy/sr", "mJy/beam", "MJy/beam"):
        assert read_cube(write_fits(DATA, make_header(BUNIT=bunit))).unit == u.Unit(bunit)
    with pytest.warns(HeaderWarning, match="If it is mJy"):
        assert read_cube(write_fits(DATA, make_header(BUNIT="mjy/sr"))).unit == u.MJy / u.sr


H_ALPHA_CARDS = {
    "CUNIT3": "Angstrom",
    "CRVAL3": 6562.80,
    "CRPIX3": 28.3,
    "CDELT3": 1.25,
}  # air wavelengths


def test_nonstandard_wavelength_ctype_warns_of_air_or_vacuum_assumption():
    path = write_fits(DATA, make_header(CTYPE3="LAMBDA", **H_ALPHA_CARDS))
    in_vacuum = (6564.61 * u.AA).to(u.THz, u.spectral())
    with pytest.warns(HeaderWarning, match="read as in air"):
        assert abs(pmf(path, 1, rest_value=in_vacuum).table["velocity"][0]) < 6 * KMS
        assert abs(pmf(path, 1, rest_value=6562.80 * u.AA).table["velocity"][0]) < 0.3 * KMS
        result = fit_with_cards(CTYPE3="LAMBDA", RESTWAV=6562.80e-10, **H_ALPHA_CARDS)
        assert abs(result.table["velocity"][0]) < 0.3 * KMS
    with warnings.catch_warnings(action="ignore"):
        cube = SpectralCube.read(write_fits(DATA, make_header(CTYPE3="WAVELENG", **H_ALPHA_CARDS)))
    with pytest.warns(HeaderWarning, match="read as vacuum"):
        cube.pmf(1)


def test_air_axis_converted_by_spectral_cube_warns_of_velocity_offset():
    cube = read_cube(write_fits(DATA, make_header(CTYPE3="AWAV", **H_ALPHA_CARDS)))
    with warnings.catch_warnings(action="ignore"):
        cube = cube.with_spectral_unit(KMS, "optical", 6562.80 * u.AA)
    with pytest.warns(HeaderWarning, match="88 km/s too high"):
        assert cube.pmf(1).table["velocity"][0].value == pytest.approx(88, abs=1)


def make_redshifted_cube(redshift, rest_frequency):
    """Return a cube of a 230 GHz line at ``redshift``, with a rest-frame FWHM of 147 km/s."""
    frequency = 230e9 / (1 + redshift)
    axis = {
        "CRVAL3": frequency,
        "CRPIX3": 28.3,
        "CDELT3": frequency * 25 / C_KMS,
        "RESTFRQ": rest_frequency,
    }
    return read_cube(write_fits(DATA, make_header(CTYPE3="FREQ", CUNIT3="Hz", **axis)))


def test_redshift_is_applied_once():
    results = [make_redshifted_cube(0.05, 230e9).pmf(1, redshift=0.05)]
    with pytest.warns(HeaderWarning, match="observed one already"):
        results.append(make_redshifted_cube(0.05, 230e9 / 1.05).pmf(1, redshift=0.05))
    for result in results:
        assert abs(result.table["velocity"][0]) < 0.5 * KMS and not result.notes
        assert result.table["fwhm"][0].value == pytest.approx(2.355 * 2.5 * 25, rel=0.01)
    # At this redshift, the line is within the spectral axis whether RESTFRQ is rest or observed.
    assert "omit redshift=" in repr(make_redshifted_cube(1e-3, 230e9 / 1.001).pmf(1, redshift=1e-3))


def test_note_suggests_redshift_when_rest_value_is_far_from_axis():
    (note,) = make_redshifted_cube(0.05, 230e9).pmf(1).notes
    assert float(note.split("redshift=")[1].split(",")[0]) == pytest.approx(0.05, abs=1e-5)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("limits", "first", "last"),
    [("2.2km/s, 20.8km/s", 2, 21), ("2.3km/s, 20.7km/s", 2.5, 20.5), ("-9km/s, 19.9km/s", 0, 20)],
)
def test_crtf_range_selects_nearest_channels(limits, first, last, step):
    cube = read_cube(write_fits(DATA, make_header()))[::step]
    text = f"#CRTFv0\ncircle[[50deg, 30deg], 60arcsec], coord=J2000, range=[{limits}]\n"
    Path("r.crtf").write_text(text)
    for region in ("r.crtf", Regions.parse(text, format="crtf")):
        spectrum = estimate_noise(cube, region=region).spectrum
        selected = spectrum.spectral_axis[np.isfinite(spectrum.value)].value
        assert (selected.min(), selected.max()) == pytest.approx((first, last))


def test_subcube_uses_matching_slice_of_variance_extension():
    channel, y, x = np.indices(DATA.shape)
    sigma = 0.002 * (1 + channel / 200 + y / 90 + x / 70)
    variance_hdu = fits.ImageHDU((sigma**2).astype("f4"), name="STAT")
    path = write_fits(DATA, make_header(RESTFRQ=1e11), variance_hdu)
    cube = read_cube(path)
    subcubes = [
        (cube.spectral_slab(4 * KMS, 22 * KMS), np.s_[8:45]),
        (cube.with_spectral_unit(u.GHz)[5:, 2:11, 1:], np.s_[5:, 2:11, 1:]),
        (cube[:44][::-1], np.s_[43::-1]),
    ]
    for subcube, view in subcubes:
        actual = get_data(subcube.pmf(1, noise=path).noise.cube())
        np.testing.assert_allclose(actual, sigma[view], rtol=1e-5)
    misaligned = read_cube(
        write_fits(DATA[:40], make_header(CRVAL3=250, RESTFRQ=1e11), name="b.fits")
    )
    with pytest.raises(ValueError, match="noise has shape"):
        misaligned.pmf(1, noise=path)


def test_tabulated_sky_axes_raise_value_error():
    with pytest.raises(ValueError, match="factorize"):
        read_cube(write_fits(DATA, make_header(CTYPE1="RA---TAB", CTYPE2="DEC--TAB")))


@pytest.mark.filterwarnings("ignore::spectral_pmf.exceptions.NoiseWarning")
def test_variance_passed_as_sigma_raises_value_error():
    for doppler in (False, True):
        with pytest.raises(ValueError, match="variances"):
            make_kelvin_cube(1e-15 * DATA).pmf(1, noise=(2e-18) ** 2, doppler=doppler)
    with pytest.raises(ValueError, match="variances"):
        factorize(1e-15 * DATA[:, 0], (2e-18) ** 2, 1)
    with pytest.raises(ValueError, match="the unit K2"):
        make_kelvin_cube(DATA).pmf(1, noise=VarianceUncertainty(np.ones(DATA.shape), unit="K"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lines": {"a": [1 * u.GHz, 2 * u.GHz]}}, "positive strengths"),
        ({"lines": [[1 * u.GHz, 2 * u.GHz]]}, "lines must be"),
        ({"smoothing": 1e30}, "smoothing must be from"),
        ({"smoothing": 3 * u.rad}, "smoothing must be from"),
        ({"smoothing": 1e-30}, "smoothing must be from"),
        ({"rank": 40}, "at most 32"),
        ({"guess": np.arange(40) * KMS}, "at most 32"),
    ],
)
def test_invalid_doppler_options_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        make_kelvin_cube(DATA).pmf(doppler=True, **options)


def test_cli_accepts_negative_numbers_in_scientific_notation():
    make_redshifted_cube(-1e-5, 230e9)
    assert (
        main("fit cube.fits --rank 1 --redshift -1e-5 --range -4e2 4e2 km/s -o f.fits".split()) == 0
    )
    assert abs(PMFResult.read("f.fits").table["velocity"][0]) < 0.5 * KMS


def test_absorption_outputs_keep_sign_of_input_cube():
    shape = 64, 16, 16
    absorption = make_gaussian(10, 32, 3, (8, 8), 4, shape)
    data = 30 - absorption + draw_noise(shape)
    data[5, 3, 4] += 8
    path = write_fits(data.astype("f4"), make_header(CDELT3=1000))
    original = pmf(path, absorption=True)
    original.write("fit.fits")
    for result in (
        original,
        PMFResult.read("fit.fits", path),
        original.project(path),
        scan_ranks(path, absorption=True)[1],
    ):
        assert result.total_flux.value == pytest.approx(absorption.sum(), rel=0.05)
        assert get_data(result.baseline()).mean() == pytest.approx(30, abs=0.05)
        reconstructed = get_data(result.model()) + get_data(result.residual())
        np.testing.assert_allclose(reconstructed, data, atol=1e-4)
        assert result.outliers()["residual"].max() > 5
    assert not hasattr(SpectralCube, "__neg__")


def test_equivalent_width_is_flux_divided_by_continuum(line_list_result):
    table = line_list_result.line_table
    n_pixels = np.count_nonzero(line_list_result.intensity_maps[0].value)
    expected = table["flux"].value / (2 * n_pixels)
    np.testing.assert_allclose(table["equivalent_width"].value, expected, rtol=0.03)

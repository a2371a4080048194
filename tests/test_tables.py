"""Test the coordinates, reference frames, text cells and number formats of tables."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from astropy.table import QTable
from helpers import draw_noise, make_gaussian, make_header, make_line_pair, make_line_pair_cube
from regions import CirclePixelRegion, PixCoord
from spectral_cube import SpectralCube

from spectral_pmf import PMFResult

SHAPE = 48, 14, 40
FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
APERTURE = CirclePixelRegion(PixCoord(6, 7), 4)


def make_cube(data, **cards):
    return SpectralCube.read(fits.PrimaryHDU(data.astype("f4"), make_header(**cards)))


def make_two_sources(peaks=(12, 12)):
    sources = (make_gaussian(peak, 24, 2, (7, x), 2, SHAPE) for peak, x in zip(peaks, (6, 33)))
    return sum(sources) + draw_noise(SHAPE)


def fit_two_lines(names="ab", **cards):
    data = make_line_pair()
    cube, lines = make_line_pair_cube(data + draw_noise(data.shape), names=names, **cards)
    return cube.pmf(1, doppler=True, lines=lines)


def get_tables(result):
    errors = result.errors(replicates=3)
    tables = [result.table, result.sources, result.catalog(), result.table_in(APERTURE)]
    if "a" in getattr(result, "line_maps", {}):
        tables += [result.line_table, result.group_table, errors.line_table]
        tables.append(result.line_ratio("a", "b").table)
    return [*tables, errors.table]


@pytest.fixture(scope="module")
def line_result():
    return fit_two_lines(RADESYS="FK4", EQUINOX=1950.0)


@pytest.fixture(scope="module")
def source_result():
    return make_cube(make_two_sources()).pmf(doppler=True)


@pytest.mark.parametrize("reference_longitude", [-51.28, -1e-9, 0.0, 360.0])
def test_longitudes_are_in_0_to_360(reference_longitude):
    cube = make_cube(make_two_sources(), CRVAL1=reference_longitude)
    result = cube.pmf(doppler=True)
    for table in (result.sources, result.catalog()):
        assert ((table["ra"].value >= 0) & (table["ra"].value.round(6) < 360)).all()
        expected = cube.wcs.celestial.pixel_to_world(table["x"], table["y"])
        assert np.abs((expected.ra - table["ra"]).wrap_at("180d").deg).max() < 1e-6


@pytest.mark.parametrize(
    ("cards", "pixel_size"),
    [
        ({"CDELT2": 3e-3}, (3.6, 10.8)),
        ({"CDELT1": -3e-3}, (10.8, 3.6)),
        # Square in the header, but at latitude 60 degrees.
        ({"CTYPE1": "GLON-CAR", "CTYPE2": "GLAT-CAR", "CRVAL2": 0, "CRPIX2": -59986}, (1.8, 3.6)),
    ],
)
def test_size_and_position_error_use_pixel_shape(cards, pixel_size):
    channel, y, x = np.indices((32, 28, 40))
    model = 100 * np.exp(-(((channel - 16) / 2) ** 2 + ((y - 13) / 2) ** 2 + (x / 4 - 5) ** 2) / 2)
    (source,) = make_cube(model + draw_noise(model.shape), **cards).pmf(1, doppler=True).sources
    expected = FWHM_PER_SIGMA * np.hypot(*np.multiply(pixel_size, (4, 2))) / np.sqrt(2)
    assert source["size"].to_value("arcsec") == pytest.approx(expected, rel=0.02)
    expected = np.hypot(*np.multiply(pixel_size, (source["x_error"], source["y_error"])))
    assert source["position_error"].to_value("arcsec") == pytest.approx(expected, rel=1e-3)


def test_unresolved_source_has_positive_size_and_errors():
    for seed in range(4):
        data = make_gaussian(30, 24, 2, (7, 6), 0.1, SHAPE) + draw_noise(SHAPE, seed)
        (source,) = make_cube(data).pmf(1, doppler=True).sources
        pixel_fwhm = 3.6 * FWHM_PER_SIGMA / np.sqrt(12)
        assert 0.999 * pixel_fwhm < source["size"].value < 2 * 3.6
        assert 0 < source["size_error"].value < 2 * 3.6
        assert source["x_error"] > 0 and source["y_error"] > 0


@pytest.mark.filterwarnings("ignore::astropy.io.votable.exceptions.VOWarning")
@pytest.mark.parametrize(
    "table_format",
    ["fits", "votable", "ascii.ecsv", "ascii.ipac", "ascii.tab", "ascii.latex", "ascii.aastex"],
)
def test_every_written_table_records_reference_frames(line_result, table_format):
    for table in [*get_tables(line_result), line_result.outliers()]:
        meta = dict(table.meta)
        table.write("table", format=table_format, overwrite=True)
        content = Path("table").read_bytes()
        assert all(word in content for word in (b"FK4", b"1950", b"LSRK", b"VRAD"))
        assert table.meta == meta
        if len(table) and "tex" not in table_format:  # astropy cannot read LaTeX with units
            assert len(QTable.read("table", format=table_format)) == len(table)


@pytest.mark.parametrize("names", [("=1+1", "@SUM(A1)"), ("+1", " -1+1"), ("a;=1", "b\t=1")])
def test_line_names_are_not_spreadsheet_formulas(names):
    result = fit_two_lines(names)
    for table in (result.line_table, result.group_table, result.catalog()):
        table.write("table.csv", overwrite=True)
        for delimiter in ",;\t":
            rows = csv.reader(Path("table.csv").read_text().splitlines(), delimiter=delimiter)
            cells = [cell for row in rows for cell in row]
            assert not [cell for cell in cells if re.match(r"\s*([=+@]|-1\+)", cell)]
    assert list(result.line_table["line"]) == list(names)


@pytest.mark.parametrize("fixture_name", ["line_result", "source_result"])
def test_every_table_round_trips_through_result_file(fixture_name, request):
    result = request.getfixturevalue(fixture_name)
    expected_tables = get_tables(result)
    for _ in range(2):
        result.write("fit.fits", overwrite=True)
        result = PMFResult.read("fit.fits")
    for actual, expected in zip(get_tables(result), expected_tables, strict=True):
        assert actual.colnames == expected.colnames and actual.meta == expected.meta
        for name in actual.colnames:
            assert actual[name].unit == expected[name].unit
            if actual[name].dtype.kind == "f":
                np.testing.assert_allclose(actual[name], expected[name], rtol=1e-9)
            else:
                np.testing.assert_array_equal(actual[name], expected[name])


def test_aperture_may_exclude_a_source_with_voxel_noise():
    result = make_cube(make_two_sources()).pmf(doppler=True, noise=np.ones(SHAPE))
    table = result.table_in(APERTURE)
    outside, inside = table[np.argsort(table["flux"])]
    assert outside["flux"].value == outside["flux_error"].value == 0
    is_inside = APERTURE.contains(PixCoord(*np.indices(SHAPE[1:])[::-1]))
    expected = 0.5 * make_gaussian(12, 24, 2, (7, 6), 2, SHAPE)[:, is_inside].sum()
    assert abs(inside["flux"].value - expected) < 3 * inside["flux_error"].value


@pytest.mark.parametrize("scale", [1e-18, 1e6])
def test_formatted_column_has_common_exponent(scale):
    result = make_cube(scale * make_two_sources((12, 400))).pmf(doppler=True)
    assert len(set(re.findall(r"\de([-+]?\d+)", repr(result)))) == 1
    result.sources.write("sources.tex")
    text = Path("sources.tex").read_text()
    cells = re.findall(r"\(([\d.]+) \\pm ([\d.]+)\) \\times 10\^\{(-?\d+)\}", text)
    mantissas, errors, exponents = np.array(cells, float).T
    assert np.ptp(exponents) == 0 and 1 <= mantissas.max() < 10
    expected = result.sources["flux"].value / 10**exponents
    assert (np.abs(mantissas - expected) <= 0.05 * errors).all()
    assert not re.search(r"\de[-+]?\d", text)


def test_latex_keeps_error_columns_if_names_lists_them(source_result):
    table = source_result.errors(replicates=3).table["flux", "flux_error"]
    table.write("errors.tex", names=["Flux", "Error"])
    assert "Flux & Error" in Path("errors.tex").read_text()


def test_noise_free_source_has_zero_errors():
    (source,) = make_cube(make_gaussian(5, 24.3, 2, (7, 20), 3, SHAPE)).pmf(1, doppler=True).sources
    assert source["velocity_error"] == source["w50_error"] == 0 * u.km / u.s

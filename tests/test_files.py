"""Tests of result files: round trips, earlier format versions, and failed reads and writes."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from astropy import units as u
from astropy.io import fits
from astropy.wcs import WCS
from dask.callbacks import Callback
from helpers import KMS, get_data, make_cube_like, stack_values

from spectral_pmf import PMFResult, constraints, read_cube, simulate


def assert_attributes_equal(actual_owner, expected_owner, names):
    for name in names.split():
        actual, expected = getattr(actual_owner, name), getattr(expected_owner, name)
        if name == "table":
            assert actual.colnames == expected.colnames
            for column in actual.colnames:
                assert actual[column].unit == expected[column].unit
                np.testing.assert_allclose(
                    np.asarray(actual[column]), np.asarray(expected[column]), rtol=1e-11
                )
        else:
            np.testing.assert_array_equal(stack_values(actual), stack_values(expected))
            assert actual[0].unit == expected[0].unit


def check_round_trip(result, cube=None):
    """Write ``result``, assert that reading it restores its contents, and return the copy."""
    result.write("fit.fits", overwrite=True)
    loaded = PMFResult.read("fit.fits", cube=cube)
    assert_attributes_equal(loaded, result, "spectra maps table")
    np.testing.assert_allclose(
        stack_values(loaded.intensity_maps), stack_values(result.intensity_maps), rtol=1e-6
    )
    np.testing.assert_array_equal(loaded.chi2_map.value, result.chi2_map.value)
    np.testing.assert_allclose(
        get_data(loaded.noise.cube()), get_data(result.noise.cube()), rtol=1e-6
    )
    np.testing.assert_array_equal(get_data(loaded.model()), get_data(result.model()))
    assert u.allclose(
        loaded.spectra[0].spectral_axis,
        result.spectra[0].spectral_axis,
        atol=1e-8 * loaded.table["fwhm"].unit,
    )
    assert repr(loaded) == repr(result) and repr(loaded.noise) == repr(result.noise)
    return loaded


def test_constraints_errors_and_rotation_range_round_trip(small_scene):
    constraint_list = [
        constraints.ZeroSpectrum([1, 2], slice(80, 96)),
        constraints.ZeroMap(2, np.eye(18, 26, dtype=bool)),
        constraints.SmoothSpectrum(scale=3),
        constraints.PullSpectrum(1, small_scene.spectra[1], 0.5),
        constraints.FixedSpectrum(0),
    ]
    result = small_scene.cube.pmf(3).refit(constraint_list)
    errors = {method: result.errors(method, replicates=4) for method in ("noise", "bootstrap")}
    rotation_range = result.rotation_range()
    loaded = check_round_trip(result)
    for method in errors:
        assert_attributes_equal(
            loaded.errors(method), errors[method], "table spectra maps intensity_maps"
        )
    assert_attributes_equal(loaded.rotation_range(), rotation_range, "table lower upper")
    assert repr(loaded.constraints) == repr(result.constraints)
    with pytest.raises(ValueError, match="cube=cube"):
        loaded.residual()
    reloaded = check_round_trip(loaded, small_scene.cube)
    assert reloaded.refit(reloaded.constraints).chi2 == pytest.approx(result.chi2, rel=1e-4)


def test_doppler_fit_round_trips(doppler_result):
    np.testing.assert_allclose(
        stack_values(check_round_trip(doppler_result).velocity_maps),
        stack_values(doppler_result.velocity_maps),
    )


def test_masked_frequency_cube_with_unusual_header_round_trips():
    scene = simulate.survey((64, 12, 14), components=2, noise="voxel", blanks=0.02)
    frequency_cube = scene.cube.with_spectral_unit(u.GHz)
    cards = {
        "BUNIT": "Jy/beam",
        "BMAJ": 0.01,
        "BMIN": 0.008,
        "BPA": 20.0,
        "OBJECT": "it's $x$ / " + "y" * 90,
    }
    cube = make_cube_like(frequency_cube, RESTFRQ=None, RESTWAV=None, **cards).with_mask(
        np.indices((12, 14)).sum(0) > 3
    )
    for options in ({}, {"rest_value": 115.27 * u.GHz, "noise": scene.noise.value, "robust": True}):
        result = cube.pmf(2, **options)
        loaded = check_round_trip(result, cube)
        assert loaded.maps[0].beam == cube.beam
        np.testing.assert_array_equal(get_data(loaded.residual()), get_data(result.residual()))
    assert (
        pickle.loads(
            pickle.dumps(scene.cube.pmf(2, noise=make_cube_like(scene.cube, scene.noise.value)))
        ).rank
        == 2
    )


def test_result_file_is_standard_fits(small_scene, small_result):
    small_result.write("fit.fits.gz")
    with fits.open("fit.fits.gz") as hdus:
        hdus.verify("exception")
        assert hdus[0].header["PMFVERS"] == 3
        np.testing.assert_array_equal(hdus["MAPS"].data, stack_values(small_result.maps))
        sky = WCS(hdus["MAPS"].header).celestial.pixel_to_world(3, 4)
        assert sky.separation(small_scene.cube.wcs.celestial.pixel_to_world(3, 4)) < 1 * u.uas
        assert u.Unit(hdus["FACTORS"].columns["velocity"].unit) == KMS
    assert PMFResult.read("fit.fits.gz").chi2 == small_result.chi2


def test_failed_write_preserves_existing_file(small_result, monkeypatch):
    path = Path("fit.fits")
    path.write_text("previous")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        small_result.write(path)
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        small_result.write("missing/fit.fits")

    def write_partial_file(self, filename):
        Path(filename).write_text("partial")
        raise OSError("disk full")

    monkeypatch.setattr(fits.HDUList, "writeto", write_partial_file)
    with pytest.raises(OSError, match="disk full"):
        small_result.write(path, overwrite=True)
    assert path.read_text() == "previous" and list(Path().iterdir()) == [path]


def test_truncated_file_raises_os_error(small_result):
    small_result.write("fit.fits")
    contents = Path("fit.fits").read_bytes()
    for size in [*range(0, len(contents), 2880), 100, 7000, len(contents) - 2000]:
        Path("partial.fits").write_bytes(contents[:size])
        with pytest.raises(OSError, match="truncated"):
            PMFResult.read("partial.fits")


def test_read_rejects_invalid_file_or_mismatched_cube(small_scene, small_result):
    small_scene.cube.write("cube.fits")
    small_result.write("fit.fits")
    with pytest.raises(OSError, match="not a spectral_pmf result"):
        PMFResult.read("cube.fits")
    with pytest.raises(FileNotFoundError):
        PMFResult.read("missing.fits")
    for cube in (small_scene.cube[1:], small_scene.cube[::-1]):
        with pytest.raises(ValueError, match="as it was fitted"):
            PMFResult.read("fit.fits", cube)
    fits.setval("fit.fits", "PMFVERS", value=99)
    with pytest.raises(OSError, match="Upgrade"):
        PMFResult.read("fit.fits")


TESTS_DIR = Path(__file__).parent
FORMAT_1_DIR = TESTS_DIR / "format-1"


@pytest.mark.parametrize(
    "name", ["plain_with_errors", "robust_voxel_noise", "constrained", "doppler"]
)
def test_format_1_file_loads_all_stored_values(name):
    path = FORMAT_1_DIR / f"{name}.fits.gz"
    cube = read_cube(FORMAT_1_DIR / f"cube_{'moving' if name == 'doppler' else 'still'}.fits.gz")
    result = PMFResult.read(path, cube)
    with fits.open(path) as hdus:
        header, stored = hdus[0].header, {hdu.name: hdu.data for hdu in hdus}
        type_names = [hdu.header["KIND"] for hdu in hdus if hdu.name == "CONSTRAINT"]
    assert (
        header["PMFVERS"] == 1
        and [type(constraint).__name__ for constraint in result.constraints] == type_names
    )
    products = {"": result}
    for prefix, method in (("ERR_", "noise"), ("BOOT_", "bootstrap")):
        if f"{prefix}FACTORS" in stored:
            products[prefix] = result.errors(method)
    for prefix, product in products.items():
        for column in stored[f"{prefix}FACTORS"].names:
            np.testing.assert_allclose(
                np.asarray(product.table[column], float),
                stored[f"{prefix}FACTORS"][column],
                rtol=1e-5,
            )
        for key, attribute in {
            "SPECTRA": "spectra",
            "MAPS": "maps",
            "INTENSITY": "intensity_maps",
        }.items():
            np.testing.assert_allclose(
                stack_values(getattr(product, attribute)), stored[prefix + key], 1e-5
            )
    if "RANGE_FACTORS" in stored:
        rotation_range = result.rotation_range()
        np.testing.assert_allclose(stack_values(rotation_range.upper), stored["RANGE_SPECTRA"][1])
        for column in stored["RANGE_FACTORS"].names:
            np.testing.assert_allclose(
                np.asarray(rotation_range.table[column]), stored["RANGE_FACTORS"][column]
            )
    if result.doppler:
        np.testing.assert_allclose(
            stack_values(result.velocity_maps), stored["VELOCITY"], atol=1e-5
        )
    np.testing.assert_array_equal(result.noise.map.value, stored["NOISE"])
    chi2 = np.nansum((get_data(result.residual()) / get_data(result.noise.cube())) ** 2)
    assert result.chi2 == header["CHI2"] == pytest.approx(chi2, rel=1e-4)
    check_round_trip(result, cube)


IMAGE_ATTRIBUTES = {
    "SPECTRA": "spectra",
    "MAPS": "maps",
    "INTENSITY": "intensity_maps",
    "VELOCITY": "velocity_maps",
    "WIDTH": "width_maps",
    "OPACITY": "opacity_maps",
    "EXCITATION": "excitation_maps",
}


def assert_table_matches(table, stored):
    for name in stored.names:
        if name == "line":
            assert list(table[name]) == list(stored[name])
        else:
            np.testing.assert_allclose(np.asarray(table[name], float), stored[name], rtol=1e-5)


def assert_sources_match(sources, stored, has_opacity):
    for column in stored.names:
        actual, expected = np.asarray(sources[column]), stored[column]
        if not has_opacity or not column.startswith(("w50", "w20", "velocity_error")):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, err_msg=column)
        else:  # the stored line widths exclude the broadening by optical depth
            assert (actual >= (0 if "error" in column else expected * (1 - 1e-5))).all()


@pytest.mark.parametrize(
    ("version", "name", "cube_name", "has_errors"),
    [
        (2, "plain_baseline", "continuum", True),
        (2, "doppler_widths", "moving", True),
        (2, "doppler_projected", "moving", False),
        (2, "doppler_free", "moving", False),
        (2, "multiplet", "hyperfine", False),
        (2, "listed_lines", "optical", True),
        (3, "sources", "field", True),
        (3, "sources_projected", "field", False),
        (3, "plain_absorption", "absorption", True),
        (3, "opacity", "ammonia", True),
        (3, "listed_lines", "optical", True),
    ],
)
def test_format_2_or_3_file_loads_all_stored_values(version, name, cube_name, has_errors):
    directory = TESTS_DIR / f"format-{version}"
    path = directory / f"{name}.fits.gz"
    cube = read_cube(directory / f"cube_{cube_name}.fits.gz")
    result = PMFResult.read(path, cube)
    with fits.open(path) as hdus:
        header = hdus[0].header
        stored = {hdu.name: hdu.data for hdu in hdus}
    assert header["PMFVERS"] == version
    assert ("ERR_FACTORS" in stored) == has_errors
    products = {"": result, "ERR_": result.errors()} if has_errors else {"": result}
    for prefix, product in products.items():
        assert_table_matches(product.table, stored[f"{prefix}FACTORS"])
        for key, attribute in IMAGE_ATTRIBUTES.items():
            if prefix + key in stored:
                actual = stack_values(getattr(product, attribute))
                expected = np.where(np.isnan(stored[key]), np.nan, stored[prefix + key])
                np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
        if f"{prefix}LINEMAPS" in stored:
            actual = np.stack([stack_values(maps) for maps in product.line_maps.values()], axis=1)
            expected = stored[f"{prefix}LINEMAPS"]
            np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-5)
    if "SOURCES" in stored:
        assert_sources_match(result.sources, stored["SOURCES"], "OPACITY" in stored)
    if "LINES" in stored:
        assert_table_matches(result.line_table, stored["LINES"])
    if "RATIOS" in stored and version == 2:
        np.testing.assert_allclose(result.group_table["share"], stored["RATIOS"].ravel())
    if "RANGE_FACTORS" in stored:
        assert_table_matches(result.rotation_range().table, stored["RANGE_FACTORS"])
    if "BASESPEC" in stored:
        sign = -1 if header.get("ABSORB") else 1
        expected = sign * np.tensordot(stored["BASESPEC"].T, stored["BASEMAPS"], 1)
        np.testing.assert_allclose(get_data(result.baseline()), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(result.noise.map.value, stored["NOISE"])
    residual = get_data(cube) - get_data(result.model())
    np.testing.assert_allclose(get_data(result.residual()), residual, atol=1e-4)
    chi2 = np.nansum((residual / get_data(result.noise.cube())) ** 2)
    assert result.chi2 == header["CHI2"] == pytest.approx(chi2, rel=1e-4)
    check_round_trip(result, cube)


@pytest.mark.parametrize("filename", ["cube.fits", "cube.fits.gz"])
@pytest.mark.parametrize("method", ["model", "residual", "baseline", "denoised", "noise"])
def test_interrupted_write_preserves_output_directory(small_result, method, filename):
    cube = small_result.noise.cube() if method == "noise" else getattr(small_result, method)()
    path = Path(filename)

    def raise_interrupt(*_):
        assert not list(Path().glob("*/*.fits"))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Callback(pretask=raise_interrupt):
        cube.write(path)
    assert not list(Path().iterdir())
    path.write_text("previous")
    with pytest.raises(OSError, match="overwrite=True"):
        cube.write(path, format="fits")
    with pytest.raises(KeyboardInterrupt), Callback(pretask=raise_interrupt):
        cube.write(path, format="fits", overwrite=True)
    assert list(Path().iterdir()) == [path] and path.read_text() == "previous"
    cube.write(path, format="fits", overwrite=True)
    np.testing.assert_array_equal(fits.getdata(path), get_data(cube))


def test_format_1_misscaled_spectral_axis_is_corrected_on_read():
    """The file has the correct cube WCS, but its velocities are scaled by a constant factor."""
    expected = PMFResult.read(FORMAT_1_DIR / "plain_with_errors.fits.gz")
    with fits.open(FORMAT_1_DIR / "plain_with_errors.fits.gz") as hdus:
        header = hdus["CUBEWCS"].header
        header["PC3_3"], header["CDELT3"] = header["CDELT3"], 1.0
        hdus["CHANNELS"].data["axis"] *= 7
        for name in ("INTENSITY", "ERR_INTENSITY"):
            hdus[name].data *= 7
        for name in ("FACTORS", "ERR_FACTORS", "RANGE_FACTORS"):
            for column in hdus[name].data.names:
                if hdus[name].columns[column].unit:
                    hdus[name].data[column] *= 7
        hdus.writeto("misscaled.fits")
    actual = PMFResult.read("misscaled.fits")
    assert_attributes_equal(actual.errors(), expected.errors(), "table")
    assert_attributes_equal(actual.rotation_range(), expected.rotation_range(), "table")
    np.testing.assert_allclose(
        stack_values(actual.errors().intensity_maps),
        stack_values(expected.errors().intensity_maps),
        rtol=1e-5,
    )


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_file_without_detection_gets_one_from_its_cube(is_rewritten):
    path = FORMAT_1_DIR / "plain_with_errors.fits.gz"
    without_cube = PMFResult.read(path)
    if is_rewritten:
        without_cube.write(path := "version_3.fits")
    result = PMFResult.read(path, FORMAT_1_DIR / "cube_still.fits.gz")
    assert np.isnan(without_cube.flux_recovered)
    assert result.flux_recovered == pytest.approx(1, abs=0.05)
    assert_attributes_equal(result, without_cube, "table")
    assert_attributes_equal(result.errors(), without_cube.errors(), "table")
    assert result.notes == without_cube.notes
    np.testing.assert_array_equal(check_round_trip(result).signal_mask(), result.signal_mask())


@pytest.mark.parametrize(
    ("version", "cards", "fill_value"),
    [
        (1, {}, None),
        (1, {"ZEROBLNK": True}, 0),
        (1, {"FAINTMSK": True}, 0),
        (2, {"PADDING": "-0.0012345678901234567"}, -0.0012345678901234567),
        (3, {"FAINTMSK": True, "BLANKWT": 1 / 9}, 0),
        (3, {"FAINTMSK": True, "BLANKWT": 1.0}, None),
    ],
)
def test_upgrade_sets_fill_value(version, cards, fill_value):
    name = {1: "constrained", 2: "plain_baseline", 3: "plain_absorption"}[version]
    with fits.open(TESTS_DIR / f"format-{version}" / f"{name}.fits.gz") as hdus:
        hdus[0].header.update(cards)
        hdus.writeto("edited.fits")
    PMFResult.read("edited.fits").write("fit.fits")
    assert fits.getheader("fit.fits").get("PADDING") == fill_value


def test_format_2_line_flux_errors_are_derived_from_factor_table():
    """Version 2 has no ERR_LINES if the line list has a single transition."""
    path = TESTS_DIR / "format-2" / "multiplet.fits.gz"
    result = PMFResult.read(path)
    expected = result.errors(replicates=4).line_table["flux_error"]
    result.write("version_3.fits")
    with fits.open(path, lazy_load_hdus=False) as hdus, fits.open("version_3.fits") as current:
        hdus.extend(hdu for hdu in current if hdu.name[:4] == "ERR_" and hdu.name != "ERR_LINES")
        hdus.writeto("version_2.fits")
    assert u.allclose(PMFResult.read("version_2.fits").errors().line_table["flux_error"], expected)

"""Tests of the ``spectral-pmf`` command: options, output files, messages and exit codes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import QTable
from helpers import make_hdu_like

import spectral_pmf
from spectral_pmf import PMFResult
from spectral_pmf._cli import main


@pytest.fixture(autouse=True)
def write_cube_file(small_scene):
    variance = make_hdu_like(small_scene.cube, np.full(small_scene.cube.shape, 0.25**2), BUNIT="K2")
    fits.HDUList(
        [make_hdu_like(small_scene.cube), fits.ImageHDU(variance.data, variance.header, "STAT")]
    ).writeto("cube.fits")


def test_demo_does_not_overwrite_existing_files(capsys):
    Path("thumbprint.fits").write_text("mine")
    assert main(["demo"]) == 0
    assert "simulated likeness" in capsys.readouterr().out
    assert (
        PMFResult.read("thumbprint2.fits").rank == 4
        and Path("thumbprint.fits").read_text() == "mine"
    )
    assert [path.read_bytes()[1:4] for path in Path().glob("*.png")] == [b"PNG"] * 3


def test_fit_command_matches_python_api(small_scene, small_result, capsys):
    assert main("fit cube.fits --output fit.fits --errors --plot fit.svg".split()) == 0
    assert PMFResult.read("fit.fits").chi2 == pytest.approx(small_result.chi2)
    assert "velocity_error" in capsys.readouterr().out and "<svg" in Path("fit.svg").read_text()
    fits.writeto("errors.fits", np.full((18, 26), 0.25))
    for arguments, api_options in [
        (["--noise", "250 mK"], {"noise": 0.25}),
        (["--noise", "errors.fits"], {"noise": 0.25}),
        (["--noise-hdu", "STAT", "--hdu", "0"], {"noise": 0.25}),
        (["--line-free", "-10", "-6", "km/s"], {"line_free": slice(0, 19)}),
        (["--doppler"], {"doppler": True}),
        (
            "--doppler --lines free --fixed-widths".split(),
            {"doppler": True, "lines": "free", "widths": False},
        ),
    ]:
        assert main([*"fit cube.fits --rank 3 -o fit.fits --overwrite".split(), *arguments]) == 0
        assert PMFResult.read("fit.fits").chi2 == pytest.approx(
            small_scene.cube.pmf(3, **api_options).chi2, rel=1e-5
        )


def test_scan_command_prints_rank_and_warnings(capsys):
    assert main("scan cube.fits --compare --plot scan.png".split()) == 0
    assert "Recommended rank: 3" in capsys.readouterr().out and Path("scan.png").exists()
    assert main("scan cube.fits --noise 2".split()) == 0
    assert capsys.readouterr().err.startswith("spectral-pmf: warning: The data scatter")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit missing.fits", "No such file"),
        ("fit cut.fits", "truncated"),
        ("fit text.fits", "not a FITS file"),
        ("fit image.fits", "is a cube"),
        ("fit cube.fits --rank 0", "rank must be"),
        ("fit cube.fits --guess 8 29 x", "then their unit"),
        ("fit cube.fits --rank 3 --guess -1 1 km/s", "guess"),
        ("fit cube.fits --noise loud", "neither a file nor a sigma"),
        ("fit cube.fits -o image.fits", "--overwrite"),
        ("fit cube.fits -o cube.fits --overwrite", "is an input"),
        ("scan cube.fits --region text.fits", "region file"),
    ],
)
def test_invalid_input_prints_one_line_error(capsys, command, message):
    Path("cut.fits").write_bytes(Path("cube.fits").read_bytes()[:20000])
    Path("text.fits").write_text("hello")
    fits.writeto("image.fits", np.ones((3, 3)))
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("spectral-pmf: error: ") and message in line


def test_usage_error_and_interrupt_set_exit_codes(capsys, monkeypatch):
    with pytest.raises(SystemExit, match="2"):
        main("fit cube.fits --rest-value high".split())
    assert len(capsys.readouterr().err.splitlines()) == 1

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(spectral_pmf, "read_cube", raise_interrupt, raising=False)
    assert main(["fit", "cube.fits"]) == 130


def test_module_entry_point_prints_version():
    output = subprocess.check_output([sys.executable, "-m", "spectral_pmf", "--version"], text=True)
    assert output.strip() == spectral_pmf.__version__


@pytest.mark.parametrize("filename", ["sources.fits", "sources.ecsv"])
def test_fit_command_writes_sources_and_denoised_cube(filename, capsys):
    command = (
        f"fit cube.fits --doppler --rank 3 -o fit.fits --sources {filename} --denoised lines.fits"
    )
    assert main(command.split()) == 0
    result = PMFResult.read("fit.fits", "cube.fits")
    np.testing.assert_allclose(QTable.read(filename)["flux"], result.sources["flux"], rtol=1e-5)
    expected_sum = np.nansum(result.denoised().filled_data[:].value)
    assert np.nansum(fits.getdata("lines.fits")) == pytest.approx(expected_sum, rel=1e-3)
    assert main("fit cube.fits --sources other.ecsv".split()) != 0
    assert "--doppler" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("filename", "table_format"),
    [
        ("sources.FITS", "fits"),
        ("sources.fit", "fits"),
        ("sources.fits.gz", "fits"),
        ("sources.csv", "ascii.csv"),
        ("sources.tex", "ascii.latex"),
        ("sources.vot", "votable"),
        ("sources.txt", "ascii.ecsv"),
    ],
)
def test_suffix_selects_table_format(filename, table_format):
    assert main(f"fit cube.fits --doppler --rank 1 --sources {filename}".split()) == 0
    assert "w50" in QTable.read(filename, format=table_format).colnames


def test_overwrite_replaces_outputs_but_not_inputs_or_other_cubes(capsys):
    command = "fit cube.fits --rank 3 -o fit.fits --denoised lines.fits".split()
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 1, 0]
    Path("symbolic.fits").symlink_to("lines.fits")
    Path("hard.fits").hardlink_to("lines.fits")
    fits.writeto("errors.fits", np.full((18, 26), 0.25))
    Path("errors_link.fits").hardlink_to("errors.fits")
    contents = {path: path.read_bytes() for path in Path().iterdir()}
    capsys.readouterr()
    for arguments, message in [
        ("lines.fits --denoised lines.fits", "is an input"),
        ("lines.fits --denoised symbolic.fits", "is an input"),
        ("lines.fits --denoised hard.fits", "is an input"),
        ("cube.fits --project lines.fits other.fits --denoised lines.fits", "is an input"),
        ("cube.fits --noise errors.fits -o errors_link.fits", "is an input"),
        ("lines.fits --denoised cube.fits", "never replaced"),
    ]:
        assert main(f"fit {arguments} --overwrite".split()) == 1
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents


def test_range_option_also_slices_continuum_template(small_scene):
    continuum = 5 + np.sin(np.arange(96.0) ** 2)[:, None, None] + np.zeros(small_scene.cube.shape)
    make_hdu_like(small_scene.cube, continuum).writeto("stars.fits")
    make_hdu_like(small_scene.cube, small_scene.cube.hdu.data + 2 * continuum).writeto("both.fits")
    command = "fit both.fits --rank 3 --continuum stars.fits --range -9 9 km/s -o fit.fits"
    assert main(command.split()) == 0
    assert PMFResult.read("fit.fits").reduced_chi2 == pytest.approx(1, abs=0.1)

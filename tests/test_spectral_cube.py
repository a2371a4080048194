"""Test the workarounds for the behaviour of spectral-cube and regions, one per test."""

from pathlib import Path

import numpy as np
import pytest
import regions
from astropy import units as u
from astropy.io import fits
from helpers import KMS, get_data, make_cube_like, make_hdu_like
from spectral_cube import SpectralCube
from spectral_cube.masks import FunctionMask

from spectral_pmf import read_cube
from spectral_pmf._io import open_cube
from spectral_pmf._io.cube_reader import CubeReader

Y, X = np.indices((18, 26))


def make_disc(x, y, radius):
    return np.hypot(X - x, Y - y) < radius


def make_circle(x, y, radius, **meta):
    return regions.CirclePixelRegion(regions.PixCoord(x, y), radius, meta=regions.RegionMeta(meta))


def get_fitted_pixels(cube, region):
    return np.isfinite(cube.pmf(1, region=region).maps[0].value)


@pytest.mark.parametrize("use_dask", [False, True])
def test_masks_apply_regardless_of_fill_value(small_scene, use_dask):
    is_masked = np.random.default_rng(0).random(small_scene.cube.shape) < 0.03
    expected = (
        make_cube_like(small_scene.cube, np.where(is_masked, np.nan, get_data(small_scene.cube)))
        .pmf(3)
        .chi2
    )
    cube = SpectralCube.read(
        make_hdu_like(small_scene.cube, np.where(is_masked, 99, get_data(small_scene.cube))),
        use_dask=use_dask,
    )
    function_mask = FunctionMask(lambda data, wcs, view: data[view] < 50)
    for mask in (~is_masked, cube < 50 * u.K, function_mask):
        assert cube.with_mask(mask).with_fill_value(0).pmf(3).chi2 == pytest.approx(expected)


def test_lazy_mask_inherited_from_other_data_is_applied(small_scene):
    data = get_data(small_scene.cube)
    data[:, 3] = np.nan
    cube = make_cube_like(small_scene.cube, data)._new_cube_with(data=get_data(small_scene.cube))
    assert np.isnan(cube.pmf(1).maps[0].value[3]).all()


def test_dask_cube_is_read_directly_only_if_unmodified(small_scene, small_result):
    small_scene.cube.write("cube.fits")
    cube = SpectralCube.read("cube.fits", use_dask=True)
    assert not CubeReader(cube).is_expensive and CubeReader(cube * 2).is_expensive
    assert u.allclose((cube * 2).pmf(3).table["flux"], 2 * small_result.table["flux"], rtol=1e-4)
    assert cube[:, 2:].pmf(3).chi2 == pytest.approx(small_scene.cube[:, 2:].pmf(3).chi2)


def test_written_outputs_preserve_units(small_scene, small_result):
    small_result.spectra[0].write("spectrum.fits")
    small_result.intensity_maps[0].write("map.fits")
    small_result.residual().write("residual.fits")
    assert fits.getval("spectrum.fits", "CUNIT1") == "km s-1"
    assert u.Unit(fits.getval("map.fits", "BUNIT")) == u.K * KMS
    restored = SpectralCube.read("residual.fits")
    assert restored.unit == u.K
    assert restored.spectral_axis.unit == small_result.model().spectral_axis.unit == KMS
    assert u.allclose(restored.spectral_axis, small_scene.cube.spectral_axis, atol=1e-9 * KMS)
    np.testing.assert_array_equal(get_data(restored), get_data(small_result.residual()))


def test_compound_and_excluded_regions_select_expected_pixels(small_scene):
    outer, inner, corner = make_circle(9, 8, 6.5), make_circle(9, 8, 2.5), make_circle(24, 1, 4.5)
    excluded = make_circle(9, 8, 2.5, include=False)
    for region, expected in [
        (outer.to_sky(small_scene.cube.wcs.celestial), make_disc(9, 8, 6.5)),
        ([outer, corner], make_disc(9, 8, 6.5) | make_disc(24, 1, 4.5)),
        (regions.Regions([excluded, outer]), make_disc(9, 8, 6.5) & ~make_disc(9, 8, 2.5)),
        (excluded, ~make_disc(9, 8, 2.5)),
        (outer ^ inner, make_disc(9, 8, 6.5) & ~make_disc(9, 8, 2.5)),
        (outer & excluded, make_disc(9, 8, 6.5) & ~make_disc(9, 8, 2.5)),
        (excluded & outer, make_disc(9, 8, 6.5) & ~make_disc(9, 8, 2.5)),
        (
            (outer | corner).to_sky(small_scene.cube.wcs.celestial),
            make_disc(9, 8, 6.5) | make_disc(24, 1, 4.5),
        ),
    ]:
        np.testing.assert_array_equal(get_fitted_pixels(small_scene.cube, region), expected)


@pytest.mark.parametrize(
    "text",
    [
        "image\ncircle(13.5,9.5,6.2)\n-circle(13.5,9.5,2.2)\npoint(1,1)",
        "\ufeff# Region file format: DS9\r\n\r\nicrs\r\n"
        ' circle(52,31,62")\r\n-circle(52,31,22")\r\n',
        "#CRTFv0\ncircle[[52deg, 31deg], 62arcsec], coord=ICRS\n"
        "-circle[[52deg, 31deg], 22arcsec], coord=ICRS\n"
        "ann circle[[52deg, 31deg], 200arcsec], coord=ICRS",
    ],
)
def test_ds9_and_crtf_files_with_exclusion_select_annulus(small_scene, text):
    Path("region.txt").write_bytes(text.encode())
    np.testing.assert_array_equal(
        get_fitted_pixels(small_scene.cube, "region.txt"),
        make_disc(12.5, 8.5, 6.2) & ~make_disc(12.5, 8.5, 2.2),
    )


def test_crtf_range_selects_channels_and_conflicting_ranges_raise_value_error(small_scene):
    line = "circle[[52deg, 31deg], 62arcsec], coord=ICRS"
    Path("one.crtf").write_text(f"#CRTFv0\n{line}, range=[-6km/s, 0km/s]")
    noise = small_scene.cube.pmf(1, region=Path("one.crtf")).noise
    assert np.flatnonzero(np.isfinite(noise.spectrum.value)).tolist() == list(range(18, 49))
    Path("two.crtf").write_text(f"#CRTFv0\n{line}, range=[-6km/s, 0km/s]\n{line}")
    with pytest.raises(ValueError, match="different spectral ranges"):
        small_scene.cube.pmf(1, region="two.crtf")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image\ncircle(500,500,3)", "no pixel centre"),
        ('icrs\ncircle(232,-31,30")', "no pixel centre"),
        ("image\npoint(3,3)", "no shape with an area"),
        ("image\n-circle(10,10,99)", "leave no pixel"),
        ("image\ncircle(9,9,4)\ncirlce(3,3,2)", "cannot be read"),
    ],
)
def test_invalid_region_raises_error(small_scene, text, message):
    Path("bad.reg").write_text(text)
    with pytest.raises(ValueError, match=message):
        small_scene.cube.pmf(1, region="bad.reg")
    with pytest.raises(TypeError, match="with_mask"):
        small_scene.cube.pmf(1, region=make_disc(1, 1, 1))


def test_read_cube_repairs_units_and_finds_extension(small_scene, small_result):
    for cube, spelling in (
        (small_scene.cube, "KM/S"),
        (small_scene.cube.with_spectral_unit(u.Hz), "HZ"),
    ):
        hdu = make_hdu_like(cube, CUNIT3=spelling, BUNIT="K (Tmb)")
        fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(hdu.data, hdu.header, "SCI")]).writeto(
            "odd.fits", overwrite=True
        )
        for extension in (None, 1, "sci"):
            assert u.allclose(
                read_cube("odd.fits", extension).pmf(3).table["flux"],
                small_result.table["flux"],
                rtol=1e-5,
            )
    with pytest.raises(ValueError, match=r"Choose from: 1 \(SCI\)"):
        read_cube("odd.fits", 0)


def test_large_scaled_file_is_read_lazily(small_scene, monkeypatch):
    hdu = make_hdu_like(small_scene.cube)
    hdu.scale("int16", bscale=0.001, bzero=1)
    hdu.header["BLANK"], hdu.data[5, 5, 5] = -32768, -32768
    hdu.writeto("scaled.fits")
    eager = read_cube("scaled.fits")
    monkeypatch.setattr(open_cube, "MAX_EAGER_SCALED_VOXELS", 100)
    lazy = read_cube("scaled.fits")
    assert CubeReader(lazy).is_expensive and lazy.unit == u.K and np.isnan(get_data(lazy)[5, 5, 5])
    assert lazy.pmf(3, memory=1e5).chi2 == pytest.approx(eager.pmf(3).chi2, rel=1e-5)

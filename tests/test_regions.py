"""Test that region files select the same pixels and channels as in CASA and DS9."""

from pathlib import Path

import numpy as np
import pytest
import regions
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS
from helpers import C_KMS, make_header, write_fits

from spectral_pmf import estimate_noise, read_cube

Y, X = np.indices((40, 40))
BASE_CARDS = {"CRPIX1": 20.5, "CRPIX2": 20.5, "RESTFRQ": 115.271e9}


def get_selection(region, **cards):
    """Return the pixel mask and the channel indices that ``region`` selects."""
    if isinstance(region, str):
        Path("region.txt").write_text(region)
        region = "region.txt"
    data = np.random.default_rng(0).normal(size=(32, 40, 40)).astype("f4")
    noise = estimate_noise(
        read_cube(write_fits(data, make_header(**BASE_CARDS | cards))), region=region
    )
    return np.isfinite(noise.map.value), np.flatnonzero(np.isfinite(noise.spectrum.value))


def make_disc(x, y, radius):
    return np.hypot(X - x, Y - y) <= radius


def make_box(left, right, bottom, top):
    return (left <= X) & (right >= X) & (bottom <= Y) & (top >= Y)


def compute_rotated_offsets(angle):
    """Return the pixel offsets along and across position angle ``angle`` (deg); east is left."""
    east, north, angle = 19.5 - X, Y - 19.5, np.radians(angle)
    sine, cosine = np.sin(angle), np.cos(angle)
    return east * sine + north * cosine, east * cosine - north * sine


MAJOR_OFFSET, MINOR_OFFSET = compute_rotated_offsets(30)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("circle[[03:20:00.0, +30.00.00.0], 36arcsec]", make_disc(19.5, 19.5, 10)),
        (
            'circle [[3h20m00s, 30d00m00s], 36"] coord=ICRS, label="a=b, [c]"',
            make_disc(19.5, 19.5, 10),
        ),
        ("circle[[12pix, 15pix], 0.37arcmin]", make_disc(12, 15, 37 / 6)),
        ("global coord=J2000\ncircle[[50deg, 30deg], 7.2pix]", make_disc(19.5, 19.5, 7.2)),
        ("circle[[12pix, 15pix], 5pix]", make_disc(12, 15, 5)),
        ("centerbox [[10pix, 8pix], [9pix, 5pix]] coord=J2000", make_box(6, 14, 6, 10)),
        ("box[[20pix, 4pix], [20pix, 9pix]] # was coord=AZEL", make_box(20, 20, 4, 9)),
        ("annulus[[12pix, 15pix], [0pix, 5pix]], label='#1'", make_disc(12, 15, 5)),
        ("box[[20pix, 4pix], [10pix, 9pix]]", make_box(10, 20, 4, 9)),
        ("poly[[3pix, 3pix], [9pix, 3pix], [9pix, 7pix], [3pix, 7pix]]", make_box(3, 9, 3, 7)),
        (
            "annulus[[50deg, 30deg], [18arcsec, 36arcsec]]",
            make_disc(19.5, 19.5, 10) ^ make_disc(19.5, 19.5, 5),
        ),
        (
            "ellipse[[50deg, 30deg], [54arcsec, 18arcsec], 30deg]",
            np.hypot(MAJOR_OFFSET / 15, MINOR_OFFSET / 5) < 1,
        ),
        (
            "rotbox[[50deg, 30deg], [36arcsec, 108arcsec], 30deg]",
            (abs(MAJOR_OFFSET) < 15) & (abs(MINOR_OFFSET) < 5),
        ),
        (
            "circle[[20pix,20pix],12pix]\n-circle[[20pix,20pix],8pix]\n+circle[[20pix,20pix],3pix]",
            make_disc(20, 20, 12) ^ make_disc(20, 20, 8) ^ make_disc(20, 20, 3),
        ),
        (
            "-circle[[9pix,9pix],6pix]\ncircle[[9pix,9pix],2pix]",
            ~make_disc(9, 9, 6) | make_disc(9, 9, 2),
        ),
    ],
)
def test_crtf_shape_selects_expected_pixels(text, expected):
    np.testing.assert_array_equal(get_selection(f"#CRTFv0\n{text}")[0], expected)


def test_crtf_box_at_high_declination_selects_expected_pixels():
    wcs = WCS(make_header(**BASE_CARDS, CRVAL2=60)).celestial
    a, b = wcs.pixel_to_world([9.5, 29.5], [14.5, 24.5])
    text = f"#CRTFv0\nbox[[{a.ra.deg}deg, {a.dec.deg}deg], [{b.ra.deg}deg, {b.dec.deg}deg]]"
    np.testing.assert_array_equal(get_selection(text, CRVAL2=60)[0], make_box(10, 29, 15, 24))


@pytest.mark.parametrize(
    "text",
    [
        "galactic\nbox(50,1,0.0304,0.0044,0)",
        "#CRTFv0\nrotbox[[50deg,1deg],[0.0304deg,0.0044deg],0deg] coord=GALACTIC",
    ],
)
def test_position_angle_is_measured_in_region_frame(text):
    cards = {"CTYPE1": "GLON-TAN", "CTYPE2": "GLAT-TAN", "CRVAL1": 50, "CRVAL2": 1}
    np.testing.assert_array_equal(get_selection(text, **cards)[0], make_box(5, 34, 18, 21))
    centre = SkyCoord(50, 1, unit="deg", frame="galactic")
    cards = {"CRVAL1": centre.icrs.ra.deg, "CRVAL2": centre.icrs.dec.deg}
    y, x = np.nonzero(get_selection(text, **cards)[0])
    positions = WCS(make_header(**BASE_CARDS | cards)).celestial.pixel_to_world(x, y).galactic
    assert np.abs(positions.b.deg - 1).max() < 0.0022 < 0.014 < np.abs(positions.l.deg - 50).max()


def test_serialized_regions_select_same_pixels_as_original():
    pixel_region = regions.EllipsePixelRegion(regions.PixCoord(17.2, 21.4), 9.1, 21.3, 25 * u.deg)
    sky_region = pixel_region.to_sky(WCS(make_header(**BASE_CARDS)).celestial)
    for text in (
        pixel_region.serialize("crtf", coordsys="image"),
        sky_region.serialize("crtf"),
        pixel_region.serialize("ds9"),
        sky_region.serialize("ds9"),
    ):
        assert (get_selection(text)[0] ^ pixel_region.contains(regions.PixCoord(X, Y))).sum() <= 2


LINE_OFFSET = C_KMS * (1 - 115.269 / 115.271)  # km/s


@pytest.mark.parametrize(
    ("keywords", "first_channel", "last_channel"),
    [
        ("range=[2chan, 20chan]", 2, 20),
        ("range=[9km/s, 1000m/s], veltype=RADIO, frame=LSRK, corr=[I]", 2, 18),
        (
            "range=[1km/s, 9km/s], restfreq=115.269GHz",
            *np.rint(2 * LINE_OFFSET + np.array([2, 18])),
        ),
        ("range=[115.269GHz, 115.271GHz]", 0, round(2 * LINE_OFFSET)),
        ("range=[8km/s, 16km/s], frame=BARY", 3, 19),  # BARY - LSRK is 6.3 km/s at this position
    ],
)
def test_crtf_range_selects_expected_channels(keywords, first_channel, last_channel):
    channels = get_selection(f"#CRTFv0\ncircle[[20pix, 20pix], 9pix], {keywords}")[1]
    assert (channels[0], channels[-1]) == (first_channel, last_channel)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("circle[[03:20:00, 30:00:00], 9arcsec]", "as hours"),
        ("circle[[5pix, 5pix], 9]", "needs a unit"),
        ("circle[[5pix, 30deg], 9pix]", "mixes"),
        ("centerbox[[5pix, 5pix], [9pix, 9arcsec]]", "mix"),
        ("circle[[5deg, 5deg], 9pix], coord=AZEL", "coord=AZEL"),
        ("cirlce[[5pix, 5pix], 9pix]", "no shape"),
        ("circle[[5pix, 5pix], 9pix], range=[1km/s, 9km/s], frame=TOPO", "TOPOCENT"),
    ],
)
def test_ambiguous_or_unsupported_crtf_line_raises_value_error(line, message):
    with pytest.raises(ValueError, match=message):
        get_selection(f"#CRTFv0\n{line}")


@pytest.mark.parametrize(
    "cards",
    [
        {"CTYPE1": "GLON-CAR", "CTYPE2": "GLAT-CAR", "CRVAL2": 0, "CRPIX2": -59_980},
        {"CDELT2": 2e-3, "CROTA2": 30},
    ],
)
def test_sky_circle_on_non_square_pixels_selects_by_separation(cards):
    positions = WCS(make_header(**BASE_CARDS | cards)).celestial.pixel_to_world(X, Y)
    centre = SkyCoord(positions[18, 21].fk5)
    circle = regions.CircleSkyRegion(centre, 25 * u.arcsec)
    for region in (circle, circle.serialize("ds9"), circle.serialize("crtf", radunit="arcsec")):
        np.testing.assert_array_equal(
            get_selection(region, **cards)[0], positions.separation(centre) < 25 * u.arcsec
        )


@pytest.mark.parametrize(
    ("text", "cards", "expected"),
    [
        ("physical\ncircle(13,16,5.2)", {}, make_disc(12, 15, 5.2)),
        ("circle(13,16,5.2)", {}, make_disc(12, 15, 5.2)),
        (
            "physical;circle(126,32,10.4)",
            {"LTM1_1": 0.5, "LTM2_2": 0.5, "LTV1": -50},
            make_disc(12, 15, 5.2),
        ),
        (
            "image\ncircle(13,16,5.2) # text={no background; really}\n"
            "circle(30,30,4) # color=red background\n# vector(3,3,4,5) vector=1",
            {},
            make_disc(12, 15, 5.2),
        ),
        ("image\nbox(11,9,9,5) # my source; bright", {}, make_box(6, 14, 6, 10)),
        (
            "ecliptic; circle(50,30,0.01)",
            {"CTYPE1": "ELON-TAN", "CTYPE2": "ELAT-TAN"},
            make_disc(19.5, 19.5, 10),
        ),
        ('wcs; circle(50,30,36")', {}, make_disc(19.5, 19.5, 10)),
    ],
)
def test_ds9_frames_and_flags_select_expected_pixels(text, cards, expected):
    np.testing.assert_array_equal(get_selection(text, **cards)[0], expected)


def test_unparsable_ds9_shape_raises_value_error():
    with pytest.raises(ValueError, match="10i"):
        get_selection('fk5\ncircle(50,30,72")\n-circle(50,30,10i)')

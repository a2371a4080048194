"""Parsing of CASA region files (CRTF).

The parser of the regions package has no access to the cube. It therefore misreads the default
frame, mixed units and the corners of a box, and rejects channel ranges.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import regions
from astropy import units as u
from astropy.coordinates import Angle, SkyCoord

from ..._typing import Array
from ..grid import Grid
from ..spectral_axis import FRAME_ALIASES, KMS, select_nearest_range
from .shapes import Rasterizer, RegionMask, contains_points

EDGE_TOLERANCE_PIXELS = 1e-6  # CASA includes a pixel whose centre is on a shape's outline

# The (x, y) directions of the tolerance. They avoid the diagonals, along which an edge may run.
_CORNER_OFFSETS = np.array([[-1, -0.9], [1, -0.9], [1, 0.9], [-1, 0.9]])
_SHAPE_LINE = re.compile(r"([+-]?)\s*(ann\s+)?([a-z]+)\s*(\[[^=]*\])(.*)", re.IGNORECASE)
_KEY_VALUE = re.compile(r"""(\w+)\s*=\s*(\[[^\]]*\]|"[^"]*"|'[^']*'|[^,\s]+(?: *[kMG]?Hz)?)""")
# Matches a comment. Group 1 captures a label or a colour, in which # does not start a comment.
_COMMENT_PATTERN = re.compile(r"""(=\s*(?:"[^"]*"|'[^']*'|#))|#.*""")
_MARKER_SHAPES = ("line", "polyline", "vector", "text", "symbol")
_TOKEN_COUNTS = {"circle": 3, "annulus": 4, "ellipse": 5, "box": 4, "centerbox": 4, "rotbox": 5}
_SKY_FRAMES = {
    "J2000": "fk5",
    "B1950": "fk4",
    "ICRS": "icrs",
    "GALACTIC": "galactic",
    "SUPERGAL": "supergalactic",
    "ECLIPTIC": "barycentricmeanecliptic",
}
_VELOCITY_TYPES = {"RADIO": "VRAD", "OPTICAL": "VOPT", "Z": "VOPT", "BETA": "VELO", "TRUE": "VELO"}


def parse_crtf(text: str, rasterizer: Rasterizer) -> Iterator[RegionMask]:
    """Yield a mask for each shape in the CRTF file ``text``, except markers and annotations."""
    global_settings: dict[str, str] = {}
    for line in text.splitlines():
        line = _COMMENT_PATTERN.sub(r"\1", line).strip()
        if line.lower().startswith("global"):
            global_settings |= _parse_settings(line)
        elif line:
            try:
                yield from _parse_line(line, global_settings, rasterizer)
            except (ValueError, TypeError, u.UnitsError) as error:
                raise ValueError(f"in '{line}', {str(error).rstrip('.')}") from error


def _parse_settings(text: str) -> dict[str, str]:
    """Return the ``key=value`` pairs in ``text``, with lower-case keys and unquoted values."""
    return {key.lower(): value.strip("\"'") for key, value in _KEY_VALUE.findall(text)}


def _parse_line(
    line: str, defaults: dict[str, str], rasterizer: Rasterizer
) -> Iterator[RegionMask]:
    """Yield the mask of the shape on ``line``, or nothing if it is a marker or an annotation.

    ``defaults`` are the file's global settings, which those on ``line`` override.
    """
    match = _SHAPE_LINE.fullmatch(line)
    if match is None:
        raise ValueError("there is no shape of the form name[values]")
    sign, annotation, shape, arguments, settings_text = match.groups()
    shape = shape.lower()
    settings = defaults | _parse_settings(settings_text)
    if annotation or shape in _MARKER_SHAPES:
        return
    tokens = _split_tokens(arguments)
    is_polygon = shape == "poly" and len(tokens) in range(6, 10**6, 2)
    if len(tokens) != _TOKEN_COUNTS.get(shape) and not is_polygon:
        raise ValueError(f"CRTF has no shape '{shape}' with {len(tokens)} values")
    if settings.get("coord", "").upper() == "IMAGE":  # regions may write pixel values as "deg"
        tokens = [re.sub("deg$", "pix", token) for token in tokens[:4]] + tokens[4:]
    pixels = _compute_pixel_mask(shape, tokens, _get_frame(settings, rasterizer), rasterizer)
    channels = _compute_channel_mask(settings, rasterizer.grid) if "range" in settings else None
    yield RegionMask(pixels, sign != "-", channels)


def _split_tokens(text: str) -> list[str]:
    """Flatten the nested, bracketed list in ``text`` to its comma-separated values."""
    return re.sub(r"[\[\]\s]", "", text).split(",")


def _get_frame(settings: dict[str, str], rasterizer: Rasterizer) -> Any:
    """Return the astropy frame, or its name, for the ``coord`` setting; by default, the map's."""
    name = settings.get("coord", "IMAGE").upper()
    if name != "IMAGE" and name not in _SKY_FRAMES and name.lower() not in _SKY_FRAMES.values():
        raise ValueError(f"coord={name} is not one of {', '.join(_SKY_FRAMES)}")
    return rasterizer.frame if name == "IMAGE" else _SKY_FRAMES.get(name, name.lower())


def _compute_pixel_mask(shape: str, tokens: list[str], frame: Any, rasterizer: Rasterizer) -> Array:
    """Return the (rows, columns) mask of a CRTF shape.

    Parameters
    ----------
    shape : str
        The CRTF name of the shape, in lower case.
    tokens : list of str
        Its values, with units: the vertices, or the centre, sizes and position angle.
    frame : str or `~astropy.coordinates.BaseCoordinateFrame`
        The frame of the positions that are not in pixels.
    rasterizer : `Rasterizer`
        The pixels of the map.
    """
    wcs = rasterizer.grid.celestial
    if shape in ("box", "poly"):
        points = list(zip(tokens[::2], tokens[1::2]))
        if shape == "box":
            (x0, y0), (x1, y1) = points
            points = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
        vertices = np.array([_to_pixel(_parse_position(x, y, frame), wcs).xy for x, y in points])
        if shape == "box":  # widen a box of zero width, to include the pixels on its outline
            is_degenerate = vertices == np.mean(vertices, axis=0)
            vertices += 2 * EDGE_TOLERANCE_PIXELS * np.where(is_degenerate, _CORNER_OFFSETS, 0)
        region = regions.PolygonPixelRegion(regions.PixCoord(*np.transpose(vertices)))
    else:
        centre = _parse_position(tokens[0], tokens[1], frame)
        sizes = [_parse_quantity(token) for token in tokens[2:4]]
        angle = _parse_quantity(tokens[4]) if len(tokens) == 5 else 0 * u.deg
        if all(size.unit == u.pix for size in sizes):
            pixel_sizes = [size.value for size in sizes]
            region = _make_region(shape, _to_pixel(centre, wcs), pixel_sizes, angle)
        elif any(size.unit == u.pix for size in sizes):
            raise ValueError("the sizes mix pixels and angles")
        else:
            centre = centre if isinstance(centre, SkyCoord) else centre.to_sky(wcs)
            return rasterizer.compute_mask(_make_region(shape, centre, sizes, angle))
    offsets = EDGE_TOLERANCE_PIXELS * _CORNER_OFFSETS
    masks = [contains_points(region, rasterizer.x + dx, rasterizer.y + dy) for dx, dy in offsets]
    return np.any(masks, axis=0)


def _make_region(shape: str, centre: Any, sizes: list[Any], angle: u.Quantity) -> Any:
    """Return the regions object for a CRTF shape that has a centre.

    Parameters
    ----------
    shape : {"circle", "annulus", "ellipse", "centerbox", "rotbox"}
        The CRTF name of the shape.
    centre : `~astropy.coordinates.SkyCoord` or `regions.PixCoord`
        Its type selects a sky region or a pixel region.
    sizes : list
        The radius, the two radii, the semi-axes or the side lengths, as angles or in pixels.
    angle : `~astropy.units.Quantity`
        The rotation of a box, or the position angle of the first semi-axis of an ellipse.
    """
    suffix = "SkyRegion" if isinstance(centre, SkyCoord) else "PixelRegion"
    if shape == "ellipse":
        return getattr(regions, f"Ellipse{suffix}")(centre, 2 * sizes[1], 2 * sizes[0], angle)
    if shape.endswith("box"):
        return getattr(regions, f"Rectangle{suffix}")(centre, *sizes, angle)
    radii = sizes[1:] if shape == "annulus" and not sizes[0] > 0 else sizes
    prefix = "Circle" if len(radii) == 1 else "CircleAnnulus"
    return getattr(regions, prefix + suffix)(centre, *radii)


def _parse_position(x: str, y: str, frame: Any) -> Any:
    """Return the tokens ``x`` and ``y`` as a ``PixCoord``, or as a ``SkyCoord`` in ``frame``."""
    if x.endswith("pix") and y.endswith("pix"):
        return regions.PixCoord(float(x[:-3]), float(y[:-3]))
    if x.endswith("pix") or y.endswith("pix"):
        raise ValueError(f"the position [{x}, {y}] mixes pixels and angles")
    if ":" in y:
        raise ValueError(f"CASA would read the latitude {y} as hours; write it as dd.mm.ss")
    return SkyCoord(_parse_angle(x), _parse_angle(y), frame=frame)


def _to_pixel(position: Any, wcs: Any) -> Any:
    """Convert a ``SkyCoord`` ``position`` to pixels of ``wcs``; return a ``PixCoord`` unchanged."""
    return regions.PixCoord.from_sky(position, wcs) if isinstance(position, SkyCoord) else position


def _parse_angle(token: str) -> Angle:
    """Parse a coordinate: hh:mm:ss is in hours, dd.mm.ss in degrees, and other forms have units."""
    if ":" in token:
        return Angle(token, u.hourangle)
    return Angle(token.replace(".", ":", 2), u.deg) if token.count(".") > 1 else Angle(token)


def _parse_quantity(token: str) -> u.Quantity:
    """Parse the size or rotation ``token``, which must be in pixels or an angular unit."""
    quantity = u.Quantity(token.replace('"', "arcsec").replace("'", "arcmin"))
    if not quantity.unit.is_equivalent((u.deg, u.pix)):
        raise ValueError(f"{token} needs a unit: pix, arcsec, arcmin, deg or rad")
    return quantity


def _compute_channel_mask(settings: dict[str, str], grid: Grid) -> Array:
    """Return the (channels,) mask of the ``range`` in ``settings``, on the axis of ``grid``.

    The limits are channel indices, velocities, frequencies or wavelengths. The settings
    ``frame``, ``veltype`` and ``restfreq`` give their standard of rest, velocity convention and
    rest frequency, which default to the cube's.
    """
    tokens = _split_tokens(settings["range"])
    axis = grid.spectral
    if len(tokens) != 2:
        raise ValueError(f"range needs two limits; got {len(tokens)}")
    if all(re.search("(chan|channel|pix)$", token) for token in tokens):
        limits = [float(token.rstrip("chanelpix")) for token in tokens]
        return axis.require_channels(
            select_nearest_range(np.arange(axis.size), limits), "the range"
        )
    limits = u.Quantity([u.Quantity(token) for token in tokens])
    frame = settings.get("frame", "").upper()
    doppler_factor = grid.compute_doppler_factor(FRAME_ALIASES.get(frame, frame))
    if limits.unit.is_equivalent(KMS):
        restfreq = settings.get("restfreq")
        rest_hz = u.Quantity(restfreq).to_value(u.Hz) if restfreq is not None else None
        ctype = _VELOCITY_TYPES.get(settings.get("veltype", "").upper(), axis.convention or "VRAD")
        if not (axis.convention or rest_hz):
            raise ValueError("the cube has no rest frequency for a velocity range; add restfreq=")
        velocities = axis.as_type(ctype, rest_hz, doppler_factor)
        channels = select_nearest_range(velocities, limits.to_value(u.m / u.s))
    else:
        power = -1 if limits.unit.is_equivalent(u.m) else 1
        channels = select_nearest_range(
            axis.to_unit(limits.unit) * doppler_factor**power, limits.value
        )
    return axis.require_channels(channels, "the range")

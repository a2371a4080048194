"""Celestial coordinates, pixel scales and Doppler corrections at any position on a map.

The steps in a WCS describe the pixel scale only at its reference pixel.
"""

import numpy as np
from astropy import constants
from astropy import units as u
from astropy.coordinates import ICRS, LSRD, LSRK, SkyCoord
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_scales
from scipy.interpolate import make_interp_spline

from .._typing import Array
from .spectral_axis import KMS

# The astropy frame for each SPECSYS. HELIOCEN is treated as BARYCENT, because the Sun moves at less
# than 0.02 km/s relative to the barycentre.
_STANDARDS_OF_REST = {"BARYCENT": ICRS, "HELIOCEN": ICRS, "LSRK": LSRK, "LSRD": LSRD}
# The number of decimals of a coordinate in degrees, in printed tables.
COORDINATE_DECIMALS = 6


def move_reference_meridian(wcs: WCS, shape: tuple[int, int]) -> WCS:
    """Move the reference meridian of a cylindrical ``wcs`` to its map, in place; return ``wcs``.

    ``shape`` is (ny, nx). Cutouts of Galactic surveys keep the survey's reference meridian, and
    wcslib returns NaN more than 180 degrees from it. Only such a WCS is changed.
    """
    if wcs.wcs.ctype[0][-3:] not in ("CAR", "CEA", "MER"):
        return wcs
    matrix = wcs.pixel_scale_matrix[:2, :2]
    corners = np.array([[1, 1], shape[::-1]])
    longitudes = (corners - wcs.wcs.crpix[:2]) @ matrix[0]
    if np.abs(longitudes).max() > 180:
        # An oblique projection (CRVAL2 != 0) can be shifted only by multiples of 360 degrees.
        shift = longitudes.mean() if wcs.wcs.crval[1] == 0 else 360 * round(longitudes.mean() / 360)
        wcs.wcs.crpix[:2] += np.linalg.solve(matrix, [shift, 0])
        wcs.wcs.crval[0] = (wcs.wcs.crval[0] + shift) % 360
        wcs.wcs.set()
    return wcs


def get_coordinate_names(wcs: WCS) -> tuple[str, str]:
    """Return the column names of the longitude and latitude of ``wcs``, such as ("ra", "dec")."""
    names = {"GLON": ("l", "b"), "SLON": ("sgl", "sgb")}
    return names.get(wcs.wcs.lngtyp, (wcs.wcs.lngtyp.lower(), wcs.wcs.lattyp.lower()))


def compute_coordinates(wcs: WCS, x: Array | float, y: Array | float) -> dict[str, u.Quantity]:
    """Return the longitude and latitude of the zero-based pixels (``x``, ``y``), by column name.

    The longitude is in [0, 360) degrees, also after rounding to `COORDINATE_DECIMALS`.
    """
    longitude, latitude = wcs.all_pix2world(x, y, 0)
    longitude = longitude % 360  # wcslib returns longitudes with the sign of CRVAL1
    longitude = np.where(np.round(longitude, COORDINATE_DECIMALS) == 360, 0, longitude)
    return dict(zip(get_coordinate_names(wcs), [longitude, latitude] * u.deg))


def get_frame_cards(wcs: WCS) -> dict[str, str | float]:
    """Return the FITS cards that define the celestial coordinate frame of ``wcs``."""
    systems = {"RA": "EQUATORIAL", "GLON": "GALACTIC", "ELON": "ECLIPTIC", "SLON": "SUPERGALACTIC"}
    header = wcs.to_header()
    keys = ("RADESYS", "EQUINOX", "MJD-OBS")
    system = systems.get(wcs.wcs.lngtyp, f"{wcs.wcs.lngtyp}/{wcs.wcs.lattyp}")
    return {"SKYFRAME": system} | {key: header[key] for key in keys if key in header}


def _compute_jacobian(wcs: WCS, x: Array | float, y: Array | float) -> Array:
    """Return d(east, north) / d(x, y) in degrees per pixel, by central differences.

    The result has shape (..., 2, 2), where ``...`` is the shape of the pixel coordinates ``x`` and
    ``y``. Its rows are east and north, and its columns x and y. It is NaN outside the projection.
    """
    dx, dy = np.array([[0, 0.5, -0.5, 0, 0], [0, 0, 0, 0.5, -0.5]])
    lon, lat = np.radians(wcs.all_pix2world(np.add.outer(x, dx), np.add.outer(y, dy), 0))
    lon = lon - lon[..., :1]
    centre_lat = lat[..., :1]
    east = np.cos(lat) * np.sin(lon)
    north = np.sin(lat - centre_lat) + 2 * np.cos(lat) * np.sin(centre_lat) * np.sin(lon / 2) ** 2
    offsets = np.stack([east, north], axis=-2)
    return np.degrees(offsets[..., 1::2] - offsets[..., 2::2])


def compute_pixel_scale(wcs: WCS, x: float, y: float) -> Array:
    """Return the Jacobian d(east, north) / d(x, y) at a pixel, in degrees per pixel; shape (2, 2).

    If the pixel (``x``, ``y``) is outside the projection, the reference pixel's is returned.
    """
    matrix = _compute_jacobian(wcs, x, y)
    return matrix if np.isfinite(matrix).all() else wcs.pixel_scale_matrix


def compute_pixel_areas(wcs: WCS, shape: tuple[int, int]) -> Array:
    """Return the solid angle of each pixel in square degrees, with ``shape`` (ny, nx).

    The areas are computed at nodes about one degree apart, and interpolated bilinearly.
    """
    spans_deg = np.multiply(shape, proj_plane_pixel_scales(wcs)[::-1])
    node_counts = [int(min(span + 2, size + 1)) for size, span in zip(shape, spans_deg)]
    nodes = [np.linspace(0, max(size - 1, 1), count) for size, count in zip(shape, node_counts)]
    with np.errstate(invalid="ignore"):
        areas = np.abs(np.linalg.det(_compute_jacobian(wcs, *np.meshgrid(*nodes[::-1]))))
    # Maps that extend beyond the edge of the sky mostly have equal-area projections.
    areas[np.isnan(areas)] = abs(np.linalg.det(wcs.pixel_scale_matrix))
    for axis, size in enumerate(shape):
        areas = make_interp_spline(nodes[axis], areas, k=1, axis=axis)(np.arange(size))
    return areas


def compute_frame_factors(from_frame: str, to_frame: str, directions: SkyCoord) -> Array:
    """Return the factors that convert frequencies from one standard of rest to another.

    ``from_frame`` and ``to_frame`` are values of SPECSYS. The result has the shape of
    ``directions``, the lines of sight.
    """
    if not {from_frame, to_frame} <= _STANDARDS_OF_REST.keys():
        raise ValueError(
            f"Converting velocities from the {from_frame} frame to {to_frame} is not supported. "
            "Regrid one cube to the other's frame, for example with CASA's imreframe."
        )
    zeros = np.zeros(directions.shape)
    icrs = directions.icrs
    motion = {"pm_ra_cosdec": zeros * u.mas / u.yr, "pm_dec": zeros * u.mas / u.yr}
    source = ICRS(icrs.ra, icrs.dec, (zeros + 1) * u.kpc, radial_velocity=zeros * KMS, **motion)
    from_velocity = source.transform_to(_STANDARDS_OF_REST[from_frame]()).radial_velocity
    to_velocity = source.transform_to(_STANDARDS_OF_REST[to_frame]()).radial_velocity
    return np.exp(((from_velocity - to_velocity) / constants.c).to_value(u.one))

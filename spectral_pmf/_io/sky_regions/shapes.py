"""Rasterization of regions. A pixel belongs to a region if its centre is inside it."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import regions
from astropy import units as u
from astropy.coordinates import BarycentricMeanEcliptic, SkyCoord, angular_separation
from astropy.wcs import WCS
from astropy.wcs.utils import wcs_to_celestial_frame

from ..._typing import Array
from ..grid import Grid


class RegionMask(NamedTuple):
    """A rasterized region, with its include flag and spectral range."""

    pixels: Array  #: (rows, columns); True inside the shape, even if it is excluded
    include: bool  #: whether the shape is added to the selection, or subtracted from it
    channels: Array | None = None  #: (channels,); True in the spectral range, if there is one


def is_included(region: Any) -> bool:
    """Return the ``include`` flag of ``region``, which is True by default.

    A compound region inherits the flag of its first operand, to which alone it applies, so it
    counts as included.
    """
    # A compound region copies the flag of its first operand, to which alone the flag applies.
    operand = getattr(region, "region1", None)
    is_flag_inherited = operand is not None and not operand.meta.get("include", True)
    return is_flag_inherited or bool(region.meta.get("include", True))


def has_area(region: Any) -> bool:
    """Return whether ``region`` can select pixels: it is not a point, line, text or annotation."""
    is_marker = type(region).__name__.startswith(("Point", "Line", "Text"))
    return not is_marker and region.meta.get("type") != "ann"


class Rasterizer:
    """Converts regions to masks on the pixels of ``grid``.

    The attributes ``x`` and ``y`` are the zero-based pixel coordinates, with shapes (1, columns)
    and (rows, 1).
    """

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.y, self.x = np.indices(grid.shape[1:], sparse=True)

    @cached_property
    def frame(self) -> Any:
        """The celestial coordinate frame of the map."""
        if self.grid.celestial.wcs.lngtyp == "ELON":  # astropy would return an equatorial frame
            return BarycentricMeanEcliptic()
        return wcs_to_celestial_frame(self.grid.celestial)

    def compute_mask(self, region: Any) -> Array:
        """Return the (rows, columns) mask of the inside of ``region``, even if it is excluded."""
        if hasattr(region, "operator"):
            operands = region.region1, region.region2
            masks = (self.compute_mask(operand) == is_included(operand) for operand in operands)
            return region.operator(*masks)
        if isinstance(region, regions.PixelRegion):
            return contains_points(region, self.x, self.y)
        if hasattr(region, "center"):
            return self._compute_centred_mask(region)
        # In DS9 and CASA, the edges of a polygon are straight in pixel coordinates.
        polygon = region.to_pixel(self.grid.celestial)
        return contains_points(polygon, self.x, self.y) & np.isfinite(polygon.vertices.xy).all()

    @cached_property
    def _lon_lat(self) -> Array:
        """The (2, rows, columns) longitudes and latitudes of the pixel centres, in radians."""
        x, y = np.broadcast_arrays(self.x, self.y)
        return np.radians(self.grid.celestial.all_pix2world(x, y, 0))

    def _compute_centred_mask(self, region: Any) -> Array:
        """Return the (rows, columns) mask of a sky ``region`` that has a centre.

        The region and the nearby pixel centres are projected onto a zenithal equidistant (ARC)
        plane at that centre. regions would convert the shape to the map's pixel coordinates,
        assuming that the pixels are square on the sky.
        """
        # The region's angle refers to north in its own frame, so the coordinates in that frame
        # are treated as ICRS.
        region_frame = region.center.frame.replicate_without_data()
        centre = SkyCoord(region.center.spherical.lon, region.center.spherical.lat)
        plane = WCS(naxis=2)
        plane.wcs.ctype = ["RA---ARC", "DEC--ARC"]
        plane.wcs.crval = [centre.ra.deg, centre.dec.deg]
        plane.wcs.cdelt = np.array([-1, 1]) * u.arcsec.to(u.deg)
        projected_region = region.copy(center=centre).to_pixel(plane)
        max_radius = (np.hypot(*projected_region.bounding_box.shape) * u.arcsec).to_value(u.rad)
        origin = region.center.transform_to(self.frame).spherical
        mask = angular_separation(origin.lon.rad, origin.lat.rad, *self._lon_lat) < max_radius
        candidates = SkyCoord(*self._lon_lat[:, mask], unit=u.rad, frame=self.frame)
        positions = candidates.transform_to(region_frame).spherical
        if mask.any():
            x, y = plane.wcs_world2pix(positions.lon.deg, positions.lat.deg, 0)
            mask[mask] = contains_points(projected_region, x, y)
        return mask


def contains_points(region: Any, x: Array, y: Array) -> Array:
    """Return which of the points (``x``, ``y``), which broadcast, are in the pixel ``region``."""
    # regions would invert the result for an excluded region, so its metadata are dropped.
    shape = region.copy(meta=regions.RegionMeta())
    return shape.contains(regions.PixCoord(*np.broadcast_arrays(x, y)))

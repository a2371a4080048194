"""Maps on the sky: coordinate axes, beams, images and colour bars."""

from typing import Any

import numpy as np
from astropy import units as u
from astropy.nddata import block_reduce
from matplotlib.collections import EllipseCollection
from matplotlib.offsetbox import AnchoredOffsetbox, AuxTransformBox
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from .._io.grid import Grid
from .._io.sky_geometry import compute_pixel_scale
from .._typing import Array
from .common import BLANK_COLOR
from .framing import Box

# A map with more pixels than this along a side is averaged in blocks before it is drawn.
MAX_IMAGE_SIDE_PIXELS = 600
# The corresponding limit for a map that is drawn as dots.
MAX_DOTS_PER_SIDE = 36
# The space that each tick label needs, along the bottom and along the left side.
TICK_SPACING_INCHES = 0.65, 0.5
GALACTIC_LABELS = {"GLON": "Longitude $l$", "GLAT": "Latitude $b$"}


def configure_axes(axes: Any, grid: Grid, box: Box, inches: tuple, sides: str = "bl") -> None:
    """Set the limits, ticks and coordinate labels of a map.

    Parameters
    ----------
    axes : `~astropy.visualization.wcsaxes.WCSAxes`
        The axes of the map.
    grid : Grid
        The coordinates of the cube.
    box : Box
        The rows and columns to show.
    inches : tuple of float
        The width and height of ``axes``, which determine the number of ticks.
    sides : str
        The sides to label: "b" for the bottom, and "l" for the left.
    """
    y, x = box
    axes.set(xlim=(x.start - 0.5, x.stop - 0.5), ylim=(y.start - 0.5, y.stop - 0.5), aspect="equal")
    axes.set_facecolor(BLANK_COLOR)
    wcs = grid.celestial.wcs
    frames = {"FK4": f" (B{wcs.equinox:.0f})", "FK5": f" (J{wcs.equinox:.0f})", "ICRS": " (ICRS)"}
    frame = frames.get(wcs.radesys, "")
    labels = GALACTIC_LABELS | {"RA": f"RA{frame}", "DEC": f"Dec{frame}"}
    # On a rotated map, the longitude may vary mainly along the left side.
    scale = np.abs(compute_pixel_scale(grid.celestial, *grid.map_centre))
    pixel_axes = (0, 1) if scale[0, 0] >= scale[0, 1] else (1, 0)
    for coordinate, ctype, pixel_axis in zip(axes.coords, wcs.ctype, pixel_axes):
        name = ctype.split("-")[0]
        side = "bl"[pixel_axis] * ("bl"[pixel_axis] in sides)
        # Explicit positions avoid the slow automatic placement of WCSAxes.
        coordinate.set_ticklabel_position(side)
        coordinate.set_axislabel_position(side)
        coordinate.set_ticks_position("all")
        tick_count = int(np.clip(inches[pixel_axis] / TICK_SPACING_INCHES[pixel_axis], 2, 4))
        coordinate.set_ticks(number=tick_count, direction="in", color="0.5")
        coordinate.set_ticklabel(size="x-small", exclude_overlapping=True)
        coordinate.set_axislabel(labels.get(name, name), size="small", minpad=0.6)


def draw_beam(axes: Any, grid: Grid) -> None:
    """Draw the beam of ``grid``, if it has one, in the lower left corner of ``axes``.

    The ellipse is transformed to pixel coordinates, including any rotation, flip or anisotropy.
    """
    if grid.beam is None:
        return
    sine, cosine = np.sin(grid.beam.pa).value, np.cos(grid.beam.pa).value
    diameters = [size.to_value(u.deg) for size in (grid.beam.major, grid.beam.minor)]
    sky_axes = np.array([[sine, cosine], [cosine, -sine]]) * diameters
    pixel_axes = np.linalg.solve(compute_pixel_scale(grid.celestial, *grid.map_centre), sky_axes)
    ((x, _), (y, _)), (major, minor), _ = np.linalg.svd(pixel_axes)
    angle = np.degrees(np.arctan2(-x, y))
    box = AuxTransformBox(axes.transData)
    box.add_artist(Ellipse((0, 0), minor, major, angle=angle, facecolor="none", edgecolor="0.55"))
    axes.add_artist(AnchoredOffsetbox("lower left", child=box, frameon=False, borderpad=0.1))


def draw_image(axes: Any, image: Array, box: Box, **options: Any) -> Any:
    """Draw ``image[box]`` with the ``options`` of ``imshow``, and return the artist."""
    image, bin_size = _bin_image(image[box], MAX_IMAGE_SIDE_PIXELS)
    bottom, left = (side.start - 0.5 for side in box)
    extent = left, left + image.shape[1] * bin_size, bottom, bottom + image.shape[0] * bin_size
    return axes.imshow(image, origin="lower", extent=extent, interpolation="nearest", **options)


def draw_dots(axes: Any, image: Array, box: Box, color: str) -> None:
    """Draw the positive values of ``image[box]`` as dots with proportional diameters."""
    image, bin_size = _bin_image(image[box], MAX_DOTS_PER_SIDE)
    y, x = np.nonzero(image > 0)
    diameters = 0.95 * bin_size * image[y, x] / image[y, x].max(initial=1e-300)
    centres = np.column_stack([x, y]) * bin_size + (bin_size - 1) / 2 + [box[1].start, box[0].start]
    options = {"offsets": centres, "offset_transform": axes.transData, "facecolor": color}
    axes.add_collection(EllipseCollection(diameters, diameters, 0, units="xy", **options), False)
    axes.set_facecolor("white")


def add_colorbar(axes: Any, artist: Any, width: float) -> None:
    """Add a colour bar for the image ``artist`` beside ``axes``, which is ``width`` inches wide.

    An image that is entirely blank gets the text "Too faint" instead.
    """
    if not artist.get_array().count():
        axes.text(0.5, 0.5, "Too faint", ha="center", va="center", transform=axes.transAxes)
        return
    bar_axes = axes.inset_axes([1 + 0.05 / width, 0, 0.09 / width, 1])
    bar = axes.figure.colorbar(artist, cax=bar_axes, extend=get_extend(artist))
    bar.ax.tick_params(labelsize="x-small", pad=1.5, length=2.5)
    bar.ax.yaxis.get_offset_text().set(size="x-small", ha="left")
    bar.locator = MaxNLocator(5, steps=[1, 2, 2.5, 5])
    bar.formatter.set_useOffset(False)
    bar.formatter.set_powerlimits((-3, 5))


def get_extend(artist: Any) -> str:
    """Return the ``extend`` option of a colour bar: the limits that ``artist``'s data exceed."""
    values, (low, high) = artist.get_array(), artist.get_clim()
    return ("neither", "min", "max", "both")[int(values.min() < low) + 2 * int(values.max() > high)]


def _bin_image(image: Array, max_side: int) -> tuple[Array, int]:
    """Average ``image`` in square bins, ignoring NaN, so that no side exceeds ``max_side``.

    Returns
    -------
    image : ndarray
        The binned image.
    bin_size : int
        The side of a bin, in pixels.
    """
    bin_size = -(-max(image.shape) // max_side)
    if bin_size == 1:
        return image, 1
    padded = np.pad(image, [(0, -side % bin_size) for side in image.shape], constant_values=np.nan)
    counts = block_reduce(np.isfinite(padded), bin_size)
    return block_reduce(padded, bin_size, np.nansum) / np.where(counts, counts, np.nan), bin_size

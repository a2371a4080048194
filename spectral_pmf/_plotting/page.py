"""The layout of a figure that has spectra above rows of maps.

Positions are computed explicitly, in inches from the top left corner. Matplotlib's layout engines
are slow with WCSAxes, and leave gaps around maps that have a fixed aspect ratio.
"""

from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.figure import FigureBase

from .._io.grid import Grid
from . import common, sky
from .framing import Box

# The largest number of columns, for up to twelve maps and for more.
MAX_COLUMN_COUNTS = 4, 6
# The area of each map in square inches: for one map, for up to four, up to twelve, and more.
MAP_AREAS = 7.5, 4.6, 3.6, 2.2
# The longest side of a map, relative to the side of a square of that area.
MAX_SIDE_RATIO = 1.5
# The remaining constants are in inches.
LEFT_MARGIN = 1.05
RIGHT_MARGIN = 0.15
BOTTOM_MARGIN = 0.6
TITLE_HEIGHT = 0.4
SPECTRA_HEIGHT = 2.0
XLABEL_HEIGHT = 0.6  # below the spectra
CAPTION_HEIGHT = 0.3
HEADING_HEIGHT = 0.25
COLORBAR_WIDTH = 0.68  # beside each map
MAP_SPACING = 0.15  # between maps that have no colour bars
STRIP_HEIGHT = 0.42  # above a map, for its factor's profile
MIN_PAGE_WIDTH = 6.0
PANEL_SPACING = 0.15  # between two panels of spectra


class Page:
    """A figure with an area for spectra, above a grid of maps that are indexed row by row.

    Parameters
    ----------
    grid : Grid
        The coordinates of the cube.
    box : Box
        The rows and columns that each map shows.
    map_count : int
        The number of maps.
    title : str
        The figure's title, which may be empty.
    figure : `~matplotlib.figure.FigureBase`, optional
        The figure to draw in. By default, a new one.
    columns : int, optional
        The number of columns. By default, it is chosen from ``map_count``.
    colorbars, strips : bool
        Whether to reserve space for a colour bar beside each map, and for a profile above it.
    map_area : float, optional
        The area of each map, in square inches. By default, one of `MAP_AREAS`.
    """

    def __init__(
        self,
        grid: Grid,
        box: Box,
        map_count: int,
        title: str,
        figure: Any = None,
        *,
        columns: int | None = None,
        colorbars: bool = True,
        strips: bool = False,
        map_area: float | None = None,
    ) -> None:
        if not isinstance(figure, FigureBase | None):
            raise TypeError(f"figure must be a matplotlib figure, not a {type(figure).__name__}.")
        self.grid, self.box, self.map_count = grid, box, map_count
        rows = -(-map_count // (columns or MAX_COLUMN_COUNTS[map_count > 12]))
        self.columns = columns or -(-map_count // rows)
        size_class = np.searchsorted([1, 4, 12], map_count if columns is None else rows + 1)
        area = map_area or MAP_AREAS[size_class]
        shape = np.array([side.stop - side.start for side in box[::-1]], float)
        scale = min(np.sqrt(area / shape.prod()), MAX_SIDE_RATIO * np.sqrt(area) / shape.max())
        self.map_size = tuple(scale * shape)
        self.strip_height = STRIP_HEIGHT * strips
        spacing = COLORBAR_WIDTH if colorbars else MAP_SPACING
        self.cell_width = max(self.map_size[0] + spacing, 1.3)
        self.cell_height = self.map_size[1] + CAPTION_HEIGHT + self.strip_height
        maps_width = self.columns * self.cell_width
        self.width = max(LEFT_MARGIN + maps_width + RIGHT_MARGIN, MIN_PAGE_WIDTH)
        self.maps_left = LEFT_MARGIN + (self.width - LEFT_MARGIN - RIGHT_MARGIN - maps_width) / 2
        self.spectra_width = self.width - LEFT_MARGIN - RIGHT_MARGIN - 0.25
        self.spectra_top = TITLE_HEIGHT if title else 0.15
        self.maps_top = self.spectra_top + SPECTRA_HEIGHT + XLABEL_HEIGHT + HEADING_HEIGHT
        self.height = self.maps_top + rows * self.cell_height + BOTTOM_MARGIN
        self.figure = figure or plt.figure(figsize=(self.width, self.height), layout="none")
        if title:
            self.figure.suptitle(title, y=1 - 0.1 / self.height, parse_math=False, usetex=False)

    def add_spectrum_panel(self) -> Any:
        """Add and return labelled axes that fill the area for spectra."""
        axes = self._add_axes(LEFT_MARGIN, self.spectra_top, self.spectra_width, SPECTRA_HEIGHT)
        return common.configure_panel(axes, self.grid)

    def add_panels(self, channel_counts: list[int], xlabel: str) -> list[Any]:
        """Divide the area for spectra into axes with a common ``xlabel``, and return them.

        Their widths are proportional to the square roots of ``channel_counts``.
        """
        total_width = self.spectra_width - PANEL_SPACING * (len(channel_counts) - 1)
        widths = total_width * np.sqrt(channel_counts) / np.sqrt(channel_counts).sum()
        lefts = LEFT_MARGIN + np.cumsum(widths + PANEL_SPACING) - widths - PANEL_SPACING
        centre, top = (self.width + LEFT_MARGIN - RIGHT_MARGIN - 0.25) / 2, self.spectra_top
        self._add_text(centre, top + SPECTRA_HEIGHT + 0.45, xlabel)
        return [self._add_axes(x, top, width, SPECTRA_HEIGHT) for x, width in zip(lefts, widths)]

    def add_heading(self, name: str, unit: Any, column: int | None = None) -> None:
        """Write ``name`` and ``unit`` above the maps of ``column``, or by default above all."""
        position = (self.columns - 1) / 2 if column is None else column
        x = self.maps_left + position * self.cell_width + self.map_size[0] / 2
        self._add_text(x, self.maps_top - 0.05, common.format_label(name, unit, wrap=False))

    def add_map(self, index: int, caption: str = "", color: str = "k") -> Any:
        """Add and return the WCSAxes of map ``index``, below a ``caption`` in ``color``.

        The first column and the last row have coordinate labels, and the first map has the beam.
        """
        left, top = self._locate_cell(index)
        wcs = self.grid.celestial
        axes = self._add_axes(left, top + self.strip_height, *self.map_size, projection=wcs)
        sides = "l" * (index % self.columns == 0) + "b" * (index + self.columns >= self.map_count)
        sky.configure_axes(axes, self.grid, self.box, self.map_size, sides)
        self._add_text(left + self.map_size[0] / 2, top - 0.07, caption, color=color, size="small")
        if index == 0:
            sky.draw_beam(axes, self.grid)
        return axes

    def add_strip(self, index: int) -> Any:
        """Add and return frameless axes above map ``index``, for its factor's profile."""
        axes = self._add_axes(*self._locate_cell(index), self.map_size[0], self.strip_height - 0.04)
        axes.set_axis_off()
        return axes

    def _locate_cell(self, index: int) -> tuple[float, float]:
        """Return the left and top edges, in inches, of map ``index`` together with its strip."""
        row, column = divmod(index, self.columns)
        left = self.maps_left + column * self.cell_width
        return left, self.maps_top + row * self.cell_height + CAPTION_HEIGHT

    def _add_text(self, x: float, y: float, text: str, **style: Any) -> None:
        """Write ``text`` centred ``x`` inches from the left, on a baseline ``y`` from the top."""
        self.figure.text(x / self.width, 1 - y / self.height, text, ha="center", **style)

    def _add_axes(self, left: float, top: float, width: float, height: float, **kwargs: Any) -> Any:
        """Add and return axes with the given edges and size, in inches."""
        bounds = np.array([left, self.height - top - height, width, height])
        return self.figure.add_axes(bounds / np.tile([self.width, self.height], 2), **kwargs)

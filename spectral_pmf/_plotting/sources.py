"""The figure of a Doppler fit: its sources' integrated spectra, outlines and components."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import binary_dilation, gaussian_filter

from .._numerics.footprint import find_bounding_box
from .._products import field_maps, moments
from .._products.cube_fit import CubeFit
from .._products.sources import get_source_factors
from .._products.statistics import label_sources
from .._typing import Array
from . import common, maps
from .factors import PlotOptions, plot_factors, select_maps
from .framing import find_map_box
from .page import Page
from .panels import draw_integrated_spectra

# At most this many components get a row of maps each. Of more, only the sum is shown.
MAX_COMPONENT_ROWS = 6
# The area of each map, in square inches, if it shows more sources than that.
LARGE_MAP_AREA = 13.0
# The contour level of a source's outline, as a fraction of its peak.
OUTLINE_PEAK_FRACTION = 0.2


class Content(NamedTuple):
    """The factors that each part of the figure shows."""

    groups: dict[int, list[int]]  #: the factors of each integrated spectrum, by its label
    summed_factors: list[int]  #: the factors whose sum is the first row of maps; may be empty
    row_factors: list[int]  #: the factors that have a row of maps each
    caption: str = ""  #: the caption of the row of the sum
    has_outlines: bool = False  #: whether the groups are sources, which are outlined on the sum


def plot_fit(
    fit: CubeFit, as_dots: bool, source: Any, factors: list[int] | None, options: PlotOptions
) -> Figure:
    """Plot one ``source`` of ``fit``, some ``factors``, or everything if both are None.

    A plain fit, or any fit with ``as_dots``, is drawn by `plot_factors`.
    """
    if source is not None:
        factors = get_source_factors(fit, source)
    if as_dots or not label_sources(fit):
        return plot_factors(fit, factors or list(range(fit.rank)), as_dots, options)
    return _plot_content(fit, _select_content(fit, source, factors), options)


def _select_content(fit: CubeFit, source: int | None, factors: list[int] | None) -> Content:
    """Return the content for ``factors`` (None for all), which are those of ``source`` if given."""
    columns = label_sources(fit)
    if factors is None:
        factors = list(range(fit.rank))
        groups = {i: get_source_factors(fit, i) for i in range(columns["source"].max() + 1)}
        rows = factors if 1 < fit.rank <= MAX_COMPONENT_ROWS else []
        caption = f"{len(groups)} source{'s' * (len(groups) > 1)}"
        return Content(groups, factors, rows, caption, has_outlines=True)
    if source is None:
        return Content({k: [k] for k in factors}, [], factors)
    distinct = [k for k in factors if columns["distinct"][k]]
    rows = sorted(sorted(distinct, key=lambda k: -fit.flux[k])[:MAX_COMPONENT_ROWS])
    return Content({k: [k] for k in rows}, factors, rows if factors[1:] else [], f"Source {source}")


def _plot_content(fit: CubeFit, content: Content, options: PlotOptions) -> Figure:
    """Plot the integrated spectra of ``content`` above its rows of intensity and field maps."""
    groups, summed_factors, row_factors, caption, has_outlines = content
    quantity, velocity_range, crop, title, figure = options
    factors = summed_factors or row_factors
    name, images = select_maps(fit, quantity)
    fields = field_maps.make_field_maps(fit)
    field_names = list(fields if row_factors or len(factors) == 1 else moments.MOMENT_NAMES)
    columns = 1 + len(field_names)
    map_count = columns * (len(row_factors) + bool(summed_factors))
    area = LARGE_MAP_AREA if len(groups) > MAX_COMPONENT_ROWS and not row_factors else None
    box = find_map_box(fit, crop, factors)
    page = Page(fit.grid, box, map_count, title, figure, columns=columns, map_area=area)
    draw_integrated_spectra(page, fit, factors, groups, velocity_range)
    maps.draw_headings(page, name, images[0].unit, field_names)

    def get_fields(k: int) -> dict[str, Array]:
        return {field: fields[field][k].value for field in field_names}

    if summed_factors:
        total = np.sum([images[k].value for k in factors], 0)
        axes = page.add_map(0, caption)
        maps.draw_intensity(page, axes, total)
        mean_fields = (
            moments.compute_moment_maps(fit, factors)
            if len(factors) > 1
            else get_fields(factors[0])
        )
        maps.draw_fields(page, 1, mean_fields, total)
        for source, group in groups.items() if has_outlines else ():
            _draw_outline(axes, moments.sum_intensity_maps(fit, group), source, len(groups))
    for row, k in enumerate(row_factors, bool(summed_factors)):
        color = common.get_color(label_sources(fit)["source"][k] if has_outlines else k)
        axes = page.add_map(columns * row, f"Factor {common.format_factor_label(fit, k)}", color)
        maps.draw_intensity(page, axes, images[k].value)
        maps.draw_fields(page, columns * row + 1, get_fields(k), images[k].value)
    return page.figure


def _draw_outline(axes: Any, image: Array, source: int, source_count: int) -> None:
    """Draw a contour of the intensity ``image`` of ``source``, and its index at the peak.

    The index is in a smaller font if the map's ``source_count`` is large.
    """
    box = find_bounding_box(binary_dilation(image != 0) | ~image.any())
    smoothed = gaussian_filter(image[box], 0.7)
    y, x = (np.arange(side.start, side.stop) for side in box)
    if smoothed.max() > 0 and min(smoothed.shape) > 1:
        levels = [OUTLINE_PEAK_FRACTION * smoothed.max()]
        axes.contour(x, y, smoothed, levels, colors="w", linewidths=1.6)
        axes.contour(x, y, smoothed, levels, colors=common.get_color(source), linewidths=0.9)
    row, column = np.unravel_index(smoothed.argmax(), smoothed.shape)
    size = "small" if source_count <= MAX_COMPONENT_ROWS else "xx-small"
    common.draw_index(axes, source, float(x[column]), float(y[row]), size=size, clip_on=True)

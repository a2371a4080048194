"""A row of maps on a page: an intensity, followed by its velocity, width and other fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._typing import Array
from . import common, sky
from .page import Page

# The upper limit of an intensity's colour scale. It is below 100 to exclude single outliers.
INTENSITY_PERCENTILE = 99.9
# The limits of a velocity's colour scale.
VELOCITY_PERCENTILES = 0.1, 99.9
# The limits of any other field's colour scale.
FIELD_PERCENTILES = 1, 98
# A narrow colour scale would exaggerate the variation of a nearly constant field. A velocity's
# scale spans at least this fraction of the line width, and another field's this of its own value.
MIN_SCALE_FRACTION = 0.2
FIELD_LABELS = {"width": "FWHM", "opacity": "Optical depth", "excitation": "Excitation"}


def draw_headings(page: Page, name: str, unit: Any, fields: list[str], suffix: str = "") -> None:
    """Label the first column of ``page`` with ``name`` and ``unit``, and the others as ``fields``.

    ``suffix`` is appended to the label of each field.
    """
    page.add_heading(name, unit, 0 if fields else None)
    for column, field in enumerate(fields, 1):
        label = FIELD_LABELS.get(field) or common.get_axis_name(page.grid.axis_unit)
        page.add_heading(label + suffix, page.grid.get_field_unit(field), column)


def draw_map(page: Page, axes: Any, image: Array, **scale: Any) -> None:
    """Draw ``image`` in ``axes`` of ``page`` with a colour bar; ``scale`` goes to ``imshow``."""
    sky.add_colorbar(axes, sky.draw_image(axes, image, page.box, **scale), page.map_size[0])


def draw_intensity(page: Page, axes: Any, image: Array, vmax: float | None = None) -> None:
    """Draw the intensity ``image`` on a scale from zero to ``vmax``, by default a percentile."""
    vmax = vmax or np.percentile(np.nan_to_num(image[page.box]), INTENSITY_PERCENTILE)
    draw_map(page, axes, image, vmin=0, vmax=vmax if vmax > 0 else 1, cmap="magma")


def draw_fields(page: Page, start: int, images: Mapping[str, Array], intensity: Array) -> None:
    """Draw the field maps ``images`` in consecutive cells of ``page``, from index ``start``.

    The percentiles that limit the colour scales are weighted by the map ``intensity``. Otherwise
    the faint outskirts would set the scale, and the source would have a single colour.
    """
    weights = np.sqrt(np.nan_to_num(intensity[page.box]).clip(0)) + 1e-30
    for index, (name, image) in enumerate(images.items(), start):
        if name == "velocity":
            low, high = _compute_percentiles(image[page.box], weights, VELOCITY_PERCENTILES)
            reference = _compute_percentiles(images["width"][page.box], weights, (50, 50))[0]
            cmap = "RdYlBu_r" if page.grid.spectral.velocity_sign > 0 else "RdYlBu"
        else:
            low, high = _compute_percentiles(image[page.box], weights**2, FIELD_PERCENTILES)
            reference = max((low + high) / 2, float(name == "opacity"))
            cmap = "viridis"
        margin = max(MIN_SCALE_FRACTION * reference - (high - low), 0) / 2
        vmin = low - margin if name == "velocity" else max(low - margin, 0)
        draw_map(page, page.add_map(index), image, vmin=vmin, vmax=high + margin, cmap=cmap)


def _compute_percentiles(image: Array, weights: Array, percentiles: tuple[float, float]) -> Array:
    """Return two weighted ``percentiles`` of the finite pixels of ``image``; (0, 1) if none is."""
    finite = np.isfinite(image)
    if not finite.any():
        return np.array([0.0, 1.0])
    return np.percentile(image[finite], percentiles, weights=weights[finite], method="inverted_cdf")

"""Figures of errors and rotation ranges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from astropy.table import QTable
from matplotlib.figure import Figure

from .._measure.rotation_range import RotationRanges
from .._products.cube_fit import CubeFit
from . import common, maps
from .framing import find_factor_limits, find_map_box
from .page import Page

# A page has at most this many error maps. If there are more, it shows the brightest factors.
MAX_ERROR_MAPS = 24


def plot_errors(fit: CubeFit, errors: Any, fields: dict[str, Sequence[Any]], title: str) -> Figure:
    """Plot the spectra of ``fit`` with error bands, above the maps of their errors.

    Parameters
    ----------
    fit : CubeFit
        The fit.
    errors : `~spectral_pmf.FactorErrors`
        Its errors.
    fields : dict
        The error maps of each factor, by the name of the field; empty for a plain fit.
    title : str
        A description of the error estimate.
    """
    grid, is_stable = fit.grid, errors.table["stable"]
    columns = 1 + len(fields)
    factors = sorted(np.argsort(-fit.flux)[: MAX_ERROR_MAPS // columns].tolist())
    title = f"{grid.title}: " * bool(grid.title) + f"{title}, at 1 and 3 sigma"
    title += f"; the {len(factors)} brightest" * (len(factors) < fit.rank)
    box = find_map_box(fit)
    page = Page(grid, box, columns * len(factors), title, columns=columns if fields else None)
    panel = page.add_spectrum_panel()
    common.draw_profiles(panel, fit, factors, find_factor_limits(fit, factors))
    maps.draw_headings(page, "Intensity error", grid.intensity_unit, list(fields), " error")
    for row, k in enumerate(factors):
        color = common.get_color(k)
        for error in errors.spectra[k].value, 3 * errors.spectra[k].value:
            low, high = (fit.spectra[k] - error).clip(0), fit.spectra[k] + error
            common.fill_steps(panel, grid.axis, low, high, color=color, alpha=0.2)
        caption = common.format_factor_label(fit, k) + " (unstable)" * (not is_stable[k])
        for column, images in enumerate([errors.intensity_maps, *fields.values()]):
            axes = page.add_map(columns * row + column, caption * (column == 0), color)
            image = images[k].value
            vmax = np.percentile(image[image > 0], 98) if (image > 0).any() else 1
            maps.draw_map(page, axes, image, vmin=0, vmax=vmax)
    return page.figure


def plot_rotation_range(fit: CubeFit, ranges: RotationRanges, table: QTable, title: str) -> Figure:
    """Plot the spectral envelopes in ``ranges``, and the velocity and flux ranges in ``table``.

    ``table`` is `RotationRange.table`, and ``title`` is that of the panel of spectra.
    """
    grid, factors = fit.grid, list(range(fit.rank))
    figure = common.create_figure(10, 3.8, grid.title)
    panel, range_axes = figure.subplots(1, 2, width_ratios=[2, 1])
    common.configure_panel(panel, grid).set_title(title, fontsize="medium")
    common.configure_panel(range_axes, grid, "Share of the flux").margins(0.15)
    range_axes.set_title("Range of each factor", fontsize="medium")
    common.draw_profiles(panel, fit, factors, find_factor_limits(fit, factors))
    panel.set_ylim(top=max(panel.get_ylim()[1], 1.03 * ranges.spectra.max()))
    for k, row in enumerate(table):
        color = common.get_color(k)
        common.fill_steps(panel, grid.axis, *ranges.spectra[:, k], color=color, alpha=0.25)
        velocities = [row["velocity_min"].value, row["velocity_max"].value]
        fractions = row["flux_fraction_min"], row["flux_fraction_max"]
        range_axes.fill_between(velocities, *fractions, color=color, alpha=0.25, linewidth=2)
        point = row["velocity"].value, row["flux_fraction"]
        range_axes.plot(*point, "o", color=color, markersize=3)
        style = {"textcoords": "offset points", "color": color, "fontweight": "bold"}
        range_axes.annotate(str(k), point, (4, 4), **style)
    return figure

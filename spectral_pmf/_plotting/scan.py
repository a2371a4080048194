"""The figure of a rank scan: the scree plot, and the profiles at each rank."""

from typing import Any

import numpy as np
from astropy.table import QTable
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from .._io.grid import Grid
from .._nmf.singular_values import SingularSpectrum, fit_scree_line
from .._products.cube_fit import CubeFit
from . import common
from .framing import find_spectral_limits


def plot_scan(
    grid: Grid, spectrum: SingularSpectrum, fits: list[CubeFit], lineage: QTable | None
) -> Figure:
    """Plot the singular values, and beside them the profiles of each fit.

    Parameters
    ----------
    grid : Grid
        The coordinates of the cube.
    spectrum : SingularSpectrum
        The singular values of the data divided by the noise.
    fits : list of CubeFit
        The fits, in order of increasing rank. The last sets the spectral range.
    lineage : `~astropy.table.QTable` or None
        `RankScan.lineage` for those ranks; None if there are no fits.
    """
    figure = common.create_figure(11 if fits else 5.5, max(4.2, 1.1 * len(fits) + 0.8), grid.title)
    cells = figure.add_gridspec(max(len(fits), 1), 2 if fits else 1)
    _draw_singular_values(figure.add_subplot(cells[:, 0]), spectrum)
    if lineage is None:
        return figure
    color_indices: list[int] = []
    color_count = 0
    first_axes = None
    for row, fit in enumerate(fits):
        axes = figure.add_subplot(cells[row, 1], sharex=first_axes)
        common.configure_panel(axes, grid, f"Rank {fit.rank}")
        first_axes = first_axes or axes
        table = lineage[lineage["rank"] == fit.rank]
        parent_colors, color_indices = color_indices, [-1] * fit.rank
        # The brightest child of a factor inherits its colour.
        for k in np.argsort(-table["flux_fraction"]):
            parent = table["parent"][k]
            inherits = parent >= 0 and parent_colors[parent] not in color_indices
            color_indices[k] = parent_colors[parent] if inherits else color_count
            color_count += not inherits
            color = common.get_color(color_indices[k])
            linestyle = "--" if table["change"][k] == "splits" else "-"
            common.draw_steps(axes, grid.axis, fit.spectra[k], color, linestyle=linestyle)
        axes.set_xlim(find_spectral_limits(grid, fits[-1].segments[0].profiles))
        if row < len(fits) - 1:
            axes.set_xlabel("")
            axes.tick_params(labelbottom=False)
        if row == 0:
            label = common.format_label("Profiles", grid.unit, wrap=False)
            axes.set_title(f"{label}; dashed where one has split", fontsize="medium")
    return figure


def _draw_singular_values(axes: Any, spectrum: SingularSpectrum) -> None:
    """Draw the scree plot of ``spectrum``, with the scree line, the noise level and the threshold.

    The singular values up to its rank have filled markers.
    """
    line, count_above = fit_scree_line(spectrum)
    values = spectrum.values[: max(len(line), spectrum.rank + 5)]
    x = np.arange(1, len(values) + 1)
    axes.semilogy(x, values, "o", color="k", markerfacecolor="none", markersize=5)
    axes.plot(x[: spectrum.rank], values[: spectrum.rank], "o", color="k", markersize=5)
    label = f"Sloping line: {count_above} above"
    axes.plot(x[: len(line)], line, color=common.get_color(0), linewidth=1, label=label)
    style = {"color": common.get_color(3), "linewidth": 1}
    axes.axhline(spectrum.level.edge, linestyle=":", label="Level of this cube's noise", **style)
    axes.axhline(spectrum.threshold, label=f"Threshold: rank {spectrum.rank}", **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.5)))
    axes.set(xlabel="Number", ylabel="Singular value of data / noise")
    axes.legend(frameon=False, fontsize="small", loc="upper right")

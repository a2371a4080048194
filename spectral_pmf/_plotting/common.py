"""Colours, labels and spectrum panels that are common to all figures."""

from typing import Any

import numpy as np
from astropy import units as u
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from .._io.grid import Grid
from .._io.spectral_axis import KMS
from .._products.cube_fit import CubeFit
from .._typing import Array

# Okabe & Ito's palette, whose colours are distinguishable with colour vision deficiency.
PLOT_COLORS = "#0072B2 #009E73 #E69F00 #D55E00 #CC79A7 #56B4E9 #000000 #999933".split()
# The colour of blank pixels: a grey that is in none of the colour maps.
BLANK_COLOR = "0.82"
# A unit with more characters than this is written on a separate line of its label.
MAX_INLINE_UNIT_CHARACTERS = 14
# The fraction of a panel's data range that is added at the top, for the labels of the peaks.
TOP_MARGIN_FRACTION = 0.13


def get_color(index: int) -> str:
    """Return the colour of the factor or source ``index``; the palette repeats cyclically."""
    return PLOT_COLORS[index % len(PLOT_COLORS)]


def create_figure(width: float, height: float, title: str) -> Figure:
    """Create a figure of ``width`` by ``height`` inches, with ``title`` as literal text."""
    figure = plt.figure(figsize=(width, height), layout="constrained")
    if title:
        figure.suptitle(title, parse_math=False, usetex=False)
    return figure


def format_unit(unit: u.UnitBase) -> str:
    """Format ``unit`` as LaTeX, with the km/s of an integrated intensity as the last factor."""
    if u.km in unit.bases and unit != KMS and u.km not in (brightness_unit := unit / KMS).bases:
        return rf"{format_unit(brightness_unit)}$\,${format_unit(KMS)}"
    return f"{unit:latex_inline}".replace(r"1 \times 10", "10", 1)


def format_label(name: str, unit: u.UnitBase, wrap: bool = True) -> str:
    """Return the label "name (unit)"; with ``wrap``, a long unit is on a second line."""
    separator = "\n" if wrap and len(unit.to_string()) > MAX_INLINE_UNIT_CHARACTERS else " "
    return name if unit == u.one else f"{name}{separator}({format_unit(unit)})"


def get_axis_name(unit: u.UnitBase) -> str:
    """Return the name of a spectral axis in ``unit``, such as "Velocity" or "Wavelength"."""
    name = "velocity" if unit.is_equivalent(KMS) else str(unit.physical_type)
    return name.replace("length", "wavelength").capitalize()


def format_factor_label(fit: CubeFit, k: int) -> str:
    """Return the label "index: velocity" of factor ``k`` of ``fit``."""
    velocity = f"{fit.measures.velocity[k]:.{fit.grid.axis_decimals}f}"
    return f"{k}: {velocity.replace('-', '\N{MINUS SIGN}')} {format_unit(fit.grid.axis_unit)}"


def configure_panel(axes: Any, grid: Grid, ylabel: str | None = None, level: float = 0) -> Any:
    """Label ``axes`` for spectra on ``grid``, draw a line at y = ``level``, and return ``axes``.

    ``ylabel`` defaults to the intensity, in the cube's unit.
    """
    axes.axhline(level, color="0.7", linewidth=0.6, zorder=0)
    axes.set_xlabel(format_label(get_axis_name(grid.axis_unit), grid.axis_unit))
    axes.set_ylabel(format_label("Intensity", grid.unit) if ylabel is None else ylabel)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.margins(x=0)
    return axes


def draw_steps(axes: Any, x: Array, y: Array, color: str, width: float = 1.1, **style: Any) -> None:
    """Draw the spectrum ``y`` as steps centred on ``x``, with a line of ``width`` points."""
    axes.step(x, y, where="mid", color=color, linewidth=width, **style)


def fill_steps(axes: Any, x: Array, *limits: Array, color: str, alpha: float | None = None) -> None:
    """Shade between two spectra ``limits``, or between one and zero, in steps centred on ``x``."""
    axes.fill_between(x, *limits, step="mid", color=color, alpha=alpha, linewidth=0)


def draw_profiles(axes: Any, fit: CubeFit, factors: list[int], limits: tuple[float, float]) -> None:
    """Draw the spectra of ``factors`` between the ``limits`` of the spectral axis.

    Each has its index above its peak, because a legend would cover the spectra.
    """
    axis, (low, high) = fit.grid.axis, limits
    is_visible = (axis >= low) & (axis <= high)
    top = fit.spectra[factors][:, is_visible].max() or 1
    positions: list[tuple[float, float]] = []  # of the labels, as fractions of the data range
    for k, spectrum in zip(factors, fit.spectra[factors]):
        draw_steps(axes, axis, spectrum, get_color(k))
        peak = np.where(is_visible, spectrum, -np.inf).argmax()
        x, y = (axis[peak] - low) / (high - low), spectrum[peak] / top + 0.02
        while any(abs(x - x0) < 0.02 and abs(y - y0) < 0.09 for x0, y0 in positions):
            x += 0.01
        positions.append((x, y))
        draw_index(axes, k, low + x * (high - low), y * top)
    axes.set(xlim=limits, ylim=(-0.04 * top, (1 + TOP_MARGIN_FRACTION) * top))


def draw_index(axes: Any, index: int, x: float, y: float, **options: Any) -> None:
    """Write ``index`` in its colour, with a white outline, above the data point (``x``, ``y``)."""
    outline = withStroke(linewidth=2.5, foreground="white")
    style = {"color": get_color(index), "ha": "center", "va": "bottom", "fontweight": "bold"}
    axes.text(x, y, str(index), path_effects=[outline], **style | options)

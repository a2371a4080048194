"""The figure of a plain fit: the profiles of its factors, and their maps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from .._products import apertures, lines
from .._products.cube_fit import CubeFit
from .._products.factors import make_denoised_maps, make_intensity_maps, make_weight_maps
from . import common, maps, sky
from .framing import Limits, find_factor_limits, find_map_box
from .page import Page

# More profiles than this are illegible in one panel, so each is drawn above its own map.
MAX_OVERLAID_PROFILES = 8


class PlotOptions(NamedTuple):
    """The options of `PMFResult.plot`, with the defaults of ``quantity`` and ``title`` applied."""

    quantity: str
    velocity_range: Any
    crop: Any
    title: str
    figure: Any


def plot_factors(fit: CubeFit, factors: list[int], as_dots: bool, options: PlotOptions) -> Figure:
    """Plot the profiles of ``factors`` above their maps, which are images unless ``as_dots``."""
    quantity, velocity_range, crop, title, figure = options
    limits, box = find_factor_limits(fit, factors, velocity_range), find_map_box(fit, crop)
    name, images = select_maps(fit, quantity)
    strips = len(factors) > MAX_OVERLAID_PROFILES
    page = Page(fit.grid, box, len(factors), title, figure, colorbars=not as_dots, strips=strips)
    if strips:
        _draw_profile_strips(page, fit, factors, limits)
    else:
        common.draw_profiles(page.add_spectrum_panel(), fit, factors, limits)
    page.add_heading(name, images[0].unit)
    for index, k in enumerate(factors):
        axes = page.add_map(index, common.format_factor_label(fit, k), common.get_color(k))
        if as_dots:
            sky.draw_dots(axes, images[k].value, box, common.get_color(k))
        else:
            maps.draw_intensity(page, axes, images[k].value, 1 if name == "Weight" else None)
    return page.figure


def select_maps(fit: CubeFit, quantity: str) -> tuple[str, Sequence[Any]]:
    """Select the maps that the option ``quantity`` of `PMFResult.plot` names.

    Returns
    -------
    heading : str
        The name of the quantity, escaped for matplotlib.
    maps : sequence of `~spectral_cube.Projection`
        One map for each factor of ``fit``.
    """
    if quantity in fit.term.line_names:
        return quantity.replace("$", r"\$"), lines.make_line_intensity_maps(fit)[quantity]
    quantities = {
        "intensity": ("Intensity", make_intensity_maps(fit)),
        "denoised": ("Denoised intensity", make_denoised_maps(fit)),
        "weight": ("Weight", make_weight_maps(fit)),
    }
    if quantity not in quantities:
        choices = ", ".join(map(repr, [*quantities, *fit.term.line_names]))
        raise ValueError(f"quantity must be one of {choices}; got {quantity!r}.")
    return quantities[quantity]


def _draw_profile_strips(page: Page, fit: CubeFit, factors: list[int], limits: Limits) -> None:
    """Draw the integrated spectra of ``factors`` with their sum, and each profile above its map.

    ``limits`` are those of the spectral axis. Each strip has the normalized sum as its background.
    """
    axes, grid = page.add_spectrum_panel(), fit.grid
    total = apertures.sum_model_spectrum(fit, factors)
    common.draw_steps(axes, grid.axis, total, "k")
    ylabel = common.format_label("Sum over the map", grid.flux_unit / grid.integration_unit)
    axes.set(xlim=limits, ylabel=ylabel)
    for index, (k, spectrum) in enumerate(zip(factors, fit.spectra[factors])):
        strip, color = page.add_strip(index), common.get_color(k)
        common.draw_steps(axes, grid.axis, apertures.sum_model_spectrum(fit, [k]), color, 0.6)
        common.fill_steps(strip, grid.axis, total / (total.max() or 1), color="0.9")
        common.draw_steps(strip, grid.axis, spectrum / (spectrum.max() or 1), color, 0.9)
        strip.set(xlim=limits, ylim=(-0.03, 1.05))

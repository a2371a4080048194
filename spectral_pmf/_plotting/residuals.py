"""Figures that compare a fit with its data: over the cube, in one pixel, and along a path."""

from typing import Any

import numpy as np
from astropy import units as u
from matplotlib.figure import Figure

from .._io.grid import Grid
from .._numerics.footprint import find_bounding_box
from .._products.cube_fit import CubeFit
from .._products.pv_slices import PVSlices
from .._products.residuals import extract_pixel_spectra, summarize_residuals
from . import common, sky
from .common import create_figure, draw_steps
from .framing import find_spectral_limits

# A light colour, since the model is drawn as a broad line behind the data.
MODEL_COLOR = "#FF8A80"
# The legend lists the factors whose peak exceeds this fraction of the model's peak.
MIN_LEGEND_PEAK_FRACTION = 0.02
# It lists at most this many, brightest first.
MAX_LEGEND_FACTORS = 10


def plot_residuals(fit: CubeFit) -> Figure:
    """Plot the chi2 map of ``fit``, and the histogram, rms and mean of its normalized residuals."""
    grid, summary = fit.grid, summarize_residuals(fit)
    box = find_bounding_box(fit.mask.footprint)
    figure = create_figure(10, 6.5, grid.title)
    cells = figure.add_gridspec(2, 2)
    axes = figure.add_subplot(cells[0, 0], projection=grid.celestial)
    aspect = (box[1].stop - box[1].start) / (box[0].stop - box[0].start)
    sky.configure_axes(axes, grid, box, (min(2.5 * aspect, 3.3), min(3.3 / aspect, 2.5)))
    voxel_chi2 = fit.pixel_chi2 / np.maximum(fit.voxel_counts, 1)
    low, high = np.percentile(voxel_chi2, [0.5, 99.5])
    norm = "log" if high > 20 * low > 0 else "linear"
    artist = sky.draw_image(axes, fit.mask.embed(voxel_chi2), box, vmin=low, vmax=high, norm=norm)
    cax = axes.inset_axes([1.04, 0, 0.05 / min(aspect, 1.3), 1])
    figure.colorbar(artist, cax=cax, extend=sky.get_extend(artist), label=r"$\chi^2$ per voxel")

    axes = figure.add_subplot(cells[1, 0])
    axes.stairs(summary.density, summary.edges, fill=True, color="0.75", label="Residuals")
    normal_density = np.exp(-0.5 * summary.edges**2) / np.sqrt(2 * np.pi)
    axes.plot(summary.edges, normal_density, color="k", linewidth=1, label="Noise alone")
    min_density = max(0.5 / fit.voxel_counts.sum(), 1e-6)
    axes.set(yscale="log", ylim=(min_density, 3), xlabel=r"Residual / $\sigma$", ylabel="Density")
    axes.legend(frameon=False, fontsize="small", loc="upper center", ncols=2)

    for row, values, name, expected in (0, summary.rms, "RMS", 1), (1, summary.mean, "Mean", 0):
        axes = figure.add_subplot(cells[row, 1])
        common.configure_panel(axes, grid, rf"{name} residual / $\sigma$", expected)
        draw_steps(axes, grid.axis, values, "k", 0.8)
    return figure


def plot_pixel(fit: CubeFit, x: int, y: int | None) -> Figure:
    """Plot the data, the factors and the residual in one pixel; see `PMFResult.plot_pixel`.

    If ``fit`` has no cube, only the model and its factors are drawn.
    """
    x, y, data, sigma, spectra = extract_pixel_spectra(fit, x, y)
    grid, model = fit.grid, spectra.sum(0)
    figure = create_figure(8.5, 3.8 if data is None else 5, grid.title)
    profiles = [model]  # These determine the spectral range.
    if data is None:
        axes = figure.subplots()
    else:
        axes, residual_axes = figure.subplots(2, sharex=True, height_ratios=[3, 1])
        label = "Data less\nbaseline" if fit.dataset.baseline.size else "Data"
        draw_steps(axes, grid.axis, data, "k", 0.9, label=label)
        common.configure_panel(residual_axes, grid, "Residual")
        common.fill_steps(residual_axes, grid.axis, -sigma, sigma, color="0.88")
        draw_steps(residual_axes, grid.axis, data - model, "k", 0.7)
        # Include any line that the model omits.
        profiles.append((data - model) * (np.abs(data - model) > 5 * sigma))
    common.configure_panel(axes, grid).label_outer()
    draw_steps(axes, grid.axis, model, MODEL_COLOR, 2.2, label="Model", zorder=1.5)
    peaks = spectra.max(1)
    label_count = min(MAX_LEGEND_FACTORS, np.sum(peaks > MIN_LEGEND_PEAK_FRACTION * model.max()))
    for k in np.flatnonzero(peaks > 0).tolist():
        label = f"Factor {k}" if k in np.argsort(-peaks)[:label_count] else ""
        draw_steps(axes, grid.axis, spectra[k], common.get_color(k), 0.7, label=label, zorder=1.7)
    axes.set_xlim(find_spectral_limits(grid, np.array(profiles)))
    position = grid.celestial.pixel_to_world(x, y)
    style = "hmsdms" if "ra" in position.representation_component_names else "decimal"
    coordinates = position.to_string(style, precision=1 if style == "hmsdms" else 4)
    axes.set_title(f"x = {x}, y = {y}:  {coordinates}", fontsize="medium")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure


def plot_pv(grid: Grid, slices: PVSlices, velocity_range: Any, title: str | None) -> Figure:
    """Plot the position-velocity ``slices`` and their difference; see `PMFResult.plot_pv`."""
    length, model, data = slices
    limits = find_spectral_limits(grid, np.fmax.reduce(model, axis=1)[None], velocity_range)
    images = {"Model": model}
    if data is not None:
        images = {"Data": data, "Model": model, "Residual": data - model}
    figure = create_figure(1.8 + 3.1 * len(images), 4, grid.title if title is None else title)
    panels = figure.subplots(1, len(images), sharex=True, sharey=True, squeeze=False)[0]
    unit = next((angle for angle in (u.deg, u.arcmin) if length > 3 * angle), u.arcsec)
    offsets = (np.arange(model.shape[1]) + 0.5) * length.to_value(unit) / model.shape[1]
    for axes, (name, image) in zip(panels, images.items()):
        scale = {"vmin": 0, "vmax": np.nanmax(model) or 1, "cmap": "magma"}
        if name == "Residual":
            max_residual = np.nanpercentile(np.abs(image), 99.9) or 1
            scale = {"vmin": -max_residual, "vmax": max_residual, "cmap": "RdBu_r"}
        artist = axes.pcolormesh(offsets, grid.axis, image, rasterized=True, **scale)
        axes.set(title=name, xlabel=f"Offset ({unit})", ylim=limits, facecolor=common.BLANK_COLOR)
        if name != "Data":
            label = common.format_label("Intensity", grid.unit) if axes is panels[-1] else ""
            figure.colorbar(artist, ax=axes, label=label, pad=0.02, extend=sky.get_extend(artist))
    panels[0].set_ylabel(common.format_label(common.get_axis_name(grid.axis_unit), grid.axis_unit))
    panels[0].ticklabel_format(useOffset=False)
    return figure

"""Spectra that are integrated over the sky, with one panel for each group of lines."""

from typing import Any, NamedTuple

import numpy as np

from .._io.spectral_axis import KMS
from .._measure.flux import compute_fluxes
from .._measure.profiles import compute_row_profiles
from .._numerics.peaks import find_runs
from .._products import apertures, moments
from .._products.apertures import sum_data_spectrum
from .._products.cube_fit import CubeFit
from .._typing import Array
from . import common
from .framing import MIN_MARGIN_SAMPLES, SPECTRAL_MARGIN_FRACTION, find_spectral_limits
from .page import Page

# An integrated spectrum is shown down to this fraction of its peak, which includes outflow wings.
MIN_PEAK_FRACTION = 0.003
# Lines are in separate panels if the gap between them exceeds this multiple of the widest line.
MIN_GAP_LINE_WIDTHS = 3
# A page has space for this many panels, so the axis is split only at the widest gaps.
MAX_PANELS = 5
# The labels of more spectra than this would cover them. The sources are still labelled on the map.
MAX_PEAK_LABELS = 20


class IntegratedSpectra(NamedTuple):
    """The content of the panels. Each spectrum is a (channels,) array of flux densities."""

    data: Array
    model: Array
    groups: dict[int, Array]  #: the model of each source or factor, by its index
    line_channels: dict[str, int]  #: the peak channel of each transition, by its name


def draw_integrated_spectra(
    page: Page, fit: CubeFit, factors: list[int], groups: dict[int, list[int]], velocity_range: Any
) -> None:
    """Draw the integrated spectra of a model and of its parts over that of the data.

    Parameters
    ----------
    page : Page
        The page to draw on.
    fit : CubeFit
        A Doppler fit.
    factors : list of int
        The factors of the model. The data are summed over the pixels of their segments.
    groups : dict
        The factors of each part, by the index that labels it.
    velocity_range : pair of `~astropy.units.Quantity` or None
        As in `PMFResult.plot`.
    """
    grid, spectra = fit.grid, _integrate_spectra(fit, factors, groups)
    models = np.array([spectra.model, *spectra.groups.values()])
    # Velocities refer to one rest value, so several transitions are shown on the observed axis.
    has_transitions = len(spectra.line_channels) > 1
    axis = grid.spectral.as_observed() if has_transitions else grid.axis * grid.axis_unit
    if velocity_range is not None:
        low, high = find_spectral_limits(grid, models, velocity_range)
        ranges = [slice(*run) for run in find_runs((grid.axis > low) & (grid.axis < high))]
    else:
        is_line = np.any(models > MIN_PEAK_FRACTION * models.max(1, keepdims=True), axis=0)
        ranges = _group_lines(is_line, MAX_PANELS if axis.unit != KMS else 1)

    values = np.vstack([spectra.data, models])[:, np.r_[*ranges]]
    low, high = min(np.nanmin(values), 0), np.nanmax(values) or 1
    ylim = low - 0.04 * (high - low), high + common.TOP_MARGIN_FRACTION * (high - low)
    channel_counts = [channels.stop - channels.start for channels in ranges]
    xlabel = common.format_label(common.get_axis_name(axis.unit), axis.unit)
    panels = page.add_panels(channel_counts, xlabel)
    for axes, channels, channel_count in zip(panels, ranges, channel_counts):
        _draw_panel(axes, channels, axis.value, spectra)
        axes.set(ylim=ylim)
        axes.tick_params(labelleft=axes is panels[0])
        axes.yaxis.get_offset_text().set_visible(axes is panels[0])
        axes.locator_params("x", nbins=max(8 * channel_count // sum(channel_counts), 2))
    name = "Absorbed over the sky" if fit.absorption else "Sum over the sky"
    panels[0].set_ylabel(common.format_label(name, grid.flux_unit / grid.integration_unit))


def _integrate_spectra(fit: CubeFit, factors: list[int], groups: dict) -> IntegratedSpectra:
    """Integrate the data, the model of ``factors`` and that of each of ``groups`` over the sky.

    The transitions are located in the brightest factor of the brightest segment.
    """
    segments = fit.iterate_segments(factors)
    segment, indices, _ = max(segments, key=lambda item: compute_fluxes(item[0])[item[1]].sum())
    rows = segment.line_model.get_rows(indices[[compute_fluxes(segment)[indices].argmax()]])
    return IntegratedSpectra(
        sum_data_spectrum(fit, moments.select_segment_pixels(fit, factors)),
        apertures.sum_model_spectrum(fit, factors),
        {index: apertures.sum_model_spectrum(fit, group) for index, group in groups.items()},
        dict(zip(fit.term.transition_names, compute_row_profiles(segment)[rows].argmax(1))),
    )


def _draw_panel(axes: Any, channels: slice, axis: Array, spectra: IntegratedSpectra) -> None:
    """Draw the ``channels`` of ``spectra`` against the spectral coordinates ``axis``."""
    x = axis[channels]
    axes.axhline(0, color="0.7", linewidth=0.6, zorder=0)
    common.fill_steps(axes, x, spectra.data[channels], color="0.85")
    common.draw_steps(axes, x, spectra.data[channels], "0.45", 0.6, label="Data")
    if not np.array_equal([spectra.model], list(spectra.groups.values())):
        common.draw_steps(axes, x, spectra.model[channels], "k", 0.8, label="Model")
    for index, spectrum in spectra.groups.items():
        peak = int(spectrum.argmax())
        masked = np.where(spectrum > MIN_PEAK_FRACTION * spectrum[peak], spectrum, np.nan)
        common.draw_steps(axes, x, masked[channels], common.get_color(index), label=str(index))
        if 1 < len(spectra.groups) <= MAX_PEAK_LABELS and channels.start <= peak < channels.stop:
            common.draw_index(axes, index, axis[peak], spectrum[peak])
    style = {"rotation": 90, "ha": "right", "va": "top", "size": "small", "parse_math": False}
    for name, channel in spectra.line_channels.items():
        if channels.start <= channel < channels.stop:
            position = axis[channel] - 0.01 * np.ptp(x), 0.98
            axes.text(*position, name, transform=axes.get_xaxis_transform(), **style)
    axes.margins(x=0)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.ticklabel_format(axis="y", scilimits=(-2, 4), useMathText=True)


def _group_lines(is_line: Array, max_groups: int) -> list[slice]:
    """Return at most ``max_groups`` channel slices, with margins, that cover the mask ``is_line``.

    If the mask is empty, there is one slice of all the channels.
    """
    starts, stops = find_runs(is_line | ~is_line.any()).T
    gaps = starts[1:] - stops[:-1]
    widest = np.argsort(-gaps)[: max_groups - 1]
    splits = np.sort(widest[gaps[widest] > MIN_GAP_LINE_WIDTHS * np.max(stops - starts)])
    groups = []
    for start, stop in zip(starts[[0, *(splits + 1)]], stops[[*splits, -1]]):
        margin = max(int(SPECTRAL_MARGIN_FRACTION * (stop - start)), MIN_MARGIN_SAMPLES)
        groups.append(slice(max(start - margin, 0), min(stop + margin, len(is_line))))
    return groups

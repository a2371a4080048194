"""Maps, fluxes and ratios of the named lines of a Doppler fit.

A *line* is one entry of ``lines=``, which may be a multiplet. A *row* is one line of one
component; row ``k * n_lines + line`` belongs to component ``k``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from astropy import units as u
from astropy.table import QTable
from spectral_cube.lower_dimensional_structures import Projection

from .._blocks.baseline import Baseline
from .._doppler.model import DopplerModel
from .._measure.amplitudes import compute_row_covariance
from .._measure.flux import (
    compute_fluxes,
    compute_line_intensities,
    get_photometry,
    measure_factors,
)
from .._measure.flux_errors import compute_aperture_variances, compute_flux_errors
from .._measure.profiles import compute_row_profiles
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .cube_fit import CubeFit
from .factors import make_maps
from .formatting import as_html, as_text, format_table
from .tables import build_table

# A line's continuum is the median within this many FWHM of its peak, which is wide enough to be
# insensitive to stellar absorption.
CONTINUUM_RADIUS_FWHM = 10
# A continuum gives an equivalent width only above this signal-to-noise ratio per channel.
MIN_CONTINUUM_SNR = 3.0


@dataclass(frozen=True, eq=False, repr=False)
class LineRatio:
    """The ratio of the intensities of two lines, from `DopplerResult.line_ratio`.

    The errors propagate the noise to first order, with the covariance of overlapping lines.

    Examples
    --------
    >>> lines = {"Ha": 6562.80 * u.AA, "[NII]": {6583.45 * u.AA: 3, 6548.05 * u.AA: 1}}
    >>> galaxy = spectral_pmf.simulate.optical().cube
    >>> fit = galaxy.pmf(1, doppler=True, lines=lines, redshift=0.02)
    >>> print(f"{fit.line_ratio('[NII]', 'Ha').table['ratio'][0]:.1f}")
    0.6
    """

    table: QTable  #: Each factor's ``ratio`` of the fluxes, and its ``ratio_error``.
    maps: Sequence[Projection]  #: The ratio in each pixel where the denominator is detected.
    error_maps: Sequence[Projection]  #: The error of the ratio in those pixels.

    def __repr__(self) -> str:
        return as_text([], format_table(self.table))

    def _repr_html_(self) -> str:
        return as_html([], format_table(self.table))


def require_line_names(fit: CubeFit) -> tuple[str, ...]:
    """Return the names of the lines of ``fit``, or raise an `AttributeError` if it has none."""
    if not fit.term.line_names:
        raise AttributeError(
            "This fit has no named lines. Fit with doppler=True and lines=, or use intensity_maps."
        )
    return fit.term.line_names


def make_line_maps(fit: CubeFit, get_rows: Callable[[int], Array]) -> dict[str, Sequence]:
    """Return each component's map of each line, by line name.

    ``get_rows(index)`` returns the (rows, pixels) intensities, or errors, of segment ``index``.
    """
    names = require_line_names(fit)
    unit = fit.grid.intensity_unit

    def make_maps_of_line(line: int) -> Sequence[Projection]:
        return make_maps(fit, lambda index, k: get_rows(index)[k * len(names) + line], unit)

    return {name: make_maps_of_line(line) for line, name in enumerate(names)}


def make_line_intensity_maps(fit: CubeFit) -> dict[str, Sequence[Projection]]:
    """Return each component's map of each line's integrated intensity, by line name."""
    return make_line_maps(fit, lambda index: compute_line_intensities(fit.segments[index]))


def build_line_table(fit: CubeFit, model_errors: Array | None = None) -> QTable:
    """Return the flux of each row, and its equivalent width if there is a continuum.

    ``model_errors`` are the (rows,) errors of the model's fluxes; by default, to first order in
    the noise. The error of the residual flux is added to them in quadrature.
    """
    names = require_line_names(fit)
    unit = fit.grid.flux_unit
    model_errors = fit.collect(_compute_model_errors) if model_errors is None else model_errors
    columns: dict[str, Any] = {
        "factor": np.arange(fit.rank).repeat(len(names)),
        "line": list(names) * fit.rank,
        "flux": fit.collect(_compute_line_fluxes) * unit,
        "flux_error": np.hypot(model_errors, fit.collect(_compute_residual_errors)) * unit,
    }
    continuum = fit.collect(lambda segment: _measure_continuum(segment, fit.dataset.baseline))
    if np.isfinite(continuum).any():
        width_per_flux = fit.grid.integration_unit / unit / continuum
        columns["equivalent_width"] = columns["flux"] * width_per_flux
        columns["equivalent_width_error"] = columns["flux_error"] * width_per_flux
    return build_table(columns, fit.grid)


def build_group_table(fit: CubeFit) -> QTable:
    """Return the fitted and the optically thin fraction of each component's hyperfine groups."""
    names = require_line_names(fit)
    line_list = cast(DopplerModel, fit.term).line_list
    fractions = fit.collect(lambda segment: cast(DopplerModel, segment.line_model).profiles.ratios)
    channel_step = np.diff(fit.grid.axis).mean() * fit.grid.axis_unit
    columns = {
        "factor": np.arange(fit.rank).repeat(len(line_list.thin_fractions)),
        "line": [names[line] for line in line_list.group_transitions] * fit.rank,
        "offset": np.tile(line_list.group_offsets, fit.rank) * channel_step,
        "share": fractions.ravel(),
        "thin_share": np.tile(line_list.thin_fractions, fit.rank),
    }
    return build_table(columns, fit.grid)


def compute_line_ratio(fit: CubeFit, numerator: str, denominator: str) -> LineRatio:
    """Return the ratio of the lines named ``numerator`` and ``denominator`` in each component."""
    names = require_line_names(fit)
    for name in (numerator, denominator):
        if name not in names:
            raise ValueError(f"This fit has no line {name!r}; its lines are {list(names)}.")
    top, bottom = (slice(names.index(name), None, len(names)) for name in (numerator, denominator))

    def compute_ratios(values: Array, covariance: Array) -> Array:
        """Return the (rank, 2, columns) ratios and errors of the (rows, columns) ``values``."""
        pairs = (top, top), (top, bottom), (bottom, bottom)
        top_variance, cross, bottom_variance = (covariance[i].diagonal()[:, None] for i in pairs)
        with np.errstate(all="ignore"):
            ratio = values[top] / values[bottom]
            variance = (top_variance - 2 * ratio * cross + ratio**2 * bottom_variance).clip(0)
            return np.stack([ratio, np.sqrt(variance) / np.abs(values[bottom])], axis=1)

    def compute_flux_ratios(segment: SegmentFit) -> Array:
        return compute_ratios(_compute_line_fluxes(segment)[:, None], _compute_covariance(segment))

    def compute_pixel_ratios(segment: SegmentFit) -> Array:
        covariance = compute_row_covariance(segment)
        scaled = segment.unbiased_rows / segment.pixel_noise
        is_detected = scaled[bottom] > fit.threshold * np.sqrt(covariance.diagonal()[bottom, None])
        return np.where(is_detected[:, None], compute_ratios(scaled, covariance), np.nan)

    totals = fit.collect(compute_flux_ratios)
    table = build_table({"ratio": totals[:, 0, 0], "ratio_error": totals[:, 1, 0]}, fit.grid)
    pixel_ratios = [compute_pixel_ratios(segment) for segment in fit.segments]
    ratio_maps = make_maps(fit, lambda index, k: pixel_ratios[index][k, 0], u.one, np.nan)
    error_maps = make_maps(fit, lambda index, k: pixel_ratios[index][k, 1], u.one, np.nan)
    return LineRatio(table, ratio_maps, error_maps)


def _measure_continuum(fit: SegmentFit, baseline: Baseline) -> Array:
    """Return the (rows,) absolute flux density of ``baseline`` around each line.

    It is summed over the pixels of ``fit``, and is NaN where it is not significant.
    """
    pixel_weights = get_photometry(fit).pixel_weights
    spectrum = baseline.coefficients[:, fit.noise.mask.footprint] @ pixel_weights @ baseline.spectra
    min_level = MIN_CONTINUUM_SNR * fit.noise.compute_sum_error(fit.noise.sigma * pixel_weights)
    to_flux_density = fit.dataset.calibration.flux_density_factors
    levels = []
    for profile in compute_row_profiles(fit):
        peak = int(profile.argmax())
        radius = CONTINUUM_RADIUS_FWHM * np.count_nonzero(profile > profile.max() / 2)
        level = np.median(spectrum[max(peak - radius, 0) : peak + radius + 1])
        levels.append(level * to_flux_density[peak] if abs(level) > min_level else np.nan)
    return np.abs(levels)


def _compute_line_fluxes(fit: SegmentFit) -> Array:
    """Return the (rows,) flux of each line of each component of ``fit``."""
    totals = get_photometry(fit).sum_over_sky(fit.unbiased_rows)
    return totals * fit.line_model.expand_rows(measure_factors(fit).area)


def _compute_flux_fractions(fit: SegmentFit) -> Array:
    """Return the (rows,) fraction of its component's flux in each line; 0 if that flux is 0."""
    fluxes = compute_fluxes(fit)
    return _compute_line_fluxes(fit) / fit.line_model.expand_rows(np.where(fluxes, fluxes, np.inf))


def _compute_covariance(fit: SegmentFit) -> Array:
    """Return the (rows, rows) covariance of the line fluxes, from the noise of the amplitudes."""
    aperture_errors = np.sqrt(compute_aperture_variances(fit, get_photometry(fit)))
    scales = fit.line_model.expand_rows(measure_factors(fit).area * aperture_errors)
    return compute_row_covariance(fit) * np.outer(scales, scales)


def _compute_model_errors(fit: SegmentFit) -> Array:
    """Return the (rows,) errors of the line fluxes, from the noise of amplitudes and profiles."""
    covariance = _compute_covariance(fit)
    amplitude_variances = fit.line_model.sum_row_pairs(covariance).diagonal()
    # The remaining variance of a component's flux is due to its profile, and scales all its lines.
    profile_variances = (compute_flux_errors(fit).model ** 2 - amplitude_variances).clip(0)
    line_variances = _compute_flux_fractions(fit) ** 2 * fit.line_model.expand_rows(
        profile_variances
    )
    return np.sqrt(covariance.diagonal() + line_variances)


def _compute_residual_errors(fit: SegmentFit) -> Array:
    """Return the (rows,) errors from residual flux and blending, in proportion to line flux."""
    return _compute_flux_fractions(fit) * fit.line_model.expand_rows(
        compute_flux_errors(fit).residual
    )

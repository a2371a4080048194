"""The source table: a row for each separate object, which is the sum of its components."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from astropy import units as u
from astropy.stats import gaussian_fwhm_to_sigma, gaussian_sigma_to_fwhm
from astropy.table import QTable
from scipy.ndimage import gaussian_filter1d

from .._doppler.model import DopplerModel
from .._io.grid import Grid
from .._io.sky_geometry import compute_coordinates, compute_pixel_scale
from .._measure.flux import compute_fluxes, compute_intensities, get_photometry, measure_factors
from .._measure.flux_errors import compute_flux_errors
from .._measure.profiles import get_unbiased_model, merge_transitions
from .._numerics.peaks import measure_outer_width
from .._runtime import lock_warning_filters
from .._solver.segment_fit import FluxErrorTerms, SegmentFit
from .._typing import Array
from .._validation import check_integer
from .apertures import WIDTH_LEVELS
from .cube_fit import CubeFit
from .statistics import label_sources
from .tables import build_table

# This many noise realizations of a summed spectrum give the errors of its widths to 10%.
NOISE_DRAW_COUNT = 50
# The variance of a uniform distribution over one pixel, along each axis, in pixels squared.
PIXEL_VARIANCE = 1 / 12


def get_source_factors(fit: CubeFit, source: Any) -> list[int]:
    """Return the global indices of the factors of ``source``, a row index of the source table."""
    if not fit.is_doppler:
        raise AttributeError("Only a Doppler fit has sources. Omit source=, or use doppler=True.")
    labels = label_sources(fit)["source"]
    return np.flatnonzero(labels == check_integer(source, "source", 0, int(labels.max()))).tolist()


@lock_warning_filters()
def build_source_table(fit: CubeFit) -> QTable:
    """Return the position, size, velocity, widths and flux of each source of a Doppler fit."""
    grid = fit.grid
    component_counts = np.bincount(label_sources(fit)["source"])
    rows = [_measure_source(fit, source) for source in range(len(component_counts))]
    values = {name: np.array([row[name] for row in rows]) for name in rows[0]}

    columns: dict[str, Any] = {"source": np.arange(len(rows))}
    columns |= {name: values[name] for name in ("x", "x_error", "y", "y_error")}
    columns |= compute_coordinates(grid.celestial, values["x"], values["y"])
    columns["position_error"] = values["position_error"] * u.arcsec
    units = {"size": u.arcsec} | dict.fromkeys(["velocity", *WIDTH_LEVELS], grid.axis_unit)
    for name, unit in (units | {"flux": grid.flux_unit}).items():
        columns |= {key: values[key] * unit for key in (name, f"{name}_error")}
    return build_table(columns | {"components": component_counts}, grid)


def _measure_source(fit: CubeFit, source: int) -> dict[str, float]:
    """Return row ``source`` of the source table, without units or sky coordinates."""
    segment, factors, _ = next(fit.iterate_segments(get_source_factors(fit, source)))
    fluxes, errors = compute_fluxes(segment), compute_flux_errors(segment)
    flux, error = float(fluxes[factors].sum()), errors.total
    if len(factors) < segment.rank:
        # The source has its own model's error, and a fraction of the error of the residual flux.
        no_terms = FluxErrorTerms.create_empty(len(factors))
        isolated = replace(segment.select_factors(factors), error_terms=no_terms)
        residual_error = errors.total_residual * flux / fluxes.sum()
        error = float(np.hypot(compute_flux_errors(isolated).total, residual_error))
    with np.errstate(invalid="ignore", divide="ignore"):
        row = {"flux": flux, "flux_error": error} | _measure_spectrum(segment, factors, error)
        return row | _measure_image(segment, factors, error, fit.grid)


def _measure_image(fit: SegmentFit, factors: Array, flux_error: float, grid: Grid) -> dict:
    """Return the centroid and the size of the sum of ``factors``, and their errors, by column name.

    ``x`` and ``y`` are in pixels. ``size`` is the FWHM of a circular Gaussian with the same second
    moment. It and ``position_error`` are in arcseconds, from the Jacobian of the WCS of ``grid``
    at the centroid. The pixels' noise is scaled so that the error of their sum is ``flux_error``.
    """
    pixel_weights = get_photometry(fit).pixel_weights
    fluxes = compute_intensities(fit)[factors].sum(0) * pixel_weights
    total = fluxes.sum()
    y, x = np.nonzero(fit.noise.mask.footprint)
    sigma = fit.pixel_noise * pixel_weights
    sigma *= flux_error / fit.noise.compute_sum_error(sigma) / abs(total)

    def compute_mean(values: Array) -> tuple[float, float]:
        """Return the flux-weighted mean of the (pixels,) ``values``, and its error."""
        mean = float(fluxes @ values / total)
        return mean, fit.noise.compute_sum_error((values - mean) * sigma)

    row = {}
    # Along an axis on which the segment has one pixel, the centroid is anywhere in that pixel.
    quantization = np.sqrt(PIXEL_VARIANCE) * (np.ptp([x, y], axis=1) == 0)
    for name, values, min_error in zip("xy", (x, y), quantization):
        row[name], error = compute_mean(values)
        row[f"{name}_error"] = max(error, min_error)
    jacobian = compute_pixel_scale(grid.celestial, row["x"], row["y"]) * u.deg.to(u.arcsec)
    offsets = jacobian @ [x - row["x"], y - row["y"]]
    errors = [compute_mean(values)[1] for values in offsets]
    row["position_error"] = np.hypot.reduce([*errors, *(jacobian * quantization).ravel()])

    moment, error = compute_mean((offsets**2).sum(0) / 2)
    variance = np.maximum(moment, PIXEL_VARIANCE * (jacobian**2).sum() / 2)
    error = np.maximum(error, variance - moment)
    row["size"] = gaussian_sigma_to_fwhm * np.sqrt(variance)
    # The first-order error diverges as the variance tends to zero; sqrt(error) is its bound.
    sigma_error = np.minimum(error / (2 * np.sqrt(variance)), np.sqrt(error))
    return row | {"size_error": gaussian_sigma_to_fwhm * sigma_error}


def _measure_spectrum(fit: SegmentFit, factors: Array, flux_error: float) -> dict[str, float]:
    """Return the mean velocity, W50 and W20 of the sum of ``factors``, and their errors.

    The widths are those of a single line's spectrum, summed over the sky, in the unit of the
    spectral axis. The errors are the scatter over antithetic noise realizations of that spectrum,
    whose sums scatter by ``flux_error``.
    """
    axis, measures = fit.dataset.calibration.axis, measure_factors(fit)
    fluxes = compute_fluxes(fit)[factors]
    model, amplitudes = get_unbiased_model(fit)
    pixel_weights = get_photometry(fit).pixel_weights.astype(np.float32)
    single_line = merge_transitions(cast(DopplerModel, model.select_factors(factors)))
    spectrum = single_line.predict_sum(model.sum_rows(amplitudes)[factors] * pixel_weights)
    spectrum /= spectrum.sum()

    # The errors of the model's spectrum are correlated on the scale of its narrowest line.
    channel_width = np.abs(np.diff(axis)).mean()
    smoothing = gaussian_fwhm_to_sigma * np.fmin.reduce(measures.fwhm[factors]) / channel_width / 2
    draws = np.random.default_rng(0).standard_normal((NOISE_DRAW_COUNT, len(spectrum)))
    draws = gaussian_filter1d(draws, np.fmax(smoothing, 0.1))
    draws *= np.sqrt(spectrum.clip(0) / spectrum.max()).clip(0, 0.5)
    draws *= flux_error / abs(fluxes.sum()) / draws.sum(1).std()
    replicates = np.vstack([spectrum + draws, spectrum - draws])

    row = {"velocity": float(fluxes @ measures.velocity[factors] / fluxes.sum())}
    row["velocity_error"] = float(np.std(replicates @ axis / replicates.sum(1)))
    for name, level in WIDTH_LEVELS.items():
        row[name] = measure_outer_width(spectrum, axis, level)
        widths = [measure_outer_width(replicate, axis, level) for replicate in replicates]
        row[f"{name}_error"] = float(np.ma.filled(np.ma.masked_invalid(widths).std(), np.nan))
    if flux_error == 0:  # The replicates are identical, so their scatter is round-off.
        row |= {f"{name}_error": 0 * abs(row[name]) for name in ("velocity", *WIDTH_LEVELS)}
    return row

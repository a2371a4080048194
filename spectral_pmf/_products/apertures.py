"""Spectra and fluxes that are integrated over the whole map, or over an aperture."""

from dataclasses import replace
from typing import Any

import numpy as np
from spectral_cube.lower_dimensional_structures import OneDSpectrum

from .._blocks.runners import map_in_threads
from .._io.output_objects import make_spectrum
from .._io.sky_regions import compute_region_masks
from .._measure.flux import compute_fluxes, sum_segment_spectrum
from .._measure.flux_errors import compute_flux_errors
from .._measure.profiles import compute_unbiased_profiles, get_unbiased_model
from .._numerics.peaks import measure_outer_width
from .._runtime import serial_blas
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .cube_fit import CubeFit
from .cubes import read_data_rows, split_rows

# The standard widths of an integrated profile, and the fraction of the peak that defines each.
WIDTH_LEVELS = {"w50": 0.5, "w20": 0.2}


def make_integrated_spectrum(fit: CubeFit, factors: list[int], region: Any) -> OneDSpectrum:
    """Return the flux density of ``factors`` in ``region``, with W50 and W20 in its ``meta``.

    If ``region`` is None, each factor is summed over its own aperture.
    """
    grid = fit.grid
    values = sum_model_spectrum(fit, factors, None if region is None else _mask_region(fit, region))
    spectrum = make_spectrum(grid, values, grid.flux_unit / grid.integration_unit)
    for name, level in WIDTH_LEVELS.items():
        spectrum.meta[name.upper()] = measure_outer_width(values, grid.axis, level) * grid.axis_unit
    return spectrum


def sum_model_spectrum(fit: CubeFit, factors: list[int], aperture: Array | None = None) -> Array:
    """Return the (channels,) flux density of ``factors`` in the (pixels,) mask ``aperture``.

    By default, each factor is summed over its own aperture.
    """
    spectra = [
        sum_segment_spectrum(segment, indices, None if aperture is None else aperture[pixels])
        for segment, indices, pixels in fit.iterate_segments(factors)
    ]
    return np.sum(spectra, axis=0)


@serial_blas
def sum_data_spectrum(fit: CubeFit, aperture: Array) -> Array:
    """Return the (channels,) flux density of the data in the (pixels,) mask ``aperture``.

    The baseline is subtracted, and flagged channels are NaN. If ``fit`` has no cube, the result
    is the stored spectrum of all the detected emission, whatever ``aperture`` is.
    """
    weights = fit.dataset.calibration.pixel_weights[fit.mask.footprint]
    total = fit.dataset.detection.spectrum * weights.mean()
    if fit.observation is not None:
        image = np.nan_to_num(fit.mask.embed(weights * aperture)).astype(np.float32)
        row_slices = [rows for rows in split_rows(fit) if image[rows].any()]

        def sum_rows(rows: slice) -> Array:
            return np.tensordot(np.nan_to_num(read_data_rows(fit, rows), copy=False), image[rows])

        total = np.sum(list(map_in_threads(sum_rows, row_slices)), 0)
    return np.where(fit.noise.valid_channels, total * fit.grid.flux_density_factors, np.nan)


def restrict_to_region(fit: CubeFit, region: Any) -> CubeFit:
    """Return a copy of ``fit`` whose fluxes, profiles and errors are those within ``region``."""
    aperture = _mask_region(fit, region)
    segments = map(_restrict_segment, fit.segments, (aperture[i] for i in fit.pixel_indices))
    return replace(fit, segments=tuple(segments))


def _restrict_segment(fit: SegmentFit, aperture: Array) -> SegmentFit:
    """Return ``fit`` restricted to the (pixels,) mask ``aperture``.

    The unbiased amplitudes outside it are zero, and the apertures and profiles are those of the
    mask. The error of the residual flux is kept as a fraction of each flux, in ``blend_fractions``.
    """
    rows = fit.unbiased_rows * aperture
    # The residual flux was distributed in proportion to the model's, so its error is too.
    relative_errors = compute_flux_errors(fit).residual / np.abs(compute_fluxes(fit)).clip(1e-300)
    return replace(
        fit,
        unbiased_rows=rows,
        apertures=np.broadcast_to(aperture, fit.apertures.shape),
        profiles=compute_unbiased_profiles(get_unbiased_model(fit)[0], rows),
        error_terms=fit.error_terms._replace(sum_error=0.0, blend_fractions=relative_errors),
    )


def _mask_region(fit: CubeFit, region: Any) -> Array:
    """Return the (pixels,) mask of the fitted pixels in the purely spatial ``region``."""
    pixel_mask, channel_mask = compute_region_masks(region, fit.grid)
    if not channel_mask.all():
        raise ValueError("An aperture cannot have a spectral range. Remove the range from region.")
    if not (aperture := pixel_mask[fit.mask.footprint]).any():
        raise ValueError("region contains no pixel that was fitted. Check its position and size.")
    return aperture

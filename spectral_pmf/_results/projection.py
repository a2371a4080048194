"""Projection of a fit onto another cube: new amplitudes for its fixed spectra and fields."""

from dataclasses import replace
from typing import Any

import numpy as np
from astropy import units as u
from astropy.stats import gaussian_sigma_to_fwhm
from astropy.wcs.utils import pixel_to_pixel
from scipy.ndimage import map_coordinates

from .._doppler.resampling import BIN_VARIANCE
from .._io.grid import Grid
from .._io.line_lists import resolve_line_options
from .._measure.flux import get_photometry
from .._observation import Observation
from .._pipeline.projection import project_doppler_segments, project_plain_segment
from .._prepare import DatasetOptions, flag_unlisted_lines, prepare_dataset, warn_if_unsuitable
from .._products.cube_fit import CubeFit, assemble_fit
from .._runtime import serial_blas
from .._typing import Array


@serial_blas
def project_fit(
    fit: CubeFit,
    cube: Any,
    *,
    noise: Any = None,
    line_free: Any = None,
    region: Any = None,
    rest_value: u.Quantity | None = None,
    baseline: int | str | None = "auto",
    continuum: Any = None,
    absorption: bool | None = None,
    lines: Any = None,
    redshift: float | None = None,
    memory: Any = None,
    client: Any = None,
    progress: bool = True,
) -> CubeFit:
    """Fit the factors of ``fit`` to ``cube``; the options are those of `PMFResult.project`."""
    absorption = fit.absorption if absorption is None else absorption
    observation = Observation.from_options(cube, memory, client, progress, absorption)
    grid = Grid.from_cube(observation.cube, rest_value)
    has_rest_value = lines is not None or grid.spectral.rest_hz
    if redshift is None and has_rest_value and not grid.spectral.is_velocity:
        redshift = fit.grid.redshift
    grid, line_list, search_mask, *_ = resolve_line_options(grid, lines, redshift, fit.is_doppler)
    axis = grid.transform_axis_to(fit.grid.spectral)
    if fit.grid.lsf is not None:
        grid = replace(grid, lsf=_project_lsf(fit, grid, axis))
    pixel_map = _match_pixels(fit, grid) if fit.is_doppler else None
    pixel_mask = None if pixel_map is None else pixel_map >= 0
    options = DatasetOptions(noise, line_free, region, baseline, continuum, pixel_mask)
    dataset = prepare_dataset(observation, grid, fit.term.estimate_memory(fit.term.size), options)
    warn_if_unsuitable(grid, dataset, absorption)
    dataset, unlisted = flag_unlisted_lines(dataset, search_mask)
    if pixel_map is None:
        segments, indices = [project_plain_segment(fit.segments[0], dataset, axis, line_list)], None
    else:
        originals = zip(fit.segments, fit.factor_indices, fit.pixel_indices)
        segments = list(project_doppler_segments(originals, dataset, axis, line_list, pixel_map))
        indices = fit.segment_indices
    projected = assemble_fit(segments, indices, dataset, grid, observation)
    return replace(projected, history=("projection of another cube's spectra",), unlisted=unlisted)


def _project_lsf(fit: CubeFit, grid: Grid, axis: Array) -> Array:
    """Return the instrumental FWHM that the profiles of ``fit`` include, in channels of ``grid``.

    ``axis`` has the coordinates of those channels on the spectral axis of ``fit``.
    """
    velocities = fit.measures.velocity
    order = np.argsort(fit.grid.axis)
    resolution = fit.grid.spectral.velocity_resolution[order]
    channel_widths = np.interp(velocities, fit.grid.axis[order], resolution)
    fwhm = fit.collect(lambda segment: np.asarray(get_photometry(segment).instrument_fwhm))
    # The instrumental width includes that of a channel, which the projection replaces.
    channel_term = gaussian_sigma_to_fwhm**2 * BIN_VARIANCE
    squared_fwhm = (fwhm**2 - channel_term) * channel_widths**2
    order = np.argsort(velocities)[: np.isfinite(velocities).sum()]
    squared_fwhm = np.interp(axis, velocities[order], squared_fwhm[order])
    return np.sqrt((squared_fwhm / grid.spectral.velocity_resolution**2 + channel_term).clip(0))


def _match_pixels(fit: CubeFit, grid: Grid) -> Array:
    """Return a map on ``grid`` of the index of the pixel of ``fit`` that contains each pixel.

    The index is -1 outside the fitted pixels. Raise ValueError if that is true everywhere.
    """
    indices = np.full(fit.mask.footprint.shape, -1)
    indices[fit.mask.footprint] = np.arange(len(fit.noise.sigma))
    x, y = pixel_to_pixel(grid.celestial, fit.grid.celestial, *np.indices(grid.shape[1:])[::-1])
    coordinates = np.nan_to_num([y, x], nan=-1)
    pixel_map = map_coordinates(indices, coordinates, order=0, mode="grid-constant", cval=-1)
    if not (pixel_map >= 0).any():
        raise ValueError(
            "cube has no sky position in common with this fit, so the velocity fields do not "
            "cover it. Fit it separately."
        )
    return pixel_map

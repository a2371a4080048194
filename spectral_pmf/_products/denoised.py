"""The denoised cube: a Wiener estimate from the data and the model, computed by slices of rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .._blocks.runners import map_in_threads
from .._measure.composite import CompositeModel, make_denoised_model
from .._measure.profiles import count_spectral_parameters
from .._measure.wiener import WienerFilter
from .._runtime import serial_blas
from .._solver.amplitudes import OUTLIER_SIGMA
from .._typing import Array
from .cube_fit import CubeFit
from .cubes import combine_factors, compute_residual_rows, make_output_cube
from .masks import select_emission_bins

# Outside the mask of the detected emission, a voxel is kept if its model exceeds this many sigma.
MIN_MODEL_SIGMA = 0.3
# The filter makes ten copies of its input, so it is applied to tiles of this many columns.
TILE_WIDTH_PIXELS = 192


@serial_blas
def make_denoised_cube(fit: CubeFit, factors: list[int] | None) -> Any:
    """Return the lazy denoised cube of the source that consists of ``factors``; None means all."""
    fit.require_cube("The denoised cube")
    other_factors = [] if factors is None else [k for k in range(fit.rank) if k not in factors]
    models = combine_factors(fit, factors, make_denoised_model), combine_factors(fit, other_factors)
    wiener = WienerFilter.from_correlation(fit.noise.correlation, _estimate_self_noise(fit))
    denoise = partial(_denoise_rows, fit, models, select_emission_bins(fit, factors), wiener)
    return make_output_cube(fit, denoise, min_rows=2 * wiener.margins[1])


def _estimate_self_noise(fit: CubeFit) -> float:
    """Return the fraction of the noise variance that the profiles have absorbed.

    It is the number of spectral parameters per independent voxel, which is large if the map has
    few beams.
    """
    counts = [
        count_spectral_parameters(segment.line_model, segment.spectra) for segment in fit.segments
    ]
    n_voxels = len(fit.noise.sigma) * np.count_nonzero(fit.spectra.any(0))
    return min(sum(counts) * fit.noise.correlation.area / max(int(n_voxels), 1), 1.0)


def _denoise_rows(
    fit: CubeFit, models: Sequence[CompositeModel], bins: Array, wiener: WienerFilter, rows: slice
) -> Array:
    """Return a (channels, rows, columns) slice of the denoised cube; NaN outside the emission.

    Parameters
    ----------
    fit : CubeFit
    models : pair of CompositeModel
        The denoised model of the selected factors, and the fitted model of all the other factors,
        which is subtracted from the data.
    bins : ndarray
        The mask of the selected emission, on the detection's binned grid.
    wiener : WienerFilter
        The filter for the cube's noise.
    rows : slice
        The rows to return. The filter's margins are read as well.
    """
    selected_model, other_model = models
    channel_margin, pixel_margin = wiener.margins
    n_channels, n_rows, n_columns = fit.grid.shape
    padded_rows, inner_rows = _pad_slice(rows, pixel_margin, n_rows)
    sigma = fit.noise.read_sigma(padded_rows)
    # A voxel that was not fitted takes the highest sigma of its pixel.
    sigma = np.where(np.isfinite(sigma), sigma, np.fmax.reduce(sigma, axis=0))
    model = np.nan_to_num(selected_model.predict_rows(fit.noise, padded_rows) / sigma, copy=False)
    mask = fit.dataset.detection.binning.expand_to_voxels(bins, rows, fit.grid.shape)
    mask |= model[:, inner_rows] > MIN_MODEL_SIGMA
    mask &= fit.mask.footprint[rows]
    result: Array = np.full(mask.shape, np.nan, fit.noise.dtype)
    if not len(used_columns := np.flatnonzero(mask.any((0, 1)))):
        return result

    residual = compute_residual_rows(fit, other_model, padded_rows) / sigma - model
    np.nan_to_num(residual, copy=False)  # A blank voxel then takes the model's value.
    if fit.is_robust:
        residual.clip(-OUTLIER_SIGMA, OUTLIER_SIGMA, out=residual)

    def filter_tile(start: int) -> None:
        """Write the estimate of the tile that begins at column ``start`` into ``result``."""
        columns = slice(start, min(start + TILE_WIDTH_PIXELS, used_columns[-1] + 1))
        if not len(used := np.flatnonzero(mask[..., columns].any((1, 2)))):
            return
        channels = _pad_slice(slice(used[0], used[-1] + 1), channel_margin, n_channels)[0]
        padded, inner_columns = _pad_slice(columns, pixel_margin, n_columns)
        tiles = (np.array(cube[channels, :, padded], "f4", order="C") for cube in (model, residual))
        box = slice(None), inner_rows, inner_columns
        estimate = wiener.estimate(next(tiles), next(tiles), box, mask[channels, :, columns])
        result[channels, :, columns] = estimate * sigma[channels, inner_rows, columns]

    tile_starts = range(used_columns[0], used_columns[-1] + 1, TILE_WIDTH_PIXELS)
    list(map_in_threads(filter_tile, tile_starts, max_tasks=2))
    mask &= np.any(result > 0, axis=0, where=mask)  # A spectrum of zeros has no moments.
    result[~mask] = np.nan
    return result


def _pad_slice(span: slice, margin: int, size: int) -> tuple[slice, slice]:
    """Extend ``span`` by ``margin`` at both ends, within an axis of length ``size``.

    Returns
    -------
    padded, inner : slice
        The extended slice, and the position of ``span`` relative to its start.
    """
    start = max(span.start - margin, 0)
    return slice(start, min(span.stop + margin, size)), slice(span.start - start, span.stop - start)

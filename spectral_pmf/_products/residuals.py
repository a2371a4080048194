"""Diagnostics that compare a fit with its data: outliers, residual statistics and single pixels."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import QTable

from .._blocks.runners import map_in_threads
from .._io.output_objects import LAZY_CHUNK_VOXELS
from .._runtime import serial_blas
from .._solver.amplitudes import OUTLIER_SIGMA
from .._typing import Array
from .._validation import check_integer
from .cube_fit import CubeFit
from .cubes import combine_factors, compute_residual_rows, read_data_rows, split_rows
from .tables import build_table

# Verifying a cube reads at most this many rows, so that opening a large result stays fast.
MAX_VERIFIED_ROWS = 64


class ResidualSummary(NamedTuple):
    """Statistics of the standardized residuals, which are the residuals divided by their sigma."""

    mean: Array  #: (channels,) the mean over the pixels
    rms: Array  #: (channels,) the root mean square over the pixels
    edges: Array  #: (bins + 1,) the bin edges of the histogram, in sigma
    density: Array  #: (bins,) the probability density in each bin


@serial_blas
def is_chi2_reproduced(fit: CubeFit) -> bool:
    """Return whether the cube of ``fit`` gives the stored ``pixel_chi2``, in evenly spaced rows."""
    n_channels, _, n_columns = fit.grid.shape
    fitted_rows = np.flatnonzero(fit.mask.footprint.any(1))
    max_rows = min(len(fitted_rows), MAX_VERIFIED_ROWS)
    row_count = int(np.clip(LAZY_CHUNK_VOXELS // (n_channels * n_columns), 1, max_rows))
    model = combine_factors(fit)
    for row in fitted_rows[(2 * np.arange(row_count) + 1) * len(fitted_rows) // (2 * row_count)]:
        rows = slice(row, row + 1)
        sigma = fit.noise.read_sigma(rows)
        data = read_data_rows(fit, rows)
        residual = data - model.predict_rows(fit.noise, rows)
        chi2, power = (np.nansum((values / sigma) ** 2, 0, float) for values in (residual, data))
        stored_chi2 = fit.mask.embed(fit.pixel_chi2[fit.mask.get_pixel_slice(rows)], rows)
        # The single-precision round-off in a pixel's chi2 grows with the power of its data.
        if (np.abs(chi2 - stored_chi2) > 1e-3 * (1 + stored_chi2) + 1e-5 * power).any():
            return False
    return True


@serial_blas
def find_outliers(fit: CubeFit) -> QTable:
    """Return a table of the voxels whose standardized residual exceeds `OUTLIER_SIGMA` in size."""

    def find_in_rows(residual: Array, rows: slice) -> Array:
        indices = np.flatnonzero(np.abs(residual) > OUTLIER_SIGMA)
        channel, y, x = np.unravel_index(indices, residual.shape)
        return np.stack([channel, y + rows.start, x, residual.ravel()[indices]])

    *voxels, residual = np.hstack(list(_map_residuals(fit, find_in_rows)))
    columns = {name: index.astype(int) for name, index in zip(("channel", "y", "x"), voxels)}
    return build_table({**columns, "residual": residual}, fit.grid)


@serial_blas
def summarize_residuals(fit: CubeFit) -> ResidualSummary:
    """Return the per-channel statistics and the histogram of the standardized residuals."""
    edges = np.linspace(-8, 8, 81)

    def sum_rows(residual: Array, rows: slice) -> Array:
        """Return each channel's count, sum and sum of squares, followed by the histogram."""
        residual = residual.reshape(len(residual), -1)
        valid = np.isfinite(residual)
        # There are 5 bins per sigma. Two outer bins take the tails and NaNs, and are dropped.
        bins = np.fmin(np.fmax((residual - edges[0]) * np.float32(5) + 1, 0), len(edges))
        histogram = np.bincount(bins.astype(np.intp).ravel(), minlength=len(edges) + 1)[1:-1]
        np.copyto(residual, 0, where=~valid)
        squares = np.einsum("ci,ci->c", residual, residual)
        return np.hstack([valid.sum(1), residual.sum(1), squares, histogram])

    totals = sum(_map_residuals(fit, sum_rows))
    counts, sums, squares, histogram = np.split(totals, fit.grid.shape[0] * np.arange(1, 4))
    density = histogram / counts.sum() / np.diff(edges)
    counts[counts == 0] = np.nan
    return ResidualSummary(sums / counts, np.sqrt(squares / counts), edges, density)


def extract_pixel_spectra(
    fit: CubeFit, x: Any, y: Any
) -> tuple[int, int, Array | None, Array, Array]:
    """Return the data, noise and model in column ``x`` and row ``y``, or at the SkyCoord ``x``.

    Returns
    -------
    x, y : int
        The pixel's column and row.
    data : ndarray or None
        (channels,) the baseline-subtracted spectrum; None if ``fit`` has no cube.
    sigma : ndarray
        (channels,) the noise; NaN in the voxels that were not fitted.
    spectra : ndarray
        (rank, channels) the contribution of each factor.
    """
    if isinstance(x, SkyCoord):
        x, y = np.nan_to_num(np.rint(x.to_pixel(fit.grid.celestial)), nan=-1).ravel().tolist()
    _, ny, nx = fit.grid.shape
    if y is None or not (0 <= x < nx and 0 <= y < ny):
        raise ValueError(f"Give x from 0 to {nx - 1} and y from 0 to {ny - 1}; got x={x}, y={y}.")
    x, y = check_integer(x, "x", 0), check_integer(y, "y", 0)
    if not fit.mask.footprint[y, x]:
        raise ValueError(f"Pixel x={x}, y={y} was not fitted: it is blank, or outside region.")
    rows = slice(y, y + 1)
    sigma = fit.noise.read_sigma(rows)[:, 0, x]
    data = None
    if fit.observation is not None:
        data = np.where(np.isnan(sigma), np.nan, read_data_rows(fit, rows)[:, 0, x])
    pixel = fit.mask.get_pixel_slice(rows).start + np.count_nonzero(fit.mask.footprint[y, :x])
    models = (combine_factors(fit, [k]).select_pixels(np.array([pixel])) for k in range(fit.rank))
    return x, y, data, sigma, np.array([model.predict(fit.noise.dtype)[:, 0] for model in models])


def _map_residuals(fit: CubeFit, function: Callable[[Array, slice], Any]) -> Iterator[Any]:
    """Return ``function(residual, rows)`` for each slice of rows, computed in threads.

    ``residual`` is (channels, rows, columns), standardized, and has the sign of the input cube.
    """
    model = combine_factors(fit)

    def apply_to_rows(rows: slice) -> Any:
        residual = compute_residual_rows(fit, model, rows)
        residual /= fit.noise.read_sigma(rows)
        return function(-residual if fit.absorption else residual, rows)

    return map_in_threads(apply_to_rows, split_rows(fit))

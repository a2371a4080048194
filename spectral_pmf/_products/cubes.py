"""The model, baseline and residual of a fit, as lazy cubes that are computed by slices of rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._io.output_objects import LAZY_CHUNK_VOXELS, RowFunction, make_lazy_cube
from .._measure.composite import CompositeModel, combine_segments, get_fitted_model
from .._measure.profiles import get_unbiased_model
from .._typing import Array
from .cube_fit import CubeFit


def combine_factors(
    fit: CubeFit, factors: Sequence[int] | None = None, get_model: Callable = get_fitted_model
) -> CompositeModel:
    """Return the model that is the sum of ``factors``; by default, of all the factors.

    ``get_model(segment)`` returns the line model and the amplitudes to use for each segment.
    """
    selection = fit.iterate_segments(range(fit.rank) if factors is None else factors)
    segments = (segment.select_factors(indices) for segment, indices, _ in selection)
    return combine_segments(fit.dataset, segments, get_model)


def make_model_cube(fit: CubeFit, factors: list[int], unbiased: bool, with_baseline: bool) -> Any:
    """Return the lazy cube of the sum of ``factors``, plus the baseline if ``with_baseline``.

    If ``unbiased``, it is the model that gives the fluxes; otherwise the one that minimizes chi2.
    """
    model = combine_factors(fit, factors, get_unbiased_model if unbiased else get_fitted_model)
    predict = partial(model.predict_rows, fit.noise)
    return make_output_cube(fit, partial(_add_baseline, fit, predict) if with_baseline else predict)


def make_baseline_cube(fit: CubeFit) -> Any:
    """Return the lazy cube of the baseline of ``fit``."""
    return make_model_cube(fit, [], unbiased=False, with_baseline=True)


def make_residual_cube(fit: CubeFit) -> Any:
    """Return the lazy cube of the data minus the baseline and all the factors."""
    fit.require_cube("The residual")
    return make_output_cube(fit, partial(compute_residual_rows, fit, combine_factors(fit)))


def make_output_cube(fit: CubeFit, compute_rows: RowFunction, min_rows: int = 1) -> Any:
    """Return a lazy cube with the coordinates, beams and sign of the input cube.

    ``compute_rows(rows)`` returns the (channels, rows, columns) values with the sign of ``fit``,
    which is reversed for absorption. Each dask chunk has at least ``min_rows`` rows.
    """
    if fit.absorption:
        compute_rows = partial(_flip_sign, compute_rows)
    template = fit.observation and fit.observation.cube
    return make_lazy_cube(fit.grid, compute_rows, fit.noise.dtype, template, min_rows)


def read_data_rows(fit: CubeFit, rows: slice) -> Array:
    """Return the (channels, rows, columns) baseline-subtracted data in ``rows`` of the cube."""
    return fit.require_cube("The residual").read_rows(rows, fit.dataset)


def compute_residual_rows(fit: CubeFit, model: CompositeModel, rows: slice) -> Array:
    """Return the (channels, rows, columns) data minus ``model``; NaN in flagged channels."""
    residual = read_data_rows(fit, rows)
    residual -= model.predict_rows(fit.noise, rows)
    residual[np.isnan(fit.noise.channel_sigma)] = np.nan
    return residual


def split_rows(fit: CubeFit) -> list[slice]:
    """Split the rows of the cube into slices that fit the memory budget."""
    n_channels, n_rows, n_columns = fit.grid.shape
    resources = fit.require_cube("The residual").resources
    step = max(1, resources.limit_chunk_voxels(LAZY_CHUNK_VOXELS // 4) // (n_channels * n_columns))
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def _add_baseline(fit: CubeFit, compute_rows: RowFunction, rows: slice) -> Array:
    """Return ``compute_rows(rows)`` plus the baseline, which can only be subtracted in place."""
    negated = -compute_rows(rows)
    fit.dataset.baseline.subtract_from(negated, rows)
    return np.subtract(0, negated, out=negated)


def _flip_sign(compute_rows: RowFunction, rows: slice) -> Array:
    """Return ``-compute_rows(rows)``. Unlike a closure, a `partial` of this can be pickled."""
    return -compute_rows(rows)

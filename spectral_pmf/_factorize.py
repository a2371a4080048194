"""Positive Matrix Factorization of a plain matrix, which has no coordinates."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from astropy import units as u
from numpy.typing import ArrayLike

from ._blocks.baseline import Baseline
from ._blocks.chunk_reader import ChunkReader
from ._blocks.chunks import Chunks, Resources
from ._blocks.first_pass import draw_sample, run_first_pass
from ._io.cube_reader import fill_masked_with_nan
from ._nmf.model import NMFModel
from ._nmf.optimize import optimize_multistart
from ._preprocess.calibration import Calibration
from ._preprocess.dataset import Dataset
from ._preprocess.detection.emission import Detection
from ._preprocess.noise.supplied import SigmaReader, convert_to_sigma, make_supplied_noise
from ._runtime import serial_blas
from ._solver.amplitudes import PixelSolution, solve_pixels
from ._solver.loop import MAX_ITER
from ._solver.options import FitOptions
from ._typing import Array
from ._validation import (
    check_fit_options,
    check_integer,
    check_noise_scale,
    check_rank,
    warn_unless_converged,
)


@dataclass(frozen=True, eq=False)
class Factorization:
    """The result of `~spectral_pmf.factorize`: ``G @ F`` approximates ``X``."""

    G: Array  #: Weights, (rows, rank). Each column has a maximum of one; a blank row is zero.
    F: Array  #: Profiles, (rank, columns), in order of their centroids.
    chi2: float  #: The sum of the squares of the residuals divided by their errors.
    converged: bool  #: Whether the fit converged within ``max_iter`` iterations.
    iterations: int  #: The number of iterations on the whole matrix.


@serial_blas
def factorize(
    X: ArrayLike,
    S: ArrayLike,
    rank: int,
    *,
    robust: bool = False,
    seed: int | None = 0,
    starts: int | None = None,
    max_iter: int = MAX_ITER,
    tolerance: float | None = None,
    progress: bool = True,
) -> Factorization:
    """Find G >= 0 and F >= 0 that minimise ``sum(((X - G @ F) / S) ** 2)``.

    Parameters
    ----------
    X : array-like
        The data, with one spectrum per row. Negative values are fitted as they are; NaN and masked
        values are excluded. The arithmetic is in single precision for ``float32``, and otherwise in
        double.
    S : array-like
        The errors: a number, one for each row or for each column, or one for each element. An
        element whose error is zero, infinite or NaN is excluded.
    rank : int
        The number of factors.
    robust, seed, starts, max_iter, tolerance, progress
        As in `~spectral_pmf.pmf`.

    Returns
    -------
    `~spectral_pmf.Factorization`

    Examples
    --------
    >>> fit = spectral_pmf.factorize([[1, 2, 1], [2, 4, 2], [3, 6, 3], [2, 4, 2]], 1.0, 1)
    >>> 3 * fit.G.T, fit.F / 3
    (array([[1., 2., 3., 2.]]), array([[1., 2., 1.]]))
    """
    check_integer(rank, "rank")
    options = FitOptions(robust, seed, *check_fit_options(starts, max_iter, tolerance))
    if isinstance(X, u.Quantity) and isinstance(S, u.Quantity):
        S = S.to(X.unit)
    data = _as_float_array(X)
    if data.ndim != 2 or not data.size:
        raise ValueError(f"X has shape {data.shape}; expected two dimensions, (spectra, channels).")
    resources = Resources(progress=progress)
    # The matrix is read as a cube whose map has a single column.
    reader = ChunkReader(data.T[:, :, None])
    chunks = Chunks(reader, resources, NMFModel.estimate_memory(rank), use_cache=True)
    errors = _parse_errors(_as_float_array(S), data.shape)
    first_pass = run_first_pass(chunks, np.ones((len(data), 1), bool), zero_is_data=True)
    noise = make_supplied_noise(errors, first_pass.footprint, data.shape[1], resources)
    noise = noise.restrict_to(first_pass.footprint, first_pass.valid_channels)
    if not noise.n_voxels:
        raise ValueError("Nothing to fit: no element has both a finite value and a positive error.")
    rank = check_rank(rank, *noise.shape)
    sample = draw_sample(chunks, first_pass)
    check_noise_scale(sample.data, noise.sigma)
    ones = np.ones(data.shape[1])
    calibration = Calibration(np.arange(len(ones)), ones, np.ones((len(data), 1)), ones)
    baseline = Baseline.create_empty(len(ones), (len(data), 1))
    dataset = Dataset(chunks, calibration, noise, baseline, Detection.create_empty(noise))
    dataset = replace(dataset, precomputed_sample=sample, dtype=data.dtype.type)
    dataset, optimum = optimize_multistart(dataset, rank, options)
    warn_unless_converged(optimum.converged, optimum.iterations)
    solution = PixelSolution(*dataset.blocks.gather(solve_pixels, model=optimum.model))

    G = np.zeros((len(data), rank))
    G[noise.mask.footprint[:, 0]] = solution.amplitudes.T
    peaks = G.max(0)
    G = G / np.where(peaks > 0, peaks, 1)
    F = cast(NMFModel, optimum.model.terms[0]).spectra * peaks[:, None]
    areas = F.sum(1)
    order = np.argsort(F @ np.arange(F.shape[1]) / np.where(areas > 0, areas, np.nan))
    chi2 = float(solution.chi2.sum())
    return Factorization(G[:, order], F[order], chi2, optimum.converged, optimum.iterations)


def _as_float_array(values: Any) -> Array:
    """Return ``values`` as an array with NaN where masked; float32 if no wider, else float64."""
    values = np.asarray(fill_masked_with_nan(values))
    if values.dtype.kind == "c":
        raise TypeError("Complex values cannot be fitted. Take their real part or amplitude.")
    is_single_precision = values.dtype.kind == "f" and values.dtype.itemsize <= 4
    return values.astype(np.float32 if is_single_precision else float, copy=False)


def _parse_errors(S: Array, shape: tuple[int, ...]) -> Array | SigmaReader:
    """Convert the errors ``S`` of a matrix of ``shape`` to those of a (columns, rows, 1) cube.

    Errors per row or column become an array that broadcasts to that shape, and errors per element
    a reader. Raise ValueError if the shape of ``S`` is ambiguous or does not match.
    """
    n_rows, n_columns = shape
    per_row, per_column = (n_rows, 1), (1, n_columns)
    if S.shape == (n_rows,) == (n_columns,) and n_rows > 1:
        raise ValueError(
            f"S has shape {S.shape}, which could be one error a row or one a column. Give it the "
            f"shape {per_row} or {per_column}."
        )
    if S.size == 1 or S.shape in ((n_rows,), per_row):
        return convert_to_sigma(S.astype(float).reshape(1, -1, 1))
    if S.shape in ((n_columns,), per_column):
        return convert_to_sigma(S.astype(float).reshape(-1, 1, 1))
    if S.shape != shape:
        raise ValueError(
            f"S has shape {S.shape}; expected a scalar, {per_row}, {per_column} or {shape}."
        )
    return SigmaReader(ChunkReader(S.T[:, :, None]))

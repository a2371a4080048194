"""Linear algebra of small matrices: packed normal equations, normalization and truncated SVD.

The *packed* layout of symmetric matrices is defined in `.kernels`. In the normal equations
``A x = B``, ``A`` is packed, and ``B`` and ``x`` are (rank, problems), with one problem per column.
"""

from functools import cache

import numpy as np
import scipy.linalg

from .._typing import Array
from .kernels import MAX_SWEEPS, SWEEP_TOLERANCE, sweep_coordinates

# Replaces a lower bound of minus infinity, and is within the range of single precision.
NO_LOWER_BOUND = -1e30
# Ridge as a fraction of the largest diagonal element. It is the rounding error of normal matrices
# from which the terms of blank voxels were subtracted.
RIDGE_FRACTION = 3e-6


@cache
def get_pair_indices(rank: int) -> tuple[Array, Array]:
    """Return the row indices and column indices of the elements of a packed (rank, rank) matrix."""
    return np.tril_indices(rank)


@cache
def get_unpack_indices(rank: int) -> Array:
    """Return the (rank, rank) indices that expand a packed matrix into a square one."""
    rows, columns = get_pair_indices(rank)
    indices = np.empty((rank, rank), int)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    return indices


@cache
def get_diagonal_indices(rank: int) -> Array:
    """Return the indices of the ``rank`` diagonal elements of a packed matrix."""
    return get_unpack_indices(rank).diagonal()


def multiply_row_pairs(factors: Array) -> Array:
    """Return the elementwise product of every pair of rows of ``factors``, in packed order."""
    rows, columns = get_pair_indices(len(factors))
    return factors[rows] * factors[columns]


def multiply_packed(A: Array, factors: Array) -> Array:
    """Multiply each column of the (rank, problems) ``factors`` by its packed matrix in ``A``."""
    indices = get_unpack_indices(len(factors))
    if A.shape[1] == 1:
        return A[indices, 0] @ factors
    return np.array([np.einsum("ji,ji->i", A[row], factors) for row in indices])


def refine_solution(
    A: Array, B: Array, factors: Array, exact: bool = False, bounds: Array | None = None
) -> None:
    """Move ``factors`` towards the bounded solution of ``A x = B`` by coordinate descent, in place.

    Parameters
    ----------
    A, B : ndarray
        The packed normal matrices and the (rank, problems) right-hand sides.
    factors : ndarray
        The C-ordered (rank, problems) initial values, which are overwritten.
    exact : bool, optional
        Whether to iterate to convergence, rather than for the few sweeps of one HALS step.
    bounds : ndarray, optional
        The (rank,) lower bounds, which may be minus infinity. The default is zero.
    """
    A, B = (np.ascontiguousarray(array, factors.dtype) for array in (A, B))
    bounds = np.zeros(len(B)) if bounds is None else bounds.clip(NO_LOWER_BOUND)
    exact_tolerance = 1e-6 if factors.dtype == np.float32 else 1e-14
    tolerance, max_sweeps = (exact_tolerance, 2000) if exact else (SWEEP_TOLERANCE, MAX_SWEEPS)
    sweep_coordinates(A, B, factors, bounds, tolerance, max_sweeps)


def solve_nonnegative(A: Array, B: Array, start: Array) -> Array:
    """Return the non-negative least-squares solution of ``A x = B``, iterating from ``start``."""
    factors = np.array(start, order="C")
    refine_solution(A, B, factors, exact=True)
    return factors


def solve_unconstrained(A: Array, B: Array, start: Array) -> Array:
    """Return the solution of the normal equations ``A x = B`` without bounds.

    In the null space of ``A``, the solution keeps the values of the (rank, problems) ``start``.

    ``A`` is packed: (pairs, problems), or (pairs, 1) if shared. ``B`` and the result are (rank,
    problems).
    """
    if A.shape[1] == 1:
        square = A[get_unpack_indices(len(B)), 0].astype(float)
        norms = np.sqrt(square.diagonal())
        scale = np.outer(norms, norms) + 1e-300
        inverse = np.linalg.pinv(square / scale, 1e-6, hermitian=True) / scale
        inverse[scale <= 1e-300] = 0
        return start + inverse.astype(start.dtype) @ (B - square.astype(start.dtype) @ start)
    factors = np.array(start, order="C")
    A, B = (np.array(array, factors.dtype, order="C") for array in (A, B))
    # Rounding can make the matrix of a mostly blank column indefinite, and the sweeps then diverge.
    diagonal = get_diagonal_indices(len(B))
    ridge = RIDGE_FRACTION * A[diagonal].max(1, keepdims=True)
    A[diagonal] += ridge * (A[diagonal] > 0)
    B += ridge * factors
    sweep_coordinates(A, B, factors, np.full(len(B), NO_LOWER_BOUND), 1e-6, 300)
    return factors


def normalize_peaks(spectra: Array) -> Array:
    """Return the (count, channels) ``spectra``, each scaled to a maximum of 1."""
    return spectra / np.maximum(spectra.max(1, keepdims=True), 1e-300)


def normalize_rows(rows: Array) -> Array:
    """Return ``rows``, each scaled to a Euclidean norm of 1. A row of zeros remains zero."""
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.maximum(norms, np.finfo(norms.dtype).tiny)


def compute_cosines(first: Array, second: Array) -> Array:
    """Return the matrix of cosine similarities between the rows of ``first`` and of ``second``."""
    return normalize_rows(first) @ normalize_rows(second).T


def orthonormalize_columns(columns: Array) -> Array:
    """Return an orthonormal basis of ``columns``, by QR decomposition.

    The diagonal of R is made non-negative, so that the signs do not depend on rounding errors.
    """
    Q, R = scipy.linalg.qr(columns, mode="economic", check_finite=False)
    Q *= np.where(R.diagonal() < 0, -1, 1).astype(Q.dtype)
    return Q


def compute_truncated_svd(X: Array, count: int) -> tuple[Array, Array]:
    """Compute the ``count`` leading singular values and left singular vectors of ``X``.

    The result is exact if ``X`` has few rows. Otherwise it comes from randomized subspace
    iteration, which is accurate for singular values that are well separated from the bulk.

    Returns
    -------
    squared_values : ndarray
        The squared singular values in decreasing order; at most ``min(X.shape)`` of them.
    vectors : ndarray
        The left singular vectors, as the columns of a (len(X), count) matrix.
    """
    count = min(count, *X.shape)
    dimension = min(count + 6, X.shape[1])
    subspace = None
    if len(X) > 2 * dimension + 24:
        subspace = X @ np.random.default_rng(0).standard_normal((X.shape[1], dimension), X.dtype)
        for _ in range(2):
            subspace = X @ (orthonormalize_columns(subspace).T @ X).T
        subspace = orthonormalize_columns(subspace)
        X = subspace.T @ X
    eigenvalues, vectors = np.linalg.eigh((X @ X.T).astype(float))
    vectors = np.ascontiguousarray(vectors[:, ::-1][:, :count], X.dtype)
    return eigenvalues[::-1][:count].clip(0), vectors if subspace is None else subspace @ vectors

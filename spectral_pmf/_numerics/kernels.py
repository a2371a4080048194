"""Compiled inner loops of hierarchical alternating least squares (HALS).

The data X are (m, n), the spectra F are (rank, m) and the amplitudes G are (rank, n), for m
channels and n pixels. Arrays are C-ordered with the long axis last, so that loops vectorise across
pixels (or, for the spectra, across channels).

Symmetric matrices are *packed* into a (rank * (rank + 1) // 2, problems) array. The first axis
holds the lower triangle, row by row. The second has one entry per problem, or a single entry if all
problems share the matrix.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np

from .._typing import Array

# Number of problems that are swept together, so that their unknowns stay in the L1 cache.
TILE_SIZE = 256
# In a HALS step, the sweeps stop when the decrease of chi2 falls to this fraction of that of the
# first sweep, or after MAX_SWEEPS.
SWEEP_TOLERANCE = 0.03
MAX_SWEEPS = 30
# Indices into the array of `create_momentum_state`.
BEST_CHI2, STEP_COUNT, STALL_COUNT, MOMENTUM_COEFFICIENT = range(4)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile ``function`` with numba on first use, with a disk cache if one is writable."""
    # Fast-math without the assumption that there is no NaN: NaN marks blank data.
    fastmath = {"reassoc", "contract", "arcp", "nsz"}
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.njit(function, fastmath=fastmath, **options)
    with suppress(RuntimeError, AttributeError):  # No writable directory, or JIT is disabled.
        compiled.enable_caching()
    return compiled


@compile_kernel
def sweep_coordinates(
    A: Array, B: Array, G: Array, bounds: Array, tolerance: float, max_sweeps: int
) -> None:
    """Minimise ``g'Ag - 2b'g`` subject to lower bounds by coordinate descent, in place.

    Parameters
    ----------
    A : ndarray
        The packed normal matrices. An unknown whose diagonal element is zero is not updated.
    B : ndarray
        The (rank, problems) right-hand sides, with one ``b`` per column.
    G : ndarray
        The (rank, problems) initial values, with one ``g`` per column. They are overwritten.
    bounds : ndarray
        The (rank,) lower bounds of ``g``.
    tolerance : float
        Stop when a sweep decreases the objective by this fraction of the first sweep's decrease.
    max_sweeps : int
        The maximum number of passes over the unknowns.
    """
    rank, n = B.shape
    is_shared = A.shape[1] == 1
    real = B.dtype.type
    zero = real(0)
    rounding_level = (4 * np.finfo(B.dtype).eps) ** 2
    residual = np.empty(TILE_SIZE, B.dtype)
    for start in range(0, n, TILE_SIZE):
        # Unsigned indices avoid the check for negative ones, which prevents vectorisation.
        first = np.uint64(start)
        width = np.uint64(min(TILE_SIZE, n - start))
        min_decrease = 0.0
        for iteration in range(max_sweeps):
            decrease = squared_norm = zero
            for k in range(rank):
                bound = real(bounds[k])
                for i in range(width):
                    residual[i] = B[k, first + i]
                for j in range(rank):
                    pair = k * (k + 1) // 2 + j if j < k else j * (j + 1) // 2 + k
                    if is_shared:
                        a = A[pair, 0]
                        for i in range(width):
                            residual[i] -= a * G[j, first + i]
                    else:
                        for i in range(width):
                            residual[i] -= A[pair, first + i] * G[j, first + i]
                pair = k * (k + 3) // 2
                if is_shared:
                    a = A[pair, 0]
                    inverse = real(1) / a if a > 1e-30 else zero
                    for i in range(width):
                        old = G[k, first + i]
                        new = old + residual[i] * inverse
                        new = new if new > bound else bound
                        G[k, first + i] = new
                        decrease += a * (new - old) * (new - old)
                        squared_norm += a * new * new
                else:
                    for i in range(width):
                        a = A[pair, first + i]
                        old = G[k, first + i]
                        new = old + residual[i] / a if a > real(1e-30) else old
                        new = new if new > bound else bound
                        G[k, first + i] = new
                        decrease += a * (new - old) * (new - old)
                        squared_norm += a * new * new
            if iteration == 0:
                min_decrease = tolerance * decrease
            if decrease <= max(min_decrease, rounding_level * squared_norm):
                break


@compile_kernel
def combine_rows(F: Array, X: Array) -> Array:
    """Return ``F @ X``, four rows of ``X`` and two rows of ``F`` at a time.

    ``F`` has so few rows that BLAS would spend as long copying ``X`` as multiplying.
    """
    rank, m = F.shape
    n = X.shape[1]
    padded = np.zeros((rank + 1, m + 3), X.dtype)
    for k in range(rank):
        for c in range(m):
            padded[k, c] = F[k, c]
    out = np.zeros((rank + rank % 2, n), X.dtype)
    for start in range(0, n, 4 * TILE_SIZE):
        first = np.uint64(start)
        width = np.uint64(min(4 * TILE_SIZE, n - start))
        for c in range(0, m, 4):
            c1, c2, c3 = min(c + 1, m - 1), min(c + 2, m - 1), min(c + 3, m - 1)
            for k in range(0, rank, 2):
                j = k + 1
                a0, a1, a2, a3 = padded[k, c], padded[k, c + 1], padded[k, c + 2], padded[k, c + 3]
                b0, b1, b2, b3 = padded[j, c], padded[j, c + 1], padded[j, c + 2], padded[j, c + 3]
                for offset in range(width):
                    i = first + offset
                    x0, x1, x2, x3 = X[c, i], X[c1, i], X[c2, i], X[c3, i]
                    out[k, i] += a0 * x0 + a1 * x1 + a2 * x2 + a3 * x3
                    out[j, i] += b0 * x0 + b1 * x1 + b2 * x2 + b3 * x3
    return out[:rank]


@compile_kernel
def correlate_rows(G: Array, X: Array) -> Array:
    """Return ``G @ X.T``, four rows of ``X`` and two rows of ``G`` at a time."""
    rank, n = G.shape
    m = len(X)
    out = np.empty((rank, m), X.dtype)
    zero = X.dtype.type(0)
    for c in range(0, m, 4):
        c1, c2, c3 = min(c + 1, m - 1), min(c + 2, m - 1), min(c + 3, m - 1)
        for k in range(0, rank, 2):
            j = min(k + 1, rank - 1)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero
            for i in range(n):
                g, h, x0, x1, x2, x3 = G[k, i], G[j, i], X[c, i], X[c1, i], X[c2, i], X[c3, i]
                a0, a1, a2, a3 = a0 + g * x0, a1 + g * x1, a2 + g * x2, a3 + g * x3
                b0, b1, b2, b3 = b0 + h * x0, b1 + h * x1, b2 + h * x2, b3 + h * x3
            out[k, c] = a0
            out[k, c1] = a1
            out[k, c2] = a2
            out[k, c3] = a3
            out[j, c] = b0
            out[j, c1] = b1
            out[j, c2] = b2
            out[j, c3] = b3
    return out


@compile_kernel
def compute_gram_overlap(G: Array, B: Array) -> tuple[Array, float]:
    """Compute the two sums of the (rank, n) arrays ``G`` and ``B`` from which chi2 follows.

    Both are in double precision, because chi2 is a small difference of large terms.

    Returns
    -------
    gram : ndarray
        The Gram matrix ``G @ G.T``, packed in one column.
    overlap : float
        The inner product ``sum(G * B)``.
    """
    rank, n = G.shape
    gram = np.empty((rank * (rank + 1) // 2, 1))
    overlap = 0.0
    for k in range(rank):
        for i in range(n):
            overlap += np.float64(G[k, i]) * B[k, i]
        for j in range(k + 1):
            total = 0.0
            for i in range(n):
                total += np.float64(G[k, i]) * G[j, i]
            gram[k * (k + 1) // 2 + j, 0] = total
    return gram, overlap


@compile_kernel
def sum_packed_traces(P: Array, Q: Array) -> float:
    """Return the sum of ``trace(P @ Q)`` over all problems, for packed arrays of equal shape."""
    total = 0.0
    row = 0
    diagonal = 0
    for pair in range(len(P)):
        pair_sum = 0.0
        for i in range(P.shape[1]):
            pair_sum += np.float64(P[pair, i]) * Q[pair, i]
        if pair == diagonal:
            row += 1
            diagonal += row + 1
            total += pair_sum
        else:
            total += 2 * pair_sum
    return total


@compile_kernel
def create_momentum_state() -> Array:
    """Return the initial state of an iteration with Nesterov momentum, for `accept_step`.

    The array holds the lowest chi2, the step count, the stall count and the momentum coefficient.
    """
    state = np.zeros(4)
    state[BEST_CHI2] = 1e300
    return state


@compile_kernel
def accept_step(state: Array, chi2: float, tolerance: float) -> bool:
    """Update the momentum ``state`` for a step that reached ``chi2``; return whether to accept it.

    An extrapolated step that increases chi2 is rejected, and the next step has no momentum. A step
    that changes chi2 by at most ``tolerance`` (absolute) counts as a stall.
    """
    decrease = state[BEST_CHI2] - chi2
    has_momentum = state[MOMENTUM_COEFFICIENT] > 0
    if abs(decrease) > tolerance:
        state[STALL_COUNT] = 0
    else:
        # With momentum, a single small change may be a turning point of an oscillation.
        state[STALL_COUNT] += 1 if has_momentum else 2
    if has_momentum and decrease < 0:
        state[STEP_COUNT] //= 2
        state[MOMENTUM_COEFFICIENT] = 0
        return False
    state[BEST_CHI2] = chi2
    state[MOMENTUM_COEFFICIENT] = state[STEP_COUNT] / (state[STEP_COUNT] + 3)
    state[STEP_COUNT] += 1
    return True


@compile_kernel
def has_converged(state: Array) -> bool:
    """Return whether the last step stalled without momentum, or the last two stalled with it."""
    return state[STALL_COUNT] >= 2


@compile_kernel
def _convert_packed(packed: Array, like: Array) -> Array:
    """Return the single-column matrix ``packed``, converted to the dtype of the array ``like``."""
    converted = np.empty((len(packed), 1), like.dtype)
    for pair in range(len(packed)):
        converted[pair, 0] = packed[pair, 0]
    return converted


@compile_kernel
def run_uniform_step(
    data: Array, spectra: Array, coordinates: Array, G: Array, n_rounds: int
) -> tuple[Array, Array, float]:
    """Update the amplitudes ``G`` in place, for uniform weights.

    This fuses the operations of the general step into one call, because each call from Python has
    to wait for the global interpreter lock.

    Parameters
    ----------
    data : ndarray
        The (m, n) data in units of the noise, on the channels or on an orthonormal basis.
    spectra : ndarray
        The (rank, channels) spectra, in units of each channel's noise.
    coordinates : ndarray
        The (rank, m) coordinates of ``spectra`` on the basis of ``data``.
    G : ndarray
        The (rank, n) initial amplitudes, which are overwritten.
    n_rounds : int
        The number of calls of `sweep_coordinates`.

    Returns
    -------
    gram : ndarray
        ``G @ G.T``, packed.
    stacked_data : ndarray
        ``G @ data.T``, of shape (rank, m).
    delta_chi2 : float
        The decrease of chi2 relative to a model of zero.
    """
    spectra_gram = compute_gram_overlap(spectra, spectra)[0]
    A = _convert_packed(spectra_gram, G)
    B = combine_rows(coordinates, data)
    for _ in range(n_rounds):
        sweep_coordinates(A, B, G, np.zeros(len(G)), SWEEP_TOLERANCE, np.int64(MAX_SWEEPS))
    gram, overlap = compute_gram_overlap(G, B)
    return gram, correlate_rows(G, data), 2 * overlap - sum_packed_traces(spectra_gram, gram)


@compile_kernel
def run_hals(
    sketch: tuple[Array, Array, float], F: Array, G: Array, tolerance: float, max_iter: int
) -> float:
    """Factorize a small matrix by HALS with momentum, in place, and return the lowest chi2.

    The loop is compiled because an iteration takes microseconds, less than the overhead of the
    interpreter.

    Parameters
    ----------
    sketch : tuple
        ``(Y, basis, sum_of_squares)``. The matrix is ``basis.T @ Y``, where ``basis`` has
        orthonormal rows, and ``sum_of_squares`` is the chi2 of a model of zero.
    F, G : ndarray
        The initial spectra and amplitudes, which are overwritten.
    tolerance : float
        The relative change of chi2 at which the iteration has converged.
    max_iter : int
        The maximum number of iterations.
    """
    Y, basis, sum_of_squares = sketch
    state = create_momentum_state()
    trial = F.copy()
    bounds = np.zeros(len(F))
    for _ in range(max_iter):
        coordinates = correlate_rows(trial, basis)
        gram, B, delta_chi2 = run_uniform_step(Y, trial, coordinates, G, np.int64(1))
        chi2 = sum_of_squares - delta_chi2
        A, B = _convert_packed(gram, G), combine_rows(B, basis)
        sweep_coordinates(A, B, trial, bounds, SWEEP_TOLERANCE, np.int64(MAX_SWEEPS))
        is_accepted = accept_step(state, chi2, tolerance * abs(chi2) + 1e-9 * sum_of_squares)
        for k in range(F.shape[0]):
            for c in range(F.shape[1]):
                new = trial[k, c] if is_accepted else F[k, c]
                trial[k, c] = max(new + state[MOMENTUM_COEFFICIENT] * (new - F[k, c]), 0)
                F[k, c] = new
        if has_converged(state):
            break
    return state[BEST_CHI2]

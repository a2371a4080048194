"""Multistart search for the global minimum of chi2, on a sketch of the data.

Each start is minimized by hierarchical alternating least squares (HALS). ``F`` holds noise-scaled
(rank, channels) spectra, and ``G`` their (rank, pixels) amplitudes in the sketch.
"""

from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from .._blocks.block import Block
from .._blocks.runners import map_in_threads
from .._numerics.kernels import run_hals
from .._numerics.linear import compute_cosines, normalize_rows
from .._typing import Array
from .model import remove_channel_scale
from .sketch import Sketch, build_sketch

# Easy cubes need only this many starts.
MIN_STARTS = 6
# Difficult cubes improve little with more starts than this.
MAX_STARTS = 60
# Limit on the number of starts times the squared rank, to which their cost is proportional.
MAX_SEARCH_COST = 7200
# Starts between tests of the stopping rule. It is fixed, so results do not depend on the machine.
BATCH_SIZE = 6
# The search stops when this many independent starts have reached the lowest minimum.
MIN_AGREEING_STARTS = 5
# It also stops when more than this fraction of the independent starts have.
MIN_AGREEING_FRACTION = 0.8
# Relative change of chi2 at which a start has converged, which is about its rounding error.
HALS_TOLERANCE = 2e-6
# A start that has not converged stops after this many iterations.
HALS_MAX_ITER = 300
# Two starts that stopped near the same minimum differ by up to this fraction of chi2.
SAME_MINIMUM_CHI2_FRACTION = 3e-5
# Their spectra have at least this cosine similarity.
SAME_MINIMUM_COSINE = 0.995
# The sketch can misorder minima that differ by less than this fraction of chi2.
CANDIDATE_CHI2_FRACTION = 0.02
# At most this many of those minima are compared on the data, since each comparison is a fit.
MAX_CANDIDATES = 6


class Minimum(NamedTuple):
    """A local minimum of chi2 on the sketch."""

    chi2: float
    F: Array  #: (rank, channels)
    G: Array  #: (rank, pixels)


def find_starts(
    sketch: Sketch, channel_scale: Array, rank: int, n_starts: int | None, rng: Generator
) -> list[Array]:
    """Return the (rank, channels) spectra of the lowest distinct minima, in order of chi2.

    After the first batch, every second start is a mutation of the lowest minimum, in which one
    factor is reinitialized. The other starts are independent.

    Parameters
    ----------
    sketch : Sketch
        The compressed data.
    channel_scale : ndarray
        The (channels,) noise scaling of ``sketch``, which is removed from the result.
    rank : int
        The number of factors.
    n_starts : int or None
        The number of starts. If None, starts are added until they agree or reach a limit.
    rng : Generator
        The source of the random starts.
    """
    max_starts = n_starts or int(np.clip(MAX_SEARCH_COST // rank**2, MIN_STARTS, MAX_STARTS))
    minima: list[Minimum] = []
    independent: list[Minimum] = []
    while len(minima) < max_starts:
        indices = range(len(minima), min(len(minima) + BATCH_SIZE, max_starts))
        parents = [minima[0] if minima and index % 2 and rank > 1 else None for index in indices]
        jobs = list(zip(indices, parents, rng.spawn(len(indices))))
        batch = list(map_in_threads(lambda job: _run_start(sketch, rank, *job), jobs))
        minima = sorted(minima + batch, key=attrgetter("chi2"))
        independent += [minimum for minimum, parent in zip(batch, parents) if parent is None]
        n_agreeing = sum(_is_same_minimum(minima[0], minimum) for minimum in independent)
        is_confirmed = n_agreeing >= MIN_AGREEING_STARTS and len(minima) >= 3 * BATCH_SIZE
        starts_agree = is_confirmed or n_agreeing > MIN_AGREEING_FRACTION * len(independent)
        # A higher rank has more local minima, and so needs more starts.
        if n_starts is None and starts_agree and len(minima) > rank - 3:
            break
    candidates = minima[:1]
    for minimum in minima[1:]:
        is_close = minimum.chi2 < minima[0].chi2 * (1 + CANDIDATE_CHI2_FRACTION)
        if is_close and not any(_is_same_minimum(minimum, other) for other in candidates):
            candidates.append(minimum)
    spectra = (normalize_rows(minimum.F) for minimum in candidates[:MAX_CANDIDATES])
    return [remove_channel_scale(F, channel_scale) for F in spectra]


def initialize_from_spectra(block: Block, spectra: Array, rank: int) -> Array:
    """Return (rank, channels) initial spectra, derived from the ``spectra`` of another rank.

    The strongest of ``spectra`` are retained. If there are too few, the others are initialized from
    the residual. All are then fitted to a sketch of ``block``.
    """
    rng = np.random.default_rng(0)
    sketch = build_sketch(block, rank, rng)
    scaled = spectra * block.channel_scale
    strongest = scaled[np.argsort(-np.linalg.norm(scaled, axis=1))[:rank]]
    F = np.zeros((rank, len(block.channel_scale)), np.float32)
    F[: len(strongest)] = normalize_rows(strongest)
    G = np.zeros((rank, sketch.Y.shape[1]), np.float32)
    return remove_channel_scale(normalize_rows(_minimize(sketch, F, G, rng).F), block.channel_scale)


def _run_start(
    sketch: Sketch, rank: int, index: int, parent: Minimum | None, rng: Generator
) -> Minimum:
    """Return the minimum from the start ``index``: a mutation of ``parent``, or else a new start.

    The initial spectra of the start with index 0 are deterministic.
    """
    if parent is None:
        F = _select_distinct_spectra(sketch, rank, rng if index else None)
        G = np.zeros((rank, sketch.Y.shape[1]), np.float32)
    else:
        F, G = parent.F.copy(), parent.G.copy()
        _reset_factor(sketch, F, G, int(rng.integers(rank)), rng)
    return _minimize(sketch, F, G, rng)


def _minimize(sketch: Sketch, F: Array, G: Array, rng: Generator) -> Minimum:
    """Run HALS on ``F`` and ``G`` in place; restart up to twice with any zero factors reset."""
    for is_last in (False, False, True):
        chi2 = run_hals(sketch[:3], F, G, HALS_TOLERANCE, HALS_MAX_ITER)
        zero_factors = np.flatnonzero(~(F.any(1) & G.any(1))).tolist()
        if is_last or not zero_factors:
            break
        for k in zero_factors:
            _reset_factor(sketch, F, G, k, rng)
    return Minimum(chi2, F, G)


def _select_distinct_spectra(sketch: Sketch, rank: int, rng: Generator | None) -> Array:
    """Return the normalized spectra of ``rank`` pixels, by the successive projection algorithm.

    Each pixel is the one with the largest norm orthogonal to the previous ones. With ``rng``, it is
    instead drawn with a probability proportional to the square of that norm.
    """
    residual = sketch.Y[:rank].copy()
    pixels = []
    for _ in range(rank):
        squares = np.einsum("ki,ki->i", residual, residual)
        pixel = squares.argmax() if rng is None else _draw_index(squares, rng)
        pixels.append(pixel)
        unit_vector = residual[:, pixel] / np.sqrt(max(squares[pixel], 1e-30))
        residual -= np.outer(unit_vector, unit_vector @ residual)
    return _make_nonnegative(sketch.Y[:, pixels].T @ sketch.basis)


def _reset_factor(sketch: Sketch, F: Array, G: Array, k: int, rng: Generator) -> None:
    """Set ``F[k]`` to the residual of a random, poorly fitted pixel, and ``G[k]`` to zero."""
    residual = sketch.Y - (sketch.basis @ F.T) @ G
    pixel = _draw_index(np.einsum("ki,ki->i", residual, residual, dtype=float) ** 2, rng)
    F[k] = _make_nonnegative((residual[:, pixel] @ sketch.basis)[None])
    G[k] = 0


def _draw_index(weights: Array, rng: Generator) -> int:
    """Draw an index with a probability proportional to its element of ``weights``."""
    cumulative = np.cumsum(weights)
    return min(int(cumulative.searchsorted(rng.random() * cumulative[-1])), len(weights) - 1)


def _make_nonnegative(spectra: Array) -> Array:
    """Return the positive part of the (count, channels) ``spectra``, scaled to unit norm."""
    # A small multiple of the negative part prevents an all-negative spectrum from becoming zero.
    return normalize_rows(np.maximum(spectra, -1e-3 * spectra))


def _is_same_minimum(first: Minimum, second: Minimum) -> bool:
    """Return whether two minima have the same chi2, or the same spectra in any order."""
    if abs(first.chi2 - second.chi2) <= SAME_MINIMUM_CHI2_FRACTION * abs(first.chi2):
        return True
    cosines = compute_cosines(first.F, second.F)
    return bool(min(cosines.max(0).min(), cosines.max(1).min()) > SAME_MINIMUM_COSINE)

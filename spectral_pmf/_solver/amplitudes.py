"""The amplitude step: bounded least squares in each pixel of a block, for all terms jointly.

``G`` holds the (size, pixels) amplitudes, divided by each pixel's noise, and ``A G = B`` are their
normal equations. A block stores ``G`` as the warm start of the next step, unless that step is
``cold``, in which case it starts from zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._blocks.block import Block
from .._blocks.kernels import compute_quadratic_forms, sum_column_products
from .._numerics.linear import (
    get_diagonal_indices,
    get_unpack_indices,
    refine_solution,
    solve_unconstrained,
)
from .._typing import Array
from .terms import Model, PixelFit, Totals

# Threshold of the Huber loss: a robust fit reduces the weights of residuals above it.
OUTLIER_SIGMA = 4.0
# A cold start needs this many rounds of coordinate sweeps, or of reweighting, instead of one.
COLD_ROUNDS = 3
# Up to this ratio of the data's sum of squares to chi2, chi2 is accurate as their difference.
MAX_CANCELLATION_RATIO = 200


class PixelSolution(NamedTuple):
    """The per-pixel results of a fit, with the amplitudes no longer divided by the noise."""

    amplitudes: Array  #: (size, pixels)
    unconstrained: Array  #: (size, pixels) amplitudes refitted without bounds, for unbiased fluxes
    chi2: Array  #: (pixels,)
    voxel_counts: Array  #: (pixels,) number of voxels that are not blank


def compute_block_totals(block: Block, index: int, cold: bool, model: Model) -> Totals:
    """Update the amplitudes of ``block``; return its chi2 and its sums for the term ``index``."""
    term = model.terms[index]
    can_fuse = len(model.terms) == 1 and not model.robust and model.pixel_weights is None
    if can_fuse and (totals := term.run_fused_step(block, cold)):
        return totals
    fit = _build_pixel_fit(block, model, index, cold)
    chi2 = fit.chi2.sum() if fit.pixel_weights is None else fit.chi2 @ fit.pixel_weights
    return Totals(term.accumulate_sums(fit), float(chi2), block.rounding_variance)


def compute_block_arrays(
    block: Block, function: Callable[[Any, PixelFit], tuple], index: int, cold: bool, model: Model
) -> tuple:
    """Update the amplitudes of ``block``; return ``function(term, fit)`` for the term ``index``."""
    return function(model.terms[index], _build_pixel_fit(block, model, index, cold))


def solve_amplitudes(block: Block, model: Model) -> float:
    """Solve exactly for the amplitudes, store them in ``block``, and return the total loss."""
    return float(_update_amplitudes(block, model, cold=False, exact=True)[2].sum())


def solve_pixels(block: Block, model: Model, unbiased: Model | None = None) -> PixelSolution:
    """Solve exactly for the amplitudes of ``model`` in ``block``, and compute each pixel's chi2.

    The unconstrained amplitudes are those of the model ``unbiased``. Without it, they are the
    constrained amplitudes of ``model``.
    """
    weighted, G, chi2 = _update_amplitudes(block, model, cold=False, exact=True)
    signed = solve_unconstrained(*_build_equations(weighted, unbiased, G), G) if unbiased else G
    # The loss from the normal equations saves computing the residual, unless it differs from chi2
    # or is dominated by cancellation error.
    is_chi2 = block.is_separable and not (model.robust or any(t.is_penalised for t in model.terms))
    is_precise = is_chi2 and MAX_CANCELLATION_RATIO * chi2.sum() > block.sum_of_squares
    if block.is_in_channel_basis and not is_precise:
        chi2 = block.weights.compute_chi2(compute_residual(block, model, G), block.data)
    sigma = block.sigma
    if G.dtype == np.float32 and 1e-25 < sigma.min() <= sigma.max() < 1e25:
        sigma = sigma.astype(np.float32)  # This halves the memory of the maps.
    voxel_counts = block.weights.count_valid_voxels(block.data)
    return PixelSolution(G * sigma, signed * sigma, chi2.clip(0), voxel_counts)


def compute_residual(block: Block, model: Model, G: Array) -> Array:
    """Return the (channels, pixels) data minus ``model``, in units of the separable noise."""
    return block.get_values() - model.predict(G, block.channel_scale)


def _build_pixel_fit(block: Block, model: Model, index: int, cold: bool) -> PixelFit:
    """Update the amplitudes of ``block``, and subtract all terms but ``index`` from its data."""
    exact = any(term.needs_exact_amplitudes for term in model.terms)
    block, G, chi2 = _update_amplitudes(block, model, cold, exact)
    rows = list(model.iterate_terms())[index][1]
    if len(model.terms) > 1:
        other_amplitudes = G.copy()
        other_amplitudes[rows] = 0
        block = block.with_values(compute_residual(block, model, other_amplitudes))
    return PixelFit(block, G[rows], chi2, model.pixel_weights)


def _update_amplitudes(
    block: Block, model: Model, cold: bool, exact: bool
) -> tuple[Block, Array, Array]:
    """Update the amplitudes stored in ``block``: to convergence if ``exact``, else by a few sweeps.

    If ``cold``, the block's warm start is discarded, and the amplitudes start from zero.

    Returns
    -------
    block : Block
        The block, with Huber weights if the model is robust.
    G : ndarray
        The (size, pixels) amplitudes.
    loss : ndarray
        The (pixels,) chi2 or Huber loss, including any penalty.
    """
    G, cold = block.get_warm_amplitudes(model.size, cold)
    squares = block.pixel_squares
    if model.robust:
        block, excess_loss = _apply_huber_weights(block, model, G, cold)
        squares = block.pixel_squares + excess_loss
    A, B = _build_equations(block, model, G)
    for _ in range(COLD_ROUNDS if cold and not exact else 1):
        refine_solution(A, B, G, exact, model.lower_bounds)
    return block, G, squares - 2 * sum_column_products(G, B) + compute_quadratic_forms(A, G)


def _build_equations(block: Block, model: Model, G: Array) -> tuple[Array, Array]:
    """Return the normal equations ``(A, B)``, and zero ``G`` where the diagonal of A is zero."""
    is_joint = len(model.terms) > 1
    A, B = _join_equations(block, model) if is_joint else model.terms[0].build_equations(block)
    if A.shape[1] > 1:
        G *= A[get_diagonal_indices(len(G))] > 0
    return A, B


def _join_equations(block: Block, model: Model) -> tuple[Array, Array]:
    """Assemble the normal equations ``(A, B)`` from those of each term and their cross terms.

    ``A`` has a single column if all of its submatrices are shared by the pixels.
    """
    indices = get_unpack_indices(model.size)
    terms = list(model.iterate_terms())
    submatrices, right_sides = [], []
    for term_index, (term, rows) in enumerate(terms):
        A, B = term.build_equations(block)
        submatrices.append((indices[rows, rows], A[get_unpack_indices(term.size)]))
        right_sides.append(B)
        for earlier_term, earlier_rows in terms[:term_index]:
            cross_terms = earlier_term.compute_cross_terms(block, term.shared_spectra)
            submatrices.append((indices[earlier_rows, rows], cross_terms))
    n_columns = max(submatrix.shape[2] for _, submatrix in submatrices)
    A = np.empty((indices.max() + 1, n_columns), block.data.dtype)
    for packed_indices, submatrix in submatrices:
        A[packed_indices] = submatrix
    return A, np.vstack(right_sides, dtype=A.dtype)


def _apply_huber_weights(block: Block, model: Model, G: Array, cold: bool) -> tuple[Block, Array]:
    """Reweight ``block`` for the Huber loss, by iteratively reweighted least squares.

    The weights follow from the residual of ``G``. If ``cold``, ``G`` is first fitted, in place.

    Returns
    -------
    weighted : Block
        The block with the Huber weights.
    excess_loss : ndarray
        The (pixels,) Huber loss minus the chi2 with those weights.
    """
    W = block.get_fit_weights()
    root_weights = np.sqrt(block.get_data_weights())
    weighted = block
    for _ in range(COLD_ROUNDS + 1 if cold else 1):
        if cold:
            refine_solution(*_build_equations(weighted, model, G), G, True, model.lower_bounds)
        z = np.maximum(np.abs(compute_residual(block, model, G)) * root_weights, OUTLIER_SIGMA)
        weighted = block.with_weights(W * (OUTLIER_SIGMA / z))
    return weighted, OUTLIER_SIGMA * (z - OUTLIER_SIGMA).sum(0, float)

"""The outer iteration: alternating least squares with Nesterov momentum.

In each pass over the data, every block updates its amplitudes and returns sums over its pixels. The
totals of those sums then update the shared parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._blocks.runners import Blocks
from .._numerics import kernels
from .._preprocess.noise.model import NOISE_FREE_METHOD, Noise
from .._runtime import with_progress
from .._typing import Array
from .amplitudes import compute_block_arrays, compute_block_totals, solve_amplitudes
from .terms import Model, PixelFit, Term, Totals

# No fit that converges has needed this many iterations.
MAX_ITER = 2000
# A change of chi2 below this fraction of its standard deviation is statistically insignificant.
CHI2_SCATTER_FRACTION = 0.1
# The same, for the standard deviation that the smooth fields contribute to chi2.
FIELD_SCATTER_FRACTION = 0.25
# For a cube of this many voxels, the tolerance is a change of 1 in chi2.
UNIT_TOLERANCE_VOXELS = 6.6e5
# The tolerance grows as this power of the voxel count. Small cubes, whose passes are cheap, thus
# converge much further, and large cubes reach the limit that CHI2_SCATTER_FRACTION sets.
TOLERANCE_EXPONENT = 2.5


@dataclass(frozen=True)
class ConvergenceCriterion:
    """The stopping rule. By default, a fit stops when the change of chi2 is insignificant."""

    max_iter: int = MAX_ITER
    tolerance: float | None = None  #: relative change of chi2, which replaces the default rule
    min_delta_chi2: float = 0.0  #: added to the absolute tolerance, for a less precise fit

    def compute_tolerance(self, totals: Totals, model: Model, noise: Noise) -> float:
        """Return the absolute change of ``totals.chi2`` below which an iteration has stalled."""
        n_voxels = noise.n_voxels
        floor = self.min_delta_chi2 + 2 * np.sqrt(totals.rounding_variance)
        if self.tolerance is not None:
            return self.tolerance * abs(totals.chi2) + floor
        insignificant = CHI2_SCATTER_FRACTION * np.sqrt(2 * n_voxels)
        # Without noise, chi2 can decrease indefinitely, far below the level of the nominal sigma.
        if noise.method == NOISE_FREE_METHOD:
            return insignificant + floor
        delta_chi2 = min((n_voxels / UNIT_TOLERANCE_VOXELS) ** TOLERANCE_EXPONENT, insignificant)
        # The smoothness of the fields, and so their contribution to chi2, is uncertain by this.
        field_scatter = np.sqrt(2 * sum(term.field_dof for term in model.terms))
        delta_chi2 += FIELD_SCATTER_FRACTION * field_scatter
        reduced_chi2 = abs(totals.chi2) / n_voxels
        return delta_chi2 * reduced_chi2 + floor


class OptimizeResult(NamedTuple):
    """The result of `minimize_chi2`."""

    model: Model  #: the model with the lowest chi2
    chi2: float
    converged: bool
    iterations: int
    sums: tuple[Any, ...]  #: each term's `Totals.sums` from the last accepted iteration


@dataclass
class TermPasses:
    """The implementation of `Passes` for the term ``index`` of ``model``."""

    blocks: Blocks
    noise: Noise
    model: Model
    index: int = 0
    cold: bool = False  #: whether the next pass discards the amplitudes that the blocks store

    def sum(self, term: Term) -> Totals:
        """Return `Term.accumulate_sums` of ``term`` and chi2, summed over the blocks."""
        cold, self.cold = self.cold, False
        model = self.model.with_term(self.index, term)
        return self.blocks.sum(compute_block_totals, self.index, cold, model=model)

    def gather(self, term: Term, function: Callable[[Any, PixelFit], tuple]) -> list[Array]:
        """Concatenate the per-pixel arrays that ``function(term, fit)`` returns for each block."""
        cold, self.cold = self.cold, False
        model = self.model.with_term(self.index, term)
        return self.blocks.gather(compute_block_arrays, function, self.index, cold, model=model)


def minimize_chi2(
    blocks: Blocks, noise: Noise, start: Model, criterion: ConvergenceCriterion, cold: bool = True
) -> OptimizeResult:
    """Minimize chi2 by alternating least squares, extrapolating each update (Nesterov's method).

    Parameters
    ----------
    blocks : Blocks
        The data. Each block stores the amplitudes of the last iteration.
    noise : Noise
        The noise of those data.
    start : Model
        The initial values of the shared parameters.
    criterion : ConvergenceCriterion
        The stopping rule.
    cold : bool, optional
        Whether to discard the stored amplitudes, which may be those of another model.
    """
    best = trial = start
    state = kernels.create_momentum_state()
    del start  # A term may hold maps, which can then be released.
    for iteration in with_progress(range(1, criterion.max_iter + 1), "Fitting", blocks.progress):
        update, totals, sums = _update_terms(blocks, noise, trial, cold and iteration == 1)
        state[kernels.MOMENTUM_COEFFICIENT] *= any(term.uses_momentum for term in best.terms)
        tolerance = criterion.compute_tolerance(totals, update, noise)
        if kernels.accept_step(state, totals.chi2, tolerance):
            trial = update.extrapolate(best, state[kernels.MOMENTUM_COEFFICIENT])
            best, best_sums = update, sums
        else:
            trial = best
        converged = all(term.is_stationary for term in best.terms) and kernels.has_converged(state)
        if converged:
            break
    return OptimizeResult(best, state[kernels.BEST_CHI2], bool(converged), iteration, best_sums)


def evaluate_model(blocks: Blocks, noise: Noise, model: Model) -> OptimizeResult:
    """Solve for the amplitudes of the fixed ``model``; return chi2 and the first term's sums."""
    blocks.sum(solve_amplitudes, model=model)
    totals = TermPasses(blocks, noise, model).sum(model.terms[0])
    return OptimizeResult(model, totals.chi2, True, 0, (totals.sums,))


def _update_terms(
    blocks: Blocks, noise: Noise, model: Model, cold: bool
) -> tuple[Model, Totals, tuple]:
    """Run one iteration, which updates the shared parameters of each term of ``model`` in turn.

    Returns
    -------
    model : Model
        The updated model.
    totals : Totals
        The totals of the last term that has shared parameters.
    sums : tuple
        Each term's `Totals.sums`, or None if it has no shared parameters.
    """
    sums = []
    for index, term in enumerate(model.terms):
        passes = TermPasses(blocks, noise, model, index, cold and index == 0)
        term, totals = term.update_parameters(passes)
        model = model.with_term(index, term)
        sums.append(totals.sums if totals else None)
        if totals:
            last_totals = totals
    return model, last_totals, tuple(sums)

"""A complete plain (NMF) fit: rank selection, optimization and finalization."""

import numpy as np

from .._measure.finalize import finalize_segment
from .._nmf.optimize import optimize_nmf
from .._nmf.rank import RankEstimate, estimate_rank, select_training_pixels
from .._nmf.rotation_cost import RotationCost
from .._numerics.linear import compute_truncated_svd
from .._preprocess.dataset import Dataset
from .._preprocess.noise.model import NOISE_FREE_METHOD
from .._solver.loop import OptimizeResult
from .._solver.options import FitOptions
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .._validation import check_automatic_rank

# Factors are added until they account for this fraction of the detected flux.
MIN_FLUX_FRACTION = 0.93
# A flux deficit below this may be noise, which additional factors would then fit.
MIN_DEFICIT_SIGMA = 3.0
# Numbers of additional factors to try. The steps grow, so that few fits are needed.
RANK_INCREMENTS = np.array([1, 2, 3, 5, 7, 10, 14, 19, 25])
# Fractions of a rotation that are tried in turn, until its exact increase in chi2 is acceptable.
BACKTRACK_STEPS = 1, 0.95, 0.8, 0.6, 0.3


def fit_nmf(dataset: Dataset, rank: int | None, options: FitOptions) -> SegmentFit:
    """Fit ``rank`` factors with fixed profiles to ``dataset``; if None, use `choose_rank`."""
    if rank is not None:
        training_data = select_training_pixels(dataset, rank, options.robust)
        return finalize_nmf(*optimize_nmf(training_data, rank, options))
    estimate = estimate_rank(dataset, options.robust)
    check_automatic_rank(estimate.spectrum.rank)
    rank, solution = choose_rank(dataset, estimate, options._replace(get_constraints=None))
    if solution is None or options.get_constraints is not None:
        solution = optimize_nmf(estimate.select_training_pixels(dataset, rank), rank, options)
    return finalize_nmf(*solution)


def finalize_nmf(dataset: Dataset, optimum: OptimizeResult) -> SegmentFit:
    """Finalize the plain fit ``optimum``, whose only segment is the whole of ``dataset``."""
    return finalize_segment(dataset.blocks, dataset, optimum, dataset.whole_segment)


def choose_rank(
    dataset: Dataset, estimate: RankEstimate, options: FitOptions
) -> tuple[int, tuple[Dataset, OptimizeResult] | None]:
    """Raise the rank of ``estimate`` until a fit accounts for the flux detected in ``dataset``.

    Returns
    -------
    rank : int
        The recommended rank.
    solution : tuple or None
        The result of `optimize_nmf` with ``options`` at that rank, or None if no fit was needed.
    """
    rank, detection = estimate.spectrum.rank, dataset.detection
    if not (rank and detection.contains_line(dataset.noise)) or _is_rank_sufficient(dataset, rank):
        return rank, None

    def fit_rank(rank: int) -> tuple[float, tuple[Dataset, OptimizeResult]]:
        """Return the summed model of a fit of ``rank`` factors, and its `optimize_nmf` result."""
        solution = optimize_nmf(estimate.select_training_pixels(dataset, rank), rank, options)
        fit = finalize_segment(solution[0].blocks, *solution)
        return float(fit.profiles.sum(1) @ fit.unbiased_amplitudes.sum(1, float)), solution

    detected, error = detection.spectrum.sum(), detection.error
    best_flux, best = fit_rank(rank)
    if best_flux > min(MIN_FLUX_FRACTION * detected, detected - MIN_DEFICIT_SIGMA * error):
        return rank, best
    for trial_rank in rank + RANK_INCREMENTS[rank + RANK_INCREMENTS <= min(dataset.noise.shape)]:
        flux, solution = fit_rank(trial_rank)
        if flux > best_flux + error:
            best_flux, best = flux, solution
        if best_flux > MIN_FLUX_FRACTION * detected:
            break
    return best[1].model.size, best


def _is_rank_sufficient(dataset: Dataset, rank: int) -> bool:
    """Return whether the first ``rank`` singular vectors nearly span the detected spectrum."""
    if dataset.noise.method == NOISE_FREE_METHOD:
        return True
    basis = compute_truncated_svd(dataset.sample_block.whiten_data(), rank)[1]
    spectrum = dataset.detection.spectrum * dataset.noise.channel_scale
    residual = np.abs(spectrum - basis @ (basis.T @ spectrum)).sum()
    return bool(residual < (1 - MIN_FLUX_FRACTION) * spectrum.sum())


def backtrack_rotation(cost: RotationCost, rotation: Array, fraction: float) -> SegmentFit | None:
    """Apply as much of the (rank, rank) ``rotation`` as its exact increase in chi2 allows.

    ``cost`` only estimates that increase, whose limit is ``fraction * cost.max_delta_chi2``. The
    result is the rotated fit, or None if even the shortest step exceeds the limit.
    """
    identity = np.eye(cost.rank)
    for step in BACKTRACK_STEPS:
        matrix = identity + step * (rotation - identity)
        fit = finalize_nmf(cost.dataset, cost.evaluate_rotation(matrix))
        if fit.chi2.sum() - cost.segment.chi2.sum() <= fraction * cost.max_delta_chi2:
            return fit
    return None

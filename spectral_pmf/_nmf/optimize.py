"""Minimization of chi2 on all the data, from the best of several initial spectra."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from .._blocks.runners import Blocks
from .._preprocess.dataset import Dataset
from .._solver import initial_guesses
from .._solver.loop import ConvergenceCriterion, OptimizeResult, evaluate_model, minimize_chi2
from .._solver.options import FitOptions
from .._solver.terms import Model
from .._typing import Array
from .initialization import find_starts
from .model import NMFModel, add_constraints, make_feasible_start
from .sketch import build_sketch

# Above this many voxels, a pass over the data costs far more than an iteration on the sample.
LARGE_CUBE_VOXELS = 4e6
# Above this ratio of the data's sum of squares to chi2, float32 cannot resolve the changes of chi2.
MAX_FLOAT32_RATIO = 1e4
# The constraints are not smooth enough for a fit to resolve smaller changes of chi2.
CONSTRAINED_DELTA_CHI2 = 1e-4
# If a factor fits only noise, a change below this fraction of the standard deviation of chi2 does
# not justify another pass.
OVERFIT_SCATTER_FRACTION = 0.15
# Such a fit has this many starts, since the sample could not rank more.
OVERFIT_STARTS = 2
# This loose criterion is sufficient to rank the candidate starts.
TRIAL_CRITERION = ConvergenceCriterion(max_iter=200, tolerance=1e-5)


def optimize_nmf(
    dataset: Dataset, rank: int, options: FitOptions, extra_starts: Sequence[Array] = ()
) -> tuple[Dataset, OptimizeResult]:
    """Fit an `NMFModel` to ``dataset``. Its training pixels, if any, alone determine the spectra.

    Parameters
    ----------
    dataset : Dataset
        The data.
    rank : int
        The number of factors.
    options : FitOptions
        The user's options.
    extra_starts : sequence of ndarray, optional
        Further (rank, channels) initial spectra. They are ignored with a guess or constraints.

    Returns
    -------
    dataset : Dataset
        The data, in the precision in which they were fitted.
    result : OptimizeResult
        The lowest minimum that was found.
    """
    if options.guess is not None or options.get_constraints is not None:
        return dataset, _optimize_guided(dataset, rank, options)
    if (pixels := dataset.training_pixels) is None:
        return optimize_multistart(dataset, rank, options, extra_starts)
    _, result = optimize_multistart(dataset.select_pixels(pixels), rank, options, extra_starts)
    model = replace(result.model, pixel_weights=pixels.astype(np.float32))
    sums = evaluate_model(dataset.blocks, dataset.noise, model).sums
    return dataset, result._replace(model=model, sums=sums)


def optimize_multistart(
    dataset: Dataset, rank: int, options: FitOptions, extra_starts: Sequence[Array] = ()
) -> tuple[Dataset, OptimizeResult]:
    """Find the lowest minima on a sketch, compare them in short fits, and converge from the best.

    The arguments and results are those of `optimize_nmf`, but any guess, constraints and training
    pixels are ignored.
    """
    rng = np.random.default_rng(options.seed)
    noise = dataset.noise
    sample = dataset.sample_block
    sketch = build_sketch(sample.remove_spikes() if options.robust else sample, rank, rng)
    is_large = noise.n_voxels > LARGE_CUBE_VOXELS and len(noise.sigma) > 4 * len(sample.sigma)
    # A factor that fits only noise has very many local minima, which the sample cannot rank.
    is_overfit = is_large and sketch.is_noise_beyond(rank - 1)
    n_starts = options.starts or (OVERFIT_STARTS if is_overfit else None)
    minima = find_starts(sketch, noise.channel_scale, rank, n_starts, rng)
    starts = [*(minima[:1] if is_overfit else minima), *extra_starts]
    needs_float64 = sketch.sum_of_squares > MAX_FLOAT32_RATIO * sketch.compute_min_chi2(rank)
    if needs_float64 and dataset.dtype == np.float32:
        dataset = replace(dataset, dtype=np.float64)
    models = [Model((NMFModel(F.astype(dataset.dtype)),), options.robust) for F in starts]
    if len(models) > 1 or (is_large and not is_overfit):
        blocks = Blocks.from_block(dataset.sample_block) if is_large else dataset.blocks
        max_iter = min(options.max_iter, TRIAL_CRITERION.max_iter)
        criterion = replace(TRIAL_CRITERION, max_iter=max_iter)
        trials = [minimize_chi2(blocks, noise, model, criterion) for model in models]
        models = [min(trials, key=lambda trial: trial.chi2).model]
    stops_early = is_overfit and options.tolerance is None
    min_delta_chi2 = OVERFIT_SCATTER_FRACTION * np.sqrt(2 * noise.n_voxels) if stops_early else 0.0
    criterion = replace(options.criterion, min_delta_chi2=min_delta_chi2)
    return dataset, minimize_chi2(dataset.blocks, noise, models[0], criterion)


def _optimize_guided(dataset: Dataset, rank: int, options: FitOptions) -> OptimizeResult:
    """Fit ``rank`` factors from ``options.guess``, or under ``options.get_constraints``, or both.

    Without a guess, three starts are compared under the constraints: the unconstrained solution,
    Gaussians at its peaks, and Gaussians at the strongest lines of the summed spectrum.
    """
    noise = dataset.noise
    total = dataset.sample_block.whiten_data().sum(1)

    def make_gaussians(centres: Array, sigmas: Array) -> Array:
        offsets = (np.arange(len(total)) - centres[:, None]) / sigmas[:, None]
        return np.exp(-0.5 * offsets**2) * noise.valid_channels

    if (guess := options.guess) is not None:
        starts = [make_gaussians(guess, initial_guesses.estimate_sigmas(total, guess))]
    else:
        trial_options = options._replace(max_iter=TRIAL_CRITERION.max_iter)
        _, unconstrained = optimize_multistart(dataset, rank, trial_options)
        F = cast(NMFModel, unconstrained.model.terms[0]).spectra
        starts = [F, make_gaussians(*initial_guesses.measure_main_peaks(F))]
        starts.append(make_gaussians(*initial_guesses.find_strongest_lines(total, rank)))
    weights = None if dataset.training_pixels is None else dataset.training_pixels.astype("f4")
    trials = []
    for spectra in starts:
        model = NMFModel(spectra[np.argsort(options.direction * spectra.argmax(1))])
        if options.get_constraints:
            model = add_constraints(model, *options.get_constraints(rank))
        start = Model((make_feasible_start(model, noise),), options.robust, weights)
        trials.append(minimize_chi2(dataset.blocks, noise, start, TRIAL_CRITERION))
    best = min(trials, key=lambda trial: trial.chi2).model
    model = cast(NMFModel, best.terms[0])
    if (constraints := model.constraints) is not None:
        # A unimodal spectrum could still include a neighbouring line, as a plateau.
        is_unimodal = constraints.single_peak & ~constraints.fixed
        peak_masks = initial_guesses.split_at_minima(total, model.spectra.argmax(1))
        constraints.zero[is_unimodal] |= ~peak_masks[is_unimodal]
        best = best.with_term(0, make_feasible_start(model, noise))
    criterion = replace(options.criterion, min_delta_chi2=CONSTRAINED_DELTA_CHI2)
    return minimize_chi2(dataset.blocks, noise, best, criterion)

"""The final pass over a segment, which yields its amplitudes, unbiased fluxes and chi2.

The non-negativity constraint and an imperfect profile both bias a model's flux. The sum of the
data has neither bias, so the residual is added to the flux wherever a line can be. The model
divides that residual among the factors, and fills in the blanks.
"""

from dataclasses import replace
from math import hypot
from typing import cast

import numpy as np

from .._blocks.runners import Blocks
from .._doppler.model import DopplerModel, freeze_model
from .._nmf.debias import fill_flagged_channels, remove_spectral_bias
from .._nmf.model import NMFModel
from .._preprocess.dataset import Dataset
from .._preprocess.detection.segment import Segment
from .._solver.amplitudes import PixelSolution, solve_pixels
from .._solver.baseline_term import add_baseline_term
from .._solver.line_model import LineModel
from .._solver.loop import OptimizeResult
from .._solver.segment_fit import FluxErrorTerms, SegmentFit
from .._typing import Array
from .blending import compute_exchangeable_fractions
from .coverage import compute_coverage
from .profiles import compute_band_fractions, compute_mean_spectra, compute_unbiased_profiles
from .residual_flux import measure_residual_flux

# A plain factor's aperture is the sky that the detection mask covers in the channels where the
# factor's profile exceeds this fraction of its peak.
CORE_PEAK_FRACTION = 0.5


def finalize_segment(
    blocks: Blocks,
    dataset: Dataset,
    optimum: OptimizeResult,
    segment: Segment | None = None,
    repeats: Array | None = None,
    is_projection: bool = False,
) -> SegmentFit:
    """Solve for the exact amplitudes, the unbiased amplitudes and chi2 of an optimized model.

    Parameters
    ----------
    blocks : Blocks
        The data of the segment's pixels.
    dataset : Dataset
        Their noise, baseline and detection.
    optimum : OptimizeResult
        The result of the optimization.
    segment : Segment, optional
        The region in which the residual counts as flux. Without it, the fluxes are the model's.
    repeats : ndarray, optional
        The (pixels,) multiplicities of a bootstrap sample, which weight the mean profiles.
    is_projection : bool
        Whether the profiles are fixed at those of another cube. If so, the residual counts only
        if it is significant, so that the flux of a faint line stays precise.

    Returns
    -------
    SegmentFit
        The fit, scaled so that each factor's amplitudes have a maximum of 1.
    """
    noise = dataset.noise
    fitted, unbiased, apertures = _make_models(dataset, optimum)
    model = optimum.model.with_term(0, fitted)
    support = unbiased.get_support()
    model = add_baseline_term(model, dataset.baseline, support)
    unbiased_model = model.with_term(0, unbiased)
    solution = PixelSolution(*blocks.gather(solve_pixels, model=model, unbiased=unbiased_model))
    amplitudes = solution.amplitudes[: fitted.size]
    unbiased_rows = solution.unconstrained[: fitted.size]

    # Correct the fluxes for the noise outside the apertures, the coverage and the residual.
    row_apertures = fitted.expand_rows(apertures)
    for row, aperture in zip(unbiased_rows, row_apertures):
        _zero_background_sum(row, aperture, noise.sigma)
    residual_fluxes, errors = np.zeros(fitted.rank), FluxErrorTerms.create_empty(fitted.rank)
    if segment is not None:
        residual_fluxes, errors = measure_residual_flux(
            unbiased, unbiased_rows * row_apertures, noise, segment, is_projection
        )
        if not is_projection:
            scales = dataset.detection.aperture_correction_error * unbiased.compute_areas()
            aperture_error = scales @ fitted.sum_rows(unbiased_rows).sum(1, float)
            pixels = noise.mask.embed(apertures.any(0)) == 1
            structure_error = dataset.baseline.compute_structure_error(pixels, support)
            sum_error = hypot(errors.sum_error, aperture_error, structure_error)
            errors = errors._replace(sum_error=sum_error)
    if isinstance(unbiased, DopplerModel):
        unbiased_rows *= compute_band_fractions(unbiased)
    elif not noise.masked_to_signal and solution.voxel_counts.min() != noise.shape[1]:
        unbiased_rows *= compute_coverage(blocks, unbiased.shared_spectra)
    unbiased_rows += _scale_to_fluxes(unbiased, amplitudes * row_apertures, residual_fluxes)

    # Move each factor's scale from its amplitudes to its profile.
    peaks = fitted.sum_rows(amplitudes).max(1).astype(float)
    for rows in (amplitudes, unbiased_rows):
        rows /= fitted.expand_rows(np.where(peaks > 0, peaks, 1).astype(rows.dtype))[:, None]
    if isinstance(fitted, DopplerModel):
        options = fitted.options._replace(constraints=None)
        fitted = DopplerModel(fitted.state, fitted.n_channels, options).scale_profiles(peaks)
        errors = errors._replace(blend_fractions=compute_exchangeable_fractions(fitted, amplitudes))
    else:
        fitted = fill_flagged_channels(cast(NMFModel, fitted), noise).scale_profiles(peaks)

    # Non-negative weights would let empty sky, whose fields are arbitrary, into the mean profiles.
    weights = unbiased_rows * row_apertures
    if repeats is not None:
        weights *= repeats
    return SegmentFit(
        dataset=dataset.drop_data(),
        model=replace(model, terms=(fitted, *model.terms[1:])),
        all_amplitudes=solution.amplitudes.astype(np.float32, copy=False),
        spectra=compute_mean_spectra(fitted, weights),
        profiles=compute_unbiased_profiles(unbiased, weights) * peaks[:, None],
        unbiased_rows=unbiased_rows.astype(np.float32, copy=False),
        apertures=apertures,
        error_terms=errors,
        chi2=solution.chi2,
        voxel_counts=solution.voxel_counts,
        converged=optimum.converged,
        iterations=optimum.iterations,
        has_fixed_spectra=is_projection,
    )


def _make_models(dataset: Dataset, optimum: OptimizeResult) -> tuple[LineModel, LineModel, Array]:
    """Prepare the line model of ``optimum`` for the flux measurement in ``dataset``.

    Returns
    -------
    fitted : LineModel
        The model that minimizes chi2.
    unbiased : LineModel
        That model without the positive bias of its profiles. A Doppler model is unchanged.
    apertures : ndarray
        The (rank, pixels) mask of the pixels that contribute to each factor's flux.
    """
    if isinstance(model := cast(NMFModel | DopplerModel, optimum.model.terms[0]), DopplerModel):
        model = freeze_model(model)
        return model, model, np.ones(model.profiles.shifts.shape, bool)
    unbiased = remove_spectral_bias(model, optimum.sums[0], dataset.noise)
    cores = unbiased.spectra > CORE_PEAK_FRACTION * unbiased.spectra.max(1, keepdims=True)
    apertures = [dataset.detection.get_aperture(core, dataset.mask.footprint) for core in cores]
    return model, unbiased, np.array(apertures)


def _zero_background_sum(amplitudes: Array, aperture: Array, sigma: Array) -> None:
    """Make ``amplitudes`` sum to zero outside ``aperture``, in place. All arrays are (pixels,).

    Each pixel changes in proportion to ``sigma**2``. Without this, the noise of the whole map
    would dominate the flux of a compact source.
    """
    if not aperture.all():
        variances = np.where(aperture, 0, sigma / sigma.max()) ** 2
        excess = amplitudes.sum(where=~aperture, dtype=float)
        amplitudes -= (excess / variances.sum() * variances).astype(amplitudes.dtype)


def _scale_to_fluxes(model: LineModel, amplitudes: Array, fluxes: Array) -> Array:
    """Scale the (rows, pixels) ``amplitudes`` in place to the (rank,) ``fluxes``, and return them.

    A flux here is the sum of ``model`` over all voxels. A factor with no flux stays at zero.
    """
    model_fluxes = model.compute_areas() * model.sum_rows(amplitudes).sum(1, float)
    scales = np.divide(fluxes, model_fluxes, out=np.zeros(model.rank), where=model_fluxes > 0)
    amplitudes *= model.expand_rows(scales)[:, None].astype(amplitudes.dtype)
    return amplitudes

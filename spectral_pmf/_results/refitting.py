"""Rotation and constrained refitting of an existing plain fit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._measure.composite import merge_baselines
from .._nmf import rotation
from .._nmf.model import make_feasible_start
from .._nmf.optimize import CONSTRAINED_DELTA_CHI2
from .._nmf.rotation_cost import RotationCost
from .._pipeline.nmf import backtrack_rotation, finalize_nmf
from .._products import cube_fit
from .._products.cube_fit import CubeFit, get_constrained_model, load_dataset, require_plain_fit
from .._runtime import serial_blas
from .._solver.loop import ConvergenceCriterion, minimize_chi2
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .._validation import as_number, check_integer, warn_unless_converged
from ..constraints import Constraint, resolve_constraints

# The fraction of the allowed chi2 increase that a rotation to smooth spectra may use. Further
# mixing always reduces the roughness slightly, so this rotation would use any allowance in full.
SMOOTH_CHI2_FRACTION = 0.5


def build_rotation_cost(fit: CubeFit, purpose: str) -> RotationCost:
    """Return the chi2 cost of rotations of the plain ``fit``.

    ``purpose`` names the operation in the ValueError for a Doppler fit or a missing cube.
    """
    require_plain_fit(fit, purpose, "profiles with different velocity fields cannot be mixed")
    return RotationCost(load_dataset(fit, purpose), fit.segments[0], get_constrained_model(fit))


@serial_blas
def rotate_factors(fit: CubeFit, to: Any, fpeak: float | None) -> CubeFit:
    """Return ``fit`` with rotated factors; ``to`` and ``fpeak`` are as in `PMFResult.rotate`."""
    is_unknown_name = isinstance(to, str) and to not in ("smooth", "gaussian")
    if (to is None) == (fpeak is None) or is_unknown_name:
        raise ValueError("Give one of 'smooth', 'gaussian', a matrix, or fpeak=.")
    if fpeak is not None and not np.isfinite(as_number(fpeak)):
        raise ValueError(f"fpeak must be a number, usually from -1 to 1; got {fpeak!r}.")
    if not isinstance(to, str | None):
        return _rotate_by_matrix(fit, np.asarray(to, float))
    costs = build_rotation_cost(fit, "A rotation")
    if fpeak is not None:
        chi2_fraction, to = fpeak**2, f"fpeak={fpeak:g}"
        overlap = rotation.compute_spectral_overlap if fpeak > 0 else rotation.compute_map_overlap
        M = rotation.optimize_rotation(costs, partial(overlap, costs), chi2_fraction)
    elif to == "smooth":
        chi2_fraction = SMOOTH_CHI2_FRACTION
        M = rotation.optimize_rotation(
            costs, partial(rotation.compute_roughness, costs), chi2_fraction
        )
    else:
        chi2_fraction, M = 1.0, rotation.find_gaussian_rotation(costs)
    segment = backtrack_rotation(costs, M, chi2_fraction) or fit.segments[0]
    return _replace_segment(fit, segment, f"rotation ({to})")


def _rotate_by_matrix(fit: CubeFit, T: Array) -> CubeFit:
    """Return ``fit`` with amplitudes ``G @ T`` and spectra ``inv(T) @ F``, made non-negative.

    Raise ValueError if ``T`` is not an invertible (rank, rank) matrix, or if chi2 increases by more
    than the noise allows.
    """
    if T.shape != (fit.rank, fit.rank):
        raise ValueError(f"The matrix has shape {T.shape}; expected {(fit.rank, fit.rank)}.")
    if not np.isfinite(T).all() or np.linalg.cond(T) > 1e10:
        raise ValueError("The matrix must be finite and have an inverse.")
    costs = build_rotation_cost(fit, "A rotation")
    inverse = np.linalg.inv(T)
    M = inverse * costs.norms
    M /= np.linalg.norm(M, axis=1, keepdims=True)
    segment = finalize_nmf(costs.dataset, costs.evaluate_rotation(M))
    delta_chi2 = segment.chi2.sum() - fit.chi2
    if delta_chi2 > costs.max_delta_chi2:
        rotated = {"spectrum": inverse @ fit.spectra, "map": T.T @ costs.segment.amplitudes}
        minimum, k, kind = min(
            (row.min() / np.abs(row).max(), k, kind)
            for kind, rows in rotated.items()
            for k, row in enumerate(rows)
        )
        cause = f"takes the {kind} of factor {k} to {minimum:.0%} of its peak"
        raise ValueError(
            f"This rotation {cause if minimum < 0 else 'violates the constraints'}. Restoring "
            f"non-negativity increases chi2 by {delta_chi2:,.0f}, and the noise allows "
            f"{costs.max_delta_chi2:,.0f}. Use a matrix nearer to the identity."
        )
    return _replace_segment(fit, segment, "rotation (matrix)")


@serial_blas
def refit_factors(fit: CubeFit, constraints: Sequence[Constraint], max_iter: int) -> CubeFit:
    """Optimize the plain ``fit`` again under new ``constraints``; see `PMFResult.refit`."""
    require_plain_fit(fit, "A refit", "give constraints= to pmf instead")
    max_iter = check_integer(max_iter, "max_iter")
    fit = replace(fit, constraints=resolve_constraints(constraints, fit.grid))
    model = make_feasible_start(get_constrained_model(fit), fit.noise)
    dataset = load_dataset(fit, "A refit")
    start = fit.segments[0].model.with_term(0, model)
    criterion = ConvergenceCriterion(max_iter, min_delta_chi2=CONSTRAINED_DELTA_CHI2)
    optimum = minimize_chi2(dataset.blocks, fit.noise, start, criterion)
    warn_unless_converged(optimum.converged, optimum.iterations)
    names = ", ".join(type(constraint).__name__ for constraint in fit.constraints)
    step = f"refit ({names})" if names else "refit"
    return _replace_segment(fit, finalize_nmf(dataset, optimum), step)


def _replace_segment(fit: CubeFit, segment: SegmentFit, step: str) -> CubeFit:
    """Return the plain ``fit`` with ``segment`` as its solution, and ``step`` in its history."""
    segment = replace(segment, has_fixed_spectra=fit.has_fixed_spectra, uses_full_centroids=False)
    dataset, segments = merge_baselines([segment], fit.noise)
    fit = replace(
        fit,
        dataset=dataset,
        segments=tuple(segments),
        pixel_chi2=segment.chi2,
        voxel_counts=segment.voxel_counts,
        history=(*fit.history, step),
        chi2_cost=fit.chi2_cost + float(segment.chi2.sum()) - fit.chi2,
    )
    return cube_fit.sort_by_velocity(fit)

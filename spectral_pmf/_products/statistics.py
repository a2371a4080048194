"""Totals, goodness of fit and source labels, over all the segments of a fit."""

from functools import partial

import numpy as np

from .._measure.blending import label_components
from .._measure.cache import cache_per_fit
from .._measure.flux import measure_detected_flux
from .._measure.flux_errors import compute_flux_errors
from .._measure.quality import compute_degrees_of_freedom
from .._measure.significance import is_significant
from .._typing import Array
from .cube_fit import CubeFit


def compute_total_flux(fit: CubeFit) -> tuple[float, float]:
    """Return the total flux of ``fit`` and its standard error, in ``fit.grid.flux_unit``."""
    errors = [compute_flux_errors(segment).total for segment in fit.segments]
    return float(fit.flux.sum()), float(np.hypot.reduce(errors))


def compute_recovered_fraction(fit: CubeFit) -> float:
    """Return the fraction, from 0 to 1, of the detected flux in ``fit``; NaN if there is none."""
    detected_flux = measure_detected_flux(fit.dataset)[0]
    return float(np.clip(fit.flux.sum() / detected_flux, 0, 1)) if detected_flux > 0 else np.nan


@cache_per_fit
def compute_reduced_chi2(fit: CubeFit) -> float:
    """Return the chi2 of ``fit`` per degree of freedom; NaN if it has no degrees of freedom."""
    dof = compute_degrees_of_freedom(fit.dataset, fit.segments, fit.voxel_counts.sum())
    return fit.chi2 / dof if dof > 0 else np.nan


@cache_per_fit
def is_above_noise(fit: CubeFit) -> Array:
    """Return the (rank,) mask of the factors that are significant when each is tested alone."""
    return fit.collect(partial(is_significant, individually=True))


@cache_per_fit
def label_sources(fit: CubeFit) -> dict[str, Array]:
    """Return the (rank,) columns ``source`` and ``distinct``; an empty dict for a plain fit.

    ``source`` is the index of each component's source; sources are ordered by their first
    components. ``distinct`` is True if a component is not blended with the others.
    """
    if not fit.is_doppler:
        return {}
    parts = [label_components(segment) for segment in fit.segments]
    columns = {name: fit.concatenate(part[name] for part in parts) for name in parts[0]}
    keys = fit.segment_indices * fit.rank + columns["source"]
    _, first_factors, sources = np.unique(keys, return_index=True, return_inverse=True)
    return columns | {"source": np.argsort(np.argsort(first_factors))[sources]}

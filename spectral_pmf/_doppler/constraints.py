"""Application of the user's constraints to a Doppler model."""

from dataclasses import replace

import numpy as np
from astropy.stats import gaussian_fwhm_to_sigma

from .._solver.spectral_constraints import SpectralConstraints
from .._typing import Array
from .fields import split_fields
from .model import DopplerModel
from .profile_step import ProfileConstraints
from .profiles import MIN_SIGMA_CHANNELS, build_gaussian


def constrain_components(
    model: DopplerModel, constraints: SpectralConstraints, allowed: Array | None
) -> DopplerModel:
    """Return ``model`` with starting profiles that satisfy ``constraints``, which it then enforces.

    A component with a target shape starts from that shape. One with bounds on its width becomes a
    Gaussian. ``allowed``, (rank, pixels), is False where an amplitude must be zero.
    """
    profiles = model.profiles
    limits = ProfileConstraints(constraints)
    coefficients = profiles.coefficients.copy()
    sigmas = profiles.base_sigmas.copy()
    images = model.state.images.copy()
    log_widths = split_fields(images, model.rank)["log_width"]
    for k in np.flatnonzero(constraints.target.any(1)).tolist():
        coefficients[k] = limits.align_target(k, coefficients.shape[1], profiles.centre)
        sigmas[k] = max(coefficients[k].sum() / coefficients[k].max() / np.sqrt(2 * np.pi), 1)
        log_widths[k] += np.log(profiles.base_sigmas[k] / sigmas[k])
    for k in np.flatnonzero(constraints.has_widths).tolist():
        coefficients[k] = build_gaussian(profiles, MIN_SIGMA_CHANNELS)
        log_widths[k] += np.log(sigmas[k] / MIN_SIGMA_CHANNELS)
        sigmas[k] = MIN_SIGMA_CHANNELS
    profiles = replace(profiles, coefficients=coefficients, base_sigmas=sigmas)
    bounds = tuple(constraints.widths.T * gaussian_fwhm_to_sigma)
    state = replace(model.state, profiles=profiles, sigma_bounds=bounds)
    state = state.with_fields(images, model.n_channels)
    options = model.options._replace(constraints=limits)
    return DopplerModel(state, model.n_channels, options, allowed)

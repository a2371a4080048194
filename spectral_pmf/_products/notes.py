"""The notes of a result: one sentence for each limitation of a fit, with the remedy."""

from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from .._doppler.field_draws import is_fixed_thin
from .._doppler.model import DopplerModel
from .._io.line_lists import MAX_SEARCH_VELOCITY_KMS
from .._io.spectral_axis import convert_coordinates
from .._measure import quality
from .._measure.fields import get_field, measure_fields
from .._measure.flux import (
    compute_line_intensities,
    get_photometry,
    measure_detected_flux,
    measure_factors,
)
from .._measure.profiles import compute_fitted_fractions
from .._measure.significance import find_degenerate_factors
from .._numerics.peaks import PEAK_SADDLE_RATIO, split_into_lines
from .._validation import parse_factor_indices
from ..constraints import Width
from .cube_fit import CubeFit
from .statistics import compute_recovered_fraction, is_above_noise

# This fraction of a flux counts as all of it: of the detected emission, a line or a component.
COMPLETE_FLUX_FRACTION = 0.9
# Missing flux is reported only if it exceeds this many standard errors.
MIN_MISSING_FLUX_SIGMA = 3.0
# Residual structure is reported above this ratio to the largest that noise alone would give.
MAX_STRUCTURE_RATIO = 1.2
# Above this redshift, 3,000 km/s, the widths in the source's frame differ by over 1%.
MAX_UNCORRECTED_REDSHIFT = 0.01
# Below this ratio to the instrumental FWHM, an intrinsic FWHM widens a line by under 2%.
MIN_INTRINSIC_LSF_RATIO = 0.2
# No spline is narrower than 1.4 channels, so a FWHM below this may be the model's own.
MIN_RESOLVED_FWHM_CHANNELS = 1.6
# A value within this fraction of a bound is at the bound.
BOUND_TOLERANCE = 0.02
# A bound is active if the pixels at the bound hold this fraction of a component's flux.
MIN_BOUND_FLUX_FRACTION = 0.2


def collect_notes(fit: CubeFit) -> list[str]:
    """Return the notes on ``fit``, from its input data to its residual; empty for a good fit."""
    checks = [_check_data, _check_rest_frame]
    if fit.is_doppler:
        checks += [_check_line_coverage, _check_unlisted_lines, _check_optical_depth, _check_bounds]
    checks += [_check_resolution, _check_profiles, _check_related_factors, _check_residual]
    return [note for check in checks for note in check(fit)]


def _check_data(fit: CubeFit) -> Iterator[str]:
    """Yield notes on a signal-masked cube, a non-detection, and lines that were excluded."""
    if fit.noise.masked_to_signal:
        yield (
            "The cube is masked to its signal, so the fluxes include only the unmasked voxels; fit "
            "the original cube, or cube.unmasked_copy() if that restores the masked values."
        )
    elif not is_above_noise(fit).any():
        yield "No emission was detected, so the factors are noise; see scan_ranks(cube).plot()."
    if fit.unlisted:
        axis = fit.grid.spectral.as_observed()
        positions = ", ".join(f"{value:.5g}" for value in axis.value[list(fit.unlisted)])
        yield f"The emission at {positions} {axis.unit} was left out; to fit it, list it in lines=."


def _check_rest_frame(fit: CubeFit) -> Iterator[str]:
    """Yield a note if the brightest factor suggests that a redshift is missing or applied twice."""
    spectral = fit.grid.spectral
    given_z = fit.grid.redshift or 0.0
    velocity = fit.measures.velocity[fit.flux.argmax()]
    if not (spectral.convention and np.isfinite(velocity) and is_above_noise(fit).any()):
        return
    z = float(convert_coordinates(np.array([1e3 * velocity]), spectral.convention, "ZOPT")[0])
    total_z = (1 + given_z) * (1 + z) - 1
    # Differences of relativistic velocities are the same in any frame.
    if abs(z) > MAX_UNCORRECTED_REDSHIFT and spectral.convention != "VELO":
        conversion = "convert to frequency with with_spectral_unit and " * spectral.is_velocity
        yield (
            f"The lines lie at z = {z:.3g} from zero velocity, so widths and fluxes in km/s "
            f"differ by {abs(z):.0%} from their rest-frame values; {conversion}give "
            f"redshift={total_z:.5g}, or the correct rest value."
        )
    elif abs(total_z) < abs(given_z) / 4 and abs(velocity) > np.nanmax(fit.measures.fwhm):
        yield "The lines lie at the rest value; if it is the observed one already, omit redshift=."


def _check_line_coverage(fit: CubeFit) -> Iterator[str]:
    """Yield a note on each line that lies partly outside the fitted channels in any component."""
    valid = fit.noise.valid_channels
    fractions = fit.concatenate(
        compute_fitted_fractions(
            cast(DopplerModel, segment.line_model), segment.unbiased_rows, valid
        )
        for segment in fit.segments
    )
    for name, fraction in zip(fit.term.line_names, fractions.reshape(fit.rank, -1).min(0)):
        if fraction < COMPLETE_FLUX_FRACTION:
            yield (
                f"Only {fraction:.0%} of {name} lies in the fitted channels, so its flux is "
                "incomplete or extrapolated; check the spectral range, the mask and any redshift."
            )


def _check_unlisted_lines(fit: CubeFit) -> Iterator[str]:
    """Yield a note on each component that lacks the brightest line of the brightest component."""
    names = fit.term.transition_names
    if not names or fit.has_fixed_spectra:
        return
    fluxes = fit.collect(lambda segment: compute_line_intensities(segment).sum(1))
    fluxes = fluxes.reshape(fit.rank, -1)
    reference = fluxes[fit.flux.argmax()].argmax()
    axis = fit.grid.spectral.as_observed()
    for k in np.flatnonzero(fluxes.max(1) > COMPLETE_FLUX_FRACTION * fluxes.sum(1)):
        if (line := fluxes[k].argmax()) != reference:
            yield (
                f"Factor {k} has {names[line]} but no {names[reference]}, so it may be another "
                f"line, at {axis[fit.spectra[k].argmax()]:.5g}; if so, list that in lines=."
            )


def _check_optical_depth(fit: CubeFit) -> Iterator[str]:
    """Yield a note on the components whose optical depth the data do not constrain."""
    is_thin = fit.collect(
        lambda segment: is_fixed_thin(cast(DopplerModel, segment.line_model), segment.unbiased_rows)
    )
    if len(thin := np.flatnonzero(is_thin)):
        yield (
            f"{_format_subject(thin, 'has', 'have')} no resolved hyperfine groups in the band, so "
            "the optical depth is not measured, and is zero in opacity_maps."
        )


def _check_bounds(fit: CubeFit) -> Iterator[str]:
    """Yield a note for each `Width` bound, and for the velocity range, that limits a component."""
    channel_width = np.abs(np.diff(fit.grid.axis)).mean() if fit.grid.shape[0] > 1 else np.nan
    width_bounds = [
        (factor, name, bound * channel_width)
        for constraint in fit.constraints
        if isinstance(constraint, Width)
        for factor in parse_factor_indices(constraint.factor, fit.rank)
        for name, bound in (("low", constraint.low), ("high", constraint.high))
        if bound
    ]
    for factor, name, bound in width_bounds:
        index, k = fit.locate_factor(factor)
        segment = fit.segments[index]
        excess = (measure_fields(segment)["width"][k] / bound - 1) * (1 if name == "high" else -1)
        amplitudes = segment.amplitudes[k]
        fraction = amplitudes[excess > -BOUND_TOLERANCE].sum() / max(amplitudes.sum(), 1e-30)
        if fraction > MIN_BOUND_FLUX_FRACTION:
            yield (
                f"Factor {factor} is at its Width bound, {name}={bound:.3g} {fit.grid.axis_unit}, "
                f"in {fraction:.0%} of its flux, so its fwhm is a limit and not a measurement."
            )
    velocity_excess = np.abs(fit.measures.velocity) / MAX_SEARCH_VELOCITY_KMS - 1
    at_bound = np.flatnonzero(np.abs(velocity_excess) < BOUND_TOLERANCE)
    if fit.term.line_names and not fit.grid.spectral.is_velocity and len(at_bound):
        yield (
            f"{_format_subject(at_bound, 'is', 'are')} at the bound of the velocity search, "
            f"{MAX_SEARCH_VELOCITY_KMS:,.0f} km/s from the redshift; check redshift= and lines=."
        )


def _check_resolution(fit: CubeFit) -> Iterator[str]:
    """Yield a note if the instrument or the channels limit the width of the brightest factor."""
    channel_width = np.abs(np.gradient(fit.grid.axis)).mean() if fit.grid.shape[0] > 1 else 0
    brightest = fit.flux.argmax()
    index, k = fit.locate_factor(int(brightest))
    segment = fit.segments[index]
    lsf_channels = get_photometry(segment).instrument_fwhm * np.ones(segment.rank)
    fwhm, lsf = fit.measures.fwhm[brightest], lsf_channels[k] * channel_width
    if fwhm < MIN_INTRINSIC_LSF_RATIO * lsf:
        yield "The lines are no wider than lsf, so their intrinsic widths are not measured."
    elif fit.is_doppler and np.hypot(fwhm, lsf) < MIN_RESOLVED_FWHM_CHANNELS * channel_width:
        yield (
            f"The lines are under {MIN_RESOLVED_FWHM_CHANNELS:g} channels wide, so widths are "
            "overestimated and any optical depth underestimated; fit narrower channels if possible."
        )


def _check_profiles(fit: CubeFit) -> Iterator[str]:
    """Yield notes on the factors that are one channel or one pixel, or have several peaks."""
    is_channel, is_pixel = fit.collect(lambda segment: find_degenerate_factors(segment).T).T
    if len(factors := np.flatnonzero(is_channel)):
        yield (
            f"{_format_subject(factors, 'is', 'are')} one channel wide, like interference or a "
            "spike; unless it is a narrow line, mask it or fit with robust=True."
        )
    if len(factors := np.flatnonzero(is_pixel & ~is_channel)):
        yield (
            f"{_format_subject(factors, 'is', 'are')} one pixel in size, like a bad "
            "spectrum; inspect it with plot_pixel(), and mask it or fit with robust=True."
        )
    profiles = fit.collect(lambda segment: segment.profiles)
    detected = np.flatnonzero(is_above_noise(fit)).tolist()
    blends = [k for k in detected if len(split_into_lines(profiles[k], PEAK_SADDLE_RATIO)) > 1]
    if blends:
        remedy = "use refit([SinglePeaked()])"
        if fit.is_doppler:
            remedy = "raise the rank, or list the lines of one component in lines="
        yield (
            f"{_format_subject(blends, 'has', 'have')} several peaks, and the velocity is "
            f"that of the highest; to separate them, {remedy}."
        )


def _check_related_factors(fit: CubeFit) -> Iterator[str]:
    """Yield notes on factors that are lines of one component, or velocity slices of one line."""
    if comoving := quality.find_comoving_factors([_sample_motion(fit, k) for k in range(fit.rank)]):
        yield (
            f"{_format_subject(comoving, 'moves', 'move')} together, like lines of the same gas; "
            "list their rest values in lines= to measure its true velocity."
        )
    for segment, factors in zip(fit.segments, fit.factor_indices):
        if slices := quality.find_velocity_slices(segment, measure_factors(segment)):
            remedy = "the line velocity varies over the sky; fit cube.pmf(doppler=True)"
            if fit.is_doppler:
                remedy = "they are velocity slices of one source; quote the source's values instead"
            first, last = factors[slices[0]], factors[slices[-1]]
            yield f"Factors {first} to {last} tile the band like channel maps, so {remedy}."


def _sample_motion(fit: CubeFit, factor: int) -> quality.Kinematics:
    """Return the weights and velocities of ``factor`` in a regular sample of the fitted pixels."""
    stride = -(-len(fit.noise.sigma) // quality.MAX_SAMPLED_PIXELS)
    index, k = fit.locate_factor(factor)
    segment = fit.segments[index]
    measures = measure_factors(segment)
    weights = segment.weighted_amplitudes[k] / segment.noise.sigma
    velocities = get_field(segment, "velocity", measures.velocity)[k]
    weights, velocities = (fit.embed_segment(index, row)[::stride] for row in (weights, velocities))
    # The copies release the full maps.
    return quality.Kinematics(
        weights.copy(), velocities.copy(), measures.velocity[k], measures.fwhm[k]
    )


def _check_residual(fit: CubeFit) -> Iterator[str]:
    """Yield notes on detected flux that the factors lack, and on structure in the residual."""
    remedy = "raise the rank" if fit.is_doppler else "raise the rank, or fit with doppler=True"
    if fit.has_fixed_spectra:
        remedy = "fit this cube separately, since its lines differ from the projected profiles"
    elif len(fit.dataset.baseline.refitted_basis) > fit.dataset.baseline.order + 1:
        remedy = f"give a model of any stellar continuum in continuum=, or else {remedy}"
    flux, error = measure_detected_flux(fit.dataset)
    if fit.flux.sum() < min(COMPLETE_FLUX_FRACTION * flux, flux - MIN_MISSING_FLUX_SIGMA * error):
        fraction = compute_recovered_fraction(fit)
        yield f"The factors hold only {fraction:.0%} of the detected flux; {remedy}."
    if fit.structure > MAX_STRUCTURE_RATIO:
        yield (
            f"The fit leaves structure at {fit.structure:.2g} times what noise could; see "
            f"plot_residuals(), and {remedy}."
        )


def _format_subject(factors: Iterable[int], singular: str, plural: str) -> str:
    """Return ``factors`` and the agreeing verb, as in "Factor 0 is" or "Factors 0 and 2 are"."""
    *others, last = map(str, factors)
    if not others:
        return f"Factor {last} {singular}"
    return f"Factors {', '.join(others)} and {last} {plural}"

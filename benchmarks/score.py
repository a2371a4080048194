"""Score the default calls on the random skies. docs/performance.rst defines the columns.

A result is scored on its ``sources``, ``denoised()`` and ``opacity_maps`` if it has them, and else
on the closest equivalent, so that different versions of the package can be compared.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from astropy.io import fits
from scipy import ndimage
from scipy.optimize import least_squares
from spectral_cube import SpectralCube

from spectral_pmf.exceptions import NoSignalError

from .skies import FWHM_PER_SIGMA, HANNING_KERNEL, KINDS, compute_n2hp_profile, simulate_observation
from .tools import get_filled_data

MOMENT_COLUMNS = ["m0", "m1", "m2"]
COLUMNS = ["plain", "doppler", "bias", "pull", "objects", "steady", *MOMENT_COLUMNS, "own"]
PASS_FAIL_COLUMNS = ["plain", "doppler", "objects", "steady", "own"]
# An object or a source is scored only if its flux exceeds this multiple of its error.
MIN_SCORED_SNR = 10


class Source(NamedTuple):
    """The factor indices, flux and flux error of one fitted source."""

    factors: list
    flux: float
    error: float


def fit_hdu(hdu, doppler=True):
    """Return the default fit of ``hdu``, or None if no signal is detected."""
    try:
        return SpectralCube.read(hdu).pmf(doppler=doppler, progress=False)
    except NoSignalError:
        return None


def list_sources(result):
    """Return the sources of ``result``; without a ``source`` column, each factor is one source."""
    table = getattr(result, "sources", result.table)
    has_sources = "source" in result.table.colnames
    labels = result.table["source"] if has_sources else np.arange(result.rank)
    return [
        Source(np.flatnonzero(labels == i).tolist(), row["flux"].value, row["flux_error"].value)
        for i, row in enumerate(table)
    ]


def build_baseline_operator(sky):
    """Return the matrix that fits the true polynomial baseline order to the line-free channels."""
    peaks = sky.objects.sum(0).max((1, 2))
    x = np.linspace(-1, 1, len(sky.velocities))
    line_free = (peaks < 0.02 * peaks.max()) | (abs(x) > 0.8)
    design = np.vander(x, {"slopes": 2, "continuum": 2, "curves": 4}.get(sky.meta["baseline"], 0))
    return design @ np.linalg.pinv(design * line_free[:, None])


def compute_ideal_flux(sky, emission):
    """Return the flux of ``emission``, and the error of a sum over the voxels with 99% of it."""
    sorted_values = np.sort(emission, None)
    threshold = sorted_values[np.searchsorted(sorted_values.cumsum(), 0.01 * sorted_values.sum())]
    weights = (emission >= threshold) * np.nan_to_num(sky.sigma)
    weights = weights - np.tensordot(build_baseline_operator(sky).T, weights, 1)
    if sky.meta["correlated"]:
        beam = sky.meta["beam"] / FWHM_PER_SIGMA
        weights = ndimage.gaussian_filter(weights, (0, beam, beam), mode="constant")
        weights *= beam * np.sqrt(4 * np.pi)
    if sky.meta["hanning"]:
        weights = ndimage.convolve1d(weights, HANNING_KERNEL, axis=0)
        weights /= np.linalg.norm(HANNING_KERNEL)
    channel_width = abs(sky.velocities[1] - sky.velocities[0])
    return emission.sum() * channel_width, np.linalg.norm(weights) * channel_width


def compute_flux_tolerance(error, ideal_error):
    """Return 3 times ``error``, capped at 6 times ``ideal_error`` so that inflated errors fail."""
    return 3 * min(error, 2 * ideal_error)


def compute_moments(cube, velocities):
    """Return the sum, mean velocity and velocity dispersion of ``cube``, with shape (3, y, x)."""
    v = velocities[:, None, None]
    total = cube.sum(0)
    mean = (cube * v).sum(0) / total
    return np.array([total, mean, np.sqrt(((cube * (v - mean) ** 2).sum(0) / total).clip(0))])


def apply_smoothed_mask(sky):
    """Return the baseline-subtracted data in a mask grown from 4 to 2 sigma after smoothing."""
    data = np.nan_to_num(sky.hdu.data - sky.baseline * (sky.meta["baseline"] == "waves"))
    data -= np.tensordot(build_baseline_operator(sky), data, 1)
    beam = sky.meta["beam"] / FWHM_PER_SIGMA
    smooth = ndimage.gaussian_filter(data / np.nan_to_num(sky.sigma, nan=1), (1, beam, beam))
    smooth /= np.sqrt(np.mean(smooth[smooth < 0] ** 2))
    return data * ndimage.binary_propagation(smooth > 4, mask=smooth > 2)


def compute_moment_error_ratios(sky, result):
    """Return the median moment errors of the denoised cube, divided by those of the masked data."""
    expected = compute_moments(sky.objects.sum(0), sky.velocities)
    is_bright = expected[0] > 0.15 * expected[0].max()

    def compute_median_errors(cube):
        errors = abs(compute_moments(cube, sky.velocities) - expected)[:, is_bright]
        return np.median(np.nan_to_num(errors, nan=np.ptp(sky.velocities)), 1)

    if hasattr(result, "denoised"):
        denoised = result.denoised()
    else:
        denoised = result.model(list(range(result.rank)), unbiased=True)
    reference_errors = compute_median_errors(apply_smoothed_mask(sky))
    return compute_median_errors(get_filled_data(denoised)) / reference_errors


def check_object_recovery(sky, result):
    """Yield, for each bright object, whether it matches a single source with the correct flux."""
    matches_by_object = [[] for _ in sky.objects]
    for source in list_sources(result) if result else []:
        model = get_filled_data(result.model(source.factors, unbiased=True))
        overlaps = [np.vdot(model, emission) / np.linalg.norm(emission) for emission in sky.objects]
        matches_by_object[np.argmax(overlaps)].append(source)
    for emission, matches in zip(sky.objects, matches_by_object):
        flux, ideal_error = compute_ideal_flux(sky, emission)
        if flux > MIN_SCORED_SNR * ideal_error:
            yield len(matches) == 1 and (
                abs(matches[0].flux - flux)
                < max(0.1 * flux, compute_flux_tolerance(matches[0].error, ideal_error))
            )


def has_matching_fluxes(rows, other_rows):
    """Return whether each bright (flux, error) row of ``rows`` matches a flux in ``other_rows``."""
    return all(
        abs(other_rows[:, 0] - flux).min() < max(error, 0.01 * flux)
        for flux, error in rows
        if flux > MIN_SCORED_SNR * error
    )


def is_transform_invariant(sky, result):
    """Return whether source fluxes are unchanged by rotating, scaling and trimming the cube."""
    transformed = 1e3 * sky.hdu.data[:-1, ::-1].swapaxes(1, 2)
    other_result = fit_hdu(fits.PrimaryHDU(transformed, sky.hdu.header))
    if other_result is None:
        return result.total_flux < MIN_SCORED_SNR * result.total_flux_error
    before = np.array([(source.flux, source.error) for source in list_sources(result)])
    after = np.array([(source.flux, source.error) for source in list_sources(other_result)]) / 1e3
    return has_matching_fluxes(before, after) and has_matching_fluxes(after, before)


def is_core_recovered(sky, result):
    """Return whether width and optical depth match direct fits of nine noise-free spectra."""

    def compute_residual(parameters, spectrum):
        amplitude, tau, centre, sigma = parameters
        profile = compute_n2hp_profile(sky.velocities, centre, sigma)
        return amplitude * -np.expm1(-tau * profile) - spectrum

    brightest = np.argmax(result.table["flux"])
    ratios = []
    for y, x in len(sky.sigma) // 2 + 3 * (np.indices((3, 3)).reshape(2, -1).T - 1):
        start = [sky.meta["peak"], sky.meta["depth"][y, x], sky.meta["velocity"][y, x], 0.12]
        _, tau, _, sigma = least_squares(compute_residual, start, args=(sky.objects[0, :, y, x],)).x
        has_opacity = hasattr(result, "opacity_maps")
        fit_tau = result.opacity_maps[brightest].value[y, x] if has_opacity else 0
        width = result.width_maps[brightest].value[y, x]
        ratios.append([width / (FWHM_PER_SIGMA * sigma), (fit_tau + 1) / (tau + 1)])
    return bool(np.all(abs(np.median(ratios, 0) - 1) < [0.05, 0.2]))


def is_cold_fraction_recovered(sky, result):
    """Return whether the flux fraction of the narrow components is within 10% of the true value."""
    narrow_fraction = result.table["flux_fraction"][result.table["fwhm"].value < 10].sum()
    return abs(narrow_fraction / sky.meta["cold_fraction"] - 1) < 0.1


def compute_metrics(kind, sky):
    """Return the values of the columns that apply to ``sky``, which is of the given ``kind``."""
    nmf_result = fit_hdu(sky.hdu, doppler=False)
    result = fit_hdu(sky.hdu)
    if kind == "empty":
        return {"own": nmf_result is None and result is None}
    flux, ideal_error = compute_ideal_flux(sky, sky.objects.sum(0))
    metrics = {"objects": np.mean(list(check_object_recovery(sky, result)) or np.nan)}
    for name, fit in (("plain", nmf_result), ("doppler", result)):
        offset = fit.total_flux.value - flux if fit else -flux
        error = fit.total_flux_error.value if fit else np.inf
        metrics[name] = abs(offset) < max(0.03 * flux, compute_flux_tolerance(error, ideal_error))
    if result is None:
        return metrics
    total = result.total_flux.value
    metrics["bias"] = total / flux
    metrics["pull"] = abs(total - flux) / np.hypot(result.total_flux_error.value, 0.005 * flux)
    metrics["steady"] = is_transform_invariant(sky, result)
    metrics.update(zip(MOMENT_COLUMNS, compute_moment_error_ratios(sky, result)))
    if check_kind := {"core": is_core_recovered, "phases": is_cold_fraction_recovered}.get(kind):
        metrics["own"] = check_kind(sky, result)
    return metrics


def score_sky(kind, seed):
    """Return the scoreboard row of one sky, and print its failed columns to stderr."""
    warnings.simplefilter("ignore")
    sky = simulate_observation(kind, seed)
    metrics = dict.fromkeys(COLUMNS, np.nan) | compute_metrics(kind, sky)
    if failed := [name for name in PASS_FAIL_COLUMNS if metrics[name] < 1]:
        description = f"peak {sky.meta['peak']:.0f}, baseline {sky.meta['baseline']}"
        print(f"{kind} {seed} ({description}):", *failed, file=sys.stderr)
    return [float(metrics[name]) for name in COLUMNS]


def summarize_rows(rows):
    """Return the summary statistic of each column of ``rows``, ignoring NaN."""
    reducers = dict.fromkeys(MOMENT_COLUMNS, np.nanmedian)
    reducers["pull"] = partial(np.nanpercentile, q=68)
    with warnings.catch_warnings(action="ignore"):  # a column may apply to none of the rows
        return {
            name: reducers.get(name, np.nanmean)(column)
            for name, column in zip(COLUMNS, np.transpose(rows))
        }


def compute_scoreboard(first=0, seeds=20, kinds=KINDS, processes=None):
    """Return the column summaries for each of ``kinds``, and for all of them together."""
    seed_range = range(first, first + seeds)
    with ProcessPoolExecutor(processes) as pool:
        rows = {kind: list(pool.map(partial(score_sky, kind), seed_range)) for kind in kinds}
    rows["all"] = np.vstack(list(rows.values()))
    return {kind: summarize_rows(kind_rows) for kind, kind_rows in rows.items()}


def print_scoreboard(**options):
    """Score the default calls on random skies, summarized over the seeds of each kind."""
    scoreboard = compute_scoreboard(**options)
    print(f"{'':8}", *(f"{name:>7}" for name in COLUMNS))
    for kind, row in scoreboard.items():
        print(f"{kind:8}", *(f"{x:7.2f}" if np.isfinite(x) else 7 * " " for x in row.values()))

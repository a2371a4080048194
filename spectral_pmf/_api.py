"""The public functions that take a cube: `pmf`, `estimate_noise` and `scan_ranks`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from astropy import units as u

from ._blocks.chunks import DEFAULT_REQUIREMENT, Chunks
from ._io.grid import Grid
from ._io.line_lists import resolve_line_options
from ._io.noise_model import NoiseModel
from ._nmf.model import NMFModel
from ._nmf.rank import estimate_rank
from ._observation import Observation
from ._pipeline.doppler import DopplerFitter
from ._pipeline.nmf import fit_nmf
from ._prepare import DatasetOptions, flag_unlisted_lines, prepare_dataset, warn_if_unsuitable
from ._preprocess.dataset import Dataset
from ._preprocess.detection.matched_filter import DEFAULT_FALSE_ALARM_RATE
from ._products.cube_fit import assemble_fit, sort_by_velocity
from ._results.doppler_result import DopplerResult
from ._results.result import PMFResult
from ._results.scan import RankScan
from ._runtime import serial_blas, warn_caller
from ._solver.loop import MAX_ITER
from ._solver.options import FitOptions
from ._validation import (
    check_fit_options,
    check_integer,
    check_rank,
    check_smoothing,
    warn_unless_converged,
)
from .constraints import Constraint, compile_constraints, resolve_constraints
from .exceptions import NoSignalError, PMFWarning

# Memory is reserved for the maps of this many factors, until the rank is known.
TYPICAL_RANK = 8


@serial_blas
def pmf(
    cube: Any,
    rank: int | None = None,
    *,
    noise: Any = None,
    line_free: Any = None,
    region: Any = None,
    rest_value: u.Quantity | None = None,
    baseline: int | str | None = "auto",
    continuum: Any = None,
    absorption: bool = False,
    doppler: bool = False,
    widths: bool = True,
    lines: Any = None,
    redshift: float | None = None,
    smoothing: float | u.Quantity | None = None,
    opacity: bool | None = None,
    lsf: u.Quantity | None = None,
    guess: u.Quantity | None = None,
    constraints: Sequence[Constraint] = (),
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
    robust: bool = False,
    seed: int | None = 0,
    starts: int | None = None,
    max_iter: int = MAX_ITER,
    tolerance: float | None = None,
    memory: Any = None,
    client: Any = None,
    progress: bool = True,
) -> PMFResult:
    """Find a cube's few underlying line profiles, and map the weight of each.

    This is error-weighted least squares with non-negative spectra and maps. Negative data are
    fitted as they are. Masked and NaN voxels, and all-zero planes and spectra, carry no weight.
    ``cube.pmf(rank)`` is the same as ``spectral_pmf.pmf(cube, rank)``.

    Parameters
    ----------
    cube : spectral cube or path-like
        Any of spectral-cube's cubes, or a file for `~spectral_pmf.read_cube`.
    rank : int, optional
        The number of factors. By default, the one that `~spectral_pmf.scan_ranks` recommends,
        which may be up to 100.
    noise : optional
        The errors, as sigmas: a number; an array with a value for each channel, pixel or voxel;
        a spectrum, map or cube; a FITS file; an `astropy.nddata` uncertainty of any kind; or a
        `~spectral_pmf.NoiseModel`. Plain numbers are in the cube's unit, and values in its square
        or inverse square are variances or their inverses. By default, the noise is measured.
    line_free : list, optional
        The channels in which to measure the noise and any baseline: pairs of spectral limits, or
        slices of channels.
    region : region, list of regions or path-like, optional
        Fit only these pixels: `regions` objects, or a DS9 or CRTF file. The union of the regions is
        fitted, minus any excluded regions. The maps stay on the cube's grid.
    rest_value : `~astropy.units.Quantity`, optional
        The line's rest frequency or wavelength, for a cube with no velocity axis; from 2000
        Angstrom, it is an air wavelength if the axis is in air. By default, the header's value.
        With neither, the axis is not converted.
    baseline : int, "auto" or None
        The order of a polynomial, of either sign, that is fitted under the lines in each pixel. By
        default, polynomials and standing waves are included as far as they are significant.
        Spectral structure in a continuum, such as starlight or fringes, is part of the baseline.
        With None, any continuum becomes a factor.
    continuum : spectrum, spectral cube, array or path-like, optional
        A model of the continuum on the cube's channels, such as a fit of the starlight. It is
        scaled to each pixel and subtracted, so that the fluxes are corrected for its absorption
        features.
    absorption : bool
        Fit lines that lie below the baseline. The spectra, maps and fluxes are then the positive
        amounts that were absorbed; the model, baseline and residual keep the cube's own sign.
    doppler : bool
        Give each profile a velocity and a width that vary smoothly over the sky. ``rank`` is then
        the total number of components, which are allocated to the brightest sources first. If it is
        omitted, the number is selected for each source.
    widths : bool
        For ``doppler``, whether the widths vary over the sky.
    lines : str or dict, optional
        For ``doppler``, the lines that each component has. They share its profile, its velocity
        and the map of its width. By default it has one, or the multiplet that the rest frequency
        names. Otherwise:

        - a multiplet, such as ``"N2H+ 1-0"``, ``"HCN 1-0"`` or ``"NH3 (1,1)"``;
        - a dict of named entries, each with its own maps. An entry is a rest frequency or
          wavelength (as for ``rest_value``), or a dict of several with their fixed strengths;
        - ``"free"``, for a profile with any number of lines.
    redshift : float, optional
        Give velocities in this frame, for a cube in frequency or wavelength. Listed lines are
        searched for within 3,000 km/s of it, and other lines are excluded from the fit.
    smoothing : float or `~astropy.units.Quantity`, optional
        For ``doppler``, the length over which the fields are smoothed where a component has its
        typical strength, in pixels or as an angle, up to ten times the map's side. By default,
        chosen from the data and the beam.
    opacity : bool, optional
        For ``doppler``, whether the lines have an optical depth, which is smooth over the sky. By
        default a known multiplet has one where its hyperfine groups are resolved in the band, and
        other lines do not. ``fwhm`` and the width maps are then intrinsic widths, without opacity
        broadening.
    lsf : `~astropy.units.Quantity`, optional
        The instrument's FWHM: one value, or one for each channel. It is subtracted from ``fwhm``
        and the width maps in quadrature. A value in km/s applies at every wavelength.
    guess : `~astropy.units.Quantity`, optional
        Start one factor from each of these velocities. They set the rank.
    constraints : list, optional
        From `spectral_pmf.constraints`. In a Doppler fit they describe each profile at its mean
        velocity, and a spectrum that is given sets only the shape.
    false_alarm_rate : float
        The expected number of false sources in a cube of Gaussian noise, which sets the detection
        threshold; at most 100. A blind survey goes deeper with 1.
    robust : bool
        Lower the weight of residuals beyond 4 sigma. On real clouds these are usually signal.
    seed : int or None
        Seeds the random starts of a plain fit. None gives other starts at each call. Doppler fits
        and fits from ``guess`` are deterministic.
    starts : int, optional
        The number of starts, up to 10,000. By default, 6 if they agree and up to 60 if they do not.
        Doppler fits and fits from ``guess`` have no random starts, and warn if this is given.
    max_iter : int
        The maximum number of iterations on all the data.
    tolerance : float, optional
        Stop when an iteration lowers chi2 by less than this fraction. By default, stop when the
        decrease is far below the statistical uncertainty of chi2.
    memory : str or float, optional
        The memory to use, such as ``"4 GB"`` or a number of bytes; 600 MB by default. Data that
        exceed it are read again in each iteration.
    client : ``dask.distributed.Client``, optional
        Run on this cluster. Given a file's name, the workers read their own parts of it.
    progress : bool
        Show a progress bar on long runs.

    Returns
    -------
    `~spectral_pmf.PMFResult`
        With ``doppler``, its subclass `~spectral_pmf.DopplerResult`.

    Raises
    ------
    ~spectral_pmf.exceptions.NoSignalError
        If no rank is given and the cube contains only noise.

    Examples
    --------
    >>> cube = spectral_pmf.simulate.blend().cube
    >>> print(cube.pmf(3).table["fwhm"].round())
    [3. 2. 2.] km / s
    """
    rank = None if rank is None else check_integer(rank, "rank")
    options = FitOptions(robust, seed, *check_fit_options(starts, max_iter, tolerance))
    observation = Observation.from_options(cube, memory, client, progress, absorption)
    grid, line_list, search_mask, is_nonparametric, is_multiplet = resolve_line_options(
        Grid.from_cube(observation.cube, rest_value), lines, redshift, doppler
    )
    if smoothing is not None:
        smoothing = check_smoothing(grid.to_pixels(smoothing, "smoothing"), grid.shape[1:])
    if not isinstance(opacity, bool | np.bool_ | None):
        raise TypeError(f"opacity must be True, False or None; got {opacity!r}.")
    if lsf is not None:
        grid = replace(grid, lsf=grid.spectral.convert_to_channels(lsf, "lsf"))
    if not doppler:
        _reject_doppler_options(
            lines=line_list, smoothing=smoothing, widths=not widths, opacity=opacity
        )
    if starts is not None and (doppler or guess is not None):
        fit_name = "A Doppler fit" if doppler else "A fit from guess="
        warn_caller(f"{fit_name} has no random starts, so it ignores starts={starts}.", PMFWarning)
    has_automatic_opacity = opacity is None and is_multiplet
    fitter = DopplerFitter(
        smoothing,
        bool(widths),
        not is_nonparametric,
        line_list,
        opacity=bool(opacity) or has_automatic_opacity,
        requires_resolved_groups=has_automatic_opacity,
        lsf=grid.lsf,
    )
    constraints = resolve_constraints(constraints, grid)
    options = options._replace(direction=grid.spectral.velocity_direction)
    if guess is not None:
        options = options._replace(guess=grid.spectral.locate_channels(guess, "guess"))
        if rank not in (None, guess.size):
            raise ValueError(f"rank is {rank}, but there are {guess.size} guesses. Omit rank.")
        rank = guess.size
    requirement = (fitter if doppler else NMFModel).estimate_memory(rank or TYPICAL_RANK)
    inputs = DatasetOptions(noise, line_free, region, baseline, continuum, robust=bool(robust))
    inputs = inputs._replace(false_alarm_rate=false_alarm_rate)
    dataset = prepare_dataset(observation, grid, requirement, inputs)
    warn_if_unsuitable(grid, dataset, absorption)
    dataset, unlisted = flag_unlisted_lines(dataset, search_mask)
    if constraints:
        get_constraints = partial(compile_constraints, constraints, dataset.noise)
        options = options._replace(get_constraints=get_constraints)
    if rank is None:
        _require_signal(dataset, robust)
    else:
        rank = check_rank(rank, *dataset.noise.shape)
    if doppler:
        fit = assemble_fit(*fitter.fit(dataset, rank, options), dataset, grid, observation)
    else:
        fit = assemble_fit([fit_nmf(dataset, rank, options)], None, dataset, grid, observation)
    warn_unless_converged(fit.converged, max(segment.iterations for segment in fit.segments))
    fit = sort_by_velocity(replace(fit, constraints=constraints, unlisted=unlisted))
    return DopplerResult(fit) if doppler else PMFResult(fit)


def _reject_doppler_options(**options: Any) -> None:
    """Raise ValueError if any of ``options``, which apply only to a Doppler fit, is true."""
    if names := [name for name, value in options.items() if value]:
        raise ValueError(f"{names[0]}= applies only to a Doppler fit. Add doppler=True.")


def _require_signal(dataset: Dataset, robust: bool) -> None:
    """Raise NoSignalError if ``dataset`` has no detected line and no significant singular value."""
    has_line = dataset.detection.contains_line(dataset.noise)
    if not (has_line or estimate_rank(dataset, robust).spectrum.rank):
        raise NoSignalError(
            "This cube has no significant signal, so no rank can be recommended. "
            "See scan_ranks(cube).plot(), or give a rank to fit it anyway."
        )


@serial_blas
def estimate_noise(
    cube: Any,
    *,
    line_free: Any = None,
    region: Any = None,
    baseline: int | str | None = "auto",
    continuum: Any = None,
    absorption: bool = False,
    memory: Any = None,
    progress: bool = True,
) -> NoiseModel:
    """Measure a cube's noise, as `~spectral_pmf.pmf` does by default.

    Parameters
    ----------
    cube, line_free, region, baseline, continuum, absorption, memory, progress
        As in `~spectral_pmf.pmf`.

    Returns
    -------
    `~spectral_pmf.NoiseModel`

    Raises
    ------
    ~spectral_pmf.exceptions.NoiseEstimationError
        If the cube has too few channels, or no scatter.

    Examples
    --------
    >>> cube = spectral_pmf.simulate.blend(correlated=True).cube
    >>> print(spectral_pmf.estimate_noise(cube).channel_correlation[:2].round(1))
    [1.  0.7]
    """
    observation = Observation.from_options(cube, memory, None, progress, absorption)
    grid = Grid.from_cube(observation.cube)
    inputs = DatasetOptions(None, line_free, region, baseline, continuum)
    return NoiseModel(grid, prepare_dataset(observation, grid, DEFAULT_REQUIREMENT, inputs).noise)


@serial_blas
def scan_ranks(
    cube: Any,
    *,
    noise: Any = None,
    line_free: Any = None,
    region: Any = None,
    rest_value: u.Quantity | None = None,
    baseline: int | str | None = "auto",
    continuum: Any = None,
    absorption: bool = False,
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
    robust: bool = False,
    seed: int | None = 0,
    memory: Any = None,
    client: Any = None,
    progress: bool = True,
) -> RankScan:
    """Find how many factors the data support. Fits are made only when they are needed.

    Parameters
    ----------
    cube, noise, line_free, region, rest_value, baseline, continuum, absorption
        As in `~spectral_pmf.pmf`.
    false_alarm_rate, robust, seed, memory, client, progress
        As in `~spectral_pmf.pmf`.

    Returns
    -------
    `~spectral_pmf.RankScan`

    Examples
    --------
    >>> spectral_pmf.scan_ranks(spectral_pmf.simulate.blend(correlated=True).cube).rank
    3
    """
    observation = Observation.from_options(cube, memory, client, progress, absorption)
    grid = Grid.from_cube(observation.cube, rest_value)
    requirement = NMFModel.estimate_memory(TYPICAL_RANK)
    inputs = DatasetOptions(noise, line_free, region, baseline, continuum, robust=bool(robust))
    inputs = inputs._replace(false_alarm_rate=false_alarm_rate)
    dataset = prepare_dataset(observation, grid, requirement, inputs)
    warn_if_unsuitable(grid, dataset, absorption)
    estimate = estimate_rank(dataset, robust)
    if client is not None:  # The cluster may be closed before the scan is next used.
        reader = Chunks(observation.reader, observation.drop_client().resources, requirement)
        dataset = replace(dataset, reader=reader)
    return RankScan(estimate, observation.drop_client(), grid, dataset, FitOptions(robust, seed))

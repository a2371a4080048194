"""Validation of users' arguments, and the convergence warning."""

from numbers import Real
from typing import Any

import numpy as np
from astropy import units as u

from ._runtime import warn_caller
from ._typing import Array
from .exceptions import ConvergenceWarning

# These limits are far above any practical need. Beyond them a call would run for days, or exhaust
# the memory.
MAX_STARTS = 10_000
MAX_REPLICATES = 100_000
MAX_AUTOMATIC_RANK = 100
MAX_BASELINE_ORDER = 20
# At this smoothing length, a field is already independent in each pixel.
MIN_SMOOTHING_PIXELS = 1e-3
# At this smoothing length, in units of the map's longer side, a field is already a plane.
MAX_SMOOTHING_MAP_SIDES = 10
# No measurement has this signal-to-noise ratio, and not far above it chi2 overflows float32.
MAX_PEAK_SNR = 1e12
# At a higher rate the threshold would fall to the level at which masks follow the noise.
MAX_FALSE_ALARM_RATE = 100


def warn_unless_converged(converged: bool, iterations: int) -> None:
    """Issue a `ConvergenceWarning` that quotes ``iterations``, unless ``converged`` is True."""
    if not converged:
        message = f"Not converged after {iterations} iterations. Raise max_iter or lower rank."
        warn_caller(message, ConvergenceWarning)


def as_number(value: Any) -> float:
    """Return ``value`` as a float, or NaN if it is a bool or not a real scalar."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else np.nan


def check_integer(value: Any, name: str, minimum: int = 1, maximum: float = np.inf) -> int:
    """Return ``value`` as an int, if it is integral and from ``minimum`` to ``maximum``.

    Otherwise raise a ValueError that refers to the parameter as ``name``.
    """
    if not (as_number(value).is_integer() and value >= minimum):
        raise ValueError(f"{name} must be an integer, {minimum} or more; got {value!r}.")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}; got {value:,}.")
    return int(value)


def check_automatic_rank(rank: int) -> int:
    """Return the automatically selected ``rank``, or raise ValueError if it is implausibly high."""
    if rank > MAX_AUTOMATIC_RANK:
        raise ValueError(
            f"{rank} factors are significant, but the automatic rank is at most "
            f"{MAX_AUTOMATIC_RANK}. Check that noise is not too low, or give a rank."
        )
    return rank


def check_rank(rank: Any, n_pixels: int, n_channels: int) -> int:
    """Return ``rank`` as an int; raise ValueError unless it is 1 to min(n_pixels, n_channels)."""
    rank = check_integer(rank, "rank")
    if rank > min(n_pixels, n_channels):
        raise ValueError(
            f"rank must be from 1 to {min(n_pixels, n_channels)}, since the data have {n_pixels} "
            f"usable spectra of {n_channels} channels; got {rank}."
        )
    return rank


def check_smoothing(length: float, shape: tuple[int, ...]) -> float:
    """Return the smoothing ``length`` (pixels); raise ValueError if out of range for ``shape``.

    The range is from `MIN_SMOOTHING_PIXELS` to `MAX_SMOOTHING_MAP_SIDES` times the longer side of
    the map's ``shape``.
    """
    max_length = MAX_SMOOTHING_MAP_SIDES * max(shape)
    if not MIN_SMOOTHING_PIXELS <= length <= max_length:
        raise ValueError(
            f"smoothing must be from {MIN_SMOOTHING_PIXELS} pixels (independent pixels) to "
            f"{max_length:,} (planar fields on this map); got {length:.3g} pixels. Check its unit."
        )
    return length


def check_noise_scale(data: Array, sigma: Array) -> None:
    """Raise ValueError if the errors ``sigma`` are implausibly small relative to ``data``.

    This happens when variances are given instead of sigmas, for data with very small values.
    """
    peak = float(np.max(np.abs(data), where=np.isfinite(data), initial=0))
    median_sigma = float(np.median(sigma))
    if peak > MAX_PEAK_SNR * median_sigma:
        raise ValueError(
            f"The median error is {median_sigma:.2g}, but the data reach {peak:.2g}. Give sigmas "
            "in the data's unit; if these are variances, take their square root."
        )


def check_fit_options(
    starts: Any, max_iter: Any, tolerance: Any
) -> tuple[int | None, int, float | None]:
    """Return ``(starts, max_iter, tolerance)`` after validation, with the counts as ints.

    ``starts`` and ``tolerance`` may be None. An invalid value raises ValueError.
    """
    if tolerance is not None and not 0 <= as_number(tolerance) < 1:
        raise ValueError(f"tolerance is a relative change of chi2, from 0 to 1; got {tolerance!r}.")
    starts = None if starts is None else check_integer(starts, "starts", 1, MAX_STARTS)
    return starts, check_integer(max_iter, "max_iter"), tolerance


def parse_factor_indices(factors: Any, rank: int) -> list[int]:
    """Return the sorted, unique, non-negative indices that ``factors`` selects among ``rank``.

    ``factors`` is an index, a sequence of indices, or None for all. Negative indices count from the
    end. An empty or out-of-range selection raises ValueError.
    """
    indices = np.arange(rank) if factors is None else np.atleast_1d(factors)
    has_integers = indices.dtype.kind in "iu" and indices.size > 0
    if not has_integers or ((indices < -rank) | (indices >= rank)).any():
        raise ValueError(f"Factors are numbered from 0 to {rank - 1}; got {factors!r}.")
    return np.unique(indices % rank).tolist()


def as_bytes(memory: Any) -> float:
    """Convert ``memory`` (a number of bytes, a Quantity or a string such as "2 GB") to bytes."""
    try:
        byte_count = u.Quantity(memory, u.byte).value
    except TypeError, ValueError:
        byte_count = np.nan
    if not byte_count > 0:
        raise ValueError(f"memory must be a size, such as '2 GB' or 2e9 (bytes); got {memory!r}.")
    return float(byte_count)


def check_baseline(baseline: Any) -> Any:
    """Return the option ``baseline`` as "auto", None or a polynomial order, or raise ValueError."""
    if baseline is None or (isinstance(baseline, str) and baseline == "auto"):
        return baseline
    if isinstance(baseline, str | bool):
        raise ValueError(f"baseline must be 'auto', None or an order, such as 1; got {baseline!r}.")
    return check_integer(baseline, "baseline", 0, MAX_BASELINE_ORDER)


def check_false_alarm_rate(rate: Any) -> None:
    """Raise ValueError unless ``rate`` is a positive number, at most `MAX_FALSE_ALARM_RATE`."""
    if not 0 < as_number(rate) <= MAX_FALSE_ALARM_RATE:
        raise ValueError(
            "false_alarm_rate is the expected number of false sources in the cube, above 0 and "
            f"at most {MAX_FALSE_ALARM_RATE}; got {rate!r}."
        )

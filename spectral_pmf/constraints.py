"""Constraints for `~spectral_pmf.pmf` and `PMFResult.refit <spectral_pmf.PMFResult.refit>`.

Factors are numbered in order of velocity. A spectrum's scale is never constrained,
since it is degenerate with the scale of its map.

Examples
--------
>>> from spectral_pmf.constraints import SmoothSpectrum, ZeroSpectrum
>>> red = (1.0 * u.km / u.s, 13 * u.km / u.s)
>>> refitted = result.refit(constraints=[ZeroSpectrum(0, red), SmoothSpectrum()])
>>> float(refitted.spectra[0][70:].value.max())
0.0
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
from astropy import units as u

from ._io.grid import Grid
from ._io.sky_regions import compute_region_masks
from ._io.spectral_axis import KMS, SpectralAxis
from ._nmf.model import NMFModel, add_constraints
from ._numerics.resample import rebin_spectrum
from ._preprocess.noise.model import Noise
from ._runtime import lock_warning_filters
from ._solver.segment_fit import SegmentFit
from ._solver.spectral_constraints import SpectralConstraints
from ._solver.spectral_support import estimate_template_support
from ._typing import Array
from ._validation import as_number, parse_factor_indices

__all__ = [
    "Constraint",
    "FixedSpectrum",
    "PullSpectrum",
    "SinglePeaked",
    "SmoothSpectrum",
    "Width",
    "ZeroMap",
    "ZeroSpectrum",
]

# A Doppler profile is interpolated by a cubic spline, whose kernel has this FWHM.
MIN_FWHM_CHANNELS = 1.5


@dataclass(frozen=True, eq=False)
class Constraint:
    """Base class of the constraints.

    A result's ``constraints`` are these objects with their arguments resolved: spectra on the
    cube's channels, and masks in place of ranges and regions.
    """

    factor: int | Sequence[int] | None

    def _resolve(self, grid: Grid) -> Self:
        """Return a copy with validated arguments, on the channels and pixels of ``grid``."""
        return self

    def _apply(self, k: int, spectral: SpectralConstraints, zero_maps: dict[int, Array]) -> None:
        """Apply this resolved constraint to factor ``k``, in place.

        A constraint on a spectrum updates ``spectral``. A constraint on a map updates
        ``zero_maps[k]``, the (rows, columns) mask of the pixels where that map must be zero.
        """
        raise TypeError("Use one of the subclasses of Constraint.")

    def _reorder(self, new_indices: Array) -> Self:
        """Return the constraint for a fit in which factor ``k`` has become ``new_indices[k]``."""
        if self.factor is None:
            return self
        indices = new_indices[parse_factor_indices(self.factor, len(new_indices))].tolist()
        return replace(self, factor=indices if np.ndim(self.factor) else indices[0])


@dataclass(frozen=True, eq=False)
class FixedSpectrum(Constraint):
    """Fix a spectrum to a given shape.

    Parameters
    ----------
    factor : int
        The index of the factor.
    spectrum : ``OneDSpectrum`` or array-like, optional
        A spectrum, which is resampled to the cube's channels, or one value for each channel.
        Negative values count as zero. By default, the factor's current spectrum.

    Examples
    --------
    >>> line = np.exp(-0.5 * ((np.arange(128) - 64) / 5) ** 2)
    >>> fixed = result.refit([spectral_pmf.constraints.FixedSpectrum(1, line)])
    """

    spectrum: Any = None

    def _resolve(self, grid: Grid) -> Self:
        if self.spectrum is None:
            return self
        return replace(self, spectrum=_parse_spectrum(self.spectrum, grid))

    def _apply(self, k: int, spectral: SpectralConstraints, zero_maps: dict[int, Array]) -> None:
        _set_target(k, self.spectrum, spectral)
        spectral.fixed[k] = True


@dataclass(frozen=True, eq=False)
class PullSpectrum(Constraint):
    """Penalise the difference between a spectrum and a given shape.

    Parameters
    ----------
    factor : int
        The index of the factor.
    spectrum : ``OneDSpectrum`` or array-like
        As in `FixedSpectrum`.
    strength : float
        The weight of the shape relative to that of the data. At 1, the spectrum moves at least half
        way to the shape.

    Examples
    --------
    >>> line = np.exp(-0.5 * ((np.arange(128) - 64) / 5) ** 2)
    >>> pulled = result.refit([spectral_pmf.constraints.PullSpectrum(1, line, strength=3)])
    """

    spectrum: Any
    strength: float = 1.0

    def _resolve(self, grid: Grid) -> Self:
        if not 0 < as_number(self.strength) < np.inf:
            raise ValueError(f"strength must be a positive number; got {self.strength!r}.")
        return replace(self, spectrum=_parse_spectrum(self.spectrum, grid))

    def _apply(self, k: int, spectral: SpectralConstraints, zero_maps: dict[int, Array]) -> None:
        _set_target(k, self.spectrum, spectral)
        spectral.prior_weight[k] = self.strength


@dataclass(frozen=True, eq=False)
class ZeroSpectrum(Constraint):
    """Make spectra zero in a range of velocity.

    Parameters
    ----------
    factor : int or list of int
        The indices of the factors.
    ranges : pair of `~astropy.units.Quantity`, or slice, or a list of those
        Limits on the spectral axis, or slices of channels. A boolean mask of the channels is also
        accepted.

    Examples
    --------
    >>> blue = (-13 * u.km / u.s, -2 * u.km / u.s)
    >>> cut = result.refit([spectral_pmf.constraints.ZeroSpectrum(2, blue)])
    """

    ranges: Any

    def _resolve(self, grid: Grid) -> Self:
        if _is_mask(self.ranges, grid.shape[:1]):
            return replace(self, ranges=self.ranges.copy())
        return replace(self, ranges=grid.spectral.select_channels(self.ranges, "ZeroSpectrum"))

    def _apply(self, k: int, spectral: SpectralConstraints, zero_maps: dict[int, Array]) -> None:
        spectral.zero[k] |= self.ranges


@dataclass(frozen=True, eq=False)
class ZeroMap(Constraint):
    """Make maps zero in a region.

    Parameters
    ----------
    factor : int or list of int
        The indices of the factors.
    region : region, list of regions, path-like or boolean image
        As ``region`` in `~spectral_pmf.pmf`.

    Examples
    --------
    >>> from regions import CirclePixelRegion, PixCoord
    >>> spot = CirclePixelRegion(PixCoord(10, 50), radius=4)
    >>> cut = result.refit([spectral_pmf.constraints.ZeroMap(0, spot)])
    """

    region: Any

    def _resolve(self, grid: Grid) -> Self:
        if _is_mask(self.region, grid.shape[1:]):
            return replace(self, region=self.region.copy())
        return replace(self, region=compute_region_masks(self.region, grid)[0])

    def _apply(self, k: int, spectral: SpectralConstraints, zero_maps: dict[int, Array]) -> None:
        zero_maps[k] = zero_maps.get(k, False) | self.region


@dataclass(frozen=True, eq=False)
class SmoothSpectrum(Constraint):
    """Penalise the curvature of spectra.

    Parameters
    ----------
    factor : int or list of int, optional
        The indices of the factors. By default, all.
    scale : `~astropy.units.Quantity` or float
        The amplitude of a sinusoid with this period is halved; shorter periods are suppressed, and
        longer ones preserved. In the units of the spectral axis, or in channels. Keep it below the
        lines' FWHM.

    Examples
    --------
    >>> smooth = result.refit([spectral_pmf.constraints.SmoothSpectrum(scale=1 * u.km / u.s)])
    """

    factor: int | Sequence[int] | None = None
    scale: Any = 4.0

    def _resolve(self, grid: Grid) -> Self:
        channels = _to_channels(self.scale, grid)
        if not 0 < channels < np.inf or grid.shape[0] < 3:
            raise ValueError(f"scale must be positive, on 3 or more channels; got {self.scale}.")
        return replace(self, scale=channels)

    def _apply(self, k: int, spectral: SpectralConstraints, zero_maps: dict[int, Array]) -> None:
        response = 2 * np.sin(np.pi / self.scale) if self.scale > 2 else 4 / self.scale
        spectral.smoothing[k] = max(spectral.smoothing[k], response**-4)


@dataclass(frozen=True, eq=False)
class SinglePeaked(Constraint):
    """Make spectra unimodal: increasing to a single peak, and then decreasing.

    Parameters
    ----------
    factor : int or list of int, optional
        The indices of the factors. By default, all.

    Examples
    --------
    >>> simple = result.refit([spectral_pmf.constraints.SinglePeaked([0, 1])])
    """

    factor: int | Sequence[int] | None = None

    def _apply(self, k: int, spectral: SpectralConstraints, zero_maps: dict[int, Array]) -> None:
        spectral.single_peak[k] = True


@dataclass(frozen=True, eq=False)
class Width(Constraint):
    """Bound the FWHM of Doppler components, in every pixel.

    Their profiles stay Gaussian. The bounds determine the index of each component, so the
    components are in order of velocity only as far as the bounds allow.

    Parameters
    ----------
    factor : int or list of int
        The indices of the factors.
    low, high : `~astropy.units.Quantity` or float, optional
        The bounds, in the units of the spectral axis or in channels. Like ``fwhm``, they exclude
        any ``lsf``.

    Examples
    --------
    >>> narrow = spectral_pmf.constraints.Width(0, high=1.5 * u.km / u.s)
    >>> cube = spectral_pmf.simulate.line_scene("smooth", 10).cube
    >>> print(cube.pmf(1, doppler=True, constraints=[narrow]).table["fwhm"].round(1))
    [1.5] km / s
    """

    low: Any = None
    high: Any = None

    def _resolve(self, grid: Grid) -> Self:
        low = 0.0 if self.low is None else _to_channels(self.low, grid)
        high = np.inf if self.high is None else _to_channels(self.high, grid)
        observed_high = high if grid.lsf is None else np.hypot(high, grid.lsf.min())
        if not (0 <= low <= high and low < grid.shape[0] and observed_high >= MIN_FWHM_CHANNELS):
            raise ValueError(
                f"Width needs low from 0 to the width of the spectral axis, and high of at least "
                f"low and {MIN_FWHM_CHANNELS} channels; got low={self.low}, high={self.high}."
            )
        return replace(self, low=low or None, high=None if self.high is None else high)

    def _apply(self, k: int, spectral: SpectralConstraints, zero_maps: dict[int, Array]) -> None:
        low = max(spectral.widths[k, 0], self.low or 0)
        high = min(spectral.widths[k, 1], self.high or np.inf)
        if low > high:
            raise ValueError(f"Factor {k}'s Width bounds allow no width. Drop one of them.")
        spectral.widths[k] = low, high


def has_fixed_order(constraints: Sequence[Constraint]) -> bool:
    """Return whether ``constraints``, instead of the velocities, determine the factors' order."""
    return any(isinstance(constraint, Width) for constraint in constraints)


def resolve_constraints(constraints: Any, grid: Grid) -> tuple[Constraint, ...]:
    """Validate one or several ``constraints``, and convert their arguments to ``grid``."""
    constraints = [constraints] if isinstance(constraints, Constraint) else list(constraints)
    if not all(isinstance(constraint, Constraint) for constraint in constraints):
        raise TypeError("constraints must be a list of objects from spectral_pmf.constraints.")
    return tuple(constraint._resolve(grid) for constraint in constraints)


def reorder_constraints(constraints: Sequence[Constraint], order: Array) -> tuple[Constraint, ...]:
    """Return ``constraints`` for a fit in which factor ``k`` has become factor ``order[k]``."""
    return tuple(constraint._reorder(order) for constraint in constraints)


def apply_constraints(
    constraints: Sequence[Constraint], fit: SegmentFit, fix_all: bool
) -> NMFModel:
    """Return the model of the plain ``fit`` under ``constraints``; see `compile_constraints`."""
    model = cast(NMFModel, fit.line_model)
    if not (constraints or fix_all):
        return model
    spectral, allowed_pixels = compile_constraints(constraints, fit.noise, fit.rank, fit, fix_all)
    return add_constraints(model, spectral, allowed_pixels)


def compile_constraints(
    constraints: Sequence[Constraint],
    noise: Noise,
    rank: int,
    fit: SegmentFit | None = None,
    fix_all: bool = False,
) -> tuple[SpectralConstraints, Array | None]:
    """Convert constraints to the solver's arrays, and raise ValueError if they conflict.

    Parameters
    ----------
    constraints : sequence of Constraint
        The result of `resolve_constraints`.
    noise : Noise
        The noise model, which defines the valid channels and the fitted pixels.
    rank : int
        The number of factors.
    fit : SegmentFit, optional
        The current fit, which supplies any spectrum that is fixed without a given shape.
    fix_all : bool
        Whether to fix every spectrum that has no `PullSpectrum`, as in a projection.

    Returns
    -------
    spectral : SpectralConstraints
        The constraints on the spectra.
    allowed_pixels : ndarray or None
        The (rank, pixels) mask of the amplitudes that may be nonzero; None if all may be.
    """
    spectral = SpectralConstraints.create_empty(rank, len(noise.valid_channels))
    zero_maps: dict[int, Array] = {}
    for constraint in constraints:
        for k in parse_factor_indices(constraint.factor, rank):
            constraint._apply(k, spectral, zero_maps)
    spectral.fixed |= fix_all & (spectral.prior_weight == 0)
    for k in range(rank):
        if spectral.fixed[k] and not spectral.target[k].any():
            if fit is None:
                raise ValueError(f"Factor {k} has no spectrum yet. Give one to FixedSpectrum.")
            spectral.target[k] = fit.spectra[k] / (fit.spectra[k].max() or 1)
            spectral.support[k] = fit.compute_line_support()[k]
        _check_factor(k, spectral, noise.valid_channels)
    if not zero_maps:
        fixed = spectral.target[spectral.fixed & spectral.target.any(1)]
        if constraints and len(fixed) > 1 and np.linalg.matrix_rank(fixed, 1e-6) < len(fixed):
            raise ValueError("A fixed spectrum is a mixture of others, so the maps are undefined.")
        return spectral, None
    allowed_pixels = np.ones((rank, len(noise.sigma)), bool)
    for k, zero_mask in zero_maps.items():
        allowed_pixels[k] = ~zero_mask[noise.mask.footprint]
        if not allowed_pixels[k].any():
            raise ValueError(f"ZeroMap makes factor {k} zero everywhere. Lower the rank instead.")
    return spectral, allowed_pixels


def _check_factor(k: int, spectral: SpectralConstraints, valid_channels: Array) -> None:
    """Raise ValueError if the constraints on spectrum ``k`` conflict.

    If that spectrum is fixed, also remove its smoothing penalty from ``spectral``.
    """
    if spectral.zero[k, valid_channels].all():
        raise ValueError(f"ZeroSpectrum makes factor {k} zero everywhere. Lower the rank instead.")
    if not spectral.fixed[k]:
        return
    target = spectral.target[k]
    if target[spectral.zero[k]].max(initial=0) > 1e-3:
        raise ValueError(
            f"Factor {k} is fixed to a spectrum that is not zero in the range of ZeroSpectrum. "
            "Drop one of the two constraints."
        )
    slopes, peak = np.diff(target), target.argmax()
    max_reversal = max(-slopes[:peak].min(initial=0), slopes[peak:].max(initial=0))
    if spectral.single_peak[k] and max_reversal > 1e-3:
        raise ValueError(
            f"Factor {k} is fixed to a spectrum with several peaks, but is also SinglePeaked. "
            "Drop one of the two constraints."
        )
    spectral.smoothing[k] = 0


def _set_target(k: int, spectrum: Array | None, spectral: SpectralConstraints) -> None:
    """Store ``spectrum``, unless None, in ``spectral`` as the only target of factor ``k``."""
    if spectral.fixed[k] or spectral.prior_weight[k]:
        raise ValueError(f"Factor {k} is fixed or pulled twice. Give it one target spectrum.")
    if spectrum is not None:
        spectral.target[k] = spectrum
        spectral.support[k] = estimate_template_support(spectrum)


@lock_warning_filters()
def _parse_spectrum(spectrum: Any, grid: Grid) -> Array:
    """Return the user's ``spectrum`` on the channels of ``grid``, non-negative with a peak of one.

    A spectrum with a WCS is rebinned; an array must already have one value for each channel.
    """
    values = np.asarray(getattr(spectrum, "value", spectrum), float)
    if getattr(spectrum, "wcs", None) is not None:
        unit = spectrum.spectral_axis.unit
        if unit.is_equivalent(KMS) and grid.spectral.convention:
            axis = SpectralAxis(spectrum.wcs, len(values), unit)
            old_axis, new_axis = axis.values, grid.transform_axis_to(axis)
        else:
            old_axis, new_axis = spectrum.spectral_axis.value, grid.spectral.to_unit(unit)
        values = rebin_spectrum(np.nan_to_num(values), old_axis, new_axis)
    if values.shape != grid.shape[:1]:
        raise ValueError(
            f"spectrum has shape {values.shape}; expected {grid.shape[:1]}, or a OneDSpectrum."
        )
    values = np.nan_to_num(values, posinf=0).clip(0)
    if not values.any():
        raise ValueError("spectrum has nothing above zero within the cube's spectral range.")
    return values / values.max()


def _to_channels(width: Any, grid: Grid) -> float:
    """Convert ``width``, a spectral Quantity or a number of channels, to channels; else NaN."""
    if isinstance(width, u.Quantity):
        width = width.value / np.abs(np.diff(grid.spectral.to_unit(width.unit))).mean()
    return as_number(width)


def _is_mask(value: Any, shape: tuple[int, ...]) -> bool:
    """Return whether ``value`` is a boolean array of ``shape``."""
    return isinstance(value, np.ndarray) and value.dtype == bool and value.shape == shape

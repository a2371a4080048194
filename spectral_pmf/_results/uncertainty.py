"""Monte Carlo and bootstrap errors of a fit, and its range of rotations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from astropy import units as u
from astropy.stats import gaussian_fwhm_to_sigma
from astropy.table import QTable
from spectral_cube.lower_dimensional_structures import OneDSpectrum, Projection
lazy from matplotlib.figure import Figure

from .._blocks.chunks import Resources
from .._measure.fields import measure_fields
from .._measure.flux import compute_fluxes, get_photometry, measure_factors
from .._measure.flux_errors import compute_flux_errors
from .._measure.replicate_scatter import ReplicateScatter, measure_scatter
from .._measure.rotation_range import RotationRanges, compute_rotation_ranges
from .._measure.significance import find_degenerate_factors, is_significant
from .._pipeline import replicates
from .._products import field_maps, formatting, lines
from .._products.cube_fit import CubeFit, get_constrained_model, load_dataset
from .._products.factors import get_factor_columns, make_maps, make_spectra
from .._products.statistics import compute_total_flux, is_above_noise, label_sources
from .._products.tables import build_table
from .._runtime import serial_blas, with_progress
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .._validation import MAX_REPLICATES, check_integer
from .refitting import build_rotation_cost
lazy from .._plotting import uncertainty

# A stable factor is recovered in at least this fraction of the replicates.
MIN_RECOVERED_FRACTION = 0.8

# Each replicate's fit, with the number of times that each pixel was drawn if it is a bootstrap.
Replicates = Iterator[tuple[SegmentFit, Array | None]]


@dataclass(frozen=True, eq=False, repr=False)
class FactorErrors:
    """One-sigma errors of a result, from `PMFResult.errors`.

    Examples
    --------
    >>> errors = result.errors(replicates=20)
    >>> errors.table["stable"].tolist()
    [True, True, True]
    """

    _fit: CubeFit
    _scatters: tuple[ReplicateScatter, ...]  # one for each segment
    method: str  #: ``"noise"`` or ``"bootstrap"``.
    replicates: int  #: The number of replicates.
    block_size: float | None  #: The side of the bootstrap's blocks, in pixels.
    seed: int  #: The seed of the replicates.

    @property
    def table(self) -> QTable:
        """The result's table, with an ``_error`` beside each column.

        ``recovered`` is the fraction of the replicates in which the factor was recovered. A factor
        is ``stable`` if that is 0.8 or more, if it extends over more than one channel and one
        pixel, and if it is significant: either beyond what the other factors can reproduce, or
        above the noise and ``distinct``.
        """
        fit = self._fit
        columns: dict[str, Any] = {}
        errors = self._collect(lambda scatter: scatter.table.T).T
        units = [fit.grid.axis_unit] * 3 + [fit.grid.flux_unit, 1.0]
        values = get_factor_columns(fit)
        for name, error, unit in zip(values, errors, units):
            columns |= {name: values[name], f"{name}_error": error * unit}
        is_distinct = label_sources(fit).get("distinct", False)
        is_real = fit.collect(is_significant) | is_above_noise(fit) & is_distinct
        is_real &= ~fit.collect(lambda segment: find_degenerate_factors(segment).any(0))
        is_real |= fit.has_fixed_spectra
        columns["recovered"] = self._collect(lambda scatter: scatter.recovered)
        columns["stable"] = is_real & (columns["recovered"] >= MIN_RECOVERED_FRACTION)
        return build_table(columns | label_sources(fit), fit.grid)

    @property
    def spectra(self) -> Sequence[OneDSpectrum]:
        """The error of each factor's spectrum."""
        return make_spectra(self._fit, self._collect(lambda scatter: scatter.spectra))

    @property
    def maps(self) -> Sequence[Projection]:
        """The error of each factor's weights."""
        return make_maps(self._fit, lambda i, k: self._scatters[i].amplitudes[k], u.one)

    @property
    def intensity_maps(self) -> Sequence[Projection]:
        """The error of each factor's integrated intensity."""
        unit = self._fit.grid.intensity_unit
        return make_maps(self._fit, lambda i, k: self._scatters[i].intensities[k], unit)

    @property
    def velocity_maps(self) -> Sequence[Projection]:
        """The error of each component's velocity in a Doppler fit, where it is measured."""
        return self._make_field_maps("velocity")

    @property
    def width_maps(self) -> Sequence[Projection]:
        """The error of each component's FWHM."""
        return self._make_field_maps("width")

    @property
    def opacity_maps(self) -> Sequence[Projection]:
        """The error of each component's optical depth."""
        return self._make_field_maps("opacity")

    @property
    def excitation_maps(self) -> Sequence[Projection]:
        """The error of each component's excitation temperature."""
        return self._make_field_maps("excitation")

    @property
    def line_maps(self) -> dict[str, Sequence[Projection]]:
        """The error of each of the result's ``line_maps``."""
        return lines.make_line_maps(self._fit, lambda index: self._scatters[index].line_intensities)

    @property
    def line_table(self) -> QTable:
        """The result's ``line_table``, with these errors."""
        return lines.build_line_table(self._fit, self._collect(lambda scatter: scatter.line_fluxes))

    @property
    def _total_flux_error(self) -> float:
        """The error of the sum of the fluxes."""
        return float(np.hypot.reduce([scatter.total for scatter in self._scatters]))

    @property
    def _field_errors(self) -> dict[str, Sequence[Projection]]:
        """The error maps of each field, by its name; blank where the field is not measured."""
        return field_maps.mask_field_maps(self._fit, [scatter.fields for scatter in self._scatters])

    def _collect(self, get_values: Callable[[ReplicateScatter], Array]) -> Array:
        """Concatenate ``get_values(scatter)`` of all segments, in the order of the factors."""
        return self._fit.concatenate(map(get_values, self._scatters))

    def _make_field_maps(self, name: str) -> Sequence[Projection]:
        """Return the error maps of the field ``name``; raise AttributeError if there are none."""
        field_maps.require_field(measure_fields(self._fit.segments[0]), name)
        if self._fit.has_fixed_spectra:
            raise AttributeError(f"A projection has fixed {name}_maps. Use the first fit's errors.")
        if name not in self._field_errors:
            raise AttributeError(f"These errors have no {name}_maps. Use errors('noise', seed=1).")
        return self._field_errors[name]

    def plot(self) -> Figure:
        """Draw the spectra with bands of one and three sigma, and the errors of all the maps.

        Returns
        -------
        `~matplotlib.figure.Figure`
        """
        return uncertainty.plot_errors(self._fit, self, self._field_errors, self._title)

    def _format_table(self) -> Any:
        """Return `table` as strings, with a row for the total flux."""
        total = compute_total_flux(self._fit)[0], self._total_flux_error
        return formatting.format_table(self.table, total)

    @property
    def _title(self) -> str:
        """The heading of the printed table and of the figure."""
        blocks = f" over blocks of {self.block_size:.3g} pixels" if self.block_size else ""
        return f"Errors from {self.replicates} replicates ({self.method}{blocks})"

    def __repr__(self) -> str:
        return formatting.as_text([self._title], self._format_table())

    def _repr_html_(self) -> str:
        """Return the table as HTML, for notebooks."""
        return formatting.as_html([self._title], self._format_table())


@dataclass(frozen=True, eq=False, repr=False)
class RotationRange:
    """The range of the solutions that fit equally well, from `PMFResult.rotation_range`.

    Examples
    --------
    >>> span = result.rotation_range()
    >>> bool(all(span.lower[0].value <= span.upper[0].value))
    True
    """

    _fit: CubeFit
    _ranges: RotationRanges

    @property
    def table(self) -> QTable:
        """Each factor's ``velocity`` and ``flux_fraction``, with their ``_min`` and ``_max``."""
        fitted = get_factor_columns(self._fit)
        columns = {}
        for name, unit in (("velocity", self._fit.grid.axis_unit), ("flux_fraction", 1.0)):
            low, high = getattr(self._ranges, name) * unit
            columns[name] = fitted[name]
            columns[f"{name}_min"] = np.minimum(low, fitted[name])
            columns[f"{name}_max"] = np.maximum(high, fitted[name])
        return build_table(columns, self._fit.grid)

    @property
    def lower(self) -> Sequence[OneDSpectrum]:
        """The lower envelope of each spectrum, over the solutions at the table's extremes."""
        return make_spectra(self._fit, self._ranges.spectra[0])

    @property
    def upper(self) -> Sequence[OneDSpectrum]:
        """The upper envelope of each spectrum. Both envelopes are scaled to a fixed map total."""
        return make_spectra(self._fit, self._ranges.spectra[1])

    @property
    def chi2_allowance(self) -> float:
        """The increase of chi2 that the noise allows."""
        return self._ranges.max_delta_chi2

    def plot(self) -> Figure:
        """Draw the envelopes of the spectra, and the ranges of velocity and flux fraction.

        Returns
        -------
        `~matplotlib.figure.Figure`
        """
        return uncertainty.plot_rotation_range(self._fit, self._ranges, self.table, self._title)

    @property
    def _title(self) -> str:
        """The heading of the printed table and of the figure."""
        return f"Solutions within {self.chi2_allowance:,.0f} of the fit's chi2"

    def __repr__(self) -> str:
        return formatting.as_text([self._title], formatting.format_table(self.table))

    def _repr_html_(self) -> str:
        """Return the table as HTML, for notebooks."""
        return formatting.as_html([self._title], formatting.format_table(self.table))


@serial_blas
def find_rotation_range(fit: CubeFit) -> RotationRange:
    """Return the range of the rotations of the plain ``fit`` that the noise allows."""
    costs = build_rotation_cost(fit, "A rotation range")
    ranges = compute_rotation_ranges(costs, get_photometry(fit.segments[0]))
    return RotationRange(replace(fit, observation=None), ranges)


@serial_blas
def estimate_errors(
    fit: CubeFit, method: str, count: Any, block_size: Any, seed: Any, cached: FactorErrors | None
) -> FactorErrors:
    """Estimate the errors of ``fit`` from the scatter of replicate fits.

    Parameters
    ----------
    fit : CubeFit
        The fit.
    method, count, block_size, seed
        As in `PMFResult.errors`, where ``count`` is ``replicates``.
    cached : FactorErrors or None
        The previous estimate by ``method``. It is returned unless a given option differs from it.
    """
    if method not in ("noise", "bootstrap"):
        raise ValueError(f"method must be 'noise' or 'bootstrap'; got {method!r}.")
    if block_size is not None and method == "noise":
        raise ValueError("block_size applies only to the bootstrap. Add method='bootstrap'.")
    count = None if count is None else check_integer(count, "replicates", 2, MAX_REPLICATES)
    side = None if block_size is None else max(fit.grid.to_pixels(block_size, "block_size"), 1.0)
    seed = None if seed is None else check_integer(seed, "seed", 0)
    if cached is not None:
        cached_options = cached.replicates, cached.block_size, cached.seed
        if all(new in (None, old) for new, old in zip((count, side, seed), cached_options)):
            return cached
    count, seed = count or 100, seed or 0
    if method == "bootstrap":
        side = float(side or replicates.choose_block_size(fit.noise))
    resources = fit.observation.resources if fit.observation else Resources()
    scatters = []
    for index, segment in enumerate(fit.segments):
        # The noise of each segment is independent, but all share the bootstrap's blocks.
        generators = np.random.default_rng([seed, index] if side is None else [seed]).spawn(count)
        if side is None:
            fits = _fit_with_new_noise(fit, segment, generators, resources)
        else:
            fits = _fit_resampled_blocks(fit, index, generators, side)
        fits = with_progress(fits, "Replicates", resources.progress, count)
        scatter = measure_scatter(segment, get_photometry(segment), fits)
        scatter = _add_model_errors(scatter, segment)
        # The fields are fixed in a bootstrap and in a projection.
        scatters.append(scatter._replace(fields={}) if side or fit.has_fixed_spectra else scatter)
    if len(scatters) > 1:
        scatters = list(_propagate_fraction_errors(fit, scatters))
    return FactorErrors(replace(fit, observation=None), tuple(scatters), method, count, side, seed)


def _propagate_fraction_errors(
    fit: CubeFit, scatters: list[ReplicateScatter]
) -> Iterator[ReplicateScatter]:
    """Yield ``scatters`` with errors of fractions of the total flux, not of each segment's flux."""
    total_flux = fit.flux.sum() or np.nan
    total_variance = sum(scatter.total**2 for scatter in scatters)
    for fluxes, scatter in zip(map(compute_fluxes, fit.segments), scatters):
        weight = fluxes.sum() / total_flux  # the segment's fraction of the total
        others_error = np.sqrt(max(total_variance - scatter.total**2, 0))
        segment_error = np.hypot((1 - weight) * scatter.total, weight * others_error)
        fractions = fluxes / (fluxes.sum() or np.nan)
        errors = np.hypot(weight * scatter.table[-1], fractions * segment_error / total_flux)
        yield scatter._replace(table=np.vstack([scatter.table[:-1], errors]))


def _fit_with_new_noise(
    fit: CubeFit, segment: SegmentFit, generators: list[np.random.Generator], resources: Resources
) -> Replicates:
    """Fit the model of ``segment`` plus a noise realization from each of ``generators``."""

    def make_reader() -> Callable[[slice], Array]:
        observation = fit.require_cube("An error estimate with blanks or voxel errors")
        return partial(observation.read_rows, dataset=fit.dataset)

    get_model = partial(get_constrained_model, fit)
    fits = replicates.fit_noise_replicates(segment, get_model, generators, resources, make_reader)
    # Unlike a generator expression, map keeps no reference to the previous replicate.
    return map(lambda replicate: (replicate, None), fits)  # noqa: C417


def _fit_resampled_blocks(
    fit: CubeFit, index: int, generators: list[np.random.Generator], block_size: float
) -> Replicates:
    """Fit segment ``index`` to a block bootstrap sample from each of ``generators``.

    The map is resampled, with replacement, in squares with sides of ``block_size`` pixels.
    """
    labels = replicates.label_bootstrap_blocks(fit.noise, block_size)
    count = labels.max() + 1
    labels = labels[fit.pixel_indices[index]]
    draws = (np.bincount(rng.integers(count, size=count), minlength=count) for rng in generators)
    pixel_counts = (block_counts.astype(np.float32)[labels] for block_counts in draws)
    get_model, load = partial(get_constrained_model, fit), partial(load_dataset, fit, "A bootstrap")
    return replicates.fit_bootstrap_replicates(fit.segments[index], get_model, pixel_counts, load)


def _add_model_errors(scatter: ReplicateScatter, fit: SegmentFit) -> ReplicateScatter:
    """Add to ``scatter``, in quadrature, the errors that replicates of the model do not contain.

    These are due to the residuals of ``fit``, and to the flux that blended factors can exchange.
    """
    errors, fluxes = compute_flux_errors(fit), compute_fluxes(fit)
    blend_fractions = fit.error_terms.blend_fractions
    # A factor that exchanges a fraction of its flux shifts by that fraction of its sigma.
    shifts = blend_fractions * np.nan_to_num(measure_factors(fit).fwhm) * gaussian_fwhm_to_sigma
    fraction_errors = blend_fractions * np.abs(fluxes) / (abs(fluxes.sum()) or np.inf)
    table = np.hypot(scatter.table, [shifts, shifts, shifts, errors.residual, fraction_errors])
    total = float(np.hypot(scatter.total, errors.total_residual))
    return scatter._replace(table=table, total=total)

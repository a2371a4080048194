"""The table, spectra and maps of the factors of a fit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from astropy import units as u
from astropy.table import QTable

from .._io.fits_writing import Projection
from .._io.output_objects import make_projection, make_spectrum
from .._measure.amplitudes import denoise_amplitudes
from .._measure.flux import measure_factors
from .._measure.flux_errors import compute_flux_errors
from .._typing import Array
from .cube_fit import CubeFit
from .statistics import label_sources
from .tables import build_table


class LazySequence(Sequence):
    """A read-only sequence of ``build(item)`` for each of ``items``, one per factor.

    An element is built again on each access, so a caller's edits to it do not persist.
    """

    def __init__(self, items: Any, build: Callable[[Any], Any]) -> None:
        self._items = items
        self._build = build

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self[k] for k in selection]
        return self._build(self._items[selection])

    def __repr__(self) -> str:
        return f"<{len(self)} of {type(self[0]).__name__} {self[0].shape}, one for each factor>"


def get_factor_columns(fit: CubeFit) -> dict[str, Any]:
    """Return the measured (rank,) columns of the factor table by name, without their errors.

    ``flux_fraction`` is NaN if negative fluxes cancel much of the total.
    """
    flux, unit = fit.flux, fit.grid.axis_unit
    return {
        "velocity": fit.measures.velocity * unit,
        "peak_velocity": fit.measures.peak_velocity * unit,
        "fwhm": fit.measures.fwhm * unit,
        "flux": flux * fit.grid.flux_unit,
        "flux_fraction": flux / (flux.sum() if flux.sum() > 0.5 * np.abs(flux).sum() else np.nan),
    }


def build_factor_table(fit: CubeFit) -> QTable:
    """Return the table with a row for each factor of ``fit``."""
    errors = fit.collect(lambda segment: compute_flux_errors(segment).combined)
    columns = get_factor_columns(fit) | {"flux_error": errors * fit.grid.flux_unit}
    table = build_table(columns | label_sources(fit), fit.grid)
    for name in ("velocity", "peak_velocity", "fwhm"):
        table[name].info.format = f".{fit.grid.axis_decimals + 1}f"
    table["flux_fraction"].info.format = ".3f"
    return table


def make_spectra(fit: CubeFit, spectra: Array) -> LazySequence:
    """Return each row of the (rank, channels) ``spectra`` as a spectrum in the cube's unit."""
    return LazySequence(spectra, lambda values: make_spectrum(fit.grid, values, fit.grid.unit))


def make_map(fit: CubeFit, values: Array, unit: u.UnitBase) -> Projection:
    """Return the (pixels,) ``values`` as a map in ``unit``."""
    return make_projection(fit.grid, fit.mask.embed(values).astype(float, copy=False), unit)


def make_maps(
    fit: CubeFit, get_values: Callable[[int, int], Array], unit: u.UnitBase, fill: float = 0.0
) -> LazySequence:
    """Return a map for each factor of ``fit``.

    Parameters
    ----------
    fit : CubeFit
    get_values : callable
        ``get_values(index, k)`` returns the values of local factor ``k`` of segment ``index``, in
        the pixels of that segment.
    unit : `~astropy.units.Unit`
        The unit of the values.
    fill : float
        The value in the fitted pixels outside the factor's segment.
    """

    def build_map(factor: int) -> Projection:
        index, k = fit.locate_factor(factor)
        return make_map(fit, fit.embed_segment(index, get_values(index, k), fill), unit)

    return LazySequence(range(fit.rank), build_map)


def make_weight_maps(fit: CubeFit) -> LazySequence:
    """Return the map of each factor's fitted amplitudes, which have a maximum of one."""
    return make_maps(fit, lambda index, k: fit.segments[index].amplitudes[k], u.one)


def make_intensity_maps(fit: CubeFit) -> LazySequence:
    """Return the map of each factor's unbiased integrated intensity."""
    return _integrate_amplitudes(fit, lambda segment, k: segment.unbiased_amplitudes[k])


def make_denoised_maps(fit: CubeFit) -> LazySequence:
    """Return the map of each factor's denoised integrated intensity."""
    return _integrate_amplitudes(fit, denoise_amplitudes)


def _integrate_amplitudes(fit: CubeFit, get_amplitudes: Callable[..., Array]) -> LazySequence:
    """Return the maps of ``get_amplitudes(segment, k)`` times the area of each factor's profile."""

    def compute_intensities(index: int, k: int) -> Array:
        return get_amplitudes(fit.segments[index], k) * measure_factors(fit.segments[index]).area[k]

    return make_maps(fit, compute_intensities, fit.grid.intensity_unit)

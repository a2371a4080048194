"""The spectral axis of a cube or a spectrum, and conversions of its coordinates.

wcslib computes the coordinate of each channel, and converts those coordinates. spectral-cube
converts the WCS object instead, which gives wrong values if the step is in the PC or CD matrix, or
if the axis is not linear.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from astropy import constants
from astropy import units as u
from astropy.wcs import WCS

from .._runtime import lock_warning_filters
from .._typing import Array
from ..exceptions import UnitMismatchError
from .tabular_axis import is_tabular, make_tabular_wcs

KMS = u.km / u.s
C_KMS = constants.c.to_value(KMS)  # the speed of light
# Line catalogues give shorter wavelengths in vacuum.
MIN_AIR_WAVELENGTH = 2000 * u.AA
# Replaces an unknown rest frequency, which cancels between two velocity conventions.
DUMMY_REST_HZ = 1e9
# An axis that deviates less than this from a straight line is written as a linear axis.
MAX_NONLINEARITY_CHANNELS = 0.005

# The spectral types of Greisen et al. 2006 (A&A 446, 747), each with the velocity convention in
# which it is displayed.
_VELOCITY_TYPES = {"VRAD": "VRAD", "VOPT": "VOPT", "VELO": "VELO", "ZOPT": "VOPT", "BETA": "VELO"}
_WAVELENGTH_TYPES = {"WAVE": "VOPT", "AWAV": "VOPT"}
_FREQUENCY_TYPES = {"FREQ": "VRAD", "AFRQ": "VRAD", "WAVN": "VRAD", "ENER": "VRAD"}
VELOCITY_CONVENTIONS = _VELOCITY_TYPES | _WAVELENGTH_TYPES | _FREQUENCY_TYPES
# The standard of rest for each value of AIPS's VELREF, modulo 256.
_AIPS_FRAMES = {1: "LSRK", 2: "BARYCENT", 3: "TOPOCENT"}
# The FITS value of SPECSYS for each abbreviated name of a standard of rest.
FRAME_ALIASES = {
    "LSR": "LSRK",
    "HELIO": "HELIOCEN",
    "BARY": "BARYCENT",
    "TOPO": "TOPOCENT",
    "GEO": "GEOCENTR",
}


@lock_warning_filters()
def convert_coordinates(
    values: Array, from_type: str, to_type: str, rest_hz: float = DUMMY_REST_HZ
) -> Array:
    """Convert spectral coordinates between two FITS spectral types.

    Parameters
    ----------
    values : ndarray, shape (n,)
        Coordinates of ``from_type``, in SI units.
    from_type, to_type : str
        Spectral types, such as "FREQ" or "VRAD".
    rest_hz : float
        The rest frequency in Hz. It matters only if exactly one of the types is a velocity.

    Returns
    -------
    ndarray, shape (n,)
        Coordinates of ``to_type``, in SI units.
    """
    if from_type == to_type:
        return values
    mean = float(np.mean(values))
    step = np.ptp(values) or 1e-3 * np.max(values) or 1.0
    wcs = _build_linear_wcs(from_type, mean, step, rest_hz)
    wcs.wcs.sptr(f"{to_type}-???")
    return wcs.wcs_pix2world((values - mean) / step, 0)[0]


@lock_warning_filters()
def with_step_in_cdelt(wcs: WCS) -> WCS:
    """Return a copy of ``wcs`` with its last axis's step in CDELT, where spectral-cube reads it."""
    wcs = wcs.deepcopy()
    matrix = wcs.wcs.get_pc().copy()
    steps = wcs.wcs.get_cdelt().copy()
    if matrix[-1, -1] != 1 or wcs.wcs.has_cd():
        steps[-1] *= matrix[-1, -1]
        matrix[-1] /= matrix[-1, -1]
        del wcs.wcs.cd
        wcs.wcs.pc = matrix
        wcs.wcs.cdelt = steps
        wcs.wcs.set()
    return wcs


@dataclass(frozen=True, eq=False)
class SpectralAxis:
    """The spectral coordinates of the channels of a cube or a spectrum.

    The *native* coordinates are those of the header. The *displayed* coordinates, `values`, are
    velocities if the native ones are velocities or the rest frequency is known, and otherwise the
    native ones. The ``name`` parameter of a method identifies the user's option in error messages.
    """

    native_wcs: WCS  #: the one-dimensional WCS from the header
    size: int  #: the number of channels
    native_unit: u.UnitBase  #: the unit of the cube's ``spectral_axis``
    #: the user's ``rest_value``; a wavelength is in air if the axis is
    rest_value: u.Quantity | None = None
    #: the native coordinates in SI units, of at least two channels so that a step is defined
    _native_si: Array = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """Compute the native coordinates, and validate them and ``rest_value``."""
        object.__setattr__(self, "_native_si", _compute_native_coordinates(self))
        steps = np.diff(self._native_si)
        is_monotonic = (steps > 0).all() or (steps < 0).all()
        if self.native_type not in VELOCITY_CONVENTIONS or not is_monotonic:
            raise ValueError(
                f"The spectral axis ({self.native_wcs.wcs.ctype[0]}) is of an unknown type, or "
                "is not strictly monotonic. Correct its CTYPE, CDELT or table in the header."
            )
        if self.rest_value is None:
            return
        parse_line_frequency(self.rest_value, self, "rest_value")
        if self.is_velocity:
            raise ValueError(
                "rest_value does not apply, because this cube already has a velocity axis. To "
                "refer the velocities to another line, call cube.with_spectral_unit first."
            )

    @cached_property
    def native_type(self) -> str:
        """The FITS spectral type of the native coordinates, such as "FREQ"."""
        return self.native_wcs.wcs.ctype[0][:4]

    @property
    def frame(self) -> str:
        """The standard of rest, such as "LSRK"; empty if the header has none."""
        wcs = self.native_wcs.wcs
        name = wcs.specsys.upper() or _AIPS_FRAMES.get(wcs.velref % 256, "")
        return FRAME_ALIASES.get(name, name)

    @cached_property
    def rest_hz(self) -> float | None:
        """The rest frequency in Hz, from ``rest_value`` or else the header; None if unknown."""
        wcs = self.native_wcs.wcs
        if self.rest_value is None:
            return wcs.restfrq or (wcs.restwav and _to_frequency(wcs.restwav, "WAVE")) or None
        return parse_line_frequency(self.rest_value, self, "rest_value")

    @property
    def is_velocity(self) -> bool:
        """Whether the native coordinates are velocities or redshifts."""
        return self.native_type in _VELOCITY_TYPES

    @cached_property
    def convention(self) -> str | None:
        """The velocity convention of `values`, such as "VRAD"; None if they are not velocities."""
        return VELOCITY_CONVENTIONS[self.native_type] if self.is_velocity or self.rest_hz else None

    @property
    def unit(self) -> u.UnitBase:
        """The unit of `values`: km/s for velocities, and otherwise ``native_unit``."""
        return KMS if self.convention else self.native_unit

    @property
    def velocity_sign(self) -> int:
        """+1 if `values` increase with recession velocity; -1 if they decrease, like frequency."""
        return -1 if self.native_type in _FREQUENCY_TYPES and not self.convention else 1

    @property
    def velocity_direction(self) -> int:
        """+1 if recession velocity increases with the channel index, and -1 if it decreases."""
        return self.velocity_sign * (1 if self.values[-1] >= self.values[0] else -1)

    @cached_property
    def values(self) -> Array:
        """The displayed coordinate of each channel in `unit`, shape (n_channels,)."""
        return _compute_displayed_coordinates(self)[: self.size]

    @cached_property
    @lock_warning_filters()
    def wcs(self) -> WCS:
        """A one-dimensional WCS for `values`; tabular if the conversion makes them nonlinear."""
        if self.convention is None or self.convention == self.native_type:
            return with_step_in_cdelt(self.native_wcs)
        velocities = _compute_displayed_coordinates(self)
        si_values = 1e3 * velocities
        step = (si_values[-1] - si_values[0]) / (len(si_values) - 1)
        wcs = _build_linear_wcs(self.convention, si_values[0], step, self.rest_hz or 0)
        wcs.wcs.specsys = self.frame
        deviations = (si_values - si_values[0]) / step - np.arange(len(si_values))
        if np.abs(deviations).max() < MAX_NONLINEARITY_CHANNELS:
            return wcs
        return make_tabular_wcs(wcs, velocities * KMS, "VELO-TABLE")

    @property
    def velocity_resolution(self) -> Array:
        """The width of each channel in km/s for a line in that channel, c / R; (n_channels,)."""
        log_frequencies = np.log(_compute_frequencies(self))
        return C_KMS * np.abs(np.gradient(log_frequencies))[: self.size]

    def to_unit(self, unit: u.UnitBase) -> Array:
        """Return the coordinate of each channel in the spectral ``unit``, shape (n_channels,)."""
        return _compute_coordinates_in(self, unit)[: self.size]

    def as_observed(self) -> u.Quantity:
        """Return the native coordinates, with Hz converted to GHz, and m to micron or Angstrom."""
        unit = self.native_unit
        if unit == u.Hz:
            unit = u.GHz
        elif unit == u.m:
            unit = u.um if self.to_unit(u.m).max() > 1e-6 else u.AA
        return self.to_unit(unit) * unit

    def get_widths(self, unit: u.UnitBase) -> Array:
        """Return the positive width of each channel in ``unit``, shape (n_channels,)."""
        return np.abs(np.gradient(_compute_coordinates_in(self, unit)))[: self.size]

    def convert_to_channels(self, widths: Any, name: str) -> Array:
        """Validate the user's ``widths``, and return them in channels, shape (n_channels,).

        ``widths`` is a Quantity: a scalar, or one width for each channel.
        """
        has_unit = isinstance(widths, u.Quantity) and widths.unit != u.one
        if not (has_unit and widths.shape in ((), (self.size,))):
            raise ValueError(
                f"{name} takes a width with a unit, or one for each of the {self.size} channels, "
                f"as in 2.5 * u.AA; got {widths!r}."
            )
        if not (np.isfinite(widths) & (widths >= 0)).all():
            raise ValueError(f"{name} must be finite, and not negative.")
        if widths.unit.is_equivalent(KMS) and not self.is_velocity:
            # The displayed velocities refer to one line, so their steps are wrong for other lines.
            return widths.to_value(KMS) / self.velocity_resolution
        return widths.value / self.get_widths(widths.unit)

    def as_type(self, to_type: str, rest_hz: float | None = None, factor: float = 1.0) -> Array:
        """Return the coordinate of each channel as another spectral type.

        Parameters
        ----------
        to_type : str
            A FITS spectral type, such as "FREQ" or "VOPT".
        rest_hz : float, optional
            The rest frequency in Hz to which the returned velocities refer; by default that of the
            axis. It is ignored if the axis has no rest frequency.
        factor : float
            A Doppler factor that multiplies the frequencies, to change the standard of rest.

        Returns
        -------
        ndarray, shape (n_channels,)
            The coordinates, in SI units.
        """
        rest_hz = (rest_hz or self.rest_hz) if self.rest_hz else DUMMY_REST_HZ
        frequencies = factor * _compute_frequencies(self)
        return convert_coordinates(frequencies, "FREQ", to_type, rest_hz)[: self.size]

    def select_channels(self, ranges: Any, name: str) -> Array:
        """Return the mask of the channels in ``ranges``, shape (n_channels,).

        ``ranges`` is a pair of Quantity limits, a slice of channels, or a list of those. A
        ValueError is raised if it selects no channel.
        """
        if isinstance(ranges, slice) or (len(ranges) and _is_scalar_limit(ranges[0])):
            ranges = [ranges]
        mask = np.zeros(self.size, bool)
        for limits in ranges:
            if isinstance(limits, slice):
                mask[limits] = True
            elif len(limits) == 2 and all(isinstance(limit, u.Quantity) for limit in limits):
                mask |= _select_range(self.to_unit(limits[0].unit), u.Quantity(limits).value)
            else:
                raise ValueError(
                    f"{name} takes pairs of limits with units, as in (2 * u.km / u.s, 5 * u.km / "
                    f"u.s), or slices of channels, as in slice(0, 30); got {limits}."
                )
        return self.require_channels(mask, name)

    def locate_channels(self, positions: Any, name: str) -> Array:
        """Return the fractional channel index of each element of the Quantity ``positions``.

        The result is one-dimensional. A ValueError is raised for a position outside the axis.
        """
        if not (isinstance(positions, u.Quantity) and positions.size):
            raise ValueError(
                f"{name} takes values with a unit, as in [8, 29] * u.km / u.s; got {positions!r}."
            )
        axis = self.to_unit(positions.unit)
        order = np.argsort(axis)
        channels = np.interp(positions.value.ravel(), axis[order], order, np.nan, np.nan)
        if np.isnan(channels).any():
            raise ValueError(
                f"{name} must lie in the band, from {axis.min():.6g} to {axis.max():.6g} "
                f"{positions.unit}; got {positions}."
            )
        return channels

    def require_channels(self, mask: Array, name: str) -> Array:
        """Return the channel ``mask`` unchanged, or raise ValueError if it selects no channel."""
        if not mask.any():
            raise ValueError(
                f"{name} contains no channel: the spectral axis runs from {self.values[0]:.6g} to "
                f"{self.values[-1]:.6g} {self.unit}."
            )
        return mask


def parse_line_frequency(line: Any, axis: SpectralAxis, name: str) -> float:
    """Return the frequency in Hz of ``line``, a frequency, wavelength, wavenumber or energy.

    If ``axis`` is in air wavelengths, a wavelength of at least `MIN_AIR_WAVELENGTH` is in air too.
    ``name`` identifies ``line`` in the error message.
    """
    dimension = u.get_physical_type(line) if isinstance(line, u.Quantity) else None
    is_spectral = dimension in ("frequency", "length", "wavenumber", "energy")
    if not (is_spectral and 0 < line.value < np.inf):
        raise ValueError(f"{name} must be a frequency or a wavelength above zero; got {line}.")
    if axis.native_type == "AWAV" and line.unit.is_equivalent(u.m) and line >= MIN_AIR_WAVELENGTH:
        return _to_frequency(line.to_value(u.m), "AWAV")
    return float(line.to_value(u.Hz, u.spectral()))


def select_nearest_range(coordinates: Array, limits: Any) -> Array:
    """Return the mask of the channels between those nearest to two ``limits``, as CASA does.

    ``coordinates``, shape (n_channels,), has the unit of ``limits``, which may be in either order.
    Both end channels are included. A range entirely outside the axis selects no channel.
    """
    mask = np.zeros(len(coordinates), bool)
    margin = np.ptp(coordinates) / max(len(coordinates) - 1, 1) / 2
    if min(limits) <= coordinates.max() + margin and max(limits) >= coordinates.min() - margin:
        ends = np.clip(limits, coordinates.min(), coordinates.max())
        first, last = sorted(np.abs(coordinates - end).argmin() for end in ends)
        mask[first : last + 1] = True
    return mask


def get_si_unit(spectral_type: str) -> u.UnitBase:
    """Return the SI unit of the FITS ``spectral_type``, such as Hz for "FREQ".

    A dimensionless or unrecognized ``spectral_type`` gives ``u.one``.
    """
    units = {"FREQ": u.Hz, "AFRQ": u.s**-1, "WAVN": u.m**-1, "ENER": u.J, "WAVE": u.m, "AWAV": u.m}
    units |= dict.fromkeys(("VRAD", "VOPT", "VELO"), u.m / u.s)
    return units.get(spectral_type, u.one)


@lock_warning_filters()
def _compute_native_coordinates(axis: SpectralAxis) -> Array:
    """Return the native coordinates of ``axis`` in SI units, shape (max(n_channels, 2),)."""
    wcs = axis.native_wcs
    values = wcs.wcs_pix2world(np.arange(max(axis.size, 2)), 0)[0]
    # wcslib returns tabulated coordinates in the unit of the table, not in SI units.
    if is_tabular(wcs) and axis.native_type in VELOCITY_CONVENTIONS:
        return wcs.wcs.cunit[0].to(get_si_unit(axis.native_type), values)
    return values


def _compute_displayed_coordinates(axis: SpectralAxis) -> Array:
    """Return the displayed coordinates in ``axis.unit``, shape (max(n_channels, 2),)."""
    to_type = axis.convention or axis.native_type
    values = convert_coordinates(
        axis._native_si, axis.native_type, to_type, axis.rest_hz or DUMMY_REST_HZ
    )
    return get_si_unit(to_type).to(axis.unit, values)


def _compute_frequencies(axis: SpectralAxis) -> Array:
    """Return the frequencies of ``axis`` in Hz, shape (max(n_channels, 2),).

    Velocities with no rest frequency are referred to `DUMMY_REST_HZ`.
    """
    return convert_coordinates(
        axis._native_si, axis.native_type, "FREQ", axis.rest_hz or DUMMY_REST_HZ
    )


def _compute_coordinates_in(axis: SpectralAxis, unit: u.UnitBase) -> Array:
    """Return the coordinates of ``axis`` in ``unit``, shape (max(n_channels, 2),)."""
    if unit.is_equivalent(axis.unit):
        return axis.unit.to(unit, _compute_displayed_coordinates(axis))
    if unit.is_equivalent(axis.native_unit):
        return get_si_unit(axis.native_type).to(unit, axis._native_si)
    if unit.is_equivalent(u.Hz, u.spectral()) and (axis.rest_hz or not axis.convention):
        return u.Hz.to(unit, _compute_frequencies(axis), u.spectral())
    raise UnitMismatchError(
        f"Values in {unit} cannot be converted to this cube's spectral axis, which is in "
        f"{axis.unit}. Use {axis.unit}, or give the cube a rest value."
    )


def _select_range(coordinates: Array, limits: Any) -> Array:
    """Return the mask of the ``coordinates`` between two inclusive ``limits``, in either order."""
    tolerance = 1e-6 * np.ptp(coordinates) / len(coordinates)
    return (coordinates >= min(limits) - tolerance) & (coordinates <= max(limits) + tolerance)


def _to_frequency(wavelength: float, spectral_type: str) -> float:
    """Convert ``wavelength`` in m to Hz; ``spectral_type`` is "WAVE" (vacuum) or "AWAV" (air)."""
    return float(convert_coordinates(np.array([wavelength]), spectral_type, "FREQ")[0])


def _build_linear_wcs(spectral_type: str, start: float, step: float, rest_hz: float) -> WCS:
    """Return a spectral WCS with the coordinates ``start + step * channel``, in SI units."""
    wcs = WCS(naxis=1)
    wcs.wcs.ctype = [spectral_type]
    wcs.wcs.crpix = [1]
    wcs.wcs.crval = [start]
    wcs.wcs.cdelt = [step]
    wcs.wcs.restfrq = rest_hz
    wcs.wcs.set()
    return wcs


def _is_scalar_limit(item: Any) -> bool:
    """Return whether ``item`` is one limit of a range, rather than a whole range."""
    return not isinstance(item, slice | tuple | list) and np.ndim(item) == 0

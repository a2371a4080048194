"""Conversion of the options ``lines`` and ``redshift`` to a velocity axis and a `LineList`.

A *transition* is one entry of ``lines``: a single line, or several lines with one amplitude map.
The lines of a known multiplet are divided into hyperfine *groups*, whose ratios can be fitted.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from astropy import units as u
from scipy.interpolate import make_interp_spline

from .._doppler.line_list import LineList
from .._runtime import warn_caller
from .._typing import Array
from .._validation import as_number
from ..exceptions import HeaderWarning, ModelWarning
from .grid import Grid
from .multiplets import KNOWN_MULTIPLETS
from .spectral_axis import C_KMS, DUMMY_REST_HZ, KMS, SpectralAxis, parse_line_frequency

# Headers round the rest frequency, so it identifies a line within this offset.
MAX_REST_OFFSET_KMS = 3.0
# Line catalogues differ by up to this offset. The header's value is then used, as in a moment map.
MAX_CATALOG_OFFSET_KMS = 0.06
# A listed line is searched for within this velocity of the redshift.
MAX_SEARCH_VELOCITY_KMS = 3000.0
# The same velocity, as a fraction of the speed of light.
MAX_SEARCH_BETA = MAX_SEARCH_VELOCITY_KMS / C_KMS
# The maximum frequency range of one transition, as a fraction of its mean frequency. The spacing of
# lines that are farther apart changes as they shift.
MAX_SPAN_FRACTION = 0.06
# The maximum number of entries in ``lines``.
MAX_TRANSITION_COUNT = 32
# A header's rest frequency never refers to a line below this fraction of a multiplet's strength.
MIN_STRENGTH_FRACTION = 0.05


class Transition(NamedTuple):
    """One entry of ``lines``: spectral lines that have one amplitude map in common."""

    name: str
    frequencies: Array  #: the rest frequencies in Hz, shape (n_lines,)
    strengths: Array  #: the relative strengths, shape (n_lines,)
    groups: Array  #: the index of each line's hyperfine group, shape (n_lines,)
    reference: float  #: the frequency in Hz from which the offsets of the lines are measured

    @property
    def centroid(self) -> float:
        """The strength-weighted mean frequency in Hz, which is that of the unsplit line."""
        return float(np.average(self.frequencies, weights=self.strengths))

    def has_frequency(self, rest_hz: float | None) -> bool:
        """Return whether a line or the centroid is within `MAX_REST_OFFSET_KMS` of ``rest_hz``."""
        candidates = np.append(self.frequencies, self.centroid)
        return bool(rest_hz and abs(candidates / rest_hz - 1).min() < MAX_REST_OFFSET_KMS / C_KMS)

    def rescale_to(self, rest_hz: float | None) -> Transition:
        """Scale the frequencies of a multiplet to agree with the header's value, ``rest_hz``.

        The nearest of the reference, the centroid and the strong lines is moved to ``rest_hz``,
        if it is within `MAX_CATALOG_OFFSET_KMS`. A transition of one group is not changed.
        """
        is_strong = self.strengths > MIN_STRENGTH_FRACTION * self.strengths.sum()
        candidates = np.append([self.reference, self.centroid], self.frequencies[is_strong])
        ratio = (rest_hz or 0) / candidates[np.abs(candidates - (rest_hz or 0)).argmin()]
        if not self.groups.any() or abs(ratio - 1) > MAX_CATALOG_OFFSET_KMS / C_KMS:
            return self
        return self._replace(frequencies=ratio * self.frequencies, reference=ratio * self.reference)

    def with_reference(self, rest_hz: float | None) -> Transition:
        """Move a multiplet's reference to the line at ``rest_hz``, if that is in another group.

        A narrow band then keeps the lines near that group, and ties are resolved in its favour.
        """
        if not (rest_hz and self.groups.any() and self.has_frequency(rest_hz)):
            return self
        index = np.abs(self.frequencies - rest_hz).argmin()
        if self.groups[index] == self.groups[np.abs(self.frequencies - self.reference).argmin()]:
            return self
        return self._replace(reference=self.frequencies[index])


class LineOptions(NamedTuple):
    """The result of resolving the options ``lines`` and ``redshift`` for a cube."""

    grid: Grid  #: the cube's grid, with the resulting rest value and redshift
    line_list: LineList | None = None  #: None if no lines are listed or identified
    #: the mask of the channels within the search range of a listed line; None for all channels
    search_mask: Array | None = None
    is_nonparametric: bool = (
        False  #: whether ``lines="free"``, so that a profile may contain any lines
    )
    is_multiplet: bool = False  #: whether there is one multiplet, with several observable lines


def resolve_line_options(
    grid: Grid, lines: Any, redshift: float | None, identify: bool
) -> LineOptions:
    """Validate the options ``lines`` and ``redshift``, and apply them to ``grid``.

    Parameters
    ----------
    grid : Grid
        The grid of the cube.
    lines, redshift
        As in `spectral_pmf.pmf`.
    identify : bool
        Whether ``lines=None`` selects the known multiplets that match the rest frequency.

    Returns
    -------
    LineOptions
    """
    axis = grid.spectral
    rest_hz = axis.rest_hz
    if redshift is not None and not -1 < as_number(redshift) < np.inf:
        raise ValueError(f"redshift must be a number above -1, such as 0.086; got {redshift!r}.")
    if redshift and axis.is_velocity:
        raise ValueError(
            "redshift does not apply, because this cube has a velocity axis. Omit it, or convert "
            "the axis to frequency first, with cube.with_spectral_unit(u.GHz)."
        )
    one_plus_z = 1 + (redshift or 0)
    is_nonparametric = isinstance(lines, str) and lines == "free"
    is_listed = lines is not None and not is_nonparametric
    transitions = _parse_transitions(lines, axis) if is_listed else []
    if rest_hz and redshift and (not is_listed or grid.rest_value is not None):
        rest_hz = _infer_emitted_frequency(rest_hz, one_plus_z, axis)
    if lines is None and identify:
        multiplets = map(_load_multiplet, KNOWN_MULTIPLETS)
        transitions = [multiplet for multiplet in multiplets if multiplet.has_frequency(rest_hz)]
    transitions = [item.rescale_to(rest_hz).with_reference(rest_hz) for item in transitions]
    if limit_search := is_listed and not axis.is_velocity:
        transitions = _select_in_band(transitions, axis, one_plus_z)
        if grid.rest_value is None and not any(item.has_frequency(rest_hz) for item in transitions):
            rest_hz = transitions[0].reference
    if redshift is not None and not rest_hz and not axis.is_velocity:
        raise ValueError("redshift needs a line: give lines= or rest_value= too.")
    if rest_hz and not axis.is_velocity and rest_hz / one_plus_z != axis.rest_hz:
        grid = replace(grid, rest_value=rest_hz / one_plus_z * u.Hz)
    grid = replace(grid, redshift=None if redshift is None else float(redshift))
    if not transitions or axis.size < 2:
        return LineOptions(grid, is_nonparametric=is_nonparametric)
    return _map_to_channels(transitions, grid, rest_hz or transitions[0].reference, limit_search)


def _infer_emitted_frequency(rest_hz: float, one_plus_z: float, axis: SpectralAxis) -> float:
    """Return a line's frequency in the source's frame, in Hz.

    This is ``rest_hz``, unless that lies on ``axis`` and ``rest_hz / one_plus_z`` does not. In that
    case ``rest_hz`` is assumed to be redshifted already, with a warning.
    """
    band = axis.as_type("FREQ")
    if not band.min() <= rest_hz <= band.max() or band.min() <= rest_hz / one_plus_z <= band.max():
        return rest_hz
    warn_caller(
        f"The rest value lies in the band, and redshift={one_plus_z - 1:g} would shift it outside. "
        "It is assumed to be the observed one already, and is not shifted. Check redshift=.",
        HeaderWarning,
    )
    return rest_hz * one_plus_z


def _load_multiplet(name: str) -> Transition:
    """Return the transition for the key ``name`` of `KNOWN_MULTIPLETS`."""
    megahertz, groups = KNOWN_MULTIPLETS[name]
    offsets, strengths = np.array([line for group in groups for line in group.items()]).T
    group_indices = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    reference = 1e6 * megahertz
    return Transition(name, reference * (1 - offsets / C_KMS), strengths, group_indices, reference)


def _find_multiplet(name: str) -> Transition:
    """Return the known multiplet ``name``, ignoring case, spaces, punctuation and "J="."""

    def normalize_name(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower().replace("j=", "")))

    for key in KNOWN_MULTIPLETS:
        if normalize_name(key) == normalize_name(name):
            return _load_multiplet(key)
    raise ValueError(
        f"lines={name!r} matches no known multiplet: {', '.join(map(repr, KNOWN_MULTIPLETS))}. "
        "List any other lines in a dict, as in {'Ha': 6562.80 * u.AA}, or give 'free'."
    )


def _parse_transitions(lines: Any, axis: SpectralAxis) -> list[Transition]:
    """Parse ``lines``: a multiplet's name, a sequence of names and lines, or a dict of entries.

    ``axis`` determines whether wavelengths are in air.
    """
    if isinstance(lines, str):
        return [_find_multiplet(lines)]
    if isinstance(lines, list | tuple | u.Quantity):
        items = lines.ravel() if isinstance(lines, u.Quantity) else lines
        if all(isinstance(item, str) or _is_single_line(item) for item in items):
            lines = {item if isinstance(item, str) else f"{item:.7g}": item for item in items}
    if not (isinstance(lines, Mapping) and 0 < len(lines) <= MAX_TRANSITION_COUNT):
        raise ValueError(
            "lines must be the name of a multiplet, 'free', or a dict of up to "
            f"{MAX_TRANSITION_COUNT} entries, as in {{'Ha': 6562.80 * u.AA}}; got {lines!r}."
        )
    return [_parse_transition(name, value, axis) for name, value in lines.items()]


def _is_single_line(value: Any) -> bool:
    """Return whether ``value`` is a scalar Quantity or a real number."""
    return value.isscalar if isinstance(value, u.Quantity) else isinstance(value, Real)


def _parse_transition(name: Any, value: Any, axis: SpectralAxis) -> Transition:
    """Parse the entry ``name: value`` of ``lines``.

    ``value`` is a multiplet's name, one line, or a dict of lines and their relative strengths.
    ``axis`` determines whether wavelengths are in air.
    """
    if not isinstance(name, str):
        raise ValueError(f"Each key of lines must be a name, such as 'Ha'; got {name}.")
    if isinstance(value, str):
        return _find_multiplet(value)._replace(name=name)
    lines = value if isinstance(value, Mapping) else {value: 1} if _is_single_line(value) else {}
    strengths = np.array([as_number(strength) for strength in lines.values()])
    if not (len(strengths) and ((strengths > 0) & np.isfinite(strengths)).all()):
        raise ValueError(
            f"lines[{name!r}] must be one line, or several with their positive strengths, as in "
            f"{{6583.45 * u.AA: 3, 6548.05 * u.AA: 1}}; got {value!r}."
        )
    label = f"Each line of {name!r}"
    frequencies = np.array([parse_line_frequency(line, axis, label) for line in lines])
    if np.ptp(frequencies) > MAX_SPAN_FRACTION * frequencies.mean():
        raise ValueError(f"The lines of {name!r} are too far apart for one entry. Split it.")
    reference = frequencies[strengths.argmax()]
    return Transition(name, frequencies, strengths, np.zeros(len(lines), int), reference)


def _select_in_band(
    transitions: list[Transition], axis: SpectralAxis, one_plus_z: float
) -> list[Transition]:
    """Return the ``transitions`` that have a line on ``axis``, when redshifted by ``one_plus_z``.

    If there are none, the band is extended by `MAX_SEARCH_VELOCITY_KMS` at both ends. Omitted
    transitions are named in a warning, and a ValueError is raised if none remains.
    """
    band = one_plus_z * axis.as_type("FREQ")
    for margin_factor in (1, 1 + MAX_SEARCH_BETA):
        low, high = band.min() / margin_factor, band.max() * margin_factor
        masks = ((low < item.frequencies) & (item.frequencies < high) for item in transitions)
        if selected := list(compress(transitions, map(np.any, masks))):
            _warn_of_omitted(transitions, selected)
            return selected
    ends = axis.to_unit(axis.native_unit)[[0, -1]]
    raise ValueError(
        f"At redshift={one_plus_z - 1:g}, none of the lines is in the band, {ends.min():.6g} to "
        f"{ends.max():.6g} {axis.native_unit}. Give redshift=, and check the units of lines."
    )


def _warn_of_omitted(transitions: list[Transition], selected: list[Transition]) -> None:
    """Warn that the ``transitions`` that are not in ``selected`` will not be fitted."""
    names = {transition.name for transition in selected}
    if omitted := ", ".join(repr(item.name) for item in transitions if item.name not in names):
        warn_caller(
            f"These lines are outside the band, and are not fitted: {omitted}.", ModelWarning
        )


def _map_to_channels(
    transitions: list[Transition], grid: Grid, rest_hz: float, limit_search: bool
) -> LineOptions:
    """Build the `LineList` of ``transitions``, which gives the position of each line in channels.

    The positions are those for a component at the *reference channel*: the channel of zero velocity
    or, if that is outside the spectral axis, the central channel.

    Parameters
    ----------
    transitions : list of Transition
        Those with no line within ``n_channels`` of the reference channel are omitted.
    grid : Grid
        The grid of the cube, with the redshift applied to its rest value.
    rest_hz : float
        The frequency in the source's frame, in Hz, of the line that defines the velocity axis.
    limit_search : bool
        Whether to limit the velocities, and the fitted channels, to `MAX_SEARCH_VELOCITY_KMS`.

    Returns
    -------
    LineOptions
    """
    axis = grid.spectral
    channels = np.arange(axis.size)
    band = axis.as_type("FREQ")
    band = band if axis.rest_hz else band * rest_hz / DUMMY_REST_HZ
    # Extrapolate in frequency (power 1) or wavelength (-1), whichever is more linear in channel.
    power = min((1, -1), key=lambda p: np.abs(np.diff(band**p, 2)).sum() / np.ptp(band**p))
    order = np.argsort(band**power)
    to_channel = make_interp_spline((band**power)[order], order, 1)
    origin = float(to_channel((axis.rest_hz or rest_hz) ** power))  # the reference channel
    origin = origin if 0 <= origin <= axis.size - 1 else (axis.size - 1) / 2
    origin_coordinates = make_interp_spline(channels, band**power, 1)([origin, origin + 1])

    def locate_lines(frequencies: Any) -> Array:
        """Return the lines' channels, (..., 2), for a component at ``origin`` and origin + 1."""
        return to_channel(np.multiply.outer((frequencies / rest_hz) ** power, origin_coordinates))

    positions = (locate_lines(transition.frequencies)[:, 0] for transition in transitions)
    is_near = ((np.abs(position - origin) < axis.size).any() for position in positions)
    if not (selected := list(compress(transitions, is_near))):
        raise ValueError(
            f"None of the lines is in this cube's band, whose rest frequency is {rest_hz / 1e9:.7g}"
            " GHz. Check lines, or set the rest value with cube.with_spectral_unit."
        )
    _warn_of_omitted(transitions, selected)
    centres, shifted_centres = np.array([locate_lines(item.reference) for item in selected]).T
    doppler_scales = (shifted_centres - centres).round(9)
    columns = []
    group_count = 0
    coverage = np.ones(len(selected))
    for index, transition in enumerate(selected):
        offsets = locate_lines(transition.frequencies)[:, 0] - centres[index]
        is_used = _select_observable_lines(offsets, transition.groups, axis.size)
        groups = group_count + np.unique(transition.groups[is_used], return_inverse=True)[1]
        strengths = transition.strengths[is_used] / transition.strengths[is_used].sum()
        coverage[index] = transition.strengths[is_used].sum() / transition.strengths.sum()
        columns.append([offsets[is_used], strengths, groups, np.full(len(groups), index)])
        group_count = int(groups.max()) + 1
    offsets, strengths, groups, transition_indices = map(np.concatenate, zip(*columns))
    widths = np.interp([origin, *centres], channels, grid.channel_weights)
    limits = np.sort(locate_lines(rest_hz * (1 + np.array([-1, 1]) * MAX_SEARCH_BETA))[:, 0])
    line_list = LineList(
        tuple(transition.name for transition in selected),
        channel_offsets=centres - doppler_scales * origin,
        doppler_scales=doppler_scales,
        flux_scales=1 / doppler_scales if grid.integration_unit == KMS else widths[1:] / widths[0],
        coverage=coverage,
        offsets=offsets,
        strengths=strengths,
        groups=groups,
        group_transitions=transition_indices[np.unique(groups, return_index=True)[1]],
        reference_channel=origin,
        n_channels=axis.size,
        search_range=tuple(limits) if limit_search else (-np.inf, np.inf),
    )
    expected_hz = np.interp(centres[transition_indices] + offsets, channels, band)
    is_searched = (np.abs(band[:, None] / expected_hz - 1) < MAX_SEARCH_BETA).any(1)
    search_mask = is_searched if limit_search and not is_searched.all() else None
    is_multiplet = len(selected) == 1 and bool(selected[0].groups.any()) and len(offsets) > 1
    return LineOptions(grid, line_list, search_mask, is_multiplet=is_multiplet)


def _select_observable_lines(offsets: Array, groups: Array, n_channels: int) -> Array:
    """Return the mask of a transition's lines that can be in the band together with its reference.

    ``offsets`` are the lines' offsets from the reference in channels, and ``groups`` their group
    indices, both of shape (n_lines,). The nearest line is always selected.
    """
    is_used = np.abs(offsets) <= max(n_channels - 4, np.abs(offsets).min())
    # Other groups must be complete, because a part of one would mimic a line that does not exist.
    in_reference_group = groups == groups[np.abs(offsets).argmin()]
    return is_used & (in_reference_group | ~np.isin(groups, groups[~is_used]))

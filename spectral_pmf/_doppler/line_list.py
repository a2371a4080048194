"""The spectral lines of one component: a multiplet, or several listed transitions.

All the lines share the component's profile and fields. A *transition* has its own amplitude in
each pixel. It consists of *groups*, whose ratios are fitted for each component. The relative
strengths of the *lines* within a group are fixed.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import fft
from scipy.interpolate import barycentric_interpolate
from scipy.ndimage import gaussian_filter1d

from .._numerics.linear import get_pair_indices
from .._typing import Array
from .aligned_residuals import choose_fft_size
from .fields import split_fields
from .profiles import ProfileParameters

# The deconvolution is damped by this fraction of the line list's mean power, because it would
# otherwise amplify the noise above the line.
DAMPING_POWER_FRACTION = 0.5
# Each alternative alignment of the transitions costs one start, so only the nearest are tried.
MAX_ALIAS_COUNT = 6
# To break ties, a match loses this fraction of its power per spectral-axis length from the
# reference channel.
DISTANCE_PENALTY_FRACTION = 0.1
# A line's centre stays within this fraction of the spectral axis beyond its ends.
MAX_EDGE_OFFSET_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class LineList:
    """The positions and strengths of a component's lines on a spectral axis.

    A component at channel ``x`` has its transitions at ``channel_offsets + doppler_scales * x``.
    """

    names: tuple[str, ...]  #: of the transitions; empty for a single unnamed line
    channel_offsets: Array  #: (transitions,) in channels
    doppler_scales: Array  #: (transitions,) channels moved per channel that the component moves
    flux_scales: Array  #: (transitions,) corrects each flux for the local channel width
    coverage: Array  #: (transitions,) fraction of the strength in lines that can reach the axis
    offsets: Array  #: (lines,) from each line's transition, in channels
    strengths: Array  #: (lines,) relative strengths, which sum to one in each transition
    groups: Array  #: (lines,) group index of each line
    group_transitions: Array  #: (groups,) transition index of each group
    reference_channel: float  #: the channel at which a component is expected
    n_channels: int
    #: the lowest and highest channel at which a component is searched for
    search_range: tuple[float, float] = (-np.inf, np.inf)

    @classmethod
    def from_single_line(cls, n_channels: int) -> Self:
        """Return the list of one unnamed line, on an axis of ``n_channels``."""
        zero = np.zeros(1)
        one = np.ones(1)
        return cls(
            names=(),
            channel_offsets=zero,
            doppler_scales=one,
            flux_scales=one,
            coverage=one,
            offsets=zero,
            strengths=one,
            groups=zero.astype(int),
            group_transitions=zero.astype(int),
            reference_channel=0.0,
            n_channels=n_channels,
        )

    @property
    def size(self) -> int:
        """The number of transitions."""
        return len(self.channel_offsets)

    @property
    def thin_fractions(self) -> Array:
        """Each group's fraction of its transition's strength, in optically thin gas."""
        return np.bincount(self.groups, self.strengths)

    @property
    def group_offsets(self) -> Array:
        """The offset of each group's centroid from its transition, in channels."""
        return np.bincount(self.groups, self.offsets * self.strengths) / self.thin_fractions

    @property
    def has_free_ratios(self) -> bool:
        """Whether any transition has several groups, whose ratios are fitted."""
        return len(self.group_transitions) > self.size

    @property
    def is_truncated(self) -> bool:
        """Whether this is one multiplet whose other groups lie over half an axis from its line."""
        distances = np.sort(np.abs(self.group_offsets))
        return self.size == 1 and len(distances) > 1 and distances[1] > self.n_channels / 2

    @property
    def extent(self) -> tuple[float, float]:
        """The channels from a component to its first and last group; zero unless `is_truncated`."""
        offsets = self._transition_offsets + self.group_offsets if self.is_truncated else [0.0]
        return min(offsets), max(offsets)

    @property
    def position_bounds(self) -> tuple[float, float]:
        """The lowest and highest channel of a component: in `search_range`, and near the data."""
        margin = MAX_EDGE_OFFSET_FRACTION * self.n_channels
        first_group, last_group = self.extent
        low, high = self.search_range
        return max(-margin - last_group, low), min(self.n_channels + margin - first_group, high)

    @cached_property
    def min_power_fraction(self) -> float:
        """The approximate fraction of its transition's sum of squares in the weakest group."""
        powers = self.thin_fractions**2
        transition_powers = np.bincount(self.group_transitions, powers)
        return float(np.min(powers / transition_powers[self.group_transitions]))

    @property
    def _transition_offsets(self) -> Array:
        """The channels from a component at `reference_channel` to each of its transitions."""
        return self.channel_offsets + (self.doppler_scales - 1) * self.reference_channel

    @property
    def _fft_size(self) -> int:
        """The padded length for FFTs of a profile's coefficients."""
        return choose_fft_size(2 * self.n_channels + 1)

    @cached_property
    def _group_transforms(self) -> Array:
        """The (groups, frequencies) real FFT of each group's lines, normalized to unit area."""
        # Cubic interpolation places a line between the channels without broadening it.
        nodes = np.arange(-1, 3)
        channels = np.floor(self.offsets).astype(int)
        weights = barycentric_interpolate(nodes, np.eye(4), self.offsets - channels)
        weights *= (self.strengths / self.thin_fractions[self.groups])[:, None]
        taps = np.zeros((len(self.group_transitions), self._fft_size))
        columns = (channels[:, None] + nodes) % self._fft_size
        np.add.at(taps, (self.groups[:, None], columns), weights)
        return fft.rfft(taps)

    def compute_transforms(self, ratios: Array) -> Array:
        """Return the (transitions, frequencies) FFT of the lines, for the (groups,) ``ratios``."""
        is_member = self.group_transitions == np.arange(self.size)[:, None]
        return (ratios * is_member) @ self._group_transforms

    def convolve_groups(self, profile: Array) -> Array:
        """Return the (size, groups) convolution of the (size,) ``profile`` with each group."""
        transforms = fft.rfft(profile, self._fft_size) * self._group_transforms
        return fft.irfft(transforms, self._fft_size)[:, : len(profile)].T

    def expand_transitions(self, profiles: ProfileParameters) -> ProfileParameters:
        """Return one profile, with its fields, for each transition of each of ``profiles``.

        The rows are ordered by component and then by transition, as the amplitudes are.
        """
        if not self.names:
            return profiles
        rank, size = profiles.coefficients.shape
        pairs = zip(fft.rfft(profiles.coefficients, self._fft_size), profiles.ratios)
        transforms = np.vstack([row * self.compute_transforms(ratios) for row, ratios in pairs])
        coefficients = fft.irfft(transforms, self._fft_size)[:, :size]
        coefficients[np.abs(coefficients) < 1e-7 * coefficients.max(1, keepdims=True)] = 0
        scales = np.tile(self.doppler_scales, rank)[:, None]
        rows = profiles.select_factors(np.arange(rank).repeat(self.size))
        shifts = (np.tile(self.channel_offsets, rank)[:, None] + scales * rows.shifts).astype("f4")
        width_offsets = np.log(scales) + profiles.log_width_offsets.reshape(-1, 1)
        log_widths = (rows.log_widths + width_offsets).clip(0).astype(np.float32)
        return rows.with_changes(coefficients=coefficients, shifts=shifts, log_widths=log_widths)

    def reduce_equations(self, A: Array, B: Array, rank: int) -> tuple[Array, Array]:
        """Convert normal equations for the transitions' fields to those for ``rank`` components.

        ``A`` holds the packed (pairs, pixels) matrices, and ``B`` the (field_count * rank *
        transitions, pixels) right-hand sides. The result has ``field_count * rank`` unknowns.
        """
        if self.size == 1 and self.doppler_scales[0] == 1:
            return A, B
        row_count = len(B) // self.size
        # A transition moves by its Doppler scale. Its other fields equal the component's.
        derivatives = np.ones((row_count, self.size))
        split_fields(derivatives, rank)["velocity"][:] = self.doppler_scales
        T = np.repeat(np.eye(row_count), self.size, axis=1) * derivatives.ravel()
        u, v = get_pair_indices(row_count)
        i, j = get_pair_indices(len(B))
        pairs = T[u][:, i] * T[v][:, j] + T[u][:, j] * T[v][:, i] * (i != j)
        return pairs.astype(A.dtype) @ A, T.astype(B.dtype) @ B

    def find_alias_shifts(self) -> Array:
        """Return the smallest shifts, in channels, that move one transition onto another.

        If the lines span over half the axis, the data may show any one group, so the shifts are
        those between groups.
        """
        offsets = self._transition_offsets
        if np.ptp(self.offsets) > self.n_channels / 2:
            offsets = offsets[self.group_transitions] + self.group_offsets
        shifts = np.subtract.outer(offsets, offsets)[~np.eye(len(offsets), dtype=bool)]
        return shifts[np.argsort(np.abs(shifts))[:MAX_ALIAS_COUNT]]

    def shift_into_search_range(self, positions: Array) -> Array:
        """Return (components, rows, columns) ``positions``, in channels, moved into `search_range`.

        A line that would put its component out of range belongs to another transition. Such a
        component is shifted by the difference of two transitions that brings it nearest to
        `reference_channel`.
        """
        medians = np.median(positions, axis=(1, 2))
        offsets = np.subtract.outer(self._transition_offsets, self._transition_offsets).ravel()
        nearest = offsets[np.abs(medians[:, None] + offsets - self.reference_channel).argmin(1)]
        is_outside = medians != medians.clip(*self.search_range)
        return (positions + (nearest * is_outside)[:, None, None]).clip(*self.search_range)

    def has_resolved_groups(self, profiles: ProfileParameters, weights: Array) -> Array:
        """Return whether the hyperfine structure of each component constrains its optical depth.

        It does if a group on the axis is resolved from all the others there, or if two lines of
        one group are resolved. Two Gaussians are resolved from two sigma apart (Sparrow's limit).
        ``weights``, (components, pixels), average the positions and the widths of ``profiles``.
        """
        shifts, log_widths = profiles.compute_mean_fields(weights)
        centroids = shifts + profiles.compute_moments()[0]
        separations = np.array([_measure_max_separation(self, channel) for channel in centroids])
        return separations > 2 * profiles.base_sigmas * np.exp(log_widths)

    def deconvolve(self, spectra: Array, mean_spectrum: Array) -> Array:
        """Return (channels, pixels) ``spectra`` with the lines of each component merged into one.

        This is a damped inverse filter that preserves unit noise. The relative strengths of the
        transitions are measured where the line list best matches the cube's ``mean_spectrum``.
        """
        if not self.names or self.is_truncated:
            return spectra
        size = self._fft_size
        n_channels = len(mean_spectrum)
        cycles = np.outer(self._transition_offsets, fft.rfftfreq(size))
        transforms = self.compute_transforms(self.thin_fractions) * np.exp(-2j * np.pi * cycles)

        # Apply the matched filter of each transition to the mean spectrum.
        smoothed = fft.rfft(gaussian_filter1d(mean_spectrum, 1.5), size)
        matches = fft.irfft(smoothed * transforms.conj(), size)[:, :n_channels].clip(0)
        amplitudes = matches / np.mean(np.abs(transforms) ** 2, axis=1, keepdims=True)
        distances = np.abs(np.arange(n_channels) - self.reference_channel) / n_channels
        scores = np.sum(matches * amplitudes, axis=0) * (1 - DISTANCE_PENALTY_FRACTION * distances)
        strengths = amplitudes[:, scores.argmax()] + 1e-30

        response = strengths / strengths.max() @ transforms
        power = np.abs(response) ** 2
        inverse = response.conj() / (power + DAMPING_POWER_FRACTION * power.mean())
        inverse /= np.sqrt(np.mean(np.abs(inverse) ** 2))
        filtered = fft.rfft(spectra.astype(np.float32), size, axis=0)
        filtered *= inverse.astype(np.complex64)[:, None]
        return fft.irfft(filtered, size, axis=0)[: len(spectra)]


def _measure_max_separation(lines: LineList, centroid: float) -> float:
    """Return the separation that `LineList.has_resolved_groups` tests, in channels.

    ``centroid`` is the channel of the component.
    """
    origins = (centroid * lines.doppler_scales + lines.channel_offsets)[lines.group_transitions]
    channels = origins[lines.groups] + lines.offsets
    on_axis = (channels >= 0) & (channels <= lines.n_channels - 1)
    groups = np.unique(lines.groups[on_axis])
    gaps = [np.diff(np.sort(channels[on_axis & (lines.groups == group)])) for group in groups]
    if len(groups) > 1:
        centres = (origins + lines.group_offsets)[groups]
        gaps.append(np.sort(np.abs(centres - centres[:, None]))[:, 1])
    return float(np.concatenate([[0], *gaps]).max())

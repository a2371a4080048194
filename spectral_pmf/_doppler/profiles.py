"""The line profiles of a Doppler model, and their shift, width and optical depth in each pixel."""

import dataclasses
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.interpolate import BSpline
from scipy.ndimage import map_coordinates

from .._numerics.peaks import locate_half_maxima
from .._typing import Array
from . import kernels

# Spacing of the tabulated widths in ln(sigma). Linear interpolation is then accurate to 0.15%.
LOG_WIDTH_SPACING = 0.06
# Variance of a cubic B-spline, in channels squared. No profile can be narrower.
SPLINE_VARIANCE = 1 / 3
MIN_SIGMA_CHANNELS = SPLINE_VARIANCE**0.5
# A profile is sampled this many times per channel to locate its half maxima.
SAMPLES_PER_CHANNEL = 4


def as_float32(*arrays: Array) -> list[Array]:
    """Return ``arrays`` as C-contiguous float32 arrays, which the kernels require."""
    return [np.ascontiguousarray(array, np.float32) for array in arrays]


class WidthTable(NamedTuple):
    """Each profile tabulated at a series of widths (*levels*), which all pixels share."""

    rows: Array  #: (rank, levels, size) spline coefficients, divided by ``scale``
    spans: Array  #: (rank, levels, 2) start and stop of the significant coefficients of each row
    origins: Array  #: (rank,) index of the profile's coefficient at which its rows begin
    first_levels: Array  #: (rank,) log width of the first row, in units of `LOG_WIDTH_SPACING`
    variances: Array  #: (rank, levels) of the broadening Gaussians, in channels squared
    scale: float  #: keeps the rows within the range of float32, whatever the cube's unit
    areas: Array  #: (rank, 1) sum of each profile's rows
    powers: Array  #: (rank, levels) sum of squares of each row, evaluated at the channel centres


@dataclass(frozen=True, eq=False)
class ProfileParameters:
    """The spline profile of each component, and the values of its fields in each pixel.

    In each pixel a profile is shifted, and convolved with the Gaussian that raises its sigma from
    ``base_sigmas`` to `sigmas`. `fields.split_fields` defines the three fields.
    """

    coefficients: Array  #: (rank, size) of cubic B-splines, one per channel
    centre: int  #: index of the coefficient that falls on channel 0 at zero shift
    base_sigmas: Array  #: (rank,) sigma of each profile's reference Gaussian, in channels
    shifts: Array  #: (rank, pixels) the ``"velocity"`` field, in channels
    log_widths: Array  #: (rank, pixels) the ``"log_width"`` field; non-negative
    effective_dof: Array  #: (rank,) effective number of parameters of each profile's shape
    ratios: Array  #: (rank, groups) each hyperfine group's fraction of its transition
    #: (rank, transitions) logarithm of each transition's width, relative to ``log_widths``
    log_width_offsets: Array
    log_depths: Array  #: (rank, pixels) the ``"log_depth"`` field; no columns if optically thin

    @classmethod
    def create_gaussians(cls, rank: int, n_channels: int, ratios: Array, transitions: int) -> Self:
        """Create ``rank`` profiles of unit area and minimum width, which broaden into Gaussians.

        Every component gets the (groups,) ``ratios``, and zero width offsets for its number of
        ``transitions``. The fields have no pixels yet.
        """
        coefficients = np.zeros((rank, 2 * n_channels + 1))
        coefficients[:, n_channels] = 1
        empty = np.zeros((rank, 0), np.float32)
        return cls(
            coefficients,
            centre=n_channels,
            base_sigmas=np.full(rank, MIN_SIGMA_CHANNELS),
            shifts=empty,
            log_widths=empty,
            effective_dof=np.zeros(rank),
            ratios=np.tile(ratios, (rank, 1)),
            log_width_offsets=np.zeros((rank, transitions)),
            log_depths=empty,
        )

    @property
    def has_optical_depth(self) -> bool:
        """Whether the lines have a ``"log_depth"`` field."""
        return self.log_depths.size > 0

    @property
    def optical_depths(self) -> Array:
        """The (rank, pixels) optical depths, summed over the channels."""
        return np.float32(kernels.OPTICAL_DEPTH_SCALE) * np.expm1(self.log_depths)

    @property
    def sigmas(self) -> Array:
        """The (rank, pixels) Gaussian widths, in channels."""
        return self.base_sigmas[:, None].astype(np.float32) * np.exp(self.log_widths)

    @cached_property
    def width_table(self) -> WidthTable:
        """The profiles, tabulated over the range of ``log_widths``."""
        first_levels = np.floor(self.log_widths.min(1) / LOG_WIDTH_SPACING)
        level_count = int((self.log_widths.max(1) / LOG_WIDTH_SPACING - first_levels).max()) + 2
        log_widths = LOG_WIDTH_SPACING * (first_levels[:, None] + np.arange(level_count))
        # Rows that no pixel reads are not broadened further.
        log_widths = np.minimum(log_widths, self.log_widths.max(1)[:, None] + LOG_WIDTH_SPACING)
        variances = self.base_sigmas[:, None] ** 2 * np.expm1(2 * log_widths)

        nonzero = self.coefficients != 0
        starts = nonzero.argmax(1)
        stops = nonzero.shape[1] - nonzero[:, ::-1].argmax(1)
        size = int(np.where(nonzero.any(1), stops - starts, 1).max())
        starts = np.minimum(starts, nonzero.shape[1] - size)
        peak = self.coefficients.max()
        scale = 1.0 if 1e-15 < peak < 1e15 or not peak else float(peak)
        trimmed = np.take_along_axis(self.coefficients, starts[:, None] + np.arange(size), 1)
        trimmed = (trimmed / scale).astype(float)
        rows, spans = kernels.convolve_profiles(trimmed, variances.astype(float))

        origins = starts - (rows.shape[2] - size) // 2
        areas = (self.coefficients.sum(1, keepdims=True) / scale).clip(1e-30)
        values = (rows[..., :-2] + 4 * rows[..., 1:-1] + rows[..., 2:]) / 6
        powers = np.einsum("kjc,kjc->kj", values, values).clip(1e-30)
        table = rows, spans, origins, first_levels, variances, scale
        return WidthTable(*table, areas=areas, powers=powers)

    @cached_property
    def table(self) -> kernels.ProfileTable:
        """The input of the kernels: the `width_table`, and where each pixel samples it."""
        table = self.width_table
        positions = self.shifts + (table.origins - self.centre)[:, None].astype(np.float32)
        levels = self.log_widths / np.float32(LOG_WIDTH_SPACING)
        levels = (levels - table.first_levels[:, None].astype(np.float32)).clip(0)
        opacity = np.zeros((3, 0, 0))
        if self.has_optical_depth:
            depths = self.optical_depths
            heights = np.take_along_axis(table.powers, (levels + 0.5).astype(np.intp), 1)
            opacity = (
                np.array([depths, depths + kernels.OPTICAL_DEPTH_SCALE, heights]) / table.areas
            )
        return kernels.ProfileTable(
            table.rows, table.spans, *as_float32(positions, levels, opacity)
        )

    @cached_property
    def powers(self) -> Array:
        """The (rank, pixels) sum of squares of each profile, with any part beyond the axis."""
        nearest_levels = (self.table.levels + 0.5).astype(np.intp)
        return np.take_along_axis(self.width_table.powers, nearest_levels, 1)

    def with_changes(self, **changes: Any) -> Self:
        """Return a copy in which the attributes named in ``changes`` are replaced."""
        return replace(self, **changes)

    def as_thin(self) -> Self:
        """Return a copy without optical depth, whose profiles are those of the opacity itself."""
        return self._with_fields(self.shifts, self.log_widths, self.log_depths[:, :0])

    def select_pixels(self, pixels: slice | Array) -> Self:
        """Return the profiles with their fields restricted to ``pixels``."""
        log_depths = self.log_depths[:, pixels] if self.has_optical_depth else self.log_depths
        return self._with_fields(self.shifts[:, pixels], self.log_widths[:, pixels], log_depths)

    def select_factors(self, indices: Array) -> Self:
        """Return the components at ``indices``, in that order."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "centre"]
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def concatenate(self, other: ProfileParameters) -> Self:
        """Return these components followed by those of ``other``; the fields must be set next."""
        names = "coefficients", "base_sigmas", "effective_dof", "ratios", "log_width_offsets"
        pairs = {name: [getattr(self, name), getattr(other, name)] for name in names}
        return self.with_changes(**{name: np.concatenate(pair) for name, pair in pairs.items()})

    def predict(self, amplitudes: Array, channel_scale: Array) -> Array:
        """Return the (channels, pixels) sum of the profiles times (rank, pixels) ``amplitudes``.

        Each channel is multiplied by its ``channel_scale``, whose length sets the channel count.
        """
        values = kernels.predict_spectra(self.table, *as_float32(amplitudes, channel_scale)).T
        if (scale := self.width_table.scale) == 1:
            return values
        return values * (np.float32(scale) if 1e-30 < scale < 1e30 else np.float64(scale))

    def compute_moments(self) -> tuple[Array, Array]:
        """Compute the first two moments of each profile, before any shift or broadening.

        Returns
        -------
        centroids, variances : (rank,) arrays
            In channels and channels squared.
        """
        offsets = np.arange(self.coefficients.shape[1]) - self.centre
        fractions = self.coefficients / self.coefficients.sum(1, keepdims=True).clip(1e-300)
        centroids = fractions @ offsets
        return centroids, (fractions @ offsets**2 - centroids**2).clip(0) + SPLINE_VARIANCE

    def compute_mean_fields(self, weights: Array) -> tuple[Array, Array]:
        """Return the (rank,) means of ``shifts`` and ``log_widths``, for (rank, pixels) weights."""
        return _compute_mean(self.shifts, weights), _compute_mean(self.log_widths, weights)

    def compute_mean_profiles(self, weights: Array, start: int, stop: int) -> Array:
        """Return the (rank, stop - start) profiles at the weighted means of their fields.

        ``weights`` is (rank, pixels), and ``start`` and ``stop`` bound the range of channels.
        """
        rank = len(weights)
        shifts, log_widths = self.compute_mean_fields(weights)
        log_depths = self.log_depths
        if self.has_optical_depth:
            log_depths = np.tile(_compute_mean(log_depths, weights)[:, None], rank)
        fields = [np.tile(means[:, None], rank) for means in (shifts - start, log_widths)]
        profiles = self._with_fields(*as_float32(*fields, log_depths))
        return profiles.predict(np.eye(rank), np.ones(stop - start)).T.astype(float)

    def compute_opaque_heights(self) -> Array:
        """Return the (rank, pixels) height of each line if opaque, times `optical_depths`."""
        depths, _, heights = self.table.opacity
        gains = 1 + kernels.SATURATION_GAIN * heights * depths
        return gains * self.coefficients.sum(1, keepdims=True)

    def compute_fwhm(self) -> Array:
        """Return the (rank, pixels) FWHM of the optically thin profiles, in channels."""
        rows, spans = self.width_table[:2]
        widths = np.zeros(rows.shape[:2])
        for k, profile in enumerate(rows):
            start = spans[k, :, 0].min() - 2
            stop = spans[k, :, 1].max() + 2
            spline = BSpline(np.arange(-2, rows.shape[2] + 2), profile.T.astype(float), 3)
            positions = np.arange(start, stop, 1 / SAMPLES_PER_CHANNEL)
            for level, samples in enumerate(spline(positions).T if stop > start else ()):
                half_maxima = locate_half_maxima(samples, int(samples.argmax()), samples.max())
                widths[k, level] = np.ptp(half_maxima) / SAMPLES_PER_CHANNEL
        pairs = zip(self.table.levels, widths)
        return np.array([np.interp(level, np.arange(len(row)), row) for level, row in pairs], "f4")

    def compute_axis_fractions(self, n_channels: int) -> Array:
        """Return the (rank, pixels) fraction of each profile's area within ``n_channels``.

        With an optical depth, this is the saturated line's sum over the thin profile's area.
        """
        if self.has_optical_depth:
            sums = kernels.integrate_profiles(self.table, np.ones(n_channels, np.float32))
            return sums / self.width_table.areas.astype(np.float32)
        fractions = np.empty_like(self.shifts)
        rows, _, positions, levels, _ = self.table
        for k, sums in enumerate(np.pad(rows.cumsum(2, float), ((0, 0), (0, 0), (2, 2)), "edge")):
            # A spline's cumulative sum is the spline of its coefficients' cumulative sum.
            size = sums.shape[1]
            flat = sums.ravel() / max(sums[0, -1], 1e-30)
            row = np.minimum(levels[k].astype(int), len(sums) - 2)
            ends = (np.array([[1], [n_channels + 1]]) - positions[k]).clip(1, size - 2) + row * size
            narrow, wide = (
                np.diff(map_coordinates(flat, [coordinates], prefilter=False), axis=0)[0]
                for coordinates in (ends, ends + size)
            )
            fractions[k] = narrow + (levels[k] - row) * (wide - narrow)
        return fractions

    def _with_fields(self, shifts: Array, log_widths: Array, log_depths: Array) -> Self:
        """Return a copy with these fields that reuses `width_table`, which must span the widths."""
        profiles = replace(self, shifts=shifts, log_widths=log_widths, log_depths=log_depths)
        profiles.__dict__["width_table"] = self.width_table
        return profiles


def build_gaussian(profiles: ProfileParameters, sigma: float) -> Array:
    """Return a row of ``profiles.coefficients`` for a unit-area Gaussian of ``sigma`` channels."""
    variance = sigma**2 - SPLINE_VARIANCE
    offsets = np.arange(profiles.coefficients.shape[1]) - profiles.centre
    if variance < kernels.MIN_SAMPLED_VARIANCE:
        return np.where(offsets == 0, 1 - variance, max(variance, 0) / 2 * (np.abs(offsets) == 1))
    values = np.exp(-0.5 * offsets**2 / variance)
    values[values < kernels.MIN_WING_FRACTION] = 0
    return values / values.sum()


def _compute_mean(field: Array, weights: Array) -> Array:
    """Return the weighted mean of each row of ``field``; both arguments are (rank, pixels)."""
    totals = weights.sum(1, float)
    means = np.einsum("ki,ki->k", weights, field, dtype=float) / totals.clip(1e-300)
    # Negative weights could put the mean outside the range of the field.
    return np.where(totals > 0, means, field.mean(1)).clip(field.min(1), field.max(1))

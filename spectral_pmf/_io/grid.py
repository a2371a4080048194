"""The metadata of a cube: its coordinates, units and beams."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from astropy import constants
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS, NonseparableSubimageCoordinateSystemError
from radio_beam import Beam

from .._runtime import lock_warning_filters
from .._typing import Array
from ..exceptions import UnitMismatchError
from . import cube_internals, sky_geometry
from .beams import get_beam_and_area_ratios
from .headers import validate_cube_wcs
from .spectral_axis import KMS, SpectralAxis, get_si_unit, with_step_in_cdelt
from .tabular_axis import is_tabular, make_tabular_wcs
from .units import get_spectral_density_unit

# The name of a FITS extension at the end of OBJECT, as in "NGC 253 (DATA)".
_EXTENSION_SUFFIX = re.compile(r"\s*[(\[](DATA|SCI|STAT|FLUX)[)\]]$")
# Values of OBJECT that name no object: coordinates, placeholders, file names and paths.
_PLACEHOLDER_NAME = re.compile(
    r"^[\W\d_]*$|^\(|^(un(known|defined|named)|none|null|n/?a|object|source|target|dummy|test)\W*\d*$"
    r"|\.(fits?|gdf|lmv|image|im|sdf|mir)\b|^[~.]?/",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Grid:
    """A cube's coordinates, units and beams, from which maps, spectra and cubes are built."""

    shape: tuple[int, int, int]  #: (n_channels, ny, nx)
    wcs: WCS
    unit: u.UnitBase  #: the unit of the data
    native_unit: u.UnitBase  #: the unit of the cube's ``spectral_axis``
    beam: Beam | None = None
    beam_ratios: Array | None = None  #: each channel's beam area divided by that of ``beam``
    rest_value: u.Quantity | None = None  #: overrides the header's rest frequency
    name: str = ""  #: the header's OBJECT
    #: LTM1_1, LTV1, LTM2_2 and LTV2, which define the "physical" coordinates of DS9 regions
    physical_transform: tuple[float, ...] = (1, 0, 1, 0)
    redshift: float | None = None  #: the redshift that has been applied to the rest value
    lsf: Array | None = None  #: the line spread function's FWHM in channels, (n_channels,)

    @classmethod
    @lock_warning_filters()
    def from_cube(cls, cube: Any, rest_value: u.Quantity | None = None) -> Grid:
        """Return the validated grid of the spectral ``cube``, with the user's ``rest_value``."""
        header = cube_internals.get_stored_header(cube)
        wcs = with_step_in_cdelt(cube.wcs)
        if is_tabular(wcs):
            wcs = make_tabular_wcs(wcs, _read_table_coordinates(wcs, cube.shape[0]))
        validate_cube_wcs(cube)
        beam, beam_ratios = get_beam_and_area_ratios(cube)
        defaults = {"LTM1_1": 1, "LTV1": 0, "LTM2_2": 1, "LTV2": 0}
        grid = cls(
            cube.shape,
            wcs,
            cube.unit,
            cube_internals.get_spectral_unit(cube),
            beam=beam,
            beam_ratios=beam_ratios,
            rest_value=rest_value.copy() if isinstance(rest_value, u.Quantity) else rest_value,
            name=str(header.get("OBJECT", "")),
            physical_transform=tuple(
                header.get(key) or default for key, default in defaults.items()
            ),
        )
        grid.spectral  # noqa: B018 (validates the axis and rest_value before any computation)
        return grid

    @cached_property
    @lock_warning_filters()
    def celestial(self) -> WCS:
        """The two-dimensional WCS of the map."""
        return sky_geometry.move_reference_meridian(self.wcs.celestial, self.shape[1:])

    @cached_property
    @lock_warning_filters()
    def spectral(self) -> SpectralAxis:
        """The spectral axis, which must be the same in every pixel."""
        try:
            wcs = self.wcs.sub([3])
        except NonseparableSubimageCoordinateSystemError:
            raise ValueError(
                "The spectral coordinate changes over the map (PC3_1 or PC3_2 is not zero), so "
                "the pixels have no common spectral axis. Regrid the cube first."
            ) from None
        return SpectralAxis(wcs, self.shape[0], self.native_unit, self.rest_value)

    @property
    def axis(self) -> Array:
        """The spectral coordinate of each channel in `axis_unit`, shape (n_channels,)."""
        return self.spectral.values

    @property
    def axis_unit(self) -> u.UnitBase:
        """The unit of `axis`: km/s if velocities are defined, and otherwise ``native_unit``."""
        return self.spectral.unit

    @property
    def axis_decimals(self) -> int:
        """The number of decimals with which a value on `axis` resolves a tenth of a channel."""
        step = np.abs(np.diff(self.axis)).mean() if len(self.axis) > 1 else 1
        return max(0, 1 - int(np.floor(np.log10(step))))

    @property
    def title(self) -> str:
        """The object's name; empty if OBJECT is a placeholder, a file name or coordinates."""
        name = _EXTENSION_SUFFIX.sub("", self.name).strip()
        return "" if _PLACEHOLDER_NAME.search(name) else name

    @property
    def map_centre(self) -> tuple[float, float]:
        """The zero-based pixel coordinates (x, y) of the map's centre."""
        return (self.shape[2] - 1) / 2, (self.shape[1] - 1) / 2

    @property
    def axis_cards(self) -> dict[str, str | float]:
        """The FITS cards that define the values of `axis`; unknown values are omitted."""
        cards = {
            "SPECTYPE": self.spectral.convention or self.spectral.native_type,
            "SPECSYS": self.spectral.frame,
            "RESTFRQ": self.spectral.rest_hz,
            "REDSHIFT": self.redshift,
        }
        return {key: value for key, value in cards.items() if value}

    @property
    def flux_density_factors(self) -> Array:
        """The factors that convert a sum over the sky to flux density, shape (n_channels,).

        They correct for the beam of each channel, and are one if all channels have the same beam.
        """
        return self.channel_weights / self.spectral.get_widths(self.integration_unit)

    @property
    def temperature_scales(self) -> tuple[float, float] | None:
        """The data unit and the line's h nu / k, both in K; None unless both are defined."""
        if not (self.unit.is_equivalent(u.K) and self.spectral.rest_hz):
            return None
        photon_temperature = constants.h * self.spectral.rest_hz * u.Hz / constants.k_B
        return float(self.unit.to(u.K)), float(photon_temperature.to_value(u.K))

    def get_field_unit(self, name: str) -> u.UnitBase:
        """Return the unit of the model field ``name``, such as "width" or "opacity"."""
        return {"opacity": u.one, "excitation": u.K}.get(name, self.axis_unit)

    def to_pixels(self, length: Any, name: str) -> float:
        """Return ``length``, a positive angle or number of pixels, in pixels at the map's centre.

        ``name`` identifies the user's option in the error message.
        """
        jacobian = sky_geometry.compute_pixel_scale(self.celestial, *self.map_centre)
        pixel_size = np.sqrt(abs(np.linalg.det(jacobian))) * u.deg
        try:
            size = u.Quantity(length, None if hasattr(length, "unit") else u.pix)
            pixels = float(size.to_value(u.pix, u.pixel_scale(pixel_size / u.pix)))
        except TypeError, ValueError:
            pixels = np.nan
        if not 0 < pixels < np.inf:
            raise ValueError(f"{name} must be a positive angle or number of pixels; got {length}.")
        return pixels

    @lock_warning_filters()
    def compute_doppler_factor(self, frame: str) -> float:
        """Return the factor that converts the cube's frequencies to the standard of rest ``frame``.

        The factor is the mean over 3 x 3 positions on the map, or one if either frame is unknown.
        A ValueError is raised if it varies over the map by more than one channel.
        """
        cube_frame = self.spectral.frame
        if cube_frame == frame or not (cube_frame and frame):
            return 1.0
        x, y = np.meshgrid(*(np.linspace(0, size - 1, 3) for size in self.shape[:0:-1]))
        directions = SkyCoord.from_pixel(x, y, self.celestial)
        factors = sky_geometry.compute_frame_factors(cube_frame, frame, directions)
        spread = np.nanmax(factors) - np.nanmin(factors)
        frequencies = self.spectral.as_type("FREQ")
        if len(frequencies) > 1 and spread > np.abs(np.diff(np.log(frequencies))).min():
            raise ValueError(
                f"Between the {cube_frame} and {frame} frames, velocities differ by "
                f"{(spread * constants.c).to(KMS):.2g} more on one side of this map than on the "
                "other. Regrid one cube to the other's frame, or use a smaller map."
            )
        return float(np.nanmean(factors))

    def transform_axis_to(self, target: SpectralAxis) -> Array:
        """Return each channel's coordinate in the unit, convention and frame of ``target``.

        The axes are matched by velocity, or by frequency if neither has velocities. The result has
        shape (n_channels,).
        """
        factor = self.compute_doppler_factor(target.frame)
        if bool(self.spectral.convention) != bool(target.convention):
            raise UnitMismatchError(
                f"The spectra are in {target.unit}, but the cube is in {self.axis_unit}. Give "
                "rest_value or lines for the one that has no velocity axis."
            )
        to_type = target.convention or target.native_type
        si_values = self.spectral.as_type(to_type, None, factor)
        return get_si_unit(to_type).to(target.unit, si_values)

    @cached_property
    def integration_unit(self) -> u.UnitBase:
        """The spectral unit over which intensities are integrated.

        For a spectral density, such as erg / (s cm2 Angstrom), this is the spectral unit in its
        denominator. For other data, or velocities with no rest frequency, it is `axis_unit`.
        """
        denominator = get_spectral_density_unit(self.unit)
        has_only_velocities = self.spectral.convention and not self.spectral.rest_hz
        return self.axis_unit if denominator is None or has_only_velocities else denominator

    @property
    def intensity_unit(self) -> u.UnitBase:
        """The unit of an integrated intensity, such as K km/s."""
        return self.unit * self.integration_unit

    @property
    def flux_unit(self) -> u.UnitBase:
        """The unit of an integrated intensity summed over the sky, such as Jy km/s."""
        unit = self.intensity_unit * (u.beam if _is_per_beam(self) else u.one)
        return unit * u.pix if (u.pix, -1) in zip(unit.bases, unit.powers) else unit

    @cached_property
    def channel_weights(self) -> Array:
        """The weights that integrate a spectrum to an intensity, shape (n_channels,).

        They are the channel widths in `integration_unit`, divided by ``beam_ratios`` if the data
        are per beam.
        """
        widths = self.spectral.get_widths(self.integration_unit)
        if self.beam_ratios is None or not _is_per_beam(self):
            return widths
        return widths / self.beam_ratios

    def compute_pixel_weights(self, footprint: Array) -> Array:
        """Return the weights that sum intensities to a flux, shape (n_pixels,).

        The mask ``footprint``, shape (ny, nx), selects the pixels. The weights are the pixel areas
        in beams if the data are per beam, and otherwise one.
        """
        if self.beam is None or not _is_per_beam(self):
            return np.broadcast_to(1.0, int(np.count_nonzero(footprint)))
        areas = sky_geometry.compute_pixel_areas(self.celestial, self.shape[1:])
        return areas[footprint] / self.beam.sr.to_value(u.deg**2)


def _is_per_beam(grid: Grid) -> bool:
    """Return whether ``grid`` has a beam, and a data unit such as Jy/beam."""
    return grid.beam is not None and u.beam in grid.unit.bases


def _read_table_coordinates(wcs: WCS, n_channels: int) -> u.Quantity:
    """Return the coordinates of the tabular spectral axis of ``wcs``, shape (n_channels,)."""
    values = wcs.sub([3]).wcs_pix2world(np.arange(n_channels), 0)[0]
    if not np.isfinite(values).all():
        raise ValueError(
            "Some channels lie outside the table of the spectral axis, which happens if such a "
            "cube is sliced with a step. Slice it with a step of one."
        )
    return values * wcs.wcs.cunit[2]

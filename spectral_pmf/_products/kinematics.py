"""The kinematics of a fit: centroid maps, velocity gradients and the gradient test."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.table import QTable
from spectral_cube.lower_dimensional_structures import Projection

from .._doppler.model import DopplerModel
from .._doppler.model_selection import ComparisonRow
from .._io.line_lists import resolve_line_options
from .._measure.fields import get_field
from .._measure.flux import get_photometry, measure_factors, measure_profiles
from .._measure.plane_fit import fit_plane
from .._measure.profiles import select_dominant_channels
from .._measure.significance import compute_amplitude_snr
from .._pipeline.doppler import compare_with_doppler
from .._preprocess.dataset import compute_amplitude_covariance
from .._preprocess.noise.model import NOISE_FREE_METHOD
from .._runtime import lock_warning_filters, serial_blas
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from ..exceptions import NoSignalError
from .cube_fit import CubeFit, load_dataset, require_plain_fit
from .factors import make_map
from .formatting import as_html, as_text, format_table
from .statistics import is_above_noise
from .tables import build_table

# The centroid error of a Gaussian line is this times its FWHM, over the S/N of its intensity.
CENTROID_ERROR_FWHM = 0.6
# A plane has three parameters, and its scatter needs a few pixels more.
MIN_GRADIENT_PIXELS = 5


@dataclass(frozen=True)
class VelocityGradient:
    """A plane fitted to a centroid map, from `PMFResult.velocity_gradient`.

    Pixels are weighted by their squared signal-to-noise ratio. ``position_angle_error``,
    ``velocity_error`` and ``noise_error`` are the scatter over noise realisations, with the noise's
    correlation. ``magnitude_error`` also includes the field's departures from a plane.

    Examples
    --------
    >>> globule = spectral_pmf.simulate.thumbprint().cube.pmf(4).velocity_gradient([1, 2])
    >>> print(f"{globule.magnitude:.2f} towards {globule.position_angle.round(-1)}")
    0.05 km / (arcmin s) towards 310.0 deg
    """

    magnitude: u.Quantity  #: The change of velocity per unit angle on the sky.
    magnitude_error: u.Quantity  #: The total error of ``magnitude``.
    position_angle: u.Quantity  #: Towards higher velocity, east of north in the cube's frame.
    position_angle_error: u.Quantity  #: The error of ``position_angle`` due to noise.
    centre: SkyCoord  #: The weighted centre of the pixels.
    velocity: u.Quantity  #: The plane's velocity at ``centre``.
    velocity_error: u.Quantity  #: The error of ``velocity`` due to noise.
    scatter: u.Quantity  #: The weighted rms of the centroids about the plane.
    noise_error: u.Quantity  #: The part of ``magnitude_error`` that is due to noise.
    departure_error: u.Quantity  #: The part that is due to departures from a plane.
    physical: u.Quantity | None = None  #: ``magnitude`` per parsec, if a distance was given.
    physical_error: u.Quantity | None = None  #: The error of ``physical``.

    def __repr__(self) -> str:
        physical = "" if self.physical is None else f" ({self.physical:.3g})"
        return (
            f"<VelocityGradient: {self.magnitude.value:.3g} +/- {self.magnitude_error:.2g}"
            f"{physical} at position angle {self.position_angle.value:.1f} +/- "
            f"{self.position_angle_error:.2g}>"
        )


@dataclass(frozen=True, eq=False, repr=False)
class GradientTest:
    """The result of `PMFResult.gradient_test`.

    Examples
    --------
    >>> print(result.gradient_test().summary)
    The 3 factors are separate components: fewer Doppler components fit worse.
    """

    components: int  #: The number of separate components that the factors represent.
    groups: tuple[tuple[int, ...], ...]  #: The indices of the factors of each component.
    table: QTable  #: The fits that were compared; a lower ``score`` is better.

    @property
    def summary(self) -> str:
        """The conclusion of the test, in one or two sentences."""
        rank = sum(map(len, self.groups))
        if rank == 1:
            return "There is one factor. To measure its velocity field, fit with doppler=True."
        if self.components == rank:
            return (
                f"The {rank} factors are separate components: fewer Doppler components fit worse."
            )
        groupings = "; ".join(
            f"factors {', '.join(map(str, group[:-1]))} and {group[-1]} belong together"
            for group in self.groups
            if len(group) > 1
        )
        return (
            f"The {rank} factors amount to {self.components} moving component"
            f"{'s' * (self.components > 1)}: {groupings}. Fit pmf({self.components}, doppler=True)."
        )

    def __repr__(self) -> str:
        return as_text([self.summary], format_table(self.table))

    def _repr_html_(self) -> str:
        return as_html([self.summary], format_table(self.table))


class _LineMeasurements(NamedTuple):
    """The selected factors of one segment, measured in each of its pixels."""

    intensities: Array  #: (factors, pixels) integrated intensities
    velocities: Array  #: (factors, pixels) centroids, in the unit of the spectral axis
    variances: Array  #: (factors, pixels) variances of ``velocities``
    covariance: Array  #: (factors, factors) covariance of ``intensities``, for unit noise
    pooled_snr: Array  #: (pixels,) the highest S/N of a factor that averages over neighbours, or 0


def _measure_lines(fit: SegmentFit, factors: Array) -> _LineMeasurements:
    """Measure the intensity and centroid of the local indices ``factors`` in each pixel."""
    profiles = fit.profiles[factors]
    if not isinstance(fit.line_model, DopplerModel):
        totals = fit.amplitudes.sum(1, float)
        profiles = profiles * select_dominant_channels(fit.profiles, totals, factors.tolist())
    measures = measure_profiles(profiles, get_photometry(fit))
    areas = measures.area.clip(0)
    mean_velocities = measure_factors(fit).velocity
    offsets = get_field(fit, "velocity", mean_velocities) - mean_velocities[:, None]
    amplitudes, snr, pooled_snr = np.stack([compute_amplitude_snr(fit, k) for k in factors], axis=1)
    # A fixed profile has no centroid error. At low S/N, the amplitude's noise adds to the error.
    widths = get_field(fit, "width", np.zeros(fit.rank))[factors]
    covariance = compute_amplitude_covariance(fit.dataset, fit.spectra)[np.ix_(factors, factors)]
    return _LineMeasurements(
        intensities=amplitudes * areas[:, None],
        velocities=np.nan_to_num(measures.centroid)[:, None] + np.nan_to_num(offsets[factors]),
        variances=(CENTROID_ERROR_FWHM * widths) ** 2 * (1 + snr**2) / (snr**4).clip(1e-9),
        covariance=covariance * np.outer(areas, areas),
        pooled_snr=np.max(pooled_snr * (pooled_snr > snr), axis=0),
    )


def _compute_centroids(fit: CubeFit, factors: list[int]) -> tuple[Array, Array, Array]:
    """Compute the intensity-weighted mean velocity of ``factors`` in each fitted pixel.

    Returns
    -------
    centroids : ndarray
        (pixels,) in the unit of the spectral axis; NaN where the S/N is below ``fit.threshold``.
    snr : ndarray
        (pixels,) the signal-to-noise ratio of the summed intensity.
    errors : ndarray
        (pixels,) the error of each centroid, as measured from that pixel's spectrum alone.
    """
    selection = fit.iterate_segments(factors)
    parts = [(_measure_lines(segment, indices), pixels) for segment, indices, pixels in selection]
    total, moment, total_variance, pooled_snr, variances = np.zeros((5, len(fit.noise.sigma)))
    for lines, pixels in parts:
        total[pixels] += lines.intensities.sum(0)
        moment[pixels] += np.sum(lines.intensities * lines.velocities, axis=0)
        total_variance[pixels] += lines.covariance.sum()
        pooled_snr[pixels] = np.maximum(pooled_snr[pixels], lines.pooled_snr)
    snr = total / np.maximum(fit.noise.sigma * np.sqrt(total_variance.clip(0)), 1e-300)
    total[np.maximum(snr, pooled_snr) <= fit.threshold] = np.nan
    centroids = moment / total
    for lines, pixels in parts:
        jacobian = (lines.velocities - centroids[pixels]) * (fit.noise.sigma / total)[pixels]
        variances[pixels] += np.einsum("ki,kj,ji->i", jacobian, lines.covariance, jacobian)
        variances[pixels] += np.sum(lines.variances * (lines.intensities / total[pixels]) ** 2, 0)
    return centroids, snr, np.sqrt(variances)


def make_centroid_map(fit: CubeFit, factors: list[int]) -> Projection:
    """Return the map of the intensity-weighted centroid of the factor indices ``factors``.

    It is in the unit of the spectral axis, and NaN where neither the pixel's S/N nor the pooled S/N
    exceeds ``fit.threshold``.
    """
    return make_map(fit, _compute_centroids(fit, factors)[0], fit.grid.axis_unit)


@lock_warning_filters()
def fit_velocity_gradient(fit: CubeFit, factors: list[int], distance: Any) -> VelocityGradient:
    """Fit a plane to the centroid map of ``factors``, by weighted least squares.

    ``distance`` is a length, which gives the gradient per parsec too, or None.
    """
    if distance is not None and not (
        isinstance(distance, u.Quantity) and distance.unit.is_equivalent(u.pc) and distance > 0
    ):
        raise ValueError(f"distance must be a positive length, as in 300 * u.pc; got {distance!r}.")
    centroids, snr, errors = fit.mask.embed(np.stack(_compute_centroids(fit, factors)))
    if len(factors) == 1 and np.nanmax(errors, initial=0) < 1e-9 * np.ptp(fit.grid.axis):
        raise ValueError("One plain factor has no gradient. Give two or more, or use doppler=True.")
    pixels = np.argwhere(np.isfinite(centroids))
    if len(pixels) < MIN_GRADIENT_PIXELS or np.linalg.matrix_rank(pixels - pixels[0]) < 2:
        raise ValueError(
            f"factors={factors} are detected in {len(pixels)} pixels, but a gradient needs at "
            f"least {MIN_GRADIENT_PIXELS} that are not collinear. Give more factors."
        )
    plane = fit_plane(centroids, snr, errors, fit.noise.correlation)
    # The centre, and the points one pixel from it in x and in y, give the Jacobian of the WCS.
    x, y = (plane.centre + np.array([[0, 0], [1, 0], [0, 1]])).T
    points = fit.grid.celestial.pixel_to_world(x, y)
    offsets = points[0].spherical_offsets_to(points[1:])
    to_sky = np.linalg.inv(np.stack([offset.to_value(u.arcmin) for offset in offsets], axis=1))
    gradient = fit.grid.spectral.velocity_sign * to_sky @ plane.coefficients[1:]  # (east, north)
    covariance = to_sky @ plane.covariance[1:, 1:] @ to_sky.T
    # The nominal sigma of a noise-free cube is only a weight, and gives no error.
    plane_noise = plane.noise_covariance * (fit.noise.method != NOISE_FREE_METHOD)
    noise_covariance = to_sky @ plane_noise[1:, 1:] @ to_sky.T
    magnitude = np.hypot(*gradient)
    direction = gradient / magnitude
    normal = np.array([direction[1], -direction[0]])
    unit = fit.grid.axis_unit
    error = np.sqrt(direction @ covariance @ direction)
    noise_error = np.sqrt(direction @ noise_covariance @ direction)
    angle_error = min(np.sqrt(normal @ noise_covariance @ normal) / magnitude, np.pi)
    per_parsec = None if distance is None else unit / (distance * u.arcmin.to(u.rad)).to(u.pc)
    return VelocityGradient(
        magnitude=magnitude * unit / u.arcmin,
        magnitude_error=error * unit / u.arcmin,
        noise_error=noise_error * unit / u.arcmin,
        departure_error=np.sqrt(max(error**2 - noise_error**2, 0)) * unit / u.arcmin,
        physical=None if per_parsec is None else magnitude * per_parsec,
        physical_error=None if per_parsec is None else error * per_parsec,
        position_angle=np.degrees(np.arctan2(*gradient)) % 360 * u.deg,
        position_angle_error=np.degrees(angle_error) * u.deg,
        centre=points[0],
        velocity=plane.coefficients[0] * unit,
        velocity_error=np.sqrt(plane_noise[0, 0]) * unit,
        scatter=plane.scatter * unit,
    )


@serial_blas
def run_gradient_test(fit: CubeFit) -> GradientTest:
    """Test whether fewer Doppler components explain the factors of the plain fit ``fit``."""
    require_plain_fit(fit, "The gradient test", "it already has velocity fields. Test a plain fit")
    dataset = load_dataset(fit, "The gradient test")
    if not is_above_noise(fit).any():
        raise NoSignalError("There is no significant factor to test. See scan_ranks(cube).")
    line_list = resolve_line_options(fit.grid, None, None, True).line_list
    comparison = compare_with_doppler(dataset, fit.segments[0], line_list)
    labels = comparison.labels
    groups = sorted(tuple(np.flatnonzero(labels == label).tolist()) for label in set(labels))
    table = build_table(dict(zip(ComparisonRow._fields, zip(*comparison.rows))), fit.grid)
    for name in table.colnames[2:]:
        table[name].info.format = ".0f"
    return GradientTest(comparison.component_count, tuple(groups), table)

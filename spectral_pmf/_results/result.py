"""The result of a fit, whose methods delegate to the products, figures and files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

from astropy import units as u
from astropy.table import QTable
from spectral_cube.lower_dimensional_structures import OneDSpectrum, Projection
lazy from matplotlib.figure import Figure

from .._io.noise_model import NoiseModel
from .._products import apertures, catalog, kinematics, masks, notes, printout, pv_slices
from .._products.cube_fit import CubeFit
from .._products.cubes import make_baseline_cube, make_model_cube, make_residual_cube
from .._products.denoised import make_denoised_cube
from .._products.factors import (
    build_factor_table,
    make_denoised_maps,
    make_intensity_maps,
    make_map,
    make_spectra,
    make_weight_maps,
)
from .._products.formatting import as_html, as_text
from .._products.residuals import find_outliers
from .._products.sources import get_source_factors
from .._products.statistics import (
    compute_recovered_fraction,
    compute_reduced_chi2,
    compute_total_flux,
)
from .._solver.loop import MAX_ITER
from .._typing import Array
from .._validation import as_number, parse_factor_indices
from . import files, projection, refitting, uncertainty
lazy from .._plotting import residuals
lazy from .._plotting.factors import PlotOptions
lazy from .._plotting.sources import plot_fit
lazy from ..constraints import Constraint
lazy from .doppler_result import DopplerResult


@dataclass(frozen=True, eq=False, repr=False)
class PMFResult:
    """The line profiles of a cube, and a map of the weight of each.

    Made by `~spectral_pmf.pmf`. Factors are numbered in order of increasing velocity, and the
    model is the sum of ``spectra[k]`` times ``maps[k]``. No method changes the fit: those that
    alter it return a new result.

    Examples
    --------
    >>> result = spectral_pmf.simulate.blend().cube.pmf(3)
    >>> result.rank, result.spectra[0].shape, result.maps[0].shape
    (3, (128,), (64, 64))
    """

    _fit: CubeFit
    _estimates: dict[str, Any] = field(default_factory=dict)  # cached errors and rotation range

    @property
    def rank(self) -> int:
        """The number of factors."""
        return self._fit.rank

    @property
    def spectra(self) -> Sequence[OneDSpectrum]:
        """The profile of each factor, scaled to the pixel where its weight is largest.

        In a Doppler fit the profile has its mean velocity and width, and includes all ``lines``.
        """
        return make_spectra(self._fit, self._fit.spectra)

    @property
    def maps(self) -> Sequence[Projection]:
        """Each factor's weights, from zero to one; NaN where there are no data."""
        return make_weight_maps(self._fit)

    @property
    def intensity_maps(self) -> Sequence[Projection]:
        """Each factor's integrated intensity.

        Like a moment 0 it is unbiased, so noise can make it negative. Its sum is the flux in
        `table`, after division by the beam's area in pixels for a cube in Jy/beam.
        """
        return make_intensity_maps(self._fit)

    @property
    def denoised_maps(self) -> Sequence[Projection]:
        """`intensity_maps`, denoised by adaptive spatial smoothing.

        The sum of each map is unchanged. Faint emission is smoothed and bright detail is preserved,
        so the noise is lower but no longer independent from pixel to pixel.
        """
        return make_denoised_maps(self._fit)

    @property
    def table(self) -> QTable:
        """A row for each factor: velocity, peak_velocity, fwhm, flux, flux_fraction, flux_error.

        The velocity is the centroid of the line that contains the profile's peak, and the FWHM is
        measured between the half maxima on either side of that peak. The flux is summed over the
        pixels. All are free of the bias that the non-negativity constraint causes in ``spectra``
        and ``maps`` in faint data.

        In a Doppler fit, ``source`` is the component's row in `sources`, and ``distinct`` is
        whether the data distinguish it from the other components of that source.
        """
        return build_factor_table(self._fit)

    @property
    def total_flux(self) -> u.Quantity:
        """The sum of the table's fluxes."""
        return compute_total_flux(self._fit)[0] * self._fit.grid.flux_unit

    @property
    def total_flux_error(self) -> u.Quantity:
        """The error of `total_flux`, in which any exchange of flux between factors cancels."""
        return compute_total_flux(self._fit)[1] * self._fit.grid.flux_unit

    @property
    def flux_recovered(self) -> float:
        """The fraction of the flux in `signal_mask` that `table` contains; NaN without any flux."""
        return compute_recovered_fraction(self._fit)

    @property
    def notes(self) -> list[str]:
        """The limitations of this fit, as sentences. They are printed below the table."""
        return notes.collect_notes(self._fit)

    @property
    def chi2(self) -> float:
        """The sum of the squares of the residuals divided by their errors."""
        return self._fit.chi2

    @property
    def reduced_chi2(self) -> float:
        """`chi2` divided by its expectation for such a fit of noise; NaN if that is zero."""
        return compute_reduced_chi2(self._fit)

    @property
    def chi2_map(self) -> Projection:
        """The contribution of each pixel to `chi2`."""
        return make_map(self._fit, self._fit.pixel_chi2, u.one)

    @property
    def chi2_cost(self) -> float:
        """The increase of `chi2` since the original fit, due to rotations and constraints."""
        return self._fit.chi2_cost

    @property
    def converged(self) -> bool:
        """Whether the fit converged within ``max_iter`` iterations."""
        return self._fit.converged

    @property
    def noise(self) -> NoiseModel:
        """The noise model that weighted the fit."""
        return NoiseModel(self._fit.grid, self._fit.noise)

    @property
    def doppler(self) -> bool:
        """Whether this is a Doppler fit, whose profiles shift from pixel to pixel."""
        return self._fit.is_doppler

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The constraints that the fit satisfies."""
        return self._fit.constraints

    def with_threshold(self, sigma: float) -> PMFResult:
        """Return this result with another signal-to-noise threshold for velocities and widths.

        Parameters
        ----------
        sigma : float
            The signal-to-noise ratio that a pixel's intensity must exceed. It is initially 4; use 0
            to show every pixel. In a Doppler fit, neighbouring pixels contribute within the
            smoothing length of the velocity field.

        Returns
        -------
        `~spectral_pmf.PMFResult`

        Examples
        --------
        >>> strict = result.with_threshold(10).centroid_map()
        """
        if not as_number(sigma) >= 0:
            raise ValueError(f"sigma must be a number, 0 or more; got {sigma!r}.")
        estimates = {
            name: replace(estimate, _fit=replace(estimate._fit, threshold=float(sigma)))
            for name, estimate in self._estimates.items()
        }
        return type(self)(replace(self._fit, threshold=float(sigma)), estimates)

    def integrated_spectrum(
        self, factors: int | Sequence[int] | None = None, region: Any = None
    ) -> OneDSpectrum:
        """Sum the unbiased model over the sky, without any baseline.

        Parameters
        ----------
        factors : int or list of int, optional
            The factors to add up. By default, all.
        region : region, list of regions or path-like, optional
            The aperture, as in `~spectral_pmf.pmf`. By default, the whole map.

        Returns
        -------
        `~spectral_cube.OneDSpectrum`
            Its integral is the flux of ``factors``, so it is in Jy for a cube in Jy/beam.
            ``meta["W50"]`` and ``meta["W20"]`` are its widths between the outermost crossings of
            50% and 20% of its peak, not corrected for the channels' width; NaN if the line is
            truncated by an end of the spectral axis.

        Examples
        --------
        >>> print(f"{result.integrated_spectrum(2).meta['W50']:.1f}")
        1.9 km / s
        """
        indices = parse_factor_indices(factors, self.rank)
        return apertures.make_integrated_spectrum(self._fit, indices, region)

    def table_in(self, region: Any) -> QTable:
        """Return `table` for the pixels whose centres lie in an aperture.

        In a Doppler fit, the velocities and widths are the flux-weighted means there.

        Parameters
        ----------
        region : region, list of regions or path-like
            As in `~spectral_pmf.pmf`.

        Returns
        -------
        `~astropy.table.QTable`

        Examples
        --------
        >>> from regions import CirclePixelRegion, PixCoord
        >>> len(result.table_in(CirclePixelRegion(PixCoord(30, 30), 10)))
        3
        """
        return build_factor_table(apertures.restrict_to_region(self._fit, region))

    def catalog(self) -> QTable:
        """List each factor in each pixel where it is detected; see `with_threshold`.

        Returns
        -------
        `~astropy.table.QTable`
            The pixel's ``x``, ``y`` and sky coordinates; the ``factor``; its ``intensity`` and
            ``intensity_error``, also for each entry of ``lines``; and its ``velocity`` and
            ``fwhm``. A Doppler fit has their errors too, once `errors` has been called. Its
            ``meta`` names the frames of the coordinates and of the velocities.

        Examples
        --------
        >>> result.catalog().colnames[:6]
        ['x', 'y', 'ra', 'dec', 'factor', 'intensity']
        """
        errors = self._estimates.get("noise")
        field_errors = [scatter.fields for scatter in errors._scatters] if errors else repeat({})
        return catalog.build_catalog(self._fit, field_errors)

    def signal_mask(self, source: int | None = None) -> Array:
        """Return the mask of the detected emission.

        The threshold follows from ``false_alarm_rate`` in `~spectral_pmf.pmf`.

        Parameters
        ----------
        source : int, optional
            Include only the source in this row of `sources`. By default, all.

        Returns
        -------
        `~numpy.ndarray`
            Booleans in the cube's shape, for ``cube.with_mask``.

        Examples
        --------
        >>> cube = spectral_pmf.simulate.blend().cube
        >>> cube.with_mask(result.signal_mask()).moment0().shape
        (64, 64)
        """
        indices = None if source is None else get_source_factors(self._fit, source)
        return masks.make_signal_mask(self._fit, indices)

    def model(self, factors: int | Sequence[int] | None = None, *, unbiased: bool = False) -> Any:
        """Return the model, as a cube that is computed when it is read.

        In a fit of absorption its lines are negative, as they are in the cube.

        Parameters
        ----------
        factors : int or list of int, optional
            The factors to add up. By default all of them, and any `baseline`.
        unbiased : bool
            Use the unbiased profiles and maps from which `table` is computed, so that the model
            sums to the table's flux. It then has no baseline, and noise can make it negative.

        Returns
        -------
        `~spectral_cube.DaskSpectralCube`

        Examples
        --------
        >>> result.model([0, 2]).moment0().unit
        Unit("K km / s")
        """
        indices = parse_factor_indices(factors, self.rank)
        with_baseline = factors is None and not unbiased
        return make_model_cube(self._fit, indices, unbiased, with_baseline=with_baseline)

    def denoised(self, source: int | None = None) -> Any:
        """Return the best estimate of the lines, as a cube that is computed when it is read.

        It is the model that corresponds to `denoised_maps`, plus the significant part of the
        residual. It has no baseline, and is blank outside the lines, so its moments need no mask.
        For fluxes and their errors use the tables.

        Parameters
        ----------
        source : int, optional
            Include only the source in this row of `sources`. By default, all.

        Returns
        -------
        `~spectral_cube.DaskSpectralCube`

        Examples
        --------
        >>> result.denoised().moment1().shape
        (64, 64)
        """
        indices = None if source is None else get_source_factors(self._fit, source)
        return make_denoised_cube(self._fit, indices)

    def baseline(self) -> Any:
        """Return the baseline or continuum, as a cube that is computed when it is read.

        It is zero if the fit has none. The table, the spectra and the maps exclude it.

        Returns
        -------
        `~spectral_cube.DaskSpectralCube`

        Examples
        --------
        >>> raised = spectral_pmf.simulate.blend().cube + 2 * u.K
        >>> print(f"{raised.pmf(3).baseline().mean():.1f}")
        2.0 K
        """
        return make_baseline_cube(self._fit)

    def residual(self) -> Any:
        """Return the data minus the model, as a cube that is computed when it is read.

        Returns
        -------
        `~spectral_cube.DaskSpectralCube`

        Examples
        --------
        >>> print(f"{result.residual().std():.2f}")
        0.25 K
        """
        return make_residual_cube(self._fit)

    def outliers(self) -> QTable:
        """List the voxels with residuals above 4 sigma, which ``robust=True`` downweights.

        Returns
        -------
        `~astropy.table.QTable`
            Their ``channel``, ``y`` and ``x``, and their ``residual`` in sigmas.

        Examples
        --------
        >>> result.outliers().colnames
        ['channel', 'y', 'x', 'residual']
        """
        return find_outliers(self._fit)

    def rotate(self, to: str | Array | None = None, *, fpeak: float | None = None) -> PMFResult:
        """Transform the factors into linear combinations that fit equally well, within the noise.

        Parameters
        ----------
        to : {"smooth", "gaussian"} or array-like
            The smoothest spectra; the most nearly Gaussian ones; or a matrix T, which transforms
            weights G and spectra F into ``G @ T`` and ``inv(T) @ F``. A matrix that violates
            non-negativity by more than the noise allows raises a ValueError.
        fpeak : float
            Instead of ``to``, reduce the overlap of the spectra (if positive) or of the maps (if
            negative). At plus or minus 1, chi2 may increase by as much as the noise allows.

        Returns
        -------
        `~spectral_pmf.PMFResult`
            Its `chi2_cost` includes the increase of chi2 due to the rotation.

        Examples
        --------
        >>> smooth = result.rotate("smooth")
        >>> smooth.chi2_cost < 0.01 * result.chi2
        True
        """
        return PMFResult(refitting.rotate_factors(self._fit, to, fpeak))

    def refit(
        self, constraints: Sequence[Constraint] = (), *, max_iter: int = MAX_ITER
    ) -> PMFResult:
        """Fit again from these factors, under constraints.

        Parameters
        ----------
        constraints : list
            From `spectral_pmf.constraints`. They replace any that this result has. Each factor
            keeps its index, unless the order of the velocities changes.
        max_iter : int
            The maximum number of iterations.

        Returns
        -------
        `~spectral_pmf.PMFResult`

        Examples
        --------
        >>> from spectral_pmf.constraints import SinglePeaked
        >>> len(result.refit(constraints=[SinglePeaked()]).constraints)
        1
        """
        return PMFResult(refitting.refit_factors(self._fit, constraints, max_iter))

    def project(self, cube: Any, **options: Any) -> PMFResult:
        """Fit maps of these spectra to another cube: another line, or a larger field.

        The spectra keep their shape, and are resampled to that cube's channels by velocity. A
        Doppler fit also keeps its velocity and width at each sky position, so only the sky that it
        covers is fitted. Its components use the ``lines`` of the other cube.

        Parameters
        ----------
        cube : spectral cube or path-like
            The other cube.
        **options
            ``noise``, ``line_free``, ``region``, ``rest_value``, ``baseline``, ``continuum``,
            ``absorption``, ``lines``, ``redshift``, ``memory``, ``client`` and ``progress``, as in
            `~spectral_pmf.pmf`. ``absorption`` and ``redshift`` are by default this fit's.

        Returns
        -------
        `~spectral_pmf.PMFResult`
            With the factors in this result's order.

        Examples
        --------
        >>> result.project(spectral_pmf.simulate.blend(seed=1).cube[20:100]).spectra[0].shape
        (80,)
        """
        return type(self)(projection.project_fit(self._fit, cube, **options))

    def rotation_range(self) -> uncertainty.RotationRange:
        """Find how far the factors can vary among all the solutions that the noise allows.

        The range is cached in this result, and `write` saves it.

        Returns
        -------
        `~spectral_pmf.RotationRange`

        Examples
        --------
        >>> table = result.rotation_range().table
        >>> bool(all(table["flux_fraction_max"] - table["flux_fraction_min"] < 0.1))
        True
        """
        if "range" not in self._estimates:
            self._estimates["range"] = uncertainty.find_rotation_range(self._fit)
        return self._estimates["range"]

    def errors(
        self,
        method: str = "noise",
        *,
        replicates: int | None = None,
        block_size: int | u.Quantity | None = None,
        seed: int | None = None,
    ) -> uncertainty.FactorErrors:
        """Estimate the errors of the table, the spectra and the maps.

        The latest estimate of each method is cached in this result, and `write` saves it. It is
        returned again unless an option that is given differs from it.

        Parameters
        ----------
        method : {"noise", "bootstrap"}
            How the factors would scatter if this field were observed again, with noise of the
            same level and correlation; or if it were another region of the same cloud, judged by
            resampling square blocks of the map.
        replicates : int, optional
            The number of fits: 100 by default, which gives errors accurate to 7%, and at most
            100,000.
        block_size : int or `~astropy.units.Quantity`, optional
            The side of the bootstrap's blocks, in pixels or as an angle. By default, a seventh of
            the map's side, and at least the size of the beam.
        seed : int, optional
            The seed of the random number generator; 0 by default.

        Returns
        -------
        `~spectral_pmf.FactorErrors`

        Examples
        --------
        >>> result.errors(replicates=20).table["velocity_error"].unit
        Unit("km / s")
        """
        options = replicates, block_size, seed, self._estimates.get(method)
        self._estimates[method] = uncertainty.estimate_errors(self._fit, method, *options)
        return self._estimates[method]

    def centroid_map(self, factors: int | Sequence[int] | None = None) -> Projection:
        """Map the central velocity of the model spectra.

        Parameters
        ----------
        factors : list of int, optional
            The factors to use, such as the two halves of a moving component. By default, all.

        Returns
        -------
        `~spectral_cube.Projection`
            NaN where their intensity is too weak; see `with_threshold`.

        Examples
        --------
        >>> result.centroid_map([1, 2]).unit
        Unit("km / s")
        """
        return kinematics.make_centroid_map(self._fit, parse_factor_indices(factors, self.rank))

    def velocity_gradient(
        self, factors: int | Sequence[int] | None = None, *, distance: u.Quantity | None = None
    ) -> kinematics.VelocityGradient:
        """Fit a plane to `centroid_map`.

        Parameters
        ----------
        factors : list of int, optional
            As in `centroid_map`.
        distance : `~astropy.units.Quantity`, optional
            The distance to the source, for a gradient in km/s/pc.

        Returns
        -------
        `~spectral_pmf.VelocityGradient`

        Examples
        --------
        >>> result.velocity_gradient([1, 2]).magnitude.unit
        Unit("km / (arcmin s)")
        """
        indices = parse_factor_indices(factors, self.rank)
        return kinematics.fit_velocity_gradient(self._fit, indices, distance)

    def gradient_test(self) -> kinematics.GradientTest:
        """Test whether the factors are separate components, or fewer with velocity gradients.

        Returns
        -------
        `~spectral_pmf.GradientTest`

        Examples
        --------
        >>> test = spectral_pmf.simulate.thumbprint().cube.pmf(4).gradient_test()
        >>> test.components, test.groups
        (3, ((0,), (1, 2), (3,)))
        """
        return kinematics.run_gradient_test(self._fit)

    def plot(
        self,
        style: str = "image",
        *,
        source: int | None = None,
        factors: int | Sequence[int] | None = None,
        quantity: str | None = None,
        velocity_range: Any = None,
        crop: Any = True,
        title: str | None = None,
        figure: Figure | None = None,
    ) -> Figure:
        """Draw the profiles in one frame, and a map of each.

        For a Doppler fit, the figure first shows the sources: their integrated spectra over that of
        the data, and their outlines beside the moments of the brightest source in each pixel. Up to
        six components then have a row each, of intensity, velocity and width.

        Parameters
        ----------
        style : {"image", "dots"}
            ``"dots"`` draws weights as Juvela et al. (1996) do, as diameters.
        source : int, optional
            Draw only this row of `sources`: its moments, and its distinct components.
        factors : int or list of int, optional
            The factors to draw. By default, all.
        quantity : str, optional
            What the maps show: ``"intensity"``, ``"denoised"``, ``"weight"``, or the name of an
            entry of ``lines``. By default the intensity, or the weight for dots.
        velocity_range : pair of `~astropy.units.Quantity`, optional
            The limits of the spectral axis. By default, the range that contains the lines.
        crop : bool, region or pair of slices
            The part of the map: the detected source, by default; all of it, with False; the box
            around a region; or slices of rows and of columns.
        title : str, optional
            By default, the header's ``OBJECT``, if that is a name.
        figure : `~matplotlib.figure.Figure`, optional
            An empty figure or subfigure to draw in.

        Returns
        -------
        `~matplotlib.figure.Figure`

        Examples
        --------
        >>> figure = result.plot(factors=[0, 2], velocity_range=[-6, 6] * u.km / u.s, title="Blend")
        """
        if style not in ("image", "dots"):
            raise ValueError(f"style must be 'image' or 'dots'; got {style!r}.")
        if source is not None and factors is not None:
            raise ValueError("Give either source or factors; not both.")
        quantity = quantity or ("weight" if style == "dots" else "intensity")
        title = self._fit.grid.title if title is None else title
        options = PlotOptions(quantity, velocity_range, crop, title, figure)
        indices = None if factors is None else parse_factor_indices(factors, self.rank)
        return plot_fit(self._fit, style == "dots", source, indices, options)

    def plot_pv(
        self,
        start: Any,
        end: Any,
        *,
        width: Any = None,
        velocity_range: Any = None,
        title: str | None = None,
    ) -> Figure:
        """Draw position-velocity slices of the baseline-subtracted data, model and residual.

        Parameters
        ----------
        start, end : `~astropy.coordinates.SkyCoord` or pair of float
            The ends of the path: sky positions, or pixels (x, y) counted from zero.
        width : float or `~astropy.units.Quantity`, optional
            Average across this many pixels, or this angle. By default, interpolate along the path.
        velocity_range, title
            As in `plot`.

        Returns
        -------
        `~matplotlib.figure.Figure`

        Examples
        --------
        >>> figure = result.plot_pv((5, 10), (58, 50), width=3)
        """
        slices = pv_slices.extract_pv_slices(self._fit, start, end, width)
        return residuals.plot_pv(self._fit.grid, slices, velocity_range, title)

    def plot_residuals(self) -> Figure:
        """Draw a map of chi2, and the residuals' histogram, rms spectrum and mean spectrum.

        Returns
        -------
        `~matplotlib.figure.Figure`

        Examples
        --------
        >>> figure = result.plot_residuals()
        """
        return residuals.plot_residuals(self._fit)

    def plot_pixel(self, x: Any, y: int | None = None) -> Figure:
        """Draw one pixel's spectrum, with its factors and its residual.

        Parameters
        ----------
        x : int or `~astropy.coordinates.SkyCoord`
            The column, counted from zero, or a position on the sky.
        y : int
            The row.

        Returns
        -------
        `~matplotlib.figure.Figure`

        Examples
        --------
        >>> figure = result.plot_pixel(x=20, y=31)
        """
        return residuals.plot_pixel(self._fit, x, y)

    def write(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Save everything but the cube to one FITS file.

        A write that fails leaves any existing file as it was, and a cube is never replaced.

        Parameters
        ----------
        path : path-like
            The file's name.
        overwrite : bool
            Whether to replace an existing file.

        Examples
        --------
        >>> result.write("fit.fits")
        """
        files.write_result_file(self._fit, self._estimates, path, overwrite)

    @classmethod
    def read(cls, path: str | os.PathLike, cube: Any = None) -> PMFResult:
        """Open a file made by `write`.

        Parameters
        ----------
        path : path-like
            The file's name.
        cube : spectral cube or path-like, optional
            The cube that was fitted. Residuals, rotations and new errors need it. Any other cube
            raises a ValueError.

        Returns
        -------
        `~spectral_pmf.PMFResult`
            A `~spectral_pmf.DopplerResult` if the file contains a Doppler fit.

        Examples
        --------
        >>> result.write("fit.fits")
        >>> spectral_pmf.PMFResult.read("fit.fits").chi2 == result.chi2
        True
        """
        fit, estimates = files.read_result_file(path, cube)
        return (DopplerResult if fit.is_doppler else PMFResult)(fit, estimates)

    def __getattr__(self, name: str) -> Any:
        """Explain the AttributeError if ``name`` is an attribute of Doppler results only."""
        if hasattr(DopplerResult, name) and not hasattr(type(self), name):
            raise AttributeError(
                f"Only a Doppler fit has {name}. Use table, intensity_maps and centroid_map(), or "
                "fit with doppler=True."
            )
        return object.__getattribute__(self, name)  # raises the original AttributeError

    def __repr__(self) -> str:
        return as_text(
            printout.format_heading(self._fit), *printout.format_tables(self._fit), notes=self.notes
        )

    def _repr_html_(self) -> str:
        """Return the summary as HTML, for notebooks."""
        return as_html(
            printout.format_heading(self._fit), *printout.format_tables(self._fit), notes=self.notes
        )

    def __reduce__(self) -> tuple:
        """Pickle without the cube, which would embed its data and is often not picklable."""
        return type(self), (replace(self._fit, observation=None), self._estimates)

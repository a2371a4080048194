"""The result of a Doppler fit."""

from collections.abc import Sequence

from astropy.table import QTable

from .._io.fits_writing import Projection
from .._measure.fields import measure_fields
from .._products import field_maps, lines, sources
from .result import PMFResult

# The attributes that apply only to a plain fit.
PLAIN_ONLY_NAMES = {"rotate", "refit", "rotation_range", "gradient_test", "chi2_cost"}
# The attributes that apply only to a fit with a line list.
LINE_LIST_NAMES = {"line_maps", "line_table", "group_table", "line_ratio"}


class DopplerResult(PMFResult):
    """The result of ``cube.pmf(doppler=True)``: components with velocity and width fields.

    It has the tables, maps, cubes and figures of `PMFResult`, and adds those below. Rotations,
    `~PMFResult.refit` and `~PMFResult.gradient_test` apply only to a plain fit.

    Examples
    --------
    >>> moving = spectral_pmf.simulate.line_scene("smooth", 10).cube.pmf(doppler=True)
    >>> len(moving.sources), moving.velocity_maps[0].unit
    (1, Unit("km / s"))
    """

    @property
    def sources(self) -> QTable:
        """A row for each separate object of a Doppler fit, which is the sum of its components.

        It has the centroid, as ``x`` and ``y`` and on the sky; the ``size``, which is the FWHM of
        a round Gaussian with the same second moment; the mean ``velocity``; the widths ``w50``
        and ``w20`` of one line, summed over the sky; and the ``flux``. Each has its error.
        """
        return sources.build_source_table(self._fit)

    @property
    def velocity_maps(self) -> Sequence[Projection]:
        """The centroid velocity of each component; NaN where it is too faint to be measured."""
        return self._make_field_maps("velocity")

    @property
    def width_maps(self) -> Sequence[Projection]:
        """The FWHM of each component; NaN where `velocity_maps` are NaN."""
        return self._make_field_maps("width")

    @property
    def opacity_maps(self) -> Sequence[Projection]:
        """Each component's optical depth, where it is detected: the sum of its lines' peaks."""
        return self._make_field_maps("opacity")

    @property
    def excitation_maps(self) -> Sequence[Projection]:
        """Each component's excitation temperature, where its optical depth exceeds one.

        It assumes a cube in K, gas that fills the beam, and a background of 2.73 K.
        """
        return self._make_field_maps("excitation")

    @property
    def line_maps(self) -> dict[str, Sequence[Projection]]:
        """For each entry of ``lines``, each factor's integrated intensity.

        An entry of several lines has their sum. The sum of the entries is `intensity_maps`.
        """
        return lines.make_line_intensity_maps(self._fit)

    @property
    def line_table(self) -> QTable:
        """A row for each factor and entry of ``lines``: factor, line, flux, flux_error.

        Where there is a continuum, ``equivalent_width`` is the flux divided by the continuum around
        the line, in the source's pixels and in the observed frame. It has an ``_error`` too.
        """
        return lines.build_line_table(self._fit)

    @property
    def group_table(self) -> QTable:
        """A row for each factor and group of a multiplet: factor, line, offset, share, thin_share.

        ``share`` is the group's fitted fraction of the flux of its entry, and ``thin_share`` is the
        fraction for optically thin gas.
        """
        return lines.build_group_table(self._fit)

    def line_ratio(self, numerator: str, denominator: str) -> lines.LineRatio:
        """Divide one entry of ``lines`` by another, in total and in each pixel.

        Parameters
        ----------
        numerator, denominator : str
            The names of the two entries.

        Returns
        -------
        `~spectral_pmf.LineRatio`
        """
        return lines.compute_line_ratio(self._fit, numerator, denominator)

    def _make_field_maps(self, name: str) -> Sequence[Projection]:
        """Return the maps of the field ``name``; raise AttributeError if the fit lacks it."""
        return field_maps.require_field(field_maps.make_field_maps(self._fit), name)

    def __dir__(self) -> list[str]:
        """List only the attributes that apply to this fit, for tab completion."""
        fields = measure_fields(self._fit.segments[0])
        hidden = {f"{name}_maps" for name in ("opacity", "excitation") if name not in fields}
        hidden |= PLAIN_ONLY_NAMES | (set() if self._fit.term.line_names else LINE_LIST_NAMES)
        return [name for name in super().__dir__() if name not in hidden]

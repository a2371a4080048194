"""Rank selection: the singular values of a cube, and the comparison of fits of several ranks."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
from astropy.table import QTable, vstack
lazy from matplotlib.figure import Figure

from .._io.grid import Grid
from .._io.noise_model import NoiseModel
from .._measure.residual_structure import measure_residual_structure
from .._nmf.initialization import initialize_from_spectra
from .._nmf.optimize import optimize_nmf
from .._nmf.rank import RankEstimate
from .._nmf.singular_values import compute_noise_level, fit_scree_line
from .._observation import Observation
from .._pipeline.nmf import choose_rank, finalize_nmf
from .._preprocess.dataset import Dataset
from .._products.cube_fit import CubeFit, assemble_fit, sort_by_velocity
from .._products.factors import get_factor_columns
from .._products.tables import build_table
from .._runtime import serial_blas
from .._solver.options import FitOptions
from .._typing import Array
from .._validation import check_automatic_rank, check_rank, warn_unless_converged
from .result import PMFResult
lazy from .._plotting import scan

# By default, at most this many ranks are compared.
MAX_COMPARED_RANKS = 6
# A factor is new if the preceding rank reproduces less than this fraction of its sum of squares.
MIN_INHERITED_FRACTION = 0.5


class RankScan:
    """The number of factors that a cube supports. Made by `~spectral_pmf.scan_ranks`.

    ``scan[4]`` is the `~spectral_pmf.PMFResult` of rank 4. Each fit is computed on first access and
    then cached. Its starts include the cached fit of the nearest rank.

    Examples
    --------
    >>> scan = spectral_pmf.scan_ranks(spectral_pmf.simulate.thumbprint().cube)
    >>> scan.rank, scan.above_line, scan[3].rank
    (4, 4, 3)
    """

    __iter__ = None  # Iteration through __getitem__ would fit every possible rank.

    def __init__(
        self,
        estimate: RankEstimate,
        observation: Observation,
        grid: Grid,
        dataset: Dataset,
        options: FitOptions,
    ) -> None:
        self._estimate = estimate
        self._spectrum = estimate.spectrum
        self._observation = observation
        self._grid = grid
        self._dataset = dataset
        self._options = options
        self._results: dict[int, PMFResult] = {}

    @cached_property
    def rank(self) -> int:
        """The recommended rank, which may be 0.

        It is the number of singular values above `threshold`, increased if that many factors would
        not recover the detected flux.
        """
        with serial_blas:
            return choose_rank(self._dataset, self._estimate, self._options)[0]

    @property
    def singular_values(self) -> Array:
        """The singular values of data / noise, largest first; only 40 for very many channels."""
        return self._spectrum.values.copy()

    @property
    def noise_level(self) -> float:
        """The largest singular value that noise like this cube's would reach."""
        return self._spectrum.level.edge

    @property
    def threshold(self) -> float:
        """The level that a singular value must exceed to count as a factor."""
        return self._spectrum.threshold

    @property
    def line(self) -> Array:
        """The sloping line of Juvela et al. (1996), at the first singular values."""
        return fit_scree_line(self._spectrum)[0]

    @property
    def above_line(self) -> int:
        """The number of singular values that exceed `line`."""
        return fit_scree_line(self._spectrum)[1]

    @property
    def noise(self) -> NoiseModel:
        """The noise model that weights the data."""
        return NoiseModel(self._grid, self._dataset.noise)

    @property
    def table(self) -> QTable:
        """`compare` for the ranks around the recommended one, which it fits."""
        return self.compare()

    def __getitem__(self, rank: int) -> PMFResult:
        """Return the result of ``rank``, which is fitted on first access."""
        dataset = self._dataset
        rank = check_rank(rank, *dataset.noise.shape)
        if rank not in self._results:
            with serial_blas:
                starts = []
                if self._results:
                    nearest = min(self._results, key=lambda other: (abs(other - rank), other))
                    spectra = self._results[nearest]._fit.spectra
                    starts.append(initialize_from_spectra(dataset.sample_block, spectra, rank))
                dataset = self._estimate.select_training_pixels(dataset, rank)
                segment = finalize_nmf(*optimize_nmf(dataset, rank, self._options, starts))
                fit = assemble_fit([segment], None, dataset, self._grid, self._observation)
            warn_unless_converged(segment.converged, segment.iterations)
            self._results[rank] = PMFResult(sort_by_velocity(fit))
        return self._results[rank]

    def compare(self, ranks: Iterable[int] | None = None) -> QTable:
        """Fit several ranks, and tabulate the residual statistics of each.

        Parameters
        ----------
        ranks : list of int, optional
            By default, up to six that end one above the recommended rank.

        Returns
        -------
        `~astropy.table.QTable`
            ``rank``, ``chi2``, ``reduced_chi2``, and ``structure``: the largest singular value
            of the residuals divided by `noise_level`, which is near 1 if the residuals are pure
            noise.

        Examples
        --------
        >>> scan.compare([3, 4])["rank"].tolist()
        [3, 4]
        """
        results = [self[rank] for rank in self._parse_ranks(ranks)]
        structures = []
        with serial_blas:
            for result in results:
                dataset = replace(result._fit.dataset, reader=self._dataset.reader)
                structures.append(measure_residual_structure(dataset, result._fit.segments))
        names = "rank", "chi2", "reduced_chi2"
        columns: dict = {name: [getattr(result, name) for result in results] for name in names}
        columns["structure"] = np.array(structures) / compute_noise_level(self._dataset.noise).edge
        table = build_table(columns, self._grid)
        table["chi2"].info.format = ".1f"
        return table

    def lineage(self, ranks: Iterable[int] | None = None) -> QTable:
        """Match the factors of each rank to those of the preceding rank.

        Parameters
        ----------
        ranks : list of int, optional
            As in `compare`.

        Returns
        -------
        `~astropy.table.QTable`
            A row for each factor of each rank: its ``velocity`` and ``flux_fraction``, its
            ``parent`` in the rank before (-1 for none), and its ``change``: "stays", "splits"
            if it shares its parent with another, or "new".

        Examples
        --------
        >>> scan.lineage([3, 4])["change"][3:].tolist()
        ['stays', 'splits', 'splits', 'stays']
        """
        tables = []
        previous = None
        for rank in self._parse_ranks(ranks):
            fit = self[rank]._fit
            parents = np.full(rank, -1) if previous is None else _find_parents(previous, fit)
            has_sibling = np.sum(parents[:, None] == parents, axis=1) > 1
            columns = get_factor_columns(fit)
            table = {
                "rank": np.full(rank, rank),
                "factor": np.arange(rank),
                **{name: columns[name] for name in ("velocity", "flux_fraction")},
                "parent": parents,
                "change": np.where(parents < 0, "new", np.where(has_sibling, "splits", "stays")),
            }
            tables.append(build_table(table, self._grid))
            previous = fit
        return vstack(tables)

    def plot(self, ranks: Iterable[int] | None = None) -> Figure:
        """Draw the singular values with the line and the noise level, and each rank's profiles.

        A profile keeps its colour from rank to rank.

        Parameters
        ----------
        ranks : list of int, optional
            As in `compare`. An empty list draws the singular values alone, with no fit.

        Returns
        -------
        `~matplotlib.figure.Figure`

        Examples
        --------
        >>> figure = scan.plot([3, 4])
        """
        ranks = self._parse_ranks(None) if ranks is None else sorted(set(ranks))
        fits = [self[rank]._fit for rank in ranks]
        lineage = self.lineage(ranks) if ranks else None
        return scan.plot_scan(self._grid, self._spectrum, fits, lineage)

    def _parse_ranks(self, ranks: Iterable[int] | None) -> list[int]:
        """Return ``ranks`` sorted and unique, or if it is None the default of `compare`."""
        if ranks is None:
            max_rank = min(check_automatic_rank(self.rank) + 1, *self._dataset.noise.shape)
            return list(range(max(1, max_rank - MAX_COMPARED_RANKS + 1), max_rank + 1))
        if not (ranks := sorted(set(ranks))):
            raise ValueError("ranks is empty. Give at least one rank, as in range(2, 6).")
        return ranks

    def __repr__(self) -> str:
        values = self._spectrum.values[: self.rank + 3]
        remark = "" if self.rank else " (nothing stands above the noise)"
        if self.rank > self._spectrum.significant_count:
            remark = " (increased to recover the detected emission)"
        return (
            f"Recommended rank: {self.rank}{remark}\n"
            f"Singular values: {', '.join(f'{value:.4g}' for value in values)}, ...\n"
            f"Noise would reach {self.noise_level:.4g}; a factor must pass {self.threshold:.4g}.\n"
            f"{self.above_line} stand above the sloping line."
        )


def _find_parents(previous: CubeFit, current: CubeFit) -> Array:
    """Return the index of the factor of ``previous`` that best matches each factor of ``current``.

    The match is the inner product of the noise-weighted models of two factors. The index is -1 for
    a factor that ``previous`` does not reproduce.
    """
    noise = previous.noise
    spectra = [fit.spectra * noise.channel_scale for fit in (previous, current)]
    maps = [fit.segments[0].amplitudes / noise.sigma for fit in (previous, current)]
    overlaps = (spectra[0] @ spectra[1].T) * (maps[0] @ maps[1].T)
    squared_norms = (spectra[1] ** 2).sum(1) * (maps[1] ** 2).sum(1)
    has_parent = overlaps.sum(0) > MIN_INHERITED_FRACTION * squared_norms
    return np.where(has_parent, overlaps.argmax(0), -1)

"""Selection of the number of components of each segment, and comparison with an NMF fit."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._nmf.model import NMFModel
from .._solver.amplitudes import solve_amplitudes
from .._solver.terms import Model
from .._typing import Array
from .initialization import MultiStartInitializer, Trial

# A component that is the best of many starts gains up to this many times more chi2 from noise than
# its parameters would at a fixed position.
SEARCH_INFLATION = 1.7
# Beyond that, it must gain this many standard deviations of the chi2 that is gained by chance.
MIN_GAIN_SIGMA = 5.0
# A start that has not gained this fraction of the threshold in its first steps will not reach it.
MIN_START_GAIN_FRACTION = 0.3
# No smooth model fits a real source to better than this fraction of its chi2, so a smaller gain
# only refines a shape. The fluxes and the denoised cube include the residual.
MIN_GAIN_FRACTION = 0.001


@dataclass(eq=False)
class ForwardSelection:
    """The best models of one segment, fitted on demand with one more component at a time."""

    initializer: MultiStartInitializer
    trials: list[Trial] = field(default_factory=list)  #: the best with 1, 2, ... components
    rank: int = 0  #: the number of accepted components
    starts: list[Trial] = field(default_factory=list)  #: briefly fitted, for the next of ``trials``

    @property
    def best(self) -> Trial:
        """The model with the accepted number of components."""
        return self.trials[self.rank - 1]

    def score_next(self) -> float:
        """Return the next component's chi2 gain over its threshold; above 1 is significant."""
        if self.rank == len(self.initializer.binned.noise.valid_channels):
            return -np.inf
        if len(self.trials) == self.rank:
            gain, threshold = self._compute_gain(self._fit_starts()[0], inflation=1)
            if self.rank and gain < MIN_START_GAIN_FRACTION * threshold:
                return gain / threshold
        gain, threshold = self._compute_gain(self._fit_next(), SEARCH_INFLATION)
        return gain / threshold

    def add_component(self) -> None:
        """Accept one more component."""
        self._fit_next()
        self.rank += 1

    def _fit_starts(self) -> list[Trial]:
        """Return the starts with ``rank + 1`` components, the best first; they are cached."""
        self.starts = self.starts or self.initializer.fit_starts(self.best if self.rank else None)
        return self.starts

    def _fit_next(self) -> Trial:
        """Return the best model with ``rank + 1`` components; it is cached."""
        if len(self.trials) == self.rank:
            self.trials.append(self.initializer.fit_finalists(self._fit_starts()))
            self.starts = []
        return self.trials[self.rank]

    def _compute_gain(self, trial: Trial, inflation: float) -> tuple[float, float]:
        """Compare ``trial`` with the accepted model.

        Returns
        -------
        gain : float
            The decrease of chi2, less ``inflation`` times the decrease that is expected from noise.
        threshold : float
            The gain above which ``trial`` is significantly better.
        """
        null_chi2 = self.initializer.binned.block.sum_of_squares
        chi2, noise_chi2 = (self.best.chi2, self.best.noise_chi2) if self.rank else (null_chi2, 0)
        gain = chi2 - trial.chi2 - inflation * trial.reduced_chi2 * (trial.noise_chi2 - noise_chi2)
        noise_threshold = MIN_GAIN_SIGMA * trial.reduced_chi2 * self.initializer.chi2_scatter
        return gain, max(noise_threshold, MIN_GAIN_FRACTION * (null_chi2 - trial.chi2))


def select_ranks(selections: list[ForwardSelection]) -> None:
    """Add one component to each of ``selections``, and more while they are significant."""
    for selection in selections:
        while not selection.rank or selection.score_next() > 1:
            selection.add_component()


def allocate_components(selections: list[ForwardSelection], max_rank: int) -> None:
    """Distribute at most ``max_rank`` significant components among ``selections``.

    The first segment always gets one. The others get one each in order, if it is significant, and
    the remainder go to wherever they are most significant.
    """
    selections[0].add_component()
    significant = (selection for selection in selections[1:] if selection.score_next() > 1)
    for selection in islice(significant, max_rank - 1):
        selection.add_component()
    for _ in range(max_rank - count_components(selections)):
        selection = max(selections, key=ForwardSelection.score_next)
        if not selection.score_next() > 1:
            break
        selection.add_component()


def allocate_exact_rank(selections: list[ForwardSelection], rank: int) -> None:
    """Distribute exactly ``rank`` components among ``selections``.

    Insignificant components go to faint segments that have none before they split a fitted line.
    """
    allocate_components(selections, rank)
    while count_components(selections) < rank:
        max(selections, key=lambda item: (not item.rank, item.score_next())).add_component()


def count_components(selections: list[ForwardSelection]) -> int:
    """Return the total number of accepted components in ``selections``."""
    return sum(selection.rank for selection in selections)


class ComparisonRow(NamedTuple):
    """The statistics of one compared fit. The field names are the columns of a public table."""

    rank: int
    doppler: bool
    chi2: float
    parameters: float  #: effective number, scaled by the noise's correlation
    score: float  #: Akaike's information criterion


class Comparison(NamedTuple):
    """The comparison of an NMF fit with a Doppler fit of the same data."""

    component_count: int  #: of the Doppler fit
    labels: Array  #: the Doppler component to which each NMF factor belongs
    rows: list[ComparisonRow]  #: for the NMF fit, then for the Doppler fit


def compare_with_nmf(
    selections: list[ForwardSelection], channel_slices: list[slice], spectra: Array
) -> Comparison:
    """Count the Doppler components in an NMF fit, and assign each of its factors to one of them.

    ``selections`` and ``channel_slices`` have one item for each segment. ``spectra`` holds the
    (rank, channels) profiles of the NMF fit, whose amplitudes are refitted on the binned data.
    """
    rank = len(spectra)
    allocate_components(selections, rank)
    count = count_components(selections)
    spectra = (spectra / spectra.max(1, keepdims=True).clip(1e-300)).astype(np.float32)
    nmf_totals, doppler_totals = np.zeros((2, 3))
    overlaps = []
    for selection, channels in (pair for pair in zip(selections, channel_slices) if pair[0].rank):
        block = selection.initializer.binned.block.with_cold_start()
        noise = selection.initializer.binned.noise
        nmf = NMFModel(spectra[:, channels])
        best = selection.best
        chi2 = solve_amplitudes(block, Model((nmf,)))
        G = block.get_warm_amplitudes(rank, cold=False)[0]
        dof = np.count_nonzero(G) + noise.correlation.area * np.count_nonzero(nmf.spectra)
        noise_chi2 = noise.correlation.length * dof
        nmf_totals += chi2, noise_chi2, chi2 + 2 * best.reduced_chi2 * noise_chi2
        doppler_totals += best.chi2, best.noise_chi2, best.compute_aic(best.reduced_chi2)
        for one_hot in np.eye(best.model.rank, dtype=np.float32):
            amplitudes = best.amplitudes * best.model.expand_rows(one_hot)[:, None]
            values = best.model.predict(amplitudes, noise.channel_scale)
            overlaps.append(np.einsum("ki,ki->k", block.scale_spectra(nmf.spectra) @ values, G))
    rows = [ComparisonRow(rank, False, *nmf_totals), ComparisonRow(count, True, *doppler_totals)]
    labels = np.arange(rank) if count == rank else np.argmax(overlaps, axis=0)
    return Comparison(count, labels, rows)

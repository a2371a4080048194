"""The user's options for the optimization."""

from collections.abc import Callable
from typing import NamedTuple

from .._typing import Array
from .loop import MAX_ITER, ConvergenceCriterion
from .spectral_constraints import SpectralConstraints


class FitOptions(NamedTuple):
    """The options of a fit, validated and in units of channels."""

    robust: bool = False  #: whether to minimize the Huber loss instead of chi2
    seed: int | None = 0  #: seed of the random starts
    starts: int | None = None  #: number of starts; None continues until they agree
    max_iter: int = MAX_ITER
    tolerance: float | None = None  #: see `ConvergenceCriterion.tolerance`
    guess: Array | None = None  #: (rank,) initial peak channel of each factor
    #: Maps a rank to the constraints on the spectra and the mask of the allowed amplitudes.
    get_constraints: Callable[[int], tuple[SpectralConstraints, Array | None]] | None = None
    direction: int = 1  #: -1 if the factors are numbered from the last channel to the first

    @property
    def criterion(self) -> ConvergenceCriterion:
        """The convergence criterion that ``max_iter`` and ``tolerance`` define."""
        return ConvergenceCriterion(self.max_iter, self.tolerance)

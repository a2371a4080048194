"""The base class of the terms that hold the factors, `NMFModel` and `DopplerModel`."""

from abc import abstractmethod
from typing import Any, Self

import numpy as np

from .._blocks.chunks import MemoryRequirement
from .._typing import Array
from .terms import Term


class LineModel(Term):
    """The first term of every model, with one line profile per factor.

    A factor has one *row* of amplitudes for each of `line_names`, or a single row if there are no
    names. The rows of a factor are consecutive, and there are `size` rows in all.
    """

    @property
    def line_names(self) -> tuple[str, ...]:
        """The names of the transitions for which each factor has amplitudes; may be empty."""
        return ()

    @property
    def transition_names(self) -> tuple[str, ...]:
        """The `line_names` that have separate maps. A single name has none, being the factor."""
        return self.line_names if len(self.line_names) > 1 else ()

    @property
    def rank(self) -> int:
        """The number of factors."""
        return self.size // (len(self.line_names) or 1)

    def get_rows(self, indices: Any) -> Array:
        """Return the indices of the amplitude rows that belong to the factors ``indices``."""
        return np.arange(self.size).reshape(self.rank, -1)[indices].ravel()

    def expand_rows(self, values: Array) -> Array:
        """Repeat the (rank, ...) ``values`` for each row of a factor, to the shape (size, ...)."""
        return values if self.size == self.rank else values.repeat(self.size // self.rank, 0)

    def sum_rows(self, rows: Array) -> Array:
        """Sum the (size, n) array ``rows`` within each factor, to the shape (rank, n)."""
        return rows if self.size == self.rank else rows.reshape(self.rank, -1, rows.shape[1]).sum(1)

    def sum_row_pairs(self, matrix: Array) -> Array:
        """Sum the symmetric (size, size) ``matrix`` within each pair of factors."""
        return self.sum_rows(self.sum_rows(matrix).T)

    @staticmethod
    @abstractmethod
    def estimate_memory(rank: int, /) -> MemoryRequirement:
        """Return the memory that a fit of ``rank`` factors needs in addition to the data."""

    @abstractmethod
    def scale_profiles(self, scales: Array, /) -> Self:
        """Return the model with each profile multiplied by its element of ``scales``."""

    @abstractmethod
    def select_factors(self, indices: Array, /) -> Self:
        """Return the model with the factors ``indices``, in that order."""

    @abstractmethod
    def get_support(self) -> Array:
        """Return the mask of the channels in which any profile is non-zero in any pixel."""

    @abstractmethod
    def predict_sum(self, amplitudes: Array, /) -> Array:
        """Return the (channels,) sum of ``predict(amplitudes)`` over the pixels."""

    @abstractmethod
    def compute_areas(self) -> Array:
        """Return the sum of each profile over the channels."""

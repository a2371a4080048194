"""The interface between the solver and the models that it fits.

A `Model` is a sum of terms. Each `Term` is linear in its amplitudes, which differ from pixel to
pixel, and may have *shared parameters*, such as spectra, that are fitted to all pixels together.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from .._blocks.block import Block
from .._preprocess.noise.model import Noise
from .._typing import Array


class PixelFit(NamedTuple):
    """The data and amplitudes of one term in a block, after all amplitudes have been solved for."""

    block: Block  #: the data minus the other terms; with Huber weights in a robust fit
    amplitudes: Array  #: (size, pixels) amplitudes of this term
    chi2: Array  #: (pixels,) chi2 of the whole model
    pixel_weights: Array | None  #: (pixels,) see `Model.pixel_weights`


class Totals(NamedTuple):
    """The sums over pixels from one pass over the data. The totals of two blocks can be added."""

    sums: Any  #: the named tuple that `Term.accumulate_sums` returns
    chi2: float
    rounding_variance: float  #: variance of ``chi2`` due to floating-point rounding


class Passes(Protocol):
    """Passes over all blocks, each of which first updates the amplitudes.

    The ``term`` that is given to a method replaces the model's term that is being updated.
    """

    noise: Noise

    def sum(self, term: Term) -> Totals:
        """Return `Term.accumulate_sums` of ``term`` and chi2, summed over the blocks."""

    def gather(self, term: Term, function: Callable[[Any, PixelFit], tuple]) -> list[Array]:
        """Concatenate the per-pixel arrays that ``function(term, fit)`` returns for each block."""


class Term(ABC):
    """One additive part of a `Model`. It is immutable: an update returns a new term."""

    lower_bound = 0.0  #: lower bound of the amplitudes; minus infinity allows either sign
    needs_exact_amplitudes = False  #: whether a few sweeps from the warm start are insufficient
    is_penalised = False  #: whether the normal equations include terms other than those of chi2
    uses_momentum = True  #: whether the shared parameters may be extrapolated
    is_stationary = True  #: False while the term is still adapting its regularization
    field_dof = 0.0  #: effective number of parameters in its smooth fields

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of amplitudes per pixel."""

    @abstractmethod
    def build_equations(self, block: Block, /) -> tuple[Array, Array]:
        """Build the normal equations of the amplitudes in ``block``.

        Returns
        -------
        A : ndarray
            The packed normal matrices: one column per pixel, or one column that all pixels share.
        B : ndarray
            The (size, pixels) right-hand sides.
        """

    @abstractmethod
    def predict(self, amplitudes: Array, /, channel_scale: Array | float = 1.0) -> Array:
        """Return the (channels, pixels) values for ``amplitudes``, times ``channel_scale``."""

    @property
    def shared_spectra(self) -> Array:
        """The (size, channels) spectra that all pixels share. Every term but the first has them."""
        raise NotImplementedError

    def compute_cross_terms(self, block: Block, spectra: Array, /) -> Array:
        """Return the weighted inner products of this term's profiles with another's ``spectra``.

        ``spectra`` is (count, channels), and the result is (size, count, pixels).
        """
        columns = block.scale_spectra(spectra)[:, :, None]
        blocks = (block.with_values(np.broadcast_to(x, block.data.shape)) for x in columns)
        return np.stack([self.build_equations(uniform)[1] for uniform in blocks], axis=1)

    def predict_binned(self, amplitudes: Array, channel_scale: Array, binning: Any, /) -> Array:
        """Return the result of `predict`, times the sparse (pixels, bins) matrix ``binning``."""
        return (self.shared_spectra * channel_scale).T.astype(np.float32) @ (amplitudes @ binning)

    def select_pixels(self, pixels: slice | Array, /) -> Self:
        """Return the term with its per-pixel arrays indexed by ``pixels``."""
        return self

    def accumulate_sums(self, fit: PixelFit, /) -> Any:
        """Return the contribution of one block to the normal equations of the shared parameters."""
        return ()

    def run_fused_step(self, block: Block, cold: bool, /) -> Totals | None:
        """Update the amplitudes of ``block`` and return its totals in one kernel, if there is one.

        This is called only if the term is the whole model. None selects the general method.
        ``cold`` discards the block's stored amplitudes.
        """
        return None

    def update_parameters(self, passes: Passes, /) -> tuple[Self, Totals | None]:
        """Take one descent step in the shared parameters, reading the data through ``passes``.

        Returns
        -------
        term : Term
            The updated term.
        totals : Totals or None
            The sums of the last pass, with the updated chi2; None if there are no parameters.
        """
        return self, None

    def extrapolate(self, previous: Any, momentum: float, /) -> Self:
        """Return the term advanced by ``momentum`` times its difference from ``previous``."""
        return self


@dataclass(frozen=True, eq=False)
class Model:
    """A sum of terms, with the loss function and the pixel weights of its fit."""

    terms: tuple[Term, ...]
    robust: bool = False  #: whether to minimize the Huber loss instead of chi2
    #: (pixels,) weight of each pixel in the fit of the shared parameters; None means 1
    pixel_weights: Array | None = None

    @property
    def size(self) -> int:
        """The number of amplitudes per pixel, over all terms."""
        return sum(term.size for term in self.terms)

    @property
    def lower_bounds(self) -> Array:
        """The (size,) lower bounds of the amplitudes."""
        return np.array([term.lower_bound for term in self.terms for _ in range(term.size)], float)

    def iterate_terms(self) -> Iterator[tuple[Term, slice]]:
        """Yield each term, with the slice of its rows in the amplitudes."""
        start = 0
        for term in self.terms:
            yield term, slice(start, start + term.size)
            start += term.size

    def with_term(self, index: int, term: Term) -> Model:
        """Return the model with ``term`` in place of the term at ``index``."""
        terms = *self.terms[:index], term, *self.terms[index + 1 :]
        return Model(terms, self.robust, self.pixel_weights)

    def select_pixels(self, pixels: slice | Array) -> Model:
        """Return the model with its per-pixel arrays indexed by ``pixels``."""
        weights = None if self.pixel_weights is None else self.pixel_weights[pixels]
        return Model(tuple(term.select_pixels(pixels) for term in self.terms), self.robust, weights)

    def predict(self, G: Array, channel_scale: Array | float = 1.0) -> Array:
        """Return the (channels, pixels) model for the amplitudes ``G``, times ``channel_scale``."""
        values = (term.predict(G[rows], channel_scale) for term, rows in self.iterate_terms())
        return sum(values, next(values))

    def extrapolate(self, previous: Model, momentum: float) -> Model:
        """Return the model advanced by ``momentum`` times its difference from ``previous``."""
        pairs = zip(self.terms, previous.terms)
        return replace(self, terms=tuple(new.extrapolate(old, momentum) for new, old in pairs))

"""The baseline as a term of a model: X[i] = sum_p C[p, i] P[p], for a fixed basis P."""

from dataclasses import dataclass, replace

import numpy as np

from .._blocks.baseline import Baseline
from .._blocks.block import Block
from .._numerics.linear import get_diagonal_indices
from .._typing import Array
from .terms import Model, Term


@dataclass(frozen=True, eq=False)
class BaselineTerm(Term):
    """A correction to the initial baseline, which is fitted jointly with the lines.

    The initial baseline was fitted to the line-free channels. The amplitudes of this term are the
    changes of its coefficients, and have either sign.
    """

    spectra: Array  #: (size, channels) basis functions
    #: (channels,) mask of the fitted channels. It excludes lines that no factor models, which would
    #: bias the baseline upwards.
    channel_mask: Array
    prior_precision: Array  #: (size,) precision of the zero-mean Gaussian prior of each amplitude

    lower_bound = -np.inf

    @property
    def size(self) -> int:
        """The number of basis functions."""
        return len(self.spectra)

    @property
    def is_penalised(self) -> bool:  # type: ignore[override]
        """Whether there is a prior, or any channel is excluded."""
        return bool(self.prior_precision.any() or not self.channel_mask.all())

    @property
    def shared_spectra(self) -> Array:
        """The basis functions, set to zero in the excluded channels."""
        return self.spectra * self.channel_mask

    def build_equations(self, block: Block) -> tuple[Array, Array]:
        """Build the normal equations of the amplitudes in ``block``, including the prior."""
        basis = block.scale_spectra(self.shared_spectra)
        A = block.weights.build_pixel_matrices(basis)
        A[get_diagonal_indices(self.size)] += self.prior_precision[:, None].astype(A.dtype)
        return A, block.project_data(basis)

    def predict(self, amplitudes: Array, channel_scale: Array | float = 1.0) -> Array:
        """Return the (channels, pixels) correction in all channels, times ``channel_scale``."""
        return (self.spectra * channel_scale).T.astype(amplitudes.dtype) @ amplitudes


def add_baseline_term(model: Model, baseline: Baseline, support: Array) -> Model:
    """Return ``model`` with the refitted part of ``baseline``, if any, as its last term.

    ``support`` is the mask of the channels that the factors cover. The term is fitted to those and
    to the line-free channels, and replaces any `BaselineTerm` that ``model`` has.
    """
    basis = baseline.refitted_basis
    if not len(basis):  # An empty term would disable the fused step of a single-term model.
        return model
    terms = [term for term in model.terms if not isinstance(term, BaselineTerm)]
    baseline_term = BaselineTerm(basis, baseline.line_free | support, baseline.prior_precision)
    return replace(model, terms=(*terms, baseline_term))

"""The NMF model, X[i] = sum_k G[k, i] F[k] with G >= 0 and F >= 0, as a term for the solver.

The model stores the spectra F. The solver stores the amplitudes G, and alternates between solving
`NMFModel.build_equations` for them and calling `NMFModel.update_parameters` for F.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._blocks.block import Block
from .._blocks.chunks import MemoryRequirement
from .._numerics.kernels import compute_gram_overlap, run_uniform_step
from .._numerics.linear import (
    get_diagonal_indices,
    get_unpack_indices,
    multiply_packed,
    normalize_peaks,
    refine_solution,
    solve_unconstrained,
)
from .._preprocess.noise.model import Noise
from .._solver.amplitudes import COLD_ROUNDS
from .._solver.line_model import LineModel
from .._solver.spectral_constraints import SpectralConstraints, SpectrumSums
from .._solver.terms import Passes, PixelFit, Totals
from .._typing import Array


@dataclass(frozen=True, eq=False)
class NMFModel(LineModel):
    """Factors whose spectra are the same in every pixel."""

    spectra: Array  #: (rank, channels); their dtype sets the precision of the fit
    constraints: SpectralConstraints | None = None  #: constraints on the spectra
    allowed: Array | None = None  #: (rank, pixels) mask; False where an amplitude must be zero

    @staticmethod
    def estimate_memory(rank: int) -> MemoryRequirement:
        """Return the memory for three maps per factor, and the maps of noise, chi2 and counts."""
        return MemoryRequirement(12 * rank + 48)

    @property
    def size(self) -> int:
        """The number of factors."""
        return len(self.spectra)

    @property
    def is_penalised(self) -> bool:  # type: ignore[override]
        """Whether there are constraints, which may include penalties."""
        return self.constraints is not None

    @property
    def shared_spectra(self) -> Array:
        """The (rank, channels) spectra."""
        return self.spectra

    def build_equations(self, block: Block) -> tuple[Array, Array]:
        """Build the normal equations of G in ``block``: A = F W F.T and B = F W X, per pixel."""
        F = block.scale_spectra(self.spectra)
        diagonal = get_diagonal_indices(self.size)
        A = block.weights.build_pixel_matrices(F)
        if self.constraints is not None:
            penalties = self.constraints.compute_penalty(self.spectra, block.channel_scale)
            A[diagonal] += penalties[:, None]
        if self.allowed is not None:  # The solver zeroes an amplitude whose diagonal element is 0.
            A = np.array(np.broadcast_to(A, (len(A), len(block.sigma))), F.dtype, order="C")
            A[diagonal] *= self.allowed
        return A, block.project_data(F)

    def compute_cross_terms(self, block: Block, spectra: Array) -> Array:
        """Return the (rank, count, pixels) weighted inner products of F with ``spectra``."""
        stacked = block.scale_spectra(np.vstack([self.spectra, spectra]))
        A = block.weights.build_pixel_matrices(stacked)
        return A[get_unpack_indices(len(stacked))[: self.size, self.size :]]

    def accumulate_sums(self, fit: PixelFit) -> SpectrumSums:
        """Return one block's normal equations of F: A = G W G.T and B = G W X.T, per channel."""
        G = weighted = fit.amplitudes
        if fit.pixel_weights is not None:
            weighted = G * fit.pixel_weights
            G = G * np.sqrt(fit.pixel_weights)
        gram = compute_gram_overlap(G, G)[0]
        A = fit.block.weights.build_channel_matrices(G, gram)
        B = fit.block.stack_data(weighted).astype(float)
        counts = _count_positive(G) if fit.pixel_weights is None else (G > 0) @ fit.pixel_weights
        return SpectrumSums(A, B, gram[get_diagonal_indices(self.size), 0], counts)

    def run_fused_step(self, block: Block, cold: bool) -> Totals | None:
        """Update G and return the totals in one kernel, if unconstrained with uniform weights."""
        is_constrained = self.constraints is not None or self.allowed is not None
        if is_constrained or not (block.is_separable and block.is_in_channel_basis):
            return None
        F = block.scale_spectra(self.spectra)
        G, cold = block.get_warm_amplitudes(self.size, cold)
        gram, B, explained = run_uniform_step(block.data, F, F, G, COLD_ROUNDS if cold else 1)
        power = gram[get_diagonal_indices(self.size), 0]
        sums = SpectrumSums(gram, B.astype(float), power, _count_positive(G))
        return Totals(sums, block.sum_of_squares - explained, block.rounding_variance)

    def update_parameters(self, passes: Passes) -> tuple[Self, Totals]:
        """Run one iteration: update G in a pass over the data, and then F by coordinate descent.

        The chi2 of the new spectra follows from the normal equations, without a second pass.
        """
        sums, chi2, rounding_variance = passes.sum(self)
        scale = passes.noise.channel_scale
        old = self.spectra * scale
        if self.constraints is None:
            scaled = old.astype(self.spectra.dtype)
            refine_solution(sums.A, sums.B, scaled)
            spectra = remove_channel_scale(scaled, scale)
        else:
            spectra = self.constraints.update_spectra(sums, self.spectra, scale)
            old_penalty = self.constraints.compute_penalty(self.spectra, scale)
            chi2 += sums.power @ (self.constraints.compute_penalty(spectra, scale) - old_penalty)
        new = spectra * scale
        chi2 = float(chi2 - np.vdot(new - old, 2 * sums.B - multiply_packed(sums.A, new + old)))
        model = self.with_spectra(spectra.astype(self.spectra.dtype))
        return model, Totals(sums, chi2, rounding_variance)

    def extrapolate(self, previous: NMFModel, momentum: float) -> Self:
        """Advance F by ``momentum`` times its difference from ``previous``, and clip it at zero."""
        F = self.spectra
        return self.with_spectra(np.maximum(F + float(momentum) * (F - previous.spectra), 0))

    def predict(self, amplitudes: Array, channel_scale: Array | float = 1.0) -> Array:
        """Return the (channels, pixels) product ``F.T @ amplitudes``, times ``channel_scale``."""
        return (self.spectra * channel_scale).T.astype(amplitudes.dtype) @ amplitudes

    def predict_sum(self, amplitudes: Array) -> Array:
        """Return the (channels,) sum of ``predict(amplitudes)`` over the pixels."""
        return amplitudes.sum(1, float) @ self.spectra

    def get_support(self) -> Array:
        """Return the mask of the channels in which any spectrum is non-zero."""
        return np.any(self.spectra, axis=0)

    def compute_areas(self) -> Array:
        """Return the sum of each spectrum over the channels."""
        return self.spectra.sum(1, float)

    def with_spectra(self, spectra: Array) -> Self:
        """Return a model with ``spectra`` and the same constraints."""
        return type(self)(spectra, self.constraints, self.allowed)

    def scale_profiles(self, scales: Array) -> Self:
        """Return the model with each spectrum multiplied by its element of ``scales``."""
        return self.with_spectra(self.spectra * scales[:, None])

    def select_factors(self, indices: Array) -> Self:
        """Return a model of the factors ``indices``, in that order, without the constraints."""
        return type(self)(self.spectra[indices])

    def select_pixels(self, pixels: slice | Array) -> Self:
        """Return the model with `allowed` indexed by ``pixels``."""
        return self if self.allowed is None else replace(self, allowed=self.allowed[:, pixels])


def remove_channel_scale(F: Array, channel_scale: Array) -> Array:
    """Divide ``F`` by ``channel_scale``, to invert `Block.scale_spectra`; 0 in flagged channels."""
    return F / np.where(channel_scale > 0, channel_scale, np.inf)


def _count_positive(G: Array) -> Array:
    """Return the number of positive amplitudes in each row of ``G``."""
    return np.add.reduce(G > 0, 1, np.int32)


def add_constraints(
    model: NMFModel, constraints: SpectralConstraints, allowed: Array | None
) -> NMFModel:
    """Return ``model`` with ``constraints`` on F, and with G zero outside the mask ``allowed``."""
    if constraints.has_widths.any():
        raise ValueError("A Width constraint applies only to a Doppler fit. Add doppler=True.")
    return NMFModel(model.spectra, constraints, allowed)


def make_feasible_start(model: NMFModel, noise: Noise) -> NMFModel:
    """Return ``model`` with float32 spectra of unit peak that satisfy its hard constraints."""
    spectra = normalize_peaks(model.spectra).astype(np.float32)
    if model.constraints is not None:
        spectra = model.constraints.make_feasible(spectra, noise.channel_scale)
    return model.with_spectra(spectra)


def solve_unconstrained_spectra(model: NMFModel, sums: SpectrumSums, channel_scale: Array) -> Array:
    """Return the (rank, channels) spectra that solve the normal equations ``sums`` without bounds.

    Where the equations are singular, the result keeps the values of ``model``.
    """
    scaled = (model.spectra * channel_scale).astype(np.float32)
    return remove_channel_scale(solve_unconstrained(sums.A, sums.B, scaled), channel_scale)

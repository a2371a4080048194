"""The increase of chi2 that a rotation of the factors causes.

A matrix M transforms the spectra F to ``M @ F`` and the amplitudes G to ``inv(M).T @ G``, which
leaves their product unchanged. Only the constraints distinguish rotations: the cost of one is the
increase of chi2 when the rotated factors are projected back onto non-negative ones. It can be
computed without the data, from the factors refitted without bounds.
"""

from dataclasses import replace

import numpy as np

from .._numerics.linear import get_diagonal_indices, get_pair_indices, solve_nonnegative
from .._numerics.sampling import draw_importance_sample
from .._preprocess.dataset import Dataset
from .._preprocess.noise.correlation import Correlation
from .._solver.amplitudes import PixelSolution, solve_pixels
from .._solver.loop import OptimizeResult, evaluate_model
from .._solver.segment_fit import SegmentFit
from .._solver.spectral_constraints import SpectrumSums
from .._typing import Array
from .model import NMFModel, solve_unconstrained_spectra

# An importance sample of this many pixels gives the cost of a rotation to a few per cent.
SAMPLE_PIXELS = 4096
# The constrained update is repeated this many times, since each spectrum affects the others.
PROJECTION_ROUNDS = 3


def compute_chi2_allowance(fit: SegmentFit, correlation: Correlation) -> float:
    """Return the increase of the chi2 of ``fit`` that noise with ``correlation`` allows.

    It is the 3 sigma limit of the joint confidence region of the spectra, in the channels with
    lines. It is at most the standard deviation of chi2 itself, and at least 1.
    """
    n_parameters = len(fit.profiles) * np.count_nonzero(fit.profiles.any(0))
    limit = correlation.area * (n_parameters + 3 * np.sqrt(2 * n_parameters * correlation.length))
    variance_inflation = np.sum(correlation.two_sided**2) * np.sum(correlation.spatial**2)
    return float(max(min(limit, np.sqrt(2 * fit.voxel_counts.sum() * variance_inflation)), 1.0))


class RotationCost:
    """The increase of chi2 as a function of the (rank, rank) rotation matrix ``M``, for one fit.

    ``M`` acts on spectra that have unit norm after scaling by the noise.

    Parameters
    ----------
    dataset : Dataset
        The data.
    segment : SegmentFit
        The fit whose factors are rotated.
    model : NMFModel
        The line model of that fit, with the user's constraints.

    Attributes
    ----------
    max_delta_chi2 : float
        The increase of chi2 that the noise allows.
    norms : ndarray
        The (rank,) norms by which the spectra of ``segment`` were divided.
    spectra, signed_spectra : ndarray
        The (rank, channels) normalized spectra, and the same refitted without bounds.
    signed_amplitudes : ndarray
        The (rank, sample) amplitudes without bounds, weighted to represent all pixels.
    allowed : ndarray or None
        `NMFModel.allowed` in the pixels of that sample.
    spectra_gram, amplitudes_gram : ndarray
        The (rank, rank) Gram matrices of the noise-scaled signed spectra and amplitudes.
    free_elements : ndarray
        The mask of the elements of ``M`` that may vary: off-diagonal, and not of a fixed spectrum.
    """

    def __init__(self, dataset: Dataset, segment: SegmentFit, model: NMFModel) -> None:
        self.dataset = dataset
        self.segment = segment
        self.model = model
        self.rank = segment.rank
        noise = dataset.noise
        self.max_delta_chi2 = compute_chi2_allowance(segment, noise.correlation)
        self.norms = np.linalg.norm(segment.spectra * noise.channel_scale, axis=1)
        if not self.norms.all():
            empty = self.norms.argmin()
            raise ValueError(f"Factor {empty} is empty, so any rotation fits. Lower the rank.")
        self.spectra = segment.spectra / self.norms[:, None]
        normalized = model.with_spectra(self.spectra.astype(dataset.dtype))
        sums = evaluate_model(dataset.blocks, noise, segment.model.with_term(0, normalized)).sums[0]
        F = solve_unconstrained_spectra(normalized, sums, noise.channel_scale).astype(float)
        self.free_elements = ~np.eye(self.rank, dtype=bool)
        if model.constraints is not None:
            F[model.constraints.fixed] = self.spectra[model.constraints.fixed]
            self.free_elements[model.constraints.fixed] = False
        self.signed_spectra = F
        unmasked = segment.model.with_term(0, replace(normalized, allowed=None))
        unbiased = segment.model.with_term(0, NMFModel(F))
        arrays = dataset.blocks.gather(solve_pixels, model=unmasked, unbiased=unbiased)
        G = PixelSolution(*arrays).unconstrained[: self.rank] / noise.sigma
        rng = np.random.default_rng(0)
        pixels, weights = draw_importance_sample(np.sum(G**2, axis=0), SAMPLE_PIXELS, rng)
        self.signed_amplitudes = G[:, pixels] * np.sqrt(weights)
        self.allowed = None if model.allowed is None else model.allowed[:, pixels]
        self.spectra_gram = (F * noise.channel_scale**2) @ F.T
        self.amplitudes_gram = G @ G.T
        self.identity_cost = 0.0  # compute_cost subtracts it.
        self.identity_cost = self.compute_cost(np.eye(self.rank))[0]

    def compute_cost(self, M: Array) -> tuple[float, Array]:
        """Return the increase of chi2 for the rotation ``M``, and its (rank, rank) gradient.

        It is the sum of the costs of projecting the amplitudes and of projecting the spectra.
        """
        inverse = np.linalg.inv(M)
        scale = self.dataset.noise.channel_scale
        gram = M @ self.spectra_gram @ M.T
        G = inverse.T @ self.signed_amplitudes
        is_infeasible = (G < 0).any(0)  # The other pixels have no cost.
        if self.allowed is not None:
            is_infeasible |= ~self.allowed.all(0)
        G = np.compress(is_infeasible, G, axis=1)
        A, B = _pack_matrix(gram), gram @ G
        if self.allowed is not None:
            A = np.repeat(A, G.shape[1], axis=1)
            A[get_diagonal_indices(self.rank)] *= self.allowed[:, is_infeasible]
            G *= self.allowed[:, is_infeasible]
        G = solve_nonnegative(A, B, G.clip(0).astype(np.float32)).astype(float)
        residual = np.compress(is_infeasible, self.signed_amplitudes, axis=1) - M.T @ G
        weighted = self.spectra_gram @ residual
        cost = np.vdot(residual, weighted)
        gradient = -2 * G @ weighted.T

        F, penalty = self.project_spectra(M)
        residual = (self.signed_spectra - inverse @ F) * scale
        weighted = self.amplitudes_gram @ residual
        gradient += 2 * inverse.T @ weighted @ (F * scale).T @ inverse.T
        return float(cost + np.vdot(residual, weighted) + penalty - self.identity_cost), gradient

    def project_spectra(self, M: Array) -> tuple[Array, float]:
        """Return the feasible spectra nearest to those rotated by ``M``, and their penalty."""
        inverse = np.linalg.inv(M)
        scale = self.dataset.noise.channel_scale
        gram = inverse.T @ self.amplitudes_gram @ inverse
        rotated = M @ self.signed_spectra
        if (constraints := self.model.constraints) is None:
            start = rotated.clip(0).astype(np.float32)
            return solve_nonnegative(_pack_matrix(gram), gram @ rotated, start).astype(float), 0.0
        sums = SpectrumSums(_pack_matrix(gram), gram @ rotated * scale, gram.diagonal())
        F = np.where(constraints.fixed[:, None], self.spectra, rotated.clip(0))
        for _ in range(PROJECTION_ROUNDS):
            F = constraints.update_spectra(sums, F, scale)
        return F, float(gram.diagonal() @ constraints.compute_penalty(F, scale))

    def evaluate_rotation(self, M: Array) -> OptimizeResult:
        """Return the exact fit to all the data of the spectra that ``project_spectra(M)`` gives."""
        dataset, segment = self.dataset, self.segment
        rotated = self.model.with_spectra(self.project_spectra(M)[0].astype(dataset.dtype))
        result = evaluate_model(dataset.blocks, dataset.noise, segment.model.with_term(0, rotated))
        return result._replace(converged=segment.converged, iterations=segment.iterations)


def _pack_matrix(matrix: Array) -> Array:
    """Return the symmetric ``matrix`` in the packed layout, as one column."""
    return matrix[get_pair_indices(len(matrix))][:, None]

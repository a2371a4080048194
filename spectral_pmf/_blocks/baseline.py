"""The baseline model of each pixel, which is subtracted from the data as they are read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from .._typing import Array


@dataclass(frozen=True, eq=False)
class Baseline:
    """A linear baseline model: shared basis spectra, with coefficients of either sign per pixel."""

    #: (size, channels) basis: smooth functions, then any empirical basis, then any fixed model
    spectra: Array
    order: int  #: order of the polynomial in the basis; -1 if there is none
    line_free: Array  #: (channels,) mask of the line-free channels
    coefficients: Array  #: (size, rows, columns) coefficients of the basis spectra
    #: (count, channels) spectra ``E``; ``E.T @ E`` is a baseline's covariance for unit white noise
    error_spectra: Array
    #: (size,) fraction of a pixel's noise that each coefficient follows; zero for a fixed model
    effective_dof: Array
    #: number of final rows of `refitted_basis` that are empirical, and inpainted under the lines
    empirical_rank: int = 0

    @classmethod
    def create_empty(cls, n_channels: int, shape: tuple[int, ...]) -> Self:
        """Return a baseline without basis spectra, for a map of ``shape`` (rows, columns)."""
        spectra = np.zeros((0, n_channels))
        coefficients = np.zeros((0, *shape), np.float32)
        return cls(spectra, -1, np.zeros(n_channels, bool), coefficients, spectra, np.zeros(0))

    @property
    def size(self) -> int:
        """The number of basis spectra."""
        return len(self.spectra)

    @property
    def refitted_basis(self) -> Array:
        """The leading basis spectra, which are refitted with the lines: all but the fixed model."""
        return self.spectra[self.effective_dof > 0]

    @property
    def prior_precision(self) -> Array:
        """The precision of the prior that ties each refitted coefficient to its initial fit.

        It is for unit noise, and has one value for each row of `refitted_basis`.
        """
        return 1 / self.effective_dof[self.effective_dof > 0] - 1

    @cached_property
    def leverage(self) -> Array:
        """The variance of the fitted baseline in each channel, for unit white noise."""
        return np.sum(self.error_spectra[: self.size] ** 2, 0)

    def with_fixed_model(self, fixed: Baseline) -> Self:
        """Return the sum of this baseline and the model ``fixed``, which was subtracted first."""
        if not fixed.size:
            return self
        return replace(
            self,
            spectra=np.vstack([self.spectra, fixed.spectra]),
            line_free=self.line_free if self.size else fixed.line_free,
            coefficients=np.concatenate([self.coefficients, fixed.coefficients]),
            effective_dof=np.concatenate([self.effective_dof, fixed.effective_dof]),
        )

    def compute_structure_error(self, pixels: Array, support: Array) -> float:
        """Return the error of a sum that is due to continuum structure under the lines.

        The sum covers the map mask ``pixels`` and the (channels,) mask ``support``. The empirical
        spectra are unobserved outside `line_free`, and their error there is common to all pixels.
        It is estimated as the rms of the same sum, shifted along the line-free channels.
        """
        if not self.empirical_rank or not self.line_free.any():
            return 0.0
        rows = np.flatnonzero(self.effective_dof)[-self.empirical_rank :]
        spectrum = self.coefficients[rows][:, pixels].sum(1, float) @ self.spectra[rows]
        sums = np.correlate(spectrum * self.line_free, support & ~self.line_free, "full")
        return float(np.sqrt(np.sum(sums**2) / self.line_free.sum()))

    def select_rows(self, rows: slice) -> Self:
        """Return the baseline of ``rows`` of the map."""
        return replace(self, coefficients=self.coefficients[:, rows])

    def evaluate_pixels(self, pixels: Array) -> Array:
        """Return the (channels, pixels) baselines where the map mask ``pixels`` is True."""
        selected = self.coefficients.reshape(self.size, pixels.size).compress(
            pixels.ravel(), axis=1
        )
        return self.spectra.T.astype(selected.dtype) @ selected

    def evaluate_rows(self, rows: slice) -> Array:
        """Return the (channels, rows, columns) baselines of ``rows`` of the map."""
        basis = self.spectra.T.astype(self.coefficients.dtype)
        return np.tensordot(basis, self.coefficients[:, rows], 1)

    def subtract_from(self, data: Array, rows: slice) -> None:
        """Subtract the baseline in place from ``data``, which holds ``rows`` of the cube."""
        if self.size:
            data -= self.evaluate_rows(rows)

    def add_coefficients(self, increments: Array, footprint: Array) -> Self:
        """Return a copy with ``increments`` added to the coefficients of the leading basis spectra.

        ``increments`` is (count, pixels), for the pixels of the (rows, columns) mask ``footprint``.
        """
        coefficients = self.coefficients.copy()
        coefficients[: len(increments), footprint] += increments
        return replace(self, coefficients=coefficients)

    def zero_coefficients(self) -> Self:
        """Return a copy with the same basis and zero coefficients, for data without a baseline."""
        zeros = np.broadcast_to(self.coefficients.dtype.type(0), self.coefficients.shape)
        return replace(self, coefficients=zeros)

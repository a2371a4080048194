"""The finished fit of one segment of the sky, as plain arrays."""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from .._preprocess.dataset import Dataset
from .._preprocess.noise.model import Noise
from .._typing import Array
from .line_model import LineModel
from .terms import Model


class FluxErrorTerms(NamedTuple):
    """The contributions to the flux errors other than the noise of the amplitudes and profiles."""

    sum_error: float  #: standard error of the sum of the data that are used in place of the model
    residual_fractions: Array  #: (rank,) each factor's fraction of the variance of that sum
    blend_fractions: Array  #: (rank,) fraction of each flux that is degenerate with other factors

    @classmethod
    def create_empty(cls, rank: int) -> FluxErrorTerms:
        """Return error terms of zero for ``rank`` factors."""
        return cls(0.0, np.zeros(rank), np.zeros(rank))

    def select_factors(self, indices: Array) -> FluxErrorTerms:
        """Return the error terms of the factors ``indices``, in that order."""
        fractions = self.residual_fractions[indices], self.blend_fractions[indices]
        return FluxErrorTerms(self.sum_error, *fractions)


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmentFit:
    """The factors that were fitted together in one segment.

    The pixel axis of each array holds the pixels of the segment, in the order of the map. The
    *unbiased* profiles and amplitudes are fitted without the non-negativity constraint.
    """

    dataset: Dataset  #: the data, whose noise covers only the segment
    model: Model
    all_amplitudes: Array  #: (model.size, pixels) amplitudes of all terms
    spectra: Array  #: (rank, channels)
    profiles: Array  #: unbiased spectra on the scale of ``spectra``, with any margins at both ends
    unbiased_rows: Array  #: (rows, pixels) unbiased amplitudes of each transition of each factor
    apertures: Array  #: (rank, pixels) masks outside which the unbiased amplitudes sum to zero
    error_terms: FluxErrorTerms
    chi2: Array  #: (pixels,)
    voxel_counts: Array  #: (pixels,) number of fitted voxels
    converged: bool
    iterations: int
    label: int = 1  #: label of the segment in the detection
    has_fixed_spectra: bool = False  #: whether the spectra were taken from another cube
    #: Whether a factor's velocity is the centroid of all lines of its profile.
    uses_full_centroids: bool = False

    @property
    def noise(self) -> Noise:
        """The noise of the segment's pixels."""
        return self.dataset.noise

    @property
    def rank(self) -> int:
        """The number of factors."""
        return len(self.spectra)

    @property
    def line_model(self) -> LineModel:
        """The first term of `model`, which holds the factors."""
        return cast(LineModel, self.model.terms[0])

    @property
    def amplitudes(self) -> Array:
        """The (rank, pixels) amplitudes of the factors, each with a maximum of 1."""
        return self.line_model.sum_rows(self.all_amplitudes[: self.line_model.size])

    @property
    def unbiased_amplitudes(self) -> Array:
        """The (rank, pixels) unbiased amplitudes of the factors."""
        return self.line_model.sum_rows(self.unbiased_rows)

    @property
    def weighted_amplitudes(self) -> Array:
        """The `amplitudes`, times the weight of each pixel in the fit of the profiles."""
        pixel_weights = self.model.pixel_weights
        return self.amplitudes if pixel_weights is None else self.amplitudes * pixel_weights

    @property
    def pixel_noise(self) -> Array:
        """The (pixels,) noise level, increased to account for each pixel's blank voxels."""
        return self.noise.sigma * np.sqrt(self.noise.shape[1] / self.voxel_counts.clip(1))

    def compute_line_support(self) -> Array:
        """Return the (rank, channels) ratio of `profiles` to `spectra`, clipped to [0, 1].

        It is 1 where `spectra` is zero.
        """
        ones = np.ones_like(self.spectra)
        return np.divide(self.profiles, self.spectra, out=ones, where=self.spectra > 0).clip(0, 1)

    def select_factors(self, indices: Array) -> SegmentFit:
        """Return the fit with the factors ``indices``, in that order."""
        if np.array_equal(indices, np.arange(self.rank)):
            return self
        line_model = self.line_model
        rows = line_model.get_rows(indices)
        return replace(
            self,
            model=self.model.with_term(0, line_model.select_factors(indices)),
            all_amplitudes=self.all_amplitudes[[*rows, *range(line_model.size, self.model.size)]],
            spectra=self.spectra[indices],
            profiles=self.profiles[indices],
            unbiased_rows=self.unbiased_rows[rows],
            apertures=self.apertures[indices],
            error_terms=self.error_terms.select_factors(indices),
        )


def crop_margins(profiles: Array, noise: Noise) -> Array:
    """Return the unbiased ``profiles`` on the channels of ``noise``, without their margins."""
    margin = (profiles.shape[1] - len(noise.valid_channels)) // 2
    return profiles[:, margin : margin + len(noise.valid_channels)]

"""The fit of a whole cube, from which every table, map and cube of a result is derived."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._doppler.model import DopplerModel
from .._io.grid import Grid
from .._measure.composite import measure_pixel_chi2, merge_baselines
from .._measure.flux import ProfileMeasures, compute_fluxes, measure_factors
from .._measure.residual_structure import estimate_residual_structure
from .._nmf.model import NMFModel
from .._numerics.pixel_mask import PixelMask
from .._observation import Observation
from .._preprocess.dataset import Dataset
from .._preprocess.noise.model import Noise
from .._solver.line_model import LineModel
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from ..constraints import Constraint, apply_constraints, has_fixed_order, reorder_constraints


@dataclass(frozen=True, eq=False)
class CubeFit:
    """The fitted segments of a cube, with its coordinates and the provenance of the fit.

    A factor has a *global* index, over all the segments, and a *local* index in its own segment.
    Both run in the same order. A pixel axis holds the fitted pixels in row-major order.
    """

    dataset: Dataset  #: has no reader; see `load_dataset`
    segments: tuple[SegmentFit, ...]
    segment_indices: Array  #: (rank,) the index of each factor's segment
    pixel_chi2: Array  #: (pixels,) the chi2 of each spectrum
    voxel_counts: Array  #: (pixels,) the number of fitted voxels in each spectrum
    grid: Grid
    observation: Observation | None = None  #: None if the fit was read without its cube
    constraints: tuple[Constraint, ...] = ()
    history: tuple[str, ...] = ()  #: the operations, such as rotations, since the first fit
    chi2_cost: float = 0.0  #: the increase in chi2 that those operations caused
    structure: float = np.nan  #: in the first fit's residual, relative to the limit for noise
    threshold: float = 4.0  #: the signal-to-noise ratio above which a pixel's fields are reported
    unlisted: tuple[int, ...] = ()  #: channels of the lines that were excluded as not in ``lines``
    absorption: bool = False  #: whether the factors and the baseline describe the negated cube

    @property
    def rank(self) -> int:
        """The number of factors in all the segments."""
        return len(self.segment_indices)

    @property
    def noise(self) -> Noise:
        """The noise of the whole cube."""
        return self.dataset.noise

    @property
    def mask(self) -> PixelMask:
        """The mask of the fitted pixels."""
        return self.dataset.mask

    @property
    def term(self) -> LineModel:
        """The first segment's line model, whose type and line names all the segments have."""
        return self.segments[0].line_model

    @property
    def is_doppler(self) -> bool:
        """Whether the factors are Doppler components, rather than fixed profiles."""
        return isinstance(self.term, DopplerModel)

    @property
    def is_robust(self) -> bool:
        """Whether outliers were downweighted."""
        return self.segments[0].model.robust

    @property
    def has_fixed_spectra(self) -> bool:
        """Whether the spectra were projected from the fit of another cube."""
        return self.segments[0].has_fixed_spectra

    @property
    def converged(self) -> bool:
        """Whether the fit of every segment converged."""
        return all(segment.converged for segment in self.segments)

    @cached_property
    def chi2(self) -> float:
        """The chi2 of the whole cube."""
        return float(self.pixel_chi2.sum())

    @cached_property
    def spectra(self) -> Array:
        """The (rank, channels) spectra of the factors."""
        return self.concatenate(segment.spectra for segment in self.segments)

    @cached_property
    def measures(self) -> ProfileMeasures:
        """The (rank,) velocities, widths and areas of the factors."""
        return ProfileMeasures(
            *self.collect(lambda segment: np.transpose(measure_factors(segment))).T
        )

    @cached_property
    def flux(self) -> Array:
        """The (rank,) fluxes of the factors, in ``grid.flux_unit``."""
        return self.collect(compute_fluxes)

    @cached_property
    def pixel_indices(self) -> list[Array]:
        """For each segment, the indices of its pixels among all the fitted pixels."""
        footprints = (segment.noise.mask.footprint for segment in self.segments)
        return [np.flatnonzero(footprint[self.mask.footprint]) for footprint in footprints]

    @cached_property
    def factor_indices(self) -> list[Array]:
        """For each segment, the global indices of its factors."""
        return [np.flatnonzero(self.segment_indices == i) for i in range(len(self.segments))]

    def locate_factor(self, factor: int) -> tuple[int, int]:
        """Return the segment index and the local index of the global index ``factor``."""
        index = int(self.segment_indices[factor])
        return index, int(np.count_nonzero(self.segment_indices[:factor] == index))

    def concatenate(self, arrays: Iterable[Array]) -> Array:
        """Concatenate ``arrays``, one per segment, with their rows in the global factor order.

        Every factor must have the same number of consecutive rows, such as one per transition.
        """
        rows = np.concatenate(list(arrays))
        by_factor = rows.reshape(self.rank, len(rows) // self.rank, *rows.shape[1:])
        return by_factor[np.argsort(np.concatenate(self.factor_indices))].reshape(rows.shape)

    def collect(self, function: Callable[[SegmentFit], Array]) -> Array:
        """Call ``function`` on each segment, and `concatenate` the results."""
        return self.concatenate(map(function, self.segments))

    def iterate_segments(self, factors: Sequence[int]) -> Iterator[tuple[SegmentFit, Array, Array]]:
        """Iterate over the segments that have any of the global indices ``factors``.

        Yields
        ------
        segment : SegmentFit
        local_indices : ndarray
            The indices in ``segment`` of its members of ``factors``.
        pixel_indices : ndarray
            The indices of its pixels among all the fitted pixels.
        """
        for segment, members, pixels in zip(self.segments, self.factor_indices, self.pixel_indices):
            if len(local_indices := np.flatnonzero(np.isin(members, factors))):
                yield segment, local_indices, pixels

    def embed_segment(self, index: int, values: Array, fill: float = 0.0) -> Array:
        """Expand the last axis of ``values`` from segment ``index`` to all the fitted pixels.

        Pixels outside the segment get ``fill``. If there are none, ``values`` itself is returned.
        """
        pixels = self.pixel_indices[index]
        if len(pixels) == len(self.noise.sigma):
            return values
        embedded = np.full((*values.shape[:-1], len(self.noise.sigma)), fill, values.dtype)
        embedded[..., pixels] = values
        return embedded

    def require_cube(self, purpose: str) -> Observation:
        """Return the observation, or raise a `ValueError` that says ``purpose`` needs it."""
        if self.observation is None:
            raise ValueError(
                f"{purpose} needs the cube that was fitted. Pass it when you read the result: "
                "PMFResult.read(path, cube=cube)."
            )
        return self.observation


def assemble_fit(
    segments: Sequence[SegmentFit],
    segment_indices: Array | None,
    dataset: Dataset,
    grid: Grid,
    observation: Observation,
) -> CubeFit:
    """Combine separately fitted segments into one fit, with one baseline.

    Parameters
    ----------
    segments : sequence of SegmentFit
    segment_indices : ndarray or None
        (rank,) the segment of each factor. None means one segment that covers the cube, as in a
        plain fit, whose chi2 need not be measured again.
    dataset : Dataset
        The data that were fitted, with their reader.
    grid : Grid
        The cube's coordinates and units.
    observation : Observation
        The input cube and its options.
    """
    merged, segments = merge_baselines(segments, dataset.noise)
    chi2, counts = segments[0].chi2, segments[0].voxel_counts
    if segment_indices is None:
        segment_indices = np.zeros(segments[0].rank, int)
    else:
        chi2, counts = measure_pixel_chi2(replace(merged, reader=dataset.reader), segments)
        masks = (segment.noise.mask.footprint[merged.mask.footprint] for segment in segments)
        segments = [
            replace(segment, chi2=chi2[mask], voxel_counts=counts[mask])
            for segment, mask in zip(segments, masks)
        ]
    fit = CubeFit(merged, tuple(segments), segment_indices, chi2, counts, grid)
    fit = replace(fit, observation=observation.drop_client(), absorption=observation.absorption)
    return replace(fit, structure=estimate_residual_structure(dataset, segments))


def sort_by_velocity(fit: CubeFit) -> CubeFit:
    """Return ``fit`` with its factors in order of velocity, unless a constraint fixes the order."""
    order = np.argsort(fit.grid.spectral.velocity_sign * fit.measures.velocity, kind="stable")
    if np.array_equal(order, np.arange(fit.rank)) or has_fixed_order(fit.constraints):
        return fit
    new_indices = np.argsort(order)
    local_orders = (np.argsort(new_indices[factors]) for factors in fit.factor_indices)
    return replace(
        fit,
        segments=tuple(map(SegmentFit.select_factors, fit.segments, local_orders)),
        segment_indices=fit.segment_indices[order],
        constraints=reorder_constraints(fit.constraints, new_indices),
    )


def load_dataset(fit: CubeFit, purpose: str) -> Dataset:
    """Return the dataset of ``fit`` with a reader of its cube, for use in a new fit.

    The memory budget allows for the maps of both fits. ``purpose`` is for `CubeFit.require_cube`.
    """
    reader = fit.require_cube(purpose).make_chunks(fit.term.estimate_memory(2 * fit.term.size))
    return replace(fit.dataset, reader=reader)


def require_plain_fit(fit: CubeFit, purpose: str, reason: str) -> None:
    """Raise a `ValueError` that names ``purpose`` and ``reason`` if ``fit`` is a Doppler fit."""
    if fit.is_doppler:
        raise ValueError(f"{purpose} has no meaning for a Doppler fit: {reason}.")


def get_constrained_model(fit: CubeFit) -> NMFModel:
    """Return the model of the plain fit ``fit``, with its constraints applied."""
    return apply_constraints(fit.constraints, fit.segments[0], fit.has_fixed_spectra)

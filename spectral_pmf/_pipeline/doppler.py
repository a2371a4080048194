"""The Doppler fit: each segment is initialized on binned pixels, and refined at full resolution."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
from astropy.stats import gaussian_sigma_to_fwhm
from scipy.optimize import linear_sum_assignment

from .._blocks.chunks import Chunks, MemoryRequirement
from .._doppler import model_selection
from .._doppler.binned_dataset import bin_dataset
from .._doppler.constraints import constrain_components
from .._doppler.fields import get_stack_rows
from .._doppler.initialization import MultiStartInitializer
from .._doppler.line_list import LineList
from .._doppler.model import DopplerModel, embed_model
from .._doppler.optimizer import CYCLE_STEPS, DopplerOptions, OptimizerState
from .._doppler.segments import SegmentSearch, create_searches, fit_guesses
from .._measure.finalize import finalize_segment
from .._measure.profiles import compute_instrument_fwhm
from .._preprocess.dataset import Dataset
from .._preprocess.detection.emission import Detection
from .._solver.loop import minimize_chi2
from .._solver.options import FitOptions
from .._solver.segment_fit import SegmentFit
from .._solver.spectral_constraints import SpectralConstraints
from .._solver.terms import Model
from .._typing import Array

# Each component is searched for together with all the earlier ones of its segment, so the time
# grows steeply with their number.
MAX_SEGMENT_RANK = 32


@dataclass(frozen=True)
class DopplerFitter:
    """Runs a Doppler fit with the user's options for the model."""

    smoothing_length: float | None = None  #: of the fields, in pixels; None to estimate it
    widths: bool = True  #: whether the widths vary over the sky
    is_single_line: bool = True  #: whether each profile is restricted to one connected line
    line_list: LineList | None = None  #: the lines of each component; None for a single line
    opacity: bool = False  #: whether the lines have an optical depth
    requires_resolved_groups: bool = False  #: whether that depth is zero for unresolved groups
    lsf: Array | None = None  #: the instrument's FWHM at each channel, in channels

    def estimate_memory(self, rank: int) -> MemoryRequirement:
        """Return the memory that a fit of ``rank`` components needs."""
        transition_count = self.line_list.size if self.line_list else 1
        return DopplerModel.estimate_memory(min(rank, MAX_SEGMENT_RANK) * transition_count)

    def fit(
        self, dataset: Dataset, rank: int | None, options: FitOptions
    ) -> tuple[list[SegmentFit], Array]:
        """Fit ``rank`` components to ``dataset``; the significant ones if ``rank`` is None.

        Returns
        -------
        fits : list of SegmentFit
            One for each segment that has a component.
        segment_indices : (components,) array
            The index in ``fits`` of each component, in the order of the result.
        """
        dataset, searches = self.find_segments(dataset, options.robust)
        if rank and rank > MAX_SEGMENT_RANK * len(searches):
            raise ValueError(
                f"The rank of a Doppler fit must be at most {MAX_SEGMENT_RANK} for each source; "
                f"got rank={rank:,}. One Doppler component replaces many factors of a plain fit. "
                "Omit rank to select it automatically."
            )
        selections = [search.selection for search in searches]
        if options.guess is not None:
            fit_guesses(options.guess, searches)
        elif rank is None:
            model_selection.select_ranks(selections)
        else:
            model_selection.allocate_exact_rank(selections, rank)
        searches = [search for search in searches if search.selection.rank]
        lsf = np.concatenate([self._compute_instrument_fwhm(search) for search in searches])
        constraints, allowed = None, None
        if options.get_constraints:
            constraints, allowed = options.get_constraints(len(lsf))
        width_bounds = None if constraints is None else constraints.widths
        indices = _order_components(searches, options.direction, width_bounds, lsf)
        if width_bounds is not None:  # Convert them in place from intrinsic to observed widths.
            observed = np.hypot(width_bounds, lsf[np.argsort(np.concatenate(indices)), None])
            width_bounds[:] = np.where(width_bounds > 0, observed, 0)
        fit_segment = partial(self._fit_segment, dataset, options, constraints, allowed)
        fits = list(map(fit_segment, searches, indices))
        selected = list(range(len(fits)))
        if rank is None and constraints is None:
            # A baseline error can be detected as a source, but its total flux is not positive.
            selected = [i for i in selected if fits[i].unbiased_amplitudes.sum() > 0] or [0]
        segment_indices = np.repeat(np.arange(len(selected)), [len(indices[i]) for i in selected])
        order = np.argsort(np.concatenate([indices[i] for i in selected]))
        return [fits[i] for i in selected], segment_indices[order]

    def find_segments(self, dataset: Dataset, robust: bool) -> tuple[Dataset, list[SegmentSearch]]:
        """Return ``dataset`` with its segments labelled, and their searches by decreasing flux."""
        split_lines = self.is_single_line and self.line_list is None
        return create_searches(dataset, split_lines, partial(self._create_initializer, robust))

    def _create_initializer(self, robust: bool, dataset: Dataset) -> MultiStartInitializer:
        """Bin one segment's ``dataset``, despiked if ``robust``, and return its initializer."""
        binned = bin_dataset(dataset)
        binned = replace(binned, block=binned.block.remove_spikes()) if robust else binned
        line_list = self.line_list or LineList.from_single_line(len(binned.noise.valid_channels))
        options = DopplerOptions(
            line_list, self.widths, self.is_single_line, self.opacity, self.requires_resolved_groups
        )
        length = self.smoothing_length and self.smoothing_length / binned.side
        return MultiStartInitializer(binned, options, length, robust)

    def _compute_instrument_fwhm(self, search: SegmentSearch) -> Array:
        """Return the instrument's FWHM for each component of ``search``, in channels."""
        model, amplitudes, *_ = search.selection.best
        if self.lsf is None:
            return np.zeros(model.rank)
        return compute_instrument_fwhm(model, self.lsf[search.segment.channel_slice], amplitudes)

    def _fit_segment(
        self,
        cube_dataset: Dataset,
        options: FitOptions,
        constraints: SpectralConstraints | None,
        allowed: Array | None,
        search: SegmentSearch,
        indices: Array,
    ) -> SegmentFit:
        """Fit one segment at full resolution, starting from its best binned model.

        Parameters
        ----------
        cube_dataset : Dataset
            The data of all the segments.
        options : FitOptions
            The user's options for the optimization.
        constraints : SpectralConstraints or None
            The constraints on all the components of the cube.
        allowed : (components, pixels) array or None
            False where an amplitude must be zero, for the whole cube.
        search : SegmentSearch
            The segment and its selected model.
        indices : array
            The index in the result of each component of that model.
        """
        segment = search.segment
        channels = segment.channel_slice
        dataset = cube_dataset.select_segment(segment)
        model = self._build_start(dataset, search, np.argsort(indices))
        if constraints is not None:
            rows = np.sort(indices)
            if allowed is not None:
                allowed = allowed[rows][:, segment.get_pixels(cube_dataset.noise.mask.footprint)]
            model = constrain_components(model, constraints.select_factors(rows, channels), allowed)
        result = minimize_chi2(
            dataset.blocks, dataset.block_noise, Model((model,), options.robust), options.criterion
        )

        # The baseline needs all the channels. The fields' images are released before that pass.
        model = cast(DopplerModel, result.model.terms[0])
        model = embed_model(model, channels.start, len(cube_dataset.noise.valid_channels))
        result = result._replace(model=result.model.with_term(0, model))
        dataset = replace(dataset, cutout=dataset.cutout._replace(channels=slice(None)))
        fit = finalize_segment(dataset.build_uncached_blocks(), dataset, result, segment)
        return replace(fit, label=search.label)

    def _build_start(self, dataset: Dataset, search: SegmentSearch, order: Array) -> DopplerModel:
        """Return the best model of ``search`` on the pixels of ``dataset``, its segment's data.

        ``order`` holds the indices of its components, in their new order.
        """
        noise = dataset.block_noise
        binned = search.selection.initializer.binned
        model = search.selection.best.model
        rows = get_stack_rows(model.options.fields, order, len(order))
        # On the finer pixels the thin-plate penalty of a field is side**2 times smaller, and the
        # noise is more correlated.
        weight_scale = binned.side**2 * noise.correlation.compute_area(np.ones(binned.side))
        regularization = model.state.regularization.select_fields(rows)
        state = OptimizerState(
            model.profiles.select_factors(order),
            regularization.to_finer_grid(binned.side, weight_scale, self.smoothing_length),
            noise.mask,
            fits_shapes=True,
            step_count=2 * CYCLE_STEPS,
            position_bounds=model.state.position_bounds,
            is_thin=model.state.is_thin,
            fixes_unresolved_depths=self.requires_resolved_groups,
        )
        images = binned.interpolate_to_pixels(model.state.images[rows], noise.mask.box_mask.shape)
        return model.with_state(state.with_fields(images, len(noise.valid_channels)))


def compare_with_doppler(
    dataset: Dataset, nmf_fit: SegmentFit, line_list: LineList | None
) -> model_selection.Comparison:
    """Count the Doppler components in ``dataset``, and assign each factor of ``nmf_fit`` to one.

    ``line_list`` holds the lines of each component; None for a single line.
    """
    fitter = DopplerFitter(line_list=line_list)
    robust = nmf_fit.model.robust
    memory = fitter.estimate_memory(nmf_fit.rank)
    chunks = Chunks(dataset.chunks.reader, dataset.chunks.resources, memory)
    detection = Detection.create_empty(nmf_fit.noise)
    dataset = replace(dataset, reader=chunks, detection=detection, robust=robust)
    searches = fitter.find_segments(dataset.with_detection(), robust)[1]
    selections = [search.selection for search in searches]
    channel_slices = [search.segment.channel_slice for search in searches]
    return model_selection.compare_with_nmf(selections, channel_slices, nmf_fit.spectra)


def _order_components(
    searches: list[SegmentSearch], direction: int, width_bounds: Array | None, lsf: Array
) -> list[Array]:
    """Return, for each segment, the index in the result of each of its components.

    The components are ordered by velocity, unless another order better satisfies the bounds on
    their widths.

    Parameters
    ----------
    searches : list of SegmentSearch
        The segments and their selected models.
    direction : int
        -1 if the velocity decreases with the channel index, else 1.
    width_bounds : (components, 2) array or None
        The bounds on the intrinsic FWHM at each index of the result, in channels.
    lsf : (components,) array
        The instrument's FWHM for each component of ``searches``, in channels.
    """
    centroids, sigmas = [], []
    for _, segment, selection in searches:
        offsets, segment_sigmas = selection.initializer.measure_components(selection.best)
        centroids.append(segment.channel_slice.start + offsets)
        sigmas.append(segment_sigmas)
    indices = np.argsort(np.argsort(direction * np.concatenate(centroids)))
    if width_bounds is not None:
        squared_widths = (gaussian_sigma_to_fwhm * np.concatenate(sigmas)) ** 2 - lsf**2
        widths = np.sqrt(squared_widths.clip(1e-12))[:, None]
        violations = np.abs(np.log(widths.clip(*width_bounds.T) / widths))
        displacements = np.abs(indices[:, None] - np.arange(len(indices)))
        indices = linear_sum_assignment(violations + 1e-9 * displacements)[1]
    return np.split(indices, np.cumsum([search.selection.rank for search in searches])[:-1])

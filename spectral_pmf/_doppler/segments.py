"""The segments of a Doppler fit, each with its own search for components."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._preprocess.dataset import Dataset
from .._preprocess.detection.segment import Segment
from .._preprocess.detection.segmentation import extract_segments, label_segments
from .._typing import Array
from .initialization import MultiStartInitializer
from .model_selection import ForwardSelection


class SegmentSearch(NamedTuple):
    """One segment, and the selection of its components."""

    label: int  #: of the segment, in the dataset's `Detection`
    segment: Segment
    selection: ForwardSelection

    @property
    def spectrum(self) -> Array:
        """The binned data summed over the segment's pixels, for each spectral bin of its box."""
        segment = self.segment
        values = segment.cube.values[segment.box]
        return segment.sum_over_sky(values * (segment.sky_mask & ~segment.others_mask))


def create_searches(
    dataset: Dataset, split_lines: bool, initialize: Callable[[Dataset], MultiStartInitializer]
) -> tuple[Dataset, list[SegmentSearch]]:
    """Split the emission of ``dataset`` into segments, and create a search for each.

    Parameters
    ----------
    dataset : Dataset
        The data, with their detection.
    split_lines : bool
        Whether lines that are separate along the spectral axis are separate segments.
    initialize : callable
        Returns the initializer for the dataset of one segment.

    Returns
    -------
    dataset : Dataset
        The input, with its segments labelled.
    searches : list of SegmentSearch
        In order of decreasing flux.
    """
    detection = label_segments(dataset.detection, dataset.binned_cube, split_lines)
    dataset.release_blocks()  # Each segment reads its own pixels.
    dataset = dataset.with_changes(detection=detection)
    segments = extract_segments(detection, dataset.binned_cube, split_lines)
    searches = [
        SegmentSearch(label, segment, ForwardSelection(initialize(dataset.select_segment(segment))))
        for label, segment in enumerate(segments, 1)
    ]
    return dataset, sorted(searches, key=lambda search: -search.spectrum.sum())


def fit_guesses(guess: Array, searches: list[SegmentSearch]) -> None:
    """Fit one component from each channel in ``guess``, and accept them in ``searches``.

    A channel goes to the segment whose channel range is nearest. Ties go to the segment that is
    brightest there, per component that it would then have.
    """
    assigned: list[list[float]] = [[] for _ in searches]
    spectra = [search.spectrum for search in searches]
    for channel in guess:
        scores = []
        for (_, segment, _), spectrum, channels in zip(searches, spectra, assigned):
            start = segment.channel_slice.start
            nearest = float(np.clip(channel, start, segment.channel_slice.stop - 1))
            height = spectrum[int(nearest - start) // segment.cube.binning.channels_per_bin]
            scores.append((-abs(channel - nearest), height / (1 + len(channels))))
        assigned[scores.index(max(scores))].append(channel)
    for (_, segment, selection), channels in zip(searches, assigned):
        if channels:
            start = segment.channel_slice.start
            centres = np.clip(channels, start, segment.channel_slice.stop - 1) - start
            selection.trials = [selection.initializer.fit_from_centres(centres)] * len(centres)
            selection.rank = len(centres)

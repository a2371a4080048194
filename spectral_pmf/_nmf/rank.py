"""The recommended rank, and the training pixels to which a faint source's spectra are fitted.

Every empty pixel adds its noise to the spectra and to the singular values. If the emission fills
little of the map, the detected pixels alone can therefore reveal factors that the whole map cannot.

A faint source that is spread over many factors may raise none of them above the noise. For that
case, `.._pipeline.nmf` increases the rank until the factors contain the detected flux.
"""

from typing import NamedTuple

from .._numerics.linear import compute_truncated_svd
from .._preprocess.dataset import Dataset
from .._typing import Array
from .singular_values import SingularSpectrum, compute_singular_spectrum

# If the detected pixels fill more of the map, excluding the others hardly lowers the noise.
MAX_DETECTED_FRACTION = 0.6
# A squared singular value is clearly significant if it exceeds a later one by this factor.
CLEAR_POWER_RATIO = 4.0
# The number of positions by which that later value follows it.
REFERENCE_OFFSET = 6


class RankEstimate(NamedTuple):
    """The singular values from which the rank is recommended."""

    spectrum: SingularSpectrum  #: of the whole map, or of the detected pixels if of higher rank
    map_rank: int  #: number of significant singular values of the whole map
    pixels: Array | None  #: (pixels,) mask of the detected pixels, if they are few

    def select_training_pixels(self, dataset: Dataset, rank: int) -> Dataset:
        """Return ``dataset``, with `pixels` as training pixels if ``rank`` exceeds `map_rank`."""
        return dataset.with_changes(training_pixels=self.pixels if rank > self.map_rank else None)


def estimate_rank(dataset: Dataset, robust: bool) -> RankEstimate:
    """Compute the singular values of ``dataset``, and of its detected pixels if those are few.

    ``robust`` suppresses outliers in the data.
    """
    is_detected = dataset.detection.contains_line(dataset.noise)
    pixels = _get_compact_pixels(dataset)
    spectrum = compute_singular_spectrum(dataset, robust, is_detected)
    map_rank = spectrum.significant_count
    if pixels is not None and is_detected:
        compact = compute_singular_spectrum(dataset.select_pixels(pixels), robust, is_detected)
        spectrum = compact if compact.rank > map_rank else spectrum
    return RankEstimate(spectrum, map_rank, pixels)


def select_training_pixels(dataset: Dataset, rank: int, robust: bool) -> Dataset:
    """Return the result of `RankEstimate.select_training_pixels` for a ``rank`` given by the user.

    The singular values of the whole ``dataset`` are computed only if those of its sample are not
    clearly significant up to ``rank``. ``robust`` suppresses outliers in the data.
    """
    if (pixels := _get_compact_pixels(dataset)) is None:
        return dataset
    powers = compute_truncated_svd(dataset.sample_block.whiten_data(), rank + REFERENCE_OFFSET)[0]
    if len(powers) == rank + REFERENCE_OFFSET and powers[rank - 1] > CLEAR_POWER_RATIO * powers[-1]:
        return dataset
    is_detected = dataset.detection.contains_line(dataset.noise)
    map_rank = compute_singular_spectrum(dataset, robust, is_detected).significant_count
    return dataset.with_changes(training_pixels=pixels if rank > map_rank else None)


def _get_compact_pixels(dataset: Dataset) -> Array | None:
    """Return the mask of the detected pixels; None if there are none or many, or no real noise."""
    pixels = dataset.detection.get_detected_pixels(dataset.noise.mask.footprint)
    is_compact = pixels.any() and pixels.mean() <= MAX_DETECTED_FRACTION
    return pixels if is_compact and not dataset.noise.is_nominal else None

"""The initial baseline fit of a cube: any continuum template, plus the selected basis functions."""

from typing import Any, NamedTuple

import numpy as np

from ..._blocks.baseline import Baseline
from ..._blocks.chunk_reader import ChunkReader
from ..._blocks.chunks import Chunks
from ..._blocks.first_pass import FirstPass, Sample
from ..._typing import Array
from ..noise.model import Noise
from .continuum_template import fit_template
from .design import BaselineDesign, build_baseline_design
from .fitting import fit_baseline, shrink_baseline

# The fit is repeated if more than this fraction of the detected flux is in line-free channels.
MAX_LINE_FREE_FLUX_FRACTION = 0.03
# The repeated fit keeps this fraction of the channels at each edge, even in a crowded field.
EDGE_FRACTION = 0.12


class InitialBaselineFit(NamedTuple):
    """A baseline before shrinkage, from whose residual the noise is measured."""

    template: Baseline  #: the user's continuum template, scaled to each pixel
    fitted: Baseline  #: the fit of `design` to the template-subtracted data
    design: BaselineDesign | None

    @property
    def baseline(self) -> Baseline:
        """The sum of `fitted` and `template`."""
        return self.fitted.with_fixed_model(self.template)

    def refine_line_free(self, spectrum: Array) -> Array | None:
        """Return a smaller line-free mask if the detected ``spectrum`` overlaps it, or else None.

        A faint or compact line is undetected in the principal spectra, and biases the offset.
        On a structured continuum, a detection in the line-free channels is more likely structure.
        """
        if self.design is None or not self.fitted.size or self.design.is_structured:
            return None
        line_free = self.design.line_free
        if not spectrum[line_free].sum() > MAX_LINE_FREE_FLUX_FRACTION * spectrum.sum():
            return None
        refined = line_free & (spectrum == 0)
        # The edges are kept, so that the baseline is constrained on both sides of the lines.
        indices = np.flatnonzero(line_free)
        count = int(np.ceil(min(EDGE_FRACTION * len(line_free), len(indices) / 2)))
        refined[indices[:count]] = refined[indices[-count:]] = True
        return refined if refined.sum() < line_free.sum() else None

    def apply_shrinkage(self, noise: Noise, sample: Sample) -> tuple[Baseline, Sample]:
        """Return the shrunken baseline, and ``sample`` with it subtracted instead of `baseline`."""
        if self.design is None or not self.fitted.size:
            return self.baseline, sample
        shrunken = shrink_baseline(self.fitted, self.design, noise)
        delta = self.fitted.evaluate_pixels(sample.pixels) - shrunken.evaluate_pixels(sample.pixels)
        return shrunken.with_fixed_model(self.template), sample._replace(data=sample.data + delta)


def fit_initial_baseline(
    chunks: Chunks,
    first_pass: FirstPass,
    sample: Sample,
    order: Any,
    continuum: Array | ChunkReader | None,
    line_free: Array | None,
) -> InitialBaselineFit:
    """Select a baseline model from ``sample``, and fit it to each pixel of ``first_pass``.

    ``order`` is a polynomial order, "auto", or None for no fitted baseline. ``continuum`` is a
    template, if any. ``line_free`` is a (channels,) mask, or None to determine it from the data.
    """
    footprint, valid_channels, _ = first_pass
    template = fitted = Baseline.create_empty(len(valid_channels), footprint.shape)
    data, design = sample.data, None
    if continuum is not None:
        constant = build_baseline_design(data, valid_channels, 0, line_free)
        assert constant is not None
        template = fit_template(continuum, chunks, footprint, constant.line_free, sample.pixels)
        chunks = chunks.with_cleaning(chunks.fill_value, template)
        data = data - template.evaluate_pixels(sample.pixels)
    if order is not None:
        order = None if order == "auto" else order
        design = build_baseline_design(data, valid_channels, order, line_free)
    if design is not None:
        fitted = fit_baseline(design, chunks, footprint)
    return InitialBaselineFit(template, fitted, design)

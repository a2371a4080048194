"""The fraction of each factor's profile that a pixel has observed.

A model can interpolate over scattered blanks, and over a truncated line wing. It cannot supply a
line that a pixel has hardly observed, as in a mosaic of several tunings, so that part of the
profile does not count as flux.
"""

import numpy as np
from scipy.ndimage import maximum_filter1d

from .._blocks.block import Block
from .._blocks.runners import Blocks
from .._numerics.peaks import split_into_lines
from .._typing import Array

# A blank within this many channels of an observed one counts as observed.
MAX_BLANK_DISTANCE = 4
# None of a line's missing flux is filled in below the first of these observed fractions of the
# line, and all of it above the second.
FILL_FRACTION_RAMP = 0.5, 0.8


def compute_coverage(blocks: Blocks, profiles: Array) -> Array:
    """Return the (rank, pixels) fraction of each profile that counts as flux in ``blocks``.

    ``profiles`` is (rank, channels). Each of the lines in a profile is assessed separately.
    """
    lines, factor_indices = [], []
    for k, profile in enumerate(profiles.clip(0)):
        for channels in split_into_lines(profile):
            lines.append(np.zeros(len(profile), np.float32))
            lines[-1][channels] = profile[channels] / max(profile.sum(), 1e-300)
            factor_indices.append(k)
    membership = np.eye(len(profiles), dtype=np.float32)[factor_indices].T
    return blocks.gather(_compute_block_coverage, np.array(lines), membership)[0]


def _compute_block_coverage(block: Block, lines: Array, membership: Array) -> tuple[Array]:
    """Return `compute_coverage` for the pixels of ``block``, as a tuple of one array.

    ``lines`` is (lines, channels), normalized so that each factor's lines sum to 1.
    ``membership`` is (rank, lines), and is 1 where a line belongs to a factor.
    """
    if block.is_separable:
        return (np.ones((len(membership), len(block.sigma)), np.float32),)
    is_observed = (block.get_data_weights() > 0) | ~block.weights.valid_channels[:, None]
    areas = lines.sum(1, keepdims=True)
    near = lines @ maximum_filter1d(is_observed.view(np.uint8), 2 * MAX_BLANK_DISTANCE + 1, axis=0)
    fill = np.interp(near / areas.clip(1e-30), FILL_FRACTION_RAMP, (0, 1)).astype(np.float32)
    observed = lines @ is_observed
    return (membership @ (observed + fill * (areas - observed)),)

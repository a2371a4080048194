"""Random draws of the errors of the fields, from their normal equations alone.

No cube is simulated or read. The error of a field has two parts: the noise that passes the
regularization, and the true structure that the regularization removes. Both are drawn as random
right-hand sides of the penalized normal equations, which are then solved as in the fit.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._blocks.runners import map_in_threads
from .._numerics.linear import get_diagonal_indices, get_pair_indices, get_unpack_indices
from .._preprocess.noise.model import Noise
from .._typing import Array
from . import kernels
from .field_solver import solve_field_step
from .fields import get_tensions, get_units, split_fields
from .model import DopplerModel, split_batches
from .optimizer import MAX_LOG_DEPTH, decouple_depths
from .profiles import as_float32
from .thin_plate import draw_penalty_gradient

# The fit does not penalize the curvature that neighbouring pixels share, so a field follows the
# data as an ordinary thin plate with this fraction of its weight would. `benchmarks maps` checks
# this value against the true errors.
EFFECTIVE_WEIGHT_FRACTION = 0.35


def is_fixed_thin(model: DopplerModel, amplitudes: Array) -> Array:
    """Return the (rank,) mask of components whose optical depth is fixed at zero.

    That is so if the hyperfine structure is unresolved and the fitted depth is zero in every pixel.
    ``amplitudes``, (rows, pixels), weight the mean positions and widths.
    """
    if not (model.profiles.has_optical_depth and len(model.line_list.offsets) > 1):
        return np.zeros(model.rank, bool)
    is_resolved = model.line_list.has_resolved_groups(model.profiles, model.sum_rows(amplitudes))
    return ~(is_resolved | model.profiles.log_depths.any(1))


def draw_models(
    model: DopplerModel, amplitudes: Array, noise: Noise, generators: list[np.random.Generator]
) -> Iterator[DopplerModel]:
    """Yield copies of ``model`` whose fields are perturbed by draws of their errors.

    Parameters
    ----------
    model : DopplerModel
        The fitted model. It is yielded unchanged if its fields come from another cube.
    amplitudes : (rows, pixels) array
        The fitted amplitudes, not divided by the noise.
    noise : Noise
        The noise of the fitted pixels.
    generators : list of numpy.random.Generator
        One for each draw.
    """
    if model.options.has_fixed_fields:
        yield from (model for _ in generators)
        return
    profiles, regularization, mask = model.profiles, model.state.regularization, noise.mask
    assert regularization.weights is not None and regularization.noise_areas is not None
    units = get_units(model.options.fields, model.rank)
    tensions = get_tensions(model.options.fields, model.rank, mask.box_mask.shape)
    row_count = len(units)
    A = _build_normal_matrices(model, amplitudes, noise)
    fixed_rows = decouple_depths(A, is_fixed_thin(model, amplitudes), row_count)
    cholesky = _compute_cholesky(A, row_count) * np.float32(noise.correlation.length**0.5)
    weights = EFFECTIVE_WEIGHT_FRACTION * regularization.weights * units**2
    # The weights include the variance inflation due to the noise's correlation.
    prior_scales = np.sqrt(weights * regularization.noise_areas * noise.correlation.length)
    # The leading rows of the stack vary over the sky: all of them, or only the velocities.
    smooth_count = row_count if model.options.widths else model.rank
    smooth = slice(smooth_count)
    noise_shape = row_count, *noise.correlation.pad_shape(mask.box_mask.shape)

    def draw_model(rng: np.random.Generator) -> DopplerModel:
        """Return ``model`` with one draw of the errors added to its fields."""
        unit_noise = rng.standard_normal(noise_shape, np.float32)
        unit_noise = mask.extract_from_box(noise.correlation.correlate_images(unit_noise))
        B = np.zeros_like(unit_noise)
        for element, row, column in zip(cholesky, *get_pair_indices(row_count)):
            B[row] += element * unit_noise[column]
        images = mask.embed_in_box(B)
        for image, scale, tension in zip(images, prior_scales, tensions):
            image += np.float32(scale) * draw_penalty_gradient(image.shape, tension, rng)
        errors = np.zeros_like(B)
        matrices = mask.embed_in_box(A[: smooth_count * (smooth_count + 1) // 2]).copy()
        step = solve_field_step(matrices, images[smooth], weights[smooth], tensions[smooth])
        errors[smooth] = mask.extract_from_box(step)
        for row in range(smooth_count, row_count):  # These have one value for the whole map.
            curvature = A[get_diagonal_indices(row_count)[row]].sum(dtype=float)
            errors[row] = B[row].sum(dtype=float) / max(curvature, 1e-30)
        errors[fixed_rows] = 0
        changes = split_fields(errors * units[:, None], model.rank)
        max_log_widths = profiles.log_widths.max(1, keepdims=True) + 1
        depth_changes = changes["log_depth"].reshape(model.rank, -1)
        perturbed = profiles.with_changes(
            shifts=profiles.shifts + changes["velocity"],
            log_widths=(profiles.log_widths + changes["log_width"]).clip(0, max_log_widths),
            log_depths=(profiles.log_depths + depth_changes).clip(0, MAX_LOG_DEPTH),
        )
        return model.with_state(replace(model.state, profiles=perturbed))

    yield from map_in_threads(draw_model, generators, max_tasks=2)


def _build_normal_matrices(model: DopplerModel, amplitudes: Array, noise: Noise) -> Array:
    """Return the packed (pairs, pixels) Gauss-Newton matrices for the fields of ``model``.

    They depend on the (rows, pixels) ``amplitudes`` and on ``noise``, but not on the data.
    """
    # Profiles of unit area stay within the range of float32, whatever the cube's unit.
    areas = model.compute_areas().clip(1e-300)
    G = amplitudes * model.expand_rows(areas)[:, None] / noise.sigma
    profiles = model.scale_profiles(1 / areas).row_profiles
    scale = noise.channel_scale.astype(np.float32)
    batches = []
    for pixels in split_batches(np.arange(G.shape[1]), len(scale)):
        zeros = np.zeros((len(pixels), len(scale)), np.float32)
        per_pixel = as_float32(G[:, pixels], np.ones(len(pixels)), 0 * G[:, pixels])
        table = profiles.select_pixels(pixels).table
        A, B = kernels.build_field_equations((zeros, zeros[:0], scale), table, *per_pixel)
        batches.append(model.line_list.reduce_equations(A, B, model.rank)[0])
    return np.hstack(batches)


def _compute_cholesky(A: Array, size: int) -> Array:
    """Return the packed Cholesky factors of ``A``: packed, possibly singular, of order ``size``."""
    index = get_unpack_indices(size)
    L = np.zeros_like(A)
    for row, column in zip(*get_pair_indices(size)):
        pair = index[row, column]
        products = np.einsum("ji,ji->i", L[index[row, :column]], L[index[column, :column]])
        if row == column:
            L[pair] = np.sqrt(np.maximum(A[pair] - products, 1e-4 * np.abs(A[pair])))
        else:
            pivot = L[index[column, column]]
            np.divide(A[pair] - products, pivot, out=L[pair], where=pivot > 0)
    return L

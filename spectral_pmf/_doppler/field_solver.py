"""Conjugate gradients for the Gauss-Newton step on the fields, under their thin-plate penalty.

The preconditioner is additive and multilevel: it sums diagonal solutions on a pyramid of ever
coarser grids, which makes the cost linear in the number of pixels.
"""

from typing import NamedTuple

import numpy as np

from .._numerics.kernels import compile_kernel
from .._numerics.linear import get_diagonal_indices
from .._typing import Array
from .thin_plate import apply_penalty_matrix

# An approximate solution is enough, since the next step of the fit corrects the remaining error.
MAX_CG_STEPS = 12
# The iteration also stops when the residual's norm falls to this fraction of its initial value.
CG_TOLERANCE = 0.02
# The central element of the biharmonic stencil.
BIHARMONIC_DIAGONAL = 20
# Integrals of the squared value, curvature and slope of the spline of one coarse grid point.
SPLINE_VALUE_INTEGRAL = 0.185
SPLINE_CURVATURE_INTEGRAL = 1.73
SPLINE_SLOPE_INTEGRAL = 0.42
# These are NumPy bools, since numba would compile `_resample_grid` again for each literal bool.
TO_FINE = np.True_
TO_COARSE = np.False_


def solve_field_step(A: Array, rhs: Array, weights: Array, tensions: Array) -> Array:
    """Return the step ``d`` that approximately minimizes ``d'Ad - 2 rhs'd + penalty(d)``.

    Parameters
    ----------
    A : ndarray
        The packed (pairs, rows, columns) normal matrices, in float32. They are rescaled in place.
    rhs : ndarray
        The (fields, rows, columns) right-hand sides, in float32. They are overwritten.
    weights, tensions : ndarray
        The (fields,) weights and tensions of the thin-plate penalty.
    """
    # Scaling to order one keeps the squares of bright data within the range of float32.
    scale = max(float(A.max()), float(weights.min()))
    A /= np.float32(scale)
    rhs /= np.float32(scale)
    weights = weights / scale
    pyramid = _build_pyramid(A, weights, tensions)
    step = np.zeros_like(rhs)
    direction = np.zeros_like(rhs)
    # scipy's solver takes longer to call than a small map takes to solve.
    # The buffer holds the preconditioned residual, and then the matrix times the direction.
    buffer = pyramid.values[: rhs.size].reshape(rhs.shape)
    initial_norm2 = 0.0
    previous_norm2 = np.inf
    matrices = A.reshape(len(A), -1)
    vectors = tuple(array.reshape(len(rhs), -1) for array in (direction, buffer, step, rhs))
    for _ in range(MAX_CG_STEPS):
        norm2 = _precondition_residual(pyramid, rhs.reshape(-1))
        initial_norm2 = initial_norm2 or norm2
        if not norm2 > CG_TOLERANCE**2 * initial_norm2:
            break
        direction *= np.float32(norm2 / previous_norm2)
        direction += buffer
        apply_penalty_matrix(direction, weights, tensions, buffer)
        if not _advance_solution(matrices, vectors, previous_norm2 := norm2):
            break
    return step


class _Pyramid(NamedTuple):
    """The preconditioner's grids, from the finest to a single pixel, flattened and concatenated."""

    values: Array  #: work array
    inverse_diagonal: Array  #: reciprocal of the equations' diagonal on each grid
    layout: Array  #: (levels, 5) start, stop and (fields, rows, columns) shape of each grid


def _build_pyramid(A: Array, weights: Array, tensions: Array) -> _Pyramid:
    """Build the preconditioner for the equations of `solve_field_step`, given its arguments."""
    shapes = [(len(weights), *A.shape[1:])]
    while max(shapes[-1][1:]) > 1:
        field_count, ny, nx = shapes[-1]
        shapes.append((field_count, (ny + 1) // 2, (nx + 1) // 2))
    offsets = np.cumsum([0, *np.prod(shapes, axis=1)])
    layout = np.column_stack([offsets[:-1], offsets[1:], shapes])
    diagonal = np.empty(offsets[-1], np.float32)
    for image, pair in zip(_get_grid(diagonal, layout, 0), get_diagonal_indices(len(weights))):
        image[:] = A[pair]
    _restrict_grids(diagonal, layout)
    diagonal[layout[0, 1] :] *= SPLINE_VALUE_INTEGRAL
    curvature_terms = SPLINE_CURVATURE_INTEGRAL / 4 ** np.arange(len(layout))
    penalty_diagonal = curvature_terms[:, None] + SPLINE_SLOPE_INTEGRAL * tensions
    penalty_diagonal[0] = BIHARMONIC_DIAGONAL
    image_sizes = (layout[:, 3] * layout[:, 4]).repeat(len(weights))
    diagonal += (penalty_diagonal * weights).astype(np.float32).repeat(image_sizes)
    return _Pyramid(np.empty_like(diagonal), np.reciprocal(diagonal, out=diagonal), layout)


@compile_kernel
def _get_grid(grids: Array, layout: Array, level: int) -> Array:
    """Return a (fields, rows, columns) view of one ``level`` of the concatenated ``grids``."""
    shape = layout[level, 2], layout[level, 3], layout[level, 4]
    return grids[layout[level, 0] : layout[level, 1]].reshape(shape)


@compile_kernel
def _restrict_grids(grids: Array, layout: Array) -> None:
    """Set each coarser level of ``grids`` to the restriction of the previous one, in place."""
    for level in range(1, len(layout)):
        fine = _get_grid(grids, layout, level - 1)
        _resample_grid(fine, _get_grid(grids, layout, level), TO_COARSE)


@compile_kernel
def _precondition_residual(pyramid: _Pyramid, residual: Array) -> float:
    """Write ``z``, the preconditioned flat ``residual``, to the finest grid of ``pyramid.values``.

    Returns ``residual @ z``, the squared norm of the residual in the preconditioner's metric.
    """
    z, inverse_diagonal, layout = pyramid
    for i in range(len(residual)):
        z[i] = residual[i]
    _restrict_grids(z, layout)
    for i in range(len(z)):
        z[i] *= inverse_diagonal[i]
    for level in range(len(layout) - 2, -1, -1):
        _resample_grid(_get_grid(z, layout, level), _get_grid(z, layout, level + 1), TO_FINE)
    norm2 = 0.0
    for i in range(len(residual)):
        norm2 += np.float64(residual[i]) * z[i]
    return norm2


@compile_kernel
def _advance_solution(A: Array, vectors: tuple, norm2: float) -> bool:
    """Move the solution to the minimum along the search direction, and return whether one exists.

    Parameters
    ----------
    A : ndarray
        The packed (pairs, pixels) normal matrices.
    vectors : tuple of ndarray
        The search direction, its product with the penalty matrix, the solution and the residual,
        each (fields, pixels). The last three are updated in place.
    norm2 : float
        The result of `_precondition_residual`.
    """
    direction, product, solution, residual = vectors
    field_count, n_pixels = direction.shape
    curvature = 0.0
    for k in range(field_count):
        for j in range(field_count):
            pair = k * (k + 1) // 2 + j if j < k else j * (j + 1) // 2 + k
            for i in range(n_pixels):
                product[k, i] += A[pair, i] * direction[j, i]
        for i in range(n_pixels):
            curvature += np.float64(direction[k, i]) * product[k, i]
    step_size = np.float32(norm2 / curvature if curvature > 0 else 0)
    for k in range(field_count):
        for i in range(n_pixels):
            solution[k, i] += step_size * direction[k, i]
            residual[k, i] -= step_size * product[k, i]
    return curvature > 0


@compile_kernel
def _resample_grid(fine: Array, coarse: Array, to_fine: bool) -> None:
    """Apply the multigrid prolongation if ``to_fine``, or else its transpose, the restriction.

    The prolongation adds the spline interpolation of ``coarse`` to ``fine``, with the taps
    (10, 5, 1) / 16 along each axis. The restriction overwrites ``coarse``. Both arrays are
    (fields, rows, columns), and ``coarse`` has half the rows and columns, rounded up.
    """
    field_count, ny, nx = fine.shape
    height, width = coarse.shape[1:]
    row = np.empty(width + 2)
    fine_row = np.zeros(2 * width + 4)
    for k in range(field_count):
        for y in range(0 if to_fine else height):
            for x in range(width):
                coarse[k, y, x] = 0
        for y in range(ny):
            middle = y // 2
            near = min(max(middle + 2 * (y % 2) - 1, 0), height - 1)
            far = min(max(middle - 2 * (y % 2) + 1, 0), height - 1)
            if to_fine:
                for x in range(width):
                    neighbours = 5 * coarse[k, near, x] + coarse[k, far, x]
                    row[x + 1] = 10 * coarse[k, middle, x] + neighbours
                row[0] = row[1]
                row[width + 1] = row[width]
                for x in range(width):
                    fine_row[2 * x] = 10 * row[x + 1] + 5 * row[x] + row[x + 2]
                    fine_row[2 * x + 1] = 10 * row[x + 1] + 5 * row[x + 2] + row[x]
                for x in range(nx):
                    fine[k, y, x] += fine_row[x] / 256
            else:
                for x in range(nx):
                    fine_row[x + 2] = fine[k, y, x] / 256
                for x in range(width):
                    centre = fine_row[2 * x + 2] + fine_row[2 * x + 3]
                    neighbours = fine_row[2 * x + 1] + fine_row[2 * x + 4]
                    row[x] = 10 * centre + 5 * neighbours + fine_row[2 * x] + fine_row[2 * x + 5]
                row[0] += 5 * fine_row[2] + fine_row[3]
                row[width - 1] += 5 * fine_row[2 * width + 1] + fine_row[2 * width]
                for coarse_y, tap in ((middle, 10), (near, 5), (far, 1)):
                    for x in range(width):
                        coarse[k, coarse_y, x] += tap * row[x]

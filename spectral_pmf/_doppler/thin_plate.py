"""The thin-plate penalty that keeps the fields smooth over the sky.

Fields are (fields, rows, columns) images. The penalty is the sum of the squared second differences,
which leaves a linear gradient free, plus a small *tension* times the squared first differences,
which keeps a field constant far from any data. The local mean of the second differences is
penalized less, so that a smooth maximum or minimum is not flattened.
"""

from functools import cache

import numpy as np

from .._numerics.kernels import compile_kernel
from .._typing import Array

# This fraction of the local mean of the second differences is exempt from the penalty.
MEAN_CURVATURE_DISCOUNT = 0.9
# The side of the box for that mean, in smoothing lengths.
BOX_SIDE_LENGTHS = 3.0


def evaluate_penalty(fields: Array, tensions: Array, lengths: Array | None) -> tuple[Array, Array]:
    """Evaluate the unweighted penalty of each of ``fields``, given its element of ``tensions``.

    ``lengths`` holds each field's smoothing length in pixels. If it is None, the local mean
    curvature is penalized in full. A very smooth field needs double precision, so the fields are
    evaluated one at a time to save memory.

    Returns
    -------
    gradients : ndarray
        Half the gradient of each penalty, in float32, with the shape of ``fields``.
    penalties : ndarray
        The (fields,) penalties.
    """
    gradients = np.empty(fields.shape, np.float32)
    penalties = np.empty(len(fields))
    for k, field in enumerate(fields):
        buffer = np.empty((1, *field.shape))
        gradient = apply_penalty_matrix(field[None], np.ones(1), tensions[k : k + 1], buffer)[0]
        side = 1 if lengths is None else round(BOX_SIDE_LENGTHS * lengths[k]) | 1
        if side > 1:
            _subtract_mean_curvature(np.ascontiguousarray(field), side, gradient)
        gradients[k] = gradient
        penalties[k] = np.vdot(field, gradient)
    return gradients, penalties


@compile_kernel
def _subtract_mean_curvature(field: Array, side: int, gradient: Array) -> None:
    """Subtract the term of the local mean curvature from the penalty's ``gradient``, in place.

    The mean is a box filter of ``side`` pixels, applied twice to the second differences of the
    2-D ``field``.
    """
    ny, nx = field.shape
    # Each second difference is a difference along (ay, ax), and then one along (by, bx).
    for ay, ax, by, bx, weight in ((1, 0, 1, 0, 1), (0, 1, 0, 1, 1), (1, 0, 0, 1, 2)):
        row_count = ny - ay - by
        column_count = nx - ax - bx
        if row_count < 1 or column_count < 1:
            continue
        curvature = np.empty((row_count, column_count))
        for y in range(row_count):
            for x in range(column_count):
                outer_sum = field[y, x] + field[y + ay + by, x + ax + bx]
                curvature[y, x] = outer_sum - field[y + ay, x + ax] - field[y + by, x + bx]
        for _ in range(4):
            curvature = _smooth_and_transpose(curvature, side)
        for y in range(row_count):
            for x in range(column_count):
                discount = MEAN_CURVATURE_DISCOUNT * weight * curvature[y, x]
                gradient[y, x] -= discount
                gradient[y + ay + by, x + ax + bx] -= discount
                gradient[y + ay, x + ax] += discount
                gradient[y + by, x + bx] += discount


@compile_kernel
def _smooth_and_transpose(image: Array, side: int) -> Array:
    """Return the transposed running mean of ``image`` over ``side`` rows, reflected at the ends."""
    ny, nx = image.shape
    means = np.empty((nx, ny))
    total = np.zeros(nx)
    for y in range(1 - side, ny):
        entering = (y + side // 2) % (2 * ny)
        leaving = (y - side // 2) % (2 * ny)
        entering = min(entering, 2 * ny - 1 - entering)
        leaving = min(leaving, 2 * ny - 1 - leaving)
        for x in range(nx):
            total[x] += image[entering, x]
        for x in range(nx if y >= 0 else 0):
            means[x, y] = total[x] / side
            total[x] -= image[leaving, x]
    return means


def apply_difference_adjoint(values: Array, axis: int) -> Array:
    """Apply minus the transpose of `numpy.diff` to ``values``, which lengthens ``axis`` by one."""
    return np.diff(values, axis=axis, prepend=0.0, append=0.0)


def draw_penalty_gradient(
    shape: tuple[int, ...], tension: float, rng: np.random.Generator
) -> Array:
    """Draw a Gaussian image of ``shape`` whose covariance is the penalty matrix with ``tension``.

    This is the distribution of half the penalty's gradient, for a field drawn from the prior.
    """
    gradient = np.zeros(shape, np.float32)
    for axes, weight in (((0, 0), 1), ((1, 1), 1), ((0, 1), 2), ((0,), tension), ((1,), tension)):
        difference_shape = np.subtract(shape, np.bincount(axes, minlength=2))
        if difference_shape.min() > 0:
            values = rng.standard_normal(difference_shape, np.float32)
            for axis in axes:
                values = apply_difference_adjoint(values, axis)
            gradient += np.sqrt(weight) * values
    return gradient


def compute_penalty_spectrum(shape: tuple[int, int]) -> Array:
    """Return the penalty of each unit Fourier mode of an image of ``shape``, in FFT order."""
    return np.add.outer(*(2 - 2 * np.cos(2 * np.pi * np.fft.fftfreq(n)) for n in shape)) ** 2


def estimate_effective_dof(hessian: Array, weights: Array) -> Array:
    """Return each field's effective degrees of freedom under the (fields,) penalty ``weights``.

    ``hessian`` is the (fields, pixels) diagonal of the data's normal equations.
    """
    log_ratios = np.log(np.maximum(hessian / weights[:, None], 1e-30))
    return np.interp(log_ratios, *_build_dof_table(), left=0).sum(1)


@cache
def _build_dof_table() -> tuple[Array, Array]:
    """Return a grid of ``log(hessian / weight)``, and the degrees of freedom per pixel on it."""
    log_ratios = np.linspace(-12, 10, 45)
    spectrum = compute_penalty_spectrum((256, 256)).ravel()
    dof = [np.mean(1 / (1 + spectrum * np.exp(-log_ratio))) for log_ratio in log_ratios]
    # The image is too small for stronger smoothing, so the continuum limit is used there.
    low_log_ratios = np.linspace(-36, -12.5, 48)
    return np.append(low_log_ratios, log_ratios), np.append(np.exp(low_log_ratios / 2) / 8, dof)


@compile_kernel
def apply_penalty_matrix(f: Array, weights: Array, tensions: Array, out: Array) -> Array:
    """Write half the gradient of each field's weighted penalty to ``out``, and return ``out``.

    ``f`` holds the fields, and ``weights`` and ``tensions`` have one element per field. The local
    mean curvature is penalized in full.
    """
    field_count, ny, nx = f.shape
    out.fill(0)
    # Zero-padded second, first and mixed differences of one row.
    fxx = np.zeros(nx + 2)
    fx = np.zeros(nx + 1)
    fxy = np.zeros(nx + 1)
    for k in range(field_count):
        w = weights[k]
        tension = tensions[k]
        for y in range(ny):
            for x in range(nx - 2):
                fxx[x + 2] = f[k, y, x] - 2 * f[k, y, x + 1] + f[k, y, x + 2]
            for x in range(nx - 1):
                fx[x + 1] = tension * (f[k, y, x + 1] - f[k, y, x])
            for x in range(nx):
                fxxxx = fxx[x] - 2 * fxx[x + 1] + fxx[x + 2]
                out[k, y, x] += w * (fxxxx + fx[x] - fx[x + 1])
            if y + 1 == ny:
                continue
            for x in range(nx - 1):
                upper = f[k, y + 1, x + 1] - f[k, y + 1, x]
                lower = f[k, y, x + 1] - f[k, y, x]
                fxy[x + 1] = 2 * (upper - lower)
            below = max(y - 1, 0)
            is_interior = 1.0 if y else 0.0
            # The buffers are reused: fx for the second difference along y, and fxx for the terms
            # that act through a first difference along y.
            for x in range(nx):
                fy = f[k, y + 1, x] - f[k, y, x]
                fx[x] = w * is_interior * (fy - f[k, y, x] + f[k, below, x])
                fxx[x] = w * (tension * fy + fxy[x] - fxy[x + 1])
            for x in range(nx):
                out[k, below, x] += fx[x]
            for x in range(nx):
                out[k, y, x] -= 2 * fx[x] + fxx[x]
            for x in range(nx):
                out[k, y + 1, x] += fx[x] + fxx[x]
            fx[0] = fxx[0] = fxx[1] = 0
    return out

"""Compiled filters of float32 (channels, rows, columns) cubes, with reflecting boundaries.

The caller supplies the output arrays, because allocating them costs more than the arithmetic.
"""

import numpy as np

from .._typing import Array
from .kernels import compile_kernel

# Lower limit of the local power, because arithmetic on nearly subnormal numbers is slow.
MIN_LOCAL_POWER = 1e-12


@compile_kernel
def extract_spatial_detail(cube: Array, step: int, detail: Array) -> Array:
    """Apply one level of the à trous wavelet transform to both spatial axes of ``cube``.

    ``cube`` is smoothed in place with the kernel [1/4, 1/2, 1/4], whose taps are ``step`` pixels
    apart. The original minus the smoothed cube is written to ``detail``, which is returned.
    """
    m, ny, nx = cube.shape
    padded = np.empty(nx + 2 * step, np.float32)
    shift = np.uint64(step)
    for c in range(m):
        for y in range(ny):
            below = _mirror_index(y - step, ny)
            above = _mirror_index(y + step, ny)
            for x in range(np.uint64(nx)):
                padded[x + shift] = _sum_taps(cube[c, below, x], cube[c, y, x], cube[c, above, x])
            _mirror_margins(padded, nx)
            for x in range(np.uint64(nx)):
                smoothed = _sum_taps(padded[x], padded[x + shift], padded[x + shift + shift])
                detail[c, y, x] = cube[c, y, x] - smoothed
        _subtract_image(cube[c], detail[c])
    return detail


@compile_kernel
def extract_spectral_detail(cube: Array, step: int, detail: Array) -> Array:
    """Apply one level of the à trous wavelet transform to the spectral axis of ``cube``.

    ``cube`` is smoothed in place with the kernel [1/4, 1/2, 1/4], whose taps are ``step`` channels
    apart. The original minus the smoothed cube is written to ``detail``, which is returned.
    """
    m, ny, nx = cube.shape
    for c in range(m + step):
        before = _mirror_index(c - step, m)
        after = _mirror_index(c + step, m)
        for y in range(ny if c < m else 0):
            for x in range(nx):
                smoothed = _sum_taps(cube[before, y, x], cube[c, y, x], cube[after, y, x])
                detail[c, y, x] = cube[c, y, x] - smoothed
        if c >= step:  # No later channel reads channel c - step.
            _subtract_image(cube[c - step], detail[c - step])
    return detail


@compile_kernel
def compute_local_power(cube: Array, box_channels: int, side: int, out: Array) -> None:
    """Write to ``out`` the mean square of ``cube`` in a box around each voxel.

    The box spans ``box_channels`` channels and ``side`` by ``side`` pixels; both are odd. This is
    several times faster than `scipy.ndimage.uniform_filter`, which filters one line at a time.
    """
    m, ny, nx = cube.shape
    # Running sums need double precision, or the rounding error of a bright line would persist.
    plane_sums = np.zeros((ny, nx))
    row_sums = np.zeros(nx)
    padded = np.empty(nx + side - 1, np.float32)
    margin = np.uint64(side // 2)
    inverse_volume = 1 / (box_channels * side * side)
    for c in range(1 - box_channels, m):
        _add_squares(plane_sums, cube[_mirror_index(c + box_channels // 2, m)], 1.0)
        if c < 0:
            continue
        row_sums[:] = 0
        for y in range(1 - side, ny):
            entering = _mirror_index(y + side // 2, ny)
            for x in range(np.uint64(nx)):
                row_sums[x] += plane_sums[entering, x]
            if y < 0:
                continue
            leaving = _mirror_index(y - side // 2, ny)
            for x in range(np.uint64(nx)):
                padded[x + margin] = max(row_sums[x] * inverse_volume, MIN_LOCAL_POWER)
                row_sums[x] -= plane_sums[leaving, x]
            _sum_moving_window(padded, out[c, y])
        _add_squares(plane_sums, cube[_mirror_index(c - box_channels // 2, m)], -1.0)


@compile_kernel
def _mirror_index(index: int, size: int) -> int:
    """Map ``index`` into ``range(size)`` by reflection, repeating the edge element."""
    index %= 2 * size
    return min(index, 2 * size - 1 - index)


@compile_kernel
def _add_squares(total: Array, image: Array, sign: float) -> None:
    """Add ``sign * image**2`` to the float64 array ``total``, in place."""
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            total[y, x] += sign * np.float64(image[y, x]) ** 2


@compile_kernel
def _mirror_margins(padded: Array, nx: int) -> None:
    """Fill the margins of ``padded`` by reflecting its central ``nx`` elements, in place."""
    margin = (len(padded) - nx) // 2
    for step in range(margin):
        padded[step] = padded[margin + _mirror_index(step - margin, nx)]
        padded[margin + nx + step] = padded[margin + _mirror_index(nx + step, nx)]


@compile_kernel
def _sum_moving_window(padded: Array, out: Array) -> None:
    """Write to ``out`` the moving sum of the row in the centre of ``padded``.

    The window is ``len(padded) - len(out) + 1`` elements wide. The margins are overwritten.
    """
    nx = len(out)
    _mirror_margins(padded, nx)
    for x in range(np.uint64(nx)):
        out[x] = padded[x]
    for step in range(np.uint64(1), np.uint64(len(padded) - nx + 1)):
        for x in range(np.uint64(nx)):
            out[x] += padded[x + step]


@compile_kernel
def _sum_taps(before: np.float32, value: np.float32, after: np.float32) -> np.float32:
    """Return the mean of three samples with the weights [1/4, 1/2, 1/4]."""
    return np.float32(0.5) * value + np.float32(0.25) * (before + after)


@compile_kernel
def _subtract_image(image: Array, detail: Array) -> None:
    """Subtract ``detail`` from ``image``, in place."""
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            image[y, x] -= detail[y, x]

"""Compiled kernels of the Doppler model, whose line profiles shift and broaden in each pixel.

A profile is a cubic B-spline, so it shifts by any fraction of a channel and stays non-negative.
Its coefficients are tabulated at several widths (*levels*), between which each pixel interpolates.
The data are pixel-major, (pixels, channels), since each pixel has its own shift and width.

The kernels share these arguments and symbols. Their input arrays are float32.

``block``
    The tuple ``(data, W, scale)``. ``data`` is premultiplied by the weights ``W``, which have no
    rows if all are one. ``scale`` is the (channels,) factor that scales the model to unit noise.
``G``
    The (rank, pixels) amplitudes.
``repeats``
    The (pixels,) multiplicity of each pixel in chi2. Pixels with zero are skipped.
``J``
    A (rank, 5, channels) work array with one pixel's lines and their derivatives (the Jacobian).
``bounds``
    The (rank, 2) start and stop of the channels in which ``J`` is defined.
``n``, ``m``
    The numbers of pixels and of channels. ``i`` indexes pixels, ``c`` channels and ``k`` profiles.
"""

from typing import NamedTuple

import numpy as np

from .._numerics.kernels import compile_kernel
from .._typing import Array

# A profile's wings are truncated at this fraction of its peak, far below any noise.
MIN_WING_FRACTION = 1e-5
# A Gaussian falls to MIN_WING_FRACTION at this distance from its centre.
GAUSSIAN_RADIUS_SIGMA = 4.8
# A Gaussian of smaller variance, in channels squared, is undersampled and gets a three-tap kernel.
MIN_SAMPLED_VARIANCE = 0.5
# Each row of a table has this many zeros at each end, for the spline's taps.
PADDING_CHANNELS = 4
# These are NumPy bools, since numba would compile `_evaluate_line` again for each literal bool.
WITH_GRADIENT = np.True_
NO_GRADIENT = np.False_
# The depth field is log1p(optical depth summed over the channels / OPTICAL_DEPTH_SCALE). It is zero
# for a thin line, and ln 2 for an optical depth of one in this many channels.
OPTICAL_DEPTH_SCALE = 10.0
# Saturation lowers a line, so it is multiplied by 1 + SATURATION_GAIN * its typical optical depth.
# That roughly conserves its sum of squares, so that the amplitudes hardly change with the depth.
SATURATION_GAIN = 0.7
# Below this optical depth, two terms of the Taylor series are exact in single precision.
MAX_SERIES_DEPTH = 0.01
# The rows of J[k]: the line; its derivatives with respect to the position, the level and the depth
# field; and its derivative with respect to the opacity profile in the same channel.
LINE_ROW, SHIFT_ROW, WIDTH_ROW, DEPTH_ROW, OPACITY_ROW = range(5)

BlockArrays = tuple[Array, Array, Array]


class ProfileTable(NamedTuple):
    """Each profile at several widths, and the position and width at which each pixel samples it."""

    rows: Array  #: (rank, levels, size) spline coefficients
    spans: Array  #: (rank, levels, 2) start and stop of the coefficients that are not negligible
    positions: Array  #: (rank, pixels) channel on which coefficient 0 falls
    levels: Array  #: (rank, pixels) fractional index of the level
    #: (3, rank, pixels) optical depth per unit of the profile, its derivative with respect to the
    #: depth field, and the profile's typical height. The rank is zero for optically thin lines.
    opacity: Array


@compile_kernel
def convolve_profiles(profiles: Array, variances: Array) -> tuple[Array, Array]:
    """Convolve each of the (rank, size) ``profiles`` with a series of Gaussians.

    ``variances`` is (rank, levels), in channels squared, and increases along each row.

    Returns
    -------
    rows, spans : ndarray
        The fields of a `ProfileTable`. The rows are padded equally at both ends.
    """
    rank, size = profiles.shape
    level_count = variances.shape[1]
    max_variance = 0.0
    for k in range(rank):
        max_variance = max(max_variance, variances[k, level_count - 1])
    pad = int(GAUSSIAN_RADIUS_SIGMA * max_variance**0.5) + 1 + PADDING_CHANNELS
    rows = np.zeros((rank, level_count, size + 2 * pad), np.float32)
    spans = np.empty((rank, level_count, 2), np.int64)
    taps = np.empty(2 * pad + 1, np.float32)
    for k in range(rank):
        for j in range(level_count):
            variance = variances[k, j]
            is_sampled = variance > MIN_SAMPLED_VARIANCE
            total = 0.0
            radius = int(GAUSSIAN_RADIUS_SIGMA * variance**0.5) + 1 if is_sampled else 1
            for t in range(-radius, radius + 1):
                narrow_tap = variance / 2 if t else 1 - variance
                taps[t + radius] = np.exp(-0.5 * t * t / variance) if is_sampled else narrow_tap
                total += taps[t + radius]
            for c in range(size):
                value = np.float32(profiles[k, c] / total)
                offset = np.uint64(c + pad - radius)
                for t in range(np.uint64(2 * radius + 1 if value else 0)):
                    rows[k, j, offset + t] += value * taps[t]
            peak = 0.0
            start = size + 2 * pad - PADDING_CHANNELS
            stop = PADDING_CHANNELS
            for c in range(size + 2 * pad):
                peak = max(peak, abs(rows[k, j, c]))
            for c in range(size + 2 * pad):
                if abs(rows[k, j, c]) > MIN_WING_FRACTION * peak:
                    start = min(start, c)
                    stop = c + 1
            spans[k, j, 0] = start
            spans[k, j, 1] = stop
    return rows, spans


@compile_kernel
def _evaluate_line(
    table: ProfileTable, k: int, i: int, scale: Array, J: Array, with_gradient: bool
) -> tuple:
    """Write profile ``k``, as pixel ``i`` sees it, to ``J[k, LINE_ROW]``.

    If ``with_gradient`` is true, the derivatives with respect to the fields are written too.
    ``w0`` to ``w3`` are the B-spline's weights at the fractional position ``t``, and ``d0`` to
    ``d3`` their derivatives. ``a0`` to ``a3`` are the coefficients, and ``b0`` to ``b3`` their
    change per level.

    Returns
    -------
    start, stop : int
        The range of channels that was written. The line is negligible outside it.
    """
    rows, spans, positions, levels, opacity = table
    real = np.float32
    j = min(int(levels[k, i]), rows.shape[1] - 2)
    mix = levels[k, i] - real(j)
    offset = int(np.floor(-positions[k, i]))
    t = -positions[k, i] - real(offset)
    s = real(1) - t
    w0, w3 = s * s * s / real(6), t * t * t / real(6)
    w1 = real(2 / 3) - t * t * (real(1) - t / real(2))
    w2 = real(2 / 3) - s * s * (real(1) - s / real(2))
    d0, d3 = s * s / real(2), -t * t / real(2)
    d1, d2 = t * (real(2) - real(1.5) * t), -s * (real(2) - real(1.5) * s)
    start = max(spans[k, j + 1, 0] - offset - 2, 0)
    stop = max(min(spans[k, j + 1, 1] - offset + 1, len(scale)), start)
    # Unsigned indices avoid numba's check for negative ones, which prevents vectorization.
    one = np.uint64(1)
    two = np.uint64(2)
    three = np.uint64(3)
    row = np.uint64(j)
    for step in range(np.uint64(stop - start)):
        c = np.uint64(start) + step
        p = np.uint64(start + offset - 1) + step
        a0, a1 = rows[k, row, p], rows[k, row, p + one]
        a2, a3 = rows[k, row, p + two], rows[k, row, p + three]
        b0, b1 = rows[k, row + one, p] - a0, rows[k, row + one, p + one] - a1
        b2, b3 = rows[k, row + one, p + two] - a2, rows[k, row + one, p + three] - a3
        a0, a1, a2, a3 = a0 + mix * b0, a1 + mix * b1, a2 + mix * b2, a3 + mix * b3
        J[k, LINE_ROW, c] = (w0 * a0 + w1 * a1 + w2 * a2 + w3 * a3) * scale[c]
        if with_gradient:
            J[k, SHIFT_ROW, c] = (d0 * a0 + d1 * a1 + d2 * a2 + d3 * a3) * scale[c]
            J[k, WIDTH_ROW, c] = (w0 * b0 + w1 * b1 + w2 * b2 + w3 * b3) * scale[c]
    if opacity.shape[1]:
        _apply_opacity(J[k], start, stop, scale, opacity[:, k, i], with_gradient)
    return start, stop


@compile_kernel
def _apply_opacity(
    J: Array, start: int, stop: int, scale: Array, opacity: Array, with_gradient: bool
) -> None:
    """Convert an opacity profile ``p`` to the line ``gain * (1 - exp(-t p)) / t``, in place.

    ``J`` is (5, channels) here, for a single profile, and is converted from channel ``start`` to
    ``stop``. ``opacity`` holds that profile's three values in `ProfileTable.opacity`, of which
    ``t`` is the first. If ``with_gradient`` is true, the derivatives are converted too.
    """
    real = np.float32
    t = opacity[0]
    dt_dfield = opacity[1]
    height = opacity[2]
    dgain_dt = real(SATURATION_GAIN) * height
    gain = real(1) + dgain_dt * t
    for c in range(np.uint64(start), np.uint64(stop)):
        p = J[LINE_ROW, c] / scale[c] if scale[c] > 0 else real(0)
        optical_depth = t * p
        if optical_depth < real(MAX_SERIES_DEPTH):
            transmission = real(1) - optical_depth
            value = p * (real(1) - optical_depth / real(2))
            dvalue_dt = p * p * (optical_depth / real(3) - real(0.5))
        else:
            transmission = np.exp(-optical_depth)
            value = (real(1) - transmission) / t
            dvalue_dt = (p * transmission - value) / t
        J[LINE_ROW, c] = gain * value * scale[c]
        J[OPACITY_ROW, c] = gain * transmission
        if with_gradient:
            J[SHIFT_ROW, c] *= gain * transmission
            J[WIDTH_ROW, c] *= gain * transmission
            J[DEPTH_ROW, c] = (gain * dvalue_dt + dgain_dt * value) * dt_dfield * scale[c]


@compile_kernel
def integrate_profiles(table: ProfileTable, scale: Array) -> Array:
    """Return the (rank, pixels) sums over the channels of ``table``'s profiles times ``scale``."""
    rank, n = table.positions.shape
    sums = np.zeros((rank, n), np.float32)
    J = np.empty((rank, 5, len(scale)), np.float32)
    for i in range(n):
        for k in range(rank):
            start, stop = _evaluate_line(table, k, i, scale, J, NO_GRADIENT)
            for c in range(np.uint64(start), np.uint64(stop)):
                sums[k, i] += J[k, LINE_ROW, c]
    return sums


@compile_kernel
def predict_spectra(table: ProfileTable, G: Array, scale: Array) -> Array:
    """Return the (pixels, channels) sum of the profiles in ``table`` times their amplitudes ``G``.

    Each channel is multiplied by its element of ``scale``.
    """
    rank, n = G.shape
    m = len(scale)
    spectra = np.zeros((n, m), np.float32)
    J = np.empty((rank, 5, m), np.float32)
    for i in range(n):
        for k in range(rank):
            start, stop = _evaluate_line(table, k, i, scale, J, NO_GRADIENT)
            for c in range(np.uint64(start), np.uint64(stop)):
                spectra[i, c] += G[k, i] * J[k, LINE_ROW, c]
    return spectra


@compile_kernel
def build_amplitude_equations(block: BlockArrays, table: ProfileTable) -> tuple[Array, Array]:
    """Build the normal equations for the amplitudes of the profiles in ``table``, given ``block``.

    Returns
    -------
    A, B : ndarray
        The packed (pairs, pixels) matrices, and the (rank, pixels) right-hand sides.
    """
    data, W, scale = block
    n, m = data.shape
    rank = len(table.rows)
    A = np.empty((rank * (rank + 1) // 2, n), np.float32)
    B = np.empty((rank, n), np.float32)
    J = np.empty((rank, 5, m), np.float32)
    bounds = np.empty((rank, 2), np.uint64)
    is_weighted = len(W) > 0
    for i in range(n):
        for k in range(rank):
            bounds[k, 0], bounds[k, 1] = _evaluate_line(table, k, i, scale, J, NO_GRADIENT)
            total = np.float32(0)
            for c in range(bounds[k, 0], bounds[k, 1]):
                total += J[k, LINE_ROW, c] * data[i, c]
            B[k, i] = total
            for j in range(k + 1):
                total = np.float32(0)
                for c in range(max(bounds[k, 0], bounds[j, 0]), min(bounds[k, 1], bounds[j, 1])):
                    w = W[i, c] if is_weighted else np.float32(1)
                    total += J[k, LINE_ROW, c] * J[j, LINE_ROW, c] * w
                A[k * (k + 1) // 2 + j, i] = total
    return A, B


@compile_kernel
def build_field_equations(
    block: BlockArrays, table: ProfileTable, G: Array, repeats: Array, prior_weights: Array
) -> tuple[Array, Array]:
    """Build each pixel's Gauss-Newton equations for its positions, levels and any depth fields.

    The amplitudes ``G`` are eliminated (a Schur complement), so that they follow the fields as far
    as their (rank, pixels) ``prior_weights`` allow. Before the elimination, ``S`` is one pixel's
    ``J W J'`` and ``b`` its ``J data``, with the amplitudes first. See the module's docstring for
    the other arguments.

    Returns
    -------
    A, B : ndarray
        The packed (pairs, pixels) matrices, and the (fields * rank, pixels) right-hand sides. The
        unknowns are ordered by field, and then by profile.
    """
    data, W, scale = block
    n, m = data.shape
    rank = len(G)
    zero = np.float32(0)
    has_opacity = table.opacity.shape[1] > 0
    size = (3 if has_opacity else 2) * rank
    A = np.zeros((size * (size + 1) // 2, n), np.float32)
    B = np.zeros((size, n), np.float32)
    J = np.empty((rank, 5, m), np.float32)
    bounds = np.empty((rank, 2), np.uint64)
    S = np.empty((rank + size, rank + size))
    b = np.empty(rank + size)
    is_weighted = len(W) > 0
    for i in range(n):
        if not repeats[i]:
            continue
        for k in range(rank):
            span = _evaluate_line(table, k, i, scale, J, WITH_GRADIENT) if G[k, i] > 0 else (0, 0)
            bounds[k, 0], bounds[k, 1] = span
            s0 = s1 = s2 = zero
            for c in range(bounds[k, 0], bounds[k, 1]):
                x = data[i, c]
                s0 += J[k, LINE_ROW, c] * x
                s1 += J[k, SHIFT_ROW, c] * x
                s2 += J[k, WIDTH_ROW, c] * x
            b[k] = s0
            b[rank + k] = s1
            b[2 * rank + k] = s2
            for j in range(k + 1):
                # The nine products of three rows of J[k] and of J[j], in one pass.
                s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = zero
                for c in range(max(bounds[k, 0], bounds[j, 0]), min(bounds[k, 1], bounds[j, 1])):
                    w = W[i, c] if is_weighted else np.float32(1)
                    p = J[k, LINE_ROW, c] * w
                    q = J[k, SHIFT_ROW, c] * w
                    r = J[k, WIDTH_ROW, c] * w
                    x = J[j, LINE_ROW, c]
                    y = J[j, SHIFT_ROW, c]
                    z = J[j, WIDTH_ROW, c]
                    s0, s1, s2 = s0 + p * x, s1 + p * y, s2 + p * z
                    s3, s4, s5 = s3 + q * x, s4 + q * y, s5 + q * z
                    s6, s7, s8 = s6 + r * x, s7 + r * y, s8 + r * z
                for index, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7, s8)):
                    u = index // 3 * rank + k
                    v = index % 3 * rank + j
                    S[u, v] = S[v, u] = total
        for k in range(rank if has_opacity else 0):
            b[DEPTH_ROW * rank + k] = _fill_depth_row(block, i, J, bounds, k, S)
        for u in range(size):
            rhs = b[rank + u]
            for j in range(rank):
                rhs -= S[rank + u, j] * G[j, i]
            B[u, i] = repeats[i] * G[u % rank, i] * rhs
        for k in range(rank):
            if S[k, k] > 1e-30:
                S[k, k] += prior_weights[k, i]
                for u in range(k + 1, rank + size):
                    # The pivot is inflated so that rounding cannot make the result singular.
                    multiplier = S[u, k] / (1.0001 * S[k, k])
                    for v in range(k + 1, u + 1):
                        S[u, v] -= multiplier * S[v, k]
        for u in range(size):
            for v in range(u + 1):
                product = repeats[i] * G[u % rank, i] * G[v % rank, i]
                A[u * (u + 1) // 2 + v, i] = product * S[rank + u, rank + v]
    return A, B


@compile_kernel
def _fill_depth_row(block: BlockArrays, i: int, J: Array, bounds: Array, k: int, S: Array) -> float:
    """Fill the row and column of profile ``k``'s depth field in pixel ``i``'s normal matrix ``S``.

    Returns the matching element of the right-hand side: the product of that derivative with the
    data in ``block``.
    """
    data, W, _ = block
    rank = len(J)
    derivative = J[k, DEPTH_ROW]
    for j in range(rank):
        for row in range(DEPTH_ROW + 1):
            total = np.float32(0)
            for c in range(max(bounds[k, 0], bounds[j, 0]), min(bounds[k, 1], bounds[j, 1])):
                total += derivative[c] * J[j, row, c] * (W[i, c] if len(W) else np.float32(1))
            u = DEPTH_ROW * rank + k
            v = row * rank + j
            S[u, v] = S[v, u] = total
    total = np.float32(0)
    for c in range(bounds[k, 0], bounds[k, 1]):
        total += derivative[c] * data[i, c]
    return float(total)


@compile_kernel
def sum_aligned_residuals(
    block: BlockArrays, table: ProfileTable, G: Array, repeats: Array, frame: tuple
) -> tuple:
    """Shift each pixel's residual to each profile's frame, and sum the results for each level.

    ``frame`` is ``(origins, size)``: the (rank,) index in the output of each table's coefficient 0,
    and the output's length. See the module's docstring for the other arguments.

    Returns
    -------
    residual_sums : ndarray
        The (rank, levels, size) sums of the weighted residuals times the amplitudes.
    coverage : ndarray
        The (rank, size) weight of the data on each coefficient.
    level_weights : ndarray
        The (rank, levels) sums of the squared amplitudes, increased where profiles overlap.
    position_sums : ndarray
        The (rank,) sums of ``table.positions``, with the same weights.
    """
    data, W, scale = block
    n, m = data.shape
    rank, level_count, _ = table.rows.shape
    origins, size = frame
    residual_sums = np.zeros((rank, level_count, size), np.float32)
    level_weights = np.zeros((rank, level_count))
    coverage = np.zeros((rank, size))
    position_sums = np.zeros(rank)
    channel_weights = np.zeros(m + 1, np.float32)
    J = np.empty((rank, 5, m), np.float32)
    bounds = np.empty((rank, 2), np.uint64)
    spectrum = np.empty(m, np.float32)
    residual = np.zeros(m + 2, np.float32)
    one = np.uint64(1)
    is_weighted = len(W) > 0
    for i in range(n):
        if not repeats[i]:
            continue
        for c in range(m):
            spectrum[c] = 0
        for k in range(rank):
            span = _evaluate_line(table, k, i, scale, J, NO_GRADIENT) if G[k, i] > 0 else (0, 0)
            bounds[k, 0], bounds[k, 1] = span
            for c in range(bounds[k, 0], bounds[k, 1]):
                spectrum[c] += G[k, i] * J[k, LINE_ROW, c]
        for c in range(np.uint64(m)):
            w = W[i, c] if is_weighted else np.float32(1)
            residual[c + one] = (data[i, c] - w * spectrum[c]) * scale[c]
            channel_weights[c] = w * scale[c] * scale[c]
        for k in range(rank):
            overlap = power = np.float32(0)
            for c in range(bounds[k, 0], bounds[k, 1]):
                overlap += J[k, LINE_ROW, c] * spectrum[c]
                power += J[k, LINE_ROW, c] * J[k, LINE_ROW, c]
            if not power > 0:
                continue
            j = int(table.levels[k, i] + 0.5)
            amplitude = repeats[i] * G[k, i]
            weight = amplitude * overlap / power
            level_weights[k, j] += weight
            position_sums[k] += weight * table.positions[k, i]
            line_residual = residual
            line_weights = channel_weights
            if table.opacity.shape[1]:
                # A change of the opacity profile is attenuated by the gas in front.
                line_residual = residual.copy()
                line_weights = channel_weights.copy()
                opacity = table.opacity
                gain = np.float32(1 + SATURATION_GAIN * opacity[2, k, i] * opacity[0, k, i])
                for c in range(np.uint64(m)):
                    response = J[k, OPACITY_ROW, c] if bounds[k, 0] <= c < bounds[k, 1] else gain
                    line_residual[c + one] *= response
                    line_weights[c] *= response * response
            # The shift is a linear interpolation, with the taps w0 and w1.
            shift = origins[k] - table.positions[k, i]
            offset = int(np.floor(shift))
            w1 = np.float32(amplitude * (shift - offset))
            w0 = np.float32(amplitude) - w1
            start = max(-offset, 0)
            for step in range(np.uint64(max(min(m + 1, size - offset) - start, 0))):
                source = np.uint64(start) + step
                target = np.uint64(start + offset) + step
                shifted = w0 * line_residual[source + one] + w1 * line_residual[source]
                residual_sums[k, j, target] += shifted
                coverage[k, target] += weight * line_weights[source]
    return residual_sums, coverage, level_weights, position_sums

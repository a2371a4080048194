"""Tests of the compiled kernels against NumPy and SciPy reference implementations.

Symbols follow the kernels: ``X`` is the data, ``W`` the weights, ``F`` the spectra, ``G`` the
amplitudes and ``J`` the Jacobian; ``A`` and ``B`` are the matrix and the right-hand side of the
normal equations.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from scipy.interpolate import BSpline
from scipy.optimize import lsq_linear, nnls

from spectral_pmf._blocks import first_pass
from spectral_pmf._blocks import kernels as block_kernels
from spectral_pmf._doppler import field_solver, thin_plate
from spectral_pmf._doppler import kernels as doppler_kernels
from spectral_pmf._doppler.profiles import ProfileParameters, as_float32
from spectral_pmf._numerics import filters, kernels
from spectral_pmf._numerics.binning import bin_array
from spectral_pmf._numerics.peaks import SOURCE_SADDLE_RATIO
from spectral_pmf._numerics.spikes import bin_without_spikes, interpolate_spikes
from spectral_pmf._preprocess.detection import matched_filter, segmentation
from spectral_pmf._preprocess.noise import pixels as noise_pixels
from spectral_pmf._preprocess.noise import supplied


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pack_symmetric(matrices):
    """Pack the lower triangles of (problems, rank, rank) ``matrices`` as (elements, problems)."""
    rows, columns = np.tril_indices(matrices.shape[1])
    return np.ascontiguousarray(matrices[:, rows, columns].T)


def draw_with_blanks(rng, shape, blank_fraction=0.2):
    return np.where(rng.random(shape) < blank_fraction, np.nan, rng.normal(size=shape))


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 4, 9), (3, 7, 1030), (5, 13, 40)])
def test_product_kernels_match_numpy(rng, shape):
    rank, n_channels, n_pixels = shape
    F, G, B, X = (
        rng.random(size)
        for size in ((rank, n_channels), (rank, n_pixels), (rank, n_pixels), (n_channels, n_pixels))
    )
    assert_allclose(kernels.combine_rows(F, X), F @ X)
    assert_allclose(kernels.correlate_rows(G, X), G @ X.T)
    gram, overlap = kernels.compute_gram_overlap(G, B)
    assert_allclose(gram, pack_symmetric((G @ G.T)[None]))
    assert_allclose(overlap, np.sum(G * B))
    assert_allclose(
        kernels.sum_packed_traces(gram, pack_symmetric((F @ F.T)[None])), np.sum((F.T @ G) ** 2)
    )
    assert_allclose(block_kernels.sum_column_products(G, B), (G * B).sum(0))
    assert_allclose(block_kernels.sum_weighted_squares(G, B), (G**2 / B).sum(0))


@pytest.mark.parametrize("is_shared", [True, False])
def test_sweeps_solve_bounded_least_squares(rng, is_shared):
    designs, data = rng.normal(size=(1 if is_shared else 300, 9, 3)), rng.normal(size=(300, 9))
    grams, lower_bounds = designs.mT @ designs, np.array([0, -1e30, 0])
    designs = np.broadcast_to(designs, (300, 9, 3))
    B, G = np.einsum("ick,ic->ki", designs, data, order="C"), np.zeros((3, 300))
    kernels.sweep_coordinates(pack_symmetric(grams), B, G, lower_bounds, 1e-20, 2000)
    bounds = [0, -np.inf, 0], np.inf
    assert_allclose(
        G.T, [lsq_linear(*pair, bounds, "bvls").x for pair in zip(designs, data)], atol=1e-7
    )
    forms = np.sum(np.einsum("ick,ki->ic", designs, G) ** 2, axis=1)
    assert_allclose(
        block_kernels.compute_quadratic_forms(pack_symmetric(grams), G), forms, atol=1e-12
    )


def test_fused_step_matches_nnls(rng):
    F, X, G = rng.random((3, 12)), rng.normal(1, 1, (12, 20)), np.zeros((3, 20))
    gram, B, delta_chi2 = kernels.run_uniform_step(X, F, F, G, 200)
    assert_allclose(G.T, [nnls(F.T, x)[0] for x in X.T], atol=1e-8)
    assert_allclose(gram, pack_symmetric((G @ G.T)[None]))
    assert_allclose(B, G @ X.T)
    assert_allclose(delta_chi2, np.sum(X**2) - np.sum((X - F.T @ G) ** 2))


def test_compiled_minimizer_matches_alternating_nnls(rng):
    X = rng.random((8, 2)) @ rng.random((2, 15)) + 0.05 * rng.normal(size=(8, 15))
    basis, reference_F, G = (
        np.linalg.qr(rng.normal(size=(8, 8)))[0],
        X.T[:2].clip(0),
        np.zeros((2, 15)),
    )
    F = reference_F.copy()
    chi2 = kernels.run_hals(
        (basis @ X, np.ascontiguousarray(basis), np.sum(X**2)), F, G, 1e-12, 999
    )
    for _ in range(100):
        G = np.array([nnls(reference_F.T, x)[0] for x in X.T])
        reference_F = np.array([nnls(G, x)[0] for x in X]).T
    assert_allclose(chi2, np.sum((X - (G @ reference_F).T) ** 2), rtol=1e-4)


def test_extrapolation_that_increases_chi2_is_rejected():
    state = kernels.create_momentum_state()
    assert [kernels.accept_step(state, chi2, 0.1) for chi2 in (9, 7, 8, 6)] == [1, 1, 0, 1]
    assert state[kernels.BEST_CHI2] == 6 and not kernels.has_converged(state)
    assert kernels.accept_step(state, 5.99, 0.1) and kernels.accept_step(state, 5.98, 0.1)
    assert kernels.has_converged(state)


def test_blank_voxels_are_downweighted_in_normal_equations(rng):
    F, blank = rng.random((3, 10)), rng.random((10, 6)) < 0.3
    actual = block_kernels.subtract_blanks(
        pack_symmetric((F @ F.T)[None]), F, np.nonzero(blank), 6, 0.9
    )
    assert_allclose(
        actual, pack_symmetric(np.einsum("kc,jc,ci->ikj", F, F, np.where(blank, 0.1, 1)))
    )


def test_in_place_scaling_and_weighting_match_numpy(rng):
    data, errors = draw_with_blanks(rng, (5, 9)), np.abs(draw_with_blanks(rng, (5, 9)))
    pixel_scale, channel_scale = rng.random(9), rng.random(5) * [1, 1, 0, 1, 1]
    scale, valid_channels = np.outer(channel_scale, pixel_scale), channel_scale[:, None] > 0
    scaled, W = data.copy(), errors.copy()
    blank_count = block_kernels.scale_in_place(scaled, pixel_scale, channel_scale)
    assert_allclose(scaled, np.where(valid_channels, data * scale, 0))
    assert blank_count == np.isnan(scaled).sum()
    block_kernels.weight_in_place(scaled, W, pixel_scale, channel_scale, 0.01)
    usable = np.isfinite(data * errors) & valid_channels
    assert_allclose(
        W, np.where(usable, 1 / np.where(usable, errors * scale, 1) ** 2, 0.01 * valid_channels)
    )
    assert_allclose(scaled, np.where(usable, data * scale * W, 0))


def test_first_pass_flags_empty_pixels_and_channels_and_sums_power(rng):
    data = draw_with_blanks(rng, (32, 7))
    data[3], data[:, 2] = 0, np.nan
    valid_pixels, valid_channels, power = first_pass._scan_block(data, False)
    assert np.flatnonzero(~valid_pixels).tolist() == [2] and np.flatnonzero(
        ~valid_channels
    ).tolist() == [3]
    assert_allclose(power, (np.nansum(data.reshape(16, 2, 7), 1) ** 2).sum(0))


def test_supplied_errors_separate_into_pixel_and_channel_terms(rng):
    errors = np.abs(draw_with_blanks(rng, (6, 9)))
    pixel_sigma, (sums, counts) = supplied._factorize_errors(errors.copy())
    assert_allclose(pixel_sigma, 1 / np.nanmean(1 / errors, 0))
    assert_allclose(sums / counts, np.nanmean(pixel_sigma / errors, 1))


def test_clipped_noise_sums_match_numpy(rng):
    data, retained = draw_with_blanks(rng, (40, 5)).astype("f4"), rng.random(40).astype("f4")
    data[7, 1] = 99
    indices, scales = np.array([3, 9, 7]), retained[:3]
    assert_allclose(
        noise_pixels._scale_channels(data, indices, scales)[0], data[indices] * scales[:, None]
    )
    unclipped = np.abs(data) < 6.5 * np.nanmean(np.abs(data), 0)
    squares, counts = noise_pixels._sum_clipped_squares(data, retained, np.inf)
    assert_allclose(squares, np.where(unclipped, data**2, 0).reshape(2, 20, 5).sum(1), rtol=1e-5)
    assert_allclose(counts, (unclipped * retained[:, None]).reshape(2, 20, 5).sum(1), rtol=1e-5)


def test_spikes_and_blanks_are_replaced_by_neighbour_mean(rng):
    data = rng.normal(size=(400, 6))
    corrupted = data.copy()
    corrupted[50, 1], corrupted[70, 2] = 90, np.nan
    despiked, roughness = interpolate_spikes(corrupted)
    data[50, 1], data[70, 2] = data[[49, 51], 1].mean(), data[[69, 71], 2].mean()
    assert_allclose(despiked, data)
    assert_allclose(roughness, np.abs(np.diff(data, 2, 0)).mean(0) / np.sqrt(12 / np.pi), rtol=0.02)


def test_binning_excludes_isolated_spikes(rng):
    data = rng.normal(size=(11, 9))
    data[4, 3:5], data[7:9, 1] = 50, 50  # two adjacent outliers, on either axis, are not spikes
    corrupted = data.copy()
    corrupted[[0, 5, 10], [8, 6, 0]], data[[0, 5, 10], [8, 6, 0]] = [40, -40, 40], 0
    assert_allclose(bin_without_spikes(corrupted, 3, False), np.add.reduceat(data, [0, 3, 6, 9]))
    data[4, 3:5] = data[7:9, 1] = 0
    assert_allclose(bin_without_spikes(corrupted, 1, True), data)


def test_bright_line_peak_is_not_despiked(rng):
    data = rng.normal(size=(80, 5)) + 1e6 * np.exp(-0.5 * ((np.arange(80)[:, None] - 40) / 2) ** 2)
    despiked, roughness = interpolate_spikes(data)
    assert (despiked == data).all() and roughness.mean() == pytest.approx(1, abs=0.25)


def test_bin_edges_are_aligned_to_offset(rng):
    array = rng.random((7, 10))
    assert_allclose(
        bin_array(array, (3, 4), (5, 0)),
        np.add.reduceat(np.add.reduceat(array, [0, 1, 4]), [0, 4, 8], 1),
    )


def test_multiscale_spectral_scan_matches_scipy(rng):
    sums, weights = rng.normal(size=(21, 300)).astype("f4"), rng.uniform(0.8, 1.2, 300).astype("f4")
    sums[8:15, ::3] += 2.5
    sigmas, limit = np.float32([1, 0.6, 0.4, 0.3]), 5.0
    sums[3:6, 1::3] -= 4
    smoothed, extremes, moments = sums * weights, np.zeros(sums.shape), []
    for level, sigma in enumerate(sigmas):
        kernel = np.zeros(2**level + 1 - (level == 0))
        np.add.at(kernel, [0, len(kernel) // 2, -1], [0.25, 0.5, 0.25])
        smoothed = ndimage.convolve1d(smoothed, kernel, axis=0, mode="constant")
        snr = smoothed / sigma
        extremes = np.where(np.abs(snr) > np.abs(extremes), snr, extremes)
        moments.append([np.mean(snr.clip(-limit, 0) ** 2), np.mean(snr < 0)])
        smoothed = smoothed * (np.abs(snr) <= limit)
    actual_snr, actual_moments = matched_filter.filter_spectra(sums, weights, sigmas, limit)
    steps = matched_filter.STEPS_PER_SIGMA
    assert extremes.max() > limit and extremes.min() < -limit
    assert_allclose(actual_snr / steps, extremes, atol=1.01 / steps)
    assert_allclose(actual_moments.T, moments, rtol=1e-4)


@pytest.mark.parametrize("step", [1, 4, 16])
def test_spatial_smoothing_excludes_detected_voxels(rng, step):
    images, peaks = rng.normal(size=(3, 9, 14)).astype("f4"), rng.integers(0, 9, (3, 9, 14), "u1")
    kernel = np.zeros(2 * step + 1)
    kernel[::step] = 0.25, 0.5, 0.25
    expected = images * (peaks < 7)
    for axis in (1, 2):
        expected = ndimage.convolve1d(expected, kernel, axis, mode="constant")
    assert_allclose(matched_filter.smooth_sky(images, peaks >= 7, step), expected, atol=1e-6)


@pytest.mark.parametrize(("box_channels", "box_pixels"), [(1, 1), (3, 5), (25, 9)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (12, 3, 40), (30, 17, 2)])
def test_local_power_matches_uniform_filter_of_squares(rng, shape, box_channels, box_pixels):
    cube = rng.normal(size=shape).astype(np.float32)
    cube[0, 0, 0] = 1e4
    power = np.empty_like(cube)
    filters.compute_local_power(cube, box_channels, box_pixels, power)
    assert_allclose(
        power,
        ndimage.uniform_filter(cube.astype(float) ** 2, (box_channels, box_pixels, box_pixels)),
        1e-4,
        1e-6,
    )


@pytest.mark.parametrize("step", [1, 2, 4])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 40), (30, 17, 3)])
@pytest.mark.parametrize(
    ("compute_detail", "axes"),
    [(filters.extract_spatial_detail, (1, 2)), (filters.extract_spectral_detail, (0,))],
)
def test_wavelet_detail_coefficients_match_scipy(rng, compute_detail, axes, shape, step):
    original = smooth = rng.normal(size=shape).astype(np.float32)
    kernel = np.zeros(2 * step + 1)
    kernel[::step] = 0.25, 0.5, 0.25
    for axis in axes:
        smooth = ndimage.convolve1d(smooth, kernel, axis)
    cube = original.copy()
    assert_allclose(compute_detail(cube, step, np.empty_like(cube)), original - smooth, atol=1e-6)
    assert_allclose(cube, smooth, atol=1e-6)


def test_watershed_separates_peaks_without_high_saddle(rng):
    snr = np.exp(9 * ndimage.gaussian_filter(rng.normal(size=(12, 14, 16)), 1.2))
    snr = np.pad(20 * snr, 1).astype("f4")
    order = np.argsort(-snr.ravel())[: 12 * 14 * 16]
    labels = segmentation._compute_watershed(snr, order)
    peaks = np.argwhere((snr == ndimage.maximum_filter(snr, 3)) & (snr > 0))
    basin_peaks = {snr[labels == label].max() for label in np.unique(labels)[1:]}
    for peak in map(tuple, peaks):
        ratio_limit = SOURCE_SADDLE_RATIO * snr[peak] - segmentation.SADDLE_MARGIN_SIGMA
        slope_limit = segmentation.SADDLE_PEAK_SLOPE * snr[peak] + segmentation.WATERSHED_MIN_SNR
        regions = ndimage.label(snr > min(ratio_limit, slope_limit))[0]
        is_separate = snr[regions == regions[peak]].max() == snr[peak]
        assert (snr[peak] in basin_peaks) == is_separate
    assert 2 < len(basin_peaks) < len(peaks)


def test_penalty_matches_thin_plate_energy(rng):
    field = rng.random((6, 9))
    second_diffs = [
        np.diff(field, 2, 0),
        np.diff(field, 2, 1),
        2**0.5 * np.diff(np.diff(field, 1, 0), 1, 1),
    ]
    first_diffs = [np.diff(field, 1, axis) * 0.2**0.5 for axis in (0, 1)]
    actual = thin_plate.apply_penalty_matrix(
        field[None], np.array([3.0]), np.array([0.2]), np.empty((1, *field.shape))
    )
    assert_allclose(
        np.vdot(field, actual), 3 * sum((x**2).sum() for x in second_diffs + first_diffs)
    )


@pytest.mark.parametrize("box_pixels", [3, 7, 31])
def test_shared_curvature_term_matches_twice_averaged_differences(rng, box_pixels):
    field, actual, expected = rng.random((8, 11)), np.zeros((8, 11)), 0
    for first_axis, second_axis, weight in (0, 0, 1), (1, 1, 1), (0, 1, 2):
        second_diffs = np.diff(np.diff(field, axis=first_axis), axis=second_axis)
        second_diffs = ndimage.uniform_filter(
            ndimage.uniform_filter(second_diffs, box_pixels), box_pixels
        )
        expected -= (
            thin_plate.MEAN_CURVATURE_DISCOUNT
            * weight
            * thin_plate.apply_difference_adjoint(
                thin_plate.apply_difference_adjoint(second_diffs, second_axis), first_axis
            )
        )
    thin_plate._subtract_mean_curvature(field, box_pixels, actual)
    assert_allclose(actual, expected, atol=1e-12)


def test_penalty_is_positive_semidefinite_and_reduced_for_parabola():
    def compute_gradient(field, length):
        return thin_plate.evaluate_penalty(field.reshape(1, 7, 8), np.zeros(1), np.array([length]))[
            0
        ].ravel()

    matrix, parabola = (
        np.array([compute_gradient(unit_vector, 1.0) for unit_vector in np.eye(56)]),
        np.indices((7, 8))[1].ravel() ** 2.0,
    )
    assert_allclose(matrix, matrix.T, atol=1e-6)
    assert np.linalg.eigvalsh(matrix).min() > -1e-5
    assert_allclose(
        parabola @ compute_gradient(parabola, 1.0),
        (1 - thin_plate.MEAN_CURVATURE_DISCOUNT) * parabola @ compute_gradient(parabola, 0.0),
    )


def test_multigrid_prolongation_and_restriction_are_transposes(rng):
    def build_interpolation(size):
        matrix = np.zeros((size, (size + 1) // 2))
        for i in range(size):
            for offset, tap in ((0, 10), (2 * (i % 2) - 1, 5), (1 - 2 * (i % 2), 1)):
                matrix[i, np.clip(i // 2 + offset, 0, matrix.shape[1] - 1)] += tap / 16
        return matrix

    y_matrix, x_matrix = build_interpolation(7), build_interpolation(10)
    coarse, fine = rng.random((1, 4, 5)), np.zeros((1, 7, 10))
    field_solver._resample_grid(fine, coarse, True)
    assert_allclose(fine[0], y_matrix @ coarse[0] @ x_matrix.T)
    field_solver._resample_grid(fine, coarse, False)
    assert_allclose(coarse[0], y_matrix.T @ fine[0] @ x_matrix)


def test_field_step_solves_penalized_normal_equations(rng):
    field, A, B = rng.random((1, 6, 7)), 1 + rng.random((1, 42)), rng.normal(size=(1, 42))
    terms = np.array([0.1]), np.array([0.05])
    unit_fields = np.eye(42).reshape(42, 1, 6, 7)
    penalty = np.array(
        [
            thin_plate.apply_penalty_matrix(impulse, *terms, np.empty_like(impulse)).ravel()
            for impulse in unit_fields
        ]
    )
    expected = np.linalg.solve(np.diag(A[0]) + penalty, B[0] - penalty @ field.ravel())
    rhs = B.reshape(field.shape) - terms[0] * thin_plate.evaluate_penalty(field, terms[1], None)[0]
    step = field_solver.solve_field_step(*as_float32(A.reshape(field.shape), rhs), *terms)
    assert_allclose(step.ravel(), expected, atol=0.03)


def test_broadening_adds_variance_and_conserves_sum(rng):
    profiles, variances = rng.random((2, 5)), np.array([[0, 0.3, 2.0], [0.1, 4.0, 9.0]])
    rows, spans = doppler_kernels.convolve_profiles(profiles, variances)
    pad, x = (rows.shape[2] - 5) // 2, np.arange(rows.shape[2])
    for k, j in np.ndindex(variances.shape):
        base_variance = np.cov(np.arange(5), aweights=profiles[k], ddof=0)
        assert_allclose(
            np.cov(x, aweights=rows[k, j], ddof=0), base_variance + variances[k, j], rtol=1e-3
        )
        assert_allclose(rows[k, j, slice(*spans[k, j])].sum(), profiles[k].sum(), rtol=1e-4)
    assert_allclose(
        rows[1, 2], ndimage.gaussian_filter1d(np.pad(profiles[1], pad), 3, truncate=5), atol=1e-5
    )


class TestDopplerKernels:
    @pytest.fixture(autouse=True, params=["even", "weighted"])
    def set_up_reference_model(self, rng, request):
        rows, spans = doppler_kernels.convolve_profiles(
            rng.random((2, 5)), np.array([[0, 1, 2.0], [1, 2, 3.0]])
        )
        arrays = rng.uniform(-12, -3, (2, 5)), rng.uniform(0, 2, (2, 5)), rng.random((2, 5))
        positions, levels, self.G, self.scale = as_float32(*arrays, 0.5 + rng.random(12))
        self.table, self.repeats = (
            doppler_kernels.ProfileTable(
                rows, spans, positions, levels, np.zeros((3, 0, 0), np.float32)
            ),
            np.float32([1, 0, 2, 1, 3]),
        )
        self.X, self.W = rng.normal(size=(5, 12)), np.ones((5, 12))
        if request.param == "weighted":
            self.W = rng.random((5, 12))
        W = self.W if request.param == "weighted" else self.W[:0]
        self.block, size = tuple(as_float32(self.X * self.W, W, self.scale)), rows.shape[2]
        basis = BSpline(np.arange(-6, size + 6), np.eye(size + 8)[:, 4:-4], 3)
        coordinates = (np.arange(12) - positions[..., None].astype(float)).clip(-3, size + 2)
        low, high = (rows[np.arange(2)[:, None], levels.astype(int) + offset] for offset in (0, 1))
        mixed = low + (levels % 1)[..., None] * (high - low)
        pairs = (
            (basis(coordinates), mixed),
            (-basis(coordinates, 1), mixed),
            (basis(coordinates), high - low),
        )
        self.lines = np.array([np.einsum("kicj,kij->kic", *pair) for pair in pairs]) * self.scale
        self.model = np.einsum("kic,ki->ic", self.lines[0], self.G)

    def test_model_matches_spline_reference(self):
        assert_allclose(
            doppler_kernels.predict_spectra(self.table, self.G, self.scale), self.model, atol=1e-4
        )

    def test_amplitude_equations_match_reference(self):
        A, B = doppler_kernels.build_amplitude_equations(self.block, self.table)
        assert_allclose(
            A,
            pack_symmetric(np.einsum("kic,jic,ic->ikj", self.lines[0], self.lines[0], self.W)),
            atol=1e-4,
        )
        assert_allclose(B, np.einsum("kic,ic->ki", self.lines[0], self.X * self.W), atol=1e-4)

    def test_field_equations_match_schur_complement(self):
        priors = np.full((2, 5), 0.3, "f4")
        A, B = doppler_kernels.build_field_equations(
            self.block, self.table, self.G, self.repeats, priors
        )
        J = np.concatenate([self.lines[0], *(self.lines[1:] * self.G[..., None])])
        S = np.einsum("kic,jic,ic->ikj", J, J, self.W)
        reduced = S[:, 2:, 2:] - S[:, 2:, :2] @ np.linalg.solve(
            S[:, :2, :2] + 0.3 * np.eye(2), S[:, :2, 2:]
        )
        assert_allclose(A, pack_symmetric(reduced) * self.repeats, atol=1e-3)
        assert_allclose(
            B,
            np.einsum("kic,ic->ki", J[2:], (self.X - self.model) * self.W) * self.repeats,
            atol=1e-4,
        )

    def test_residuals_are_stacked_in_each_profile_frame(self):
        origins, grid = np.array([3, 5]), np.arange(40)
        actual = doppler_kernels.sum_aligned_residuals(
            self.block, self.table, self.G, self.repeats, (origins, 40)
        )
        residual = np.pad((self.X - self.model) * self.W * self.scale, ((0, 0), (1, 1)))
        for k, (positions, line) in enumerate(zip(self.table.positions, self.lines[0])):
            shifted = [
                np.interp(grid - origins[k] + position, np.arange(-1, 13), row)
                for position, row in zip(positions, residual)
            ]
            assert_allclose(actual[0][k].sum(0), self.repeats * self.G[k] @ shifted, atol=1e-4)
            weights = self.repeats * self.G[k] * (line * self.model).sum(1) / (line**2).sum(1)
            assert_allclose(
                [actual[2][k].sum(), actual[3][k]], [weights.sum(), weights @ positions], rtol=1e-3
            )
            assert_allclose(actual[1][k].sum(), weights @ self.W @ self.scale**2, rtol=1e-3)


def test_fraction_within_spectral_axis_matches_model_sum(rng):
    parameters = ProfileParameters.create_gaussians(2, 30, np.zeros(0), 1)
    parameters = parameters.with_changes(
        **dict(
            zip(
                ("shifts", "log_widths"),
                as_float32(rng.uniform(-7, 37, (2, 50)), rng.uniform(0, 2, (2, 50))),
            )
        )
    )
    expected = [
        parameters.predict(np.outer(one_hot, np.ones(50)), np.ones(30)).sum(0)
        for one_hot in np.eye(2)
    ]
    assert_allclose(parameters.compute_axis_fractions(30), expected, atol=1e-4)

"""Run time and memory compared with other libraries, and their scaling. Units are s and MB."""

import contextlib
import io
from functools import partial

import numpy as np
from astropy.modeling.fitting import TRFLSQFitter, parallel_fit_dask
from astropy.modeling.models import Gaussian1D
from NonnegMFPy import nmf
from sklearn.decomposition import NMF

import spectral_pmf
from spectral_pmf import simulate

from .tools import measure_best_time, measure_peak_mb, print_row, read_real_cube, time_call

REAL_CUBE_RANKS = [
    ("l1448", 4),
    ("l1448", 8),
    ("ngc6946", 8),
    ("ngc3256", 6),
    ("ngc4047", 6),
    ("region5", 3),
    ("grs", 4),
]
SURVEY_SHAPE_RANKS = [
    ((256, 256, 256), 2),
    ((256, 256, 256), 5),
    ((256, 256, 256), 6),
    ((256, 256, 256), 10),
    ((256, 256, 256), 20),
    ((64, 512, 512), 5),
    ((1024, 128, 128), 6),
    ((4096, 64, 64), 5),
    ((512, 512, 512), 5),
]


def run_default_fit(cube, rank, **options):
    """Fit ``cube`` and return the result table, so that timings include the measurements."""
    return cube.pmf(rank, **options).table


def as_matrix(cube):
    """Return the data of ``cube`` as a C-contiguous float32 matrix of shape (pixels, channels)."""
    return cube.filled_data[:].value.reshape(len(cube), -1).T.astype(np.float32, order="C")


def compare_on_cube(label, cube, rank, include_weighted=False):
    """Print time, chi2 and memory against scikit-learn, and NonnegMFPy if ``include_weighted``."""
    result = cube.pmf(rank)
    X, S = as_matrix(cube), as_matrix(result.noise.cube())
    clipped = np.nan_to_num(X).clip(0)

    def compute_chi2_ratio(model):
        return np.nansum(((X - model) / S) ** 2, dtype=float) / result.chi2

    estimator = NMF(rank, random_state=0)
    reference_time, amplitudes = time_call(lambda: estimator.fit_transform(clipped))
    if reference_time < 2:
        reference_time = measure_best_time(lambda: estimator.fit(clipped))
    pmf_time = measure_best_time(partial(run_default_fit, cube, rank))
    print_row(
        f"{label} rank {rank}",
        pmf=pmf_time,
        sklearn=reference_time,
        ratio=reference_time / pmf_time,
        chi2_over_pmf=compute_chi2_ratio(amplitudes @ estimator.components_),
        pmf_memory=measure_peak_mb(partial(run_default_fit, cube, rank)),
        reference_memory=measure_peak_mb(lambda: NMF(rank, max_iter=2).fit(clipped)),
        one_pass=measure_best_time(clipped.max, 0.2),
    )
    if include_weighted:
        X64, V = np.nan_to_num(X).astype(float), np.nan_to_num(S.astype(float) ** -2)

        def fit_weighted(iterations, seed=0):
            rng = np.random.default_rng(seed)
            starts = {"W": rng.random((len(X), rank)), "H": rng.random((rank, X.shape[1]))}
            with contextlib.redirect_stdout(io.StringIO()):
                solver = nmf.NMF(X64, V=V, n_components=rank, **starts)
                solver.SolveNMF(maxiters=iterations)
            return solver.W @ solver.H

        runs = [time_call(partial(fit_weighted, 100_000, seed)) for seed in range(3)]
        reference_time, model = sorted(runs, key=lambda run: run[0])[1]
        print_row(
            "",
            NonnegMFPy=reference_time,
            ratio=reference_time / pmf_time,
            chi2_over_pmf=compute_chi2_ratio(model),
            reference_memory=measure_peak_mb(lambda: fit_weighted(2)),
        )


def compare_nmf_libraries():
    """Compare the complete default call with scikit-learn (on clipped data) and NonnegMFPy."""
    for name, rank in REAL_CUBE_RANKS:
        if (cube := read_real_cube(name)) is not None:
            compare_on_cube(name, cube, rank, include_weighted=name == "l1448")
    compare_on_cube("blend", simulate.blend().cube, 3, include_weighted=True)
    for shape, rank in SURVEY_SHAPE_RANKS:
        compare_on_cube(f"survey {shape}", simulate.survey(shape).cube, rank)


def measure_weighting_cost():
    """Time each kind of noise weighting, on 256^3 survey cubes at rank 5."""
    times = {}
    for label, options, is_supplied in [
        ("per pixel, supplied", {}, True),
        ("per pixel, measured", {}, False),
        ("uniform, supplied", {"noise": "uniform"}, True),
        ("per voxel, supplied", {"noise": "voxel"}, True),
        ("1% blank, measured", {"blanks": 0.01}, False),
        ("20% blank, measured", {"blanks": 0.2}, False),
    ]:
        scene = simulate.survey(**options)
        times[label] = measure_best_time(
            partial(run_default_fit, scene.cube, 5, noise=scene.noise if is_supplied else None)
        )
        reference_time = times["per pixel, supplied" if is_supplied else "per pixel, measured"]
        print_row(label, time=times[label], over_per_pixel=times[label] / reference_time)


def measure_scaling():
    """Measure the time and memory ratios for ten times the pixels or channels, at rank 5."""
    for small, large in [
        ((256, 128, 128), (256, 405, 405)),
        ((256, 256, 256), (256, 810, 810)),
        ((200, 128, 128), (2000, 128, 128)),
        ((256, 256, 256), (2560, 256, 256)),
    ]:
        metrics = []
        for shape in (small, large):
            call = partial(run_default_fit, simulate.survey(shape).cube, 5)
            metrics.append(np.array([measure_best_time(call), measure_peak_mb(call)]))
        time, memory = metrics[1] / metrics[0]
        print_row(f"{small} to {large}", time_ratio=time, memory_ratio=memory)


def measure_analysis_cost():
    """Time the rank scan, errors and rotation range, relative to a default fit of the same cube."""
    for label, cube, rank in [
        ("l1448", read_real_cube("l1448"), 4),
        ("survey 256^3", simulate.survey().cube, 5),
    ]:
        if cube is not None:
            fit_time = measure_best_time(partial(run_default_fit, cube, rank))
            print_row(
                label,
                fit_seconds=fit_time,
                recommendation=measure_best_time(partial(spectral_pmf.scan_ranks, cube)) / fit_time,
                errors=time_call(cube.pmf(rank).errors)[0] / fit_time,
                rotation_range=time_call(cube.pmf(rank).rotation_range)[0] / fit_time,
            )


def compare_gaussian_fitting():
    """Compare a variable-width Doppler fit with astropy's per-spectrum Gaussian fit on one core."""
    cube = simulate.line_scene("smooth", 10, shape=(128, 256, 256)).cube
    run_default_fit(cube[:, :32, :32], 1, doppler=True)  # compiles the kernels
    pmf_time = measure_best_time(partial(run_default_fit, cube, 1, doppler=True))
    data = cube.unmasked_data[:, ::8, ::8].value.astype(float)  # 1/64 of the spectra
    channels = np.arange(len(data), dtype=float)
    start = Gaussian1D(data.max(0), data.argmax(0), np.full(data.shape[1:], 4.0))
    astropy_time = 64 * measure_best_time(
        lambda: parallel_fit_dask(
            model=start,
            fitter=TRFLSQFitter(),
            data=data,
            world=(channels,),
            fitting_axes=0,
            scheduler="synchronous",
        )
    )
    print_row("128 x 256 x 256", pmf=pmf_time, astropy=astropy_time, ratio=astropy_time / pmf_time)


def measure_doppler_cost():
    """Time Doppler fits, and measure their scaling with the number of pixels."""
    cube = simulate.survey().cube
    nmf_time = measure_best_time(partial(run_default_fit, cube, 2))
    rank_two_time = measure_best_time(partial(run_default_fit, cube, 2, doppler=True))
    auto_rank_time = measure_best_time(partial(run_default_fit, cube, None, doppler=True))
    print_row(
        "survey 256^3, rank 2",
        seconds=rank_two_time,
        plain_fits=rank_two_time / nmf_time,
        auto_rank_over_rank_two=auto_rank_time / rank_two_time,
    )
    times = []
    for size in (64, 202):
        cube = simulate.gradient(size=size).cube
        fit_time = measure_best_time(partial(run_default_fit, cube, 2, doppler=True))
        times.append([fit_time, time_call(cube.pmf(2, doppler=True).errors)[0]])
        print_row(f"gradient {size}^2", fit=fit_time, errors=times[-1][1])
    fit_ratio, errors_ratio = np.divide(times[1], times[0])
    print_row("ten times the pixels", fit=fit_ratio, errors=errors_ratio)

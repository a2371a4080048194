"""Timings of every public call, and of import and compilation."""

import contextlib
import copy
import io
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import matplotlib
from matplotlib import pyplot as plt
from regions import CirclePixelRegion, PixCoord

import spectral_pmf
from spectral_pmf import PMFResult, constraints, simulate

from .tools import measure_best_time, print_row, time_call

matplotlib.use("agg")

STARTUP_SCRIPT = """
import time, spectral_cube
start = time.perf_counter()
import spectral_pmf
imported = time.perf_counter()
cube = spectral_pmf.simulate.blend().cube[40:90]
before = time.perf_counter()
cube.pmf(3).table
plain = time.perf_counter()
cube.pmf(2, doppler=True).table
print(imported - start, plain - before, time.perf_counter() - plain)
"""


def measure_startup():
    """Time the import and the first fits in a new process, in seconds."""
    with tempfile.TemporaryDirectory() as cache_directory:
        for label in ("cold compilation cache", "warm compilation cache"):
            output = subprocess.check_output(
                [sys.executable, "-c", STARTUP_SCRIPT],
                env={**os.environ, "NUMBA_CACHE_DIR": cache_directory},
            )
            import_time, nmf_time, doppler_time = map(float, output.split())
            print_row(label, plugin_import=import_time, first_call=nmf_time, doppler=doppler_time)


def render_plot(plot, *args):
    """Render the figure from ``plot(*args)`` to memory, and close it."""
    figure = plot(*args)
    figure.savefig(io.BytesIO())
    plt.close(figure)


def run_command(arguments):
    """Run the command-line interface with the space-separated ``arguments``."""
    subprocess.run(
        [sys.executable, "-m", "spectral_pmf", *arguments.split()], check=True, capture_output=True
    )


def build_public_calls(scene):
    """Return a dict from label to a zero-argument callable, for each public call on ``scene``."""
    scene.cube.write("cube.fits", overwrite=True)
    cube = spectral_pmf.read_cube("cube.fits")
    result, scan = cube.pmf(4), spectral_pmf.scan_ranks(cube)
    result.write("fit.fits", overwrite=True)
    matrix = cube.filled_data[:].value.reshape(len(cube), -1).T.astype("f4", order="C")

    def copy_result(result=result):
        """Return ``result`` without its cached errors and ranges, so that they are recomputed."""
        return type(result)(
            replace(result._fit, segments=tuple(map(copy.copy, result._fit.segments)))
        )

    doppler, corner = cube.pmf(2, doppler=True), (cube.shape[2] - 3, cube.shape[1] - 2)
    circle = CirclePixelRegion(PixCoord(*corner), cube.shape[1] / 2)
    hcn = spectral_pmf.read_cube("cube.fits")
    hcn.wcs.wcs.restfrq = 88.631847e9
    errors, rotation_range = copy_result().errors(replicates=5), copy_result().rotation_range()
    return {
        "read_cube": partial(spectral_pmf.read_cube, "cube.fits"),
        "pmf(4), with table": lambda: cube.pmf(4).table,
        "pmf()": cube.pmf,
        "pmf(4, robust=True)": partial(cube.pmf, 4, robust=True),
        "pmf(2, doppler=True)": partial(cube.pmf, 2, doppler=True),
        "factorize": partial(spectral_pmf.factorize, matrix, scene.noise.value.ravel(), 4),
        "estimate_noise": partial(spectral_pmf.estimate_noise, cube),
        "noise.draw, computed": lambda: result.noise.draw().unmasked_data[:],
        "scan_ranks": partial(spectral_pmf.scan_ranks, cube),
        "scan_ranks and table": lambda: spectral_pmf.scan_ranks(cube).table,
        "scan.plot": partial(render_plot, scan.plot),
        "spectra, maps, intensity_maps": lambda: [
            *result.spectra,
            *result.maps,
            *result.intensity_maps,
        ],
        "model().write": lambda: result.model().write("out.fits", overwrite=True),
        "residual().write": lambda: result.residual().write("out.fits", overwrite=True),
        "outliers": result.outliers,
        "write": partial(result.write, "fit.fits", overwrite=True),
        "read": partial(PMFResult.read, "fit.fits"),
        "plot": partial(render_plot, result.plot),
        "plot_residuals": partial(render_plot, result.plot_residuals),
        "plot_pixel": partial(render_plot, result.plot_pixel, 9, 9),
        "rotate('smooth')": partial(result.rotate, "smooth"),
        "rotate('gaussian')": partial(result.rotate, "gaussian"),
        "rotate(fpeak=0.5)": partial(result.rotate, fpeak=0.5),
        "refit, single-peaked": partial(result.refit, [constraints.SinglePeaked()]),
        "project": partial(result.project, cube),
        "rotation_range": lambda: copy_result().rotation_range(),
        "rotation_range().plot": partial(render_plot, rotation_range.plot),
        "errors()": lambda: copy_result().errors(),
        "errors('bootstrap')": lambda: copy_result().errors("bootstrap"),
        "errors().plot": partial(render_plot, errors.plot),
        "centroid_map": result.centroid_map,
        "velocity_gradient": result.velocity_gradient,
        "gradient_test": result.gradient_test,
        "table_in": partial(result.table_in, circle),
        "integrated_spectrum": result.integrated_spectrum,
        "catalog": result.catalog,
        "plot_pv": partial(render_plot, result.plot_pv, (2, 3), corner),
        "signal_mask": result.signal_mask,
        "denoised_maps": lambda: list(copy_result().denoised_maps),
        "printing": lambda: repr(copy_result()),
        "pmf(4, baseline=1)": partial(cube.pmf, 4, baseline=1),
        "pmf(doppler=True)": partial(cube.pmf, doppler=True),
        "Doppler: lines='HCN 1-0'": partial(hcn.pmf, 2, doppler=True),
        "Doppler: maps of velocity": lambda: list(copy_result(doppler).velocity_maps),
        "Doppler: project": partial(doppler.project, cube),
        "Doppler: integrated_spectrum": doppler.integrated_spectrum,
        "Doppler: table_in": partial(doppler.table_in, circle),
        "Doppler: catalog": doppler.catalog,
        "Doppler: sources": lambda: copy_result(doppler).sources,
        "Doppler: denoised().moment0()": lambda: copy_result(doppler).denoised().moment0(),
        "Doppler: plot": partial(render_plot, doppler.plot),
        "Doppler: write": partial(doppler.write, "moving.fits", overwrite=True),
        "Doppler: errors()": lambda: copy_result(doppler).errors(),
        "spectral-pmf fit": partial(run_command, "fit cube.fits --rank 4 -o cli.fits --overwrite"),
        "spectral-pmf scan": partial(run_command, "scan cube.fits"),
    }


def measure_public_calls():
    """Time each public call, in seconds, on four-line cubes of 90 x 50 x 70 and 300 x 260 x 340."""
    times = []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for shape in ((90, 50, 70), (300, 260, 340)):
            scene = simulate.survey(shape, seed=7, components=4)
            calls = build_public_calls(scene)
            times.append({name: measure_best_time(call, 0.3) for name, call in calls.items()})
        for name in times[0]:
            print_row(name, small=times[0][name], large=times[1][name])
        print_row("spectral-pmf demo", seconds=time_call(partial(run_command, "demo"))[0])

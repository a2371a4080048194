"""Shared utilities: timing, memory measurement, input cubes and printed output."""

import os
import platform
import time
import tracemalloc
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
from astropy import log
from threadpoolctl import threadpool_info

import spectral_pmf

log.setLevel("ERROR")


def describe_hardware():
    """Return one line that lists the CPU, memory, BLAS kernels and package versions."""
    kernels = {pool.get("architecture") for pool in threadpool_info()} - {None}
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "scikit-learn"))
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} "
        f"GB, BLAS kernels {kernels}; Python {platform.python_version()}, {packages}"
    )


def time_call(call):
    """Return the elapsed time of ``call()`` in seconds, and its return value."""
    start = time.perf_counter()
    value = call()
    return time.perf_counter() - start, value


def measure_best_time(call, budget_seconds=1.5):
    """Return the shortest time of ``call()`` in seconds, over up to 25 runs.

    Runs repeat until ``budget_seconds`` is spent, and at least twice if the first takes under 8 s.
    """
    times = [time_call(call)[0]]
    while len(times) < 25 and (sum(times) < budget_seconds or (len(times) < 2 and times[0] < 8)):
        times.append(time_call(call)[0])
    return min(times)


def measure_peak_mb(call):
    """Return the peak memory that ``call()`` allocates, in MB, excluding its inputs."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def read_real_cube(prefix):
    """Return the cube in SPECTRAL_PMF_CUBES whose file name starts with ``prefix``, or None."""
    directory = os.environ.get("SPECTRAL_PMF_CUBES")
    paths = list(Path(directory).glob(f"{prefix}*")) if directory else []
    return spectral_pmf.read_cube(min(paths, key=lambda path: len(path.name))) if paths else None


def get_filled_data(cube):
    """Return the data of ``cube`` as float64, with NaN replaced by zero."""
    return np.nan_to_num(np.asarray(cube.filled_data[:].value, float))


def print_row(label, **metrics):
    """Print ``label`` and the name and value of each of ``metrics`` on one line."""
    cells = (
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in metrics.items()
    )
    print(f"{label:34} " + " | ".join(cells), flush=True)

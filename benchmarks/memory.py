"""Time and memory for cubes larger than the memory budget, and for fits on a dask cluster."""

import logging
import multiprocessing
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from astropy.io import fits
from distributed import Client, LocalCluster
from spectral_cube import SpectralCube

from spectral_pmf import scan_ranks, simulate

from .tools import print_row, time_call


def write_survey(path, shape):
    """Write a survey scene of ``shape`` to the FITS file ``path``, one channel at a time."""
    scene = simulate.survey((8, *shape[1:]))
    spectra = simulate.survey((shape[0], 4, 4)).spectra
    header = scene.cube.hdu.header
    header["NAXIS3"] = shape[0]
    rng, weights = np.random.default_rng(0), scene.weights.astype(np.float32)
    with fits.StreamingHDU(str(path), header) as stream:
        for channel_values in spectra.T.astype(np.float32):
            noise = scene.noise.value * rng.standard_normal(shape[1:], np.float32)
            stream.write(np.tensordot(channel_values, weights, 1) + noise)


def measure_fit_resources(path, use_dask):
    """Return run times (s) and peak private memory (MB) for ``path``; call it in a new process."""
    warnings.simplefilter("ignore")
    process, peak = psutil.Process(), [0]

    def poll_memory():
        while True:
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - getattr(memory, "shared", 0))  # Linux's RssAnon
            time.sleep(0.005)

    threading.Thread(target=poll_memory, daemon=True).start()
    cube = SpectralCube.read(path, use_dask=use_dask)
    fit_time, result = time_call(lambda: cube.pmf(5))
    metrics = {"fit": fit_time, "reduced_chi2": result.reduced_chi2, "fit_MB": peak[0] / 1e6}
    metrics["write_residual"] = time_call(
        lambda: result.residual().write(path.with_name("residual.fits"), overwrite=True)
    )[0]
    result = None
    metrics["scan"], rank = time_call(lambda: scan_ranks(cube).rank)
    metrics |= {"rank": rank, "all_MB": peak[0] / 1e6}
    if not use_dask and cube.shape[1] <= 1024:  # a Doppler fit of more pixels takes minutes
        metrics["doppler"] = time_call(lambda: cube.pmf(2, doppler=True).table)[0]
        metrics["doppler_MB"] = peak[0] / 1e6
    return metrics


def measure_streaming():
    """Fit 4.3 GB FITS cubes at rank 5 with default options; needs 9 GB of temporary disk space."""
    for shape in ((1024, 1024, 1024), (256, 2048, 2048)):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "survey.fits")
            write_survey(path, shape)
            one_pass = time_call(
                lambda path=path: [plane.astype("f4").max() for plane in fits.getdata(path)]
            )[0]
            for use_dask in (False, True):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    metrics = pool.submit(measure_fit_resources, path, use_dask).result()
                print_row(f"{shape} dask={use_dask}", one_pass=one_pass, **metrics)


def measure_cluster():
    """Compare streamed and distributed chi2 with an in-memory fit, with masks and voxel noise."""
    scene = simulate.survey((256, 256, 256), noise="voxel", blanks=0.01)
    cube = scene.cube.with_mask(np.hypot(*np.indices((256, 256))) > 60)
    reference = cube.pmf(5, noise=scene.noise).chi2

    def report_fit(label, **options):
        elapsed, result = time_call(lambda: cube.pmf(5, noise=scene.noise, **options))
        print_row(label, seconds=elapsed, difference=result.chi2 / reference - 1)
        return elapsed

    report_fit("in memory")
    report_fit("streamed", memory="20 MB")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        report_fit("two workers, cold", client=client)
        elapsed = report_fit("two workers", client=client)
        worker_process = psutil.Process(next(iter(cluster.workers.values())).pid)
        threading.Timer(0.7 * elapsed, worker_process.kill).start()
        report_fit("one worker killed during the fit", client=client)

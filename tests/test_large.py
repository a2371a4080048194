"""Tests of streamed and distributed fits against in-memory fits."""

import logging

import dask
import dask.array as da
import numpy as np
import pytest
from astropy.io import fits
from distributed import Client, LocalCluster
from helpers import (
    compute_cosines,
    get_data,
    make_cube_like,
    make_kelvin_cube,
    make_line_data,
    stack_values,
)
from spectral_cube import DaskSpectralCube

import spectral_pmf
from spectral_pmf import simulate
from spectral_pmf._blocks import chunks, runners
from spectral_pmf._io.cube_reader import CubeReader
from spectral_pmf._nmf import optimize
from spectral_pmf._solver import loop

CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "silence_logs": logging.CRITICAL,
}
IN_PROCESS_OPTIONS = {
    **CLUSTER_OPTIONS,
    "processes": False,
    "protocol": "tcp",
    "threads_per_worker": 1,
}


@pytest.fixture(scope="module")
def reference_case():
    """Return a masked cube, its per-voxel noise, and its in-memory rank-3 fit."""
    scene = simulate.survey((96, 72, 60), components=3, noise="voxel", blanks=0.01)
    cube = scene.cube.with_mask(np.hypot(*np.indices((72, 60))) > 15)
    return cube, scene.noise, cube.pmf(3, noise=scene.noise)


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **CLUSTER_OPTIONS) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("memory", ["1 MB", 3e6])
def test_streamed_fit_matches_in_memory_fit(reference_case, memory):
    cube, noise, reference = reference_case
    result = cube.pmf(3, noise=noise, memory=memory)
    assert result.chi2 == pytest.approx(reference.chi2, rel=1e-5)
    np.testing.assert_allclose(stack_values(result.maps), stack_values(reference.maps), atol=5e-3)


def test_streamed_noise_and_rank_scan_match_in_memory(reference_case):
    in_memory, streamed = (
        spectral_pmf.scan_ranks(reference_case[0], memory=memory) for memory in (None, 1e6)
    )
    np.testing.assert_allclose(streamed.noise.map.value, in_memory.noise.map.value, rtol=1e-4)
    np.testing.assert_allclose(streamed.singular_values, in_memory.singular_values, rtol=1e-3)


def test_reads_respect_memory_limit_and_in_memory_fit_reads_once(scene, monkeypatch):
    read_sizes, read_chunk = [], CubeReader.read_chunk
    monkeypatch.setattr(
        CubeReader,
        "read_chunk",
        lambda self, rows: (
            read_sizes.append(read_chunk(self, rows).nbytes),
            read_chunk(self, rows),
        )[1],
    )
    scene.cube.pmf(3)
    assert sum(read_sizes) == 4 * scene.cube.size
    read_sizes.clear()
    scene.cube.pmf(3, memory=1e6)
    assert max(read_sizes) < 1e6 / 4 and sum(read_sizes) > 3 * 4 * scene.cube.size


def test_oversized_cube_raises_memory_error_before_reading(small_scene):
    data = da.zeros((100, 300_000, 300_000), "f4", chunks=(100, 30_000, 30_000))
    with pytest.raises(MemoryError, match=r"need [\d,.]+ GB.*slice the cube"):
        DaskSpectralCube(data, small_scene.cube.wcs).pmf(5)


@pytest.mark.parametrize("rank", [3, 9])
def test_large_cube_algorithm_reaches_same_chi2(monkeypatch, rank):
    cube = simulate.survey((64, 140, 140), components=3).cube
    reference = cube.pmf(rank, starts=1, tolerance=1e-5)
    monkeypatch.setattr(optimize, "LARGE_CUBE_VOXELS", 0)
    assert cube.pmf(rank).chi2 == pytest.approx(reference.chi2, rel=1e-4 if rank == 3 else 2e-3)


def test_compact_sources_in_wide_field_are_recovered(small_scene):
    noise_cube = simulate.pure_noise((96, 200, 200), correlated=False).cube
    data = get_data(noise_cube)
    data[:, 150:152, 20:22] += 8 * small_scene.spectra[0, :, None, None]
    data[:, 30:32, 90:92] += 8 * small_scene.spectra[2, :, None, None]
    assert (
        compute_cosines(
            stack_values(make_cube_like(noise_cube, data).pmf(2).spectra),
            small_scene.spectra[[0, 2]],
        ).min()
        > 0.95
    )


def test_distributed_fit_of_array_or_file_matches_local_fit(reference_case, client, monkeypatch):
    cube, noise, reference = reference_case
    monkeypatch.setattr(chunks, "SCATTER_BATCH_VOXELS", 2**16)
    result = cube.pmf(3, noise=noise, client=client, memory=4e6)
    assert result.chi2 == pytest.approx(reference.chi2, rel=1e-5)
    cube.write("cube.fits")
    scan = spectral_pmf.scan_ranks("cube.fits", client=client)
    assert scan.rank == 3 and scan[3].chi2 == pytest.approx(cube.pmf(3).chi2, rel=1e-5)


def test_streamed_and_distributed_doppler_fits_match_in_memory(client):
    cube = simulate.gradient(2, size=48).cube
    reference = cube.pmf(2, doppler=True)
    for options in ({"memory": 1e6}, {"client": client}):
        result = cube.pmf(2, doppler=True, **options)
        assert result.chi2 == pytest.approx(reference.chi2, rel=1e-5)
        assert (
            np.nanmax(
                np.abs(stack_values(result.velocity_maps) - stack_values(reference.velocity_maps))
            )
            < 0.01
        )
        np.testing.assert_allclose(result.table["flux"], reference.table["flux"], rtol=1e-3)


def test_seeded_errors_are_independent_of_thread_count(scene, monkeypatch):
    flux_errors = []
    for thread_count in (1, 2, 5):
        monkeypatch.setattr(runners, "THREAD_COUNT", thread_count)
        flux_errors.append(scene.cube.pmf(3).errors(replicates=8).table["flux_error"].value)
    assert (np.ptp(flux_errors, axis=0) == 0).all()
    streamed = scene.cube.pmf(3, memory=2e6).errors(replicates=8).table["flux_error"].value
    np.testing.assert_allclose(streamed, flux_errors[0], rtol=0.02)


def test_fit_recovers_from_killed_worker(reference_case, client, monkeypatch):
    cube, noise, reference = reference_case
    original_step, calls = loop._update_terms, []

    def kill_worker_on_second_step(*args):
        calls.append(args)
        if len(calls) == 2:
            worker = next(iter(client.cluster.workers.values()))
            worker.process.process._process.kill()
        return original_step(*args)

    monkeypatch.setattr(loop, "_update_terms", kill_worker_on_second_step)
    initial_workers = set(client.nthreads())
    assert cube.pmf(3, noise=noise, client=client).chi2 == pytest.approx(reference.chi2, rel=1e-5)
    assert len(calls) > 2 and initial_workers - set(client.nthreads())


def test_fit_recovers_from_worker_retired_between_passes(reference_case, monkeypatch):
    cube, noise, reference = reference_case
    original_step, calls = loop._update_terms, []

    def retire_worker_on_second_step(*args):
        calls.append(args)
        if len(calls) == 2:
            assert client.retire_workers(list(client.nthreads())[:1])
        return original_step(*args)

    monkeypatch.setattr(loop, "_update_terms", retire_worker_on_second_step)
    with LocalCluster(n_workers=2, **IN_PROCESS_OPTIONS) as cluster, Client(cluster) as client:
        result = cube.pmf(3, noise=noise, client=client)
    assert len(calls) > 2 and result.chi2 == pytest.approx(reference.chi2, rel=1e-5)


def assert_lazy_outputs_are_correct():
    data, signal = make_line_data()
    cube = make_kelvin_cube(data + 1)
    cube.moment0()  # makes the cube unpicklable
    result = cube.pmf(1, noise=np.full(data.shape, 0.002))
    result.write("fit.fits")
    np.testing.assert_allclose(fits.getdata("fit.fits", "NOISECUBE"), 0.002)
    assert spectral_pmf.PMFResult.read("fit.fits", cube).chi2 == result.chi2
    cases = [
        (result.model(), signal + 1),
        (result.baseline(), np.ones(data.shape)),
        (result.residual(), data - signal),
        (result.noise.cube(), np.full(data.shape, 0.002)),
    ]
    for lazy_cube, expected in cases:
        lazy_cube[2:].write("slab.fits", overwrite=True)
        lazy_cube.hdu.writeto("hdu.fits", overwrite=True)
        lazy_cube.hdulist.writeto("list.fits", overwrite=True)
        actual = get_data(lazy_cube)
        assert np.std(actual - expected) < 0.001 and abs(np.mean(actual - expected)) < 2e-4
        np.testing.assert_array_equal(fits.getdata("slab.fits"), actual[2:])
        for filename in ("hdu.fits", "list.fits"):
            np.testing.assert_array_equal(fits.getdata(filename), actual)
        np.testing.assert_allclose(lazy_cube.sum(axis=0).value, actual.sum(0), atol=1e-4)
        np.testing.assert_array_equal(lazy_cube[:, 3, 4].value, actual[:, 3, 4])
        np.testing.assert_array_equal(lazy_cube[20].value, actual[20])
        assert np.all(lazy_cube.get_mask_array())


def test_lazy_outputs_are_correct_with_default_process_client(client):
    with client.as_current(), dask.config.set(scheduler=client):
        assert_lazy_outputs_are_correct()


def test_lazy_outputs_are_correct_with_default_thread_client():
    with LocalCluster(n_workers=1, **IN_PROCESS_OPTIONS) as cluster, Client(cluster):
        assert_lazy_outputs_are_correct()


def test_fit_runs_on_adaptive_cluster_with_no_initial_workers(reference_case):
    cube, noise, reference = reference_case
    with LocalCluster(n_workers=0, **IN_PROCESS_OPTIONS) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=2, interval="20ms", wait_count=2)
        result = cube.pmf(3, noise=noise, client=client)
    assert result.chi2 == pytest.approx(reference.chi2, rel=1e-5)

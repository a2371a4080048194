"""Test that calls preserve files and process state, and enforce their resource limits."""

import os
import shutil
import stat
import subprocess
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from helpers import compute_cosines, get_data, make_cube_like, stack_values
from spectral_cube import SpectralCube

import spectral_pmf
from spectral_pmf import PMFResult, _runtime, constraints, simulate
from spectral_pmf.exceptions import NoiseWarning


def test_write_never_overwrites_input_cube(small_scene):
    small_scene.cube.write("cube.fits")
    Path("link.fits").symlink_to("cube.fits")
    original_bytes = Path("cube.fits").read_bytes()
    for cube in ("cube.fits", SpectralCube.read("cube.fits")[10:] * 2):
        for filename in ("cube.fits", "link.fits"):
            with pytest.raises(FileExistsError, match="never replaced"):
                spectral_pmf.pmf(cube, 1).write(filename, overwrite=True)
    assert Path("cube.fits").read_bytes() == original_bytes


def test_overwrite_preserves_file_permissions(small_result):
    small_result.write("fit.fits")
    Path("fit.fits").chmod(0o640)
    small_result.write("fit.fits", overwrite=True)
    assert stat.S_IMODE(Path("fit.fits").stat().st_mode) == 0o640


def test_read_with_different_cube_raises_value_error(small_scene, small_result):
    small_result.write("fit.fits")
    for cube, message in [
        (make_cube_like(small_scene.cube, 1.02 * get_data(small_scene.cube)), "other values"),
        (
            small_scene.cube.with_mask(small_scene.cube > -0.3 * small_scene.cube.unit),
            "another mask",
        ),
        (make_cube_like(small_scene.cube, CRVAL1=232.0, CRVAL2=-31.0), "other coordinates"),
        (make_cube_like(small_scene.cube, CRVAL3=0.1), "other coordinates"),
    ]:
        with pytest.raises(ValueError, match=message):
            PMFResult.read("fit.fits", cube)
    assert (
        PMFResult.read("fit.fits", small_scene.cube.with_spectral_unit("GHz")).chi2
        == small_result.chi2
    )


def test_concurrent_fits_preserve_blas_limits_and_warning_filters(small_scene, small_result):
    def run_round_trip(index):
        result = spectral_pmf.pmf("cube.fits", 3)
        result.write(f"fit{index}.fits")
        result = PMFResult.read(f"fit{index}.fits", "cube.fits")
        return result.chi2, result.maps[0], result.spectra[0], result.model(), repr(result)

    small_scene.cube.write("cube.fits")
    run_round_trip(99)
    interval = sys.getswitchinterval()
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        initial_state = threadpoolctl.threadpool_info(), list(warnings.filters)
        sys.setswitchinterval(1e-5)
        try:
            results = list(pool.map(run_round_trip, range(12)))
        finally:
            sys.setswitchinterval(interval)
        assert (threadpoolctl.threadpool_info(), warnings.filters) == initial_state
    assert [outputs[0] for outputs in results] == [pytest.approx(small_result.chi2)] * 12


def test_warning_filters_are_changed_only_under_lock(small_scene, monkeypatch):
    """Check the lock at each change: astropy makes many, and a race would be nondeterministic."""
    small_scene.cube.with_spectral_unit("GHz").write("cube.fits")
    Path("part.reg").write_text('icrs; circle(52,31,90")')
    original_enter, unlocked_stacks = warnings.catch_warnings.__enter__, []

    def enter_with_lock_check(self):
        if not _runtime._filters_lock._is_owned():
            unlocked_stacks.append(traceback.format_stack()[-8:])
        return original_enter(self)

    with monkeypatch.context() as patch:
        patch.setattr(warnings.catch_warnings, "__enter__", enter_with_lock_check)
        result = spectral_pmf.pmf("cube.fits", 3, region="part.reg")
        repr(result.errors(replicates=2)), repr(result.gradient_test()), result.velocity_gradient()
        result.refit([constraints.FixedSpectrum(0, result.spectra[0])]).write("fit.fits")
        PMFResult.read("fit.fits", "cube.fits").project("cube.fits").residual()
    assert not unlocked_stacks


def test_warning_is_emitted_from_exec_frame(small_scene):
    with pytest.warns(NoiseWarning):
        exec("cube.pmf(3, noise=2)", {"cube": small_scene.cube})


def test_kernels_run_without_writable_cache_directory():
    shutil.copytree(
        Path(spectral_pmf.__file__).parent, "spectral_pmf", ignore=lambda *_: ["__pycache__"]
    )
    for directory in [Path("spectral_pmf"), *Path("spectral_pmf").glob("**/")]:
        (directory / "__pycache__").touch()  # a regular file blocks caching even for root
    unwritable = str(Path("spectral_pmf/__pycache__").resolve())
    environment = os.environ | {
        "HOME": unwritable,
        "XDG_CACHE_HOME": unwritable,
        "NUMBA_CACHE_DIR": "",
    }
    code = "from spectral_pmf._numerics import kernels as k\n"
    code += "print(k.__file__, k.create_momentum_state()[1])"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.startswith(str(Path.cwd())) and output.endswith("0.0\n")


def test_excessive_replicates_starts_or_rank_raise_value_error(small_scene, small_result):
    with pytest.raises(ValueError, match="at most 100,000"):
        small_result.errors(replicates=10**9)
    with pytest.raises(ValueError, match="at most 10,000"):
        small_scene.cube.pmf(3, starts=10**9)
    cube = simulate.pure_noise((160, 20, 20), correlated=False).cube
    with pytest.warns(NoiseWarning), pytest.raises(ValueError, match="rank is at most 100"):
        cube.pmf(noise=0.002)


@pytest.mark.parametrize(
    ("entry", "limit_path"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")],
)
def test_cgroup_memory_limit_raises_memory_error(
    small_scene, monkeypatch, request, entry, limit_path
):
    Path("list").write_text(f"1:cpu:/\n{entry}\n")
    Path(limit_path).parent.mkdir()
    Path(limit_path).write_text("1000000\n")
    monkeypatch.setattr(_runtime, "CGROUP_LIST", Path("list"))
    monkeypatch.setattr(_runtime, "CGROUP_ROOT", Path())
    _runtime._list_limit_files.cache_clear()
    request.addfinalizer(_runtime._list_limit_files.cache_clear)
    with pytest.raises(MemoryError, match=r"0\.0 GB are free"):
        small_scene.cube.pmf(3)


def test_weak_pull_does_not_change_projected_spectra(small_scene, small_result):
    projected = small_result.project(small_scene.cube)
    pulled = projected.refit(
        [constraints.PullSpectrum(1, np.roll(small_scene.spectra[1], 6), 1e-4)]
    )
    assert (
        compute_cosines(stack_values(pulled.spectra), stack_values(projected.spectra)).min() > 0.999
    )

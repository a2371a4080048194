"""Accuracy of ranks, error estimates and Doppler fits, over many random seeds."""

import numpy as np

from spectral_pmf import estimate_noise, scan_ranks, simulate

from .tools import print_row, read_real_cube


def stack_values(quantities):
    """Return the values of a sequence of ``quantities`` as one array, without units."""
    return np.array([quantity.value for quantity in quantities])


def measure_rank_accuracy():
    """Count the seeds, out of 100, for which the recommended rank is correct."""
    for factory, expected in ((simulate.blend, 3), (simulate.faint, 3), (simulate.pure_noise, 0)):
        for correlated in (False, True):
            cubes = (factory(seed=seed, correlated=correlated).cube for seed in range(100))
            ranks = [scan_ranks(cube).rank for cube in cubes]
            print_row(f"{factory.__name__}, correlated={correlated}", correct=ranks.count(expected))
    scans = [scan_ranks(simulate.thumbprint(seed).cube) for seed in range(100)]
    print_row(
        "thumbprint",
        correct=sum(scan.rank == 4 for scan in scans),
        line_correct=sum(scan.above_line == 4 for scan in scans),
    )
    for name in "l1448 grs g035 region5 nh3_11 ngc3256 ngc4047 ngc6946 sdc335".split():
        if (cube := read_real_cube(name)) is not None:
            noise = np.nanmedian(estimate_noise(cube).map.value)
            print_row(name, rank=scan_ranks(cube).rank, noise=noise)


def measure_error_calibration():
    """Check rotation ranges on 20 seeds, and errors against the scatter of 100 noise draws."""
    covered_count, fraction_errors, range_widths = 0, [], []
    for seed in range(20):
        scene = simulate.floor(seed)
        result, truth = scene.cube.pmf(3), scene.flux_fraction
        table = result.rotation_range().table
        lower, upper = table["flux_fraction_min"], table["flux_fraction_max"]
        covered_count += all(lower <= truth) and all(truth <= upper)
        fractions = result.rotate("gaussian").table["flux_fraction"]
        fraction_errors.append(np.abs(fractions - truth).max())
        table = simulate.blend(seed).cube.pmf(3).rotation_range().table
        range_widths.append((table["flux_fraction_max"] - table["flux_fraction_min"]).max())
    print_row("floor", range_covers_truth=covered_count, max_gaussian_error=max(fraction_errors))
    print_row("blend", widest_range=max(range_widths))
    names = ("velocity", "fwhm", "flux")
    for seed in range(4):
        fits = [
            simulate.blend(seed, correlated=True, noise_seed=draw).cube.pmf(3)
            for draw in range(100)
        ]
        scatter = np.std([[fit.table[name].value for name in names] for fit in fits], 0, ddof=1)
        reported = np.array([fits[0].errors().table[f"{name}_error"].value for name in names])
        print_row(f"blend {seed}, correlated", **dict(zip(names, (reported / scatter).round(2))))
    if (cube := read_real_cube("grs")) is not None:
        result = cube.pmf(4)
        for label, fit in (("grs", result), ("grs, smooth", result.rotate("smooth"))):
            spectra = stack_values(fit.spectra)
            roughness = ((np.diff(spectra, 2) ** 2).sum(1) / (spectra**2).sum(1)).sum()
            allowance = fit.rotation_range().chi2_allowance
            print_row(label, roughness=roughness, cost=fit.chi2_cost, allowed=allowance)


def measure_doppler_accuracy():
    """Measure the accuracy of Doppler fits and of the gradient test, over 20 seeds."""
    chi2, nmf_chi2, scatter, flux_errors = [], [], [], []
    for scene in map(simulate.gradient, range(20)):
        result = scene.cube.pmf(2, doppler=True)
        chi2.append(result.reduced_chi2)
        nmf_chi2.append(scene.cube.pmf(2).reduced_chi2)
        flux_errors.append(np.abs(result.table["flux"] / scene.flux - 1).max().value)
        offsets = (stack_values(result.velocity_maps) - scene.velocities.value) / 0.2
        is_bright = scene.weights > 5 * scene.noise.value
        for offset_map, mask in zip(offsets, is_bright):
            scatter.append(1.4826 * np.median(np.abs(offset_map[mask])))
    print_row(
        "gradient, worst",
        reduced_chi2=max(chi2),
        channels=max(scatter),
        flux_error=max(flux_errors),
        plain_median=np.median(nmf_chi2),
    )
    for label, make_scene, rank, expected in [
        ("gradient, one line", lambda seed: simulate.gradient(seed, components=1), 4, 1),
        ("gradient", simulate.gradient, 6, 2),
        ("blend", simulate.blend, 3, 3),
        ("thumbprint", simulate.thumbprint, 4, 3),
    ]:
        counts = [make_scene(seed).cube.pmf(rank).gradient_test().components for seed in range(20)]
        print_row(f"{label} at rank {rank}", correct=counts.count(expected))
    if (cube := read_real_cube("l1448")) is not None:
        print_row(
            "l1448 rank 3, chi2/N",
            **{
                f"doppler={flag}": cube.pmf(3, noise=0.152, doppler=flag).chi2 / cube.size
                for flag in (False, True)
            },
        )
    for name, min_snr in (("ngc4047", 6), ("ngc6946", 30)):
        if (cube := read_real_cube(name)) is not None:
            result = cube.pmf(1, doppler=True)
            data, sigma = np.nan_to_num(cube.filled_data[:].value), result.noise.map.value
            is_bright = data.max(0) > min_snr * sigma
            masked = (data * (data > 3 * sigma))[:, is_bright]
            moment = result.spectra[0].spectral_axis.value @ masked / masked.sum(0)
            residual = result.velocity_maps[0].value[is_bright] - moment
            offset = np.nanmedian(residual)
            robust_scatter = 1.4826 * np.nanmedian(np.abs(residual - offset))
            print_row(
                f"{name} minus moment 1, km/s",
                offset=offset,
                scatter=robust_scatter,
                rms=np.nanstd(residual),
                blank=np.isnan(residual).mean(),
            )


def measure_map_accuracy():
    """Measure rms errors of Doppler maps in bright pixels (channels or per cent), over 5 seeds."""
    for kind, peak, beam in [
        ("smooth", 2, 0),
        ("smooth", 5, 0),
        ("smooth", 5, 3),
        ("blended", 20, 0),
        ("turbulent", 5, 0),
        ("disc", 10, 3),
    ]:
        scenes = (simulate.line_scene(kind, peak, seed, beam=beam) for seed in range(5))
        metrics = [_compute_map_errors(scene) for scene in scenes]
        means = {name: np.mean([row[name] for row in metrics]) for name in metrics[0]}
        print_row(f"{kind}, peak {peak}, beam {beam}", **means)


def _compute_map_errors(scene):
    """Fit ``scene`` and return the rms error of each map, and its ratio to the reported error."""
    result = scene.cube.pmf(len(scene.spectra), doppler=True)
    errors = result.errors()
    channel_width = np.diff(scene.cube.spectral_axis.to_value("km/s"))[0]
    truth = scene.intensities.value
    peak_fractions = truth / truth.max((1, 2), keepdims=True)
    is_bright = peak_fractions > 0.2

    def compute_rms(deviations):
        return np.sqrt(np.nanmean(deviations[is_bright] ** 2))

    velocity = stack_values(result.velocity_maps) - scene.velocities.value
    velocity_errors = stack_values(errors.velocity_maps)
    width = stack_values(result.width_maps) - scene.widths.value
    intensity = (stack_values(result.denoised_maps) - truth) / truth.max((1, 2), keepdims=True)
    return {
        "velocity": compute_rms(velocity) / channel_width,
        "fwhm": compute_rms(width) / channel_width,
        "intensity": 100 * compute_rms(intensity),
        "finite_fraction": np.isfinite(velocity[is_bright]).mean(),
        "velocity_over_reported": compute_rms(velocity) / compute_rms(velocity_errors),
        "width_over_reported": compute_rms(width) / compute_rms(stack_values(errors.width_maps)),
    }

"""Scenes whose line profiles are the same, or nearly the same, in every pixel."""

import numpy as np

from ._scene import LineProfile, Scene, draw_fields, simulate_scene


def blend(seed: int = 0, *, correlated: bool = False, noise_seed: int | None = None) -> Scene:
    """Simulate three overlapping lines, each isolated in some pixels; the first has a blue wing.

    Parameters
    ----------
    seed : int
        The random seed of the signal and the noise.
    correlated : bool
        Whether the noise is correlated between pixels and between channels.
    noise_seed : int, optional
        Selects another realization of the noise, with the same signal.

    Returns
    -------
    Scene
        64 x 64 pixels and 128 channels, with a noise of 0.25 K.
    """
    weights = (draw_fields(3, (64, 64), seed) + 0.5).clip(0)
    lines = [LineProfile(50, 6, wing=0.25), LineProfile(64, 5), LineProfile(76, 4)]
    return simulate_scene(lines, weights, 128, 0.25, [seed, noise_seed or 0], correlated)


def faint(seed: int = 0, *, correlated: bool = False, noise_seed: int | None = None) -> Scene:
    """Simulate three patchy lines, too weak to detect in most single spectra.

    Parameters
    ----------
    seed, correlated, noise_seed
        As in `blend`.

    Returns
    -------
    Scene
        64 x 64 pixels and 256 channels, with a noise of 0.5 K.
    """
    weights = (draw_fields(3, (64, 64), seed) - 0.3).clip(0)
    lines = [LineProfile(100, 6), LineProfile(116, 5), LineProfile(135, 4)]
    return simulate_scene(lines, weights, 256, 0.5, [seed, noise_seed or 0], correlated)


def floor(seed: int = 0, *, correlated: bool = False, noise_seed: int | None = None) -> Scene:
    """Simulate three Gaussian lines that are present everywhere, so that no fit is unique.

    Parameters
    ----------
    seed, correlated, noise_seed
        As in `blend`.

    Returns
    -------
    Scene
        64 x 64 pixels and 128 channels, with a noise of 0.05 K.
    """
    weights = 1 + 0.4 * np.tanh(draw_fields(3, (64, 64), seed))
    lines = [LineProfile(50, 6), LineProfile(64, 5), LineProfile(76, 4)]
    return simulate_scene(lines, weights, 128, 0.05, [seed, noise_seed or 0], correlated)


def survey(
    shape: tuple[int, int, int] = (256, 256, 256),
    seed: int = 0,
    *,
    components: int = 5,
    noise: str = "pixel",
    blanks: float = 0.0,
) -> Scene:
    """Simulate a cube of any size, with lines in the central 30% of the spectral axis.

    Parameters
    ----------
    shape : tuple of int
        Channels, rows and columns.
    seed : int
        The random seed of the signal and the noise.
    components : int
        The number of lines. Their sigmas are 2.5 to 5% of the spectral axis.
    noise : {"pixel", "uniform", "voxel"}
        A sigma of 0.25 K that rises to 1 K at the corners; 0.25 K everywhere; or the "pixel"
        map times a random factor from 0.7 to 1.4 in each voxel.
    blanks : float
        The fraction of the voxels that are set to NaN, at random.

    Returns
    -------
    Scene
    """
    if noise not in ("pixel", "uniform", "voxel"):
        raise ValueError(f"noise must be 'pixel', 'uniform' or 'voxel'; got {noise!r}.")
    n_channels, ny, nx = shape
    rng = np.random.default_rng([seed, 1])
    widths = n_channels * rng.uniform(0.025, 0.05, components)
    lines = list(map(LineProfile, n_channels * np.linspace(0.35, 0.65, components), widths))
    radius_squared = np.add.outer(np.linspace(-1, 1, ny) ** 2, np.linspace(-1, 1, nx) ** 2) / 2
    sigma = np.float32(0.25) if noise == "uniform" else (0.25 + 0.75 * radius_squared).astype("f4")
    if noise == "voxel":
        sigma = sigma * (0.7 + 0.7 * rng.random(shape, np.float32))
    weights = (draw_fields(components, (ny, nx), seed) + 0.5).clip(0)
    return simulate_scene(
        lines, weights, n_channels, sigma, [seed, 0], False, blank_fraction=blanks
    )


def pure_noise(
    shape: tuple[int, int, int] = (128, 64, 64), seed: int = 0, *, correlated: bool = True
) -> Scene:
    """Simulate a cube with no signal, and a noise of 0.25 K.

    Parameters
    ----------
    shape : tuple of int
        Channels, rows and columns.
    seed, correlated
        As in `blend`.

    Returns
    -------
    Scene
    """
    return simulate_scene([], np.zeros((0, *shape[1:])), shape[0], 0.25, [seed, 0], correlated)


def thumbprint(seed: int = 0) -> Scene:
    """Simulate a cube that resembles the 12CO map of the Thumbprint Nebula; not observed data.

    Two diffuse components, the bluer with a blue wing, lie on either side of a rotating globule,
    which a plain fit splits in two: the case that Juvela, Lehtinen & Paatero (1996) studied.

    Parameters
    ----------
    seed : int
        The random seed of the noise.

    Returns
    -------
    Scene
        92 spectra from -4 to 10 km/s, with a noise of 0.12 K.
    """
    y, x = np.indices((10, 10)) - 4.5
    start = -4.0  # km/s
    step = 0.125  # km/s
    parameters = [(1.5, 0.55, 0.3), (3.3, 0.36, 0), (4.9, 0.5, 0)]
    lines = [LineProfile((v - start) / step, sigma / step, wing) for v, sigma, wing in parameters]
    blue_cloud = 2.4 * np.exp(-((x + 3.5) ** 2 / 18 + (y - 3) ** 2 / 22))
    globule = 3.8 * np.exp(-((x**2 + y**2) ** 1.5) / 55)
    red_cloud = 2.0 * np.exp(-((x - 3) ** 2 / 30 + (y + 3.5) ** 2 / 14))
    weights = np.stack([blue_cloud, globule, red_cloud])
    weights[:, (np.abs(x) == 4.5) & (np.abs(y) >= 3.5)] = np.nan
    shifts = np.zeros_like(weights)
    shifts[1] = 0.055 / step * (0.8 * x + 0.6 * y)
    cards = {
        "OBJECT": "Simulated likeness of the Thumbprint Nebula",
        "RADESYS": "FK4",
        "EQUINOX": 1950.0,
        "CRVAL1": 190.5,
        "CRVAL2": -(78 + 32 / 60),
        "CDELT1": -1 / 60,
        "CDELT2": 1 / 60,
        "CRPIX3": 1,
        "CRVAL3": start,
        "CDELT3": step,
    }
    return simulate_scene(lines, weights, 113, 0.12, [seed, 0], False, shifts=shifts, cards=cards)

"""Random skies from physical models, independent of the package's, observed by random instruments.

``simulate_observation(kind, seed)`` returns a FITS cube and its ground truth. The minimum noise is
1 K. The seed determines the sky, instrument, brightness and baseline, so changing the order of the
random draws changes the benchmark.
"""

from dataclasses import dataclass, field

import numpy as np
from astropy.io import fits
from scipy.ndimage import convolve1d, gaussian_filter

# The hyperfine groups of N2H+ 1-0: velocity offset in km/s, and relative strength out of 27.
N2HP_GROUPS = {-7.9930: 3, -0.6112: 3, 0.0: 7, 0.9533: 5, 5.5371: 3, 5.9704: 5, 6.9238: 1}
FWHM_PER_SIGMA = 2.355
HANNING_KERNEL = [0.25, 0.5, 0.25]


@dataclass
class Sky:
    """The noise-free emission of each object, before the instrument is applied."""

    velocities: np.ndarray  # (channel, 1, 1), in km/s
    objects: list  # the (channel, y, x) emission of each object, in arbitrary units
    truth: dict = field(default_factory=dict)


@dataclass
class Observation:
    """A simulated FITS cube and its ground truth."""

    hdu: fits.PrimaryHDU
    objects: np.ndarray  # (object, channel, y, x): emission after convolution with the beam
    baseline: np.ndarray  # (channel, y, x)
    velocities: np.ndarray  # of the channels, in km/s
    sigma: np.ndarray  # (y, x), NaN where the map is blank
    meta: dict  # the randomly drawn parameters, and any ground-truth maps


def evaluate_gaussian(v, centre, sigma):
    """Return a Gaussian of unit peak, evaluated at ``v``."""
    return np.exp(-0.5 * ((v - centre) / sigma) ** 2)


def compute_n2hp_profile(v, centre, sigma):
    """Return the N2H+ 1-0 opacity profile at velocities ``v`` (km/s); the strengths sum to 1."""
    return sum(
        strength / 27 * evaluate_gaussian(v, centre + offset, sigma)
        for offset, strength in N2HP_GROUPS.items()
    )


def draw_fractal(rng, shape, slope):
    """Return a non-periodic Gaussian field of unit variance and power spectrum ``k**-slope``."""
    padded_shape = [n + n // 2 for n in shape]
    k = np.sqrt(sum(f**2 for f in np.meshgrid(*map(np.fft.fftfreq, padded_shape), indexing="ij")))
    k.flat[0] = np.inf
    padded = np.fft.ifftn(np.fft.fftn(rng.normal(size=padded_shape)) * k ** (-slope / 2)).real
    cropped = padded[tuple(map(slice, shape))]
    return (cropped - cropped.mean()) / cropped.std()


def sum_gaussian_lines(v, weights, centres, sigma):
    """Return the spectra summed along the line of sight; ``weights``, ``centres`` are (z, y, x)."""
    return sum(w * evaluate_gaussian(v, c, sigma) for w, c in zip(weights, centres)) / sigma


def make_velocity_axis(max_velocity, step):
    """Return velocities from ``-max_velocity`` to ``max_velocity``, with shape (channel, 1, 1)."""
    return np.arange(-max_velocity, max_velocity, step)[:, None, None]


def compute_pixel_offsets(side):
    """Return the y and x offsets of each pixel from the centre of a map ``side`` pixels wide."""
    return np.mgrid[:side, :side] - (side - 1) / 2


def simulate_galaxy(rng, v, side, position, radius, v0):
    """Return a rotating disc, oversampled by 2 to resolve its central velocity gradient."""
    y, x = (np.mgrid[: 2 * side, : 2 * side] - 0.5) / 2 - np.reshape(position[::-1], (2, 1, 1))
    angle = rng.uniform(0, 2 * np.pi)
    tilt = np.radians(rng.uniform(20, 78))
    speed = rng.uniform(80, 220)
    major = x * np.cos(angle) + y * np.sin(angle)
    minor = (y * np.cos(angle) - x * np.sin(angle)) / np.cos(tilt)
    r = np.hypot(major, minor) / radius + 1e-6
    surface = np.exp(-r / rng.uniform(0.3, 1.5) + 0.5 * draw_fractal(rng, r.shape, 3))
    surface /= 1 + np.exp((12 * (r - 1)).clip(max=50))
    surface *= 1 - rng.choice([0, 0.9]) * evaluate_gaussian(r, 0, 0.3)
    centre = v0 + speed * np.sin(tilt) * np.tanh(r / rng.uniform(0.1, 0.5)) * major / radius / r
    centre += 4 * draw_fractal(rng, r.shape, 3)
    oversampled = sum_gaussian_lines(v, [surface], [centre], rng.uniform(8, 16))
    return oversampled.reshape(len(v), side, 2, side, 2).mean((2, 4))


def simulate_turbulence(rng, v, side, position, radius, v0, dispersion):
    """Return an optically thin cloud with 3-D lognormal density and power-law velocity fields."""
    y, x = np.mgrid[:side, :side]
    shape = 12, side, side
    envelope = evaluate_gaussian(np.hypot(x - position[0], y - position[1]), 0, radius / 2)
    density = np.exp(0.8 * draw_fractal(rng, shape, 3.3)) * envelope
    centres = v0 + dispersion * draw_fractal(rng, shape, 4)
    return sum_gaussian_lines(v, density, centres, max(0.4 * dispersion, 0.12))


# Each generator takes ``side``, the map width in pixels, and ``band_ratio``, the ratio of the
# bandwidth to the velocity extent of the lines.


def simulate_disc(rng, side, band_ratio):
    """Return a clumpy galaxy with a rotation curve, at a random inclination."""
    v = make_velocity_axis(260 * band_ratio, 10)
    centre = np.full(2, (side - 1) / 2)
    radius = side * rng.uniform(0.2, 0.42)
    return Sky(v, [simulate_galaxy(rng, v, side, centre, radius, rng.uniform(-20, 20))])


def simulate_group(rng, side, band_ratio):
    """Return two to four galaxies that are separated on the sky."""
    v = make_velocity_axis(420 * band_ratio, 12)
    corners = rng.permutation([(20, 20), (20, 60), (60, 20), (60, 60)])[: rng.integers(2, 5)]
    parameters = ((corner, rng.uniform(7, 13), rng.uniform(-170, 170)) for corner in corners)
    return Sky(v, [simulate_galaxy(rng, v, 80, *galaxy) for galaxy in parameters])


def simulate_cloud(rng, side, band_ratio, centres=(0,)):
    """Return one optically thin, turbulent cloud at each velocity in ``centres`` (km/s)."""
    v = make_velocity_axis(5 * band_ratio, 0.12)
    positions = (side - 1) / 2 + side * rng.uniform(-0.15, 0.15, (len(centres), 2))
    objects = []
    for position, centre in zip(positions, centres):
        radius = side * rng.uniform(0.4, 0.9)
        dispersion = rng.uniform(0.3, 0.55)
        objects.append(simulate_turbulence(rng, v, side, position, radius, centre, dispersion))
    return Sky(v, objects)


def simulate_cloud_pair(rng, side, band_ratio):
    """Return two clouds on one line of sight, separated by an intensity minimum in velocity."""
    return simulate_cloud(rng, side, band_ratio, np.array([-1, 1]) * rng.uniform(1.5, 2.4))


def simulate_crowded_field(rng, side, band_ratio):
    """Return 12 to 30 small clouds at random positions and velocities."""
    v = make_velocity_axis(26, 0.25)
    cells = rng.permutation(np.indices((3, 3, 6)).reshape(3, -1).T)[: rng.integers(12, 31)]
    positions = (cells + rng.uniform(0.35, 0.65, cells.shape)) * [24, 24, 7] - [0, 0, 21]
    objects = [
        simulate_turbulence(rng, v, 72, (x, y), rng.uniform(5, 9), centre, rng.uniform(0.4, 0.7))
        for x, y, centre in positions
    ]
    return Sky(v, objects)


def simulate_outflow(rng, side, band_ratio):
    """Return a narrow-line cloud with broad redshifted and blueshifted lobes."""
    v = make_velocity_axis(14 * band_ratio, 0.25)
    y, x = compute_pixel_offsets(side)

    def make_lobe(sign):
        image = evaluate_gaussian(x, sign * side / 5, side / 9) * evaluate_gaussian(y, 0, side / 16)
        return image * np.exp(-abs(v) / 3) / (1 + np.exp(-4 * sign * v))

    narrow = simulate_turbulence(rng, v, side, np.full(2, (side - 1) / 2), 0.8 * side, 0, 0.5)
    return Sky(v, [narrow / narrow.max() + rng.uniform(0.15, 0.4) * (make_lobe(1) + make_lobe(-1))])


def simulate_two_phases(rng, side, band_ratio):
    """Return clumpy narrow-line gas within smooth broad-line gas that fills the map."""
    v = make_velocity_axis(35 * band_ratio, 0.8)

    def draw_field(slope):
        return draw_fractal(rng, (side, side), slope)

    warm_peak = np.exp(0.2 * draw_field(4))
    warm = warm_peak * evaluate_gaussian(v, 2 * draw_field(4.5), 9 + 0.7 * draw_field(4.5))
    clumps = rng.uniform(0.7, 2) * np.exp(0.6 * draw_field(3))
    cold_velocity = 2.5 * draw_field(4.5)
    cold = clumps * evaluate_gaussian(v, cold_velocity, 1.8 * np.exp(0.15 * draw_field(4.5)))
    return Sky(v, [warm + cold], {"cold_fraction": cold.sum() / (warm + cold).sum()})


def simulate_infall(rng, side, band_ratio):
    """Return an optically thick line that is self-absorbed by cold foreground gas."""
    v = make_velocity_axis(2 * band_ratio, 0.04)
    r = np.hypot(*compute_pixel_offsets(side)) / (side / 5)
    velocity = 0.1 * draw_fractal(rng, r.shape, 4.5)
    infall_speed = rng.uniform(0.03, 0.15) * evaluate_gaussian(r, 0, 1.4)
    envelope = evaluate_gaussian(r, 0, 1)
    front_tau = rng.uniform(4, 8) * envelope * evaluate_gaussian(v, velocity + infall_speed, 0.18)
    rear_tau = rng.uniform(4, 8) * envelope * evaluate_gaussian(v, velocity - infall_speed, 0.18)
    return Sky(v, [-0.2 * np.expm1(-front_tau) - np.expm1(-rear_tau) * np.exp(-front_tau)])


def simulate_faint_source(rng, side, band_ratio):
    """Return a 3-6 sigma source a few beams wide, with a FWHM of 15-45% of the bandwidth."""
    v = make_velocity_axis(700 * band_ratio, 25)
    y, x = compute_pixel_offsets(side)
    image = evaluate_gaussian(np.hypot(x, y), 0, rng.uniform(2, 4))
    centres = rng.uniform(0, 30) * x
    sigma = rng.uniform(0.15, 0.45) * np.ptp(v) / FWHM_PER_SIGMA
    return Sky(v, [image * evaluate_gaussian(v, centres, sigma)])


def simulate_core(rng, side, band_ratio):
    """Return an N2H+ 1-0 core of central optical depth 2-20, with a sharp inward drop in width."""
    v = make_velocity_axis(10 * band_ratio, 0.08)
    y, x = compute_pixel_offsets(side)
    r = np.hypot(x, y * rng.uniform(1, 1.6)) / (side / 5)
    log_tau = rng.uniform(np.log(2), np.log(20)) + 0.2 * draw_fractal(rng, r.shape, 4)
    tau = np.exp(log_tau) / (1 + r**2)
    sigma = 0.11 + 0.14 / (1 + np.exp(-6 * (r - 1.2)))
    centre = 0.15 * draw_fractal(rng, r.shape, 4.5)
    line = (0.5 + 0.5 / (1 + r**2)) * -np.expm1(-tau * compute_n2hp_profile(v, centre, sigma))
    return Sky(v, [line], {"depth": tau, "velocity": centre, "fwhm": FWHM_PER_SIGMA * sigma})


# The index of a kind is part of its seed, so keep this order. "empty" is a disc of zero brightness.
SKY_GENERATORS = {
    "disc": simulate_disc,
    "group": simulate_group,
    "cloud": simulate_cloud,
    "clouds": simulate_cloud_pair,
    "crowded": simulate_crowded_field,
    "outflow": simulate_outflow,
    "phases": simulate_two_phases,
    "infall": simulate_infall,
    "faint": simulate_faint_source,
    "core": simulate_core,
    "empty": simulate_disc,
}
KINDS = list(SKY_GENERATORS)


def draw_baseline(rng, n_channels, r, peak):
    """Return a random baseline kind and its cube; ``r`` is the radius in map half-widths."""
    x = np.linspace(-1, 1, n_channels)[:, None, None]
    kind = str(rng.choice(4 * ["none"] + ["slopes", "curves", "waves", "continuum"]))

    def draw_field():
        return draw_fractal(rng, r.shape, 2)

    values = 0
    if kind == "slopes":
        values = rng.uniform(0.1, 1) * (draw_field() + x * draw_field())
    elif kind == "curves":
        values = rng.uniform(0.1, 0.4) * np.sin(rng.uniform(1.5, 3) * x + 2 * draw_field())
    elif kind == "waves":
        sinusoid = rng.uniform(0.1, 0.5) * np.sin(np.pi * rng.uniform(3, 8) * x + rng.uniform(0, 7))
        values = sinusoid * (1 + 0.2 * draw_field())
    elif kind == "continuum":
        amplitude = peak * 10 ** rng.uniform(-1.5, 0.5)
        image = amplitude * evaluate_gaussian(r, 0, rng.uniform(0.08, 0.3))
        values = image * (1 + 0.03 * x)
    return kind, values + np.zeros((n_channels, *r.shape))


def make_header(first_velocity, channel_width, beam, rest_frequency):
    """Return a cube header; pixels are 1 arcsec, ``beam`` is in pixels and velocities in km/s."""
    header = fits.Header({"BUNIT": "K", "SPECSYS": "LSRK", "RESTFRQ": rest_frequency})
    header.update(BMAJ=beam / 3600, BMIN=beam / 3600, BPA=0.0)
    axes = [
        ("RA---SIN", "deg", -1 / 3600, 1.0, 10.0),
        ("DEC--SIN", "deg", 1 / 3600, 1.0, 10.0),
        ("VRAD", "m/s", channel_width * 1e3, 1.0, first_velocity * 1e3),
    ]
    for n, axis in enumerate(axes, 1):
        for key, value in zip(("CTYPE", "CUNIT", "CDELT", "CRPIX", "CRVAL"), axis):
            header[f"{key}{n}"] = value
    return header


def simulate_observation(kind, seed, noise_seed=0):
    """Return the observation of ``kind`` and ``seed``; ``noise_seed`` changes only the noise."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    sky = SKY_GENERATORS[kind](rng, int(rng.integers(40, 64)), rng.uniform(1.15, 2.2))
    beam = rng.uniform(2.5, 4.5)
    hanning = rng.random() < 0.35
    peak = np.exp(rng.uniform(np.log(5), np.log(80)))
    if kind == "faint":
        peak = rng.uniform(3, 6)

    def convolve_beam(cube):
        beam_sigma = beam / FWHM_PER_SIGMA
        return gaussian_filter(cube, (0, beam_sigma, beam_sigma), mode="nearest")

    def apply_hanning(cube):
        return convolve1d(cube, HANNING_KERNEL, axis=0, mode="nearest") if hanning else cube

    objects = np.array([apply_hanning(convolve_beam(emission)) for emission in sky.objects])
    relative_peaks = np.exp(rng.uniform(np.log(0.3), 0, len(objects)))
    peaks = peak * (kind != "empty") * relative_peaks / relative_peaks.max()
    objects *= (peaks / objects.max((1, 2, 3)))[:, None, None, None]

    n_channels, side = objects.shape[1:3]
    r = np.hypot(*compute_pixel_offsets(side)) / (side / 2)
    interferometer = rng.random() < 0.6
    sigma = 1 + interferometer * rng.choice([0, 1]) * r**2
    sigma[r > rng.choice([1.2, 9])] = np.nan
    # The noise is padded, and cropped after smoothing, to avoid edge effects.
    shape = n_channels + 2, side + 16, side + 16
    noise = np.random.default_rng([seed, noise_seed, 99]).normal(size=shape)
    noise = apply_hanning(convolve_beam(noise) if interferometer else noise)[1:-1, 8:-8, 8:-8]
    noise *= sigma / noise.std()
    baseline_kind, baseline = draw_baseline(rng, n_channels, r, peak)

    direction = rng.choice([1, -1])
    v = sky.velocities.ravel()
    rest_frequency = 93173.7637e6 if kind == "core" else 110201.354e6
    header = make_header(v[::direction][0], direction * (v[1] - v[0]), beam, rest_frequency)
    meta = {"peak": peak, "beam": beam, "hanning": hanning, "correlated": interferometer}
    return Observation(
        hdu=fits.PrimaryHDU((objects.sum(0) + noise + baseline)[::direction].astype("f4"), header),
        objects=objects[:, ::direction] * np.isfinite(sigma),
        baseline=baseline[::direction],
        velocities=v[::direction],
        sigma=sigma,
        meta=meta | {"baseline": baseline_kind} | sky.truth,
    )

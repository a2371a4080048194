"""The multi-start search for the best minimum of a Doppler fit, on a spatially binned dataset.

Components are added one at a time. The starts for each count are the best model of the previous
count with a line added or split, and a few independent guesses. The search is deterministic, so
the result does not depend on a seed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from .._blocks.runners import Blocks, map_in_threads
from .._nmf.initialization import find_starts
from .._nmf.sketch import build_sketch
from .._solver import initial_guesses as guesses
from .._solver.amplitudes import OUTLIER_SIGMA, compute_residual, solve_amplitudes
from .._solver.initial_guesses import LineGuess
from .._solver.loop import ConvergenceCriterion, minimize_chi2
from .._solver.terms import Model
from .._typing import Array
from .binned_dataset import BinnedDataset
from .fields import split_fields
from .model import DopplerModel, freeze_model
from .optimizer import DopplerOptions, OptimizerState, prepare_shape_fit
from .profile_step import MIN_CHI2_PER_RATIO
from .profiles import MIN_SIGMA_CHANNELS, ProfileParameters
from .regularization import Regularization

# Every start takes this many steps, which is enough to rank them.
TRIAL_STEPS = 6
# This many of the best starts are fitted further.
FINALIST_COUNT = 2
# They take this many more steps as Gaussians, in which their fields converge.
GAUSSIAN_STEPS = 7
# They then take this many steps with free shapes.
SHAPE_STEPS = 12
# A start's fields are smoothed over this length, so that they do not fit the noise at once.
INITIAL_SMOOTHING_PIXELS = 2.0
# The halves of a split line lie this many of its sigmas from its centre.
SPLIT_OFFSET_SIGMA = 0.65
# Each half has this fraction of that sigma, so that together they keep the line's variance.
SPLIT_WIDTH_FRACTION = 0.75
# Each split costs one start, so only this many components are split: the widest and brightest.
MAX_SPLIT_COUNT = 3
# A narrow line within a broad one starts at these multiples of the sigma of their sum.
NESTED_WIDTH_RATIOS = np.array([0.4, 1.5])
# The NMF fit only locates the lines of one start, so it needs few starts of its own.
NMF_START_COUNT = 4
# With fewer voxels the interpreter dominates the time, and threads would only wait for each other.
MIN_THREADED_VOXELS = 2**16


class Trial(NamedTuple):
    """A model that has been fitted to the binned dataset."""

    model: DopplerModel
    amplitudes: Array  #: (rows, pixels) in units of each pixel's noise
    chi2: float
    noise_chi2: float  #: the decrease of chi2 that its parameters would achieve on pure noise

    @property
    def weights(self) -> Array:
        """The (rank, pixels) amplitudes of each component, summed over its transitions."""
        return self.model.sum_rows(self.amplitudes)

    @property
    def reduced_chi2(self) -> float:
        """The ratio of chi2 to its expectation; at least one."""
        return self.model.state.reduced_chi2

    def compute_aic(self, reduced_chi2: float) -> float:
        """Return Akaike's information criterion, with its penalty scaled by ``reduced_chi2``."""
        return self.chi2 + 2 * reduced_chi2 * self.noise_chi2


@dataclass(frozen=True, eq=False)
class MultiStartInitializer:
    """Generates, fits and ranks the starting models of one segment."""

    binned: BinnedDataset
    options: DopplerOptions
    smoothing_length: float | None  #: of the fields, in binned pixels; None to estimate it
    robust: bool  #: whether outliers are downweighted

    @property
    def chi2_scatter(self) -> float:
        """The standard deviation of the chi2 that one component's amplitudes gain from noise."""
        noise = self.binned.noise
        inflation = np.sum(noise.correlation.spatial**2)
        return float(noise.correlation.length * np.sqrt(2 * len(noise.sigma) * inflation))

    def measure_components(self, trial: Trial) -> tuple[Array, Array]:
        """Return the (rank,) flux-weighted centroids and sigmas of ``trial``, in channels."""
        profiles = trial.model.profiles
        shifts, log_widths = profiles.compute_mean_fields(trial.weights * self.binned.noise.sigma)
        return profiles.compute_moments()[0] + shifts, profiles.base_sigmas * np.exp(log_widths)

    def fit_starts(self, previous: Trial | None) -> list[Trial]:
        """Return briefly fitted models with one component more than ``previous``, best first."""
        models = list(self._generate_starts(previous))
        if previous is not None and self._is_unresolved(previous):
            states = (replace(model.state, fixes_unresolved_depths=True) for model in models)
            models = [models[0].with_state(state) for state in states]
        return _sort_by_aic(self._fit_models(models, TRIAL_STEPS))

    def fit_finalists(self, starts: list[Trial]) -> Trial:
        """Fit the first few of the sorted ``starts`` with free shapes, and return the best."""
        trials = self._fit_shapes([start.model for start in starts[:FINALIST_COUNT]])
        if not trials[0].model.state.fixes_unresolved_depths:
            # Resolution is judged with a free optical depth, since a thin fit is too wide.
            trials = [trial for trial in trials if not self._is_unresolved(trial)]
        if not trials or (self.options.opacity and self.options.line_list.has_free_ratios):
            trials.append(self._fit_thin(starts[0].model))
        return _sort_by_aic(trials)[0]

    def fit_from_centres(self, centres: Array) -> Trial:
        """Fit a model with one component that starts at each channel in ``centres``."""
        spectrum = self._deconvolve(self._mean_spectrum[:, None])[:, 0]
        start = self._build_uniform_model(centres, guesses.estimate_sigmas(spectrum, centres))
        return self._fit_shapes([self._fit_models([start], TRIAL_STEPS)[0].model])[0]

    @property
    def _regularization(self) -> Regularization:
        """The initial regularization of a start."""
        final_length = self.smoothing_length
        return Regularization(initial_length=INITIAL_SMOOTHING_PIXELS, final_length=final_length)

    @cached_property
    def _mean_spectrum(self) -> Array:
        """The mean of the whitened spectra."""
        return self.binned.block.whiten_data().mean(1)

    def _deconvolve(self, spectra: Array) -> Array:
        """Return the (channels, pixels) ``spectra`` with each component merged into one line."""
        return self.options.line_list.deconvolve(spectra, self._mean_spectrum)

    def _is_unresolved(self, trial: Trial) -> bool:
        """Return whether no component constrains the default optical depth in ``trial``."""
        resolved = self.options.line_list.has_resolved_groups(trial.model.profiles, trial.weights)
        return self.options.requires_resolved_groups and not resolved.any()

    def _generate_starts(self, previous: Trial | None) -> Iterator[DopplerModel]:
        """Yield the starting models with one component more than ``previous``."""
        block, noise = self.binned.block, self.binned.noise
        rank = 1 if previous is None else previous.model.rank + 1
        data = self._deconvolve((block.remove_spikes() if self.robust else block).whiten_data())
        smoothed = guesses.smooth_spatially(data, noise)
        yield self._build_model(guesses.make_quantile_guess(smoothed, rank, noise))
        yield self._build_uniform_model(*guesses.find_strongest_lines(data.sum(1), rank))
        if previous is None:
            centres, sigmas = guesses.make_peak_guess(smoothed, noise)
            for shift in (0, *self.options.line_list.find_alias_shifts()):
                yield self._build_model(LineGuess(centres + shift, sigmas))
            return
        if rank <= min(noise.shape):  # Start from the lines of an NMF fit.
            rng = np.random.default_rng(0)
            sketch = build_sketch(block, rank, rng)
            spectra = find_starts(sketch, noise.channel_scale, rank, NMF_START_COUNT, rng)[0]
            yield self._build_uniform_model(
                *guesses.measure_main_peaks(self._deconvolve(spectra.T).T)
            )
        # Add the strongest line of the residual.
        model = previous.model
        residual = compute_residual(block, Model((freeze_model(model),)), previous.amplitudes)
        residual = residual * np.sqrt(block.get_data_weights())
        if self.robust:
            residual = residual.clip(-OUTLIER_SIGMA, OUTLIER_SIGMA)
        residual = guesses.smooth_spatially(self._deconvolve(residual), noise)
        yield self._build_model(
            guesses.make_peak_guess(residual, noise), model, np.arange(model.rank)
        )
        yield from self._generate_splits(previous)

    def _generate_splits(self, trial: Trial) -> Iterator[DopplerModel]:
        """Yield the model of ``trial`` with one of its widest and brightest lines split in two.

        The halves lie side by side. The foremost line is also split into a narrow and a broad one.
        """
        model = trial.model
        profiles = model.profiles
        fields = split_fields(model.state.images, model.rank)
        centroids, variances = profiles.compute_moments()
        signs = np.array([-1, 1])[:, None, None]
        priorities = np.sum(trial.weights**2 * profiles.powers * profiles.sigmas, axis=1)
        for k in np.argsort(-priorities)[:MAX_SPLIT_COUNT][::-1]:
            added = profiles.base_sigmas[k] ** 2 * np.expm1(2 * fields["log_width"][k].clip(0, 10))
            sigma = np.sqrt(variances[k] + added)
            centres = fields["velocity"][k] + centroids[k] + SPLIT_OFFSET_SIGMA * sigma * signs
            halves = LineGuess(centres, SPLIT_WIDTH_FRACTION * np.stack([sigma, sigma]))
            others = np.delete(np.arange(model.rank), k)
            yield self._build_model(halves, model, others)
        sigmas = np.multiply.outer(NESTED_WIDTH_RATIOS, sigma)
        yield self._build_model(LineGuess(np.stack(2 * [centres.mean(0)]), sigmas), model, others)

    def _build_uniform_model(self, centres: Array, sigmas: Array) -> DopplerModel:
        """Return Gaussians with the (rank,) ``centres`` and ``sigmas``, in channels, everywhere."""
        return self._build_model(guesses.make_uniform_guess(centres, sigmas, self.binned.noise))

    def _build_model(
        self, guess: LineGuess, base: DopplerModel | None = None, indices: Array | None = None
    ) -> DopplerModel:
        """Return the components ``indices`` of any ``base``, followed by Gaussians at ``guess``."""
        line_list = self.options.line_list
        n_channels = len(self.binned.noise.valid_channels)
        centres, sigmas = guess
        if not self.options.widths:
            sigmas = np.median(sigmas, (1, 2), keepdims=True) + 0 * sigmas
        log_widths = np.log(np.maximum(sigmas / MIN_SIGMA_CHANNELS, 1))
        images = {"velocity": line_list.shift_into_search_range(centres), "log_width": log_widths}
        if self.options.opacity:
            images["log_depth"] = np.zeros_like(log_widths)
        profiles = ProfileParameters.create_gaussians(
            len(centres), n_channels, line_list.thin_fractions, line_list.size
        )
        if base is not None and indices is not None:
            profiles = base.profiles.select_factors(indices).concatenate(profiles)
            old = split_fields(base.state.images, base.rank)
            images = {name: np.vstack([old[name][indices], new]) for name, new in images.items()}
        state = OptimizerState(profiles, self._regularization, self.binned.noise.mask)
        state = replace(state, updates_prior=True, position_bounds=line_list.position_bounds)
        state = state.with_fields(np.vstack(list(images.values())), n_channels)
        return DopplerModel(state, n_channels, self.options)

    def _fit_shapes(self, models: list[DopplerModel]) -> list[Trial]:
        """Fit the fields of ``models`` with Gaussian profiles, and then with free shapes."""
        trials = self._fit_models(models, GAUSSIAN_STEPS)
        lines = self.options.line_list
        states = (prepare_shape_fit(trial.model.state, trial.weights, lines) for trial in trials)
        return self._fit_models([models[0].with_state(state) for state in states], SHAPE_STEPS)

    def _fit_thin(self, model: DopplerModel) -> Trial:
        """Fit ``model`` as optically thin gas with anomalous hyperfine ratios.

        An optical depth can mimic such ratios, and a fit that has one does not leave that minimum.
        """
        fields = split_fields(model.state.images, model.rank)
        images = np.vstack([fields["velocity"], fields["log_width"]])
        state = replace(model.state, regularization=self._regularization, last_step=None)
        state = state.with_fields(images, model.n_channels, fixes_unresolved_depths=False)
        thin = DopplerModel(state, model.n_channels, self.options._replace(opacity=False))
        state = self._fit_shapes([thin])[0].model.state
        images = np.vstack([state.images, np.zeros_like(fields["velocity"])])
        state = replace(state, regularization=self._regularization, last_step=None, is_thin=True)
        model = model.with_state(state.with_fields(images, model.n_channels))
        return self._fit_models([model], TRIAL_STEPS)[0]

    def _fit_models(self, models: list[DopplerModel], max_steps: int) -> list[Trial]:
        """Fit each of ``models`` to the binned dataset, for at most ``max_steps`` steps."""
        noise = self.binned.noise
        criterion = ConvergenceCriterion(max_steps)

        def fit_model(start: DopplerModel) -> Trial:
            """Fit one model, and count its effective parameters."""
            block = self.binned.block.with_cold_start()
            blocks = Blocks.from_block(block)
            result = minimize_chi2(blocks, noise, Model((start,), self.robust), criterion)
            model = cast(DopplerModel, result.model.terms[0])
            chi2 = solve_amplitudes(block, Model((freeze_model(model),), self.robust))
            G = block.get_warm_amplitudes(model.size, cold=False)[0]
            pixel_dof = np.count_nonzero(G) + model.state.regularization.noise_chi2
            anomalous = np.abs(model.profiles.ratios - model.line_list.thin_fractions) > 1e-9
            profile_dof = model.profiles.effective_dof.sum() + MIN_CHI2_PER_RATIO * anomalous.sum()
            dof = pixel_dof + noise.correlation.area * profile_dof
            return Trial(model, G, chi2, noise.correlation.length * dof)

        max_tasks = np.inf if noise.n_voxels > MIN_THREADED_VOXELS else 1
        return list(map_in_threads(fit_model, models, max_tasks))


def _sort_by_aic(trials: list[Trial]) -> list[Trial]:
    """Return ``trials`` by increasing AIC, computed with the lowest reduced chi2 among them."""
    reduced_chi2 = min(trial.reduced_chi2 for trial in trials)
    return sorted(trials, key=lambda trial: trial.compute_aic(reduced_chi2))

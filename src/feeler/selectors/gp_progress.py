"""Competence progress, as the AL-EPI thesis proposes: tasks on which the return is changing."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.selectors.base import SelectorDiagnostics, find_nearest_rows, mix_with_uniform
from feeler.selectors.config import GPConfig, ProgressConfig
from feeler.selectors.gp import Acquisition, GaussianProcessModel, GPDataset
from feeler.selectors.return_outliers import estimate_return_range, replace_outliers

CELL_COUNT = 64
CANDIDATE_COUNT = 512
REFIT_INTERVAL = 8
DEFAULT_TIME_SCALE = 12.0
"""The time constant of the fast average, in iterations, if `gp.time_scale` is not set."""
SLOW_TIME_SCALE_RATIO = 3.0
_ACQUISITION = Acquisition(lambda mean, std: np.abs(mean), "the absolute mean progress", "scaled progress")


class GPProgressState(NamedTuple):
    """The state of a `GPProgressSelector`.

    Attributes:
        centers: The center of each cell, from a Latin hypercube. A task belongs to the nearest.
        moments: Exponentially weighted sums of the returns, by average (fast, slow), by power (0, 1, 2) and by cell.
        scales: The GP's length scales.
        candidates: The points that `select` samples from until the next refit.
        probabilities: The probability of each candidate.
        iterations: The number of updates.
        seed: Seeds the candidates, since `update` has no generator.
    """

    centers: np.ndarray
    moments: np.ndarray
    scales: np.ndarray
    candidates: np.ndarray
    probabilities: np.ndarray
    iterations: int
    seed: int


@dataclass(frozen=True)
class GPProgressSelector:
    """Samples tasks in proportion to their absolute progress, and `uniform_fraction` of them uniformly.

    A cell's progress is a fast moving average of its returns minus a slow one. `model` smooths it between cells.
    """

    model: GaussianProcessModel
    uniform_fraction: float

    @classmethod
    def create(cls, settings: Settings, family: Family) -> Self:
        """Create the selector that `settings` describe. Raises `InputError` if the kernel is invalid."""
        model = GaussianProcessModel.create(settings.get_group(GPConfig))
        return cls(model, settings.get_group(ProgressConfig).uniform)

    def start(self, dimensions: int, rng: np.random.Generator) -> GPProgressState:
        strata = rng.permuted(np.tile(np.arange(CELL_COUNT), (dimensions, 1)), axis=1).T
        return GPProgressState(
            centers=(strata + 0.5) / CELL_COUNT,
            moments=np.zeros((2, 3, CELL_COUNT)),
            scales=self.model.get_initial_scales(dimensions),
            candidates=rng.random((CANDIDATE_COUNT, dimensions)),
            probabilities=np.full(CANDIDATE_COUNT, 1 / CANDIDATE_COUNT),
            iterations=0,
            seed=int(rng.integers(2**32)),
        )

    def select(self, state: GPProgressState, count: int, rng: np.random.Generator) -> np.ndarray:
        indices = rng.choice(CANDIDATE_COUNT, count, p=state.probabilities)
        return mix_with_uniform(state.candidates[indices], self.uniform_fraction, rng)

    def update(self, state: GPProgressState, points: np.ndarray, returns: np.ndarray) -> GPProgressState:
        state = state._replace(moments=self._update_moments(state, points, returns), iterations=state.iterations + 1)
        if state.iterations % REFIT_INTERVAL or not len(state.scales):
            return state
        return self._resample_candidates(state)

    def compute_diagnostics(self, state: GPProgressState) -> SelectorDiagnostics | None:
        """Return slices of the posterior in `state` through the most probable candidate."""
        dataset = self._compute_progress(state)
        if dataset is None or state.iterations < REFIT_INTERVAL:
            return None
        optimum = state.candidates[state.probabilities.argmax()]
        return self.model.compute_diagnostics(dataset, state.scales, optimum, _ACQUISITION, CANDIDATE_COUNT)

    def _update_moments(self, state: GPProgressState, points: np.ndarray, returns: np.ndarray) -> np.ndarray:
        time_scale = self.model.config.time_scale or DEFAULT_TIME_SCALE
        decay = np.exp(-1 / (time_scale * np.array([1, SLOW_TIME_SCALE_RATIO])))[:, None, None]
        counts, totals = state.moments[1, :2]
        cell_means = totals / np.maximum(counts, 1e-12)
        inliers = estimate_return_range(np.concatenate([cell_means[counts > 0], returns]))
        # An outlier among the very first returns is only recognizable later, in its cell's mean.
        decay = decay * ~inliers.is_extreme(cell_means)
        returns = replace_outliers(returns, inliers)
        cells = find_nearest_rows(state.centers, points)
        return decay * state.moments + [np.bincount(cells, returns**power, CELL_COUNT) for power in range(3)]

    def _compute_progress(self, state: GPProgressState) -> GPDataset | None:
        """Return each cell's progress divided by the root mean square, or None if that is negligible."""
        counts = np.maximum(state.moments[:, 0], 1e-12)
        fast_mean, slow_mean = state.moments[:, 1] / counts
        progress = fast_mean - slow_mean
        progress_rms = np.sqrt(np.mean(progress**2))
        if not progress_rms > 1e-9 * np.abs(slow_mean).max():
            return None
        # Where the return varies with the initial state, the difference of two means is noisy.
        variance = np.maximum(state.moments[1, 2] / counts[1] - slow_mean**2, 0)
        noise = 0.2 * (variance + variance.mean()) / 2 / counts[0] / progress_rms**2
        weights = np.minimum(self.model.config.noise / np.maximum(noise, 1e-12), 1)
        return GPDataset(state.centers, progress / progress_rms, np.zeros(CELL_COUNT), weights)

    def _resample_candidates(self, state: GPProgressState) -> GPProgressState:
        dataset = self._compute_progress(state)
        if dataset is None:
            return state
        scales = self.model.fit_scales(dataset, state.scales)
        candidates = np.random.default_rng([state.seed, state.iterations]).random(state.candidates.shape)
        mean, _ = self.model.predict(dataset, scales, candidates)
        weights = np.abs(mean).astype(float) + 1e-12
        return state._replace(scales=scales, candidates=candidates, probabilities=weights / weights.sum())

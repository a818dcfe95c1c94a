"""AL-EPI's selector: the task whose return has the lowest confidence bound."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.selectors.base import SelectorDiagnostics, average_by_task
from feeler.selectors.config import GPConfig, GPLCBConfig
from feeler.selectors.gp import Acquisition, GaussianProcessModel, GPDataset

CANDIDATE_COUNT = 256
SEARCH_RADII = (0.15, 0.03)
RETAINED_TIME_SCALES = 5
"""With `gp.time_scale`, the dataset holds this many time scales of observations, up to `MAX_DATASET_SIZE`."""
MAX_DATASET_SIZE = 1024
REFIT_INTERVAL = 8


class GPLCBState(NamedTuple):
    """The state of a `GPLCBSelector`: the latest observations, the length scales and the number of updates."""

    dataset: GPDataset
    scales: np.ndarray
    iterations: int


@dataclass(frozen=True)
class GPLCBSelector:
    """Chooses one task at a time: the minimum of mean - kappa * standard deviation."""

    config: GPLCBConfig
    model: GaussianProcessModel

    @classmethod
    def create(cls, settings: Settings, family: Family) -> Self:
        """Create the selector that `settings` describe. Raises `InputError` if the kernel is invalid."""
        return cls(settings.get_group(GPLCBConfig), GaussianProcessModel.create(settings.get_group(GPConfig)))

    def start(self, dimensions: int, rng: np.random.Generator) -> GPLCBState:
        retained_count = min(int(RETAINED_TIME_SCALES * (self.config.time_scale or 0)), MAX_DATASET_SIZE)
        dataset = GPDataset.create(max(self.config.window, retained_count), dimensions)
        return GPLCBState(dataset, self.model.get_initial_scales(dimensions), 0)

    def select(self, state: GPLCBState, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the best of uniform candidates, refined by a local random search at each of `SEARCH_RADII`."""
        candidates = rng.random((CANDIDATE_COUNT, len(state.scales)))
        if candidates.size == 0:
            return candidates[:1]
        # In many dimensions, uniform candidates are never near the tasks that had low returns.
        observed = state.dataset.points[state.dataset.weights > 0][-CANDIDATE_COUNT // 2 :]
        candidates[: len(observed)] = observed
        dataset = state.dataset.standardize_returns()
        best = self._find_best_candidate(dataset, state.scales, candidates)
        for radius in SEARCH_RADII:
            candidates = np.clip(best + radius * rng.standard_normal(candidates.shape), 0, 1)
            candidates[0] = best
            best = self._find_best_candidate(dataset, state.scales, candidates)
        return best[None]

    def update(self, state: GPLCBState, points: np.ndarray, returns: np.ndarray) -> GPLCBState:
        dataset = state.dataset.add_observations(*average_by_task(points, returns))
        state = state._replace(dataset=dataset, iterations=state.iterations + 1)
        if state.iterations % REFIT_INTERVAL:
            return state
        return state._replace(scales=self.model.fit_scales(dataset.standardize_returns(), state.scales))

    def compute_diagnostics(self, state: GPLCBState) -> SelectorDiagnostics | None:
        """Return slices of the posterior in `state` through the minimum of the bound."""
        optimum = self.select(state, 1, np.random.default_rng(0))[0]
        acquisition = Acquisition(self._compute_lower_bound, "the lower confidence bound", "standardized return")
        dataset = state.dataset.standardize_returns()
        return self.model.compute_diagnostics(dataset, state.scales, optimum, acquisition, CANDIDATE_COUNT)

    def _compute_lower_bound(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        return mean - self.config.kappa * std

    def _find_best_candidate(self, dataset: GPDataset, scales: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        mean, variance = self.model.predict(dataset, scales, candidates)
        return candidates[self._compute_lower_bound(mean, np.sqrt(variance)).argmin()]

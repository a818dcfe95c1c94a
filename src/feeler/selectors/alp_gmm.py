"""ALP-GMM (Portelas et al. 2019): a Gaussian mixture over tasks and their absolute learning progress."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from feeler.core.settings import Settings
from feeler.families.family import Family
from feeler.selectors.base import find_nearest_rows, mix_with_uniform
from feeler.selectors.config import ProgressConfig
from feeler.selectors.return_outliers import estimate_return_range, replace_outliers

MAX_STORED_TRIALS = 2048
MIN_FITTED_TRIALS = 32
MAX_FITTED_TRIALS = 250
REFIT_INTERVAL = 24
MIN_COMPONENT_COUNT = 2
INITIAL_COMPONENT_COUNT = 4
MAX_COMPONENT_COUNT = 10
_RETURN_COLUMN = -2
_PROGRESS_COLUMN = -1


class ALPGMMState(NamedTuple):
    """The state of an `ALPGMMSelector`. The mixture has no components until the first fit.

    Attributes:
        trials: One row for each recent trial: its point, its return and its learning progress.
        means: The mean task of each component.
        cholesky_factors: The Cholesky factor of each component's covariance over tasks.
        progress: The mean learning progress of each component.
        iterations: The number of updates.
        seed: Seeds the fits.
    """

    trials: np.ndarray
    means: np.ndarray
    cholesky_factors: np.ndarray
    progress: np.ndarray
    iterations: int
    seed: int


@dataclass(frozen=True)
class ALPGMMSelector:
    """Samples components in proportion to their learning progress, and `uniform_fraction` of the tasks uniformly."""

    uniform_fraction: float

    @classmethod
    def create(cls, settings: Settings, family: Family) -> Self:
        """Create the selector that `settings` describe."""
        return cls(settings.get_group(ProgressConfig).uniform)

    def start(self, dimensions: int, rng: np.random.Generator) -> ALPGMMState:
        return ALPGMMState(
            trials=np.zeros((0, dimensions + 2)),
            means=np.zeros((0, dimensions)),
            cholesky_factors=np.zeros((0, dimensions, dimensions)),
            progress=np.zeros(0),
            iterations=0,
            seed=int(rng.integers(2**31)),
        )

    def select(self, state: ALPGMMState, count: int, rng: np.random.Generator) -> np.ndarray:
        component_count, dimensions = state.means.shape
        if not component_count:
            return rng.random((count, dimensions))
        components = rng.choice(component_count, count, p=state.progress / state.progress.sum())
        points = rng.standard_normal((count, dimensions))
        for component in range(component_count):
            rows = components == component
            points[rows] = state.means[component] + points[rows] @ state.cholesky_factors[component].T
        return mix_with_uniform(points.clip(0, 1), self.uniform_fraction, rng)

    def update(self, state: ALPGMMState, points: np.ndarray, returns: np.ndarray) -> ALPGMMState:
        points = points[-MAX_FITTED_TRIALS:]
        returns = returns[-MAX_FITTED_TRIALS:]
        progress = _compute_learning_progress(state.trials, points, returns)
        trials = np.vstack([state.trials, np.column_stack([points, returns, progress])])[-MAX_STORED_TRIALS:]
        state = state._replace(trials=trials, iterations=state.iterations + 1)
        if state.iterations % REFIT_INTERVAL or len(trials) < MIN_FITTED_TRIALS or not points.shape[1]:
            return state
        return _fit_mixture(state) if trials[-MAX_FITTED_TRIALS:, _PROGRESS_COLUMN].any() else state


def _compute_learning_progress(trials: np.ndarray, points: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Return the absolute difference between each of `returns` and that of the nearest task in `trials`."""
    previous_returns = returns
    if len(trials):
        previous_returns = trials[find_nearest_rows(trials[:, :_RETURN_COLUMN], points), _RETURN_COLUMN]
    inliers = estimate_return_range(np.concatenate([trials[:, _RETURN_COLUMN], returns]))
    return np.abs(replace_outliers(returns, inliers) - replace_outliers(previous_returns, inliers))


def _fit_mixture(state: ALPGMMState) -> ALPGMMState:
    """Keep the mixture with the best AIC. To save time, the number of components changes by at most one."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.mixture import GaussianMixture

    samples = np.delete(state.trials[-MAX_FITTED_TRIALS:], _RETURN_COLUMN, axis=1)
    samples[:, _PROGRESS_COLUMN] /= samples[:, _PROGRESS_COLUMN].max()
    previous_count = len(state.means) or INITIAL_COMPONENT_COUNT
    component_counts = np.unique(np.clip(previous_count + np.arange(-1, 2), MIN_COMPONENT_COUNT, MAX_COMPONENT_COUNT))
    options = {"init_params": "k-means++", "reg_covar": 1e-4, "max_iter": 20, "random_state": state.seed}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        mixtures = [GaussianMixture(count, **options).fit(samples) for count in component_counts]
    best = min(mixtures, key=lambda mixture: mixture.aic(samples))
    return state._replace(
        means=best.means_[:, :_PROGRESS_COLUMN],
        cholesky_factors=np.linalg.cholesky(best.covariances_[:, :_PROGRESS_COLUMN, :_PROGRESS_COLUMN]),
        progress=np.maximum(best.means_[:, _PROGRESS_COLUMN], 1e-12),
    )

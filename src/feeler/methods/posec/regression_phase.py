"""Stage 3: regress the searched weights on the observations after each calibration action."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.core.parameter_space import ParameterSpace
from feeler.families.family import Family
from feeler.methods.posec.config import RegressionConfig
from feeler.methods.posec.controller import POSECController, POSECSpec, WeightRegression
from feeler.methods.posec.mixture import MixtureController
from feeler.networks.normalizer import MAX_NORMALIZED_VALUE
from feeler.networks.outliers import estimate_inlier_range
from feeler.rollout.collector import UNLIMITED_STEPS, RolloutCollector, RolloutConfig
from feeler.rollout.transition import RolloutRandomness
from feeler.simulators.rng import sample_seeds
from feeler.simulators.vector_env import VectorEnv
from feeler.training.phase import IterationResult, Phase

CONSTANT_FEATURE_STD = 1e30
"""Maps a feature that was constant in the data to 0, even if it varies on another system."""


def fit_ridge(features: np.ndarray, weights: np.ndarray, ridge: float, columns: tuple[int, ...]) -> WeightRegression:
    """For each candidate, minimize the mean of `|x C + b - w|^2`, plus `ridge |C|^2`, over standardized features `x`.

    Outliers are excluded from each feature's mean and standard deviation, and are clipped as in `WeightRegression`.

    Args:
        features: The inputs, by candidate, row and feature.
        weights: The targets `w`, by row and policy.
        ridge: The penalty on the coefficients `C`.
        columns: The columns of a trajectory's observations that `features` were taken from.

    Returns:
        The regressions of all candidates.
    """
    features = features.astype(float)
    mean, std = _compute_inlier_statistics(features)
    inputs = np.clip((features - mean) / std, -MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)
    input_mean = inputs.mean(axis=1, keepdims=True)
    inputs -= input_mean
    weight_mean = weights.mean(axis=0)
    # The dual form, since there are few rows and there may be thousands of features.
    row_count = len(weights)
    gram = inputs @ inputs.swapaxes(1, 2) + row_count * ridge * np.eye(row_count)
    coefficients = inputs.swapaxes(1, 2) @ np.linalg.solve(gram, (weights - weight_mean)[None])
    intercept = weight_mean - input_mean @ coefficients
    return WeightRegression(_to_device(mean), _to_device(std), _to_device(coefficients), _to_device(intercept), columns)


def _compute_inlier_statistics(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    candidate_count, row_count, _ = features.shape
    rows = _to_device(features.swapaxes(0, 1).reshape(row_count, -1))
    inlier_range = estimate_inlier_range(rows, jax.device_put(np.ones(row_count, bool)))
    is_outlier = np.asarray(inlier_range.is_outlier(rows))
    is_inlier = ~is_outlier.reshape(row_count, candidate_count, -1).swapaxes(0, 1)
    mean = features.mean(axis=1, keepdims=True, where=is_inlier)
    std = features.std(axis=1, keepdims=True, where=is_inlier)
    return mean, np.where(std > 1e-5 * np.abs(mean) + 1e-8, std, CONSTANT_FEATURE_STD)


def _to_device(array: np.ndarray) -> jax.Array:
    return jax.device_put(array.astype(np.float32))


def fit_candidates(
    controller: POSECController, points: np.ndarray, vector_env: VectorEnv, seeds: np.ndarray, ridge: float
) -> POSECController:
    """Run candidate calibration sequences on the searched tasks, and fit a regression to each.

    Args:
        controller: Has the base policies and the result of the weight search.
        points: One candidate's actions in each row, as a point of the unit cube.
        vector_env: One environment for each candidate and seed.
        seeds: The calibrations' seeds, with one row for each searched task. All candidates use the same ones.
        ridge: The penalty of `fit_ridge`.

    Returns:
        `controller` with the candidates' actions and regressions.
    """
    candidate_count = len(points)
    action_size = controller.spec.actions.size
    points = points.reshape(candidate_count, controller.spec.probe.length, action_size)
    actions = np.eye(action_size)[points.argmax(axis=2)] if controller.probe.discrete else 2 * points - 1
    controller = replace(controller, probe=replace(controller.probe, actions=_to_device(actions)))

    tasks = np.asarray(controller.search_result.tasks).repeat(seeds.shape[1], axis=0)
    weights = np.asarray(controller.search_result.weights).repeat(seeds.shape[1], axis=0)
    env_tasks = np.tile(tasks, (candidate_count, 1))
    observations = _run_calibrations(controller, vector_env, env_tasks, np.tile(seeds.ravel(), candidate_count))
    columns = controller.encoder.columns
    features = observations[:, list(columns)].reshape(candidate_count, len(weights), -1)
    return replace(controller, encoder=fit_ridge(features, weights, ridge, columns))


def _run_calibrations(
    controller: POSECController, vector_env: VectorEnv, tasks: np.ndarray, seeds: np.ndarray
) -> np.ndarray:
    """Return the concatenated observations of one calibration in each environment."""
    length = controller.spec.probe.length
    noise = np.zeros((length, len(tasks), controller.spec.actions.size), np.float32)
    randomness = RolloutRandomness(noise, np.tile(seeds, (length, 1)))
    collector = RolloutCollector(vector_env, RolloutConfig(ParameterSpace(()), episodes=UNLIMITED_STEPS))
    initial_state = collector.start_trials(controller, tasks, seeds)
    final_state, _ = collector.collect_rollout(controller, initial_state, tasks, randomness)
    return np.asarray(final_state.trials.controller_state.trajectory.observations)


@dataclass
class RegressionPhase(Phase):
    """Fits the regression once, for random calibration actions. Its state is the controller.

    Attributes:
        family: The simulator.
        spec: The spec of the controller that the phase produces.
        config: The regression's settings.
    """

    family: Family
    spec: POSECSpec
    config: RegressionConfig
    name: str = "regression"

    def __post_init__(self) -> None:
        self.parameter_space = self.family.parameter_space
        self.budget = self.env_count * self.spec.probe.length

    @property
    def env_count(self) -> int:
        """The number of calibrations that the regression is fitted to."""
        return self.spec.task_count * self.config.probes

    @cached_property
    def vector_env(self) -> VectorEnv:
        """The environments, which are open until the phase ends."""
        return self.resources.enter_context(self.family.open_vector_env(self.parameter_space, self.env_count))

    def init_state(self, previous: Controller | None, rng: np.random.Generator) -> POSECController:
        assert isinstance(previous, MixtureController | POSECController)
        controller = POSECController.create(self.spec, rng)
        return replace(controller, policy=previous.policy, search_result=previous.search_result)

    def get_max_iteration_steps(self, state: POSECController) -> int:
        return self.budget

    def run_iteration(
        self, state: POSECController, spent_steps: int, rng: np.random.Generator
    ) -> tuple[POSECController, IterationResult]:
        point = rng.random((1, state.probe.actions.size))
        seeds = sample_seeds(rng, self.spec.task_count, self.config.probes)
        controller = fit_candidates(state, point, self.vector_env, seeds, self.config.ridge)
        no_tasks = np.empty((0, len(self.parameter_space)))
        return controller, IterationResult({"probing": self.budget}, {}, no_tasks, np.empty(0), no_tasks, 0)

    def get_controller(self, state: POSECController) -> Controller:
        return state

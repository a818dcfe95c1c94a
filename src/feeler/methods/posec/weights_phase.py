"""Stage 2: on each of M2 new tasks, search for the best mixture weights of the base policies."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.families.family import Family
from feeler.methods.posec.config import SearchConfig
from feeler.methods.posec.controller import POSECController
from feeler.methods.posec.mixture import MixtureController, MixtureSpec, WeightSearchResult
from feeler.methods.posec.optimizers import BlackBoxSearch
from feeler.methods.posec.scoring import compute_trial_steps, sample_search_tasks, score_candidates
from feeler.simulators.rng import sample_seeds
from feeler.simulators.vector_env import VectorEnv
from feeler.training.phase import IterationResult, Phase

LOGIT_RANGE = 8.0
"""The range of a log weight over the unit cube. It is wide, so that a few generations can select a single policy."""


def to_weights(points: np.ndarray) -> np.ndarray:
    """Map `points` of the unit cube to mixture weights, along the last axis."""
    from scipy.special import softmax  # slow to import

    return softmax(LOGIT_RANGE * points, axis=-1).astype(np.float32)


class WeightsState(NamedTuple):
    """The state of a `WeightsPhase`. Each of the `tasks` has a row of episode `seeds` and one of the `searches`."""

    base_controller: MixtureController | POSECController
    tasks: np.ndarray
    seeds: np.ndarray
    searches: list[BlackBoxSearch]


@dataclass
class WeightsPhase(Phase):
    """Runs one generation of every task's search in each iteration.

    Attributes:
        family: The simulator.
        spec: The spec of the controller that the phase produces.
        search_config: The optimizer's settings.
        episode_count: The number of episodes that score a candidate.
    """

    budget: int
    family: Family
    spec: MixtureSpec
    search_config: SearchConfig
    episode_count: int
    name: str = "weights"

    def __post_init__(self) -> None:
        self.parameter_space = self.family.parameter_space

    @property
    def env_count(self) -> int:
        """The number of episodes in one generation of all searches."""
        return self.search_config.population_size * self.spec.task_count * self.episode_count

    @cached_property
    def vector_env(self) -> VectorEnv:
        """The environments, which are open until the phase ends."""
        return self.resources.enter_context(self.family.open_vector_env(self.parameter_space, self.env_count))

    def init_state(self, previous: Controller | None, rng: np.random.Generator) -> WeightsState:
        assert isinstance(previous, MixtureController | POSECController)
        tasks = sample_search_tasks(self.parameter_space, self.spec.task_count, rng)
        searches = [BlackBoxSearch(self.search_config, self.spec.policy_count, rng) for _ in tasks]
        return WeightsState(previous, tasks, sample_seeds(rng, len(tasks), self.episode_count), searches)

    def get_max_iteration_steps(self, state: WeightsState) -> int:
        return self.env_count * compute_trial_steps(self.family, 0)

    def run_iteration(
        self, state: WeightsState, spent_steps: int, rng: np.random.Generator
    ) -> tuple[WeightsState, IterationResult]:
        weights = to_weights(np.stack([search.ask(rng) for search in state.searches], axis=1))
        scores = score_candidates(self.vector_env, self._create_mixture(state, weights), state.tasks, state.seeds)
        for search, returns in zip(state.searches, scores.returns.T, strict=True):
            search.tell(returns, rng)
        best_score = float(np.mean([search.best_score for search in state.searches]))
        return state, scores.to_iteration_result({"search": scores.steps}, best_score, state.tasks)

    def get_controller(self, state: WeightsState) -> MixtureController:
        """Until it can calibrate, the agent uses the mean of the best weights."""
        return self._create_mixture(state, _get_search_result(state).weights.mean(axis=0))

    def _create_mixture(self, state: WeightsState, weights: np.ndarray | jax.Array) -> MixtureController:
        search_result = jax.device_put(_get_search_result(state))
        weight_rows = jax.device_put(weights.reshape(-1, self.spec.policy_count))
        return MixtureController(self.spec, state.base_controller.policy, search_result, weight_rows)


def _get_search_result(state: WeightsState) -> WeightSearchResult:
    best_points = np.stack([search.best for search in state.searches])
    return WeightSearchResult(state.tasks.astype(np.float32), to_weights(best_points))

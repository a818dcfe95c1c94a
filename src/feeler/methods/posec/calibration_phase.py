"""Stage 4: search for the calibration actions whose predicted mixture has the best return, on M3 further tasks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.families.family import Family
from feeler.methods.posec.config import POSECConfig
from feeler.methods.posec.controller import POSECController
from feeler.methods.posec.optimizers import BlackBoxSearch
from feeler.methods.posec.regression_phase import fit_candidates
from feeler.methods.posec.scoring import Scores, compute_trial_steps, sample_search_tasks, score_candidates
from feeler.simulators.rng import sample_seeds
from feeler.simulators.vector_env import VectorEnv
from feeler.training.phase import IterationResult, Phase


class CalibrationState(NamedTuple):
    """The state of a `CalibrationPhase`.

    Attributes:
        best_controller: The best candidate so far.
        search: The search of the actions.
        tasks: The tasks that score a candidate.
        seeds: A row of episode seeds for each of those.
        regression_seeds: A row of calibration seeds for each task of the weight search.
    """

    best_controller: POSECController
    search: BlackBoxSearch
    tasks: np.ndarray
    seeds: np.ndarray
    regression_seeds: np.ndarray


def compute_candidate_steps(family: Family, config: POSECConfig, episode_count: int) -> int:
    """Return the maximum steps needed to fit one candidate, and to score it on `episode_count` episodes per task."""
    probe = config.probe
    trial_steps = compute_trial_steps(family, probe.length if probe.reset else 0)
    regression_steps = config.weights.tasks * config.regression.probes * probe.length
    return config.calibration.tasks * episode_count * trial_steps + regression_steps


@dataclass
class CalibrationPhase(Phase):
    """Runs one generation of the search in each iteration.

    Attributes:
        family: The simulator.
        config: POSEC's settings.
        episode_count: The number of episodes on each task that score a candidate.
    """

    budget: int
    family: Family
    config: POSECConfig
    episode_count: int
    name: str = "calibration"

    def __post_init__(self) -> None:
        self.parameter_space = self.family.parameter_space

    @cached_property
    def regression_env(self) -> VectorEnv:
        """The environments on which a generation's regressions are fitted."""
        return self._open_vector_env(self.config.weights.tasks * self.config.regression.probes)

    @cached_property
    def scoring_env(self) -> VectorEnv:
        """The environments on which a generation is scored."""
        return self._open_vector_env(self.config.calibration.tasks * self.episode_count)

    def _open_vector_env(self, envs_per_candidate: int) -> VectorEnv:
        env_count = self.config.search.population_size * envs_per_candidate
        return self.resources.enter_context(self.family.open_vector_env(self.parameter_space, env_count))

    def init_state(self, previous: Controller | None, rng: np.random.Generator) -> CalibrationState:
        assert isinstance(previous, POSECController)
        config = self.config
        return CalibrationState(
            best_controller=previous,
            search=BlackBoxSearch(config.search, previous.probe.actions.size, rng),
            tasks=sample_search_tasks(self.parameter_space, config.calibration.tasks, rng),
            seeds=sample_seeds(rng, config.calibration.tasks, self.episode_count),
            regression_seeds=sample_seeds(rng, config.weights.tasks, config.regression.probes),
        )

    def get_max_iteration_steps(self, state: CalibrationState) -> int:
        candidate_steps = compute_candidate_steps(self.family, self.config, self.episode_count)
        return self.config.search.population_size * candidate_steps

    def evaluate_candidates(self, state: CalibrationState, points: np.ndarray) -> tuple[POSECController, Scores]:
        """Score each candidate as a complete agent: calibration, regression, then a whole episode.

        Args:
            state: Has the tasks and the seeds.
            points: One candidate's actions in each row, as a point of the unit cube.

        Returns:
            A controller with all candidates, and their scores.
        """
        ridge = self.config.regression.ridge
        candidates = fit_candidates(state.best_controller, points, self.regression_env, state.regression_seeds, ridge)
        return candidates, score_candidates(self.scoring_env, candidates, state.tasks, state.seeds)

    def run_iteration(
        self, state: CalibrationState, spent_steps: int, rng: np.random.Generator
    ) -> tuple[CalibrationState, IterationResult]:
        candidates, scores = self.evaluate_candidates(state, state.search.ask(rng))
        returns = scores.returns.mean(axis=1)
        if returns.max() > state.search.best_score:
            state = state._replace(best_controller=_select_candidate(candidates, int(returns.argmax())))
        state.search.tell(returns, rng)
        steps = {"probing": self.regression_env.env_count * self.config.probe.length, "search": scores.steps}
        return state, scores.to_iteration_result(steps, state.search.best_score, state.tasks)

    def get_controller(self, state: CalibrationState) -> Controller:
        return state.best_controller


def _select_candidate(candidates: POSECController, index: int) -> POSECController:
    def select_row(array: jax.Array) -> jax.Array:
        return jax.device_put(np.asarray(array)[[index]])

    probe = jax.tree.map(select_row, candidates.probe)
    return replace(candidates, probe=probe, encoder=jax.tree.map(select_row, candidates.encoder))

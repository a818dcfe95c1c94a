"""Scoring a generation of candidates on every task and episode, in one batch."""

from typing import NamedTuple

import numpy as np

from feeler.agents.controller import Controller
from feeler.core.parameter_space import ParameterSpace
from feeler.families.family import Family
from feeler.rollout.episodes import compute_chunks, run_trial_batch
from feeler.simulators.vector_env import VectorEnv
from feeler.training.phase import IterationResult

DIVERGED_SCORE = -1e9
"""The score of a diverged episode in a search. It is constant, so that generations can be compared.

In float64 it keeps the differences between candidates that diverge in the same episodes.
"""


class Scores(NamedTuple):
    """The result of scoring a generation.

    Attributes:
        returns: The mean return by candidate and task, for ranking.
        steps: The number of simulator steps taken.
        diverged: The task of each episode that diverged.
        completed_episode_count: The number of episodes that did not diverge.
        logged_returns: The mean return by task. A diverged episode counts as the batch's lowest reward at every step.
    """

    returns: np.ndarray
    steps: int
    diverged: np.ndarray
    completed_episode_count: int
    logged_returns: np.ndarray

    def to_iteration_result(self, steps: dict[str, int], best_score: float, tasks: np.ndarray) -> IterationResult:
        """Return the result of an iteration that took `steps`, scored `tasks`, and has `best_score` so far."""
        metrics = {"best": best_score}
        return IterationResult(steps, metrics, tasks, self.logged_returns, self.diverged, self.completed_episode_count)


def sample_latin_hypercube(parameter_space: ParameterSpace, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a low-discrepancy Latin hypercube of `count` points in the unit cube of `parameter_space`."""
    from scipy.stats import qmc  # slow to import

    dimension_count = len(parameter_space.varying_indices)
    optimization = "random-cd" if dimension_count > 1 and count > 1 else None
    return qmc.LatinHypercube(dimension_count, optimization=optimization, seed=rng).random(count)


def sample_search_tasks(parameter_space: ParameterSpace, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` tasks that form a Latin hypercube of `parameter_space`."""
    return parameter_space.from_unit_cube(sample_latin_hypercube(parameter_space, count, rng))


def compute_trial_steps(family: Family, probe_step_count: int) -> int:
    """Return the maximum steps needed to score one episode of `family` that follows `probe_step_count` steps."""
    chunk_count, chunk_length = compute_chunks(probe_step_count + family.horizon, family.backend.is_jittable)
    return chunk_count * chunk_length


def score_candidates(vector_env: VectorEnv, controller: Controller, tasks: np.ndarray, seeds: np.ndarray) -> Scores:
    """Run every candidate on the same episodes.

    A diverged episode scores `DIVERGED_SCORE` or less, so that no candidate gains by ending an episode that way.

    Args:
        vector_env: One environment for each candidate, task and episode, in that order of nesting.
        controller: Has one candidate for each equal block of environments.
        tasks: The tasks, one in each row.
        seeds: The episodes' seeds, with one row for each task.

    Returns:
        The scores.
    """
    candidate_count = vector_env.env_count // seeds.size
    env_tasks = np.tile(tasks.repeat(seeds.shape[1], axis=0), (candidate_count, 1))
    results, steps = run_trial_batch(vector_env, controller, env_tasks, np.tile(seeds.ravel(), candidate_count))
    shape = candidate_count, *seeds.shape
    min_return = vector_env.horizon * results.min_rewards.min()
    returns = np.where(results.diverged, min(DIVERGED_SCORE, min_return), results.returns).reshape(shape)
    logged_returns = np.where(results.diverged, min_return, results.returns).reshape(shape)
    return Scores(
        returns=returns.mean(axis=2),
        steps=steps,
        diverged=env_tasks[results.diverged],
        completed_episode_count=int((~results.diverged).sum()),
        logged_returns=logged_returns.mean(axis=(0, 2)),
    )

"""Running given trials with a controller, with any callable, or with the neutral action."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from feeler.agents.controller import Controller
from feeler.core.neutral_action import NeutralAction
from feeler.core.parameter_space import ParameterSpace
from feeler.evaluation.callables import CallablePolicy, run_callable_batch, run_neutral_batch
from feeler.evaluation.episode_metrics import EpisodeMetrics, compute_episode_metrics
from feeler.evaluation.instrumentation import InstrumentedSimulation, LoopChange, append_loop_change
from feeler.families.family import Family
from feeler.rollout.collector import StateView
from feeler.rollout.episodes import ActionOverride, EpisodeTraces, TrialResults, run_trial_batch
from feeler.simulators.vector_env import VectorEnv

MAX_JITTED_ENV_COUNT = 1024
MAX_HOST_ENV_COUNT = 256
MAX_INSTANCE_COUNT = 64
"""The number of instances of a Python controller that exist at once."""
MAX_TRACE_SIZE = 2**26
"""The number of float32 values in the traces that are held at once."""

type Policy = Controller | CallablePolicy | NeutralAction


class Trials(NamedTuple):
    """The trials of an evaluation.

    Attributes:
        parameter_space: Defines the columns of `tasks`.
        tasks: One row of parameter values per trial.
        seeds: The seed of each trial's initial state.
    """

    parameter_space: ParameterSpace
    tasks: np.ndarray
    seeds: np.ndarray

    def select_rows(self, indices: np.ndarray) -> Trials:
        """Return the trials at `indices`."""
        return Trials(self.parameter_space, self.tasks[indices], self.seeds[indices])


class Episodes(NamedTuple):
    """The scored episode of each trial.

    Attributes:
        operating_points: The flat action about which gain margins are measured. It is the episode's mean action if
            the family has loops, and otherwise its neutral action.
        traces: None unless they were requested.
    """

    results: TrialResults
    metrics: EpisodeMetrics
    operating_points: np.ndarray
    traces: EpisodeTraces | None

    def select_rows(self, indices: np.ndarray | slice) -> Episodes:
        """Return the episodes at `indices`."""
        return jax.tree.map(lambda array: array[indices], self)


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials of one policy without exploration. Every batch has the same size, so it compiles only once.

    Attributes:
        episode: Which episode after the probe is scored, counting from 1.
        override: Replaces a controller's actions.
        get_extras: Computes the results' `extras` from a controller's state at the end of that episode.
    """

    policy: Policy
    family: Family
    env: VectorEnv
    episode: int = 1
    override: ActionOverride | None = None
    get_extras: StateView | None = None

    def run_trials(self, trials: Trials, change: LoopChange | None = None, keep_traces: bool = False) -> Episodes:
        """Run `trials`, each with its row of `change`. The traces are returned only with `keep_traces`."""
        trial_count = len(trials.tasks)
        tasks = append_loop_change(trials.tasks, change, self.env.spaces)
        batches = []
        for start in range(0, trial_count, self.env.env_count):
            indices = (start + np.arange(self.env.env_count)) % trial_count
            outputs = self._run_batch(tasks[indices], trials.seeds[indices])
            rows = slice(trial_count - start)  # The other rows are padding.
            results, traces = jax.tree.map(lambda array, rows=rows: array[rows], outputs)
            metrics = compute_episode_metrics(traces, results.diverged, self.env.spaces.actions, self.family.loops)
            batches.append(
                Episodes(results, metrics, self._get_operating_points(traces), traces if keep_traces else None)
            )
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)

    def _run_batch(self, tasks: np.ndarray, seeds: np.ndarray) -> tuple[TrialResults, EpisodeTraces]:
        actions = self.family.spaces.actions
        if isinstance(self.policy, NeutralAction):
            return run_neutral_batch(self.env, self.policy, actions, tasks, seeds)
        if isinstance(self.policy, CallablePolicy):
            return run_callable_batch(self.env, self.policy, actions, tasks, seeds, self.episode)
        traces = EpisodeTraces.allocate(self.env)
        results, _ = run_trial_batch(
            self.env, self.policy, tasks, seeds, self.episode, self.override, self.get_extras, traces
        )
        return results, traces

    def _get_operating_points(self, traces: EpisodeTraces) -> np.ndarray:
        space = self.env.spaces.actions
        if self.family.loops:
            return np.nanmean(space.clip(traces.actions), axis=1)  # type: ignore[union-attr]
        neutral = self.family.neutral_action.get_initial_action(self.family.spaces.actions, traces.observations[:, 0])
        return np.broadcast_to(neutral.reshape(len(neutral), -1), traces.actions[:, 0].shape)


def get_max_trace_count(family: Family) -> int:
    """Return the number of episodes of `family` whose traces can be held at once."""
    step_size = family.spaces.observations.size + family.spaces.actions.size + 1
    return max(1, MAX_TRACE_SIZE // (family.horizon * step_size))


@contextlib.contextmanager
def open_runner(
    policy: Policy, family: Family, trials: Trials, episode: int = 1, max_env_count: int | None = None
) -> Iterator[TrialRunner]:
    """Create the simulations for a runner, and close them on exit.

    Args:
        policy: The policy to run.
        family: The family to simulate.
        trials: Determines the batch size, which divides them into equal batches.
        episode: Which episode after the probe is scored, counting from 1.
        max_env_count: A further limit on the batch size.

    Yields:
        The runner.
    """
    trial_count = len(trials.tasks)
    backend_limit = MAX_JITTED_ENV_COUNT if family.backend.is_jittable else MAX_HOST_ENV_COUNT
    limit = min(max_env_count or trial_count, backend_limit, get_max_trace_count(family))
    simulated_family = family
    if isinstance(policy, CallablePolicy):
        limit = min(limit, 1 if policy.is_shared else MAX_INSTANCE_COUNT)
        # A callable has no bounds of its own, so it gets those of the tasks.
        simulated_family = replace(family, parameter_space=trials.parameter_space)
    env_count = math.ceil(trial_count / math.ceil(trial_count / limit))
    with simulated_family.open_vector_env(trials.parameter_space, env_count) as env:
        simulation = InstrumentedSimulation(env.simulation, env.spaces, len(trials.parameter_space))
        yield TrialRunner(policy, family, replace(env, simulation=simulation), episode)


def evaluate_controller(
    controller: Controller, family: Family, trials: Trials, episode: int = 1, override: ActionOverride | None = None
) -> TrialResults:
    """Return the results of `episode` of `trials` of `family`. `override` replaces the actions of `controller`."""
    with open_runner(controller, family, trials, episode) as runner:
        return replace(runner, override=override).run_trials(trials).results

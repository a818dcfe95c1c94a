"""Running one trial in each environment, without learning."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from feeler.agents.controller import Controller
from feeler.core.parameter_space import ParameterSpace
from feeler.rollout.collector import UNLIMITED_STEPS, CollectorState, RolloutCollector, RolloutConfig, StateView
from feeler.rollout.transition import RolloutRandomness, StepInfo
from feeler.simulators.vector_env import VectorEnv

MAX_COMPILED_CHUNK_STEPS = 64
MAX_HOST_CHUNK_STEPS = 25
PROBE_SEED_MASK = np.uint32(0x5BD1E995)
OBSERVATION_METRIC = "feeler:observation"
"""The key under which a simulation can add, to a step's metrics, the observation that preceded the step."""

type ActionOverride = Callable[[np.ndarray, int], np.ndarray]
"""Maps a batch of first observations and a step count to actions, by step and environment. They repeat cyclically."""


class EpisodeTraces(NamedTuple):
    """One episode of each trial. The arrays are by trial and step, and are NaN after the episode's end.

    Attributes:
        observations: The flat observation before each step.
        actions: The commanded action. A discrete action is one element, its index.
        lengths: By trial, the number of steps.
        terminated: By trial, whether the episode ended by termination.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray

    @classmethod
    def allocate(cls, env: VectorEnv) -> EpisodeTraces:
        """Return empty traces for the episodes of `env`."""
        shapes = (env.spaces.observations.size,), (env.spaces.actions.get_zero_action(1).size,), ()
        arrays = [np.full((env.env_count, env.horizon, *shape), np.nan, np.float32) for shape in shapes]
        return cls(arrays[0], arrays[1], arrays[2], np.zeros(env.env_count, int), np.zeros(env.env_count, bool))


class TrialResults(NamedTuple):
    """The scored episode of each trial.

    Attributes:
        measures: The simulator's measures at the episode's end.
        min_rewards: The lowest reward of a single step, or 0 if none is negative.
        extras: The result of `get_extras` at the episode's end, if that was given.
        probes: In that case also the probe's actions, by trial, step and actuator; NaN after the probe's end.
    """

    returns: np.ndarray
    diverged: np.ndarray
    measures: dict[str, np.ndarray]
    min_rewards: np.ndarray
    extras: PyTree = None
    probes: PyTree = None


class Chunk(NamedTuple):
    """Some steps of an agent that is not learning, and the state after them."""

    state: CollectorState
    info: StepInfo
    extras: PyTree
    rewards: np.ndarray
    terminated: np.ndarray


def compute_chunks(max_steps: int, is_jittable: bool) -> tuple[int, int]:
    """Return the number and the length of the equal chunks that cover a trial of at most `max_steps` steps."""
    count = -(-max_steps // (MAX_COMPILED_CHUNK_STEPS if is_jittable else MAX_HOST_CHUNK_STEPS))
    return count, -(-max_steps // count)


def run_trial_batch(
    env: VectorEnv,
    controller: Controller,
    tasks: np.ndarray,
    seeds: np.ndarray,
    episode: int = 1,
    override: ActionOverride | None = None,
    get_extras: StateView | None = None,
    traces: EpisodeTraces | None = None,
) -> tuple[TrialResults, int]:
    """Run one trial in each environment, with the policy's mode as the action.

    Args:
        env: The environments.
        controller: The agent.
        tasks: The task of each.
        seeds: The seed of each scored episode.
        episode: The episode of the trial that is scored, from 1.
        override: Supplies actions that replace the agent's.
        get_extras: Computes `TrialResults.extras`.
        traces: Empty traces, which receive the scored episodes. The simulation must supply `OBSERVATION_METRIC`.

    Returns:
        The results, and the total number of simulator steps.
    """
    spec = controller.spec
    size = len(tasks)
    collector = RolloutCollector(env, RolloutConfig(ParameterSpace(()), UNLIMITED_STEPS, get_extras=get_extras))
    _, chunk_length = compute_chunks(spec.probe_step_count + env.horizon, env.is_jittable)
    # The scored episode starts from `seeds` for every agent, so a probe before it starts from other seeds.
    state = collector.start_trials(controller, tasks, seeds ^ PROBE_SEED_MASK if spec.probe_step_count else seeds)
    noise = np.zeros((chunk_length, size, spec.actions.size), np.float32)
    randomness = RolloutRandomness(noise, np.tile(seeds, (chunk_length, 1)))
    if override is not None:
        actions = override(np.asarray(state.env_state.observation)[:, : spec.observations.size], chunk_length)
        randomness = randomness._replace(overridden=np.ones((chunk_length, size), bool), override=actions)

    results = TrialResults(np.zeros(size), np.zeros(size, bool), {}, np.zeros(size))
    episode_counts = np.zeros(size, int)
    step_count = 0
    probe_length = spec.probe.length if spec.probe else 0
    probe_infos: list[StepInfo] = []
    while (episode_counts < episode).any():
        chunk = run_chunk(collector, controller, state, tasks.astype(np.float32), randomness)
        completed = chunk.info.completed
        is_scored = episode_counts + completed.cumsum(axis=0) - completed == episode - 1
        results = _record_scored_steps(results, chunk, is_scored)
        if traces is not None:
            _record_traces(traces, chunk, is_scored & ~(chunk.info.probing & bool(spec.probe and spec.probe.reset)))
        if step_count < probe_length:
            probe_infos.append(chunk.info)
        state = chunk.state
        episode_counts += completed.sum(axis=0)
        step_count += chunk_length
    if get_extras:
        results = results._replace(probes=_extract_probe_actions(probe_infos, size, probe_length))
    return results, step_count * size


def _record_scored_steps(results: TrialResults, chunk: Chunk, is_scored: np.ndarray) -> TrialResults:
    """Update the arrays of `results` in place, and return them with `extras`."""
    np.minimum(results.min_rewards, chunk.rewards.min(axis=0, where=is_scored, initial=0), out=results.min_rewards)
    steps, envs = np.nonzero(chunk.info.completed & is_scored)
    results.returns[envs] = chunk.info.episode_return[steps, envs]
    results.diverged[envs] = chunk.info.diverged[steps, envs]
    for name, values in chunk.info.metrics.items():
        if name != OBSERVATION_METRIC:
            results.measures.setdefault(name, np.zeros(len(results.returns)))[envs] = values[steps, envs]
    if chunk.extras is None:
        return results
    extras = np.zeros_like(chunk.extras[0]) if results.extras is None else results.extras
    extras[envs] = chunk.extras[steps, envs]
    return results._replace(extras=extras)


def _record_traces(traces: EpisodeTraces, chunk: Chunk, is_recorded: np.ndarray) -> None:
    """Append the steps of `chunk` where `is_recorded` is set."""
    steps, envs = np.nonzero(is_recorded)
    positions = (traces.lengths + is_recorded.cumsum(axis=0) - 1)[steps, envs]
    traces.observations[envs, positions] = chunk.info.metrics[OBSERVATION_METRIC][steps, envs]
    traces.actions[envs, positions] = chunk.info.action.reshape(*is_recorded.shape, -1)[steps, envs]
    traces.rewards[envs, positions] = chunk.rewards[steps, envs]
    traces.lengths[:] += is_recorded.sum(axis=0)
    traces.terminated[(chunk.terminated & chunk.info.completed & is_recorded).any(axis=0)] = True


def _extract_probe_actions(infos: list[StepInfo], trial_count: int, probe_length: int) -> np.ndarray:
    if not infos:
        return np.zeros((trial_count, 0, 0))
    actions = np.concatenate([info.action for info in infos])[:probe_length]
    probing = np.concatenate([info.probing for info in infos])[:probe_length]
    return np.where(probing[:, :, None], actions.reshape(*probing.shape, -1), np.nan).swapaxes(0, 1)


def run_chunk(
    collector: RolloutCollector,
    controller: Controller,
    state: CollectorState,
    task_pool: np.ndarray,
    randomness: RolloutRandomness,
) -> Chunk:
    """Run `collector.collect_rollout` with these arguments, and return only what evaluation needs, as NumPy arrays."""
    state, *outputs = collector.env.compile(_collect_chunk)(collector, controller, state, task_pool, randomness)
    return Chunk(state, *jax.tree.map(np.asarray, outputs))


def _collect_chunk(
    collector: RolloutCollector,
    controller: Controller,
    state: CollectorState,
    task_pool: np.ndarray,
    randomness: RolloutRandomness,
) -> tuple[CollectorState, StepInfo, PyTree, jax.Array, jax.Array]:
    state, rollout = collector.collect_rollout(controller, state, task_pool, randomness)
    transitions = rollout.transitions
    return state, rollout.info, transitions.extras, transitions.reward, transitions.terminated

"""Collecting rollouts from a batch of environments, each of which runs one trial after another.

A step is `select_actions`, `_step_environments` and `record_step_result`. With a jittable simulator they run inside
`lax.scan`. With a host simulator `_step_environments` runs in a Python loop, and the other two are one compiled call.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, Float, Int, PyTree

from feeler.agents.controller import Controller, ControllerState
from feeler.agents.spec import ProbeSpec
from feeler.core.parameter_space import ParameterSpace
from feeler.networks.actor import PolicyState
from feeler.networks.distributions import sample_noise
from feeler.rollout.packing import PackedTree
from feeler.rollout.transition import (
    HostOrDeviceArray,
    Rollout,
    RolloutRandomness,
    StepInfo,
    Transition,
    build_critic_observation,
)
from feeler.simulators.base import StepResult
from feeler.simulators.rng import sample_seeds
from feeler.simulators.vector_env import EnvState, VectorEnv
from feeler.utils.jit import jit, jit_static
from feeler.utils.pytree import tree_where

UNLIMITED_STEPS = 2**30


type StateView = Callable[[Any, ControllerState], PyTree]
"""Computes something from a controller, of the type that the caller trains, and its state."""


class TrialState(NamedTuple):
    """The progress of each environment's trial.

    Attributes:
        privileged: The part of the latest observation that only the critic is given.
        episode_count: The number of completed episodes in this trial.
        task_count: The number of tasks taken from the current pool.
        steps_until_truncation: The steps that remain until a staggered first trial is truncated.
    """

    controller_state: ControllerState
    task: Float[Array, "n parameters"]
    privileged: Float[Array, "n privileged"]
    episode_return: Float[Array, " n"]
    episode_count: Int[Array, " n"]
    task_count: Int[Array | np.ndarray, " n"]
    steps_until_truncation: Int[Array, " n"]


class CollectorState(NamedTuple):
    """What one rollout passes to the next."""

    env_state: EnvState
    trials: TrialState


def get_task_features(controller: Controller, controller_state: ControllerState) -> Array:
    """Return the input of the task policy of `controller` in `controller_state`."""
    return controller.get_features(controller_state)


@dataclass(frozen=True)
class RolloutConfig:
    """How trials run. Equal configurations share compiled code.

    Attributes:
        parameter_space: The space in whose unit cube the critic is given the task.
        episodes: The number of episodes in a trial.
        trained_stages: The steps that explore and are learned from.
        get_features: Computes the features of the policy that is learning.
        critic_sees_policy_state: Whether the critic's input includes the policy state.
        get_extras: Computes `Transition.extras`.
    """

    parameter_space: ParameterSpace
    episodes: int = 1
    trained_stages: tuple[Literal["probe", "task"], ...] = ("task",)
    get_features: StateView = field(default=get_task_features)
    critic_sees_policy_state: bool = False
    get_extras: StateView | None = None

    def is_trained(self, probing: Bool[Array, " n"]) -> Bool[Array, " n"]:
        """Return which steps are learned from, given which are `probing`."""
        return jnp.where(probing, "probe" in self.trained_stages, "task" in self.trained_stages)


@dataclass(frozen=True)
class RolloutCollector:
    """Runs a controller in `env`."""

    env: VectorEnv
    config: RolloutConfig

    def replace_config(self, **changes: Any) -> RolloutCollector:
        """Return a copy in which the fields of `config` named in `changes` have those values."""
        return replace(self, config=replace(self.config, **changes))

    def sample_randomness(self, rng: np.random.Generator, step_count: int) -> RolloutRandomness:
        """Draw the noise and the seeds for a rollout of `step_count` steps."""
        shape = step_count, self.env.env_count
        return RolloutRandomness(sample_noise(self.env.spaces.actions, rng, *shape), sample_seeds(rng, *shape))

    def start_trials(
        self, controller: Controller, tasks: np.ndarray, seeds: np.ndarray, truncation_steps: np.ndarray | None = None
    ) -> CollectorState:
        """Start a trial in each environment.

        Args:
            controller: The agent.
            tasks: One task for each environment.
            seeds: The seed of each first episode.
            truncation_steps: If given, each trial ends after this many steps, and is not reported.
        """
        if truncation_steps is None:
            truncation_steps = np.full(self.env.env_count, UNLIMITED_STEPS, np.int32)
        return self.env.compile(_start_trials)(self, controller, np.asarray(tasks, np.float32), seeds, truncation_steps)

    def collect_rollout(
        self, controller: Controller, state: CollectorState, task_pool: HostOrDeviceArray, randomness: RolloutRandomness
    ) -> tuple[CollectorState, Rollout]:
        """Step every environment once for each row of `randomness`.

        Args:
            controller: The agent.
            state: The state before the first step.
            task_pool: The k-th new trial of environment i takes row `i + k * env_count`, modulo the number of rows.
            randomness: The result of `sample_randomness`.

        Returns:
            The state after the last step, and the steps.
        """
        trials = state.trials._replace(task_count=np.zeros(self.env.env_count, np.int32))
        collect = _collect_compiled if self.env.is_jittable else _collect_on_host
        return collect(self, controller, state._replace(trials=trials), task_pool, randomness)


class StepCommand(NamedTuple):
    """What the environments need for one step.

    Attributes:
        force_reset: Whether the episode ends after this step, whatever the simulator returns.
        task: The task of the next episode, if this one ends.
    """

    action: Array
    force_reset: Bool[Array, " n"]
    task: Array
    probing: Bool[Array, " n"]


class PendingStep(NamedTuple):
    """A step whose action is selected, and whose result is not yet recorded."""

    trials: TrialState
    command: StepCommand
    features: Array
    policy_state: PolicyState
    sample: Array
    log_prob: Array
    is_last_episode: Bool[Array, " n"]


def _start_trials(
    collector: RolloutCollector, controller: Controller, tasks: Array, seeds: Array, truncation_steps: Array
) -> CollectorState:
    env_state = collector.env.start(tasks, seeds)
    return CollectorState(env_state, create_trials(controller, env_state.observation, tasks, truncation_steps))


@jit
def create_trials(controller: Controller, observation: Array, tasks: Array, truncation_steps: Array) -> TrialState:
    """Return the state of new trials on `tasks`, given their first `observation`. See `start_trials`."""
    count = len(tasks)
    agent_input, privileged = _split_observation(controller, observation, tasks)
    return TrialState(
        controller_state=controller.record_observation(
            controller.init_state(count), agent_input, jnp.ones(count, bool)
        ),
        task=tasks,
        privileged=privileged,
        episode_return=jnp.zeros(count),
        episode_count=jnp.zeros(count, int),
        task_count=jnp.zeros(count, int),
        steps_until_truncation=truncation_steps,
    )


def _split_observation(controller: Controller, observation: Array, task: Array) -> tuple[Array, Array]:
    """Return the agent's input and the privileged rest. This is the only path by which a task reaches an agent."""
    spec = controller.spec
    agent_input = observation[:, : spec.observations.size]
    if spec.true_parameters:
        agent_input = jnp.concatenate([agent_input, ParameterSpace(spec.true_parameters).to_unit_cube(task)], axis=1)
    return agent_input, observation[:, spec.observations.size :]


def select_actions(
    config: RolloutConfig, controller: Controller, trials: TrialState, task_pool: Array, randomness: RolloutRandomness
) -> PendingStep:
    """Select the next action of each of the `trials`, with one step of `randomness`, and record it in their state."""
    state = trials.controller_state
    probing = controller.is_probing(state)
    distribution = controller.get_distribution(state)
    sample = distribution.sample(jnp.where(config.is_trained(probing)[:, None], randomness.noise, 0))
    action = controller.decode_action(state, sample)
    if randomness.overridden is not None:
        action = tree_where(randomness.overridden, randomness.override, action)
    next_state = controller.record_action(state, action)

    is_truncated = trials.steps_until_truncation == 1
    is_last_episode = is_truncated | (~probing & (trials.episode_count + 1 >= config.episodes))
    count = len(probing)
    pool_rows = (jnp.arange(count) + count * trials.task_count) % len(task_pool)
    next_task = tree_where(is_last_episode, task_pool[pool_rows], trials.task)
    return PendingStep(
        trials=trials._replace(controller_state=next_state),
        command=StepCommand(action, is_truncated | controller.wants_reset(next_state), next_task, probing),
        features=config.get_features(controller, state),
        policy_state=controller.get_policy_state(state),
        sample=sample,
        log_prob=distribution.log_prob(sample),
        is_last_episode=is_last_episode,
    )


def _step_environments(
    env: VectorEnv, probe: ProbeSpec | None, state: EnvState, command: StepCommand, seeds: HostOrDeviceArray
) -> tuple[EnvState, StepResult]:
    state, result = env.step(state, command.action)
    return env.reset(state, has_episode_ended(probe, command, result), command.task, seeds), result


def _is_probe_aborted(probe: ProbeSpec | None, command: StepCommand, result: StepResult) -> HostOrDeviceArray:
    is_breached = probe.is_breached(result.observation) if probe else None
    return False if is_breached is None else command.probing & is_breached


def has_episode_ended(probe: ProbeSpec | None, command: StepCommand, result: StepResult) -> HostOrDeviceArray:
    """Return where the environment must be reset after `command` produced `result`."""
    done = result.terminated | result.truncated | command.force_reset
    return done | _is_probe_aborted(probe, command, result) if probe and probe.reset else done


def record_step_result(
    config: RolloutConfig, controller: Controller, pending: PendingStep, result: StepResult, observation: Array
) -> tuple[TrialState, Rollout]:
    """Record the `result` of the `pending` step and then, where an episode ended, the next one's first `observation`.

    Returns:
        The state of the trials, and the step as one row of a rollout.
    """
    trials = pending.trials
    command = pending.command
    probe = controller.spec.probe
    count = len(command.probing)
    done = has_episode_ended(probe, command, result)
    trial_done = done & pending.is_last_episode

    final_input, final_privileged = _split_observation(controller, result.observation, trials.task)
    final_state = controller.record_observation(trials.controller_state, final_input, jnp.zeros(count, bool))
    task = tree_where(done, command.task, trials.task)
    first_input, privileged = _split_observation(controller, observation, task)
    carried_state = tree_where(trial_done, controller.init_state(count), final_state)
    restarted_state = controller.record_observation(carried_state, first_input, jnp.ones(count, bool))

    def observe_for_critic(privileged: Array, policy_state: PolicyState) -> Array:
        coordinates = config.parameter_space.to_unit_cube(trials.task)
        return build_critic_observation(
            coordinates, privileged, policy_state if config.critic_sees_policy_state else None
        )

    transition = Transition(
        features=pending.features,
        next_features=config.get_features(controller, final_state),
        critic_observation=observe_for_critic(trials.privileged, pending.policy_state),
        next_critic_observation=observe_for_critic(final_privileged, controller.get_policy_state(final_state)),
        sample=pending.sample,
        log_prob=pending.log_prob,
        reward=result.reward,
        terminated=result.terminated | _is_probe_aborted(probe, command, result),
        done=done,
        loss_mask=config.is_trained(command.probing) & ~result.diverged,
        policy_state=pending.policy_state,
        extras=config.get_extras and config.get_extras(controller, final_state),
        trial_done=trial_done,
    )
    # A probe that is followed by a reset is not an episode of the task. Without the reset it is part of one.
    completed = (result.terminated | result.truncated) & ~(command.probing & (probe is not None and probe.reset))
    episode_return = trials.episode_return + result.reward
    info = StepInfo(
        trials.task, command.action, command.probing, completed, episode_return, result.diverged, result.metrics
    )
    next_trials = TrialState(
        controller_state=tree_where(done, restarted_state, final_state),
        task=task,
        privileged=privileged,
        episode_return=jnp.where(done, 0, episode_return),
        episode_count=jnp.where(trial_done, 0, trials.episode_count + (done & ~command.probing).astype(int)),
        task_count=trials.task_count + trial_done.astype(int),
        steps_until_truncation=jnp.where(trial_done, UNLIMITED_STEPS, trials.steps_until_truncation - 1),
    )
    return next_trials, Rollout(transition, info)


@jit_static
def _collect_compiled(
    collector: RolloutCollector,
    controller: Controller,
    initial_state: CollectorState,
    task_pool: Array,
    randomness: RolloutRandomness,
) -> tuple[CollectorState, Rollout]:
    probe = controller.spec.probe

    def run_step(state: CollectorState, row: RolloutRandomness) -> tuple[CollectorState, Rollout]:
        pending = select_actions(collector.config, controller, state.trials, task_pool, row)
        env_state, result = _step_environments(collector.env, probe, state.env_state, pending.command, row.seeds)
        trials, record = record_step_result(collector.config, controller, pending, result, env_state.observation)
        return CollectorState(env_state, trials), record

    return jax.lax.scan(run_step, initial_state, randomness)


def _collect_on_host(
    collector: RolloutCollector,
    controller: Controller,
    initial_state: CollectorState,
    task_pool: HostOrDeviceArray,
    randomness: RolloutRandomness,
) -> tuple[CollectorState, Rollout]:
    weights, structure = jax.tree.flatten(controller)  # once, since flattening a module is slow
    start_step, finish_step = _compile_host_steps(collector.config, structure)
    task_pool = jax.device_put(task_pool)
    rows = [
        RolloutRandomness(*(None if part is None else part[step] for part in randomness))
        for step in range(len(randomness.seeds))
    ]
    probe = controller.spec.probe
    env_state = initial_state.env_state
    records = []
    carry, command = start_step(weights, initial_state.trials, task_pool, rows[0])
    # The action that is selected after the last step is discarded.
    for row, next_row in zip(rows, [*rows[1:], rows[-1]], strict=True):
        env_state, result = _step_environments(collector.env, probe, env_state, command.unpack_to_numpy(), row.seeds)
        inputs = PackedTree.pack((result, env_state.observation, next_row))
        carry, command, record = finish_step(weights, carry, inputs, task_pool)
        records.append(record)
    trials, _ = carry.unpack_to_numpy()
    return CollectorState(env_state, trials), PackedTree.stack(records).unpack()


@functools.lru_cache(maxsize=16)
def _compile_host_steps(config: RolloutConfig, structure: PyTreeDef) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def start_step(
        weights: list[Array], trials: TrialState, task_pool: Array, row: RolloutRandomness
    ) -> tuple[PackedTree, PackedTree]:
        pending = select_actions(config, structure.unflatten(weights), trials, task_pool, row)
        return PackedTree.pack((trials, pending)), PackedTree.pack(pending.command)

    def finish_step(
        weights: list[Array], carry: PackedTree, inputs: PackedTree, task_pool: Array
    ) -> tuple[PackedTree, PackedTree, PackedTree]:
        """Record one step and start the next."""
        _, pending = carry.unpack()
        result, observation, next_row = inputs.unpack()
        trials, record = record_step_result(config, structure.unflatten(weights), pending, result, observation)
        return *start_step(weights, trials, task_pool, next_row), PackedTree.pack(record)

    return jit(start_step), jit(finish_step)

"""Running random motions on random tasks, to collect the identifier's training data."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import Controller
from feeler.agents.deployment import DeployedState, init_deployed_state, run_inference_step
from feeler.core.parameter_space import ParameterSpace
from feeler.families.family import Family
from feeler.methods.adapt.identifier.motions import Motion, sample_motion
from feeler.rollout.transition import HostOrDeviceArray
from feeler.simulators.rng import sample_seeds
from feeler.simulators.vector_env import EnvState, VectorEnv
from feeler.utils.jit import jit
from feeler.utils.pytree import tree_where

MAX_TRIAL_HORIZONS = 3
TRIAL_STEP_RANGE = (64, 1500)
"""The bounds on the length of the longest trial. A trial is one task."""
TRIAL_LENGTH_RATIO = 12
MIN_TRIAL_STEPS = 16
MIN_ENV_COUNT = 64
"""Trials are shortened until the experiments fill this many environments, counted over all batches."""
MIN_EXPERIMENT_STEPS = MIN_ENV_COUNT * TRIAL_STEP_RANGE[0]
MOTION_SWITCH_PROBABILITY = 0.4
KEPT_STATE_PROBABILITY = 0.6
MAX_REFERENCE = 10.0


class Experiments(NamedTuple):
    """Steps of several environments, with leading axes of time and environment.

    Attributes:
        observation: The observation before the action.
        action: The action, in the networks' units.
        next_observation: The observation after it, in the same episode.
        task: The task, in the unit cube.
        episode_start: Whether `observation` is an episode's first.
        trial_start: Whether it is a trial's first.
        diverged: Whether the simulator failed at this step.
    """

    observation: Float[np.ndarray, "time n observation"]
    action: Float[np.ndarray, "time n action"]
    next_observation: Float[np.ndarray, "time n observation"]
    task: Float[np.ndarray, "time n varying"]
    episode_start: Bool[np.ndarray, "time n"]
    trial_start: Bool[np.ndarray, "time n"]
    diverged: Bool[np.ndarray, "time n"]


class _Plan(NamedTuple):
    """What is fixed before the experiments run, by step and environment.

    Attributes:
        keeps_state: Where the next trial continues from the state in which this one ends; None if none does. Its task
            then meets states that it would reach only in a long run.
    """

    motion: Motion
    trial_start: HostOrDeviceArray
    trial_end: HostOrDeviceArray
    next_task: HostOrDeviceArray
    seeds: HostOrDeviceArray
    keeps_state: HostOrDeviceArray | None


class _AgentCarry(NamedTuple):
    deployed: DeployedState
    action: Array


class ExperimentSizes(NamedTuple):
    """The experiments are `batch_count` batches of `env_count` environments, each run for `step_count` steps."""

    batch_count: int
    env_count: int
    step_count: int

    @classmethod
    def create(cls, budget: int, horizon: int, max_env_count: int) -> ExperimentSizes:
        """Return the largest sizes within `budget` steps, which is at least `MIN_EXPERIMENT_STEPS`."""
        step_count = min(int(np.clip(MAX_TRIAL_HORIZONS * horizon, *TRIAL_STEP_RANGE)), budget // MIN_ENV_COUNT)
        batch_count = math.ceil(budget // step_count / max_env_count)
        return cls(batch_count, budget // step_count // batch_count, step_count)

    @property
    def batch_steps(self) -> int:
        """The number of simulator steps in a batch."""
        return self.env_count * self.step_count

    @property
    def total_steps(self) -> int:
        """The number of simulator steps in all batches."""
        return self.batch_count * self.batch_steps


def run_experiments(
    env: VectorEnv, controller: Controller, family: Family, step_count: int, rng: np.random.Generator
) -> Experiments:
    """Step every environment `step_count` times, in trials on tasks that are uniform in `family`."""
    space = family.parameter_space
    plan, tasks = _sample_plan(env, controller, space, step_count, rng)
    if family.backend.is_jittable and family.backend.step_cost == "low":  # only there is a change of task free
        plan = plan._replace(keeps_state=plan.trial_end & (rng.random(plan.trial_end.shape) < KEPT_STATE_PROBABILITY))
    steps = env.compile(_run_plan)(env, controller, plan, tasks[0], sample_seeds(rng, env.env_count))
    observation, action, next_observation, episode_start, diverged = map(np.asarray, steps)
    task = space.to_unit_cube(tasks).astype(np.float32)
    return Experiments(observation, action, next_observation, task, episode_start, plan.trial_start, diverged)


def _sample_plan(
    env: VectorEnv, controller: Controller, space: ParameterSpace, step_count: int, rng: np.random.Generator
) -> tuple[_Plan, np.ndarray]:
    """Return the plan, and the task at each step."""
    spec = controller.spec
    shape = step_count, env.env_count
    neutral_action = spec.actions.encode(spec.neutral_action.get_values(spec.actions, 1))[0]
    mean, std = _get_observation_moments(controller)
    zero = (-np.asarray(mean) / np.asarray(std)).clip(-MAX_REFERENCE, MAX_REFERENCE)
    example = sample_motion(rng, 1, neutral_action, zero)
    motion = Motion(*(np.zeros((*shape, part.shape[-1]), np.float32) for part in example))
    motion = motion._replace(channel=motion.channel.astype(np.int32))
    trial_start = np.zeros(shape, bool)
    shortest = max(step_count / TRIAL_LENGTH_RATIO, MIN_TRIAL_STEPS)
    for env_index in range(env.env_count):
        start = 0
        while start < step_count:
            trial_start[start, env_index] = True
            end = min(start + int(shortest * (step_count / shortest) ** rng.random()), step_count)
            while start < end:
                switch = rng.integers(start, end) + 1 if rng.random() < MOTION_SWITCH_PROBABILITY else end
                for target, part in zip(motion, sample_motion(rng, switch - start, neutral_action, zero), strict=True):
                    target[start:switch, env_index] = part
                start = switch
    trial_indices = trial_start.T.cumsum().reshape(shape[::-1]).T - 1
    tasks = space.sample_tasks(rng, int(trial_start.sum())).astype(np.float32)[trial_indices]
    trial_end = np.roll(trial_start, -1, axis=0)
    return _Plan(motion, trial_start, trial_end, np.roll(tasks, -1, axis=0), sample_seeds(rng, *shape), None), tasks


def _get_observation_moments(controller: Controller) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of the observation during the policy's training."""
    columns = controller.feature_layout.get_slice("observation")
    normalizer = controller.policy.normalizer
    return normalizer.mean[columns], normalizer.std[columns]


def _run_plan(env: VectorEnv, controller: Controller, plan: _Plan, tasks: Array, seeds: Array) -> tuple[Array, ...]:
    spec = controller.spec
    size = spec.observations.size

    def run_step(
        carry: tuple[EnvState, _AgentCarry, Array], row: _Plan
    ) -> tuple[tuple[EnvState, _AgentCarry, Array], tuple[Array, ...]]:
        env_state, agent, episode_start = carry
        observation = env_state.observation[:, :size]
        agent, wants_reset = _select_actions(controller, agent, observation, episode_start, row.trial_start, row.motion)
        action = env.xp.asarray(agent.action)
        env_state, result = env.step(env_state, action)
        done = result.terminated | result.truncated | row.trial_end | env.xp.asarray(wants_reset)
        continued = env_state._replace(tasks=row.next_task, step_count=0 * env_state.step_count)
        env_state = env.reset(env_state, done, row.next_task, row.seeds)
        if row.keeps_state is not None:
            env_state = tree_where(row.keeps_state & ~result.terminated & ~result.diverged, continued, env_state)
        step = observation, spec.actions.encode(action), result.observation[:, :size], episode_start, result.diverged
        return (env_state, agent, done), step

    count = env.env_count
    agent = _AgentCarry(init_deployed_state(controller, count), spec.actions.get_zero_action(count))  # type: ignore[arg-type]
    carry = env.start(tasks, seeds), agent, env.xp.ones(count, bool)
    if env.is_jittable:
        return jax.lax.scan(run_step, carry, plan)[1]
    steps = []
    for index in range(len(plan.seeds)):
        carry, step = run_step(carry, jax.tree.map(lambda array: array[index], plan))  # noqa: B023
        steps.append(step)
    return tuple(map(np.stack, zip(*steps, strict=True)))


@jit
def _select_actions(
    controller: Controller,
    agent: _AgentCarry,
    observation: Array,
    episode_start: Array,
    trial_start: Array,
    motion: Motion,
) -> tuple[_AgentCarry, Array]:
    """Return the agent's state with the next action, and where its probe needs a reset after that action."""
    deployed = tree_where(trial_start, jax.tree.map(jnp.zeros_like, agent.deployed), agent.deployed)
    is_missing = jnp.zeros_like(episode_start)
    output = run_inference_step(controller, deployed, observation, agent.action, episode_start, is_missing)
    mean, std = _get_observation_moments(controller)
    change = jnp.where(episode_start[:, None], 0, observation - deployed.observation)
    standardized = (observation - mean[None]) / std[None]
    action = motion.compute_action(controller.spec.actions, output.action, standardized, change / std[None])
    wants_reset = output.wants_reset & (motion.agent_weight[:, 0] > 0)
    return _AgentCarry(output.state, action.astype(agent.action.dtype)), wants_reset

"""The vector environment: a batch of simulations of any kind, with a time limit and divergence detection."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from feeler.core.spaces import MAX_ABS_OBSERVATION
from feeler.simulators.base import BatchedSimulation, SimulationState, SimulatorSpaces, StepResult
from feeler.simulators.rng import BatchArray, BatchRNG
from feeler.utils.jit import jit_static
from feeler.utils.pytree import tree_where

_INVALID_START = -1
"""The `step_count` of an episode whose first observation is not finite. It diverges at its first step."""


class EnvState(NamedTuple):
    """The state of a `VectorEnv`, with one row per simulation."""

    simulation_state: SimulationState
    tasks: BatchArray
    seeds: BatchArray
    step_count: BatchArray
    observation: BatchArray


@dataclass(frozen=True)
class VectorEnv:
    """`env_count` simulations. It never resets automatically, so no transition spans two episodes."""

    simulation: BatchedSimulation
    spaces: SimulatorSpaces
    horizon: int
    env_count: int

    @property
    def is_jittable(self) -> bool:
        """Whether the methods can be traced by `jax.jit`."""
        return self.simulation.is_jittable

    @property
    def xp(self) -> ModuleType:
        """The array namespace of the state."""
        return jnp if self.is_jittable else np

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` jitted with a static first argument, or unchanged if the simulation is not jittable."""
        return jit_static(function) if self.is_jittable else function

    def start(self, tasks: BatchArray, seeds: BatchArray) -> EnvState:
        """Start an episode in every simulation, with its row of `tasks` and `seeds`."""
        return self._start_episodes(None, self.xp.ones(self.env_count, bool), tasks, seeds)

    def reset(self, state: EnvState, mask: BatchArray, tasks: BatchArray, seeds: BatchArray) -> EnvState:
        """Start an episode from `tasks` and `seeds` where `mask` is true, and keep the other rows of `state`."""
        if not self.is_jittable and not mask.any():
            return state
        started = self._start_episodes(state.simulation_state, mask, tasks, seeds)
        merged = tree_where(mask, started._replace(simulation_state=None), state._replace(simulation_state=None))
        return merged._replace(simulation_state=started.simulation_state)

    def _start_episodes(
        self, simulation_state: SimulationState, mask: BatchArray, tasks: BatchArray, seeds: BatchArray
    ) -> EnvState:
        xp = self.xp
        tasks = xp.asarray(tasks)
        seeds = xp.asarray(seeds)
        step_count = xp.zeros(self.env_count, np.int32)
        random = BatchRNG(seeds, step_count)
        simulation_state, observation = self.simulation.reset(simulation_state, mask, tasks, random)
        is_finite = xp.abs(observation) < MAX_ABS_OBSERVATION
        step_count = xp.where(is_finite.all(axis=1), step_count, _INVALID_START)
        observation = xp.where(is_finite, observation, 0).astype(np.float32)
        return EnvState(simulation_state, tasks, seeds, step_count, observation)

    def step(self, state: EnvState, action: BatchArray) -> tuple[EnvState, StepResult]:
        """Advance every simulation by one step.

        Args:
            state: The current state.
            action: One action per simulation.

        Returns:
            The new state and the result. A simulation that diverges is truncated, with its last valid observation
            and a reward of 0.
        """
        xp = self.xp
        step_count = state.step_count + 1
        random = BatchRNG(state.seeds, step_count)
        simulation_state, raw = self.simulation.step(state.simulation_state, action, state.tasks, random)
        is_valid = (xp.abs(raw.observation) < MAX_ABS_OBSERVATION).all(axis=1)
        is_valid &= xp.abs(raw.reward) < MAX_ABS_OBSERVATION
        is_valid &= ~raw.diverged & (state.step_count != _INVALID_START)
        terminated = raw.terminated & is_valid
        result = StepResult(
            observation=xp.where(is_valid[:, None], raw.observation, state.observation).astype(np.float32),
            reward=xp.where(is_valid, raw.reward, 0).astype(np.float32),
            terminated=terminated,
            truncated=(raw.truncated | (step_count >= self.horizon) | ~is_valid) & ~terminated,
            diverged=~is_valid,
            metrics=raw.metrics,
        )
        return EnvState(simulation_state, state.tasks, state.seeds, step_count, result.observation), result

    def take_snapshot(self, state: EnvState) -> EnvState:
        """Return `state` with all internal simulation state in it, as arrays with one row per simulation."""
        return state._replace(simulation_state=self.simulation.take_snapshot(state.simulation_state))

    def restore_snapshot(self, snapshot: EnvState, tasks: BatchArray) -> EnvState:
        """Return the state of `snapshot` under `tasks`, which may differ from the tasks that it was taken with."""
        simulation_state = self.simulation.restore_snapshot(snapshot.simulation_state, tasks)
        return snapshot._replace(simulation_state=simulation_state, tasks=tasks)

    def close(self) -> None:
        """Release threads and processes."""
        self.simulation.close()

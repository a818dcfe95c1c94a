"""A simulation wrapper that exposes observations and adds delay and gain, with one compiled program for all values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feeler.core.spaces import MAX_ABS_OBSERVATION, ContinuousActionSpace
from feeler.rollout.episodes import OBSERVATION_METRIC
from feeler.simulators.base import BatchedSimulation, SimulationState, SimulatorSpaces, StepResult
from feeler.simulators.rng import BatchArray, BatchRNG
from feeler.utils.pytree import tree_where

MAX_EXTRA_DELAY = 32


class LoopChange(NamedTuple):
    """What is inserted between the controller and the simulator, with one row per trial.

    Attributes:
        delays: The extra steps of delay, up to `MAX_EXTRA_DELAY`.
        gains: The factor on each action's deviation from its operating point. Discrete actions ignore it.
        operating_points: The flat action that `gains` does not change. It also fills the delay's queue at a reset.
    """

    delays: np.ndarray
    gains: np.ndarray
    operating_points: np.ndarray


def append_loop_change(tasks: np.ndarray, change: LoopChange | None, spaces: SimulatorSpaces) -> np.ndarray:
    """Return the tasks of an `InstrumentedSimulation` with `spaces`: the columns of `tasks`, then those of `change`."""
    count = len(tasks)
    if change is None:
        change = LoopChange(np.zeros(count), np.ones(count), np.zeros_like(spaces.actions.get_zero_action(count)))
    return np.column_stack([tasks, *change])


class _State(NamedTuple):
    inner: SimulationState
    observation: BatchArray
    queue: BatchArray
    """The previous actions, newest first."""


@dataclass(frozen=True)
class InstrumentedSimulation(BatchedSimulation):
    """Applies the `LoopChange` in each task to `inner`, and adds `OBSERVATION_METRIC` to its metrics.

    Attributes:
        parameter_count: The number of task columns that `inner` receives.
    """

    inner: BatchedSimulation
    spaces: SimulatorSpaces
    parameter_count: int

    @property
    def is_jittable(self) -> bool:
        return self.inner.is_jittable

    def reset(
        self, state: _State | None, mask: BatchArray, tasks: BatchArray, random: BatchRNG
    ) -> tuple[_State, BatchArray]:
        inner_tasks, change = self._split_tasks(tasks)
        inner_state, observation = self.inner.reset(None if state is None else state.inner, mask, inner_tasks, random)
        buffers = self._get_observed(observation), change.operating_points[:, None].repeat(MAX_EXTRA_DELAY, axis=1)
        if state is not None:
            buffers = tree_where(mask, buffers, (state.observation, state.queue))
        return _State(inner_state, *buffers), observation

    def step(self, state: _State, action: BatchArray, tasks: BatchArray, random: BatchRNG) -> tuple[_State, StepResult]:
        xp = tasks.__array_namespace__()
        inner_tasks, change = self._split_tasks(tasks)
        history = xp.concat([action.reshape(len(tasks), 1, -1).astype(np.float32), state.queue], axis=1)
        applied = xp.take_along_axis(history, change.delays.astype(np.int32)[:, None, None], axis=1)[:, 0]
        if isinstance(space := self.spaces.actions, ContinuousActionSpace):
            gains = change.gains[:, None]
            scaled = change.operating_points + gains * (space.clip(applied) - change.operating_points)
            applied = xp.where(gains == 1, applied, space.clip(scaled))
        applied = applied.reshape(action.shape).astype(action.dtype)
        inner_state, result = self.inner.step(state.inner, applied, inner_tasks, random)
        next_state = _State(inner_state, self._get_observed(result.observation), history[:, :-1])
        return next_state, result._replace(metrics={**result.metrics, OBSERVATION_METRIC: state.observation})

    def _split_tasks(self, tasks: BatchArray) -> tuple[BatchArray, LoopChange]:
        columns = tasks[:, self.parameter_count :].astype(np.float32)
        return tasks[:, : self.parameter_count], LoopChange(columns[:, 0], columns[:, 1], columns[:, 2:])

    def _get_observed(self, observation: BatchArray) -> BatchArray:
        observed = observation[:, : self.spaces.observations.size]
        return observed.clip(-MAX_ABS_OBSERVATION, MAX_ABS_OBSERVATION).astype(np.float32)

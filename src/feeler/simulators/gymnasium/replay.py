"""Replay of actions in a Gymnasium environment."""

import contextlib
import warnings
from typing import Any

import numpy as np

from feeler.core.parameter_space import ParameterSpace
from feeler.core.spaces import DiscreteActionSpace
from feeler.simulators.base import SimulatorSpaces
from feeler.simulators.gymnasium.configurer import EnvSetup
from feeler.simulators.gymnasium.shard import Shard
from feeler.simulators.gymnasium.state_attributes import AttributeValues, StateAttributes, read_numeric_attributes
from feeler.simulators.replay import Replay, Replayer
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.user_code import wrap_user_errors

START_HOOK = "start_from_observation"
"""The optional method of an environment that sets its state, after `reset()`, to that of an observation."""
_SAMPLE_TASK_COUNT = 4
_SAMPLE_SEED_COUNT = 6
_SAMPLE_STEP_COUNT = 40


class _NoiseFreeGenerator(np.random.Generator):
    """A generator whose normal samples equal their mean."""

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return super().normal(loc, np.multiply(scale, 0.0), size)

    def standard_normal(self, *arguments: Any, **options: Any) -> Any:
        return super().standard_normal(*arguments, **options) * 0


class GymnasiumReplayer(Shard, Replayer):
    """Replays in one environment, in this process.

    If the environment has the method `START_HOOK`, the state vector is the flat observation. Otherwise it consists of
    the environment's `StateAttributes`.

    Args:
        setup: How to build and configure the environment.
        parameter_space: The columns of the tasks, and the ranges in which the state attributes are searched for.
        spaces: The simulator's spaces.
    """

    def __init__(self, setup: EnvSetup, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> None:
        super().__init__(setup, spaces.all_observations, spaces.actions, 1)
        self._agent_space = spaces.observations
        self._attributes: StateAttributes | None = None
        self.state_size = self._agent_space.size
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            if not hasattr(self._instances[0].env.unwrapped, START_HOOK):
                rng = np.random.default_rng(0)
                tasks = parameter_space.sample_tasks(rng, _SAMPLE_TASK_COUNT)
                self._attributes = StateAttributes([self._sample_attributes(task, rng) for task in tasks])
                self.state_size = self._attributes.size
                self.prefers_reset = True
            on_error.pop_all()

    def _sample_attributes(self, task: np.ndarray, rng: np.random.Generator) -> list[AttributeValues]:
        samples = []
        space = self._action_space
        for seed in range(_SAMPLE_SEED_COUNT):
            self._reset_env(task, seed)
            env = self._instances[0].env
            samples.append(read_numeric_attributes(env.unwrapped))
            if isinstance(space, DiscreteActionSpace):
                actions = rng.integers(space.count, size=(_SAMPLE_STEP_COUNT, 1))
            else:
                actions = rng.uniform(space.low, space.high, (_SAMPLE_STEP_COUNT, space.size))
            with wrap_user_errors("The environment", SimulationError):
                for action in self._convert_sequence(actions):
                    if env.step(action)[2]:
                        break
            samples.append(read_numeric_attributes(env.unwrapped))
        return samples

    def _reset_env(self, task: np.ndarray, seed: int) -> np.ndarray:
        return self.reset(np.zeros(1, int), task[None], np.array([seed]))[0, : self._agent_space.size]

    def _convert_sequence(self, actions: np.ndarray) -> Any:
        is_discrete = isinstance(self._action_space, DiscreteActionSpace)
        return self._convert_actions(actions[:, 0].astype(int) if is_discrete else actions)

    def replay(
        self, tasks: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray, record_states: bool = False
    ) -> Replay:
        count, step_count = actions.shape[:2]
        observations = np.full((count, step_count, self._observation_space.size), np.nan)
        recorded = np.full((count, step_count + 1, self.state_size), np.nan) if record_states else None
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            for row in range(count):
                try:
                    state = self._start_episode(tasks[row], states[row], int(seeds[row]))
                    if recorded is not None:
                        recorded[row, 0] = state
                    self._apply_actions(actions[row], observations[row], None if recorded is None else recorded[row])
                except InputError:
                    raise
                except Exception as error:  # the search tries values and states that the user's code may reject
                    self.last_error = f"{type(error).__name__}: {error}"
                    self._instances[0].task = None
        return Replay(observations[..., : self._agent_space.size], recorded)

    def _start_episode(self, task: np.ndarray, state: np.ndarray, seed: int) -> np.ndarray:
        """Reset the environment, overwrite its state, and return the resulting state vector."""
        observation = self._reset_env(task, seed)
        env = self._instances[0].env.unwrapped
        env._np_random = _NoiseFreeGenerator(env.np_random.bit_generator)
        if self._attributes is not None:
            self._attributes.write_vector(env, state)
            return self._attributes.read_vector(env)
        if not np.isnan(state).all():
            observation = np.where(np.isnan(state), observation, state)
            getattr(env, START_HOOK)(self._agent_space.unflatten(observation.copy()))
        return observation

    def _apply_actions(self, actions: np.ndarray, observations: np.ndarray, states: np.ndarray | None) -> None:
        """Step through `actions`, writing to the rows of `observations`, and of `states` after its first."""
        env = self._instances[0].env
        field = self._observation_space.fields[0]
        is_vector = field.key is None and field.categories is None and len(field.shape) == 1
        for step, action in enumerate(self._convert_sequence(actions)):
            observation = env.step(action)[0]
            observations[step] = observation if is_vector else self._observation_space.flatten(observation)
            if states is not None and self._attributes is not None:
                states[step + 1] = self._attributes.read_vector(env.unwrapped)
            elif states is not None:
                states[step + 1] = observations[step, : self.state_size]

"""Exposes one task of a family as a `gymnasium.Env`."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import jax
import numpy as np

from feeler.core.metric_names import rename_collisions
from feeler.core.parameter_space import ParameterSpace
from feeler.core.spaces import ActionSpace, DiscreteActionSpace, ObservationField, ObservationSpace
from feeler.families.family import Family
from feeler.families.loader import FamilyLike, load_family
from feeler.simulators.rng import sample_seeds
from feeler.simulators.vector_env import EnvState, VectorEnv


def make(family: FamilyLike, task: Mapping[str, float] | None = None) -> gymnasium.Env:
    """Create a Gymnasium environment for one task of a family.

    Args:
        family: A built-in name, the path of a family file, or a dictionary with its keys.
        task: Parameter values by name. Omitted parameters take their nominal values.

    Returns:
        The environment.

    Raises:
        InputError: If the family or the task is invalid.
    """
    family = load_family(family)
    parameter_space = family.get_single_task_space(task or {})
    # The action bounds follow the task, since a parameter such as a torque limit may widen them.
    family = replace(family, parameter_space=parameter_space, actions=None)
    return TaskEnv(family, parameter_space, parameter_space.low)


class TaskEnv(gymnasium.Env):
    """One simulation. `reset(seed=k)` starts the episode that seed `k` starts in training and evaluation.

    Attributes:
        task: The values of the parameters of `parameter_space`. They are read at each reset.
        measures: The last step's metrics by their declared names. `info` renames one that is called `diverged`.
    """

    def __init__(
        self, family: Family, parameter_space: ParameterSpace, task: np.ndarray, privileged: bool = True
    ) -> None:
        self.task = task
        self.measures: dict[str, float] = {}
        self._exit_stack = contextlib.ExitStack()
        vector_env = self._exit_stack.enter_context(family.open_vector_env(parameter_space, 1))
        self._start_episode = partial(vector_env.compile(VectorEnv.start), vector_env)
        self._step_episode = partial(vector_env.compile(VectorEnv.step), vector_env)
        self._state: EnvState | None = None
        self._actions = family.spaces.actions
        self._observations = family.spaces.all_observations if privileged else family.spaces.observations
        self.action_space = _convert_action_space(self._actions)
        self.observation_space = _convert_observation_space(self._observations)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seeds = sample_seeds(self.np_random, 1) if seed is None else np.array([seed % 2**32], np.uint32)
        state = self._start_episode(self.task[None].copy(), seeds)
        self._state = state
        return self._observations.unflatten(np.array(state.observation)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        self._state, result = self._step_episode(self._state, self._actions.flatten(action)[None])
        row = jax.tree.map(lambda array: np.array(array)[0], result)
        self.measures = {name: float(value) for name, value in row.metrics.items()}
        info = rename_collisions(self.measures, ["diverged"]) | {"diverged": bool(row.diverged)}
        observation = self._observations.unflatten(row.observation)
        return observation, float(row.reward), bool(row.terminated), bool(row.truncated), info

    def close(self) -> None:
        self._exit_stack.close()


def _convert_action_space(actions: ActionSpace) -> gymnasium.Space:
    if isinstance(actions, DiscreteActionSpace):
        return gymnasium.spaces.Discrete(actions.count, start=actions.first)
    low, high = (np.array(bound, np.float32).reshape(actions.shape) for bound in (actions.low, actions.high))
    return gymnasium.spaces.Box(low, high)


def _convert_observation_space(observations: ObservationSpace) -> gymnasium.Space:
    subspaces = {}
    for field in observations.fields:
        if field.key is None:
            return _convert_field(field)
        subspaces[field.key] = _convert_field(field)
    return gymnasium.spaces.Dict(subspaces)


def _convert_field(field: ObservationField) -> gymnasium.Space:
    if field.categories is not None:
        return gymnasium.spaces.Discrete(field.categories, start=field.first)
    return gymnasium.spaces.Box(-np.inf, np.inf, field.shape)

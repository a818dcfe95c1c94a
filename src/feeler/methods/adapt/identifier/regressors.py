"""The inputs of the one-step model: the past of an episode, at several time scales."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import create_zero_state
from feeler.utils.pytree import tree_where

TIME_CONSTANTS = (3.0, 7.0, 16.0, 40.0)
"""Of the low-pass filters, in steps. They average out noise, and reveal lags and long delays."""
OBSERVATION_LAG_COUNT = 3
AGE_SCALES = (1.0, 4.0, 16.0, 64.0)
MAX_AGE = 1024


class RegressorState(NamedTuple):
    """The past since the latest restart, in standardized units.

    Attributes:
        observations: The latest observations, newest first, and then their low-pass filters.
        actions: The same for the actions. Those before the restart are zeros.
        age: The number of steps since the restart.
    """

    observations: Float[Array, "n observations"]
    actions: Float[Array, "n actions"]
    age: Float[Array, " n"]


@dataclass(frozen=True)
class RegressorBank:
    """Delay lines and low-pass filters of the observation and the action.

    Attributes:
        output_size: The size of an observation.
        action_size: The size of an action.
        action_lag_count: The number of actions that are kept unfiltered.
    """

    output_size: int
    action_size: int
    action_lag_count: int

    @property
    def _observation_width(self) -> int:
        return (OBSERVATION_LAG_COUNT + len(TIME_CONSTANTS)) * self.output_size

    @property
    def _action_width(self) -> int:
        return (self.action_lag_count + len(TIME_CONSTANTS)) * self.action_size

    @property
    def size(self) -> int:
        """The number of regressors."""
        return self._observation_width + self._action_width + len(AGE_SCALES)

    @property
    def is_markov(self) -> Bool[np.ndarray, " regressors"]:
        """The regressors that suffice if the observation is the exact state: all but the earlier observations."""
        indices = np.arange(self.size)
        return (indices < self.output_size) | (indices >= self._observation_width)

    def init_state(self, batch_size: int) -> RegressorState:
        """Return the state of `batch_size` new systems."""
        return RegressorState(
            observations=create_zero_state(batch_size, self._observation_width),
            actions=create_zero_state(batch_size, self._action_width),
            age=create_zero_state(batch_size),
        )

    def push_action(self, state: RegressorState, action: Float[Array, "n action"]) -> RegressorState:
        """Return the state after `action`."""
        return state._replace(actions=_push_value(state.actions, action, self.action_lag_count))

    def push_observation(
        self, state: RegressorState, observation: Float[Array, "n outputs"], is_restart: Bool[Array, " n"]
    ) -> RegressorState:
        """Return the state after `observation`. Where `is_restart` is set, it stands for all earlier ones."""
        observations = _push_value(state.observations, observation, OBSERVATION_LAG_COUNT)
        pushed = RegressorState(observations, state.actions, jnp.minimum(state.age + 1, MAX_AGE))
        repeated = jnp.concatenate([observation] * (self._observation_width // self.output_size), axis=1)
        return tree_where(is_restart, self.init_state(1)._replace(observations=repeated), pushed)

    def get_observation(self, state: RegressorState) -> Float[Array, "n outputs"]:
        """Return the newest observation."""
        return state.observations[:, : self.output_size]

    def compute_regressors(self, state: RegressorState) -> Float[Array, "n regressors"]:
        """Return the regressors for the change of the observation that the newest action causes."""
        unknown_fractions = jnp.exp(-state.age[:, None] / np.array([AGE_SCALES], np.float32))
        return jnp.concatenate([state.observations, state.actions, unknown_fractions], axis=1)


def _push_value(stored: Array, value: Array, lag_count: int) -> Array:
    """Shift `value` into the first `lag_count` blocks of `stored`, and advance the filters in the other blocks."""
    size = value.shape[1]
    filtered = stored[:, lag_count * size :]
    rates = 1 / np.repeat(np.array([TIME_CONSTANTS], np.float32), size, axis=1)
    filtered += rates * (jnp.concatenate([value] * len(TIME_CONSTANTS), axis=1) - filtered)
    return jnp.concatenate([value, stored[:, : (lag_count - 1) * size], filtered], axis=1)

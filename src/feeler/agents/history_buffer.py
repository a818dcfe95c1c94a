"""The latest transitions of an episode, and the controllers whose state they are."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import Controller, create_zero_state
from feeler.agents.gaps import Gap
from feeler.agents.spec import AgentSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.utils.pytree import tree_where


class HistoryBuffer(NamedTuple):
    """The last `spec.history_length` transitions, concatenated newest first.

    Steps before an episode's start are filled as if the system had been at rest under the neutral action.

    Attributes:
        observations: The observations, one more than there are transitions.
        actions: The actions, in the networks' units.
        step_count: The number of transitions that are not filler.
    """

    observations: Float[Array, "n observations"]
    actions: Float[Array, "n actions"]
    step_count: Float[Array, " n"]

    @classmethod
    def create(cls, spec: AgentSpec, batch_size: int) -> HistoryBuffer:
        """Return the empty buffers of `batch_size` new systems."""
        observations = create_zero_state(batch_size, (spec.history_length + 1) * spec.observations.size)
        actions = create_zero_state(batch_size, spec.history_length * spec.actions.size)
        return cls(observations, actions, create_zero_state(batch_size))

    def push_observation(
        self, spec: AgentSpec, observation: Array, episode_start: Bool[Array, " n"], applied: Array | None = None
    ) -> HistoryBuffer:
        """Return the buffer after `observation`. It is refilled where `episode_start` is set.

        A tracking agent refills it with `applied`, if that is given, so that it takes over without a bump.
        """
        length = spec.history_length
        is_bumpless = spec.tracking is not None and applied is not None
        neutral_action = spec.actions.encode(applied if is_bumpless else spec.get_initial_action(observation))
        neutral_actions = neutral_action.__array_namespace__().concat([neutral_action] * length, axis=1)
        repeated_observation = jnp.concatenate([observation] * (length + 1), axis=1)
        refilled = HistoryBuffer(repeated_observation, neutral_actions, create_zero_state(1))
        step_count = jnp.minimum(self.step_count + 1, length)
        shifted = HistoryBuffer(_push_newest(self.observations, observation), self.actions, step_count)
        return tree_where(episode_start, refilled, shifted)

    def push_action(self, spec: AgentSpec, action: Array) -> HistoryBuffer:
        """Return the buffer after `action`, which is in the system's units."""
        return self._replace(actions=_push_newest(self.actions, spec.actions.encode(action)))

    def fill_gap(self, observation: Array, gap: Gap) -> HistoryBuffer:
        """Interpolate the missing observations of a `gap` that ends with `observation`."""
        size = observation.shape[1]
        ages = np.arange(self.observations.shape[1] // size, dtype=np.float32).repeat(size)[None]
        return self._replace(observations=gap.interpolate(self.observations, ages, observation))

    def subtract_oldest(self, spec: AgentSpec) -> HistoryBuffer:
        """Return the buffer relative to its oldest observation and action, which hides the operating point."""

        def subtract(values: Array, size: int) -> Array:
            return values - jnp.concatenate([values[..., -size:]] * (values.shape[-1] // size), axis=-1)

        observations = subtract(self.observations, spec.observations.size)
        return HistoryBuffer(observations, subtract(self.actions, spec.actions.size), self.step_count)

    def split_transitions(self, length: int) -> list[Array]:
        """Return the observations before each of the `length` steps, the actions, and the changes."""
        size = self.observations.shape[1] // (length + 1)
        before = self.observations[:, size:]
        after = self.observations[:, :-size]
        return [before, self.actions, after - before]

    def get_observation(self, spec: AgentSpec) -> Float[Array, "n observation"]:
        """Return the newest observation."""
        return self.observations[:, : spec.observations.size]

    def get_actions(self, spec: AgentSpec, count: int) -> Float[Array, "n actions"]:
        """Return the newest `count` actions."""
        return self.actions[:, : count * spec.actions.size]

    def get_changes(self, spec: AgentSpec, count: int) -> Float[Array, "n changes"]:
        """Return the newest `count` changes of the observation."""
        _, _, changes = self.split_transitions(spec.history_length)
        return changes[:, : count * spec.observations.size]


def get_transition_layout(spec: AgentSpec) -> FeatureLayout:
    """Return the layout of the concatenated parts of `HistoryBuffer.split_transitions`."""
    size = spec.observations.size
    older_size = (spec.history_length - 1) * size
    return FeatureLayout.create(
        newest_observation=size,
        older_observations=older_size,
        actions=spec.history_length * spec.actions.size,
        newest_change=size,
        older_changes=older_size,
    )


def _push_newest(concatenated: Array, newest: Array) -> Array:
    return jnp.concatenate([newest, concatenated[:, : -newest.shape[1]]], axis=1)


class WindowedController(Controller):
    """A controller whose state is a `HistoryBuffer`."""

    def init_state(self, batch_size: int) -> HistoryBuffer:
        return HistoryBuffer.create(self.spec, batch_size)

    def record_observation(self, state: HistoryBuffer, observation: Array, episode_start: Array) -> HistoryBuffer:
        return state.push_observation(self.spec, observation, episode_start)

    def record_action(self, state: HistoryBuffer, action: Array) -> HistoryBuffer:
        return state.push_action(self.spec, action)

    def update_deployed_state(
        self, state: HistoryBuffer, observation: Array, applied: Array, episode_start: Array, gap: Gap
    ) -> HistoryBuffer:
        state = self.record_action(state.fill_gap(observation, gap), applied)
        return state.push_observation(self.spec, observation, episode_start, applied)

    def get_last_action(self, state: HistoryBuffer) -> Array:
        return self.spec.actions.decode(state.get_actions(self.spec, 1))

"""Controllers that run a probe, encode its trajectory once, and then act on the result."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import Controller, create_zero_state
from feeler.agents.gaps import Gap
from feeler.agents.probe_progress import ProbeProgress
from feeler.agents.spec import AgentSpec, ProbeSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.networks.distributions import Distribution
from feeler.utils.pytree import tree_where

MAX_INTERPOLATED_STEPS = 2
"""A longer gap in the observations restarts the probe."""
MIN_TILED_SIZE = 16
"""XLA multiplies a shorter row by copies of the identity several times faster than it tiles it."""


class ProbingSpec(AgentSpec):
    """The spec of a `ProbingController`. `embedding_size` is the size of what the probe infers."""

    probe: ProbeSpec
    embedding_size: int


class Trajectory(NamedTuple):
    """A probe, with the observation after its last action. Entries past `step_count` actions are zero.

    Steps are concatenated in one axis, which XLA handles several times faster than a short last axis.
    """

    observations: Float[Array, "n observations"]
    actions: Float[Array, "n actions"]
    step_count: Float[Array, " n"]

    def split_transitions(self, length: int) -> list[Array]:
        """Return the observations before each of the `length` steps, the actions, and the changes."""
        size = self.observations.shape[1] // (length + 1)
        before = self.observations[:, :-size]
        after = self.observations[:, size:]
        return [before, self.actions, after - before]


class ProbingState(NamedTuple):
    """The state of a `ProbingController`. `embedding` is set when the probe ends."""

    observation: Float[Array, "n observation"]
    probe_observations: Float[Array, "n observations"]
    probe_actions: Float[Array, "n actions"]
    embedding: Float[Array, "n embedding"]
    probe_progress: ProbeProgress

    @property
    def trajectory(self) -> Trajectory:
        """The probe so far."""
        return Trajectory(self.probe_observations, self.probe_actions, self.probe_progress.step_count)


class ProbingController(Controller):
    """The base class of EPI's and POSEC's controllers.

    Attributes:
        probe: Maps `get_probe_features` to an action distribution.
        encoder: Maps the probe's trajectory to the embedding.
    """

    spec: eqx.AbstractVar[ProbingSpec]
    probe: eqx.AbstractVar[Callable[[Array], Distribution]]
    encoder: eqx.AbstractVar[Callable[[Trajectory], Array]]

    def init_state(self, batch_size: int) -> ProbingState:
        size = self.spec.observations.size
        length = self.spec.probe.length
        return ProbingState(
            observation=create_zero_state(batch_size, size),
            probe_observations=create_zero_state(batch_size, (length + 1) * size),
            probe_actions=create_zero_state(batch_size, length * self.spec.actions.size),
            embedding=create_zero_state(batch_size, self.spec.embedding_size),
            probe_progress=ProbeProgress.create(batch_size),
        )

    def record_observation(self, state: ProbingState, observation: Array, episode_start: Array) -> ProbingState:
        was_probing = self.is_probing(state)
        progress = state.probe_progress.record_observation(self.spec.probe, observation, episode_start)
        # A trajectory never spans two episodes.
        is_recorded = was_probing & (progress.is_restarted == 0)
        observations = _write_step(state.probe_observations, progress.step_count, observation, is_recorded)
        updated = state._replace(observation=observation, probe_observations=observations, probe_progress=progress)
        has_ended = was_probing & ~self.is_probing(updated)
        embedding = jax.lax.cond(
            has_ended.any(),
            lambda: tree_where(has_ended, self.encoder(updated.trajectory), state.embedding),
            lambda: state.embedding,
        )
        return updated._replace(embedding=embedding)

    def record_action(self, state: ProbingState, action: Array) -> ProbingState:
        progress = state.probe_progress
        encoded = self.spec.actions.encode(action)
        actions = _write_step(state.probe_actions, progress.step_count, encoded, self.is_probing(state))
        return state._replace(probe_actions=actions, probe_progress=progress.record_action(self.spec.probe))

    def update_deployed_state(
        self, state: ProbingState, observation: Array, applied: Array, episode_start: Array, gap: Gap
    ) -> ProbingState:
        """The encoder needs one unbroken trajectory, so a reset or a gap that cannot be interpolated restarts it."""
        state = tree_where(episode_start, state, self.record_action(state, applied))
        length = self.spec.probe.length
        step_count = state.probe_progress.step_count
        newest_step = jnp.where(self.is_probing(state), step_count - 1, -1)
        ages = newest_step[:, None] - get_column_steps(length + 1, state.probe_observations)
        state = state._replace(probe_observations=gap.interpolate(state.probe_observations, ages, observation))
        cannot_interpolate = (gap.missed_steps >= MAX_INTERPOLATED_STEPS) | (step_count >= length)
        restarts = gap.continues_probe & (episode_start | (gap.is_missing & cannot_interpolate))
        state = tree_where(restarts, self.init_state(1), state)
        return self.record_observation(state, observation, episode_start)

    def get_distribution(self, state: ProbingState) -> Distribution:
        probe_distribution = self.probe(self.get_probe_features(state))
        task_distribution = self.policy(self.get_features(state), self.get_policy_state(state))
        return tree_where(self.is_probing(state), probe_distribution, task_distribution)

    def get_probe_features(self, state: ProbingState) -> Float[Array, "n features"]:
        """Return the input of `probe`."""
        step_count = state.probe_progress.step_count[:, None]
        return get_probe_layout(self.spec).concatenate_parts(observation=state.observation, step_count=step_count)

    def get_context(self, state: ProbingState) -> Array:
        return state.embedding

    def is_probing(self, state: ProbingState) -> Array:
        return state.probe_progress.is_probing(self.spec.probe)

    def wants_reset(self, state: ProbingState) -> Array:
        return state.probe_progress.wants_reset(self.spec.probe)

    def get_last_action(self, state: ProbingState) -> Array:
        space = self.spec.actions
        length = self.spec.probe.length
        step_count = state.probe_progress.step_count
        is_newest = get_column_steps(length, state.probe_actions) == step_count[:, None] - 1
        newest = jnp.where(is_newest, state.probe_actions, 0).reshape(-1, length, space.size).sum(axis=1)
        return tree_where(step_count > 0, space.decode(newest), self.spec.get_initial_action(state.observation))


def get_probe_layout(spec: AgentSpec) -> FeatureLayout:
    """Return the layout of `ProbingController.get_probe_features`."""
    return FeatureLayout.create(observation=spec.observations.size, step_count=1)


def get_column_steps(step_count: int, concatenated: Array) -> np.ndarray:
    """Return, as one row, the step that each column belongs to, where `concatenated` holds `step_count` steps."""
    return np.arange(step_count, dtype=np.float32).repeat(concatenated.shape[1] // step_count)[None]


def _write_step(concatenated: Array, step: Float[Array, " n"], value: Array, mask: Bool[Array, " n"]) -> Array:
    size = value.shape[1]
    step_count = concatenated.shape[1] // size
    if size < MIN_TILED_SIZE:
        copies = jnp.matmul(value, np.tile(np.eye(size, dtype=np.float32), step_count), precision="highest")
    else:
        copies = jnp.tile(value, (1, step_count))
    is_target = get_column_steps(step_count, concatenated) == jnp.where(mask, step, -1)[:, None]
    return jnp.where(is_target, copies, concatenated)

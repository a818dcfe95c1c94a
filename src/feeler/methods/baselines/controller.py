"""The controllers of `history` and `lstm`."""

from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.agents.controller import Controller, EncoderFactory, create_zero_state
from feeler.agents.feedforward import FeedforwardController
from feeler.agents.gaps import Gap
from feeler.agents.history_buffer import HistoryBuffer, WindowedController
from feeler.agents.spec import AgentSpec
from feeler.agents.tracking import create_tracking_policy, get_tracking_features, get_tracking_layout
from feeler.core.feature_layout import FeatureLayout
from feeler.methods.baselines.recurrent_actor import RecurrentActor
from feeler.networks.actor import Actor, Policy
from feeler.networks.mlp import MLP
from feeler.networks.normalizer import RunningNormalizer
from feeler.utils.pytree import tree_where


class HistorySpec(AgentSpec):
    """The spec of a `HistoryController`."""

    kind: str = "history"


class HistoryController(WindowedController):
    """One MLP on the observation and the last `spec.history_length` actions and changes."""

    spec_type: ClassVar[type[AgentSpec]] = HistorySpec
    spec: HistorySpec = eqx.field(static=True)
    policy: Policy

    @classmethod
    def create(
        cls,
        spec: HistorySpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        layout = _get_history_layout(spec)
        if spec.tracking:
            return cls(spec, create_tracking_policy(spec, layout, log_std, rng))
        return cls(spec, Policy.create(layout.size, spec.actions, spec.hidden, spec.activation, log_std, rng))

    @property
    def feature_layout(self) -> FeatureLayout:
        return _get_history_layout(self.spec)

    def get_features(self, state: HistoryBuffer) -> Array:
        if self.spec.tracking:
            return self.feature_layout.concatenate_parts(**get_tracking_features(self.spec, state))
        return self.feature_layout.concatenate_parts(
            observation=state.get_observation(self.spec),
            actions=state.get_actions(self.spec, self.spec.history_length),
            changes=state.get_changes(self.spec, self.spec.history_length),
        )


def _get_history_layout(spec: HistorySpec) -> FeatureLayout:
    if spec.tracking:
        return get_tracking_layout(spec)
    return FeatureLayout.create(
        observation=spec.observations.size,
        actions=spec.history_length * spec.actions.size,
        changes=spec.history_length * spec.observations.size,
    )


class RecurrentSpec(AgentSpec):
    """The spec of a `RecurrentController`.

    Attributes:
        lstm_size: The number of units.
        keep_state_across_episodes: Whether it was trained to carry its state from one episode to the next.
    """

    kind: str = "recurrent"
    lstm_size: int
    keep_state_across_episodes: bool

    @property
    def recurrent_size(self) -> int:
        return self.lstm_size


class RecurrentState(NamedTuple):
    """The state of a `RecurrentController`. `observation` enters `hidden_state` once it has been acted on."""

    observation: Float[Array, "n observation"]
    action: Float[Array, "n actions"]
    hidden_state: Float[Array, "n state"]


class RecurrentController(Controller):
    """An LSTM policy on the observation and the last action."""

    spec_type: ClassVar[type[AgentSpec]] = RecurrentSpec
    spec: RecurrentSpec = eqx.field(static=True)
    policy: Policy

    @classmethod
    def create(
        cls,
        spec: RecurrentSpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        size = spec.lstm_size
        feature_count = _get_recurrent_layout(spec).size
        input_projection = MLP([feature_count, 4 * size], "tanh", rng)
        recurrent_weights = MLP([size, 4 * size], "tanh", rng).weights[0]
        head = Actor.create(size + feature_count, spec.actions, spec.hidden, spec.activation, log_std, rng)
        actor = RecurrentActor(input_projection, recurrent_weights, head)
        return cls(spec, Policy(RunningNormalizer.create(feature_count), actor))

    @property
    def feature_layout(self) -> FeatureLayout:
        return _get_recurrent_layout(self.spec)

    def init_state(self, batch_size: int) -> RecurrentState:
        return RecurrentState(
            observation=create_zero_state(batch_size, self.spec.input_size),
            action=create_zero_state(batch_size, self.spec.actions.size),
            hidden_state=create_zero_state(batch_size, 2 * self.spec.lstm_size),
        )

    def record_observation(self, state: RecurrentState, observation: Array, episode_start: Array) -> RecurrentState:
        initial_state = self.init_state(1)
        if self.spec.keep_state_across_episodes:
            initial_state = initial_state._replace(hidden_state=state.hidden_state)
        return tree_where(episode_start, initial_state, state)._replace(observation=observation)

    def record_action(self, state: RecurrentState, action: Array) -> RecurrentState:
        assert isinstance(self.policy.actor, RecurrentActor)
        features = self.policy.normalizer(self.get_features(state))
        hidden_state = self.policy.actor.update_hidden_state(features, state.hidden_state)
        return state._replace(action=self.spec.actions.encode(action), hidden_state=hidden_state)

    def update_deployed_state(
        self, state: RecurrentState, observation: Array, applied: Array, episode_start: Array, gap: Gap
    ) -> RecurrentState:
        """An episode's last step is recorded too, since the hidden state may outlast it. A new system has had none."""
        is_new_system = jnp.abs(jnp.concatenate(state, axis=1)).max(axis=1) == 0
        state = tree_where(episode_start & is_new_system, state, self.record_action(state, applied))
        return self.record_observation(state, observation, episode_start)

    def get_features(self, state: RecurrentState) -> Array:
        return self.feature_layout.concatenate_parts(observation=state.observation, action=state.action)

    def get_policy_state(self, state: RecurrentState) -> Array:
        return state.hidden_state


def _get_recurrent_layout(spec: RecurrentSpec) -> FeatureLayout:
    return FeatureLayout.create(observation=spec.input_size, action=spec.actions.size)


CONTROLLER_TYPES = (FeedforwardController, HistoryController, RecurrentController)

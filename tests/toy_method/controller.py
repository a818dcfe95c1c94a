"""The controller of `correlation`, for one continuous action."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import numpy as np

from feeler.agents.controller import Controller, create_zero_state
from feeler.agents.spec import AgentSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.networks.actor import Policy
from feeler.utils.pytree import tree_where


class CorrelationSpec(AgentSpec):
    kind: str = "correlation"
    decay: float


class CorrelationState(NamedTuple):
    observation: np.ndarray
    action: np.ndarray
    correlation: np.ndarray


class CorrelationController(Controller):
    spec_type: ClassVar = CorrelationSpec
    spec: CorrelationSpec = eqx.field(static=True)
    policy: Policy

    @classmethod
    def create(cls, spec, rng, log_std=0.0, encoder_factory=None):
        return cls(spec, Policy.create(2 * spec.input_size, spec.actions, spec.hidden, spec.activation, log_std, rng))

    @property
    def feature_layout(self):
        return FeatureLayout.create(observation=self.spec.input_size, correlation=self.spec.input_size)

    def init_state(self, batch_size):
        zeros = create_zero_state(batch_size, self.spec.input_size)
        return CorrelationState(zeros, create_zero_state(batch_size, 1), zeros)

    def record_observation(self, state, observation, episode_start):
        correlation = self.spec.decay * state.correlation + state.action * (observation - state.observation)
        return CorrelationState(observation, state.action, tree_where(episode_start, state.correlation, correlation))

    def record_action(self, state, action):
        return state._replace(action=action)

    def get_features(self, state):
        return self.feature_layout.concatenate_parts(observation=state.observation, correlation=state.correlation)


CONTROLLER_TYPES = (CorrelationController,)

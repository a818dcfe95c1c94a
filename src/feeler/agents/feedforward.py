"""Controllers that act on the latest observation only."""

from typing import ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array

from feeler.agents.controller import Controller, EncoderFactory, create_zero_state
from feeler.agents.spec import AgentSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.networks.actor import Policy


class StatelessController(Controller):
    """A controller whose state is the latest observation."""

    @property
    def feature_layout(self) -> FeatureLayout:
        return FeatureLayout.create(observation=self.spec.input_size)

    def init_state(self, batch_size: int) -> Array:
        return create_zero_state(batch_size, self.spec.input_size)

    def record_observation(self, state: Array, observation: Array, episode_start: Array) -> Array:
        return observation

    def record_action(self, state: Array, action: Array) -> Array:
        return state

    def get_features(self, state: Array) -> Array:
        return state


class FeedforwardSpec(AgentSpec):
    """The spec of a `FeedforwardController`."""

    kind: str = "feedforward"


class FeedforwardController(StatelessController):
    """One MLP on the observation. The baselines without memory use it, and so does pretraining."""

    spec_type: ClassVar[type[AgentSpec]] = FeedforwardSpec
    spec: AgentSpec = eqx.field(static=True)
    policy: Policy

    @classmethod
    def create(
        cls,
        spec: AgentSpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        return cls(spec, Policy.create(spec.input_size, spec.actions, spec.hidden, spec.activation, log_std, rng))

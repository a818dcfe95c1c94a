"""The controllers of `rma` and `osi`: a teacher with privileged input, and a student that infers it from history."""

from dataclasses import replace
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import EncoderFactory
from feeler.agents.encoder import Encoder
from feeler.agents.feedforward import StatelessController
from feeler.agents.history_buffer import HistoryBuffer, WindowedController
from feeler.agents.spec import AgentSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.core.field_types import LayerSizes
from feeler.networks.actor import AbstractActor, Actor, Policy, PolicyState
from feeler.networks.distributions import Distribution
from feeler.networks.mlp import MLP
from feeler.networks.normalizer import RunningNormalizer


class LatentConditionedActor(AbstractActor):
    """An actor on the observation and a latent code of the task.

    Attributes:
        privileged_encoder: Maps the task to the latent. If it is None, the latent is the task.
        head: The actor on the observation and the latent.
        input_layout: The features, which are an `observation` and a `task`.
    """

    privileged_encoder: MLP | None
    head: Actor
    input_layout: FeatureLayout = eqx.field(static=True)

    def compute_latent(self, features: Float[Array, "n features"]) -> Float[Array, "n latent"]:
        """Return the latent for the normalized `features`."""
        task = self.input_layout.select_part(features, "task")
        return task if self.privileged_encoder is None else self.privileged_encoder(task)

    def __call__(self, features: Float[Array, "n features"], state: PolicyState = None) -> Distribution:
        observation = self.input_layout.select_part(features, "observation")
        return self.head(jnp.concatenate([observation, self.compute_latent(features)], axis=1))

    def zero_input_weights(self, mask: Bool[Array, " features"]) -> Self:
        if self.privileged_encoder is None:
            return replace(self, head=self.head.zero_input_weights(mask))
        head_mask = jnp.pad(
            self.input_layout.select_part(mask, "observation"), (0, self.privileged_encoder.output_size)
        )
        encoder = self.privileged_encoder.zero_input_weights(self.input_layout.select_part(mask, "task"))
        return replace(self, privileged_encoder=encoder, head=self.head.zero_input_weights(head_mask))


class TeacherSpec(AgentSpec):
    """The spec of a `TeacherController`. `privileged_encoder_hidden` is None in `osi`, whose latent is the task."""

    kind: str = "teacher"
    latent_size: int
    privileged_encoder_hidden: LayerSizes | None


class TeacherController(StatelessController):
    """The controller of the first phase. Like the oracle, it is given the true task."""

    spec_type: ClassVar[type[AgentSpec]] = TeacherSpec
    spec: TeacherSpec = eqx.field(static=True)
    policy: Policy

    @classmethod
    def create(
        cls,
        spec: TeacherSpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        observation_size = spec.observations.size
        task_size = spec.input_size - observation_size
        encoder = None
        if spec.privileged_encoder_hidden:
            encoder = MLP([task_size, *spec.privileged_encoder_hidden, spec.latent_size], "relu", rng, last_gain=0.5)
        head_size = observation_size + spec.latent_size
        head = Actor.create(head_size, spec.actions, spec.hidden, spec.activation, log_std, rng)
        layout = FeatureLayout.create(observation=observation_size, task=task_size)
        return cls(spec, Policy(RunningNormalizer.create(layout.size), LatentConditionedActor(encoder, head, layout)))


class StudentSpec(AgentSpec):
    """The spec of a `StudentController`."""

    kind: str = "student"
    latent_size: int
    encoder_hidden: LayerSizes


class StudentController(WindowedController):
    """A teacher's head, on a latent that `encoder` regresses from the history."""

    spec_type: ClassVar[type[AgentSpec]] = StudentSpec
    spec: StudentSpec = eqx.field(static=True)
    encoder: Encoder
    policy: Policy

    @classmethod
    def create(
        cls,
        spec: StudentSpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        encoder = Encoder.create(spec, spec.history_length, spec.encoder_hidden, spec.latent_size, rng, encoder_factory)
        feature_count = _get_student_layout(spec).size
        policy = Policy.create(feature_count, spec.actions, spec.hidden, spec.activation, log_std, rng)
        return cls(spec=spec, encoder=encoder, policy=policy)

    @property
    def feature_layout(self) -> FeatureLayout:
        return _get_student_layout(self.spec)

    def get_features(self, state: HistoryBuffer) -> Array:
        observation = state.get_observation(self.spec)
        return self.feature_layout.concatenate_parts(observation=observation, latent=self.encoder(state))

    def get_context(self, state: HistoryBuffer) -> Array:
        return self.encoder(state)


def _get_student_layout(spec: StudentSpec) -> FeatureLayout:
    return FeatureLayout.create(observation=spec.observations.size, latent=spec.latent_size)


CONTROLLER_TYPES = (TeacherController, StudentController)

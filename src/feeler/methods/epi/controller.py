"""EPI's controller: probe, embed the probe's trajectory, then act on the observation and the embedding."""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.agents.controller import EncoderFactory
from feeler.agents.encoder import Encoder
from feeler.agents.probing_controller import ProbingController, ProbingSpec, ProbingState, get_probe_layout
from feeler.agents.spec import AgentSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.core.field_types import LayerSizes
from feeler.core.spaces import ActionSpace, DiscreteActionSpace
from feeler.networks.actor import Policy
from feeler.networks.distributions import Distribution, make_deterministic_distribution

RANDOM_ACTION_COUNT = 1024


class EPISpec(ProbingSpec):
    """The spec of an `EPIController`.

    Attributes:
        random_probe: Whether the probe is a `RandomProbe` instead of a policy.
        probe_hidden: The layer widths of the probe policy.
        encoder_hidden: The layer widths of the encoder.
    """

    kind: str = "epi"
    random_probe: bool
    probe_hidden: LayerSizes
    encoder_hidden: LayerSizes


class RandomProbe(eqx.Module):
    """Uniformly random actions from a table, whose row is chosen by a hash of the observation.

    The actions therefore differ between trials, while the controller stays a pure function.
    """

    table: Float[Array, "rows actions"]
    hash_weights: Float[Array, " features"]
    discrete: bool = eqx.field(static=True)

    def __init__(self, feature_count: int, actions: ActionSpace, rng: np.random.Generator) -> None:
        self.table = jax.device_put(actions.encode(actions.sample_actions(rng, RANDOM_ACTION_COUNT)))
        self.hash_weights = jax.device_put(rng.uniform(1e4, 2e4, feature_count).astype(np.float32))
        self.discrete = isinstance(actions, DiscreteActionSpace)

    def __call__(self, features: Float[Array, "n features"]) -> Distribution:
        row_count = len(self.table)
        hashed = features @ self.hash_weights / row_count
        index = jnp.floor((hashed - jnp.floor(hashed)) * row_count).astype(int).clip(0, row_count - 1)
        return make_deterministic_distribution(self.table[index], self.discrete)


class EPIController(ProbingController):
    """The controller of `epi` and `al-epi`."""

    spec_type: ClassVar[type[AgentSpec]] = EPISpec
    spec: EPISpec = eqx.field(static=True)
    probe: Policy | RandomProbe
    encoder: Encoder
    policy: Policy

    @classmethod
    def create(
        cls,
        spec: EPISpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        probe_feature_count = get_probe_layout(spec).size
        probe: Policy | RandomProbe
        if spec.random_probe:
            probe = RandomProbe(probe_feature_count, spec.actions, rng)
        else:
            probe = Policy.create(probe_feature_count, spec.actions, spec.probe_hidden, "tanh", log_std, rng)
        length = spec.probe.length
        encoder = Encoder.create(spec, length, spec.encoder_hidden, spec.embedding_size, rng, encoder_factory)
        policy = Policy.create(_get_feature_layout(spec).size, spec.actions, spec.hidden, spec.activation, log_std, rng)
        return cls(spec=spec, probe=probe, encoder=encoder, policy=policy)

    @property
    def feature_layout(self) -> FeatureLayout:
        return _get_feature_layout(self.spec)

    def get_features(self, state: ProbingState) -> Array:
        return self.feature_layout.concatenate_parts(observation=state.observation, embedding=state.embedding)


def _get_feature_layout(spec: EPISpec) -> FeatureLayout:
    return FeatureLayout.create(observation=spec.observations.size, embedding=spec.embedding_size)


CONTROLLER_TYPES = (EPIController,)

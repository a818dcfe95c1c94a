"""POSEC's controller: take the calibration actions, regress mixture weights on the result, and act with them.

The actions and the regression have a leading axis of candidates. A saved agent has one; a search has one for each
equal block of a batch.
"""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.agents.controller import EncoderFactory
from feeler.agents.probing_controller import ProbingController, ProbingSpec, ProbingState, Trajectory, get_probe_layout
from feeler.agents.spec import AgentSpec
from feeler.core.feature_layout import FeatureLayout
from feeler.core.spaces import DiscreteActionSpace
from feeler.methods.posec.mixture import MixtureController, MixtureSpec, WeightSearchResult, create_mixture_policy
from feeler.networks.actor import Policy
from feeler.networks.distributions import Distribution, make_deterministic_distribution
from feeler.networks.mlp import create_zeros
from feeler.networks.normalizer import MAX_NORMALIZED_VALUE
from feeler.utils.pytree import merge_leading_axes


class POSECSpec(ProbingSpec, MixtureSpec):
    """The spec of a `POSECController`. `regression_features` are the observation elements that the regression uses."""

    kind: str = "posec"
    regression_features: tuple[int, ...]


class CalibrationSequence(eqx.Module):
    """A fixed sequence of actions, in the networks' units."""

    actions: Float[Array, "candidates length actions"]
    discrete: bool = eqx.field(static=True)
    input_layout: FeatureLayout = eqx.field(static=True)

    def __call__(self, features: Float[Array, "n features"]) -> Distribution:
        candidate_count, length, _ = self.actions.shape
        step_count = self.input_layout.select_part(features, "step_count").reshape(candidate_count, -1, 1)
        is_current = step_count == np.arange(length, dtype=np.float32)[None, None]
        action = jnp.matmul(is_current.astype(float), self.actions, precision="highest")
        return make_deterministic_distribution(merge_leading_axes(action), self.discrete)


class WeightRegression(eqx.Module):
    """Maps the observations after each action to weights that are non-negative and sum to 1.

    Attributes:
        columns: The columns of a trajectory's observations that are its features.
    """

    mean: Float[Array, "candidates 1 features"]
    std: Float[Array, "candidates 1 features"]
    coefficients: Float[Array, "candidates features policies"]
    intercept: Float[Array, "candidates 1 policies"]
    columns: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, trajectory: Trajectory) -> Float[Array, "n policies"]:
        features = trajectory.observations[:, np.array(self.columns)].reshape(len(self.mean), -1, len(self.columns))
        normalized = jnp.clip((features - self.mean) / self.std, -MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)
        weights = jnp.maximum(merge_leading_axes(normalized @ self.coefficients + self.intercept), 1e-12)
        return weights / weights.sum(axis=1, keepdims=True)


class POSECController(ProbingController):
    """The controller of `posec`. Its embedding is the mixture weights."""

    spec_type: ClassVar[type[AgentSpec]] = POSECSpec
    spec: POSECSpec = eqx.field(static=True)
    probe: CalibrationSequence
    encoder: WeightRegression
    policy: Policy
    search_result: WeightSearchResult

    @classmethod
    def create(
        cls,
        spec: POSECSpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        length = spec.probe.length
        all_columns = np.arange((length + 1) * spec.input_size).reshape(length + 1, spec.input_size)
        columns = tuple(all_columns[1:, spec.regression_features].ravel().tolist())
        encoder = WeightRegression(
            mean=create_zeros(1, 1, len(columns)),
            std=jax.device_put(np.ones((1, 1, len(columns)), np.float32)),
            coefficients=create_zeros(1, len(columns), spec.policy_count),
            intercept=create_zeros(1, 1, spec.policy_count),
            columns=columns,
        )
        is_discrete = isinstance(spec.actions, DiscreteActionSpace)
        probe = CalibrationSequence(create_zeros(1, length, spec.actions.size), is_discrete, get_probe_layout(spec))
        return cls(
            spec=spec,
            probe=probe,
            encoder=encoder,
            policy=create_mixture_policy(spec, rng, log_std),
            search_result=WeightSearchResult.create(spec),
        )

    @property
    def feature_layout(self) -> FeatureLayout:
        return FeatureLayout.create(observation=self.spec.input_size)

    def get_features(self, state: ProbingState) -> Array:
        return state.observation

    def get_policy_state(self, state: ProbingState) -> Array:
        return state.embedding


CONTROLLER_TYPES = (MixtureController, POSECController)

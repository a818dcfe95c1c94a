"""Base policies, each trained on one task, and their weighted mixture."""

from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.agents.controller import EncoderFactory
from feeler.agents.feedforward import StatelessController
from feeler.agents.spec import AgentSpec
from feeler.core.parameter_space import Parameter
from feeler.networks.actor import AbstractActor, Actor, Policy, PolicyState
from feeler.networks.distributions import Categorical, Distribution, Gaussian
from feeler.networks.mlp import create_zeros
from feeler.networks.normalizer import RunningNormalizer
from feeler.utils.pytree import merge_leading_axes


class MixtureSpec(AgentSpec):
    """The spec of a `MixtureController`.

    Attributes:
        policy_count: The number of base policies.
        task_count: The number of tasks whose weights are searched.
        parameters: The space that those tasks are sampled from.
    """

    kind: str = "mixture"
    policy_count: int
    task_count: int
    parameters: tuple[Parameter, ...]

    @property
    def context_kind(self) -> Literal["mixture_weights"]:
        return "mixture_weights"

    @property
    def actor_count(self) -> int:
        return self.policy_count


class ActorEnsemble(AbstractActor):
    """The base policies during training. A batch has an equal block of rows for each.

    Attributes:
        members: An actor whose arrays have a leading axis of policies.
    """

    members: Actor

    def __len__(self) -> int:
        return len(self.members.network.biases[0])

    def __call__(self, features: Float[Array, "batch features"], state: PolicyState = None) -> Distribution:
        blocks = features.reshape(len(self), -1, features.shape[1])
        return jax.tree.map(merge_leading_axes, jax.vmap(Actor.__call__)(self.members, blocks))

    def get_minibatch_blocks(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), len(self), -1).swapaxes(0, 1).reshape(len(self), -1)

    def zero_input_weights(self, mask: Bool[Array, " features"]) -> Self:
        return replace(self, members=self.members.zero_input_weights(mask))


class MixtureActor(AbstractActor):
    """The weighted mean of the members' actions or, for discrete ones, probabilities. The state is the weights.

    Attributes:
        members: An actor whose arrays have a leading axis of policies.
        log_weight_offset: Added to the log of each weight. Only refinement changes it from zero.
    """

    members: Actor
    log_weight_offset: Float[Array, " policies"]

    def __call__(self, features: Float[Array, "n features"], state: PolicyState = None) -> Distribution:
        assert state is not None
        weights = state * jnp.exp(self.log_weight_offset)[None]
        weights /= jnp.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
        # One policy at a time, so that the activations stay in the processor's cache.
        outputs = jax.lax.map(lambda member: member.network(features), self.members)
        if self.members.log_std is None:
            # In logs, so that TRPO's second derivatives stay finite where a weight or a probability is zero.
            log_weights = jnp.log(jnp.maximum(weights, 1e-12)).T[:, :, None]
            return Categorical(jax.nn.logsumexp(log_weights + jax.nn.log_softmax(outputs), axis=0))
        return Gaussian((weights.T[:, :, None] * outputs).sum(axis=0), weights @ self.members.log_std)

    def zero_input_weights(self, mask: Bool[Array, " features"]) -> Self:
        return replace(self, members=self.members.zero_input_weights(mask))


class WeightSearchResult(NamedTuple):
    """Training tasks, and the best weights found for each."""

    tasks: Float[Array | np.ndarray, "tasks parameters"]
    weights: Float[Array | np.ndarray, "tasks policies"]

    @classmethod
    def create(cls, spec: MixtureSpec) -> WeightSearchResult:
        """Return zeros of the sizes in `spec`."""
        tasks = create_zeros(spec.task_count, len(spec.parameters))
        return cls(tasks, create_zeros(spec.task_count, spec.policy_count))


def create_members(spec: MixtureSpec, rng: np.random.Generator, log_std: float) -> Actor:
    """Return `spec.policy_count` untrained actors with the initial `log_std`, stacked along a leading axis."""
    actors = [
        Actor.create(spec.input_size, spec.actions, spec.hidden, spec.activation, log_std, rng)
        for _ in range(spec.policy_count)
    ]
    return jax.tree.map(lambda *arrays: jax.device_put(np.stack(arrays)), *actors)


def create_mixture_policy(spec: MixtureSpec, rng: np.random.Generator, log_std: float) -> Policy:
    """Return an untrained policy with a `MixtureActor`, from the arguments of `create_members`."""
    actor = MixtureActor(create_members(spec, rng, log_std), create_zeros(spec.policy_count))
    return Policy(RunningNormalizer.create(spec.input_size), actor)


class MixtureController(StatelessController):
    """Base policies under fixed weights: POSEC before it has learned to calibrate.

    Attributes:
        search_result: The weights found so far.
        weights: One row; or during a search, one for each equal block of a batch.
    """

    spec_type: ClassVar[type[AgentSpec]] = MixtureSpec
    spec: MixtureSpec = eqx.field(static=True)
    policy: Policy
    search_result: WeightSearchResult
    weights: Float[Array, "candidates policies"]

    @classmethod
    def create(
        cls,
        spec: MixtureSpec,
        rng: np.random.Generator,
        log_std: float = 0.0,
        encoder_factory: EncoderFactory | None = None,
    ) -> Self:
        weights = jax.device_put(np.full((1, spec.policy_count), 1 / spec.policy_count, np.float32))
        return cls(spec, create_mixture_policy(spec, rng, log_std), WeightSearchResult.create(spec), weights)

    def get_policy_state(self, state: Array) -> Array:
        return self.weights.repeat(state.shape[0] // len(self.weights), axis=0)

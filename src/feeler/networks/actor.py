"""Policies, and the interface of the trainable networks inside them."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.core.spaces import ActionSpace, DiscreteActionSpace
from feeler.networks.distributions import Categorical, Distribution, Gaussian
from feeler.networks.mlp import MLP
from feeler.networks.normalizer import RunningNormalizer

type PolicyState = Float[Array, "batch state"] | None
"""What an actor takes besides the features, without normalization: a recurrent state, or mixture weights."""


class AbstractActor(eqx.Module):
    """The part of a policy that gradients update.

    Attributes:
        is_recurrent: Whether a minibatch must consist of whole sequences.
    """

    is_recurrent: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, features: Float[Array, "batch features"], state: PolicyState = None) -> Distribution:
        """Return the action distribution for normalized `features` and `state`."""

    @abc.abstractmethod
    def zero_input_weights(self, mask: Bool[Array, " features"]) -> Self:
        """Return a copy whose weights on the features in `mask` are zero.

        The weights of a constant feature keep their random initial values. They would change the actions abruptly
        once the feature varies and its normalized value is no longer 0.
        """

    def compute_penalty(self, distribution: Distribution) -> Float[Array, " batch"] | float:
        """Return what an algorithm adds to its loss for each row of this actor's `distribution`."""
        return 0.0

    def get_minibatch_blocks(self, rows: np.ndarray) -> np.ndarray:
        """Arrange the row indices of a rollout, of shape (steps, environments), into blocks.

        Returns:
            Shape (blocks, columns). A minibatch consists of a random subset of the columns, in every block.
        """
        return rows.reshape(1, -1)

    def evaluate_minibatch(
        self, features: Float[Array, "batch features"], state: PolicyState, rollout_steps: int
    ) -> Distribution:
        """Return the action distribution for a minibatch that was drawn from `get_minibatch_blocks`."""
        return self(features, state)


class Actor(AbstractActor):
    """An MLP that outputs logits, or the mean of a Gaussian with a state-independent `log_std`."""

    network: MLP
    log_std: Float[Array, " actions"] | None

    @classmethod
    def create(
        cls,
        feature_count: int,
        actions: ActionSpace,
        hidden: Sequence[int],
        activation: str,
        log_std: float,
        rng: np.random.Generator,
    ) -> Actor:
        """Create an untrained actor.

        Args:
            feature_count: The size of the input.
            actions: The action space.
            hidden: The widths of the hidden layers.
            activation: The name of the activation function in `jax.nn`.
            log_std: The initial log standard deviation of continuous actions.
            rng: Initializes the weights.
        """
        network = MLP([feature_count, *hidden, actions.size], activation, rng, last_gain=0.01)
        if isinstance(actions, DiscreteActionSpace):
            return cls(network, None)
        return cls(network, jax.device_put(np.full(actions.size, log_std, np.float32)))

    def __call__(self, features: Float[Array, "batch features"], state: PolicyState = None) -> Distribution:
        output = self.network(features)
        if self.log_std is None:
            return Categorical(output)
        return Gaussian(output, jnp.broadcast_to(self.log_std[None], output.shape))

    def zero_input_weights(self, mask: Bool[Array, " features"]) -> Self:
        return replace(self, network=self.network.zero_input_weights(mask))


class Policy(eqx.Module):
    """An actor behind a feature normalizer."""

    normalizer: RunningNormalizer
    actor: AbstractActor

    @classmethod
    def create(
        cls,
        feature_count: int,
        actions: ActionSpace,
        hidden: Sequence[int],
        activation: str,
        log_std: float,
        rng: np.random.Generator,
    ) -> Policy:
        """Create an untrained policy, from the arguments of `Actor.create`."""
        actor = Actor.create(feature_count, actions, hidden, activation, log_std, rng)
        return cls(RunningNormalizer.create(feature_count), actor)

    def __call__(self, features: Float[Array, "batch features"], state: PolicyState = None) -> Distribution:
        return self.actor(self.normalizer(features), state)


def map_log_std[Tree](function: Callable[..., Array], tree: Tree, *others: Tree) -> Tree:
    """Return `tree` with each continuous `Actor`'s `log_std` replaced by `function` of it and those in `others`."""

    def update_node(node: object, *other_nodes: Actor) -> object:
        if not isinstance(node, Actor) or node.log_std is None:
            return node
        return replace(node, log_std=function(node.log_std, *(other.log_std for other in other_nodes)))

    return jax.tree.map(update_node, tree, *others, is_leaf=lambda node: isinstance(node, Actor))


def clip_log_std[Tree](tree: Tree, minimum: float = -math.inf, maximum: float = math.inf) -> Tree:
    """Return `tree` with the `log_std` of every actor in it clipped to `minimum` and `maximum`."""
    return map_log_std(lambda log_std: log_std.clip(minimum, maximum), tree)

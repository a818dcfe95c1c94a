"""The value function. It is given the true task, and is not part of the agent."""

from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.networks.mlp import MLP
from feeler.networks.normalizer import RunningNormalizer
from feeler.utils.jit import has_accelerator
from feeler.utils.pytree import BLOCK_SIZE, map_in_blocks

RETURN_STATISTICS_DECAY = 0.95
"""The decay of the return statistics in each update, since returns change as the policy improves."""


class Critic(eqx.Module):
    """`network` maps the policy's normalized features and the critic observation to a standardized return."""

    network: MLP
    observation_normalizer: RunningNormalizer
    return_normalizer: RunningNormalizer

    @classmethod
    def create(
        cls, feature_count: int, observation_size: int, hidden: Sequence[int], activation: str, rng: np.random.Generator
    ) -> Critic:
        """Create an untrained critic of `feature_count` policy features and `observation_size` inputs of its own."""
        network = MLP([feature_count + observation_size, *hidden, 1], activation, rng, last_gain=0.1)
        return cls(network, RunningNormalizer.create(observation_size), RunningNormalizer.create(1))

    def build_inputs(self, features: Float[Array, "batch features"], observation: Float[Array, "batch size"]) -> Array:
        """Return the network's input for normalized `features` and a raw critic `observation`."""
        return jnp.concatenate([features, self.observation_normalizer(observation)], axis=1)

    def __call__(self, inputs: Float[Array, "batch inputs"]) -> Float[Array, " batch"]:
        """Return the values. They are 0 before the first update, when the scale of the rewards is unknown."""
        normalizer = self.return_normalizer
        value = map_in_blocks(self.network, inputs)[:, 0] * normalizer.std[0] + normalizer.mean[0]
        return jnp.where(normalizer.count > 0, value, 0)

    def compute_value_pairs(self, inputs: Array, next_inputs: Array, env_count: int) -> tuple[Array, Array]:
        """Return the values of `inputs` and of `next_inputs`, which have `env_count` rows for each step.

        Most rows of `next_inputs` equal the `inputs` of the next step. A CPU evaluates only the others.
        """
        value = self(inputs)
        if has_accelerator():
            return value, self(next_inputs)
        row_count = len(inputs)
        is_different = (next_inputs != jnp.roll(inputs, -env_count, axis=0)).any(axis=1)
        (different_rows,) = jnp.nonzero(is_different, size=row_count)
        block_size = min(row_count, BLOCK_SIZE)

        def evaluate_block(index: Array, next_value: Array) -> Array:
            rows = jax.lax.dynamic_slice_in_dim(different_rows, index * block_size, block_size)
            return next_value.at[rows].set(self(next_inputs[rows]))

        block_count = -(-is_different.sum() // block_size)
        return value, jax.lax.fori_loop(0, block_count, evaluate_block, jnp.roll(value, -env_count))

    def normalize_returns(self, returns: Float[Array, " batch"]) -> Float[Array, " batch"]:
        """Return `returns` in the network's units."""
        return (returns - self.return_normalizer.mean[0]) / self.return_normalizer.std[0]

    def update_return_statistics(self, returns: Float[Array, " batch"], weight: Float[Array, " batch"]) -> Critic:
        """Merge `returns` with `weight` into the statistics. Predictions shift with them, in the right direction."""
        normalizer = self.return_normalizer.merge_batch(returns[:, None], weight, RETURN_STATISTICS_DECAY)
        return replace(self, return_normalizer=normalizer)

"""A rollout as the actor's loss takes it, and its division into minibatches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from feeler.algorithms.config import LearnerConfig
from feeler.networks.actor import AbstractActor, PolicyState
from feeler.networks.distributions import Distribution

MAX_LOG_RATIO = 20


class RolloutBatch(NamedTuple):
    """One row for each step. `features` are normalized, and `weight` is 1 for a step that is learned from, else 0."""

    features: Array
    policy_state: PolicyState
    sample: Array
    log_prob: Array
    advantage: Array
    weight: Array

    def get_distribution(self, actor: AbstractActor, rollout_steps: int) -> Distribution:
        """Return the distribution of `actor` on these rows, which must be a minibatch that was sampled for it."""
        return actor.evaluate_minibatch(self.features, self.policy_state, rollout_steps)

    def compute_log_ratio(self, distribution: Distribution) -> Float[Array, " batch"]:
        """Return the log of each sample's probability under `distribution` over that during the rollout."""
        log_ratio = self.weight * (distribution.log_prob(self.sample) - self.log_prob)
        return jnp.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)


def sample_minibatch_indices(learner: LearnerConfig, blocks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle a rollout into minibatches. On a CPU, NumPy does that many times faster than JAX.

    Args:
        learner: Gives the minibatch size and the number of epochs.
        blocks: The row indices, as `AbstractActor.get_minibatch_blocks` arranges them.
        rng: Shuffles the columns of `blocks`.

    Returns:
        The row indices of each minibatch, epoch after epoch.
    """
    block_count, column_count = blocks.shape
    minibatch_columns = min(column_count, max(1, learner.minibatch // block_count))
    used_count = column_count - column_count % minibatch_columns
    columns = np.concatenate([rng.permutation(column_count)[:used_count] for _ in range(learner.epochs)])
    minibatches = blocks[:, columns.reshape(-1, minibatch_columns)].swapaxes(0, 1)
    return minibatches.reshape(-1, block_count * minibatch_columns)


def gather_rows[Tree](tree: Tree, rows: Int[Array, " minibatch"]) -> Tree:
    """Return the `rows` of every array in `tree`. They must be in bounds, which is not checked."""
    return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), tree)


def compute_masked_mean(values: Float[Array, " batch"], weight: Float[Array, " batch"]) -> Float[Array, ""]:
    """Return the mean of `values` weighted by `weight`, or 0 if all weights are 0."""
    return (values * weight).sum() / jnp.maximum(weight.sum(), 1)

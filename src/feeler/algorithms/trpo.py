"""Trust region policy optimization (Schulman et al. 2015)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float
from pydantic import Field

from feeler.algorithms.batch import RolloutBatch, gather_rows
from feeler.algorithms.config import KLTargetConfig
from feeler.algorithms.on_policy import MinibatchIndices, OnPolicyAlgorithm, PreparedBatch
from feeler.algorithms.optimizer import TrainState
from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Int, Number
from feeler.networks.actor import AbstractActor
from feeler.networks.distributions import Distribution

MAX_BACKTRACKS = 10
BACKTRACK_FACTOR = 0.7
MIN_FISHER_SAMPLES = 2048
"""The Fisher matrix is estimated on about this many samples, or on a fifth of them if that is more."""
SURROGATE, KL, ENTROPY = range(3)
"""The indices in the vector of objectives."""

type Weights = Float[Array, " weights"]
type Objectives = Float[Array, " 3"]


class TRPOConfig(KLTargetConfig):
    """The settings that TRPO reads."""

    cg_steps: Int = Field(10, ge=1, le=1000, description="TRPO's conjugate-gradient iterations")
    damping: Number = Field(0.1, gt=0, le=1e3, description="Added to the diagonal of TRPO's Fisher matrix")


class _Minibatch(NamedTuple):
    rows: RolloutBatch
    old_distribution: Distribution


@dataclass(frozen=True)
class TRPO(OnPolicyAlgorithm):
    """One step along the natural gradient for each rollout, with a backtracking line search."""

    config_type: ClassVar[type[ConfigGroup]] = TRPOConfig
    limits_kl: ClassVar[bool] = True
    config: TRPOConfig

    def update_actor(
        self, batch: PreparedBatch, minibatches: MinibatchIndices, learning_rate_scale: Array
    ) -> TrainState:
        first_epoch = minibatches[: len(minibatches) // self.learner.epochs]
        max_kl = learning_rate_scale * batch.is_normalized * self.config.max_kl
        actor, metrics = self.take_natural_step(batch.policy.actor, batch.actor_batch, first_epoch, max_kl)
        return TrainState(actor, batch.state.actor_optimizer_state, metrics)

    def take_natural_step(
        self, actor: AbstractActor, batch: RolloutBatch, indices: MinibatchIndices, max_kl: Array
    ) -> tuple[AbstractActor, dict[str, Array]]:
        """Take the longest step that raises the surrogate objective within `max_kl`, or no step if none does.

        Args:
            actor: The actor that collected `batch`.
            batch: The rollout.
            indices: Minibatches that contain each row once.
            max_kl: The limit on the mean KL divergence.

        Returns:
            The updated actor, and its metrics.
        """
        start, unflatten = ravel_pytree(actor)

        def get_distribution(weights: Weights, rows: RolloutBatch) -> Distribution:
            return rows.get_distribution(unflatten(weights), self.learner.rollout_steps)

        def sum_objectives(weights: Weights, minibatch: _Minibatch) -> Objectives:
            rows = minibatch.rows
            distribution = get_distribution(weights, rows)
            surrogate = jnp.exp(rows.compute_log_ratio(distribution)) * rows.advantage
            surrogate += self.learner.entropy * distribution.entropy() - actor.compute_penalty(distribution)
            kl = minibatch.old_distribution.kl_divergence(distribution)
            return jnp.stack([surrogate, kl, distribution.entropy()]) @ rows.weight

        rows = jax.vmap(lambda row_indices: gather_rows(batch, row_indices))(indices)
        minibatches = _Minibatch(rows, jax.lax.map(lambda part: get_distribution(start, part), rows))
        fisher_count = max(1, len(indices) // 5, MIN_FISHER_SAMPLES // indices.shape[1])
        fisher_minibatches = jax.tree.map(lambda part: part[:fisher_count], minibatches)

        def multiply_fisher(vector: Weights) -> Weights:
            def sum_product(minibatch: _Minibatch) -> Weights:
                kl_gradient = jax.grad(lambda weights: sum_objectives(weights, minibatch)[KL])
                return jax.jvp(kl_gradient, (start,), (vector,))[1]

            return _average_over_samples(sum_product, fisher_minibatches) + self.config.damping * vector

        def evaluate_objectives(weights: Weights) -> Objectives:
            return _average_over_samples(lambda minibatch: sum_objectives(weights, minibatch), minibatches)

        sum_gradient = jax.grad(lambda weights, minibatch: sum_objectives(weights, minibatch)[SURROGATE])
        gradient = _average_over_samples(lambda minibatch: sum_gradient(start, minibatch), minibatches)
        direction, _ = jax.scipy.sparse.linalg.cg(multiply_fisher, gradient, maxiter=self.config.cg_steps)
        # F d = g in the searched subspace, so the KL divergence of a step t d is about t^2 d.g / 2.
        full_step = direction * jnp.sqrt(2 * max_kl / jnp.maximum(direction @ gradient, 1e-30))
        weights, objectives = _search_line(evaluate_objectives, start, full_step, max_kl)
        return unflatten(weights), {"kl": objectives[KL], "entropy": objectives[ENTROPY]}


def _search_line(
    evaluate_objectives: Callable[[Weights], Objectives], start: Weights, full_step: Weights, max_kl: Array
) -> tuple[Weights, Objectives]:
    initial = evaluate_objectives(start)

    def is_acceptable(objectives: Objectives) -> Bool[Array, ""]:
        return (objectives[SURROGATE] > initial[SURROGATE]) & (objectives[KL] <= max_kl)

    def should_continue(search: tuple[Array, Objectives]) -> Bool[Array, ""]:
        attempt_count, objectives = search
        return (attempt_count < MAX_BACKTRACKS) & ~is_acceptable(objectives)

    def try_next_step(search: tuple[Array, Objectives]) -> tuple[Array, Objectives]:
        attempt_count, _ = search
        return attempt_count + 1, evaluate_objectives(start + BACKTRACK_FACTOR**attempt_count * full_step)

    attempt_count, objectives = jax.lax.while_loop(should_continue, try_next_step, (jnp.zeros(()), initial))
    is_accepted = is_acceptable(objectives) & (max_kl > 0)
    weights = jnp.where(is_accepted, start + BACKTRACK_FACTOR ** (attempt_count - 1) * full_step, start)
    return weights, jnp.where(is_accepted, objectives, initial)


def _average_over_samples(sum_minibatch: Callable[[_Minibatch], Array], minibatches: _Minibatch) -> Array:
    """Return the mean over samples, given each minibatch's sum. One minibatch at a time stays in the CPU's cache."""
    return jax.lax.map(sum_minibatch, minibatches).sum(axis=0) / jnp.maximum(minibatches.rows.weight.sum(), 1)

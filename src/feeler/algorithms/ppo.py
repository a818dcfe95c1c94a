"""Proximal policy optimization (Schulman et al. 2017), for continuous and discrete actions."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array
from pydantic import Field

from feeler.algorithms.batch import RolloutBatch, compute_masked_mean, gather_rows
from feeler.algorithms.on_policy import MinibatchIndices, OnPolicyAlgorithm, PreparedBatch
from feeler.algorithms.optimizer import TrainState, run_gradient_steps
from feeler.core.config_group import ConfigGroup
from feeler.core.field_types import Rate
from feeler.networks.actor import AbstractActor


class PPOConfig(ConfigGroup):
    """The settings that only PPO reads."""

    prefix: ClassVar[str] = "learner"

    clip: Rate = Field(0.2, description="PPO's limit on the probability ratio")


@dataclass(frozen=True)
class PPO(OnPolicyAlgorithm):
    """Adam steps on the clipped surrogate objective."""

    config_type: ClassVar[type[ConfigGroup]] = PPOConfig
    config: PPOConfig

    def compute_loss(self, actor: AbstractActor, minibatch: RolloutBatch) -> tuple[Array, dict[str, Array]]:
        """Return -min(r A, clip(r, 1 - e, 1 + e) A) - entropy bonus, where r is the probability ratio; and metrics."""
        distribution = minibatch.get_distribution(actor, self.learner.rollout_steps)
        log_ratio = minibatch.compute_log_ratio(distribution)
        ratio = jnp.exp(log_ratio)
        entropy = distribution.entropy()
        clipped_ratio = jnp.clip(ratio, 1 - self.config.clip, 1 + self.config.clip)
        surrogate = jnp.minimum(ratio * minibatch.advantage, clipped_ratio * minibatch.advantage)
        surrogate -= actor.compute_penalty(distribution)
        objective = compute_masked_mean(surrogate + self.learner.entropy * entropy, minibatch.weight)
        kl = compute_masked_mean(ratio - 1 - log_ratio, minibatch.weight)
        return -objective, {"kl": kl, "entropy": compute_masked_mean(entropy, minibatch.weight)}

    def update_actor(
        self, batch: PreparedBatch, minibatches: MinibatchIndices, learning_rate_scale: Array
    ) -> TrainState:
        return run_gradient_steps(
            lambda actor, index: self.compute_loss(actor, gather_rows(batch.actor_batch, minibatches[index])),
            TrainState(batch.policy.actor, batch.state.actor_optimizer_state),
            learning_rate_scale * batch.learning_rate,
            batch.is_normalized * len(minibatches),
            self.learner.max_grad_norm,
        )

"""REINFORCE (Williams 1992), written outside the package against the `Algorithm` interface only."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from feeler.algorithms.base import Algorithm, UpdateResult
from feeler.algorithms.batch import compute_masked_mean
from feeler.algorithms.gae import compute_gae
from feeler.core.config_group import ConfigGroup
from feeler.utils.jit import jit_static
from feeler.utils.pytree import merge_leading_axes


class ReinforceConfig(ConfigGroup):
    prefix: ClassVar[str] = "learner"

    baseline_decay: float = Field(0.9, ge=0, le=1, description="Decay of the moving average of returns")


class ReinforceState(NamedTuple):
    baseline: np.ndarray


@dataclass(frozen=True)
class Reinforce(Algorithm):
    """One step of plain gradient ascent for each rollout, with a moving average of the returns as the baseline."""

    config_type: ClassVar = ReinforceConfig

    def resolve_batch_sizes(self, phase, budget, override_names, actor_count=1):
        return {} if "learner.envs" in override_names else {"learner.envs": self.compute_env_count(budget)}

    def estimate_memory(self, transition_size):
        return {"learner.envs": 4 * transition_size * self.learner.envs * self.learner.rollout_steps}

    def init_state(self, policy, critic_observation_size, rng):
        return ReinforceState(np.zeros((), np.float32))

    def sample_minibatches(self, actor, step_count, env_count, rng):
        return None

    def prepare_batch(self, policy, state, transitions, progress):
        zeros = jnp.zeros_like(transitions.reward)
        done = transitions.done
        returns = compute_gae(transitions.reward, zeros, zeros, done, done, self.learner.discount, 1.0)
        return policy, state, jax.tree.map(merge_leading_axes, transitions), returns.ravel()

    def update(self, batch, minibatches, learning_rate_scale=1.0):
        return _ascend_gradient(self, batch, np.float32(learning_rate_scale))


@jit_static
def _ascend_gradient(algorithm, batch, learning_rate_scale):
    policy, state, rows, returns = batch

    def compute_objective(actor):
        log_prob = replace(policy, actor=actor)(rows.features, rows.policy_state).log_prob(rows.sample)
        return compute_masked_mean(log_prob * (returns - state.baseline), rows.loss_mask)

    step_size = learning_rate_scale * algorithm.learner.learning_rate
    gradient = jax.grad(compute_objective)(policy.actor)
    actor = jax.tree.map(lambda weights, direction: weights + step_size * direction, policy.actor, gradient)
    decay = algorithm.config.baseline_decay
    baseline = decay * state.baseline + (1 - decay) * compute_masked_mean(returns, rows.loss_mask)
    return UpdateResult(replace(policy, actor=actor), ReinforceState(baseline), {"baseline": baseline})

"""The reward that trains `adapt`'s policy to probe."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from feeler.methods.adapt.controller import AdaptController
from feeler.networks.normalizer import RunningNormalizer
from feeler.rollout.transition import Transition

MAX_NLL = 4.0


def compute_probe_rewards(
    controller: AdaptController,
    transitions: Transition,
    is_probing: Bool[Array, "time n"],
    true_parameters: Float[Array, "time n varying"],
    task_weight: float,
) -> Transition:
    """Reward each probe step with the gain in the log likelihood of the true task, less a baseline.

    The baseline is the mean reward at that step of the probe. A probe that ends early also loses the means of the
    remaining steps.

    Args:
        controller: The controller that produced `transitions`.
        transitions: A rollout.
        is_probing: The steps that belong to a probe.
        true_parameters: The task at each step, scaled to [-1, 1].
        task_weight: The weight of the standardized task reward, which is added.

    Returns:
        `transitions` with those rewards, and with `skip_baseline` set on them.
    """

    def compute_nll(features: Array) -> Array:
        return jnp.minimum(controller.get_posterior(features).compute_nll(true_parameters), MAX_NLL).sum(axis=2)

    information_gain = compute_nll(transitions.features) - compute_nll(transitions.next_features)
    length = controller.spec.probe_step_count
    weight = (is_probing & transitions.loss_mask).astype(float)
    task_reward = transitions.reward.reshape(-1, 1)
    normalizer = RunningNormalizer.create(1).update(task_reward, weight.ravel())
    task_reward = normalizer(task_reward).reshape(weight.shape) / length**0.5
    reward = information_gain / max(controller.spec.varying_count, 1) ** 0.5 + task_weight * task_reward

    step = controller.get_probe_step(transitions.features).round().astype(int).clip(0, length - 1)
    reward_sums = jax.ops.segment_sum((weight * reward).ravel(), step.ravel(), length)
    weight_sums = jax.ops.segment_sum(weight.ravel(), step.ravel(), length)
    baseline = reward_sums / jnp.maximum(weight_sums, 1)
    reward -= baseline[step] + transitions.done * (baseline.sum() - baseline.cumsum())[step]
    return transitions._replace(reward=jnp.where(is_probing, reward, transitions.reward), skip_baseline=is_probing)

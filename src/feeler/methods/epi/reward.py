"""The probe's reward: the information gain, plus a fraction of the task's reward."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from feeler.agents.encoder import Encoder
from feeler.agents.probing_controller import Trajectory
from feeler.methods.epi.predictors import Predictors, compute_information_gain
from feeler.methods.epi.transitions import PredictorData
from feeler.networks.normalizer import MAX_NORMALIZED_VALUE, RunningNormalizer
from feeler.rollout.transition import Transition
from feeler.utils.jit import jit_static

REWARD_PART_COUNT = 2
TASK_REWARD, GAIN = range(REWARD_PART_COUNT)
"""The columns of the reward normalizer."""
NORMALIZER_DECAY = 0.98


class ProbeRewards(NamedTuple):
    """The probes as episodes with the probe's reward, the updated reward normalizer, and metrics."""

    transitions: Transition
    normalizer: RunningNormalizer
    metrics: dict[str, Array]


@jit_static
def compute_probe_rewards(
    task_weight: float,
    predictors: Predictors,
    encoder: Encoder,
    normalizer: RunningNormalizer,
    trajectories: Trajectory,
    held_out: PredictorData,
    transitions: Transition,
) -> ProbeRewards:
    """Apply `compute_information_gain` and then `combine_probe_rewards`, which describe the arguments."""
    gain, metrics = compute_information_gain(predictors, encoder, trajectories, held_out)
    transitions, normalizer = combine_probe_rewards(transitions, gain.ravel(), normalizer, task_weight)
    return ProbeRewards(transitions, normalizer, metrics | {"gain": gain.mean()})


def combine_probe_rewards(
    transitions: Transition, gain: Float[Array, " n"], normalizer: RunningNormalizer, task_weight: float
) -> tuple[Transition, RunningNormalizer]:
    """Reward each step with the task's reward, and the last with the gain unless the episode terminated.

    Each part is divided by its running standard deviation over probes. Neither is centered, since an offset would
    reward or penalize ending early.

    Args:
        transitions: One probe in each column, with the task's reward. `loss_mask` marks the probe's steps.
        gain: The information gain of each probe.
        normalizer: The statistics of a probe's total task reward and gain.
        task_weight: The factor on the scaled task reward.

    Returns:
        `transitions` with that reward, each probe ending an episode; and the updated `normalizer`.
    """
    is_probing: Bool[Array, "length n"] = transitions.loss_mask
    is_last = is_probing & ~jnp.concatenate([is_probing[1:], jnp.zeros_like(is_probing[:1])])
    task_reward = jnp.where(is_probing, transitions.reward, 0)
    gain = jnp.where((is_probing & transitions.terminated).any(axis=0), 0, gain)
    totals = jnp.stack([task_reward.sum(axis=0), gain], axis=1)
    normalizer = normalizer.update(totals, is_probing[0].astype(float), decay=NORMALIZER_DECAY)
    # A constant part, such as a survival bonus, is scaled by its magnitude.
    scale = jnp.maximum(normalizer.std, 0.1 * jnp.abs(normalizer.mean))
    # `normalizer` excludes outliers, so a probe's total beyond `limit` is scaled down to it.
    limit = (jnp.abs(normalizer.mean) + MAX_NORMALIZED_VALUE * scale)[None]
    divisor = scale[None] * jnp.maximum(jnp.abs(totals) / limit, 1)
    reward = task_weight * task_reward / divisor[None, :, TASK_REWARD]
    reward += jnp.where(is_last, (gain / divisor[:, GAIN])[None], 0)
    return transitions._replace(reward=reward, terminated=is_last, done=is_last), normalizer

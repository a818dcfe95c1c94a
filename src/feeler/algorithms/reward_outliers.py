"""Rewards that result from a diverging simulation or a glitch, as distinct from rare bonuses and penalties."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from feeler.algorithms.gae import compute_gae
from feeler.networks.normalizer import RunningNormalizer
from feeler.networks.outliers import InlierRange, estimate_inlier_range
from feeler.rollout.transition import Transition

MIN_RADIUS_RETURN_SIGMAS = 3.0
"""A reward within this many standard deviations of the return is never an outlier."""
MIN_INFLUENCE = 0.01
"""A step is contaminated if an outlier has at least this weight in its advantage."""
CONTAMINATED_CLIP = 3.0
"""The bound on the standardized advantage and value target of a contaminated step."""


class FilteredRewards(NamedTuple):
    reward: Float[Array, "time n"]
    outlier: Bool[Array, "time n"]
    contaminated: Bool[Array, "time n"]
    """The step's advantage depends on an outlier, so the step must not set any scale."""


def filter_rewards(
    transitions: Transition,
    outlier_observation: Bool[Array, "time n"],
    returns: RunningNormalizer,
    decay: Float[Array, ""],
) -> FilteredRewards:
    """Clip the outliers among the rewards, and find the steps whose advantages depend on them.

    Size alone does not distinguish a glitch from a crash penalty. A reward outside the inlier range is an outlier
    only if at least two of these hold: the next observation is an outlier; the previous step's was too; the reward
    is extreme; the step is not terminal.

    Args:
        transitions: A rollout.
        outlier_observation: True where the observation after the step has an outlier.
        returns: The running statistics of the returns.
        decay: The discount times GAE's lambda.

    Returns:
        The rewards and the masks. Rewards of steps that are not contaminated are unchanged.
    """
    reward = transitions.reward
    eligible = (
        transitions.loss_mask
        if transitions.skip_baseline is None
        else transitions.loss_mask & ~transitions.skip_baseline
    )
    center, radius = estimate_inlier_range(reward.reshape(-1, 1), (eligible & ~outlier_observation).ravel())
    min_radius = jnp.where(returns.count > 0, MIN_RADIUS_RETURN_SIGMAS * returns.std[0], 0)
    inliers = InlierRange(center, jnp.maximum(radius, min_radius))

    previous_outlier = jnp.pad((outlier_observation & ~transitions.done)[:-1], ((1, 0), (0, 0)))
    evidence = jnp.stack([outlier_observation, previous_outlier, inliers.is_extreme(reward), ~transitions.terminated])
    outlier = eligible & inliers.is_outlier(reward) & (evidence.sum(axis=0) >= 2)

    zeros = jnp.zeros_like(reward)
    influence = compute_gae(outlier.astype(reward.dtype), zeros, zeros, transitions.done, transitions.done, decay, 1.0)
    contaminated = transitions.loss_mask & (influence >= MIN_INFLUENCE)
    clipped = jnp.where(eligible & contaminated, inliers.clip_values(reward), reward)
    return FilteredRewards(clipped, outlier, contaminated)


def clip_contaminated(
    standardized: Float[Array, " batch"], contaminated: Bool[Array, " batch"]
) -> Float[Array, " batch"]:
    """Return `standardized`, clipped to `CONTAMINATED_CLIP` where `contaminated` is true."""
    return jnp.where(contaminated, standardized.clip(-CONTAMINATED_CLIP, CONTAMINATED_CLIP), standardized)

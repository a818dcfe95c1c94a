"""Exploration for a real machine, limited by how fast the deployed agent's actions change."""

import math
from typing import NamedTuple

import numpy as np

from feeler.core.spaces import ActionSpace, DiscreteActionSpace
from feeler.networks.distributions import sample_noise
from feeler.rollout.transition import Rollout

TARGET_RATE_RATIO = 1.7
"""The target for the action rate with exploration, as a multiple of the rate without."""
MIN_TARGET_RATE = 0.002
"""Lets an agent whose action is constant, or saturated, explore."""
NOISE_CORRELATION = 0.9
"""The correlation of continuous noise between consecutive steps."""
MIN_SCALE = 0.005
MAX_SCALE = 0.25
MIN_SCALE_FACTOR = 0.6
MAX_SCALE_FACTOR = 1.25


class Exploration(NamedTuple):
    """The state of the feedback loop that sets the amount of exploration.

    Attributes:
        baseline_change: The sum of the action changes that were measured without exploration.
        baseline_count: The number of changes in that sum.
        scale: For continuous actions, the noise's standard deviation as a fraction of half of the action range.
            For discrete actions, the probability that a step samples the policy instead of taking its mode.
    """

    baseline_change: float = 0.0
    baseline_count: int = 0
    scale: float = MIN_SCALE

    def update_baseline(self, actions: ActionSpace, rollout: Rollout) -> Exploration:
        """Return the state after `rollout`, which had no exploration."""
        changes = _compute_action_changes(actions, rollout)
        total = self.baseline_change + float(changes.sum())
        count = self.baseline_count + len(changes)
        # A sampled discrete action adds at most two switches. Feedback about doubles the effect of continuous noise.
        rate_per_scale = (
            2.0 if isinstance(actions, DiscreteActionSpace) else 4 * math.sqrt((1 - NOISE_CORRELATION) / math.pi)
        )
        scale = (TARGET_RATE_RATIO - 1) * total / max(count, 1) / rate_per_scale
        return Exploration(total, count, float(np.clip(scale, MIN_SCALE, MAX_SCALE)))

    def update_scale(self, actions: ActionSpace, rollout: Rollout) -> Exploration:
        """Return the state after `rollout`, which explored at `scale`."""
        changes = _compute_action_changes(actions, rollout)
        if len(changes) == 0:
            return self
        target_rate = max(TARGET_RATE_RATIO * self.baseline_change / max(self.baseline_count, 1), MIN_TARGET_RATE)
        factor = np.clip(target_rate / max(changes.mean(), 1e-12), MIN_SCALE_FACTOR, MAX_SCALE_FACTOR)
        return self._replace(scale=float(np.clip(self.scale * factor, MIN_SCALE, MAX_SCALE)))

    def sample_noise(self, actions: ActionSpace, rng: np.random.Generator, step_count: int) -> np.ndarray:
        """Return one row of noise for each step. A row of zeros selects the policy's mode.

        Continuous noise is a first-order autoregressive process with unit variance, which the policy scales.
        """
        noise = sample_noise(actions, rng, step_count)
        if isinstance(actions, DiscreteActionSpace):
            return noise * (rng.random((step_count, 1)) < self.scale)
        innovation_scale = math.sqrt(1 - NOISE_CORRELATION**2)
        for index in range(1, step_count):
            noise[index] = NOISE_CORRELATION * noise[index - 1] + innovation_scale * noise[index]
        return noise


def _compute_action_changes(actions: ActionSpace, rollout: Rollout) -> np.ndarray:
    """Return the size of each change between consecutive actions, without probes and the last step of each episode."""
    action = rollout.info.action[:, 0]
    if isinstance(actions, DiscreteActionSpace):
        changes = np.diff(action) != 0
    else:
        changes = np.abs(np.diff(actions.encode(action), axis=0)).mean(axis=1)
    is_included = (rollout.transitions.loss_mask & ~rollout.transitions.done)[:, 0]
    return changes[is_included[1:] & is_included[:-1]]

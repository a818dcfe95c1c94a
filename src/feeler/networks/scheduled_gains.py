"""The actor of a tracking controller: linear feedback whose gains a network schedules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.networks.actor import AbstractActor, Actor, PolicyState
from feeler.networks.distributions import Distribution, Gaussian
from feeler.networks.mlp import MLP

MAX_SCHEDULING_VALUE = 2.0
"""Beyond this many standard deviations the gains stay constant, so they are never extrapolated."""


class ScheduledGainActor(AbstractActor):
    """Its mean is `gains(schedule) @ deviations`, which is exactly zero where all deviations are.

    The features start with the schedule and end with the deviations. Only the critic reads those in between.

    Attributes:
        gains: Its network maps the schedule to the gains. It also holds the exploration noise.
        schedule_size: The number of scheduling features.
        deviation_size: The number of deviations. The normalizer must not center them.
        move_penalty: The weight of the mean's absolute value in the loss, against standardized advantages.
    """

    gains: Actor
    schedule_size: int = eqx.field(static=True)
    deviation_size: int = eqx.field(static=True)
    move_penalty: float = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        sizes: tuple[int, int, int],
        hidden: Sequence[int],
        activation: str,
        log_std: float,
        move_penalty: float,
        rng: np.random.Generator,
    ) -> Self:
        """Create an untrained actor, given the `sizes` of the schedule, the deviations and the action."""
        schedule_size, deviation_size, action_size = sizes
        network = MLP([schedule_size, *hidden, action_size * deviation_size], activation, rng, last_gain=0.01)
        gains = Actor(network, jax.device_put(np.full(action_size, log_std, np.float32)))
        return cls(gains, schedule_size, deviation_size, move_penalty)

    def __call__(self, features: Float[Array, "batch features"], state: PolicyState = None) -> Distribution:
        assert self.gains.log_std is not None
        schedule = features[:, : self.schedule_size].clip(-MAX_SCHEDULING_VALUE, MAX_SCHEDULING_VALUE)
        gains = self.gains.network(schedule).reshape(-1, len(self.gains.log_std), self.deviation_size)
        mean = (gains * features[:, None, -self.deviation_size :]).sum(axis=2)
        return Gaussian(mean, jnp.broadcast_to(self.gains.log_std[None], mean.shape))

    def compute_penalty(self, distribution: Distribution) -> Float[Array, " batch"]:
        return self.move_penalty * jnp.abs(distribution.mode()).sum(axis=1)

    def zero_input_weights(self, mask: Bool[Array, " features"]) -> Self:
        return replace(self, gains=self.gains.zero_input_weights(mask[: self.schedule_size]))

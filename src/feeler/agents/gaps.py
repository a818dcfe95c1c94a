"""Discontinuities that only a deployed agent encounters: missing observations, and resets during the probe."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float


class Gap(NamedTuple):
    """How one step relates to the steps before it.

    Attributes:
        is_missing: This step has no observation. The last valid one is passed in its place.
        missed_steps: The number of consecutive missing steps immediately before this one.
        is_imputed: The newest transitions include an imputed observation, so they are not evidence.
        continues_probe: An interruption of the probe, such as a reset, must not end it.
    """

    is_missing: Bool[Array, " n"]
    missed_steps: Float[Array, " n"]
    is_imputed: Bool[Array, " n"]
    continues_probe: Bool[Array, " n"]

    def interpolate(
        self, stored: Float[Array, "n steps*size"], ages: ArrayLike, observation: Float[Array, "n size"]
    ) -> Float[Array, "n steps*size"]:
        """Replace the repeated observations of a gap that has just ended by a linear interpolation.

        Args:
            stored: Concatenated observations.
            ages: For each column of `stored`, its age in steps: 0 for the newest, negative if it is unused.
            observation: The first valid observation after the gap.

        Returns:
            `stored`, which is unchanged for systems without a gap.
        """
        missed_steps = jnp.where(self.is_missing, 0, self.missed_steps)[:, None]
        weight = jnp.where(jnp.less(ages, 0), 0, jnp.maximum(missed_steps - ages, 0)) / (missed_steps + 1)
        repeated = jnp.concatenate([observation] * (stored.shape[1] // observation.shape[1]), axis=1)
        return stored + weight * (repeated - stored)

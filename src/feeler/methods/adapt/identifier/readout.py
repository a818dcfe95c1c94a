"""From the latent filter's statistics to quantiles of the task, and from those back to the expected transitions."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.agents.controller import COVERAGE
from feeler.methods.adapt.identifier.model import ResidualMLP

WIDENING_RATE = 3.0
PRIOR_OFFSET = 10.0
"""The offset of a parameter that no widening calibrates. Its quantiles become the prior's."""
MIN_MARGIN = 2e-4
MIN_LATENT_SCALE = 1e-3


class Quantiles(NamedTuple):
    """The median and the 90% interval of each varying parameter, with its range scaled to [-1, 1].

    Attributes:
        median: The median, which may lie outside the range.
        log_margins: The logs of the distances to the lower bounds and then to the upper ones, over `COVERAGE`. Zeros
            are the prior.
    """

    median: Float[Array, "n varying"]
    log_margins: Float[Array, "n 2*varying"]

    def blend_with_prior(self, weight: Float[Array, "n 1"]) -> Quantiles:
        """Return the quantiles that are the mean of these, with `weight`, and the prior's."""
        return Quantiles(weight * self.median, jnp.log(weight * jnp.exp(self.log_margins) + (1 - weight)))

    def widen_margins(self, offset: Float[Array, " 2*varying"]) -> Quantiles:
        """Add `offset` to the log margins of narrow intervals. It fades near the prior's width, which is the limit."""
        xp = self.log_margins.__array_namespace__()
        size = self.median.shape[1]
        margins = xp.exp(self.log_margins)
        log_width = xp.log((margins[:, :size] + margins[:, size:]) / 2)
        log_width = xp.concat([log_width, log_width], axis=1)
        change = (-WIDENING_RATE * log_width).clip(0, 1) * offset[None]
        log_margins = self.log_margins + xp.minimum(change, -log_width)
        is_calibrated = offset[None] < PRIOR_OFFSET
        return Quantiles(xp.where(is_calibrated[:, :size], self.median, 0), xp.where(is_calibrated, log_margins, 0))

    def compute_bounds(self) -> tuple[Float[Array, "n varying"], Float[Array, "n varying"]]:
        """Return the lower and the upper bounds."""
        margins = COVERAGE * self.log_margins.__array_namespace__().exp(self.log_margins)
        size = self.median.shape[1]
        return self.median - margins[:, :size], self.median + margins[:, size:]


class Readout(eqx.Module):
    """Two networks, between the filter's latent and the task.

    Attributes:
        quantile_network: Maps the filter's statistics to the quantiles.
        latent_network: Maps the quantiles to a Laplace distribution of the task's latent and log error levels.
    """

    quantile_network: ResidualMLP
    latent_network: ResidualMLP

    @classmethod
    def create(
        cls, latent_size: int, output_size: int, varying_count: int, hidden: Sequence[int], rng: np.random.Generator
    ) -> Self:
        """Create an untrained readout of `varying_count` parameters, with layers of the widths `hidden`."""
        return cls(
            ResidualMLP.create([2 * latent_size + output_size + 1, *hidden, 3 * varying_count], rng),
            ResidualMLP.create([3 * varying_count, hidden[0], 2 * (latent_size + output_size)], rng),
        )

    def compute_quantiles(self, statistics: Float[Array, "n statistics"]) -> Quantiles:
        """Return the quantiles for the result of `LatentFilterState.compute_statistics`."""
        output = self.quantile_network(statistics)
        size = output.shape[1] // 3
        margins = MIN_MARGIN + 2 * jax.nn.sigmoid(2 * output[:, size:] - 1)
        return Quantiles(output[:, :size], jnp.log(margins))

    def predict_latent(self, quantiles: Quantiles) -> tuple[Float[Array, "n targets"], Float[Array, "n targets"]]:
        """Return the location and the scale of the latent and the log error levels, for a task within the ranges."""
        inputs = jnp.concatenate([2 * quantiles.median.clip(-1, 1), 0.5 * quantiles.log_margins + 1], axis=1)
        loc, log_scale = jnp.split(self.latent_network(inputs), 2, axis=1)
        return loc, MIN_LATENT_SCALE + jnp.exp(jnp.minimum(2 * log_scale - 1, 2))

"""The parameter estimator: it encodes evidence from each step, filters it, and decodes a posterior."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.agents.controller import EncoderFactory
from feeler.agents.encoder import Encoder
from feeler.methods.adapt.spec import AdaptSpec
from feeler.networks.mlp import MLP

MIN_POSTERIOR_SCALE = 0.004
PRIOR_SCALE = 0.5
"""The mean absolute value of a uniform sample from [-1, 1]."""
MAX_LOG_PRECISION = 6.0
"""The bound on the log precision of one step's evidence."""


class FilterState(NamedTuple):
    """A precision-weighted mean of evidence. `precision` excludes the prior, which has mean 0 and precision 1."""

    mean: Float[Array, "n size"]
    precision: Float[Array, "n size"]


class LaplacePosterior(NamedTuple):
    """A Laplace distribution of each varying parameter, with the training space scaled to [-1, 1].

    Zeros are the prior.

    Attributes:
        loc: The median.
        log_scale_reduction: `log(PRIOR_SCALE / scale)`.
    """

    loc: Float[Array, "... varying"]
    log_scale_reduction: Float[Array, "... varying"]

    @property
    def scale(self) -> Float[Array, "... varying"]:
        """The mean absolute deviation."""
        return PRIOR_SCALE * jnp.exp(-self.log_scale_reduction)

    def compute_nll(self, true_parameters: Float[Array, "... varying"]) -> Float[Array, "... varying"]:
        """Return the negative log likelihood of `true_parameters`, up to a constant."""
        return jnp.abs(true_parameters - self.loc) / self.scale - self.log_scale_reduction


class Estimator(eqx.Module):
    """A learned filter from transitions to a posterior of the task.

    Attributes:
        encoder: Maps a history to evidence: a value and a log precision for each element of the filter state.
        log_forgetting_rates: The logs of two rates at which precision decays: per step, and with the innovation.
        posterior_head: Maps the filter state to the posterior.
    """

    encoder: Encoder
    log_forgetting_rates: Float[Array, "2 size"]
    posterior_head: MLP

    def __init__(
        self, spec: AdaptSpec, rng: np.random.Generator, encoder_factory: EncoderFactory | None = None
    ) -> None:
        size = spec.filter_size
        self.encoder = Encoder.create(spec, spec.history_length, spec.estimator_hidden, 2 * size, rng, encoder_factory)
        # Elements range from almost no decay to a reset at any innovation. The head learns how to weight them.
        self.log_forgetting_rates = jax.device_put(np.linspace([-7, -10], [-4, 0], size, axis=1, dtype=np.float32))
        head_sizes = [2 * size, spec.estimator_hidden[-1], 2 * max(spec.varying_count, 1)]
        self.posterior_head = MLP(head_sizes, "relu", rng, last_gain=0.1)

    def compute_evidence(self, inputs: Float[Array, "n inputs"]) -> FilterState:
        """Return one step's evidence, given the `inputs` from `Encoder.normalize_inputs`."""
        # Approximately a signed square root: a light system's changes can be 100 times those of a heavy one.
        compressed = inputs * jax.lax.rsqrt(0.25 + jnp.abs(inputs))
        value, log_precision = jnp.split(self.encoder.network(compressed), 2, axis=1)
        return FilterState(value, jnp.exp(MAX_LOG_PRECISION * jnp.tanh(log_precision / MAX_LOG_PRECISION)))

    def update_filter(self, state: FilterState, evidence: FilterState) -> FilterState:
        """Merge `evidence` into `state` by the Kalman update for a constant, and return the new state.

        The precision of `state` first decays with the normalized innovation, which a parameter change makes large:
        the mean of `innovation**2 / (1 / evidence.precision + 1 / state.precision)`.
        """
        innovation = evidence.mean - state.mean
        weighted = innovation**2 * state.precision * evidence.precision / (state.precision + evidence.precision)
        normalized_innovation = weighted.mean(axis=1, keepdims=True)
        rates = jnp.exp(self.log_forgetting_rates)
        precision = state.precision / (1 + rates[:1] + rates[1:] * normalized_innovation**2) + evidence.precision
        return FilterState(state.mean + innovation * evidence.precision / (1 + precision), precision)

    def decode_posterior(self, state: FilterState, varying_count: int) -> LaplacePosterior:
        """Return the posterior of `varying_count` parameters, given the filter's `state`."""
        output = self.posterior_head(jnp.concatenate([state.mean, 0.5 * jnp.log(1 + state.precision) - 1], axis=1))
        # The head has two outputs even if no parameter varies.
        loc = output[:, :varying_count]
        log_scale = output[:, varying_count : 2 * varying_count]
        relative_scale = MIN_POSTERIOR_SCALE / PRIOR_SCALE + jnp.exp(jnp.minimum(2 * log_scale, 2))
        return LaplacePosterior(loc, -jnp.log(relative_scale))

"""Action distributions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from feeler.core.spaces import ActionSpace, DiscreteActionSpace


class Gaussian(NamedTuple):
    """A diagonal normal distribution. Its methods are named as in Distrax and `torch.distributions`."""

    mean: Float[Array, "batch actions"]
    log_std: Float[Array, "batch actions"]

    def mode(self) -> Float[Array, "batch actions"]:
        return self.mean

    def sample(self, noise: Float[Array, "batch actions"]) -> Float[Array, "batch actions"]:
        """Return the sample for `noise`, which is from `sample_noise`."""
        return self.mean + jnp.exp(self.log_std) * noise

    def log_prob(self, sample: Float[Array, "batch actions"]) -> Float[Array, " batch"]:
        error = (sample - self.mean) * jnp.exp(-self.log_std)
        return -(0.5 * error**2 + self.log_std + 0.5 * math.log(2 * math.pi)).sum(axis=1)

    def entropy(self) -> Float[Array, " batch"]:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(axis=1)

    def kl_divergence(self, other: Any) -> Float[Array, " batch"]:
        """Return KL(self || other)."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return (0.5 * (jnp.expm1(2 * log_ratio) + shift**2) - log_ratio).sum(axis=1)


class Categorical(NamedTuple):
    """A distribution over action indices, with the methods of `Gaussian`."""

    logits: Float[Array, "batch actions"]

    def mode(self) -> Int[Array, " batch"]:
        return self.logits.argmax(axis=1)

    def sample(self, noise: Float[Array, "batch actions"]) -> Int[Array, " batch"]:
        return (self.logits + noise).argmax(axis=1)

    def log_prob(self, sample: Array) -> Float[Array, " batch"]:
        one_hot = jax.nn.one_hot(sample.astype(int), self.logits.shape[1])
        return (one_hot * jax.nn.log_softmax(self.logits)).sum(axis=1)

    def entropy(self) -> Float[Array, " batch"]:
        return -(jax.nn.softmax(self.logits) * jax.nn.log_softmax(self.logits)).sum(axis=1)

    def kl_divergence(self, other: Any) -> Float[Array, " batch"]:
        log_probs = jax.nn.log_softmax(self.logits)
        other_log_probs = jax.nn.log_softmax(other.logits)
        return (jnp.exp(log_probs) * (log_probs - other_log_probs)).sum(axis=1)


Distribution = Gaussian | Categorical


def sample_noise(actions: ActionSpace, rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Return normal or Gumbel noise for `sample`, with the leading axes `shape`. Zeros give the mode.

    On a CPU, NumPy's generator is faster than JAX's, both to compile and to run.
    """
    if isinstance(actions, DiscreteActionSpace):
        return rng.gumbel(size=(*shape, actions.size)).astype(np.float32)
    return rng.standard_normal((*shape, actions.size), np.float32)


def make_deterministic_distribution(row: Float[Array, "batch actions"], discrete: bool) -> Distribution:
    """Return a distribution that is concentrated on one action: `row`, or its largest entry if `discrete`."""
    return Categorical(100 * row) if discrete else Gaussian(row, jnp.full_like(row, -20))

"""Recursive least squares for the latent task, in square-root form (Potter 1963), with a dead zone."""

from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.agents.controller import create_zero_state
from feeler.methods.adapt.identifier.model import Prediction
from feeler.networks.mlp import create_zeros

MAX_INNOVATION = 6.0
"""Innovations are clipped to this many standard deviations, to limit the effect of an outlier or a contact."""
MEAN_ABSOLUTE_NORMAL = 0.8
LOG_LEVEL_MARGIN = 0.5
"""The measured error level may leave the range of the family's levels by this much."""
SETTLED_EVIDENCE_COUNT = 12.0
"""After `settling_steps`, a transition counts only if it is worth that many steps divided by this."""


class LatentFilterState(NamedTuple):
    """A Gaussian posterior of the latent, whose prior is standard normal. Zeros are that prior.

    Attributes:
        mean: The posterior mean.
        shrinkage: The identity minus a square root of the covariance, flattened.
        log_level: For each output, the log of the measured errors over those that were expected at the start.
        step_count: The number of transitions, up to `LatentFilter.settling_steps`.
    """

    mean: Float[Array, "n latent"]
    shrinkage: Float[Array, "n latent*latent"]
    log_level: Float[Array, "n outputs"]
    step_count: Float[Array, " n"]

    @classmethod
    def create(cls, batch_size: int, latent_size: int, output_size: int) -> LatentFilterState:
        """Return the prior of `batch_size` new systems."""
        return cls(
            mean=create_zero_state(batch_size, latent_size),
            shrinkage=create_zero_state(batch_size, latent_size**2),
            log_level=create_zero_state(batch_size, output_size),
            step_count=create_zero_state(batch_size),
        )

    @property
    def covariance_root(self) -> Float[Array, "n latent latent"]:
        """The matrix whose product with its transpose is the covariance."""
        size = self.mean.shape[1]
        return np.eye(size, dtype=np.float32)[None] - self.shrinkage.reshape(-1, size, size)

    def compute_variances(self) -> Float[Array, "n latent"]:
        """Return the diagonal of the covariance."""
        return (self.covariance_root**2).sum(axis=2)

    def compute_statistics(self) -> Float[Array, "n statistics"]:
        """Return the mean, the error levels, the log standard deviations and the log of the step count."""
        log_std = 0.5 * jnp.log(self.compute_variances() + 1e-8)
        return jnp.concatenate([self.mean, self.log_level, log_std, jnp.log(1 + self.step_count)[:, None]], axis=1)


class LatentFilter(eqx.Module):
    """The constants of the filter.

    A model's error repeats when the motion does, so repetition must not narrow the posterior. A transition is ignored
    unless its prediction is more uncertain than that error. Nothing is forgotten, so a system at rest erases nothing.

    Attributes:
        max_log_level: The log of the largest factor on the model's errors that a task has. A system starts with it.
        log_level_range: That log, less the log of the smallest factor.
        error_correlation: For each output, the fraction of the error variance that persists over several steps.
        resolution: For each output, the smallest uncertainty of a prediction that the model can resolve.
        settling_steps: The steps after which only a new kind of motion changes the state. Training covers them.
    """

    max_log_level: Float[Array, " outputs"]
    log_level_range: Float[Array, " outputs"]
    error_correlation: Float[Array, " outputs"]
    resolution: Float[Array, " outputs"]
    settling_steps: Float[Array, ""]

    @classmethod
    def create(cls, output_size: int) -> Self:
        """Return a filter of `output_size` outputs, whose constants are zeros."""
        zeros = create_zeros(output_size)
        return cls(zeros, zeros, zeros, zeros, create_zeros())

    def update_state(
        self, state: LatentFilterState, prediction: Prediction, change: Float[Array, "n outputs"]
    ) -> LatentFilterState:
        """Return `state` after a transition with the model's `prediction` and the measured `change`.

        All outputs are merged at once. In place of the inverse of their joint covariance, it uses that of a diagonal
        upper bound (Gershgorin's), which never overstates the information.
        """
        root = state.covariance_root
        scale = prediction.noise_scale * jnp.exp(state.log_level + self.max_log_level[None])
        factor = prediction.sensitivity @ root / scale[:, :, None]
        information = (factor**2).sum(axis=2)
        innovation_std = jnp.sqrt(1 + information)
        innovation = (change - prediction.compute_mean(state.mean)) / (scale * innovation_std)
        innovation = innovation.clip(-MAX_INNOVATION, MAX_INNOVATION)

        step_count = jnp.minimum(state.step_count + 1, self.settling_steps)[:, None]
        min_information = SETTLED_EVIDENCE_COUNT * step_count / self.settling_steps**2
        min_information += self.error_correlation[None] + (self.resolution[None] / scale) ** 2
        gate = jnp.clip(information / min_information - 1, 0, 1)
        factor *= gate[:, :, None]
        bound = 1 + jnp.abs(factor @ factor.swapaxes(1, 2)).sum(axis=2)
        directions = root @ factor.swapaxes(1, 2)
        shrinkage = directions @ (factor / (bound + jnp.sqrt(bound))[:, :, None])

        level_rate = (1 - step_count / self.settling_steps) * 2 / (step_count + 3)
        log_level = state.log_level + jnp.log(1 + level_rate * (jnp.abs(innovation) / MEAN_ABSOLUTE_NORMAL - 1))
        return LatentFilterState(
            mean=state.mean + (directions * (gate * innovation * innovation_std / bound)[:, None]).sum(axis=2),
            shrinkage=state.shrinkage + shrinkage.reshape(-1, state.shrinkage.shape[1]),
            log_level=log_level.clip(-self.log_level_range[None] - LOG_LEVEL_MARGIN, LOG_LEVEL_MARGIN),
            step_count=step_count[:, 0],
        )

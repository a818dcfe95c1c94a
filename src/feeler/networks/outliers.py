"""Outlier detection for the data that sets scales: diverging simulations and sensor glitches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

SAMPLE_COUNT = 256
"""The size of the subsample from which quantiles are estimated."""
INLIER_SIGMAS = 20.0
"""The radius of the inlier range, in standard deviations of the inliers."""
SIGMA_CLIP_ITERATIONS = 3
NOISE_FLOOR = 1e-4
"""A smaller deviation from the median counts as zero, so that solver noise at rest does not make motion an outlier."""
EXTREME_RADII, EXTREME_MAGNITUDE = 50.0, 1e4
"""An extreme value exceeds both: designed bonuses and penalties can exceed either one."""


class InlierRange(NamedTuple):
    """The interval `center` +- `radius` of each feature, as NumPy or JAX arrays."""

    center: Float[Any, "..."]
    radius: Float[Any, "..."]

    def is_outlier(self, values: Float[Any, "..."]) -> Bool[Any, "..."]:
        return abs(values - self.center) > self.radius

    def is_extreme(self, values: Float[Any, "..."]) -> Bool[Any, "..."]:
        distance = abs(values - self.center)
        return (distance > EXTREME_RADII * self.radius) & (distance > EXTREME_MAGNITUDE)

    def clip_values(self, values: Float[Any, "..."]) -> Float[Any, "..."]:
        return values.clip(self.center - self.radius, self.center + self.radius)


@jax.jit
def estimate_inlier_range(
    values: Float[Array, "batch features"],
    valid: Bool[Array, " batch"],
    quantile: Float[Array, " features"] | float = 0.75,
) -> InlierRange:
    """Estimate each feature's inlier range by sigma clipping around the median of a subsample.

    Only nonzero deviations count. The scale of a sparse signal is therefore the size of its events, however rare.

    Args:
        values: One row per sample.
        valid: False for rows to ignore.
        quantile: The quantile of the deviations at which sigma clipping starts. Outliers may be up to
            `1 - quantile` of the samples.

    Returns:
        A range with shape (1, features).
    """
    block_count = min(SAMPLE_COUNT, len(values))
    padding = -len(values) % block_count
    block_size = (len(values) + padding) // block_count
    blocks = jnp.pad(values, ((0, padding), (0, 0))).reshape(block_size, block_count, values.shape[1])
    valid = jnp.pad(valid, (0, padding)).reshape(-1, block_count)
    # One valid row of each block. A fixed stride would alias with the number of environments.
    priority = np.random.default_rng(0).random(valid.shape, np.float32)
    sample = blocks[jnp.where(valid, priority, -1).argmax(axis=0), np.arange(block_count)]
    sample = jnp.where(valid.any(axis=0)[:, None], sample, jnp.inf)
    center = _compute_finite_quantile(sample, 0.5)
    floor = NOISE_FLOOR + 1e-6 * jnp.abs(center)

    # Where the sampled row equals the median, the smallest nonzero deviation of its block represents the block.
    deviations = jnp.abs(blocks - center[None])
    smallest = jnp.where(valid[:, :, None] & (deviations > floor[None]), deviations, jnp.inf).min(axis=0)
    sampled = jnp.abs(sample - center)
    deviation = jnp.where(sampled > floor, sampled, smallest)

    sigma = _compute_finite_quantile(deviation, quantile)
    for _ in range(SIGMA_CLIP_ITERATIONS):
        inlier = deviation <= INLIER_SIGMAS * sigma
        square_sum = jnp.square(jnp.where(inlier, deviation, 0)).sum(axis=0, keepdims=True)
        sigma = jnp.sqrt(square_sum / jnp.maximum(inlier.sum(axis=0, keepdims=True), 1))
    return InlierRange(center, INLIER_SIGMAS * jnp.maximum(sigma, floor))


def _compute_finite_quantile(
    values: Float[Array, "rows features"], quantile: Float[Array, " features"] | float
) -> Float[Array, "1 features"]:
    """The nearest-rank quantile of each column's entries below infinity, or 0 if there are none."""
    count = (values < jnp.inf).sum(axis=0)
    ascending = -jax.lax.top_k(-values.T, len(values))[0]  # several times faster than jnp.sort on a CPU
    index = (quantile * count).astype(jnp.int32)
    return jnp.where(count > 0, ascending[np.arange(values.shape[1]), index], 0)[None]

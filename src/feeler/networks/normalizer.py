"""Running normalization of features."""

from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.networks.mlp import create_zeros
from feeler.networks.outliers import NOISE_FLOOR, InlierRange, estimate_inlier_range

MAX_NORMALIZED_VALUE = 10.0
CONSTANT_RTOL = 2e-7
CONSTANT_ATOL = 1e-10
"""A feature is constant if its standard deviation is within these tolerances, which cover float32 rounding."""
MAX_RANGE_GROWTH = 500.0
"""A batch whose inlier range exceeds the running one by this factor consists of outliers."""
OUT_OF_RANGE_SIGMAS = 100.0


class RunningNormalizer(eqx.Module):
    """The running mean and variance of each feature, shared by all tasks.

    Attributes:
        count: The total weight of the merged samples.
        min_std: A lower bound on the standard deviation of each feature, or nothing if none has one.
        centered_count: If set, only this many leading features are centered. For the others, 0 maps to 0.
    """

    mean: Float[Array, " features"]
    variance: Float[Array, " features"]
    count: Float[Array, ""]
    min_std: tuple[float, ...] = eqx.field(static=True, default=())
    centered_count: int | None = eqx.field(static=True, default=None)

    @classmethod
    def create(cls, size: int) -> RunningNormalizer:
        """Return the identity normalizer of `size` features."""
        return cls(create_zeros(size), jax.device_put(np.ones(size, np.float32)), create_zeros())

    @classmethod
    def concatenate(cls, parts: Sequence[RunningNormalizer]) -> RunningNormalizer:
        """Return the normalizer of the concatenated features of `parts`."""
        mean = jnp.concatenate([part.mean for part in parts])
        variance = jnp.concatenate([part.variance for part in parts])
        return cls(mean, variance, parts[0].count)

    @property
    def std(self) -> Float[Array, " features"]:
        """The standard deviation. Its floor follows the mean, so that rounding errors are not amplified."""
        std = jnp.sqrt(self.variance) + 1e-5 * jnp.abs(self.mean) + 1e-8
        return jnp.maximum(std, np.array(self.min_std)) if self.min_std else std

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        """Standardize and clip `x`. A constant feature maps to 0, because no weight was trained on it."""
        divisor = jnp.where(self.is_constant, jnp.inf, self.std)
        mean = self.mean
        if self.centered_count is not None:
            mean = jnp.where(np.arange(len(mean)) < self.centered_count, mean, 0)
        return jnp.clip((x - mean[None]) / divisor[None], -MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)

    @property
    def is_constant(self) -> Bool[Array, " features"]:
        """True for each feature that has never varied, unless `min_std` gives it a scale."""
        is_constant = jnp.sqrt(self.variance) <= CONSTANT_RTOL * jnp.abs(self.mean) + CONSTANT_ATOL
        return is_constant & (np.array(self.min_std) == 0) if self.min_std else is_constant

    def is_out_of_range(self, x: Float[Array, "batch features"]) -> Bool[Array, " batch"]:
        """Return the rows of `x` with a varying feature more than `OUT_OF_RANGE_SIGMAS` from its mean."""
        radius = jnp.where(self.is_constant | (self.count == 0), jnp.inf, OUT_OF_RANGE_SIGMAS * self.std)
        return InlierRange(self.mean[None], radius[None]).is_outlier(x).any(axis=1)

    def find_inlier_range(self, x: Float[Array, "batch features"], weight: Float[Array, " batch"]) -> InlierRange:
        """Return the smallest range that covers the inliers of the batch `x` and those of the running statistics."""
        has_scale = (self.count > 0) & ~self.is_constant & (self.std > NOISE_FLOOR)
        # With a running scale, the batch's range only has to follow a shift, and can tolerate more outliers.
        batch = estimate_inlier_range(x, weight > 0, jnp.where(has_scale, 0.25, 0.75))
        mean, radius = self.mean[None], MAX_NORMALIZED_VALUE * self.std[None]
        plausible = jnp.abs(batch.center - mean) + batch.radius <= MAX_RANGE_GROWTH * radius
        center = jnp.where(plausible | ~has_scale[None], batch.center, mean)
        covering = jnp.maximum(jnp.abs(center - mean) + radius, jnp.where(plausible, batch.radius, 0))
        return InlierRange(center, jnp.where(has_scale[None], covering, batch.radius))

    def update(
        self,
        x: Float[Array, "batch features"],
        weight: Float[Array, " batch"],
        decay: float = 1.0,
        inliers: InlierRange | None = None,
    ) -> RunningNormalizer:
        """Merge `x`, with each value outside `inliers` (by default `find_inlier_range`) replaced by their center."""
        inliers = inliers or self.find_inlier_range(x, weight)
        return self.merge_batch(jnp.where(inliers.is_outlier(x), inliers.center, x), weight, decay)

    def merge_batch(
        self, x: Float[Array, "batch features"], weight: Float[Array, " batch"], decay: float = 1.0
    ) -> RunningNormalizer:
        """Merge the rows of `x` with `weight`, outliers included. The weight of older batches is scaled by `decay`."""
        batch_count = weight.sum()
        row_fraction = weight[:, None] / jnp.maximum(batch_count, 1e-8)
        mean = (row_fraction * x).sum(axis=0)
        mean += (row_fraction * (x - mean[None])).sum(axis=0)  # a second pass removes the first sum's rounding error
        variance = (row_fraction * (x - mean[None]) ** 2).sum(axis=0)
        count = decay * self.count + batch_count
        fraction = batch_count / jnp.maximum(count, 1e-8)
        shift = mean - self.mean
        merged_variance = (1 - fraction) * self.variance + fraction * variance + fraction * (1 - fraction) * shift**2
        return replace(self, mean=self.mean + fraction * shift, variance=merged_variance, count=count)

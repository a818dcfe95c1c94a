"""Gaussian process regression over tasks and, optionally, time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import tinygp
from jaxtyping import Array, Float
from tinygp.kernels import ExpSquared, Kernel, L2Distance, Matern32, Matern52

from feeler.selectors.base import SelectorDiagnostics, import_custom_object
from feeler.selectors.config import GPConfig
from feeler.selectors.return_outliers import estimate_return_range, replace_outliers
from feeler.utils.errors import InputError, prefix_input_errors
from feeler.utils.jit import jit_static
from feeler.utils.user_code import wrap_user_errors

type KernelFactory = Callable[[], Kernel]
"""Creates a kernel for points that have been divided by their length scales."""

KERNELS: dict[str, KernelFactory] = {
    "rbf": ExpSquared,
    "matern32": lambda: Matern32(distance=L2Distance()),
    "matern52": lambda: Matern52(distance=L2Distance()),
}
FIT_STEP_COUNT = 4
MAX_FIT_STEP = 0.2
"""The largest change of a log length scale in one gradient step."""
LOG_SCALE_PRIOR_STD = 1.5
"""The standard deviation of the normal prior on each log length scale, whose mean is the initial value."""
MAX_SLICE_COUNT = 3
SLICE_POINT_COUNT = 64
_EMPTY_ROW_NOISE = 1e10
"""Masks an empty row. A dataset keeps its shape as it fills, so the GP compiles once."""


class GPDataset(NamedTuple):
    """A fixed number of observations, oldest first.

    Attributes:
        points: The tasks, in the unit cube.
        returns: The regression targets.
        ages: The number of iterations since each observation.
        weights: Each divides the noise variance of its observation. It is 0 for an empty row.
    """

    points: np.ndarray
    returns: np.ndarray
    ages: np.ndarray
    weights: np.ndarray

    @classmethod
    def create(cls, row_count: int, dimensions: int) -> GPDataset:
        """Create a dataset of `row_count` empty rows, for points with `dimensions` coordinates."""
        return cls(np.zeros((row_count, dimensions)), *np.zeros((3, row_count)))

    def add_observations(self, points: np.ndarray, returns: np.ndarray) -> GPDataset:
        """Return the dataset one iteration later, with `points` and `returns` replacing the oldest rows."""
        old = self._replace(ages=self.ages + 1)
        new = GPDataset(points, returns, np.zeros(len(points)), np.ones(len(points)))
        return GPDataset(*(np.concatenate(pair)[-len(self.ages) :] for pair in zip(old, new, strict=True)))

    def standardize_returns(self) -> GPDataset:
        """Return the dataset with outliers replaced, and returns scaled to mean 0 and variance 1."""
        is_observed = self.weights > 0
        # An empty dataset also takes this call, so that it compiles in the first iteration.
        inliers = estimate_return_range(self.returns[is_observed])
        if not is_observed.any():
            return self
        returns = replace_outliers(self.returns, inliers)
        observed = returns[is_observed]
        return self._replace(returns=(returns - observed.mean()) / (observed.std() or 1))


class Acquisition(NamedTuple):
    """How a selector ranks tasks, for the report.

    Attributes:
        function: Maps the posterior mean and standard deviation to the acquisition value.
        name: Describes `function`.
        quantity: Describes what the GP models.
    """

    function: Callable[[np.ndarray, np.ndarray], np.ndarray]
    name: str
    quantity: str


class _TimeDecayKernel(Kernel):
    """k(x, x') exp(-|t - t'|), for points whose last coordinate is t."""

    kernel: Kernel

    def evaluate(self, first: Array, second: Array) -> Array:  # type: ignore[override]
        return self.kernel.evaluate(first[:-1], second[:-1]) * jnp.exp(-jnp.abs(first[-1] - second[-1]))


@dataclass(frozen=True)
class GaussianProcessModel:
    """A GP's fixed hyperparameters. The data and the length scales are in the selector's state."""

    config: GPConfig
    create_kernel: KernelFactory

    @classmethod
    def create(cls, config: GPConfig) -> Self:
        """Create the model that `config` describes. A custom kernel is evaluated once, so that it fails early.

        Raises:
            InputError: If the kernel is unknown, or fails.
        """
        if isinstance(config.kernel, str) and config.kernel in KERNELS:
            return cls(config, KERNELS[config.kernel])
        model = cls(config, import_custom_object("kernel", config.kernel, KERNELS))
        dimensions = len(config.length_scales) or 1
        with prefix_input_errors("gp.kernel"), wrap_user_errors("The kernel"):
            model.predict(GPDataset.create(2, dimensions), np.ones(dimensions), np.zeros((1, dimensions)))
        return model

    def get_initial_scales(self, dimensions: int) -> np.ndarray:
        """Return a length scale for each of the `dimensions` axes of the unit cube.

        Raises:
            InputError: If `gp.length_scales` has another length.
        """
        scales = self.config.length_scales
        if not scales:
            return np.full(dimensions, self.config.length_scale * dimensions**0.5)
        if len(scales) != dimensions:
            raise InputError(
                f"gp.length_scales has {len(scales)} values. Give one for each of the {dimensions} varying parameters."
            )
        return np.array(scales)

    def predict(self, dataset: GPDataset, scales: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the posterior at the current time, by equations 2.1 and 2.2 of the AL-EPI thesis.

        mean = k' (C + noise I)^-1 y,  variance = k(x, x) + noise - k' (C + noise I)^-1 k

        Args:
            dataset: The observations.
            scales: The length scale of each axis.
            queries: The points to predict, one in each row.

        Returns:
            The mean and the variance at each query.
        """
        mean, variance = np.asarray(_compute_posterior(self, dataset, scales, queries))
        return mean, np.maximum(variance, 0)

    def fit_scales(self, dataset: GPDataset, scales: np.ndarray) -> np.ndarray:
        """Return `scales`, moved toward the highest marginal likelihood of `dataset` if `gp.fit` is set."""
        if not self.config.fit or not len(scales):
            return scales
        return np.asarray(_optimize_scales(self, dataset, scales), float)

    def compute_diagnostics(
        self, dataset: GPDataset, scales: np.ndarray, optimum: np.ndarray, acquisition: Acquisition, query_count: int
    ) -> SelectorDiagnostics | None:
        """Evaluate the posterior on a slice along each of the first `MAX_SLICE_COUNT` axes.

        Args:
            dataset: The observations.
            scales: The length scale of each axis.
            optimum: The point through which the slices pass.
            acquisition: The selector's acquisition function.
            query_count: The selector's usual number of queries. Padding to it avoids another compilation.

        Returns:
            The data for the report, or None without an axis or two observations.
        """
        slice_count = min(len(scales), MAX_SLICE_COUNT)
        is_observed = dataset.weights > 0
        if not slice_count or is_observed.sum() < 2:
            return None
        slices = np.tile(optimum, (slice_count, SLICE_POINT_COUNT, 1))
        slices[np.arange(slice_count), :, np.arange(slice_count)] = np.linspace(0, 1, SLICE_POINT_COUNT)
        posterior = self.predict(dataset, scales, np.resize(slices, (query_count, len(scales))))
        mean, variance = (part[: slice_count * SLICE_POINT_COUNT].reshape(slice_count, -1) for part in posterior)
        std = variance**0.5
        arrays = {
            "mean": mean,
            "spread": std,
            "acquisition": acquisition.function(mean, std),
            "best": optimum,
            "points": dataset.points[is_observed, :slice_count].T,
            "values": dataset.returns[is_observed],
        }
        lists = {name: array.astype(float).round(3).tolist() for name, array in arrays.items()}
        return lists | {"quantity": acquisition.quantity, "acquisition_name": acquisition.name}


def _scale_inputs(model: GaussianProcessModel, points: Array | np.ndarray, scales: Array, ages: Array) -> Array:
    time_scale = model.config.time_scale or np.inf
    return jnp.concatenate([points / scales[None], ages[:, None] / time_scale], axis=1)


def _create_prior(model: GaussianProcessModel, dataset: GPDataset, scales: Array) -> tinygp.GaussianProcess:
    noise = model.config.noise / jnp.maximum(dataset.weights, model.config.noise / _EMPTY_ROW_NOISE)
    inputs = _scale_inputs(model, dataset.points, scales, jnp.asarray(dataset.ages))
    return tinygp.GaussianProcess(_TimeDecayKernel(model.create_kernel()), inputs, diag=noise)


def _get_targets(dataset: GPDataset) -> Array:
    return jnp.asarray(dataset.returns * (dataset.weights > 0))


@jit_static
def _compute_posterior(
    model: GaussianProcessModel, dataset: GPDataset, scales: Array, queries: Array
) -> Float[Array, "2 queries"]:
    inputs = _scale_inputs(model, queries, scales, jnp.zeros(len(queries)))
    noise = jnp.asarray(model.config.noise)
    posterior = _create_prior(model, dataset, scales).condition(_get_targets(dataset), inputs, diag=noise).gp
    # `posterior.variance` would build the covariance of all pairs of queries.
    return jnp.stack([posterior.loc, posterior.kernel(inputs) + noise])


@jit_static
def _optimize_scales(model: GaussianProcessModel, dataset: GPDataset, scales: Array) -> Array:
    prior_mean = np.log(model.get_initial_scales(len(scales)))

    def compute_log_posterior(log_scales: Array) -> Array:
        log_likelihood = _create_prior(model, dataset, jnp.exp(log_scales)).log_probability(_get_targets(dataset))
        return log_likelihood - 0.5 * (((log_scales - prior_mean) / LOG_SCALE_PRIOR_STD) ** 2).sum()

    def take_step(_: int, log_scales: Array) -> Array:
        gradient = jnp.nan_to_num(jax.grad(compute_log_posterior)(log_scales))
        return log_scales + MAX_FIT_STEP * jnp.tanh(0.3 * gradient)

    return jnp.exp(jax.lax.fori_loop(0, FIT_STEP_COUNT, take_step, jnp.log(scales)))

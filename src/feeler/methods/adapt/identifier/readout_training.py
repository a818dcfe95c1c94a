"""Fitting the identifier's readout, and calibrating its intervals and its alarm."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from feeler.agents.controller import COVERAGE
from feeler.algorithms.soap import minimize_loss
from feeler.core.parameter_space import ParameterSpace
from feeler.methods.adapt.identifier.dataset import Dataset, subsample_rows
from feeler.methods.adapt.identifier.identifier import Identifier
from feeler.methods.adapt.identifier.latent_basis import ModelAnalysis, TaskCodes
from feeler.methods.adapt.identifier.latent_filter import LatentFilterState
from feeler.methods.adapt.identifier.model_training import compute_pinball_loss
from feeler.methods.adapt.identifier.readout import Quantiles, Readout
from feeler.utils.jit import jit
from feeler.utils.pytree import merge_leading_axes, tree_where

LEARNING_RATE = 1e-2
TASK_JITTER = 1.5
"""The standard deviation of the shift of a synthetic example's task, which lies in [-1, 1]."""
STATISTIC_JITTER = 0.05
"""The standard deviation of the noise on its logarithmic statistics, which would otherwise identify its trial."""
MEASURED_FRACTION = 0.25
MIN_STATISTIC_STD = 0.2
MIN_MEASURED_NOISE = 0.02
"""Smaller errors are the model's own, and their level depends on the motion."""
PRECISION_BIN_WIDTH = 0.5
RESAMPLING_EXPONENT = 0.7
WIDTH_EXPONENT = 0.75
"""An example's loss is divided by this power of its interval's width, so that narrow intervals are learned too."""


def train_readout(
    identifier: Identifier,
    analysis: ModelAnalysis,
    space: ParameterSpace,
    dataset: Dataset,
    minibatches: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Identifier, float]:
    """Fit the readout by quantile regression.

    A trial has only one task, so there are too few for that. The filter is linear in the latent, however, which gives
    its state for the same motion and errors under any other task. Most examples are synthesized so.

    Args:
        identifier: Has the trained model and filter, and the initial readout.
        analysis: Describes the model.
        space: The training space.
        dataset: The transitions.
        minibatches: The flat indices of the transitions of each gradient step.
        rng: Samples the other tasks.

    Returns:
        `identifier` with its `readout`, and the final loss.
    """
    task = merge_leading_axes(dataset.task)
    is_synthetic = rng.random((len(task), 1), np.float32) > MEASURED_FRACTION
    shifted = task + is_synthetic * TASK_JITTER * rng.standard_normal(task.shape, np.float32)
    reflected = np.abs((shifted - 1) % 4 - 2) - 1
    task = (2 * space.to_unit_cube(space.from_unit_cube(reflected / 2 + 0.5)) - 1).astype(np.float32)
    outputs = _synthesize_statistics(identifier, analysis.codes, dataset, task.reshape(dataset.task.shape))
    statistics, targets = (merge_leading_axes(np.array(output)) for output in outputs)
    logarithms = statistics[:, identifier.latent_size :]
    logarithms += is_synthetic * STATISTIC_JITTER * rng.standard_normal(logarithms.shape, np.float32)

    # Imprecise estimates occur for a few steps after each start, and have little weight in the loss. Resampling makes
    # the rare precisions more frequent. It depends only on the statistics, so it does not bias the quantiles.
    candidates = minibatches.ravel()
    precision = -statistics[candidates, -identifier.latent_size - 1 : -1].min(axis=1)
    bins = np.maximum(precision / PRECISION_BIN_WIDTH, 0).astype(int)
    probabilities = np.bincount(bins)[bins] ** -RESAMPLING_EXPONENT
    minibatches = rng.choice(candidates, minibatches.shape, p=probabilities / probabilities.sum())

    sample = subsample_rows(statistics)
    center = sample.mean(axis=0)
    weights = 1 / np.maximum(sample.std(axis=0), MIN_STATISTIC_STD)
    # Error levels and the step count keep changing at rest. They are evidence only where the errors are noise.
    is_noise = analysis.noise_scale > MIN_MEASURED_NOISE
    weights[identifier.latent_size :][: len(is_noise)] *= is_noise
    weights[-1] *= is_noise.any()
    examples = (statistics - center) * weights, task, targets
    readout, loss = minimize_loss(_compute_loss, identifier.readout, examples, minibatches, LEARNING_RATE)
    quantile_network = readout.quantile_network.prepend_affine(center, np.diag(weights))
    return replace(identifier, readout=replace(readout, quantile_network=quantile_network)), loss


@jit
def _synthesize_statistics(
    identifier: Identifier, codes: TaskCodes, dataset: Dataset, other_tasks: Array
) -> tuple[Array, Array]:
    """Return the filter's statistics after each step, had the task been that in `other_tasks`; and its codes."""
    size = identifier.latent_size
    prior = identifier.init_state(dataset.task.shape[1]).evidence.latent

    def run_step(state: LatentFilterState, inputs: tuple[Dataset, Array]) -> tuple[LatentFilterState, tuple]:
        step, other_task = inputs
        state = tree_where(step.filter_start, prior, state)
        updated = identifier.latent_filter.update_state(state, identifier.predict_change(step.regressors), step.change)
        state = tree_where(step.is_valid, updated, state)
        targets = codes(other_task)
        shift = targets - codes(step.task)
        root = state.covariance_root
        unobserved = (root * (root * shift[:, :size, None]).sum(axis=1, keepdims=True)).sum(axis=2)
        level_weight = state.step_count[:, None] / (state.step_count[:, None] + 4)
        other_state = state._replace(
            mean=state.mean + shift[:, :size] - unobserved, log_level=state.log_level + level_weight * shift[:, size:]
        )
        return state, (other_state.compute_statistics(), targets)

    return jax.lax.scan(run_step, prior, (dataset, other_tasks))[1]


def _compute_loss(readout: Readout, statistics: Array, task: Array, targets: Array) -> Array:
    quantiles = readout.compute_quantiles(statistics)
    constant = jax.lax.stop_gradient(quantiles)
    low, high = Quantiles(constant.median, quantiles.log_margins).compute_bounds()
    tail = (1 - COVERAGE) / 2
    bound_loss = compute_pinball_loss(task - low, tail) + compute_pinball_loss(task - high, 1 - tail)
    weight = jax.lax.stop_gradient(high - low + 0.01) ** -WIDTH_EXPONENT
    quantile_loss = weight * (compute_pinball_loss(task - quantiles.median, 0.5) + 4 * bound_loss)
    loc, scale = readout.predict_latent(constant)
    return quantile_loss.mean() + 0.1 * (jnp.abs(targets - loc) / scale + jnp.log(scale)).mean()

"""Preparing a fitted model for the filter: a standard basis of its latent, and the statistics of its errors."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from feeler.methods.adapt.identifier.dataset import Dataset
from feeler.methods.adapt.identifier.identifier import Identifier
from feeler.methods.adapt.identifier.latent_filter import LatentFilter
from feeler.methods.adapt.identifier.model import FIXED_OUTPUT_COUNT, MIN_NOISE_SCALE, Prediction
from feeler.methods.adapt.identifier.model_training import Models, TaskEncoder
from feeler.utils.jit import jit
from feeler.utils.pytree import merge_leading_axes

ANALYSIS_ROW_COUNT = 40_000
CORRELATION_LAG = 4
RELATIVE_RESOLUTION = 0.005
"""The filter's `resolution`, as a fraction of how much a prediction typically varies between tasks."""
ERROR_RESOLUTION = 6.0
"""Its lower bound, as a multiple of the persistent part of the model's typical error."""
MIN_RESOLUTION = 6 * MIN_NOISE_SCALE
"""Training does not remove a smaller sensitivity, so a model can have one where no task has an effect."""
MAX_LEVEL_QUANTILE = 0.98
MAX_ERROR_QUANTILE = 0.995
SETTLING_FRACTION = 0.6
"""The filter's `settling_steps`, as a fraction of the longest trial."""


class TaskCodes(NamedTuple):
    """A `TaskEncoder` in the filter's basis, in which the latents of the training space are standard normal."""

    encoder: TaskEncoder
    center: np.ndarray
    whitening: np.ndarray
    level_center: np.ndarray

    def __call__(self, task: Float[Array, "n varying"]) -> Float[Array, "n latent+outputs"]:
        latent, log_level = self.encoder(task)
        whitened = (latent - self.center[None]) @ self.whitening
        return jnp.concatenate([whitened, log_level - self.level_center[None]], axis=1)


class ModelAnalysis(NamedTuple):
    """What the training of the readout needs to know about the model.

    Attributes:
        codes: Gives a task's latent and error levels.
        noise_scale: The median error scale of each output.
        task_scale: The root mean square, over transitions, of the spread of each output's prediction between tasks.
    """

    codes: TaskCodes
    noise_scale: np.ndarray
    task_scale: np.ndarray


def install_model(identifier: Identifier, models: Models, dataset: Dataset) -> tuple[Identifier, ModelAnalysis]:
    """Return `identifier` with the model of `models` and the constants of its filter, as measured on `dataset`.

    The latent becomes standard normal over the training space, with its most informative axis first.
    """
    step_count, env_count = dataset.is_valid.shape
    sample = jax.tree.map(lambda array: merge_leading_axes(array[:, : ANALYSIS_ROW_COUNT // step_count + 1]), dataset)
    rows = np.linspace(0, step_count * env_count - 1, len(sample.task)).astype(int)
    outputs = _evaluate_models(models, sample, merge_leading_axes(dataset.task)[rows])
    prediction, errors, latent, log_level = jax.device_get(outputs)

    center = latent.mean(axis=0)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(latent.T)))
    root = axes * np.sqrt(np.maximum(variances, 1e-8 * variances.max() + 1e-12))
    sensitivity = prediction.sensitivity @ root
    task_variance = (sensitivity**2).sum(axis=2)
    directions = merge_leading_axes(sensitivity / np.sqrt(prediction.noise_scale**2 + task_variance)[:, :, None])
    root = root @ np.linalg.eigh(directions.T @ directions).eigenvectors[:, ::-1]
    basis = scipy.linalg.block_diag(np.eye(FIXED_OUTPUT_COUNT), root)
    basis[FIXED_OUTPUT_COUNT:, 0] = center

    errors = (sample.is_valid[:, None] * errors).clip(-3, 3).reshape(step_count, -1, errors.shape[1])
    lagged_products = (errors[CORRELATION_LAG:] * errors[:-CORRELATION_LAG]).sum(axis=(0, 1))
    level_center = log_level.mean(axis=0)
    task_scale = np.sqrt(task_variance.mean(axis=0))
    noise_scale = np.median(prediction.noise_scale, axis=0)
    correlation = np.maximum(lagged_products / ((errors**2).sum(axis=(0, 1)) + 1e-6), 0)
    resolution = np.maximum(RELATIVE_RESOLUTION * task_scale, ERROR_RESOLUTION * correlation * noise_scale)
    min_level, max_level = np.quantile(log_level - level_center, [1 - MAX_LEVEL_QUANTILE, MAX_LEVEL_QUANTILE], axis=0)
    identifier = replace(
        identifier,
        model=models.model.append_linear(np.kron(np.eye(identifier.bank.output_size), basis)),
        max_error_scale=np.quantile(prediction.tail_scale, MAX_ERROR_QUANTILE, axis=0),
        latent_filter=LatentFilter(
            max_log_level=max_level,
            log_level_range=max_level - min_level,
            error_correlation=correlation,
            resolution=np.maximum(resolution, MIN_RESOLUTION),
            settling_steps=np.round(SETTLING_FRACTION * step_count),
        ),
    )
    codes = TaskCodes(models.encoder, center, np.linalg.inv(root).T, level_center)
    analysis = ModelAnalysis(codes, noise_scale, task_scale)
    return jax.tree.map(lambda array: np.asarray(array, np.float32), (identifier, analysis))


@jit
def _evaluate_models(models: Models, sample: Dataset, tasks: Array) -> tuple[Prediction, Array, Array, Array]:
    """Return the prediction and the standardized errors on the flat `sample`, and the encoding of `tasks`."""
    prediction, latent = models.predict_change(sample.regressors, sample.task)
    errors = (sample.change - prediction.compute_mean(latent)) / prediction.noise_scale
    return prediction, errors, *models.encoder(tasks)

"""Fitting the identifier's one-step model to experiments, jointly with the latent function of the task."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Bool, Float

from feeler.algorithms.soap import REFRESH_STEPS, minimize_loss
from feeler.methods.adapt.identifier.dataset import Dataset, subsample_rows
from feeler.methods.adapt.identifier.identifier import Identifier
from feeler.methods.adapt.identifier.model import Prediction, ResidualMLP, split_prediction
from feeler.utils.jit import jit
from feeler.utils.pytree import merge_leading_axes

LEARNING_RATE = 1e-2
STAGE_FRACTIONS = (0.25, 0.45)
"""Where the stage without earlier observations ends, and the trial stage with them."""
MIN_SIGNAL_GAIN = 0.1
MIN_RATIO_GAIN = 1.0
"""Earlier observations are kept if they raise the log of the task's signal, or of its ratio to the noise, this much."""
TASK_HIDDEN = (32, 32)
MAX_LOG_LEVEL = 3.0
DEGREES_OF_FREEDOM = 6.0
"""Of the Student distribution of the errors."""
TAIL_QUANTILE = 0.99
NORMAL_TAIL_QUANTILE = 2.576
TAIL_WEIGHT = 3.0
WHITENING_FLOOR = 0.02


class TaskEncoder(eqx.Module):
    """Maps a task in [-1, 1] to its latent, and to the logs of the factors on the model's errors for that task."""

    network: ResidualMLP
    latent_size: int = eqx.field(static=True)

    @classmethod
    def create(cls, varying_count: int, latent_size: int, output_size: int, rng: np.random.Generator) -> TaskEncoder:
        """Create an encoder whose latent starts as the standardized task, plus small random functions of it."""
        network = ResidualMLP.create([varying_count, *TASK_HIDDEN, latent_size + output_size], rng, last_gain=0.3)
        linear = np.pad(np.eye(varying_count, latent_size, dtype=np.float32), [(0, 0), (0, output_size)])
        return cls(replace(network, linear=linear), latent_size)

    def __call__(self, task: Float[Array, "n varying"]) -> tuple[Float[Array, "n latent"], Float[Array, "n outputs"]]:
        output = self.network(3**0.5 * task)
        return output[:, : self.latent_size], MAX_LOG_LEVEL * jnp.tanh(output[:, self.latent_size :] / MAX_LOG_LEVEL)


class Models(NamedTuple):
    """The networks that are fitted together."""

    model: ResidualMLP
    encoder: TaskEncoder

    def predict_change(self, regressors: Array, task: Array) -> tuple[Prediction, Array]:
        """Return the prediction with the scales that apply to `task`, and the latent of `task`."""
        latent, log_level = self.encoder(task)
        prediction = split_prediction(self.model(regressors), log_level.shape[1])
        level = jnp.exp(log_level - log_level.mean(axis=0, keepdims=True))
        tail_scale = jax.lax.stop_gradient(level) * prediction.tail_scale
        return prediction._replace(noise_scale=level * prediction.noise_scale, tail_scale=tail_scale), latent


def train_model(
    identifier: Identifier, dataset: Dataset, minibatches: np.ndarray, rng: np.random.Generator
) -> tuple[Models, float]:
    """Fit the models by maximum likelihood.

    Noise and hidden state need earlier observations among the regressors. With those, however, a model can also
    extrapolate a system without regard to its task, and would miss a change of it. They are therefore kept only if a
    trial stage shows that they add information about the task.

    Args:
        identifier: Has the initial model.
        dataset: The transitions.
        minibatches: The flat indices of the transitions of each gradient step.
        rng: Initializes the task's encoder.

    Returns:
        The models, and their final loss.
    """
    regressors, change, task = map(merge_leading_axes, (dataset.regressors, dataset.change, dataset.task))
    is_markov = identifier.bank.is_markov
    center, whitening = _compute_whitening(regressors, is_markov)
    inputs = (regressors - center.astype(np.float32)) @ whitening.astype(np.float32)
    markov_inputs = inputs * is_markov[None]
    first_layer = np.asarray(identifier.model.network.weights[0]) * is_markov[:, None]
    model = eqx.tree_at(lambda tree: tree.network.weights[0], identifier.model, first_layer)
    models = Models(model, TaskEncoder.create(task.shape[1], identifier.latent_size, change.shape[1], rng))

    def run_stage(models: Models, inputs: np.ndarray, steps: np.ndarray) -> tuple[Models, float, np.ndarray]:
        models, loss = minimize_loss(_compute_loss, models, (inputs, change, task), steps, LEARNING_RATE)
        rows = minibatches[:REFRESH_STEPS].ravel()
        return models, loss, np.asarray(_measure_task_signal(models, inputs[rows], task[rows]))

    chunk_count = len(minibatches) // REFRESH_STEPS
    stages = np.split(minibatches, [REFRESH_STEPS * round(fraction * chunk_count) for fraction in STAGE_FRACTIONS])
    models, _, markov_signal = run_stage(models, markov_inputs, stages[0])
    full_models, _, full_signal = run_stage(models, inputs, stages[1])
    signal_gain, ratio_gain = full_signal - markov_signal
    if ratio_gain > (0 if signal_gain > MIN_SIGNAL_GAIN else MIN_RATIO_GAIN):
        models = full_models
    else:
        inputs = markov_inputs
        whitening *= is_markov[None]
    models, loss, _ = run_stage(models, inputs, stages[2])
    return models._replace(model=models.model.prepend_affine(center, whitening)), loss


def compute_pinball_loss(error: Array, level: float) -> Array:
    """Return the loss of an estimate of the quantile `level`, given the `error`: a value less that estimate."""
    return jnp.maximum(level * error, (level - 1) * error)


def _compute_whitening(rows: np.ndarray, is_leading: Bool[np.ndarray, " columns"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `rows`, and a matrix that decorrelates them without mixing any column into `is_leading`."""
    sample = subsample_rows(rows).astype(float)
    center = sample.mean(axis=0)
    std = sample.std(axis=0) + 1e-3
    standardized = (sample - center) / std
    covariance = standardized.T @ standardized / len(sample) + WHITENING_FLOOR**2 * np.eye(len(std))
    order = np.argsort(~is_leading, kind="stable")
    block = np.ix_(order, order)
    whitening = np.zeros_like(covariance)
    whitening[block] = scipy.linalg.inv(scipy.linalg.cholesky(covariance[block]))
    return center, whitening / std[:, None]


def _compute_loss(models: Models, regressors: Array, change: Array, task: Array) -> Array:
    prediction, latent = models.predict_change(regressors, task)
    errors = change - prediction.compute_mean(latent)
    log_scale = jnp.log(prediction.noise_scale)
    nll = (DEGREES_OF_FREEDOM + 1) / 2 * jnp.log1p((errors / prediction.noise_scale) ** 2 / DEGREES_OF_FREEDOM)
    excess = jnp.log((jax.lax.stop_gradient(jnp.abs(errors)) + 1e-8) / (NORMAL_TAIL_QUANTILE * prediction.tail_scale))
    losses = nll + log_scale + TAIL_WEIGHT * compute_pinball_loss(excess, TAIL_QUANTILE)
    # Without these weights, the gradient of an output that is predicted exactly, such as a set point, hides the others.
    return losses.mean(axis=0) @ jax.lax.stop_gradient(jax.nn.softmax(log_scale.mean(axis=0)))


@jit
def _measure_task_signal(models: Models, regressors: Array, task: Array) -> Array:
    """Return the mean log of how much another task changes a prediction, and of that relative to the noise."""
    prediction, latent = models.predict_change(regressors, task)
    differences = prediction.compute_mean(latent) - prediction.compute_mean(jnp.roll(latent, 1, axis=0))
    squares = jnp.stack([differences, differences / prediction.noise_scale]) ** 2
    return 0.5 * jnp.log(squares.sum(axis=2) + 1e-8).mean(axis=1)

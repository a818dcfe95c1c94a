"""The two forward models, the encoder's losses, and the information gain that rewards the probe."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from feeler.agents.encoder import Encoder
from feeler.agents.probing_controller import Trajectory
from feeler.algorithms.optimizer import OptimizerState, TrainState, init_optimizer_state, run_gradient_steps
from feeler.methods.epi.buffer import PredictorBatch
from feeler.methods.epi.transitions import PredictorData
from feeler.networks.mlp import MLP
from feeler.networks.normalizer import RunningNormalizer
from feeler.utils.jit import jit
from feeler.utils.pytree import merge_leading_axes
from feeler.utils.threads import run_concurrently

SEPARATION_MARGIN = 0.1
MAX_GRAD_NORM = 1.0
MAX_BLOCK_TRANSITIONS = 2048
"""The information gain is computed on about this many transitions at a time, which fit in the CPU's cache."""


class Predictors(NamedTuple):
    """Two models of the standardized change in the observation, with their training state.

    Attributes:
        unconditioned_model: f(s, a).
        conditioned_model: f_epi(s, a, z), where z is the embedding of a probe.
        conditioned_optimizer_state: Also covers the encoder, which is trained through `conditioned_model`.
    """

    unconditioned_model: MLP
    conditioned_model: MLP
    input_normalizer: RunningNormalizer
    change_normalizer: RunningNormalizer
    unconditioned_optimizer_state: OptimizerState
    conditioned_optimizer_state: OptimizerState


def create_predictors(
    encoder: Encoder, input_size: int, output_size: int, hidden: Sequence[int], rng: np.random.Generator
) -> Predictors:
    """Create untrained predictors.

    Args:
        encoder: Produces the embeddings.
        input_size: The size of `PredictorData.inputs`.
        output_size: The size of `PredictorData.change`.
        hidden: The layer widths of both models.
        rng: Initializes the weights.
    """
    unconditioned = MLP([input_size, *hidden, output_size], "relu", rng, 0.1)
    conditioned = MLP([input_size + encoder.network.output_size, *hidden, output_size], "relu", rng, 0.1)
    return Predictors(
        unconditioned_model=unconditioned,
        conditioned_model=conditioned,
        input_normalizer=RunningNormalizer.create(input_size),
        change_normalizer=RunningNormalizer.create(output_size),
        unconditioned_optimizer_state=init_optimizer_state(unconditioned),
        conditioned_optimizer_state=init_optimizer_state((encoder.network, conditioned)),
    )


def compute_separation_loss(embeddings: Float[Array, "n size"], bins: Int[Array, " n"]) -> Float[Array, ""]:
    """Compute the loss that separates the embeddings of different bins, and concentrates those of each bin.

    It is the mean over pairs of bins of max(0, 0.1 - |mu_i - mu_j| / sqrt(size)), plus the mean of
    max(0, sigma_i - 0.1), where mu and sigma are the mean and the standard deviation of a bin's embeddings.

    Args:
        embeddings: One embedding for each probe.
        bins: The bin of each probe's task. Each bin that is present has the same weight.

    Returns:
        The loss.
    """
    same_bin = (bins[:, None] == bins[None]).astype(float)
    weight = 1 / same_bin.sum(axis=1)
    mean = weight[:, None] * (same_bin @ embeddings)
    std = jnp.sqrt(weight[:, None] * (same_bin @ (embeddings - mean) ** 2) + 1e-12)
    distance = jnp.sqrt(((mean[:, None] - mean[None]) ** 2).mean(axis=2) + 1e-12)
    pair_weight = (1 - same_bin) * weight[:, None] * weight[None]
    between_bins = (pair_weight * jax.nn.relu(SEPARATION_MARGIN - distance)).sum() / jnp.maximum(pair_weight.sum(), 1)
    within_bins = (weight * jax.nn.relu(std - SEPARATION_MARGIN).mean(axis=1)).sum() / weight.sum()
    return between_bins + within_bins


def compute_information_gain(
    predictors: Predictors, encoder: Encoder, trajectories: Trajectory, held_out: PredictorData
) -> tuple[Float[Array, "tasks trials"], dict[str, Array]]:
    """Compute by how much each probe's embedding reduces the prediction error on its task.

    Args:
        predictors: The two models.
        encoder: Embeds the probes.
        trajectories: An equal number of consecutive probes for each task.
        held_out: Transitions that were not trained on, with the leading axes (tasks, transitions).

    Returns:
        max(0, MSE_f - MSE_f_epi) for each probe, and the mean errors as metrics.
    """
    embeddings = encoder(trajectories).reshape(len(held_out.weight), -1, encoder.network.output_size)
    unconditioned_error = _compute_error(predictors, predictors.unconditioned_model, held_out, None)

    def compute_conditioned_error(task_embeddings: Float[Array, "tasks size"]) -> Array:
        return _compute_error(predictors, predictors.conditioned_model, held_out, task_embeddings)

    max_block_size = max(1, MAX_BLOCK_TRANSITIONS // held_out.weight.size)
    block_size = max(size for size in range(1, max_block_size + 1) if embeddings.shape[1] % size == 0)
    conditioned_error = jax.lax.map(compute_conditioned_error, embeddings.swapaxes(0, 1), batch_size=block_size).T
    gain = jax.nn.relu(unconditioned_error[:, None] - conditioned_error)
    return gain, {"error_plain": unconditioned_error.mean(), "error_informed": conditioned_error.mean()}


def update_predictors(
    predictors: Predictors,
    encoder: Encoder,
    minibatches: PredictorBatch,
    step_count: int,
    learning_rate: float,
    separation_weight: float,
) -> tuple[Predictors, Encoder, Array]:
    """Train the encoder and both models.

    Args:
        predictors: The models.
        encoder: The encoder.
        minibatches: The data. All of it is merged into the normalizers.
        step_count: The number of gradient steps, one on each of the first minibatches.
        learning_rate: The step size.
        separation_weight: The weight of `compute_separation_loss`.

    Returns:
        The updated predictors, the updated encoder, and the mean separation loss.
    """
    predictors, encoder = _update_normalizers(predictors, encoder, minibatches)
    schedule = np.int32(step_count), np.float32(learning_rate)
    conditioned, unconditioned = run_concurrently(
        lambda: _train_conditioned_model(predictors, encoder, minibatches, *schedule, np.float32(separation_weight)),
        lambda: _train_unconditioned_model(predictors, minibatches.transitions, *schedule),
    )
    encoder_network, conditioned_model = conditioned.model
    updated = predictors._replace(
        unconditioned_model=unconditioned.model,
        conditioned_model=conditioned_model,
        unconditioned_optimizer_state=unconditioned.optimizer_state,
        conditioned_optimizer_state=conditioned.optimizer_state,
    )
    return updated, Encoder(encoder.normalizers, encoder_network, encoder.length), conditioned.metrics


def _compute_error(predictors: Predictors, model: MLP, transitions: PredictorData, embeddings: Array | None) -> Array:
    """Return the mean squared error on each row of `transitions`, given one embedding a row. Outliers are masked."""
    inputs = merge_leading_axes(transitions.inputs)
    change = merge_leading_axes(transitions.change)
    features = predictors.input_normalizer(inputs)
    if embeddings is not None:
        features = jnp.concatenate([features, embeddings.repeat(transitions.weight.shape[1], axis=0)], axis=1)
    squared_error = ((model(features) - predictors.change_normalizer(change)) ** 2).mean(axis=1)
    is_outlier = predictors.input_normalizer.is_out_of_range(inputs)
    is_outlier |= predictors.change_normalizer.is_out_of_range(change)
    weight = transitions.weight * ~is_outlier.reshape(transitions.weight.shape)
    return (squared_error.reshape(weight.shape) * weight).sum(axis=1) / jnp.maximum(weight.sum(axis=1), 1)


@jit
def _update_normalizers(
    predictors: Predictors, encoder: Encoder, minibatches: PredictorBatch
) -> tuple[Predictors, Encoder]:
    probes = jax.tree.map(merge_leading_axes, minibatches)
    inputs, change, weight = map(merge_leading_axes, probes.transitions)
    predictors = predictors._replace(
        input_normalizer=predictors.input_normalizer.update(inputs, weight),
        change_normalizer=predictors.change_normalizer.update(change, weight),
    )
    return predictors, encoder.update_normalizers(probes.trajectories)


@jit
def _train_unconditioned_model(
    predictors: Predictors, transitions: PredictorData, step_count: Array, learning_rate: Array
) -> TrainState:
    def compute_loss(model: MLP, index: Array) -> tuple[Array, None]:
        minibatch = jax.tree.map(lambda part: part[index], transitions)
        return _compute_error(predictors, model, minibatch, None).mean(), None

    start = TrainState(predictors.unconditioned_model, predictors.unconditioned_optimizer_state)
    return run_gradient_steps(compute_loss, start, learning_rate, step_count, MAX_GRAD_NORM)


@jit
def _train_conditioned_model(
    predictors: Predictors,
    encoder: Encoder,
    minibatches: PredictorBatch,
    step_count: Array,
    learning_rate: Array,
    separation_weight: Array,
) -> TrainState:
    def compute_loss(networks: tuple[MLP, MLP], index: Array) -> tuple[Array, Array]:
        encoder_network, model = networks
        minibatch = jax.tree.map(lambda part: part[index], minibatches)
        embeddings = Encoder(encoder.normalizers, encoder_network, encoder.length)(minibatch.trajectories)
        separation_loss = compute_separation_loss(embeddings, minibatch.bins)
        prediction_loss = _compute_error(predictors, model, minibatch.transitions, embeddings).mean()
        return prediction_loss + separation_weight * separation_loss, separation_loss

    start = TrainState((encoder.network, predictors.conditioned_model), predictors.conditioned_optimizer_state)
    return run_gradient_steps(compute_loss, start, learning_rate, step_count, MAX_GRAD_NORM)

"""Maximum-likelihood training of the estimator and of the detector's predictor."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.algorithms.batch import compute_masked_mean
from feeler.algorithms.optimizer import TrainState, run_gradient_steps
from feeler.methods.adapt.estimator import Estimator, FilterState, LaplacePosterior
from feeler.methods.adapt.ood_detector import OODDetector
from feeler.methods.adapt.sequences import Sequences
from feeler.networks.mlp import MLP
from feeler.utils.pytree import merge_leading_axes

MAX_GRAD_NORM = 1.0
CHANGE_RAMP_STEPS = 12
"""The loss weight ramps up over these steps after a parameter change. Otherwise one outlier would reset the filter."""


class Minibatch(NamedTuple):
    """The data of one gradient step.

    Attributes:
        sequences: The steps.
        initial_state: The filter state before each sequence.
        is_swapped: Whether that state is another environment's, which simulates a parameter change.
    """

    sequences: Sequences
    initial_state: FilterState
    is_swapped: Bool[Array, " n"]


def run_filter(
    estimator: Estimator,
    initial_state: FilterState,
    inputs: Float[Array, "time n inputs"],
    trial_done: Bool[Array, "time n"],
    varying_count: int,
) -> LaplacePosterior:
    """Run the estimator over sequences. Only the filter update is sequential.

    Args:
        estimator: The estimator.
        initial_state: The filter state before the first step.
        inputs: The normalized history after each step.
        trial_done: The steps after which the filter state is cleared.
        varying_count: The number of estimated parameters.

    Returns:
        The posterior after each step, with time and environment merged into one axis.
    """
    evidence = estimator.compute_evidence(merge_leading_axes(inputs))
    evidence = jax.tree.map(lambda array: array.reshape(*trial_done.shape, -1), evidence)

    def filter_step(state: FilterState, step: tuple[FilterState, Array]) -> tuple[FilterState, FilterState]:
        step_evidence, keep_mask = step
        state = estimator.update_filter(state, step_evidence)
        return FilterState(keep_mask * state.mean, keep_mask * state.precision), state

    _, states = jax.lax.scan(jax.checkpoint(filter_step), initial_state, (evidence, 1.0 - trial_done[:, :, None]))
    return estimator.decode_posterior(jax.tree.map(merge_leading_axes, states), varying_count)


def update_estimator_models(
    estimator: TrainState, predictor: TrainState, ood_detector: OODDetector, minibatch: Minibatch, learning_rate: Array
) -> tuple[TrainState, TrainState]:
    """Take one gradient step on each model.

    Args:
        estimator: An `Estimator` with its optimizer state.
        predictor: The detector's predictor with its optimizer state.
        ood_detector: The detector. Its own predictor is not used.
        minibatch: The data.
        learning_rate: The step size.

    Returns:
        The new `estimator` and `predictor`, whose `metrics` are their mean negative log likelihoods.
    """
    sequences = minibatch.sequences
    trial_done = sequences.trial_done
    varying_count = sequences.true_parameters.shape[-1]
    inputs = estimator.model.encoder.normalize_inputs(jax.tree.map(merge_leading_axes, sequences.histories))
    ramp = np.minimum((1 + np.arange(len(trial_done), dtype=np.float32)) / CHANGE_RAMP_STEPS, 1) ** 2

    def compute_estimator_loss(model: Estimator, _: Array) -> tuple[Array, Array]:
        step_inputs = inputs.reshape(*trial_done.shape, -1)
        posterior = run_filter(model, minibatch.initial_state, step_inputs, trial_done, varying_count)
        weight = sequences.weight * jnp.where(minibatch.is_swapped[None], ramp[:, None], 1)
        nll = posterior.compute_nll(merge_leading_axes(sequences.true_parameters))
        return _compute_beta_nll(nll, posterior.scale, weight)

    def compute_predictor_loss(network: MLP, _: Array) -> tuple[Array, Array]:
        detector = eqx.tree_at(lambda tree: tree.predictor, ood_detector, network)
        residuals, scale = detector.compute_residuals(inputs, merge_leading_axes(sequences.posterior))
        return _compute_beta_nll(residuals + jnp.log(scale), scale, sequences.weight)

    return (
        run_gradient_steps(compute_estimator_loss, estimator, learning_rate, 1, MAX_GRAD_NORM),
        run_gradient_steps(compute_predictor_loss, predictor, learning_rate, 1, MAX_GRAD_NORM),
    )


def _compute_beta_nll(nll: Array, scale: Array, weight: Array) -> tuple[Array, Array]:
    """Return the mean of `nll` weighted by `sqrt(scale)` (Seitzer et al. 2022), and its plain mean.

    The plain likelihood's gradient is dominated by the outputs that are already predicted well.
    """
    column_weight = 1 / max(nll.shape[1], 1)
    weighted_nll = (nll * jax.lax.stop_gradient(jnp.sqrt(scale))).sum(axis=1)
    loss = column_weight * compute_masked_mean(weighted_nll, weight.ravel())
    return loss, column_weight * compute_masked_mean(nll.sum(axis=1), weight.ravel())

"""Adam with gradient clipping."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Array, Int, PyTree

_ADAM = optax.scale_by_adam(eps=1e-5)

type LossFunction = Callable[[PyTree, Array], tuple[Array, PyTree]]
"""Maps a model and the index of the gradient step to the loss and its metrics."""


class OptimizerState(NamedTuple):
    """Adam's state. The moments have the model's structure, so that checkpoints store them by key."""

    count: Int[Array | np.ndarray, ""]  # type: ignore[assignment]
    first_moment: PyTree
    second_moment: PyTree


class TrainState(NamedTuple):
    """A model with its optimizer state. `metrics` are the means over the gradient steps that produced it."""

    model: PyTree
    optimizer_state: OptimizerState
    metrics: PyTree = None


def init_optimizer_state(model: PyTree) -> OptimizerState:
    """Return the optimizer state of `model` before its first step."""
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), model)
    return OptimizerState(np.zeros((), np.int32), zeros, zeros)


def run_gradient_steps(
    loss_function: LossFunction, start: TrainState, learning_rate: Array, step_count: ArrayLike, max_grad_norm: float
) -> TrainState:
    """Minimize `loss_function` with Adam.

    The weights are one flat vector inside the loop, so that a step is a few large operations instead of many small.

    Args:
        loss_function: The loss to differentiate.
        start: The model and its optimizer state.
        learning_rate: The step size.
        step_count: The number of steps, which may be traced, and 0.
        max_grad_norm: The gradient is scaled down to this norm.

    Returns:
        The state after those steps.
    """
    initial_weights, unflatten = ravel_pytree(start.model)
    count, first_moment, second_moment = start.optimizer_state
    initial_adam = optax.ScaleByAdamState(count, ravel_pytree(first_moment)[0], ravel_pytree(second_moment)[0])

    @jax.jit  # so that finding the shape of the metrics does not trace the loss twice
    def compute_gradient(weights: Array, index: Array) -> tuple[Array, PyTree]:
        gradient, metrics = jax.grad(loss_function, has_aux=True)(unflatten(weights), index)
        return ravel_pytree(gradient)[0], metrics

    def take_step(index: Array, carry: tuple[Array, optax.OptState, PyTree]) -> tuple[Array, optax.OptState, PyTree]:
        weights, adam, metric_sums = carry
        gradient, metrics = compute_gradient(weights, index)
        gradient *= max_grad_norm / jnp.maximum(jnp.linalg.norm(gradient), max_grad_norm)
        direction, adam = _ADAM.update(gradient, adam)
        return weights - learning_rate * direction, adam, jax.tree.map(jnp.add, metric_sums, metrics)

    _, metric_shapes = compute_gradient.eval_shape(initial_weights, np.int32(0))
    initial_carry = initial_weights, initial_adam, jax.tree.map(jnp.zeros_like, metric_shapes)
    weights, adam, metric_sums = jax.lax.fori_loop(np.int32(0), jnp.int32(step_count), take_step, initial_carry)
    metrics = jax.tree.map(lambda total: total / jnp.maximum(step_count, 1), metric_sums)
    return TrainState(unflatten(weights), OptimizerState(adam.count, unflatten(adam.mu), unflatten(adam.nu)), metrics)

"""Supervised training with SOAP (Vyas et al. 2024): Adam in the eigenbasis of each weight matrix's gradients.

On the small, ill-conditioned regression problems of system identification, its error after a few thousand steps is
about a tenth of Adam's. Optax does not have it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PyTree

from feeler.algorithms.batch import gather_rows
from feeler.utils.jit import jit_static

REFRESH_STEPS = 50
"""The number of gradient steps between two eigendecompositions."""
WARMUP_REFRESHES = 3
MOMENTUM = 0.95
VARIANCE_DECAY = 0.99

type SupervisedLoss = Callable[..., Array]
"""Maps a model, and a minibatch of each array of the dataset, to the loss. It must be hashable."""


class _LeafState(NamedTuple):
    """The state of one weight matrix. A vector is a matrix with one row.

    Attributes:
        momentum: The first moment of the gradient.
        variance: Its second moment, in the basis `rotations`.
        covariances: The decaying sums of the products of its rows, and of its columns.
        rotations: Their eigenvectors at the latest refresh.
    """

    momentum: Array | np.ndarray
    variance: Array | np.ndarray
    covariances: tuple[Array | np.ndarray, ...]
    rotations: tuple[Array | np.ndarray, ...]


def minimize_loss[Model](
    loss: SupervisedLoss, model: Model, dataset: tuple[PyTree, ...], minibatches: np.ndarray, learning_rate: float
) -> tuple[Model, float]:
    """Train `model` with a learning rate that anneals to 0.

    Args:
        loss: The function to minimize.
        model: The initial model.
        dataset: Arrays with one row for each example.
        minibatches: The row indices of each gradient step. Their number is a multiple of `REFRESH_STEPS`.
        learning_rate: The largest step size.

    Returns:
        The model, and the mean loss of the last steps.
    """
    states = [_init_leaf_state(np.atleast_2d(leaf).shape) for leaf in jax.tree.leaves(model)]
    model, dataset = jax.device_put((model, dataset))
    chunks = minibatches.astype(np.int32).reshape(-1, REFRESH_STEPS, minibatches.shape[1])
    for index, chunk in enumerate(chunks):
        schedule = min(1, (index + 1) / WARMUP_REFRESHES) * (1 - (index + 0.5) / len(chunks)) ** 1.5
        step_counts = index * REFRESH_STEPS + np.arange(1, REFRESH_STEPS + 1)
        rates = (learning_rate * schedule * np.sqrt(1 - VARIANCE_DECAY**step_counts)).astype(np.float32)
        (model, states), losses = _run_steps(loss, model, jax.device_put(states), dataset, chunk, rates)
        states = [_refresh_basis(state) for state in jax.device_get(states)]
    return model, float(np.asarray(losses).mean())


def _init_leaf_state(shape: tuple[int, ...]) -> _LeafState:
    zeros = np.zeros(shape, np.float32)
    identities = tuple(np.eye(size, dtype=np.float32) for size in shape)
    return _LeafState(zeros, zeros, tuple(0 * identity for identity in identities), identities)


def _refresh_basis(state: _LeafState) -> _LeafState:
    left, right = (np.linalg.eigh(covariance).eigenvectors for covariance in state.covariances)
    old_left, old_right = state.rotations
    variance = (left.T @ old_left) ** 2 @ state.variance @ (old_right.T @ right) ** 2
    return state._replace(variance=variance, rotations=(left, right))


def _update_leaf(state: _LeafState, gradient: Array) -> tuple[_LeafState, Array]:
    """Return the state after `gradient`, and the direction of the step."""
    matrix = jnp.atleast_2d(gradient)
    left, right = state.rotations
    momentum = MOMENTUM * state.momentum + (1 - MOMENTUM) * matrix
    variance = VARIANCE_DECAY * state.variance + (1 - VARIANCE_DECAY) * (left.T @ matrix @ right) ** 2
    direction = left @ (left.T @ momentum @ right / (jnp.sqrt(variance) + 1e-8)) @ right.T
    products = matrix @ matrix.T, matrix.T @ matrix
    covariances = tuple(VARIANCE_DECAY * old + new for old, new in zip(state.covariances, products, strict=True))
    return _LeafState(momentum, variance, covariances, state.rotations), direction.reshape(gradient.shape)


@jit_static
def _run_steps(
    loss: SupervisedLoss,
    model: PyTree,
    states: list[_LeafState],
    dataset: tuple[PyTree, ...],
    minibatches: Int[Array, "steps minibatch"],
    rates: Array,
) -> tuple[tuple[PyTree, list[_LeafState]], Array]:
    def take_step(
        carry: tuple[PyTree, list[_LeafState]], step: tuple[Array, Array]
    ) -> tuple[tuple[PyTree, list[_LeafState]], Array]:
        model, states = carry
        rows, rate = step
        value, gradient = jax.value_and_grad(loss)(model, *gather_rows(dataset, rows))
        # With a unit norm, a minibatch of outliers moves the weights no further than any other.
        leaves, structure = jax.tree.flatten(optax.tree.scale(1 / (optax.tree.norm(gradient) + 1e-9), gradient))
        new_states, directions = zip(*map(_update_leaf, states, leaves, strict=True), strict=True)
        return (optax.tree.add_scale(model, -rate, jax.tree.unflatten(structure, directions)), list(new_states)), value

    return jax.lax.scan(take_step, (model, states), (minibatches, rates))

"""The multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.utils.errors import InputError

MAX_WEIGHT_COUNT = 2**26


def create_zeros(*shape: int) -> Array:
    """Return float32 zeros of `shape` without compiling, which costs tens of milliseconds for each eager operation."""
    return jax.device_put(np.zeros(shape, np.float32))


class MLP(eqx.Module):
    """Dense layers with orthogonal initial weights. The last layer is linear."""

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    activation: str = eqx.field(static=True)

    def __init__(self, sizes: Sequence[int], activation: str, rng: np.random.Generator, last_gain: float = 1.0) -> None:
        """Create an untrained network.

        Args:
            sizes: The widths of the input, the hidden layers and the output.
            activation: The name of the activation function in `jax.nn`.
            rng: Initializes the weights.
            last_gain: The scale of the last layer's weights.

        Raises:
            InputError: If it has more than `MAX_WEIGHT_COUNT` weights.
        """
        shapes = list(pairwise(sizes))
        if sum(inputs * outputs for inputs, outputs in shapes) > MAX_WEIGHT_COUNT:
            raise InputError(f"A network of sizes {list(sizes)} is over the limit of {MAX_WEIGHT_COUNT:,} weights.")
        gains = [2**0.5] * (len(shapes) - 1) + [last_gain]
        self.weights = tuple(_sample_orthogonal(rng, *shape, gain) for shape, gain in zip(shapes, gains, strict=True))
        self.biases = tuple(create_zeros(size) for size in sizes[1:])
        self.activation = activation

    @property
    def output_size(self) -> int:
        """The width of the last layer."""
        return self.biases[-1].shape[-1]

    def __call__(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch outputs"]:
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            x = getattr(jax.nn, self.activation)(x @ weight + bias[None])
        return x @ self.weights[-1] + self.biases[-1][None]

    def zero_input_weights(self, mask: Bool[Array, " inputs"]) -> MLP:
        """Return a copy whose weights on the inputs in `mask` are zero. They may have a leading ensemble axis."""
        first = self.weights[0]
        row_mask = mask.reshape(*[1] * (first.ndim - 2), -1, 1)
        return eqx.tree_at(lambda network: network.weights[0], self, jnp.where(row_mask, 0, first))


def _sample_orthogonal(rng: np.random.Generator, row_count: int, column_count: int, gain: float) -> Array:
    q, r = np.linalg.qr(rng.standard_normal((max(row_count, column_count), min(row_count, column_count))))
    q = q * np.sign(np.diag(r))
    return jax.device_put(np.ascontiguousarray(gain * (q if row_count >= column_count else q.T), np.float32))

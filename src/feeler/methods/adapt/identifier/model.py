"""A one-step model that is linear in a latent function of the task, so that inference on it is linear regression."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.networks.mlp import MLP, create_zeros

MIN_NOISE_SCALE = 5e-4
MAX_LOG_NOISE_SCALE = 2.0
FIXED_OUTPUT_COUNT = 3
"""The model gives an offset and two scales for each output, and then its sensitivities."""


class Prediction(NamedTuple):
    """A distribution of the standardized change of the observation. Its mean is `offset + sensitivity @ latent`.

    Attributes:
        offset: The mean for a latent of zeros.
        sensitivity: The derivative of the mean by the latent.
        noise_scale: The typical error, for a task with an average error level.
        tail_scale: The standard deviation of a normal distribution with the same 99% quantile as that error.
    """

    offset: Float[Array, "n outputs"]
    sensitivity: Float[Array, "n outputs latent"]
    noise_scale: Float[Array, "n outputs"]
    tail_scale: Float[Array, "n outputs"]

    def compute_mean(self, latent: Float[Array, "n latent"]) -> Float[Array, "n outputs"]:
        """Return the expected change for `latent`."""
        return self.offset + (self.sensitivity * latent[:, None]).sum(axis=2)


class ResidualMLP(eqx.Module):
    """A linear map plus an MLP. It represents a linear function exactly, and extrapolates it."""

    linear: Float[Array, "inputs outputs"]
    network: MLP

    @classmethod
    def create(cls, sizes: list[int], rng: np.random.Generator, last_gain: float = 0.1) -> ResidualMLP:
        """Create an untrained network with layers of `sizes`, from the input to the output."""
        return cls(create_zeros(sizes[0], sizes[-1]), MLP(sizes, "silu", rng, last_gain))

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        return x @ self.linear + self.network(x)

    def prepend_affine(self, center: np.ndarray, matrix: np.ndarray) -> ResidualMLP:
        """Return the network that computes `self((x - center) @ matrix)`."""
        weights = [np.asarray(weight, float) for weight in self.network.weights]
        biases = [np.asarray(bias, float) for bias in self.network.biases]
        linear = matrix @ np.asarray(self.linear, float)
        weights[0] = matrix @ weights[0]
        biases[0] = biases[0] - center @ weights[0]
        biases[-1] = biases[-1] - center @ linear
        return self._replace_arrays(linear, weights, biases)

    def append_linear(self, matrix: np.ndarray) -> ResidualMLP:
        """Return the network that computes `self(x) @ matrix`."""
        weights = [*self.network.weights[:-1], np.asarray(self.network.weights[-1]) @ matrix]
        biases = [*self.network.biases[:-1], np.asarray(self.network.biases[-1]) @ matrix]
        return self._replace_arrays(np.asarray(self.linear) @ matrix, weights, biases)

    def _replace_arrays(self, linear: np.ndarray, weights: list, biases: list) -> ResidualMLP:
        def convert(arrays: list) -> tuple[np.ndarray, ...]:
            return tuple(np.asarray(array, np.float32) for array in arrays)

        return eqx.tree_at(
            lambda model: (model.linear, model.network.weights, model.network.biases),
            self,
            (linear.astype(np.float32), convert(weights), convert(biases)),
        )


def split_prediction(output: Float[Array, "n width"], output_size: int) -> Prediction:
    """Interpret the `output` of a model of `output_size` observation elements."""
    parts = output.reshape(-1, output_size, output.shape[1] // output_size)
    scales = MIN_NOISE_SCALE + jnp.exp(jnp.minimum(parts[:, :, 1:FIXED_OUTPUT_COUNT] - 1, MAX_LOG_NOISE_SCALE))
    return Prediction(parts[:, :, 0], parts[:, :, FIXED_OUTPUT_COUNT:], scales[:, :, 0], scales[:, :, 1])

"""The network that encodes a few transitions: a probe, or the latest steps of an episode."""

from collections.abc import Sequence
from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from feeler.agents.controller import EncoderFactory
from feeler.agents.history_buffer import HistoryBuffer
from feeler.agents.probing_controller import Trajectory, get_column_steps
from feeler.agents.spec import AgentSpec
from feeler.networks.mlp import MLP
from feeler.networks.normalizer import RunningNormalizer
from feeler.utils.errors import InputError
from feeler.utils.jit import use_float32


class EncoderNetwork(Protocol):
    """A user's own network for the encoder: an Equinox module whose float arrays are trained."""

    def __init__(self, steps: int, width: int, outputs: int, key: PRNGKeyArray) -> None: ...

    def __call__(self, transitions: Float[Array, "steps width"]) -> Float[Array, " outputs"]:
        """A row is a step's observation, action and change, standardized. It is zero if the step has not happened."""


class CustomEncoderAdapter(eqx.Module):
    """Gives an `EncoderNetwork` the interface of the built-in MLP."""

    parameters: PyTree
    static_part: PyTree = eqx.field(static=True)
    step_count: int = eqx.field(static=True)
    widths: tuple[int, ...] = eqx.field(static=True)
    output_size: int = eqx.field(static=True)

    def __init__(
        self,
        factory: EncoderFactory,
        step_count: int,
        widths: tuple[int, ...],
        output_size: int,
        rng: np.random.Generator,
    ) -> None:
        """Instantiate `factory` for `step_count` transitions whose parts have `widths`.

        Raises:
            InputError: If the module holds other arrays than floats, or does not return `output_size` values.
        """
        with use_float32():
            module = factory(step_count, sum(widths), output_size, jax.random.key(rng.integers(2**31)))
        self.parameters, self.static_part = eqx.partition(module, eqx.is_inexact_array)
        self.step_count = step_count
        self.widths = widths
        self.output_size = output_size
        if not jax.tree.leaves(self.parameters) or any(map(eqx.is_array, jax.tree.leaves(self.static_part))):
            raise InputError("An encoder is an equinox.Module that holds float arrays, and no others. Make it one.")
        shape = jax.eval_shape(self, np.zeros((1, step_count * sum(widths)), np.float32)).shape[1:]
        if shape != (output_size,):
            raise InputError(f"The encoder returns shape {shape}. Make it return ({output_size},), its `outputs`.")

    def __call__(self, x: Float[Array, "n steps*width"]) -> Float[Array, "n outputs"]:
        parts = jnp.split(x, self.step_count * np.cumsum(self.widths[:-1]), axis=1)
        by_step = [part.reshape(-1, self.step_count, part.shape[1] // self.step_count) for part in parts]
        return jax.vmap(eqx.combine(self.parameters, self.static_part))(jnp.concatenate(by_step, axis=2))


class Encoder(eqx.Module):
    """A network on `length` transitions.

    Attributes:
        normalizers: For the observations, the actions and the changes. The dynamics show in the changes, which are
            small, so they are standardized separately.
    """

    normalizers: tuple[RunningNormalizer, ...]
    network: MLP | CustomEncoderAdapter
    length: int = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        spec: AgentSpec,
        length: int,
        hidden: Sequence[int],
        output_size: int,
        rng: np.random.Generator,
        factory: EncoderFactory | None = None,
    ) -> Encoder:
        """Create an untrained encoder.

        Args:
            spec: Gives the spaces.
            length: The number of transitions.
            hidden: The layer widths of the built-in MLP.
            output_size: The size of the result.
            rng: Initializes the weights.
            factory: The user's class, which replaces that MLP.
        """
        widths = spec.observations.size, spec.actions.size, spec.observations.size
        normalizers = tuple(RunningNormalizer.create(width) for width in widths)
        if factory is not None:
            return cls(normalizers, CustomEncoderAdapter(factory, length, widths, output_size, rng), length)
        return cls(normalizers, MLP([length * sum(widths), *hidden, output_size], "relu", rng, last_gain=0.1), length)

    def __call__(self, steps: Trajectory | HistoryBuffer) -> Float[Array, "n outputs"]:
        return self.network(self.normalize_inputs(steps))

    def normalize_inputs(self, steps: Trajectory | HistoryBuffer) -> Float[Array, "n inputs"]:
        """Return all observations of `steps`, all actions and then all changes; zeros for steps not yet taken."""
        parts = steps.split_transitions(self.length)
        is_valid = np.hstack([get_column_steps(self.length, part) for part in parts]) < steps.step_count[:, None]
        normalizer = RunningNormalizer.concatenate([part for part in self.normalizers for _ in range(self.length)])
        return jnp.where(is_valid, normalizer(jnp.concatenate(parts, axis=1)), 0)

    def is_out_of_range(self, history: HistoryBuffer) -> Bool[Array, " n"]:
        """Return the rows of `history` whose newest observation is far outside the training distribution."""
        normalizer = self.normalizers[0]
        return normalizer.is_out_of_range(history.observations[:, : len(normalizer.mean)])

    def update_normalizers(self, steps: Trajectory | HistoryBuffer) -> Encoder:
        """Return a copy with `steps` merged into the normalizers."""
        is_valid = (steps.step_count[:, None] > np.arange(self.length, dtype=np.float32)[None]).ravel()
        normalizers = tuple(
            normalizer.update(part.reshape(len(is_valid), -1), is_valid.astype(float))
            for part, normalizer in zip(steps.split_transitions(self.length), self.normalizers, strict=True)
        )
        return Encoder(normalizers, self.network, self.length)

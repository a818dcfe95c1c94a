"""The interface for the equations of a JAX simulator."""

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Array, Bool, Float

from feeler.core.parameter_space import Parameter
from feeler.simulators.base import SimulatorSpaces
from feeler.simulators.jax.drawing import Stroke
from feeler.simulators.rng import BatchArray, BatchRNG

type ParameterValues = Mapping[str, BatchArray]
"""Every parameter by name: a scalar, or one value per simulation."""
type StepOutput = tuple[Float[Array, "n state"], Float[Array, " n"], Bool[Array, " n"]]


class Dynamics(abc.ABC):
    """Pure, batched JAX functions that define a simulator.

    Attributes:
        nominal: The default value of each parameter.
        may_be_zero: The parameters that may be 0. All others must be positive.
        horizon: The time limit in steps.
        period: The duration of a step in seconds, if it has one.
    """

    nominal: ClassVar[Mapping[str, float]]
    may_be_zero: ClassVar[frozenset[str]] = frozenset()
    horizon: ClassVar[int]
    period: ClassVar[float | None] = None

    @abc.abstractmethod
    def get_spaces(self, highest: Mapping[str, float]) -> SimulatorSpaces:
        """Return the spaces, given the `highest` value that each parameter takes."""

    @abc.abstractmethod
    def start(self, random: BatchRNG) -> Float[Array, "n state"]:
        """Sample initial states from `random`."""

    @abc.abstractmethod
    def step(self, state: Float[Array, "n state"], action: Array, values: ParameterValues) -> StepOutput:
        """Apply `action` to `state` under `values`, and return the next state, the reward and the termination flag."""

    @abc.abstractmethod
    def observe(self, state: Float[Array, "n state"], random: BatchRNG) -> Float[Array, "n observation"]:
        """Return the observation of `state`, with any sensor noise sampled from `random`."""

    def draw_strokes(self, state: np.ndarray, values: ParameterValues, highest: ParameterValues) -> list[Stroke]:
        """Draw one simulation.

        Args:
            state: Its state.
            values: Its parameters.
            highest: The highest parameter values among the simulations that are shown, for a common scale.

        Returns:
            The strokes, or an empty list if the simulator cannot be rendered.
        """
        return []

    def get_values(self, columns: Sequence[Parameter], tasks: BatchArray) -> ParameterValues:
        """Return the absolute value of every parameter: from `tasks` for those in `columns`, and otherwise nominal."""
        values = dict(self.nominal)
        for column, parameter in enumerate(columns):
            values[parameter.name] = tasks[..., column] * (self.nominal[parameter.name] if parameter.relative else 1)
        return values

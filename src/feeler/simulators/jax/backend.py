"""The back end that runs a `Dynamics`."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL.Image import Image

from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.simulators.base import BatchedSimulation, OptimalReturnSolver, SimulatorBackend, SimulatorSpaces, StepResult
from feeler.simulators.jax.drawing import render_strokes
from feeler.simulators.jax.dynamics import Dynamics
from feeler.simulators.jax.replay import JaxReplayer
from feeler.simulators.rng import BatchRNG
from feeler.utils.errors import InputError, UnknownNameError
from feeler.utils.pytree import tree_where


@dataclass(frozen=True)
class JaxSimulation(BatchedSimulation):
    """A batch of `dynamics`, whose tasks have the given `columns`."""

    dynamics: Dynamics
    columns: tuple[Parameter, ...]
    is_jittable: ClassVar[bool] = True

    def reset(self, state: Array | None, mask: Array, tasks: Array, random: BatchRNG) -> tuple[Array, Array]:
        initial_state = self.dynamics.start(random)
        state = initial_state if state is None else tree_where(mask, initial_state, state)
        return state, self.dynamics.observe(initial_state, random)

    def step(self, state: Array, action: Array, tasks: Array, random: BatchRNG) -> tuple[Array, StepResult]:
        state, reward, terminated = self.dynamics.step(state, action, self.dynamics.get_values(self.columns, tasks))
        all_false = jnp.zeros_like(terminated)
        return state, StepResult(self.dynamics.observe(state, random), reward, terminated, all_false, all_false, {})

    def render_frames(self, state: Array, tasks: np.ndarray, width: int, height: int) -> list[Image] | None:
        max_values = self.dynamics.get_values(self.columns, tasks.max(axis=0))
        drawings = [
            self.dynamics.draw_strokes(row, self.dynamics.get_values(self.columns, task), max_values)
            for row, task in zip(np.asarray(state), tasks, strict=True)
        ]
        return [render_strokes(strokes, width, height) for strokes in drawings] if drawings[0] else None


class JaxBackend(SimulatorBackend):
    """Describes `dynamics` as a simulator that runs inside the compiled training step."""

    is_jittable = True
    observes_state = True

    def __init__(self, dynamics: Dynamics, optimum: OptimalReturnSolver | None = None) -> None:
        self.dynamics = dynamics
        self.horizon = dynamics.horizon
        self.period = dynamics.period
        self.optimum = optimum

    def expand_wildcard(self, pattern: str, relative: bool) -> list[str]:
        names = [name for name in fnmatch.filter(self.dynamics.nominal, pattern) if "." not in name]
        if not names:
            raise UnknownNameError("parameter", pattern, self.dynamics.nominal)
        return names

    def get_nominal_value(self, name: str) -> float:
        if name not in self.dynamics.nominal:
            raise UnknownNameError("parameter", name, self.dynamics.nominal)
        return self.dynamics.nominal[name]

    def validate_parameter(self, parameter: Parameter) -> Parameter:
        self.get_nominal_value(parameter.name)
        may_be_zero = parameter.name in self.dynamics.may_be_zero
        if parameter.low < 0 or (parameter.low == 0 and not may_be_zero):
            limit = "0 or more" if may_be_zero else "above 0"
            raise InputError(f"{parameter.name} cannot be {parameter.low:g}. Keep it {limit}.")
        return parameter

    def get_spaces(self, parameter_spaces: Sequence[ParameterSpace]) -> SimulatorSpaces:
        upper_bounds = [self.dynamics.get_values(space.parameters, space.high) for space in parameter_spaces]
        max_values = {name: max(float(values[name]) for values in upper_bounds) for name in upper_bounds[0]}
        return self.dynamics.get_spaces(max_values)

    def create_simulation(
        self, parameter_space: ParameterSpace, size: int, spaces: SimulatorSpaces
    ) -> BatchedSimulation:
        return JaxSimulation(self.dynamics, _get_columns(parameter_space))

    def create_replayer(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> JaxReplayer:
        return JaxReplayer(self.dynamics, _get_columns(parameter_space), spaces)


def _get_columns(parameter_space: ParameterSpace) -> tuple[Parameter, ...]:
    """Without their bounds, spaces with the same columns give equal simulations, which share compiled code."""
    return tuple(Parameter(parameter.name, 0, 0, parameter.relative) for parameter in parameter_space.parameters)

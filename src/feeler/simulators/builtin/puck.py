"""One shot at a puck that must stop on a target. Nothing after the shot can correct it.

The first action is an impulse J, which gives the puck the speed J / m. Friction then stops it after

    d = (J / m)^2 / (2 mu g),

so the best shot at a target at distance d is J = m sqrt(2 mu g d). The return is the negative distance from
the target, in meters. The agent observes the slide through noisy sensors, which helps only in a later episode.
"""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.core.parameter_space import ParameterSpace
from feeler.core.spaces import ContinuousActionSpace, ObservationSpace
from feeler.simulators.base import OptimalReturnSolver, SimulatorSpaces
from feeler.simulators.jax.drawing import BLUE, GRAY, GREEN, Stroke
from feeler.simulators.jax.dynamics import Dynamics, ParameterValues, StepOutput
from feeler.simulators.rng import BatchArray, BatchRNG

GRAVITY = 9.81
DT = 0.1
HORIZON = 12
MAX_IMPULSE = 5.0
TARGET_RANGE = (0.8, 1.2)
POSITION_NOISE = 0.03
SPEED_NOISE = 0.05


def compute_slide_distance(impulse: BatchArray, values: ParameterValues) -> BatchArray:
    """Return the distance that the puck slides after `impulse`, under the parameter `values`."""
    return (impulse / values["mass"]) ** 2 / (2 * values["friction"] * GRAVITY)


def compute_optimal_impulse(target: BatchArray, values: ParameterValues) -> BatchArray:
    """Return the feasible impulse that stops the puck nearest to `target`, under the parameter `values`."""
    return (values["mass"] * (2 * values["friction"] * GRAVITY * target) ** 0.5).clip(0, MAX_IMPULSE)


class Puck(Dynamics):
    """The state is the position, speed, target and step count. The observation flags the first step instead."""

    nominal: ClassVar[Mapping[str, float]] = {"mass": 1.0, "friction": 0.3}
    horizon = HORIZON
    period = DT

    def get_spaces(self, highest: Mapping[str, float]) -> SimulatorSpaces:
        return SimulatorSpaces(
            ObservationSpace.create_vector(4), ContinuousActionSpace.from_bounds([0.0], [MAX_IMPULSE])
        )

    def start(self, random: BatchRNG) -> Float[Array, "n 4"]:
        return random.uniform(*TARGET_RANGE) * np.array([[0.0, 0.0, 1.0, 0.0]])

    def step(self, state: Float[Array, "n 4"], action: Array, values: ParameterValues) -> StepOutput:
        position, speed, target, step_count = state.T
        impulse = jnp.where(step_count == 0, jnp.clip(action[:, 0], 0, MAX_IMPULSE), 0)
        reward = jnp.where(step_count == 0, -jnp.abs(compute_slide_distance(impulse, values) - target), 0)
        speed = speed + impulse / values["mass"]
        deceleration = values["friction"] * GRAVITY
        slide_time = jnp.minimum(DT, speed / deceleration)
        position = position + speed * slide_time - deceleration * slide_time**2 / 2
        speed = jnp.maximum(speed - deceleration * DT, 0)
        return jnp.stack([position, speed, target, step_count + 1], axis=1), reward, step_count + 1 >= HORIZON

    def observe(self, state: Float[Array, "n 4"], random: BatchRNG) -> Float[Array, "n 4"]:
        measurement = state[:, :2] + random.normal(2) * np.array([[POSITION_NOISE, SPEED_NOISE]])
        return jnp.concatenate([measurement, state[:, 2:3], state[:, 3:] == 0], axis=1)

    def draw_strokes(self, state: np.ndarray, values: ParameterValues, highest: ParameterValues) -> list[Stroke]:
        puck, target = 1.2 * state[[0, 2]] - 1.2
        return [
            Stroke(-1.2, 1.3, 0.005, GRAY),
            Stroke(target - 0.3j, target + 0.3j, 0.01, GREEN),
            Stroke(puck, puck, 0.08, BLUE),
        ]


class PuckOptimum(OptimalReturnSolver):
    """The closed-form optimal return."""

    def compute_returns(
        self, parameter_space: ParameterSpace, tasks: np.ndarray, seeds: np.ndarray, horizon: int
    ) -> np.ndarray:
        puck = Puck()
        target = puck.start(BatchRNG(seeds, np.zeros_like(seeds)))[:, 2]
        values = puck.get_values(parameter_space.parameters, tasks)
        return -np.abs(compute_slide_distance(compute_optimal_impulse(target, values), values) - target)

"""A motorized rod to swing up and balance: the equations of Gymnasium's Pendulum-v1."""

import math
from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.core.spaces import ContinuousActionSpace, ObservationSpace
from feeler.simulators.base import SimulatorSpaces
from feeler.simulators.jax.drawing import BLUE, GRAY, Stroke
from feeler.simulators.jax.dynamics import Dynamics, ParameterValues, StepOutput
from feeler.simulators.rng import BatchRNG

DT = 0.05
MAX_SPEED = 8.0


def step_pendulum(angle: Array, speed: Array, torque: Array, values: ParameterValues) -> tuple[Array, Array, Array]:
    """Advance the pendulum by one step. The arrays broadcast against each other.

    Args:
        angle: The angle from upright, in [-pi, pi].
        speed: The angular velocity.
        torque: The action. It is clipped to `max_torque`.
        values: The pendulum's parameters.

    Returns:
        The next angle, the next angular velocity, and the reward.
    """
    length = values["length"]
    torque = jnp.clip(torque, -values["max_torque"], values["max_torque"])
    reward = -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2)
    acceleration = 1.5 * values["gravity"] / length * jnp.sin(angle) + 3 / (values["mass"] * length**2) * torque
    speed = jnp.clip(speed + acceleration * DT, -MAX_SPEED, MAX_SPEED)
    angle = angle + speed * DT
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi)), speed, reward


class Pendulum(Dynamics):
    """The state is the angle and the angular velocity. The observation has the angle as its cosine and sine."""

    nominal: ClassVar[Mapping[str, float]] = {"length": 1.0, "mass": 1.0, "gravity": 10.0, "max_torque": 2.0}
    may_be_zero = frozenset({"gravity"})
    horizon = 200
    period = DT

    def get_spaces(self, highest: Mapping[str, float]) -> SimulatorSpaces:
        limit = highest["max_torque"]
        return SimulatorSpaces(ObservationSpace.create_vector(3), ContinuousActionSpace.from_bounds([-limit], [limit]))

    def start(self, random: BatchRNG) -> Float[Array, "n 2"]:
        return random.uniform([-math.pi, -1.0], [math.pi, 1.0], size=2)

    def step(self, state: Float[Array, "n 2"], action: Array, values: ParameterValues) -> StepOutput:
        angle, speed, reward = step_pendulum(state[:, 0], state[:, 1], action[:, 0], values)
        return jnp.stack([angle, speed], axis=1), reward, jnp.zeros(len(state), bool)

    def observe(self, state: Float[Array, "n 2"], random: BatchRNG) -> Float[Array, "n 3"]:
        return jnp.stack([jnp.cos(state[:, 0]), jnp.sin(state[:, 0]), state[:, 1]], axis=1)

    def draw_strokes(self, state: np.ndarray, values: ParameterValues, highest: ParameterValues) -> list[Stroke]:
        tip = 0.9j * values["length"] / highest["length"] * np.exp(1j * state[0])
        return [Stroke(0, tip, 0.035, BLUE), Stroke(0, 0, 0.05, GRAY)]

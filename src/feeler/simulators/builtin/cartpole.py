"""A pole on a cart pushed left or right: the equations of Gymnasium's CartPole-v1."""

import math
from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.core.spaces import DiscreteActionSpace, ObservationSpace
from feeler.simulators.base import SimulatorSpaces
from feeler.simulators.jax.drawing import BLUE, GRAY, Stroke
from feeler.simulators.jax.dynamics import Dynamics, ParameterValues, StepOutput
from feeler.simulators.rng import BatchRNG

DT = 0.02
TRACK_LIMIT = 2.4
ANGLE_LIMIT = math.radians(12)


class CartPole(Dynamics):
    """The state is fully observed: position, velocity, angle and angular velocity. `length` is half the pole's."""

    nominal: ClassVar[Mapping[str, float]] = {
        "length": 0.5,
        "pole_mass": 0.1,
        "cart_mass": 1.0,
        "force": 10.0,
        "gravity": 9.8,
        "action.gain": 1.0,  # the action is discrete, so the gain acts on the force that it sets
    }
    may_be_zero = frozenset({"gravity"})
    horizon = 500
    period = DT

    def get_spaces(self, highest: Mapping[str, float]) -> SimulatorSpaces:
        return SimulatorSpaces(ObservationSpace.create_vector(4), DiscreteActionSpace(count=2))

    def start(self, random: BatchRNG) -> Float[Array, "n 4"]:
        return random.uniform(-0.05, 0.05, size=4)

    def step(self, state: Float[Array, "n 4"], action: Array, values: ParameterValues) -> StepOutput:
        _, velocity, angle, angular_velocity = state.T
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        length = values["length"]
        total_mass = values["cart_mass"] + values["pole_mass"]
        pole_mass_fraction = values["pole_mass"] / total_mass
        force = (2 * action - 1) * values["force"] * values["action.gain"]
        base_acceleration = force / total_mass + pole_mass_fraction * length * angular_velocity**2 * sin
        effective_length = length * (4 / 3 - pole_mass_fraction * cos**2)
        angular_acceleration = (values["gravity"] * sin - cos * base_acceleration) / effective_length
        acceleration = base_acceleration - pole_mass_fraction * length * angular_acceleration * cos
        state = state + DT * jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration], axis=1)
        terminated = (jnp.abs(state[:, 0]) > TRACK_LIMIT) | (jnp.abs(state[:, 2]) > ANGLE_LIMIT)
        return state, jnp.ones(len(state)), terminated

    def observe(self, state: Float[Array, "n 4"], random: BatchRNG) -> Float[Array, "n 4"]:
        return state

    def draw_strokes(self, state: np.ndarray, values: ParameterValues, highest: ParameterValues) -> list[Stroke]:
        scale = min(0.5, 0.7 / highest["length"])
        cart = scale * state[0] - 0.6j
        track_half_width = scale * TRACK_LIMIT
        tip = cart + 2j * scale * values["length"] * np.exp(-1j * state[2])
        rail = Stroke(-track_half_width - 0.68j, track_half_width - 0.68j, 0.01, GRAY)
        return [rail, Stroke(cart - 0.1, cart + 0.1, 0.07, GRAY), Stroke(cart, tip, 0.025, BLUE)]

"""The pendulum's optimal return, by finite-horizon dynamic programming."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from feeler.core.parameter_space import ParameterSpace
from feeler.simulators.base import OptimalReturnSolver
from feeler.simulators.builtin.pendulum import MAX_SPEED, Pendulum, step_pendulum
from feeler.simulators.rng import BatchRNG

ANGLE_COUNT = 240
SPEED_COUNT = 241
TORQUE_COUNT = 9


class PendulumOptimum(OptimalReturnSolver):
    """Solves each task on a grid of states, then runs the greedy policy on the exact dynamics.

    The result is a return that a controller achieves, so it is slightly below the exact optimum.
    """

    max_task_count = 4

    def compute_returns(
        self, parameter_space: ParameterSpace, tasks: np.ndarray, seeds: np.ndarray, horizon: int
    ) -> np.ndarray:
        returns = np.empty(len(tasks))
        for task in np.unique(tasks, axis=0):
            rows = (tasks == task).all(axis=1)
            values = Pendulum().get_values(parameter_space.parameters, task)
            hashable_values = tuple((name, float(value)) for name, value in values.items())
            returns[rows] = _solve_task(hashable_values, seeds[rows].tobytes(), horizon)
        return returns


@functools.lru_cache(maxsize=64)  # a study scores each of its runs on the same tasks and seeds
def _solve_task(values: tuple[tuple[str, float], ...], seed_bytes: bytes, horizon: int) -> Array:
    seeds = np.frombuffer(seed_bytes, np.uint32)
    return compute_optimal_returns(dict(values), Pendulum().start(BatchRNG(seeds, np.zeros_like(seeds))), horizon)


@functools.partial(jax.jit, static_argnums=2)
def compute_optimal_returns(values: dict[str, Array], starts: Float[Array, "n 2"], horizon: int) -> Float[Array, " n"]:
    """Solve one task by value iteration.

    Args:
        values: The pendulum's parameters.
        starts: The initial angles and speeds.
        horizon: The number of steps.

    Returns:
        The return of the greedy policy from each of `starts`.
    """
    torques = jnp.linspace(-1, 1, TORQUE_COUNT) * values["max_torque"]
    angles = jnp.linspace(-math.pi, math.pi, ANGLE_COUNT + 1)  # the last is equivalent to the first
    speeds = jnp.linspace(-MAX_SPEED, MAX_SPEED, SPEED_COUNT)
    angle, speed, reward = step_pendulum(angles[None, :, None], speeds[None, None, :], torques[:, None, None], values)
    cells = _locate_cells(angle, speed)

    def apply_bellman_backup(next_table: Array, _: None) -> tuple[Array, Array]:
        return (reward + _interpolate_table(next_table, *cells)).max(axis=0).ravel(), next_table

    final_table = jnp.zeros((ANGLE_COUNT + 1) * SPEED_COUNT)
    _, value_tables = jax.lax.scan(apply_bellman_backup, final_table, length=horizon, reverse=True)

    def take_greedy_step(state: tuple[Array, Array], next_table: Array) -> tuple[tuple[Array, Array], Array]:
        next_angles, next_speeds, rewards = step_pendulum(state[0][None], state[1][None], torques[:, None], values)
        action_values = rewards + _interpolate_table(next_table, *_locate_cells(next_angles, next_speeds))
        angle, speed, reward = step_pendulum(*state, torques[action_values.argmax(axis=0)], values)
        return (angle, speed), reward

    _, rewards = jax.lax.scan(take_greedy_step, (starts[:, 0], starts[:, 1]), value_tables)
    return rewards.sum(axis=0)


def _locate_cells(angle: Array, speed: Array) -> tuple[Array, Array, Array]:
    """Return each state's cell index in the flattened table, and its fractional position along each axis."""
    x = (angle + math.pi) * ANGLE_COUNT / (2 * math.pi)
    y = (speed + MAX_SPEED) * (SPEED_COUNT - 1) / (2 * MAX_SPEED)
    row = jnp.clip(jnp.floor(x), 0, ANGLE_COUNT - 1)
    column = jnp.clip(jnp.floor(y), 0, SPEED_COUNT - 2)
    return (row * SPEED_COUNT + column).astype(jnp.uint32), x - row, y - column


def _interpolate_table(table: Array, cell: Array, x: Array, y: Array) -> Array:
    offsets = (0, 1, SPEED_COUNT, SPEED_COUNT + 1)
    v00, v01, v10, v11 = (table.at[cell + offset].get(mode="promise_in_bounds") for offset in offsets)
    return (1 - x) * (v00 + y * (v01 - v00)) + x * (v10 + y * (v11 - v10))

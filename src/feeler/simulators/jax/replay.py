"""Replay of actions in a JAX simulator."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from feeler.core.parameter_space import Parameter
from feeler.core.spaces import DiscreteActionSpace
from feeler.simulators.base import SimulatorSpaces
from feeler.simulators.jax.dynamics import Dynamics
from feeler.simulators.replay import NoiseFreeRNG, Replay, Replayer, pad_rows
from feeler.simulators.rng import BatchRNG

BLOCK_WIDTH = 64
BLOCK_STEP_COUNT = 48


class JaxReplayer(Replayer):
    """Runs in double precision, in blocks of one shape, so that any batch size and length needs one compilation."""

    prefers_reset = True
    is_compiled = True
    difference_step = 1e-5

    def __init__(self, dynamics: Dynamics, columns: tuple[Parameter, ...], spaces: SimulatorSpaces) -> None:
        self._observation_size = spaces.observations.size
        self._simulate_block = functools.partial(
            _simulate_block, dynamics, columns, isinstance(spaces.actions, DiscreteActionSpace)
        )
        seeds = np.zeros(1, np.uint32)
        self.state_size = jax.eval_shape(lambda seeds: dynamics.start(BatchRNG(seeds, seeds)), seeds).shape[1]

    def replay(
        self, tasks: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray, record_states: bool = False
    ) -> Replay:
        count, step_count = actions.shape[:2]
        actions = np.pad(actions, ((0, 0), (0, -step_count % BLOCK_STEP_COUNT), (0, 0)))
        observations = np.empty((count, actions.shape[1], self._observation_size))
        recorded = np.empty((count, actions.shape[1] + 1, self.state_size)) if record_states else None
        with jax.enable_x64():
            for first_row in range(0, count, BLOCK_WIDTH):
                rows = slice(first_row, first_row + BLOCK_WIDTH)
                width = len(tasks[rows])
                block_tasks, state, block_actions, block_seeds = (
                    pad_rows(array[rows], BLOCK_WIDTH) for array in (tasks, states, actions, seeds)
                )
                for start in range(0, step_count, BLOCK_STEP_COUNT):
                    stop = start + BLOCK_STEP_COUNT
                    outputs = self._simulate_block(block_tasks, state, block_actions[:, start:stop], block_seeds, start)
                    block_states, block_observations = map(np.asarray, outputs)
                    state = block_states[:, -1]
                    observations[rows, start:stop] = block_observations[:width, :, : self._observation_size]
                    if recorded is not None:
                        recorded[rows, start : stop + 1] = block_states[:width]
        return Replay(observations[:, :step_count], None if recorded is None else recorded[:, : step_count + 1])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _simulate_block(
    dynamics: Dynamics,
    columns: tuple[Parameter, ...],
    is_discrete: bool,
    tasks: Array,
    state: Array,
    actions: Array,
    seeds: Array,
    first_step: int,
) -> tuple[Array, Array]:
    """Return the states, including the first, and the observations after each action."""
    values = dynamics.get_values(columns, tasks)
    zeros = jnp.zeros(len(seeds), np.int32)
    state = jnp.where(jnp.isnan(state) & (first_step == 0), dynamics.start(BatchRNG(seeds, zeros)), state)

    def apply_action(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Any]:
        action, step = inputs
        state, _, _ = dynamics.step(state, action[:, 0].astype(int) if is_discrete else action, values)
        return state, (state, dynamics.observe(state, NoiseFreeRNG(seeds, zeros + step)))

    steps = first_step + 1 + jnp.arange(actions.shape[1])
    _, outputs = jax.lax.scan(apply_action, state, (actions.swapaxes(0, 1), steps))
    states, observations = outputs
    return jnp.concat([state[None], states]).swapaxes(0, 1), observations.swapaxes(0, 1)

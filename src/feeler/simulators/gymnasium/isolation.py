"""Detection of parameters that environments in one process share."""

import contextlib

import numpy as np

from feeler.core.parameter_space import ParameterSpace
from feeler.simulators.base import SimulatorSpaces
from feeler.simulators.gymnasium.configurer import EnvSetup
from feeler.simulators.gymnasium.shard import Shard
from feeler.utils.errors import InputError
from feeler.utils.user_code import SHARED_STATE_MESSAGE

STEP_COUNT = 25


def require_isolated(setup: EnvSetup, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> None:
    """Verify that the episode of one environment does not depend on the task of a second one.

    Args:
        setup: How to build and configure the environments.
        parameter_space: The space from which the two tasks are taken.
        spaces: The agent's spaces.

    Raises:
        InputError: If it does.
    """
    points = np.array([[0.1], [0.9]]).repeat(len(parameter_space.varying_indices), axis=1)
    task, other_task = parameter_space.from_unit_cube(points)
    action_sequence = spaces.actions.sample_actions(np.random.default_rng(0), STEP_COUNT, 2)
    with contextlib.closing(Shard(setup, spaces.all_observations, spaces.actions, 2)) as shard:
        first = _run_episode(shard, np.array([task, task]), action_sequence)
        repeated = _run_episode(shard, np.array([task, task]), action_sequence)
        mixed = _run_episode(shard, np.array([task, other_task]), action_sequence)
    length = min(len(first), len(mixed))
    if np.array_equal(first, repeated) and not np.allclose(first[:length], mixed[:length], rtol=1e-6, atol=1e-12):
        raise InputError(SHARED_STATE_MESSAGE)


def _run_episode(shard: Shard, tasks: np.ndarray, action_sequence: np.ndarray) -> np.ndarray:
    """Return the observations and rewards of the first environment, until the episode of either ends."""
    shard.reset(np.arange(2), tasks, np.zeros(2, np.uint32))
    rows = []
    for actions in action_sequence:
        observations, signals = shard.step(actions)
        rows.append(np.hstack([observations[0], signals[0, :1]]))
        if signals[:, 1:].any():
            break
    return np.array(rows)

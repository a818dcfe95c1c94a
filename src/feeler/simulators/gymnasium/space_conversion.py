"""Conversion of Gymnasium's spaces to Feeler's."""

from collections.abc import Sequence

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from feeler.core.spaces import (
    MAX_ABS_OBSERVATION,
    ActionSpace,
    ContinuousActionSpace,
    DiscreteActionSpace,
    ObservationField,
)
from feeler.simulators.base import SimulatorSpaces, partition_fields
from feeler.utils.errors import InputError


def convert_spaces(env: gymnasium.Env, critic_only: Sequence[str]) -> SimulatorSpaces:
    """Return the spaces of `env`, with the observation keys in `critic_only` hidden from the agent.

    Raises:
        InputError: If a space is missing or unsupported.
    """
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name):
            raise InputError(f"The environment has no {name}. Set one in its constructor.")
    space = env.observation_space
    subspaces = space.spaces.items() if isinstance(space, Dict) else [(None, space)]
    fields = [_convert_observation_field(key, subspace) for key, subspace in subspaces]
    return partition_fields(fields, _convert_action_space(env.action_space), critic_only)


def merge_spaces(nominal: SimulatorSpaces, task_spaces: Sequence[SimulatorSpaces]) -> SimulatorSpaces:
    """Return `nominal` with the narrowest action bounds that contain those of all `task_spaces`.

    Raises:
        InputError: If the observation fields or the action size of a task differ from `nominal`.
    """
    for spaces in task_spaces:
        if spaces.all_observations != nominal.all_observations or spaces.actions.size != nominal.actions.size:
            raise InputError(
                f"The spaces change with the task: the observation and action sizes are {nominal.total_size} and "
                f"{nominal.actions.size} nominally, and {spaces.total_size} and {spaces.actions.size} on another "
                "task. Keep their keys and shapes fixed."
            )
    action_spaces = [spaces.actions for spaces in task_spaces if isinstance(spaces.actions, ContinuousActionSpace)]
    if isinstance(nominal.actions, DiscreteActionSpace) or not action_spaces:
        return nominal
    low = np.min([space.low for space in action_spaces], axis=0).reshape(nominal.actions.shape)
    high = np.max([space.high for space in action_spaces], axis=0).reshape(nominal.actions.shape)
    return nominal._replace(actions=ContinuousActionSpace.from_bounds(low, high))


def _convert_observation_field(key: object, space: gymnasium.Space) -> ObservationField:
    if key is not None and not isinstance(key, str):
        raise InputError(f"The observation's key {key!r} is not a string. Use strings as keys.")
    if isinstance(space, Box):
        return ObservationField(key=key, shape=space.shape)
    if isinstance(space, Discrete):
        return ObservationField(key=key, shape=(), categories=int(space.n), first=int(space.start))
    raise InputError(
        f"The observation space {space} is not supported: use a Box, a Discrete, or a flat Dict of them. "
        "gymnasium.wrappers.FlattenObservation turns most spaces into a Box."
    )


def _convert_action_space(space: gymnasium.Space) -> ActionSpace:
    if isinstance(space, Discrete):
        return DiscreteActionSpace(count=int(space.n), first=int(space.start))
    if not isinstance(space, Box) or space.low.dtype.kind != "f":
        raise InputError(f"The action space {space} is not supported: use a Box of floats, or a Discrete.")
    if not space.is_bounded() or np.abs([space.low, space.high]).max() > MAX_ABS_OBSERVATION:
        raise InputError(f"The action space {space} has no bounds. Give it the actuators' limits.")
    return ContinuousActionSpace.from_bounds(*_round_inward(space.low, space.high))


def _round_inward(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the widest float32 bounds within `low` and `high`; the nearest value where no float32 is between them."""
    nearest_low = low.astype(np.float32)
    nearest_high = high.astype(np.float32)
    infinity = np.float32(np.inf)
    inner_low = np.where(nearest_low < low, np.nextafter(nearest_low, infinity), nearest_low)
    inner_high = np.where(nearest_high > high, np.nextafter(nearest_high, -infinity), nearest_high)
    is_empty = inner_low > inner_high
    return np.where(is_empty, nearest_low, inner_low), np.where(is_empty, nearest_low, inner_high)

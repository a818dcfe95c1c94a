"""Finding, reading and writing the numeric attributes that hold an environment's state."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

MAX_DEPTH = 3
MAX_ATTRIBUTE_SIZE = 32
"""A longer array is a history or a table. The limit does not apply to MuJoCo's state."""
_MUJOCO_FIELDS = ("qpos", "qvel", "act")
_NUMBER_TYPES = (int, float, np.integer, np.floating, np.bool_)
_SKIPPED_TYPES = (gymnasium.Space, gymnasium.envs.registration.EnvSpec, ModuleType, type)

type AttributePath = tuple[str, ...]
type AttributeValues = dict[AttributePath, np.ndarray]


def read_numeric_attributes(env: gymnasium.Env) -> AttributeValues:
    """Return a flat copy of each number, and each short array or list of numbers, that the unwrapped `env` holds."""
    return {path: np.array(value, float).ravel() for path, value in _walk_attributes(env, ())}


def _walk_attributes(owner: object, path: AttributePath) -> Iterator[tuple[AttributePath, object]]:
    if _is_mujoco_data(owner):
        yield from (((*path, field), getattr(owner, field)) for field in _MUJOCO_FIELDS)
        return
    members = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    for name, value in members.items():
        if not isinstance(name, str) or name.startswith("_np_random") or isinstance(value, _SKIPPED_TYPES):
            continue
        if _is_numeric(value):
            yield (*path, name), value
        elif len(path) < MAX_DEPTH:
            yield from _walk_attributes(value, (*path, name))


def _is_mujoco_data(value: object) -> bool:
    return "mujoco" in sys.modules and isinstance(value, sys.modules["mujoco"].MjData)


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fiub" and value.size <= MAX_ATTRIBUTE_SIZE
    if isinstance(value, list | tuple):
        return len(value) <= MAX_ATTRIBUTE_SIZE and all(isinstance(item, _NUMBER_TYPES) for item in value)
    return isinstance(value, _NUMBER_TYPES)


class StateAttributes:
    """The attributes that a step changes or a reset draws at random, as one vector.

    Args:
        samples: For each of several tasks, the attributes after resets with different seeds and after steps.

    Attributes:
        size: The length of the vector.
    """

    def __init__(self, samples: Sequence[Sequence[AttributeValues]]) -> None:
        snapshots = [snapshot for task_samples in samples for snapshot in task_samples]
        self._slices: dict[AttributePath, slice] = {}
        self.size = 0
        for path, value in snapshots[0].items():
            if not all(path in snapshot and snapshot[path].size == value.size for snapshot in snapshots):
                continue
            if any((snapshot[path] != group[0][path]).any() for group in samples for snapshot in group):
                self._slices[path] = slice(self.size, self.size + value.size)
                self.size += value.size

    def read_vector(self, env: gymnasium.Env) -> np.ndarray:
        """Return the state of the unwrapped `env`."""
        vector = np.empty(self.size)
        for path, elements in self._slices.items():
            vector[elements] = np.ravel(_get_member(env, path))
        return vector

    def write_vector(self, env: gymnasium.Env, vector: np.ndarray) -> None:
        """Set the state of the unwrapped `env` to `vector`, except where that is NaN."""
        mujoco_data: Any = None
        for path, elements in self._slices.items():
            is_kept = np.isnan(vector[elements])
            if is_kept.all():
                continue
            owner = _get_member(env, path[:-1])
            current = _get_member(owner, path[-1:])
            values = np.where(is_kept, np.ravel(current), vector[elements])
            if _is_mujoco_data(owner):
                current[:] = values
                mujoco_data = owner
            elif isinstance(current, np.ndarray) and current.base is not None and current.dtype.kind == "f":
                current[...] = values.reshape(current.shape)  # a view must keep sharing its memory
            else:
                members = owner if isinstance(owner, dict) else vars(owner)
                members[path[-1]] = _convert_like(current, values)
        if mujoco_data is not None:
            sys.modules["mujoco"].mj_forward(mujoco_data.model, mujoco_data)


def _get_member(owner: Any, path: AttributePath) -> Any:
    for name in path:
        owner = owner[name] if isinstance(owner, Mapping) else getattr(owner, name)
    return owner


def _convert_like(current: Any, values: np.ndarray) -> object:
    """Return `values` in the type of `current`. An integer, such as an initial 0, becomes a float if it must."""
    dtype = np.asarray(current).dtype
    if dtype.kind == "f" or not (values % 1).any():
        values = values.astype(dtype)
    if isinstance(current, np.ndarray):
        return values.reshape(current.shape)
    if isinstance(current, list | tuple):
        return getattr(type(current), "_make", type(current))(values.tolist())
    return values.item()

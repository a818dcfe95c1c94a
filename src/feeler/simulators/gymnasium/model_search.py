"""The search for an environment's MuJoCo model. It does not import MuJoCo."""

import collections
import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

import gymnasium

MAX_DEPTH = 6
MAX_OBJECT_COUNT = 2000
_CONVENTIONAL_NAMES = ("model", "physics", "sim", "ptr")
"""These are tried first, and may be properties. dm_control has its model at `physics.model.ptr`."""


def find_model_path(unwrapped: gymnasium.Env) -> tuple[str, ...] | None:
    """Return the shortest chain of attributes from `unwrapped` to a `mujoco.MjModel`, or None if there is none."""
    model_type = getattr(sys.modules.get("mujoco"), "MjModel", None)
    pending: collections.deque[tuple[tuple[str, ...], object]] = collections.deque([((), unwrapped)])
    visited: dict[int, object] = {}
    while model_type and pending and len(visited) < MAX_OBJECT_COUNT:
        path, owner = pending.popleft()
        if isinstance(owner, model_type):
            return path
        if id(owner) not in visited and len(path) < MAX_DEPTH:
            visited[id(owner)] = owner
            pending.extend(((*path, name), child) for name, child in _list_children(owner))
    return None


def _list_children(owner: object) -> Iterator[tuple[str, object]]:
    if isinstance(owner, type | ModuleType) or type(owner).__module__.partition(".")[0] in ("builtins", "numpy"):
        return
    for name in _CONVENTIONAL_NAMES:
        if hasattr(type(owner), name) or name in getattr(owner, "__dict__", {}):
            with contextlib.suppress(Exception):  # a property may fail before the first reset
                yield name, getattr(owner, name)
    yield from getattr(owner, "__dict__", {}).items()

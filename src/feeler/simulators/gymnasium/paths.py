"""Dotted paths through attributes, dictionary keys and indices, such as `motor.gains.0`."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from numbers import Real
from typing import Any, TypeGuard

import numpy as np

MAX_LISTED_ELEMENTS = 1000
MAX_LISTED_DEPTH = 4
_SKIPPED_PACKAGES = ("builtins", "feeler", "gymnasium", "logging", "mujoco", "numpy")


def is_number(value: object) -> TypeGuard[float]:
    """Test whether `value` is a real scalar other than a boolean."""
    return isinstance(value, Real) and not isinstance(value, bool | np.bool_)


def is_container(value: object) -> bool:
    """Test whether a path addresses the children of `value` by key or index."""
    return isinstance(value, Mapping | list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def find_key(container: Any, part: str) -> str | int | None:
    """Return the key or index that `part` names in `container`, or None if there is none."""
    if isinstance(container, Mapping):
        if part in container:
            return part
        return int(part) if part.isdecimal() and int(part) in container else None
    if part in getattr(container, "_fields", ()):
        return container._fields.index(part)
    return int(part) if part.isdecimal() and int(part) < len(container) else None


def get_value(root: Any, path: Sequence[str]) -> Any:
    """Return the value at `path` below `root`, or None if there is none."""
    for part in path:
        key = find_key(root, part) if is_container(root) else None
        root = getattr(root, part, None) if key is None else root[key]
    return root


def count_owner_parts(root: Any, path: Sequence[str]) -> int:
    """Return the length of the prefix of `path` that leads to the last object whose attribute is read, or -1."""
    parents = [get_value(root, path[:length]) for length in range(len(path))]
    for length in reversed(range(len(path))):
        if not is_container(parents[length]) or find_key(parents[length], path[length]) is None:
            return length
    return -1


def replace_value(root: Any, path: Sequence[str], value: float, copies: bool = False) -> Any:
    """Set the number at `path` below `root`.

    Args:
        root: An object or a container.
        path: Attribute names, keys and indices. It must exist.
        value: The new number.
        copies: Whether to copy the containers on `path` instead of modifying them.

    Returns:
        `root`, or its replacement if it was copied, is immutable or could not hold `value`.
    """
    if not path:
        return value
    key = find_key(root, path[0]) if is_container(root) else None
    if isinstance(root, np.ndarray):
        if root.dtype.kind in "iu" and value % 1 != 0:
            root = root.astype(float)
        elif copies or not root.flags.writeable:
            root = root.copy()
        root[tuple(map(int, path))] = value
        return root
    child = get_value(root, path[:1]) if path[1:] else None
    new_child = replace_value(child, path[1:], value, copies)
    if new_child is child:
        return root
    if key is None:
        setattr(root, path[0], new_child)
        return root
    if isinstance(root, tuple):
        elements = [new_child if index == key else element for index, element in enumerate(root)]
        return getattr(root, "_make", tuple)(elements)
    if not isinstance(root, MutableMapping | list):
        root = dict(root)
    elif copies:
        root = copy.copy(root)
    root[key] = new_child
    return root


def list_number_paths(values: Mapping[Any, Any], prefix: str = "", depth: int = MAX_LISTED_DEPTH) -> Iterator[str]:
    """Yield the path of each number in `values`, then of those nested in them. No property is evaluated."""
    public = {f"{prefix}{key}": value for key, value in values.items() if not str(key).startswith("_")}
    yield from (name for name, value in public.items() if is_number(value))
    if depth <= 1:
        return
    for name, value in public.items():
        yield from list_number_paths(_get_children(value), f"{name}.", depth - 1)


def get_attributes(instance: object) -> dict[str, Any]:
    """Return the instance and class attributes of `instance`, without evaluating a property."""
    instance_values = getattr(instance, "__dict__", {})
    names = (name for name in dir(instance) if not name.startswith("_"))
    return {name: instance_values.get(name, getattr(type(instance), name, None)) for name in names}


def _get_children(value: Any) -> Mapping[Any, Any]:
    if not is_container(value):
        is_skipped = callable(value) or type(value).__module__.partition(".")[0] in _SKIPPED_PACKAGES
        return {} if is_skipped or is_number(value) else get_attributes(value)
    if (value.size if isinstance(value, np.ndarray) else len(value)) > MAX_LISTED_ELEMENTS:
        return {}
    if isinstance(value, Mapping):
        return value
    return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))

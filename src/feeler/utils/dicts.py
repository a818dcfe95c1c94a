"""Conversion between nested and flat dictionaries."""

from collections.abc import Mapping
from typing import Any


def flatten_dict(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `table` as one table with dotted keys, each of which starts with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def unflatten_dict(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table `flat`, which has dotted keys, as nested tables."""
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, key = name.split(".")
        table = nested
        for parent in parents:
            table = table.setdefault(parent, {})
        table[key] = value
    return nested

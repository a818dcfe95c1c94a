"""Conversion between trees and documents, in which every value has a key and no class of Feeler's is named.

The key of a field is its name. To rename a field without changing the stored format, give its class the attribute
`STORAGE_KEYS = {"new_name": "stored_key"}`. Reading a document imports nothing and runs no stored code.
"""

import collections
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from feeler.utils.pytree import Restorable

type Document = Any
"""Arrays, numbers, strings and None, in `Record`s, dictionaries, lists and tuples."""


@dataclass(frozen=True)
class Record:
    """The fields of a named tuple, or the leaves of a module, by key.

    Attributes:
        user_type: The module and name of a named tuple that the user defined, since a template may not contain one.
    """

    fields: dict[str, Document]
    user_type: tuple[str, str] | None = None


def flatten_by_key(tree: PyTree) -> dict[str, Any]:
    """Return the leaves of `tree` by their dotted keys, in the order of `jax.tree.leaves`."""
    leaves = {}
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        key = _get_storage_key(type(tree), jax.tree_util.keystr(path, simple=True))
        if jax.tree_util.all_leaves([child]):
            leaves[key] = child
        else:
            leaves |= {f"{key}.{suffix}": leaf for suffix, leaf in flatten_by_key(child).items()}
    return leaves


def unflatten_by_key[Tree](leaves: Mapping[str, Any], template: Tree) -> Tree:
    """Return `template` with the `leaves` that have its keys.

    Raises:
        ValueError: If the keys or the shapes differ.
    """
    expected = flatten_by_key(template)
    _check_keys(leaves, list(expected))
    for key, leaf in expected.items():
        if np.shape(leaves[key]) != np.shape(leaf):
            raise ValueError(f"{key} has shape {np.shape(leaves[key])}, expected {np.shape(leaf)}")
    return jax.tree.unflatten(jax.tree.structure(template), [leaves[key] for key in expected])


def to_document(tree: PyTree) -> Document:
    """Return the document of `tree`, which must pass `check_storable`."""
    tree_type = type(tree)
    if isinstance(tree, Restorable):
        return to_document(tree.to_checkpoint())
    if tree_type is dict:
        return {key: to_document(value) for key, value in tree.items()}
    if tree_type in (list, tuple):
        return tree_type(to_document(item) for item in tree)
    if _is_named_tuple(tree_type):
        fields = dict(zip(list_storage_keys(tree_type), map(to_document, tree), strict=True))
        is_builtin = tree_type.__module__.startswith("feeler.")
        return Record(fields, None if is_builtin else (tree_type.__module__, tree_type.__name__))
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    return Record(flatten_by_key(tree))


def from_document(document: Document, template: PyTree) -> PyTree:
    """Invert `to_document`.

    Args:
        document: The stored values.
        template: A tree of the same classes. Outside modules, its lengths and shapes may differ.

    Raises:
        ValueError: If the keys of a record, or the shapes in a module, differ from the template's.
    """
    if isinstance(template, Restorable):
        template.load_checkpoint(from_document(document, None))
        return template
    if isinstance(document, Record):
        return _restore_record(document, template)
    if isinstance(document, dict):
        templates = template if isinstance(template, dict) else {}
        return {key: from_document(value, templates.get(key)) for key, value in document.items()}
    if isinstance(document, list | tuple):
        return type(document)(from_document(item, get_item(template, index)) for index, item in enumerate(document))
    return document


def get_item(sequence: object, index: int) -> Any:
    """Return `sequence[index]`, or None if `sequence` is shorter or is not a list or a tuple."""
    return sequence[index] if isinstance(sequence, list | tuple) and index < len(sequence) else None


def list_storage_keys(named_tuple_type: Any) -> list[str]:
    """Return the key of each field of `named_tuple_type`."""
    return [_get_storage_key(named_tuple_type, name) for name in named_tuple_type._fields]


def find_user_type(module_name: str, name: str) -> Any:
    """Return the named tuple `name` of a module that is imported already, or None."""
    module = sys.modules.get(module_name)
    found = vars(module).get(name) if module else None
    return found if _is_named_tuple(found) else None


def _restore_record(record: Record, template: PyTree) -> PyTree:
    record_type: Any = type(template)
    if not _is_named_tuple(record_type):
        if template is not None and record.user_type is None:
            return unflatten_by_key(record.fields, template)
        user_type = find_user_type(*record.user_type) if record.user_type else None
        record_type = user_type or collections.namedtuple("Record", record.fields)
    keys = list_storage_keys(record_type)
    _check_keys(record.fields, keys)
    values = [from_document(record.fields[key], get_item(template, index)) for index, key in enumerate(keys)]
    return tuple.__new__(record_type, values)


def _check_keys(stored: Mapping[str, object], expected: list[str]) -> None:
    if missing := [key for key in expected if key not in stored]:
        raise ValueError(f"the key {missing[0]} is missing")
    if unknown := stored.keys() - set(expected):
        raise ValueError(f"the key {min(unknown)} is unknown")


def _get_storage_key(owner: type, name: str) -> str:
    return getattr(owner, "STORAGE_KEYS", {}).get(name, name)


def _is_named_tuple(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, tuple) and hasattr(candidate, "_fields")

"""The file that training resumes from: arrays as safetensors, and their layout as JSON. It holds no code."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from feeler.serialization.documents import FORMAT_VERSION, check_format_supported
from feeler.serialization.state_migrations import PositionalLeaves, PositionalRecord, migrate_training_state
from feeler.serialization.tree_codec import Document, Record, from_document, to_document
from feeler.utils.errors import InputError
from feeler.utils.file_io import write_atomic

type Layout = list[Any]
"""A node's type and its content, as JSON. The content of an array is its name."""


def write_training_state(path: Path, progress: Mapping[str, Any], state: PyTree) -> None:
    """Write the `state` of a phase and the JSON table `progress` to `path`, atomically."""
    arrays: dict[str, np.ndarray] = {}
    state_layout = _encode_node(to_document(state), "state", arrays)
    layout = json.dumps({"format": FORMAT_VERSION, "progress": progress, "state": state_layout})
    write_atomic(path, safetensors.numpy.save(arrays, {"layout": layout, "crc32": _compute_checksum(layout, arrays)}))


class SavedTrainingState:
    """A training state file whose checksum has been verified.

    Attributes:
        progress: The table that `write_training_state` was given.
    """

    def __init__(self, path: Path) -> None:
        """Read the file at `path`.

        Raises:
            InputError: If it is damaged, or has a later format.
        """
        self._path = path
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata()
                self._arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if metadata["crc32"] != _compute_checksum(metadata["layout"], self._arrays):
                raise ValueError("it does not match its checksum")
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from None
        self._document = json.loads(metadata["layout"])
        check_format_supported(path, self._document.get("format", 0))
        self.progress: dict[str, Any] = self._document["progress"]

    def restore(self, template: PyTree) -> PyTree:
        """Return the state, with the classes of `template`.

        Raises:
            InputError: If its keys or the shapes of its networks differ from those of `template`.
        """
        try:
            stored = _decode_node(self._document["state"], self._arrays)
            return from_document(migrate_training_state(stored, self._document.get("format"), template), template)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._path} does not fit this simulator, selector or encoder ({error}). Use them as they were."
            ) from None


def _encode_node(node: Document, path: str, arrays: dict[str, np.ndarray]) -> Layout:
    """Return the layout of `node`, and add its arrays to `arrays` under names that start with `path`."""
    match node:
        case np.ndarray() | np.generic() | jax.Array():
            name = f"{path}#{len(arrays)}" if path in arrays else path  # the user's keys 1 and "1" share a path
            arrays[name] = np.array(node, order="C")
            return [
                "jax" if isinstance(node, jax.Array) else "scalar" if isinstance(node, np.generic) else "numpy",
                name,
            ]
        case None | bool() | int() | float() | str():
            return ["plain", node]
        case Record():
            fields = {key: _encode_node(value, f"{path}.{key}", arrays) for key, value in node.fields.items()}
            return ["fields", fields, *(node.user_type or ())]
        case dict():
            items = [[_encode_node(part, f"{path}.{item[0]}", arrays) for part in item] for item in node.items()]
            return ["dict", items]
        case list() | tuple():
            parts = [_encode_node(item, f"{path}.{index}", arrays) for index, item in enumerate(node)]
            return ["list" if isinstance(node, list) else "tuple", parts]
    raise TypeError(f"{path} is a {type(node).__name__}, which a checkpoint cannot hold.")


def _decode_node(layout: Layout, arrays: Mapping[str, np.ndarray]) -> Document:
    node_type, content, *type_name = layout
    match node_type:
        case "plain":
            return content
        case "numpy":
            return np.array(arrays[content])
        case "scalar":
            return arrays[content][()]
        case "jax":
            return jax.device_put(arrays[content])
        case "fields":
            return Record({key: _decode_node(node, arrays) for key, node in content.items()}, tuple(type_name) or None)
        case "dict":
            return {_decode_node(key, arrays): _decode_node(value, arrays) for key, value in content}
        case "restorable":
            return _decode_node(content, arrays)
    items = [_decode_node(node, arrays) for node in content]
    match node_type:
        case "record":
            return PositionalRecord(tuple(items), *type_name)
        case "leaves":
            return PositionalLeaves(items)
    return items if node_type == "list" else tuple(items)


def _compute_checksum(layout: str, arrays: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(layout.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return str(checksum)

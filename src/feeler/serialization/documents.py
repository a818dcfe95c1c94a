"""Reading Feeler's versioned JSON documents."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feeler.utils.errors import InputError
from feeler.utils.file_io import check_file_size

FORMAT_VERSION = 3
"""The format in which runs and agents are written. docs/formats.md describes it."""


def read_document(path: Path) -> dict[str, Any]:
    """Return the content of the JSON file at `path`, which Feeler wrote.

    Raises:
        InputError: If it is unreadable or damaged, or has a later format.
    """
    try:
        document = json.loads(check_file_size(path).read_text(encoding="utf-8"))
        check_format_supported(path, document["format"])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError:
        raise InputError(f"{path} is damaged or was not written by Feeler. Restore it from a copy.") from None
    return document


def check_format_supported(path: Path, stored_format: int) -> None:
    """Raise `InputError` if `stored_format`, that of the file at `path`, is later than `FORMAT_VERSION`."""
    if stored_format > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {stored_format}, and this Feeler reads up to {FORMAT_VERSION}. Upgrade Feeler."
        )


def check_required_keys(path: Path, document: Mapping[str, Any], expected_types: Mapping[str, type]) -> None:
    """Check that a document read from `path` has the keys that its readers index.

    Args:
        path: The file to name in the error message.
        document: The parsed content of `path`.
        expected_types: The type of each required value, by dotted key. `object` accepts any value.

    Raises:
        InputError: A key is missing, or its value has another type.
    """
    for key, expected_type in expected_types.items():
        value: Any = document
        for part in key.split("."):
            if not isinstance(value, Mapping) or part not in value:
                raise InputError(f"{path} is damaged: the key {key!r} is missing. Restore it from a copy.")
            value = value[part]
        if not isinstance(value, expected_type):
            raise InputError(
                f"{path} is damaged: {key} = {value!r}, expected {expected_type.__name__}. Restore it from a copy."
            )

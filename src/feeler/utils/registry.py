"""Lazy lookup in the registries of methods, algorithms and selectors."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from feeler.utils.errors import UnknownNameError


def load_entry(registry: Mapping[str, str], kind: str, name: str) -> Any:
    """Import the object that `registry` lists under `name` as `module:attribute`.

    Raises:
        UnknownNameError: If there is no such entry. The message calls it a `kind`.
    """
    if name not in registry:
        raise UnknownNameError(kind, name, registry)
    return pkgutil.resolve_name(registry[name])

"""`feeler.list`: the available families, methods, selectors and settings."""

from typing import Any

from feeler.families.loader import BUILTIN_DIRECTORY, list_builtin_names, read_family_config
from feeler.methods.registry import METHODS, get_method
from feeler.methods.settings import create_default_settings
from feeler.selectors.registry import SELECTORS


def get_catalog() -> dict[str, dict[str, Any]]:
    """Return the built-in `families`, the `methods`, the `selectors` and the `settings`, each by name."""
    families = {}
    for name in list_builtin_names():
        config = read_family_config(BUILTIN_DIRECTORY / f"{name}.toml").model_dump(mode="json", exclude_defaults=True)
        families[name] = {key: config.get(key, {}) for key in ("description", "parameters", "splits")}
    defaults = create_default_settings()
    return {
        "families": families,
        "methods": {name: get_method(name).description for name in METHODS},
        "selectors": {name: selector.description for name, selector in SELECTORS.items()},
        "settings": {
            name: {"default": defaults[name], "description": defaults.get_description(name)} for name in defaults
        },
    }

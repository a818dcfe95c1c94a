"""`feeler.check`: validate a family before training on it."""

from typing import Any

from feeler.families.loader import FamilyLike, load_family
from feeler.families.validation import check_family
from feeler.methods.settings import create_default_settings
from feeler.utils.errors import prefix_input_errors


def check(family: FamilyLike) -> dict[str, Any]:
    """Check that a family can be trained on as it is declared.

    It checks the settings and the spaces, that values are finite, that a seed determines an episode whatever came
    before it, and that each parameter has an effect.

    Args:
        family: A built-in name, a family file, or the same content as a dictionary.

    Returns:
        The sizes of the spaces, the horizon, and each parameter's range, nominal value and effect.

    Raises:
        InputError: If a check fails.
    """
    loaded = load_family(family)
    with prefix_input_errors(f"{loaded.source}: settings"):
        create_default_settings().apply_overrides(loaded.config.settings)
    return check_family(loaded)

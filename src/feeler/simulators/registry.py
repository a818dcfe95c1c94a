"""The simulator back ends, by the family-file key that selects each."""

import functools
import pkgutil
from collections.abc import Mapping

from feeler.core.config_group import ConfigGroup
from feeler.simulators.definition import BackendDefinition

BACKENDS = {
    "jax": "feeler.simulators.jax.definition:JaxDefinition",
    "gymnasium": "feeler.simulators.gymnasium.definition:GymnasiumDefinition",
    "mujoco": "feeler.simulators.mujoco.definition:MujocoDefinition",
}


@functools.cache
def load_definitions() -> Mapping[str, type[BackendDefinition]]:
    """Import the definition of each kind in `BACKENDS`. This imports none of the simulators."""
    return {kind: pkgutil.resolve_name(reference) for kind, reference in BACKENDS.items()}


def list_config_groups() -> tuple[type[ConfigGroup], ...]:
    """Return the training settings that the back ends declare."""
    return tuple(group for definition in load_definitions().values() for group in definition.config_groups)


def check_backend_settings(kind: str | None, settings: Mapping[str, object]) -> None:
    """Raise `InputError` if `settings`, by dotted name, change a setting of a kind other than `kind`."""
    for other_kind, definition in load_definitions().items():
        if other_kind != kind:
            definition.check_default_settings(settings)

"""The base class through which a kind of simulator declares its family-file keys, source files and settings."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from feeler.core.config_group import ConfigGroup
from feeler.core.schema import Schema
from feeler.utils.errors import InputError
from feeler.utils.user_code import is_file_reference

if TYPE_CHECKING:
    from feeler.simulators.base import SimulatorBackend


class BackendDefinition(Schema, abc.ABC):
    """One kind of simulator. Its fields are its top-level keys in a family file, and each needs a default.

    The field that is named as its entry in `registry.BACKENDS` selects the kind. Kinds that share a key must declare
    it identically. Every definition is imported with the family schema, so import the simulator in `create_backend`.

    Attributes:
        example: A line of a family file that selects this kind, for error messages.
        path_keys: The keys whose value is a path.
        code_keys: The keys whose value may be `file.py:Name` or `module:Name`.
        config_groups: The training settings that only this kind reads.
        wraps_external_envs: Whether each simulation is an object of the user's or of another package. Such an object
            may cache values, share state with other instances, or change without a change to a source file.
    """

    example: ClassVar[str | None] = None
    path_keys: ClassVar[tuple[str, ...]] = ()
    code_keys: ClassVar[tuple[str, ...]] = ()
    config_groups: ClassVar[tuple[type[ConfigGroup], ...]] = ()
    wraps_external_envs: ClassVar[bool] = False

    @abc.abstractmethod
    def create_backend(self, directory: Path) -> SimulatorBackend:
        """Import the simulator and create its back end.

        Args:
            directory: The directory that relative paths start from.

        Returns:
            The back end.

        Raises:
            InputError: If a key is missing or invalid.
        """

    def list_data_files(self, directory: Path) -> list[Path]:
        """Return the user's existing files, other than code, that the simulator reads. Paths start from `directory`."""
        paths = [directory / value for key in self.path_keys if (value := getattr(self, key))]
        return [path for path in paths if path.is_file()]

    def list_code_references(self) -> list[object]:
        """Return the values of `code_keys`."""
        return [getattr(self, key) for key in self.code_keys]

    def map_paths(self, function: Callable[[str], str]) -> dict[str, object]:
        """Return the values of `path_keys` and `code_keys`, with `function` applied to each path in them."""
        paths = {key: function(value) for key in self.path_keys if (value := getattr(self, key))}
        return paths | {key: _map_reference_path(getattr(self, key), function) for key in self.code_keys}

    @classmethod
    def explain_unused_setting(cls, name: str) -> str:
        """Return the error message for the setting `name` of this kind, given for a family of another kind."""
        return f"{name} does not apply to this family's kind of simulator. Remove it."

    @classmethod
    def check_default_settings(cls, settings: Mapping[str, object]) -> None:
        """Raise `InputError` if `settings`, by dotted name, change a setting of `config_groups` from its default."""
        for group in cls.config_groups:
            for name, field_name in group.get_setting_names().items():
                if name in settings and settings[name] != group.model_fields[field_name].default:
                    raise InputError(cls.explain_unused_setting(name))


def resolve_reference[T](reference: T, directory: Path) -> T | str:
    """Return `reference` with its path joined to `directory` if it is `file.py:Name`, and otherwise unchanged."""
    return _map_reference_path(reference, lambda path: str(directory / path))


def _map_reference_path[T](reference: T, function: Callable[[str], str]) -> T | str:
    if not isinstance(reference, str) or not is_file_reference(reference):
        return reference
    path, _, name = reference.rpartition(":")
    return f"{function(path)}:{name}"

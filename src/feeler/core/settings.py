"""The settings of a run, composed from the groups that the methods, algorithms, selectors and back ends declare."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from feeler.core.config_group import ConfigGroup
from feeler.core.schema import validate_document
from feeler.utils.dicts import flatten_dict, unflatten_dict
from feeler.utils.errors import UnknownNameError


class Settings(Mapping[str, Any]):
    """An immutable mapping from dotted names to validated values. `get_group` gives typed access."""

    def __init__(self, owners: Mapping[str, type[ConfigGroup]], values: Mapping[str, Any]) -> None:
        self._owners = owners
        self._values = values

    @classmethod
    def create(cls, groups: Iterable[type[ConfigGroup]]) -> Settings:
        """Return the default of every setting in `groups`. Those with the same prefix are listed together."""
        owners: dict[str, type[ConfigGroup]] = {}
        for group in groups:
            for name in group.get_setting_names():
                owners.setdefault(name, group)
        defaults = {name: group.get_field(name).default for name, group in owners.items()}
        return cls(owners, flatten_dict(unflatten_dict(defaults)))

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def get_group[Group: ConfigGroup](self, group: type[Group]) -> Group:
        """Return the values of the settings that `group` declares."""
        values = {field: self[name] for name, field in group.get_setting_names().items()}
        return cast("Group", group.model_construct(**values))

    def get_description(self, name: str) -> str:
        """Return the meaning of the setting `name`."""
        return self._owners[name].get_field(name).description or ""

    @property
    def code_names(self) -> list[str]:
        """The names of the settings that may refer to the user's own code."""
        return [name for name, group in self._owners.items() if group.get_setting_names()[name] in group.code_fields]

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Settings:
        """Return a copy with `overrides`, which are dotted names or nested tables.

        Raises:
            InputError: If a name is unknown or a value is invalid.
        """
        values = dict(self._values)
        for name, value in flatten_dict(overrides).items():
            if name not in values:
                same_suffix = [known for known in values if known.endswith(f".{name}")]
                raise UnknownNameError("setting", name, same_suffix or values)
            group = self._owners[name]
            validated = validate_document(group, {name.rpartition(".")[2]: value}, "setting", group.prefix)
            values[name] = getattr(validated, group.get_setting_names()[name])
        return Settings(self._owners, values)

    def to_document(self) -> dict[str, Any]:
        """Return the values as nested JSON tables, in which the user's classes are replaced by their names."""
        dumps = {group: self.get_group(group).model_dump(mode="json") for group in set(self._owners.values())}
        return unflatten_dict({name: dumps[self._owners[name]][name.rpartition(".")[2]] for name in self})

"""The base class through which a component declares the settings that it reads."""

from typing import ClassVar

from pydantic.fields import FieldInfo

from feeler.core.schema import Schema


class ConfigGroup(Schema):
    """Settings that share a prefix. A field's setting is named `prefix.alias`, or `prefix.field` without an alias.

    Several groups may share a prefix, and a group may inherit the fields of others.

    Attributes:
        prefix: The first part of each dotted name. It is empty for top-level settings.
        code_fields: The fields that may name the user's own code.
    """

    prefix: ClassVar[str] = ""
    code_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def get_setting_names(cls) -> dict[str, str]:
        """Return the name of the field for each dotted setting name."""
        start = f"{cls.prefix}." if cls.prefix else ""
        return {start + (field.alias or name): name for name, field in cls.model_fields.items()}

    @classmethod
    def get_field(cls, name: str) -> FieldInfo:
        """Return the declaration of the setting with the dotted `name`."""
        return cls.model_fields[cls.get_setting_names()[name]]

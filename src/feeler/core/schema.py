"""The base class of validated documents, and its error messages."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args, get_origin

import pydantic

from feeler.utils.errors import InputError, UnknownNameError


class Schema(pydantic.BaseModel):
    """A table with fixed keys. Immutable and hashable, so it can be a static argument of `jax.jit`."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True)


def _validate_reference(value: object) -> object:
    if not (isinstance(value, str) or callable(value)):
        raise ValueError("it should be a name in quotes")
    return value


def get_reference_name(reference: object) -> str:
    """Return `reference` if it is a name; else `module:name` of the class or function, as it is stored."""
    if isinstance(reference, str):
        return reference
    name = getattr(reference, "__qualname__", None)
    return f"{reference.__module__}:{name}" if name else f"{type(reference).__module__}:<unnamed>"


ObjectReference = Annotated[
    Any, pydantic.AfterValidator(_validate_reference), pydantic.PlainSerializer(get_reference_name, when_used="json")
]
"""A name; or, from Python, the class or function itself."""


def validate_document[S: Schema](
    schema: type[S], document: Mapping[str, Any], kind: str = "key", prefix: str = ""
) -> S:
    """Validate `document` against `schema`.

    Args:
        schema: The expected keys and types.
        document: The parsed table.
        kind: What messages call a key.
        prefix: The dotted path of `document` itself, if it is part of another table.

    Raises:
        InputError: If it is invalid. The message gives the dotted path of the first invalid key.
    """
    try:
        return schema.model_validate(document)
    except pydantic.ValidationError as errors:
        # A misspelled key also makes the right one missing. The misspelling is the cause.
        error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path = [str(part) for part in error["loc"]]
    full_path = [prefix, *path] if prefix else path
    name = ".".join(full_path)
    if error["type"] == "extra_forbidden":
        fields = _find_nested_schema(schema, path[:-1]).model_fields
        known_names = [".".join([*full_path[:-1], field.alias or key]) for key, field in fields.items()]
        raise UnknownNameError(kind, name, known_names)
    if error["type"] == "literal_error":
        raise UnknownNameError(name, error["input"], error["ctx"]["expected"].split("'")[1::2])
    if error["type"] == "missing":
        raise InputError(f"{name} is missing. Add it.")
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise InputError(f"{name} = {error['input']!r} is not valid: {reason}." if name else f"{reason}.")


def _find_nested_schema(annotation: Any, path: list[str]) -> type[Schema]:
    """Follow `path` through nested schemas, and through tables and lists of them."""
    for part in path:
        annotation = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
        is_schema = isinstance(annotation, type) and issubclass(annotation, Schema)
        annotation = annotation.model_fields[part].annotation if is_schema else get_args(annotation)[-1]
    return annotation

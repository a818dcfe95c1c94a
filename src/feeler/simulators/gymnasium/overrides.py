"""Construction of an environment with other values for its constructor arguments and attributes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import gymnasium

from feeler.simulators.gymnasium.env_factory import EnvFactory
from feeler.simulators.gymnasium.paths import get_value, is_number, replace_value

type _Edit = tuple[list[str], float]
"""A path below an attribute, and the new value there."""


def build_with_overrides(
    factory: EnvFactory, env_type: type, arguments: Mapping[str, float], attributes: Mapping[str, float]
) -> gymnasium.Env:
    """Build the environment as if its source code contained other values.

    Args:
        factory: Builds the environment.
        env_type: The class of the unwrapped environment.
        arguments: Values for constructor arguments, or for elements of them, by dotted name.
        attributes: Values for attributes that the constructor reads, or for elements of them, by dotted name.

    Returns:
        The new environment.
    """
    keywords: dict[str, object] = {name: value for name, value in arguments.items() if "." not in name}
    for name in arguments.keys() - keywords.keys():
        keyword, *path = name.split(".")
        container = keywords[keyword] if keyword in keywords else factory.get_constructor_defaults()[keyword]
        keywords[keyword] = replace_value(container, path, arguments[name], copies=True)
    edits: dict[str, list[_Edit]] = {}
    for name, value in attributes.items():
        attribute, *path = name.split(".")
        edits.setdefault(attribute, []).append((path, value))
    with contextlib.ExitStack() as stack:
        for attribute, attribute_edits in edits.items():
            stack.enter_context(intercept_reads(env_type, attribute, functools.partial(_apply_edits, attribute_edits)))
        return factory.build_env(**keywords)


def _apply_edits(edits: Sequence[_Edit], stored: object) -> object:
    """Return `stored` with each value at its path. A container that has them all is not copied again."""
    for path, value in edits:
        current = get_value(stored, path)
        if not path or (is_number(current) and current != value):
            stored = replace_value(stored, path, value, copies=True)
    return stored


@contextlib.contextmanager
def intercept_reads(owner_type: type, name: str, transform: Callable[[object], object]) -> Iterator[None]:
    """Inside the block, make a read of the attribute `name` on an `owner_type` store and return `transform(value)`."""
    original = vars(owner_type).get(name)
    class_value = getattr(owner_type, name, None)

    def read_attribute(instance: object) -> object:
        if name not in vars(instance):
            if class_value is None:
                raise AttributeError(name)
            if isinstance(class_value, functools.cached_property):
                class_value.__get__(instance)
        vars(instance)[name] = transform(vars(instance).get(name, class_value))
        return vars(instance)[name]

    def write_attribute(instance: object, value: object) -> None:
        vars(instance)[name] = value

    setattr(owner_type, name, property(read_attribute, write_attribute))
    try:
        yield
    finally:
        if original is None:
            delattr(owner_type, name)
        else:
            setattr(owner_type, name, original)

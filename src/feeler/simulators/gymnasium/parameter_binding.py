"""Resolution of a parameter name to the mechanism that sets it in a Gymnasium environment."""

import contextlib
import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import gymnasium

from feeler.simulators.gymnasium.derivations import find_derived_attribute, is_read_by_class
from feeler.simulators.gymnasium.env_factory import EnvFactory
from feeler.simulators.gymnasium.overrides import intercept_reads
from feeler.simulators.gymnasium.paths import (
    count_owner_parts,
    find_key,
    get_attributes,
    get_value,
    is_number,
    list_number_paths,
)
from feeler.utils.errors import InputError, UnknownNameError

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class BindingKind(enum.Enum):
    """The mechanism that sets a parameter."""

    SETTER = enum.auto()
    ARGUMENT = enum.auto()
    ATTRIBUTE = enum.auto()
    CONSTRUCTED = enum.auto()
    """An attribute that the constructor reads. It may cache derived values, so it is called for each task."""
    MUJOCO = enum.auto()


class ParameterBinding(NamedTuple):
    """How a parameter is set, and its nominal value if it has one outside the MuJoCo model."""

    kind: BindingKind
    nominal: float | None
    is_shared: bool = False
    """Whether the number is in a container that all environments share, so each needs a copy."""


def resolve_parameter_binding(
    factory: EnvFactory, name: str, is_mujoco: bool, has_model_attribute: bool
) -> ParameterBinding:
    """Choose the binding of `name`: the setter, a constructor argument, an attribute, or else a MuJoCo name.

    Args:
        factory: Builds the environments that are inspected, one at a time.
        name: The parameter's name.
        is_mujoco: Whether the environment has a MuJoCo model, and `name` has the form of one of its parameters.
        has_model_attribute: Whether that model is `env.model`. A setter's `**kwargs` come before any other model.

    Returns:
        The binding.

    Raises:
        InputError: If `name` is unknown, or setting it would not have the right effect.
    """
    setter_defaults = factory.get_setter_defaults()
    constructor_defaults = factory.get_constructor_defaults()
    path = name.split(".")
    with contextlib.closing(factory.build_env()) as env:
        value = get_value(env.unwrapped, path)
        if name in setter_defaults or (factory.has_variadic_setter() and not (is_mujoco and has_model_attribute)):
            return ParameterBinding(BindingKind.SETTER, _choose_nominal(setter_defaults.get(name), value))
        if _is_constructor_argument(name, constructor_defaults):
            return ParameterBinding(BindingKind.ARGUMENT, _choose_nominal(get_value(constructor_defaults, path), value))
        if not is_number(value):
            if is_mujoco:
                return ParameterBinding(BindingKind.MUJOCO, None)
            raise _explain_missing_number(factory, env, name)
        owner_length = count_owner_parts(env.unwrapped, path)
        owner_type = type(get_value(env.unwrapped, path[:owner_length]))
        containers = _list_containers(env, path, owner_length)
    attribute, *element_path = path[owner_length:]
    keys = [find_key(container, part) for container, part in zip(containers, element_path, strict=True)]
    _require_settable(name, owner_type, attribute, keys)
    if hasattr(getattr(owner_type, attribute, None), "__set__"):
        return ParameterBinding(BindingKind.ATTRIBUTE, float(value))
    other_env, is_read = _build_and_detect_read(factory, owner_type, attribute)
    with contextlib.closing(other_env):
        other_containers = _list_containers(other_env, path, owner_length)
    if is_read and owner_length:
        raise InputError(
            f"{name} is read while the environment is built, so values derived from it could become stale. "
            "Make it a constructor argument, or write a setter."
        )
    is_shared = any(container is other for container, other in zip(containers, other_containers, strict=True))
    return ParameterBinding(BindingKind.CONSTRUCTED if is_read else BindingKind.ATTRIBUTE, float(value), is_shared)


def _is_constructor_argument(name: str, defaults: dict[str, object]) -> bool:
    """Test whether `name` is an argument whose default is None or a number, or a number in a default's container."""
    if name in defaults and defaults[name] is None:
        return name != "render_mode"
    path = name.split(".")
    return is_number(get_value(defaults, path)) and count_owner_parts(defaults, path) < 0


def _list_containers(env: gymnasium.Env, path: Sequence[str], owner_length: int) -> list[object]:
    """Return the containers on `path` that are below the object at `path[:owner_length]`."""
    return [get_value(env.unwrapped, path[:length]) for length in range(owner_length + 1, len(path))]


def _build_and_detect_read(factory: EnvFactory, owner_type: type, attribute: str) -> tuple[gymnasium.Env, bool]:
    """Return a new environment, and whether building it read `attribute` of an `owner_type`."""
    reads = []

    def record_read(value: object) -> object:
        reads.append(value)
        return value

    with intercept_reads(owner_type, attribute, record_read):
        env = factory.build_env()
    return env, bool(reads)


def _choose_nominal(*candidates: object) -> float | None:
    return next((float(candidate) for candidate in candidates if is_number(candidate)), None)


def _explain_missing_number(factory: EnvFactory, env: gymnasium.Env, name: str) -> InputError:
    value = get_value(env.unwrapped, name.split("."))
    choices = list_parameter_names(factory, env)
    if value is not None:
        element = next((choice for choice in choices if choice.startswith(f"{name}.")), None)
        fix = f"Name one of its numbers, such as {element!r}." if element else "Write a setter that changes it."
        return InputError(f"{name} is a {type(value).__name__}, not a number. {fix}")
    with contextlib.suppress(Exception):  # the unknown name is the error to report
        env.reset(seed=0)
    if is_number(get_value(env.unwrapped, name.split("."))):
        return InputError(
            f"{name} does not exist until reset() creates it, and parameters are set before reset(). "
            "Create it in the constructor instead."
        )
    return UnknownNameError("parameter", name, choices)


def _require_settable(name: str, owner_type: type, attribute: str, keys: Sequence[object]) -> None:
    member = getattr(owner_type, attribute, None)
    if isinstance(member, property) and member.fset is None and not keys:
        raise InputError(f"{name} is read-only. Vary what it is computed from, or write a setter.")
    if is_read_by_class(owner_type, attribute):
        raise InputError(
            f"{name} is read while its class is defined, so values derived from it would become stale. "
            "Compute those in the constructor, or write a setter."
        )
    if derived := find_derived_attribute(owner_type, attribute, keys):
        raise InputError(
            f"{owner_type.__name__}.__init__ computes {derived} from the variable that it also assigns to {name}, "
            f"so {derived} would keep its nominal value. Write a setter that changes both."
        )
    if owner_type.__flags__ & _IMMUTABLE_TYPE:
        raise InputError(
            f"{name} is in a {owner_type.__name__}, where Feeler cannot tell whether the constructor caches "
            "values derived from it. Write a setter that changes it."
        )


def list_parameter_names(factory: EnvFactory, env: gymnasium.Env) -> list[str]:
    """Return the names of the numbers that could be parameters of `env`, nested ones last. No property is evaluated."""
    attributes = get_attributes(env.unwrapped)
    del attributes["metadata"]
    names = [
        *factory.get_setter_defaults(),
        *list_number_paths(factory.get_constructor_defaults()),
        *list_number_paths(attributes),
    ]
    return sorted(dict.fromkeys(names), key=lambda name: "." in name)


def has_cached_members(unwrapped: gymnasium.Env, names: Sequence[str]) -> bool:
    """Test whether `unwrapped`, or an object on the path of one of `names`, has a cached property or method."""
    paths = [name.split(".") for name in names]
    owners = [unwrapped, *(get_value(unwrapped, path[:length]) for path in paths for length in range(1, len(path)))]
    members = (member for owner in owners for base in type(owner).__mro__ for member in vars(base).values())
    functions = (member.fget if isinstance(member, property) else member for member in members)
    return any(
        isinstance(function, functools.cached_property) or hasattr(type(function), "cache_clear")
        for function in functions
    )

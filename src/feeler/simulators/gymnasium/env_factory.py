"""Construction of the user's environment from an id, a class or a factory function."""

import annotationlib
import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from feeler.simulators.gymnasium.timing import disable_time_limits
from feeler.utils.code_snapshot import CodeSnapshot
from feeler.utils.errors import InputError, UnknownNameError
from feeler.utils.user_code import UserModule, is_file_reference, split_reference

_registries: dict[ModuleType, dict[str, EnvSpec]] = {}
"""Gymnasium's registry after each of the user's modules was imported. Another module may reuse an id."""


@dataclass(frozen=True)
class CodeReference:
    """A class or function by name, in the version of its module that the family was loaded with."""

    module: UserModule
    name: str

    @classmethod
    def parse(cls, reference: str) -> CodeReference:
        """Read the source files of `module:Name` or `file.py:Name`. Raises `InputError` if it is malformed."""
        module, name = split_reference(reference)
        return cls(UserModule.locate(module), name)

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The class or function. Its module is imported on first access."""
        return self.module.get_callable(self.name)

    def __getstate__(self) -> dict[str, object]:
        return {"module": self.module, "name": self.name}


@dataclass(frozen=True)
class EnvFactory:
    """Builds the environment. It is pickled for workers, so it stores references and resolves them on use.

    Attributes:
        entry_point: The registered spec, or the class or function that returns the environment.
        arguments: Keyword arguments for `entry_point`.
        setter: The user's function that applies parameter values to the unwrapped environment.
        registering_module: A module that must be imported first, since it registers the environment.
    """

    entry_point: EnvSpec | CodeReference | Callable[..., gymnasium.Env]
    arguments: Mapping[str, Any]
    setter: CodeReference | Callable[..., None] | None = None
    registering_module: UserModule | None = None

    @classmethod
    def create(
        cls,
        environment: str | Callable[..., gymnasium.Env],
        arguments: Mapping[str, Any],
        setter: str | Callable[..., None] | None,
    ) -> EnvFactory:
        """Create a factory from the keys of a family file.

        Args:
            environment: A registered id, `module:Id`, `module:factory`, `file.py:factory`, or a callable.
            arguments: Keyword arguments for the environment.
            setter: `module:function`, `file.py:function`, a callable, or None.

        Returns:
            The factory.

        Raises:
            InputError: If a reference is malformed, its module cannot be imported, or the id is unknown.
        """
        setter_code = CodeReference.parse(setter) if isinstance(setter, str) else setter
        if not isinstance(environment, str):
            return cls(environment, arguments, setter_code)
        if is_file_reference(environment):
            return cls(CodeReference.parse(environment), arguments, setter_code)
        module_name, _, name = environment.rpartition(":")
        module = UserModule.locate(module_name) if module_name else None
        registry = gymnasium.registry
        if module:
            imported = module.load()
            if module.snapshot:
                registry = registry | _registries.setdefault(imported, dict(registry))
            if name.isidentifier() and name not in registry:
                return cls(CodeReference(module, name), arguments, setter_code)
        if name not in registry:
            raise UnknownNameError("Gymnasium environment", name, registry)
        return cls(registry[name], arguments, setter_code, module)

    @property
    def snapshots(self) -> list[CodeSnapshot]:
        """The versions of the user's files that the setter and the environment come from."""
        modules = [code.module for code in (self.setter, self.entry_point) if isinstance(code, CodeReference)]
        return [module.snapshot for module in (*modules, self.registering_module) if module and module.snapshot]

    def build_env(self, **arguments: object) -> gymnasium.Env:
        """Construct the environment with additional `arguments`. Its time limits are disabled, as Feeler truncates.

        Raises:
            InputError: If the entry point does not return a `gymnasium.Env`.
        """
        all_arguments: dict[str, Any] = {**self.arguments, **arguments}
        with activate_snapshots(self.snapshots):
            if isinstance(self.entry_point, EnvSpec):
                if self.registering_module:
                    self.registering_module.load()
                env = gymnasium.make(self.entry_point, disable_env_checker=True, **all_arguments)
            else:
                env = _get_function(self.entry_point)(**all_arguments)
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"The factory returned {env!r}, which is not a gymnasium.Env. Make it return one.")
        disable_time_limits(env)
        return env

    def get_constructor_defaults(self) -> dict[str, Any]:
        """Return the value of each named constructor argument, or None where it has no default."""
        if not isinstance(self.entry_point, EnvSpec):
            return _get_defaults(_get_function(self.entry_point)) | dict(self.arguments)
        entry_point = self.entry_point.entry_point
        with activate_snapshots(self.snapshots):
            constructor = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        assert constructor is not None
        return _get_defaults(constructor) | self.entry_point.kwargs | dict(self.arguments)

    def get_setter_defaults(self) -> dict[str, Any]:
        """Return the default of each setter argument after the environment, or None where it has none."""
        if not self.setter:
            return {}
        defaults = _get_defaults(_get_function(self.setter))
        return dict(list(defaults.items())[1:])

    def has_variadic_setter(self) -> bool:
        """Test whether there is a setter that takes `**kwargs`."""
        arguments = _list_parameters(_get_function(self.setter)) if self.setter else ()
        return any(argument.kind is argument.VAR_KEYWORD for argument in arguments)

    def call_setter(self, env: gymnasium.Env, values: Mapping[str, float]) -> None:
        """Call the setter, if there is one, with the unwrapped `env` and `values` as keyword arguments."""
        if self.setter:
            _get_function(self.setter)(env.unwrapped, **values)


@contextlib.contextmanager
def activate_snapshots(snapshots: list[CodeSnapshot]) -> Iterator[None]:
    """Resolve imports from `snapshots` inside the block. The last one takes precedence."""
    with contextlib.ExitStack() as stack:
        for snapshot in snapshots:
            stack.enter_context(snapshot.activate())
        yield


def _get_function(code: CodeReference | Callable[..., Any]) -> Callable[..., Any]:
    return code.function if isinstance(code, CodeReference) else code


def _list_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Annotations are not evaluated: their names may be imported only under `TYPE_CHECKING`."""
    return list(inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters.values())


def _get_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {
        parameter.name: None if parameter.default is parameter.empty else parameter.default
        for parameter in _list_parameters(function)
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }

"""Application of a task to one environment, and verification that `reset()` preserves it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.simulators.gymnasium.env_factory import EnvFactory
from feeler.simulators.gymnasium.overrides import build_with_overrides
from feeler.simulators.gymnasium.parameter_binding import BindingKind, ParameterBinding, has_cached_members
from feeler.simulators.gymnasium.paths import get_value, is_number, replace_value
from feeler.utils.errors import InputError

MAX_NAMES_SHOWN = 5


@dataclass(frozen=True)
class EnvSetup:
    """Everything that a process needs to build and configure environments.

    Attributes:
        factory: Builds the environment.
        columns: The parameter and the binding of each column of a task.
        model_path: The attributes that lead from the unwrapped environment to its MuJoCo model.
        sources: The user's modules as they were when the family was loaded, for workers.
    """

    factory: EnvFactory
    columns: tuple[tuple[Parameter, ParameterBinding], ...]
    model_path: tuple[str, ...] | None
    sources: Mapping[Path, bytes | None]


@dataclass
class EnvInstance:
    """An environment and its current task. `env` is None until the first task, and after `close`."""

    env: Any = None
    task: np.ndarray | None = None
    model_values: dict[str, np.ndarray] = field(default_factory=dict)

    def close(self) -> None:
        """Close the environment, if there is one."""
        env = self.env
        self.env = None
        if env is not None:
            env.close()


class _Attribute(NamedTuple):
    name: str
    path: list[str]
    binding: ParameterBinding


class EnvConfigurer:
    """Applies tasks to environments.

    Args:
        setup: How to build and configure them.
        first_instance: Receives a nominal environment, which the caller closes.

    Attributes:
        rebuilds_env: Whether each new task needs a new environment, because values may be cached.
    """

    def __init__(self, setup: EnvSetup, first_instance: EnvInstance) -> None:
        self._factory = setup.factory
        self._columns = setup.columns
        self._model_path = setup.model_path or ()
        first_instance.env = self._factory.build_env()
        unwrapped = first_instance.env.unwrapped
        self._env_type = type(unwrapped)
        self._attributes = [
            _Attribute(parameter.name, parameter.name.split("."), binding)
            for parameter, binding in self._columns
            if binding.kind in (BindingKind.ATTRIBUTE, BindingKind.CONSTRUCTED)
        ]
        kinds = [binding.kind for _, binding in self._columns]
        self.rebuilds_env = BindingKind.ARGUMENT in kinds or BindingKind.CONSTRUCTED in kinds
        if kinds and has_cached_members(unwrapped, [attribute.name for attribute in self._attributes]):
            self.rebuilds_env = True
        self._model_columns = [index for index, kind in enumerate(kinds) if kind is BindingKind.MUJOCO]
        self._model_parameters = [self._columns[index][0] for index in self._model_columns]
        if self._model_columns:
            from feeler.simulators.gymnasium.mujoco_model import ModelWriter

            self._writer = ModelWriter(unwrapped, get_value(unwrapped, self._model_path), self._model_parameters)

    def apply_task(self, instance: EnvInstance, task: np.ndarray) -> None:
        """Set the parameters of `instance` to `task`. Its environment may be closed and replaced.

        Raises:
            InputError: If an episode has removed a parameter's attribute.
        """
        values = self._group_values(task)
        is_new_task = instance.task is None or not np.array_equal(task, instance.task)
        instance.task = task.copy()
        if instance.env is None or (self.rebuilds_env and is_new_task):
            instance.close()
            instance.env = build_with_overrides(
                self._factory, self._env_type, values[BindingKind.ARGUMENT], values[BindingKind.CONSTRUCTED]
            )
        unwrapped = instance.env.unwrapped
        for name, path, binding in self._attributes:  # even for the same task, since an episode may modify them
            if len(path) > 1 and not is_number(get_value(unwrapped, path)):
                raise InputError(f"{name} no longer exists after an episode. Keep it, or write a setter.")
            replace_value(unwrapped, path, values[binding.kind][name], binding.is_shared)
        if self._model_columns:
            if is_new_task:
                instance.model_values = self._writer.compute_values(task[self._model_columns])
            if is_new_task or self._find_lost_field(instance):
                self._writer.write_values(get_value(unwrapped, self._model_path), instance.model_values)
        self._factory.call_setter(instance.env, values[BindingKind.SETTER])

    def _group_values(self, task: np.ndarray) -> dict[BindingKind, dict[str, float]]:
        """Return the values of `task` by binding kind and name, with factors converted to absolute values."""
        values: dict[BindingKind, dict[str, float]] = {kind: {} for kind in BindingKind}
        for (parameter, binding), value in zip(self._columns, task.tolist(), strict=True):
            if parameter.relative and binding.nominal is not None:
                value *= binding.nominal
            values[binding.kind][parameter.name] = round(value) if parameter.integer else value
        return values

    def reset_env(self, instance: EnvInstance, task: np.ndarray, seed: int) -> object:
        """Start an episode of `instance` on `task`.

        Args:
            instance: The environment to reset.
            task: One value for each column.
            seed: The episode's seed.

        Returns:
            The first observation.

        Raises:
            InputError: If `reset()` has the wrong return type, or changes a parameter.
        """
        self.apply_task(instance, task)
        expected_values = [get_value(instance.env.unwrapped, attribute.path) for attribute in self._attributes]
        # A setter may have overwritten the same model elements intentionally.
        verifies_model = self._model_columns and not (self._factory.setter and self._find_lost_field(instance))
        result = instance.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError(f"The environment's reset() must return (observation, info), but returned {result!r:.80}.")
        self._verify_attributes(instance, expected_values)
        if verifies_model:
            self._verify_model(instance)
        return result[0]

    def _verify_attributes(self, instance: EnvInstance, expected_values: Sequence[Any]) -> None:
        for attribute, expected in zip(self._attributes, expected_values, strict=True):
            actual = get_value(instance.env.unwrapped, attribute.path)
            if is_number(expected) and not (is_number(actual) and math.isclose(actual, expected, rel_tol=1e-6)):
                raise InputError(
                    f"{attribute.name} was set to {expected:g}, but is {actual} after reset(), which overwrites it or "
                    "replaces the object that holds it. Assign it only in the constructor, and have reset() keep it."
                )

    def _verify_model(self, instance: EnvInstance) -> None:
        if lost_field := self._find_lost_field(instance):
            names = ", ".join(parameter.name for parameter in self._model_parameters[:MAX_NAMES_SHOWN])
            raise InputError(
                f"reset() reloads the MuJoCo model or overwrites its {lost_field}, which discards the value of "
                f"{names}. Compile the model once, in the constructor, and have reset() keep its {lost_field}."
            )

    def _find_lost_field(self, instance: EnvInstance) -> str | None:
        model = get_value(instance.env.unwrapped, self._model_path)
        return self._writer.find_lost_field(model, instance.model_values)

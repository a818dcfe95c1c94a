"""Parameter ranges. A task is one row of parameter values, in the units of the family file."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from feeler.core.spaces import AnyArray
from feeler.utils.errors import InputError


def is_pattern(name: str) -> bool:
    """Test whether `name` contains an `fnmatch` wildcard: `*`, `?` or `[...]`.

    Args:
        name: A parameter name, or a part of one. Callers try an exact match first, as a name may contain brackets.

    Returns:
        True if `name` contains a wildcard.
    """
    return re.search(r"[*?]|\[.+\]", name) is not None


def check_finite_number(name: str, value: object) -> None:
    """Raise `InputError` unless `value`, the task's value for the parameter `name`, is a finite number."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} = {value!r} is not valid: a task's values are finite numbers.")


@dataclass(frozen=True)
class Parameter:
    """The range of one simulator parameter.

    Attributes:
        name: The parameter's name.
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        relative: Whether values are factors on the nominal value (`scale`) or absolute values (`range`).
        log: Whether samples are log-uniform.
        integer: Whether samples are rounded to integers.
    """

    name: str
    low: float
    high: float
    relative: bool = False
    log: bool = False
    integer: bool = False

    @property
    def sampling_bounds(self) -> tuple[float, float]:
        """The interval that is sampled uniformly. For integers it is widened, so the bounds are not undersampled."""
        low, high = (self.low - 0.5, self.high + 0.5) if self.integer else (self.low, self.high)
        return (float(np.log(low)), float(np.log(high))) if self.log else (low, high)


@dataclass(frozen=True)
class ParameterSpace:
    """A product of parameter ranges. Selectors and networks use its unit cube, with one axis per varying parameter."""

    parameters: tuple[Parameter, ...]

    def __len__(self) -> int:
        return len(self.parameters)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each parameter."""
        return tuple(parameter.name for parameter in self.parameters)

    @property
    def low(self) -> np.ndarray:
        """The lower bound of each parameter."""
        return np.array([parameter.low for parameter in self.parameters], float)

    @property
    def high(self) -> np.ndarray:
        """The upper bound of each parameter."""
        return np.array([parameter.high for parameter in self.parameters], float)

    @property
    def varying_indices(self) -> list[int]:
        """The indices of the parameters whose bounds differ."""
        return [index for index, parameter in enumerate(self.parameters) if parameter.high > parameter.low]

    @classmethod
    def create_hull(cls, parameter_spaces: Sequence[ParameterSpace]) -> ParameterSpace:
        """Return the smallest space that contains all of `parameter_spaces`, which have the same parameter names."""
        parameters = []
        for column in zip(*(space.parameters for space in parameter_spaces), strict=True):
            low = min(parameter.low for parameter in column)
            high = max(parameter.high for parameter in column)
            parameters.append(replace(column[0], low=low, high=high))
        return cls(tuple(parameters))

    def replace_parameters(self, parameters: Iterable[Parameter]) -> ParameterSpace:
        """Return a copy with `parameters` replaced by name. New names are appended, so existing indices stay valid."""
        by_name = {parameter.name: parameter for parameter in (*self.parameters, *parameters)}
        return ParameterSpace(tuple(by_name.values()))

    def from_unit_cube(self, points: AnyArray) -> AnyArray:
        """Convert points of the unit cube to tasks.

        Args:
            points: A matrix with a column for each varying parameter.

        Returns:
            A matrix with a column for each parameter.
        """
        xp = points.__array_namespace__()
        varying_indices = self.varying_indices
        if not varying_indices:
            return xp.zeros((points.shape[0], len(self))) + self.low[None]
        if len(varying_indices) < len(self):
            # A constant parameter is clipped to its value, so it may read any axis.
            axes = np.searchsorted(varying_indices, np.arange(len(self)))
            points = points[:, axes.clip(max=len(varying_indices) - 1)]
        low, high = np.array([parameter.sampling_bounds for parameter in self.parameters]).T[:, None]
        is_log = np.array([[parameter.log for parameter in self.parameters]])
        is_integer = np.array([[parameter.integer for parameter in self.parameters]])
        values = low + points * (high - low)
        if is_log.any():
            values = xp.where(is_log, xp.exp(values * is_log), values)
        if is_integer.any():
            values = xp.where(is_integer, values.round(), values)
        return values.clip(self.low[None], self.high[None])

    def to_unit_cube(self, tasks: AnyArray) -> AnyArray:
        """Invert `from_unit_cube` along the last axis of `tasks`. A task outside the space maps outside the cube."""
        xp = tasks.__array_namespace__()
        coordinates = []
        for index in self.varying_indices:
            parameter = self.parameters[index]
            values = tasks[..., index]
            if parameter.log:
                values = xp.log(xp.maximum(values, 1e-30))
            low, high = parameter.sampling_bounds
            coordinates.append((values - low) / (high - low))
        return xp.stack(coordinates, axis=-1) if coordinates else tasks[..., :0]

    def sample_tasks(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` tasks, sampled uniformly from the unit cube with `rng`."""
        return self.from_unit_cube(rng.random((count, len(self.varying_indices))))

    def format_task(self, task: Iterable[float]) -> str:
        """Return `task` as comma-separated `name=value` pairs."""
        return ", ".join(f"{name}={value:.4g}" for name, value in zip(self.names, task, strict=False))

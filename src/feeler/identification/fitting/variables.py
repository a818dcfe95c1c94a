"""The variables of the search: each fitted parameter once, or once per log, with its declared range mapped to 0-1."""

import copy
import math
from dataclasses import replace

import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.families.family import Family
from feeler.simulators.wrappers.channels import NOISE, QUANTIZATION, get_perturbation
from feeler.utils.errors import InputError

MAX_EXTENSION = 1000.0
"""How far the search may pass a declared bound: in widths of the range, or as a factor for a `log` parameter."""
_BISECTION_COUNT = 24


def is_noise_parameter(parameter: Parameter) -> bool:
    """Return whether `parameter` is a sensor noise, which is estimated from the residuals instead of searched."""
    return parameter.name.startswith(NOISE)


def is_quantization_parameter(parameter: Parameter) -> bool:
    """Return whether `parameter` is a sensor's resolution, which is read from the logged values instead of searched."""
    return get_perturbation(parameter.name) == QUANTIZATION


def _is_searched(parameter: Parameter) -> bool:
    return not is_noise_parameter(parameter) and not is_quantization_parameter(parameter)


def to_coordinate(parameter: Parameter, value: float) -> float:
    """Map `value` to the scale on which the declared range of `parameter` is 0 to 1."""
    if parameter.log:
        return math.log(value / parameter.low) / math.log(parameter.high / parameter.low)
    return (value - parameter.low) / (parameter.high - parameter.low)


def to_values(parameter: Parameter, coordinates: np.ndarray) -> np.ndarray:
    """Invert `to_coordinate` for `parameter` and each of `coordinates`, and round the values of an integer."""
    if parameter.log:
        values = parameter.low * (parameter.high / parameter.low) ** coordinates
    else:
        values = parameter.low + coordinates * (parameter.high - parameter.low)
    return np.round(values) if parameter.integer else values


def find_limits(family: Family, parameter: Parameter) -> tuple[float, float]:
    """Return the widest bounds of `parameter` that the simulator of `family` accepts and that keep a declared sign."""
    low, high = parameter.low, parameter.high
    if parameter.log:
        lowest, highest = low / MAX_EXTENSION, high * MAX_EXTENSION
    else:
        lowest = low / MAX_EXTENSION if low >= 0 else low - MAX_EXTENSION * (high - low)
        highest = high / MAX_EXTENSION if high <= 0 else high + MAX_EXTENSION * (high - low)
    if parameter.integer:
        lowest = max(1, round(lowest)) if parameter.log else round(lowest)
        highest = round(highest)
    return _bisect_limit(family, parameter, low, lowest), _bisect_limit(family, parameter, high, highest)


def _bisect_limit(family: Family, parameter: Parameter, accepted: float, extreme: float) -> float:
    value = extreme
    for _ in range(_BISECTION_COUNT):
        try:
            extended = replace(parameter, low=min(value, parameter.low), high=max(value, parameter.high))
            family.backend.validate_parameter(extended)
        except InputError:
            extreme = value
        else:
            accepted = value
        if accepted == extreme:
            break
        value = round((accepted + extreme) / 2) if parameter.integer else (accepted + extreme) / 2
    return accepted


class Variables:
    """The layout of the vector of coordinates, for `family` and `log_count` logs.

    Attributes:
        parameters: The searched parameters.
        limits: The lowest and highest value of each.
        indices: The variable of each log and searched parameter.
        owners: The searched parameter of each variable.
        is_per_log: Whether each variable belongs to one log.
        lower: The lowest coordinate of each variable.
        upper: The highest coordinate of each variable.
    """

    def __init__(self, family: Family, log_count: int) -> None:
        space = family.parameter_space
        self._columns = [index for index in space.varying_indices if _is_searched(space.parameters[index])]
        self._constant_task = space.low
        self.parameters = [space.parameters[column] for column in self._columns]
        self.limits = [find_limits(family, parameter) for parameter in self.parameters]
        is_per_log = np.array([parameter.name in family.per_log_names for parameter in self.parameters], bool)
        counts = np.where(is_per_log, log_count, 1)
        self.indices = np.cumsum(counts) - counts + np.arange(log_count)[:, None] * is_per_log
        self.owners = np.repeat(np.arange(len(counts)), counts)
        self.is_per_log = is_per_log[self.owners]
        bounds = [
            [to_coordinate(parameter, limit) for limit in limits]
            for parameter, limits in zip(self.parameters, self.limits, strict=True)
        ]
        self.lower, self.upper = np.reshape(bounds, (-1, 2))[self.owners].T

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def is_integer(self) -> np.ndarray:
        """Whether each searched parameter is an integer."""
        return np.array([parameter.integer for parameter in self.parameters], bool)

    def restrict_bounds(self, coordinates: np.ndarray, share: float) -> Variables:
        """Return a copy in which each variable may differ by at most `share` from its value at `coordinates`."""
        restricted = copy.copy(self)
        factors = 1 - share, 1 + share
        parameters = [self.parameters[owner] for owner in self.owners]
        bounds = [
            sorted(to_coordinate(parameter, factor * float(to_values(parameter, coordinate))) for factor in factors)
            for parameter, coordinate in zip(parameters, coordinates, strict=True)
        ]
        restricted.lower, restricted.upper = np.reshape(bounds, (-1, 2)).T.clip(self.lower, self.upper)
        return restricted

    def to_tasks(self, coordinates: np.ndarray) -> np.ndarray:
        """Convert `coordinates`, one row per candidate, to tasks of shape (candidates, logs, parameters)."""
        tasks = np.tile(self._constant_task, (len(coordinates), len(self.indices), 1))
        for index, (column, parameter) in enumerate(zip(self._columns, self.parameters, strict=True)):
            tasks[..., column] = to_values(parameter, coordinates[:, self.indices[:, index]]).clip(*self.limits[index])
        return tasks

    def compute_difference_steps(self, coordinates: np.ndarray, relative_step: float) -> np.ndarray:
        """Return a step for each of `coordinates`: `relative_step` of the range, or of the value if that is smaller."""
        zeros = np.array([-np.inf if item.log else to_coordinate(item, 0) for item in self.parameters])
        return relative_step * np.abs(coordinates - zeros[self.owners]).clip(0.03, 1)

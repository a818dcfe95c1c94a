"""A family: a simulator, the parameter space that training samples from, and the splits that evaluation uses."""

import contextlib
import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from feeler.core.loops import Loop, parse_loops
from feeler.core.neutral_action import NeutralAction
from feeler.core.parameter_space import Parameter, ParameterSpace, check_finite_number, is_pattern
from feeler.core.spaces import ActionSpace, DiscreteActionSpace
from feeler.families.holding_search import EPISODE_COUNT, search_holding_actions
from feeler.families.neutral_setting import add_start_poses, parse_neutral_setting
from feeler.families.schema import FamilyConfig
from feeler.simulators.base import SimulatorBackend, SimulatorSpaces
from feeler.simulators.vector_env import VectorEnv
from feeler.simulators.wrappers.channels import DELAY, LAG, get_max_value, is_channel_parameter
from feeler.simulators.wrappers.io_perturbation import IOPerturbationSimulation
from feeler.utils.errors import InputError, UnknownNameError, prefix_input_errors

TEST_SPLIT = "test"


@dataclass(frozen=True)
class Family:
    """A loaded family.

    Attributes:
        name: The built-in name, or the stem of the family file.
        source: Where it was declared, as a prefix for error messages.
        config: The declaration, with `base` merged.
        backend: The simulator.
        parameter_space: The parameters and ranges that training samples from.
        splits: By split name, the parameters that replace or extend those of `parameter_space`.
        horizon: The maximum number of steps in an episode.
        unchecked_names: The parameters declared with `check = false`.
        simulator_checksums: By path, the checksums of the simulator's files when it was built.
        file_checksums: By path, the checksum of the user's family file when it was read.
        actions: Overrides the action space of `parameter_space`, for a run that was saved with other bounds.
        per_log_names: The parameters declared with `per_log = true`.
    """

    name: str
    source: str
    config: FamilyConfig
    backend: SimulatorBackend
    parameter_space: ParameterSpace
    splits: Mapping[str, tuple[Parameter, ...]]
    horizon: int
    unchecked_names: frozenset[str] = frozenset()
    simulator_checksums: Mapping[str, str] = field(default_factory=dict)
    file_checksums: Mapping[str, str] = field(default_factory=dict)
    actions: ActionSpace | None = None
    per_log_names: frozenset[str] = frozenset()

    @property
    def period(self) -> float | None:
        """The duration of a step in seconds, if it is known."""
        return self.config.period or self.backend.period

    @property
    def split_names(self) -> list[str]:
        """The declared splits, followed by `TEST_SPLIT`."""
        return [*self.splits, TEST_SPLIT]

    @cached_property
    def spaces(self) -> SimulatorSpaces:
        """The agent's spaces. The action bounds cover `parameter_space`, and no split widens them."""
        spaces = self.backend.get_spaces([self.parameter_space]) if self.splits else self.simulator_spaces
        return spaces if self.actions is None else spaces._replace(actions=self.actions)

    @cached_property
    def simulator_spaces(self) -> SimulatorSpaces:
        """Spaces whose action bounds also cover every split. The back end checks that the sizes are equal in all."""
        return self.backend.get_spaces([self.get_split(name) for name in self.split_names])

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        """The control loops of `[track]`."""
        with prefix_input_errors("track"):
            return parse_loops(self.config.track, self.spaces.observations, self.spaces.actions)

    @cached_property
    def neutral_action(self) -> NeutralAction:
        """The declared neutral action. By default position servos hold, and other actions are nearest zero."""
        setting = self.config.neutral_action
        space = self.spaces.actions
        neutral_action = parse_neutral_setting(setting, space)
        if setting is not None and not any(neutral_action.hold):
            return neutral_action
        neutral_action = self._resolve_holding_actions(neutral_action, hold_servos=setting is None)
        if isinstance(space, DiscreteActionSpace):
            return neutral_action
        values = space.clip(neutral_action.get_values(space, 1))
        return neutral_action.model_copy(update={"values": tuple(values[0].tolist())})

    def _resolve_holding_actions(self, neutral_action: NeutralAction, hold_servos: bool) -> NeutralAction:
        """Add start poses: from the back end for known position servos, and by search for other holding actuators."""
        center_space = self._get_center_space()
        observation_size = self.spaces.observations.size
        unresolved = np.flatnonzero(neutral_action.hold)
        servo_poses = self.backend.sample_servo_poses(center_space, self.spaces)
        start_poses = next(servo_poses, None)
        if start_poses is not None:
            if hold_servos:
                hold = tuple(index in start_poses.actuators for index in range(self.spaces.actions.size))
                neutral_action = neutral_action.model_copy(update={"hold": hold})
            neutral_action = add_start_poses(neutral_action, start_poses, servo_poses, observation_size)
            unresolved = np.setdiff1d(unresolved, start_poses.actuators)
        if not unresolved.size:
            return neutral_action
        with self.open_vector_env(center_space, EPISODE_COUNT) as vector_env:
            tasks = np.tile(center_space.low, (EPISODE_COUNT, 1))
            poses = search_holding_actions(vector_env, tasks, unresolved, neutral_action)
            return add_start_poses(neutral_action, next(poses), poses, observation_size)

    def _get_center_space(self) -> ParameterSpace:
        """Return a space that contains only the center of `parameter_space`, without channel parameters."""
        parameters = tuple(item for item in self.parameter_space.parameters if not is_channel_parameter(item.name))
        center = _compute_center(ParameterSpace(parameters))
        return ParameterSpace(tuple(map(_pin_parameter, parameters, center, strict=True)))

    def get_split(self, name: str) -> ParameterSpace:
        """Return the parameter space of the split `name`. Raises `UnknownNameError` if there is none."""
        if name not in self.split_names:
            raise UnknownNameError("split", name, self.split_names)
        return self.parameter_space.replace_parameters(self.splits.get(name, ()))

    def pin_parameters(
        self, task: Mapping[str, float], parameter_space: ParameterSpace | None = None
    ) -> ParameterSpace:
        """Fix parameters at single values.

        Args:
            task: The values, by parameter name or wildcard.
            parameter_space: The space to change. It defaults to the training space.

        Returns:
            `parameter_space` with the parameters of `task` pinned.

        Raises:
            InputError: If a name is unknown, or a value is invalid or has no effect.
        """
        parameter_space = self.parameter_space if parameter_space is None else parameter_space
        tables = (*self.splits.values(), parameter_space.parameters)
        declared = {parameter.name: parameter for table in tables for parameter in table}
        pinned: list[Parameter] = []
        for pattern, value in task.items():
            check_finite_number(pattern, value)
            names = [pattern]
            if is_pattern(pattern) and pattern not in declared:
                names = fnmatch.filter(declared, pattern) or self.backend.expand_wildcard(pattern, False)
            for name in names:
                parameter = declared.get(name, Parameter(name, 0, 0))
                if parameter.integer and float(value) % 1:
                    raise InputError(f"{name} = {value} is not valid: it takes whole numbers.")
                pinned.append(self.backend.validate_parameter(_pin_parameter(parameter, float(value))))
        self.check_unmasked(pinned)
        return parameter_space.replace_parameters(pinned)

    def check_unmasked(self, parameters: Sequence[Parameter]) -> None:
        """Check that the entire range of each parameter has an effect, unless it is declared with `check = false`.

        Args:
            parameters: The parameters of the training space, of a split or of a task.

        Raises:
            InputError: If the simulator overrides part of a range.
        """
        for parameter in parameters:
            if parameter.name not in self.unchecked_names:
                self.backend.check_unmasked(parameter, (*self.parameter_space.parameters, *parameters))

    def pin_task(self, task: Mapping[str, float]) -> Family:
        """Return a copy whose training space has the parameters of `task` pinned."""
        return replace(self, parameter_space=self.pin_parameters(task))

    def get_single_task_space(self, task: Mapping[str, float]) -> ParameterSpace:
        """Return a space that contains only `task`. Varying parameters that it omits take their nominal values."""
        varying = [self.parameter_space.parameters[column] for column in self.parameter_space.varying_indices]
        nominal = [_pin_parameter(parameter, self._get_nominal_value(parameter)) for parameter in varying]
        return self.pin_parameters(task, self.parameter_space.replace_parameters(nominal))

    def get_widest_space(self) -> ParameterSpace:
        """Return the training space plus each parameter that only a split has, extended to its nominal value."""
        extended = []
        for split in self.splits.values():
            for parameter in split:
                if parameter.name not in self.parameter_space.names:
                    nominal = self._get_nominal_value(parameter)
                    low, high = min(parameter.low, nominal), max(parameter.high, nominal)
                    extended.append(replace(parameter, low=low, high=high, log=False))
        return self.parameter_space.replace_parameters(extended)

    def _get_nominal_value(self, parameter: Parameter) -> float:
        """Return the simulator's value of `parameter`, or the center of its range if the simulator has none."""
        value = 1.0 if parameter.relative else self.backend.get_nominal_value(parameter.name)
        return _compute_center(ParameterSpace((parameter,)))[0] if value is None else value

    @contextlib.contextmanager
    def open_vector_env(self, parameter_space: ParameterSpace, size: int) -> Iterator[VectorEnv]:
        """Create `size` simulations whose tasks have the columns of `parameter_space`, and close them on exit."""
        neutral_action = self.neutral_action if get_max_value(parameter_space, DELAY, LAG) > 0 else None
        simulation = self.backend.create_simulation(parameter_space, size, self.simulator_spaces)
        if isinstance(simulation, IOPerturbationSimulation):
            simulation = replace(simulation, neutral_action=neutral_action)
        with contextlib.closing(VectorEnv(simulation, self.simulator_spaces, self.horizon, size)) as vector_env:
            yield vector_env


def _pin_parameter(parameter: Parameter, value: float) -> Parameter:
    return replace(parameter, low=value, high=value, log=False)


def _compute_center(parameter_space: ParameterSpace) -> list[float]:
    return parameter_space.from_unit_cube(np.full((1, len(parameter_space.varying_indices)), 0.5))[0].tolist()

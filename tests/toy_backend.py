"""A complete simulator back end outside the package: a point that moves at `speed` times the action."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from feeler.core.config_group import ConfigGroup
from feeler.core.spaces import ContinuousActionSpace, ObservationSpace
from feeler.simulators.base import BatchedSimulation, SimulatorBackend, SimulatorSpaces, StepResult
from feeler.simulators.definition import BackendDefinition


class ToySimulation(BatchedSimulation):
    is_jittable = False

    def __init__(self, initial_position):
        self.initial_position = initial_position

    def reset(self, state, mask, tasks, random):
        position = np.where(mask[:, None], self.initial_position, 0 if state is None else state)
        return position, position

    def step(self, state, action, tasks, random):
        position = state + tasks * action
        all_false = np.zeros(len(position), bool)
        return position, StepResult(position, position[:, 0], all_false, all_false, all_false, {})


class ToyBackend(SimulatorBackend):
    is_jittable = False
    horizon = 5

    def __init__(self, initial_position):
        self.initial_position = initial_position

    def expand_wildcard(self, pattern, relative):
        return ["speed"]

    def get_nominal_value(self, name):
        return 1.0

    def validate_parameter(self, parameter):
        return parameter

    def get_spaces(self, parameter_spaces):
        return SimulatorSpaces(ObservationSpace.create_vector(1), ContinuousActionSpace.from_bounds([-1], [1]))

    def create_simulation(self, parameter_space, size, spaces):
        return ToySimulation(self.initial_position)


class ToyConfig(ConfigGroup):
    prefix: ClassVar[str] = "toy"

    threads: int = 1


class ToyDefinition(BackendDefinition):
    path_keys: ClassVar = ("toy",)
    config_groups: ClassVar = (ToyConfig,)

    toy: str | None = None
    offset: float = 0.0

    def create_backend(self, directory: Path):
        return ToyBackend(float((directory / self.toy).read_text()) + self.offset)

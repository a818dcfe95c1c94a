"""A family's simulator as a function from tasks, start states and actions to observations."""

import numpy as np

from feeler.core.spaces import DiscreteActionSpace
from feeler.families.family import Family
from feeler.simulators.replay import Replay
from feeler.simulators.wrappers.channels import (
    ACTION_BIAS,
    BIAS,
    DELAY,
    LAG,
    OBSERVATION_DELAY,
    get_channel_values,
    get_max_value,
    get_perturbation,
    shape_action,
)
from feeler.simulators.wrappers.io_perturbation import IOPerturbationWrapper
from feeler.utils.errors import InputError


class ReplayModel:
    """Adds gain, dead band and biases to the replayer of `family`. Noise and quantization have no effect.

    Attributes:
        family: The family.
        replayer: The simulator without channel parameters.
        has_memory: Whether a delay or a lag makes a simulation depend on the actions before its start.
        step_count: The number of simulator steps so far.
    """

    def __init__(self, family: Family) -> None:
        backend = family.backend
        if not isinstance(backend, IOPerturbationWrapper):
            raise InputError(f"The family {family.name} has no simulator to fit. Pass a family file.")
        names = family.parameter_space.names
        self.family = family
        self._inner_columns = list(backend.get_inner_columns(names))
        self._channel_columns = backend.assign_columns(names, family.simulator_spaces)
        self.has_memory = any(name in (DELAY, LAG, OBSERVATION_DELAY) for name, _ in self._channel_columns)
        self.replayer = backend.create_replayer(family.parameter_space, family.simulator_spaces)
        self.step_count = 0

    @property
    def is_discrete(self) -> bool:
        """Whether the action is discrete."""
        return isinstance(self.family.spaces.actions, DiscreteActionSpace)

    def get_channel_values(self, tasks: np.ndarray) -> dict[str, np.ndarray]:
        """Return the value of each perturbation in use, by row of `tasks` and channel."""
        return get_channel_values(self._channel_columns, tasks)

    def find_covered_elements(self, name: str) -> np.ndarray:
        """Return whether the parameter `name`, of the observation, applies to each of its elements."""
        columns = np.array(dict(self._channel_columns)[get_perturbation(name)])[: self.family.spaces.observations.size]
        return columns == self.family.parameter_space.names.index(name)

    def get_delay_spread(self, elements: np.ndarray) -> int:
        """Return the highest declared observation delay, or 0 if the mask `elements` selects one shared delay."""
        columns = dict(self._channel_columns).get(OBSERVATION_DELAY)
        if columns is None or not np.ptp(np.array(columns)[: len(elements)][elements]):
            return 0
        return int(get_max_value(self.family.parameter_space, OBSERVATION_DELAY))

    def shape_actions(self, tasks: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Apply gain, dead band and clipping to `actions`, of shape (simulations, steps, elements)."""
        space = self.family.simulator_spaces.actions
        if isinstance(space, DiscreteActionSpace):
            return actions
        values = {name: value[:, None] for name, value in self.get_channel_values(tasks).items()}
        return shape_action(space, actions, values).clip(space.low, space.high)

    def simulate(
        self, tasks: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray, record_states: bool = False
    ) -> Replay:
        """Call `Replayer.replay` with the same arguments, and apply the perturbations that have no memory."""
        return self.simulate_shaped(tasks, states, self.shape_actions(tasks, actions), seeds, record_states)

    def simulate_shaped(
        self, tasks: np.ndarray, states: np.ndarray, actions: np.ndarray, seeds: np.ndarray, record_states: bool = False
    ) -> Replay:
        """Do what `simulate` does, for `actions` to which every perturbation but the bias has been applied."""
        values = self.get_channel_values(tasks)
        space = self.family.simulator_spaces.actions
        if not isinstance(space, DiscreteActionSpace):
            actions = actions + values[ACTION_BIAS][:, None] if ACTION_BIAS in values else actions
            actions = actions.clip(space.low, space.high)
        self.step_count += actions.shape[0] * actions.shape[1]
        replay = self.replayer.replay(tasks[:, self._inner_columns], states, actions, seeds, record_states)
        if BIAS not in values:
            return replay
        bias = values[BIAS][:, None, : replay.observations.shape[2]]
        return replay._replace(observations=replay.observations + bias)

    def close(self) -> None:
        """Close the simulator."""
        self.replayer.close()

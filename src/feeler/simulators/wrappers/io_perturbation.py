"""The wrapper that adds the parameters of `channels` to any simulator."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from feeler.core.neutral_action import NeutralAction
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.core.spaces import MAX_ABS_OBSERVATION, DiscreteActionSpace
from feeler.simulators.base import (
    BackendWrapper,
    BatchedSimulation,
    SimulationState,
    SimulatorBackend,
    SimulatorSpaces,
    StepResult,
)
from feeler.simulators.registry import check_backend_settings
from feeler.simulators.replay import Replayer
from feeler.simulators.rng import BatchArray, BatchRNG
from feeler.simulators.wrappers.channels import (
    ACTION_BIAS,
    ACTION_PERTURBATIONS,
    BIAS,
    DELAY,
    GAIN,
    LAG,
    NOMINAL_VALUES,
    OBSERVATION_DELAY,
    OBSERVATION_PERTURBATIONS,
    ChannelColumns,
    ChannelValues,
    advance_queue,
    compute_decay,
    get_channel_values,
    get_max_value,
    get_perturbation,
    invert_shaping,
    is_channel_parameter,
    measure_observation,
    shape_action,
)
from feeler.utils.errors import InputError, UnknownNameError
from feeler.utils.pytree import tree_where

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_DELAY = 500
_SIGNED_PERTURBATIONS = (GAIN, ACTION_BIAS, BIAS)

type PerturbationState = tuple[SimulationState, *tuple[BatchArray, ...]]
"""The state of the inner simulation, and then the buffers of `IOPerturbationSimulation`."""


def _index_channels(spaces: SimulatorSpaces) -> dict[str, list[int]]:
    """Map each parameter name to the indices of the flat action or observation that it applies to."""
    channels = {DELAY: [0]}
    if not isinstance(spaces.actions, DiscreteActionSpace):
        for perturbation in ACTION_PERTURBATIONS:
            channels[perturbation] = list(range(spaces.actions.size))
            channels |= {f"{perturbation}.{index}": [index] for index in range(spaces.actions.size)}
    for perturbation in OBSERVATION_PERTURBATIONS:
        offset = 0
        for field in spaces.observations.fields:
            indices = list(range(offset, offset + field.size))
            offset += field.size
            if field.categories is not None:
                continue
            channels[perturbation] = channels.get(perturbation, []) + indices
            prefix = perturbation
            if field.key is not None:
                prefix = f"{perturbation}.{field.key}"
                channels[prefix] = indices
            channels |= {f"{prefix}.{element}": [index] for element, index in enumerate(indices)}
    return channels


class IOPerturbationWrapper(BackendWrapper):
    """Adds the channel parameters to `inner`. It is the outermost back end of every family that has a simulator.

    Attributes:
        kind: The key of `inner` in the registry. Settings of the other kinds are rejected.
        period: The family's control period, which defaults to that of `inner`.
    """

    def __init__(self, inner: SimulatorBackend, kind: str, period: float | None = None) -> None:
        super().__init__(inner)
        self.kind = kind
        self.period = period or inner.period

    def select_training_backend(self, settings: Mapping[str, Any]) -> SimulatorBackend:
        check_backend_settings(self.kind, settings)
        selected = self.inner.select_training_backend(settings)
        return self if selected is self.inner else IOPerturbationWrapper(selected, self.kind, self.period)

    @cached_property
    def _channels(self) -> dict[str, list[int]]:
        return _index_channels(self.inner.get_spaces([ParameterSpace(())]))

    def _handles_parameter(self, name: str) -> bool:
        """A discrete action has no magnitude, so its gain is left to the inner back end."""
        return is_channel_parameter(name) and (name != GAIN or GAIN in self._channels)

    def _find_channels(self, pattern: str) -> list[int]:
        names = [pattern] if pattern in self._channels else fnmatch.filter(self._channels, pattern)
        perturbation = get_perturbation(pattern)
        if perturbation in ACTION_PERTURBATIONS and perturbation not in self._channels:
            raise InputError(f"{pattern} needs a continuous action, and this one is discrete. Remove it.")
        if not names:
            raise UnknownNameError("parameter", pattern, self._channels)
        return sorted({channel for name in names for channel in self._channels[name]})

    def _get_inner_space(self, parameter_space: ParameterSpace) -> ParameterSpace:
        parameters = parameter_space.parameters
        return ParameterSpace(tuple(item for item in parameters if not self._handles_parameter(item.name)))

    def expand_wildcard(self, pattern: str, relative: bool) -> list[str]:
        if not self._handles_parameter(pattern):
            return self.inner.expand_wildcard(pattern, relative)
        perturbation = get_perturbation(pattern)
        # The name of a single channel comes after the names of its groups, so it overwrites them.
        names = {indices[0]: name for name, indices in self._channels.items() if get_perturbation(name) == perturbation}
        return [names[channel] for channel in self._find_channels(pattern)]

    def get_nominal_value(self, name: str) -> float | None:
        if self._handles_parameter(name):
            return NOMINAL_VALUES[get_perturbation(name)]
        return self.inner.get_nominal_value(name)

    def validate_parameter(self, parameter: Parameter) -> Parameter:
        name = parameter.name
        if not self._handles_parameter(name):
            return self._validate_inner_parameter(parameter)
        self._find_channels(name)
        perturbation = get_perturbation(name)
        if parameter.relative and perturbation != GAIN:
            raise InputError(f"{perturbation} is nominally 0, so a factor does nothing. Use range in place of scale.")
        if perturbation not in _SIGNED_PERTURBATIONS and parameter.low < 0:
            raise InputError(f"{name} cannot be {parameter.low:g}. Keep it 0 or more.")
        if perturbation == LAG and self.period is None:
            raise InputError(
                f"{name} is in seconds, and the simulator states no control period. Set period in the family file."
            )
        is_delay = perturbation in (DELAY, OBSERVATION_DELAY)
        if is_delay and (parameter.low % 1 or parameter.high % 1 or parameter.high > MAX_DELAY):
            raise InputError(
                f"{name} counts steps, but its range is [{parameter.low:g}, {parameter.high:g}]. "
                f"Use whole numbers up to {MAX_DELAY}."
            )
        return replace(parameter, integer=parameter.integer or is_delay)

    def _validate_inner_parameter(self, parameter: Parameter) -> Parameter:
        try:
            return self.inner.validate_parameter(parameter)
        except UnknownNameError as error:
            if parameter.name == GAIN:
                raise InputError("Discrete actions have no size to scale. Vary the strength they set.") from None
            if error.kind == "parameter":
                raise UnknownNameError(error.kind, error.name, [*error.choices, *NOMINAL_VALUES]) from None
            raise

    def get_spaces(self, parameter_spaces: Sequence[ParameterSpace]) -> SimulatorSpaces:
        return self.inner.get_spaces([self._get_inner_space(parameter_space) for parameter_space in parameter_spaces])

    def explain_missing_effect(self, parameter: Parameter) -> str | None:
        if self._handles_parameter(parameter.name):
            return "It changes no channel that the simulator uses, or other parameters override it on each."
        return self.inner.explain_missing_effect(parameter)

    def create_simulation(
        self, parameter_space: ParameterSpace, size: int, spaces: SimulatorSpaces
    ) -> BatchedSimulation:
        inner = self.inner.create_simulation(self._get_inner_space(parameter_space), size, spaces)
        names = parameter_space.names
        inner_columns = self.get_inner_columns(names)
        if len(inner_columns) == len(names):
            return inner
        channel_columns = self.assign_columns(names, spaces)
        return IOPerturbationSimulation(
            inner,
            spaces,
            inner_columns,
            channel_columns,
            queue_length=int(get_max_value(parameter_space, DELAY)),
            observation_queue_length=int(get_max_value(parameter_space, OBSERVATION_DELAY)),
            period=self.period,
        )

    def create_replayer(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> Replayer:
        """Create the replayer of `inner`. The caller perturbs the channels, as a delay reads earlier actions."""
        return self.inner.create_replayer(self._get_inner_space(parameter_space), spaces)

    def get_inner_columns(self, names: Sequence[str]) -> tuple[int, ...]:
        """Return the indices of the parameters among `names` that `inner` receives."""
        return tuple(column for column, name in enumerate(names) if not self._handles_parameter(name))

    def assign_columns(self, names: Sequence[str], spaces: SimulatorSpaces) -> ChannelColumns:
        """Assign the parameters `names` to channels. The parameter with the fewest channels has precedence."""
        channels = {
            column: self._find_channels(name) for column, name in enumerate(names) if self._handles_parameter(name)
        }
        assignments: dict[str, list[int]] = {}
        for column in sorted(channels, key=lambda column: -len(channels[column])):
            perturbation = get_perturbation(names[column])
            channel_count = len(self._channels[DELAY]) if perturbation in ACTION_PERTURBATIONS else spaces.total_size
            columns = assignments.setdefault(perturbation, [len(names)] * channel_count)
            for channel in channels[column]:
                columns[channel] = column
        return tuple((perturbation, tuple(columns)) for perturbation, columns in assignments.items())


@dataclass(frozen=True)
class IOPerturbationSimulation(BatchedSimulation):
    """Perturbs the actions and the observations of `inner`.

    Its buffers are the queue of delayed actions, then the output of the lag if there is one, then the queue of delayed
    observations if there is one. Queues have the newest entry first.

    Attributes:
        inner: The wrapped simulation.
        spaces: The spaces of `inner`.
        inner_columns: The task columns that `inner` receives.
        channel_columns: The task column of each perturbed channel.
        queue_length: The maximum delay of an action in steps.
        observation_queue_length: The maximum delay of an observation in steps.
        period: The duration of a step in seconds. A lag requires it.
        neutral_action: Fills the queue and the lag at a reset. It is required if either is above 0.
    """

    inner: BatchedSimulation
    spaces: SimulatorSpaces
    inner_columns: tuple[int, ...]
    channel_columns: ChannelColumns
    queue_length: int
    observation_queue_length: int
    period: float | None
    neutral_action: NeutralAction | None = None

    @property
    def is_jittable(self) -> bool:
        return self.inner.is_jittable

    def reset(
        self, state: PerturbationState | None, mask: BatchArray, tasks: BatchArray, random: BatchRNG
    ) -> tuple[PerturbationState, BatchArray]:
        inner_state = None if state is None else state[0]
        inner_state, observation = self.inner.reset(inner_state, mask, self._get_inner_tasks(tasks), random)
        values = get_channel_values(self.channel_columns, tasks)
        action = self._compute_initial_action(inner_state, observation, values)
        buffers = [action.reshape(len(tasks), 1, -1).repeat(self.queue_length, axis=1)]
        if LAG in values:
            assert not isinstance(self.spaces.actions, DiscreteActionSpace)
            xp = tasks.__array_namespace__()
            buffers.append(shape_action(self.spaces.actions, xp.asarray(action), values).astype(np.float32))
        if self.observation_queue_length:
            buffers.append(observation[:, None].repeat(self.observation_queue_length, axis=1))
        if state is not None:
            buffers = tree_where(mask, buffers, list(state[1:]))
        return (inner_state, *buffers), measure_observation(observation, values, random)

    def step(
        self, state: PerturbationState, action: BatchArray, tasks: BatchArray, random: BatchRNG
    ) -> tuple[PerturbationState, StepResult]:
        xp = tasks.__array_namespace__()
        inner_state, *buffers = state
        values = get_channel_values(self.channel_columns, tasks)
        space = self.spaces.actions
        if DELAY in values:
            buffers[0], action = advance_queue(xp.asarray(buffers[0]), action, values[DELAY])
        if not isinstance(space, DiscreteActionSpace):
            action = shape_action(space, xp.asarray(action), values)
            if LAG in values:
                assert self.period is not None
                decay = compute_decay(values[LAG], self.period)
                action = space.clip(decay * buffers[1] + (1 - decay) * space.clip(action))
                buffers[1] = action.astype(np.float32)
            if ACTION_BIAS in values:
                action = space.clip(space.clip(action) + values[ACTION_BIAS])
        inner_state, result = self.inner.step(inner_state, action, self._get_inner_tasks(tasks), random)
        observation = result.observation
        if self.observation_queue_length:
            buffers[-1], delayed = advance_queue(buffers[-1], observation, values[OBSERVATION_DELAY])
            # A diverged value is not delayed, so that the episode ends at the step that produced it.
            observation = xp.where(xp.abs(observation) < MAX_ABS_OBSERVATION, delayed, observation)
        return (inner_state, *buffers), result._replace(observation=measure_observation(observation, values, random))

    def take_snapshot(self, state: PerturbationState) -> PerturbationState:
        return self.inner.take_snapshot(state[0]), *state[1:]

    def restore_snapshot(self, snapshot: PerturbationState, tasks: BatchArray) -> PerturbationState:
        return self.inner.restore_snapshot(snapshot[0], self._get_inner_tasks(tasks)), *snapshot[1:]

    def render_frames(self, state: PerturbationState, tasks: np.ndarray, width: int, height: int) -> list[Image] | None:
        return self.inner.render_frames(state[0], self._get_inner_tasks(tasks), width, height)

    def close(self) -> None:
        self.inner.close()

    def _get_inner_tasks(self, tasks: BatchArray) -> BatchArray:
        return tasks[:, np.array(self.inner_columns, int)]

    def _compute_initial_action(
        self, inner_state: SimulationState, observation: BatchArray, values: ChannelValues
    ) -> BatchArray:
        """Return the action that is applied until the agent's first action leaves the queue."""
        space = self.spaces.actions
        neutral_action = self.neutral_action
        if neutral_action is None:
            return space.get_zero_action(len(observation))
        constant = neutral_action.get_values(space, len(observation))
        if isinstance(space, DiscreteActionSpace) or not any(neutral_action.hold):
            return constant
        xp = observation.__array_namespace__()
        estimate = xp.broadcast_to(neutral_action.get_initial_action(space, observation), constant.shape)
        holding = space.clip(self.inner.compute_holding_action(inner_state, estimate))
        holding = invert_shaping(space, holding, values)  # so that the shaped action keeps the start pose
        return xp.where(np.array([neutral_action.hold]), holding, constant).astype(np.float32)

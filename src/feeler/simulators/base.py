"""The interfaces of a simulator: `SimulatorBackend` describes it, and `BatchedSimulation` runs it."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.core.spaces import ActionSpace, ObservationField, ObservationSpace
from feeler.simulators.pose_readouts import PoseSamples
from feeler.simulators.replay import Replayer
from feeler.simulators.rng import BatchArray, BatchRNG
from feeler.utils.errors import InputError, UnknownNameError

if TYPE_CHECKING:
    from PIL.Image import Image

type SimulationState = Any
"""A pytree whose structure each `BatchedSimulation` defines."""

MAX_OBSERVATION_SIZE = 4096
MAX_ACTION_SIZE = 1024
HOST_DEFAULTS: dict[str, object] = {
    "steps": 6_000_000,
    "learner.envs": 128,
    "learner.minibatch": 512,
    "learner.activation": "relu",
    "learner.learning_rate": 1e-3,
    "learner.entropy": 0.002,
}
"""Sample-efficient settings for simulators that run on the host, whose steps are expensive."""


class SimulatorSpaces(NamedTuple):
    """The layout of a simulator's action and flat observation.

    Attributes:
        observations: The fields that the agent observes. They come first in the flat observation.
        actions: The action space.
        privileged: The fields that only the critic observes. They follow `observations`.
        hint_size: The number of further critic inputs after `privileged`. They are in no environment's observation.
    """

    observations: ObservationSpace
    actions: ActionSpace
    privileged: ObservationSpace = ObservationSpace()
    hint_size: int = 0

    @property
    def total_size(self) -> int:
        """The length of the flat observation."""
        return self.all_observations.size + self.hint_size

    @property
    def privileged_size(self) -> int:
        """The number of elements of the flat observation that only the critic receives."""
        return self.privileged.size + self.hint_size

    @property
    def all_observations(self) -> ObservationSpace:
        """`observations` followed by `privileged`."""
        return ObservationSpace(fields=self.observations.fields + self.privileged.fields)


def partition_fields(
    fields: Sequence[ObservationField], actions: ActionSpace, critic_only: Sequence[str]
) -> SimulatorSpaces:
    """Divide the observation between the agent and the critic.

    Args:
        fields: All fields of the observation.
        actions: The action space.
        critic_only: The keys of the fields to hide from the agent.

    Returns:
        The spaces.

    Raises:
        InputError: If a key is unknown, the agent's observation is empty, or a space exceeds its size limit.
    """
    keys = [field.key for field in fields if field.key is not None]
    for key in critic_only:
        if key not in keys:
            raise UnknownNameError("critic_only key of the observation", key, keys)
    observed = ObservationSpace(fields=tuple(field for field in fields if field.key not in critic_only))
    privileged = ObservationSpace(fields=tuple(field for field in fields if field.key in critic_only))
    spaces = SimulatorSpaces(observed, actions, privileged)
    if observed.size == 0:
        raise InputError("The agent would observe nothing. Give it at least one observation element.")
    if spaces.all_observations.size > MAX_OBSERVATION_SIZE or actions.size > MAX_ACTION_SIZE:
        raise InputError(
            f"The observation size is {spaces.all_observations.size:,} and the action size is {actions.size:,}, and "
            f"the limits are {MAX_OBSERVATION_SIZE:,} and {MAX_ACTION_SIZE:,}. "
            "Feeler's networks take state vectors, not images."
        )
    return spaces


class StepResult(NamedTuple):
    """The result of one step of a batch. Every array has one row per simulation."""

    observation: BatchArray
    reward: BatchArray
    terminated: BatchArray
    truncated: BatchArray
    diverged: BatchArray
    metrics: Mapping[str, BatchArray]
    """Values such as the distance to the goal. Evaluation reports them at the end of the episode."""


class BatchedSimulation(abc.ABC):
    """A batch of simulations, each with its own task.

    A jittable simulation is pure JAX and keeps everything in `state`. Any other takes NumPy arrays and may keep
    internal state. Callers pass `state` along in both cases.
    """

    @property
    @abc.abstractmethod
    def is_jittable(self) -> bool:
        """Whether `reset` and `step` can be traced by `jax.jit`."""

    @abc.abstractmethod
    def reset(
        self, state: SimulationState, mask: BatchArray, tasks: BatchArray, random: BatchRNG
    ) -> tuple[SimulationState, BatchArray]:
        """Start new episodes.

        Args:
            state: The current state. It is None in the first call, which resets all simulations.
            mask: True for the simulations to reset.
            tasks: The parameter values, one row per simulation.
            random: The source of all random numbers.

        Returns:
            The new state and the flat observation. Only the observation rows in `mask` are valid.
        """

    @abc.abstractmethod
    def step(
        self, state: SimulationState, action: BatchArray, tasks: BatchArray, random: BatchRNG
    ) -> tuple[SimulationState, StepResult]:
        """Apply `action` to every simulation, and return the new state and the result."""

    def compute_holding_action(self, state: SimulationState, default: BatchArray) -> BatchArray:
        """Return the batch of actions `default`, with each known position servo's action set to keep its pose.

        Call it directly after `reset`. Only the rows that were reset are valid.
        """
        return default

    def take_snapshot(self, state: SimulationState) -> SimulationState:
        """Return arrays, with one row per simulation, from which `restore_snapshot` recreates `state`."""
        return state

    def restore_snapshot(self, snapshot: SimulationState, tasks: BatchArray) -> SimulationState:
        """Return the state of `snapshot` under `tasks`, which may differ from the tasks that it was taken with."""
        return snapshot

    def render_frames(self, state: SimulationState, tasks: np.ndarray, width: int, height: int) -> list[Image] | None:
        """Return an image of each simulation, of at most `width` by `height` pixels; None if it cannot be rendered."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release threads and processes."""


class OptimalReturnSolver(abc.ABC):
    """Computes the optimal return for given tasks and initial states.

    Attributes:
        max_task_count: The maximum number of distinct tasks in a split, if each is expensive to solve.
        max_horizon: The maximum episode length.
    """

    max_task_count: ClassVar[int | None] = None
    max_horizon: ClassVar[int] = 2000

    def can_solve(self, parameter_space: ParameterSpace, tasks: np.ndarray, horizon: int) -> bool:
        """Return whether `tasks` and `horizon` are within the limits, without a channel parameter."""
        has_few_tasks = self.max_task_count is None or len(np.unique(tasks, axis=0)) <= self.max_task_count
        is_perturbed = any(name.startswith(("action.", "observation.")) for name in parameter_space.names)
        return has_few_tasks and not is_perturbed and horizon <= self.max_horizon

    @abc.abstractmethod
    def compute_returns(
        self, parameter_space: ParameterSpace, tasks: np.ndarray, seeds: np.ndarray, horizon: int
    ) -> np.ndarray:
        """Return the optimal return over `horizon` steps for each pair of a row of `tasks` and an entry of `seeds`."""


class SimulatorBackend(abc.ABC):
    """One simulated system. It describes its parameters and spaces, and creates batches of simulations.

    Attributes:
        is_jittable: Whether its simulations can be traced by `jax.jit`.
        step_cost: `high` if a step costs much more than the networks do. Training then takes fewer steps.
        supports_snapshots: Whether a snapshot restores the full state, as Vine and an exact resume require.
        supports_set_state: Whether a simulation can start from a measured state.
        observes_state: Whether the observation is known to hide no velocity, lag or delay of the simulator's own.
        horizon: The simulator's time limit in steps, if it has one.
        period: The duration of a step in seconds, if it is known.
        optimum: The solver for the optimal return, if there is one.
        gpu_step_factor: The factor on the default step budget when training on a GPU.
        defaults: Training settings that suit this kind of simulator, by dotted name.
    """

    is_jittable: bool
    step_cost: Literal["low", "high"] = "low"
    supports_snapshots: bool = True
    supports_set_state: bool = False
    observes_state: bool = False
    horizon: int | None = None
    period: float | None = None
    optimum: OptimalReturnSolver | None = None
    gpu_step_factor: int = 1
    defaults: Mapping[str, object] = {}

    @abc.abstractmethod
    def expand_wildcard(self, pattern: str, relative: bool) -> list[str]:
        """List the parameters that a wildcard matches.

        Args:
            pattern: A parameter name with `fnmatch` wildcards.
            relative: Whether the parameters are declared with `scale`.

        Returns:
            At least one name.

        Raises:
            InputError: If nothing matches.
        """

    @abc.abstractmethod
    def get_nominal_value(self, name: str) -> float | None:
        """Return the default value of the parameter `name`, if it has one. A wildcard is one tied parameter."""

    @abc.abstractmethod
    def validate_parameter(self, parameter: Parameter) -> Parameter:
        """Return `parameter` as the simulator takes it. Raises `InputError` if it is unknown or not physical."""

    def check_unmasked(self, parameter: Parameter, declared: Sequence[Parameter]) -> None:  # noqa: B027
        """Check that no other value of the simulator overrides part of the range of `parameter`.

        Args:
            parameter: A validated parameter.
            declared: The parameters that vary with it.

        Raises:
            InputError: If part of the range has no effect.
        """

    def explain_missing_effect(self, parameter: Parameter) -> str | None:
        """Return the likely cause if `parameter` shows no effect; None if it is known to have one in some state."""
        return "The simulator does not use it in this range."

    @abc.abstractmethod
    def get_spaces(self, parameter_spaces: Sequence[ParameterSpace]) -> SimulatorSpaces:
        """Return spaces that cover every task in `parameter_spaces`."""

    @abc.abstractmethod
    def create_simulation(
        self, parameter_space: ParameterSpace, size: int, spaces: SimulatorSpaces
    ) -> BatchedSimulation:
        """Create `size` simulations with `spaces`, whose tasks have the columns of `parameter_space`."""

    def create_replayer(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> Replayer:
        """Create a replayer for tasks with the columns of `parameter_space`. Raises `InputError` if there is none."""
        raise InputError(f"{type(self).__name__} cannot replay a log, so it cannot be fitted. Add create_replayer().")

    def sample_servo_poses(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> Iterator[PoseSamples]:
        """Yield samples of the position servos: first at start poses, then sets at other poses, the preferred first.

        Args:
            parameter_space: Contains only the task to sample on.
            spaces: The simulator's spaces.

        Yields:
            Nothing, if no action is known to be the setpoint of a position servo.
        """
        yield from ()

    def select_training_backend(self, settings: Mapping[str, Any]) -> SimulatorBackend:
        """Select the back end on which a run trains. Evaluation always uses this one.

        Args:
            settings: The run's settings, by dotted name.

        Returns:
            This back end, or a faster equivalent that `settings` select.

        Raises:
            InputError: If `settings` select one that this simulator cannot run on.
        """
        return self


class BackendWrapper(SimulatorBackend):
    """Delegates to `inner`, except where a subclass overrides."""

    def __init__(self, inner: SimulatorBackend) -> None:
        self.inner = inner
        self.is_jittable = inner.is_jittable
        self.step_cost = inner.step_cost
        self.supports_snapshots = inner.supports_snapshots
        self.supports_set_state = inner.supports_set_state
        self.observes_state = inner.observes_state
        self.horizon = inner.horizon
        self.period = inner.period
        self.optimum = inner.optimum
        self.gpu_step_factor = inner.gpu_step_factor
        self.defaults = inner.defaults

    def expand_wildcard(self, pattern: str, relative: bool) -> list[str]:
        return self.inner.expand_wildcard(pattern, relative)

    def get_nominal_value(self, name: str) -> float | None:
        return self.inner.get_nominal_value(name)

    def validate_parameter(self, parameter: Parameter) -> Parameter:
        return self.inner.validate_parameter(parameter)

    def check_unmasked(self, parameter: Parameter, declared: Sequence[Parameter]) -> None:
        self.inner.check_unmasked(parameter, declared)

    def get_spaces(self, parameter_spaces: Sequence[ParameterSpace]) -> SimulatorSpaces:
        return self.inner.get_spaces(parameter_spaces)

    def sample_servo_poses(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> Iterator[PoseSamples]:
        return self.inner.sample_servo_poses(parameter_space, spaces)

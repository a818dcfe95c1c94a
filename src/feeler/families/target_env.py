"""One environment that the user provides, such as a real machine. Its parameters are unknown."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from feeler.core.neutral_action import NeutralAction
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.core.spaces import (
    MAX_ABS_OBSERVATION,
    ActionSpace,
    DiscreteActionSpace,
    ObservationSpace,
    convert_to_float32,
)
from feeler.families.family import Family
from feeler.families.schema import FamilyConfig
from feeler.simulators.base import BatchedSimulation, SimulatorBackend, SimulatorSpaces, StepResult
from feeler.simulators.registry import check_backend_settings
from feeler.utils.errors import InputError, SimulationError, UnknownNameError, prefix_input_errors
from feeler.utils.user_code import wrap_user_errors


def create_target_family(
    env: Any, spaces: SimulatorSpaces, neutral: NeutralAction, horizon: int, seed: int | None
) -> Family:
    """Wrap an environment as a family with one task.

    Args:
        env: An object with Gymnasium's `reset` and `step`. Only training calls them, and it is never closed.
        spaces: The agent's spaces.
        neutral: The action that stops the system.
        horizon: The maximum number of steps in an episode.
        seed: The seed of the first reset, if any.

    Returns:
        The family. Its back end is a `TargetBackend`.

    Raises:
        InputError: If `env` lacks those methods, or declares spaces that do not match `spaces`.
    """
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise InputError(f"{env!r} has no reset() and step(). Pass an environment, as gymnasium.make gives.")
    _check_spaces(env, spaces)
    backend = TargetBackend(TargetEnvironment(env, spaces, neutral, horizon, seed), spaces)
    return Family("target", "The environment", FamilyConfig(), backend, ParameterSpace(()), {}, horizon)


def _check_spaces(env: Any, spaces: SimulatorSpaces) -> None:
    """Check the agent's `spaces` against those that `env` declares, if any."""
    if hasattr(env, "observation_space"):
        with prefix_input_errors("The environment's observation_space is not the agent's"):
            spaces.observations.flatten(copy.deepcopy(env.observation_space).sample())
    if hasattr(env, "action_space") and not _is_action_space_compatible(env.action_space, spaces.actions):
        raise InputError(
            f"The agent's actions do not fit the action_space {env.action_space}. Pass the system it was trained for."
        )


def _is_action_space_compatible(space: gymnasium.Space, actions: ActionSpace) -> bool:
    """Continuous bounds need only overlap: they may depend on the task, and actions are clipped to the system's."""
    if isinstance(actions, DiscreteActionSpace):
        return all(space.contains(actions.unflatten(index)) for index in np.array([0, actions.size - 1]))
    if not isinstance(space, gymnasium.spaces.Box) or space.shape != tuple(actions.shape):
        return False
    return bool(((space.low.ravel() <= actions.high) & (space.high.ravel() >= actions.low)).all())


class TargetEnvironment:
    """Validates what the user's environment returns, counts its steps, and stops it. Arrays are batches of one.

    Attributes:
        step_count: All calls of the environment's `step`, including those that raised.
    """

    def __init__(
        self, env: Any, spaces: SimulatorSpaces, neutral: NeutralAction, horizon: int, seed: int | None
    ) -> None:
        self.step_count = 0
        self._env = env
        self._spaces = spaces
        self._neutral_action = neutral
        self._horizon = horizon
        self._reset_arguments = {} if seed is None else {"seed": seed}
        self._action_space = getattr(env, "action_space", None)
        self._time_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        self._episode_step_count = 0
        self._is_running = False
        self._last_action = neutral.get_values(spaces.actions, 1)

    def create_stub(self) -> TargetEnvironment:
        """Return an environment with the same spaces that never calls the user's."""
        stub = _StubEnv(self._spaces.observations)
        return TargetEnvironment(stub, self._spaces, self._neutral_action, self._horizon, None)

    def reset(self) -> np.ndarray:
        """Start an episode and return its first observation.

        Raises:
            SimulationError: If `reset` raises or returns an invalid observation.
        """
        with _report_exception("reset()"):
            result = self._env.reset(**self._reset_arguments)
        self._reset_arguments = {}
        self._episode_step_count = 0
        self._is_running = True
        self._last_action = self._neutral_action.get_values(self._spaces.actions, 1)
        with _report_invalid_result("reset()", "(observation, info)"):
            observation, _ = result
            observation = self._parse_observation(observation)
        self._last_action = self._neutral_action.get_initial_action(self._spaces.actions, observation)
        return observation

    def step(self, action: np.ndarray) -> StepResult:
        """Apply `action`. The step that reaches the horizon is truncated.

        Raises:
            SimulationError: If `step` raises or returns an invalid observation, reward or flag.
        """
        result = self._send_action(action)
        with _report_invalid_result("step()", "(observation, reward, terminated, truncated, info)"):
            observation, reward, terminated, truncated, _ = result
            observation = self._parse_observation(observation)
            reward = _parse_reward(reward)
            terminated, truncated = bool(terminated), bool(truncated)
        self._is_running = not (terminated or truncated)
        if truncated:
            self._time_limit = self._episode_step_count
        truncated = (truncated or self._episode_step_count >= self._horizon) and not terminated
        return StepResult(observation, reward, np.array([terminated]), np.array([truncated]), np.zeros(1, bool), {})

    def is_final_step(self) -> bool:
        """Return whether the next step reaches the horizon or the environment's time limit.

        The time limit is that of `env.spec`, or the length of the last episode that the environment truncated.
        An episode's only step does not count, since replacing its action would leave nothing to learn from.
        """
        return self._episode_step_count > 0 and self._episode_step_count + 1 in (self._horizon, self._time_limit)

    def clip_action(self, action: np.ndarray) -> np.ndarray:
        """Return `action` clipped to the environment's bounds, which may be narrower than the agent's."""
        return self._clip_to_action_space(action).astype(action.dtype)

    def get_neutral_action(self) -> np.ndarray:
        """Return the neutral action for the next step."""
        return self.clip_action(self._neutral_action.get_action(self._spaces.actions, self._last_action))

    def is_idle(self) -> bool:
        """Return whether the last action was the neutral action."""
        return np.array_equal(self._last_action, self.get_neutral_action())

    def stop(self) -> bool:
        """Send one neutral action, unless the episode has ended. Its result is not validated.

        Returns:
            Whether an action was sent.

        Raises:
            SimulationError: If `step` raises.
        """
        if not self._is_running:
            return False
        self._is_running = False
        self._send_action(self.get_neutral_action())
        return True

    def _send_action(self, action: np.ndarray) -> Any:
        # Clipping is repeated in the environment's dtype, since a float64 bound can round outward in float32.
        command = self._spaces.actions.unflatten(self._clip_to_action_space(action)[0])
        self._last_action = action
        self._episode_step_count += 1
        self.step_count += 1
        with _report_exception("step()"):
            return self._env.step(command)

    def _clip_to_action_space(self, action: np.ndarray) -> np.ndarray:
        if not isinstance(self._action_space, gymnasium.spaces.Box):
            return action
        return action.clip(self._action_space.low.ravel(), self._action_space.high.ravel())

    def _parse_observation(self, observation: object) -> np.ndarray:
        flat = self._spaces.observations.flatten(observation)
        if not np.abs(flat).max() < MAX_ABS_OBSERVATION:
            raise ValueError(f"the observation {observation!r} is masked or not finite")
        return np.array([flat])


def _parse_reward(reward: object) -> np.ndarray:
    value = convert_to_float32(reward).ravel()
    if value.size != 1 or not abs(value[0]) < MAX_ABS_OBSERVATION:
        raise ValueError(f"the reward {reward!r} is not one finite number")
    return value


@contextlib.contextmanager
def _report_exception(method: str) -> Iterator[None]:
    try:
        with wrap_user_errors(f"The environment's {method}", SimulationError):
            yield
    except InputError as error:  # `wrap_user_errors` passes it through, and it would skip the checkpoint
        raise SimulationError(f"The environment's {method} raised InputError: {error}") from error


@contextlib.contextmanager
def _report_invalid_result(method: str, expected: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise SimulationError(
            f"The environment's {method} returned an invalid result: {str(error).rstrip('.')}. "
            f"Check the sensors, and that it returns {expected}."
        ) from None


class _StubEnv:
    """Returns a constant observation and no reward."""

    def __init__(self, observations: ObservationSpace) -> None:
        self._observation = observations.unflatten(np.zeros(observations.size, np.float32))

    def reset(self) -> tuple[object, dict[str, Any]]:
        return self._observation, {}

    def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, Any]]:
        return self._observation, 0.0, False, False, {}


class TargetBackend(SimulatorBackend):
    """Describes a `TargetEnvironment` as a system without parameters."""

    is_jittable = False
    supports_snapshots = False

    def __init__(self, environment: TargetEnvironment, spaces: SimulatorSpaces) -> None:
        self.environment = environment
        self._spaces = spaces

    def expand_wildcard(self, pattern: str, relative: bool) -> list[str]:
        raise UnknownNameError("parameter", pattern, ())

    def get_nominal_value(self, name: str) -> None:
        return None

    def validate_parameter(self, parameter: Parameter) -> Parameter:
        raise UnknownNameError("parameter", parameter.name, ())

    def get_spaces(self, parameter_spaces: Sequence[ParameterSpace]) -> SimulatorSpaces:
        return self._spaces

    def select_training_backend(self, settings: Mapping[str, Any]) -> SimulatorBackend:
        check_backend_settings(None, settings)
        return self

    def create_simulation(
        self, parameter_space: ParameterSpace, size: int, spaces: SimulatorSpaces
    ) -> BatchedSimulation:
        raise NotImplementedError("A target cannot run as a batch of simulations. Step `environment` instead.")

"""A slice of a batch's environments, stepped sequentially in one process."""

import contextlib
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from feeler.core.spaces import ActionSpace, DiscreteActionSpace, ObservationSpace
from feeler.simulators.gymnasium.configurer import EnvConfigurer, EnvInstance, EnvSetup
from feeler.simulators.gymnasium.paths import get_value
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.user_code import wrap_user_errors

if TYPE_CHECKING:
    from PIL.Image import Image

    from feeler.simulators.gymnasium.rendering import EnvRenderer


class Shard:
    """Environments with batched inputs and outputs. An exception in one becomes a `SimulationError`.

    Args:
        setup: How to build and configure the environments.
        observation_space: All observation fields, including the critic's.
        action_space: The agent's action space.
        env_count: The number of environments.
    """

    def __init__(
        self, setup: EnvSetup, observation_space: ObservationSpace, action_space: ActionSpace, env_count: int
    ) -> None:
        self._instances = [EnvInstance() for _ in range(env_count)]
        with contextlib.ExitStack() as on_error, wrap_user_errors("The environment", SimulationError):
            on_error.callback(self.close)
            self._configurer = EnvConfigurer(setup, self._instances[0])
            self._action_dtype = self._instances[0].env.action_space.dtype
            on_error.pop_all()
        self._observation_space = observation_space
        self._action_space = action_space
        self._renderers: list[EnvRenderer] = []
        self._data_path = _get_data_path(setup.model_path or ("model",))
        self._action_bounds: np.ndarray | None = None
        """The low and high action bounds of each environment, if they may differ from the agent's."""
        may_differ = self._configurer.rebuilds_env or setup.factory.setter or self._action_dtype != np.float32
        if may_differ and not isinstance(action_space, DiscreteActionSpace):
            self._action_bounds = np.zeros((2, env_count, *action_space.shape), self._action_dtype)

    def reset(self, rows: np.ndarray, tasks: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Reset the environments at `rows` with their `tasks` and `seeds`, and return their flat observations."""
        observations = []
        with wrap_user_errors("The environment", SimulationError):
            for row, task, seed in zip(rows.tolist(), tasks, seeds.tolist(), strict=True):
                instance = self._instances[row]
                try:
                    observations.append(self._configurer.reset_env(instance, task, seed))
                except Exception as error:
                    self._check_memory_error(instance.env, error)
                    raise
                if self._action_bounds is not None:
                    self._action_bounds[:, row] = instance.env.action_space.low, instance.env.action_space.high
        return self._flatten_observations(observations)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Step each environment with its row of `actions`.

        Returns:
            The flat observations, and a matrix with the columns reward, terminated, truncated and diverged.

        Raises:
            InputError: If `step()` does not return 5 values.
            SimulationError: If `step()` raises, or MuJoCo's arena overflows.
        """
        envs = [instance.env for instance in self._instances]
        with wrap_user_errors("The environment", SimulationError):
            try:
                results = [env.step(action) for env, action in zip(envs, self._convert_actions(actions), strict=True)]
            except Exception as error:
                self._check_memory_error(envs[0], error)
                raise
            if len(results[0]) != 5:
                raise InputError(
                    "The environment's step() must return (observation, reward, terminated, truncated, info), "
                    f"but returned {len(results[0])} values."
                )
            signals = np.zeros((4, len(results)))
            signals[0] = _stack_rewards([result[1] for result in results])
            signals[1] = [bool(result[2]) for result in results]
            signals[2] = [bool(result[3]) for result in results]
            if hasattr(get_value(envs[0].unwrapped, self._data_path), "warning"):
                signals[3] = self._check_mujoco_warnings(envs)
        return self._flatten_observations([result[0] for result in results]), signals.T

    def _check_mujoco_warnings(self, envs: list[gymnasium.Env]) -> np.ndarray:
        """Return whether MuJoCo has reset each of `envs` as unstable. Raise `SimulationError` if an arena is full."""
        from feeler.simulators.mujoco import failures

        get_data = operator.attrgetter(".".join(self._data_path))
        counts = np.array([get_data(env.unwrapped).warning.number for env in envs])
        is_unstable = counts[:, failures.INSTABILITY_WARNINGS].any(axis=1)
        if counts[~is_unstable, failures.ARENA_FULL_WARNINGS].any():
            raise failures.create_memory_error(get_data(envs[0].unwrapped).narena)
        return is_unstable

    def _check_memory_error(self, env: gymnasium.Env | None, error: Exception) -> None:
        """Raise `SimulationError` with the fix if `error`, from `env`, is MuJoCo's out-of-memory error."""
        if type(error).__module__.partition(".")[0] != "mujoco":
            return
        from feeler.simulators.mujoco import failures

        arena_bytes = get_value(env, ("unwrapped", *self._data_path, "narena"))
        if arena_bytes and failures.is_memory_error(str(error)):
            raise failures.create_memory_error(arena_bytes) from error

    def render_frames(self, width: int, height: int) -> list[Image | None]:
        """Return an image of each environment, at most `width` by `height`; None where it cannot be rendered."""
        from feeler.simulators.gymnasium.rendering import EnvRenderer

        self._renderers = self._renderers or [EnvRenderer(instance.env) for instance in self._instances]
        with wrap_user_errors("Rendering the environment", SimulationError):
            return [renderer.render_frame(width, height) for renderer in self._renderers]

    def _convert_actions(self, actions: np.ndarray) -> Iterable[object]:
        """Convert a batch to one action for each environment, in that environment's own space."""
        if isinstance(self._action_space, DiscreteActionSpace):
            return (actions + self._action_space.first).tolist()
        actions = actions.reshape(-1, *self._action_space.shape).astype(self._action_dtype)
        return actions if self._action_bounds is None else actions.clip(*self._action_bounds)

    def _flatten_observations(self, observations: list[Any]) -> np.ndarray:
        field = self._observation_space.fields[0]
        if field.key is None and field.categories is None and np.shape(observations[0]) == field.shape:
            with contextlib.suppress(TypeError, ValueError):  # `flatten` reports the invalid observation
                return np.array(_fill_masked(observations), np.float64).reshape(len(observations), -1)
        return np.array([self._observation_space.flatten(observation) for observation in observations], np.float64)

    def close(self) -> None:
        """Close all environments, even if closing one raises."""
        with wrap_user_errors("Closing the environment", SimulationError), contextlib.ExitStack() as stack:
            for instance in self._instances:
                stack.callback(instance.close)


def _get_data_path(model_path: tuple[str, ...]) -> tuple[str, ...]:
    """Return the conventional path of the `MjData`: the attribute `data` of the object that has the model."""
    owner_length = model_path.index("model") if "model" in model_path else -1
    return *model_path[:owner_length], "data"


def _fill_masked(values: list[Any]) -> list[Any]:
    """Replace the masked elements of masked arrays with NaN."""
    if not any(issubclass(value_type, np.ma.MaskedArray) for value_type in set(map(type, values))):
        return values
    return [np.ma.asarray(value, float).filled(np.nan) for value in values]


def _stack_rewards(rewards: list[Any]) -> np.ndarray:
    """Convert `rewards`, each a scalar or an array with one element, to a vector."""
    rewards = _fill_masked(rewards)
    try:
        return np.array(rewards, float).reshape(len(rewards))
    except ValueError:
        return np.array([np.asarray(reward).item() for reward in rewards], float)

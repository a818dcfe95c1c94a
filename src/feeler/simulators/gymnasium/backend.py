"""The simulator back end for a Gymnasium environment."""

import contextlib
import fnmatch
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import gymnasium
import numpy as np

from feeler.core.parameter_space import Parameter, ParameterSpace, is_pattern
from feeler.core.spaces import ContinuousActionSpace
from feeler.simulators.base import HOST_DEFAULTS, SimulatorBackend, SimulatorSpaces
from feeler.simulators.gymnasium.configurer import EnvConfigurer, EnvInstance, EnvSetup
from feeler.simulators.gymnasium.env_factory import EnvFactory, activate_snapshots
from feeler.simulators.gymnasium.isolation import require_isolated
from feeler.simulators.gymnasium.model_search import find_model_path
from feeler.simulators.gymnasium.parameter_binding import (
    BindingKind,
    ParameterBinding,
    list_parameter_names,
    resolve_parameter_binding,
)
from feeler.simulators.gymnasium.paths import get_value
from feeler.simulators.gymnasium.replay import GymnasiumReplayer
from feeler.simulators.gymnasium.simulation import GymnasiumSimulation
from feeler.simulators.gymnasium.space_conversion import convert_spaces, merge_spaces
from feeler.simulators.gymnasium.timing import measure_timing
from feeler.simulators.pose_readouts import PoseSamples
from feeler.utils.errors import InputError
from feeler.utils.source_files import collect_loaded_sources
from feeler.utils.threads import get_thread_count
from feeler.utils.user_code import wrap_user_errors

if TYPE_CHECKING:
    from feeler.simulators.mujoco.parameter_index import ParameterIndex

MIN_STEP_SECONDS_PER_WORKER = 4e-4
"""The stepping time that offsets the cost of sending a batch to a worker and back."""
MIN_ENVS_FOR_WORKERS = 12
"""Smaller batches, such as those of `check`, finish before a worker has started, unless their steps are slow."""
TIMING_STEP_COUNT = 8


class GymnasiumBackend(SimulatorBackend):
    """Outside a batch, it has at most one environment open at a time, and none between calls.

    MuJoCo is imported only if the environment has a MuJoCo model.

    Args:
        factory: Builds the environment.
        critic_only: The observation keys that are hidden from the agent.
    """

    is_jittable = False
    supports_snapshots = False
    step_cost = "high"
    defaults = HOST_DEFAULTS | {"steps": 2_000_000}

    def __init__(self, factory: EnvFactory, critic_only: Sequence[str] = ()) -> None:
        self.factory = factory
        self._critic_only = critic_only
        self._bindings: dict[str, ParameterBinding] = {}
        self._isolated_names: set[tuple[str, ...]] = set()
        with self._open_env("Building the environment") as env:
            self._sources = collect_loaded_sources()
            self._nominal_spaces = convert_spaces(env, critic_only)
            self._root_names = {
                *dir(env.unwrapped),
                *factory.get_constructor_defaults(),
                *factory.get_setter_defaults(),
            }
            self._model_path = find_model_path(env.unwrapped)
            if self._model_path:
                from feeler.simulators.gymnasium.mujoco_model import create_parameter_index

                self._model_index: ParameterIndex = create_parameter_index(get_value(env.unwrapped, self._model_path))
            self.horizon, self.period = measure_timing(env)

    @contextlib.contextmanager
    def _open_env(self, subject: str = "The environment") -> Iterator[gymnasium.Env]:
        """Build a nominal environment for the block. `subject` starts the message of any error."""
        with wrap_user_errors(subject), contextlib.closing(self.factory.build_env()) as env:
            yield env

    def _is_mujoco_name(self, name: str) -> bool:
        return bool(self._model_path) and self._model_index.is_parameter_name(name)

    def _get_binding(self, name: str) -> ParameterBinding:
        if name in self._bindings:
            return self._bindings[name]
        is_mujoco = self._is_mujoco_name(name)
        has_model_attribute = self._model_path == ("model",)
        has_other_binding = name.partition(".")[0] in self._root_names
        has_other_binding |= self.factory.has_variadic_setter() and not has_model_attribute
        if is_mujoco and not has_other_binding:  # a wildcard may match hundreds of names, so no environment is built
            return ParameterBinding(BindingKind.MUJOCO, None)
        with wrap_user_errors("Building the environment"), activate_snapshots(self.factory.snapshots):
            self._bindings[name] = resolve_parameter_binding(self.factory, name, is_mujoco, has_model_attribute)
        return self._bindings[name]

    def expand_wildcard(self, pattern: str, relative: bool) -> list[str]:
        if self._is_mujoco_name(pattern):
            return list(self._model_index.find_targets(pattern, relative))
        with self._open_env("Building the environment") as env:
            names = fnmatch.filter(list_parameter_names(self.factory, env), pattern)
        if not names:
            self._get_binding(pattern)  # raises an error that lists the valid names
        return [name for name in names if "." not in name] or names

    def get_nominal_value(self, name: str) -> float | None:
        binding = self._get_binding(name)
        return self._model_index.get_nominal_value(name) if binding.kind is BindingKind.MUJOCO else binding.nominal

    def validate_parameter(self, parameter: Parameter) -> Parameter:
        name = parameter.name
        if is_pattern(name) and not self._is_mujoco_name(name):
            raise InputError(
                f"{name} cannot be tied: only MuJoCo names and channels can. Write a setter that sets them together."
            )
        binding = self._get_binding(name)
        if binding.kind is BindingKind.MUJOCO:
            if name.endswith(".push"):
                raise InputError(
                    f"{name} needs a model that Feeler steps, and a Gymnasium environment steps its own. "
                    'Use the model with mujoco = "...", or push the body in the environment\'s step().'
                )
            return self._model_index.validate_parameter(parameter)
        if parameter.relative and not binding.nominal:
            reason = "has no default value" if binding.nominal is None else "is nominally 0"
            raise InputError(f"{name} {reason}, so it cannot be scaled. Use range instead of scale.")
        is_mass = "mass" in name.lower().replace("center_of_mass", "") and (binding.nominal or 0) > 0
        if is_mass and parameter.low <= 0:
            raise InputError(f"{name} cannot be {parameter.low:g}. Keep a mass above 0.")
        return parameter

    def check_unmasked(self, parameter: Parameter, declared: Sequence[Parameter]) -> None:
        if self._is_model_parameter(parameter):
            from feeler.simulators.mujoco.friction import require_unmasked_friction

            require_unmasked_friction(self._model_index, parameter, list(filter(self._is_model_parameter, declared)))

    def _is_model_parameter(self, parameter: Parameter) -> bool:
        return self._is_mujoco_name(parameter.name) and self._get_binding(parameter.name).kind is BindingKind.MUJOCO

    def explain_missing_effect(self, parameter: Parameter) -> str | None:
        match self._get_binding(parameter.name).kind:
            case BindingKind.MUJOCO if self._is_model_stepped:
                from feeler.simulators.mujoco.diagnosis import explain_inert_parameter

                return explain_inert_parameter(self._model_index, parameter)
            case BindingKind.MUJOCO:
                return (
                    f"The environment does not step the MuJoCo model at {'.'.join(self._model_path or ())}, but a "
                    "copy or another model. Step that model, or write a setter that changes the one that steps."
                )
            case BindingKind.SETTER:
                return (
                    "The setter receives it: make sure that it changes what step() reads, and that reset() keeps that."
                )
            case BindingKind.ARGUMENT:
                return "The constructor receives it: make sure that it reaches what step() reads."
            case _:
                return (
                    "The environment may not read it, may overwrite it in reset(), or may work from a copy. "
                    "Make it a constructor argument, or write a setter."
                )

    @cached_property
    def _is_model_stepped(self) -> bool:
        from feeler.simulators.gymnasium.mujoco_model import is_model_stepped

        with wrap_user_errors("The environment"):
            return is_model_stepped(self.factory, self._model_path or ())

    def _create_setup(self, parameter_space: ParameterSpace) -> EnvSetup:
        columns = tuple((parameter, self._get_binding(parameter.name)) for parameter in parameter_space.parameters)
        return EnvSetup(self.factory, columns, self._model_path, self._sources)

    def get_spaces(self, parameter_spaces: Sequence[ParameterSpace]) -> SimulatorSpaces:
        """Return the agent's spaces, whose action bounds cover the low and high corners of `parameter_spaces`.

        Raises:
            InputError: If the size of a space differs between tasks.
        """
        corner_spaces = [spaces for space in parameter_spaces for spaces in self._list_corner_spaces(space)]
        return merge_spaces(self._nominal_spaces, corner_spaces)

    def _list_corner_spaces(self, parameter_space: ParameterSpace) -> list[SimulatorSpaces]:
        if not parameter_space.parameters:
            return [self._nominal_spaces]
        setup = self._create_setup(parameter_space)
        corner_spaces = []
        with wrap_user_errors("Building the environment"), contextlib.closing(EnvInstance()) as instance:
            configurer = EnvConfigurer(setup, instance)
            for task in (parameter_space.low, parameter_space.high):
                configurer.apply_task(instance, task)
                corner_spaces.append(convert_spaces(instance.env, self._critic_only))
        return corner_spaces

    def sample_servo_poses(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> Iterator[PoseSamples]:
        if not self._model_path or not isinstance(spaces.actions, ContinuousActionSpace):
            return
        from feeler.simulators.gymnasium.servos import collect_pose_samples
        from feeler.simulators.mujoco.servos import Servos

        model = self._model_index.model
        servos = Servos(model)
        if not servos.controls.size or model.nu != spaces.actions.size:
            return
        # The environment is closed before the first yield, because the caller may build another.
        with self._open_env() as env:
            samples = collect_pose_samples(env, servos, spaces.all_observations, spaces.actions)
        yield from samples

    def create_simulation(
        self, parameter_space: ParameterSpace, size: int, spaces: SimulatorSpaces
    ) -> GymnasiumSimulation:
        setup = self._create_setup(parameter_space)
        # With one thread, `check` runs a single environment, so it has not tested for shared state.
        is_unchecked = get_thread_count() == 1 and parameter_space.names not in self._isolated_names
        if size > 1 and is_unchecked and parameter_space.varying_indices:
            require_isolated(setup, parameter_space, spaces)
            self._isolated_names.add(parameter_space.names)
        return GymnasiumSimulation(setup, spaces, size, self._choose_process_count(size))

    def create_replayer(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> GymnasiumReplayer:
        return GymnasiumReplayer(self._create_setup(parameter_space), parameter_space, spaces)

    def _choose_process_count(self, env_count: int) -> int:
        max_count = min(get_thread_count(), env_count)
        if max_count <= 1 or (env_count < MIN_ENVS_FOR_WORKERS and self._step_seconds <= MIN_STEP_SECONDS_PER_WORKER):
            return 1
        efficient_count = int(env_count * self._step_seconds / MIN_STEP_SECONDS_PER_WORKER)
        return max(1, min(max_count, efficient_count))

    @cached_property
    def _step_seconds(self) -> float:
        """The median wall time of one step."""
        durations = []
        with self._open_env() as env:
            for _ in range(TIMING_STEP_COUNT):
                env.reset(seed=0)
                action = env.action_space.sample()
                start_time = time.perf_counter()
                env.step(action)
                durations.append(time.perf_counter() - start_time)
        return float(np.median(durations))

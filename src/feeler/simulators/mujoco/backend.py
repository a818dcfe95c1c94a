"""The simulator back end for an MJCF or URDF model with an objective."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.core.spaces import ContinuousActionSpace, ObservationField
from feeler.simulators.base import HOST_DEFAULTS, SimulatorBackend, SimulatorSpaces, partition_fields
from feeler.simulators.mujoco.diagnosis import explain_inert_parameter
from feeler.simulators.mujoco.friction import require_unmasked_friction
from feeler.simulators.mujoco.mjcf_source import MJCFSource, explain_missing_actuators
from feeler.simulators.mujoco.model_fields import ModelFields
from feeler.simulators.mujoco.objective import Objective
from feeler.simulators.mujoco.objective_evaluator import ObjectiveEvaluator
from feeler.simulators.mujoco.parameter_index import ParameterIndex
from feeler.simulators.mujoco.pushes import Pushes
from feeler.simulators.mujoco.replay import MujocoReplayer
from feeler.simulators.mujoco.servos import Servos
from feeler.simulators.mujoco.simulation import MujocoSimulation, has_hidden_state
from feeler.simulators.pose_readouts import PoseSamples
from feeler.simulators.rng import BatchRNG
from feeler.utils.errors import InputError, SimulationError, UnknownNameError
from feeler.utils.user_code import wrap_user_errors

GYMNASIUM_MODEL_PREFIX = "gymnasium:"
"""The prefix of a model that ships with Gymnasium."""
_POSE_SAMPLE_COUNT = 64
_DRY_RUN_SIZE = 37
"""A batch size that no other axis is likely to have, so that an array without a batch axis is detected."""


class _DryRunResult(NamedTuple):
    spaces: SimulatorSpaces
    data_fields: list[str]
    """The `MjData` fields that the objective reads."""


def resolve_model_path(name: str, directory: Path) -> Path:
    """Return the file of a model.

    Args:
        name: A path, or `GYMNASIUM_MODEL_PREFIX` and the file name of one of Gymnasium's models.
        directory: The base of a relative path.

    Raises:
        UnknownNameError: If Gymnasium has no such model.
    """
    if not name.startswith(GYMNASIUM_MODEL_PREFIX):
        return directory / name
    package = importlib.util.find_spec("gymnasium")
    assert package is not None
    assert package.origin is not None
    asset_directory = Path(package.origin).parent / "envs/mujoco/assets"
    paths = {GYMNASIUM_MODEL_PREFIX + path.name: path for path in sorted(asset_directory.glob("*.xml"))}
    if name not in paths:
        raise UnknownNameError("model", name, paths)
    return paths[name]


class MujocoBackend(SimulatorBackend):
    """Simulates a model on the CPU with `mujoco.batch`.

    Args:
        model: The model's name, as `resolve_model_path` takes it.
        directory: The base of a relative path in `model`.
        objective: The class of the objective.
        critic_only: The keys of a dictionary observation that only the critic receives.

    Raises:
        InputError: If the model or the objective is invalid.
    """

    is_jittable = False
    step_cost = "high"
    defaults = HOST_DEFAULTS

    def __init__(
        self, model: str, directory: Path, objective: type[Objective], critic_only: Sequence[str] = ()
    ) -> None:
        if not (isinstance(objective, type) and issubclass(objective, Objective)):
            raise InputError(f"The objective {objective!r} is not a subclass of feeler.Objective. Make it one.")
        spec = MJCFSource.read_spec(resolve_model_path(model, directory))
        with wrap_user_errors("The objective"):
            self.objective = objective()
            self.objective.edit(spec)
        self.observes_state = objective.__module__.startswith("feeler.simulators.builtin.")
        self.horizon = self.objective.horizon
        _require_positive_integer("frame_skip", self.objective.frame_skip)
        if self.horizon is not None:
            _require_positive_integer("horizon", self.horizon)
        interval = self.objective.push_interval
        if interval is not None and not (isinstance(interval, int | float) and interval > 0):
            raise InputError(f"The objective's push_interval is {interval!r}. Set it to a number of seconds above 0.")
        self.source = MJCFSource(spec)
        self.supports_snapshots = not has_hidden_state(self.source.model)
        self.period = float(f"{self.source.model.opt.timestep * self.objective.frame_skip:.9g}")
        self.parameter_index = ParameterIndex(self.source.model)
        self._critic_only = critic_only

    def expand_wildcard(self, pattern: str, relative: bool) -> list[str]:
        return list(self.parameter_index.find_targets(pattern, relative))

    def get_nominal_value(self, name: str) -> float | None:
        return self.parameter_index.get_nominal_value(name)

    def validate_parameter(self, parameter: Parameter) -> Parameter:
        return self.parameter_index.validate_parameter(parameter)

    def check_unmasked(self, parameter: Parameter, declared: Sequence[Parameter]) -> None:
        require_unmasked_friction(self.parameter_index, parameter, declared)

    def explain_missing_effect(self, parameter: Parameter) -> str | None:
        return explain_inert_parameter(self.parameter_index, parameter)

    def get_spaces(self, parameter_spaces: Sequence[ParameterSpace]) -> SimulatorSpaces:
        return self._dry_run_result.spaces

    @cached_property
    def _dry_run_result(self) -> _DryRunResult:
        """The result of one reset and one step of the nominal model."""
        size = _DRY_RUN_SIZE
        actions = self._create_action_space()
        model_fields = ModelFields(self.parameter_index, self.source, ())
        simulation = MujocoSimulation(self.source.model, ObjectiveEvaluator(self.objective), model_fields, size)
        tasks = np.zeros((size, 0))
        try:
            memo, flat_observation = simulation.reset(None, np.ones(size, bool), tasks, _create_fixed_rng(size))
            observation = self.objective.observe(simulation.create_world(np.arange(size)), memo)
            action = actions.clip(simulation.compute_holding_action(memo, actions.get_zero_action(size)))
            simulation.step(memo, action, tasks, _create_fixed_rng(size))
        except SimulationError as error:
            raise InputError(str(error)) from None
        parts = observation.items() if isinstance(observation, Mapping) else [(None, observation)]
        fields = [ObservationField(key=key, shape=np.shape(part)[1:] or (1,)) for key, part in parts]
        spaces = partition_fields(fields, actions, self._critic_only)
        hint_size = flat_observation.shape[1] - spaces.all_observations.size
        return _DryRunResult(spaces._replace(hint_size=hint_size), simulation.data_fields)

    def _create_action_space(self) -> ContinuousActionSpace:
        model = self.source.model
        if model.nu == 0:
            raise InputError(explain_missing_actuators(model))
        if not model.actuator_ctrllimited.all():
            raise InputError(self._describe_unlimited_control(int(np.argmin(model.actuator_ctrllimited))))
        return ContinuousActionSpace.from_bounds(*model.actuator_ctrlrange.T)

    def _describe_unlimited_control(self, control: int) -> str:
        model = self.source.model
        actuator = int(np.repeat(np.arange(model.nactuator), model.actuator_ctrlnum)[control])
        input_index = control - model.actuator_ctrladr[actuator]
        input_name = mujoco.mj_actuatorInputName(model, actuator, input_index)
        is_pid = model.actuator_gaintype[actuator] == int(mujoco.mjtGain.mjGAIN_PID)
        attribute = f"{input_name}range" if is_pid and input_name in ("vel", "ff") else "ctrlrange"
        subject = f"input {input_name!r} of the actuator" if input_index > 0 else "actuator"
        label = self.parameter_index.get_label("actuator", actuator)
        return f"The {subject} {label} has no limits. Give it a {attribute} in the model."

    def create_simulation(
        self, parameter_space: ParameterSpace, size: int, spaces: SimulatorSpaces
    ) -> MujocoSimulation:
        model_fields = ModelFields(self.parameter_index, self.source, parameter_space.parameters)
        observation_keys = [field.key for field in spaces.all_observations.fields if field.key is not None]
        model = self.source.compile_model(model_fields.reshaped_bodies)
        evaluator = ObjectiveEvaluator(self.objective, observation_keys)
        pushes = Pushes(self.parameter_index, parameter_space.parameters, self.objective)
        return MujocoSimulation(model, evaluator, model_fields, size, self._dry_run_result.data_fields, pushes)

    def create_replayer(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> MujocoReplayer:
        return MujocoReplayer(
            lambda size: self.create_simulation(parameter_space, size, spaces), spaces.observations.size
        )

    def sample_servo_poses(self, parameter_space: ParameterSpace, spaces: SimulatorSpaces) -> Iterator[PoseSamples]:
        servos = Servos(self.source.model)
        if not servos.controls.size:
            return
        size = _POSE_SAMPLE_COUNT
        simulation = self.create_simulation(parameter_space, size, spaces)
        tasks = np.tile(parameter_space.low, (size, 1))
        memo, start_observations = simulation.reset(None, np.ones(size, bool), tasks, _create_fixed_rng(size))

        def create_samples(observations: np.ndarray) -> PoseSamples:
            actions = simulation.compute_holding_action(memo, spaces.actions.get_zero_action(size))
            return PoseSamples(servos.controls, observations, actions[:, servos.controls])

        yield create_samples(start_observations)
        start_qpos = simulation.create_world(np.arange(size)).qpos
        rng = np.random.default_rng(0)
        # A sine/cosine pair determines an angle only within one revolution.
        for max_angle in (np.inf, np.pi):
            world = simulation.set_qpos(servos.sample_qpos(start_qpos, rng, max_angle))
            # The first set keeps the memo, so that a goal that `begin` derives from the pose is not mistaken for it.
            yield create_samples(simulation.evaluator.compute_observation(world, memo))
            _, observations = simulation.evaluator.begin_episode(world, _create_fixed_rng(size))
            yield create_samples(observations)

    def select_training_backend(self, settings: Mapping[str, Any]) -> SimulatorBackend:
        return self._mjx_backend if settings["mujoco.backend"] == "mjx" else self

    @cached_property
    def _mjx_backend(self) -> SimulatorBackend:
        """It is cached because its parity check compiles a step."""
        if importlib.util.find_spec("mujoco.mjx") is None:
            raise InputError('mujoco.backend = mjx needs an extra. In Feeler\'s directory, run: pip install ".[mjx]"')
        from feeler.simulators.mujoco.mjx import MjxBackend

        return MjxBackend(self)


def _require_positive_integer(attribute: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"The objective's {attribute} is {value!r}. Set it to an integer of 1 or more.")


def _create_fixed_rng(size: int) -> BatchRNG:
    return BatchRNG(np.arange(size, dtype=np.uint32), np.zeros(size, np.int32))

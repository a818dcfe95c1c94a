"""MuJoCo parameters of a Gymnasium environment: the fields that a batch would get, written to one model."""

import contextlib
import copy
from collections.abc import Sequence
from pathlib import Path

import gymnasium
import mujoco
import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.simulators.gymnasium.env_factory import EnvFactory
from feeler.simulators.gymnasium.paths import get_value
from feeler.simulators.mujoco.mjcf_source import MJCFSource
from feeler.simulators.mujoco.model_fields import ModelFields
from feeler.simulators.mujoco.parameter_index import ParameterIndex, get_model_field
from feeler.utils.errors import InputError

PROBE_STEP_COUNT = 25
type ModelValues = dict[str, np.ndarray]


def create_parameter_index(model: mujoco.MjModel) -> ParameterIndex:
    """Return the parameter index of a copy of `model`, which keeps the nominal values."""
    return ParameterIndex(copy.copy(model))


def is_model_stepped(factory: EnvFactory, model_path: Sequence[str]) -> bool:
    """Test whether changing the dynamics of the model at `model_path` changes the environment's episodes."""
    with contextlib.closing(factory.build_env()) as env:
        nominal_episode = _run_episode(env)
    with contextlib.closing(factory.build_env()) as env:
        model = get_value(env.unwrapped, model_path)
        model.dof_armature += model.dof_M0
        model.dof_damping += model.dof_M0
        model.opt.gravity += 1
        perturbed_episode = _run_episode(env)
    return not np.array_equal(nominal_episode, perturbed_episode, equal_nan=True)


def _run_episode(env: gymnasium.Env) -> np.ndarray:
    """Return the observation and the reward of each step of a short, seeded episode with random actions."""
    env.action_space.seed(0)
    env.reset(seed=0)
    rows = []
    for _ in range(PROBE_STEP_COUNT):
        observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        flat_observation = gymnasium.spaces.flatten(env.observation_space, observation)
        rows.append(np.hstack([flat_observation, reward], dtype=float))
        if terminated or truncated:
            break
    return np.array(rows)


class ModelWriter:
    """Writes tasks to the MuJoCo models of a shard's environments.

    Args:
        unwrapped: An unwrapped environment. Its `fullpath`, if it has one, is the model's MJCF file.
        model: Its model, with nominal values.
        parameters: The MuJoCo parameters of a task.

    Raises:
        InputError: If a parameter moves an inertial frame that the compiled model treats as constant.
    """

    def __init__(self, unwrapped: gymnasium.Env, model: mujoco.MjModel, parameters: Sequence[Parameter]) -> None:
        index = create_parameter_index(model)
        self._nominal_model = index.model
        path = getattr(unwrapped, "fullpath", None)
        source = MJCFSource(MJCFSource.read_spec(Path(path))) if path else None
        is_same_model = source is not None and source.model.names == index.model.names
        self._fields = ModelFields(index, source if is_same_model else None, parameters)
        for body in self._fields.reshaped_bodies:
            if index.model.body_simple[body]:
                raise InputError(
                    f"The body {index.get_label('body', body)} was compiled as a simple body, whose inertial frame is "
                    'constant. Add simple="false" to it in the MJCF file, or use the model with mujoco = "...".'
                )
        self._scratch_data = mujoco.MjData(index.model)

    def compute_values(self, task: np.ndarray) -> ModelValues:
        """Return the model fields that `task` changes, by name."""
        return {field: rows[0] for field, rows in self._fields(task[None]).items()}

    def write_values(self, model: mujoco.MjModel, values: ModelValues) -> None:
        """Write `values`, from `compute_values`, to `model`, and update the constants derived from them."""
        for field, value in values.items():
            setattr(model.opt if field.startswith("opt.") else model, field.removeprefix("opt."), value)
        if self._fields.derives_constants:
            mujoco.mj_setConst(model, self._scratch_data)

    def find_lost_field(self, model: mujoco.MjModel, values: ModelValues) -> str | None:
        """Return a field in which `model` lacks a non-nominal element of `values`, or None."""
        for field, expected in values.items():
            actual = get_model_field(model, field)
            if np.array_equal(actual, expected):
                continue
            is_modified = ~np.isclose(expected, get_model_field(self._nominal_model, field), rtol=1e-9, atol=0)
            if actual.shape != expected.shape or not np.allclose(actual[is_modified], expected[is_modified], atol=0):
                return field
        return None

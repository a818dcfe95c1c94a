"""Runs a model and an objective on MJX, so that they can be compiled together with the agent."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array
from mujoco.batch import MODEL_FIELDS

from feeler.core.parameter_space import ParameterSpace
from feeler.simulators.base import BackendWrapper, BatchedSimulation, SimulatorSpaces, StepResult
from feeler.simulators.mujoco.backend import MujocoBackend
from feeler.simulators.mujoco.mjx_support import (
    CPU_BACKEND_ADVICE,
    convert_model,
    get_data_field,
    mjx,
    require_parity,
    require_supported_features,
)
from feeler.simulators.mujoco.objective import ObjectiveState, World
from feeler.simulators.mujoco.objective_evaluator import STATE_FIELDS
from feeler.simulators.mujoco.parameter_index import get_model_field
from feeler.simulators.mujoco.simulation import MujocoSimulation
from feeler.simulators.rng import BatchRNG
from feeler.utils.errors import InputError, SimulationError
from feeler.utils.jit import use_float32
from feeler.utils.pytree import tree_where

type Fields = Mapping[str, Array]
"""Fields of the model or of its data, by name, with one row per simulation."""

_PERSISTENT_FIELDS = (*STATE_FIELDS, "qacc_warmstart")
"""The data fields that are stored between steps."""
_OPTIONAL_FORCE_FIELDS = ("dof_frictionloss", "opt.viscosity", "opt.density", "opt.wind")
"""MJX compiles these forces only if they are nonzero in the model that it converts."""
_POSITION_AND_VELOCITY_STAGES = (mjx.fwd_position, mjx.sensor_pos, mjx.fwd_velocity, mjx.sensor_vel)
_GPU_STEP_FACTOR = 5


class MjxState(NamedTuple):
    """The state of an `MjxSimulation`."""

    tasks: Array
    model: Fields
    data: Fields
    objective_state: ObjectiveState
    """An `OrderedDict`: JAX sorts the keys of a plain dictionary, and the objective may concatenate its values."""


class MjxBackend(BackendWrapper):
    """Simulates the model of `inner` on MJX.

    Raises:
        InputError: If the objective cannot be traced, or MJX cannot reproduce MuJoCo on the model.
    """

    inner: MujocoBackend

    def __init__(self, inner: MujocoBackend) -> None:
        super().__init__(inner)
        self.is_jittable = True
        self.gpu_step_factor = _GPU_STEP_FACTOR
        simulation = self.create_simulation(ParameterSpace(()), 1, inner.get_spaces([]))
        _require_traceable_objective(simulation)
        require_parity(simulation.host.batch.model, simulation.host.data_fields)

    def create_simulation(self, parameter_space: ParameterSpace, size: int, spaces: SimulatorSpaces) -> MjxSimulation:
        return MjxSimulation(self.inner.create_simulation(parameter_space, size, spaces), parameter_space)


class MjxSimulation(BatchedSimulation):
    """A batch on MJX. MJX has no `mj_setConst`, so a callback computes the model fields of each new task on `host`."""

    is_jittable = True

    def __init__(self, host: MujocoSimulation, parameter_space: ParameterSpace) -> None:
        self.host = host
        self.evaluator = host.evaluator
        self.size = host.size
        self._nominal_model = host.batch.model
        self._nominal_data = mujoco.MjData(self._nominal_model)
        require_supported_features(_maximize_actuator_damping(host, parameter_space))
        self._model, self._data = convert_model(_enable_optional_forces(host, parameter_space))
        # Setting any tasks reveals which fields vary, including derived constants.
        host.set_tasks(np.arange(self.size), parameter_space.sample_tasks(np.random.default_rng(0), self.size))
        varied_fields = [field for field in sorted(MODEL_FIELDS) if host.batch.expanded(field) is not None]
        self._field_paths = {field: path for field in varied_fields if (path := _find_field_path(self._model, field))}

    def _compute_model_fields(self, tasks: Array) -> Fields:
        def compute_on_host(tasks: Array) -> dict[str, np.ndarray]:
            self.host.set_tasks(np.arange(self.size), np.asarray(tasks))
            return {field: self.host.batch.expand(field).astype(np.float32) for field in self._field_paths}

        result_types = {
            field: jax.ShapeDtypeStruct((self.size, *get_model_field(self._nominal_model, field).shape), np.float32)
            for field in self._field_paths
        }
        return jax.pure_callback(compute_on_host, result_types, tasks) if result_types else {}

    def _map_simulations(
        self, function: Callable[[mjx.Model, mjx.Data], mjx.Data], model: Fields, data: Fields
    ) -> mjx.Data:
        def apply_function(model: Fields, data: Fields) -> mjx.Data:
            task_model = self._model.tree_replace({self._field_paths[field]: value for field, value in model.items()})
            return function(task_model, self._data.replace(**data))

        return jax.vmap(apply_function)(model, data)

    def create_world(self, model: Fields, data: Fields, derived: mjx.Data | None = None) -> World:
        """Return the objective's view of the batch.

        Args:
            model: The model fields that vary by task.
            data: The state.
            derived: The source of the other data fields. By default, the first read of one traces a forward pass,
                from which XLA eliminates the unused operations.
        """

        def read_field(field: str) -> Array:
            nonlocal derived
            if field in data:
                return data[field]
            if derived is None:
                derived = self._map_simulations(mjx.forward, model, data)
            return get_data_field(derived, field).reshape(self.size, *getattr(self._nominal_data, field).shape)

        dt = self._nominal_model.opt.timestep * self.evaluator.objective.frame_skip
        return World(self._nominal_model, read_field, self.size, dt, jnp)

    def begin_episodes(self, tasks: Array, random: BatchRNG) -> tuple[MjxState, Array]:
        """Return the initial state and observation of every simulation, on its row of `tasks`."""
        model = self._compute_model_fields(tasks)
        defaults = {field: getattr(self._data, field) for field in _PERSISTENT_FIELDS}
        data = {field: jnp.broadcast_to(value, (self.size, *value.shape)) for field, value in defaults.items()}
        start_fields = self.evaluator.sample_start_fields(self.create_world(model, data), random)
        for field, value in start_fields.items():
            data[field] = jnp.broadcast_to(jnp.asarray(value, data[field].dtype), data[field].shape)
        if self.host.servos.has_activations and "act" not in start_fields:
            lengths = self.create_world(model, data).actuator_length
            data["act"] = self.host.servos.compute_activations(lengths, data["act"])
        memo, observation = self.evaluator.begin_episode(self.create_world(model, data), random)
        return MjxState(tasks, model, data, OrderedDict(memo)), observation

    def reset(self, state: MjxState | None, mask: Array, tasks: Array, random: BatchRNG) -> tuple[MjxState, Array]:
        if state is None:
            return self.begin_episodes(tasks, random)

        @jax.jit  # so that `eval_shape` and `cond` share one trace
        def reset_masked_rows() -> tuple[MjxState, Array]:
            initial_state, observation = self.begin_episodes(tree_where(mask, tasks, state.tasks), random)
            return _cast_like(tree_where(mask, initial_state, state), state), observation

        def keep_state() -> tuple[MjxState, Array]:
            _, observation_type = reset_masked_rows.eval_shape()
            return state, jnp.zeros_like(observation_type)

        return jax.lax.cond(mask.any(), reset_masked_rows, keep_state)

    def compute_holding_action(self, state: MjxState, default: Array) -> Array:
        if not self.host.servos.controls.size:
            return default
        return self.host.servos.compute_controls(self.create_world(state.model, state.data).actuator_length, default)

    def step(self, state: MjxState, action: Array, tasks: Array, random: BatchRNG) -> tuple[MjxState, StepResult]:
        objective = self.evaluator.objective

        def advance_physics(model: mjx.Model, data: mjx.Data) -> mjx.Data:
            data = jax.lax.fori_loop(0, objective.frame_skip, lambda _, data: mjx.step(model, data), data)
            if not objective.trailing:
                for compute_stage in _POSITION_AND_VELOCITY_STAGES:
                    data = compute_stage(model, data)
            return data

        inputs = {**state.data, "ctrl": action.astype(np.float32)}
        if self.host.pushes:
            masses = state.model.get("body_mass", self._model.body_mass[None])
            inputs["xfrc_applied"] += self.host.pushes.sample_forces(tasks, masses, random).astype(np.float32)
        derived = self._map_simulations(advance_physics, state.model, inputs)
        data = {field: getattr(derived, field) for field in _PERSISTENT_FIELDS}
        data["xfrc_applied"] = state.data["xfrc_applied"]  # without the pushes
        world = self.create_world(state.model, data, derived)
        memo, result, forces = self.evaluator.evaluate_step(world, state.objective_state, random, unstable=False)
        data = data | {field: values.astype(data[field].dtype) for field, values in forces.items()}
        return state._replace(data=data, objective_state=_cast_like(OrderedDict(memo), state.objective_state)), result

    def restore_snapshot(self, snapshot: MjxState, tasks: Array) -> MjxState:
        return snapshot._replace(tasks=tasks, model=self._compute_model_fields(tasks))


def _require_traceable_objective(simulation: MjxSimulation) -> None:
    def call_objective(tasks: Array) -> None:
        random = BatchRNG(jnp.zeros(1, np.uint32), jnp.zeros(1, np.int32))
        state, _ = simulation.begin_episodes(tasks, random)
        world = simulation.create_world(state.model, state.data)
        simulation.evaluator.evaluate_step(world, state.objective_state, random, unstable=False)

    try:
        with use_float32():
            jax.eval_shape(call_objective, jax.ShapeDtypeStruct((1, 0), np.float32))
    except SimulationError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{cause} On MJX, use world.xp instead of NumPy, and do not branch on array values. {CPU_BACKEND_ADVICE}"
        ) from None


def _enable_optional_forces(host: MujocoSimulation, parameter_space: ParameterSpace) -> mujoco.MjModel:
    """Return a copy of the model in which each of `_OPTIONAL_FORCE_FIELDS` is nonzero wherever a task's may be."""
    model = copy.copy(host.batch.model)
    for field, bounds in host.model_fields(np.stack([parameter_space.low, parameter_space.high])).items():
        if field in _OPTIONAL_FORCE_FIELDS:
            owner = model.opt if field.startswith("opt.") else model
            setattr(owner, field.removeprefix("opt."), np.abs(bounds).max(axis=0))
    return model


def _maximize_actuator_damping(host: MujocoSimulation, parameter_space: ParameterSpace) -> mujoco.MjModel:
    """Return a copy of the model in which each servo has the highest `kv` of any task."""
    model = copy.copy(host.batch.model)
    bounds = host.model_fields(np.stack([parameter_space.low, parameter_space.high]))
    if "actuator_biasprm" in bounds:
        model.actuator_biasprm[:, 2] = bounds["actuator_biasprm"][:, :, 2].min(axis=0)
    return model


def _find_field_path(model: mjx.Model, field: str) -> str | None:
    """Return the attribute path of the `MjModel` field `field` in `model`, or None if MJX does not trace it."""
    for path in (field, f"_impl.{field}"):
        owner_name, _, name = path.rpartition(".")
        owner = getattr(model, owner_name) if owner_name in ("opt", "_impl") else model
        if isinstance(vars(owner).get(name), jax.Array):
            return path
    return None


def _cast_like[Tree](tree: Tree, reference: Tree) -> Tree:
    """Cast `tree` to the dtypes of `reference`, as a loop carry requires. A lossy cast raises `InputError`."""

    def cast_leaf(leaf: Array, reference_leaf: Array) -> Array:
        if jnp.result_type(leaf, reference_leaf) != reference_leaf.dtype:
            raise InputError(
                f"The objective's memo starts as {reference_leaf.dtype} and becomes {leaf.dtype}. "
                f"Initialize it as {leaf.dtype} in begin()."
            )
        return leaf.astype(reference_leaf.dtype)

    return jax.tree.map(cast_leaf, tree, reference)

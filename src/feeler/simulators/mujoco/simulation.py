"""Runs an objective on `mujoco.batch`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import mujoco
import numpy as np
from mujoco import batch as mujoco_batch
from PIL import Image

from feeler.simulators.base import BatchedSimulation, StepResult
from feeler.simulators.mujoco import failures
from feeler.simulators.mujoco.camera import Camera
from feeler.simulators.mujoco.log import suppressed_log
from feeler.simulators.mujoco.model_fields import ModelFields
from feeler.simulators.mujoco.objective import ObjectiveState, World
from feeler.simulators.mujoco.objective_evaluator import STATE_FIELDS, ObjectiveEvaluator
from feeler.simulators.mujoco.pushes import Pushes
from feeler.simulators.mujoco.servos import Servos
from feeler.simulators.rng import BatchRNG
from feeler.utils.errors import InputError, SimulationError, UnknownNameError
from feeler.utils.threads import get_thread_count
from feeler.utils.user_code import wrap_user_errors

_UNCOMPUTED_FIELDS = {
    **dict.fromkeys(
        ("cacc", "cfrc_int", "cfrc_ext", "subtree_linvel", "subtree_angmom"),
        "Add a sensor to the model, and read that.",
    ),
    "qfrc_inverse": "Read world.qfrc_actuator + world.qfrc_applied, which is its value without xfrc_applied.",
    **dict.fromkeys(
        ("qH", "qHDiagInv", "qDeriv", "qLU", "solver_fwdinv", "bvh_active"), "It is internal to MuJoCo: do not read it."
    ),
}
"""Advice for each field that a forward pass does not compute for every model."""
_STAGE = mujoco.mjtStage
_VECTOR_FIELDS = ("qpos", "qvel", "act")

type Snapshot = tuple[np.ndarray, ObjectiveState]
"""MuJoCo's state vectors and the memo."""


def has_hidden_state(model: mujoco.MjModel) -> bool:
    """Return whether `model` enables sleep or IPC, whose state is in `MjData` but not in the state vector."""
    flags = int(mujoco.mjtEnableBit.mjENBL_SLEEP) | int(mujoco.mjtEnableBit.mjENBL_IPC)
    return bool(model.opt.enableflags & flags or model.flex_ipc.any())


class MujocoSimulation(BatchedSimulation):
    """The physics state is mutable and stored in `batch`. The `state` that callers pass is the objective's memo.

    Args:
        model: The nominal model.
        evaluator: Calls the objective.
        model_fields: Converts tasks to fields of `model`.
        size: The number of simulations.
        data_fields: The `MjData` fields that the objective reads.
        pushes: The random pushes, if there are any.
    """

    is_jittable = False

    def __init__(
        self,
        model: mujoco.MjModel,
        evaluator: ObjectiveEvaluator,
        model_fields: ModelFields,
        size: int,
        data_fields: Sequence[str] = (),
        pushes: Pushes | None = None,
    ) -> None:
        self.pushes = pushes
        self.evaluator = evaluator
        self.model_fields = model_fields
        self.size = size
        self.servos = Servos(model)
        self.batch = mujoco_batch.Batch(
            model, size, nthread=min(size, get_thread_count()), persistent=has_hidden_state(model)
        )
        self._arrays = {field: self.batch.bind(field) for field in (*STATE_FIELDS, *data_fields)}
        self._all_rows = np.arange(size)
        self._tasks = np.full((size, len(model_fields.parameters)), np.nan)
        self._needs_forward = False
        """Whether the derived fields are out of date. They are recomputed only if the objective reads one."""
        self._camera: Camera | None = None

    @property
    def data_fields(self) -> list[str]:
        """The `MjData` fields read so far. A first read runs a forward pass, so a dry run finds them in advance."""
        return list(self._arrays)

    def create_world(self, rows: np.ndarray) -> World:
        """Return the objective's view of the simulations whose indices are `rows`."""
        model = self.batch.model
        dt = model.opt.timestep * self.evaluator.objective.frame_skip
        return World(model, lambda field: self._read_field(field, rows), len(rows), dt)

    def _read_field(self, field: str, rows: np.ndarray) -> np.ndarray:
        if field not in self._arrays:
            _require_readable_field(self.batch.model, field)
            self._arrays[field] = self.batch.bind(field)
            self._call_batch(self.batch.forward, self._all_rows)  # a newly bound field is zero until the next call
        elif self._needs_forward and field not in STATE_FIELDS:
            self._call_batch(self.batch.forward, rows)
            self._needs_forward = False
        return self._arrays[field].copy() if rows is self._all_rows else self._arrays[field][rows]

    def _call_batch(self, method: Callable[..., object], rows: np.ndarray | None, **options: object) -> np.ndarray:
        """Call `method` of the batch on `rows`, and return the rows in which MuJoCo raised an error."""
        try:
            with suppressed_log:
                method(rows, **options)
        except mujoco_batch.SimulationError as error:
            if any(failures.is_memory_error(self.batch.error(row)) for row in error.ids):
                raise failures.create_memory_error(self.batch.model.narena) from None
            if len(error.ids) == self.size > 1:
                raise SimulationError(str(error)) from None
            return error.ids
        return self._all_rows[:0]

    def set_tasks(self, rows: np.ndarray, tasks: np.ndarray) -> None:
        """Write the model fields of `tasks[rows]` to the simulations `rows`, skipping unchanged tasks."""
        rows = rows[(self._tasks[rows] != tasks[rows]).any(axis=1)]
        if not len(rows):
            return
        self._tasks[rows] = tasks[rows]
        for field, values in self.model_fields(self._tasks[rows]).items():
            self.batch.expand(field)[rows] = values
        if self.model_fields.derives_constants:
            with suppressed_log:
                self.batch.set_const(rows)

    def reset(
        self,
        state: ObjectiveState | None,
        mask: np.ndarray,
        tasks: np.ndarray,
        random: BatchRNG,
        state_vectors: np.ndarray | None = None,
    ) -> tuple[ObjectiveState, np.ndarray]:
        """Start new episodes. The elements of `state_vectors` that are not NaN replace the objective's start state."""
        rows = np.flatnonzero(mask)
        random = random.select_rows(rows)
        self.set_tasks(rows, tasks)
        self.batch.reset(rows, stage=_STAGE.mjSTAGE_NONE)
        self._needs_forward = True
        with wrap_user_errors("The objective", SimulationError):
            start_fields = self.evaluator.sample_start_fields(self.create_world(rows), random)
            for field, value in start_fields.items():
                self._arrays[field][rows] = value
        self._write_state_vectors(rows, state_vectors)
        self._needs_forward = True
        if self.servos.controls.size or self.servos.has_activations:
            self._initialize_servos(rows, keep_activations="act" in start_fields)
            self._write_state_vectors(rows, state_vectors)
        memo, observation = self.evaluator.begin_episode(self.create_world(rows), random)
        self._needs_forward = False
        if state is not None:
            memo = {name: _replace_rows(state[name], rows, values) for name, values in memo.items()}
        return memo, _replace_rows(np.zeros((self.size, observation.shape[1])), rows, observation)

    def read_state_vectors(self) -> np.ndarray:
        """Return `qpos`, `qvel` and `act`, concatenated, with one row per simulation."""
        return np.concatenate([self._arrays[field] for field in _VECTOR_FIELDS], axis=1)

    def _write_state_vectors(self, rows: np.ndarray, vectors: np.ndarray | None) -> None:
        if vectors is None:
            return
        vectors = np.where(np.isnan(vectors), self.read_state_vectors(), vectors)[rows]
        for field in _VECTOR_FIELDS:
            self._arrays[field][rows], vectors = np.split(vectors, [self._arrays[field].shape[1]], axis=1)

    def _initialize_servos(self, rows: np.ndarray, keep_activations: bool) -> None:
        """Set the servos' filter states and delay buffers to the start pose. MuJoCo resets them to 0."""
        world = self.create_world(rows)
        lengths = world.actuator_length
        history = self.batch.bind("history")
        history[rows] = self.servos.fill_history(lengths, history[rows])
        if self.servos.has_activations and not keep_activations:
            self._arrays["act"][rows] = self.servos.compute_activations(lengths, world.act)
            self._needs_forward = True

    def compute_holding_action(self, state: ObjectiveState, default: np.ndarray) -> np.ndarray:
        if not self.servos.controls.size:
            return default
        return self.servos.compute_controls(self._arrays["actuator_length"], default)

    def set_qpos(self, qpos: np.ndarray) -> World:
        """Move every simulation to its row of `qpos`, and return the resulting world."""
        self._arrays["qpos"][:] = qpos
        self._call_batch(self.batch.forward, self._all_rows)
        return self.create_world(self._all_rows)

    def step(
        self, state: ObjectiveState, action: np.ndarray, tasks: np.ndarray, random: BatchRNG
    ) -> tuple[ObjectiveState, StepResult]:
        objective = self.evaluator.objective
        self._arrays["ctrl"][:] = action
        stage = _STAGE.mjSTAGE_NONE if objective.trailing else _STAGE.mjSTAGE_VEL
        with self._apply_pushes(tasks, random):
            failed_rows = self._call_batch(self.batch.step, None, nstep=objective.frame_skip, stage=stage)
        # MuJoCo resets an unstable simulation automatically, and only increments a warning counter.
        warning_counts = self.batch.warning[:, :, 1]
        unstable = warning_counts[:, failures.INSTABILITY_WARNINGS].any(axis=1)
        unstable[failed_rows] = True
        if warning_counts[~unstable, failures.ARENA_FULL_WARNINGS].any():
            raise failures.create_memory_error(self.batch.model.narena)
        state, result, forces = self.evaluator.evaluate_step(self.create_world(self._all_rows), state, random, unstable)
        for field, values in forces.items():
            self._arrays[field][:] = values
        return state, result

    @contextlib.contextmanager
    def _apply_pushes(self, tasks: np.ndarray, random: BatchRNG) -> Iterator[None]:
        """Add the step's pushes to `xfrc_applied` for the duration of the block."""
        if not self.pushes:
            yield
            return
        applied = self._arrays["xfrc_applied"]
        original = applied.copy()
        masses = self.batch.expanded("body_mass")
        applied += self.pushes.sample_forces(
            tasks, self.batch.model.body_mass[None] if masses is None else masses, random
        )
        yield
        applied[:] = original

    def roll_out(self, controls: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Apply `controls`, of shape (simulations, physics steps, controls), to the first simulations.

        Returns:
            The value of each of `data_fields` after each physics step, and a mask of the simulations that failed.
        """
        rows = self._all_rows[: len(controls)]
        shapes = {field: (*controls.shape[:2], *array.shape[1:]) for field, array in self._arrays.items()}
        items = {field: mujoco.mjtState.mjSTATE_TIME.value if field == "time" else field for field in shapes}
        records: dict[str, np.ndarray] = {}

        def record_steps(rows: np.ndarray) -> None:
            values = self.batch.rollout(controls.shape[1], controls, record=list(items.values()), ids=rows)
            records.update({field: values[item].reshape(shapes[field]) for field, item in items.items()})

        if len(self._call_batch(record_steps, rows)):  # an error in one simulation discards all records
            return {field: np.zeros(shape) for field, shape in shapes.items()}, np.ones(len(rows), bool)
        return records, self.batch.warning[rows, :, 1].any(axis=1)

    def render_frames(self, state: ObjectiveState, tasks: np.ndarray, width: int, height: int) -> list[Image.Image]:
        self._camera = self._camera or Camera(self.batch)
        return self._camera.render_frames(width, height)

    def take_snapshot(self, state: ObjectiveState) -> Snapshot:
        return self.batch.state.copy(), state

    def restore_snapshot(self, snapshot: Snapshot, tasks: np.ndarray) -> ObjectiveState:
        physics_state, memo = snapshot
        self.set_tasks(self._all_rows, tasks)
        self.batch.reset(stage=_STAGE.mjSTAGE_NONE)  # clears the warning counters
        self.batch.state[:] = physics_state
        return memo


def _require_readable_field(model: mujoco.MjModel, field: str) -> None:
    if field in _UNCOMPUTED_FIELDS:
        raise InputError(f"MuJoCo does not compute world.{field}. {_UNCOMPUTED_FIELDS[field]}")
    if field == "energy" and not model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_ENERGY):
        raise InputError(
            'MuJoCo does not compute world.energy. Add <option><flag energy="enable"/></option> to the model.'
        )
    if field not in mujoco_batch.DATA_FIELDS:
        raise AttributeError(str(UnknownNameError("world field", field, sorted(mujoco_batch.DATA_FIELDS))))


def _replace_rows(array: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a copy of `array` with `values` at `rows`, in a dtype that represents both."""
    result = array.astype(np.result_type(array, values))
    result[rows] = values
    return result

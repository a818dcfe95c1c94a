"""Calls an objective during a reset or a step and validates its results, on MuJoCo or MJX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from feeler.simulators.base import StepResult
from feeler.simulators.mujoco.objective import BatchArray, Objective, ObjectiveState, World
from feeler.simulators.rng import BatchRNG
from feeler.utils.errors import InputError, SimulationError, UnknownNameError
from feeler.utils.user_code import wrap_user_errors

START_FIELDS = (
    "qpos",
    "qvel",
    "act",
    "mocap_pos",
    "mocap_quat",
    "qfrc_applied",
    "xfrc_applied",
    "eq_active",
    "userdata",
)
"""The `MjData` fields that `Objective.start` may set."""
FORCE_FIELDS = ("qfrc_applied", "xfrc_applied")
"""The `MjData` fields that `Objective.update` may set."""
STATE_FIELDS = (*START_FIELDS, "time", "ctrl")
_MAX_VELOCITY = 1e10  # MuJoCo's limit, which it checks only at the start of the next step


@dataclass(frozen=True)
class ObjectiveEvaluator:
    """Calls `objective`. Each method raises `SimulationError` if it fails, and `InputError` if a result is invalid."""

    objective: Objective
    observation_keys: Sequence[str] = ()
    """The order in which the entries of a dictionary observation are concatenated."""

    def sample_start_fields(self, world: World, random: BatchRNG) -> Mapping[str, BatchArray]:
        """Return the initial state fields, by name, for a `world` in the default pose."""
        with wrap_user_errors("The objective", SimulationError):
            fields = self.objective.start(world, random)
            if unknown_fields := fields.keys() - set(START_FIELDS):
                raise UnknownNameError("start field", unknown_fields.pop(), START_FIELDS)
        return fields

    def begin_episode(self, world: World, random: BatchRNG) -> tuple[ObjectiveState, BatchArray]:
        """Return the first memo and the first flat observation, for a `world` in its initial state."""
        with wrap_user_errors("The objective", SimulationError):
            memo = _validate_arrays(self.objective.begin(world, random), world, "begin")
            return memo, self._flatten_observation(world, memo)

    def compute_observation(self, world: World, memo: ObjectiveState) -> BatchArray:
        """Return the flat observation of `world`, without updating `memo`."""
        with wrap_user_errors("The objective", SimulationError):
            return self._flatten_observation(world, memo)

    def evaluate_step(
        self, world: World, memo: ObjectiveState, random: BatchRNG, unstable: BatchArray
    ) -> tuple[ObjectiveState, StepResult, dict[str, BatchArray]]:
        """Compute the result of a step.

        Args:
            world: The state after the step.
            memo: The memo before the step.
            random: The step's random numbers.
            unstable: A mask of the simulations that the physics reported as diverged.

        Returns:
            The updated memo, the result, and the new values of those `FORCE_FIELDS` that the objective set.
        """
        objective = self.objective
        xp = world.xp
        with wrap_user_errors("The objective", SimulationError), np.errstate(over="ignore", invalid="ignore"):
            diverged = unstable | ~(xp.abs(world.qvel) < _MAX_VELOCITY).all(axis=1)
            updates = _validate_arrays(objective.update(world, memo, random), world, "update")
            forces = {
                field: _validate_force(updates[field], world, field) for field in FORCE_FIELDS if field in updates
            }
            if new_keys := updates.keys() - memo.keys() - forces.keys():
                raise InputError(
                    f"The objective's update() gave {sorted(new_keys)}, which begin() did not. Initialize them there."
                )
            memo = {name: updates.get(name, value) for name, value in memo.items()}
            observation = self._flatten_observation(world, memo)
            reward = _validate_scalars(objective.reward(world, memo, world.ctrl), world, "reward")
            terminated = _validate_scalars(objective.ended(world, memo), world, "ended").astype(bool)
            metrics = {
                name: _validate_scalars(values, world, "measures")
                for name, values in objective.measures(world, memo).items()
            }
        return memo, StepResult(observation, reward, terminated, xp.zeros(world.size, bool), diverged, metrics), forces

    def _flatten_observation(self, world: World, memo: ObjectiveState) -> BatchArray:
        observation = self.objective.observe(world, memo)
        hints = self.objective.hints(world, memo)
        arrays = _validate_arrays(
            observation if isinstance(observation, Mapping) else {"": observation}, world, "observe"
        )
        parts = [arrays[key] for key in self.observation_keys or arrays]
        parts += _validate_arrays(hints, world, "hints").values()
        return world.xp.concatenate([part.reshape(world.size, -1) for part in parts], axis=1)


def _validate_arrays(values: Mapping[str, BatchArray], world: World, method_name: str) -> dict[str, BatchArray]:
    """Convert `values` to arrays, and check that each has one row per simulation."""
    arrays = {name: world.xp.asarray(value) for name, value in values.items()}
    for name, array in arrays.items():
        if array.shape[:1] != (world.size,):
            label = f"{name!r} " if name else ""
            raise InputError(
                f"The objective's {method_name}() gave {label}shape {array.shape}. "
                f"Return {world.size} rows, one per simulation."
            )
    return arrays


def _validate_force(values: BatchArray, world: World, field: str) -> BatchArray:
    """Check that `values` has the shape of `field`, which is one of `FORCE_FIELDS`."""
    model = world.model
    expected_shape = (world.size, model.nv) if field == "qfrc_applied" else (world.size, model.nbody, 6)
    if values.shape != expected_shape:
        raise InputError(
            f"The objective's update() gave {field!r} shape {values.shape}. "
            f"Return the shape of world.{field}, {expected_shape}."
        )
    return values


def _validate_scalars(values: BatchArray, world: World, method_name: str) -> BatchArray:
    """Convert `values` to a vector, and check that it has one element per simulation."""
    array = world.xp.asarray(values)
    if array.shape not in ((world.size,), (world.size, 1)):
        raise InputError(
            f"The objective's {method_name}() gave shape {array.shape}. "
            f"Return {world.size} numbers, one per simulation."
        )
    return array.reshape(world.size)

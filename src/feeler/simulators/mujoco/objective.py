"""The interface that defines a control problem on a MuJoCo model."""

import abc
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import mujoco
import numpy as np

from feeler.simulators.rng import BatchRNG
from feeler.utils.errors import InputError, UnknownNameError

type BatchArray = Any
"""An array of `World.xp`, which is NumPy or JAX, with one row per simulation."""
type ObjectiveState = Mapping[str, BatchArray]
"""The state that an objective keeps between steps: its `memo`. Snapshots include it, and resets replace it."""


def get_element(model: mujoco.MjModel, kind: str, name: str) -> Any:
    """Look up a model element by name.

    Args:
        model: The compiled model.
        kind: An accessor of `MjModel`, such as `body` or `joint`.
        name: The element's name.

    Returns:
        MuJoCo's view of the element.

    Raises:
        UnknownNameError: If there is no such element.
    """
    accessor = getattr(model, kind)
    try:
        return accessor(name)
    except KeyError:
        element_count = getattr(model, "njnt" if kind == "joint" else f"n{kind}")
        names = [accessor(index).name for index in range(element_count)]
        raise UnknownNameError(kind, name, filter(None, names)) from None


class World:
    """The state of a batch of simulations, as an objective reads it. Each array is a copy with one row per simulation.

    Each field of `MjData` is an attribute, such as `world.qpos`, `world.qvel`, `world.xquat` and `world.time`.

    Attributes:
        model: The nominal model.
        size: The number of simulations.
        dt: The duration of one action in seconds.
        xp: The array namespace. An objective that uses it instead of NumPy can be compiled.
    """

    def __init__(
        self, model: mujoco.MjModel, read_field: Callable[[str], BatchArray], size: int, dt: float, xp: ModuleType = np
    ) -> None:
        self.model = model
        self.size = size
        self.dt = dt
        self.xp = xp
        self._read_field = read_field

    def __getattr__(self, field: str) -> BatchArray:
        value = self._read_field(field)
        self.__dict__[field] = value
        return value

    @property
    def action(self) -> BatchArray:
        """The action that led to this state, as the actuators received it. It is 0 before the first step."""
        return self.ctrl

    def body(self, name: str) -> BatchArray:
        """Return the position of the frame of the body `name`."""
        return self.xpos[:, get_element(self.model, "body", name).id]

    def site(self, name: str) -> BatchArray:
        """Return the position of the site `name`."""
        return self.site_xpos[:, get_element(self.model, "site", name).id]

    def joint(self, name: str) -> BatchArray:
        """Return the position of the hinge or slide joint `name`."""
        return self.qpos[:, get_element(self.model, "joint", name).qposadr[0]]

    def joint_speed(self, name: str) -> BatchArray:
        """Return the velocity of the hinge or slide joint `name`."""
        return self.qvel[:, get_element(self.model, "joint", name).dofadr[0]]

    def sensor(self, name: str) -> BatchArray:
        """Return the output of the sensor `name`, with shape (simulations, dimension)."""
        sensor = get_element(self.model, "sensor", name)
        return self.sensordata[:, sensor.adr[0] : sensor.adr[0] + sensor.dim[0]]

    def pose(self, joints: Mapping[str, BatchArray]) -> BatchArray:
        """Return `qpos` with the positions in `joints`, by joint name, substituted. It is for `Objective.start`."""
        xp = self.xp
        qpos = self.qpos
        for name, value in joints.items():
            columns = xp.asarray(value)
            if columns.ndim < 2:
                columns = xp.broadcast_to(columns, (self.size,))[:, None]
            address = get_element(self.model, "joint", name).qposadr[0]
            qpos = xp.concat([qpos[:, :address], columns, qpos[:, address + columns.shape[1] :]], axis=1)
        return qpos

    def body_forces(self, forces: Mapping[str, BatchArray]) -> BatchArray:
        """Return an `xfrc_applied` for `Objective.start` or `Objective.update`. It is 0 for the other bodies.

        Args:
            forces: By body name, a force at the center of mass, or a force and a torque, in the world frame.

        Raises:
            InputError: If a value has neither 3 nor 6 columns.
        """
        xp = self.xp
        applied = xp.zeros((self.size, self.model.nbody, 6))
        for name, value in forces.items():
            rows = xp.atleast_2d(xp.asarray(value))
            if rows.ndim != 2 or rows.shape[1] not in (3, 6):
                raise InputError(f"The force on {name} has shape {rows.shape}. Give it 3 columns, or 6 with a torque.")
            is_body = np.arange(self.model.nbody) == get_element(self.model, "body", name).id
            wrench = xp.pad(rows, ((0, 0), (0, 6 - rows.shape[1])))
            applied = xp.where(is_body[None, :, None], wrench[:, None], applied)
        return applied


class Objective(abc.ABC):
    """Defines the initial state, goal, observation, reward and termination. Actions are the model's controls.

    Methods must be pure functions of their arguments. State that persists between steps belongs in `memo`.
    `random` has one stream of random numbers per simulation.
    """

    horizon: int | None = None
    """The maximum number of actions in an episode."""
    frame_skip: int = 1
    """The number of physics steps per action."""
    trailing: bool = False
    """Whether derived positions and sensors lag by one physics step, as in Gymnasium. That is faster."""
    push_interval: float | None = None
    """The mean seconds between the pushes of `body.NAME.push`. By default 2, or half of `horizon` if that is less."""

    def edit(self, spec: mujoco.MjSpec) -> None:  # noqa: B027
        """Modify `spec` before it is compiled."""

    def start(self, world: World, random: BatchRNG) -> Mapping[str, BatchArray]:
        """Return initial state fields, such as `qpos`, `qvel` and `mocap_pos`. `world` is in the default pose."""
        return {}

    def begin(self, world: World, random: BatchRNG) -> ObjectiveState:
        """Return the memo at the start of an episode, such as a goal."""
        return {}

    def update(self, world: World, memo: ObjectiveState, random: BatchRNG) -> ObjectiveState:
        """Return the entries of `memo` that the step changed. It is called before the methods below.

        `world.action` is the step's action. An entry `xfrc_applied` or `qfrc_applied` sets that field of the state,
        which acts from the next step until it is set again or the episode ends.
        """
        return {}

    @abc.abstractmethod
    def observe(self, world: World, memo: ObjectiveState) -> BatchArray | Mapping[str, BatchArray]:
        """Return the observation, as an array or a dictionary of arrays."""

    @abc.abstractmethod
    def reward(self, world: World, memo: ObjectiveState, action: BatchArray) -> BatchArray:
        """Return each simulation's reward for the step in which `action` led to `world`."""

    def ended(self, world: World, memo: ObjectiveState) -> BatchArray:
        """Return a mask of the terminated episodes. Reaching the time limit is not a termination."""
        return world.xp.zeros(world.size, dtype=bool)

    def hints(self, world: World, memo: ObjectiveState) -> Mapping[str, BatchArray]:
        """Return unobserved state that affects the return. Only the critic receives it, during training."""
        return {}

    def measures(self, world: World, memo: ObjectiveState) -> Mapping[str, BatchArray]:
        """Return the metrics that evaluation reports at the end of an episode."""
        return {}

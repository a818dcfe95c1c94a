"""The position servos of a MuJoCo model, and the controls that keep them at their current pose."""

from dataclasses import dataclass

import mujoco
import numpy as np

from feeler.simulators.mujoco.objective import BatchArray

_DYNAMICS = mujoco.mjtDyn
_GAIN = mujoco.mjtGain
_INPUT = mujoco.mjtCtrlInput
_FILTERS = (int(_DYNAMICS.mjDYN_FILTER), int(_DYNAMICS.mjDYN_FILTEREXACT))
_SLEW_RATE_INDEX = {int(_DYNAMICS.mjDYN_PID): 1, int(_DYNAMICS.mjDYN_DCMOTOR): 7}
"""The index of `slewmax` in `actuator_dynprm`, by dynamics type."""
JOINT_TRANSMISSIONS = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))
_SCALAR_JOINTS = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))


@dataclass(frozen=True)
class _Setpoint:
    """A position setpoint. The actuator's force is zero when it equals `gain * length + offset`.

    Attributes:
        actuator: The actuator's index.
        output: The index of `length` in `actuator_length`.
        control: The setpoint's index in `ctrl`. It is None if the control is the setpoint's rate of change.
        activation: The setpoint's index in `act`, if the actuator filters or integrates its control.
        quaternion_element: If set, `length` is this element of the quaternion of the 3 outputs from `output`.
    """

    actuator: int
    output: int
    control: int | None
    activation: int | None
    gain: float = 1.0
    offset: float = 0.0
    quaternion_element: int | None = None

    def compute_value(self, lengths: BatchArray) -> BatchArray:
        if self.quaternion_element is None:
            return self.gain * lengths[:, self.output] + self.offset
        xp = lengths.__array_namespace__()
        rotation = lengths[:, self.output : self.output + 3]
        angle = xp.linalg.norm(rotation, axis=1)
        if self.quaternion_element == 0:
            return xp.cos(angle / 2)
        return rotation[:, self.quaternion_element - 1] * xp.sinc(angle / (2 * np.pi)) / 2


class Servos:
    """The position setpoints of `model`. Methods take `lengths`, a NumPy or JAX batch of `actuator_length`.

    Attributes:
        controls: The indices in `ctrl` of the controls that are positions.
        has_activations: Whether any setpoint is stored in `act`.
    """

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model = model
        setpoints = [setpoint for actuator in range(model.nactuator) for setpoint in _find_setpoints(model, actuator)]
        self._by_control = {setpoint.control: setpoint for setpoint in setpoints if setpoint.control is not None}
        self._by_activation = {
            setpoint.activation: setpoint for setpoint in setpoints if setpoint.activation is not None
        }
        self.controls = np.array(list(self._by_control), int)
        self.has_activations = bool(self._by_activation)

    def compute_controls(self, lengths: BatchArray, default: BatchArray) -> BatchArray:
        """Return the batch of `ctrl` that holds the pose. Controls that are not positions come from `default`."""
        return _replace_columns(default, self._by_control, lengths)

    def compute_activations(self, lengths: BatchArray, default: BatchArray) -> BatchArray:
        """Return the batch of `act` that holds the pose. Activations that are not positions come from `default`."""
        return _replace_columns(default, self._by_activation, lengths)

    def fill_history(self, lengths: np.ndarray, history: np.ndarray) -> np.ndarray:
        """Return the batch of `history` in which the delay buffer of each position control holds the pose."""
        model = self._model
        columns: dict[int, _Setpoint] = {}
        for control, setpoint in self._by_control.items():
            actuator = setpoint.actuator
            sample_count = model.actuator_history[actuator, 0]
            # A buffer is 2 header values, the sample times, and then one block of controls for each sample.
            first = model.actuator_historyadr[actuator] + 2 + sample_count + control - model.actuator_ctrladr[actuator]
            columns |= {first + sample * model.actuator_ctrlnum[actuator]: setpoint for sample in range(sample_count)}
        return _replace_columns(history, columns, lengths)

    def sample_qpos(self, qpos: np.ndarray, rng: np.random.Generator, max_angle: float = np.inf) -> np.ndarray:
        """Return the batch `qpos` with every joint but the free ones at a random position within its range.

        Args:
            qpos: The batch to take the free joints' positions from.
            rng: The random number generator.
            max_angle: A further limit on the magnitude of hinge angles, in radians.
        """
        model = self._model
        qpos = qpos.copy()
        ranges = np.where(model.jnt_limited[:, None], model.jnt_range, [-np.pi, np.pi])
        for control, setpoint in self._by_control.items():
            joint = model.actuator_trnid[setpoint.actuator, 0]
            gain = setpoint.gain * model.actuator_gear[setpoint.output, 0]
            drives_joint = model.actuator_trntype[setpoint.actuator] in JOINT_TRANSMISSIONS
            if drives_joint and gain and model.actuator_ctrllimited[control] and not model.jnt_limited[joint]:
                ranges[joint] = np.sort((model.actuator_ctrlrange[control] - setpoint.offset) / gain)
        is_hinge = model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE)
        ranges[is_hinge] = ranges[is_hinge].clip(-max_angle, max_angle)
        for joint_type, address, bounds in zip(model.jnt_type, model.jnt_qposadr, ranges, strict=True):
            if joint_type in _SCALAR_JOINTS:
                qpos[:, address] = rng.uniform(bounds[0], bounds[1], len(qpos))
            elif joint_type == int(mujoco.mjtJoint.mjJNT_BALL):
                quaternions = rng.uniform([0.5, -0.5, -0.5, -0.5], [1, 0.5, 0.5, 0.5], (len(qpos), 4))
                qpos[:, address : address + 4] = quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
        return qpos


def _find_setpoints(model: mujoco.MjModel, actuator: int) -> list[_Setpoint]:
    control = int(model.actuator_ctrladr[actuator])
    output = int(model.actuator_outadr[actuator])
    activation = int(model.actuator_actadr[actuator])
    dynamics = int(model.actuator_dyntype[actuator])
    gain_type = int(model.actuator_gaintype[actuator])
    inputs = int(model.actuator_ctrlspec[actuator])
    is_integrator = dynamics == int(_DYNAMICS.mjDYN_INTEGRATOR)
    if gain_type == int(_GAIN.mjGAIN_SO3):
        if is_integrator:
            return [_Setpoint(actuator, output + axis, None, activation + axis) for axis in range(3)]
        if inputs == int(mujoco.mjtCtrlChart.mjCHART_QUAT):
            return [_Setpoint(actuator, output, control + i, None, quaternion_element=i) for i in range(4)]
        return [_Setpoint(actuator, output + axis, control + axis, None) for axis in range(3)]
    if gain_type in (int(_GAIN.mjGAIN_PID), int(_GAIN.mjGAIN_DCMOTOR)):
        has_slew_limit = dynamics in _SLEW_RATE_INDEX and model.actuator_dynprm[actuator, _SLEW_RATE_INDEX[dynamics]]
        setpoint = _Setpoint(actuator, output, control, activation if has_slew_limit else None)
        return [setpoint] if inputs & int(_INPUT.mjINPUT_POS) else []
    gain = float(model.actuator_gainprm[actuator, 0])
    constant, stiffness = (-model.actuator_biasprm[actuator, :2]).tolist()
    is_affine = model.actuator_biastype[actuator] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    if gain_type != int(_GAIN.mjGAIN_FIXED) or not is_affine or gain == 0 or stiffness <= 0:
        return []
    if is_integrator:
        return [_Setpoint(actuator, output, None, activation, stiffness / gain, constant / gain)]
    if inputs not in (0, int(_INPUT.mjINPUT_POS)) or dynamics not in (int(_DYNAMICS.mjDYN_NONE), *_FILTERS):
        return []
    filtered = activation if dynamics in _FILTERS else None
    return [_Setpoint(actuator, output, control, filtered, stiffness / gain, constant / gain)]


def _replace_columns(array: BatchArray, setpoints: dict[int, _Setpoint], lengths: BatchArray) -> BatchArray:
    xp = lengths.__array_namespace__()
    for column, setpoint in setpoints.items():
        array = xp.where(np.arange(array.shape[1])[None] == column, setpoint.compute_value(lengths)[:, None], array)
    return array

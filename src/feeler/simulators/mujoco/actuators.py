"""Where a MuJoCo model stores the gains, the force limit and the time constant of each type of actuator."""

from typing import NamedTuple

import mujoco
import numpy as np

ACTUATOR_PROPERTIES = ("kp", "kv", "forcerange", "timeconst")
_GAIN = mujoco.mjtGain
_FILTERS = (int(mujoco.mjtDyn.mjDYN_FILTER), int(mujoco.mjtDyn.mjDYN_FILTEREXACT))
_LINEAR_BIASES = (int(mujoco.mjtBias.mjBIAS_AFFINE), int(mujoco.mjtBias.mjBIAS_SO3))
MISSING_PROPERTY_REASONS = {
    "kp": "only <position>, <intvelocity>, <pid> and <orientation> servos have it. Use gain.",
    "kv": "only <position>, <velocity>, <intvelocity>, <pid>, <orientation> and <damper> have it. Use joint damping.",
    "forcerange": "the actuator has no force limit. Give it a forcerange in the model.",
    "timeconst": "the actuator has no filter. Give it a timeconst in the model, or use action.lag.",
}


class Coefficient(NamedTuple):
    """The `element` of an actuator's row of the model field `field` is `factor` times a property."""

    field: str
    element: int
    factor: float


def find_coefficients(model: mujoco.MjModel, actuator: int, property_name: str) -> list[Coefficient]:
    """Return the values that are proportional to one of `ACTUATOR_PROPERTIES`; none if `actuator` does not have it."""
    if property_name == "timeconst":
        return [Coefficient("actuator_dynprm", 0, 1)] if int(model.actuator_dyntype[actuator]) in _FILTERS else []
    if property_name == "forcerange":
        limits = model.actuator_forcerange[actuator]
        if not model.actuator_forcelimited[actuator]:
            return []
        order = np.argsort(-np.abs(limits)).tolist()
        return [Coefficient("actuator_forcerange", side, limits[side] / np.abs(limits).max()) for side in order]
    return _find_gain_coefficients(model, actuator, property_name)


def _find_gain_coefficients(model: mujoco.MjModel, actuator: int, property_name: str) -> list[Coefficient]:
    gain_type = int(model.actuator_gaintype[actuator])
    gains, biases = model.actuator_gainprm[actuator], model.actuator_biasprm[actuator]
    element = 1 if property_name == "kp" else 2
    feedback = Coefficient("actuator_biasprm", element, -1)
    if gain_type == int(_GAIN.mjGAIN_PID):
        return [feedback]
    if gain_type == int(_GAIN.mjGAIN_AFFINE):
        is_damper = gains[2] < 0 and not gains[:2].any()
        return [Coefficient("actuator_gainprm", 2, -1)] if is_damper and property_name == "kv" else []
    has_fixed_gain = gain_type in (int(_GAIN.mjGAIN_FIXED), int(_GAIN.mjGAIN_SO3))
    if not has_fixed_gain or int(model.actuator_biastype[actuator]) not in _LINEAR_BIASES:
        return []
    is_position_servo = biases[1] < 0
    if is_position_servo and property_name == "kv":
        return [feedback]
    if biases[element] >= 0:
        return []
    # The terms of the setpoint follow the feedback gain, so that a control keeps its meaning.
    nominal = -biases[element]
    return [
        feedback,
        Coefficient("actuator_gainprm", 0, gains[0] / nominal),
        Coefficient("actuator_biasprm", 0, biases[0] / nominal),
    ]


def get_property_value(model: mujoco.MjModel, actuator: int, property_name: str) -> float:
    """Return the value of one of `ACTUATOR_PROPERTIES`, or 0 if `actuator` does not have it."""
    coefficients = find_coefficients(model, actuator, property_name)
    if not coefficients:
        return 0.0
    field, element, factor = coefficients[0]
    return float(getattr(model, field)[actuator, element] / factor) + 0.0

"""Distinguishes a MuJoCo parameter that has no effect from one whose effect random actions did not reach."""

import mujoco
import numpy as np

from feeler.core.parameter_space import Parameter
from feeler.simulators.mujoco.contacts import can_collide
from feeler.simulators.mujoco.parameter_index import ParameterIndex, ParameterTarget


def explain_inert_parameter(parameter_index: ParameterIndex, parameter: Parameter) -> str | None:
    """Explain why a parameter had no effect under random actions.

    Args:
        parameter_index: The model's parameters.
        parameter: The parameter that had no effect.

    Returns:
        The probable cause, or None if the parameter must have an effect in states that were not reached.
    """
    targets = parameter_index.find_targets(parameter.name, parameter.relative).values()
    reasons = [
        parameter_index.explain_inert_target(target) or _explain_target(parameter_index.model, target)
        for target in targets
    ]
    return None if None in reasons else reasons[0]


def _explain_target(model: mujoco.MjModel, target: ParameterTarget) -> str | None:
    kind, index, property_name = target
    if property_name.startswith("wind"):
        return "Wind acts through the medium: set density or viscosity in the model's <option>, or vary one of them."
    if not kind:
        return "It moves nothing that the objective reads."
    if property_name == "forcerange":
        return "The actuator's force does not reach that limit."
    if kind == "tendon":
        return "The tendon stays slack, or moves nothing that the objective reads."
    if property_name == "push":
        return "Pushes are horizontal, so the body's joints must let it move horizontally."
    if kind == "actuator":
        return "The actuator moves nothing that the objective reads."
    if property_name == "friction":
        return None  # `require_unmasked_friction` has already checked the range
    if kind == "geom":
        return None if can_collide(model, index) else _explain_body(model, model.geom_bodyid[index], property_name)
    return _explain_body(model, index if kind == "body" else model.jnt_bodyid[index], property_name)


def _explain_body(model: mujoco.MjModel, body: int, property_name: str) -> str | None:
    in_same_tree = model.body_rootid == model.body_rootid[body]
    actuated_joints = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT, 0]
    if in_same_tree[model.jnt_bodyid[actuated_joints]].any():
        return "Random actions move that body, so its joints must make this value irrelevant, as in a planar model."
    if not any(can_collide(model, geom) for geom in np.flatnonzero(in_same_tree[model.geom_bodyid]).tolist()):
        return "Nothing can touch that body, and no actuator moves it in a way that the objective reads."
    joint_types = model.jnt_type[in_same_tree[model.jnt_bodyid]]
    if property_name.startswith("com") and (joint_types == mujoco.mjtJoint.mjJNT_SLIDE).all():
        return "The body has only slide joints, so its center of mass has no effect."
    return None

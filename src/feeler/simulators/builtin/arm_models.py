"""The striker and the thrower, as edits of Gymnasium's Pusher model."""

import math
from collections.abc import Sequence
from itertools import pairwise

import mujoco

_GEOM = mujoco.mjtGeom
_JOINT = mujoco.mjtJoint
TABLE_HEIGHT = -0.325
RED = (1, 0.1, 0.1, 1)
WHITE = (1, 1, 1, 1)
# Collision bits. A geom collides with those whose contype is in its conaffinity. The table has SOLID in both.
SOLID = 1
BALL = 2
GEOM_MEASURED_LINKS = {("arm3d", "r_forearm_link")}
"""Links, by model and body name, whose length is their geom's. POSEC's forearm ends 0.03 m before the wrist."""


def convert_to_striker(spec: mujoco.MjSpec, ball_position: Sequence[float], has_fence: bool) -> None:
    """Edit the Pusher `spec` in place: add a paddle, a ball at `ball_position`, and a goal that may have a fence."""
    hand = _remove_pusher_parts(spec)
    hand.add_geom(
        name="paddle", type=_GEOM.mjGEOM_BOX, size=(0.003, 0.12, 0.05), pos=(0.017, 0, 0), **_get_collision_bits(SOLID)
    )
    _limit_torques(spec, [3] * 7)
    ball = _add_ball(spec, (*ball_position, -0.27), radius=0.05, mass=0.157)
    for name, axis in (("ball_y", (0, 1, 0)), ("ball_x", (1, 0, 0))):
        joint = ball.add_joint(name=name, type=_JOINT.mjJNT_SLIDE, axis=axis, damping=0.5, armature=0.1)
        joint.limited = mujoco.mjtLimited.mjLIMITED_FALSE

    goal = spec.worldbody.add_body(name="goal", mocap=True, pos=(0, 1, TABLE_HEIGHT + 0.002))
    goal.add_geom(type=_GEOM.mjGEOM_CYLINDER, size=(0.08, 0.001, 0), rgba=RED)
    for angle in (-0.785, 0, 0.785) if has_fence else ():  # the goal's x axis points away from the ball
        position = (0.075 * math.cos(angle), 0.075 * math.sin(angle), 0.04)
        plate = {"size": (0.032, 0.001, 0.04), "pos": position, "quat": _create_quaternion(2, angle + math.pi / 2)}
        goal.add_geom(type=_GEOM.mjGEOM_BOX, rgba=RED, **plate, **_get_collision_bits())


def convert_to_thrower(spec: mujoco.MjSpec) -> None:
    """Modify the Pusher `spec`: enable gravity, and add a scoop, a ball and a box."""
    spec.option.gravity = (0, 0, -9.81)
    hand = _remove_pusher_parts(spec)
    _configure_thrower_arm(spec, hand)
    _add_scoop(hand)
    for geom in spec.geoms:
        geom.density = 1e-4

    ball = _add_ball(spec, (0.5, -0.8, 0.275), radius=0.03, mass=0.00283)
    free_joint = ball.add_joint(name="ball", type=_JOINT.mjJNT_FREE, armature=0, damping=0)
    free_joint.limited = mujoco.mjtLimited.mjLIMITED_FALSE
    _add_goal_box(spec)


def _configure_thrower_arm(spec: mujoco.MjSpec, hand: mujoco.MjsBody) -> None:
    _limit_torques(spec, [10] * 4 + [15] * 3)
    ranges = (-0.4854, 1.2146), (-0.5236, 0.7963), (-1.5, 1.7), (-0.7, 0.7), (-1.5, 1.5), (-1, 1), (0, 2.25)
    for joint, limits in zip(spec.joints, ranges, strict=True):
        joint.range = limits
        joint.armature = 0.75
        joint.damping[0] = 1
    spec.joint("r_wrist_flex_joint").axis = (0, 0, 1)
    spec.joint("r_wrist_roll_joint").axis = (0, 1, 0)

    spec.body("r_forearm_roll_link").quat = _create_quaternion(0, 0.392)
    spec.geom("fa").fromto = (0, 0, 0, 0, 0, 0.291)
    wrist = spec.body("r_wrist_flex_link")
    wrist.pos = (0, 0, 0.321)
    wrist.quat = _create_quaternion(2, 1.57)
    hand.quat = _create_quaternion(1, -1.178)


def _add_scoop(hand: mujoco.MjsBody) -> None:
    hand.add_geom(
        type=_GEOM.mjGEOM_CAPSULE, fromto=(0, -0.05, 0, 0, 0.05, 0), size=(0.01, 0, 0), **_get_collision_bits(SOLID)
    )
    for rib in range(1, 8):
        x, y = -math.sin(rib * math.pi / 8), math.cos(rib * math.pi / 8)
        points = [(x * radius, y * radius, z) for radius, z in ((0.025, 0), (0.075, 0.075), (0.075, 0.15), (0, 0.225))]
        for start, end in pairwise(points):
            hand.add_geom(
                type=_GEOM.mjGEOM_CAPSULE, fromto=(*start, *end), size=(0.005, 0, 0), **_get_collision_bits(SOLID)
            )
    hand.add_site(name="cradle", pos=(-0.022, 0, 0.077), rgba=(0, 0, 0, 0))


def _add_goal_box(spec: mujoco.MjSpec) -> None:
    goal = spec.worldbody.add_body(name="goal", mocap=True, pos=(0.575, 0.5, TABLE_HEIGHT))
    goal.add_geom(type=_GEOM.mjGEOM_BOX, size=(0.075, 0.075, 0.001), rgba=RED)
    for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
        wall = {"size": (0.001 if x else 0.075, 0.001 if y else 0.075, 0.03), "pos": (0.075 * x, 0.075 * y, 0.03)}
        goal.add_geom(type=_GEOM.mjGEOM_BOX, rgba=RED, **wall, **_get_collision_bits())


def _remove_pusher_parts(spec: mujoco.MjSpec) -> mujoco.MjsBody:
    """Delete the prongs, the cylinder and the coaster, and return the hand's body."""
    hand = spec.body("r_wrist_roll_link")
    for part in (*hand.geoms, *spec.body("tips_arm").geoms, spec.body("object"), spec.body("goal")):
        spec.delete(part)
    return hand


def _add_ball(spec: mujoco.MjSpec, position: Sequence[float], radius: float, mass: float) -> mujoco.MjsBody:
    ball = spec.worldbody.add_body(name="ball", pos=position)
    ball.add_geom(name="ball", size=(radius, 0, 0), mass=mass, rgba=WHITE, contype=SOLID | BALL, conaffinity=0)
    return ball


def _get_collision_bits(contype: int = 0) -> dict[str, int]:
    return {"contype": contype, "conaffinity": BALL}


def _limit_torques(spec: mujoco.MjSpec, limits: Sequence[float]) -> None:
    for actuator, limit in zip(spec.actuators, limits, strict=True):
        actuator.ctrlrange = (-limit, limit)


def _create_quaternion(axis: int, angle: float) -> list[float]:
    return [math.cos(angle / 2), *(math.sin(angle / 2) * (index == axis) for index in range(3))]

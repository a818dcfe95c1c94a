"""The tasks of the seven-joint arm: pushing, striking and throwing. All are based on Gymnasium's Pusher model."""

from collections.abc import Mapping

import mujoco
import numpy as np

from feeler.simulators.builtin.arm_models import convert_to_striker, convert_to_thrower
from feeler.simulators.mujoco.objective import Objective, ObjectiveState, World
from feeler.simulators.rng import BatchArray, BatchRNG

JOINT_COUNT = 7


def _compute_distance(world: World, first: BatchArray, second: BatchArray) -> BatchArray:
    return world.xp.sqrt(_compute_squared_norm(world, first - second))


def _compute_squared_norm(world: World, rows: BatchArray) -> BatchArray:
    return world.xp.vecdot(rows, rows)


class ArmObjective(Objective):
    """Observes 7 joint angles, 7 joint velocities, and the positions of the tip, the object and the goal."""

    horizon = 100
    frame_skip = 5
    trailing = True
    tip_body = "tips_arm"
    object_body = "ball"
    velocity_noise = 0.005

    def observe(self, world: World, memo: ObjectiveState) -> BatchArray:
        positions = [world.body(name) for name in (self.tip_body, self.object_body, "goal")]
        return world.xp.concat([world.qpos[:, :JOINT_COUNT], world.qvel[:, :JOINT_COUNT], *positions], axis=1)

    def measures(self, world: World, memo: ObjectiveState) -> Mapping[str, BatchArray]:
        return {"distance": self._compute_planar_error(world, memo)}

    def _sample_initial_qvel(self, world: World, random: BatchRNG) -> BatchArray:
        """Return `qvel` with noise on the arm's joints only."""
        noise = random.uniform(-self.velocity_noise, self.velocity_noise, JOINT_COUNT)
        return world.xp.concat([noise, world.qvel[:, JOINT_COUNT:]], axis=1)

    def _compute_planar_error(self, world: World, memo: ObjectiveState) -> BatchArray:
        """Return the distance from the object to the goal, in the plane of the table."""
        return _compute_distance(world, world.body(self.object_body)[:, :2], world.body("goal")[:, :2])

    def _compute_goal_distance(self, world: World) -> BatchArray:
        return _compute_distance(world, world.body(self.object_body), world.body("goal"))


class Pusher(ArmObjective):
    """Gymnasium's Pusher-v5: push a cylinder onto a coaster."""

    object_body = "object"
    CANDIDATE_COUNT = 32

    def start(self, world: World, random: BatchRNG) -> Mapping[str, BatchArray]:
        # Rejection sampling: the first candidate over 0.17 m from the goal. All are rejected once in 10^13 resets.
        xp = world.xp
        y = random.uniform(-0.3, 0, self.CANDIDATE_COUNT)
        x = random.uniform(-0.2, 0.2, self.CANDIDATE_COUNT)
        accepted = xp.argmax(x**2 + y**2 > 0.17**2, axis=1)[:, None]
        offsets = {
            "obj_slidey": xp.take_along_axis(y, accepted, axis=1),
            "obj_slidex": xp.take_along_axis(x, accepted, axis=1),
        }
        return {"qpos": world.pose(offsets), "qvel": self._sample_initial_qvel(world, random)}

    def reward(self, world: World, memo: ObjectiveState, action: BatchArray) -> BatchArray:
        tip_distance = _compute_distance(world, world.body(self.object_body), world.body(self.tip_body))
        return -self._compute_goal_distance(world) - 0.1 * _compute_squared_norm(world, action) - 0.5 * tip_distance


class Striker(ArmObjective):
    """Hit a ball into a fenced goal. The reward uses the ball's minimum distance to the goal so far."""

    velocity_noise = 0.1
    BALL_POSITION = (0.5, -0.175)
    CONTACT_DISTANCE = 0.1

    def edit(self, spec: mujoco.MjSpec) -> None:
        convert_to_striker(spec, self.BALL_POSITION, has_fence=True)

    def start(self, world: World, random: BatchRNG) -> Mapping[str, BatchArray]:
        xp = world.xp
        goal = random.uniform([0.15, 0.1], [0.7, 1.0], 2)
        ball_x, ball_y = self.BALL_POSITION
        half_angle = xp.atan2(goal[:, 1:] - ball_y, goal[:, :1] - ball_x) / 2  # the fence faces the ball
        quaternion = xp.concat([xp.cos(half_angle), 0 * goal, xp.sin(half_angle)], axis=1)
        position = xp.concat([goal, world.mocap_pos[:, 0, 2:]], axis=1)
        qvel = self._sample_initial_qvel(world, random)
        return {"qvel": qvel, "mocap_pos": position[:, None], "mocap_quat": quaternion[:, None]}

    def begin(self, world: World, random: BatchRNG) -> ObjectiveState:
        return {
            "closest": self._compute_goal_distance(world),
            "struck": world.xp.zeros(world.size, dtype=bool),
            "strike_point": world.body(self.tip_body),
        }

    def update(self, world: World, memo: ObjectiveState, random: BatchRNG) -> ObjectiveState:
        xp = world.xp
        tip = world.body(self.tip_body)
        is_touching = _compute_distance(world, world.body("ball"), tip) < self.CONTACT_DISTANCE
        return {
            "closest": xp.minimum(memo["closest"], self._compute_goal_distance(world)),
            "struck": memo["struck"] | is_touching,
            "strike_point": xp.where((is_touching | ~memo["struck"])[:, None], tip, memo["strike_point"]),
        }

    def hints(self, world: World, memo: ObjectiveState) -> Mapping[str, BatchArray]:
        return {"ball_speed": world.qvel[:, JOINT_COUNT:], **memo}

    def reward(self, world: World, memo: ObjectiveState, action: BatchArray) -> BatchArray:
        strike_distance = _compute_distance(world, world.body("ball"), memo["strike_point"])
        goal_distance = self._get_penalized_distance(world, memo)
        return -3 * goal_distance - 0.1 * _compute_squared_norm(world, action) - 0.5 * strike_distance

    def _get_penalized_distance(self, world: World, memo: ObjectiveState) -> BatchArray:
        return memo["closest"]


class StrikerEPI(Striker):
    """EPI's version. There is no fence, and the reward uses the current distance, so the ball must stop on the goal."""

    horizon = 200
    BALL_POSITION = (0.5, -0.3)
    INITIAL_POSE = (-0.2, 0.5, -1.7, -1.5, 1.0, 0.0, 0.0)

    def edit(self, spec: mujoco.MjSpec) -> None:
        convert_to_striker(spec, self.BALL_POSITION, has_fence=False)

    def start(self, world: World, random: BatchRNG) -> Mapping[str, BatchArray]:
        qpos = world.qpos + np.array([[*self.INITIAL_POSE, 0, 0]])
        return {"qpos": qpos, "qvel": self._sample_initial_qvel(world, random)}

    def _get_penalized_distance(self, world: World, memo: ObjectiveState) -> BatchArray:
        return self._compute_goal_distance(world)


class Thrower(ArmObjective):
    """Throw a ball from a scoop into a box. After the ball lands, the reward uses its landing point."""

    tip_body = "r_wrist_roll_link"
    LANDING_HEIGHT = -0.25

    def edit(self, spec: mujoco.MjSpec) -> None:
        convert_to_thrower(spec)

    def start(self, world: World, random: BatchRNG) -> Mapping[str, BatchArray]:
        # The scoop's position depends on the lengths of the links.
        ball = world.xp.concat([world.site("cradle"), world.qpos[:, -4:]], axis=1)
        goal = world.mocap_pos + random.uniform([-0.3, -0.3, 0], [0.3, 0.3, 0], 3)[:, None]
        return {"qpos": world.pose({"ball": ball}), "qvel": self._sample_initial_qvel(world, random), "mocap_pos": goal}

    def begin(self, world: World, random: BatchRNG) -> ObjectiveState:
        return {"landed": world.xp.zeros(world.size, dtype=bool), "landing_point": world.body("ball")[:, :2]}

    def update(self, world: World, memo: ObjectiveState, random: BatchRNG) -> ObjectiveState:
        ball = world.body("ball")
        landing_point = world.xp.where(memo["landed"][:, None], memo["landing_point"], ball[:, :2])
        return {"landed": memo["landed"] | (ball[:, 2] < self.LANDING_HEIGHT), "landing_point": landing_point}

    def hints(self, world: World, memo: ObjectiveState) -> Mapping[str, BatchArray]:
        return {"ball_speed": world.qvel[:, JOINT_COUNT : JOINT_COUNT + 3], **memo}

    def reward(self, world: World, memo: ObjectiveState, action: BatchArray) -> BatchArray:
        return -self._compute_planar_error(world, memo) - 0.002 * _compute_squared_norm(world, action)

    def _compute_planar_error(self, world: World, memo: ObjectiveState) -> BatchArray:
        return _compute_distance(world, memo["landing_point"], world.body("goal")[:, :2])

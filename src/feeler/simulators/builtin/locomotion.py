"""Forward locomotion: the objectives of Gymnasium's Hopper, Walker2d, HalfCheetah and Ant, version 5."""

from collections.abc import Mapping

from feeler.simulators.mujoco.objective import Objective, ObjectiveState, World
from feeler.simulators.rng import BatchArray, BatchRNG


class LocomotionObjective(Objective):
    """Rewards forward velocity, plus a bonus while healthy, minus a control cost.

    Attributes:
        reset_noise_scale: The scale of the noise on the initial positions and velocities.
        control_cost_weight: The weight of the squared action in the reward.
        healthy_reward: The reward for each step that does not terminate the episode.
        excluded_position_count: The number of leading `qpos` entries that are not observed. They locate the robot on
            the floor.
        max_observed_speed: The limit to which observed velocities are clipped.
    """

    horizon = 1000
    trailing = True
    reset_noise_scale: float
    control_cost_weight: float
    healthy_reward = 1.0
    excluded_position_count = 1
    max_observed_speed = float("inf")

    def start(self, world: World, random: BatchRNG) -> Mapping[str, BatchArray]:
        qpos = world.qpos + self.reset_noise_scale * random.uniform(-1, 1, world.model.nq)
        return {"qpos": qpos, "qvel": self.reset_noise_scale * self._sample_velocity_noise(random, world.model.nv)}

    def begin(self, world: World, random: BatchRNG) -> ObjectiveState:
        return {"position": self._get_forward_position(world), "speed": world.xp.zeros(world.size)}

    def update(self, world: World, memo: ObjectiveState, random: BatchRNG) -> ObjectiveState:
        position = self._get_forward_position(world)
        return {"position": position, "speed": (position - memo["position"]) / world.dt}

    def observe(self, world: World, memo: ObjectiveState) -> BatchArray:
        velocities = world.xp.clip(world.qvel, -self.max_observed_speed, self.max_observed_speed)
        return world.xp.concat([world.qpos[:, self.excluded_position_count :], velocities], axis=1)

    def reward(self, world: World, memo: ObjectiveState, action: BatchArray) -> BatchArray:
        control_cost = self.control_cost_weight * world.xp.sum(action**2, axis=1)
        return memo["speed"] + self.healthy_reward * ~self.ended(world, memo) - control_cost

    def measures(self, world: World, memo: ObjectiveState) -> Mapping[str, BatchArray]:
        return {"distance": memo["position"]}

    def _sample_velocity_noise(self, random: BatchRNG, size: int) -> BatchArray:
        return random.normal(size)

    def _get_forward_position(self, world: World) -> BatchArray:
        return world.qpos[:, 0]


class Walker2d(LocomotionObjective):
    """Gymnasium's Walker2d-v5."""

    frame_skip = 4
    reset_noise_scale = 5e-3
    control_cost_weight = 1e-3
    max_observed_speed = 10.0

    def ended(self, world: World, memo: ObjectiveState) -> BatchArray:
        height = world.qpos[:, 1]
        pitch = world.qpos[:, 2]
        return ~((height > 0.8) & (height < 2.0) & (world.xp.abs(pitch) < 1.0))

    def _sample_velocity_noise(self, random: BatchRNG, size: int) -> BatchArray:
        return random.uniform(-1, 1, size)


class Hopper(Walker2d):
    """Gymnasium's Hopper-v5."""

    def ended(self, world: World, memo: ObjectiveState) -> BatchArray:
        xp = world.xp
        height = world.qpos[:, 1]
        pitch = world.qpos[:, 2]
        is_state_bounded = xp.max(xp.abs(xp.concat([world.qpos[:, 2:], world.qvel], axis=1)), axis=1) < 100
        return ~((height > 0.7) & (xp.abs(pitch) < 0.2) & is_state_bounded)


class HalfCheetah(LocomotionObjective):
    """Gymnasium's HalfCheetah-v5."""

    frame_skip = 5
    reset_noise_scale = 0.1
    control_cost_weight = 0.1
    healthy_reward = 0.0


class Ant(LocomotionObjective):
    """Gymnasium's Ant-v5, without contact forces in the observation or the reward."""

    frame_skip = 5
    reset_noise_scale = 0.1
    control_cost_weight = 0.5
    excluded_position_count = 2

    def ended(self, world: World, memo: ObjectiveState) -> BatchArray:
        return ~((world.qpos[:, 2] >= 0.2) & (world.qpos[:, 2] <= 1.0))

    def _get_forward_position(self, world: World) -> BatchArray:
        return world.body("torso")[:, 0]

"""Bring the hand to a goal. Every array has one row per simulation."""

import feeler


class Reach(feeler.Objective):
    horizon = 75
    frame_skip = 3

    def start(self, world, random):
        return {"qpos": random.uniform([-1.0, 0.5], [1.0, 2.0], size=2)}

    def begin(self, world, random):
        return {"goal": random.uniform([0.15, -0.3], [0.4, 0.3], size=2)}

    def get_goal_offset(self, world, memo):
        return memo["goal"] - world.site("hand")[:, :2]

    def observe(self, world, memo):
        xp = world.xp
        return xp.concat(
            [xp.cos(world.qpos), xp.sin(world.qpos), world.qvel, self.get_goal_offset(world, memo)], axis=1
        )

    def measures(self, world, memo):
        return {"distance": world.xp.linalg.norm(self.get_goal_offset(world, memo), axis=1)}

    def reward(self, world, memo, action):
        return -self.measures(world, memo)["distance"] - 0.01 * world.xp.sum(action**2, axis=1)

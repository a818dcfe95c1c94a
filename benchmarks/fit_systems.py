"""The simulators of fit.py: the objective of fit_arm.xml, and a plain Python environment with ten parameters."""

import gymnasium
import numpy as np

import feeler


class Arm(feeler.Objective):
    """The observation equals the model's sensors. A fit does not read the reward."""

    horizon = 200

    def observe(self, world, memo):
        return world.xp.concat([world.qpos, world.qvel], axis=1)

    def reward(self, world, memo, action):
        return -(world.qpos[:, 0] ** 2)


class Heaters(gymnasium.Env):
    """Two coupled heaters, each with a lagging sensor, in steps of 1 s."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(0, 1, (2,))

    def __init__(self):
        self.gain = [60.0, 40.0]
        self.time_constant = [150.0, 120.0]
        self.sensor_lag = [20.0, 15.0]
        self.coupling = 0.3
        self.convection = 0.005
        self.ambient = 21.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rises = [0.0, 0.0]
        self.readings = [0.0, 0.0]
        return np.array(self.readings, np.float32) + self.ambient, {}

    def step(self, action):
        rises = self.rises.copy()
        for index, power in enumerate(action.tolist()):
            rise = rises[index]
            loss = rise + self.convection * rise * abs(rise) + self.coupling * (rise - rises[1 - index])
            self.rises[index] += (self.gain[index] * power - loss) / self.time_constant[index]
            self.readings[index] += (rise - self.readings[index]) / self.sensor_lag[index]
        return np.array(self.readings, np.float32) + self.ambient, -abs(self.readings[0] - 20), False, False, {}

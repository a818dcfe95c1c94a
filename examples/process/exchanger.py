"""A heat exchanger as first order plus dead time, with a set-point step and a load step in each episode."""

from collections import deque

import gymnasium
import numpy as np

HORIZON = 240
INITIAL_VALVE = 50.0


class Exchanger(gymnasium.Env):
    """Observation: the outlet temperature and its set point, in degrees. Action: the steam valve, in percent."""

    observation_space = gymnasium.spaces.Box(-100.0, 300.0, (2,))
    action_space = gymnasium.spaces.Box(0.0, 100.0, (1,))

    def __init__(self):
        self.gain = 0.8  # degrees per percent
        self.time_constant = 24.0  # seconds, which are also steps
        self.dead_time = 5
        self.temperature = 60.0  # the mean operating point

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rest = self.outlet = self.set_point = self.temperature + self.np_random.uniform(-5, 5)
        self.queue = deque([INITIAL_VALVE] * round(self.dead_time))
        self.load = 0.0
        self.step_count = 0
        self.set_point_step, self.load_step = self.np_random.permutation([5, 115]) + self.np_random.integers(0, 20, 2)
        return self.measure_observation(), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == self.set_point_step:
            self.set_point += self.np_random.uniform(-8, 8)
        if self.step_count == self.load_step:
            self.load += self.np_random.uniform(-15, 15)
        self.queue.append(float(action[0]))
        target = self.rest + self.gain * (self.queue.popleft() + self.load - INITIAL_VALVE)
        self.outlet += (target - self.outlet) / self.time_constant
        return self.measure_observation(), -abs(self.set_point - self.outlet), False, False, {}

    def measure_observation(self):
        return np.array([self.outlet + 0.05 * self.np_random.standard_normal(), self.set_point], np.float32)

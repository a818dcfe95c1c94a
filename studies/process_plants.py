"""Two more process plants for studies/process.py: a tank whose level integrates, and a coupled pair of loops."""

from collections import deque

import gymnasium
import numpy as np


class Tank(gymnasium.Env):
    """Observation: the level and its set point, in meters. Action: the inflow, from 0 to 1. The outflow steps."""

    observation_space = gymnasium.spaces.Box(-100.0, 100.0, (2,))
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))

    def __init__(self):
        self.rate = 0.06  # meters per step at full inflow
        self.dead_time = 4
        self.operating_point = 2.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.set_point = self.operating_point + self.np_random.uniform(-0.3, 0.3)
        self.queue = deque([0.5] * round(self.dead_time))
        self.load = 0.0
        self.step_count = 0
        self.set_point_step, self.load_step = self.np_random.permutation([5, 145]) + self.np_random.integers(0, 20, 2)
        return self.measure_observation(), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == self.set_point_step:
            self.set_point += self.np_random.uniform(-0.15, 0.15)
        if self.step_count == self.load_step:
            self.load += self.np_random.uniform(-0.15, 0.15)
        self.queue.append(float(action[0]))
        self.level += self.rate * (self.queue.popleft() + self.load - 0.5)
        return self.measure_observation(), -abs(self.set_point - self.level), False, False, {}

    def measure_observation(self):
        return np.array([self.level + 0.002 * self.np_random.standard_normal(), self.set_point], np.float32)


class CoupledPair(gymnasium.Env):
    """Observation: two outputs, then their set points. Each valve also acts on the other output."""

    observation_space = gymnasium.spaces.Box(-500.0, 500.0, (4,))
    action_space = gymnasium.spaces.Box(0.0, 100.0, (2,))

    def __init__(self):
        self.gain_1 = self.gain_2 = 0.6
        self.time_constant = 20.0
        self.coupling = 0.35
        self.dead_time = 3
        self.operating_point = 40.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rest = self.operating_point + self.np_random.uniform(-5, 5, 2)
        self.outputs = self.rest.copy()
        self.set_points = self.rest.copy()
        self.gains = np.array([[1, self.coupling], [self.coupling, 1]]) * [self.gain_1, self.gain_2]
        self.queue = deque([np.full(2, 50.0)] * round(self.dead_time))
        self.load = np.zeros(2)
        self.step_count = 0
        self.set_point_step, self.load_step = self.np_random.permutation([5, 115]) + self.np_random.integers(0, 20, 2)
        return self.measure_observation(), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == self.set_point_step:
            self.set_points += self.np_random.uniform(-4, 4, 2)
        if self.step_count == self.load_step:
            self.load += self.np_random.uniform(-12, 12, 2)
        self.queue.append(np.array(action, float))
        target = self.rest + self.gains @ (self.queue.popleft() + self.load - 50)
        self.outputs += (target - self.outputs) / self.time_constant
        return self.measure_observation(), -np.abs(self.set_points - self.outputs).sum(), False, False, {}

    def measure_observation(self):
        noise = 0.04 * self.np_random.standard_normal(2)
        return np.concatenate([self.outputs + noise, self.set_points]).astype(np.float32)

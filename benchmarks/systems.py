"""A plain Python simulator whose observation size and step duration are configurable."""

import time

import gymnasium
import numpy as np


class Springs(gymnasium.Env):
    """A chain of masses to bring to rest with forces on its ends. The observation is every position and velocity."""

    def __init__(self, mass_count=150, step_seconds=0.0):
        self.stiffness = 20.0
        self.damping = 0.5
        self._mass_count = mass_count
        self._step_seconds = step_seconds
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2 * mass_count,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(0, 0.1, (2, self._mass_count))
        return self.state.flatten(), {}

    def step(self, action):
        end_time = time.perf_counter() + self._step_seconds
        position, velocity = self.state
        force = self.stiffness * np.convolve(position, [1, -2, 1], "same") - self.damping * velocity
        force[[0, -1]] += action
        velocity += 0.05 * force
        position += 0.05 * velocity
        while time.perf_counter() < end_time:
            pass
        return self.state.flatten(), -float(position @ position), False, False, {}

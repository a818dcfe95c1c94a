"""A water tank to hold at a set temperature, in plain Python and real units."""

import gymnasium
import numpy as np

STEP_SECONDS = 30.0
JOULES_PER_LITER_KELVIN = 4186.0
ROOM_TEMPERATURE = 18.0


class Heater(gymnasium.Env):
    """Observation: the temperature and the set point, in degrees Celsius. Action: the valve, from 0 to 1."""

    observation_space = gymnasium.spaces.Box(-50.0, 200.0, (2,))
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))

    def __init__(self):
        self.liters = 10.0
        self.watts = 3000.0  # with the valve fully open
        self.loss = 20.0  # watts per kelvin above room temperature

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = self.np_random.uniform(20, 40)
        self.set_point = self.np_random.uniform(45, 60)
        return self.get_observation(), {}

    def step(self, action):
        power = self.watts * float(action[0]) - self.loss * (self.temperature - ROOM_TEMPERATURE)
        self.temperature += STEP_SECONDS * power / (self.liters * JOULES_PER_LITER_KELVIN)
        return self.get_observation(), -abs(self.temperature - self.set_point), False, False, {}

    def get_observation(self):
        return np.array([self.temperature, self.set_point], np.float32)

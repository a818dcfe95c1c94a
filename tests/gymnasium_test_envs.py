"""Small Gymnasium environments, some with common user errors, and helpers that build families from them."""

import os
import time
import types

import gymnasium
import numpy as np
from gymnasium import spaces


class Echo(gymnasium.Env):
    """Observes its action, multiplied by `strength`."""

    observation_space = spaces.Box(-99, 99, (2,))
    action_space = spaces.Box(-2, 2, (2,))
    strength = 1.0
    unused = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.strength * action, 0.0, False, False, {}


class VariableBounds(Echo):
    def __init__(self, limit=2.0):
        self.action_space = spaces.Box(-limit, limit, (2,))


class StepCounter(Echo):
    """Observes a random episode id and the step count, and terminates after `length` steps."""

    length = 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.integers(10**6), 0.0])
        return self.state, {}

    def step(self, action):
        self.state += (0, 1)  # in place, to detect a batch that does not copy observations
        return self.state, 1.0, self.state[1] >= self.length, False, {}


class DictObservationEnv(gymnasium.Env):
    """A Dict observation with a key for the critic, and actions that do not start at 0."""

    observation_space = spaces.Dict(
        level=spaces.Box(-9, 9, (2, 1)), mode=spaces.Discrete(3, start=1), secret=spaces.Box(0, 9, (1,))
    )
    action_space = spaces.Discrete(3, start=-1)
    rate = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(-1, 1, (2, 1))
        return self.get_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.level = self.level + 0.1 * self.rate * action
        return self.get_observation(), -abs(self.level[0]), False, False, {}

    def get_observation(self):
        return {"secret": [self.rate], "mode": 1 + int(self.level[0, 0] > 0), "level": self.level}


class Slow(Echo):
    """Slow enough for a worker process. It prints, and observes its process id and a random number."""

    def step(self, action):
        time.sleep(0.001)
        print("stepping")
        return np.array([os.getpid(), self.np_random.random()]), 0.0, False, False, {}


class Unseeded(Echo):
    def step(self, action):
        return action + np.random.normal(), 0.0, False, False, {}


class Overwriting(Echo):
    def reset(self, *, seed=None, options=None):
        self.strength = 1.0
        return super().reset(seed=seed)


class Config:
    power = 1.0


class SharedConfig(Echo):
    config = Config()
    fixed = types.SimpleNamespace(power=1.0)

    def step(self, action):
        return self.config.power * action, 0.0, False, False, {}


class Derived(Echo):
    strength = 1.0
    doubled = 2 * strength


class NaNOnReset(Echo):
    def reset(self, *, seed=None, options=None):
        return np.full(2, np.nan), {}


class LateNaNReward(StepCounter):
    def step(self, action):
        self.state += (0, 1)
        return self.state, np.nan if self.state[1] > 30 else 0.0, False, False, {}


class NotANumber(Echo):
    def step(self, action):
        return action, np.nan, False, False, {}


class FourTupleStep(Echo):
    def step(self, action):
        return action, 0.0, False, {}


class WrongObservationShape(Echo):
    observation_space = spaces.Box(-9, 9, (3,))


def make_wrapped_cartpole():
    return gymnasium.wrappers.TransformReward(
        gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1")), abs
    )


def divide_by_zero():
    return 1 / 0


def set_power(env, power=2.0):
    env.strength = power / 2


def multiply_strength(env, power=1.0):
    """A faulty setter, whose effect accumulates over calls."""
    env.strength *= power


def create_family_config(entry_point, *names, **keys):
    """Return a family's keys: `entry_point`, the parameters `names` in [0.5, 1.5], and any other `keys`."""
    parameters = {name: {"range": [0.5, 1.5]} for name in names}
    return {"gymnasium": entry_point, "horizon": 20, "parameters": parameters} | keys


def create_echo_family(**members):
    """Return the keys of a family whose environment is `Echo` with `members` overridden."""
    return create_family_config(type("ModifiedEcho", (Echo,), members))


def step_batch(loaded_family, tasks=((),), action=0):
    """Reset one environment for each row of `tasks`, and return the result of one step with a constant `action`."""
    env_count = len(tasks)
    with loaded_family.open_vector_env(loaded_family.parameter_space, env_count) as vector_env:
        state = vector_env.start(np.array(tasks, float), np.arange(env_count, dtype=np.uint32))
        actions = np.full((env_count, loaded_family.spaces.actions.size), action, np.float32)
        return vector_env.step(state, actions)[1]

"""Plants with known parameters, and their logs, for the tests of fitting and for `studies/fit_coverage.py`.

Each environment has attributes that are 0 in the family and add a model error when a log is recorded with them.
"""

import math
from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from feeler.families.family import Family
from feeler.families.loader import build_family
from feeler.families.schema import FamilyConfig
from feeler.identification.trajectory_csv import Trajectory


class Axis(gymnasium.Env):
    """A positioning axis with viscous and Coulomb friction and an encoder, at 1 kHz."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-10.0, 10.0, (1,))

    def __init__(self) -> None:
        self.mass, self.viscous, self.coulomb, self.offset = 95.0, 200.0, 20.0, -3.0
        self.ripple = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.velocity = 0.0, 0.0
        return np.array([self.position], np.float32), {}

    def step(self, action):
        friction = self.viscous * self.velocity + self.coulomb * ((self.velocity > 0) - (self.velocity < 0))
        force = 35 * float(action[0]) - friction - self.offset + self.ripple * math.sin(90 * self.position)
        self.velocity += 1e-3 * force / self.mass
        self.position += 1e-3 * self.velocity
        return np.array([self.position], np.float32), 0.0, False, False, {}


class Tanks(gymnasium.Env):
    """Two cascaded tanks that overflow at 10. Only the lower level is measured."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(0.0, 10.0, (1,))

    def __init__(self) -> None:
        self.drain, self.inflow, self.outflow, self.pump, self.spill = 0.045, 0.06, 0.065, 0.045, 0.5
        self.offset, self.upper_start, self.lower_start = 0.2, 6.0, 5.0
        self.leak = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.upper, self.lower = self.upper_start, self.lower_start
        return np.array([self.lower + self.offset], np.float32), {}

    def step(self, action):
        flow = math.sqrt(self.upper)
        upper = self.upper + 4 * (self.pump * float(action[0]) - self.drain * flow)
        leak = self.leak * math.sin(self.lower)
        lower = self.lower + 4 * (self.inflow * flow - self.outflow * math.sqrt(self.lower) - leak)
        self.upper = min(max(upper, 0.0), 10.0)
        self.lower = min(max(lower + self.spill * max(upper - 10, 0.0), 0.0), 10.0)
        return np.array([self.lower + self.offset], np.float32), 0.0, False, False, {}


class Heater(gymnasium.Env):
    """Two coupled heaters with lagging sensors. `reset` starts them at random temperatures."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(0.0, 100.0, (2,))

    def __init__(self) -> None:
        self.gain, self.second_gain, self.tau, self.lag, self.coupling, self.room = 0.6, 0.3, 150.0, 20.0, 0.2, 21.0
        self.radiation = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heaters = (self.room + self.np_random.uniform(0, 10, 2)).tolist()
        self.sensors = list(self.heaters)
        return np.array(self.sensors, np.float32), {}

    def step(self, action):
        first, second = (value - self.room for value in self.heaters)
        exchange = self.coupling * (second - first)
        powers = self.gain * float(action[0]) + exchange, self.second_gain * float(action[1]) - exchange
        self.heaters = [
            self.room + rise + (power - rise - self.radiation * rise * (rise - 30)) / self.tau
            for rise, power in zip((first, second), powers, strict=True)
        ]
        self.sensors = [old + (new - old) / self.lag for old, new in zip(self.sensors, self.heaters, strict=True)]
        return np.array(self.sensors, np.float32), 0.0, False, False, {}


class Process(gymnasium.Env):
    """First order plus dead time, with sensor noise and a random set point. It observes output, set point and error."""

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(-1.0, 1.0, (1,))

    def __init__(self) -> None:
        self.gain, self.tau, self.dead_time, self.unused, self.noise, self.disturbance = 2.0, 8.0, 3.0, 1.0, 0.02, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.output = 0.0
        self.set_point = self.np_random.uniform(-1, 1)
        self.queue = deque([0.0] * round(self.dead_time))
        return self.observe(), {}

    def step(self, action):
        self.queue.append(float(action[0]))
        self.output += (self.gain * self.queue.popleft() - self.output) / self.tau
        if self.np_random.random() < 0.03:
            self.set_point = self.np_random.uniform(-1, 1)
            self.output += self.disturbance * self.np_random.uniform(-1, 1)
        return self.observe(), 0.0, False, False, {}

    def observe(self) -> np.ndarray:
        output = self.output + self.np_random.normal(0, self.noise)
        return np.array([output, self.set_point, self.set_point - output], np.float32)


def create_family(ranges: dict[str, Any], per_log: tuple[str, ...] = (), **keys: Any) -> Family:
    """Build a family with `keys`. `ranges` has the bounds or the whole table of each parameter."""
    tables = {name: value if isinstance(value, dict) else {"range": value} for name, value in ranges.items()}
    parameters = {name: table | {"per_log": name in per_log} for name, table in tables.items()}
    return build_family(
        "plant", FamilyConfig.model_validate({"parameters": parameters, "horizon": 100} | keys), "plant"
    )


def create_stairs(seed: int, step_count: int, hold_count: int, low: float, high: float, size: int = 1) -> np.ndarray:
    """Return random actions between `low` and `high` that change every `hold_count` steps."""
    levels = np.random.default_rng([seed, 1]).uniform(low, high, (step_count // hold_count + 1, size))
    return levels.repeat(hold_count, axis=0)[:step_count].astype(np.float32)


def create_log(observations: np.ndarray, actions: np.ndarray, noise: float = 0.0, seed: int = 0) -> Trajectory:
    """Return a log of one episode, with Gaussian `noise` added to `observations`."""
    observations = observations + noise * np.random.default_rng([seed, 2]).normal(size=observations.shape)
    row_count = len(observations)
    episode_start = np.arange(row_count) == 0
    return Trajectory(observations.astype(np.float32), actions, episode_start, np.zeros(row_count, int), None, [])


def record_log(
    env: gymnasium.Env, actions: np.ndarray, noise: float = 0.0, seed: int = 0, delay: int = 0, **values: float
) -> Trajectory:
    """Return the log of `env` with the attributes `values`, when it receives `actions` after `delay` steps."""
    vars(env.unwrapped).update(values)
    observations = [env.reset(seed=seed)[0]]
    observations += [env.step(action)[0] for action in [*np.zeros_like(actions[:delay]), *actions][: len(actions) - 1]]
    return create_log(np.array(observations), actions, noise, seed)


AXIS_RANGES = {"mass": (40, 200), "viscous": (50, 400), "coulomb": (5, 50), "offset": (-10, 10)}
TANK_RANGES = {
    **dict.fromkeys(("drain", "inflow", "outflow", "pump"), (0.01, 0.15)),
    "spill": (0, 1),
    "offset": (-1, 1),
    "upper_start": (2, 10),
    "lower_start": (2, 10),
}
HEATER_RANGES = {
    "gain": (0.3, 1.0),
    "second_gain": (0.15, 0.6),
    "tau": (80, 260),
    "lag": (8, 35),
    "coupling": (0.05, 0.5),
    "room": (17, 26),
}

"""Write rod.csv and rod-test.csv: 30 s each of a rod of 8 m, under random torque steps, with noisy sensors.

python examples/record_rod.py
"""

import gymnasium
import numpy as np


def record_log(path, seed, length=8.0, row_count=600, noise=0.01):
    """Write a row per step: the time, the observation, and the action that was executed after it."""
    rng = np.random.default_rng(seed)
    env = gymnasium.make("Pendulum-v1").unwrapped  # stands in for the real system
    env.l = length
    observation, _ = env.reset(seed=seed)
    rows = []
    for step in range(row_count):
        if step % 20 == 0:
            torque = rng.uniform(-2, 2, 1)
        rows.append([step * env.dt, *(observation + rng.normal(0, noise, 3)), *torque])
        observation, *_ = env.step(torque)
    header = "time,observation.0,observation.1,observation.2,action"
    np.savetxt(path, rows, "%.4f", ",", header=header, comments="")


if __name__ == "__main__":
    record_log("rod.csv", seed=0)
    record_log("rod-test.csv", seed=1)

"""Measure the fraction of `pendulum-wide` in which a swing-up is impossible: python studies/solvable.py

The selector `Solvable` has this as privileged knowledge. It bounds what avoiding unsolvable tasks can gain.
"""

import numpy as np

from feeler.families.loader import load_family
from feeler.simulators.builtin.pendulum import step_pendulum

FAMILY = load_family("pendulum-wide")


def can_swing_up(points):
    """Return where maximum torque along the velocity, from rest, gets within 0.5 rad of upright in one episode."""
    space = FAMILY.parameter_space
    values = dict(zip(space.names, space.from_unit_cube(points).T, strict=True)) | {"gravity": 10}
    max_torque = FAMILY.spaces.actions.high[0] * values["action.gain"]
    angle = np.full(len(points), np.pi)
    speed = np.zeros(len(points))
    has_swung_up = np.zeros(len(points), bool)
    for _ in range(FAMILY.horizon):
        torque = np.where(speed >= 0, max_torque, -max_torque)
        angle, speed, _ = map(np.asarray, step_pendulum(angle, speed, torque, values))
        has_swung_up |= np.abs(angle) < 0.5
    return has_swung_up


class Solvable:
    """A selector that samples uniformly from the solvable tasks."""

    def start(self, dimensions, rng):
        points = rng.random((20_000, dimensions))
        return points[can_swing_up(points)]

    def select(self, state, count, rng):
        return state[rng.integers(len(state), size=count)]

    def update(self, state, points, returns):
        return state


if __name__ == "__main__":
    unsolvable_fraction = 1 - can_swing_up(np.random.default_rng(0).random((100_000, 5))).mean()
    print(f"A swing-up is impossible in {unsolvable_fraction:.0%} of the parameter space.")

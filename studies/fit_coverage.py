"""Measure how often the 90% intervals of `feeler fit` contain the true values, with and without model error.

Usage: python studies/fit_coverage.py [--seeds 20] [CASE ...]
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import fitting_plants as plants

from feeler.families.family import Family
from feeler.identification.fitting.fit import fit_family
from feeler.identification.trajectory_csv import Trajectory

type Case = tuple[Family, list[Trajectory], dict[str, float]]
"""The family, the logs, and the true values."""


def create_pendulum_case(seed: int, torque_noise: float = 0.0) -> Case:
    """Return a swinging pendulum. `torque_noise` adds a disturbance that the log does not show."""
    family = plants.create_family({"length": (0.5, 6), "mass": (0.5, 2), "observation.noise": (0, 0.1)}, jax="pendulum")
    actions = plants.create_stairs(seed, 600, 5, -1.5, 1.5)
    applied = actions + plants.create_stairs(seed + 1000, 600, 10, -torque_noise, torque_noise)
    log = plants.record_log(gymnasium.make("Pendulum-v1"), applied, 0.02, seed, l=1.5, m=1.2)
    truth = {"length": 1.5, "mass": 1.2} | ({} if torque_noise else {"observation.noise": 0.02})
    return family, [log._replace(actions=actions)], truth


def create_axis_case(seed: int) -> Case:
    """Return a positioning axis with a force ripple that the model lacks."""
    log = plants.record_log(plants.Axis(), plants.create_stairs(seed, 6000, 300, -3, 3), 1e-6, seed, ripple=3.0)
    return plants.create_family(plants.AXIS_RANGES, gymnasium=plants.Axis), [log], vars(plants.Axis())


def create_tanks_case(seed: int) -> Case:
    """Return cascaded tanks with a level-dependent leak that the model lacks."""
    family = plants.create_family(plants.TANK_RANGES, ("upper_start", "lower_start"), gymnasium=plants.Tanks)
    log = plants.record_log(plants.Tanks(), plants.create_stairs(seed, 1024, 40, 0.5, 5), 0.02, seed, leak=0.01)
    return family, [log], vars(plants.Tanks())


def create_heater_case(seed: int) -> Case:
    """Return six runs of a heater whose gain and lag differ by run. The true values are those of a seventh run."""
    rng = np.random.default_rng(seed)
    runs = [{"gain": rng.normal(0.6, 0.025), "lag": rng.normal(20, 2.5), "room": rng.normal(21, 1.5)} for _ in range(7)]
    logs = [
        plants.record_log(
            plants.Heater(), plants.create_stairs(run_seed, 400, 80, 0, 100, 2), 0.1, run_seed, radiation=0.002, **run
        )
        for run_seed, run in enumerate(runs[:6], start=6 * seed)
    ]
    family = plants.create_family(plants.HEATER_RANGES, ("room",), gymnasium=plants.Heater)
    return family, logs, vars(plants.Heater()) | runs[6]


CASES: dict[str, Callable[[int], Case]] = {
    "pendulum": create_pendulum_case,
    "disturbed-pendulum": lambda seed: create_pendulum_case(seed, torque_noise=0.3),
    "axis": create_axis_case,
    "tanks": create_tanks_case,
    "heater": create_heater_case,
}


def print_coverage(name: str, seed_count: int) -> None:
    """Fit the case `name` for `seed_count` seeds, and print each parameter's coverage and median relative width."""
    outcomes: dict[str, list[tuple[bool, float]]] = {}
    explained_count = 0
    start_time = time.process_time()
    for seed in range(seed_count):
        family, logs, truth = CASES[name](seed)
        result = fit_family(family, {str(index): log for index, log in enumerate(logs)})
        explained_count += result.explains_data
        for parameter in result.parameters:
            if parameter.name in truth:
                (low, high), value = parameter.interval, truth[parameter.name]
                outcomes.setdefault(parameter.name, []).append((low <= value <= high, (high - low) / 2 / abs(value)))
    coverage = np.mean([is_covered for rows in outcomes.values() for is_covered, _ in rows])
    seconds = (time.process_time() - start_time) / seed_count
    print(f"{name}: coverage {coverage:.0%}, {explained_count} of {seed_count} explained, {seconds:.1f} CPU s a fit")
    for parameter_name, rows in outcomes.items():
        is_covered, half_widths = np.transpose(rows)
        print(f"  {parameter_name:18} {is_covered.mean():4.0%}  +-{np.median(half_widths):.2%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    for case_name in arguments.cases or CASES:
        print_coverage(case_name, arguments.seeds)

"""Measure each selector's fraction of a run's time: python benchmarks/selection.py

The selectors get the pendulum's episode rate, and are compared with `blind` on the pendulum, which is Feeler's fastest
training. The returns are synthetic, so that there can be 30 parameters. Imports and compilation are included.
"""

import tempfile
import time
from dataclasses import replace

import numpy as np

import feeler
from feeler.core.parameter_space import Parameter, ParameterSpace
from feeler.families.loader import load_family
from feeler.methods.settings import create_default_settings
from feeler.selectors.registry import SELECTORS, create_selector

TASK_POOL_SIZE = 2048
EPISODES_PER_ITERATION = 82
VARIANTS = {name: (name, {}) for name in SELECTORS} | {
    "gp-lcb, fitted scales": ("gp-lcb", {"gp.fit": True}),
    "gp-lcb, time decay": ("gp-lcb", {"gp.time_scale": 20}),
}


def time_selector(name, overrides, dimension_count, iteration_count):
    """Return the seconds that the selector `name`, with the settings `overrides`, takes over a whole run."""
    parameters = tuple(Parameter(f"p{index}", 0.5, 2, relative=True) for index in range(dimension_count))
    family = replace(load_family("pendulum"), parameter_space=ParameterSpace(parameters))
    settings = create_default_settings().apply_overrides(overrides)
    rng = np.random.default_rng(0)
    start_time = time.perf_counter()
    selector = create_selector(name, settings, family)
    state = selector.start(dimension_count, rng)
    for iteration in range(iteration_count):
        points = selector.select(state, TASK_POOL_SIZE, rng)
        points = points[np.arange(EPISODES_PER_ITERATION) % len(points)]
        mean_returns = np.tanh(3 * (2 * iteration / iteration_count - points[:, 0]))
        state = selector.update(state, points, mean_returns + 0.3 * rng.standard_normal(EPISODES_PER_ITERATION))
    return time.perf_counter() - start_time


def main():
    with tempfile.TemporaryDirectory() as directory:
        rows = feeler.train("pendulum", method="blind", out=directory, progress=False, report=False).metrics()
    training_seconds = rows[-1]["seconds"]
    print(f"Training takes {training_seconds:.1f} s. Fraction of the run with 1 and with 30 parameters:")
    for label, (name, overrides) in VARIANTS.items():
        durations = [time_selector(name, overrides, dimension_count, len(rows)) for dimension_count in (1, 30)]
        print(f"{label:<24}", *(f"{seconds / (training_seconds + seconds):6.1%}" for seconds in durations))


if __name__ == "__main__":
    main()

"""Compare `[track]` agents with SIMC PI controllers: python studies/process.py PLANT RUN [RUN ...]

PLANT is exchanger, tank or pair. A RUN that does not exist is trained first with default settings, and its position in
the list as the seed. Every controller runs on the same new plants, through `agent.act`, and errors are the true ones.
"""

import runpy
import sys
from pathlib import Path

import numpy as np

import feeler
from feeler.families.loader import load_family

STUDIES = Path(__file__).parent
EXAMPLE = STUDIES.parent / "examples/process"
tune_simc = runpy.run_path(str(EXAMPLE / "pi.py"))["tune_simc"]
PLANT_COUNT = 60
QUIET_STEP_COUNT = 1300
DETUNINGS = (0.7, 1, 1.5, 2, 3)
"""SIMC's closed-loop time, in delays. Each baseline takes the one with the least error on the test plants."""
LONG_TIME_CONSTANT = 1e6
FAMILIES = {
    "exchanger": str(EXAMPLE / "process.toml"),
    "tank": {
        "gymnasium": f"{STUDIES}/process_plants.py:Tank",
        "horizon": 300,
        "neutral_action": 0.5,
        "track": {"observation.0": "observation.1"},
        "parameters": {"rate": {"range": [0.03, 0.11]}, "dead_time": {"range": [2, 7], "whole": True}},
    },
    "pair": {
        "gymnasium": f"{STUDIES}/process_plants.py:CoupledPair",
        "horizon": 240,
        "neutral_action": 50,
        "track": {"observation.0": "observation.2", "observation.1": "observation.3"},
        "parameters": {
            "gain_1": {"range": [0.35, 1.0]},
            "gain_2": {"range": [0.35, 1.0]},
            "time_constant": {"range": [12, 34]},
            "coupling": {"range": [0.2, 0.5]},
            "dead_time": {"range": [2, 5], "whole": True},
        },
    },
}
PLANT_TYPES = {"exchanger": runpy.run_path(str(EXAMPLE / "exchanger.py"))["Exchanger"]} | {
    name: runpy.run_path(str(STUDIES / "process_plants.py"))[type_name]
    for name, type_name in (("tank", "Tank"), ("pair", "CoupledPair"))
}
OPERATING_POINT_SHIFTS = {
    "exchanger": ("temperature", 25),
    "tank": ("operating_point", 3),
    "pair": ("operating_point", 25),
}
UNSEEN_LOADS = {"exchanger": 25, "tank": 0.25, "pair": 20}
"""Larger than any load in training."""


def create_pi(name, plant, detuning):
    """Return a PI controller in velocity form for each loop, tuned to `plant`."""
    if name == "tank":
        gain, integral_time = tune_simc(plant.rate * LONG_TIME_CONSTANT, LONG_TIME_CONSTANT, plant.dead_time, detuning)
    else:
        plant_gain = plant.gain if name == "exchanger" else np.array([plant.gain_1, plant.gain_2])
        gain, integral_time = tune_simc(plant_gain, plant.time_constant, plant.dead_time, detuning)
    space = plant.action_space
    state = {"action": (space.low + space.high) / 2, "error": 0}

    def compute_action(observation):
        outputs, set_points = np.split(observation, 2)
        error = set_points - outputs
        action = state["action"] + gain * (error - state["error"] + error / integral_time)
        state.update(action=action.clip(space.low, space.high), error=error)
        return state["action"]

    return compute_action


def measure_controller(name, create_controller):
    """Return, for each plant: the absolute error; the same at another operating point; the travel; and the offset."""
    family = load_family(FAMILIES[name])
    space = family.parameter_space
    rows = []
    for seed, task in enumerate(space.sample_tasks(np.random.default_rng(123), PLANT_COUNT)):
        plant = PLANT_TYPES[name]()
        vars(plant).update(zip(space.names, task, strict=True))
        observation, _ = plant.reset(seed=seed)
        controller = create_controller(plant)
        observation, error, actions, _ = run_steps(plant, controller, observation, family.horizon)
        plant.load = UNSEEN_LOADS[name] * (-1) ** seed * np.sign(np.abs(plant.load) + 1)
        *_, observations = run_steps(plant, controller, observation, QUIET_STEP_COUNT)
        offset = np.abs(np.subtract(*np.split(observations[-200:].mean(axis=0), 2))).max()

        attribute, shift = OPERATING_POINT_SHIFTS[name]
        setattr(plant, attribute, getattr(plant, attribute) + shift)
        observation, _ = plant.reset(seed=seed)
        _, shifted_error, *_ = run_steps(plant, create_controller(plant), observation, family.horizon)
        rows.append((error, shifted_error, np.abs(np.diff(actions, axis=0)).sum(), offset))
    return np.array(rows)


def run_steps(plant, controller, observation, step_count):
    """Return the last observation, the summed absolute error, the actions and the observations."""
    error, actions, observations = 0, [], []
    for _ in range(step_count):
        actions.append(controller(observation))
        observation, reward, *_ = plant.step(actions[-1])
        observations.append(observation)
        error -= reward
    return observation, error, np.array(actions), np.array(observations)


def measure_best_pi(name, is_nominal):
    """Return a label and `measure_controller` for a PI that is tuned to the nominal plant, or else to each plant."""

    def measure_detuning(detuning):
        return measure_controller(name, lambda plant: create_pi(name, type(plant)() if is_nominal else plant, detuning))

    results = {detuning: measure_detuning(detuning) for detuning in DETUNINGS}
    best = min(results, key=lambda detuning: results[detuning][:, 0].mean())
    return f"{'nominal PI' if is_nominal else 'PI for each plant'} ({best:g})", results[best]


def measure_run(name, path, seed):
    """Return `measure_controller` for the run at `path`, which is trained if it does not exist."""
    if not Path(path).exists():
        feeler.train(FAMILIES[name], seed=seed, out=path, report=False)
    agent = feeler.load(path)

    def create_controller(plant):
        agent.forget()
        return agent.act

    return measure_controller(name, create_controller)


if __name__ == "__main__":
    name, *paths = sys.argv[1:]
    results = dict([measure_best_pi(name, is_nominal=True), measure_best_pi(name, is_nominal=False)])
    results |= {path: measure_run(name, path, seed) for seed, path in enumerate(paths)}
    print(f"{'':<24} {'error':>8} {'shifted':>8} {'travel':>8} {'offset':>8} {'worst':>8}")
    for label, rows in results.items():
        print(f"{label:<24}", *(f"{value:8.4g}" for value in (*rows.mean(axis=0), rows[:, -1].max())))
